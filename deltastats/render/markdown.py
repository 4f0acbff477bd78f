"""Render reports, comparisons and checks as GitHub-flavored Markdown that fits a comment."""

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from deltastats.diagnostics.finding import Finding
from deltastats.render.content import changes, check, context, stages, verdicts, weights
from deltastats.render.content import comparison as comparison_content
from deltastats.render.content.elements import Command, TextTable, VerdictView, split_code_spans
from deltastats.render.content.findings import format_advice
from deltastats.report.check import BaseCheckResult
from deltastats.report.compare import BaseComparison
from deltastats.report.descriptions import format_finding_title, list_box_examples
from deltastats.report.schema import BaseReport
from deltastats.stats.results import GroupBy
from deltastats.utils.output_kinds import MARKDOWN_MARKER
from deltastats.utils.text import escape_ci_commands, sanitize_text

if TYPE_CHECKING:
    from deltastats.report.residuals import BaseResiduals
    from deltastats.stats.residuals.results import ResidualGroupBy

MAX_CHECK_BYTES = 60_000
"""GitHub allows 65,536 characters in a comment. The rest is left for the CI job's own text."""
_TRUNCATION_NOTE = "*Cut to fit a comment. The HTML and JSON outputs have the rest.*"
_MAX_GROUP_ROWS = 30
_MAX_CHANGE_ROWS = 10
_MAX_DRIFT_ROWS = 150
"""Enough for every class of most datasets; more could exceed the size of a comment."""
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# GitHub links URLs, mentions and references after unescaping, so a zero-width space splits them.
_AUTOLINK = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//)|(?<=www)(?=\.)", re.IGNORECASE)


def _escape(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", sanitize_text(text, 10_000)).translate(_ENTITIES)
    return _AUTOLINK.sub("&#8203;", text)


def _join_blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def _render_document(*blocks: str) -> str:
    return f"{MARKDOWN_MARKER}\n{escape_ci_commands(_join_blocks(*blocks))}\n"


def _render_table(table: TextTable, max_rows: int | None = None) -> str:
    body = table.rows[:max_rows]
    alignments = [":--" if i < table.label_count else "--:" for i in range(len(table.header))]
    rows = [map(_escape, table.header), alignments, *(map(_escape, row) for row in body)]
    omitted_count = len(table.rows) - len(body)
    return _join_blocks(
        f"### {_escape(table.title)}" if table.title else "",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        f"And {omitted_count:,} more." if omitted_count else "",
        _escape(table.note),
    )


def _render_bullets(lines: Iterable[str], indent: str = "") -> str:
    return "\n".join(f"{indent}- {_escape(line)}" for line in lines)


def _render_commands(commands: Iterable[Command], indent: str = "") -> str:
    # Only a line of its own can close the fence, and a sanitized command has no line break.
    lines = [sanitize_text(shlex.join(command)) for command in commands]
    return "\n".join(indent + line for line in ["```sh", *lines, "```"]) if lines else ""


def _render_verdicts(views: Iterable[VerdictView]) -> Iterator[str]:
    for verdict in views:
        text = _escape(verdict.text)
        yield f"**{text}**" if verdict.tone in ("warning", "error") else text
        yield _render_commands(verdict.commands)


def _render_finding(finding: Finding, report: BaseReport) -> str:
    title = _escape(format_finding_title(finding, report))
    spans = split_code_spans(format_advice(finding))
    advice = "".join(f"`{part}`" if is_code else _escape(part) for part, is_code in spans)
    details = [*map(_escape, list_box_examples(finding)), advice]
    return "\n  - ".join([f"- **{finding.severity} {_escape(finding.code)}** {title}", *details])


def _render_groups(report: BaseReport, by: GroupBy | None) -> list[str]:
    return [_render_table(t, _MAX_GROUP_ROWS) for t in stages.build_group_tables(report, by)]


def _render_report_blocks(report: BaseReport, by: GroupBy | None) -> Iterator[str]:
    leading_verdicts, other_verdicts = verdicts.split_report_verdicts(report)
    yield from _render_verdicts(leading_verdicts)
    yield _render_table(weights.build_overview_table(report))
    yield from _render_verdicts(other_verdicts)
    yield _render_bullets(
        [*context.describe_context(report), *context.describe_dropped_boxes(report)]
    )
    if report.findings:
        yield "### Findings"
        yield from (_render_finding(finding, report) for finding in report.findings)
    yield from _render_groups(report, by)
    yield "<details><summary>Each stage in full</summary>"
    for stage in report.stages:
        yield _render_table(weights.build_stage_table(report, stage))
        yield _render_bullets(stages.describe_stage(report, stage))
    yield "</details>"


def render_report_markdown(report: BaseReport, by: GroupBy | None = None) -> str:
    """Return the verdicts, findings and statistics of `report`, with a breakdown `by` a group."""
    return _render_document("## deltastats", *_render_report_blocks(report, by))


def _render_comparison_blocks(comparison: BaseComparison, by: GroupBy | None) -> Iterator[str]:
    sides = comparison_content.label_sides(comparison)
    yield from _render_verdicts(comparison_content.build_comparison_verdicts(comparison))
    yield _render_bullets(
        comparison_content.describe_sides(comparison)
        + comparison_content.describe_comparison_settings(comparison)
        + comparison_content.describe_untested(comparison)
    )
    for label, report in sides:
        if errors := [finding for finding in report.findings if finding.severity == "error"]:
            yield f"### Errors in {label}"
            yield from (_render_finding(error, report) for error in errors)
    for table in comparison_content.build_drift_tables(comparison):
        yield _render_table(table, _MAX_DRIFT_ROWS)
    if (one_sided := comparison_content.build_one_sided_table(comparison)).rows:
        yield _render_table(one_sided, _MAX_DRIFT_ROWS)
    if comparison.pairing:
        yield "### Changes"
        yield _render_bullets(changes.describe_box_changes(comparison.pairing))
    yield from map(_render_table, comparison_content.build_pair_tables(comparison))
    for label, report in sides:
        if groups := _render_groups(report, by):
            yield from (f"## Groups of {label}", *groups)


def render_comparison_markdown(comparison: BaseComparison, by: GroupBy | None = None) -> str:
    """Return the verdicts, errors, drift and statistics of `comparison`."""
    return _render_document("## deltastats compare", *_render_comparison_blocks(comparison, by))


def _render_case(case: check.CaseView) -> str:
    label = f"**{case.label}**" if case.status == "fail" else case.label
    title = f"- {label} {_escape(case.name)}: {_escape(case.reason)}"
    parts = [title, _render_bullets(case.details, "  "), _render_commands(case.commands, "  ")]
    return "\n".join(filter(None, parts))


def _render_check_blocks(result: BaseCheckResult, by: GroupBy | None) -> Iterator[str]:
    """Yield blocks in descending order of importance, since the last ones may be omitted."""
    yield f"## deltastats {result.headline}"
    yield from (f"**{_escape(verdict.text)}**" for verdict in check.build_check_verdicts(result))
    yield _escape(" ".join(f"{line.rstrip('.')}." for line in check.describe_check_context(result)))
    cases = check.build_case_views(result)
    yield from (_render_case(case) for case in cases if case.status == "fail")
    if other_cases := [_render_case(case) for case in cases if case.status != "fail"]:
        if result.failures:
            yield "### Other results"
        yield "\n".join(other_cases)
    if result.comparison and (pairing := result.comparison.pairing):
        yield "### Changes"
        yield _render_bullets(changes.describe_box_changes(pairing))
        if pairing.changed:
            yield _render_table(changes.build_class_changes_table(pairing), _MAX_CHANGE_ROWS)
            yield _render_table(changes.build_box_changes_table(pairing, _MAX_CHANGE_ROWS))
    yield _render_bullets(context.describe_dropped_boxes(result.report))
    yield _render_table(weights.build_overview_table(result.report))
    yield from _render_groups(result.report, by)


def render_check_markdown(result: BaseCheckResult, by: GroupBy | None = None) -> str:
    """Return the outcome and cases of `result`, truncated to MAX_CHECK_BYTES."""
    blocks: list[str] = []
    remaining_bytes = MAX_CHECK_BYTES - len(_render_document(_TRUNCATION_NOTE))
    for block in _render_check_blocks(result, by):
        remaining_bytes -= len(f"{escape_ci_commands(block)}\n\n".encode())
        if remaining_bytes < 0:
            return _render_document(*blocks, _TRUNCATION_NOTE)
        blocks.append(block)
    return _render_document(*blocks)


def render_residuals_markdown(result: "BaseResiduals", by: "ResidualGroupBy | None" = None) -> str:
    """Return the verdicts, statistics and lists of `result`, with a breakdown `by` a group."""
    # Imported here, so that the other commands do not load the residuals package.
    from deltastats.render.content import residuals as content

    lines = [content.describe_sources(result), *content.describe_residual_context(result)]
    return _render_document(
        "## deltastats residuals",
        *_render_verdicts(content.build_residual_verdicts(result)),
        _render_bullets(lines),
        _render_table(content.build_moments_table(result)),
        _render_table(content.build_group_table(result, by), _MAX_GROUP_ROWS) if by else "",
        *(_render_table(table, _MAX_CHANGE_ROWS) for table in content.build_review_tables(result)),
    )
