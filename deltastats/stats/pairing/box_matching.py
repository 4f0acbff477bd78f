"""One-to-one correspondence between the boxes of two versions of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.identity import hash_boxes, hash_texts, match_equal_keys
from deltastats.stats.pairing.overlap import match_overlapping, match_within_tolerance
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array

ABSENT = -1
"""Annotation index for a version that does not contain the box."""
SAME_OBJECT_IOU = 0.5
"""Two boxes with a higher IoU mark the same object."""


@dataclass(frozen=True)
class AlignedDataset:
    """One of the two datasets, with image and class indices that are common to both."""

    dataset: Dataset
    dataset_image_indices: Array
    """Common index of each of the dataset's images."""
    image_indices: Array
    """Common index of each annotation's image."""
    class_indices: Array
    xywh: Array
    """(4, N) boxes in pixels of the later version's images."""

    @cached_property
    def label_hashes(self) -> Array:
        """uint64 hash of each annotation's class, crowd flag and ignore flag."""
        annotations = self.dataset.annotations
        return mix_hash(
            mix_hash(self.class_indices.astype(np.uint64), annotations.crowd_mask),
            annotations.ignore_mask,
        )

    @cached_property
    def box_hashes(self) -> Array:
        """uint64 hash of each annotation's image and coordinates."""
        return mix_hash(hash_boxes(self.xywh), self.image_indices)

    def hash_image_and_label(self, annotation_indices: Array) -> Array:
        """Return a uint64 hash of the image and the label of each given annotation."""
        return mix_hash(
            self.label_hashes.take(annotation_indices), self.image_indices.take(annotation_indices)
        )


# A rule receives each version with the indices of its unpaired annotations, and returns the new
# pairs as positions in those two index arrays.
_UnpairedAnnotations = list[tuple[AlignedDataset, Array]]
_PairingRule = Callable[[_UnpairedAnnotations], tuple[Array, Array]]


def _pair_identical(unpaired: _UnpairedAnnotations) -> tuple[Array, Array]:
    return match_equal_keys(
        *(
            mix_hash(version.box_hashes[indices], version.label_hashes[indices])
            for version, indices in unpaired
        )
    )


def _pair_equal_coordinates(unpaired: _UnpairedAnnotations) -> tuple[Array, Array]:
    return match_equal_keys(*(version.box_hashes[indices] for version, indices in unpaired))


def _pair_overlapping(
    unpaired: _UnpairedAnnotations, class_count: int, same_class: bool
) -> tuple[Array, Array]:
    old_groups, new_groups = (
        version.image_indices[indices] * class_count + version.class_indices[indices]
        if same_class
        else version.image_indices[indices]
        for version, indices in unpaired
    )
    old_boxes, new_boxes = (version.xywh.take(indices, axis=1) for version, indices in unpaired)
    return match_overlapping(
        (old_groups, new_groups), (old_boxes, new_boxes), 0 if same_class else SAME_OBJECT_IOU
    )


def _pair_rounded(unpaired: _UnpairedAnnotations) -> tuple[Array, Array]:
    """Pair boxes that differ by rounding but are too thin to overlap, such as degenerate ones."""
    old_groups, new_groups = (version.hash_image_and_label(i) for version, i in unpaired)
    old_boxes, new_boxes = (version.xywh.take(i, axis=1) for version, i in unpaired)
    return match_within_tolerance((old_groups, new_groups), (old_boxes, new_boxes))


def _pair_equal_values(unpaired: _UnpairedAnnotations, rows: slice) -> tuple[Array, Array]:
    """Pair boxes with the same image, the same label and equal `rows` of their xywh array."""
    keys = (
        mix_hash(
            hash_boxes(version.xywh[rows, indices]),
            version.hash_image_and_label(indices),
        )
        for version, indices in unpaired
    )
    return match_equal_keys(*keys)


def _pair_equal_ids(unpaired: _UnpairedAnnotations) -> tuple[Array, Array]:
    """Pair boxes with the same image, label and annotation id."""
    group_hashes = [version.hash_image_and_label(indices) for version, indices in unpaired]
    candidate_positions, keys = [], []
    for (version, indices), hashes, other_hashes in zip(
        unpaired, group_hashes, group_hashes[::-1], strict=True
    ):
        candidate_positions.append(np.flatnonzero(np.isin(hashes, other_hashes)))
        ids = version.dataset.get_annotation_ids(indices[candidate_positions[-1]])
        keys.append(mix_hash(hashes[candidate_positions[-1]], hash_texts(map(str, ids))))
    first, second = match_equal_keys(*keys)
    return candidate_positions[0][first], candidate_positions[1][second]


def match_boxes(
    before: AlignedDataset, after: AlignedDataset, unpaired: list[Array], class_count: int
) -> Array:
    """Pair the annotations of `before` and `after` whose indices are in the two `unpaired` arrays.

    Returns:
        The (2, N) annotation indices of the pairs that are not identical. The index of a missing
        counterpart is ABSENT.
    """
    pair_overlapping = partial(_pair_overlapping, class_count=class_count)
    rules: list[_PairingRule] = [
        _pair_identical,
        _pair_equal_coordinates,
        partial(pair_overlapping, same_class=True),
        partial(pair_overlapping, same_class=False),
        _pair_rounded,
        # A box that became degenerate, or was repaired, has no overlap but keeps x and y.
        partial(_pair_equal_values, rows=slice(0, 2)),
        # A translated box keeps its width and height.
        partial(_pair_equal_values, rows=slice(2, 4)),
        _pair_equal_ids,
    ]
    changes = []
    for rule in rules:
        old_indices, new_indices = unpaired
        old_positions, new_positions = rule([(before, old_indices), (after, new_indices)])
        if rule is not _pair_identical:
            changes.append(np.stack([old_indices[old_positions], new_indices[new_positions]]))
        unpaired = [np.delete(old_indices, old_positions), np.delete(new_indices, new_positions)]
    removed_indices, added_indices = unpaired
    changes.append(np.stack([removed_indices, np.full_like(removed_indices, ABSENT)]))
    changes.append(np.stack([np.full_like(added_indices, ABSENT), added_indices]))
    return np.concatenate(changes, axis=1)
