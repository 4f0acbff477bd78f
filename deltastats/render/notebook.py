"""Render a report as an HTML fragment for a notebook, whose own style sheet applies."""

import shlex
from collections.abc import Iterable
from html import escape

from deltastats.render.content.context import describe_context, describe_dropped_boxes
from deltastats.render.content.elements import TextTable
from deltastats.render.content.verdicts import build_report_verdicts
from deltastats.render.content.weights import build_overview_table
from deltastats.report.descriptions import format_finding_title
from deltastats.report.schema import BaseReport
from deltastats.utils.text import sanitize_text


def _render_element(tag: str, text: str) -> str:
    # Jupyter typesets the text between two dollar signs as math unless an element separates them.
    return f"<{tag}>{escape(sanitize_text(text)).replace('$', '<span>$</span>')}</{tag}>"


def _render_row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(_render_element(tag, cell) for cell in cells)}</tr>"


def _render_table(table: TextTable) -> str:
    body = "".join(_render_row("td", row) for row in table.rows)
    return f"<table><thead>{_render_row('th', table.header)}</thead><tbody>{body}</tbody></table>"


def render_report_fragment(report: BaseReport) -> str:
    """Return the verdicts, the overview table, the settings and the titles of the findings."""
    elements = []
    for verdict in build_report_verdicts(report):
        elements.append(_render_element("p", verdict.text))
        elements += [_render_element("pre", shlex.join(command)) for command in verdict.commands]
    overview = build_overview_table(report)
    lines = [*describe_context(report), overview.note, *describe_dropped_boxes(report)]
    lines += [
        f"{finding.severity} {finding.code}: {format_finding_title(finding, report)}"
        for finding in report.findings
    ]
    items = "".join(_render_element("li", line) for line in lines if line)
    return f"<div>{''.join(elements)}{_render_table(overview)}<ul>{items}</ul></div>"
