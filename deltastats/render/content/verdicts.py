"""The verdicts that a report starts with: on the weights, the anchors and the data."""

from collections.abc import Sequence

from deltastats.diagnostics import anchor_fit, settings
from deltastats.diagnostics.anchor_mismatch import ANCHOR_RECALL_IOU
from deltastats.diagnostics.catalog import FILE_LEVEL_ERROR_CODES
from deltastats.diagnostics.finding import Finding, Severity
from deltastats.diagnostics.stages import NO_ANCHOR_OVERLAP, NO_POSITIVES
from deltastats.recipe.model import RecipeSpec
from deltastats.render.content.coco_reference import find_coco_reference
from deltastats.render.content.commands import (
    build_command,
    build_export_commands,
    build_fix_command,
)
from deltastats.render.content.elements import Command, VerdictView, format_percent, format_series
from deltastats.render.content.stages import describe_threshold
from deltastats.repair.codes import REPAIRABLE_CODES
from deltastats.report.schema import BaseReport
from deltastats.stats.results import AnchorFit, Coverage, Stage
from deltastats.utils.text import format_numbers

ANCHOR_FIT_CODES = {
    kind.code for kind in (*anchor_fit.FINDING_TYPES, NO_ANCHOR_OVERLAP, NO_POSITIVES)
}
"""Codes of the findings that `tune` addresses if they are of the anchor stage."""
_SETTING_CODES = {kind.code for kind in settings.FINDING_TYPES}
_POOR_FIT_UNMATCHED_FRACTION = 0.2
"""From this fraction of unmatched boxes, the verdict is "fit poorly" instead of "miss some"."""
_KEEP_REASONS = {
    "fits": "they are close enough to 1/σ in {}",
    "uncertain": "they are not clearly off in {}",
    "hard-coded": "the framework hard-codes them in {}",
    "unnormalised": "1,1,1,1 is by design in {}",
    "estimated": "only an estimate for {}",
    "box-loss": "the loss is on decoded boxes in {}",
    "per-class": "the framework computes its own for {}",
}
_UNDECIDED_REASONS = {
    "suspect-input": "the input of {} is unreliable",
    "no-positives": "there are no positives in {}",
    "unusable-proposals": "the proposals for {} are unusable",
}


def _format_codes(findings: Sequence[Finding]) -> str:
    return format_series(list(dict.fromkeys(finding.code for finding in findings)))


def format_errors(errors: Sequence[Finding]) -> str:
    return f"errors ({_format_codes(errors)})"


def list_data_findings(report: BaseReport, severity: Severity = "error") -> list[Finding]:
    """Return the findings about the annotations, including errors that only matching detects."""
    return [
        finding
        for finding in report.findings
        if finding.severity == severity and finding.code not in _SETTING_CODES
        if not finding.stage or (severity == "error" and finding.annotation_ids)
    ]


def list_anchor_findings(report: BaseReport) -> list[Finding]:
    """Return the errors and warnings that the verdict on the anchors summarizes."""
    anchor_stage = report.recipe.anchor_stage if report.recipe else None
    return [
        finding
        for finding in report.findings
        if anchor_stage and finding.stage == anchor_stage
        if finding.code in ANCHOR_FIT_CODES and finding.severity != "info"
    ]


def suggest_repair_command(report: BaseReport) -> Command:
    """Return a `fix` command if it can help, else a `check` command whose page lists the errors."""
    codes = {finding.code for finding in list_data_findings(report)}
    # A whole-file error needs an option, such as --box-format, that only its finding can name.
    if (
        len(report.data.files) == 1
        and codes & REPAIRABLE_CODES
        and codes.isdisjoint(FILE_LEVEL_ERROR_CODES)
    ):
        return build_fix_command(report)
    return build_command("check", report, "--html", "check.html")


def _build_data_verdict(report: BaseReport) -> VerdictView:
    if errors := list_data_findings(report):
        evidence, command = f"it has {format_errors(errors)}", suggest_repair_command(report)
        return VerdictView("The data is not ready for training", evidence, "error", (command,))
    if not report.data.used_boxes:
        command = build_command("compute", report, "--boxes", "boxes.csv")
        evidence = "the data loader keeps no box"
        return VerdictView("The data cannot be trained on", evidence, "error", (command,))
    if report.schema_version == 1:
        return VerdictView("The data had no errors in this older report, which ran fewer checks")
    evidence = "its annotations have no errors"
    if warnings := list_data_findings(report, "warning"):
        evidence = f"it has only warnings ({_format_codes(warnings)})"
    return VerdictView("The data can be trained on", evidence, "good")


def _compute_recall(anchor_fit: AnchorFit, iou: float) -> float:
    """Return the fraction of boxes whose best IoU is at least `iou`, which must be a bin edge."""
    counts = anchor_fit.best_iou
    return sum(counts[round(iou * len(counts)) :]) / (sum(counts) or 1)


def _describe_recall(report: BaseReport, recipe: RecipeSpec, coverage: Coverage) -> str:
    """Return, for example, `anchor recall at IoU 0.5: 92%; at IoU 0.7: 35% (COCO: 37%)`."""
    stage = report.stages[0]
    stage_recipe = recipe.stages[stage.name]
    text = f"{describe_threshold(stage_recipe)}: {format_percent(coverage.threshold)}"
    if not (reference := find_coco_reference(recipe, report.settings.augment)):
        text += " (no COCO reference for this detector)"
    elif reference.is_exact:
        text += f" (COCO: {format_percent(reference.recall)})"
    else:
        text += f" (COCO with the stock {reference.preset_name}: "
        text += f"{format_percent(reference.recall)})"
    # The fit is judged at one fixed IoU, whatever the detector's own threshold is.
    if stage.anchor_fit and stage_recipe.matcher == "iou" and stage_recipe.iou != ANCHOR_RECALL_IOU:
        recall = format_percent(_compute_recall(stage.anchor_fit, ANCHOR_RECALL_IOU))
        text = f"IoU {ANCHOR_RECALL_IOU:g}: {recall}; at {text}"
    if coverage.unmatched:
        text += f". Unmatched boxes: {format_percent(coverage.unmatched)}"
    return f"Anchor recall at {text}"


def _build_anchor_verdict(report: BaseReport) -> VerdictView | None:
    for finding in report.findings:
        if finding.code in _SETTING_CODES and finding.severity == "error":
            return VerdictView("The detector cannot be built", finding.message, "error")
    coverage = report.stages[0].coverage
    if not (report.recipe and coverage):
        return None
    if any(finding.code in FILE_LEVEL_ERROR_CODES for finding in report.findings):
        return VerdictView("The anchors cannot be judged until the boxes are fixed")
    recall = _describe_recall(report, report.recipe, coverage)
    if report.schema_version == 1:
        return VerdictView(
            "The anchors were not judged in this older report", recall, separator=". "
        )
    if not (findings := list_anchor_findings(report)):
        return VerdictView("The anchors fit", recall, "good", separator=". ")
    is_poor = coverage.unmatched >= _POOR_FIT_UNMATCHED_FRACTION or any(
        finding.code == anchor_fit.POOR_ANCHOR_FIT.code for finding in findings
    )
    return VerdictView(
        "The anchors fit poorly" if is_poor else "The anchors miss some boxes",
        recall,
        "error" if any(finding.severity == "error" for finding in findings) else "warning",
        (build_command("tune", report),)
        if any(map(anchor_fit.recommends_tuning, findings))
        else (),
        separator=". ",
    )


def _describe_weight_change(stage: Stage) -> str:
    suggested = format_numbers(stage.suggested_weights)
    if stage.source == "estimated":
        suggested = f"an estimated {suggested}"
    return f"{stage.name} from {format_numbers(stage.configured_weights)} to {suggested}"


def _describe_reasons(stages: Sequence[Stage]) -> str:
    """Return the reason for each stage's verdict, grouping the stages that share one."""
    names_by_template: dict[str, list[str]] = {}
    for stage in stages:
        template = (_KEEP_REASONS | _UNDECIDED_REASONS).get(
            stage.verdict.reason, "no verdict on {}"
        )
        names_by_template.setdefault(template, []).append(stage.name)
    return "; ".join(
        template.format(f"the {format_series(names)} stage{'s' if len(names) > 1 else ''}")
        for template, names in names_by_template.items()
    )


def _build_weights_verdict(report: BaseReport) -> VerdictView:
    """Summarize the stored verdicts of the stages. It must not reinterpret them."""
    if changed := [stage for stage in report.stages if stage.verdict.action == "change"]:
        changes = format_series(list(map(_describe_weight_change, changed)))
        return VerdictView("Change the weights", changes, "warning", build_export_commands(report))
    if undecided := [s for s in report.stages if s.verdict.reason not in _KEEP_REASONS]:
        return VerdictView("The weights cannot be judged", _describe_reasons(undecided))
    has_fit = any(stage.verdict.reason == "fits" for stage in report.stages)
    reasons = _describe_reasons(report.stages)
    return VerdictView("Keep the weights", reasons, "good" if has_fit else "neutral")


def split_report_verdicts(report: BaseReport) -> tuple[list[VerdictView], list[VerdictView]]:
    """Return the leading verdicts, which are any errors and then the weights, and the others.

    A recording has only the verdict on the weights.
    """
    data_verdict = _build_data_verdict(report) if report.recipe else None
    views = list(filter(None, [data_verdict, _build_anchor_verdict(report)]))
    errors = [view for view in views if view.tone == "error"]
    return [*errors, _build_weights_verdict(report)], [v for v in views if v.tone != "error"]


def build_report_verdicts(report: BaseReport) -> list[VerdictView]:
    """Return all verdicts of `report`, in the order of `split_report_verdicts`."""
    leading, others = split_report_verdicts(report)
    return leading + others
