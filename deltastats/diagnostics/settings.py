"""Diagnostics of recipe settings that have no effect, or that the framework cannot build."""

from collections.abc import Iterator

from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.matching.run import DEFAULT_RIDGE, Run
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.overrides import get_base_recipe
from deltastats.utils.text import format_numbers

THRESHOLD_UNDER_BACKGROUND = FindingType(
    "threshold-under-background",
    "error",
    "a positive threshold under the background threshold",
    "A box between the two would be both positive and background.",
    "Lower the background threshold too.",
    "The framework raises when it builds the matcher.",
    {"mmdet": "MMDetection builds it: positives win, and no box is ignored."},
)
UNEVEN_ANCHORS = FindingType(
    "uneven-anchors",
    "error",
    "levels with unequal numbers of anchors per cell",
    "One head is shared by all the levels.",
    "Use the same number of sizes and ratios on every level.",
    "The framework cannot build it, or raises in the first step.",
)
ANCHOR_COUNT = FindingType(
    "anchor-count",
    "info",
    "a different number of anchors per cell",
    "",
    "`deltastats export` writes the change to the head.",
    "The head's last layers change shape, so a checkpoint's cannot be loaded.",
)
UNUSED_SETTING = FindingType(
    "unused-setting", "warning", "a setting that has no effect", "", "Remove it.", ""
)
FINDING_TYPES = (THRESHOLD_UNDER_BACKGROUND, UNEVEN_ANCHORS, ANCHOR_COUNT, UNUSED_SETTING)

_IOU_MATCHER_KEYS = ("iou", "background_iou", "strict", "rescue", "rescue_floor")


def _diagnose_thresholds(recipe: RecipeSpec) -> Iterator[Finding]:
    for name, stage in recipe.stages.items():
        if stage.matcher == "iou" and stage.iou < (stage.background_iou or 0):
            yield THRESHOLD_UNDER_BACKGROUND.create_finding(
                recipe,
                1,
                stage=name,
                severity="warning" if recipe.framework == "mmdet" else "error",
                message=f"the positive threshold, {stage.iou:g}, is under the background "
                f"threshold, {stage.background_iou:g}",
                fix=f"Lower that too: --set stages.{name}.background_iou={stage.iou:g}",
            )


def _count_anchors_per_cell(recipe: RecipeSpec) -> list[int]:
    """Return the number of anchors per cell of each level, or one number if all are equal."""
    counts = AnchorGrid(recipe, recipe.anchors).shape_counts.tolist() if recipe.anchors else []
    return counts[:1] if len(set(counts)) == 1 else counts


def _diagnose_anchor_counts(recipe: RecipeSpec) -> Iterator[Finding]:
    if not recipe.anchors:
        return
    counts, stage = _count_anchors_per_cell(recipe), recipe.anchor_stage
    # SSD, which has paired sizes, has a separate head on each level.
    if len(counts) > 1 and not recipe.anchors.traits.paired_sizes and recipe.framework != "other":
        message = f"the levels have {format_numbers(counts)} anchors per cell"
        yield UNEVEN_ANCHORS.create_finding(recipe, 1, stage=stage, message=message)
    elif recipe.changed_from:
        before = _count_anchors_per_cell(get_base_recipe(recipe))
        if before in ([], counts):
            return
        message = (
            f"the anchors per cell change from {format_numbers(before)} to {format_numbers(counts)}"
        )
        yield ANCHOR_COUNT.create_finding(recipe, 1, stage=stage, message=message)


def _explain_unused_stage_key(recipe: RecipeSpec, stage_name: str, key: str) -> str | None:
    if not (stage := recipe.stages.get(stage_name)):
        return None
    if stage.matcher == "atss" and key in _IOU_MATCHER_KEYS:
        return "ATSS sets each box's own threshold"
    if stage.matcher != "atss" and key == "top_k":
        return "only ATSS has candidates"
    if stage.rescue == "none" and key == "rescue_floor":
        return "the stage has no low-quality matches"
    if stage.normalise != "weights" and key in ("weights", "means"):
        return "the framework computes its own constants"
    return None


def _explain_unused_key(run: Run, key: str, changed_keys: list[str]) -> str | None:
    """Return the reason that the setting `key` has no effect, or None if it has one."""
    recipe, (section, _, rest) = run.recipe, key.partition(".")
    if key == "resize.size" and recipe.resize.mode == "none":
        return "images are not resized; --input-size turns that on"
    if (
        key == "resize.size"
        and run.augmented_dataset.augment.sizes
        and "augment.sizes" not in changed_keys
    ):
        return "it is the test-time size, and training draws from augment.sizes; use --input-size"
    # --input-size changes both sections.
    if section == "augment" and not run.options.augment and "resize.size" not in changed_keys:
        return "--no-augment skips all augmentation"
    if section == "stages":
        stage_name, _, stage_key = rest.partition(".")
        if stage_key in ("cap", "batch") and not run.options.sampling:
            return "--no-sampling counts every positive"
        return _explain_unused_stage_key(recipe, stage_name, stage_key)
    return None


def _diagnose_unused_settings(run: Run) -> Iterator[Finding]:
    changed_keys = [change.partition(":")[0] for change in run.origin.changes]
    reasons = {key: _explain_unused_key(run, key, changed_keys) for key in changed_keys}
    has_features = any(file.read_features for file in run.options.proposals)
    if run.options.ridge != DEFAULT_RIDGE and not has_features:
        reasons["--ridge"] = "no proposal file holds features"
    for key, reason in reasons.items():
        if reason:
            yield UNUSED_SETTING.create_finding(
                None, 1, message=f"{key} has no effect here: {reason}"
            )


def diagnose_settings(run: Run) -> Iterator[Finding]:
    """Yield the findings on the recipe and options of `run`."""
    yield from _diagnose_thresholds(run.recipe)
    yield from _diagnose_anchor_counts(run.recipe)
    yield from _diagnose_unused_settings(run)
