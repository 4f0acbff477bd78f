"""A table as text cells, and the image, class and box that the cells of each row state."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from deltastats.datasets.accounting import InputCounts
from deltastats.datasets.dataset import Category, normalize_id
from deltastats.datasets.formats.row_accumulator import UNKNOWN_SIZE
from deltastats.datasets.formats.table.columns import Columns, Role

NumberParser = Callable[[str], float]
"""Converts a cell to a number, or raises ValueError."""

_DEFAULT_CLASS = "object"
"""The class of every box in a table without a class column."""


class TableRow(NamedTuple):
    line_number: int
    cells: list[str]
    error: str | None = None
    """Why the row could not be split into cells."""

    def get_cell(self, index: int | None) -> str:
        """Return the cell at `index`, or "" if `index` is None or the row is too short."""
        return self.cells[index] if index is not None and index < len(self.cells) else ""


class LabelTable(NamedTuple):
    columns: Columns
    rows: list[TableRow]
    counts: InputCounts
    """The total number of rows, and the rows that the parser skipped."""
    parse_number: NumberParser

    def get_cell(self, row: TableRow, role: Role) -> str:
        """Return the cell of `row` in the column with `role`, or "" if there is none."""
        return row.get_cell(self.columns.indices.get(role))


class ParsedRow(NamedTuple):
    """A parsed row. With neither a box nor an error, it declares a background image."""

    row: TableRow
    image_name: str = ""
    image_size: tuple[float, float] = UNKNOWN_SIZE
    class_name: str = ""
    box: list[float] | None = None
    error: str | None = None


def split_lines(text: str) -> list[str]:
    """Split at CR, LF and CRLF only; `str.splitlines` also splits at characters in names."""
    lines = re.split("\r\n|\r|\n", text)
    return lines if lines[-1] else lines[:-1]


def get_box_cells(row: TableRow, columns: Columns) -> list[str]:
    """Return the text of each box coordinate in `row`."""
    if len(columns.box_indices) == 1:
        return re.findall(r"[^\s,;()\[\]]+", row.get_cell(columns.box_indices[0]))
    return list(map(row.get_cell, columns.box_indices))


def _parse_image_size(table: LabelTable, row: TableRow) -> tuple[float, float]:
    with suppress(ValueError):
        width = table.parse_number(table.get_cell(row, Role.IMAGE_WIDTH))
        height = table.parse_number(table.get_cell(row, Role.IMAGE_HEIGHT))
        if width >= 1 and height >= 1:
            return width, height
    return UNKNOWN_SIZE


def parse_row(table: LabelTable, row: TableRow) -> ParsedRow:
    columns = table.columns
    if row.error:
        return ParsedRow(row, error=row.error)
    image_name, size = table.get_cell(row, Role.IMAGE), _parse_image_size(table, row)
    if image_name and (directory := table.get_cell(row, Role.DIRECTORY)):
        image_name = f"{directory}/{image_name}"
    # macOS decomposes accented characters, which must not create a second class.
    class_name = unicodedata.normalize("NFC", table.get_cell(row, Role.CLASS))
    box_cells = get_box_cells(row, columns)
    is_complete = len(row.cells) > max(columns.box_indices) or "." in image_name
    if image_name and is_complete and not any(box_cells) and not class_name:
        return ParsedRow(row, image_name, size)
    if any(row.cells[len(columns.names) :]):
        error = f"has {len(row.cells)} cells, expected {len(columns.names)}"
    elif len(box_cells) == 5:
        error = "has a box of five numbers, which is rotated or includes a score"
    elif len(box_cells) != 4 or not all(box_cells):
        error = f"has {sum(map(bool, box_cells))} of a box's 4 numbers"
    elif not image_name or (not class_name and Role.CLASS in columns.indices):
        error = f"has no {'class' if image_name else 'image'}"
    else:
        with suppress(ValueError):
            box = list(map(table.parse_number, box_cells))
            return ParsedRow(row, image_name, size, class_name or _DEFAULT_CLASS, box)
        error = f"has a box that is not four numbers: {', '.join(box_cells)[:60]!r}"
    return ParsedRow(row, image_name, size, error=error)


def build_categories(
    table: LabelTable, records: list[ParsedRow]
) -> tuple[dict[str, Category], bool]:
    """Return the category of each class name, and whether the ids are the table's own.

    The ids are the integers in the class id column, or else in the class column. Otherwise the
    classes are numbered from 1 in the order of their names.
    """
    labelled = [record for record in records if record.box]
    for role in (Role.CLASS_ID, Role.CLASS):
        cells = {(record.class_name, table.get_cell(record.row, role)) for record in labelled}
        categories = {
            # 1 and 1.0 are one class.
            name: Category(normalize_id(cell), str(normalize_id(name)), True)
            for name, cell in cells
        }
        ids = {category.id for category in categories.values()}
        is_one_to_one = len(ids) == len(set(categories.values())) and all(
            categories[name].id == normalize_id(cell) for name, cell in cells
        )
        if is_one_to_one and all(isinstance(id_, int) for id_ in ids):
            ordered = sorted(categories.items(), key=lambda item: (item[1].id, item[0]))
            return dict(ordered), role is Role.CLASS_ID
    names = sorted({record.class_name for record in labelled})
    return {name: Category(id_, name, True) for id_, name in enumerate(names, start=1)}, False
