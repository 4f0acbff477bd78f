"""Tests of what happened to the existing images, boxes and training labels of a dataset.

They count exact differences between two versions, so there is no sampling noise to allow for.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from deltastats.stats.drift.paired import MIN_PAIRED_IMAGES
from deltastats.stats.drift.shift import DriftScope, Limits, Shift, format_category_group
from deltastats.stats.pairing.alignment import AlignedDatasets
from deltastats.stats.pairing.patterns import PATTERNS, ChangePattern, classify_changes
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_truncated_list

CHANGES_TEST, LABELS_TEST = "changes", "labels"
CLASS_FALSE_ALARM_RATE = 1e-3
"""Family-wise false-alarm rate of the per-class tests, if corrections hit images at random."""
_MAX_LISTED_PATTERNS = 3
_MIN_PATTERN_FRACTION = 0.05
"""A pattern with a smaller fraction of the changed boxes is not named."""


def _measure_fraction(
    scope: DriftScope, statistic: str, counts: tuple[int, int], limit: float, cause: str = ""
) -> Iterator[Shift]:
    """Yield a Shift if the fraction `counts` (changed, total) exceeds `limit`."""
    fraction = counts[0] / max(counts[1], 1)
    text = "{:,} of {:,} ({:.0%})".format(*counts, fraction) + (cause and f": {cause}")
    shifts = scope.measure_shift(
        statistic,
        (0, fraction),
        change=fraction,
        limit=limit,
        error=0,
        degrees_of_freedom=0,
        template=text.replace("{", "{{").replace("}", "}}"),
    )
    yield from (shift for shift in shifts if shift.magnitude > 1)


def _describe_patterns(datasets: AlignedDatasets, pairs: Array, patterns: Array) -> list[str]:
    """Return a description of each changed box, which names the classes of a relabelled one."""
    descriptions = [PATTERNS[index].value for index in patterns.tolist()]
    positions = np.flatnonzero(patterns == PATTERNS.index(ChangePattern.RELABELLED))
    old_classes = datasets.before.class_indices[pairs[0, positions]].tolist()
    new_classes = datasets.after.class_indices[pairs[1, positions]].tolist()
    transitions = Counter(zip(old_classes, new_classes, strict=True))
    for position, old, new in zip(positions.tolist(), old_classes, new_classes, strict=True):
        old_name, new_name = datasets.class_names[old], datasets.class_names[new]
        if old == new:
            descriptions[position] = "with a changed iscrowd or ignore flag"
        elif transitions[new, old]:
            first, second = sorted([old_name, new_name])
            descriptions[position] = f"with the classes {first} and {second} swapped"
        else:
            descriptions[position] = f"relabelled from {old_name} to {new_name}"
    return descriptions


def _summarize_patterns(descriptions: Array) -> str:
    counts = Counter(descriptions.tolist()).most_common(_MAX_LISTED_PATTERNS)
    minimum = min(_MIN_PATTERN_FRACTION * len(descriptions), counts[0][1])
    return ", ".join(f"{count:,} {text}" for text, count in counts if count >= minimum)


def _count_class_images(datasets: AlignedDatasets, old_indices: Array) -> Array:
    """Return, for each class, the number of images with one of the annotations `old_indices`."""
    before, class_count = datasets.before, len(datasets.class_names)
    keys = before.image_indices[old_indices] * class_count + before.class_indices[old_indices]
    return np.bincount(np.unique(keys) % class_count, minlength=class_count)


def _select_outlier_classes(changed_images: Array, total_images: Array) -> Array:
    """Return the mask of the classes that changed in more images than the others' rate explains.

    Corrections that are spread over a dataset hit most images of some rare class by chance.
    """
    from scipy.special import bdtrc

    other_totals = np.maximum(total_images.sum() - total_images, 1)
    other_rates = (changed_images.sum() - changed_images) / other_totals
    p_values: Array = bdtrc(np.maximum(changed_images - 1, 0), total_images, other_rates)
    return p_values < CLASS_FALSE_ALARM_RATE / np.count_nonzero(total_images)


def _measure_box_changes(
    datasets: AlignedDatasets, existing_mask: Array, limit: float
) -> Iterator[Shift]:
    """Yield the shifts of the annotations in `existing_mask`, in total and by class."""
    before, statistic = datasets.before, "existing boxes changed"
    pairs, patterns = classify_changes(datasets, existing_mask)
    if len(np.unique(before.image_indices[pairs[0]])) < MIN_PAIRED_IMAGES:
        return
    descriptions = np.array(_describe_patterns(datasets, pairs, patterns), object)
    counts = len(patterns), int(existing_mask.sum())
    cause = _summarize_patterns(descriptions)
    yield from _measure_fraction(DriftScope(CHANGES_TEST), statistic, counts, limit, cause)

    changed_images = _count_class_images(datasets, pairs[0])
    total_images = _count_class_images(datasets, np.flatnonzero(existing_mask))
    # One image can hold most of a class, so the change must also extend to its other images.
    candidate_mask = (changed_images >= MIN_PAIRED_IMAGES) & (changed_images > limit * total_images)
    candidate_mask &= _select_outlier_classes(changed_images, total_images)
    changed_classes = before.class_indices[pairs[0]]
    total_boxes = np.bincount(before.class_indices[existing_mask])
    for class_index in np.flatnonzero(candidate_mask):
        scope = DriftScope(CHANGES_TEST, format_category_group(datasets.class_names[class_index]))
        class_descriptions = descriptions[changed_classes == class_index]
        counts = len(class_descriptions), int(total_boxes[class_index])
        cause = _summarize_patterns(class_descriptions)
        yield from _measure_fraction(scope, statistic, counts, limit, cause)


def detect_changes(
    datasets: AlignedDatasets, training_mask: Array, limits: Limits
) -> list[Shift] | None:
    """Return the shifts of the existing images and boxes, or None if there are too few to test.

    `training_mask` (N,) selects the earlier version's training annotations. Only those count, so
    that repairing or deleting invalid annotations is not a change.
    """
    old_mask, new_mask = datasets.image_counts > 0
    removed_count, image_count = int((old_mask & ~new_mask).sum()), int(old_mask.sum())
    shifts: list[Shift] = []
    if removed_count >= min(MIN_PAIRED_IMAGES, image_count):
        statistic, counts = "existing images removed or replaced", (removed_count, image_count)
        shifts += _measure_fraction(DriftScope(CHANGES_TEST), statistic, counts, limits.changed)
    existing_mask = training_mask & new_mask[datasets.before.image_indices]
    shifts += _measure_box_changes(datasets, existing_mask, limits.changed)
    return shifts if shifts or image_count >= MIN_PAIRED_IMAGES else None


def detect_label_changes(
    before: Mapping[str, int], after: Mapping[str, int], limits: Limits
) -> list[Shift]:
    """Return a shift if the training labels by class name, `before` and `after`, disagree."""
    names = [name for name in before if name in after]
    changes = [
        f"{name} {before[name]} → {after[name]}" for name in names if before[name] != after[name]
    ]
    counts, cause = (len(changes), len(names)), format_truncated_list(changes)
    scope, statistic = DriftScope(LABELS_TEST), "classes with another training label"
    return list(_measure_fraction(scope, statistic, counts, limits.labels, cause))
