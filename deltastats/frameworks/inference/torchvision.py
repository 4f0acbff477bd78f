"""The RPN of a torchvision R-CNN. There is no config, so the state dict determines the layers."""

import re
from typing import Any

import torch
from torchvision.models import resnet
from torchvision.models.detection import FasterRCNN, backbone_utils
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RPNHead
from torchvision.ops import FrozenBatchNorm2d

from deltastats.checkpoints.state_dicts import StateDict
from deltastats.frameworks.inference import layers
from deltastats.frameworks.inference.interface import ModelSpec
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_numbers

_MOBILENET_STRIDES = [32, 32, 64]
_MOBILENET_SCORE_THRESHOLD = 0.05
"""Both MobileNet builders drop proposals under this score, in training too."""


def _count_modules(state_dict: StateDict, prefix: str) -> int:
    """Return the length of the module list whose keys are `prefix`.0, `prefix`.1, …"""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({match[1] for key in state_dict.tensors if (match := pattern.match(key))})


def _build_resnet_backbone(state_dict: StateDict) -> tuple[Any, list[int]]:
    """Return a ResNet or ResNeXt with an FPN, and the strides of its levels."""
    is_bottleneck = "backbone.body.layer1.0.conv3.weight" in state_dict.tensors
    block = resnet.Bottleneck if is_bottleneck else resnet.BasicBlock
    width, group_width = state_dict.get_tensor("backbone.body.layer1.0.conv2.weight").shape[:2]
    body = resnet.ResNet(
        block,
        [_count_modules(state_dict, f"backbone.body.layer{layer}") for layer in range(1, 5)],
        groups=width // group_width,
        width_per_group=group_width,
        norm_layer=FrozenBatchNorm2d,
    )
    fpn_keys = [key for key in state_dict.tensors if key.startswith("backbone.fpn.inner_blocks.")]
    if not (weight_key := min((key for key in fpn_keys if key.endswith("weight")), default=None)):
        raise InputError("has no layer backbone.fpn.inner_blocks.0.0.weight")
    levels = range(5 - _count_modules(state_dict, "backbone.fpn.inner_blocks"), 5)
    backbone = backbone_utils.BackboneWithFPN(
        body,
        {f"layer{level}": str(index) for index, level in enumerate(levels)},
        [32 * 2**level * block.expansion for level in levels],
        state_dict.tensors[weight_key].shape[0],
        norm_layer=FrozenBatchNorm2d if any("running_mean" in key for key in fpn_keys) else None,
    )
    return backbone, [*(2 ** (level + 1) for level in levels), 64]


def _build_model(spec: ModelSpec) -> Any:
    recipe, state_dict = spec.recipe, spec.state_dict
    assert recipe.anchors
    if is_mobilenet := "backbone.body.1.block.0.0.weight" in state_dict.tensors:
        strides = _MOBILENET_STRIDES
        backbone = backbone_utils.mobilenet_backbone(
            backbone_name="mobilenet_v3_large", weights=None, fpn=True, trainable_layers=6
        )
    elif "backbone.body.conv1.weight" in state_dict.tensors:
        backbone, strides = _build_resnet_backbone(state_dict)
    else:
        raise InputError(
            "has no layer backbone.body.conv1.weight: only ResNet and MobileNetV3 backbones with "
            "an FPN can be built. Measure another model with deltastats.record"
        )
    if strides != list(recipe.anchors.strides):
        raise InputError(
            f"has a {'MobileNet' if is_mobilenet else 'ResNet'} backbone with the strides "
            f"{format_numbers(strides)}, and {recipe.name} has "
            f"{format_numbers(recipe.anchors.strides)}; pass the --preset that it was trained with"
        )
    generator = AnchorGenerator(*zip(*recipe.anchors.get_level_settings(), strict=True))
    head = RPNHead(
        backbone.out_channels,
        generator.num_anchors_per_location()[0],
        conv_depth=max(_count_modules(state_dict, "rpn.head.conv"), 1),
    )
    model = FasterRCNN(
        backbone,
        rpn_anchor_generator=generator,
        rpn_head=head,
        rpn_pre_nms_top_n_test=max(recipe.proposals, 2000),
        rpn_post_nms_top_n_test=recipe.proposals,
        rpn_score_thresh=_MOBILENET_SCORE_THRESHOLD if is_mobilenet else 0,
        box_head=torch.nn.Identity(),
        box_predictor=torch.nn.Identity(),
    )
    model.rpn.box_coder.weights = recipe.stages["rpn"].weights
    return model


class Network:
    """A ProposalNetwork. torchvision has no cascade."""

    def __init__(self, spec: ModelSpec) -> None:
        if len(spec.recipe.roi_stages) > 1:
            raise InputError(f"{spec.recipe.name} is a cascade, which torchvision cannot build")
        self._device = layers.select_device(spec.device)
        self._pad_multiple = spec.recipe.resize.pad_multiple
        with layers.building_model():
            self._model = _build_model(spec)
        layers.load_layers(self._model, spec, ["backbone.", "rpn."])
        self._model.to(self._device)

    def propose_boxes(self, pixels: Array) -> Array:
        transform = self._model.transform
        image = transform.normalize(layers.convert_image(pixels, self._device) / 255)
        batch = ImageList(transform.batch_images([image], self._pad_multiple), [pixels.shape[:2]])
        (boxes,), _ = self._model.rpn(batch, self._model.backbone(batch.tensors))
        return boxes.cpu().numpy()

    def refine_boxes(self, stage_index: int, boxes: Array) -> Array:
        raise NotImplementedError
