"""Descriptions of findings and drift, shared by the cases of a check and by the renderers."""

from deltastats.diagnostics.finding import Finding
from deltastats.report.compare import BaseComparison
from deltastats.report.schema import BaseReport
from deltastats.stats.drift.shift import Shift, select_largest_per_group
from deltastats.stats.results import ListedBox, Stage
from deltastats.utils.text import (
    format_count,
    format_numbers,
    format_truncated_list,
    sanitize_id,
    sanitize_text,
)

JSON_REPORT_SUFFIX = ", all in the JSON report"
"""Ends the line that counts the annotations or images beyond the examples."""
_MAX_EXAMPLES = 3
_MAX_SHIFTS = 6
_MAX_NAMES = 12


def format_finding_message(finding: Finding) -> str:
    """Return the message of `finding`, after its annotation count if it lists annotations."""
    prefix = f"{format_count(finding.count, 'annotation')}: " if finding.annotation_ids else ""
    return prefix + sanitize_text(finding.message)


def format_fix_line(finding: Finding) -> str:
    """Return `Fix: …`, or an empty string if `finding` has no fix."""
    return f"Fix: {finding.fix}" if finding.fix else ""


def list_finding_locations(finding: Finding, report: BaseReport) -> list[str]:
    """Return the stage of `finding`, and its file unless that is the only file of `report`."""
    locations = [finding.stage, None if report.data.files == [finding.file] else finding.file]
    return [sanitize_text(location, 200) for location in locations if location]


def format_finding_title(finding: Finding, report: BaseReport) -> str:
    message = format_finding_message(finding)
    locations = ", ".join(list_finding_locations(finding, report))
    return f"{message} ({locations})" if locations else message


def _describe_omitted(count: int) -> list[str]:
    return [f"and {count:,} more{JSON_REPORT_SUFFIX}"] if count > 0 else []


def list_id_examples(finding: Finding) -> list[str]:
    """Return one line for each of the first annotations or images of `finding`."""
    lines = []
    for index, image_id in enumerate(finding.image_ids[:_MAX_EXAMPLES]):
        line = f"image {sanitize_text(image_id, 40)}"
        for annotation_id in finding.annotation_ids[index : index + 1]:
            line = f"annotation {sanitize_id(annotation_id)}, {line}"
        for file_name in filter(None, finding.file_names[index : index + 1]):
            line += f" ({sanitize_text(file_name, 120)})"
        lines.append(line)
    return lines + _describe_omitted(len(finding.image_ids) - len(lines))


def describe_box(box: ListedBox) -> str:
    suffix = f" ({sanitize_text(box.file_name, 120)})" if box.file_name else ""
    return (
        f"annotation {sanitize_id(box.annotation_id)}, image "
        f"{sanitize_text(box.image_id, 40)}{suffix}: {sanitize_text(box.category, 60)} at "
        f"{format_numbers(box.bbox, 6)}"
    )


def list_box_examples(finding: Finding) -> list[str]:
    """Like `list_id_examples`, with each class and box if `finding` stores them."""
    if not finding.boxes:
        return list_id_examples(finding)
    lines = list(map(describe_box, finding.boxes[:_MAX_EXAMPLES]))
    return lines + _describe_omitted(finding.count - len(lines))


def describe_drift(drift: list[Shift], movers: list[Shift]) -> list[str]:
    """Return lines for the overall drift, the drifted groups, then the largest other `movers`."""
    overall = [shift for shift in drift if not shift.group]
    by_group = select_largest_per_group(drift)
    lines = [str(shift) for shift in overall[:_MAX_SHIFTS]]
    if len(overall) > _MAX_SHIFTS:
        lines.append(f"and {len(overall) - _MAX_SHIFTS} more")
    lines += [str(shift) for shift in by_group[:_MAX_SHIFTS]]
    if omitted_groups := [str(shift.group) for shift in by_group[_MAX_SHIFTS:]]:
        lines.append(f"also drifted: {format_truncated_list(omitted_groups, _MAX_NAMES)}")
    drifted_groups = {shift.group for shift in by_group}
    others = [shift for shift in movers if shift.group not in drifted_groups]
    lines += [f"moved most: {shift}" for shift in others[: max(_MAX_EXAMPLES - len(by_group), 0)]]
    return [sanitize_text(line) for line in lines]


def format_renames(renames: dict[str, str]) -> str:
    """Format {old name: new name} as a truncated list of `old → new`."""
    items = [f"{sanitize_text(old, 60)} → {sanitize_text(new, 60)}" for old, new in renames.items()]
    return format_truncated_list(items, _MAX_NAMES, max_length=125)


def describe_untested_classes(comparison: BaseComparison) -> list[str]:
    """Return one line for each reason that a class could not be tested for drift."""
    first_name, second_name = comparison.names
    classes_by_reason = {
        f"Classes only in {first_name}": comparison.only_first,
        f"Classes only in {second_name}": comparison.only_second,
        "Too rare for a per-class test": comparison.rare_classes,
    }
    return [
        sanitize_text(f"{reason}: {format_truncated_list(names, _MAX_NAMES)}.")
        for reason, names in classes_by_reason.items()
        if names
    ]


def format_stage_label(stage: Stage) -> str:
    """Return the name and source of `stage`, as in `roi (estimated)`."""
    return f"{stage.name} ({stage.source})"
