"""The verdicts and tables of a tuning result."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.recipe.model import RecipeSpec
from deltastats.render.content.commands import FRAMEWORKS_WITHOUT_EXPORT, build_command
from deltastats.render.content.elements import (
    MISSING_VALUE,
    TextTable,
    VerdictView,
    format_integer,
    format_number,
    format_percent,
    format_series,
    format_transition,
)
from deltastats.render.content.stages import describe_threshold
from deltastats.render.content.verdicts import format_errors, suggest_repair_command
from deltastats.report.schema import BaseReport
from deltastats.stats.results import Coverage, GroupBy, Stage
from deltastats.tuning.result import BaseTuning, Cost
from deltastats.utils.text import format_count, format_numbers, sanitize_text

_MAX_WORST_CLASSES = 3
_MIN_CLASS_BOXES = 10
"""A class with fewer held-out boxes is listed after the others, because its recall is noisy."""
_MIN_VARIANT_GAIN = 0.1
"""The verdicts mention a higher-cost option that raises the coverage score by this much."""
_SETTING_NAMES = {
    "finer-level": "levels",
    "larger-input": "input size",
    "more-anchors": "anchors per cell",
}
_COVERAGE_COLUMNS = ["boxes", "anchor recall", "forced", "unmatched"]


def build_input_report(tuning: BaseTuning) -> BaseReport:
    """Return the input of `tuning` as a report, for the functions that describe one."""
    return BaseReport(
        origin=tuning.origin,
        origin_kind=tuning.origin_kind,
        changes=tuning.changes,
        data=tuning.data,
        settings=tuning.settings,
        stages=[tuning.before],
        findings=tuning.errors,
        recipe=tuning.start,
    )


def changes_matching(tuning: BaseTuning) -> bool:
    """Return False if at most the weights change, which leaves every match as it was."""
    return any(d.action == "change" and d.setting != "weights" for d in tuning.decisions)


def describe_thresholds(tuning: BaseTuning) -> tuple[str, str]:
    """Return the positive threshold before and after tuning, such as `IoU 0.5`."""
    name = tuning.before.name
    before, after = tuning.start.stages[name], tuning.recipe.stages[name]
    return describe_threshold(before), describe_threshold(after)


def _score_coverage(coverage: Coverage | None) -> float:
    """Return the anchor recall minus the fraction of unmatched boxes."""
    return coverage.threshold - coverage.unmatched if coverage else 0


def _get_reference_coverage(tuning: BaseTuning) -> Coverage | None:
    """Return the coverage of the tuned anchors at the original thresholds."""
    return tuning.anchors_alone or tuning.after.coverage


def _build_variant_verdict(tuning: BaseTuning) -> VerdictView | None:
    best = max(tuning.ways, key=lambda variant: _score_coverage(variant.coverage), default=None)
    reference = _get_reference_coverage(tuning)
    if not (best and reference):
        return None
    if _score_coverage(best.coverage) - _score_coverage(reference) < _MIN_VARIANT_GAIN:
        return None
    option = f"{best.text} (an estimate)" if best.estimated else f"--{best.name} ({best.text})"
    before, after = map(format_percent, (reference.threshold, best.coverage.threshold))
    evidence = (
        f"{option} takes anchor recall at {describe_thresholds(tuning)[0]} from {before} to "
        f"{after}, with {best.cost.pixels:.1f}× the pixels and {best.cost.anchors:.1f}× the anchors"
    )
    return VerdictView("At a higher cost", evidence, "warning")


def build_tuning_verdicts(tuning: BaseTuning, suggest_export: bool = True) -> Iterator[VerdictView]:
    """Yield the verdicts on errors in the data, on what to change, and on higher-cost options."""
    report = build_input_report(tuning)
    if tuning.errors:
        evidence = f"it has {format_errors(tuning.errors)}"
        yield VerdictView(
            "Fix the data first", evidence, "error", (suggest_repair_command(report),)
        )
    if changed := [d.setting for d in tuning.decisions if d.action == "change"]:
        arguments = [
            "--measured-weights" if d.setting == "weights" else f"--{d.setting}"
            for d in tuning.decisions
            if d.reason == "chosen"
        ]
        if tuning.recipe.framework in FRAMEWORKS_WITHOUT_EXPORT:
            arguments += ["--output", "tuned.toml"]
        else:
            arguments += ["--to", tuning.recipe.framework]
        commands = (build_command("tune", report, *arguments),) if suggest_export else ()
        names = [_SETTING_NAMES.get(setting, setting) for setting in changed]
        yield VerdictView(f"Change the {format_series(names, len(names))}", "", "warning", commands)
    else:
        yield VerdictView("Keep the anchors, thresholds and weights")
    if verdict := _build_variant_verdict(tuning):
        yield verdict


def describe_decisions(tuning: BaseTuning) -> Iterator[str]:
    for decision in tuning.decisions:
        name = _SETTING_NAMES.get(decision.setting, decision.setting).capitalize()
        # For these two reasons, the text starts with the action.
        action = "" if decision.reason in ("chosen", "verdict") else f"{decision.action}; "
        yield sanitize_text(f"{name}: {action}{decision.text}.")


def _format_levels(levels: tuple[tuple[float, ...], ...]) -> str:
    """Format per-level values, giving only the first level if each next one doubles it."""
    is_doubling = len(levels) > 1 and all(
        len(fine) == len(coarse) and np.allclose(np.multiply(fine, 2), coarse, rtol=0.02)
        for fine, coarse in pairwise(levels)
    )
    if is_doubling:
        return f"{format_numbers(levels[0], 4)}, doubling by level"
    return " | ".join(format_numbers(values, 4) for values in levels)


def _format_tunable_settings(recipe: RecipeSpec) -> dict[str, str]:
    anchors, stage_name = recipe.anchors, recipe.anchor_stage
    assert anchors is not None and stage_name is not None
    stage, sizes = recipe.stages[stage_name], anchors.sizes
    if anchors.traits.paired_sizes:
        sizes = ((*(min_size for min_size, _ in sizes), sizes[-1][1]),)
    thresholds = [stage.iou] if stage.background_iou is None else [stage.iou, stage.background_iou]
    return {
        "input": "{}×{}".format(*recipe.resize.size),
        "strides": format_numbers(anchors.strides),
        "sizes": _format_levels(sizes),
        "ratios": _format_levels(anchors.ratios),
        "IoU": " and ".join(f"{threshold:g}" for threshold in thresholds),
        "weights": format_numbers(stage.weights),
    }


def build_settings_table(tuning: BaseTuning) -> TextTable:
    """Return one row per changed setting: its name, and its value before and after."""
    before, after = map(_format_tunable_settings, (tuning.start, tuning.recipe))
    rows = [[name, before[name], after[name]] for name in after if before[name] != after[name]]
    note = "Ratios are height / width. A second IoU is the background threshold."
    return TextTable("Settings", ["setting", "before", "after"], rows, label_count=3, note=note)


def _get_group_coverages(stage: Stage, by: GroupBy) -> dict[str, Coverage]:
    return {group.name: group.coverage for group in stage.groups.get(by, []) if group.coverage}


def _format_fractions(coverage: Coverage | None) -> list[str]:
    """Return the anchor recall, and the forced and unmatched fractions."""
    if not coverage:
        return [MISSING_VALUE] * 3
    return list(map(format_percent, (coverage.threshold, coverage.forced, coverage.unmatched)))


def _build_coverage_row(
    tuning: BaseTuning, name: str, before: Coverage | None, after: Coverage | None
) -> list[str]:
    sides = [before, after] if changes_matching(tuning) else [before]
    cells = map(format_transition, zip(*map(_format_fractions, sides), strict=True))
    return [sanitize_text(name, 60), format_integer(before.boxes if before else None), *cells]


def _describe_recall_thresholds(tuning: BaseTuning) -> str:
    before, after = describe_thresholds(tuning)
    if before == after:
        return f"Anchor recall is at {before}."
    return f"Anchor recall is at {before} before and at {after} after."


def build_class_table(tuning: BaseTuning) -> TextTable:
    """Return the coverage of each class, the worst after tuning first."""
    before, after = (_get_group_coverages(s, "category") for s in (tuning.before, tuning.after))
    names = sorted(
        after, key=lambda name: (after[name].boxes < _MIN_CLASS_BOXES, _score_coverage(after[name]))
    )
    rows = [_build_coverage_row(tuning, name, before.get(name), after[name]) for name in names]
    note = _describe_recall_thresholds(tuning)
    return TextTable("Classes, worst first", ["class", *_COVERAGE_COLUMNS], rows, note=note)


def build_coverage_table(tuning: BaseTuning) -> TextTable:
    """Return the coverage of all boxes, of each size, and of the worst classes."""
    before, after = (_get_group_coverages(s, "size") for s in (tuning.before, tuning.after))
    rows = [_build_coverage_row(tuning, "all", tuning.before.coverage, tuning.after.coverage)]
    rows += [_build_coverage_row(tuning, name, before[name], after.get(name)) for name in before]
    if len(class_rows := build_class_table(tuning).rows) > 1:
        rows += [[f"class {name}", *cells] for name, *cells in class_rows[:_MAX_WORST_CLASSES]]
    noun = "held-out image" if tuning.searched_images else "image"
    notes = [_describe_recall_thresholds(tuning)]
    if tuning.anchors_alone:
        recall = format_percent(tuning.anchors_alone.threshold)
        notes.append(f"At {describe_thresholds(tuning)[0]}, it is {recall} after.")
    if len(class_rows) > _MAX_WORST_CLASSES:
        notes.append("The classes are the worst covered.")
    notes.append("Higher recall is no promise of accuracy.")
    title = f"Coverage on {format_count(tuning.held_out_images, noun)}"
    return TextTable(title, ["", *_COVERAGE_COLUMNS], rows, note=" ".join(notes))


def build_delta_table(tuning: BaseTuning) -> TextTable:
    stages = [tuning.before, tuning.after] if changes_matching(tuning) else [tuning.before]
    rows = []
    for label, stage_values, spec in (
        ("σ", [stage.std for stage in stages], ".3f"),
        ("1/σ", [stage.weights for stage in stages], ".1f"),
    ):
        cells = (
            format_transition(format_number(value, spec) for value in values)
            for values in zip(*stage_values, strict=True)
        )
        rows.append([label, *cells])
    return TextTable(f"Deltas of the {tuning.after.name} stage", ["", *DELTA_NAMES], rows)


def _build_variant_row(name: str, coverage: Coverage | None, cost: Cost) -> list[str]:
    recall, _, unmatched = _format_fractions(coverage)
    return [name, recall, unmatched, f"{cost.pixels:.1f}×", f"{cost.anchors:.1f}×"]


def build_variant_table(tuning: BaseTuning) -> TextTable:
    """Return the coverage and cost of each higher-cost option, at the original thresholds."""
    rows = [_build_variant_row("none of these", _get_reference_coverage(tuning), tuning.cost)]
    notes = []
    for variant in tuning.ways:
        name = f"{variant.text} (estimate)" if variant.estimated else f"--{variant.name}"
        rows.append(_build_variant_row(name, variant.coverage, variant.cost))
        if not variant.estimated:
            notes.append(f"{name} is {variant.text}")
    title = "Higher-cost options"
    if tuning.start.stages[tuning.before.name].matcher == "iou":
        title += f", each with fitted anchors, at {describe_thresholds(tuning)[0]}"
    header = ["", "anchor recall", "unmatched", "pixels", "anchors"]
    return TextTable(title, header, rows, note="; ".join(notes) + "." if notes else "")
