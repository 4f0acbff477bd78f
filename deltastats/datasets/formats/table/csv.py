"""Parsing CSV text into a Table, as spreadsheets and scripts save it.

    filename,width,height,class,xmin,ymin,xmax,ymax
    a.jpg,640,480,cat,10,20,110,220

A file without a header has keras-retinanet's columns: `a.jpg,10,20,110,220,cat`.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, takewhile

from deltastats.datasets.accounting import InputCounts, SkipRule
from deltastats.datasets.formats.file_index import remove_image_suffix
from deltastats.datasets.formats.table.cells import (
    LabelTable,
    NumberParser,
    TableRow,
    get_box_cells,
    split_lines,
)
from deltastats.datasets.formats.table.columns import (
    Columns,
    Role,
    describe_unmatched_header,
    make_headerless_columns,
    match_columns,
)
from deltastats.utils.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
"""Maximum number of lines above the header."""
_MAX_ROW_LINES = 100
"""Maximum number of lines that the quoted cells of one row may span."""
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_THOUSANDS_SPACE = re.compile("(?<=[0-9])[\u00a0\u202f](?=[0-9]{3})")


def _parse_row(lines: list[str], start: int, delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the row at line index `start`, and the number of lines that it spans.

    Raises:
        csv.Error: A quoted cell is not closed, or exceeds `csv.field_size_limit()`.
    """
    if '"' not in lines[start] and delimiter != " ":
        return lines[start].split(delimiter), 1
    line_indices = range(start, min(start + _MAX_ROW_LINES, len(lines)))
    # A row that spans lines must also parse strictly, or one stray quote could hide other rows.
    for strict in (False, True):
        text = (lines[index] + "\n" for index in line_indices)
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)
        cells = next(reader, [])
        if reader.line_num == 1:
            break
    return cells, reader.line_num


def _iter_rows(lines: list[str], delimiter: str, counts: InputCounts) -> Iterator[TableRow]:
    """Yield the non-blank rows, and add the total and the blank rows to `counts`."""
    line_index = 0
    while line_index < len(lines):
        try:
            cells, line_count = _parse_row(lines, line_index, delimiter)
            row = TableRow(line_index + 1, [cell.strip() for cell in cells])
        except csv.Error as error:
            line_count = 1
            row = TableRow(
                line_index + 1, [], f"has an unclosed or oversized quoted cell ({error})"
            )
        line_index += line_count
        counts.total += 1
        if row.error or any(row.cells):
            yield row
        else:
            counts.skipped[SkipRule.BLANK] += 1


def _iter_leading_rows(lines: list[str], delimiter: str) -> Iterator[TableRow]:
    rows = _iter_rows(lines, delimiter, InputCounts())
    return takewhile(lambda row: row.line_number <= _MAX_TITLE_LINES + 1, rows)


def _find_header(
    lines: list[str], delimiter: str, named_roles: Mapping[Role, str]
) -> tuple[Columns, int] | None:
    """Return the columns and the first line number after the header, or None."""
    for row in _iter_leading_rows(lines, delimiter):
        if columns := match_columns(row.cells, named_roles):
            return columns, row.line_number + 1
    return None


def _count_headerless_columns(cells: list[str]) -> int | None:
    """Return 6 for `path,x1,y1,x2,y2,class`, 8 if an image size follows, and otherwise None."""
    if len(cells) < 6 or not cells[0] or _NUMBER.fullmatch(cells[0]):
        return None
    if not all(map(_NUMBER.fullmatch, cells[1:5])):
        return None
    if not any(cells[6:]):
        return 6
    # With a numeric class, the last three columns could equally be a score, a class and a flag.
    has_size = len(cells) >= 8 and all(map(_NUMBER.fullmatch, cells[6:8])) and not any(cells[8:])
    return 8 if has_size and not _NUMBER.fullmatch(cells[5]) else None


def _find_headerless_start(lines: list[str], delimiter: str) -> tuple[Columns, int] | None:
    """Return the columns and the first line number of a table without a header, or None."""
    start = None
    for line_number, cells, _ in _iter_rows(lines, delimiter, InputCounts()):
        column_count = _count_headerless_columns(cells)
        if column_count or (cells and remove_image_suffix(cells[0]) != cells[0]):
            start = start or line_number
        if start and column_count:
            return make_headerless_columns(column_count), start
        # An unrecognized header may give the columns another order.
        is_header = start is None and sum(map(bool, cells)) >= 6
        if is_header or (line_number > _MAX_TITLE_LINES and len(cells) != 6):
            break
    return None


def _make_number_parser(cells: Iterable[tuple[int, str]], delimiter: str) -> NumberParser:
    """Return a parser for the decimal separator that `cells`, (line number, text) pairs, use.

    `1,234` alone is either 1234 or 1.234. Any unambiguous number in the file decides.
    """
    decimal_separators: set[str] = set()
    ambiguous_cells: dict[str, tuple[int, str]] = {}
    first_line_numbers: dict[str, int] = {}
    for line_number, cell in cells:
        first_line_numbers.setdefault(cell, line_number)
    for cell, line_number in first_line_numbers.items():
        if cell.isdigit() or not _NUMBER.fullmatch(cell):
            continue
        if match := _AMBIGUOUS_NUMBER.fullmatch(cell):
            ambiguous_cells.setdefault(match[1], (line_number, cell))
        elif separators := re.findall("[.,]", cell):
            decimal_separators.add(separators[-1])
    # Locales that write 1.234 for a thousand do not delimit cells with commas.
    if not decimal_separators and delimiter == "," and "." in ambiguous_cells:
        decimal_separators.add(".")
    if len(decimal_separators) != 1:
        if not ambiguous_cells:
            return lambda cell: float(cell.replace(",", "."))
        line_number, cell = min(ambiguous_cells.values())
        raise InputError(
            f"has {cell} on line {line_number:,}, which could be a decimal or thousands; save it "
            "with decimal points and no thousands separators, and with commas between the cells"
        )
    [separator] = {".", ","} - decimal_separators
    thousands_separator = re.compile(rf"[{separator}](?=\d{{3}}([.,]|$))")

    def parse_number(cell: str) -> float:
        if separator in cell:
            cell = thousands_separator.sub("", cell)
        return float(cell.replace(",", "."))

    return parse_number


def _build_table(lines: list[str], delimiter: str, columns: Columns, start: int) -> LabelTable:
    """Return the table whose data rows begin at line number `start`."""
    counts = InputCounts()
    rows = []
    for row in _iter_rows(lines, delimiter, counts):
        # Concatenated files repeat their header.
        if row.line_number < start or row.cells == columns.names:
            counts.skipped[SkipRule.HEADER] += 1
        else:
            rows.append(row)
    size_indices = [columns.indices.get(role) for role in (Role.IMAGE_WIDTH, Role.IMAGE_HEIGHT)]
    numeric_cells = (
        (row.line_number, cell)
        for row in rows
        for cell in (*get_box_cells(row, columns), *map(row.get_cell, size_indices))
    )
    return LabelTable(columns, rows, counts, _make_number_parser(numeric_cells, delimiter))


def parse_csv(text: str, named_roles: Mapping[Role, str]) -> LabelTable:
    """Parse `text`, detecting its delimiter and header.

    Raises:
        InputError: No row is a header with an image and a box, and the file is not headerless.
    """
    lines = split_lines(text if text.isascii() else _THOUSANDS_SPACE.sub("", text))
    attempts = chain(
        ((d, _find_header(lines, d, named_roles)) for d in _DELIMITERS + " "),
        ((d, _find_headerless_start(lines, d)) for d in _DELIMITERS if not named_roles),
    )
    for delimiter, columns_and_start in attempts:
        if columns_and_start:
            return _build_table(lines, delimiter, *columns_and_start)
    leading_rows = [row.cells for d in _DELIMITERS for row in _iter_leading_rows(lines, d)]
    header = max(leading_rows, key=lambda cells: sum(map(bool, cells)), default=[])
    if len(header) < 2:
        start = "".join(text.lstrip()[:100].splitlines()[:1])
        raise InputError(
            f"is not JSON, nor CSV with a known header (it starts: {start!r}); pass a COCO or CSV "
            "file, or a VOC or YOLO directory"
        )
    raise InputError(describe_unmatched_header(header, named_roles))
