"""`deltastats compare`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deltastats.api.checking import Comparison, compare_sides, measure_comparison_sides
from deltastats.api.options import READ_OPTION_NAMES
from deltastats.api.sides import MeasuredSide, Side, open_side
from deltastats.cli.console import print_lines, show_progress
from deltastats.cli.flags import MeasureFlags, with_full_paths
from deltastats.cli.outputs import OutputFlags, OutputWriter, define_output_flag
from deltastats.render.csv import render_comparison_csv, render_pairing_csv
from deltastats.render.markdown import render_comparison_markdown
from deltastats.render.terminal import render_comparison_lines
from deltastats.report import compare as comparing
from deltastats.report.schema import BaseReport
from deltastats.stats.drift import Limits
from deltastats.stats.pairing.change_records import MAX_LISTED_CHANGES
from deltastats.utils import output_kinds as kinds
from deltastats.utils.errors import InputError, format_suggestion

CRITERIA_PANEL = "Criteria"
DriftFlags = Annotated[
    list[str] | None,
    Option(
        help="The smallest change that is drift: mean, std, shape, coverage, size, count, changed "
        "or labels.",
        metavar="NAME=N",
        rich_help_panel=CRITERIA_PANEL,
    ),
]
ChangesPath = Annotated[Path | None, define_output_flag("One row for each changed box, as CSV.")]


def parse_limits(drift_flags: list[str] | None) -> Limits:
    """Parse `NAME=VALUE` flags. The last value of a name counts."""
    values, valid_names = {}, [limit.name for limit in fields(Limits)]
    for flag in drift_flags or []:
        name, _, text = flag.partition("=")
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text):
            raise InputError(f"--drift: expected NAME=VALUE, such as std=0.2, got {flag!r}")
        if name not in valid_names:
            raise InputError(f"unknown key drift.{name}{format_suggestion(name, valid_names)}")
        values[name] = float(text)
    return Limits(**values)


def require_annotations(sides: Iterable[Side | None]) -> None:
    if not all(side and not side.report for side in sides):
        raise InputError(
            "--changes requires annotations on both sides, as a report does not hold every box; "
            "pass the earlier annotations"
        )


def render_changes_csv(comparison: comparing.BaseComparison | None) -> str:
    if not (comparison and comparison.pairing):
        raise InputError(
            "--changes requires two versions of one dataset, but the two sides share almost no "
            "images; omit it"
        )
    return render_pairing_csv(comparison.pairing)


def localize_report(measured: MeasuredSide, paths: Sequence[Path]) -> BaseReport:
    """Return the side's report, with `paths` in its suggested commands if it was just measured."""
    if not measured.options:
        return measured.report
    return with_full_paths(measured.report, paths, measured.options)


def _render_page(comparison: Comparison) -> str:
    from deltastats.render.html import render_comparison_page

    return render_comparison_page(comparison)


def _select_settings(flags: MeasureFlags, sides: list[Side]) -> MeasureFlags:
    """Drop the settings that a report among `sides` supplies, or that would have no effect."""
    reports = [side.report for side in sides if side.report]
    if len(reports) == len(sides):
        return flags.keep_settings([])
    if any(report.recipe for report in reports):
        return flags.keep_settings([*READ_OPTION_NAMES, "jobs"])
    return flags


def compare(
    a: Annotated[Path, Argument(help="A report, or annotations.")],
    b: Annotated[Path, Argument(help="The report or annotations to compare it with.")],
    flags: MeasureFlags,
    outputs: OutputFlags,
    drift: DriftFlags = None,
    changes: ChangesPath = None,
) -> None:
    """Show two datasets or reports side by side, and test them for drift.

    Example: deltastats compare train.json val.json --html comparison.html
    """
    limits, by = parse_limits(drift), outputs.by
    writer = OutputWriter[Comparison](
        outputs.force,
        (outputs.json, kinds.COMPARISON_JSON, Comparison.to_json),
        (outputs.csv, kinds.STATISTICS_CSV, lambda c: render_comparison_csv(c.first, c.second, by)),
        (outputs.markdown, kinds.MARKDOWN, lambda c: render_comparison_markdown(c, by)),
        (outputs.html, kinds.HTML, _render_page),
        (outputs.plot, kinds.PLOT, Comparison.plot),
        (changes, kinds.CHANGES_CSV, render_changes_csv),
    )
    sides = [open_side(a), open_side(b)]
    options = _select_settings(flags, sides).to_options()
    writer.validate([a, b, *options.input_paths, *filter(None, [flags.config])])
    if changes:
        require_annotations(sides)
    with show_progress() as progress:
        first, second = measure_comparison_sides(sides, replace(options, progress=progress))
        result = compare_sides([first, second], limits, None if changes else MAX_LISTED_CHANGES)
    if options.project and not (first.run or second.run):
        # No report was measured, so the second one records that the drift settings were used.
        settings = result.second.settings
        settings.project = "; ".join(filter(None, [settings.project, options.project]))
    writer.write(result, result.input_paths)
    if not writer.uses_stdout:
        local = replace(
            result, first=localize_report(first, [a]), second=localize_report(second, [b])
        )
        print_lines(render_comparison_lines(local, by, outputs.verbose))
