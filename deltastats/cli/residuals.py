"""`deltastats residuals`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deltastats.api.options import parse_options
from deltastats.api.residuals import Residuals, run_residuals
from deltastats.cli import flags, panels
from deltastats.cli.console import print_lines, show_progress
from deltastats.cli.outputs import BoxesPath, OutputFlags, OutputWriter
from deltastats.cli.project import AppliedSettings
from deltastats.datasets.box_formats import BoxFormat
from deltastats.render.csv import render_columns_csv
from deltastats.render.residuals import render_residual_lines
from deltastats.report.residuals import build_residual_columns
from deltastats.stats.residuals.results import ResidualGroupBy
from deltastats.utils import output_kinds as kinds
from deltastats.utils.errors import InputError


@dataclass
class ReadFlags:
    """The flags that control how the ground truth is read, named as in `MeasureFlags`."""

    image_size: flags.ImageSizeFlag = None
    images: Annotated[
        Path | None,
        Option(
            help="The images, for crops in the page.", metavar="DIR", rich_help_panel=panels.DATA
        ),
    ] = None
    box_format: flags.BoxFormatFlag = None
    split: flags.SplitFlag = None
    label_format: flags.LabelFormatFlag = None
    columns: flags.ColumnFlags = None
    project: AppliedSettings | None = None


@dataclass
class ResidualOutputFlags(OutputFlags):
    by: Annotated[
        ResidualGroupBy | None,
        Option(
            help="Add a breakdown by category or size.",
            metavar="GROUP",
            rich_help_panel=panels.OUTPUT,
        ),
    ] = None
    verbose: Annotated[
        bool,
        Option(
            "--verbose", "-v", help="Show every interval and row.", rich_help_panel=panels.OUTPUT
        ),
    ] = False


def _render_boxes_csv(result: Residuals) -> str:
    return render_columns_csv(build_residual_columns(result.measurement))


def residuals(
    file: Annotated[
        Path,
        Argument(metavar="GT", help="COCO JSON, a VOC directory, a YOLO dataset, or CSV."),
    ],
    detections: Annotated[
        Path,
        Argument(help="COCO results JSON, or a directory of YOLO text files with confidences."),
    ],
    read_flags: ReadFlags,
    outputs: ResidualOutputFlags,
    detection_format: Annotated[
        BoxFormat | None,
        Option(
            help="The box format of DETECTIONS; --box-format is that of GT.",
            metavar="FORMAT",
            rich_help_panel=panels.DATA,
        ),
    ] = None,
    boxes: BoxesPath = None,
) -> None:
    """Measure a trained detector's bias and spread, and rank suspect labels.

    Example: deltastats residuals val.json detections.json --images val/ --html residuals.html
    """
    keywords = {name: value for name, value in vars(read_flags).items() if name != "project"}
    options = replace(parse_options(keywords), project=str(read_flags.project or "") or None)
    if str(file) == str(detections) == "-":
        raise InputError("only one of GT and DETECTIONS can be standard input")
    writer = OutputWriter[Residuals](
        outputs.force,
        (outputs.json, kinds.RESIDUALS_JSON, Residuals.to_json),
        (outputs.csv, kinds.RESIDUAL_STATISTICS_CSV, lambda result: result.to_csv(outputs.by)),
        (outputs.markdown, kinds.MARKDOWN, lambda result: result.to_markdown(outputs.by)),
        (outputs.html, kinds.HTML, Residuals.to_html),
        (outputs.plot, kinds.PLOT, Residuals.plot),
        (boxes, kinds.RESIDUAL_BOXES_CSV, _render_boxes_csv),
    )
    writer.validate([file, detections])
    with show_progress():
        result = run_residuals(file, detections, detection_format, options)
    writer.write(result, result.input_paths)
    if not writer.uses_stdout:
        print_lines(render_residual_lines(result, outputs.by, outputs.verbose))
