"""The advice of a finding, and the tables of the annotations and images that findings list."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import Literal, get_args

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.finding import MAX_LISTED_BOXES, Finding, Severity
from deltastats.diagnostics.loaders.image_files import WRONG_SIZE
from deltastats.diagnostics.loaders.profiles import get_loader_profile
from deltastats.matching.run import Run
from deltastats.render.content.elements import MISSING_VALUE, TextTable, format_number
from deltastats.report.descriptions import format_fix_line
from deltastats.stats.results import ListedBox
from deltastats.stats.rows import list_boxes
from deltastats.utils.text import format_count, sanitize_id, sanitize_text

MAX_TABLE_ROWS = 1000
"""The maximum number of rows of a table. More would make a page slow to open and to filter."""


@dataclass(frozen=True)
class EntryGroup:
    """The entries of one finding that have the same status. An entry is an annotation or image."""

    finding: Finding
    indices: Sequence[int]
    """Indices into the lists of `finding`."""
    status: Literal["new", "known"] | None = None
    """None if there is no baseline."""

    @property
    def priority(self) -> tuple[bool, int]:
        """A sort key: new before known, and then by severity."""
        return self.status == "known", get_args(Severity).index(self.finding.severity)


def format_advice(finding: Finding) -> str:
    """Return the cause, effect and fix of `finding` as one paragraph."""
    return sanitize_text(
        " ".join(filter(None, [finding.cause, finding.effect, format_fix_line(finding)]))
    )


def format_image_name(box: ListedBox) -> str:
    return sanitize_text(box.file_name or f"image {box.image_id}", 200)


def _iterate_entry_keys(finding: Finding) -> Iterator[tuple[object, ...]]:
    for entry in zip_longest(finding.image_ids, finding.annotation_ids, finding.keys):
        yield finding.code, finding.stage, finding.file, *entry


def group_entries(
    findings: Iterable[Finding], new_findings: Iterable[Finding] | None = None
) -> list[EntryGroup]:
    """Return the entries of those `findings` that list any, in the order of `priority`.

    Args:
        findings: The findings to list.
        new_findings: The same findings, restricted to their new entries; None without a baseline.
    """
    new_keys = Counter(key for f in new_findings or () for key in _iterate_entry_keys(f))
    groups = []
    for finding in findings:
        all_indices = range(len(finding.image_ids))
        if new_findings is None:
            groups.append(EntryGroup(finding, all_indices))
            continue
        new_indices: list[int] = []
        known_indices: list[int] = []
        for index, key in zip(all_indices, _iterate_entry_keys(finding), strict=False):
            (new_indices if new_keys[key] > 0 else known_indices).append(index)
            new_keys[key] -= 1
        groups.append(EntryGroup(finding, new_indices, "new"))
        groups.append(EntryGroup(finding, known_indices, "known"))
    return sorted((group for group in groups if group.indices), key=lambda group: group.priority)


def _compute_row_quota(groups: Sequence[EntryGroup], remaining_rows: int) -> int:
    """Return the largest per-group row limit that keeps `groups` within `remaining_rows`."""
    lengths = sorted(len(group.indices) for group in groups)
    for index, length in enumerate(lengths):
        if length > (quota := remaining_rows // (len(lengths) - index)):
            return quota
        remaining_rows -= length
    return MAX_TABLE_ROWS


def _truncate_groups(groups: Sequence[EntryGroup]) -> list[EntryGroup]:
    """Keep MAX_TABLE_ROWS entries by priority, divided evenly among groups of equal priority."""
    truncated: list[EntryGroup] = []
    for _, members in groupby(groups, lambda group: group.priority):
        tier = list(members)
        quota = _compute_row_quota(tier, MAX_TABLE_ROWS - _count_entries(truncated))
        truncated += [EntryGroup(g.finding, g.indices[:quota], g.status) for g in tier]
        if any(len(group.indices) > quota for group in tier):
            break
    return truncated


def _count_entries(groups: Iterable[EntryGroup]) -> int:
    return sum(len(group.indices) for group in groups)


def _get_image_label(finding: Finding, index: int) -> str:
    name = finding.file_names[index] if index < len(finding.file_names) else None
    return sanitize_text(name or f"image {finding.image_ids[index]}", 200)


def _format_group_cells(group: EntryGroup, groups: Sequence[EntryGroup]) -> dict[str, str]:
    """Return the cells that all rows of `group` share, by column."""
    finding = group.finding
    cells = {"finding": sanitize_text(finding.code, 80)}
    if group.status:
        cells["status"] = group.status
    cells["severity"] = finding.severity
    if len({other.finding.file for other in groups}) > 1:
        cells["file"] = sanitize_text(finding.file or MISSING_VALUE, 200)
    return cells


def _describe_row_limit(groups: Sequence[EntryGroup], row_count: int, remedy: str) -> list[str]:
    if (total := _count_entries(groups)) == row_count:
        return []
    order = "new ones first, then errors first" if groups[0].status else "errors first"
    return [
        f"A table holds at most {MAX_TABLE_ROWS:,} rows, {order}. This is {row_count:,} of "
        f"{format_count(total, 'row')}; {remedy}."
    ]


def _list_group_boxes(group: EntryGroup, dataset: Dataset | None) -> Sequence[ListedBox | None]:
    """Return each entry's box; None if neither the finding nor `dataset` has it."""
    finding = group.finding
    if dataset and len(finding.annotation_indices):
        return list_boxes(dataset, finding.annotation_indices[list(group.indices)])
    return [finding.boxes[i] if i < len(finding.boxes) else None for i in group.indices]


def build_box_table(groups: Sequence[EntryGroup], dataset: Dataset | None) -> TextTable | None:
    """Return one row per finding and annotation, so one with two findings has two rows."""
    if not (groups := [group for group in groups if group.finding.annotation_ids]):
        return None
    rows, has_unstored_boxes = [], False
    for group in _truncate_groups(groups):
        finding, cells = group.finding, _format_group_cells(group, groups)
        for index, box in zip(group.indices, _list_group_boxes(group, dataset), strict=True):
            has_unstored_boxes |= box is None and index >= MAX_LISTED_BOXES
            rows.append(
                [
                    format_image_name(box) if box else _get_image_label(finding, index),
                    *cells.values(),
                    sanitize_id(finding.annotation_ids[index], 80),
                    sanitize_text(box.category, 80) if box else MISSING_VALUE,
                    *(format_number(value, ".10g") for value in (box.bbox if box else [None] * 4)),
                ]
            )
    notes = ["Boxes are x, y, width and height, in original image pixels."]
    if has_unstored_boxes:
        notes.append(f"A report stores only ids after a finding's first {MAX_LISTED_BOXES} boxes.")
    notes += _describe_row_limit(groups, len(rows), "--boxes boxes.csv writes every annotation")
    labels = ["image", *cells, "annotation", "class"]
    header = [*labels, "x", "y", "w", "h"]
    return TextTable("Boxes with findings", header, rows, len(labels), " ".join(notes))


def _format_image_sizes(run: Run) -> dict[tuple[object, object], list[str]]:
    """Return the stated and the decoded size of each readable image, by (file, image id)."""
    images = run.dataset.images
    applies_exif = get_loader_profile(run.recipe).applies_exif
    if (decoded_sizes := images.displayed_sizes if applies_exif else images.stored_sizes) is None:
        return {}
    return {
        (run.dataset.source_names[source_index], image_id): [
            f"{width:.0f}×{height:.0f}" for width, height in sizes
        ]
        for source_index, image_id, *sizes in zip(
            images.source_indices, images.ids, images.sizes.T, decoded_sizes.T, strict=True
        )
        if all(width > 0 for width, _ in sizes)
    }


def build_image_table(groups: Sequence[EntryGroup], run: Run | None) -> TextTable | None:
    """Return one row per finding and image. It has both sizes if an image has the wrong one."""
    if not (groups := [group for group in groups if not group.finding.annotation_ids]):
        return None
    has_wrong_size = any(group.finding.code == WRONG_SIZE.code for group in groups)
    sizes = _format_image_sizes(run) if run and has_wrong_size else {}
    size_columns, rows = ["stated size", "actual size"] if sizes else [], []
    for group in _truncate_groups(groups):
        finding, cells = group.finding, _format_group_cells(group, groups)
        for index in group.indices:
            image_id = finding.image_ids[index]
            rows.append(
                [
                    _get_image_label(finding, index),
                    *cells.values(),
                    *sizes.get((finding.file, image_id), [MISSING_VALUE] * len(size_columns)),
                    sanitize_text(image_id, 80),
                ]
            )
    note = " ".join(_describe_row_limit(groups, len(rows), "--json report.json writes all"))
    header = ["image", *cells, *size_columns, "image id"]
    return TextTable("Images with findings", header, rows, len(header), note)
