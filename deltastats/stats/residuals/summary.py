"""The mean and σ of residuals with their intervals, overall and by group."""

from collections.abc import Sequence

import numpy as np
from msgspec import structs

from deltastats.stats.moments import (
    ImageGroupSums,
    Moments,
    compute_mean_and_std,
    compute_moment_terms,
    to_json_numbers,
)
from deltastats.stats.residuals.results import ResidualGroup, ResidualMoments
from deltastats.utils.ragged import Array

MIN_BIAS = 0.01
"""A smaller mean delta is not called a bias, however significant."""
SIGNIFICANCE_FACTOR = 1.5
"""A mean is significant beyond this many half-widths of its 95% interval: about 3 σ."""


def accumulate_moments(
    values: Array, image_indices: Array, group_indices: Array | int = 0, group_count: int = 1
) -> Moments:
    """Return the moments of `values` (4, N >= 1) by group, clustered by image."""
    terms = compute_moment_terms(values, None, None)
    return Moments.from_image_sums(
        ImageGroupSums.from_terms(terms, image_indices, group_indices), group_count
    )


def _summarize_moments(moments: Moments) -> list[ResidualMoments]:
    arrays = (*compute_mean_and_std(moments.sums), *moments.compute_intervals())
    columns = (to_json_numbers(np.moveaxis(array, -1, 0), 7) for array in arrays)
    return [
        ResidualMoments(mean=mean, std=std, mean_interval=mean_interval, std_interval=std_interval)
        for mean, std, mean_interval, std_interval in zip(*columns, strict=True)
    ]


class MatchedResiduals:
    """The residuals of M >= 1 matches, to be summarized by any grouping of the labels."""

    def __init__(
        self, label_indices: Array, image_indices: Array, ious: Array, deltas: Array, pixels: Array
    ) -> None:
        """`deltas` and `pixels` are (4, M), and the other arrays (M,)."""
        self._label_indices, self._image_indices = label_indices, image_indices
        self._ious, self._deltas, self._pixels = ious, deltas, pixels

    def summarize(self, label_groups: Array, names: Sequence[str]) -> list[ResidualGroup]:
        """Return the groups that have labels. `label_groups` indexes `names` for every label."""
        groups, group_count = label_groups.take(self._label_indices), len(names)
        label_counts = np.bincount(label_groups, minlength=group_count).tolist()
        match_counts = np.bincount(groups, minlength=group_count).tolist()
        iou_sums = np.bincount(groups, self._ious, group_count).tolist()
        relative, pixels = (
            _summarize_moments(accumulate_moments(values, self._image_indices, groups, group_count))
            for values in (self._deltas, self._pixels)
        )
        return [
            ResidualGroup(
                name=name,
                labels=label_counts[index],
                matched=(match_count := match_counts[index]),
                matched_fraction=round(match_count / label_counts[index], 7),
                mean_iou=round(iou_sums[index] / match_count, 7) if match_count else None,
                pixels=pixels[index],
                **structs.asdict(relative[index]),
            )
            for index, name in enumerate(names)
            if label_counts[index]
        ]


def list_biased_coordinates(moments: ResidualMoments, min_bias: float = MIN_BIAS) -> list[int]:
    """Return the indices of the coordinates whose mean is significant and at least `min_bias`."""
    mean, upper_bound = np.array([moments.mean, moments.mean_interval[1]], np.float64)
    threshold = np.maximum(SIGNIFICANCE_FACTOR * (upper_bound - mean), min_bias)
    return np.flatnonzero(np.abs(mean) >= threshold).tolist()
