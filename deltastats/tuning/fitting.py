"""Decisions on the anchors, thresholds and weights. docs/training.md has the evidence."""

from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from deltastats.diagnostics.anchor_mismatch import ANCHOR_RECALL_IOU
from deltastats.geometry.boxes import compute_areas
from deltastats.matching.run import Run
from deltastats.recipe.anchors import Anchors
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.stage import StageKind, StageRecipe
from deltastats.report.build import build_report
from deltastats.stats.measurement import measure_stage
from deltastats.stats.results import Stage
from deltastats.stats.summary import add_breakdowns, summarize_stage
from deltastats.stats.verdict import select_weights
from deltastats.tuning.result import Decision, Reason, Setting
from deltastats.tuning.sampling import FULL_WEIGHT_BOX_COUNT, BoxSample, TuningSplit, sample_boxes
from deltastats.tuning.search import search_anchors
from deltastats.tuning.search_space import build_search_space
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_text

SEARCH_BOX_COUNT, VALIDATION_BOX_COUNT = 2_000, 8_000
SUFFICIENT_RECALL, SUFFICIENT_GAIN = 0.8, 0.1
"""In class-averaged anchor recall. Above SUFFICIENT_RECALL, new anchors did not improve AP."""
MIN_GAIN = 0.03
"""At a low recall, a relative gain of 50% also suffices if the absolute gain is at least this."""
SUFFICIENT_CLASS_GAIN = 0.6
"""A gain in one class's recall that justifies a change by itself."""
MAX_CLASS_LOSS = 0.1
"""Maximum decrease in any one class's recall."""
SMALL_BOX_STRIDES = 2.5
"""Box size in finest strides below which a box between four cells cannot reach IoU 0.5."""


class ThresholdRule(NamedTuple):
    """The lower IoU thresholds that apply to one type of stage."""

    default_thresholds: tuple[float, float]
    """The default positive and background thresholds, the only ones that are lowered."""
    threshold_by_size: dict[float, float]
    """Positive threshold by size in finest strides; it applies if most boxes are smaller."""


THRESHOLD_RULES = {
    StageKind.DENSE: ThresholdRule((0.5, 0.4), {SMALL_BOX_STRIDES: 0.4}),
    # An RPN's convergence depends on its positives. IoU 0.7 needs boxes twice as large as 0.5.
    StageKind.RPN: ThresholdRule((0.7, 0.3), {SMALL_BOX_STRIDES: 0.3, 2 * SMALL_BOX_STRIDES: 0.5}),
}
LOWERED_BACKGROUND_IOU = 0.3


def make_keep_decision(setting: Setting, reason: Reason, text: str) -> Decision:
    return Decision(setting=setting, action="keep", reason=reason, text=text)


def measure_anchor_stage(run: Run) -> Stage:
    """Measure the anchor stage with the recipe's matcher, omitting histograms and influence."""
    stage_name = run.recipe.anchor_stage
    assert stage_name is not None
    measurement = measure_stage(run, stage_name)
    stage = summarize_stage(
        stage_name,
        run.recipe.stages[stage_name],
        measurement,
        is_hard_coded=run.recipe.has_hard_coded_weights(stage_name),
    )
    add_breakdowns(stage, measurement, run)
    return structs.replace(stage, histograms=None, influence=None)


def get_anchor_stage(recipe: RecipeSpec) -> StageRecipe:
    assert recipe.anchor_stage is not None
    return recipe.stages[recipe.anchor_stage]


def replace_anchor_stage(recipe: RecipeSpec, **changes: Any) -> RecipeSpec:
    """Return `recipe` with `changes` applied to the fields of its anchor stage."""
    assert recipe.anchor_stage is not None
    stage = structs.replace(get_anchor_stage(recipe), **changes)
    return structs.replace(recipe, stages=recipe.stages | {recipe.anchor_stage: stage})


def _compute_standard_error(boxes: BoxSample, values: Array, weights: Array) -> float:
    """Return the standard error of the weighted mean of `values`, clustered by image."""
    weights = weights / weights.sum()
    image_residuals = np.bincount(boxes.image_indices, weights * (values - weights @ values))
    return float(np.sqrt(image_residuals @ image_residuals))


def _find_class_above(boxes: BoxSample, values: Array, limit: float) -> str | None:
    """Return the name of a class whose mean of `values` exceeds `limit` and 2 standard errors."""
    means = boxes.compute_class_means(values)
    candidate_mask = (means > limit) & (boxes.annotation_counts >= FULL_WEIGHT_BOX_COUNT)
    for class_index in np.flatnonzero(candidate_mask):
        class_mask = boxes.class_indices == class_index
        if means[class_index] > 2 * _compute_standard_error(boxes, values, class_mask):
            return sanitize_text(boxes.class_names[class_index], 40)
    return None


def _validate_anchors(
    boxes: BoxSample, current_anchors: Anchors, proposed_anchors: Anchors
) -> Decision:
    """Decide between two sets of anchors by their class-averaged recall on held-out `boxes`."""
    old_mask, new_mask = (
        boxes.compute_best_ious(anchors) >= ANCHOR_RECALL_IOU
        for anchors in (current_anchors, proposed_anchors)
    )
    gains = new_mask.astype(float) - old_mask
    old_recall = boxes.box_weights @ old_mask
    new_recall = boxes.box_weights @ new_mask
    summary = f"class-averaged anchor recall at IoU {ANCHOR_RECALL_IOU} is {old_recall:.0%}"
    required_gain = np.clip(old_recall / 2, MIN_GAIN, SUFFICIENT_GAIN)
    if old_recall >= SUFFICIENT_RECALL or new_recall - old_recall < required_gain:
        if not (improved_class := _find_class_above(boxes, gains, SUFFICIENT_CLASS_GAIN)):
            text = f"{summary}, which is a good fit"
            if old_recall < SUFFICIENT_RECALL:
                text = f"{summary}, and {new_recall:.0%} with the best anchors found"
            return make_keep_decision("anchors", "small-gain", text)
        text = (
            f"most boxes of {improved_class} reach IoU {ANCHOR_RECALL_IOU} only with the new "
            "anchors"
        )
    elif new_recall - old_recall < 2 * _compute_standard_error(boxes, gains, boxes.box_weights):
        return make_keep_decision(
            "anchors", "too-few", f"{summary}; the gain is not significant on so few images"
        )
    else:
        text = f"{summary}, and {new_recall:.0%} with the new anchors"
    if degraded_class := _find_class_above(boxes, -gains, MAX_CLASS_LOSS):
        return make_keep_decision(
            "anchors", "class-loses", f"the best anchors found lower the recall of {degraded_class}"
        )
    return Decision(setting="anchors", action="change", reason="gain", text=text)


def fit_anchors(split: TuningSplit, recipe: RecipeSpec) -> tuple[RecipeSpec, Decision]:
    """Search for anchors, and return `recipe` with them if they improve held-out recall."""
    assert recipe.anchors is not None
    stage = get_anchor_stage(recipe)
    if stage.matcher == "atss":
        text = "ATSS sets a threshold for each box, so anchor shapes have little effect"
        return recipe, make_keep_decision("anchors", "atss", text)
    counts = {(len(sizes), len(ratios)) for sizes, ratios in recipe.anchors.get_level_settings()}
    if len(counts) > 1 and not recipe.anchors.traits.paired_sizes:
        text = "the search requires the same number of sizes and ratios on every level"
        return recipe, make_keep_decision("anchors", "uneven-levels", text)
    search_boxes = sample_boxes(split.class_balanced.with_recipe(recipe), SEARCH_BOX_COUNT)
    validation_boxes = sample_boxes(split.held_out.with_recipe(recipe), VALIDATION_BOX_COUNT)
    if not len(search_boxes.class_indices) or not len(validation_boxes.class_indices):
        return recipe, make_keep_decision("anchors", "too-few", "no box is left after resizing")
    proposed_anchors = search_anchors(
        build_search_space(recipe), search_boxes, recipe.anchors, stage.iou
    )
    decision = _validate_anchors(validation_boxes, recipe.anchors, proposed_anchors)
    if decision.action == "keep":
        return recipe, decision
    return structs.replace(recipe, anchors=proposed_anchors), decision


def fit_thresholds(split: TuningSplit, recipe: RecipeSpec) -> tuple[RecipeSpec, Decision]:
    """Lower the default IoU thresholds if most boxes are small relative to the finest stride."""
    assert recipe.anchors is not None and recipe.anchor_stage is not None
    stage = get_anchor_stage(recipe)
    if stage.matcher == "atss":
        return recipe, make_keep_decision("thresholds", "atss", "ATSS computes its own thresholds")
    rule = THRESHOLD_RULES[StageKind.from_stage_name(recipe.anchor_stage)]
    if (stage.iou, stage.background_iou) != rule.default_thresholds:
        text = "lower values were tested in training only from {} and {}".format(
            *rule.default_thresholds
        )
        return recipe, make_keep_decision("thresholds", "no-evidence", text)
    boxes = sample_boxes(split.class_balanced.with_recipe(recipe), SEARCH_BOX_COUNT)
    sizes_in_strides = np.sqrt(compute_areas(boxes.corners)) / min(recipe.anchors.strides)
    thresholds = [
        iou
        for size, iou in rule.threshold_by_size.items()
        if boxes.box_weights @ (sizes_in_strides < size) > 0.5
    ]
    if not thresholds:
        text = "lower values improved AP only where most boxes are small for the stride"
        return recipe, make_keep_decision("thresholds", "no-evidence", text)
    text = "class-averaged, most boxes are small for the stride, where lower values improved AP"
    decision = Decision(setting="thresholds", action="change", reason="small-boxes", text=text)
    changed = replace_anchor_stage(
        recipe, iou=min(thresholds), background_iou=LOWERED_BACKGROUND_IOU
    )
    return changed, decision


def fit_weights(run: Run, measured_weights: bool) -> tuple[RecipeSpec, Decision]:
    """Apply the verdicts that `compute` gives for `run`, which has the fitted anchors.

    They come from all images: a sample has wider intervals, and could get another verdict.
    """
    stages, texts = dict(run.recipe.stages), []
    for stage in build_report(run).stages:
        weights, text = select_weights(stage, measured_weights)
        if weights:
            stages[stage.name] = structs.replace(stages[stage.name], weights=tuple(weights))
        if stage.name == run.recipe.anchor_stage:
            texts.append(text)
        elif weights:
            texts.append(f"{stage.name}: {text}")
    recipe = structs.replace(run.recipe, stages=stages)
    return recipe, Decision(
        setting="weights",
        action="keep" if recipe == run.recipe else "change",
        reason="chosen" if measured_weights else "verdict",
        text="; ".join(texts),
    )
