"""Describe what was measured, what was left out, and under which settings."""

from collections.abc import Iterator
from itertools import zip_longest

from deltastats.datasets.accounting import SkipRule
from deltastats.recipe.origin import OriginKind
from deltastats.report.schema import BaseReport, ItemTotals
from deltastats.utils.text import format_count, format_truncated_list, sanitize_text

_MAX_DROPPED_CLASSES = 3
"""Classes listed per rule without --verbose."""


def format_source(report: BaseReport) -> str:
    """Return the file names of `report` with their splits, or the origin of a recording."""
    files = zip_longest(report.data.files, report.data.splits)
    names = ", ".join(f"{name} ({split})" if split else name for name, split in files if name)
    return sanitize_text(names or report.origin, 200)


def _format_used_count(used: int, total: int | None, noun: str) -> str:
    """Return `48 of 50 images`, or `50 images` if all are used."""
    return (
        f"{used:,} of {format_count(total, noun)}"
        if total and total > used
        else format_count(used, noun)
    )


def format_data_size(report: BaseReport) -> str:
    data = report.data
    parts = [_format_used_count(data.used_images, data.images, "image")]
    if data.used_boxes is not None:
        parts.append(_format_used_count(data.used_boxes, data.annotations, "box"))
    return ", ".join(parts)


def describe_source(report: BaseReport) -> str:
    return f"{format_source(report)}: {format_data_size(report)}"


def _describe_detector(report: BaseReport) -> str:
    if not report.recipe:
        return report.origin
    name, origin = report.recipe.name, report.origin
    if report.get_origin_kind() is OriginKind.DEFAULT_PRESET:
        parts = [f"{name}, only the default; set --preset or --config"]
    else:
        # A recipe without a name of its own is named after its file, as is its origin.
        parts = [f"{origin.removesuffix(f' {name}')} {name}"]
    if not report.settings.augment:
        parts.append("not augmented")
    if not report.settings.sampling:
        parts.append("no sampling")
    return f"Detector: {'; '.join(parts)}"


def describe_run_settings(report: BaseReport) -> list[str]:
    """Return one line for each setting that affected the numbers. Every output shows these."""
    settings, lines = report.settings, [_describe_detector(report)]
    if sample := report.data.checkpoint:
        lines.append(f"Checkpoint: {sample.file}, run on {format_count(sample.images, 'image')}")
    if report.changes:
        lines.append(f"Changed: {'; '.join(report.changes)}")
    if settings.project:
        lines.append(f"Settings from {settings.project}")
    if settings.box_format != "xywh":
        lines.append(f"Boxes read as {settings.box_format}")
    if report.recipe:
        lines += [f"Assumed: {assumption}" for assumption in report.recipe.assumptions]
    return [sanitize_text(line) for line in lines]


def describe_context(report: BaseReport) -> list[str]:
    """Return the line on the data, followed by the lines on the settings."""
    return [describe_source(report), *describe_run_settings(report)]


def describe_dropped_boxes(report: BaseReport, all_classes: bool = False) -> Iterator[str]:
    """Yield one line per rule that excludes boxes from training, with counts by class."""
    for rule, class_counts in report.data.dropped.items():
        entries = [f"{sanitize_text(name, 40)} {count:,}" for name, count in class_counts.items()]
        max_count = len(entries) if all_classes else _MAX_DROPPED_CLASSES
        listed = format_truncated_list(entries, max_count)
        if len(entries) > max_count:
            listed += " classes, which --verbose lists"
        total = format_count(sum(class_counts.values()), "box")
        yield f"{total} left out ({sanitize_text(rule, 40)}): {listed}"


def _format_totals(totals: ItemTotals, noun: str) -> str:
    # A report from a later release may name a rule that this one lacks.
    descriptions = {rule.value: rule.description for rule in SkipRule}
    parts = [f"{totals.read:,} read"]
    if totals.reported:
        parts.append(f"{totals.reported:,} reported")
    parts += [f"{count:,} {descriptions.get(rule, rule)}" for rule, count in totals.skipped.items()]
    return f"{format_count(totals.total, noun)} ({', '.join(parts)})"


def describe_input_totals(report: BaseReport) -> Iterator[str]:
    """Yield one line per source: its files and rows, as read, reported or skipped by a rule."""
    for name, totals in zip(report.data.files, report.data.totals or [], strict=False):
        files, rows = _format_totals(totals.files, "file"), _format_totals(totals.rows, "row")
        yield sanitize_text(f"Input {name}: {files}; {rows}")
