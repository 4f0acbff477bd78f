"""The tables of each stage's mean, σ, implied weights and configured weights.

An estimated stage has a range where a measured stage has a value.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.recipe.stage import StageKind
from deltastats.render.content.elements import MISSING_VALUE, TextTable, format_number
from deltastats.render.content.stages import describe_positives
from deltastats.report.descriptions import format_stage_label
from deltastats.report.schema import BaseReport
from deltastats.stats.results import Stage
from deltastats.stats.verdict import ROUNDING_RULE, invert_positive
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_text

_ESTIMATE_NOTE = "Estimates are simulated ranges; --checkpoint FILE --images DIR measures them."
_PAIRS = (slice(0, 2), slice(2, 4))
"""dx and dy, then dw and dh."""


class WeightsKey(NamedTuple):
    """The name under which a framework configures the weights."""

    name: str
    holds_stds: bool = False
    """True if the configured values are σ, the inverse of the weights."""

    def format_values(self, stage: Stage) -> list[str]:
        """Return the four configured values of `stage`, in this key's convention."""
        if not self.holds_stds:
            return [format_number(weight, ".3g") for weight in stage.configured_weights]
        return [format_number(1 / w if w else None, ".2g") for w in stage.configured_weights]


GENERIC_KEY = WeightsKey("configured")
_FRAMEWORK_KEYS = {
    "detectron2": WeightsKey("BBOX_REG_WEIGHTS"),
    "mmdet": WeightsKey("target_stds", holds_stds=True),
    "torchvision": WeightsKey("box_coder.weights"),
}
_SSD_KEYS = {
    "tensorflow": WeightsKey("faster_rcnn_box_coder"),
    "original": WeightsKey("variance", holds_stds=True),
}
"""These frameworks have a key only for a dense stage."""


def get_weights_key(report: BaseReport) -> WeightsKey:
    """Return the framework's key for the weights, or GENERIC_KEY if it has none or is unknown."""
    if not (recipe := report.recipe):
        return GENERIC_KEY
    keys = _FRAMEWORK_KEYS | (_SSD_KEYS if recipe.anchor_stage == StageKind.DENSE.value else {})
    return keys.get(recipe.framework, GENERIC_KEY)


def _format_configured_cells(stage: Stage, key: WeightsKey) -> dict[str, list[str]]:
    """Return the configured values under `key`, after the weights if it holds σ."""
    keys = [GENERIC_KEY, key] if key.holds_stds else [key]
    return {column.name: column.format_values(stage) for column in keys}


def _format_range(bounds: Array, decimals: int) -> str:
    """Format the range of all `bounds`, rounded outwards."""
    if not np.isfinite(bounds).all():
        return MISSING_VALUE
    scale = 10**decimals
    low, high = math.floor(bounds.min() * scale) / scale, math.ceil(bounds.max() * scale) / scale
    return f"{low:.{decimals}f}–{high:.{decimals}f}"


def _format_estimate(stage: Stage, coordinates: slice) -> dict[str, str]:
    """Return one cell per statistic, which covers all `coordinates` of an estimated `stage`."""
    has_range = isinstance(stage.std_range, list)
    bounds = np.array(stage.std_range if has_range else [stage.std], float)[:, coordinates]
    mean = np.array(stage.mean, float)[coordinates].mean()
    return {
        "mean": f"~{format_number(mean, '.1f')}" if np.isfinite(mean) else MISSING_VALUE,
        "σ": _format_range(bounds, 2),
        "1/σ": _format_range(invert_positive(bounds), 0),
    }


def format_statistics(stage: Stage) -> dict[str, list[str]]:
    """Return four cells, dx to dh, for each of the mean, σ and 1/σ."""
    if stage.source == "estimated":
        columns = [_format_estimate(stage, slice(index, index + 1)) for index in range(4)]
        return {name: [column[name] for column in columns] for name in columns[0]}
    statistics = {
        "mean": (stage.mean, "+.2f"),
        "σ": (stage.std, ".3f"),
        "1/σ": (stage.weights, ".1f"),
    }
    return {
        name: [format_number(value, spec) for value in values]
        for name, (values, spec) in statistics.items()
    }


def _format_overview_cells(stage: Stage, key: WeightsKey) -> dict[str, list[str]]:
    return format_statistics(stage) | _format_configured_cells(stage, key)


def _describe_overview(report: BaseReport) -> str:
    notes = []
    if any(stage.source == "estimated" for stage in report.stages):
        notes.append(_ESTIMATE_NOTE)
    if any(stage.verdict.action == "change" for stage in report.stages):
        notes.append(ROUNDING_RULE)
    return " ".join(notes)


def build_overview_table(report: BaseReport, separator: str = ", ") -> TextTable:
    """Return two rows per stage, dx dy and dw dh. `separator` joins the two values of a cell."""
    key, rows = get_weights_key(report), []
    for stage in report.stages:
        cells = _format_overview_cells(stage, key)
        for label, pair in zip((stage.name, f"({stage.source})"), _PAIRS, strict=True):
            row = {
                name: separator.join(cell.rjust(max(map(len, values))) for cell in values[pair])
                for name, values in cells.items()
            }
            if stage.source == "estimated":
                row |= _format_estimate(stage, pair)
            rows.append([label, separator.join(DELTA_NAMES[pair]), *row.values()])
    header = ["stage", "", *cells]
    return TextTable("", header, rows, label_count=2, note=_describe_overview(report))


def build_narrow_stage_tables(report: BaseReport) -> list[TextTable]:
    """Return the overview as one transposed table per stage, for a narrow terminal."""
    key, tables = get_weights_key(report), []
    for stage in report.stages:
        rows = [[name, *cells] for name, cells in _format_overview_cells(stage, key).items()]
        tables.append(TextTable(format_stage_label(stage), ["", *DELTA_NAMES], rows))
    return tables


def _format_with_margins(values: Sequence[float | None], bounds: Array, spec: str) -> list[str]:
    """Format four values with half the width of `bounds` (2, 4: lower, upper) after ±."""
    margins = np.abs(bounds[1] - bounds[0]) / 2
    return [
        format_number(value, spec) + (f" ±{margin:{spec.lstrip('+')}}" if is_finite else "")
        for value, margin, is_finite in zip(values, margins, np.isfinite(margins), strict=True)
    ]


def build_stage_table(report: BaseReport, stage: Stage) -> TextTable:
    """Return all statistics of `stage`: with intervals if it is measured, else as ranges."""
    key = get_weights_key(report)
    if stage.source == "estimated":
        cells, note = _format_overview_cells(stage, key), _ESTIMATE_NOTE
    else:
        std_bounds = np.array(stage.std_interval, float)
        cells = {
            "mean": _format_with_margins(stage.mean, np.array(stage.mean_interval, float), "+.3f"),
            "σ": _format_with_margins(stage.std, std_bounds, ".3f"),
            "1/σ": _format_with_margins(stage.weights, invert_positive(std_bounds), ".2f"),
            "1/σ, rounded": [format_number(weight, ".3g") for weight in stage.suggested_weights],
            **_format_configured_cells(stage, key),
            "RMS": [format_number(value, ".2f") for value in stage.rms],
        }
        note = f"±: 95% interval. {ROUNDING_RULE}"
    title = (
        f"{format_stage_label(stage)}, {describe_positives(stage)}: "
        f"{sanitize_text(stage.verdict.text)}"
    )
    rows = [[name, *values] for name, values in cells.items()]
    return TextTable(title, ["", *DELTA_NAMES], rows, note=note)
