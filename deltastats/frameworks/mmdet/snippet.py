"""Export a recipe's changes as Python code for the end of an MMDetection 3 config."""

from collections.abc import Iterator

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    SIZE_KEYS,
    ExportPlan,
    UnsupportedSettingError,
    make_stage_keys,
)
from deltastats.frameworks.mmdet.snippet_functions import RESIZE_FUNCTION, SET_FUNCTION
from deltastats.frameworks.mmdet.stage_paths import get_stage_paths
from deltastats.frameworks.snippet_values import (
    RESNET_LEVELS,
    ConfigSetting,
    format_literal,
    round_significant,
    simplify_numbers,
)
from deltastats.recipe.anchors import Anchors
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.steps import CropStep, PadStep, ResizeStep, walk_steps

START_LEVEL_KEY = "model.neck.start_level"
_TRAIN_VARIABLES = ["train_dataloader", "train_pipeline"]
_TEST_VARIABLES = ["val_dataloader", "test_dataloader", "test_pipeline"]


INSTRUCTIONS = (
    "Paste this at the very end of your MMDetection 3 config. It works with or without a "
    "_base_, and whether or not the file restates the heads. For a config of its own with plain "
    "overrides, add --output FILE.py to the command."
)


def _export_neck(plan: ExportPlan) -> Iterator[ConfigSetting]:
    levels, base_levels = map(snippet_values.require_pyramid_levels, plan.anchors)
    if levels[0] != base_levels[0]:
        yield START_LEVEL_KEY, RESNET_LEVELS.index(levels[0])
    if min(levels[-1], base_levels[-1]) < RESNET_LEVELS[-1]:
        yield "model.neck.end_level", RESNET_LEVELS.index(min(levels[-1], RESNET_LEVELS[-1]))
    yield "model.neck.num_outs", len(levels)
    pooled_strides = [2**level for level in levels if level in RESNET_LEVELS]
    if plan.recipe.roi_stages and pooled_strides != [
        2**level for level in base_levels if level in RESNET_LEVELS
    ]:
        yield "model.roi_head.bbox_roi_extractor.featmap_strides", pooled_strides
        if plan.recipe.loader.masks != "none":
            yield "model.roi_head.mask_roi_extractor.featmap_strides", pooled_strides


def _factor_anchor_sizes(anchors: Anchors) -> tuple[list[float] | None, list[float]]:
    """Return (base_sizes, scales), whose products are the sizes. None means the strides."""
    if scales := snippet_values.find_shared_scales(anchors, anchors.base_sizes or anchors.strides):
        return simplify_numbers(anchors.base_sizes) or None, scales
    smallest = [sizes[0] for sizes, _ in anchors.get_level_settings()]
    # The offset is a fraction of the base size, so another base size would move the centres.
    if not anchors.offset and (scales := snippet_values.find_shared_scales(anchors, smallest)):
        return simplify_numbers(smallest), scales
    raise UnsupportedSettingError(
        "the sizes must be one list of scales, times a base size for each level"
    )


def _export_anchors(plan: ExportPlan, generator: str) -> Iterator[ConfigSetting]:
    anchors, _ = plan.anchors
    if snippet_values.is_ssd_in_pixels(anchors):
        pairs, ratios = zip(
            *snippet_values.require_fixed_strides(plan).get_level_settings(), strict=True
        )
        yield f"{generator}.min_sizes", simplify_numbers(size for size, _ in pairs)
        yield f"{generator}.max_sizes", simplify_numbers(max_size for _, max_size in pairs)
        yield f"{generator}.ratios", [simplify_numbers(level) for level in ratios]
        return
    yield f"{generator}.ratios", simplify_numbers(snippet_values.require_shared_ratios(anchors))
    base_sizes, scales = _factor_anchor_sizes(anchors)
    yield f"{generator}.scales", snippet_values.single_precision(scales)
    yield f"{generator}.base_sizes", base_sizes
    yield f"{generator}.octave_base_scale", None  # It is mutually exclusive with scales.
    yield f"{generator}.scales_per_octave", None
    if plan.is_changed("anchors.strides"):
        yield f"{generator}.strides", simplify_numbers(anchors.strides)
        yield from _export_neck(plan)


def _export_thresholds(plan: ExportPlan, name: str, assigner: str) -> Iterator[ConfigSetting]:
    background, positive = plan.resolve_thresholds(name)
    yield f"{assigner}.pos_iou_thr", positive
    yield f"{assigner}.neg_iou_thr", background


def _export_low_quality_matching(
    plan: ExportPlan, name: str, assigner: str
) -> Iterator[ConfigSetting]:
    stage = plan.recipe.stages[name]
    if stage.matcher == "atss" or stage.rescue not in ("none", "claim-all", "claim-first"):
        raise UnsupportedSettingError("MMDetection's assigner has no such rule")
    yield f"{assigner}.match_low_quality", stage.rescue != "none"
    yield f"{assigner}.gt_max_assign_all", stage.rescue != "claim-first"
    yield f"{assigner}.min_pos_iou", stage.rescue_floor


def _export_coder(plan: ExportPlan, name: str, coder: str) -> Iterator[ConfigSetting]:
    stage = plan.recipe.stages[name]
    yield f"{coder}.type", "DeltaXYWHBBoxCoder"  # The head may not define a coder.
    yield f"{coder}.target_means", round_significant(stage.means)
    yield f"{coder}.target_stds", snippet_values.compute_stds(stage)


def _export_sampler(plan: ExportPlan, name: str, sampler: str) -> Iterator[ConfigSetting]:
    stage = plan.recipe.stages[name]
    yield f"{sampler}.num", stage.batch
    yield f"{sampler}.pos_fraction", snippet_values.compute_positive_fraction(stage)


def _export_stage(plan: ExportPlan, name: str) -> Iterator[ConfigSetting]:
    (head, train_cfg), recipe = get_stage_paths(name), plan.recipe
    assigner, generator = f"{train_cfg}.assigner", f"{head}.anchor_generator"
    is_ssd = name == "dense" and recipe.anchors and recipe.anchors.traits.paired_sizes
    if name == recipe.anchor_stage:
        yield from plan.export_keys(ANCHOR_KEYS, _export_anchors, generator)
        yield from plan.copy_setting("anchors.border", f"{train_cfg}.allowed_border")
        if not is_ssd:
            yield from plan.copy_setting("anchors.offset", f"{generator}.center_offset")
    yield from plan.export_keys(
        make_stage_keys(name, "iou", "background_iou"), _export_thresholds, name, assigner
    )
    yield from plan.export_keys(
        make_stage_keys(name, "rescue", "rescue_floor"),
        _export_low_quality_matching,
        name,
        assigner,
    )
    if recipe.stages[name].matcher == plan.base.stages[name].matcher == "atss":
        yield from plan.copy_setting(f"stages.{name}.top_k", f"{assigner}.topk")
    yield from plan.export_keys(
        make_stage_keys(name, "weights", "means"), _export_coder, name, f"{head}.bbox_coder"
    )
    if is_ssd:
        plan.omit_keys(
            make_stage_keys(name, "loss_weight"), "MMDetection's SSD head has no such key"
        )
    else:
        yield from plan.copy_setting(f"stages.{name}.loss_weight", f"{head}.loss_bbox.loss_weight")
    if plan.base.stages[name].batch:
        sampler = f"{train_cfg}.sampler"
        yield from plan.export_keys(
            make_stage_keys(name, "cap", "batch"), _export_sampler, name, sampler
        )
        yield from plan.copy_setting(
            f"stages.{name}.append_truth", f"{sampler}.add_gt_as_proposals"
        )


def _convert_sizes(recipe: RecipeSpec, sizes: tuple[tuple[int, int], ...]) -> list[tuple[int, ...]]:
    """Return `sizes` in MMDetection's order, which has the longest side first."""
    return [size[::-1] if recipe.resize.mode == "fit" else size for size in sizes]


def list_input_scales(plan: ExportPlan) -> list[tuple[list[str], list[tuple[int, ...]]]]:
    """Return the config variables and their resize scales, for training and for testing."""
    recipe, base = plan.recipe, plan.base
    snippet_values.check_resize_mode(plan, "fit", "warp")
    has_sized_steps = any(
        isinstance(step, ResizeStep | CropStep | PadStep) for step in walk_steps(base.augment.steps)
    )
    if has_sized_steps or any(base.resize.pad_size) or base.augment.unsupported:
        raise UnsupportedSettingError(
            "other steps of the pipeline may hold sizes that must change with it"
        )
    sizes = snippet_values.get_training_sizes(recipe)
    had_single_size = len(snippet_values.get_training_sizes(base)) == 1
    if len(sizes) > 1 and (had_single_size or plan.is_changed("augment.size_sampling")):
        raise UnsupportedSettingError(
            "these sizes need another kind of resize step in the pipeline"
        )
    if len(sizes) == 1 and base.augment.size_sampling == "range":
        sizes *= 2  # RandomResize draws between two.
    return [
        (_TRAIN_VARIABLES, _convert_sizes(recipe, sizes)),
        (_TEST_VARIABLES, _convert_sizes(recipe, (recipe.resize.size,))),
    ]


def _format_resize_calls(plan: ExportPlan) -> Iterator[str]:
    for names, scales in list_input_scales(plan):
        yield f"deltastats_resize(globals(), {format_literal(names)}, {format_literal(scales)})"


def get_base_start_level(plan: ExportPlan) -> int:
    """Return the neck's start_level in the base, if its backbone's first output has stride 4."""
    return RESNET_LEVELS.index(snippet_values.require_pyramid_levels(plan.anchors[1])[0])


def _format_set_call(plan: ExportPlan, key: str, value: object) -> str:
    precondition = f", was={get_base_start_level(plan)}" if key == START_LEVEL_KEY else ""
    return (
        f"deltastats_set(globals(), {format_literal(key)}, {format_literal(value)}{precondition})"
    )


def list_model_settings(plan: ExportPlan) -> list[ConfigSetting]:
    """Return the dotted config key and the value of each change under `model`."""
    settings = [setting for name in plan.stages for setting in _export_stage(plan, name)]
    settings += plan.copy_setting("resize.pad_multiple", "model.data_preprocessor.pad_size_divisor")
    if "rpn" in plan.stages and plan.recipe.roi_stages:
        settings += plan.copy_setting("proposals", "model.train_cfg.rpn_proposal.max_per_img")
    return settings


def generate_lines(plan: ExportPlan) -> list[str]:
    """Return the lines of the snippet."""
    code = []
    if calls := [_format_set_call(plan, key, value) for key, value in list_model_settings(plan)]:
        code += ["", SET_FUNCTION, "", *calls, "del deltastats_set"]
    if calls := plan.export_keys(SIZE_KEYS, _format_resize_calls):
        code += ["", RESIZE_FUNCTION, "", *calls, "del deltastats_resize"]
    return code
