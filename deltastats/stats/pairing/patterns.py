"""The pattern of change of each box of the earlier version: mirrored, relabelled, removed, …."""

from collections.abc import Callable
from enum import Enum

import numpy as np

from deltastats.datasets.identity import hash_boxes, match_equal_keys
from deltastats.geometry.boxes import compute_iou
from deltastats.stats.pairing.alignment import AlignedDatasets
from deltastats.stats.pairing.box_matching import ABSENT, SAME_OBJECT_IOU, AlignedDataset
from deltastats.stats.pairing.overlap import match_within_tolerance
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array


class ChangePattern(Enum):
    """A change that makes a box mark another object or class. The value is its description."""

    MIRRORED_HORIZONTALLY = "mirrored left to right"
    MIRRORED_VERTICALLY = "mirrored top to bottom"
    ROTATED = "rotated by 180°"
    TRANSPOSED = "with x and y swapped"
    OTHER_IMAGE = "moved to another image"
    RELABELLED = "relabelled"
    DISPLACED = "moved or resized to an IoU of 0.5 or less"
    REMOVED = "removed"


PATTERNS = tuple(ChangePattern)
NO_PATTERN = -1
"""Pattern index of a box that is unchanged, or only adjusted."""
_NORMALIZED_BOX_SCALE = 100
"""Factor that makes box hashes compare normalized coordinates to four decimal places."""


def _mirror_boxes(xywh: Array, image_sizes: Array, axes: list[int]) -> Array:
    mirrored = xywh.copy()
    mirrored[axes] = (image_sizes - xywh[:2] - xywh[2:])[axes]
    return mirrored


_TRANSFORMS: dict[ChangePattern, Callable[[Array, Array], Array]] = {
    ChangePattern.MIRRORED_HORIZONTALLY: lambda xywh, sizes: _mirror_boxes(xywh, sizes, [0]),
    ChangePattern.MIRRORED_VERTICALLY: lambda xywh, sizes: _mirror_boxes(xywh, sizes, [1]),
    ChangePattern.ROTATED: lambda xywh, sizes: _mirror_boxes(xywh, sizes, [0, 1]),
    ChangePattern.TRANSPOSED: lambda xywh, _: xywh[[1, 0, 3, 2]],
}
"""Functions of (4, N) boxes and their (2, N) image sizes."""


def _get_image_sizes(datasets: AlignedDatasets, old_indices: Array) -> Array:
    """Return the (2, N) image sizes of `old_indices`, in the units of `AlignedDataset.xywh`."""
    scales = datasets.image_scales[:, datasets.before.image_indices[old_indices]]
    return datasets.before.dataset.annotation_image_sizes[:, old_indices] * scales


def _clip_corners(xywh: Array, image_sizes: Array) -> Array:
    return np.concatenate([xywh[:2], xywh[:2] + xywh[2:]]).clip(0, np.tile(image_sizes, (2, 1)))


def _classify_pairs(datasets: AlignedDatasets, pairs: Array) -> Array:
    """Return the pattern index of the (2, N) `pairs`, from each pair's own two boxes."""
    patterns = np.full(pairs.shape[1], PATTERNS.index(ChangePattern.REMOVED))
    present_mask = pairs[1] != ABSENT
    old_indices, new_indices = pairs[:, present_mask]
    before, after, sizes = datasets.before, datasets.after, _get_image_sizes(datasets, old_indices)
    # Clipping a box to its image is not a displacement.
    ious = compute_iou(
        _clip_corners(before.xywh[:, old_indices], sizes),
        _clip_corners(after.xywh[:, new_indices], sizes),
    )
    patterns[present_mask] = np.select(
        [
            before.label_hashes[old_indices] != after.label_hashes[new_indices],
            ious > SAME_OBJECT_IOU,
        ],
        [PATTERNS.index(ChangePattern.RELABELLED), NO_PATTERN],
        PATTERNS.index(ChangePattern.DISPLACED),
    )
    return patterns


def _hash_without_image(version: AlignedDataset, indices: Array, normalize: bool) -> Array:
    """Hash the label and the coordinates as they are written: in pixels, or normalized."""
    xywh = version.dataset.annotations.xywh[:, indices]
    if normalize:
        xywh = (
            _NORMALIZED_BOX_SCALE
            * xywh
            / np.tile(version.dataset.annotation_image_sizes[:, indices], (2, 1))
        )
    return mix_hash(hash_boxes(xywh), version.label_hashes[indices])


def _find_on_other_images(
    datasets: AlignedDatasets, old_indices: Array, new_indices: Array
) -> Array:
    """Return the positions in `old_indices` of the boxes that reappear on another image."""
    before, after, parts = datasets.before, datasets.after, []
    for normalize in (False, True):
        old_positions, new_positions = match_equal_keys(
            _hash_without_image(before, old_indices, normalize),
            _hash_without_image(after, new_indices, normalize),
        )
        old_images = before.image_indices[old_indices[old_positions]]
        parts.append(old_positions[old_images != after.image_indices[new_indices[new_positions]]])
    return np.concatenate(parts)


def classify_changes(datasets: AlignedDatasets, selected_mask: Array) -> tuple[Array, Array]:
    """Find the pattern of change of the earlier version's annotations in `selected_mask` (N,).

    Returns:
        The (2, K) annotation indices before and after (or ABSENT) of the boxes that have a
        pattern, and their (K,) indices into PATTERNS.
    """
    before, after = datasets.before, datasets.after
    pairs = datasets.box_pairs[:, ~datasets.equivalent_mask]
    new_indices = pairs[1, pairs[1] != ABSENT]
    new_indices = new_indices[after.dataset.annotations.image_indices[new_indices] >= 0]
    pairs = pairs[:, np.append(selected_mask, False)[pairs[0]]]
    patterns, old_indices = _classify_pairs(datasets, pairs), pairs[0]

    with np.errstate(all="ignore"):
        # An exact match elsewhere overrides the pair, whose overlap is then a coincidence.
        other_positions = _find_on_other_images(datasets, old_indices, new_indices)
        patterns[other_positions] = PATTERNS.index(ChangePattern.OTHER_IMAGE)
        groups = before.hash_image_and_label(old_indices), after.hash_image_and_label(new_indices)
        old_boxes, sizes = before.xywh[:, old_indices], _get_image_sizes(datasets, old_indices)
        for pattern, transform in reversed(_TRANSFORMS.items()):
            boxes = transform(old_boxes, sizes), after.xywh[:, new_indices]
            patterns[match_within_tolerance(groups, boxes)[0]] = PATTERNS.index(pattern)
    return pairs[:, patterns != NO_PATTERN], patterns[patterns != NO_PATTERN]
