"""Findings about a validation or test split in relation to another split."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deltastats.datasets.dataset import Category, Dataset
from deltastats.datasets.identity import get_image_identifiers
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.diagnostics.formatting import format_quoted_names
from deltastats.diagnostics.loaders.labels import get_training_labels
from deltastats.diagnostics.similar_classes import normalize_class_name
from deltastats.recipe.model import RecipeSpec
from deltastats.stats.drift import Shift
from deltastats.stats.leaks import Evidence, SharedImage, SplitImages, find_shared_images
from deltastats.utils.text import format_count, format_truncated_list, sanitize_text

_LEAK_EFFECT = (
    "The evaluation score is measured on images that the model or its selection has seen."
)
_MAX_EXAMPLES = 3

SPLIT_CLASS_CONFLICT = FindingType(
    "split-class-conflict",
    "error",
    "",
    "The splits were exported separately, each with its own list of classes.",
    "Give all splits the same classes, with the same ids and in the same order.",
    "Correct detections are scored against another class.",
)
SPLIT_LEAK = FindingType(
    "split-leak", "error", "also in {}", "", "Keep each image in one split.", _LEAK_EFFECT
)
SPLIT_AUGMENTED_COPY = FindingType(
    "split-augmented-copy",
    "error",
    "a Roboflow copy of the same upload is in {}",
    "",
    "Split the data before augmenting it. If different uploads had one name, accept this code.",
    _LEAK_EFFECT,
)
SPLIT_POSSIBLE_LEAK = FindingType(
    "split-possible-leak",
    "warning",
    "the same name and size as in {}, with other boxes",
    "",
    "Pass --images and --val-images to compare the files.",
    "The annotations do not show whether they are the same images.",
)
SPLIT_MISSING_CLASS = FindingType(
    "split-missing-class",
    "warning",
    "",
    "The class is rare, or the split was not stratified by class.",
    "Move some images of each class to the split that lacks it.",
)
SPLIT_SHIFT = FindingType(
    "split-shift",
    "warning",
    "",
    "The splits come from different sources, or were resized or annotated differently.",
    "Unless this is intended, split one pool of images at random. `compare` plots both.",
    "Anchors and weights that suit one split may not suit the other.",
)
FINDING_TYPES = (
    SPLIT_CLASS_CONFLICT,
    SPLIT_LEAK,
    SPLIT_AUGMENTED_COPY,
    SPLIT_POSSIBLE_LEAK,
    SPLIT_MISSING_CLASS,
    SPLIT_SHIFT,
)
_TYPE_BY_EVIDENCE = {
    Evidence.ROBOFLOW_SOURCE: SPLIT_AUGMENTED_COPY,
    Evidence.NAME_AND_COMMON_SIZE: SPLIT_POSSIBLE_LEAK,
}


@dataclass
class Split:
    """A dataset with the name by which findings refer to it."""

    name: str
    dataset: Dataset

    @cached_property
    def images(self) -> SplitImages:
        return SplitImages(self.dataset)

    @cached_property
    def used_class_names(self) -> list[str]:
        """The names of the classes that have a valid box."""
        indices = np.unique(
            self.dataset.annotations.category_indices[self.dataset.valid_mask]
        ).tolist()
        return list(dict.fromkeys(self.dataset.categories[index].name for index in indices))

    @property
    def has_class_names(self) -> bool:
        return all(info.has_class_names for info in self.dataset.source_infos)


def _describe_shared_image(image: SharedImage, split: Split, other: Split) -> str:
    [name] = get_image_identifiers(split.dataset, [image.image_index])
    [other_name] = get_image_identifiers(other.dataset, [image.other_image_index])
    pair = f"{sanitize_text(name, 120)} and {other.name}'s {sanitize_text(other_name, 120)}"
    return f"{pair} have {image.evidence.value}".removesuffix(".") + "."


def diagnose_leaks(split: Split, other: Split, recipe: RecipeSpec) -> Iterator[Finding]:
    """Report the images of `split` that are also in `other`."""
    images_by_code: dict[str, list[SharedImage]] = defaultdict(list)
    for image in find_shared_images(split.images, other.images):
        images_by_code[_TYPE_BY_EVIDENCE.get(image.evidence, SPLIT_LEAK).code].append(image)
    for finding_type in FINDING_TYPES:
        if images := images_by_code.get(finding_type.code):
            examples = (_describe_shared_image(i, split, other) for i in images[:_MAX_EXAMPLES])
            indices = np.array([image.image_index for image in images])
            cause = " ".join(examples)
            for finding in finding_type.report_images(indices, split.dataset, recipe, cause=cause):
                message = finding_type.message.format(other.name)
                finding.message = f"{format_count(finding.count, 'image')}: {message}"
                yield finding


def _list_numbered_categories(dataset: Dataset) -> Iterator[tuple[str, list[Category]]]:
    """Yield the format and the listed categories of each source that states class ids."""
    for format_name, info in zip(dataset.formats, dataset.source_infos, strict=True):
        if info.category_list:
            yield format_name, [c for c in info.category_list.categories if c.is_listed]
    if len(set(dataset.formats)) == 1 and all(i.has_class_ids for i in dataset.source_infos):
        yield (
            dataset.formats[0],
            [category for category in dataset.categories if category.is_listed],
        )


def _find_id_conflicts(split: Split, other: Split) -> Iterator[tuple[str, str]]:
    """Yield (class name, description) for each name with two ids, and each id with two names."""
    for format_name, categories in _list_numbered_categories(split.dataset):
        for other_format, other_categories in _list_numbered_categories(other.dataset):
            # Formats count from different bases, and a converter renumbers one of them.
            if format_name != other_format:
                continue
            entries = {(category.id, category.name) for category in other_categories}
            ids = {category.name: category.id for category in other_categories}
            names = {category.id: category.name for category in other_categories}
            for id_, name, _ in categories:
                if (id_, name) in entries:
                    continue
                if name in ids:
                    yield name, f'"{name}" has id {id_} here and {ids[name]} there'
                elif id_ in names:
                    yield name, f'id {id_} is "{name}" here and "{names[id_]}" there'


def _find_label_conflicts(
    split: Split, other: Split, recipe: RecipeSpec
) -> Iterator[tuple[str, str]]:
    """Equal ids can get different labels, if a data loader numbers the list of each file."""
    if set(split.dataset.formats) != set(other.dataset.formats):
        return
    labels, other_labels = (
        get_training_labels(side.dataset, recipe, side.dataset.valid_mask)
        for side in (split, other)
    )
    for name, label in labels.items():
        if other_labels.get(name, label) != label:
            there = other_labels[name]
            yield name, f'the data loader gives "{name}" label {label} here and {there} there'


def _find_spelling_conflicts(split: Split, other: Split) -> Iterator[tuple[str, str]]:
    other_names = {category.name for category in other.dataset.categories}
    spellings = {normalize_class_name(name): name for name in sorted(other_names)}
    for name in split.used_class_names:
        if name not in other_names and (spelling := spellings.get(normalize_class_name(name))):
            yield name, f'"{name}" here is "{spelling}" there'


def diagnose_classes(split: Split, training: Split, recipe: RecipeSpec) -> Iterator[Finding]:
    """Report the classes that `split` and `training` define differently, or that one lacks."""
    if split.has_class_names != training.has_class_names:
        return
    conflicts: dict[str, str] = {}
    for name, description in (
        *_find_id_conflicts(split, training),
        *_find_label_conflicts(split, training, recipe),
        *_find_spelling_conflicts(split, training),
    ):
        conflicts.setdefault(name, description)
    if conflicts:
        details = format_truncated_list(list(conflicts.values()), max_length=160, separator="; ")
        message = f"the classes differ from those of {training.name}: {details}"
        yield SPLIT_CLASS_CONFLICT.create_finding(
            recipe, len(conflicts), conflicts, message=message
        )
    for owner, lacking, effect in (
        (split, training, "The model is evaluated on classes that it never trained on."),
        (training, split, "The evaluation does not measure these classes."),
    ):
        present_names = {*lacking.used_class_names, *conflicts}
        if names := [name for name in owner.used_class_names if name not in present_names]:
            message = (
                f"{format_quoted_names(names)}: boxes in {owner.name}, but none in {lacking.name}"
            )
            subjects = [f"{owner is split} {name}" for name in names]
            yield SPLIT_MISSING_CLASS.create_finding(
                recipe, len(names), subjects, message=message, effect=effect
            )


def diagnose_shifts(
    shifts: Sequence[Shift], training: Split, recipe: RecipeSpec
) -> Iterator[Finding]:
    """Report `shifts`, the significant differences of a split from `training`, largest first."""
    if shifts:
        details = format_truncated_list(shifts, _MAX_EXAMPLES, max_length=160, separator="; ")
        message = f"the boxes differ from those of {training.name}: {details}"
        # One key, because which statistics pass the threshold varies between versions of the data.
        yield SPLIT_SHIFT.create_finding(recipe, 1, [SPLIT_SHIFT.code], message=message)
