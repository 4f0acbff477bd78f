"""Export a recipe's changes as a Detectron2 YAML file."""

import math
from collections.abc import Iterator
from typing import Any

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    SIZE_KEYS,
    ExportPlan,
    UnsupportedSettingError,
    make_stage_keys,
)
from deltastats.frameworks.snippet_values import (
    RESNET_LEVELS,
    ConfigSetting,
    format_literal,
    round_significant,
    simplify_numbers,
)
from deltastats.recipe.stage import StageKind

_ANCHOR_SECTIONS = {"rpn": "MODEL.RPN", "dense": "MODEL.RETINANET"}
_HEADS, _BOX_HEAD, _CASCADE = "MODEL.ROI_HEADS", "MODEL.ROI_BOX_HEAD", "MODEL.ROI_BOX_CASCADE_HEAD"
# The pyramid of an R-CNN ends with p6, pooled from p5.
_POOLED_LEVEL = 6


INSTRUCTIONS = (
    "Save this as a file of its own, such as tuned.yaml. Then name your config under _BASE_ "
    'below, or call cfg.merge_from_file("tuned.yaml") after loading it. Do not add this text '
    "to the end of a config: in YAML a second MODEL would replace the first, so the --- line "
    "makes Detectron2 refuse that. `deltastats export --into CONFIG` merges the two for you."
)


def _export_levels(plan: ExportPlan, section: str) -> Iterator[ConfigSetting]:
    anchors, base_anchors = plan.anchors
    base_levels = snippet_values.require_pyramid_levels(base_anchors)
    levels = [math.log2(stride) for stride in anchors.strides]
    coarsest = max(base_levels[-1], _POOLED_LEVEL)
    if not set(levels) <= set(range(RESNET_LEVELS[0], coarsest + 1)):
        raise UnsupportedSettingError(
            f"this pyramid's strides are powers of two from 4 to {2**coarsest}"
        )
    if min(levels) < base_levels[0]:
        stages = [f"res{level}" for level in RESNET_LEVELS if level >= min(levels)]
        yield "MODEL.RESNETS.OUT_FEATURES", stages
        yield "MODEL.FPN.IN_FEATURES", stages
    yield f"{section}.IN_FEATURES", [f"p{level:g}" for level in levels]


def _export_anchors(plan: ExportPlan, section: str) -> Iterator[ConfigSetting]:
    anchors, _ = plan.anchors
    snippet_values.require_equal_anchor_counts(anchors)
    if plan.is_changed("anchors.strides"):
        yield from _export_levels(plan, section)
    yield "MODEL.ANCHOR_GENERATOR.SIZES", [simplify_numbers(sizes) for sizes in anchors.sizes]
    yield (
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
        [simplify_numbers(ratios) for ratios in anchors.ratios],
    )


def _export_border(plan: ExportPlan) -> Iterator[ConfigSetting]:
    border = plan.anchors[0].border
    if not float(border).is_integer():
        raise UnsupportedSettingError("Detectron2 takes whole pixels")
    yield "MODEL.RPN.BOUNDARY_THRESH", int(border)


def _export_input_size(plan: ExportPlan) -> Iterator[ConfigSetting]:
    recipe = plan.recipe
    if recipe.resize.mode == "none":
        yield from {"INPUT.MIN_SIZE_TRAIN": [0], "INPUT.MIN_SIZE_TEST": 0}.items()
        return
    min_sizes, max_sizes = zip(*snippet_values.get_training_sizes(recipe), strict=True)
    if recipe.resize.mode != "fit" or len(set(max_sizes)) > 1:
        raise UnsupportedSettingError(
            "Detectron2 keeps the aspect ratio, with one longest side in training"
        )
    yield "INPUT.MIN_SIZE_TRAIN", list(min_sizes)
    yield "INPUT.MIN_SIZE_TRAIN_SAMPLING", recipe.augment.size_sampling
    yield "INPUT.MAX_SIZE_TRAIN", max_sizes[0]
    yield "INPUT.MIN_SIZE_TEST", recipe.resize.size[0]
    yield "INPUT.MAX_SIZE_TEST", recipe.resize.size[1]


def _export_flip(plan: ExportPlan) -> Iterator[ConfigSetting]:
    augment = plan.recipe.augment
    names = {(0, 0): "none", (0.5, 0): "horizontal", (0, 0.5): "vertical"}
    if (probabilities := (augment.flip, augment.vertical_flip)) not in names:
        raise UnsupportedSettingError(
            "Detectron2 flips half of the images, in one direction, or none"
        )
    yield "INPUT.RANDOM_FLIP", names[probabilities]


def _export_thresholds(plan: ExportPlan, name: str, section: str) -> Iterator[ConfigSetting]:
    background, positive = plan.resolve_thresholds(name)
    has_gap = background < positive
    yield f"{section}.IOU_THRESHOLDS", [background, positive] if has_gap else [positive]
    yield f"{section}.IOU_LABELS", [0, -1, 1] if has_gap else [0, 1]


def _export_weights(plan: ExportPlan, name: str, section: str) -> Iterator[ConfigSetting]:
    yield f"{section}.BBOX_REG_WEIGHTS", round_significant(plan.recipe.stages[name].weights)


def _export_sampler(plan: ExportPlan, name: str, section: str) -> Iterator[ConfigSetting]:
    stage = plan.recipe.stages[name]
    yield f"{section}.BATCH_SIZE_PER_IMAGE", stage.batch
    yield f"{section}.POSITIVE_FRACTION", snippet_values.compute_positive_fraction(stage)


def _export_anchor_stage(plan: ExportPlan, name: str) -> Iterator[ConfigSetting]:
    section = _ANCHOR_SECTIONS[name]
    yield from plan.export_keys(ANCHOR_KEYS, _export_anchors, section)
    yield from plan.copy_setting("anchors.offset", "MODEL.ANCHOR_GENERATOR.OFFSET")
    yield from plan.export_keys(
        make_stage_keys(name, "iou", "background_iou"), _export_thresholds, name, section
    )
    yield from plan.export_keys(make_stage_keys(name, "weights"), _export_weights, name, section)
    if StageKind.from_stage_name(name) is StageKind.DENSE:
        plan.omit_keys(
            make_stage_keys(name, "loss_weight"), "Detectron2's RetinaNet has no such key"
        )
        yield from plan.copy_setting("stages.dense.beta", f"{section}.SMOOTH_L1_LOSS_BETA")
        return
    yield from plan.export_keys(["anchors.border"], _export_border)
    yield from plan.export_keys(
        make_stage_keys(name, "cap", "batch"), _export_sampler, name, section
    )
    yield from plan.copy_setting("stages.rpn.loss_weight", f"{section}.BBOX_REG_LOSS_WEIGHT")
    yield from plan.copy_setting("stages.rpn.beta", f"{section}.SMOOTH_L1_BETA")
    yield from plan.copy_setting("proposals", f"{section}.POST_NMS_TOPK_TRAIN")


def _export_cascade_thresholds(plan: ExportPlan, names: list[str]) -> Iterator[ConfigSetting]:
    ious = [plan.recipe.stages[name].iou for name in names]
    yield f"{_CASCADE}.IOUS", ious
    yield f"{_HEADS}.IOU_THRESHOLDS", ious[:1]  # Detectron2 asserts that the two agree.


def _export_cascade_weights(plan: ExportPlan, names: list[str]) -> Iterator[ConfigSetting]:
    weights = [round_significant(plan.recipe.stages[name].weights) for name in names]
    yield f"{_CASCADE}.BBOX_REG_WEIGHTS", weights


def _export_shared_setting(
    plan: ExportPlan, names: list[str], key: str, config_key: str
) -> Iterator[ConfigSetting]:
    values = {getattr(plan.recipe.stages[name], key) for name in names}
    if len(values) > 1:
        raise UnsupportedSettingError("the stages of Detectron2's cascade share one value")
    yield config_key, values.pop()


def _export_roi_stages(plan: ExportPlan, names: list[str]) -> Iterator[ConfigSetting]:
    def list_stage_keys(key: str) -> list[str]:
        return [f"stages.{name}.{key}" for name in names]

    first_name = names[0]
    if first_name == "roi":
        thresholds = make_stage_keys(first_name, "iou", "background_iou")
        yield from plan.export_keys(thresholds, _export_thresholds, first_name, _HEADS)
        yield from plan.export_keys(
            list_stage_keys("weights"), _export_weights, first_name, _BOX_HEAD
        )
    else:
        # The two lists give the number of stages, so they also add and remove one.
        stages = [f"stages.{name}" for name in {*names, *plan.base.roi_stages}]
        yield from plan.export_keys(
            list_stage_keys("iou") + stages, _export_cascade_thresholds, names
        )
        yield from plan.export_keys(
            list_stage_keys("weights") + stages, _export_cascade_weights, names
        )
    yield from plan.export_keys(
        make_stage_keys(first_name, "cap", "batch"), _export_sampler, first_name, _HEADS
    )
    yield from plan.copy_setting(
        f"stages.{first_name}.append_truth", f"{_HEADS}.PROPOSAL_APPEND_GT"
    )
    for key, config_key in {
        "loss_weight": "BBOX_REG_LOSS_WEIGHT",
        "beta": "SMOOTH_L1_BETA",
    }.items():
        yield from plan.export_keys(
            list_stage_keys(key), _export_shared_setting, names, key, f"{_BOX_HEAD}.{config_key}"
        )


def list_settings(plan: ExportPlan) -> list[ConfigSetting]:
    """Return the dotted config key and the value of each change."""
    result: list[ConfigSetting] = []
    if (name := plan.recipe.anchor_stage) and name in plan.stages:
        result += _export_anchor_stage(plan, name)
    if (names := plan.recipe.roi_stages) and names[0] in plan.stages:
        result += _export_roi_stages(plan, names)
    result += plan.export_keys(SIZE_KEYS, _export_input_size)
    return result + plan.export_keys(["augment.flip", "augment.vertical_flip"], _export_flip)


def _format_yaml_lines(table: dict[str, Any], indent: int = 0) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield f"{' ' * indent}{key}:"
            yield from _format_yaml_lines(value, indent + 2)
        else:
            yield f"{' ' * indent}{key}: {format_literal(value)}"


def generate_lines(plan: ExportPlan) -> list[str]:
    """Return the lines of the snippet."""
    name = plan.base.name
    config = name if name.lower().endswith((".yaml", ".yml")) else "your_config.yaml"
    body = list(_format_yaml_lines(snippet_values.nest_settings(list_settings(plan))))
    # Detectron2 cannot load a file with no key.
    return ["---", f"# _BASE_: {format_literal(config)}", *(body or ["MODEL: {}"])]


def generate_config_lines(plan: ExportPlan, base_reference: str) -> list[str]:
    """Return the lines of a config that inherits from the one at the path `base_reference`."""
    table = {"_BASE_": base_reference} | snippet_values.nest_settings(list_settings(plan))
    return list(_format_yaml_lines(table))
