"""Coverage of an anchor stage: whether each box is matched by threshold, by force or not at all."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from deltastats.geometry.boxes import compute_sides
from deltastats.matching.matches import LOW_QUALITY_MATCH, THRESHOLD_MATCH
from deltastats.matching.stream import UNMATCHED, TargetBatch
from deltastats.stats.box_groups import BoxGroups, merge_moments
from deltastats.stats.moments import (
    WEIGHT,
    Moments,
    compute_mean_and_std,
    compute_moment_terms,
    to_json_numbers,
)
from deltastats.stats.results import IOU_BINS, Coverage
from deltastats.transforms.augmented_dataset import MAX_PASSES
from deltastats.utils.ragged import Array, concatenate_columns

WORST_BOX_COUNT = 10
SHAPE_BIN_WIDTH = 0.25
"""Bin width of the 2D histogram of scale and aspect ratio, in log2 units."""
_SHAPE_BINS = 96
_SHAPE_ORIGIN = np.array([[-4.0], [-12.0]])
"""Center of the first bin: a scale of 1/16 pixel, and a height / width of 1/4096."""


def compute_log_scale_and_aspect(box_sizes: Array) -> Array:
    """Return log2 √area and log2(height / width), shape (2, N), for `box_sizes` (2, N)."""
    log_width, log_height = np.log2(box_sizes)
    return np.stack([(log_width + log_height) / 2, log_height - log_width])


class BoxMatchRecords(NamedTuple):
    """The match result of each box in each augmented image that contains it; N records."""

    box_indices: Array
    """(N,) indices into the training set's boxes."""
    status: Array
    """(N,) match status: matched by threshold, forced (low-quality) or unmatched."""
    best_iou: Array
    level: Array
    """(N,) pyramid level of the best anchor."""
    box_sizes: Array
    """(2, N) width and height in input pixels."""


class CoverageAccumulator:
    """Accumulates the match status and best IoU of each box of an anchor stage."""

    def __init__(self, box_groups: BoxGroups) -> None:
        self.box_groups = box_groups
        self.moments: dict[str, Moments] = {}
        self.best_iou_counts = np.zeros(IOU_BINS)
        self.shape_counts = np.zeros(_SHAPE_BINS**2 * 3)
        """Flattened box counts by scale bin, aspect bin and match status."""
        self.worst_boxes: dict[int, float] = {}
        """Best IoU by box index, for the boxes with the lowest best IoU."""
        self._flushed: list[BoxMatchRecords] = []
        self._pending: list[BoxMatchRecords] = []

    @cached_property
    def match_records(self) -> BoxMatchRecords:
        """All match records. Cached, so read it only after the last merge."""
        empty_column = np.zeros(0, np.int8)
        empty = BoxMatchRecords(
            empty_column, empty_column, empty_column, empty_column, empty_column.reshape(2, 0)
        )
        return BoxMatchRecords(*concatenate_columns([empty, *self._flushed]))

    def add(self, batch: TargetBatch) -> None:
        augmented_images, best = batch.matches.images, batch.matches.best_anchors
        assert best is not None
        records = BoxMatchRecords(
            augmented_images.training_box_indices,
            batch.gt_status,
            best.iou,
            best.level,
            compute_sides(augmented_images.pixel_boxes),
        )
        self._pending.append(records)

    def flush(self) -> None:
        if not self._pending:
            return
        self._flushed.append(BoxMatchRecords(*concatenate_columns(self._pending)))
        box_indices, status, best_iou, level, box_sizes = self._flushed[-1]
        self._pending = []
        iou_bins = np.minimum((best_iou * IOU_BINS).astype(np.intp), IOU_BINS - 1)
        self.best_iou_counts += np.bincount(iou_bins, minlength=IOU_BINS)
        log_shapes = compute_log_scale_and_aspect(box_sizes)
        shape_bins = (
            np.rint((log_shapes - _SHAPE_ORIGIN) / SHAPE_BIN_WIDTH)
            .clip(0, _SHAPE_BINS - 1)
            .astype(np.intp)
        )
        flat_bins = (shape_bins[0] * _SHAPE_BINS + shape_bins[1]) * 3 + status
        self.shape_counts += np.bincount(flat_bins, minlength=self.shape_counts.size)
        values = np.concatenate([status == np.arange(3)[:, None], log_shapes[:1] * np.log(2)])
        terms_by_box = compute_moment_terms(values, None, None)
        merge_moments(self.moments, self.box_groups.compute_box_moments(terms_by_box, box_indices))
        merge_moments(
            self.moments, self.box_groups.compute_level_moments(terms_by_box, box_indices, level)
        )
        # A box has up to one record per pass, so keep that many candidates per listed box.
        cutoff_rank = min(MAX_PASSES * WORST_BOX_COUNT, len(best_iou) - 1)
        lowest_indices = np.flatnonzero(
            best_iou <= np.partition(best_iou, cutoff_rank)[cutoff_rank]
        )
        self._update_worst_boxes(
            list(
                zip(
                    best_iou[lowest_indices].tolist(),
                    box_indices[lowest_indices].tolist(),
                    strict=True,
                )
            )
        )

    def _update_worst_boxes(self, candidates: list[tuple[float, int]]) -> None:
        """Add (best IoU, box index) `candidates` and keep the WORST_BOX_COUNT lowest boxes."""
        ranked = sorted(
            candidates + [(iou, box_index) for box_index, iou in self.worst_boxes.items()]
        )
        self.worst_boxes = {}
        for iou, box_index in ranked:
            if len(self.worst_boxes) < WORST_BOX_COUNT:
                self.worst_boxes.setdefault(box_index, iou)

    def merge(self, other: "CoverageAccumulator") -> None:
        merge_moments(self.moments, other.moments)
        self.best_iou_counts += other.best_iou_counts
        self.shape_counts += other.shape_counts
        self._flushed += other._flushed
        self._update_worst_boxes([(iou, box_index) for box_index, iou in other.worst_boxes.items()])

    def list_shape_bins(self, count_scale: float) -> list[tuple[float, float, float, float, float]]:
        """Return the non-empty bins as rows of `AnchorFit.shapes`, times `count_scale`."""
        counts = self.shape_counts.reshape(_SHAPE_BINS, _SHAPE_BINS, 3)
        bin_indices = np.array(np.nonzero(counts.any(axis=2)))
        table = np.hstack(
            [
                (bin_indices * SHAPE_BIN_WIDTH + _SHAPE_ORIGIN).T,
                counts[tuple(bin_indices)] * count_scale,
            ]
        )
        return [tuple(row) for row in to_json_numbers(table, 4)]

    def summarize_groups(self, group_by: str, count_scale: float) -> list[Coverage | None]:
        """Return the coverage of each group of `group_by`, or None for a group without boxes."""
        moments = self.moments[group_by]
        columns = (
            moments.sums[WEIGHT] * count_scale,
            compute_mean_and_std(moments.sums)[0].T,
            moments.compute_standard_errors()[0].T,
            moments.effective_images,
        )
        return [
            Coverage(
                boxes=box_count,
                threshold=mean[THRESHOLD_MATCH],
                forced=mean[LOW_QUALITY_MATCH],
                unmatched=mean[UNMATCHED],
                log_size=mean[3],
                errors=errors,
                effective_images=effective_images,
            )
            if box_count
            else None
            for box_count, mean, errors, effective_images in zip(
                *map(to_json_numbers, columns), strict=True
            )
        ]
