"""Compare two reports, and test them for drift."""

from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from deltastats.matching.run import Run
from deltastats.recipe.tables import diff_recipes
from deltastats.report.migrations import derive_v1_census, is_v1_recipe_key
from deltastats.report.relation import (
    have_similar_image_sizes,
    infer_renamed_classes,
    rename_classes,
    share_boxes,
    share_images,
)
from deltastats.report.schema import BaseReport, encode_json
from deltastats.stats.census import BoxCounts, Census
from deltastats.stats.drift.changes import (
    CHANGES_TEST,
    LABELS_TEST,
    detect_changes,
    detect_label_changes,
)
from deltastats.stats.drift.counts import (
    COUNTS_TEST,
    SIZES_TEST,
    CensusSample,
    detect_count_drift,
    detect_size_drift,
)
from deltastats.stats.drift.paired import PAIRED_TEST, compute_paired_sums, detect_paired_drift
from deltastats.stats.drift.shift import (
    MIN_EFFECTIVE_IMAGES,
    Limits,
    Shift,
    select_largest_per_group,
    sort_by_magnitude,
)
from deltastats.stats.drift.stages import detect_stage_drift, pair_stages
from deltastats.stats.pairing.alignment import AlignedDatasets, align_datasets
from deltastats.stats.pairing.change_records import Pairing
from deltastats.stats.pairing.changes import build_pairing
from deltastats.stats.results import GroupBy, Stage
from deltastats.utils.errors import InputError
from deltastats.utils.text import format_count

COMPARISON_VERSION = 1
DEFAULT_LIMITS = Limits()
CLASS_COUNTS_TEST = "class counts"
_KEYS_WITHOUT_EFFECT_ON_TARGETS = (
    "name",
    "version",
    "assumptions",
    "tolerance",
    "background_iou",
    "loss_weight",
    "neck",
    "checkpoint_type",
)
_FIELDS_NOT_IN_JSON = ("first", "second", "pairs", "datasets")
_UNRELATED_REASON = "the two sides are separate datasets, with almost nothing in common"
_DEFAULT_EFFECTIVE_FRACTION = 0.5
"""Effective images per image, assumed if a report stores no count. It is about that of COCO."""


class PairedAnnotations(NamedTuple):
    """Two versions of the annotations, aligned, with the runs that selected their boxes."""

    datasets: AlignedDatasets
    before: Run
    after: Run
    max_changes: int | None
    """Maximum number of changed boxes to list, or None for all."""


@dataclass(repr=False)
class BaseComparison:
    """The result of the drift tests between two reports, called its sides."""

    first: BaseReport
    second: BaseReport
    names: tuple[str, str]
    """The display names of the two sides; never equal."""
    pairs: list[tuple[Stage, Stage]]
    differences: list[str]
    """The recipe keys and settings that differ, as `key: first → second`."""
    drift: list[Shift] = field(default_factory=list)
    """The shifts that are statistically significant and exceed their limit, largest first."""
    movers: list[Shift] = field(default_factory=list)
    """If there is drift, the largest shift of each category or size, largest first."""
    tested: list[str] = field(default_factory=list)
    """The tests that ran: a stage's name on the first side, or another value of `Shift.stage`."""
    untested: dict[str, str] = field(default_factory=dict)
    """The reason for each test that could not run."""
    only_first: list[str] = field(default_factory=list)
    """The classes that have training boxes only on the first side."""
    only_second: list[str] = field(default_factory=list)
    rare_classes: list[str] = field(default_factory=list)
    """The classes on both sides that have too few images for a per-class test."""
    pairing: Pairing | None = None
    """Set if both sides were annotations, unless they are separate datasets."""
    datasets: AlignedDatasets | None = field(default=None, compare=False)
    """Set with `pairing`: the annotations of both sides."""
    renamed_classes: dict[str, str] = field(default_factory=dict)
    """The new name of each renamed class, under which it is tested, by its old name."""

    def __repr__(self) -> str:
        return (
            f"<Comparison: {format_count(len(self.drift), 'shift')}, {len(self.untested)} untested>"
        )

    @property
    def drifted_groups(self) -> list[Shift]:
        """The largest shift of every category or size that has significant drift."""
        return select_largest_per_group(self.drift)

    @property
    def estimated_stage_names(self) -> list[str]:
        """The stages that are estimated on both sides, which are never tested."""
        return [a.name for a, b in self.pairs if a.source == b.source == "estimated"]

    def to_json(self) -> str:
        def summarize_stage(stage: Stage) -> dict[str, object]:
            keys = ("name", "source", "positives", "mean", "std", "weights", "coverage")
            return {key: getattr(stage, key) for key in keys}

        keys = [f.name for f in fields(BaseComparison) if f.name not in _FIELDS_NOT_IN_JSON]
        content: dict[str, object] = {"comparison_version": COMPARISON_VERSION}
        content |= {key: getattr(self, key) for key in keys}
        content["settings"] = [self.first.settings, self.second.settings]
        content["stages"] = [
            {"a": summarize_stage(a), "b": summarize_stage(b)} for a, b in self.pairs
        ]
        return encode_json(content)


def list_setting_differences(first: BaseReport, second: BaseReport) -> list[str]:
    """Return `key: first → second` lines. Keys that a version 1 report lacks are ignored."""
    if not (first.recipe and second.recipe):
        return ["one is a recording, which has no recipe"] if first.recipe or second.recipe else []
    key_filter = is_v1_recipe_key if 1 in (first.schema_version, second.schema_version) else None
    lines = diff_recipes(first.recipe, second.recipe, _KEYS_WITHOUT_EFFECT_ON_TARGETS, key_filter)
    for key in ("augment", "sampling"):
        before, after = getattr(first.settings, key), getattr(second.settings, key)
        if before != after:
            lines.append(f"{key}: {before} → {after}")
    if lines and first.recipe.name != second.recipe.name:
        lines.insert(0, f"recipe: {first.recipe.name} → {second.recipe.name}")
    return lines


def _record_test(
    comparison: BaseComparison, test: str, drift: list[Shift], image_count: float
) -> None:
    """Record `test` as tested, or as untested if it had too few images and found no drift."""
    comparison.drift += drift
    if drift or image_count >= MIN_EFFECTIVE_IMAGES:
        comparison.tested.append(test)
    else:
        actual = format_count(int(image_count), "effective image")
        comparison.untested[test] = (
            f"one side has {actual}, and the test needs {MIN_EFFECTIVE_IMAGES}"
        )


def _test_stages(comparison: BaseComparison, limits: Limits) -> None:
    measured = [(a, b) for a, b in comparison.pairs if "estimated" not in (a.source, b.source)]
    # The size groups are in original pixels, so resizing the images changes their members.
    by_size = have_similar_image_sizes(comparison.first, comparison.second)
    groupings: tuple[GroupBy, ...] = ("category", "size") if by_size else ("category",)
    drift, comparison.movers = detect_stage_drift(measured, limits, groupings)
    for a, b in comparison.pairs:
        if "estimated" not in (a.source, b.source):
            stage_shifts = [shift for shift in drift if shift.stage == a.name]
            _record_test(
                comparison, a.name, stage_shifts, min(a.effective_images, b.effective_images)
            )
        else:
            is_one_sided = a.source != b.source
            comparison.untested[a.name] = "estimated on one side" if is_one_sided else "estimated"
    for index, side in enumerate((comparison.first, comparison.second)):
        shared_names = {pair[index].name for pair in comparison.pairs}
        for stage in side.stages:
            if stage.name not in shared_names:
                comparison.untested[stage.name] = f"only {comparison.names[index]} has this stage"


def _get_comparable_counts(comparison: BaseComparison) -> tuple[Census, Census] | None:
    """Return comparable box counts of both sides, derived from the coverage for version 1."""
    first, second = comparison.first, comparison.second
    if first.census and second.census:
        return first.census, second.census
    before, after = map(derive_v1_census, comparison.pairs[0])
    return (before, after) if before and after else None


def _estimate_total_counts(report: BaseReport) -> Census:
    effective_images = report.data.used_images * _DEFAULT_EFFECTIVE_FRACTION
    total = BoxCounts(boxes=report.data.used_boxes or 0, effective_images=effective_images)
    return Census(total=total, classes={})


def _test_box_counts(comparison: BaseComparison, limits: Limits, is_related: bool) -> None:
    """Test the counts, if the sides are versions of one dataset, and the box sizes."""
    sides = comparison.first, comparison.second
    if any(side.data.used_boxes is None for side in sides):
        comparison.untested[COUNTS_TEST] = "a recording counts training steps, not a dataset"
        return
    censuses = _get_comparable_counts(comparison)
    before, after = censuses or map(_estimate_total_counts, sides)
    populations = (
        CensusSample(census, side.data.images, side.data.used_images)
        for census, side in zip((before, after), sides, strict=True)
    )
    drift = detect_count_drift(next(populations), next(populations), limits) if is_related else None
    _record_optional_test(comparison, COUNTS_TEST, drift, _UNRELATED_REASON)
    if not censuses:
        reason = "a version 1 report holds them only where an anchor stage saw boxes"
        comparison.untested |= {CLASS_COUNTS_TEST: reason, SIZES_TEST: reason}
    elif not all(stage.coverage for stage in comparison.pairs[0]):
        images = min(before.total.effective_images, after.total.effective_images)
        _record_test(comparison, SIZES_TEST, detect_size_drift(before, after, limits), images)
    comparison.only_first = [name for name in before.classes if name not in after.classes]
    comparison.only_second = [name for name in after.classes if name not in before.classes]
    comparison.rare_classes = [
        name
        for name, old in before.classes.items()
        if (new := after.classes.get(name))
        and min(old.effective_images, new.effective_images) < MIN_EFFECTIVE_IMAGES
    ]


def _record_optional_test(
    comparison: BaseComparison, test: str, drift: list[Shift] | None, reason: str
) -> None:
    """Record `test` as tested, or as untested for `reason` if `drift` is None."""
    if drift is None:
        comparison.untested[test] = reason
    else:
        comparison.drift += drift
        comparison.tested.append(test)


def _test_annotations(
    comparison: BaseComparison, paired: PairedAnnotations, limits: Limits
) -> None:
    datasets, before, after, max_changes = paired
    comparison.datasets = datasets
    comparison.pairing = build_pairing(datasets, before, after, max_changes)
    cells = compute_paired_sums(
        datasets, *(np.flatnonzero(run.selection.kept_mask) for run in (before, after))
    )
    reason = "the two sides share too few images"
    _record_optional_test(comparison, PAIRED_TEST, detect_paired_drift(cells, limits), reason)
    changes = detect_changes(datasets, before.selection.kept_mask, limits)
    _record_optional_test(comparison, CHANGES_TEST, changes, reason)


def _test_labels(comparison: BaseComparison, limits: Limits) -> None:
    before, after = comparison.first.data, comparison.second.data
    if set(before.formats) == set(after.formats) and before.labels.keys() & after.labels.keys():
        comparison.drift += detect_label_changes(before.labels, after.labels, limits)
        comparison.tested.append(LABELS_TEST)


def pair_annotations(before: Run, after: Run, max_changes: int | None) -> PairedAnnotations:
    """Align the annotations of two runs, of which up to `max_changes` changed ones are listed."""
    return PairedAnnotations(
        align_datasets(before.dataset, after.dataset), before, after, max_changes
    )


def get_source_name(report: BaseReport) -> str:
    """Return the file names of `report`, or its origin if it is a recording."""
    return ", ".join(report.data.files) or report.origin


def _make_no_common_stage_error(first: BaseReport, second: BaseReport) -> InputError:
    a, b = (
        f"{side.recipe.name if side.recipe else side.origin} "
        f"({', '.join(stage.name for stage in side.stages)})"
        for side in (first, second)
    )
    return InputError(
        f"one side was measured with {a} and the other with {b}, so they have no stage in common; "
        "measure both with the same preset or config"
    )


def compare_reports(
    first: BaseReport,
    second: BaseReport,
    limits: Limits = DEFAULT_LIMITS,
    names: tuple[str, str] | None = None,
    paired: PairedAnnotations | None = None,
    is_baseline: bool = False,
) -> BaseComparison:
    """Run every drift test that the two reports have the data for.

    Args:
        first: The earlier report.
        second: The later report.
        limits: The smallest changes that count as drift.
        names: Display names of the two sides; by default their file names.
        paired: The result of `pair_annotations`, if both sides were annotations.
        is_baseline: True if `first` is known to be an earlier version of `second`. Otherwise, sides
            that share almost no images get no count test and no list of changes.

    Raises:
        InputError: The reports have no stage in common.
    """
    pairs = pair_stages(first.stages, second.stages)
    if not pairs:
        raise _make_no_common_stage_error(first, second)
    a, b = names or (get_source_name(first), get_source_name(second))
    names = (a, b) if a != b else (f"{a} (earlier)", f"{b} (later)")
    renames = paired.datasets.renamed_classes if paired else infer_renamed_classes(first, second)
    # The tests see the first side under the second side's class names.
    renamed = rename_classes(first, renames)
    differences = list_setting_differences(first, second)
    comparison = BaseComparison(
        renamed, second, names, pair_stages(renamed.stages, second.stages), differences
    )
    is_related = is_baseline or (
        share_images(paired.datasets) if paired else share_boxes(first, second)
    )
    _test_box_counts(comparison, limits, is_related)
    if paired and is_related:
        _test_annotations(comparison, paired, limits)
    _test_labels(comparison, limits)
    _test_stages(comparison, limits)
    drift = sort_by_magnitude(comparison.drift)
    return replace(
        comparison,
        first=first,
        pairs=pairs,
        drift=drift,
        movers=select_largest_per_group(comparison.movers + drift),
        renamed_classes=renames,
    )
