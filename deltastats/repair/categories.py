"""Repairs to the `categories` list."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from deltastats.datasets.dataset import Category, Dataset
from deltastats.repair.changes import ChangeLog
from deltastats.repair.coco_document import CocoEntry, JsonText, iter_unique_entries
from deltastats.repair.ids import assign_integer_ids, repair_id
from deltastats.utils.ragged import Array

_BACKGROUND_NAMES = ("background", "_background_", "__background__")


class RepairedCategories(NamedTuple):
    entries: list[JsonText]
    new_ids: list[int]
    """The new id of each element of `Dataset.categories`."""


def _find_placeholders(entries: list[tuple[int, CocoEntry]], used_indices: set[int]) -> set[int]:
    """Return the indices of unused categories that represent the background or the whole dataset.

    Other unused categories stay, because another split may use them.
    """
    child_counts = Counter(str(entry["supercategory"]) for _, entry in entries)
    placeholder_indices = set()
    for index, entry in entries:
        name, parent = str(entry["name"]), str(entry["supercategory"])
        is_parent = parent != name and name in child_counts
        is_only_root = parent == "none" and child_counts[parent] == 1 and entry["id"] == 0
        if is_parent or is_only_root or name.lower() in _BACKGROUND_NAMES:
            placeholder_indices.add(index)
    return placeholder_indices - used_indices


def _assign_category_ids(
    categories: list[Category], removed_indices: set[int], renumber: bool
) -> list[int]:
    """Return the new ids. Their order is unchanged, because Detectron2 derives labels from it."""
    # Non-numeric ids are numbered in sorted order, listed categories first.
    order = sorted(
        range(len(categories)),
        key=lambda index: (not categories[index].is_listed, str(categories[index].id)),
    )
    integer_ids = assign_integer_ids([categories[index].id for index in order])
    id_by_index = dict(zip(order, integer_ids, strict=True))
    if renumber:
        remaining = (i for i in order if i not in removed_indices and categories[i].is_listed)
        for new_id, index in enumerate(sorted(remaining, key=id_by_index.__getitem__), start=1):
            id_by_index[index] = new_id
    return [id_by_index[index] for index in range(len(categories))]


def repair_categories(
    raw_entries: list[Raw], dataset: Dataset, kept_mask: Array, renumber: bool, log: ChangeLog
) -> RepairedCategories:
    """Repair the list. `kept_mask` (N,) selects the annotations that the copy will contain."""
    categories = dataset.categories
    used_indices = set(np.unique(dataset.annotations.category_indices[kept_mask]).tolist())
    used_indices = {index for index in used_indices if categories[index].id is not None}
    category_list = dataset.source_infos[0].category_list
    if not (category_list and category_list.order):
        created = ({"id": categories[index].id} for index in sorted(used_indices))
        raw_entries = [*raw_entries, *(Raw(msgspec.json.encode(entry)) for entry in created)]
    if renumber and not all(categories[index].is_listed for index in used_indices):
        log.add_note("--renumber-labels was not applied, because a category_id is not listed.")
        renumber = False
    old_ids = [category.id for category in categories]
    entries = list(iter_unique_entries(raw_entries, "category", old_ids, "name", log))
    unlisted_indices = set(range(len(categories))) - {index for index, _ in entries}
    placeholder_indices = _find_placeholders(entries, used_indices) if renumber else set()
    new_ids = _assign_category_ids(categories, placeholder_indices | unlisted_indices, renumber)
    repaired_entries = []
    for index, entry in entries:
        if index in placeholder_indices:
            entry.log_drop("an unused placeholder")
            continue
        if not isinstance(name := entry["name"], str):
            name = name[0] if isinstance(name, list) and len(name) == 1 else name
            name = entry.log_id if name is None else name
            entry.set_value("name", str(name), "name written as a string")
        repair_id(entry, new_ids[index])
        repaired_entries.append(entry.to_json())
    return RepairedCategories(repaired_entries, new_ids)
