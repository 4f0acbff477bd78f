"""`compare` and `check`, and their result classes."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from deltastats.api.anchor_advice import revise_anchor_advice
from deltastats.api.display import join_lines, save_plot
from deltastats.api.measure import GroundTruth
from deltastats.api.options import (
    DETECTOR_OPTION_NAMES,
    MeasureKeywords,
    MeasureOptions,
    document_options,
    parse_options,
)
from deltastats.api.sides import (
    MeasuredSide,
    ReportOrData,
    Side,
    find_baseline_images,
    format_side_names,
    measure_side,
    open_side,
    reject_same_label_files,
    resolve_options,
    share_image_directory,
)
from deltastats.api.splits import SplitRequest, describe_split, measure_splits, parse_split_requests
from deltastats.report import check as checking
from deltastats.report import compare as comparing
from deltastats.report.check import CheckRules
from deltastats.report.compare import DEFAULT_LIMITS
from deltastats.stats.drift import Limits
from deltastats.stats.pairing.change_records import MAX_LISTED_CHANGES
from deltastats.stats.results import GroupBy
from deltastats.utils.errors import InputError
from deltastats.utils.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from typing_extensions import Unpack


@dataclass(repr=False)
class Comparison(comparing.BaseComparison):
    """The drift tests and the annotation changes between two datasets or reports."""

    input_paths: Sequence[PathLike] = field(default=(), compare=False)
    """The files that were read for either side."""

    def __str__(self) -> str:
        from deltastats.render.terminal import render_comparison_lines

        return join_lines(render_comparison_lines(self))

    def plot(self, path: PathLike | None = None, *, force: bool = False) -> "Figure":
        """Draw overlaid histograms. `path` and `force` are as for `Report.plot`."""
        from deltastats.render.plot import plot_comparison

        return save_plot(plot_comparison(self), path, self.input_paths, force)


@dataclass(repr=False)
class CheckResult(checking.BaseCheckResult):
    """The pass or fail of a check, with a method for each output format."""

    input_paths: Sequence[PathLike] = field(default=(), compare=False)
    """The files that were read for the data and the baseline."""

    def __str__(self) -> str:
        from deltastats.render.terminal import render_check_lines

        return join_lines(render_check_lines(self))

    def to_markdown(self, by: GroupBy | None = None) -> str:
        """Return a Markdown summary; `by` adds a table by category, size or level."""
        from deltastats.render.markdown import render_check_markdown

        return render_check_markdown(self, by)

    def to_junit(self) -> str:
        """Return JUnit XML with one test case for each of `cases`."""
        from deltastats.render.junit import render_junit_xml

        return render_junit_xml(self)

    def to_github(self) -> str:
        """Return GitHub Actions workflow commands for the failures and the new warnings."""
        from deltastats.render.github import render_github_annotations

        return render_github_annotations(self, Path(os.environ.get("GITHUB_WORKSPACE", ".")))

    def to_csv(self, by: GroupBy | None = None) -> str:
        """Return the report's CSV table, with the result on every row."""
        from deltastats.render.csv import render_check_csv

        return render_check_csv(self, by)

    def to_html(self) -> str:
        """Return a self-contained page."""
        from deltastats.render.html import render_check_page

        return render_check_page(self)

    def plot(self, path: PathLike | None = None, *, force: bool = False) -> "Figure":
        """Draw the report's figure with the result. `path` and `force` are as for `Report.plot`."""
        from deltastats.render.plot import plot_check

        return save_plot(plot_check(self), path, self.input_paths, force)


def measure_comparison_sides(sides: Sequence[Side], options: MeasureOptions) -> list[MeasuredSide]:
    if options.proposals or options.checkpoint:
        subject = "proposals belong" if options.proposals else "a checkpoint belongs"
        raise InputError(f"{subject} to one side; compute each with --json and compare those")
    options = resolve_options(sides, options, ("preset", "config"))
    return [measure_side(side, other, options) for side, other in (sides, sides[::-1])]


def compare_sides(
    sides: Sequence[MeasuredSide],
    limits: Limits,
    max_listed_changes: int | None,
    is_baseline: bool = False,
) -> Comparison:
    first, second = sides
    # Comparing a path with itself is explicit, but a baseline must be another version.
    if is_baseline or first.side.path != second.side.path:
        reject_same_label_files(first, second)
    paired = None
    if first.run and second.run:
        paired = comparing.pair_annotations(first.run, second.run, max_listed_changes)
    base = comparing.compare_reports(
        first.report, second.report, limits, format_side_names(sides), paired, is_baseline
    )
    return Comparison(**vars(base), input_paths=first.input_paths + second.input_paths)


def measure_check_sides(
    current: Side, baseline: Side | None, options: MeasureOptions
) -> tuple[MeasuredSide, MeasuredSide | None]:
    """Return (current, baseline), measured with the same recipe."""
    sides = [baseline, current] if baseline else [current]
    options = resolve_options(sides, options, DETECTOR_OPTION_NAMES)
    measured = measure_side(current, baseline, options)
    if measured.run:
        revise_anchor_advice(measured.report, measured.run)
    if not baseline:
        return measured, None
    # Proposals were generated for the current images, so they do not apply to the baseline.
    images = find_baseline_images(baseline, current, options.images)
    return measured, measure_side(
        baseline, current, replace(options.without_roi_inputs(), images=images)
    )


def check_sides(
    current: MeasuredSide,
    baseline: MeasuredSide | None = None,
    rules: CheckRules | None = None,
    limits: Limits = DEFAULT_LIMITS,
    max_listed_changes: int | None = MAX_LISTED_CHANGES,
    split_requests: Sequence[SplitRequest] = (),
) -> CheckResult:
    comparison = None
    if baseline:
        checking.require_same_settings(baseline.report, current.report)
        comparison = compare_sides(
            [baseline, current], limits, max_listed_changes, is_baseline=True
        )
    has_shared_images = bool(baseline and share_image_directory(baseline, current))
    base = checking.check_report(
        current.report, rules or CheckRules(), comparison, current.run, has_shared_images
    )
    input_paths = list((comparison or current).input_paths)
    for name, sides in measure_splits(split_requests, current, baseline, limits).items():
        base.add_split(name, split := check_sides(*sides, rules, limits))
        base.notes.append(describe_split(name, sides[0], current))
        if baseline and not split.comparison:
            base.notes.append(f"The baseline has no split {name}, so its findings count as new.")
        base.notes += [note for note in split.notes if note not in base.notes]
        input_paths += split.input_paths
    return CheckResult(**vars(base), input_paths=input_paths)


@document_options
def compare(
    first: ReportOrData,
    second: ReportOrData,
    limits: Limits = DEFAULT_LIMITS,
    *,
    changes: int | None = MAX_LISTED_CHANGES,
    **keywords: "Unpack[MeasureKeywords]",
) -> Comparison:
    """Test two datasets for drift and, if both are annotations, pair their boxes.

    Annotations compared with a report are measured with the report's recipe, unless `preset` or
    `config` is given. `proposals` and `checkpoint` are not supported.

    Args:
        first: A report, the path of a report, or any `ground_truth` that `compute` accepts.
        second: The same for the other side.
        limits: The smallest change of each statistic that counts as drift.
        changes: The maximum number of changed boxes to list, or None for all.

    Returns:
        The shifts that were found, the tests that ran, and the changed boxes.
    """
    options = parse_options(keywords)
    sides = measure_comparison_sides([open_side(first), open_side(second)], options)
    return compare_sides(sides, limits, changes)


@document_options
def check(
    report: ReportOrData,
    baseline: ReportOrData | None = None,
    *,
    val: GroundTruth | Sequence[GroundTruth] | None = None,
    val_images: PathLike | Sequence[PathLike] | None = None,
    tolerance: float | None = None,
    accept: Collection[str] = (),
    fail_on: Collection[str] = (),
    limits: Limits = DEFAULT_LIMITS,
    changes: int | None = MAX_LISTED_CHANGES,
    **keywords: "Unpack[MeasureKeywords]",
) -> CheckResult:
    """Check a dataset for annotation errors, badly scaled weights and drift.

    Annotations checked against a report are measured with the report's recipe, unless a keyword
    selects or changes the detector.

    Args:
        report: A report, the path of a report, or any `ground_truth` that `compute` accepts.
        baseline: The same for an earlier version. With it, only new errors and drift fail.
        val: A validation split, or a list of them. Each is annotations, or the name of a split of
            `report`. It is checked too, and tested for leaks and class conflicts.
        val_images: The image directory of each `val`; default `images`.
        tolerance: The factor by which weight × σ may differ from 1; default each stage's own.
        accept: Codes of error findings that do not fail the check.
        fail_on: Codes of other findings that do.
        limits: The smallest change of each statistic that counts as drift.
        changes: The maximum number of changed boxes to list, or None for all.

    Returns:
        The result, with `passed`, `failures` and `warnings`.
    """
    accept, fail_on = ([codes] if isinstance(codes, str) else codes for codes in (accept, fail_on))
    rules, options = CheckRules(tolerance, accept, fail_on), parse_options(keywords)
    split_requests = parse_split_requests(val, val_images)
    baseline_side = None if baseline is None else open_side(baseline)
    sides = measure_check_sides(open_side(report), baseline_side, options)
    return check_sides(*sides, rules, limits, changes, split_requests)
