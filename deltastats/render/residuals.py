"""Render a residuals report for the terminal, and its statistics as a tidy table."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.render.content import residuals as content
from deltastats.render.content.elements import TextTable
from deltastats.render.terminal_layout import render_table, render_verdicts, wrap_paragraphs
from deltastats.report.residuals import BaseResiduals
from deltastats.stats.residuals.results import ResidualGroup, ResidualGroupBy, ResidualMoments

_MAX_GROUP_ROWS, _MAX_REVIEW_ROWS = 20, 5
_MOMENT_COLUMNS = ("mean", "mean_low", "mean_high", "std", "std_low", "std_high")
STATISTICS_COLUMNS = (
    *("by", "group", "coordinate", "labels", "matched", "matched_fraction", "mean_iou"),
    *_MOMENT_COLUMNS,
    *(f"{name}_pixels" for name in _MOMENT_COLUMNS),
)


def render_residual_lines(
    result: BaseResiduals, by: ResidualGroupBy | None = None, verbose: bool = False
) -> Iterator[Text]:
    """Yield the verdicts, the statistics, the breakdown `by` a group, and the lists to review."""
    yield from render_verdicts(content.build_residual_verdicts(result))
    yield Text()
    yield from wrap_paragraphs([content.describe_sources(result)], style="bold")
    yield from wrap_paragraphs(content.describe_residual_context(result))
    tables: list[tuple[TextTable, int | None]] = [
        (content.build_moments_table(result, verbose), None)
    ]
    tables += [(content.build_group_table(result, by), _MAX_GROUP_ROWS)] if by else []
    tables += [(table, _MAX_REVIEW_ROWS) for table in content.build_review_tables(result)]
    for table, max_rows in tables:
        yield Text()
        yield from render_table(table, None if verbose else max_rows)


def _list_moment_columns(moments: ResidualMoments) -> list[list[float | None]]:
    return [moments.mean, *moments.mean_interval, moments.std, *moments.std_interval]


def _build_group_rows(by: str, group: ResidualGroup) -> Iterator[list[Any]]:
    counts = group.labels, group.matched, group.matched_fraction, group.mean_iou
    columns = *_list_moment_columns(group), *_list_moment_columns(group.pixels)
    for coordinate, *values in zip(DELTA_NAMES, *columns, strict=True):
        yield [by, group.name, coordinate, *counts, *values]


def build_statistics_rows(result: BaseResiduals, by: ResidualGroupBy | None) -> list[list[Any]]:
    """Return one row of STATISTICS_COLUMNS per coordinate: of the total, or of each group `by`."""
    content.validate_group_by(by)
    groups = result.groups[by] if by else [result]
    return [row for group in groups for row in _build_group_rows(by or "total", group)]
