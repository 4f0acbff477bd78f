"""The sentences and tables on the boxes that changed between two versions of the annotations."""

from collections.abc import Iterator

from deltastats.render.content.elements import (
    MISSING_VALUE,
    TextTable,
    format_integer,
    format_transition,
)
from deltastats.stats.pairing.change_records import MAX_LISTED_CHANGES, ChangedBox, Pairing
from deltastats.utils.text import (
    format_count,
    format_numbers,
    format_truncated_list,
    sanitize_id,
    sanitize_text,
)

_MAX_IMAGE_NAMES = 3
_MAX_STATUS_CHANGES = 8


def describe_box_changes(pairing: Pairing) -> Iterator[str]:
    """Yield the counts of changed images and boxes, and of their changes of anchor status."""
    for verb, count, names in (
        ("added", pairing.images_added, pairing.added_images),
        ("removed", pairing.images_removed, pairing.removed_images),
        ("renamed", pairing.images_renamed, [*map(" → ".join, pairing.renamed_images.items())]),
    ):
        if count:
            # `names` holds only the first images, so it cannot give the number that is omitted.
            listed = ", ".join(sanitize_text(name, 120) for name in names[:_MAX_IMAGE_NAMES])
            ending = ", …" if count > _MAX_IMAGE_NAMES else "."
            yield f"{format_count(count, 'image')} {verb}: {listed}{ending}"
    if pairing.images_rescaled:
        yield (
            f"{format_count(pairing.images_rescaled, 'image')} resized; boxes are compared to "
            "scale."
        )
    if not pairing.changed:
        yield "No box changed."
        return
    yield (
        f"Boxes: {pairing.added:,} added, {pairing.removed:,} removed, {pairing.moved:,} moved, "
        f"{pairing.relabelled:,} relabelled, {pairing.unchanged:,} unchanged."
    )
    transitions = [
        f"{change.boxes:,} {change.before or 'added'} → {change.after or 'removed'}"
        for change in pairing.statuses
    ]
    listed = format_truncated_list(transitions, _MAX_STATUS_CHANGES)
    yield f"Their anchor status, worst first: {listed}."


def build_class_changes_table(pairing: Pairing) -> TextTable:
    rows = [
        [
            sanitize_text(changes.name, 100),
            *map(format_integer, (changes.added, changes.removed, changes.moved)),
            *map(format_integer, (changes.relabelled, changes.relabelled_to)),
        ]
        for changes in pairing.classes
    ]
    header = ["class", "added", "removed", "moved", "relabelled", "relabelled to"]
    return TextTable("Changes by class", header, rows)


def _build_box_row(change: ChangedBox) -> list[str]:
    sides, latest = (change.before, change.after), change.latest
    classes = (sanitize_text(box.category, 60) for box in sides if box)
    bboxes = (format_numbers(box.bbox, 6) if box else MISSING_VALUE for box in sides)
    statuses = (status or MISSING_VALUE for status in (change.status_before, change.status_after))
    return [
        change.change,
        sanitize_id(latest.annotation_id),
        sanitize_text(latest.file_name or latest.image_id, 80),
        format_transition(dict.fromkeys(classes)),
        format_transition(dict.fromkeys(bboxes)),
        format_transition(statuses),
    ]


def build_box_changes_table(pairing: Pairing, max_rows: int = MAX_LISTED_CHANGES) -> TextTable:
    """Return the first `max_rows` changed boxes. The title gives the total if any is omitted."""
    rows = list(map(_build_box_row, pairing.boxes[:max_rows]))
    title = "Changed boxes, worst first"
    if len(rows) < pairing.changed:
        title += f": {len(rows):,} of {pairing.changed:,} (--changes lists all)"
    header = ["change", "annotation", "image", "class", "x,y,w,h", "anchor status"]
    return TextTable(title, header, rows, label_count=len(header))
