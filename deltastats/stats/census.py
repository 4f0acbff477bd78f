"""Counts and sizes of the training boxes by class, and counts of the dropped boxes by rule."""

from collections import Counter
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.identity import truncate_keys
from deltastats.matching.run import AnnotationSelection
from deltastats.stats.moments import to_json_numbers
from deltastats.stats.results import NonNegative, Number
from deltastats.transforms.training_set import TrainingSet
from deltastats.utils.ragged import Array, sum_by_key

SKETCH_SIZE = 128
"""Number of box hashes stored in a report: enough to distinguish an edit from a new sample."""

HashKey = Annotated[int, Meta(ge=0, le=2**53)]


class BoxCounts(Struct, kw_only=True):
    """Count and mean size of the training boxes of one class, or of all classes."""

    boxes: NonNegative
    effective_images: NonNegative
    """Effective sample size in images: (Σ n)² / Σ n², where n is an image's box count."""
    log_size: Number | None = None
    """The mean of ln √(box area / image area)."""
    log_size_error: NonNegative | None = None
    """Standard error of `log_size`, clustered by image."""


class Census(Struct, kw_only=True):
    """Counts of the training boxes. They do not depend on a stage, so every recipe has them."""

    total: BoxCounts
    classes: dict[str, BoxCounts]
    """Counts by category name. A class without training boxes is omitted."""
    sketch: list[HashKey] = field(default_factory=list)
    """The smallest box hashes (a bottom-k sketch): a sample that is stable across file versions."""
    log_image_size: Number | None = None
    """The mean of ln √(image area), in original pixels, over the images that train."""


def compute_relative_log_sizes(dataset: Dataset, annotation_indices: Array) -> Array:
    """Return ln(box size / image size), shape (2, N), for the given training annotations."""
    box_sizes = dataset.annotations.xywh[2:].take(annotation_indices, axis=1)
    image_sizes = dataset.annotation_image_sizes.take(annotation_indices, axis=1)
    # Some data loaders keep a box with a zero or negative side.
    log_sizes: Array = np.log(np.maximum(np.abs(box_sizes) / image_sizes, 1e-9))
    return log_sizes


def assign_class_indices(dataset: Dataset, index_by_name: dict[str, int]) -> Array:
    """Return each category's index in `index_by_name`, inserting the names that it lacks.

    Categories with the same name get the same index.
    """
    names = (category.name for category in dataset.categories)
    return np.array([index_by_name.setdefault(name, len(index_by_name)) for name in names], np.intp)


def compute_clustered_means(
    group_indices: Array, box_counts: Array, sums: Array, group_count: int
) -> Array:
    """Compute each group's mean of a per-box value, with its standard error clustered by image.

    Args:
        group_indices: (K,) group of each (group, image) pair.
        box_counts: (K,) number of boxes in each pair.
        sums: (K,) sum of the value over those boxes.
        group_count: Number of groups.

    Returns:
        (4, group_count): box count, effective image count, mean and standard error.
    """
    total_counts = np.bincount(group_indices, box_counts, group_count)
    with np.errstate(all="ignore"):
        effective_images = total_counts**2 / np.bincount(group_indices, box_counts**2, group_count)
        mean = np.bincount(group_indices, sums, group_count) / total_counts
        squared_residuals = np.bincount(
            group_indices, (sums - box_counts * mean.take(group_indices)) ** 2, group_count
        )
        error = (
            np.sqrt(squared_residuals * effective_images / (effective_images - 1)) / total_counts
        )
    return np.stack([total_counts, np.nan_to_num(effective_images), mean, error])


def _to_box_counts(table: Array) -> list[BoxCounts]:
    """Convert each column of a `compute_clustered_means` result to BoxCounts."""
    return [
        BoxCounts(
            boxes=box_count, effective_images=effective_images, log_size=mean, log_size_error=error
        )
        for box_count, effective_images, mean, error in to_json_numbers(table.T, 6)
    ]


def _build_sketch(keys: Array) -> list[int]:
    """Return the SKETCH_SIZE smallest `keys` in ascending order, without duplicates."""
    if len(keys) > SKETCH_SIZE:
        keys = np.partition(keys, SKETCH_SIZE)[:SKETCH_SIZE]
    return sorted(set(keys.tolist()))


def compute_census(dataset: Dataset, training: TrainingSet) -> Census:
    """Count the boxes of `training` and measure their mean size, in total and by class."""
    index_by_name: dict[str, int] = {}
    # Gathering in file order is much faster than in the training set's shuffled order.
    annotation_indices = np.flatnonzero(np.bincount(training.annotation_indices))
    class_indices = assign_class_indices(dataset, index_by_name).take(
        dataset.annotations.category_indices.take(annotation_indices)
    )
    image_indices = dataset.annotations.image_indices.take(annotation_indices)
    values = np.stack(
        [
            np.ones(len(image_indices)),
            compute_relative_log_sizes(dataset, annotation_indices).mean(axis=0),
        ]
    )

    pair_keys, pair_sums = sum_by_key(image_indices * len(index_by_name) + class_indices, values)
    unique_images, image_sums = sum_by_key(pair_keys // len(index_by_name), pair_sums)
    classes = _to_box_counts(
        compute_clustered_means(
            pair_keys % len(index_by_name), pair_sums[0], pair_sums[1], len(index_by_name)
        )
    )
    (total,) = _to_box_counts(
        compute_clustered_means(np.zeros_like(unique_images), image_sums[0], image_sums[1], 1)
    )
    return Census(
        total=total,
        classes={
            name: classes[index]
            for name, index in sorted(index_by_name.items())
            if classes[index].boxes
        },
        sketch=_build_sketch(truncate_keys(dataset.box_hashes.take(annotation_indices))),
        log_image_size=round(float(np.log(training.image_sizes).mean()), 6)
        if total.boxes
        else None,
    )


def _count_by_class(dataset: Dataset, annotation_indices: Array) -> dict[str, int]:
    """Count the given annotations by category name, in descending order of count."""
    counts: Counter[str] = Counter()
    category_indices, box_counts = np.unique(
        dataset.annotations.category_indices[annotation_indices], return_counts=True
    )
    for category_index, count in zip(category_indices.tolist(), box_counts.tolist(), strict=True):
        counts[dataset.categories[category_index].name] += count
    return dict(counts.most_common())


def count_dropped_boxes(selection: AnnotationSelection) -> dict[str, dict[str, int]]:
    """Return {rule: {class name: box count}} for the boxes that are excluded from training.

    Each box is counted under the first rule that drops it. A rule is a finding code or
    `loader.KEY`.
    """
    dataset, remaining_indices = selection.dataset, np.flatnonzero(~selection.kept_mask)
    masks_by_rule = dataset.defect_masks | {
        f"loader.{key}": mask for key, mask in selection.dropped_masks.items()
    }
    counts_by_rule = {}
    for rule, mask in (masks_by_rule | {"other": ~selection.kept_mask}).items():
        if (rule_mask := mask[remaining_indices]).any():
            counts_by_rule[rule] = _count_by_class(dataset, remaining_indices[rule_mask])
            remaining_indices = remaining_indices[~rule_mask]
    return counts_by_rule
