"""Box sizes, areas and IoU, computed in the same operation order as the frameworks.

Every `boxes` argument is a (4, ...) float array of x1, y1, x2, y2. Results keep its dtype.
"""

import numpy as np

from deltastats.utils.ragged import Array


def compute_sides(boxes: Array) -> Array:
    """Return the widths and heights of `boxes`, as a (2, ...) array."""
    return boxes[2:] - boxes[:2]


def compute_centers(boxes: Array) -> Array:
    """Return the x and y of the centers of `boxes`, as a (2, ...) array."""
    return (boxes[:2] + boxes[2:]) * 0.5


def compute_areas(boxes: Array) -> Array:
    """Return width × height for each of `boxes`."""
    widths, heights = compute_sides(boxes)
    return widths * heights


def has_positive_area(boxes: Array) -> Array:
    """Return a mask of the boxes with x2 > x1 and y2 > y1."""
    return (boxes[2] > boxes[0]) & (boxes[3] > boxes[1])


def sort_corners(boxes: Array) -> Array:
    """Return a copy of `boxes` with x1 <= x2 and y1 <= y2. A NaN spreads to its whole axis."""
    return np.concatenate([np.minimum(boxes[:2], boxes[2:]), np.maximum(boxes[:2], boxes[2:])])


def compute_overlap(low: Array, high: Array, other_low: Array, other_high: Array) -> Array:
    """Return the length of the intersection of [low, high] and [other_low, other_high]."""
    lengths = np.minimum(high, other_high)
    lengths -= np.maximum(low, other_low)
    return np.maximum(lengths, 0, out=lengths)


def compute_iou_from_areas(intersections: Array, first_areas: Array, second_areas: Array) -> Array:
    """Return intersection / union, elementwise with broadcasting.

    Matchers compare IoUs for exact equality, so the order of these operations must not change.
    """
    unions = first_areas + second_areas
    unions -= intersections
    return np.divide(intersections, unions, out=unions)


def compute_iou(first_boxes: Array, second_boxes: Array) -> Array:
    """Return the IoU of `first_boxes` and `second_boxes`, elementwise with broadcasting."""
    widths, heights = compute_overlap(
        first_boxes[:2], first_boxes[2:], second_boxes[:2], second_boxes[2:]
    )
    return compute_iou_from_areas(
        widths * heights, compute_areas(first_boxes), compute_areas(second_boxes)
    )


def clip_boxes(boxes: Array, image_sizes: Array) -> None:
    """Clip `boxes` (4, N) in place to the widths and heights `image_sizes` (2, N)."""
    np.maximum(boxes, 0, out=boxes)
    np.minimum(boxes[:2], image_sizes, out=boxes[:2])
    np.minimum(boxes[2:], image_sizes, out=boxes[2:])
