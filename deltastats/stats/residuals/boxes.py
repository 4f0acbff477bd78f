"""Labels and detections as arrays, and the search for overlapping pairs of them."""

from typing import NamedTuple

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.geometry.boxes import compute_sides
from deltastats.geometry.spatial_index import BoxIndex
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

_MAX_UNTILED_BOXES = 32
_MAX_COORDINATE, _MIN_SIDE = 1e9, 1e-3
_MAX_MEAN_STACK, _MAX_TOTAL_STACK = 200, 100_000
"""Limits on the labels at a detection's center. Matching is refused if both are exceeded."""


class BoxSet(NamedTuple):
    """N labels or detections. The last axis of each array has one entry per box."""

    corners: Array
    """(4, N) x1, y1, x2, y2 in original pixels."""
    image_indices: Array
    category_indices: Array
    scores: Array
    """Confidences; 1 for labels."""
    source_indices: Array
    """Indices into the dataset's annotations, or into the detections as they were read."""

    @staticmethod
    def from_annotations(dataset: Dataset, mask: Array) -> "BoxSet":
        """Return the valid annotations among `mask` that have usable corners."""
        annotations, corners = dataset.annotations, convert_to_corners(dataset.annotations.xywh)
        indices = np.flatnonzero(mask & dataset.valid_mask & get_usable_mask(corners))
        return BoxSet(
            corners.take(indices, axis=1),
            annotations.image_indices.take(indices).astype(np.intp),
            annotations.category_indices.take(indices).astype(np.intp),
            np.ones(len(indices)),
            indices,
        )

    @property
    def box_count(self) -> int:
        return len(self.scores)

    def take(self, indices: Array) -> "BoxSet":
        return BoxSet(*(column.take(indices, axis=-1) for column in self))


def convert_to_corners(xywh: Array) -> Array:
    """Convert (4, N) x, y, w, h to x1, y1, x2, y2."""
    with np.errstate(all="ignore"):
        return np.concatenate([xywh[:2], xywh[:2] + xywh[2:]], dtype=np.float64)


def get_usable_mask(corners: Array) -> Array:
    """Return the mask of the boxes (4, N) whose deltas and IoUs neither overflow nor are NaN."""
    with np.errstate(all="ignore"):
        return ((np.abs(corners) < _MAX_COORDINATE).all(axis=0)) & (
            compute_sides(corners) > _MIN_SIDE
        ).all(axis=0)


def convert_to_xywh(corners: Array) -> Array:
    return np.concatenate([corners[:2], corners[2:] - corners[:2]])


def index_by_class(labels: BoxSet, queries: BoxSet, image_sizes: Array) -> tuple[BoxIndex, Array]:
    """Index `labels` with each (image, category) as a separate image.

    Returns:
        The index, and the image index in it of each of `queries`; -1 if that has no labels.
    """
    image_count = image_sizes.shape[1]
    label_keys, query_keys = (
        boxes.category_indices * image_count + boxes.image_indices for boxes in (labels, queries)
    )
    keys, label_groups = np.unique(label_keys, return_inverse=True)
    query_groups = np.searchsorted(keys, query_keys)
    query_groups[np.append(keys, -1).take(query_groups) != query_keys] = -1
    group_sizes = image_sizes.take(keys % image_count, axis=1)
    return BoxIndex(labels.corners, label_groups, group_sizes, _MAX_UNTILED_BOXES), query_groups


def index_by_image(labels: BoxSet, image_sizes: Array) -> BoxIndex:
    return BoxIndex(labels.corners, labels.image_indices, image_sizes, _MAX_UNTILED_BOXES)


def find_overlaps(
    index: BoxIndex, corners: Array, image_indices: Array, min_iou: float
) -> tuple[Array, Array, Array]:
    """Return `index.find_pairs`. Raises InputError if so many labels coincide that it is slow."""
    counts = index.count_boxes_near_centers(corners, image_indices)
    if counts.sum() > max(_MAX_MEAN_STACK * len(counts), _MAX_TOTAL_STACK):
        raise InputError(
            f"its detections lie on {counts.mean():,.0f} labels each, over the limit of "
            f"{_MAX_MEAN_STACK}; check the ground truth for repeated boxes and wrong image ids"
        )
    return index.find_pairs(corners, image_indices, min_iou)
