"""Assignment of unique integer ids."""

from collections.abc import Sequence
from typing import Any

from deltastats.datasets.dataset import normalize_id
from deltastats.repair.coco_document import CocoEntry

# Longer digit strings overflow the 64-bit tensors in which data loaders store ids.
_MAX_DIGITS = 18


def _parse_integer_id(value: Any) -> int | None:
    """Return the integer that `value` represents, leading zeros allowed, or None."""
    normalized = normalize_id(value)
    if isinstance(normalized, str):
        is_integer = normalized.isdecimal() and len(normalized) <= _MAX_DIGITS
        return int(normalized) if is_integer else None
    return normalized


def assign_integer_ids(raw_ids: Sequence[Any]) -> list[int]:
    """Return one unique integer for each id. Non-numeric, absent and repeated ids get new ones."""
    if set(map(type, raw_ids)) == {int} and len(set(raw_ids)) == len(raw_ids):
        return list(raw_ids)
    parsed_ids = list(map(_parse_integer_id, raw_ids))
    highest_id = max((parsed for parsed in parsed_ids if parsed is not None), default=0)
    assigned_ids: dict[int, None] = {}
    for new_id in parsed_ids:
        if new_id is None or new_id in assigned_ids:
            new_id = highest_id = max(highest_id, 0) + 1
        assigned_ids[new_id] = None
    return list(assigned_ids)


def repair_id(entry: CocoEntry, new_id: int) -> None:
    """Set the entry's id. A non-numeric id is kept as `original_id`, as other files may use it."""
    old_id = entry["id"]
    if not isinstance(old_id, int | float | str):
        entry.set_value("id", new_id, "id added")
    elif (parsed_id := _parse_integer_id(old_id)) == new_id:
        entry.set_integer("id", new_id, "id written as an integer")
    elif parsed_id is None and "original_id" not in entry.values:
        entry.set_value("id", new_id, "non-integer id replaced")
        entry.set_value("original_id", old_id, "old id kept as original_id")
    else:
        entry.set_value("id", new_id, "renumbered")
