"""One-to-one pairing of boxes by IoU."""

import numpy as np

from deltastats.geometry.boxes import compute_iou, sort_corners
from deltastats.geometry.greedy_matching import match_greedily
from deltastats.utils.ragged import Array, expand_ranges, split_into_batches

_WINDOW_RADIUS = 32
"""Number of candidates on each side of a box's expected position in left-to-right order.

This covers all boxes of a typical image, and keeps the work linear in a crowded one.
"""
_CANDIDATES_PER_BATCH = 1 << 18
_ROUNDING_TOLERANCE = 1.001
"""Maximum change, in pixels, of a box's x, y, width or height from rounding to whole pixels."""


def _sort_left_to_right(group_indices: Array, xywh: Array) -> tuple[Array, Array, Array]:
    """Sort the finite boxes by group and center x; return indices, groups and (4, N) corners."""
    with np.errstate(all="ignore"):
        corners = sort_corners(np.concatenate([xywh[:2], xywh[:2] + xywh[2:]]))
        finite_indices = np.flatnonzero(np.isfinite(corners).all(axis=0))
        order = finite_indices[
            np.lexsort(((corners[0] + corners[2])[finite_indices], group_indices[finite_indices]))
        ]
    return order, group_indices.take(order), corners.take(order, axis=1)


def _find_candidate_windows(
    first_groups: Array, second_groups: Array
) -> tuple[Array, Array, Array]:
    """Return each first box's expected position in `second_groups`, and its candidate range.

    Both arrays of group indices must be sorted.
    """
    first_start, first_stop = (
        np.searchsorted(first_groups, first_groups, side) for side in ("left", "right")
    )
    start, stop = (np.searchsorted(second_groups, first_groups, side) for side in ("left", "right"))
    rank = np.arange(len(first_groups)) - first_start
    positions = start + rank * (stop - start) // (first_stop - first_start)
    return (
        positions,
        np.maximum(positions - _WINDOW_RADIUS, start),
        np.minimum(positions + _WINDOW_RADIUS + 1, stop),
    )


def match_overlapping(
    groups: tuple[Array, Array], boxes: tuple[Array, Array], iou_threshold: float
) -> tuple[Array, Array]:
    """Pair boxes of the same group one to one, in descending order of IoU.

    Args:
        groups: (N,) and (M,) group indices of the two sets of boxes.
        boxes: (4, N) and (4, M) xywh coordinates.
        iou_threshold: Only pairs with a higher IoU are made.

    Returns:
        The indices of the pairs in the first and in the second set.
    """
    first_indices, first_groups, first_corners = _sort_left_to_right(groups[0], boxes[0])
    second_indices, second_groups, second_corners = _sort_left_to_right(groups[1], boxes[1])
    positions, start, stop = _find_candidate_windows(first_groups, second_groups)
    candidate_parts, iou_parts = [np.zeros((2, 0), np.intp)], [np.zeros(0)]
    for part in split_into_batches(stop - start, _CANDIDATES_PER_BATCH):
        left, right = expand_ranges(start[part], (stop - start)[part])
        left += part.start
        with np.errstate(all="ignore"):
            ious = compute_iou(first_corners.take(left, axis=1), second_corners.take(right, axis=1))
        overlap_mask = ious > iou_threshold
        candidate_parts.append(np.stack([left[overlap_mask], right[overlap_mask]]))
        iou_parts.append(ious[overlap_mask])
    candidates = np.concatenate(candidate_parts, axis=1)
    # Break IoU ties, as between duplicates, by distance from the expected position.
    distance = np.abs(candidates[1] - positions.take(candidates[0]))
    left, right = candidates[:, np.lexsort((distance, -np.concatenate(iou_parts)))]
    accepted = match_greedily(left, right)
    return first_indices.take(left[accepted]), second_indices.take(right[accepted])


def is_within_tolerance(first_xywh: Array, second_xywh: Array) -> Array:
    """Return the (N,) mask of the (4, N) box pairs that differ by no more than rounding.

    A coordinate that is finite in neither box counts as equal.
    """
    with np.errstate(all="ignore"):
        close_mask = np.abs(first_xywh - second_xywh) <= _ROUNDING_TOLERANCE
    mask: Array = (close_mask | ~(np.isfinite(first_xywh) | np.isfinite(second_xywh))).all(axis=0)
    return mask


def match_within_tolerance(
    groups: tuple[Array, Array], boxes: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Pair boxes that differ by no more than rounding. Arguments as for `match_overlapping`."""
    # The padding makes degenerate boxes overlap.
    first_padded, second_padded = (
        np.concatenate([xywh[:2], np.abs(xywh[2:]) + 2 * _ROUNDING_TOLERANCE]) for xywh in boxes
    )
    first_indices, second_indices = match_overlapping(groups, (first_padded, second_padded), 0)
    close_mask = is_within_tolerance(boxes[0][:, first_indices], boxes[1][:, second_indices])
    return first_indices[close_mask], second_indices[close_mask]
