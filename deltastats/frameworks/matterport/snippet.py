"""Export a recipe's changes as attributes of a Config subclass of Matterport's Mask R-CNN."""

from collections.abc import Iterator

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    ExportPlan,
    UnsupportedSettingError,
    make_stage_keys,
)
from deltastats.frameworks.snippet_values import format_literal, round_significant, simplify_numbers

_STRIDES = (4, 8, 16, 32, 64)


INSTRUCTIONS = (
    "Paste this into your Config subclass. It takes standard deviations in the order y, x, "
    "h, w, and ratios as width / height."
)


def _export_anchors(plan: ExportPlan) -> Iterator[str]:
    anchors, _ = plan.anchors
    ratios = snippet_values.require_shared_ratios(anchors)
    if anchors.strides != _STRIDES or any(len(sizes) > 1 for sizes in anchors.sizes):
        raise UnsupportedSettingError("Matterport requires one size on each of the strides 4 to 64")
    sizes = simplify_numbers(size for (size,), _ in anchors.get_level_settings())
    yield f"RPN_ANCHOR_SCALES = {format_literal(tuple(sizes))}"
    yield f"RPN_ANCHOR_RATIOS = {format_literal(round_significant(1 / ratio for ratio in ratios))}"


def _export_stds(plan: ExportPlan, name: str) -> Iterator[str]:
    key = "BBOX_STD_DEV" if name in plan.recipe.roi_stages else "RPN_BBOX_STD_DEV"
    stds = snippet_values.reorder_y_first(snippet_values.compute_stds(plan.recipe.stages[name]))
    yield f"{key} = np.array({format_literal(stds)})"


def generate_lines(plan: ExportPlan) -> list[str]:
    """Return the lines of the snippet."""
    code = plan.export_keys(ANCHOR_KEYS, _export_anchors)
    for name in plan.stages:
        if name in plan.recipe.roi_stages[1:]:
            plan.omit_stage(name, "Matterport's Mask R-CNN has no cascade")
        else:
            code += plan.export_keys(make_stage_keys(name, "weights"), _export_stds, name)
    return code
