"""The RPN and the cascade regressors of an MMDetection 3 R-CNN."""

from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict

from deltastats.frameworks.inference import layers
from deltastats.frameworks.inference.configs import read_mmdet_model
from deltastats.frameworks.inference.interface import ModelSpec
from deltastats.recipe.stage import StageRecipe
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array


def _build_config(spec: ModelSpec) -> Any:
    """Return the model's config, with the training proposals at test time and only box heads."""
    assert spec.config_path
    config = ConfigDict(read_mmdet_model(spec.config_path))
    if "data_preprocessor" not in config:
        raise InputError("the config has no model.data_preprocessor; MMDetection 3 is required")
    config.data_preprocessor.pad_size_divisor = spec.recipe.resize.pad_multiple
    config.test_cfg.rpn = config.train_cfg.get("rpn_proposal", config.test_cfg.rpn)
    config.train_cfg = None
    config.test_cfg.rpn.max_per_img = spec.recipe.proposals
    if len(spec.recipe.roi_stages) == 1:
        config.roi_head = None
    elif config.roi_head.get("semantic_head") or config.roi_head.get("glbctx_head"):
        raise InputError(
            "a semantic or global context head is not supported; use deltastats.record"
        )
    else:
        config.roi_head.mask_head = config.roi_head.mask_roi_extractor = None
    return config


def _set_coder(head: Any, stage: StageRecipe) -> None:
    head.bbox_coder.means = stage.means
    head.bbox_coder.stds = [1 / weight for weight in stage.weights]


class Network:
    """A ProposalNetwork."""

    def __init__(self, spec: ModelSpec) -> None:
        self._device = layers.select_device(spec.device)
        with layers.building_model():
            self._model = model = MODELS.build(ConfigDict(_build_config(spec), _scope_="mmdet"))
        _set_coder(model.rpn_head, spec.recipe.stages["rpn"])
        prefixes = ["backbone.", "neck.", "rpn_head."]
        for index, name in enumerate(spec.recipe.roi_stages[:-1]):
            head = model.roi_head.bbox_head[index]
            if not head.reg_class_agnostic:
                raise InputError(
                    "a cascade with reg_class_agnostic=False is not supported; "
                    "use deltastats.record"
                )
            _set_coder(head, spec.recipe.stages[name])
            # The classifier does not affect the boxes, so the class count may be any.
            head.with_cls = False
            prefixes.append(f"roi_head.bbox_roi_extractor.{index}.")
            prefixes += [
                f"roi_head.bbox_head.{index}.{child}."
                for child, _ in head.named_children()
                if child != "fc_cls"
            ]
        layers.load_layers(model, spec, prefixes)
        model.to(self._device)

    def propose_boxes(self, pixels: Array) -> Array:
        image = layers.convert_image(pixels[..., ::-1], self._device)  # The loader yields BGR.
        batch = self._model.data_preprocessor({"inputs": [image]})["inputs"]
        self._features, self._image_size = self._model.extract_feat(batch), pixels.shape[:2]
        (proposals,) = self._model.rpn_head.predict_by_feat(
            *self._model.rpn_head(self._features), batch_img_metas=[{"img_shape": self._image_size}]
        )
        return proposals.bboxes.cpu().numpy()

    def refine_boxes(self, stage_index: int, boxes: Array) -> Array:
        roi_head, tensor = self._model.roi_head, torch.tensor(boxes, device=self._device)
        rois = torch.nn.functional.pad(tensor, (1, 0))  # The first column is the batch index.
        deltas = roi_head._bbox_forward(stage_index, self._features, rois)["bbox_pred"]
        coder = roi_head.bbox_head[stage_index].bbox_coder
        return coder.decode(tensor, deltas, max_shape=self._image_size).cpu().numpy()
