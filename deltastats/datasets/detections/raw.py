"""Detections as they are written, before their image and class keys are resolved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deltastats.datasets.box_formats import BoxFormat
from deltastats.datasets.dataset import Id, normalize_id
from deltastats.utils.ragged import Array


class KeyColumn(NamedTuple):
    """A column of ids or names, stored as its distinct values and an index for each row."""

    keys: list[Id | None]
    indices: Array

    @staticmethod
    def from_values(values: Sequence[Any]) -> "KeyColumn":
        """Factorize `values`, treating 7, 7.0 and "7" as one key."""
        index_by_key: dict[Id | None, int] = {}
        index_by_value = {
            value: index_by_key.setdefault(normalize_id(value), len(index_by_key))
            for value in dict.fromkeys(values)
        }
        indices = np.fromiter(map(index_by_value.__getitem__, values), np.intp, len(values))
        return KeyColumn(list(index_by_key), indices)


@dataclass
class RawDetections:
    """The N detections of one source."""

    images: KeyColumn
    """Image ids, file names or file stems."""
    classes: KeyColumn
    """Category ids, class indices or class names."""
    coordinates: Array
    """(4, N) in `box_format`."""
    scores: Array
    """(N,) confidences."""
    box_format: BoxFormat = "xywh"
    read_paths: list[str] = field(default_factory=list)
