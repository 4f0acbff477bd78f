"""The accumulator of deltas from anchors, proposals, estimates and recordings."""

from typing import NamedTuple

import numpy as np

from deltastats.geometry.coder import DECODE_CLAMP
from deltastats.matching.matches import LOW_QUALITY_MATCH
from deltastats.matching.stream import TargetBatch
from deltastats.stats.box_groups import BoxGroups, merge_moments
from deltastats.stats.histogram import DeltaHistogram
from deltastats.stats.moments import (
    FIRST,
    SECOND,
    WEIGHT,
    Moments,
    compute_mean_and_std,
    compute_moment_terms,
)
from deltastats.utils.ragged import Array, concatenate_columns, find_run_offsets, sum_by_key


class DeltaAccumulator:
    """Accumulates the moments and histograms of a stage's deltas."""

    def __init__(self, box_groups: BoxGroups, tracks_covariance: bool = False) -> None:
        self.box_groups, self.tracks_covariance = box_groups, tracks_covariance
        self.histogram = DeltaHistogram()
        self.moments: dict[str, Moments] = {}
        """Moments under "total" and under each grouping of `box_groups`."""
        self.forced_sums = compute_moment_terms(
            np.zeros((4, 0)), None, None, tracks_covariance
        ).sum(axis=1)
        """Moment sums of the forced (low-quality) matches only."""
        self.box_sums: list[tuple[Array, Array]] = []
        """(box indices, moment sums) of each flush, used to rank boxes by influence."""
        self.beyond_clamp: list[Array] = []
        """Indices of the boxes with a dw or dh above the decoder's clamp."""
        self.below_clamp: list[Array] = []
        """Indices of the boxes with a dw or dh below the negative of that clamp."""
        self._pending: list[tuple[Array, ...]] = []

    def add(self, batch: TargetBatch) -> None:
        matches = batch.matches
        levels, match_types = matches.pairs.level, matches.match_types
        self.add_deltas(
            batch.deltas,
            batch.training_box_indices,
            levels,
            match_types,
            matches.sampling_weights,
            matches.prior_weights,
        )

    def add_deltas(
        self,
        deltas: Array,
        box_indices: Array,
        levels: Array,
        match_types: Array,
        weights: Array | None,
        counts: Array | None = None,
    ) -> None:
        """Accumulate the deltas of P positives.

        Args:
            deltas: (4, P) unweighted dx, dy, dw, dh.
            box_indices: (P,) indices into the training set's boxes.
            levels: (P,) pyramid levels.
            match_types: (P,) threshold, forced or appended.
            weights: (P,) probability that the sampler keeps each positive; None for 1.
            counts: (P,) fractional count of each positive; None for 1.
        """
        if not len(box_indices):
            return
        self.histogram.add(deltas, match_types, weights)
        if self.histogram.high[2:].max() > DECODE_CLAMP:
            self.beyond_clamp.append(box_indices[(deltas[2:] > DECODE_CLAMP).any(axis=0)])
        if self.histogram.low[2:].min() < -DECODE_CLAMP:
            self.below_clamp.append(box_indices[(deltas[2:] < -DECODE_CLAMP).any(axis=0)])
        # Sum each run of consecutive positives with equal keys now, to buffer far fewer rows.
        forced_mask = match_types == LOW_QUALITY_MATCH
        starts = find_run_offsets(box_indices, levels, forced_mask)[:-1]
        run_sums = np.add.reduceat(
            compute_moment_terms(deltas, weights, counts, self.tracks_covariance), starts, axis=1
        )
        self._pending.append(
            (box_indices.take(starts), levels.take(starts), forced_mask.take(starts), run_sums)
        )

    def flush(self) -> None:
        if not self._pending:
            return
        box_indices, levels, forced_mask, run_sums = concatenate_columns(self._pending)
        self._pending = []
        self.forced_sums += run_sums.compress(forced_mask, axis=1).sum(axis=1)
        unique_boxes, box_sums = sum_by_key(box_indices, run_sums)
        self.box_sums.append((unique_boxes, box_sums))
        merge_moments(self.moments, self.box_groups.compute_box_moments(box_sums, unique_boxes))
        merge_moments(
            self.moments, self.box_groups.compute_level_moments(run_sums, box_indices, levels)
        )

    def clear_box_records(self) -> None:
        """Discard the per-box records, so that memory does not grow with the data."""
        self.box_sums, self.beyond_clamp, self.below_clamp = [], [], []

    def merge(self, other: "DeltaAccumulator") -> None:
        self.histogram.merge(other.histogram)
        merge_moments(self.moments, other.moments)
        self.forced_sums += other.forced_sums
        # Copying lowers the peak memory: malloc does not reuse what one thread frees for another.
        self.box_sums += [(indices.copy(), sums.copy()) for indices, sums in other.box_sums]
        self.beyond_clamp += other.beyond_clamp
        self.below_clamp += other.below_clamp


INFLUENTIAL_BOX_COUNT = 10


class InfluentialBox(NamedTuple):
    """A box and its contribution to a stage's variance."""

    variance_fraction: float
    """Fraction of the squared deviations, averaged over the four coordinates."""
    box_index: int
    """Index into the training set's boxes."""
    sums: Array
    """Moment sums of the box's targets."""


def find_influential_boxes(accumulator: DeltaAccumulator) -> list[InfluentialBox]:
    """Return the INFLUENTIAL_BOX_COUNT boxes that contribute most to the variance.

    They are sorted by descending contribution, and ties by ascending box index.
    """
    total_sums = accumulator.moments["total"].sums
    mean, std = compute_mean_and_std(total_sums)
    total_squares = std**2 * total_sums[WEIGHT]
    normalizer = 1 / np.where(total_squares > 0, total_squares * len(std), np.inf)
    candidates = []
    for box_indices, sums in accumulator.box_sums:
        squares = sums[SECOND] - 2 * mean * sums[FIRST] + mean**2 * sums[WEIGHT]
        # Round so that identical boxes tie regardless of summation order.
        fractions = (squares * normalizer).sum(axis=0).round(12)
        cutoff = np.partition(fractions, max(len(fractions) - INFLUENTIAL_BOX_COUNT, 0))[
            -INFLUENTIAL_BOX_COUNT:
        ][0]
        top_indices = np.flatnonzero(fractions >= cutoff)
        top_indices = top_indices[
            np.argsort(-fractions[top_indices], kind="stable")[:INFLUENTIAL_BOX_COUNT]
        ]
        candidates += [
            InfluentialBox(fractions[i], int(box_indices[i]), sums[:, i]) for i in top_indices
        ]
    return sorted(
        candidates, key=lambda candidate: (-candidate.variance_fraction, candidate.box_index)
    )[:INFLUENTIAL_BOX_COUNT]
