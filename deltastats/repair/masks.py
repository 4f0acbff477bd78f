"""Recovery of polygons and RLE masks from non-standard nesting or quoting, and mask areas."""

import json
import math
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from deltastats.datasets.formats.coco.schema import parse_float
from deltastats.datasets.formats.coco.segmentation import compute_enclosing_box

_MIN_COORDINATE_COUNT = 6
"""Three points. Data loaders skip shorter polygons."""
_MAX_NESTING_DEPTH = 3
AREA_DIGITS = 4
"""Decimal digits of a computed area. Box coordinates usually have two."""

Polygon = list[float]


class RecoveredMask(NamedTuple):
    segmentation: list[Polygon] | dict[str, Any]
    """Polygons or an RLE in COCO's form; an empty list if nothing is usable."""
    is_complete: bool
    """False if an unusable polygon was removed."""


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)


def _parse_point(value: Any) -> list[Any] | None:
    """Return [x, y] from a pair or from an object with `x` and `y`; otherwise None."""
    if isinstance(value, dict) and {"x", "y"} <= value.keys():
        return [value["x"], value["y"]]
    return value if _is_flat_list(value) and len(value) == 2 else None


def _flatten_polygons(value: Any, depth: int = 0) -> list[list[Any]]:
    """Return every polygon in `value` as x, y, x, y, …. An unreadable part is an empty list."""
    if not isinstance(value, list) or depth > _MAX_NESTING_DEPTH:
        return [[]]
    if _is_flat_list(value):
        return [value]
    points = [point for item in value if (point := _parse_point(item))]
    if len(points) == len(value):
        return [[coordinate for point in points for coordinate in point]]
    return [polygon for item in value for polygon in _flatten_polygons(item, depth + 1)]


def _is_valid_rle(value: Any) -> bool:
    """Return True if `value` is an RLE that pycocotools can decode safely."""
    return (
        isinstance(value, dict)
        and compute_enclosing_box(Raw(msgspec.json.encode(value))) is not None
    )


def recover_mask(segmentation: Any) -> RecoveredMask:
    """Convert a `segmentation` value, possibly JSON-encoded or wrongly nested, to COCO's form."""
    if isinstance(segmentation, str):
        try:
            # Lone surrogates are valid for the json module, but cannot be written back.
            msgspec.json.encode(segmentation := json.loads(segmentation))
        except (ValueError, RecursionError):
            return RecoveredMask([], False)
    is_wrapped = isinstance(segmentation, list) and len(segmentation) == 1
    if _is_valid_rle(rle := segmentation[0] if is_wrapped else segmentation):
        return RecoveredMask(rle, True)
    candidates = [
        [value if type(value) is int else parse_float(value) for value in polygon]
        for polygon in _flatten_polygons(segmentation)
    ]
    polygons = [
        polygon
        for polygon in candidates
        if len(polygon) >= _MIN_COORDINATE_COUNT and len(polygon) % 2 == 0
        if all(math.isfinite(parse_float(value)) for value in polygon)
    ]
    return RecoveredMask(polygons, len(polygons) == len(candidates))


def _compute_polygon_area(polygon: Polygon) -> float:
    """Apply the shoelace formula."""
    xs, ys = np.array(polygon[::2], np.float64), np.array(polygon[1::2], np.float64)
    with np.errstate(all="ignore"):
        return float(abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1)) / 2)


def _compute_rle_area(rle: dict[str, Any]) -> float:
    from pycocotools import mask

    if isinstance(rle["counts"], list):
        # Background runs and foreground runs alternate.
        return sum(map(parse_float, rle["counts"][1::2]))
    size = [int(parse_float(side)) for side in rle["size"]]
    return float(mask.area({"size": size, "counts": rle["counts"]}))


def compute_mask_area(segmentation: Any) -> float:
    """Return the area of a `segmentation` value in square pixels, or 0 if it has no mask."""
    mask = recover_mask(segmentation).segmentation
    if isinstance(mask, dict):
        return _compute_rle_area(mask)
    area = sum(map(_compute_polygon_area, mask))
    return area if math.isfinite(area) else 0
