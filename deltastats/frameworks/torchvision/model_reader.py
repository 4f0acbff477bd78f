"""Read the recipe of a live torchvision model, which has no config file."""

import math
import warnings
from typing import Any

from deltastats.frameworks.torchvision.anchor_recovery import (
    read_anchor_levels,
    read_default_box_levels,
)
from deltastats.frameworks.torchvision.snippet import LOSS_NAMES
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.stage import StageKind
from deltastats.recipe.tables import RecipeTable, build_recipe, make_sampler_table, resolve_extends
from deltastats.recording.hooks import unwrap_compiled, unwrap_model
from deltastats.utils.errors import InputError

# An input side that is a multiple of every common stride, for measuring the strides.
_PROBE_SIDE = 512
# An input size that no stride divides, for checking how the backbone rounds.
_INDIVISIBLE_SIZE = (333, 401)


def _require_builtin_class(component: Any, *names: str) -> Any:
    """Return `component` if it is one of torchvision's `names`. A subclass may differ."""
    component = unwrap_compiled(component)
    component_class = type(component)
    if component_class.__name__ not in names or not component_class.__module__.startswith(
        "torchvision."
    ):
        raise InputError(
            f"{component_class.__name__} is not supported: expected torchvision's "
            f"{' or '.join(names)}. "
            "Measure this model with deltastats.record"
        )
    return component


def _measure_feature_maps(model: Any, width: int, height: int) -> list[list[int]]:
    """Return [columns, rows] of each feature map. The backbone runs without changing its state."""
    import torch

    training_modes = [(module, module.training) for module in model.backbone.modules()]
    try:
        model.backbone.eval()
        with torch.no_grad():
            channels = len(model.transform.image_mean)
            blank_image = next(model.parameters()).new_zeros(1, channels, height, width)
            outputs = unwrap_compiled(model.backbone)(blank_image)
    finally:
        for module, training in training_modes:
            module.training = training
    feature_maps = outputs.values() if isinstance(outputs, dict) else [outputs]
    return [[feature_map.shape[-1], feature_map.shape[-2]] for feature_map in feature_maps]


def _read_levels(model: Any) -> RecipeTable:
    multiple, fixed_size = model.transform.size_divisible, model.transform.fixed_size
    if fixed_size:
        width, height = (math.ceil(side / multiple) * multiple for side in fixed_size)
        cells = _measure_feature_maps(model, width, height)
        return {"cells": cells, "strides": [width / columns for columns, _ in cells]}
    strides = [
        2 ** round(math.log2(_PROBE_SIDE / columns))
        for columns, _ in _measure_feature_maps(model, _PROBE_SIDE, _PROBE_SIDE)
    ]
    padded_size = [math.ceil(side / multiple) * multiple for side in _INDIVISIBLE_SIZE]
    if _measure_feature_maps(model, *padded_size) != [
        [math.ceil(side / stride) for side in padded_size] for stride in strides
    ]:
        raise InputError(
            "the backbone's feature maps are not ceil(size / stride), which is not supported"
        )
    return {"strides": strides}


def _read_anchors(model: Any, generator: Any) -> tuple[RecipeTable, list[str]]:
    """Return the anchor table, and an assumption if the generator's attributes are out of date."""
    generator, table = (
        _require_builtin_class(generator, "AnchorGenerator", "DefaultBoxGenerator"),
        _read_levels(model),
    )
    name = type(generator).__name__
    if name == "AnchorGenerator":
        levels, matches_attributes = read_anchor_levels(generator)
        table |= {"shapes": "rounded", "offset": 0, "spacing": "floor"}
    else:
        levels, matches_attributes = read_default_box_levels(generator)
        table |= {
            "shapes": "ssd-relative",
            "strides": list(generator.steps or table["strides"]),
            "spacing": "stride" if generator.steps else "even",
            "offset": 0.5,
            "cap_at_image": generator.clip,
        }
    table |= {"sizes": [sizes for sizes, _ in levels], "ratios": [ratios for _, ratios in levels]}
    if matches_attributes:
        return table, []
    return table, [
        "The anchor generator's sizes or ratios were assigned after it was built, which does "
        "nothing in torchvision. These are the anchors that it uses. To change them, assign "
        f"the model a new {name}."
    ]


def _read_stage(model: Any, kind: StageKind, head: Any, coder: Any) -> RecipeTable:
    matcher = _require_builtin_class(head.proposal_matcher, "Matcher", "SSDMatcher")
    rescue = "own-best" if matcher.allow_low_quality_matches else "none"
    table = {
        "iou": matcher.high_threshold,
        "background_iou": matcher.low_threshold,
        "rescue": "claim-first" if type(matcher).__name__ == "SSDMatcher" else rescue,
        "weights": list(map(float, _require_builtin_class(coder, "BoxCoder").weights)),
        # Only an exported snippet sets box_loss_weights.
        "loss_weight": getattr(model, "box_loss_weights", {}).get(LOSS_NAMES[kind], 1),
    }
    if hasattr(head, "fg_bg_sampler"):
        sampler = _require_builtin_class(head.fg_bg_sampler, "BalancedPositiveNegativeSampler")
        table |= make_sampler_table(sampler.batch_size_per_image, sampler.positive_fraction)
    return table


def _read_two_stage(model: Any) -> RecipeTable:
    rpn, heads = (
        _require_builtin_class(model.rpn, "RegionProposalNetwork"),
        _require_builtin_class(model.roi_heads, "RoIHeads"),
    )
    anchors, assumptions = _read_anchors(model, rpn.anchor_generator)
    # A custom predictor may lack this layer; num_classes is then 0, which means unknown.
    classifier = getattr(heads.box_predictor, "cls_score", None)
    return {
        "extends": "torchvision/faster-rcnn",
        "assumptions": assumptions,
        "proposals": rpn._post_nms_top_n["training"],
        "loader": {
            "num_classes": getattr(classifier, "out_features", 0),
            "masks": "bitmap" if heads.has_mask() else "none",
        },
        "anchors": anchors,
        "stages": {
            "rpn": _read_stage(model, StageKind.RPN, rpn, rpn.box_coder),
            "roi": _read_stage(model, StageKind.ROI, heads, heads.box_coder),
        },
    }


def _read_one_stage(model: Any, is_ssd: bool) -> RecipeTable:
    regression_head, classifier = model.head.regression_head, model.head.classification_head
    anchors, assumptions = _read_anchors(model, model.anchor_generator)
    stage = _read_stage(
        model, StageKind.DENSE, model, getattr(regression_head, "box_coder", model.box_coder)
    )
    if getattr(regression_head, "_loss_type", "l1") not in ("l1", "smooth_l1"):
        stage["loss"] = "boxes"
    return {
        "extends": "torchvision/ssd300" if is_ssd else "torchvision/retinanet",
        "assumptions": assumptions,
        "loader": {
            "num_classes": getattr(classifier, "num_columns" if is_ssd else "num_classes", 0)
        },
        "anchors": anchors,
        "stages": {"dense": stage},
    }


def _read_transform(model: Any) -> RecipeTable:
    """Return the recipe's resize and augment tables."""
    transform = _require_builtin_class(model.transform, "GeneralizedRCNNTransform")
    if not transform.fixed_size and isinstance(transform.min_size, int):
        raise InputError(
            "transform.min_size is a number, on which torchvision raises; "
            f"assign ({transform.min_size},) instead"
        )
    resize: RecipeTable = {"pad_multiple": transform.size_divisible}
    augment: RecipeTable = {}
    if transform.fixed_size:
        resize |= {"mode": "warp", "size": list(transform.fixed_size)}
    else:
        sizes = [[int(min_size), int(transform.max_size)] for min_size in transform.min_size]
        resize |= {"mode": "fit", "size": sizes[-1]}
        augment["sizes"] = sizes if len(sizes) > 1 else []
    if getattr(transform, "_skip_resize", False):
        augment["unsupported"] = ["its own resizing (_skip_resize)"]
    if "SSDLite" in type(unwrap_compiled(model.backbone)).__name__:
        augment["zoom_out"] = 0
    return {"resize": resize, "augment": augment}


def read_model_recipe(model: Any) -> RecipeSpec:
    """Return the recipe of a torchvision R-CNN, RetinaNet or SSD `model`."""
    model = unwrap_model(model)
    class_names = {
        base.__name__ for base in type(model).__mro__ if base.__module__.startswith("torchvision.")
    }
    if "GeneralizedRCNN" in class_names:
        table = _read_two_stage(model)
    elif class_names & {"RetinaNet", "SSD"}:
        table = _read_one_stage(model, is_ssd="SSD" in class_names)
    else:
        raise InputError(
            f"{type(model).__name__} is not supported: from_model reads torchvision's R-CNNs, "
            "RetinaNet and SSD, which regress from anchors. For another framework, give its config"
        )
    for assumption in table["assumptions"]:
        warnings.warn(assumption, stacklevel=3)  # The caller of Recipe.from_model.
    name = f"torchvision {type(model).__name__}"
    return build_recipe(resolve_extends(table | _read_transform(model) | {"name": name}))
