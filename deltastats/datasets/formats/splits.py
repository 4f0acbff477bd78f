"""Select one split of a dataset, from names such as train2017, valid or obj_test_data."""

import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from deltastats.datasets.accounting import SkipRule
from deltastats.datasets.formats.file_index import (
    FileIndex,
    find_common_directory,
    get_directory,
    make_relative_names,
    read_bytes,
)
from deltastats.utils.errors import InputError
from deltastats.utils.text import decode_text, sanitize_text

ALL_SPLITS = "all"
UNASSIGNED_SPLIT = "unassigned"
"""The label files that are outside every split directory, in a source that has such directories."""
KIND_BY_SPLIT_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}


class SplitFiles(NamedTuple):
    """The files of the selected split."""

    name: str | None
    """None if the source has no splits."""
    split_names: list[str]
    """All splits of the source."""
    label_paths: list[str]
    image_paths: list[str]
    """The images that may belong to the label files."""


@lru_cache(maxsize=1024)
def parse_split_kind(name: str) -> str | None:
    """Return "train", "val", "test" or "trainval" from the last such word in `name`, or None."""
    kinds = map(KIND_BY_SPLIT_WORD.get, reversed(re.findall("[a-z]+", name.lower())))
    return next(filter(None, kinds), None)


def list_split_synonyms(word: str) -> list[str]:
    """Return the other words for the same split: val, validate and validation for "valid"."""
    kind = KIND_BY_SPLIT_WORD.get(word)
    return [
        other for other in KIND_BY_SPLIT_WORD if other != word and parse_split_kind(other) == kind
    ]


def select_splits(names: Collection[str], requested: str | None) -> list[str]:
    """Return those of `names` that `requested` selects: by default train, or the only split."""
    if requested == ALL_SPLITS and requested not in names:
        return list(names)
    for query in [requested] if requested else ["train", "trainval"]:
        exact_matches = [name for name in names if name.lower() == query.lower()]
        # "val" also matches "valid" and "val2017"; "val2014" matches only itself.
        kind = KIND_BY_SPLIT_WORD.get(query.lower())
        matches = exact_matches or [
            name for name in names if kind and parse_split_kind(name) == kind
        ]
        if len(matches) == 1:
            return matches
        if matches:
            raise InputError(f"has several {query} splits; {_format_split_hint(matches)}")
    if not requested and len(names) == 1:
        return list(names)
    name = sanitize_text(requested or "training")
    raise InputError(f"has no {name} split; {_format_split_hint(names)}")


def _format_split_hint(names: Collection[str]) -> str:
    return f"pass --split with one of: {sanitize_text(', '.join([*names, ALL_SPLITS]), 300)}"


def reject_split_option(requested: str | None) -> None:
    """Raise InputError if a split is `requested` from a source that has none."""
    if requested not in (None, ALL_SPLITS):
        raise InputError(f"has no splits, got --split {sanitize_text(requested)}; omit --split")


def read_split_list(path: str) -> dict[str, int]:
    """Return the distinct entries of a list file, with forward slashes, and their line numbers."""
    try:
        text = decode_text(read_bytes(path))
    except InputError as error:
        raise InputError(f"the split list {sanitize_text(Path(path).name)} {error}") from None
    line_numbers: dict[str, int] = {}
    for line_number, line in enumerate(text.splitlines(), start=1):
        if entry := line.strip().replace("\\", "/"):
            line_numbers.setdefault(entry, line_number)
    return line_numbers


def _find_directory_splits(
    root: Path, label_paths: list[str], image_paths: list[str]
) -> dict[str, str | None]:
    """Map each directory of the files to the outermost component that names a split, or None.

    The outermost counts because `val/train` holds a class named train. A component that all label
    files share, as in `training/train` and `training/val`, counts only if there is no other.
    """
    depth = len(root.parts)
    label_directories = set(map(get_directory, label_paths))
    directories = label_directories | set(map(get_directory, image_paths))
    for ignored in (Path(find_common_directory(label_paths)).parts[depth:], ()):
        splits = {}
        for directory in directories:
            names = (name for name in Path(directory).parts[depth:] if name not in ignored)
            splits[directory] = next(filter(parse_split_kind, names), None)
        if any(splits[directory] for directory in label_directories):
            break
    return splits


def select_split_by_directory(
    root: Path,
    label_paths: list[str],
    image_paths: list[str],
    requested: str | None,
    file_index: FileIndex,
) -> SplitFiles:
    """Select among the splits that directories under `root` name, such as train/labels."""
    directory_splits = _find_directory_splits(root, label_paths, image_paths)
    labels_by_split: dict[str, list[str]] = {}
    for path in label_paths:
        split = directory_splits[get_directory(path)] or UNASSIGNED_SPLIT
        labels_by_split.setdefault(split, []).append(path)
    names = list(labels_by_split)
    if names == [UNASSIGNED_SPLIT]:
        reject_split_option(requested)
        return SplitFiles(None, [], label_paths, image_paths)
    if requested == ALL_SPLITS:
        return SplitFiles(requested, names, label_paths, image_paths)
    if UNASSIGNED_SPLIT in names and not requested:
        named_split = next(name for name in names if name != UNASSIGNED_SPLIT)
        examples = [labels_by_split[name][0] for name in (named_split, UNASSIGNED_SPLIT)]
        inside, outside = map(sanitize_text, make_relative_names(examples, root))
        raise InputError(
            f"has label files both in split directories ({inside}) and outside them ({outside}), "
            f"so it may be one dataset or several splits; {_format_split_hint(names)}"
        )
    [selected] = select_splits(names, requested)

    def may_be_in_selected_split(image_path: str) -> bool:
        split = directory_splits[get_directory(image_path)]
        if split is None or split in labels_by_split:
            return split in (None, selected)
        return parse_split_kind(split) == parse_split_kind(
            selected
        )  # train_images beside train_labels

    for name, paths in labels_by_split.items():
        if name != selected:
            rule = SkipRule.NO_SPLIT if name == UNASSIGNED_SPLIT else SkipRule.OTHER_SPLIT
            file_index.skip(paths, rule)
    candidates = list(filter(may_be_in_selected_split, image_paths))
    return SplitFiles(selected, names, labels_by_split[selected], candidates)
