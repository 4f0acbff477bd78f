"""Detection of a class whose name is probably a misspelling of a more frequent class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.diagnostics.formatting import format_quoted_names
from deltastats.diagnostics.loaders.label_formats import LabelLoader, get_label_loader
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.text import format_truncated_list

SIMILAR_CLASS = FindingType(
    "similar-class",
    "error",
    "",
    "The name was typed by hand, or files with different spellings were merged.",
    "Rename the class, if both names mean the same objects.",
    "The data loader trains it as a class of its own, drops its boxes, or raises.",
)
FINDING_TYPES = (SIMILAR_CLASS,)

_MIN_VARIANT_LENGTH = 3
"""In shorter names, such as letters or chess pieces, case is often significant."""
_MIN_ONE_EDIT_LENGTH = 4
_TWO_EDIT_LENGTHS = range(8, 25)
_MAX_NAME_LENGTH = 100
_MAX_TYPO_BOX_COUNT = 10
_MIN_TYPO_COUNT_RATIO = 5
"""The minimum ratio of a class's box count to that of its misspelling."""


def normalize_class_name(name: str) -> str:
    """Return `name` without case and word separators. A hyphen must join letters: B- is not B."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"\s|(?<=[^\W\d])[_-](?=[^\W\d])", "", folded)


def _build_deletion_keys(name: str) -> set[str]:
    """Return `name` with up to one character deleted, or two if it is long.

    Names that differ by so many edits share a key, so no pair of names needs to be compared.
    Each key includes the digits of `name`, because `class1` is no misspelling of `class2`.
    """
    keys = {name}
    has_one_edit = _MIN_ONE_EDIT_LENGTH <= len(name) <= _MAX_NAME_LENGTH
    for _ in range(has_one_edit + (len(name) in _TWO_EDIT_LENGTHS)):
        keys |= {key[:index] + key[index + 1 :] for key in keys for index in range(len(key))}
    digits = "".join(filter(str.isdigit, name))
    return {f"{digits} {key}" for key in keys}


def _find_variants(box_counts: Counter[str]) -> dict[str, str]:
    """Map each name to the most frequent name that differs only in case or spacing."""
    name_by_key: dict[str, str] = {}
    variants = {}
    for name, _ in box_counts.most_common():
        key = normalize_class_name(name)
        if len(key) >= _MIN_VARIANT_LENGTH and name_by_key.setdefault(key, name) != name:
            variants[name] = name_by_key[key]
    return variants


def _find_typos(box_counts: Counter[str], candidates: list[str]) -> dict[str, str]:
    """Map each rare name of `candidates` to a far more frequent name within one or two edits."""
    rare_names = [
        name
        for name in candidates
        if box_counts[name] <= _MAX_TYPO_BOX_COUNT and len(name) >= _MIN_VARIANT_LENGTH
    ]
    name_by_key: dict[str, str] = {}
    for name, count in box_counts.most_common() if rare_names else ():
        if count >= _MIN_TYPO_COUNT_RATIO:
            for key in _build_deletion_keys(normalize_class_name(name)):
                name_by_key.setdefault(key, name)
    typos = {}
    for name in rare_names:
        keys = name_by_key.keys() & _build_deletion_keys(normalize_class_name(name))
        count, common_name = max(
            ((box_counts[name_by_key[key]], name_by_key[key]) for key in keys), default=(0, "")
        )
        if count >= _MIN_TYPO_COUNT_RATIO * box_counts[name]:
            typos[name] = common_name
    return typos


def _describe_pairs(common_names: Mapping[str, str], box_counts: Counter[str]) -> str:
    pairs = [
        f"{format_quoted_names([name])} ({box_counts[name]:,}) resembles "
        f"{format_quoted_names([common])} ({box_counts[common]:,})"
        for name, common in common_names.items()
    ]
    return format_truncated_list(pairs, separator="; ")


def diagnose_similar_classes(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    """Report the boxes of classes that resemble a more frequent class.

    A difference in case or spacing is an error. A difference of one or two characters is a
    warning, since `bear` and `pear` are two classes. A name in `loader.classes` is intended.
    """
    categories, category_indices = dataset.categories, dataset.annotations.category_indices
    category_counts = np.bincount(category_indices, minlength=len(categories)).tolist()
    box_counts: Counter[str] = Counter()
    for category, count in zip(categories, category_counts, strict=True):
        if category.is_listed and count:
            box_counts[category.name] += count
    intended_names = set(recipe.loader.classes)
    variants = {a: b for a, b in _find_variants(box_counts).items() if a not in intended_names}
    candidates = [n for n in box_counts if n not in intended_names and n not in variants]
    typos = _find_typos(box_counts, candidates)
    if set(dataset.formats) == {"voc"} and get_label_loader(recipe) & LabelLoader.RCNN:
        # These data loaders convert names to lower case.
        variants = {a: b for a, b in variants.items() if a.lower() != b.lower()}
    for severity, common_names in (("error", variants), ("warning", typos)):
        if common_names:
            name_mask = np.array([category.name in common_names for category in categories])
            yield from SIMILAR_CLASS.report_annotations(
                np.flatnonzero(name_mask[category_indices]),
                dataset,
                recipe,
                severity=severity,
                message=f"a similar class name: {_describe_pairs(common_names, box_counts)}",
            )
