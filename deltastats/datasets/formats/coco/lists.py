"""The `images` and `categories` lists of a COCO file, and the lookup of their entries by id."""

from collections import Counter
from itertools import repeat
from typing import Any, Literal, TypeVar

import numpy as np
from msgspec import UNSET

from deltastats.datasets.dataset import Category, CategoryList, Id, IdIndex, Images, normalize_id
from deltastats.datasets.flags import CocoFlag, CocoKey, FlagMasks, build_flag_masks
from deltastats.datasets.formats.coco.schema import (
    CocoCategory,
    CocoImage,
    Scalar,
    classify_value,
    parse_float,
    parse_float_array,
    read_scalars,
)
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

_Entry = TypeVar("_Entry", CocoImage, CocoCategory)


def filter_entries_with_ids(
    list_key: Literal["images", "categories"], entries: list[Any], entry_type: type[_Entry]
) -> tuple[list[_Entry], Counter[CocoFlag]]:
    """Return the `entries` that are objects with an id, and the flag counts of the list."""
    id_key: CocoKey = "images.id" if list_key == "images" else "categories.id"
    objects = [entry for entry in entries if isinstance(entry, entry_type)]
    ids, flags = read_scalars(id_key, [entry.id for entry in objects], {int})
    flag_counts = Counter(
        {flag: int(mask.sum()) for flag, mask in flags.items() if isinstance(flag, CocoFlag)}
    )
    flag_counts[CocoFlag(list_key, "null-entry")] = len(entries) - len(objects)
    if flags:
        objects = [entry for entry, id_ in zip(objects, ids, strict=True) if id_ is not None]
        if 0 < (text_id_count := flag_counts[CocoFlag(id_key, "text")]) < len(objects):
            flag_counts[CocoFlag(id_key, "mixed")] = text_id_count
    return objects, +flag_counts


def _describe_image(image: CocoImage) -> str:
    name = "no file name" if image.file_name is UNSET else image.file_name
    return f"{name} {parse_float(image.width):g}×{parse_float(image.height):g}"


def _deduplicate_images(entries: list[CocoImage]) -> dict[Any, CocoImage]:
    """Return the entries by normalized id. Entries that share an id must describe one image."""
    by_id: dict[Any, CocoImage] = {entry.id: entry for entry in entries if type(entry.id) is int}
    if len(by_id) == len(entries):
        return by_id
    by_id = {}
    for entry in entries:
        first = by_id.setdefault(normalize_id(entry.id), entry)
        if first is not entry and _describe_image(first) != _describe_image(entry):
            raise InputError(
                f"has two different images with the id {entry.id!r}: {_describe_image(first)} and "
                f"{_describe_image(entry)}; renumber them, or pass the files it was merged from "
                "together"
            )
    return by_id


def read_images(entries: list[CocoImage]) -> Images:
    """Return one image for each distinct id. A size that is not positive and finite becomes 0."""
    by_id = _deduplicate_images(entries)
    images = by_id.values()
    names, flags = read_scalars("images.file_name", [image.file_name for image in images], {str})
    widths, width_flags = read_scalars("images.size", [image.width for image in images])
    heights, height_flags = read_scalars("images.size", [image.height for image in images])
    for flag, mask in (*width_flags.items(), *height_flags.items()):
        flags[flag] = mask | flags.get(flag, False)
    sizes = np.array([parse_float_array(widths), parse_float_array(heights)])
    if (zero_mask := np.logical_or(*(sizes < 1))).any():
        flags[CocoFlag("images.size", "zero")] = zero_mask
    return Images(
        ids=list(by_id),
        names=[None if name is None else str(name) for name in names],
        sizes=np.where(((sizes >= 1) & np.isfinite(sizes)).all(axis=0), np.rint(sizes), 0),
        source_indices=np.zeros(len(by_id), np.int32),
        flags=flags,
    )


class ReferenceResolver:
    """Resolves the values of an annotation key, such as `image_id`, to indices into a list.

    Args:
        key: The annotation key that holds the references.
        written_ids: The id of each list entry, as written in the file.
        normalized_ids: The distinct normalized ids, into which the resolved indices point.
    """

    def __init__(self, key: CocoKey, written_ids: list[Scalar], normalized_ids: list[Id]) -> None:
        self._key = key
        self._id_index = IdIndex(normalized_ids)
        self.exact_indices = {id_: self._id_index[id_] for id_ in written_ids}

    def resolve_ids(self, values: list[Any]) -> tuple[Array, list[Scalar], FlagMasks]:
        """Return the index of each value (-1 if unlisted), the values as scalars, and flags.

        A value that matches only after normalization, such as "7" for 7, is flagged as a
        mismatch, because pycocotools does not find it.
        """
        count = len(values)
        try:
            indices = np.fromiter(map(self.exact_indices.__getitem__, values), np.intp, count)
        except (KeyError, TypeError):
            values, flags = read_scalars(self._key, values)
        else:
            return indices, values, {}
        indices = self._id_index.find_indices(values)
        exact_indices = np.fromiter(map(self.exact_indices.get, values, repeat(-1)), np.intp, count)
        flags.pop(CocoFlag(self._key, "text"), None)
        if (mismatch_mask := indices != exact_indices).any():
            flags[CocoFlag(self._key, "mismatch")] = mismatch_mask
        return indices, values, flags


def _flag_text_category_ids(ids: list[Scalar]) -> FlagMasks:
    """Flag the ids that are strings, which break data loaders that use the id as the label."""
    text_indices = [index for index, id_ in enumerate(ids) if isinstance(id_, str)]
    word_indices = [index for index in text_indices if np.isnan(parse_float(ids[index]))]
    occurrences = [(index, CocoFlag("category_id", "text")) for index in text_indices]
    occurrences += [(index, CocoFlag("category_id", "word")) for index in word_indices]
    return build_flag_masks(len(ids), occurrences)


class CategoryResolver:
    """The categories of a file, extended by each unlisted id that an annotation uses."""

    def __init__(self, entries: list[CocoCategory]) -> None:
        by_id: dict[Any, Category] = {}
        names = []
        for entry in entries:
            id_ = normalize_id(entry.id)
            names.append(str(id_ if entry.name is None or entry.name is UNSET else entry.name))
            by_id.setdefault(id_, Category(id_, names[-1], True))
        written_ids = [entry.id for entry in entries]
        self._resolver = ReferenceResolver("category_id", written_ids, list(by_id))
        order = [self._resolver.exact_indices[id_] for id_ in written_ids]
        self.category_list = CategoryList(list(by_id.values()), order, names)
        self.flag_counts = Counter(
            CocoFlag("categories.name", classify_value(entry.name))
            for entry in entries
            if not isinstance(entry.name, str)
        )
        self._has_text_ids = any(isinstance(id_, str) for id_ in written_ids)
        self._unlisted_indices: dict[Id | None, int] = {}

    def _add_unlisted_category(self, id_: Id | None) -> int:
        """Return the index of the category for the unlisted `id_`, adding it on first use."""
        categories, order, _ = self.category_list
        if id_ not in self._unlisted_indices:
            self._unlisted_indices[id_] = len(categories)
            name = "no category" if id_ is None else f"category {id_}"
            # If the file has no `categories` list, no id counts as missing from it.
            categories.append(Category(id_, name, not order))
        return self._unlisted_indices[id_]

    def resolve_ids(self, values: list[Any]) -> tuple[Array, FlagMasks]:
        """Return the index of each `category_id` into `category_list.categories`, and flags."""
        indices, ids, flags = self._resolver.resolve_ids(values)
        if self._has_text_ids or flags or not self.category_list.order:
            flags |= _flag_text_category_ids(ids)
        for index in np.flatnonzero(indices < 0).tolist():
            indices[index] = self._add_unlisted_category(normalize_id(ids[index]))
        return indices, flags
