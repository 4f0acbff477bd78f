"""Draw the single panels that figures and pages consist of.

`coordinate` is an index into (dx, dy, dw, dh).
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, to_rgb
from matplotlib.patches import Patch, StepPatch
from matplotlib.ticker import MaxNLocator

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.render.content.elements import format_number
from deltastats.render.content.weights import WeightsKey, format_statistics
from deltastats.stats.coverage import SHAPE_BIN_WIDTH
from deltastats.stats.histogram import BINS_PER_DENSITY_BIN, compute_bin_edges, sum_bin_counts
from deltastats.stats.residuals.results import ResidualMoments
from deltastats.stats.results import DENSITY_BINS, AnchorFit, Histograms, Stage
from deltastats.utils.ragged import Array

_THRESHOLD_COLOR, _FORCED_COLOR, UNMATCHED_COLOR = "#4c8fc9", "#f0a23b", "#c2262e"
_ASSUMED_COLOR, _ESTIMATE_COLOR, TEXT_COLOR = "#a0359b", "#b4b4b4", "#222222"
_SERIES_COLORS = ("#555555", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00")
_BAR_COUNT = 61
"""Odd, so that one bar is centered on zero."""
_TAIL_QUANTILES = np.array([0.002, 0.998])
"""The quantiles that an axis spans. The fraction beyond them is stated on the panel."""
_DENSITY_PIXELS, _DENSITY_RANGE = 192, 3000
"""The side length of a density image, and the ratio of its highest to its lowest color value."""
_TICK_FONT_SIZE = 8
_REFERENCE_SHAPE = (5, 0)
"""A 32-pixel square in the log2 units of the shape map. The axes always include it."""
_MAX_OCTAVES = 20
"""The limit of both shape map axes in log2 units, which bounds the size of its image."""
_LEGEND_STYLE: dict[str, Any] = {
    "fontsize": 7,
    "frameon": False,
    "loc": "upper left",
    "borderaxespad": 0,
}


class LegendEntry(NamedTuple):
    label: str
    color: str
    line_style: Literal["solid", "dashed"] | None = None
    """Spelled the same in matplotlib and CSS. None for a filled area."""


RESIDUAL_LEGEND = (
    LegendEntry("matched labels", _THRESHOLD_COLOR),
    LegendEntry("mean", TEXT_COLOR, "solid"),
    LegendEntry("zero", _ASSUMED_COLOR, "dashed"),
)


def list_legend_entries(stages: Sequence[Stage]) -> list[LegendEntry]:
    """Return the legend of the histograms of `stages`."""
    entries = []
    if any(stage.source != "estimated" for stage in stages):
        entries += [
            LegendEntry("matched by threshold", _THRESHOLD_COLOR),
            LegendEntry("forced (low-quality) match", _FORCED_COLOR),
            LegendEntry("fitted normal", TEXT_COLOR, "solid"),
        ]
    entries.append(LegendEntry("assumed by the weights", _ASSUMED_COLOR, "dashed"))
    if any(stage.source == "estimated" for stage in stages):
        entries.append(
            LegendEntry("estimated (hatched); --checkpoint measures it", _ESTIMATE_COLOR)
        )
    return entries


def _style_axes(axes: Axes, show_y_axis: bool = False) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    # Fixed label coordinates stop matplotlib from measuring every tick to position the labels.
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_label_coords(0, 0)
    axes.tick_params(labelsize=_TICK_FONT_SIZE, length=2)
    axes.xaxis.set_major_locator(MaxNLocator(4, symmetric=not show_y_axis))
    if not show_y_axis:
        axes.yaxis.set_visible(False)
        axes.spines["left"].set_visible(False)


def _set_title(axes: Axes, text: str) -> None:
    # A fixed y stops matplotlib from measuring every tick label to position the title.
    axes.set_title(text, fontsize=9, loc="left", y=1, parse_math=False)


def _add_note(axes: Axes, lines: Sequence[str]) -> None:
    text = "\n".join(lines)
    axes.text(1, 1, text, transform=axes.transAxes, ha="right", va="top", size=7, color="#555555")


def _compute_axis_limit(histograms: Histograms, coordinate: int) -> float:
    """Return the half-width of a symmetric axis that contains both tail quantiles."""
    cumulative = np.append(0, sum_bin_counts(histograms)[coordinate].cumsum())
    quantiles = np.interp(
        _TAIL_QUANTILES * cumulative[-1], cumulative, compute_bin_edges(histograms, coordinate)
    )
    return max(float(np.abs(quantiles).max()) * 1.15, 0.05)


def _resample_density(
    histograms: Histograms, coordinate: int, counts: Array, bar_edges: Array
) -> Array:
    """Resample `counts` to `bar_edges`, as a density relative to all targets of the stage."""
    # Interpolation needs increasing edges, and the outermost bins may have zero width.
    edges = compute_bin_edges(histograms, coordinate) + np.linspace(-1e-7, 1e-7, len(counts) + 1)
    cumulative = np.interp(bar_edges, edges, np.append(0, np.cumsum(counts)))
    return (
        np.diff(cumulative)
        / np.diff(bar_edges)
        / max(sum_bin_counts(histograms)[coordinate].sum(), 1e-9)
    )


def _sum_match_counts(histograms: Histograms, coordinate: int) -> Array:
    return np.add(histograms.threshold[coordinate], histograms.forced[coordinate])


def _describe_tails(histograms: Histograms, coordinate: int, bar_edges: Array) -> list[str]:
    low, high = histograms.low[coordinate], histograms.high[coordinate]
    if bar_edges[0] <= low and high <= bar_edges[-1]:
        return []
    totals = sum_bin_counts(histograms)[coordinate]
    off_axis_fraction = (
        1
        - (_resample_density(histograms, coordinate, totals, bar_edges) * np.diff(bar_edges)).sum()
    )
    return [
        f"{f'{off_axis_fraction:.2%}' if off_axis_fraction >= 1e-4 else '<0.01%'} off axis",
        f"{low:.1f} to {high:.1f}",
    ]


def _compute_normal_pdf(x: Array, mean: float, std: float) -> Array:
    return np.exp(-0.5 * ((x - mean) / std) ** 2) / (std * np.sqrt(2 * np.pi))


def _add_steps(axes: Axes, heights: Array, edges: Array, **style: Any) -> StepPatch:
    """Like Axes.stairs, but without its slow autoscaling; the caller sets the axis limits."""
    patch = StepPatch(heights, edges, **style)
    axes.add_artist(patch)
    return patch


def _draw_placeholder(axes: Axes, title: str) -> None:
    _set_title(axes, f"{title}: no positives")
    axes.set_axis_off()


def _format_panel_statistics(stage: Stage, coordinate: int) -> dict[str, str]:
    """Return, by name, texts such as `σ 0.204`."""
    return {name: f"{name} {cells[coordinate]}" for name, cells in format_statistics(stage).items()}


def draw_histogram(axes: Axes, coordinate: int, stage: Stage, key: WeightsKey) -> None:
    """Draw one coordinate's targets, and the normal that the weights under `key` assume.

    A measured stage has colored bars and a fitted normal. An estimate has only a hatched outline.
    """
    name, data = DELTA_NAMES[coordinate], stage.histograms
    if data is None:
        return _draw_placeholder(axes, name)
    limit = _compute_axis_limit(data, coordinate)
    bar_edges, x = np.linspace(-limit, limit, _BAR_COUNT + 1), np.linspace(-limit, limit, 121)
    all_matches = _resample_density(
        data, coordinate, _sum_match_counts(data, coordinate), bar_edges
    )
    weight, top = stage.configured_weights[coordinate], all_matches.max()
    if stage.source == "estimated":
        _add_steps(axes, all_matches, bar_edges, color=_ESTIMATE_COLOR, fill=False, hatch="////")
    else:
        by_threshold = _resample_density(
            data, coordinate, np.array(data.threshold[coordinate]), bar_edges
        )
        _add_steps(axes, all_matches, bar_edges, color=_FORCED_COLOR, linewidth=0)
        _add_steps(axes, by_threshold, bar_edges, color=_THRESHOLD_COLOR, linewidth=0)
        if std := stage.std[coordinate]:
            fitted = _compute_normal_pdf(x, stage.mean[coordinate] or 0, std)
            axes.plot(x, fitted, color=TEXT_COLOR, linewidth=1)
            top = max(top, fitted.max())
    if weight:
        assumed = _compute_normal_pdf(x, stage.configured_means[coordinate] or 0, 1 / weight)
        axes.plot(x, assumed, color=_ASSUMED_COLOR, linewidth=1.2, linestyle="--")
        top = max(top, min(assumed.max(), 2.5 * top))
        label = f"{key.name} {key.format_values(stage)[coordinate]}"
        if key.holds_stds:
            label += f" (weight {weight:.3g})"
        axes.text(0, 1, label, transform=axes.transAxes, va="top", size=7, color=_ASSUMED_COLOR)
    axes.set(xlim=(-limit, limit), ylim=(0, 1.2 * top or 1))
    statistics = _format_panel_statistics(stage, coordinate)
    if stage.source == "estimated":
        del statistics["mean"]
    else:
        notes = _describe_tails(data, coordinate, bar_edges)
        if data.appended:
            notes += [f"+{data.appended / sum_bin_counts(data)[0].sum():.0%} GT at 0"]
        _add_note(axes, notes)
    _set_title(axes, f"{name}: {', '.join(statistics.values())}")
    _style_axes(axes)


def draw_residual_histogram(
    axes: Axes, coordinate: int, histograms: Histograms, moments: ResidualMoments
) -> None:
    """Draw one coordinate's residuals, with lines at their mean and at zero."""
    limit, mean = _compute_axis_limit(histograms, coordinate), moments.mean[coordinate]
    bar_edges = np.linspace(-limit, limit, _BAR_COUNT + 1)
    counts = _sum_match_counts(histograms, coordinate)
    density = _resample_density(histograms, coordinate, counts, bar_edges)
    _add_steps(axes, density, bar_edges, color=_THRESHOLD_COLOR, linewidth=0)
    axes.axvline(mean or 0, color=TEXT_COLOR, linewidth=1)
    axes.axvline(0, color=_ASSUMED_COLOR, linewidth=1, linestyle="--")
    axes.set(xlim=(-limit, limit), ylim=(0, 1.2 * density.max() or 1))
    statistics = f"mean {format_number(mean, '+.3f')}, σ {format_number(moments.std[coordinate])}"
    _set_title(axes, f"{DELTA_NAMES[coordinate]}: {statistics}")
    _add_note(axes, _describe_tails(histograms, coordinate, bar_edges))
    _style_axes(axes)


def _draw_overlay(
    axes: Axes, coordinate: int, stages: Sequence[tuple[str, Stage]], limit: float
) -> None:
    """Draw the outlines of labelled `stages`, with σ and 1/σ. An estimate is dotted."""
    bar_edges = np.linspace(-limit, limit, _BAR_COUNT + 1)
    top, outlines = 0.0, []
    for index, (label, stage) in enumerate(stages):
        if data := stage.histograms:
            density = _resample_density(
                data, coordinate, _sum_match_counts(data, coordinate), bar_edges
            )
            top = max(top, density.max())
            tail = "".join(f", {note}" for note in _describe_tails(data, coordinate, bar_edges)[:1])
            style: dict[str, Any] = {
                "color": _SERIES_COLORS[index % len(_SERIES_COLORS)],
                "linewidth": 1.3,
            }
            statistics = _format_panel_statistics(stage, coordinate)
            if stage.source == "estimated":
                label, tail, style["linestyle"] = f"{label} (est.)", "", "dotted"
            style["label"] = f"{label} {statistics['σ']}, {statistics['1/σ']}{tail}"
            outlines.append(_add_steps(axes, density, bar_edges, fill=False, **style))
    if not top:
        return _draw_placeholder(axes, DELTA_NAMES[coordinate])
    axes.set(xlim=(-limit, limit), ylim=(0, top * (1.1 + 0.16 * min(len(stages), 5))))
    axes.legend(handles=outlines, labelspacing=0.15, **_LEGEND_STYLE)
    _set_title(axes, DELTA_NAMES[coordinate])
    _style_axes(axes)


def _list_axis_limits(stages: Sequence[Stage], coordinate: int) -> list[float]:
    histograms = filter(None, (stage.histograms for stage in stages))
    return sorted(_compute_axis_limit(data, coordinate) for data in histograms) or [1]


def draw_stage_overlay(axes: Axes, coordinate: int, stages: Sequence[Stage]) -> None:
    """Draw all stages of one report on the same axes."""
    limits = _list_axis_limits(stages, coordinate)
    # The long tails of the RPN would compress the other stages of a cascade into a spike.
    limit = min(limits[-1], 1.2 * limits[-2:][0])
    _draw_overlay(axes, coordinate, [(stage.name, stage) for stage in stages], limit)


def draw_pair_overlay(axes: Axes, coordinate: int, pair: tuple[Stage, Stage]) -> None:
    """Draw one stage of both sides of a comparison on the same axes."""
    limit = _list_axis_limits(pair, coordinate)[-1]
    _draw_overlay(axes, coordinate, list(zip("AB", pair, strict=True)), limit)


def draw_density(axes: Axes, coordinate: int, stage: Stage) -> None:
    """Draw the joint density of dx and dy (`coordinate` 0) or of dw and dh (2), on a log scale."""
    x_index, y_index = coordinate, coordinate + 1
    title, data = f"{DELTA_NAMES[y_index]} against {DELTA_NAMES[x_index]}", stage.histograms
    if data is None or not any(
        flat_counts := data.scale_density if x_index else data.shift_density
    ):
        return _draw_placeholder(axes, title)
    counts = np.reshape(flat_counts, (DENSITY_BINS, DENSITY_BINS))
    limit = max(_compute_axis_limit(data, x_index), _compute_axis_limit(data, y_index))
    # The outermost bins are unbounded, so any edge beyond the axis limit will do.
    edges = np.array([-100, *data.inner_edges, 100])[::BINS_PER_DENSITY_BIN]
    pixels = np.linspace(-limit, limit, _DENSITY_PIXELS)
    bin_indices = np.searchsorted(edges, pixels).clip(1, DENSITY_BINS) - 1
    image = (counts / np.outer(np.diff(edges), np.diff(edges)))[np.ix_(bin_indices, bin_indices)]
    peak = image.max() or 1
    axes.imshow(
        np.ma.masked_equal(image, 0),
        extent=(-limit, limit, -limit, limit),
        origin="lower",
        norm=LogNorm(peak / _DENSITY_RANGE, peak, clip=True),
        cmap="Greys" if stage.source == "estimated" else "Blues",
        interpolation="none",
    )
    visible_bins = slice(bin_indices[0], bin_indices[-1] + 1)
    visible_fraction = counts[visible_bins, visible_bins].sum() / counts.sum()
    _set_title(
        axes,
        f"{title}, {1 - visible_fraction:.2%} off axes"
        if round(visible_fraction, 4) < 1
        else title,
    )
    _style_axes(axes, show_y_axis=True)
    axes.yaxis.set_major_locator(MaxNLocator(4))


def draw_best_iou(axes: Axes, fit: AnchorFit, threshold: float | None) -> None:
    """Draw the histogram of each box's best anchor IoU, with a line at `threshold`."""
    axes.stairs(fit.best_iou, np.linspace(0, 1, len(fit.best_iou) + 1), fill=True, color="#8a99a8")
    if threshold:
        axes.axvline(threshold, color=TEXT_COLOR, linewidth=1, linestyle="--")
    axes.set(xlim=(0, 1))
    _set_title(
        axes, "boxes by best anchor IoU" + (f" (threshold {threshold:g})" if threshold else "")
    )
    _style_axes(axes, show_y_axis=True)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_locator(MaxNLocator(4))


def draw_shape_map(axes: Axes, fit: AnchorFit, share_limits_with: Sequence[AnchorFit] = ()) -> None:
    """Draw the boxes by scale and aspect ratio, colored by match type, and the anchor shapes.

    The axis limits also include the boxes and anchors of the fits in `share_limits_with`.
    """
    cells, anchors = np.array(fit.shapes).reshape(-1, 5), np.array(fit.anchors).reshape(-1, 2)
    other_points = [
        row[:2] for other in share_limits_with for row in (*other.shapes, *other.anchors)
    ]
    points = np.vstack([cells[:, :2], anchors, *other_points, _REFERENCE_SHAPE]).clip(
        -_MAX_OCTAVES, _MAX_OCTAVES
    )
    low, high = np.floor(points.min(axis=0) - 0.3), np.ceil(points.max(axis=0) + 0.3)
    status_colors = {
        "threshold": _THRESHOLD_COLOR,
        "only forced": _FORCED_COLOR,
        "unmatched": UNMATCHED_COLOR,
    }

    totals = np.maximum(cells[:, 2:].sum(axis=1, keepdims=True), 1e-9)
    colors = cells[:, 2:] / totals @ np.array([to_rgb(color) for color in status_colors.values()])
    # The minimum opacity keeps a cell with a single box visible.
    opacity = 0.4 + 0.6 * np.log1p(totals) / np.log1p(totals.max(initial=1e-9))
    image = np.zeros((*np.rint((high - low)[::-1] / SHAPE_BIN_WIDTH + 1).astype(int), 4))
    column, row = np.rint((points[: len(cells)] - low) / SHAPE_BIN_WIDTH).astype(int).T
    image[row, column] = np.hstack([colors, opacity]).clip(0, 1)
    (left, bottom), (right, top) = low - SHAPE_BIN_WIDTH / 2, high + SHAPE_BIN_WIDTH / 2
    extent = left, right, bottom, top
    axes.imshow(image, extent=extent, origin="lower", aspect="auto", interpolation="none")
    (markers,) = axes.plot(*anchors.T, "+", color=TEXT_COLOR, markersize=6, label="anchors")

    _style_axes(axes, show_y_axis=True)
    x_ticks, y_ticks = (
        np.arange(np.ceil(a / 2) * 2, b + 1, 2) for a, b in zip(low, high, strict=True)
    )
    axes.set_xticks(x_ticks, [f"{2**power:g}" for power in x_ticks])
    axes.set_yticks(y_ticks, [f"{2**p:g}" if p >= 0 else f"1/{2**-p:g}" for p in y_ticks])
    axes.set(xlim=(left, right), ylim=(bottom, top + 0.1 * (top - bottom)))
    handles = [Patch(color=color, label=label) for label, color in status_colors.items()]
    axes.legend(handles=[*handles, markers], ncols=4, columnspacing=0.8, **_LEGEND_STYLE)
    _set_title(axes, "boxes: height / width against √area in input pixels")
