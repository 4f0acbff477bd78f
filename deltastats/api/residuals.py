"""`residuals`, and its result class with a method for each output format."""

import os
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from deltastats.api import option_values
from deltastats.api.display import join_lines, save_plot
from deltastats.api.measure import GroundTruth, load_dataset
from deltastats.api.options import MeasureOptions, ReadKeywords, document_options, parse_options
from deltastats.datasets.box_formats import BoxFormat
from deltastats.datasets.detections.read import DetectionSource, read_detections
from deltastats.datasets.formats.file_index import make_absolute
from deltastats.render.csv import render_rows
from deltastats.render.dataframe import build_dataframe
from deltastats.render.residuals import (
    STATISTICS_COLUMNS,
    build_statistics_rows,
    render_residual_lines,
)
from deltastats.report.residuals import BaseResiduals, build_residual_columns, build_residuals
from deltastats.stats.residuals.measurement import (
    ResidualMeasurement,
    measure_residuals,
    split_labels,
)
from deltastats.stats.residuals.results import ResidualGroupBy
from deltastats.utils.errors import prefix_errors
from deltastats.utils.files import PathLike, write_output
from deltastats.utils.output_kinds import RESIDUALS_JSON
from deltastats.utils.text import sanitize_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from typing_extensions import Unpack


class Residuals(BaseResiduals, kw_only=True, dict=True):
    """The residuals of a detector: its bias and spread, their cause, and the suspect labels.

    Attributes are the JSON's keys. `mean` and `std` are dx, dy, dw, dh, from each detection to its
    ground-truth box.
    """

    @property
    def measurement(self) -> ResidualMeasurement:
        """The arrays that this report summarizes. They are not serialized."""
        return self.__dict__["measurement"]

    @property
    def input_paths(self) -> list[PathLike]:
        """The files that were read. `save` and `plot` refuse to replace them."""
        return self.__dict__["input_paths"]

    @cached_property
    def boxes(self) -> "pd.DataFrame":
        """One row for each annotation, with its match's iou, dx, dy, dw, dh and outlier_score."""
        return build_dataframe(build_residual_columns(self.measurement))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the measurement too. A Struct would keep only its fields."""
        return partial(Residuals, **structs.asdict(self)), (), self.__dict__

    def __str__(self) -> str:
        return join_lines(render_residual_lines(self))

    def __repr__(self) -> str:
        return f"<Residuals: {self.matched:,} of {self.labels:,} labels matched>"

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the report as JSON.

        Args:
            path: The destination. An existing file must be empty or a residuals report.
            force: Replace any other file too, unless it is an input of this report.
        """
        content = self.to_json().encode()
        write_output(path, content, RESIDUALS_JSON, input_paths=self.input_paths, force=force)

    def to_frame(self, by: ResidualGroupBy | None = None) -> "pd.DataFrame":
        """Return one row for each coordinate; with `by`, for each category or size too."""
        import pandas as pd

        rows = build_statistics_rows(self, by)
        frame = pd.DataFrame(rows, columns=list(STATISTICS_COLUMNS))
        return frame.astype(dict.fromkeys(frame.loc[:, "mean_iou":].columns, float))

    def to_csv(self, by: ResidualGroupBy | None = None) -> str:
        """Return the statistics as CSV; `by` adds rows for each category or size."""
        group_rows = build_statistics_rows(self, by) if by else []
        return render_rows(STATISTICS_COLUMNS, build_statistics_rows(self, None) + group_rows)

    def to_markdown(self, by: ResidualGroupBy | None = None) -> str:
        """Return a Markdown summary; `by` adds a table by category or size."""
        from deltastats.render.markdown import render_residuals_markdown

        return render_residuals_markdown(self, by)

    def to_html(self) -> str:
        """Return a self-contained page, with crops if the images were found or given."""
        from deltastats.render.html.residuals import render_residuals_page

        return render_residuals_page(self, self.measurement.dataset)

    def plot(self, path: PathLike | None = None, *, force: bool = False) -> "Figure":
        """Draw the histograms of the residuals.

        Args:
            path: A .png, .svg or .pdf file to write. An existing one must be a deltastats plot.
            force: Replace any other file too, unless it is an input of this report.

        Returns:
            The matplotlib figure.
        """
        from deltastats.render.plot import plot_residuals

        return save_plot(plot_residuals(self), path, self.input_paths, force)


def _get_source_name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return "detections"
    return (
        "standard input" if str(source) == "-" else sanitize_text(make_absolute(Path(source)).name)
    )


def run_residuals(
    ground_truth: GroundTruth,
    detections: DetectionSource,
    detection_format: BoxFormat | None,
    options: MeasureOptions,
) -> Residuals:
    """Read both inputs and measure. Of `options`, only the read options and `project` apply."""
    dataset, name = load_dataset(ground_truth, options), _get_source_name(detections)
    with prefix_errors(", ".join(dataset.source_names)):
        labels, crowds = split_labels(dataset)
    with prefix_errors(name):
        raw = read_detections(detections)
        raw = replace(raw, box_format=detection_format or raw.box_format)
        measurement = measure_residuals(dataset, labels, crowds, raw)
    result = Residuals(**structs.asdict(build_residuals(measurement, raw, name)))
    result.data.project = options.project
    result.__dict__.update(
        measurement=measurement, input_paths=[*dataset.read_paths, *raw.read_paths]
    )
    return result


@partial(document_options, keyword_type=ReadKeywords)
def residuals(
    ground_truth: GroundTruth,
    detections: DetectionSource,
    *,
    detection_format: BoxFormat | None = None,
    **keywords: "Unpack[ReadKeywords]",
) -> Residuals:
    """Measure the deltas that a trained detector still gets wrong, and rank suspect labels.

    Args:
        ground_truth: As for `compute`. The keyword arguments below apply to it.
        detections: The path of a COCO results file or of a directory of YOLO text files, a results
            list, a pycocotools result object, or a DataFrame with one detection in each row.
        detection_format: The box format of `detections`, if it is not that source's usual one.

    Returns:
        The mean and σ of (dx, dy, dw, dh), the cause of any bias, and the labels to review.

    Raises:
        InputError: If an input is invalid, or `detections` has other images, other class ids or
            another box format.
    """
    if detection_format is not None:
        option_values.parse_choice("detection_format", detection_format, choices=BoxFormat)
    options = parse_options(keywords, ReadKeywords)
    return run_residuals(ground_truth, detections, detection_format, options)
