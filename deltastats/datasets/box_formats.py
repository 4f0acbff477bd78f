"""Box formats, and their conversion to x, y, w, h in pixels."""

from typing import Literal

import numpy as np

from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

BoxFormat = Literal["xywh", "xyxy", "cxcywh", "xywh-norm", "xyxy-norm", "cxcywh-norm"]

COORDINATE_DECIMALS = 9
"""Decimals to which converted boxes are rounded. Without rounding, floating-point errors of 1e-13
would break ties between anchors."""
MAX_NORMALIZED_COORDINATE = 2
"""Maximum normalized coordinate. A box may extend past its image, but larger values are pixels."""
# Coordinates that are all below this, and not all integers, are taken to be normalized.
_NORMALIZED_THRESHOLD = 1.5
# The error of a corner, cx ± w / 2, when both values are rounded to 6 decimals.
_NORMALIZED_PRECISION = 1e-6


def is_normalized(values: Array) -> bool:
    """Return True if the finite `values` (4, N) lie within ±1.5 and are not all integers."""
    values = values[:, np.isfinite(values).all(axis=0)]
    return bool(
        (np.abs(values) <= _NORMALIZED_THRESHOLD).all() and (values != np.rint(values)).any()
    )


def to_pixel_xywh(values: Array, image_size: Array, box_format: BoxFormat) -> Array:
    """Convert boxes to x, y, w, h in pixels.

    Args:
        values: (4, N) coordinates in `box_format`.
        image_size: (2, N) width and height of each box's image, in pixels.
        box_format: The format of `values`.

    Raises:
        InputError: `values` are normalized and `box_format` is not, or the reverse.
    """
    layout, _, normalized = box_format.partition("-")
    # The first few boxes nearly always rule out normalized coordinates.
    if not normalized and np.fmax.reduce(values[:, :100], None, initial=0) <= _NORMALIZED_THRESHOLD:
        if is_normalized(values):
            raise InputError(
                "has boxes that are all normalised to 0–1; say how they are written with "
                "--box-format xywh-norm, xyxy-norm or cxcywh-norm (YOLO's)"
            )
    elif normalized and (values[2:] > MAX_NORMALIZED_COORDINATE).sum() > values.shape[1]:
        raise InputError(f"has boxes in pixels, not normalised ones; use --box-format {layout}")
    return convert_box_format(values, image_size, box_format)


def convert_box_format(values: Array, image_size: Array, box_format: BoxFormat) -> Array:
    """Convert like `to_pixel_xywh`, without checking the unit of `values`."""
    if box_format == "xywh":
        return values
    layout, _, normalized = box_format.partition("-")
    with np.errstate(all="ignore"):
        boxes = values * np.tile(image_size, (2, 1)) if normalized else values.copy()
        if layout == "xyxy":
            boxes[2:] -= boxes[:2]
        elif layout == "cxcywh":
            boxes[:2] -= boxes[2:] / 2
        return boxes.round(COORDINATE_DECIMALS)


def undo_rounding(xywh: Array, image_size: Array) -> Array:
    """Remove the rounding error from boxes (4, N) that were saved as normalized coordinates.

    A corner at 174 is read from 6 decimals as 174.00003, which breaks ties between anchors that
    the same box keeps in another format. A corner within the rounding error of an integer, or
    else of a hundredth of a pixel, is therefore snapped to it.
    """
    tolerance = _NORMALIZED_PRECISION * np.tile(image_size, (2, 1))
    with np.errstate(all="ignore"):
        corners = np.concatenate([xywh[:2], xywh[:2] + xywh[2:]])
        snapped = corners
        for decimals in (2, 0):
            rounded = corners.round(decimals)
            snapped = np.where(np.abs(rounded - corners) <= tolerance, rounded, snapped)
        # Adding 0 turns -0.0 into 0.0.
        return (
            np.concatenate([snapped[:2], snapped[2:] - snapped[:2]]).round(COORDINATE_DECIMALS)
            + 0.0
        )
