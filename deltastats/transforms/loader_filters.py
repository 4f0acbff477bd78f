"""The filters by which a framework's data loader drops annotations, named by recipe key.

In array shapes, A is the number of annotations in the dataset and I is the number of images.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import CocoFlag, make_coco_flags
from deltastats.recipe.loader import Loader
from deltastats.utils.ragged import Array, expand_ranges, find_run_offsets, sort_keys

_RLE_FLAGS = make_coco_flags("segmentation", "rle", "packed-rle", "rle-size")


def sort_reversed_corners(dataset: Dataset, loader: Loader) -> Dataset:
    """Return `dataset` with negative widths and heights made positive, if the loader does so.

    `Annotations.reversed_axes` of the result records which sides were negative.
    """
    annotations = dataset.annotations
    if loader.negative_sides == "drop" or not (negative_mask := annotations.xywh[2:] < 0).any():
        return dataset
    origins, sides = annotations.xywh[:2], annotations.xywh[2:]
    with np.errstate(all="ignore"):
        xywh = np.concatenate([np.where(negative_mask, origins + sides, origins), np.abs(sides)])
    annotations = replace(annotations, xywh=xywh, reversed_axes=negative_mask)
    return replace(dataset, annotations=annotations, original=dataset.original or dataset)


def is_class_list_file(loader: Loader) -> bool:
    """Return True if `loader.classes` is a path, which only MMDetection itself reads."""
    return loader.class_list == "text" and "".join(loader.classes).endswith((".txt", ".names"))


def get_class_mask(category_names: list[str], loader: Loader) -> Array:
    """Return a mask of the `category_names` that `loader.classes` selects."""
    if not loader.classes or is_class_list_file(loader):
        return np.ones(len(category_names), bool)
    # pycocotools tests `name in classes`, which is a substring test if classes is a string.
    classes = "".join(loader.classes) if loader.class_list == "text" else set(loader.classes)
    return np.array([name in classes for name in category_names], bool)


def find_images_with_annotations(dataset: Dataset, annotation_mask: Array) -> Array:
    """Return an (I,) mask of the images that have an annotation in `annotation_mask` (A,)."""
    image_mask = np.zeros(len(dataset.images.ids) + 1, bool)
    image_mask[dataset.annotations.image_indices[annotation_mask]] = True
    return image_mask[:-1]


def _has_selected_class(dataset: Dataset, loader: Loader) -> Array:
    category_names = [category.name for category in dataset.categories]
    return get_class_mask(category_names, loader)[dataset.annotations.category_indices]


def _has_unlisted_category(dataset: Dataset) -> Array:
    unlisted_mask = np.array([not category.is_listed for category in dataset.categories])
    return unlisted_mask[dataset.annotations.category_indices]


def list_loaded_images(dataset: Dataset, loader: Loader) -> list[Array]:
    """Return each file's indices of the images that pass the filters before `loader.indices`."""
    loaded_mask = (dataset.images.sizes >= loader.min_image_side).all(axis=0)
    if not loader.keep_empty_images:
        loaded_mask &= find_images_with_annotations(
            dataset, _has_selected_class(dataset, loader) & ~_has_unlisted_category(dataset)
        )
    file_indices = range(len(dataset.source_names))
    return [
        np.flatnonzero(loaded_mask & (dataset.images.source_indices == index))
        for index in file_indices
    ]


def _select_images_by_index(
    dataset: Dataset, loader: Loader, indices: int | tuple[int, ...]
) -> Array:
    image_mask = np.zeros(len(dataset.images.ids), bool)
    for image_indices in list_loaded_images(dataset, loader):
        if isinstance(indices, int):
            image_mask[image_indices[:indices] if indices >= 0 else image_indices[indices:]] = True
        else:
            valid_indices = [
                index for index in indices if -len(image_indices) <= index < len(image_indices)
            ]
            image_mask[image_indices[valid_indices]] = True
    return image_mask


def _has_unusable_segmentation(dataset: Dataset, loader: Loader) -> Array:
    """Return an (A,) mask of the annotations whose `segmentation` a mask loader silently skips."""
    flags = [
        CocoFlag("segmentation", "broken-rle"),
        *(_RLE_FLAGS if loader.masks == "polygon" else ()),
    ]
    annotations = dataset.annotations
    return annotations.no_polygon_mask | annotations.get_flag_mask(*flags)


def iter_filter_masks(dataset: Dataset, loader: Loader) -> Iterator[tuple[str, Array]]:
    """Yield each enabled filter's recipe key and the (A,) mask that it would drop on its own.

    Filters that the file or the config requests come before those built into the data loader.
    """
    annotations = dataset.annotations
    origins, sides = np.split(annotations.xywh, 2)
    if loader.crowd == "drop":
        yield "crowd", annotations.crowd_mask
    if loader.ignore != "keep":
        yield "ignore", annotations.ignore_mask
    if loader.difficult == "drop":
        yield "difficult", annotations.difficult_mask
    if loader.unknown_category != "keep":
        yield "unknown_category", _has_unlisted_category(dataset)
    if loader.classes:
        yield "classes", ~_has_selected_class(dataset, loader)
    if loader.min_image_side:
        yield "min_image_side", dataset.annotation_image_sizes.min(axis=0) < loader.min_image_side
    if loader.indices is not None:
        yield (
            "indices",
            ~dataset.broadcast_image_mask(_select_images_by_index(dataset, loader, loader.indices)),
        )
    if loader.voc_min_side:
        yield (
            "voc_min_side",
            dataset.get_format_mask("voc") & (sides.min(axis=0) < loader.voc_min_side),
        )
    if loader.min_side:
        yield "min_side", sides.min(axis=0) < loader.min_side
    if loader.skip_speck_images:
        image_mask = find_images_with_annotations(dataset, sides.min(axis=0) > 1)
        yield "skip_speck_images", ~dataset.broadcast_image_mask(image_mask)
    if loader.overshoot == "drop":
        with np.errstate(all="ignore"):
            outside_mask = np.logical_or(*(origins + sides > dataset.annotation_image_sizes))
        # This is a rule of a COCO converter; those for VOC and CSV keep every box.
        yield (
            "overshoot",
            outside_mask & ~dataset.get_format_mask("voc") & ~dataset.get_format_mask("csv"),
        )
    if loader.require_area:
        yield "require_area", annotations.no_area_mask
    if loader.require_polygon:
        yield "require_polygon", annotations.no_polygon_mask
    if loader.masks != "none":
        yield "masks", _has_unusable_segmentation(dataset, loader)


def find_excess_annotations(dataset: Dataset, kept_mask: Array, max_boxes: int) -> Array:
    """Return an (A,) mask of the kept annotations after the first `max_boxes` of an image."""
    annotation_indices = np.flatnonzero(kept_mask)
    image_indices, order = sort_keys(dataset.annotations.image_indices.take(annotation_indices))
    counts = np.diff(find_run_offsets(image_indices))
    _, ranks = expand_ranges(np.zeros_like(counts), counts)
    excess_mask = np.zeros_like(kept_mask)
    excess_mask[annotation_indices[order[ranks >= max_boxes]]] = True
    return excess_mask
