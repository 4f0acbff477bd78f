"""`deltastats compute`."""

from dataclasses import replace

from deltastats.api.measure import MeasuredData, measure_data
from deltastats.cli.console import print_lines, show_progress
from deltastats.cli.flags import GroundTruthPaths, MeasureFlags, with_full_paths
from deltastats.cli.outputs import BoxesPath, OutputFlags, OutputWriter
from deltastats.matching.run import Run
from deltastats.render.csv import render_columns_csv
from deltastats.render.terminal import render_report_lines
from deltastats.report.columns import build_box_columns
from deltastats.report.schema import BaseReport
from deltastats.utils import output_kinds as kinds


def render_boxes_csv(run: Run | None, report: BaseReport) -> str:
    assert run is not None  # The command line always measures annotations.
    return render_columns_csv(build_box_columns(run, report.findings))


def compute(
    files: GroundTruthPaths, flags: MeasureFlags, outputs: OutputFlags, boxes: BoxesPath = None
) -> None:
    """Report annotation errors, anchor recall, and whether the weights should change.

    Example: deltastats compute train.json --preset mmdet/retinanet --html report.html
    """
    options = flags.to_options()
    writer = OutputWriter[MeasuredData](
        outputs.force,
        (outputs.json, kinds.REPORT_JSON, lambda data: data.report.to_json()),
        (outputs.csv, kinds.STATISTICS_CSV, lambda data: data.report.to_csv(outputs.by)),
        (outputs.markdown, kinds.MARKDOWN, lambda data: data.report.to_markdown(outputs.by)),
        (outputs.html, kinds.HTML, lambda data: data.report.to_html(data.run.source_dataset)),
        (outputs.plot, kinds.PLOT, lambda data: data.report.plot()),
        (boxes, kinds.BOXES_CSV, lambda data: render_boxes_csv(data.run, data.report)),
    )
    writer.validate([*files, *options.input_paths])
    with show_progress() as progress:
        measured = measure_data(files, replace(options, progress=progress), with_advice=True)
    writer.write(measured, measured.report.input_paths)
    if not writer.uses_stdout:
        report = with_full_paths(measured.report, files, options)
        print_lines(render_report_lines(report, outputs.by, outputs.verbose))
