"""Export a recipe's changes as prototxt for the layers of Caffe SSD."""

from collections.abc import Iterator

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    ExportPlan,
    UnsupportedSettingError,
    make_stage_keys,
)
from deltastats.frameworks.snippet_values import format_literal, simplify_numbers

INSTRUCTIONS = "Replace the same keys in your prototxt files with these, and keep their other keys."


def _export_sizes(plan: ExportPlan) -> Iterator[str]:
    if not snippet_values.is_ssd_in_pixels(plan.anchors[0]):
        raise UnsupportedSettingError("Caffe requires SSD anchors with sizes in pixels")
    for level, (sizes, ratios) in enumerate(
        snippet_values.require_fixed_strides(plan).get_level_settings(), start=1
    ):
        min_size, max_size = simplify_numbers(sizes)
        yield f"# In PriorBox layer {level}. Both heads need {2 + 2 * len(ratios)} boxes per cell."
        yield f"prior_box_param {{\n  min_size: {min_size}\n  max_size: {max_size}"
        yield from (f"  aspect_ratio: {ratio}" for ratio in simplify_numbers(ratios))
        yield "}"


def _export_variances(plan: ExportPlan, name: str) -> Iterator[str]:
    yield "# In every PriorBox layer. Caffe's variance is the standard deviation, not its square."
    yield "prior_box_param {"
    yield from (
        f"  variance: {format_literal(std)}"
        for std in snippet_values.compute_stds(plan.recipe.stages[name])
    )
    yield "}"


def _export_loss(plan: ExportPlan, name: str) -> Iterator[str]:
    background, positive = plan.resolve_thresholds(name)
    yield "multibox_loss_param {"
    yield f"  overlap_threshold: {format_literal(positive)}"
    yield f"  neg_overlap: {format_literal(background)}"
    yield f"  loc_weight: {format_literal(plan.recipe.stages[name].loss_weight)}"
    yield "}"


def generate_lines(plan: ExportPlan) -> list[str]:
    """Return the lines of the snippet."""
    name = snippet_values.select_single_stage(plan, "SSD has one stage")
    return [
        *plan.export_keys(ANCHOR_KEYS, _export_sizes),
        *plan.export_keys(make_stage_keys(name, "weights"), _export_variances, name),
        *plan.export_keys(
            make_stage_keys(name, "iou", "background_iou", "loss_weight"), _export_loss, name
        ),
    ]
