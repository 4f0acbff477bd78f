"""Encode boxes as regression deltas (dx, dy, dw, dh), and decode them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from deltastats.geometry.boxes import compute_sides, has_positive_area
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

DELTA_NAMES = ("dx", "dy", "dw", "dh")
DECODE_CLAMP = math.log(1000 / 16)


def encode_deltas(gt_boxes: Array, reference_boxes: Array, side_offset: float = 0.0) -> Array:
    """Compute the unweighted deltas from each reference box to its ground-truth box.

    Args:
        gt_boxes: (4, N) x1, y1, x2, y2.
        reference_boxes: (4, N) anchors or proposals, in the same units.
        side_offset: Subtracted from every width and height, for a coder that omits the + 1 of
            inclusive corners.

    Returns:
        (4, N) dx, dy, dw, dh in the dtype of `reference_boxes`.
    """
    gt_sides, reference_sides = compute_sides(gt_boxes), compute_sides(reference_boxes)
    if side_offset:
        gt_sides -= side_offset
        reference_sides -= side_offset
    deltas = np.empty(reference_boxes.shape, reference_sides.dtype)
    center_shifts = (gt_boxes[:2] + 0.5 * gt_sides) - (reference_boxes[:2] + 0.5 * reference_sides)
    np.divide(center_shifts, reference_sides, out=deltas[:2])
    np.log(gt_sides / reference_sides, out=deltas[2:])
    return deltas


def decode_deltas(deltas: Array, reference_boxes: Array) -> Array:
    """Apply unweighted `deltas` (4, N) to `reference_boxes` (4, N) and return the new boxes."""
    reference_sides = compute_sides(reference_boxes)
    centers = reference_boxes[:2] + (0.5 + deltas[:2]) * reference_sides
    half_sides = 0.5 * np.exp(deltas[2:]) * reference_sides
    return np.concatenate([centers - half_sides, centers + half_sides])


def convert_box_rows(rows: ArrayLike, parameter_name: str) -> Array:
    """Validate a user's (N, 4) array and return it as a (4, N) float array."""
    array = np.asarray(rows)
    if array.size and (array.ndim != 2 or array.shape[1] != 4):
        raise InputError(f"{parameter_name} must be N×4, got shape {array.shape}")
    if not (finite_mask := np.isfinite(array)).all():
        raise InputError(f"{parameter_name} must be finite, got {array[~finite_mask][0]}")
    return array.reshape(-1, 4).T.astype(np.result_type(array.dtype, np.float32))


def _validate_row_count(values: Array, parameter_name: str, boxes: Array) -> None:
    if values.shape != boxes.shape:
        raise InputError(
            f"{parameter_name} and boxes must have the same number of rows, "
            f"got {values.shape[1]} and {boxes.shape[1]}"
        )


def convert_box_pairs(gt: ArrayLike, boxes: ArrayLike) -> tuple[Array, Array]:
    """Validate a user's paired (N, 4) corner boxes and return them as two (4, N) arrays."""
    gt_boxes, reference_boxes = convert_box_rows(gt, "gt"), convert_box_rows(boxes, "boxes")
    _validate_row_count(gt_boxes, "gt", reference_boxes)
    for parameter_name, corners in (("gt", gt_boxes), ("boxes", reference_boxes)):
        if not (valid_mask := has_positive_area(corners)).all():
            row_index = valid_mask.argmin()
            raise InputError(
                f"{parameter_name}[{row_index}] must have x2 > x1 and y2 > y1, "
                f"got {corners[:, row_index].tolist()}"
            )
    return gt_boxes, reference_boxes


@dataclass(frozen=True)
class BoxCoder:
    """Converts between boxes and regression targets, `(delta - means) * weights`.

    Args:
        weights: Four positive factors for dx, dy, dw and dh, usually 1/σ.
        means: Four values that are subtracted before weighting.
        clamp: The largest dw and dh that `decode` applies. `encode` never clamps.
    """

    weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0)
    means: Sequence[float] = (0.0, 0.0, 0.0, 0.0)
    clamp: float = DECODE_CLAMP

    def __post_init__(self) -> None:
        if len(self.weights) != 4 or min(self.weights) <= 0:
            raise InputError(f"weights must be four positive numbers, got {self.weights}")
        if len(self.means) != 4:
            raise InputError(f"means must be four numbers, got {self.means}")

    def encode(self, gt: ArrayLike, boxes: ArrayLike) -> Array:
        """Compute the regression target from each row of `boxes` to the same row of `gt`.

        Args:
            gt: (N, 4) ground-truth x1, y1, x2, y2.
            boxes: (N, 4) anchors or proposals, in the same units.

        Returns:
            (N, 4) float weighted dx, dy, dw, dh.

        Raises:
            InputError: If the shapes differ, a value is not finite, or a box has no area.
        """
        deltas = encode_deltas(*convert_box_pairs(gt, boxes)).T
        return ((deltas - self.means) * self.weights).astype(deltas.dtype)

    def decode(self, deltas: ArrayLike, boxes: ArrayLike) -> Array:
        """Apply each row of `deltas` to the same row of `boxes`.

        Args:
            deltas: (N, 4) weighted dx, dy, dw, dh, as `encode` or a regressor produces them.
            boxes: (N, 4) x1, y1, x2, y2 of anchors or proposals.

        Returns:
            (N, 4) float x1, y1, x2, y2 in the units of `boxes`.

        Raises:
            InputError: If the shapes differ or a value is not finite.
        """
        targets, reference_boxes = (
            convert_box_rows(deltas, "deltas"),
            convert_box_rows(boxes, "boxes"),
        )
        _validate_row_count(targets, "deltas", reference_boxes)
        unweighted_deltas = (targets.T / self.weights + self.means).T.astype(targets.dtype)
        unweighted_deltas[2:] = np.minimum(unweighted_deltas[2:], self.clamp)
        return decode_deltas(unweighted_deltas, reference_boxes).T
