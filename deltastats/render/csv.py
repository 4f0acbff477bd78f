"""Render statistics, per-annotation columns and box changes as CSV."""

import csv
import io
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from deltastats.render.content.check import describe_check_context
from deltastats.render.dataframe import STATISTICS_COLUMNS, build_statistics_rows
from deltastats.report.check import BaseCheckResult
from deltastats.report.columns import Columns
from deltastats.report.schema import BaseReport
from deltastats.stats.pairing.change_records import ChangedBox, Pairing
from deltastats.stats.results import GroupBy, ListedBox
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_text

_EXECUTABLE_PREFIXES = ("=", "+", "-", "@", "::")
"""These start a formula in a spreadsheet, or a workflow command in a GitHub Actions log."""
_SIDE_COLUMNS = ("annotation_id", "category", "x", "y", "w", "h", "status")


def _escape_cell(cell: Any) -> Any:
    """Sanitize a text cell, and prepend an apostrophe if it has an executable prefix."""
    if not isinstance(cell, str):
        return cell
    text = sanitize_text(cell)
    return f"'{text}" if text.lstrip().startswith(_EXECUTABLE_PREFIXES) else text


def _write_rows(header: Iterable[str], escaped_rows: Iterable[Iterable[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(chain([header], escaped_rows))
    return buffer.getvalue()


def render_rows(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    return _write_rows(header, (map(_escape_cell, row) for row in rows))


def _list_statistics_rows(report: BaseReport, by: GroupBy | None) -> list[list[Any]]:
    """Return the totals, followed by the groups if `by` is set."""
    return build_statistics_rows(report, None) + (build_statistics_rows(report, by) if by else [])


def render_report_csv(report: BaseReport, by: GroupBy | None) -> str:
    """Return one row per stage, group and coordinate."""
    return render_rows(STATISTICS_COLUMNS, _list_statistics_rows(report, by))


def render_comparison_csv(first: BaseReport, second: BaseReport, by: GroupBy | None) -> str:
    """Return the statistics of both reports, with a leading `side` column of A or B."""
    sides = ("A", first), ("B", second)
    rows = ([label, *row] for label, report in sides for row in _list_statistics_rows(report, by))
    return render_rows(["side", *STATISTICS_COLUMNS], rows)


def render_check_csv(result: BaseCheckResult, by: GroupBy | None = None) -> str:
    """Return the statistics of the checked report, with the outcome repeated on every row."""
    outcome = {
        "check": result.to_record().result,
        "failures": "; ".join(case.name for case in result.failures),
        "warnings": "; ".join(result.warnings),
        "settings": "; ".join(describe_check_context(result)),
    }
    rows = ([*row, *outcome.values()] for row in _list_statistics_rows(result.report, by))
    return render_rows([*STATISTICS_COLUMNS, *outcome], rows)


def _convert_column(column: Array) -> list[Any]:
    """Return the escaped cells of `column`, with None for NaN and integers where all are whole."""
    if column.dtype == object:
        values = column.tolist()
        escaped = {value: _escape_cell(value) for value in set(values)}
        return list(map(escaped.__getitem__, values))
    if column.dtype.kind != "f":
        return column.tolist()
    valid_mask = ~np.isnan(column)
    with np.errstate(all="ignore"):
        # Six decimals is the precision of float32 boxes.
        integers, rounded = column.astype(np.int64), column.round(6)
    is_integral = np.array_equal(integers[valid_mask], column[valid_mask])
    cells = (integers if is_integral else rounded).astype(object)
    cells[~valid_mask] = None
    return cells.tolist()


def render_columns_csv(columns: Columns) -> str:
    """Return named column arrays of equal length as CSV."""
    return _write_rows(columns, zip(*map(_convert_column, columns.values()), strict=True))


def _list_side_cells(box: ListedBox | None, status: str | None) -> list[Any]:
    if not box:
        return [None] * len(_SIDE_COLUMNS)
    return [box.annotation_id, box.category, *box.bbox, status]


def _build_change_row(change: ChangedBox) -> list[Any]:
    box = change.latest
    return [
        *(change.change, box.annotation_id, box.file, box.image_id, box.file_name),
        *_list_side_cells(change.before, change.status_before),
        *_list_side_cells(change.after, change.status_after),
    ]


def render_pairing_csv(pairing: Pairing) -> str:
    """Return one row per changed box that `pairing` lists."""
    header = ["change", "annotation_id", "file", "image_id", "file_name"]
    header += [f"{column}_{side}" for side in ("before", "after") for column in _SIDE_COLUMNS]
    return render_rows(header, map(_build_change_row, pairing.boxes))
