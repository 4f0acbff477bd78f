"""The RPN and the cascade regressors of a Detectron2 R-CNN."""

from typing import Any

import torch
from detectron2 import modeling
from detectron2.config import CfgNode, get_cfg
from detectron2.structures import Boxes, ImageList, Instances

from deltastats.frameworks.inference import layers
from deltastats.frameworks.inference.configs import read_detectron2_model
from deltastats.frameworks.inference.interface import ModelSpec
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array


def _build_config(spec: ModelSpec) -> Any:
    """Return the config, with the training proposal counts at test time and only box heads."""
    assert spec.config_path
    config = get_cfg()
    config.set_new_allowed(True)
    config.merge_from_other_cfg(CfgNode(read_detectron2_model(spec.config_path)))
    if config.INPUT.FORMAT not in ("BGR", "RGB"):
        raise InputError(f"INPUT.FORMAT is {config.INPUT.FORMAT}; only BGR and RGB are supported")
    config.MODEL.MASK_ON = config.MODEL.KEYPOINT_ON = False
    config.MODEL.RPN.PRE_NMS_TOPK_TEST = config.MODEL.RPN.PRE_NMS_TOPK_TRAIN
    config.MODEL.RPN.POST_NMS_TOPK_TEST = spec.recipe.proposals
    config.MODEL.RPN.BBOX_REG_WEIGHTS = spec.recipe.stages["rpn"].weights
    config.MODEL.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS = [
        spec.recipe.stages[name].weights for name in spec.recipe.roi_stages
    ]
    return config


class Network:
    """A ProposalNetwork."""

    def __init__(self, spec: ModelSpec) -> None:
        self._device = layers.select_device(spec.device)
        refined_indices = range(len(spec.recipe.roi_stages) - 1)
        with layers.building_model():
            config = _build_config(spec)
            self._model = model = torch.nn.Module()
            model.backbone = modeling.build_backbone(config)
            shapes = model.backbone.output_shape()
            model.proposal_generator = modeling.build_proposal_generator(config, shapes)
            if refined_indices:
                model.roi_heads = modeling.build_roi_heads(config, shapes)
        prefixes = ["backbone.", "proposal_generator."]
        for index in refined_indices:
            prefixes.append(f"roi_heads.box_head.{index}.")
            prefixes.append(f"roi_heads.box_predictor.{index}.bbox_pred.")
        layers.load_layers(model, spec, prefixes)
        model.to(self._device)
        self._is_bgr = config.INPUT.FORMAT == "BGR"
        self._pixel_mean, self._pixel_std = (
            torch.tensor(values, device=self._device).view(-1, 1, 1)
            for values in (config.MODEL.PIXEL_MEAN, config.MODEL.PIXEL_STD)
        )

    def propose_boxes(self, pixels: Array) -> Array:
        image = layers.convert_image(pixels[..., ::-1] if self._is_bgr else pixels, self._device)
        batch = ImageList.from_tensors(
            [(image - self._pixel_mean) / self._pixel_std], self._model.backbone.size_divisibility
        )
        self._features, self._image_size = self._model.backbone(batch.tensor), pixels.shape[:2]
        (proposals,), _ = self._model.proposal_generator(batch, self._features)
        return proposals.proposal_boxes.tensor.cpu().numpy()

    def refine_boxes(self, stage_index: int, boxes: Array) -> Array:
        heads, tensor = self._model.roi_heads, torch.tensor(boxes, device=self._device)
        proposals = [Instances(self._image_size, proposal_boxes=Boxes(tensor))]
        features = [self._features[name] for name in heads.box_in_features]
        outputs = heads._run_stage(features, proposals, stage_index)
        refined = Boxes(heads.box_predictor[stage_index].predict_boxes(outputs, proposals)[0])
        refined.clip(self._image_size)
        return refined.tensor.cpu().numpy()
