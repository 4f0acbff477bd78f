"""The summary and the list of cases that every output of `check` contains."""

from dataclasses import dataclass

from deltastats.diagnostics.anchor_fit import recommends_tuning
from deltastats.render.content.commands import build_command
from deltastats.render.content.context import describe_context
from deltastats.render.content.elements import Command, Tone, VerdictView
from deltastats.render.content.verdicts import list_anchor_findings
from deltastats.report.check import BaseCheckResult
from deltastats.report.check_schema import CaseStatus, CheckCase
from deltastats.utils.text import sanitize_text

STATUS_LABELS: dict[CaseStatus, str] = {
    "fail": "FAIL",
    "warn": "warning",
    "known": "known",
    "mended": "fixed",
    "note": "info",
    "pass": "pass",
    "skip": "skip",
}
"""The displayed name of each stored status. Severities have the same names as in `compute`."""


@dataclass(frozen=True)
class CaseView:
    """A case as it is displayed. All text is sanitized."""

    status: CaseStatus
    name: str
    reason: str
    details: list[str]
    commands: tuple[Command, ...] = ()

    @property
    def label(self) -> str:
        return STATUS_LABELS[self.status]


def _build_case_view(case: CheckCase, commands: tuple[Command, ...] = ()) -> CaseView:
    details = [sanitize_text(detail) for detail in case.details]
    return CaseView(
        case.status, sanitize_text(case.name), sanitize_text(case.reason), details, commands
    )


def build_case_views(result: BaseCheckResult) -> list[CaseView]:
    """Return the cases, with those that were skipped for the same reason merged into one.

    The first case with a new finding that recommends `tune` gets that command for this data.
    """
    anchor_findings = {
        (f.code, f.stage) for f in list_anchor_findings(result.report) if recommends_tuning(f)
    }
    views = []
    skipped_by_reason: dict[str, list[str]] = {}
    for case in result.cases:
        finding = case.faults.finding if case.faults else None
        if case.status == "skip":
            skipped_by_reason.setdefault(case.reason, []).append(case.name)
        elif finding and (finding.code, finding.stage) in anchor_findings:
            views.append(_build_case_view(case, (build_command("tune", result.report),)))
            anchor_findings.clear()
        else:
            views.append(_build_case_view(case))
    for reason, names in skipped_by_reason.items():
        views.append(_build_case_view(CheckCase(", ".join(names), "skip", reason)))
    return views


def build_check_verdicts(result: BaseCheckResult) -> list[VerdictView]:
    """Return the lists of failures, tolerated errors, warnings, and untested measured stages."""
    untested = []
    if comparison := result.comparison:
        untested = [t for t in comparison.untested if t not in comparison.estimated_stage_names]
    failed_codes = {case.faults.code for case in result.failures if case.faults}
    error_codes = (f.code for f in result.findings if f.severity == "error")
    tolerated_codes = [code for code in dict.fromkeys(error_codes) if code not in failed_codes]
    groups: list[tuple[str, Tone, list[str]]] = [
        ("Failed", "error", [case.name for case in result.failures]),
        ("Errors that are known or accepted", "warning", tolerated_codes),
        ("Warnings", "warning", result.warnings),
        ("Not tested for drift", "neutral", untested),
    ]
    return [
        VerdictView(headline, sanitize_text(", ".join(names)), tone, terminator="")
        for headline, tone, names in groups
        if names
    ]


def describe_check_context(result: BaseCheckResult) -> list[str]:
    """Return the lines on the data, the settings, the baseline and its limits."""
    lines = describe_context(result.report)
    if result.comparison:
        lines.append(sanitize_text(f"Baseline: {result.comparison.names[0]}"))
    return lines + result.notes
