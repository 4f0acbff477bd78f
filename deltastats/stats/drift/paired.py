"""Paired drift tests on the images that two versions of a dataset have in common.

Pairing removes the variance between images, so a change to a rare class is detectable.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deltastats.stats.census import compute_clustered_means, compute_relative_log_sizes
from deltastats.stats.drift.shift import (
    DriftScope,
    Limits,
    Shift,
    format_category_group,
    select_significant,
)
from deltastats.stats.pairing.alignment import AlignedDatasets
from deltastats.stats.pairing.box_matching import AlignedDataset
from deltastats.utils.ragged import Array, sum_by_key

PAIRED_TEST = "paired boxes"
PAIRED_FALSE_ALARM_RATE = 2e-4
"""Family-wise false-alarm rate of the paired tests."""
MIN_PAIRED_IMAGES = 3
"""Minimum effective image count. A change in fewer images is a correction, not drift."""
_MIN_STANDARD_ERROR = 0.005
"""Lower bound on the standard error of a mean log ratio, which is 0 for identical changes."""
_TEMPLATES_BY_STATISTIC = {
    "box size as a share of the image": "{:.1%} → {:.1%}",
    "height / width, as shares of the image": "{:.3g} → {:.3g}",
}


@dataclass(frozen=True)
class PairedSums:
    """Sums over the training boxes of K (image, class) pairs with equal counts in both versions."""

    image_indices: Array
    class_indices: Array
    box_counts: Array
    before: Array
    """(2, K) sums of the logarithms of the statistics in _TEMPLATES_BY_STATISTIC."""
    after: Array
    class_names: list[str]


def _sum_by_image_and_class(
    version: AlignedDataset, annotation_indices: Array, class_count: int
) -> tuple[Array, Array]:
    """Return the (image, class) keys, and (3, K) box counts, log size sums and log aspect sums."""
    log_width, log_height = compute_relative_log_sizes(version.dataset, annotation_indices)
    image_indices = version.image_indices.take(annotation_indices)
    pair_keys = image_indices * class_count + version.class_indices.take(annotation_indices)
    return sum_by_key(
        pair_keys,
        np.stack([np.ones(len(pair_keys)), (log_width + log_height) / 2, log_height - log_width]),
    )


def compute_paired_sums(
    datasets: AlignedDatasets, before_indices: Array, after_indices: Array
) -> PairedSums:
    """Compute the paired sums from the indices of each version's training annotations."""
    class_count = len(datasets.class_names)
    old_keys, old = _sum_by_image_and_class(datasets.before, before_indices, class_count)
    new_keys, new = _sum_by_image_and_class(datasets.after, after_indices, class_count)
    common_keys, old_positions, new_positions = np.intersect1d(
        old_keys, new_keys, assume_unique=True, return_indices=True
    )
    equal_count_mask = old[0].take(old_positions) == new[0].take(new_positions)
    old, new = (
        old.take(old_positions[equal_count_mask], axis=1),
        new.take(new_positions[equal_count_mask], axis=1),
    )
    image_indices, class_indices = np.divmod(common_keys[equal_count_mask], class_count)
    return PairedSums(image_indices, class_indices, old[0], old[1:], new[1:], datasets.class_names)


def _measure_shifts(
    scopes: list[DriftScope], group_indices: Array, sums: Array, limits: Limits
) -> Iterator[Shift]:
    """Yield each scope's shifts. A column of `sums` has one image's box count, old and new sums."""
    box_counts, (before, after) = sums[0], np.split(sums[1:], 2)
    for (statistic, template), old, new in zip(
        _TEMPLATES_BY_STATISTIC.items(), before, after, strict=True
    ):
        totals, effective_images, changes, errors = compute_clustered_means(
            group_indices, box_counts, new - old, len(scopes)
        )
        old_means = np.bincount(group_indices, old, len(scopes)) / np.maximum(totals, 1)
        for i in np.flatnonzero(effective_images >= MIN_PAIRED_IMAGES):
            yield from scopes[i].measure_shift(
                statistic,
                np.exp([old_means[i], old_means[i] + changes[i]]).tolist(),
                change=abs(changes[i]),
                limit=math.log1p(limits.size),
                error=max(errors[i], _MIN_STANDARD_ERROR),
                degrees_of_freedom=effective_images[i] - 1,
                template=template,
            )


def detect_paired_drift(paired_sums: PairedSums, limits: Limits) -> list[Shift] | None:
    """Return the significant paired shifts, or None if too few images are in both versions."""
    sums = np.vstack([paired_sums.box_counts, paired_sums.before, paired_sums.after])
    unique_images, image_sums = sum_by_key(paired_sums.image_indices, sums)
    total_shifts = list(
        _measure_shifts([DriftScope(PAIRED_TEST)], np.zeros_like(unique_images), image_sums, limits)
    )
    if not total_shifts:
        return None
    class_scopes = [
        DriftScope(PAIRED_TEST, format_category_group(name)) for name in paired_sums.class_names
    ]
    return select_significant(
        [*total_shifts, *_measure_shifts(class_scopes, paired_sums.class_indices, sums, limits)],
        PAIRED_FALSE_ALARM_RATE,
    )
