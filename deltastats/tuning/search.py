"""The anchor search: coordinate descent over round values, scored on the real anchor grid."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from deltastats.diagnostics.anchor_mismatch import ANCHOR_RECALL_IOU
from deltastats.geometry.boxes import compute_sides
from deltastats.recipe.anchors import Anchors
from deltastats.stats.coverage import compute_log_scale_and_aspect
from deltastats.tuning.sampling import BoxSample
from deltastats.tuning.search_space import SearchPoint, SearchSpace
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

RECALL_LOSS_WEIGHT, RECALL_LOSS_TOLERANCE = 10, 0.03
"""Weight of a class's loss of anchor recall, and the loss that is not penalized."""
MULTIPLIER_LOSS_FACTOR = 1.5
"""Factor on the loss if level multipliers are used.

The levels share a head, so an irregular pyramid must improve the fit substantially.
"""
MIN_IMPROVEMENT = 0.01
"""Minimum relative decrease in loss for a step. Smaller decreases are sampling noise."""
BELOW_THRESHOLD_LOSS = 0.2
"""Loss for a box below the stage's IoU threshold; about the focal loss at IoU 0.5."""
_RAMP_WIDTH = 0.1
"""Width in IoU of the linear ramp that smooths the threshold, so that the loss has a slope."""
MAX_SWEEPS = 12
_MIN_IOU = 0.01
"""Lower bound that keeps the loss finite for a box that overlaps no anchor."""


def compute_box_losses(ious: Array, threshold: float) -> Array:
    """Return each box's loss: the focal loss of its best IoU, plus a term below `threshold`."""
    ious = ious.clip(_MIN_IOU, 1)
    missed = ((threshold - ious) / _RAMP_WIDTH + 0.5).clip(0, 1)
    return -((1 - ious) ** 2) * np.log(ious) + BELOW_THRESHOLD_LOSS * missed


def _iter_moves(space: SearchSpace, point: SearchPoint) -> Iterator[tuple[int, range, int]]:
    """Yield (dimension_index, value_indices, step); step is -1 or 1.

    Suffixes precede single values.
    """
    for dimension_index, values in enumerate(point):
        count = len(values)
        suffixes = [range(first, count) for first in range(count)]
        singles = [range(index, index + 1) for index in range(count - 1)]
        for value_indices in suffixes + singles:
            yield from ((dimension_index, value_indices, step) for step in (-1, 1))


def _minimize_loss(
    space: SearchSpace, point: SearchPoint, compute_loss: Callable[[SearchPoint], float]
) -> SearchPoint:
    """Repeat each move while it decreases the loss, until a sweep changes nothing."""

    def apply_move(
        point: SearchPoint, dimension_index: int, value_indices: range, step: int
    ) -> SearchPoint | None:
        values = space.dimensions[dimension_index].shift_values(
            point[dimension_index], value_indices, step
        )
        return (
            None
            if values is None
            else (*point[:dimension_index], values, *point[dimension_index + 1 :])
        )

    for _ in range(MAX_SWEEPS):
        previous_point = point
        for move in _iter_moves(space, point):
            while neighbor := apply_move(point, *move):
                if not compute_loss(neighbor) < compute_loss(point) * (1 - MIN_IMPROVEMENT):
                    break
                point = neighbor
        if point == previous_point:
            break
    return point


def _compute_weighted_quantiles(values: Array, weights: Array, count: int) -> Array:
    """Return `count` evenly spaced weighted quantiles of `values`."""
    order = np.argsort(values)
    return np.interp((np.arange(count) + 0.5) / count, np.cumsum(weights[order]), values[order])


def _iter_start_points(space: SearchSpace, boxes: BoxSample) -> Iterator[SearchPoint]:
    """Yield start points: the current anchors, then with ratios and sizes fitted to `boxes`."""
    log_scale, log_aspect = compute_log_scale_and_aspect(compute_sides(boxes.corners))
    sizes, ratios, *rest = space.initial_point
    if min(space.dimensions[1].candidate_values) > 1:
        # This shape rule adds the inverse of each ratio.
        log_aspect = np.abs(log_aspect)
    small_box_size = (
        2 ** _compute_weighted_quantiles(log_scale, boxes.box_weights, 4)[0] / space.size_unit
    )
    fitted_sizes = space.dimensions[0].find_nearest_values(
        np.multiply(sizes, small_box_size / sizes[0])
    )
    fitted_ratios = space.dimensions[1].find_nearest_values(
        2 ** _compute_weighted_quantiles(log_aspect, boxes.box_weights, len(ratios))
    )
    yield space.initial_point
    yield sizes, fitted_ratios, *rest
    yield fitted_sizes, fitted_ratios, *rest
    if space.has_level_multipliers and (multiplier := sizes[0] / fitted_sizes[0]) > 1:
        # Shrink only the finest level, so that large boxes keep their anchors.
        yield (
            fitted_sizes,
            fitted_ratios,
            space.dimensions[2].find_nearest_values([multiplier] * len(rest[0])),
        )


def search_anchors(
    space: SearchSpace, boxes: BoxSample, current_anchors: Anchors, threshold: float
) -> Anchors:
    """Return the anchors in `space` that minimize the class-averaged loss on `boxes`.

    `threshold` is the stage's positive IoU. A class's loss of recall relative to `current_anchors`
    is penalized.
    """
    initial_recall = boxes.compute_class_means(
        boxes.compute_best_ious(current_anchors) >= ANCHOR_RECALL_IOU
    )

    @functools.cache
    def compute_loss(point: SearchPoint) -> float:
        if not space.is_valid(point):
            return math.inf
        try:
            ious = boxes.compute_best_ious(space.build_anchors(point))
        except InputError:  # An anchor side is below half a pixel.
            return math.inf
        recall_loss = initial_recall - boxes.compute_class_means(ious >= ANCHOR_RECALL_IOU)
        excess_recall_loss = boxes.class_weights @ np.maximum(
            recall_loss - RECALL_LOSS_TOLERANCE, 0
        )
        factor = MULTIPLIER_LOSS_FACTOR if space.uses_level_multipliers(point) else 1
        return float(
            factor * boxes.box_weights @ compute_box_losses(ious, threshold)
            + RECALL_LOSS_WEIGHT * excess_recall_loss
        )

    starts = dict.fromkeys(_iter_start_points(space, boxes))
    best = min((_minimize_loss(space, start, compute_loss) for start in starts), key=compute_loss)
    return space.build_anchors(best) if compute_loss(best) < math.inf else current_anchors
