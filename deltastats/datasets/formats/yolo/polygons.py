"""Check that YOLO rows with more than four numbers are polygons.

Keypoints, tracker output and oriented boxes have the same syntax. One row cannot show which it
is, but all the rows of a source together usually do.
"""

import numpy as np

from deltastats.datasets.box_formats import MAX_NORMALIZED_COORDINATE
from deltastats.datasets.builder import RawDataset
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_text

_BOX_OVERSHOOT = 0.05
"""The fraction of the image by which a box that precedes keypoints or a track id may exceed it."""
_RECTANGLE_TOLERANCE = 0.02
"""The error allowed in a rectangle's diagonals and their midpoints, relative to their length."""
_AXIS_TOLERANCE = 1e-4
_MIN_UNIFORM_COUNT = 10
"""Outlines vary in their number of points, so this many of equal length suggest keypoints."""


def _stack_polygons(raw_dataset: RawDataset) -> Array | None:
    """Return the values (polygon count, value count), or None if the polygons differ in length."""
    polygons = list(raw_dataset.polygons.values())
    if len(set(map(len, polygons))) != 1:
        return None
    return np.array(polygons).clip(-MAX_NORMALIZED_COORDINATE, None)  # Keeps the arithmetic finite.


def _starts_with_box(values: Array) -> bool:
    """Return True if the first four values of every row are a cx, cy, w, h box in the image."""
    center, size = values[:, :2], values[:, 2:4]
    return bool(((size > 0) & (np.abs(center - 0.5) + size / 2 <= 0.5 + _BOX_OVERSHOOT)).all())


def _get_rectangle_mask(points: Array) -> Array:
    """For quadrilaterals (N, 4, 2): those whose diagonals are equal and bisect each other."""
    first, second = np.linalg.norm(points[:, 2:] - points[:, :2], axis=2).T
    midpoints = (points[:, 2:] + points[:, :2]) / 2
    distance = np.linalg.norm(midpoints[:, 0] - midpoints[:, 1], axis=1)
    return np.maximum(np.abs(first - second), distance) <= _RECTANGLE_TOLERANCE * first


def _get_rotated_mask(points: Array) -> Array:
    """For polygons (N, point count, 2): those with an edge that is parallel to neither axis."""
    edges = np.abs(points - np.roll(points, 1, axis=1))
    return np.asarray((edges.min(axis=2) > _AXIS_TOLERANCE).any(axis=1))


def reject_non_polygons(raw_dataset: RawDataset, default_size: tuple[int, int] | None) -> None:
    """Raise InputError if the polygons are keypoints, tracker output or oriented boxes.

    Args:
        raw_dataset: The rows that were read.
        default_size: The width and height of images whose size is unknown.
    """
    if (values := _stack_polygons(raw_dataset)) is None:
        return
    row_indices, value_count = list(raw_dataset.polygons), values.shape[1]
    location = sanitize_text(raw_dataset.ids[row_indices[0]])
    if _starts_with_box(values):
        if value_count % 3 == 1 and np.isin(values[:, 6::3], (0, 1, 2)).all():
            raise InputError(
                f"{location} is a box followed by keypoints (x, y, visibility), not a polygon; "
                f"add kpt_shape: [{(value_count - 4) // 3}, 3] to data.yaml"
            )
        if value_count == 6 and (values[:, 5] % 1 == 0).all():
            raise InputError(
                f"{location} is a box followed by a score and a track id, not a polygon; remove "
                "the last two numbers of each row"
            )
    if value_count != 8:
        return
    points = values.reshape(-1, 4, 2)
    image_size = raw_dataset.images.sizes.T[raw_dataset.image_indices[row_indices]]
    image_size = np.where(image_size > 0, image_size, default_size or 1)
    # Normalizing shears a rectangle unless the image is square, and so does stretching the image.
    rectangle_mask = _get_rectangle_mask(points * image_size[:, None]) | _get_rectangle_mask(points)
    rectangle_mask |= raw_dataset.image_indices[row_indices] < 0  # The image's size is unknown.
    if rectangle_mask.all() and (rotated_mask := _get_rotated_mask(points)).any():
        location = sanitize_text(raw_dataset.ids[row_indices[rotated_mask.argmax()]])
        raise InputError(
            f"{location} is a rotated box (YOLO OBB: every four-point polygon is a rectangle); "
            "convert the labels to axis-aligned boxes"
        )


def are_polygons_ambiguous(raw_dataset: RawDataset) -> bool:
    """Return True if all polygons have one length, as oriented boxes and keypoints do."""
    if (values := _stack_polygons(raw_dataset)) is None:
        return False
    if values.shape[1] == 8:
        return bool(_get_rotated_mask(values.reshape(-1, 4, 2)).any())
    return len(values) >= _MIN_UNIFORM_COUNT and _starts_with_box(values)
