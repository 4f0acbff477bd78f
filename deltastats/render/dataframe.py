"""The statistics of a report as tidy rows, and column arrays as a pandas DataFrame."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, get_args

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.report.columns import Columns
from deltastats.report.schema import BaseReport
from deltastats.stats.results import GroupBy, Stage, Statistics
from deltastats.utils.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_FLOAT_COLUMNS = (
    "sampled mean std weight mean_error std_error std_range_low std_range_high configured_weight "
    "suggested_weight boxes threshold forced unmatched"
)
STATISTICS_COLUMNS: dict[str, Any] = (
    dict.fromkeys(("stage", "source", "by", "group", "coordinate"), str)
    | dict.fromkeys(("positives", "images"), int)
    | dict.fromkeys(_FLOAT_COLUMNS.split(), float)
)
"""The name and dtype of each column of the statistics table."""


def _build_rows(stage: Stage, by: str, group: Statistics) -> Iterator[list[Any]]:
    """Yield one row per coordinate of `group`, which is `stage` itself or one of its groups."""
    is_total, missing = group is stage, [None] * 4
    std_range = stage.std_range if is_total and isinstance(stage.std_range, list) else [missing] * 2
    suggested = stage.suggested_weights if is_total else missing
    moments = group.mean, group.std, group.weights, group.mean_error, group.std_error
    coverage_cells: list[Any] = missing
    if coverage := group.coverage:
        coverage_cells = [coverage.boxes, coverage.threshold, coverage.forced, coverage.unmatched]
    for coordinate, *values in zip(
        DELTA_NAMES, *moments, *std_range, stage.configured_weights, suggested, strict=True
    ):
        labels = stage.name, stage.source, by, "all" if is_total else group.name, coordinate
        yield [*labels, group.positives, group.images, group.sampled, *values, *coverage_cells]


def build_statistics_rows(report: BaseReport, by: GroupBy | None) -> list[list[Any]]:
    """Return rows of the statistics table: each stage's totals, or with `by` its groups."""
    if by is None:
        return [row for stage in report.stages for row in _build_rows(stage, "total", stage)]
    if by not in get_args(GroupBy):
        raise InputError(f"by must be one of {', '.join(get_args(GroupBy))}, got {by!r}")
    return [
        row
        for stage in report.stages
        for group in stage.groups.get(by, [])
        for row in _build_rows(stage, by, group)
    ]


def build_dataframe(columns: Columns) -> "pd.DataFrame":
    """Return `columns` as a DataFrame, with `level` as nullable integers."""
    import pandas as pd

    frame = pd.DataFrame(columns, copy=False)
    return frame.astype({"level": "Int64"}) if "level" in columns else frame
