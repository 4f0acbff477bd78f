"""Build the cases of a check from findings, weights and drift."""

from collections.abc import Collection, Iterator

import numpy as np
from msgspec import structs

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.finding import Finding
from deltastats.geometry.coder import DELTA_NAMES
from deltastats.recipe.stage import StageRecipe
from deltastats.report.baseline import classify_occurrences
from deltastats.report.check_schema import CaseStatus, CheckCase, OccurrenceCounts
from deltastats.report.compare import CLASS_COUNTS_TEST, BaseComparison
from deltastats.report.descriptions import (
    describe_drift,
    describe_untested_classes,
    format_finding_message,
    format_fix_line,
    format_renames,
    list_box_examples,
    list_finding_locations,
)
from deltastats.report.migrations import is_v1_finding_code
from deltastats.report.relation import share_boxes
from deltastats.report.schema import BaseReport
from deltastats.stats.drift.changes import CHANGES_TEST, LABELS_TEST
from deltastats.stats.drift.counts import COUNTS_TEST, SIZES_TEST
from deltastats.stats.drift.paired import PAIRED_TEST
from deltastats.stats.results import Stage
from deltastats.stats.verdict import get_miscalibrated_mask
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_numbers

_CHECKED_REASONS = ("fits", "uncertain", "off")
"""The verdicts that compare a stage's weights with a tolerance. The other stages are skipped."""
_V1_BASELINE_NOTE = (
    "The baseline is a version 1 report, whose release did not look for this, so it may not be "
    "new. To accept it, make a new baseline, or pass the earlier annotations as the baseline."
)
_DRIFT_ADVICE = "If this is intended, make a new baseline, or raise the limit with --drift."
_EXACT_TESTS = {
    CHANGES_TEST: (
        "the changes to existing images and boxes are within the limit",
        "a large fraction of the existing images or boxes changed",
        "If this is intended, raise the limit with --drift changed=N; 1 allows any change.",
    ),
    LABELS_TEST: (
        "no training label changed beyond the limit",
        "training labels changed, so a trained model or a class list would name the wrong classes",
        "Restore the categories' ids and order or, if this is intended, pass --drift labels=1.",
    ),
}
"""The reason for a pass, the reason for a failure, and the advice of each test."""
_NO_SHARED_BOXES_REASON = (
    "almost none of the baseline's boxes is unchanged, and a report cannot show whether they were "
    "rounded, moved or replaced; pass the earlier annotations as the baseline"
)


def _decide_status(finding: Finding, counts: OccurrenceCounts, is_fatal: bool) -> CaseStatus:
    if not counts.new and not counts.known:
        return "mended"
    if not is_fatal and finding.severity == "info":
        return "note"
    if not counts.new:
        return "known"
    return "fail" if is_fatal else "warn"


def _build_finding_case(
    finding: Finding,
    counts: OccurrenceCounts,
    status: CaseStatus,
    report: BaseReport,
    baseline: BaseReport | None,
) -> CheckCase:
    # A fixed finding, and the file that it names, belong to the baseline.
    owner = baseline if baseline and status == "mended" else report
    name = " ".join([finding.code, *list_finding_locations(finding, owner)])
    reason = format_finding_message(finding)
    if baseline:
        by_label = {"new": counts.new, "known": counts.known, "fixed": counts.mended}
        summary = ", ".join(f"{count:,} {label}" for label, count in by_label.items() if count)
        reason = f"{summary}: {finding.message}"
    details = []
    if status == "note":
        details = [f"{finding.cause} {finding.effect}".strip()]
        counts = structs.replace(counts, finding=None)
    elif counts.finding:
        if baseline and baseline.schema_version == 1 and not is_v1_finding_code(finding.code):
            details.append(_V1_BASELINE_NOTE)
        details += list_box_examples(counts.finding)
        details += [finding.cause, finding.effect, format_fix_line(finding)]
    return CheckCase(name, status, reason, list(filter(None, details)), counts)


def build_finding_cases(
    report: BaseReport,
    baseline: BaseReport | None,
    accept: Collection[str],
    fail_on: Collection[str],
    dataset: Dataset | None,
) -> Iterator[CheckCase]:
    """Yield one case per finding, and a passing `findings` case if there is no new error."""
    has_new_errors = False
    for finding, counts in classify_occurrences(report, baseline, dataset):
        is_fatal = finding.severity == "error" or finding.code in fail_on
        status = _decide_status(finding, counts, is_fatal)
        if status == "mended" and finding.severity == "info":
            continue
        case = _build_finding_case(finding, counts, status, report, baseline)
        has_new_errors |= status == "fail"
        if status == "fail" and finding.code in accept:
            case = CheckCase(case.name, "skip", f"accepted: {case.reason}", [], counts)
        yield case
    if not has_new_errors:
        yield CheckCase("findings", "pass", "no new errors" if baseline else "no errors")


def _compute_off_mask(stage: Stage, tolerance: float) -> Array:
    """Return a (4,) mask of the coordinates whose weight × σ is significantly out of tolerance."""
    weights = np.array(stage.configured_weights, float)
    return get_miscalibrated_mask(np.array(stage.std_interval, float), weights, tolerance)


def _build_weight_case(stage: Stage, baseline_stage: Stage | None, tolerance: float) -> CheckCase:
    name, verdict = f"{stage.name} weights", stage.verdict
    if verdict.reason not in _CHECKED_REASONS:
        return CheckCase(name, "skip", verdict.text)
    off_mask = _compute_off_mask(stage, tolerance)
    # The status differs from the verdict only if `tolerance` is not the one that the verdict used.
    if not off_mask.any():
        if verdict.action == "keep":
            return CheckCase(name, "pass", verdict.text)
        configured = format_numbers(stage.configured_weights)
        return CheckCase(name, "pass", f"{configured} are not clearly over {tolerance:g}× off")
    products = np.array(stage.configured_weights, float) * np.array(stage.std, float)
    values = ", ".join(f"{DELTA_NAMES[i]} {products[i]:.2f}" for i in np.flatnonzero(off_mask))
    reason = f"weight × σ is more than {tolerance:g}× off 1: {values}"
    if verdict.action == "change":
        details = [f"Fix: {verdict.text}."]
    else:
        details = [f"The measured weights are {format_numbers(stage.suggested_weights)}."]
    if (
        baseline_stage
        and baseline_stage.verdict.reason in _CHECKED_REASONS
        and _compute_off_mask(baseline_stage, tolerance)[off_mask].all()
    ):
        return CheckCase(name, "known", f"as in the baseline, {reason}", details)
    return CheckCase(name, "fail", reason, details)


def build_weight_cases(
    report: BaseReport, baseline: BaseReport | None, tolerance: float | None
) -> Iterator[CheckCase]:
    """Yield one case per stage. `tolerance`, if set, overrides that of each stage's recipe."""
    stage_recipes = report.recipe.stages if report.recipe else {}
    baseline_stages = {stage.name: stage for stage in baseline.stages} if baseline else {}
    for stage in report.stages:
        stage_tolerance = tolerance or stage_recipes.get(stage.name, StageRecipe()).tolerance
        yield _build_weight_case(stage, baseline_stages.get(stage.name), stage_tolerance)


def _name_drift_case(test: str) -> str:
    is_stage = test not in (COUNTS_TEST, SIZES_TEST, PAIRED_TEST, CLASS_COUNTS_TEST, *_EXACT_TESTS)
    return f"{test} drift" if is_stage else test


def _build_drift_case(comparison: BaseComparison, test: str) -> CheckCase:
    name = _name_drift_case(test)
    drift = [shift for shift in comparison.drift if shift.stage == test]
    details = describe_drift(drift, [shift for shift in comparison.movers if shift.stage == test])
    if test == COUNTS_TEST:
        before, after = comparison.first.data, comparison.second.data
        totals = (
            f"{before.images:,} → {after.images:,} images, "
            f"{before.used_boxes:,} → {after.used_boxes:,} training boxes"
        )
        details += describe_untested_classes(comparison)
        if drift:
            return CheckCase(name, "fail", f"data is missing: {totals}", [*details, _DRIFT_ADVICE])
        return CheckCase(name, "pass", totals, details)
    if test in _EXACT_TESTS:
        pass_reason, failure_reason, advice = _EXACT_TESTS[test]
        if drift:
            return CheckCase(name, "fail", failure_reason, [*details, advice])
        return CheckCase(name, "pass", pass_reason)
    if drift:
        return CheckCase(name, "fail", "differs from the baseline", [*details, _DRIFT_ADVICE])
    return CheckCase(name, "pass", "no drift from the baseline")


def build_drift_cases(comparison: BaseComparison) -> Iterator[CheckCase]:
    """Yield one case per drift test; a test that could not run is skipped."""
    for test in comparison.tested:
        yield _build_drift_case(comparison, test)
    for test, reason in comparison.untested.items():
        yield CheckCase(_name_drift_case(test), "skip", f"not tested: {reason}")
    if not comparison.pairing and not share_boxes(comparison.first, comparison.second):
        yield CheckCase(CHANGES_TEST, "warn", _NO_SHARED_BOXES_REASON)
    if comparison.renamed_classes:
        yield CheckCase("renamed classes", "note", format_renames(comparison.renamed_classes))
