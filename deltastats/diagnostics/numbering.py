"""Detection of references that use another numbering than the list that they refer to."""

from collections.abc import Collection
from typing import Literal

import numpy as np

from deltastats.datasets.dataset import Category, Id
from deltastats.utils.ragged import Array


def explain_unlisted_ids(
    key: Literal["category_id", "image_id"],
    used_ids: Collection[Id | None],
    listed_ids: Collection[Id | None],
) -> str | None:
    """Describe a numbering under which every reference would be valid, or return None.

    Under such a numbering the references that happen to be listed point to the wrong entry too,
    so dropping only the unlisted ones would hide the error.

    Args:
        key: The name of the reference.
        used_ids: The distinct values of `key` in the annotations; at least one is unlisted.
        listed_ids: The distinct ids of the referenced list.
    """
    integer_ids = [used_id for used_id in used_ids if isinstance(used_id, int)]
    if not integer_ids or len(integer_ids) < len(used_ids):
        return None
    listed_set, listed_count = set(listed_ids), len(listed_ids)
    for offset in (1, -1):
        if all(used_id + offset in listed_set for used_id in integer_ids):
            return f"Every {key} would be listed with {offset:+} added, so all may be off by one."
    lowest_id, highest_id = min(integer_ids), max(integer_ids)
    if any(base <= lowest_id and highest_id < base + listed_count for base in (0, 1)):
        return (
            f"Every {key} is in [{lowest_id}, {highest_id}] and the list has {listed_count:,} "
            "entries, so they may be contiguous indices into the list, not its ids."
        )
    # Images without annotations are common, so for images this count is no evidence.
    unlisted_count = len(set(used_ids) - listed_set)
    if key == "category_id" and 2 <= unlisted_count <= len(listed_set - set(used_ids)):
        return (
            f"{unlisted_count:,} values of {key} are not listed and at least as many categories "
            "are unused, so the labels may follow another numbering."
        )
    return None


def explain_unlisted_categories(categories: list[Category], category_indices: Array) -> str | None:
    """Apply `explain_unlisted_ids` to the annotations' `category_indices` into `categories`."""
    used_ids = {categories[index].id for index in np.unique(category_indices).tolist()}
    listed_ids = [category.id for category in categories if category.is_listed]
    return explain_unlisted_ids("category_id", used_ids - {None}, listed_ids)
