"""Explain why some ground-truth boxes have no anchor of high IoU.

Each sentence states a condition and the fraction of boxes that satisfy it. The fraction is counted
with the limit as it is printed, so a reader can reproduce it from the per-box table.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from deltastats.geometry.boxes import compute_areas
from deltastats.matching.run import Run
from deltastats.stats.coverage import BoxMatchRecords
from deltastats.transforms.resize import compute_resized_sizes
from deltastats.utils.ragged import Array

ANCHOR_RECALL_IOU = 0.5
"""The IoU at which anchor recall is measured, independently of the stage's threshold."""

_SCALE_MARGIN = 2**0.5
"""A box with half or twice an anchor's area has an IoU of at most 0.5 with it."""
_ASPECT_MARGIN = 2
"""A box with twice an anchor's aspect ratio has an IoU of at most 0.55 with it."""
_MIN_SECONDARY_FRACTION = 0.3
"""A cause other than the most frequent is reported if it explains this fraction of the boxes."""
_MIN_DETECTABLE_PIXELS = 6
"""Smaller boxes are too small for the stride of any feature level."""


class MismatchExplanation(NamedTuple):
    cause: str
    needs_tiling: bool = False
    """True if the boxes are undetectably small because large images are downscaled."""


class _Condition(NamedTuple):
    mask: Array
    """(N,) the match records that satisfy the condition."""
    text: str
    """A predicate that completes "40% of the boxes"."""
    is_small: bool = False


def _round_for_display(value: float, rounding: Callable[[float], int] = round) -> float:
    """Round `value` to an integer from 10 up, and else to one decimal."""
    scale = 1 if value >= 10 else 10
    return rounding(round(value * scale, 3)) / scale


def _format_median(values: Array) -> str:
    return f"(median {_round_for_display(np.median(values)):,g})"


def _needs_tiling(run: Run, box_indices: Array) -> bool:
    """Return True if test-time resizing makes the training boxes `box_indices` undetectable."""
    resize, training_set = run.recipe.resize, run.training_set
    image_indices = np.searchsorted(training_set.box_offsets, box_indices, "right") - 1
    _, axis_scales = compute_resized_sizes(
        training_set.image_sizes[:, image_indices], np.array(resize.size, float)[:, None], resize
    )
    scales = np.sqrt(axis_scales.prod(axis=0))
    sizes = np.sqrt(compute_areas(training_set.corners[:, box_indices]).clip(0)) * scales
    return bool(np.median(sizes) < _MIN_DETECTABLE_PIXELS and np.median(scales) < 1)


def _list_conditions(
    box_sides: Array, best_ious: Array, anchor_sides: Array, size_unit: str
) -> Iterator[_Condition]:
    """Yield the conditions that some box satisfies, in order of precedence as a cause.

    Args:
        box_sides: (2, N) widths and heights of the boxes, in input pixels.
        best_ious: (N,) each box's highest IoU with an anchor.
        anchor_sides: (2, A) widths and heights of the anchors.
        size_unit: The unit of a size, which is √area.
    """
    sizes, anchor_sizes = np.sqrt(box_sides.prod(axis=0)), np.sqrt(anchor_sides.prod(axis=0))
    outside_mask = np.zeros(len(sizes), bool)
    limit = _round_for_display(anchor_sizes.min() / _SCALE_MARGIN, math.floor)
    if (mask := sizes < limit).any():
        text = f"are under {limit:,g} {size_unit} {_format_median(sizes[mask])}"
        yield _Condition(mask, f"{text}; the smallest anchor is {anchor_sizes.min():.0f}", True)
        outside_mask |= mask
    for long_name, short_name, axis in (("wide", "tall", 0), ("tall", "wide", 1)):
        ratios = box_sides[axis] / box_sides[1 - axis]
        max_ratio = (anchor_sides[axis] / anchor_sides[1 - axis]).max()
        limit = _round_for_display(max_ratio * _ASPECT_MARGIN)
        if (mask := ratios > limit).any():
            text = f"are over {limit:g} times as {long_name} as they are {short_name}"
            text += f" {_format_median(ratios[mask])}; anchors are up to {max_ratio:.2g} times"
            yield _Condition(mask, text)
            outside_mask |= mask
    limit = _round_for_display(anchor_sizes.max() * _SCALE_MARGIN, math.ceil)
    if (mask := sizes > limit).any():
        text = f"are over {limit:,g} {size_unit} {_format_median(sizes[mask])}"
        yield _Condition(mask, f"{text}; the largest anchor is {anchor_sizes.max():.0f}")
        outside_mask |= mask
    if (recalled_mask := best_ious >= ANCHOR_RECALL_IOU).any():
        text = "but miss the threshold or lose their anchor to an overlapping box"
        yield _Condition(recalled_mask, f"reach IoU {ANCHOR_RECALL_IOU}, {text}")
    if (mask := ~(outside_mask | recalled_mask)).any():
        text = "fall between the anchors' shapes or positions, with a median size of"
        yield _Condition(
            mask, f"{text} {_round_for_display(np.median(sizes[mask])):,g} {size_unit}"
        )


def _format_percent(fraction: float) -> str:
    return "All" if fraction == 1 else f"{min(max(fraction, 0.01), 0.99):.0%}"


def _explain(
    run: Run, records: BoxMatchRecords, mismatch_mask: Array, anchor_sides: Array, subject: str
) -> MismatchExplanation:
    """Describe the conditions that explain `mismatch_mask`, as fractions of all `records`."""
    size_unit = f"pixels after {'augmentation' if run.options.augment else 'resizing'}"
    ranked, remaining_mask = [], mismatch_mask
    for condition in _list_conditions(records.box_sizes, records.best_iou, anchor_sides, size_unit):
        ranked.append(((remaining_mask & condition.mask).sum() / mismatch_mask.sum(), condition))
        remaining_mask = remaining_mask & ~condition.mask
    (_, primary), *others = sorted(ranked, key=lambda entry: -entry[0])
    conditions = [primary, *(c for fraction, c in others if fraction >= _MIN_SECONDARY_FRACTION)]
    return MismatchExplanation(
        " ".join(f"{_format_percent(c.mask.mean())} of {subject} {c.text}." for c in conditions),
        primary.is_small and _needs_tiling(run, records.box_indices[primary.mask]),
    )


def explain_low_recall(
    run: Run, records: BoxMatchRecords, anchor_sides: Array
) -> MismatchExplanation:
    """Explain why `records` are below ANCHOR_RECALL_IOU, in fractions of all boxes."""
    return _explain(run, records, records.best_iou < ANCHOR_RECALL_IOU, anchor_sides, "the boxes")


def explain_unmatched_boxes(
    run: Run, records: BoxMatchRecords, record_mask: Array, anchor_sides: Array
) -> MismatchExplanation:
    """Explain the records of `record_mask`, in fractions of their boxes. Each box counts once."""
    record_indices = np.flatnonzero(record_mask)
    _, first_indices = np.unique(records.box_indices[record_indices], return_index=True)
    selected = BoxMatchRecords(*(column[..., record_indices[first_indices]] for column in records))
    return _explain(run, selected, np.ones(len(first_indices), bool), anchor_sides, "these boxes")
