"""The keys of a COCO file that are decoded, and the interpretation of their scalar values.

Values may have any JSON type, so that one invalid value is a finding and not a decoding error.
"""

from collections.abc import Set
from typing import Any

import numpy as np
from msgspec import UNSET, Raw, Struct, UnsetType

from deltastats.datasets.flags import CocoFlag, CocoForm, CocoKey, FlagMasks, build_flag_masks
from deltastats.datasets.json_file import NON_FINITE_WORDS
from deltastats.utils.ragged import Array

Scalar = int | float | str | None
NonObject = bool | int | float | str | list[Any] | None
"""Any JSON value other than an object."""

NUMBER_TYPES = frozenset({int, float, bool})
_FORMS_BY_TYPE: dict[type, CocoForm] = {
    UnsetType: "absent",
    type(None): "null",
    str: "text",
    bool: "number",
    int: "number",
    float: "float",
    list: "list",
    dict: "list",
}


class CocoImage(Struct, gc=False):
    id: Any = UNSET
    width: Any = UNSET
    height: Any = UNSET
    file_name: Any = UNSET


class CvatAttributes(Struct, gc=False):
    rotation: Any = 0


class CocoAnnotation(Struct, gc=False):
    """A Raw field holds the value's undecoded JSON text, which is empty if the key is absent."""

    id: Any = UNSET
    image_id: Any = UNSET
    category_id: Any = UNSET
    area: Any = UNSET
    iscrowd: Any = UNSET
    ignore: Any = 0
    bbox: Raw = Raw()
    segmentation: Raw = Raw()
    keypoints: Raw = Raw()
    attributes: CvatAttributes | NonObject = None


class CocoCategory(Struct, gc=False):
    id: Any = UNSET
    name: Any = UNSET


class CocoFile(Struct):
    images: list[CocoImage | NonObject] | UnsetType | None = UNSET
    annotations: list[CocoAnnotation | NonObject] | None = None
    categories: list[CocoCategory | NonObject] | UnsetType | None = UNSET


def parse_float(value: object) -> float:
    """Convert a number or a numeric string to a float, and any other value to NaN."""
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def parse_float_array(values: list[Scalar]) -> Array:
    """Apply `parse_float` to each of `values`."""
    try:
        return np.array(values, np.float64)
    except (ValueError, OverflowError):
        return np.array([parse_float(value) for value in values])


def parse_boolean(value: object) -> bool:
    """Interpret the value of a boolean key such as `iscrowd`: 1, "1" and "yes" are set."""
    if isinstance(value, list):
        return any(map(parse_boolean, value))
    if isinstance(value, str):
        return value.strip().lower() in ("true", "yes") or abs(parse_float(value)) > 0
    return bool(value)


def classify_value(value: object) -> CocoForm:
    """Return the form that describes the JSON type of `value`."""
    if isinstance(value, str) and value in NON_FINITE_WORDS:
        return "float"
    return _FORMS_BY_TYPE[type(value)]


def read_scalars(
    key: CocoKey, values: list[Any], expected_types: Set[type] = NUMBER_TYPES
) -> tuple[list[Any], FlagMasks]:
    """Return `values` with None for absent values and containers, and flag unexpected types."""
    types = set(map(type, values))
    if types <= expected_types:
        return values, {}
    if types == {UnsetType}:
        return [None] * len(values), {CocoFlag(key, "absent"): np.ones(len(values), bool)}
    flags = build_flag_masks(
        len(values),
        (
            (index, CocoFlag(key, classify_value(value)))
            for index, value in enumerate(values)
            if type(value) not in expected_types
        ),
    )
    return [None if v is UNSET or isinstance(v, list | dict) else v for v in values], flags
