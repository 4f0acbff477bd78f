"""The verdicts and tables of a comparison. Its two sides are labelled A and B."""

import math
from collections.abc import Iterable, Iterator

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.render.content.context import describe_run_settings, format_data_size
from deltastats.render.content.elements import (
    TextTable,
    VerdictView,
    format_integer,
    format_percent,
    format_series,
    format_transition,
)
from deltastats.render.content.stages import (
    describe_positives,
    describe_threshold,
    format_positive_count,
    get_stage_recipe,
)
from deltastats.render.content.verdicts import (
    format_errors,
    list_data_findings,
    suggest_repair_command,
)
from deltastats.render.content.weights import format_statistics
from deltastats.report.compare import BaseComparison
from deltastats.report.descriptions import format_renames
from deltastats.report.schema import BaseReport
from deltastats.stats.drift.changes import CHANGES_TEST, LABELS_TEST
from deltastats.stats.drift.counts import COUNTS_TEST, SIZES_TEST
from deltastats.stats.drift.paired import PAIRED_TEST
from deltastats.stats.drift.shift import Shift
from deltastats.stats.drift.stages import COVERAGE_STATISTICS, SIZE_STATISTIC
from deltastats.stats.results import Stage
from deltastats.utils.text import format_count, sanitize_text

_TEST_SUBJECTS = {
    COUNTS_TEST: "the counts",
    SIZES_TEST: "the box sizes",
    PAIRED_TEST: "the boxes of shared images",
    CHANGES_TEST: "the existing annotations",
    LABELS_TEST: "the training labels",
}
_TESTS_BY_STATISTIC = {SIZE_STATISTIC: SIZES_TEST} | dict.fromkeys(
    COVERAGE_STATISTICS, "anchor matches"
)
"""The statistics of a stage's test that are not about its deltas."""
_MIN_STATED_RATIO = 1.15
"""A smaller ratio between the sides is not stated as their difference."""
_MAX_MOVERS = 3
"""The number of groups that are listed for their shift if none has significant drift."""


def label_sides(comparison: BaseComparison) -> list[tuple[str, BaseReport]]:
    return [("A", comparison.first), ("B", comparison.second)]


def list_one_sided_classes(comparison: BaseComparison) -> list[tuple[str, list[str]]]:
    """Return each side's label with the classes that only that side has."""
    return [("A", comparison.only_first), ("B", comparison.only_second)]


def describe_sides(comparison: BaseComparison) -> list[str]:
    return [
        f"{label}: {sanitize_text(name, 200)}: {format_data_size(report)}"
        for (label, report), name in zip(label_sides(comparison), comparison.names, strict=True)
    ]


def describe_comparison_settings(comparison: BaseComparison) -> list[str]:
    """Return the shared settings once, and the others under the label of their side."""
    first, second = (describe_run_settings(report) for _, report in label_sides(comparison))
    lines = [line for line in first if line in second]
    lines += [f"A: {line}" for line in first if line not in second]
    lines += [f"B: {line}" for line in second if line not in first]
    if comparison.differences:
        lines.append(
            sanitize_text(f"Measured differently: {'; '.join(comparison.differences)}", 400)
        )
    return lines


def describe_untested(comparison: BaseComparison) -> list[str]:
    tests_by_reason: dict[str, list[str]] = {}
    for test, reason in comparison.untested.items():
        tests_by_reason.setdefault(reason, []).append(test)
    return [
        sanitize_text(f"Not tested: {', '.join(tests)} ({reason})")
        for reason, tests in tests_by_reason.items()
    ]


def _describe_tests(comparison: BaseComparison, tests: Iterable[str]) -> str:
    """Return what `tests` examine, as in `the counts and the deltas of rpn`."""
    tests = list(dict.fromkeys(tests))
    stage_names = {stage.name for _, report in label_sides(comparison) for stage in report.stages}
    subjects = [_TEST_SUBJECTS.get(t, f"the {t}") for t in tests if t not in stage_names]
    if stage_tests := [test for test in tests if test in stage_names]:
        subjects.append(f"the deltas of {format_series(stage_tests)}")
    return format_series(subjects, len(subjects))


def _is_stated_ratio(before: float, after: float) -> bool:
    return min(before, after) > 0 and max(before / after, after / before) >= _MIN_STATED_RATIO


def _describe_differences(first: BaseReport, second: BaseReport) -> Iterator[str]:
    """Yield the differences in box size and in boxes per image, which need no detector."""
    if not (first.census and second.census):
        return
    old, new = first.census.total, second.census.total
    if old.log_size is None or new.log_size is None:
        return
    before, after = math.exp(old.log_size), math.exp(new.log_size)
    if _is_stated_ratio(before, after):
        yield (
            f"B's boxes are {after / before:.2f}× as large as A's: the geometric mean side is "
            f"{after:.1%} of the image's, against {before:.1%}"
        )
    before, after = old.boxes / first.data.used_images, new.boxes / second.data.used_images
    if _is_stated_ratio(before, after):
        yield f"B has {after:,.1f} boxes per training image, against {before:,.1f} in A"


def _build_difference_verdict(comparison: BaseComparison) -> VerdictView | None:
    """Return what differs most visibly. Without drift, a difference may be sampling noise."""
    if not comparison.drift:
        return None
    sentences = list(_describe_differences(comparison.first, comparison.second))
    if not sentences:
        sentences = [sanitize_text(f"The largest difference, A → B, is in {comparison.drift[0]}")]
    return VerdictView(sentences[0], ". ".join(sentences[1:]), "warning", separator=". ")


def _build_drift_verdict(comparison: BaseComparison) -> VerdictView:
    if comparison.drift:
        tests = (_TESTS_BY_STATISTIC.get(shift.what, shift.stage) for shift in comparison.drift)
        subjects = _describe_tests(comparison, tests)
        return VerdictView(
            "Drift", f"B differs from A beyond sampling noise, in {subjects}", "warning"
        )
    if not comparison.tested:
        return VerdictView("Not tested", "no drift test applies to these two reports", "warning")
    headline = f"No drift in {_describe_tests(comparison, comparison.tested)}"
    if not comparison.untested:
        return VerdictView(headline, tone="good")
    only_estimates = comparison.untested.keys() == set(comparison.estimated_stage_names)
    return VerdictView(
        headline,
        f"{_describe_tests(comparison, comparison.untested)} could not be tested",
        "good" if only_estimates else "neutral",
        separator="; ",
    )


def _build_errors_verdict(comparison: BaseComparison) -> VerdictView | None:
    """Return the verdict on the sides that have annotations, which a recording does not."""
    sides = [(label, report) for label, report in label_sides(comparison) if report.recipe]
    if not sides:
        return None
    if not (failing := [report for _, report in sides if list_data_findings(report)]):
        labels = " or ".join(label for label, _ in sides)
        return VerdictView(f"There are no errors in the data of {labels}", tone="good")
    states = []
    for label, report in sides:
        errors = list_data_findings(report)
        states.append(f"{label} has {format_errors(errors) if errors else 'no errors'}")
    # The command is for the later side, which is the one that will be trained on.
    command = suggest_repair_command(failing[-1])
    return VerdictView("; ".join(states), tone="error", commands=(command,))


def _build_classes_verdict(comparison: BaseComparison) -> VerdictView | None:
    parts = [
        f"{len(names):,} {'class has' if len(names) == 1 else 'classes have'} boxes only in "
        f"{label} ({format_series([sanitize_text(name, 40) for name in names])})"
        for label, names in list_one_sided_classes(comparison)
        if names
    ]
    if renames := comparison.renamed_classes:
        parts.append(f"B renames {format_renames(renames)}")
    return VerdictView(", and ".join(parts), tone="warning") if parts else None


def build_comparison_verdicts(comparison: BaseComparison) -> list[VerdictView]:
    """Return the verdicts on the difference, drift, errors, and the classes of only one side."""
    builders = (
        _build_difference_verdict,
        _build_drift_verdict,
        _build_errors_verdict,
        _build_classes_verdict,
    )
    return list(filter(None, (build(comparison) for build in builders)))


def build_drift_tables(comparison: BaseComparison) -> Iterator[TextTable]:
    """Yield the overall drift, then the largest shift of each group that drifted."""
    groups = comparison.drifted_groups
    shifts_by_title: dict[str, list[Shift]] = {
        "Overall drift": [shift for shift in comparison.drift if not shift.group],
        f"Drift of {format_count(len(groups), 'group')}, largest first": groups,
        "No group has significant drift; these moved most": (
            [] if groups else comparison.movers[:_MAX_MOVERS]
        ),
    }
    for title, shifts in shifts_by_title.items():
        if rows := [
            [
                sanitize_text(cell, 100)
                for cell in (s.group or "all boxes", s.stage, s.what, s.change)
            ]
            for s in shifts
        ]:
            yield TextTable(title, ["group", "test", "statistic", "A → B"], rows, label_count=4)


def build_one_sided_table(comparison: BaseComparison) -> TextTable:
    reports, rows = dict(label_sides(comparison)), []
    for label, names in list_one_sided_classes(comparison):
        census = reports[label].census
        for name in names:
            counts = census.classes.get(name) if census else None
            box_count = format_integer(counts.boxes if counts else None)
            rows.append([sanitize_text(name, 100), label, box_count])
    return TextTable("Classes on one side only", ["class", "only in", "boxes"], rows, label_count=2)


def _build_pair_table(comparison: BaseComparison, first: Stage, second: Stage) -> TextTable:
    before, after = format_statistics(first), format_statistics(second)
    rows = [
        [name, *map(format_transition, zip(before[name], after[name], strict=True))]
        for name in before
    ]
    sources = format_transition(dict.fromkeys([first.source, second.source]))
    positives = format_transition([format_positive_count(first), describe_positives(second)])
    title = f"{first.name} ({sources}), A → B: {positives}"
    if first.coverage and second.coverage:
        thresholds = dict.fromkeys(
            describe_threshold(get_stage_recipe(report, stage))
            for report, stage in ((comparison.first, first), (comparison.second, second))
        )
        recalls = map(format_percent, (first.coverage.threshold, second.coverage.threshold))
        title += f"; anchor recall at {format_transition(thresholds)}: {format_transition(recalls)}"
    return TextTable(title, ["", *DELTA_NAMES], rows)


def build_pair_tables(
    comparison: BaseComparison, include_estimates: bool = True
) -> list[TextTable]:
    """Return one table per stage pair. Estimates are always included if there is nothing else."""
    estimated_names = comparison.estimated_stage_names
    measured = [pair for pair in comparison.pairs if pair[0].name not in estimated_names]
    pairs = comparison.pairs if include_estimates or not measured else measured
    return [_build_pair_table(comparison, *pair) for pair in pairs]
