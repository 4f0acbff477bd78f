"""Findings about the training labels that a data loader assigns to a source's categories."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from deltastats.datasets.dataset import Category, Dataset
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.diagnostics.formatting import format_quoted_names, report_dropped_boxes
from deltastats.diagnostics.loaders.profiles import LoaderProfile, get_loader_profile
from deltastats.recipe.loader import Loader
from deltastats.recipe.model import RecipeSpec
from deltastats.transforms.loader_filters import get_class_mask, is_class_list_file
from deltastats.utils.errors import format_suggestion
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_truncated_list

ABSENT_CLASS = FindingType(
    "absent-class",
    "error",
    "",
    "A typo, a different letter case, or a class list from another dataset.",
    "Write the names exactly as the file does.",
    "It gets no box. Where labels follow the file's categories, the later ones shift by one.",
)
CLASS_LIST_TEXT = FindingType(
    "class-list-text",
    "error",
    "metainfo.classes is a string, not a list of names",
    "A tuple of one name needs a comma: ('cat') is the string 'cat'.",
    "Write ('cat',) or ['cat'].",
    "MMDetection loads every category whose name is a substring, and counts letters as classes.",
)
CLASS_ORDER = FindingType(
    "class-order",
    "error",
    "",
    "Labels follow the order of the file's categories, and their names the config's order.",
    "List the classes in the config in the order of the file's categories.",
    "The model learns each class under another's name.",
)
BACKGROUND_LABEL = FindingType(
    "background-label",
    "error",
    "",
    "",
    "",
    "The classifier learns these objects as background, and no error is raised.",
)
LABEL_OUT_OF_RANGE = FindingType(
    "label-out-of-range", "error", "", "", "", "The loss raises, or never trains on these boxes."
)
SAME_NAME = FindingType(
    "same-name",
    "error",
    "",
    "Files were merged, or a class was added twice.",
    "Give their boxes one category, or give the categories different names.",
    "One class is split between labels, which the model learns to distinguish.",
)
SAME_ID = FindingType(
    "same-id",
    "error",
    "",
    "Files that number their categories differently were merged.",
    "Give each name its own id, and relabel its boxes from the original files.",
    "Their boxes train as one class, under the last name.",
)
REPEATED_CATEGORY = FindingType(
    "repeated-category",
    "warning",
    "",
    "The exporter writes a category's entry more than once.",
    "List each category once; `deltastats fix` does so.",
    "Each entry takes a label, so the head needs more classes than there are.",
)
LABEL_CONFLICT = FindingType(
    "label-conflict",
    "error",
    "",
    "The files were exported separately, each with its own categories.",
    "Give all files the same list of categories.",
    "A model trained on one file is trained or evaluated on the other under different labels.",
)
FINDING_TYPES = (
    ABSENT_CLASS,
    CLASS_LIST_TEXT,
    CLASS_ORDER,
    BACKGROUND_LABEL,
    LABEL_OUT_OF_RANGE,
    SAME_NAME,
    SAME_ID,
    REPEATED_CATEGORY,
    LABEL_CONFLICT,
)


@dataclass
class _LabelSource:
    """The categories of one COCO file, or of all sources in other formats together."""

    file: str | None
    """None for the other formats, whose data loaders look a label up by its name."""
    categories: list[Category]
    order: list[int]
    """The list as written, as indices into `categories`."""
    names: list[str]
    """The name in each entry of `order`."""
    annotation_mask: Array
    """(N,) the annotations of this source."""
    category_indices: Array
    """(N,) indices into `categories`, valid where `annotation_mask` is True."""


def _iter_label_sources(dataset: Dataset) -> Iterator[_LabelSource]:
    annotations = dataset.annotations
    for source_index, info in enumerate(dataset.source_infos):
        if (listing := info.category_list) and annotations.source_category_indices is not None:
            yield _LabelSource(
                dataset.source_names[source_index],
                listing.categories,
                listing.order,
                listing.names,
                annotations.source_indices == source_index,
                annotations.source_category_indices,
            )
    if set(dataset.formats) != {"coco"}:
        categories = dataset.categories
        order = [index for index, category in enumerate(categories) if category.is_listed]
        names, mask = [categories[index].name for index in order], ~dataset.get_format_mask("coco")
        yield _LabelSource(None, categories, order, names, mask, annotations.category_indices)


def _find_absent_classes(source: _LabelSource, loader: Loader) -> list[str]:
    source_names = set(source.names)
    if label_map := loader.label_map:
        # An item may have two names. An unused item matters only if a class has no item.
        used_ids = {label_map[name] for name in source_names & label_map.keys()} | {0}
        unused_names = [name for name, id_ in label_map.items() if id_ not in used_ids]
        return unused_names if source_names - label_map.keys() else []
    configured_names = loader.classes if loader.class_list == "given" else ()
    return [name for name in dict.fromkeys(configured_names) if name not in source_names]


def has_class_list_error(dataset: Dataset, loader: Loader) -> bool:
    """Return True if the class list has an error, so that the boxes it filters are unintended."""
    sources = _iter_label_sources(dataset)
    return loader.class_list == "text" or any(_find_absent_classes(s, loader) for s in sources)


def _assign_labels(source: _LabelSource, profile: LoaderProfile, loader: Loader) -> dict[int, int]:
    """Return the label of each category index that gets one. Of repeated entries the last wins."""
    categories = source.categories
    if label_map := loader.label_map:
        return {i: label_map[c.name] for i, c in enumerate(categories) if c.name in label_map}
    if profile.label_source == "ids":
        return {index: c.id for index, c in enumerate(categories) if isinstance(c.id, int)}
    selections = zip(source.order, get_class_mask(source.names, loader), strict=True)
    order = [index for index, is_selected in selections if is_selected]
    if source.file is None and loader.classes and loader.class_list != "text":
        return {index: loader.classes.index(categories[index].name) for index in order}
    if profile.label_source == "sorted":
        ids: list[Any] = [category.id for category in categories]
        order.sort(key=lambda index: (isinstance(ids[index], str), ids[index]))
    return {index: label for label, index in enumerate(order)}


def get_training_labels(dataset: Dataset, recipe: RecipeSpec, kept_mask: Array) -> dict[str, int]:
    """Return the label of each class with a box in `kept_mask` (N,), by class name.

    Only COCO and YOLO files determine the labels, so the result is empty for other formats.
    """
    formats, labels_by_name = set(dataset.formats), defaultdict(list)
    for source in _iter_label_sources(dataset) if formats in ({"coco"}, {"yolo"}) else ():
        if source.file:
            labels = _assign_labels(source, get_loader_profile(recipe), recipe.loader)
        else:
            labels = {i: c.id for i, c in enumerate(source.categories) if isinstance(c.id, int)}
        box_counts = np.bincount(source.category_indices[kept_mask & source.annotation_mask])
        for index in labels.keys() & np.flatnonzero(box_counts).tolist():
            labels_by_name[source.categories[index].name].append(labels[index])
    return {name: min(values) for name, values in sorted(labels_by_name.items())}


def _has_numbered_classes(dataset: Dataset) -> bool:
    """Return True if the non-COCO labels are numbers, so that their order is not arbitrary."""
    return "yolo" in dataset.formats or any(c.name == str(c.id) for c in dataset.categories)


def _is_zero_background(recipe: RecipeSpec, profile: LoaderProfile) -> bool:
    """Return False for torchvision's RetinaNet, which has a sigmoid per label and no background."""
    has_softmax = recipe.roi_stages or (recipe.anchors and recipe.anchors.traits.paired_sizes)
    return bool(has_softmax) or not profile.counts_background


def _diagnose_label_range(
    source: _LabelSource,
    labels: dict[int, int],
    dataset: Dataset,
    recipe: RecipeSpec,
    kept_mask: Array,
) -> Iterator[Finding]:
    """Report those of the used `labels` (category index → label) that the head cannot learn."""
    profile, loader = get_loader_profile(recipe), recipe.loader
    class_count = loader.num_classes
    background_label: int | None
    if loader.label_map:
        background_label, label_end = 0, class_count + 1 if class_count else np.inf
        cause = "The label map gives each name its label, and the head learns 1 to num_classes."
        fix = "Number the items from 1 without gaps, or raise num_classes to the highest id."
        premise = f"num_classes is {class_count}"
    elif profile.label_source == "ids":
        background_label = 0 if _is_zero_background(recipe, profile) else None
        label_end = class_count + (not profile.counts_background) if class_count else np.inf
        cause = f"{profile.display_name} uses each category_id as the label."
        fix = "Number the categories from 1, and give the model a class for the highest id."
        premise = f"num_classes is {class_count}" if class_count else "labels count from 1"
    else:
        if not class_count and profile.uses_class_list:
            names = loader.classes if loader.class_list != "text" else ()
            class_count = len(names or set(source.names))
        background_label, label_end = class_count or None, class_count or np.inf
        entry_count = np.count_nonzero(get_class_mask(source.names, loader))
        cause = (
            f"{profile.display_name} gives a label to every entry of the categories, used or not."
        )
        fix = "Remove unused and repeated categories, or raise the number of classes to match."
        premise = f"{entry_count:,} categories are listed and the head has {class_count:,} classes"

    background = {i: label for i, label in labels.items() if label == background_label}
    out_of_range = {
        i: label
        for i, label in labels.items()
        if i not in background and not 0 <= label < label_end
    }
    for finding_type, invalid_labels, problem in (
        (BACKGROUND_LABEL, background, "is the background"),
        (LABEL_OUT_OF_RANGE, out_of_range, "is out of range"),
    ):
        if invalid_labels:
            mask = kept_mask & source.annotation_mask
            mask &= np.isin(source.category_indices, list(invalid_labels))
            values = format_truncated_list(sorted(set(invalid_labels.values())))
            message = f"{premise}, so label {values} {problem}"
            yield from report_dropped_boxes(
                finding_type, mask, dataset, recipe, message=message, cause=cause, fix=fix
            )


def _diagnose_class_list(
    source: _LabelSource, labels: dict[int, int], recipe: RecipeSpec
) -> Iterator[Finding]:
    loader, file = recipe.loader, source.file
    if absent_names := _find_absent_classes(source, loader):
        list_name = "label map" if loader.label_map else "class list"
        message = f"{format_quoted_names(absent_names)}: in the {list_name} but not in the file"
        message += format_suggestion(
            absent_names[0], sorted(set(source.names) - set(loader.classes))
        )
        effect = "It gets no box." if loader.label_map else ABSENT_CLASS.effect
        yield ABSENT_CLASS.create_finding(
            recipe, len(absent_names), absent_names, file=file, message=message, effect=effect
        )
    elif (
        loader.classes
        and loader.class_list != "text"
        and get_loader_profile(recipe).uses_class_list
    ):
        name_pairs = [
            (source.categories[index].name, loader.classes[label])
            for index, label in labels.items()
            if label < len(loader.classes)
        ]
        if mismatches := {name: learned for name, learned in name_pairs if name != learned}:
            details = format_truncated_list(
                [f"{a} is learned as {b}" for a, b in mismatches.items()]
            )
            message = f"the config's classes are in another order than the file's: {details}"
            yield CLASS_ORDER.create_finding(
                recipe, len(mismatches), mismatches, file=file, message=message
            )


def _diagnose_duplicates(
    source: _LabelSource, used_indices: list[int], recipe: RecipeSpec
) -> Iterator[Finding]:
    """Report names with several ids, ids with several names, and repeated entries."""
    file, categories = source.file, source.categories
    used_counts = Counter(categories[index].name for index in used_indices)
    if shared := [name for name, count in used_counts.items() if count > 1]:
        message = (
            f"{format_quoted_names(shared)}: the name of several categories that all have boxes"
        )
        yield SAME_NAME.create_finding(recipe, len(shared), shared, file=file, message=message)
    names_by_index: dict[int, dict[str, None]] = defaultdict(dict)
    for index, name in zip(source.order, source.names, strict=True):
        names_by_index[index][name] = None
    if conflicts := {index: names for index, names in names_by_index.items() if len(names) > 1}:
        details = [
            f"id {categories[index].id} is {format_quoted_names(n)}"
            for index, n in conflicts.items()
        ]
        subjects = ["\n".join(sorted(names)) for names in conflicts.values()]
        message = f"one id for several names: {format_truncated_list(details, separator='; ')}"
        yield SAME_ID.create_finding(recipe, len(conflicts), subjects, file=file, message=message)
    entry_counts = Counter(source.names)
    repeated = [name for name, count in entry_counts.items() if count > 1 and name not in shared]
    if repeated and get_loader_profile(recipe).label_source != "ids":
        details = [f"{name} {entry_counts[name]:,} times" for name in repeated]
        message = f"the categories list {format_truncated_list(details)}"
        yield REPEATED_CATEGORY.create_finding(
            recipe, len(repeated), repeated, file=file, message=message
        )


def diagnose_labels(dataset: Dataset, recipe: RecipeSpec, kept_mask: Array) -> Iterator[Finding]:
    """Report label errors. `kept_mask` (N,) selects the annotations that reach training."""
    profile, loader = get_loader_profile(recipe), recipe.loader
    if is_class_list_file(loader):
        message = (
            f"the classes are in {format_quoted_names(loader.classes)}, which is not read: all "
            "count here"
        )
        text = {"cause": "", "effect": "", "fix": "List the names in the config to check them."}
        yield CLASS_LIST_TEXT.create_finding(recipe, 1, severity="warning", message=message, **text)
    elif loader.class_list == "text":
        yield CLASS_LIST_TEXT.create_finding(recipe, 1)

    labels_by_name: dict[str, set[int]] = defaultdict(set)
    for source in _iter_label_sources(dataset):
        box_counts = np.bincount(source.category_indices[kept_mask & source.annotation_mask])
        used_indices = np.flatnonzero(box_counts).tolist()
        all_labels = _assign_labels(source, profile, loader)
        labels = {index: all_labels[index] for index in used_indices if index in all_labels}
        if source.file is None and not loader.classes and not _has_numbered_classes(dataset):
            # The user chooses the order, so the rarest classes are those that exceed the head.
            by_count = sorted(labels, key=box_counts.__getitem__, reverse=True)
            labels = dict(zip(by_count, sorted(labels.values()), strict=True))
        yield from _diagnose_class_list(source, labels, recipe)
        yield from _diagnose_label_range(source, labels, dataset, recipe, kept_mask)
        yield from _diagnose_duplicates(source, used_indices, recipe)
        if source.file:
            file_labels = {source.categories[index].name: label for index, label in labels.items()}
            for name, label in file_labels.items():
                labels_by_name[name].add(label)
    if conflicting := [name for name, values in labels_by_name.items() if len(values) > 1]:
        message = f"{format_quoted_names(conflicting)}: a different label in different files"
        yield LABEL_CONFLICT.create_finding(recipe, len(conflicting), conflicting, message=message)
