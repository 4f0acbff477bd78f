"""torchvision's ResNet-50 FPN detectors, trained from pixels on a GPU."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import box_convert
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.training.job import FULL_SIZE_INPUT, Job
from benchmarks.training.roi_heads import RoiStage, build_roi_heads

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BACKBONE_PREFIX = "model.backbone.conv_encoder.model."


class ImageExample(NamedTuple):
    image_id: int
    pixels: Tensor
    """(3, H, W) uint8."""
    boxes: Tensor
    """(N, 4) corners in pixels."""
    labels: Tensor
    """(N,) category ids, starting at 1."""


@functools.cache
def load_image_examples(directory: Path, split: str) -> list[ImageExample]:
    """Return the examples of `split`. The training split includes horizontally flipped copies."""
    coco, examples = json.loads((directory / f"{split}.json").read_text()), []
    for image in coco["images"]:
        annotations = [item for item in coco["annotations"] if item["image_id"] == image["id"]]
        xywh = torch.tensor([item["bbox"] for item in annotations]).float()
        boxes = box_convert(xywh, "xywh", "xyxy")
        labels = torch.tensor([item["category_id"] for item in annotations])
        pixels = pil_to_tensor(Image.open(directory / image["file_name"]).convert("RGB"))
        examples.append(ImageExample(image["id"], pixels, boxes, labels))
        if split == "train":
            flipped_boxes = boxes.clone()
            flipped_boxes[:, [0, 2]] = image["width"] - boxes[:, [2, 0]]
            examples.append(ImageExample(image["id"], pixels.flip(2), flipped_boxes, labels))
    return examples


def _build_backbone(**pyramid_options: Any) -> nn.Module:
    """Return a ResNet-50 FPN with the backbone of DETR, frozen up to its first residual stage."""
    backbone = resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=nn.BatchNorm2d, **pyramid_options
    )
    state = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    backbone.body.load_state_dict(
        {
            key.removeprefix(_BACKBONE_PREFIX): value
            for key, value in state.items()
            if key.startswith(_BACKBONE_PREFIX)
        }
    )
    for module in backbone.body.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    return backbone


def _enable_bfloat16(module: nn.Module) -> None:
    """Run `module` in bfloat16 on a GPU. Anchors, matching and box coding stay in float32."""
    forward = module.forward

    def run_autocast(inputs: Any) -> Any:
        if torch.is_tensor(inputs) and inputs.shape[1] == 3:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return tree_map(Tensor.float, forward(inputs))

    module.forward = run_autocast


def build_full_size_model(job: Job, class_count: int) -> RetinaNet | FasterRCNN:
    anchors = AnchorGenerator(job.sizes, job.ratios)
    if job.detector == "dense":
        model = RetinaNet(
            _build_backbone(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256)),
            class_count + 1,
            *FULL_SIZE_INPUT,
            anchor_generator=anchors,
            fg_iou_thresh=job.iou,
            bg_iou_thresh=job.background_iou,
        )
        model.box_coder = model.head.regression_head.box_coder = BoxCoder(job.weights)
        heads = [model.head]
    else:
        model = FasterRCNN(
            _build_backbone(),
            class_count + 1,
            *FULL_SIZE_INPUT,
            rpn_anchor_generator=anchors,
            rpn_fg_iou_thresh=job.iou,
            rpn_bg_iou_thresh=job.background_iou,
        )
        model.rpn.box_coder = BoxCoder(job.weights)
        model.roi_heads = build_roi_heads(
            job,
            class_count,
            model.roi_heads.box_roi_pool,
            channels=256,
            hidden_size=1024,
            batch_size_per_image=512,
            score_threshold=0.05,
        )
        stages = [module for module in model.modules() if isinstance(module, RoiStage)]
        heads = [model.rpn.head, *(stage.box_head for stage in stages)]
    for module in (model.backbone, *heads):
        _enable_bfloat16(module)
    model.backbone.body.eval()  # Freezes the batch normalization statistics.
    return model.to(DEVICE, memory_format=torch.channels_last)


def compute_full_size_loss(model: nn.Module, batch: list[ImageExample]) -> Tensor:
    images = [example.pixels.to(DEVICE) / 255 for example in batch]
    targets = [{"boxes": e.boxes.to(DEVICE), "labels": e.labels.to(DEVICE)} for e in batch]
    return sum(model(images, targets).values())


def detect_full_size(model: nn.Module, example: ImageExample) -> dict[str, Tensor]:
    return model([example.pixels.to(DEVICE) / 255])[0]
