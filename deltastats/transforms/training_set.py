"""The ground-truth boxes that a recipe's data loader passes to training, grouped by image."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.recipe.loader import Loader
from deltastats.transforms.loader_filters import find_excess_annotations, iter_filter_masks
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import (
    Array,
    counts_to_offsets,
    expand_ranges,
    find_run_offsets,
    sort_keys,
)


@dataclass
class TrainingSet:
    """I images and their B boxes. The image order is pseudorandom, and set by content and seed."""

    image_indices: Array
    """(I,) index of each image in the Dataset."""
    image_sizes: Array
    """(2, I) width and height in original pixels."""
    random_keys: Array
    """(I,) uint64 seed of each image's augmentation."""
    box_offsets: Array
    """(I + 1,) index of each image's first box, followed by B."""
    annotation_indices: Array
    """(B,) index of each box in the Dataset's annotations, in file order within an image."""
    corners: Array
    """(4, B) x1, y1, x2, y2 in original pixels, in the data loader's precision."""
    integer_mask: Array
    """(B,) bool, True for the boxes that are stored as four integers."""

    @cached_property
    def box_counts(self) -> Array:
        """(I,) number of boxes in each image."""
        return np.diff(self.box_offsets)


def apply_loader_filters(dataset: Dataset, loader: Loader) -> tuple[Array, dict[str, Array]]:
    """Apply the filters of `loader` to the valid annotations of `dataset`.

    Returns:
        A mask of the annotations that are kept, and for the key of each filter that drops any, a
        mask of those. An annotation is attributed to the first filter that drops it.
    """
    kept_mask, dropped_masks = dataset.valid_mask.copy(), {}
    for filter_key, filter_mask in iter_filter_masks(dataset, loader):
        dropped_masks[filter_key] = filter_mask & kept_mask
        kept_mask &= ~filter_mask
    if loader.max_boxes:
        dropped_masks["max_boxes"] = find_excess_annotations(dataset, kept_mask, loader.max_boxes)
        kept_mask &= ~dropped_masks["max_boxes"]
    return kept_mask, {key: mask for key, mask in dropped_masks.items() if mask.any()}


def _compute_inclusive_corners(xywh: Array, image_sizes: Array) -> Array:
    low = np.maximum(xywh[:2], 0)
    high = np.minimum(image_sizes - 1, low + np.maximum(xywh[2:] - 1, 0))
    # A box that starts inside the last pixel has high < low; the -1 makes a later filter drop it.
    return np.concatenate([np.trunc(low), np.where(high < low, -1, np.trunc(high))])


def _compute_exclusive_corners(dataset: Dataset, annotation_indices: Array, dtype: type) -> Array:
    """Return x, y, x + w, y + h in `dtype`. A reversed side is added to its stored corner."""
    xywh = dataset.annotations.xywh.take(annotation_indices, axis=1)
    corners: Array = xywh.astype(dtype)
    corners[2:] += corners[:2]
    if dataset.annotations.reversed_axes is not None:
        reversed_mask = dataset.annotations.reversed_axes.take(annotation_indices, axis=1)
        high: Array = (xywh[:2] + xywh[2:]).astype(dtype)
        reversed_corners = np.concatenate([high - xywh[2:].astype(dtype), high])
        corners = np.where(np.tile(reversed_mask, (2, 1)), reversed_corners, corners)
    return corners


def _compute_corners(dataset: Dataset, annotation_indices: Array, loader: Loader) -> Array:
    match loader.corners:
        case "inclusive":
            xywh = dataset.annotations.xywh.take(annotation_indices, axis=1)
            return _compute_inclusive_corners(
                xywh, dataset.annotation_image_sizes.take(annotation_indices, axis=1)
            )
        case "float32":
            return _compute_exclusive_corners(dataset, annotation_indices, np.float32)
        case "float64":
            return _compute_exclusive_corners(dataset, annotation_indices, np.float64).astype(
                np.float32
            )
        case "unrounded":
            return _compute_exclusive_corners(dataset, annotation_indices, np.float64)


def _shuffle_images(content_hashes: Array, first_annotation_indices: Array) -> tuple[Array, Array]:
    """Return a permutation of the images, and a distinct random key for each in that order."""
    order = np.lexsort((first_annotation_indices, content_hashes))
    # Images with equal content must not get the same augmentation.
    duplicate_counts = np.diff(find_run_offsets(content_hashes[order]))
    _, duplicate_ranks = expand_ranges(np.zeros_like(duplicate_counts), duplicate_counts)
    random_keys = mix_hash(content_hashes[order], duplicate_ranks)
    key_order = np.argsort(random_keys, kind="stable")
    return order[key_order], random_keys[key_order]


def build_training_set(
    dataset: Dataset, loader: Loader, kept_mask: Array, seed: int
) -> TrainingSet:
    """Group the annotations in `kept_mask` by image, and shuffle the images.

    Args:
        dataset: The dataset, after the data loader's coordinate conversions.
        loader: Selects the precision of the corners.
        kept_mask: One bool for each annotation of `dataset`.
        seed: A non-negative seed for the image order and the augmentation.

    Returns:
        The images that have a kept annotation, and those annotations.
    """
    annotation_indices = np.flatnonzero(kept_mask)
    box_image_indices, order = sort_keys(dataset.annotations.image_indices.take(annotation_indices))
    annotation_indices = annotation_indices.take(order)
    offsets = find_run_offsets(box_image_indices)
    starts, box_counts = offsets[:-1], np.diff(offsets)
    image_indices = box_image_indices.take(starts)
    image_sizes = dataset.images.sizes.take(image_indices, axis=1)

    # Hashing the content makes results independent of ids, image order and the split into files.
    content_hashes = np.add.reduceat(dataset.box_hashes.take(annotation_indices), starts)
    content_hashes = mix_hash(
        mix_hash(mix_hash(content_hashes, image_sizes[0]), image_sizes[1]), seed
    )
    order, random_keys = _shuffle_images(content_hashes, annotation_indices.take(starts))

    _, box_order = expand_ranges(starts[order], box_counts[order])
    annotation_indices = annotation_indices.take(box_order)
    return TrainingSet(
        image_indices=image_indices[order],
        image_sizes=image_sizes[:, order],
        random_keys=random_keys,
        box_offsets=counts_to_offsets(box_counts[order]),
        annotation_indices=annotation_indices,
        corners=_compute_corners(dataset, annotation_indices, loader),
        integer_mask=dataset.annotations.integer_mask.take(annotation_indices),
    )
