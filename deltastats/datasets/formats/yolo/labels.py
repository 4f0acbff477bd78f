"""Parse the rows of YOLO label files: boxes, polygons, and boxes with keypoints."""

import re
from array import array
from collections.abc import Sequence

from deltastats.datasets.accounting import SkipRule
from deltastats.datasets.box_formats import MAX_NORMALIZED_COORDINATE, BoxFormat
from deltastats.datasets.builder import RawDataset
from deltastats.datasets.dataset import Category, RowError
from deltastats.datasets.formats.file_index import read_bytes, remove_suffix
from deltastats.datasets.formats.layout import LabelFile, Layout, LayoutReader
from deltastats.datasets.formats.row_accumulator import (
    INVALID_ROW_CODE,
    UNKNOWN_SIZE,
    UNNAMED_CLASS_CODE,
    InvalidRowError,
    RowAccumulator,
    parse_decimal,
)
from deltastats.datasets.formats.yolo.config import MAX_CLASS_INDEX, YoloConfig
from deltastats.datasets.formats.yolo.polygons import are_polygons_ambiguous, reject_non_polygons
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.text import decode_text

_DEFAULT_BOX_FORMAT: BoxFormat = "cxcywh-norm"
_VISIBLE = 2.0


def _split_nonstandard_row(line: str) -> list[str]:
    """Split at spaces or semicolons, so that commas can be decimal; failing that, at commas."""
    cells = [cell.strip(",\"'") for cell in re.split(r"[\s;]+", line.partition("#")[0])]
    if len(list(filter(None, cells))) < 5:
        cells = [part.strip("\"'") for cell in cells for part in cell.split(",")]
    return list(filter(None, cells))


def _parse_row(line: str) -> tuple[str, list[float]] | None:
    """Return the class as written and the numbers after it; None for a blank row or a comment."""
    cells = line.split()
    if len(cells) >= 5 and cells[0][0] != "#":
        try:
            return cells[0].rstrip(",;"), list(map(float, cells[1:]))
        except ValueError:
            pass
    if not (cells := _split_nonstandard_row(line)):
        return None
    try:
        return cells[0], list(map(parse_decimal, cells[1:]))
    except ValueError:
        raise InvalidRowError(f"is not a class and numbers: {line.strip()[:60]!r}") from None


def _compute_enclosing_box(polygon: list[float]) -> list[float]:
    """Return cx, cy, w, h of the box around x, y, x, y, …"""
    # min and max can skip a NaN, but a sum cannot.
    if (total := sum(polygon)) != total:
        return [total] * 4
    xs, ys = polygon[::2], polygon[1::2]
    left, right, top, bottom = min(xs), max(xs), min(ys), max(ys)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _parse_keypoints(values: list[float], shape: tuple[int, int]) -> Sequence[float]:
    """Return x, y, visibility triples from the numbers after a box."""
    keypoint_count, value_count = shape
    if len(values) != keypoint_count * value_count:
        raise InvalidRowError(
            f"has {len(values)} numbers after its box, expected {keypoint_count * value_count} "
            f"for kpt_shape {list(shape)}"
        )
    if value_count == 3:
        return array("d", values)
    # Without a visibility, Ultralytics takes a negative coordinate as "not labelled".
    points = zip(values[::2], values[1::2], strict=True)
    return array("d", (v for x, y in points for v in (x, y, 0 if x < 0 or y < 0 else _VISIBLE)))


class _ClassIndices(dict[str, str]):
    """Maps a class as written ("1", "1.0" or "dog") to its index as a decimal string."""

    def __init__(self, class_names: dict[int, str]) -> None:
        self._index_by_name = {name: index for index, name in class_names.items()}

    def __missing__(self, text: str) -> str:
        try:
            index = parse_decimal(text)
        except ValueError:
            index = float(self._index_by_name.get(text, "nan"))
        if not (index.is_integer() and 0 <= index <= MAX_CLASS_INDEX):
            raise InvalidRowError(
                f"has the class {text[:40]!r}, expected an integer from 0 to {MAX_CLASS_INDEX:,}"
            )
        self[text] = str(int(index))
        return self[text]


class _YoloReader(LayoutReader):
    def __init__(self, config: YoloConfig, options: ReadOptions) -> None:
        super().__init__(RowAccumulator("yolo", options.box_format or _DEFAULT_BOX_FORMAT), options)
        self.config = config
        self.class_indices = _ClassIndices(config.class_names or {})
        self.is_normalized = self.rows.box_format.endswith("-norm")

    def merge(self, other: "_YoloReader") -> None:
        self.class_indices.update(other.class_indices)
        super().merge(other)

    def _add_row(self, location: str, image_index: int, label: str, values: list[float]) -> None:
        rows, count, keypoint_shape = self.rows, len(values), self.config.keypoint_shape
        polygon = keypoints = None
        if count == 4:
            box = values
        elif count > 4 and keypoint_shape:
            box, keypoints = values[:4], _parse_keypoints(values[4:], keypoint_shape)
        elif count >= 6 and count % 2 == 0:
            box, polygon = _compute_enclosing_box(values), array("d", values)
        else:
            hint = " (a fifth is a score, or the angle of a rotated box)" if count == 5 else ""
            raise InvalidRowError(
                f"has {count} numbers after its class{hint}, expected 4 for a box, an even 6 or "
                "more for a polygon, or keypoints with kpt_shape in data.yaml"
            )
        if count > 4 and rows.box_format != _DEFAULT_BOX_FORMAT:
            raise InputError(
                f"{location} has a polygon or keypoints, but --box-format {rows.box_format} "
                "applies only to rows of four numbers; omit --box-format"
            )
        if self.is_normalized and (largest := max(polygon or box)) > MAX_NORMALIZED_COORDINATE:
            hint = (
                "a score, track id or angle after the box is not supported"
                if polygon
                else "for pixels, pass --box-format cxcywh, xywh or xyxy"
            )
            raise InvalidRowError(
                f"has {largest:g}, expected a normalized coordinate in [0, 1] ({hint})"
            )
        row_index = rows.add_row(location, image_index, self.class_indices[label], box)
        if polygon:
            rows.polygons[row_index] = polygon
        if keypoints:
            rows.keypoints[row_index] = keypoints

    def add_label_file(self, label_file: LabelFile) -> None:
        image_index = self.add_image(
            label_file, f"{remove_suffix(label_file.name)}.jpg", UNKNOWN_SIZE
        )
        try:
            lines = decode_text(read_bytes(label_file.path)).splitlines()
        except OSError as error:
            self.add_file_error(label_file, image_index, f"cannot be read ({error.strerror})")
            return
        except InputError as error:
            self.add_file_error(label_file, image_index, str(error))
            return
        self.row_counts.total += len(lines)
        for line_number, line in enumerate(lines, start=1):
            location = f"{label_file.name}:{line_number}"
            try:
                if row := _parse_row(line):
                    self._add_row(location, image_index, *row)
                else:
                    self.row_counts.skipped[SkipRule.BLANK] += 1
            except InvalidRowError as error:
                self.rows.add_invalid_row(
                    location, image_index, RowError(INVALID_ROW_CODE, str(error))
                )

    def build_categories(self) -> dict[str, Category]:
        """Return the categories by class index, and report the rows whose class has no name.

        Ids are the index plus 1, since most data loaders reserve 0 for the background.
        """
        used_indices = sorted(set(map(int, self.class_indices.values())))
        names = self.config.class_names or {index: str(index) for index in used_indices}
        unnamed = {
            str(n): Category(n + 1, f"class {n}", False) for n in used_indices if n not in names
        }
        for row_index, label in enumerate(self.rows.labels if unnamed else ()):
            if label in unnamed:
                reason = f"has class {label}, but the names end at index {max(names)}"
                self.rows.errors[row_index] = RowError(UNNAMED_CLASS_CODE, reason)
        return {str(n): Category(n + 1, name, True) for n, name in names.items()} | unnamed


def read_yolo(layout: Layout, config: YoloConfig, options: ReadOptions) -> RawDataset:
    """Read the label files of `layout` with the class names and keypoint shape of `config`."""
    layout.config_paths += map(str, config.paths)
    reader = _YoloReader(config, options)
    reader.add_layout(layout)
    raw_dataset = reader.build_raw_dataset(reader.build_categories())
    reject_non_polygons(raw_dataset, options.image_size)
    raw_dataset.source_info.ambiguous_polygons = are_polygons_ambiguous(raw_dataset)
    raw_dataset.source_info.has_class_ids = True
    raw_dataset.source_info.has_class_names = config.class_names is not None
    return raw_dataset
