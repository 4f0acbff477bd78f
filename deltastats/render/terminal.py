"""Render reports, comparisons, checks and tuning results as terminal lines."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.text import Text

from deltastats.diagnostics.anchor_fit import recommends_tuning
from deltastats.diagnostics.finding import Finding
from deltastats.render.content import changes, check, context, stages, verdicts, weights
from deltastats.render.content import comparison as comparison_content
from deltastats.render.content.elements import MAX_SERIES_LENGTH, TextTable
from deltastats.render.content.findings import format_advice
from deltastats.render.terminal_layout import (
    fits_terminal,
    render_table,
    render_verdicts,
    wrap_command,
    wrap_paragraphs,
    wrap_text,
    wrap_with_label,
)
from deltastats.report.check import BaseCheckResult
from deltastats.report.check_schema import CaseStatus
from deltastats.report.compare import BaseComparison
from deltastats.report.descriptions import (
    format_finding_title,
    format_fix_line,
    list_box_examples,
    list_id_examples,
)
from deltastats.report.schema import BaseReport
from deltastats.stats.pairing.change_records import MAX_LISTED_CHANGES, Pairing
from deltastats.stats.results import GroupBy
from deltastats.utils.text import format_truncated_list

if TYPE_CHECKING:
    from deltastats.tuning.result import BaseTuning

_MAX_GROUP_ROWS = 20
_MAX_CHANGED_CLASSES = 8
_MAX_CHANGED_BOXES = 5
_SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}
_STATUS_STYLES: dict[CaseStatus, str] = {
    "fail": "bold red",
    "warn": "yellow",
    "known": "yellow",
    "mended": "green",
    "note": "cyan",
    "pass": "green",
    "skip": "dim",
}


def _start_section(lines: Iterable[Text]) -> list[Text]:
    """Return `lines` after an empty line, or nothing if there are none."""
    lines = list(lines)
    return [Text(), *lines] if lines else []


def _render_tables(tables: Iterable[TextTable], max_rows: int | None = None) -> Iterator[Text]:
    for table in tables:
        yield from _start_section(render_table(table, max_rows))


def _render_overview(report: BaseReport) -> Iterator[Text]:
    overview = weights.build_overview_table(report, separator=" ")
    if fits_terminal(overview):
        yield from render_table(overview)
    else:
        yield from _render_tables(weights.build_narrow_stage_tables(report))
        yield from wrap_text(overview.note, style="dim")
    for stage in report.stages:
        yield from wrap_paragraphs(stages.describe_regression(stage))


def _render_stage_details(report: BaseReport) -> Iterator[Text]:
    for stage in report.stages:
        yield from _render_tables([weights.build_stage_table(report, stage)])
        yield from wrap_paragraphs(stages.describe_stage(report, stage))
        yield from _render_tables(stages.build_outlier_tables(stage))


def _render_finding_title(finding: Finding, report: BaseReport, prefix: str = "") -> list[Text]:
    label = f"{prefix}{finding.severity} {finding.code}"
    return wrap_with_label(
        label, _SEVERITY_STYLES[finding.severity], format_finding_title(finding, report)
    )


def _render_finding_details(finding: Finding, examples: list[str]) -> list[Text]:
    return wrap_paragraphs(examples, 4) + wrap_text(format_advice(finding), 2, style="dim")


def _render_finding_summary(report: BaseReport) -> Iterator[Text]:
    """Yield errors with examples and advice, the titles of warnings, and the codes of the rest."""
    anchor_findings = verdicts.list_anchor_findings(report)
    for finding in report.findings:
        if finding.severity == "info":
            continue
        yield from _render_finding_title(finding, report)
        if anchor_findings and finding is anchor_findings[0]:
            # The verdict has the command if the fix is to run `tune`.
            fix = "" if recommends_tuning(finding) else format_fix_line(finding)
            yield from wrap_text(f"{finding.cause} {fix}", 2, style="dim")
        elif finding.severity == "error":
            yield from _render_finding_details(finding, list_id_examples(finding))
    if codes := dict.fromkeys(f.code for f in report.findings if f.severity == "info"):
        yield from wrap_with_label(
            "info", _SEVERITY_STYLES["info"], f"{', '.join(codes)}; see --verbose"
        )
    elif report.findings:
        yield from wrap_text(
            "--verbose has each finding's cause, fix and first boxes.", style="dim"
        )


def _render_groups(
    report: BaseReport, by: GroupBy | None, verbose: bool, prefix: str = ""
) -> Iterator[Text]:
    tables = (replace(t, title=prefix + t.title) for t in stages.build_group_tables(report, by))
    return _render_tables(tables, None if verbose else _MAX_GROUP_ROWS)


def render_report_lines(
    report: BaseReport, by: GroupBy | None = None, verbose: bool = False
) -> Iterator[Text]:
    """Yield the weights, the breakdown `by` a group, the other verdicts, and the findings."""
    leading_verdicts, other_verdicts = verdicts.split_report_verdicts(report)
    yield from render_verdicts(leading_verdicts)
    yield from _start_section(wrap_paragraphs([context.describe_source(report)], style="bold"))
    if verbose:
        yield from wrap_paragraphs(context.describe_input_totals(report))
    yield from wrap_paragraphs(context.describe_run_settings(report))
    yield from _render_stage_details(report) if verbose else _render_overview(report)
    yield from _render_groups(report, by, verbose)
    yield from _start_section(render_verdicts(other_verdicts))
    dropped = wrap_paragraphs(context.describe_dropped_boxes(report, all_classes=verbose))
    if verbose:
        for finding in report.findings:
            yield from _start_section(_render_finding_title(finding, report))
            yield from _render_finding_details(finding, list_box_examples(finding))
        yield from _start_section(dropped)
    else:
        yield from _start_section([*_render_finding_summary(report), *dropped])


def _render_drift_table(table: TextTable) -> Iterator[Text]:
    """Fall back to sentences if `table` is too wide, because its label columns hold numbers."""
    if fits_terminal(table):
        yield from render_table(table)
        return
    yield from wrap_text(table.title, style="bold")
    yield from wrap_paragraphs(
        f"{group}, {test}: {statistic} {change}" for group, test, statistic, change in table.rows
    )


def render_comparison_lines(
    comparison: BaseComparison, by: GroupBy | None = None, verbose: bool = False
) -> Iterator[Text]:
    """Yield the verdicts, both sides' settings and errors, the drift, and the statistics."""
    sides = comparison_content.label_sides(comparison)
    yield from render_verdicts(comparison_content.build_comparison_verdicts(comparison))
    yield Text()
    yield from wrap_paragraphs(comparison_content.describe_sides(comparison), style="bold")
    yield from wrap_paragraphs(comparison_content.describe_comparison_settings(comparison))
    yield from wrap_paragraphs(comparison_content.describe_untested(comparison))
    for label, report in sides:
        lines = list(context.describe_input_totals(report)) if verbose else []
        lines += context.describe_dropped_boxes(report, all_classes=verbose)
        yield from wrap_paragraphs(f"{label}: {line}" for line in lines)
    for label, report in sides:
        yield from _start_section(
            line
            for finding in report.findings
            if finding.severity == "error"
            for line in _render_finding_title(finding, report, f"{label}: ")
        )
    for table in comparison_content.build_drift_tables(comparison):
        yield from _start_section(_render_drift_table(table))
    # The verdict lists these classes only if there are few.
    one_sided = (
        f"Only in {label}: {format_truncated_list(names, len(names))}"
        for label, names in comparison_content.list_one_sided_classes(comparison)
        if len(names) > MAX_SERIES_LENGTH
    )
    yield from _start_section(wrap_paragraphs(one_sided))
    if pairing := comparison.pairing:
        yield from _start_section(wrap_paragraphs(changes.describe_box_changes(pairing)))
        if verbose and pairing.changed:
            yield from _render_tables([changes.build_class_changes_table(pairing)])
    yield from _render_tables(comparison_content.build_pair_tables(comparison, verbose))
    for label, report in sides:
        yield from _render_groups(report, by, verbose, f"{label}: ")


def _render_box_changes(pairing: Pairing, verbose: bool) -> Iterator[Text]:
    yield from _start_section(wrap_paragraphs(changes.describe_box_changes(pairing)))
    if not pairing.changed:
        return
    class_table = changes.build_class_changes_table(pairing)
    yield from _render_tables([class_table], None if verbose else _MAX_CHANGED_CLASSES)
    table = changes.build_box_changes_table(
        pairing, MAX_LISTED_CHANGES if verbose else _MAX_CHANGED_BOXES
    )
    yield from _start_section(wrap_text(table.title, style="bold"))
    # These columns never fit side by side, so each row is a sentence.
    for change, annotation_id, image, category, bbox, status in table.rows:
        text = f"{change} annotation {annotation_id} ({image}), {category}: {status}; {bbox}"
        yield from wrap_text(text, 2, 2)


def _render_case(case: check.CaseView) -> Iterator[Text]:
    yield from wrap_with_label(
        case.label, _STATUS_STYLES[case.status], f"{case.name}: {case.reason}"
    )
    yield from wrap_paragraphs(case.details, 4)
    for command in case.commands:
        yield from wrap_command(command)


def render_failure_lines(result: BaseCheckResult) -> Iterator[Text]:
    """Yield only the cases that failed."""
    for case in check.build_case_views(result):
        if case.status == "fail":
            yield from _render_case(case)


def render_check_lines(result: BaseCheckResult, verbose: bool = False) -> Iterator[Text]:
    """Yield the outcome, each case, the dropped boxes, and the changes from the baseline."""
    yield Text(result.headline, "bold green" if result.passed else "bold red")
    yield from wrap_paragraphs(verdict.text for verdict in check.build_check_verdicts(result))
    yield from wrap_paragraphs(check.describe_check_context(result), style="dim")
    for case in check.build_case_views(result):
        yield from _render_case(case)
    dropped = context.describe_dropped_boxes(result.report, all_classes=verbose)
    yield from wrap_paragraphs(dropped, style="dim")
    if result.comparison and result.comparison.pairing:
        yield from _render_box_changes(result.comparison.pairing, verbose)


def render_tuning_lines(tuning: "BaseTuning", suggest_export: bool = True) -> Iterator[Text]:
    """Yield the verdicts, the changed settings, and the coverage before and after."""
    # Imported here, so that the other commands do not load the tuning package.
    from deltastats.render.content import tuning as content

    yield from render_verdicts(content.build_tuning_verdicts(tuning, suggest_export))
    yield from _start_section(wrap_paragraphs(content.describe_decisions(tuning)))
    settings = content.build_settings_table(tuning).rows
    yield from _start_section(
        wrap_paragraphs(f"{name}: {after} (was {before})" for name, before, after in settings)
    )
    tables = [content.build_coverage_table(tuning), content.build_delta_table(tuning)]
    if tuning.ways:
        tables.append(content.build_variant_table(tuning))
    yield from _render_tables(tables)
    lines = context.describe_context(content.build_input_report(tuning))
    yield from _start_section(wrap_paragraphs(lines, style="dim"))
