"""Diagnostics of anchors that do not fit the boxes: low anchor recall and unmatched boxes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from deltastats.diagnostics.anchor_mismatch import (
    ANCHOR_RECALL_IOU,
    MismatchExplanation,
    explain_low_recall,
    explain_unmatched_boxes,
)
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.matching.run import Run
from deltastats.matching.stream import UNMATCHED
from deltastats.stats.coverage import BoxMatchRecords
from deltastats.stats.measurement import StageMeasurement, to_annotation_indices
from deltastats.stats.results import Coverage, Stage
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count, format_truncated_list, sanitize_text

_CAUSE = "The anchors' sizes or ratios are far from the boxes'."
_FIX = "Run `deltastats tune`."
_TYPICAL_FRACTION_FIX = "None is needed unless these boxes matter: stock detectors miss some too."
POOR_ANCHOR_FIT = FindingType(
    "poor-anchor-fit",
    "warning",
    "the anchors fit the boxes poorly",
    _CAUSE,
    _FIX,
    "Such boxes train only by forced matches, if at all, on anchors far from their shape.",
)
UNMATCHED_BOX = FindingType(
    "unmatched-box",
    "warning",
    "given no anchor",
    _CAUSE,
    _FIX,
    "No anchor is assigned to the box, so its object is trained as background.",
)
UNMATCHED_CLASS = FindingType(
    "unmatched-class",
    "warning",
    "most of a class's boxes get no anchor",
    _CAUSE,
    _FIX,
    "The anchor stage has few or no positives for these classes.",
)
FINDING_TYPES = (POOR_ANCHOR_FIT, UNMATCHED_BOX, UNMATCHED_CLASS)

_MIN_CLASS_BOXES, _MIN_CLASS_IMAGES = 10, 3
"""Minimum number of boxes and of effective images for a class to be tested."""
_POOR_FIT_MAX_UNMATCHED = 0.02
"""Fraction of unmatched boxes that is a warning if the anchor fit is also poor."""


class _FitThresholds(NamedTuple):
    """Warning thresholds on anchor recall and on the fraction of unmatched boxes."""

    min_recall: float
    max_unmatched: float


_SMALL_INPUT_SIDE = 600
"""Maximum short side of a small input, in pixels.

On COCO, default detectors up to this size have an anchor recall of 50% to 63% and up to 8%
unmatched boxes; larger ones have 84% to 89%, and up to 6%.
"""
_SMALL_INPUT_THRESHOLDS = _FitThresholds(min_recall=0.4, max_unmatched=0.2)
_LARGE_INPUT_THRESHOLDS = _FitThresholds(min_recall=0.7, max_unmatched=0.1)
_LARGE_BOX_SIDE, _LARGE_BOX_FRACTION, _LARGE_BOX_MIN_RECALL = 48, 0.25, 0.78
"""Recall on boxes of this size does not depend on the input size: it is over 90% on COCO for every
preset. They are tested separately if they are at least this fraction of all boxes.
"""


def recommends_tuning(finding: Finding) -> bool:
    """Return True if `finding` is a warning on the anchor fit, unless `tune` cannot improve it."""
    is_fit_finding = any(finding.code == kind.code for kind in FINDING_TYPES)
    return is_fit_finding and finding.severity != "info" and finding.tuning_helps is not False


def _select_thresholds(run: Run) -> _FitThresholds:
    """Return the thresholds for `run`. They depend on the input size, never on the anchors."""
    resize = run.recipe.resize
    short_sides = run.training_set.image_sizes.min(axis=0)
    side = np.median(short_sides) if resize.mode == "none" else min(resize.size)
    return _SMALL_INPUT_THRESHOLDS if side <= _SMALL_INPUT_SIDE else _LARGE_INPUT_THRESHOLDS


def _has_low_recall(records: BoxMatchRecords, thresholds: _FitThresholds) -> bool:
    recalled_mask = records.best_iou >= ANCHOR_RECALL_IOU
    if recalled_mask.mean() < thresholds.min_recall:
        return True
    large_mask = records.box_sizes.prod(axis=0) >= _LARGE_BOX_SIDE**2
    has_enough_large = large_mask.mean() >= _LARGE_BOX_FRACTION
    return bool(has_enough_large and recalled_mask[large_mask].mean() < _LARGE_BOX_MIN_RECALL)


def _is_mostly_unmatched(coverage: Coverage) -> bool:
    """Return True if the unmatched fraction exceeds 0.5 by more than 2 standard errors."""
    has_enough_data = (
        coverage.boxes >= _MIN_CLASS_BOXES and coverage.effective_images >= _MIN_CLASS_IMAGES
    )
    return has_enough_data and coverage.unmatched - 2 * (coverage.errors[UNMATCHED] or 0) > 0.5


def _get_advice(mismatch: MismatchExplanation) -> dict[str, Any]:
    """Return the `cause` and `fix` fields of a finding about `mismatch`."""
    tiling_fix = "Tile the images, or use a larger input; `deltastats tune` compares the two."
    return {"cause": mismatch.cause, "fix": tiling_fix if mismatch.needs_tiling else _FIX}


def _diagnose_unmatched_boxes(
    run: Run,
    stage: Stage,
    records: BoxMatchRecords,
    box_indices: Array,
    anchor_sizes: Array,
    is_warning: bool,
) -> Iterator[Finding]:
    assert stage.coverage is not None
    record_mask = (records.status == UNMATCHED) & np.isin(records.box_indices, box_indices)
    fields = _get_advice(explain_unmatched_boxes(run, records, record_mask, anchor_sizes))
    if not is_warning:
        fields |= {"severity": "info", "fix": _TYPICAL_FRACTION_FIX}
    count_per_pass = round(stage.coverage.boxes * stage.coverage.unmatched)
    if count_per_pass != len(box_indices):
        fields["message"] = (
            f"{UNMATCHED_BOX.message} in at least half of the augmented passes; an average pass "
            f"has {format_count(count_per_pass, 'unmatched box')}"
        )
    yield from UNMATCHED_BOX.report_annotations(
        to_annotation_indices(run, box_indices), run.dataset, run.recipe, stage=stage.name, **fields
    )


def _diagnose_unmatched_classes(
    run: Run, stage: Stage, records: BoxMatchRecords, anchor_sizes: Array
) -> Iterator[Finding]:
    unmatched_fractions = {
        group.name: group.coverage.unmatched
        for group in stage.groups["category"]
        if group.coverage and _is_mostly_unmatched(group.coverage)
    }
    if not unmatched_fractions:
        return
    ranked = sorted(unmatched_fractions, key=unmatched_fractions.__getitem__, reverse=True)
    names = format_truncated_list(
        [f"{sanitize_text(name, 40)} ({unmatched_fractions[name]:.0%})" for name in ranked]
    )
    class_mask = np.array([name in unmatched_fractions for name in run.dataset.category_names])
    category_indices = run.dataset.annotations.category_indices[
        run.training_set.annotation_indices[records.box_indices]
    ]
    unmatched_mask = class_mask[category_indices] & (records.status == UNMATCHED)
    mismatch = explain_unmatched_boxes(run, records, unmatched_mask, anchor_sizes)
    class_count_text = (
        "1 class" if len(unmatched_fractions) == 1 else f"{len(unmatched_fractions):,} classes"
    )
    message = f"{class_count_text} with no anchor for most boxes: {names}"
    yield UNMATCHED_CLASS.create_finding(
        run.recipe,
        len(unmatched_fractions),
        stage=stage.name,
        message=message,
        subjects=list(unmatched_fractions),
        **_get_advice(mismatch),
    )


def diagnose_anchor_fit(run: Run, stage: Stage, measurement: StageMeasurement) -> Iterator[Finding]:
    """Yield the anchor fit findings of `stage`; none for an RoI stage."""
    if not (stage.coverage and measurement.coverage) or measurement.anchor_sizes is None:
        return
    records, anchor_sizes = measurement.coverage.match_records, measurement.anchor_sizes
    thresholds = _select_thresholds(run)

    # ATSS computes a threshold for each box, so a low IoU does not prevent a match.
    uses_iou_matcher = run.recipe.stages[stage.name].matcher == "iou"
    low_iou_mask = records.best_iou < ANCHOR_RECALL_IOU
    is_poor_fit = uses_iou_matcher and _has_low_recall(records, thresholds)
    if is_poor_fit:
        fraction = low_iou_mask.mean()
        yield POOR_ANCHOR_FIT.create_finding(
            run.recipe,
            round(stage.coverage.boxes * fraction),
            stage=stage.name,
            message=(
                f"{fraction:.0%} of the boxes have no anchor of IoU {ANCHOR_RECALL_IOU} or more"
            ),
            **_get_advice(explain_low_recall(run, records, anchor_sizes)),
        )

    unmatched_mask = records.status == UNMATCHED
    if not unmatched_mask.any():
        return
    # Report a box that is unmatched in at least half of its augmented images.
    unmatched_counts = np.bincount(records.box_indices[unmatched_mask])
    record_counts = np.bincount(records.box_indices)[: len(unmatched_counts)]
    box_indices = np.flatnonzero((unmatched_counts > 0) & (2 * unmatched_counts >= record_counts))
    is_warning = stage.coverage.unmatched >= (
        _POOR_FIT_MAX_UNMATCHED if is_poor_fit else thresholds.max_unmatched
    )
    if len(box_indices):
        yield from _diagnose_unmatched_boxes(
            run, stage, records, box_indices, anchor_sizes, is_warning
        )
    yield from _diagnose_unmatched_classes(run, stage, records, anchor_sizes)
