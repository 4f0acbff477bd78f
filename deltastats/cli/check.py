"""`deltastats check`."""

import sys
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.text import Text
from typer import Option

from deltastats.api.checking import CheckResult, check_sides, measure_check_sides
from deltastats.api.sides import Side, open_side
from deltastats.api.splits import parse_split_requests
from deltastats.cli import panels
from deltastats.cli.compare import (
    CRITERIA_PANEL,
    ChangesPath,
    DriftFlags,
    localize_report,
    parse_limits,
    render_changes_csv,
    require_annotations,
)
from deltastats.cli.compute import render_boxes_csv
from deltastats.cli.console import is_quiet, print_lines, show_progress
from deltastats.cli.flags import GroundTruthPaths, MeasureFlags
from deltastats.cli.outputs import BoxesPath, OutputFlags, OutputWriter, define_output_flag
from deltastats.cli.termination import CheckFailed
from deltastats.render.terminal import render_check_lines, render_failure_lines, render_report_lines
from deltastats.report.check import CheckRules
from deltastats.stats.pairing.change_records import MAX_LISTED_CHANGES
from deltastats.utils import output_kinds as kinds


def _split_codes(values: list[str] | None) -> list[str]:
    return [code for value in values or [] for code in value.split(",")]


def _define_criterion_flag(metavar: str, description: str) -> Any:
    return Option(help=description, metavar=metavar, rich_help_panel=CRITERIA_PANEL)


def check(
    files: GroundTruthPaths,
    flags: MeasureFlags,
    outputs: OutputFlags,
    baseline: Annotated[
        list[Path] | None,
        _define_criterion_flag(
            "REPORT.json|GT",
            "A report, or the earlier annotations: fail only on new errors, and on drift.",
        ),
    ] = None,
    val: Annotated[
        list[str] | None,
        _define_criterion_flag(
            "GT|SPLIT",
            "A validation split: check it too, and for leaks and class conflicts; repeatable.",
        ),
    ] = None,
    val_images: Annotated[
        list[Path] | None,
        Option(
            help="The images of each --val; default --images.",
            metavar="DIR",
            rich_help_panel=panels.DATA,
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        _define_criterion_flag(
            "N", "The factor by which weight × σ may differ from 1; default 2 (SSD 3)."
        ),
    ] = None,
    accept: Annotated[
        list[str] | None,
        _define_criterion_flag("CODE", "A finding code not to fail on; repeatable."),
    ] = None,
    fail_on: Annotated[
        list[str] | None, _define_criterion_flag("CODE", "A warning's code to fail on; repeatable.")
    ] = None,
    drift: DriftFlags = None,
    junit: Annotated[Path | None, define_output_flag("JUnit XML.")] = None,
    output_format: Annotated[
        Literal["text", "github"],
        Option(
            help="text, or github to add GitHub Actions annotations.",
            metavar="FORMAT",
            rich_help_panel=panels.OUTPUT,
        ),
    ] = "text",
    boxes: BoxesPath = None,
    changes: ChangesPath = None,
) -> None:
    """Exit 1 on annotation errors, leaks, badly scaled weights or drift.

    Example: deltastats check train.json --baseline main/train.json --html check.html
    """
    options, limits = flags.to_options(), parse_limits(drift)
    rules = CheckRules(tolerance, _split_codes(accept), _split_codes(fail_on))
    split_requests = parse_split_requests(val, val_images)
    writer = OutputWriter[CheckResult](
        outputs.force,
        (outputs.json, kinds.REPORT_JSON, CheckResult.to_json),
        (outputs.csv, kinds.STATISTICS_CSV, lambda result: result.to_csv(outputs.by)),
        (outputs.markdown, kinds.MARKDOWN, lambda result: result.to_markdown(outputs.by)),
        (outputs.html, kinds.HTML, CheckResult.to_html),
        (outputs.plot, kinds.PLOT, CheckResult.plot),
        (junit, kinds.JUNIT_XML, CheckResult.to_junit),
        (boxes, kinds.BOXES_CSV, lambda result: render_boxes_csv(result.run, result.report)),
        (changes, kinds.CHANGES_CSV, lambda result: render_changes_csv(result.comparison)),
    )
    writer.validate([*files, *(baseline or []), *options.input_paths])
    baseline_side = open_side(baseline) if baseline else None
    if changes:
        require_annotations([baseline_side])
    with show_progress() as progress:
        side = Side(files, files[0] if len(files) == 1 else None)
        sides = measure_check_sides(side, baseline_side, replace(options, progress=progress))
        max_listed_changes = None if changes else MAX_LISTED_CHANGES
        result = check_sides(*sides, rules, limits, max_listed_changes, split_requests)

    local_report = localize_report(sides[0], files)
    lines = render_check_lines(replace(result, report=local_report), outputs.verbose)
    if is_quiet.get():
        lines = render_failure_lines(result)
    elif outputs.by or outputs.verbose:
        lines = chain(
            lines, [Text()], render_report_lines(local_report, outputs.by, outputs.verbose)
        )
    # A closed pipe must not turn a failure into a pass.
    with suppress(BrokenPipeError):
        writer.write(result, result.input_paths)
        print_lines(lines, stderr=writer.uses_stdout, is_essential=True)
        if output_format == "github":
            (sys.stderr if writer.uses_stdout else sys.stdout).write(result.to_github())
    if not result.passed:
        raise CheckFailed
