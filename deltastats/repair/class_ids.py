"""Assign category ids to converted labels, so that all splits of a source agree."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from deltastats.datasets.dataset import Category, Dataset, normalize_id
from deltastats.datasets.formats.splits import ALL_SPLITS, parse_split_kind
from deltastats.datasets.sources import Source, read_dataset
from deltastats.repair.changes import ChangeLog
from deltastats.utils.errors import InputError
from deltastats.utils.text import format_truncated_list

_WORD = re.compile("[a-zA-Z]+")
_PLACEHOLDER_IMAGE_SIZE = (1000, 1000)
"""Lets a split be read without its images. Only its class names are used."""


def _mask_split_words(name: str) -> str:
    """Replace the words that name a split: `train_labels.csv` → `/_labels.csv`."""
    return _WORD.sub(lambda match: "/" if parse_split_kind(match[0]) else match[0], name)


def find_sibling_splits(path: Path) -> list[Path]:
    """Return the paths that differ from `path` only in the split that it or its parent names.

    Examples: `data/valid` for `data/train`, and `test/labels.csv` for `train/labels.csv`.
    """
    for split_path in (path, path.parent):
        if not parse_split_kind(split_path.name):
            continue
        try:
            siblings = sorted(set(split_path.parent.iterdir()) - {split_path})
        except OSError:
            return []
        pattern, remainder = _mask_split_words(split_path.name), path.relative_to(split_path)
        candidates = (p / remainder for p in siblings if _mask_split_words(p.name) == pattern)
        return list(filter(os.path.exists, candidates))
    return []


def _read_other_splits(dataset: Dataset, source: Source, log: ChangeLog) -> Iterator[Dataset]:
    """Yield the other splits of `source`. One that cannot be read is reported in a note."""
    source_info = dataset.source_infos[0]
    options = replace(dataset.options, images=None, image_size=_PLACEHOLDER_IMAGE_SIZE)
    sibling_paths = find_sibling_splits(source_info.path) if source_info.path else []
    requests: list[tuple[Source, str | None]] = [(path, None) for path in sibling_paths]
    if source_info.split not in (None, ALL_SPLITS):
        requests.append((source, ALL_SPLITS))
    for other_source, split in requests:
        try:
            other = read_dataset([other_source], replace(options, split=split))
        except InputError as error:
            log.add_note(f"Category ids may differ in another split, which was not read: {error}")
            continue
        if set(other.formats) == set(dataset.formats):
            yield other


def collect_categories(dataset: Dataset, source: Source, log: ChangeLog) -> list[Category]:
    """Return the listed categories of every split of `source`, from which `dataset` was read.

    YOLO's class n has the id n + 1. A table's class id column is kept, and other integer classes
    are their own ids. Otherwise classes are numbered from 1 in the order of their names.
    """
    categories = [category for category in dataset.categories if category.is_listed]
    is_yolo = dataset.formats == ["yolo"]
    if is_yolo and dataset.source_infos[0].has_class_names:
        return categories
    own_names = {category.name for category in categories}
    for other in _read_other_splits(dataset, source, log):
        categories += [category for category in other.categories if category.is_listed]
    if is_yolo:
        by_id = {category.id: category for category in reversed(categories)}
        return sorted(by_id.values(), key=lambda category: int(category.id or 0))
    names = sorted({category.name for category in categories})
    if added_names := [name for name in names if name not in own_names]:
        log.add_note(
            "To keep category ids equal across splits, the copy also lists the classes that only "
            f"other splits use: {format_truncated_list(added_names)}."
        )
    if dataset.source_infos[0].has_class_ids:
        distinct = sorted(set(categories), key=lambda category: int(category.id or 0))
        if not len(distinct) == len(names) == len({category.id for category in distinct}):
            raise InputError(
                f"{dataset.source_names[0]}: its class ids disagree with those of another split; "
                "correct them, or pass --column class_id= to number the classes by name"
            )
        return distinct
    id_by_name = {name: number for name in names if isinstance(number := normalize_id(name), int)}
    if len(set(id_by_name.values())) == len(names):
        ordered_names = sorted(names, key=id_by_name.__getitem__)
        return [Category(id_by_name[name], name, True) for name in ordered_names]
    log.add_note(
        "Classes are numbered in the order of their names. An unrelated source gets the same ids "
        "only if it has the same classes."
    )
    return [Category(new_id, name, True) for new_id, name in enumerate(names, start=1)]
