"""Render the result of `check` as JUnit XML."""

from xml.etree import ElementTree

from deltastats.render.content.changes import describe_box_changes
from deltastats.render.content.check import (
    STATUS_LABELS,
    build_check_verdicts,
    describe_check_context,
)
from deltastats.report.check import BaseCheckResult
from deltastats.report.check_schema import CheckCase
from deltastats.utils.output_kinds import GENERATOR
from deltastats.utils.text import escape_ci_commands, sanitize_text


def _add_text_element(
    parent: ElementTree.Element, tag: str, lines: list[str], **attributes: str
) -> None:
    text = escape_ci_commands("\n".join(map(sanitize_text, lines)))
    ElementTree.SubElement(parent, tag, attributes).text = text


def _add_test_case(suite: ElementTree.Element, case: CheckCase, output_lines: list[str]) -> None:
    element = ElementTree.SubElement(
        suite, "testcase", classname="deltastats", name=sanitize_text(case.name)
    )
    if case.passed:
        # JUnit has no warning status, so a warning passes and is described in the output.
        status_line = f"{STATUS_LABELS[case.status]}: {case.reason}"
        output_lines = [status_line, *case.details, *output_lines]
    else:
        tag = "skipped" if case.passed is None else "failure"
        lines = [case.reason, *case.details]
        _add_text_element(element, tag, lines, message=sanitize_text(case.reason))
    if output_lines:
        _add_text_element(element, "system-out", output_lines)


def render_junit_xml(result: BaseCheckResult) -> str:
    """Return one test suite, with one test case per case of `result`."""
    attributes = {
        "name": GENERATOR,
        "tests": str(len(result.cases)),
        "failures": str(len(result.failures)),
        "errors": "0",
    }
    root = ElementTree.Element("testsuites", attributes)
    skipped_count = sum(case.passed is None for case in result.cases)
    suite = ElementTree.SubElement(root, "testsuite", attributes, skipped=str(skipped_count))
    summary = [result.headline, *(verdict.text for verdict in build_check_verdicts(result))]
    summary += describe_check_context(result)
    if result.comparison and result.comparison.pairing:
        summary += describe_box_changes(result.comparison.pairing)
    # GitLab shows the output of a case but not of a suite, so the first case gets the summary.
    for index, case in enumerate(result.cases):
        _add_test_case(suite, case, summary if index == 0 else [])
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
