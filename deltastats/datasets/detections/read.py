"""Read detections from COCO results, a directory of YOLO text files, or a DataFrame.

COCO results:  [{"image_id": 42, "category_id": 1, "bbox": [x, y, w, h], "score": 0.9}, …]
A YOLO row:    class x_center y_center width height confidence
"""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from deltastats.datasets import json_file
from deltastats.datasets.detections.raw import KeyColumn, RawDetections
from deltastats.datasets.formats.file_index import find_child, find_children, read_bytes
from deltastats.datasets.formats.table.columns import Role, match_columns
from deltastats.datasets.formats.table.records import is_data_frame
from deltastats.datasets.sources import Source, encode_source_as_json
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.ragged import Array
from deltastats.utils.text import decode_text, format_truncated_list

if TYPE_CHECKING:
    from pandas import DataFrame

DetectionSource = Source | Sequence[Mapping[str, Any]]

_YOLO_ROW = "class x_center y_center width height confidence"
_SCORE_COLUMN_NAMES = ("score", "scores", "confidence", "conf")


class _Result(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float | None, float | None, float | None, float | None]
    score: float | None = None
    file_name: str | None = None
    """Written by Ultralytics, whose `image_id` is not an id of the ground truth."""


class _ResultDocument(msgspec.Struct):
    """The layout of a pycocotools object that `loadRes` returned."""

    annotations: list[_Result]


def _parse_results(content: bytes) -> RawDetections:
    if re.match(rb"\s*\{", content):
        results = json_file.decode_json(content, _ResultDocument).annotations
    elif re.match(rb"\s*\[", content):
        results = json_file.decode_json(content, list[_Result])
    else:
        raise InputError("is not JSON; expected COCO results, or a directory of YOLO text files")
    if results and all(result.score is None for result in results):
        raise InputError("has no `score` in any entry; is it the ground truth?")
    images = KeyColumn.from_values([result.image_id for result in results])
    if results and results[0].file_name:
        images = KeyColumn.from_values([result.file_name or result.image_id for result in results])
    coordinates = chain.from_iterable([result.bbox for result in results])
    return RawDetections(
        images,
        KeyColumn.from_values([result.category_id for result in results]),
        np.fromiter(coordinates, np.float64, 4 * len(results)).reshape(-1, 4).T.copy(),
        np.array([result.score for result in results], np.float64),
    )


def _read_yolo_rows(path: Path) -> Array:
    """Return the (N, 6) numbers of one file."""
    if not (text := decode_text(read_bytes(str(path)))).strip():
        return np.zeros((0, 6))
    try:
        rows = np.loadtxt(text.splitlines(), ndmin=2, comments=None)
    except ValueError as error:
        raise InputError(f"expected rows of {_YOLO_ROW}: {str(error).partition(';')[0]}") from None
    if rows.shape[1] != 6:
        hint = "; in Ultralytics, set save_conf=True" if rows.shape[1] == 5 else ""
        raise InputError(f"has {rows.shape[1]} numbers in a row, expected {_YOLO_ROW}{hint}")
    return rows


def _read_yolo_directory(directory: Path) -> RawDetections:
    paths = find_children(find_child(directory, "labels") or directory, ".txt")
    tables = {}
    for path in paths:
        with prefix_errors(path.name):
            if path.name != "classes.txt" and len(rows := _read_yolo_rows(path)):
                tables[path.stem] = rows
    if not tables:
        raise InputError(f"has no .txt file with rows of {_YOLO_ROW}")
    columns = np.concatenate(list(tables.values())).T
    stems, stem_indices = KeyColumn.from_values(list(tables))
    return RawDetections(
        KeyColumn(stems, stem_indices.repeat(list(map(len, tables.values())))),
        KeyColumn.from_values(columns[0].tolist()),
        columns[1:5],
        columns[5],
        "cxcywh-norm",
        list(map(str, paths)),
    )


def _read_data_frame(frame: "DataFrame") -> RawDetections:
    header = list(map(str, frame.columns))
    columns = match_columns(header, {})
    score_indices = [i for i, name in enumerate(header) if name.lower() in _SCORE_COLUMN_NAMES]
    if not columns or Role.CLASS not in columns.indices or len(score_indices) != 1:
        raise InputError(
            "expected one column each for the image, class and score, and a box, such as image_id, "
            f"category_id, score and bbox; got {format_truncated_list(header, 12)}"
        )
    try:
        coordinates = np.array([frame.iloc[:, i].tolist() for i in columns.box_indices], np.float64)
        if len(columns.box_indices) == 1:
            coordinates = coordinates.reshape(len(frame), 4).T
        scores = frame.iloc[:, score_indices[0]].to_numpy(np.float64, na_value=np.nan)
        images, classes = (
            KeyColumn.from_values(frame.iloc[:, columns.indices[role]].tolist())
            for role in (Role.IMAGE, Role.CLASS)
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"expected one image, one class, a score and four coordinates in each row: {error}"
        ) from None
    return RawDetections(images, classes, coordinates, scores, columns.stated_box_format or "xywh")


def _read_source(source: Any) -> RawDetections:
    if is_data_frame(source):
        return _read_data_frame(source)
    if isinstance(source, list | tuple):
        source = {"annotations": list(source)}
    if not isinstance(source, str | os.PathLike):
        return _parse_results(encode_source_as_json(source, ["annotations"]))
    if (path := Path(source)).is_dir():
        return _read_yolo_directory(path)
    detections = _parse_results(json_file.read_utf8(path))
    detections.read_paths.append(str(path.absolute()))
    return detections


def read_detections(source: DetectionSource) -> RawDetections:
    """Read a path, a results list, a pycocotools object or a DataFrame. Raises InputError."""
    detections = _read_source(source)
    if not len(detections.scores):
        raise InputError("has no detections")
    if (invalid_mask := (detections.scores < 0) | (detections.scores > 1)).any():
        raise InputError(
            f"has a score of {detections.scores[invalid_mask][0]:g}, expected a confidence in "
            "[0, 1]; convert logits or percentages"
        )
    return detections
