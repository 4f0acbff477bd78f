"""Diagnostics of a stage's targets, whether measured, estimated or recorded from a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.geometry.coder import DELTA_NAMES
from deltastats.matching.run import Run
from deltastats.stats.delta_accumulator import find_influential_boxes
from deltastats.stats.measurement import (
    StageMeasurement,
    find_zero_overlap_annotations,
    matches_zero_iou_boxes,
    to_annotation_indices,
)
from deltastats.stats.results import Stage
from deltastats.utils.text import format_numbers, sanitize_id

NON_FINITE_TARGET = FindingType(
    "non-finite-target",
    "error",
    "of empty or non-finite boxes; excluded",
    "The data loader yields a box with no area, or with NaN coordinates.",
    "Run `deltastats check` on the annotations to identify it.",
    "The loss is NaN or infinite.",
    unit="recorded target",
)
STRAY_TARGET = FindingType(
    "stray-target",
    "error",
    "not overlapping the ground-truth box",
    "A box overlaps no anchor, so all anchors tie as its best.",
    "Run `deltastats check` on the annotations to identify it.",
    "The model trained on them, and they are in these statistics.",
    unit="recorded positive",
)


NO_ANCHOR_OVERLAP = FindingType(
    "no-anchor-overlap",
    "error",
    "overlapping no anchor",
    "The anchors leave gaps, or the border rule removes those at the image's edge.",
    "Keep the border anchors, add smaller anchors, or delete the boxes.",
    "Its best IoU is 0, which all anchors tie with: the matcher makes every anchor of the image "
    "positive, with finite targets and no error.",
)
NO_POSITIVES = FindingType(
    "no-positives",
    "error",
    "no positives",
    "No box reaches the stage's IoU threshold, and no rule forces a match.",
    "Check the other findings, the class list, the anchors and the threshold.",
    "The regression loss is zero.",
)
BEYOND_CLAMP = FindingType(
    "beyond-clamp",
    "warning",
    "dw or dh beyond the decoder's clamp of ln 62.5",
    "The box and its anchor differ over 62 times in width or height.",
    "Add anchors of that shape, or check the box.",
    "The model is trained towards a box that it can never output.",
)
MEAN_OFFSET = FindingType(
    "mean-offset",
    "warning",
    "a mean more than half a σ from the configured mean",
    "Boxes are systematically smaller, larger or thinner than what they are matched to.",
    "Check the anchor sizes and ratios. With a good anchor recall, no change is needed.",
    "The targets' RMS is well above their σ.",
)
FEW_IMAGES = FindingType(
    "few-images",
    "warning",
    "too few for a stable σ",
    "Under 30 images have positives.",
    "Measure on more images before acting on it.",
    unit="image",
)
DOMINANT_BOX = FindingType(
    "dominant-box",
    "info",
    "much of the stage's variance",
    "They are far from the shape of any anchor, and tie with many.",
    "Inspect them: accidental clicks and very thin boxes are the usual cause.",
    "σ and 1/σ describe these few boxes more than the rest.",
)
WEIGHTS_FAR_FROM_ESTIMATE = FindingType(
    "weights-far-from-estimate",
    "warning",
    "weights far outside the estimated range",
    "The stage's IoU threshold bounds its deltas, so no model's σ comes near what they assume.",
    "Use the default weights, or measure the stage with --checkpoint.",
    "The regression loss is that many times too small or too large.",
)
FINDING_TYPES = (
    NO_ANCHOR_OVERLAP,
    NO_POSITIVES,
    BEYOND_CLAMP,
    MEAN_OFFSET,
    FEW_IMAGES,
    DOMINANT_BOX,
    WEIGHTS_FAR_FROM_ESTIMATE,
    NON_FINITE_TARGET,
    STRAY_TARGET,
)

_MIN_STABLE_IMAGE_COUNT = 30
_MIN_OFFSET_SIGMAS = 3
"""Minimum offset of a mean, in standard errors."""
_DOMINANT_FRACTION = 0.05
_DOMINANT_FACTOR = 10
"""A dominant box has at least _DOMINANT_FRACTION of the variance, and this multiple of the mean."""


def _diagnose_zero_overlap(
    run: Run, stage_name: str, measurement: StageMeasurement
) -> Iterator[Finding]:
    annotation_indices = find_zero_overlap_annotations(run, measurement)
    stage = run.recipe.stages[stage_name]
    fields: dict[str, Any] = {}
    if not matches_zero_iou_boxes(stage):
        fields = {"severity": "warning", "effect": "This matcher gives it no target."}
    elif stage.rescue in ("claim-first", "claim-first-earliest"):
        fields = {"effect": "The matcher assigns it the image's first anchor, however far away."}
    return NO_ANCHOR_OVERLAP.report_annotations(
        annotation_indices, run.dataset, run.recipe, stage=stage_name, **fields
    )


def _diagnose_clamped_targets(
    run: Run, stage_name: str, measurement: StageMeasurement
) -> Iterator[Finding]:
    accumulator = measurement.accumulator
    below = accumulator.below_clamp if run.recipe.stages[stage_name].clamp == "both" else []
    annotation_indices = to_annotation_indices(run, *accumulator.beyond_clamp, *below)
    return BEYOND_CLAMP.report_annotations(
        annotation_indices, run.dataset, run.recipe, stage=stage_name
    )


def _diagnose_mean_offset(stage: Stage) -> Iterator[Finding]:
    mean, std, configured_mean, errors = (
        np.array(values, float)
        for values in (stage.mean, stage.std, stage.configured_means, stage.mean_error)
    )
    offset_indices = np.flatnonzero(
        np.abs(mean - configured_mean) > np.maximum(std / 2, _MIN_OFFSET_SIGMAS * errors)
    )
    if len(offset_indices):
        values = ", ".join(
            f"{DELTA_NAMES[i]} {mean[i]:+.2f} (σ {std[i]:.2f})" for i in offset_indices
        )
        yield MEAN_OFFSET.create_finding(
            None,
            len(offset_indices),
            stage=stage.name,
            message=f"a mean far from the configured one: {values}",
            # Worse anchors increase σ and can mask the offset; `poor-anchor-fit` reports them.
            severity="info" if stage.source == "anchors" else "warning",
        )


def diagnose_statistics(
    stage: Stage, no_boxes: bool = False, input_image_count: int = 0
) -> Iterator[Finding]:
    """Yield the findings on the statistics of a measured `stage`.

    `no_boxes` is True if the stage received no box. `input_image_count` is the number of images
    that an anchor stage received.
    """
    if not stage.images:
        cause = {"cause": "No annotation is left after the errors and the data loader's rules."}
        yield NO_POSITIVES.create_finding(None, 1, stage=stage.name, **(cause if no_boxes else {}))
        return
    yield from _diagnose_mean_offset(stage)
    if stage.images < _MIN_STABLE_IMAGE_COUNT:
        # If the stage received enough images, the anchors are the cause and are reported.
        severity = "warning" if input_image_count < _MIN_STABLE_IMAGE_COUNT else "info"
        yield FEW_IMAGES.create_finding(None, stage.images, stage=stage.name, severity=severity)


def _diagnose_dominant_boxes(
    run: Run, stage: Stage, measurement: StageMeasurement
) -> Iterator[Finding]:
    min_fraction = max(
        _DOMINANT_FRACTION, _DOMINANT_FACTOR / max(len(run.training_set.annotation_indices), 1)
    )
    if not stage.influence or stage.influence.boxes[0].value < min_fraction:
        return
    dominant_boxes = [
        box
        for box in find_influential_boxes(measurement.accumulator)
        if box.variance_fraction >= min_fraction
    ]
    annotation_indices = to_annotation_indices(
        run, np.array([box.box_index for box in dominant_boxes], np.intp)
    )
    ids = ", ".join(sanitize_id(id_) for id_ in run.dataset.get_annotation_ids(annotation_indices))
    fraction = sum(box.variance_fraction for box in dominant_boxes)
    message = f"{fraction:.0%} of the variance comes from {ids}"
    yield from DOMINANT_BOX.report_annotations(
        annotation_indices, run.dataset, run.recipe, stage=stage.name, message=message
    )


def _diagnose_estimated_weights(stage: Stage) -> Iterator[Finding]:
    if stage.verdict.reason != "far-from-estimate":
        return
    configured = np.array(stage.configured_weights, float)
    fields = {}
    # The IoU threshold keeps every σ far below 1, so this error does not rely on the estimate.
    if (configured < 1).all():
        fields["severity"] = "error"
        fields["cause"] = (
            f"They look like σ: the weights would be {format_numbers(1 / configured)}."
        )
    yield WEIGHTS_FAR_FROM_ESTIMATE.create_finding(
        None,
        1,
        stage=stage.name,
        message=f"weights of {format_numbers(configured)} are far from the estimated 1/σ, "
        f"about {format_numbers(stage.suggested_weights)}",
        **fields,
    )


def diagnose_stage(run: Run, stage: Stage, measurement: StageMeasurement) -> Iterator[Finding]:
    """Yield all findings on the targets of `stage`, except those on anchor fit."""
    image_count = len(run.training_set.image_indices)
    if stage.source == "estimated":
        yield from _diagnose_estimated_weights(stage)
        if not image_count and stage.name == next(iter(run.recipe.stages)):
            yield from diagnose_statistics(stage, no_boxes=True)
    elif stage.verdict.action != "none":
        yield from _diagnose_clamped_targets(run, stage.name, measurement)
        yield from diagnose_statistics(stage, not image_count, image_count if stage.coverage else 0)
        yield from _diagnose_zero_overlap(run, stage.name, measurement)
        yield from _diagnose_dominant_boxes(run, stage, measurement)
