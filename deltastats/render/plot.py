"""Render results as matplotlib figures. pyplot is not used, so there is no global state."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from deltastats.render import plot_panels as panels
from deltastats.render.content import comparison as comparison_content
from deltastats.render.content import residuals as residuals_content
from deltastats.render.content import tuning as tuning_content
from deltastats.render.content.check import build_check_verdicts
from deltastats.render.content.context import describe_context, format_source
from deltastats.render.content.elements import Tone, VerdictView, format_percent
from deltastats.render.content.stages import get_stage_recipe
from deltastats.render.content.verdicts import build_report_verdicts
from deltastats.render.content.weights import get_weights_key
from deltastats.report.check import BaseCheckResult
from deltastats.report.compare import BaseComparison
from deltastats.report.residuals import BaseResiduals
from deltastats.report.schema import BaseReport
from deltastats.stats.results import Stage
from deltastats.tuning.result import BaseTuning
from deltastats.utils.files import PathLike, get_plot_format, parse_output_path, write_output
from deltastats.utils.output_kinds import GENERATOR, PLOT
from deltastats.utils.text import sanitize_text

TUNING_PANEL_LABELS = ("Before", "After")

# There is no date, so that the bytes of a figure depend only on the report.
_METADATA: dict[str, dict[str, Any]] = {
    "png": {"Software": GENERATOR},
    "svg": {"Creator": GENERATOR, "Date": None},
    "pdf": {"Creator": GENERATOR, "CreationDate": None},
}
# Lengths in inches.
_FIGURE_WIDTH, _ROW_HEIGHT, _LINE_HEIGHT, _LEGEND_HEIGHT = 12, 2.05, 0.23, 0.25
_TOP_MARGIN, _BOTTOM_MARGIN = 0.4, 0.35
_TEXT_LEFT = 0.02
"""As a fraction of the figure width."""
_BOLD_LINE_LENGTH, _PLAIN_LINE_LENGTH = 115, 155
_TONE_COLORS: dict[Tone, str] = {
    "good": "#23744a",
    "neutral": panels.TEXT_COLOR,
    "warning": "#b56a00",
    "error": panels.UNMATCHED_COLOR,
}


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Let a notebook display the figure without pyplot."""
        return encode_figure(self, "png")


def encode_figure(figure: Figure, image_format: str, transparent: bool = False) -> bytes:
    """Return `figure` as a reproducible PNG, SVG or PDF file."""
    buffer, metadata = io.BytesIO(), _METADATA[image_format]
    with (
        rc_context({"svg.hashsalt": GENERATOR, "svg.fonttype": "none"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(
            buffer, format=image_format, dpi=100, metadata=metadata, transparent=transparent
        )
    return buffer.getvalue()


def save_figure(
    figure: Figure, path: PathLike, input_paths: Iterable[PathLike] = (), force: bool = False
) -> None:
    """Write `figure` in the format of the suffix of `path`. See `write_output` for the rest."""
    image = encode_figure(figure, get_plot_format(parse_output_path(path)))
    write_output(path, image, PLOT, input_paths=input_paths, force=force)


def _create_figure(
    row_count: int,
    verdicts: Sequence[VerdictView],
    notes: Sequence[str],
    legend_handles: Sequence[Artist] = (),
) -> tuple[Figure, GridSpec]:
    """Return a figure with its heading drawn, and a grid of `row_count` by four panels."""
    lines: list[tuple[str, dict[str, Any]]] = [
        (line, {"size": 11, "weight": "bold", "color": _TONE_COLORS[verdict.tone]})
        for verdict in verdicts
        for line in textwrap.wrap(sanitize_text(verdict.text, 400), _BOLD_LINE_LENGTH)
    ]
    for note in notes:
        lines += [(line, {"size": 9}) for line in textwrap.wrap(note, _PLAIN_LINE_LENGTH)]
    text_height = _LINE_HEIGHT * (len(lines) + 0.5)
    heading_height = text_height + (_LEGEND_HEIGHT if legend_handles else 0) + _TOP_MARGIN
    height = heading_height + _ROW_HEIGHT * row_count
    figure = _NotebookFigure((_FIGURE_WIDTH, height))
    for number, (line, style) in enumerate(lines, start=1):
        y = 1 - _LINE_HEIGHT * (number + 0.3) / height
        figure.text(_TEXT_LEFT, y, line, parse_math=False, **style)
    if legend_handles:
        layout: dict[str, Any] = {"loc": "upper left", "borderaxespad": 0, "borderpad": 0}
        layout["bbox_to_anchor"] = (_TEXT_LEFT, 1 - (text_height + _LINE_HEIGHT / 4) / height)
        layout["ncols"] = len(legend_handles)
        figure.legend(handles=legend_handles, frameon=False, fontsize=9, **layout)
    margins = {"top": 1 - heading_height / height, "bottom": _BOTTOM_MARGIN / height}
    margins |= {"left": 0.06, "right": 0.985, "wspace": 0.14, "hspace": 0.42}
    return figure, figure.add_gridspec(row_count, 4, **margins)


def _create_legend_handles(entries: Iterable[panels.LegendEntry]) -> list[Artist]:
    return [
        Line2D([], [], color=entry.color, linestyle=entry.line_style, label=entry.label)
        if entry.line_style
        else Patch(color=entry.color, label=entry.label)
        for entry in entries
    ]


def _add_row(figure: Figure, grid: GridSpec, row: int, label: str) -> list[Axes]:
    row_axes = [figure.add_subplot(grid[row, column]) for column in range(4)]
    layout: dict[str, Any] = {"transform": row_axes[0].transAxes, "ha": "center", "va": "center"}
    row_axes[0].text(-0.15, 0.5, label, size=10, weight="bold", rotation=90, **layout)
    return row_axes


def draw_coverage(iou_axes: Axes, shape_axes: Axes, report: BaseReport, stage: Stage) -> None:
    """Draw the best-IoU histogram and the shape map of an anchor stage."""
    assert stage.anchor_fit is not None
    recipe = get_stage_recipe(report, stage)
    threshold = recipe.iou if recipe and recipe.matcher == "iou" else None
    panels.draw_best_iou(iou_axes, stage.anchor_fit, threshold)
    panels.draw_shape_map(shape_axes, stage.anchor_fit)


def plot_report(report: BaseReport, verdicts: Sequence[VerdictView] = ()) -> Figure:
    """Plot each stage's histograms, all stages overlaid, and the anchor coverage.

    The heading is `verdicts`, or by default the verdicts of `report`.
    """
    stages = report.stages
    anchor_stages = [stage for stage in stages if stage.anchor_fit]
    row_count = len(stages) + (len(stages) > 1) + len(anchor_stages)
    verdicts = verdicts or build_report_verdicts(report)
    notes = describe_context(report)
    handles = _create_legend_handles(panels.list_legend_entries(stages))
    figure, grid = _create_figure(row_count, verdicts, notes, handles)
    for row, stage in enumerate(stages):
        label = f"{stage.name}\n{stage.source}"
        for coordinate, axes in enumerate(_add_row(figure, grid, row, label)):
            panels.draw_histogram(axes, coordinate, stage, get_weights_key(report))
    if len(stages) > 1:
        for coordinate, axes in enumerate(_add_row(figure, grid, len(stages), "all stages")):
            panels.draw_stage_overlay(axes, coordinate, stages)
    for row, stage in enumerate(anchor_stages, start=row_count - len(anchor_stages)):
        halves = grid[row, :].subgridspec(1, 2, wspace=0.12)
        draw_coverage(figure.add_subplot(halves[0]), figure.add_subplot(halves[1]), report, stage)
    return figure


def plot_comparison(comparison: BaseComparison) -> Figure:
    """Plot the histograms of both sides overlaid, one row per stage."""
    verdicts = comparison_content.build_comparison_verdicts(comparison)
    notes = comparison_content.describe_sides(comparison)
    notes += comparison_content.describe_comparison_settings(comparison)
    figure, grid = _create_figure(len(comparison.pairs), verdicts, notes)
    for row, pair in enumerate(comparison.pairs):
        label = f"{pair[0].name}\n{' / '.join(dict.fromkeys(stage.source for stage in pair))}"
        for coordinate, axes in enumerate(_add_row(figure, grid, row, label)):
            panels.draw_pair_overlay(axes, coordinate, pair)
    return figure


def plot_check(result: BaseCheckResult) -> Figure:
    """Plot the checked report, with the outcome of the check as its heading."""
    outcome = VerdictView(result.headline, tone="good" if result.passed else "error", terminator="")
    return plot_report(result.report, [outcome, *build_check_verdicts(result)])


def plot_residuals(result: BaseResiduals) -> Figure:
    """Plot the histogram of each coordinate's residuals."""
    verdicts = residuals_content.build_residual_verdicts(result)
    notes = [residuals_content.describe_sources(result)]
    notes += residuals_content.describe_residual_context(result)
    figure, grid = _create_figure(
        1, verdicts, notes, _create_legend_handles(panels.RESIDUAL_LEGEND)
    )
    for coordinate, axes in enumerate(_add_row(figure, grid, 0, "residuals")):
        panels.draw_residual_histogram(axes, coordinate, result.histograms, result)
    return figure


def draw_tuning_shapes(tuning: BaseTuning, axes_pair: Sequence[Axes]) -> None:
    """Draw the shape maps before and after tuning, with the same axis limits."""
    fits = [stage.anchor_fit for stage in (tuning.before, tuning.after)]
    for axes, fit in zip(axes_pair, fits, strict=True):
        if fit:
            panels.draw_shape_map(axes, fit, share_limits_with=list(filter(None, fits)))


def plot_tuning(tuning: BaseTuning) -> Figure:
    """Plot the boxes and anchors by scale and aspect ratio, before and after tuning."""
    figure = _NotebookFigure((11, 4.4))
    title = f"{format_source(tuning_content.build_input_report(tuning))}, {tuning.start.name}"
    figure.text(0.02, 0.94, sanitize_text(title, 110), size=12, weight="bold", parse_math=False)
    figure.text(0.02, 0.89, tuning_content.build_coverage_table(tuning).title, size=9)
    margins = {"left": 0.045, "right": 0.985, "top": 0.76, "bottom": 0.07, "wspace": 0.12}
    axes_pair = figure.subplots(1, 2, gridspec_kw=margins)
    draw_tuning_shapes(tuning, axes_pair)
    stages, thresholds = (tuning.before, tuning.after), tuning_content.describe_thresholds(tuning)
    for axes, label, stage, threshold in zip(
        axes_pair, TUNING_PANEL_LABELS, stages, thresholds, strict=True
    ):
        if stage.coverage:
            label += f". Anchor recall at {threshold}: {format_percent(stage.coverage.threshold)}"
        axes.text(0, 1.09, label, transform=axes.transAxes, size=10, weight="bold")
    return figure
