"""Render the charts of a page as SVG data URLs."""

import base64
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deltastats.render import plot
from deltastats.render.html.blocks import Chart, ChartGrid
from deltastats.report.schema import BaseReport
from deltastats.stats.results import Stage
from deltastats.tuning.result import BaseTuning

DrawFunction = Callable[[Axes, int], None]
"""Draws the panel of one coordinate index on the axes."""

_WIDE_SIZE, _TALL_SIZE, _TUNING_SIZE = (5.2, 1.9), (5.2, 2.7), (5.2, 3.2)
"""In inches. One chart fits the width of a phone, and two that of a desktop."""


def _encode_chart(label: str, figure: Figure) -> Chart:
    """Encode `figure` for a light page. The style sheet inverts its lightness on a dark one."""
    image = plot.encode_figure(figure, "svg", transparent=True)
    return Chart(label, "data:image/svg+xml;base64," + base64.b64encode(image).decode())


class TwoPanelRenderer:
    """Reuses one figure for many charts, because creating axes is slower than drawing on them."""

    def __init__(self, show_y_axis: bool = False) -> None:
        self._figure = Figure(_TALL_SIZE if show_y_axis else _WIDE_SIZE)
        margins: dict[str, Any] = {"left": 0.07 if show_y_axis else 0.03, "right": 0.98}
        margins |= {"top": 0.87, "bottom": 0.12, "wspace": 0.12}
        self._axes_pair = self._figure.subplots(1, 2, gridspec_kw=margins)

    def render(self, draw: DrawFunction, coordinates: tuple[int, int], label: str) -> Chart:
        for axes, coordinate in zip(self._axes_pair, coordinates, strict=True):
            artists = [*axes.patches, *axes.lines, *axes.texts, *axes.images, axes.get_legend()]
            for artist in filter(None, artists):
                artist.remove()
            axes.set_axis_on()
            draw(axes, coordinate)
        return _encode_chart(label, self._figure)

    def render_all_coordinates(self, draw: DrawFunction, label: str) -> ChartGrid:
        offsets = self.render(draw, (0, 1), f"{label}: dx and dy")
        return ChartGrid([offsets, self.render(draw, (2, 3), f"{label}: dw and dh")])


def render_coverage_charts(report: BaseReport, stage: Stage) -> list[Chart]:
    figures = [Figure(_TALL_SIZE) for _ in range(2)]
    iou_axes, shape_axes = (figure.add_axes((0.09, 0.1, 0.88, 0.8)) for figure in figures)
    plot.draw_coverage(iou_axes, shape_axes, report, stage)
    labels = "Boxes by best IoU", "Scale against aspect ratio, over the anchor shapes"
    return list(map(_encode_chart, labels, figures))


def render_tuning_charts(tuning: BaseTuning) -> list[Chart]:
    figures = [Figure(_TUNING_SIZE) for _ in plot.TUNING_PANEL_LABELS]
    plot.draw_tuning_shapes(tuning, [f.add_axes((0.09, 0.09, 0.88, 0.82)) for f in figures])
    return list(map(_encode_chart, plot.TUNING_PANEL_LABELS, figures))
