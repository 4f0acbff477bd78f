"""Two versions of a dataset, with common image indices, class indices and pixel units."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.identity import get_image_identifiers, hash_boxes
from deltastats.stats.census import assign_class_indices
from deltastats.stats.pairing.box_matching import ABSENT, AlignedDataset, match_boxes
from deltastats.stats.pairing.overlap import is_within_tolerance
from deltastats.stats.pairing.renames import find_renamed_images
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array


@dataclass(frozen=True)
class AlignedDatasets:
    """Two versions of a dataset, with the names behind their common image and class indices.

    A renamed image or class has one index, under its new name.
    """

    before: AlignedDataset
    after: AlignedDataset
    image_names: list[str]
    class_names: list[str]
    renamed_images: dict[str, str]
    renamed_classes: dict[str, str]
    image_scales: Array
    """(2, images) factors along x and y by which each image was resized together with its boxes."""

    @cached_property
    def changed_image_masks(self) -> tuple[Array, Array]:
        """For each version, a mask of the annotations in images whose boxes or size changed."""
        digests = np.zeros((2, len(self.image_names)), np.uint64)
        for digest, version in zip(digests, (self.before, self.after), strict=True):
            np.add.at(
                digest, version.image_indices, mix_hash(version.box_hashes, version.label_hashes)
            )
            np.add.at(
                digest, version.dataset_image_indices, hash_boxes(version.dataset.images.sizes)
            )
        changed_mask = digests[0] != digests[1]
        return changed_mask.take(self.before.image_indices), changed_mask.take(
            self.after.image_indices
        )

    @cached_property
    def image_counts(self) -> Array:
        """(2, images) number of times that each version lists each image."""
        return np.stack(
            [
                np.bincount(version.dataset_image_indices, minlength=len(self.image_names))
                for version in (self.before, self.after)
            ]
        )

    @cached_property
    def rescaled_image_mask(self) -> Array:
        mask: Array = (self.image_scales != 1).any(axis=0)
        return mask

    @cached_property
    def box_pairs(self) -> Array:
        """(2, K) annotation indices before and after, or ABSENT, of the boxes that differ."""
        unpaired_indices = [np.flatnonzero(mask) for mask in self.changed_image_masks]
        return match_boxes(self.before, self.after, unpaired_indices, len(self.class_names))

    @cached_property
    def equivalent_mask(self) -> Array:
        """(K,) mask of the `box_pairs` that differ only by rounding or by their image's scale."""
        mask: Array = (self.box_pairs != ABSENT).all(axis=0)
        old_indices, new_indices = self.box_pairs[:, mask]
        mask[mask] = (
            self.before.label_hashes[old_indices] == self.after.label_hashes[new_indices]
        ) & is_within_tolerance(self.before.xywh[:, old_indices], self.after.xywh[:, new_indices])
        return mask


def _align_dataset(
    dataset: Dataset, image_index_by_name: dict[str, int], class_index_by_name: dict[str, int]
) -> AlignedDataset:
    """Index `dataset`'s images and classes through the two dicts, inserting new names."""
    image_names = get_image_identifiers(dataset, [*range(len(dataset.images.ids)), -1])
    common_indices = np.array(
        [image_index_by_name.setdefault(name, len(image_index_by_name)) for name in image_names],
        np.intp,
    )
    annotations = dataset.annotations
    return AlignedDataset(
        dataset,
        common_indices[:-1],
        common_indices[annotations.image_indices],
        assign_class_indices(dataset, class_index_by_name)[annotations.category_indices],
        annotations.xywh,
    )


def _compute_image_scales(before: AlignedDataset, after: AlignedDataset, image_count: int) -> Array:
    """Return (2, images) new size / old size, or 1 where the boxes are numerically unchanged."""
    sizes, digests = np.zeros((2, 2, image_count)), np.zeros((2, image_count), np.uint64)
    for size, version in zip(sizes, (before, after), strict=True):
        for row, values in zip(size, version.dataset.images.sizes, strict=True):
            np.maximum.at(row, version.dataset_image_indices, values)
    for digest, version in zip(digests, (before, after), strict=True):
        np.add.at(digest, version.image_indices, version.box_hashes)
    rescaled_mask = (sizes > 0).all(axis=(0, 1)) & (digests[0] != digests[1])
    scales: Array = np.divide(*sizes[::-1], out=np.ones((2, image_count)), where=rescaled_mask)
    return scales


def _align(
    before: Dataset, after: Dataset, renamed_images: dict[str, str], renamed_classes: dict[str, str]
) -> AlignedDatasets:
    image_index_by_name: dict[str, int] = {}
    class_index_by_name: dict[str, int] = {}
    first = _align_dataset(before, image_index_by_name, class_index_by_name)
    image_index_by_name, class_index_by_name = (
        {renames.get(name, name): index for name, index in index_by_name.items()}
        for index_by_name, renames in (
            (image_index_by_name, renamed_images),
            (class_index_by_name, renamed_classes),
        )
    )
    second = _align_dataset(after, image_index_by_name, class_index_by_name)
    scales = _compute_image_scales(first, second, len(image_index_by_name))
    if (scales != 1).any():
        with np.errstate(over="ignore"):
            first = replace(
                first, xywh=first.xywh * np.tile(scales, (2, 1))[:, first.image_indices]
            )
    return AlignedDatasets(
        first,
        second,
        list(image_index_by_name),
        list(class_index_by_name),
        renamed_images,
        renamed_classes,
        scales,
    )


def _find_renamed_classes(datasets: AlignedDatasets) -> dict[str, str]:
    """Return {old name: new name} for the classes that only one version lists.

    A class is renamed if the two names have more than half of their relabelled boxes in common.
    """
    old_names, new_names = (
        {category.name for category in version.dataset.categories}
        for version in (datasets.before, datasets.after)
    )
    if old_names <= new_names or new_names <= old_names:
        return {}
    old_indices, new_indices = datasets.box_pairs[:, (datasets.box_pairs != ABSENT).all(axis=0)]
    old_classes = datasets.before.class_indices[old_indices].tolist()
    new_classes = datasets.after.class_indices[new_indices].tolist()
    old_counts, new_counts, names = Counter(old_classes), Counter(new_classes), datasets.class_names
    return {
        names[old]: names[new]
        for (old, new), count in Counter(zip(old_classes, new_classes, strict=True)).items()
        if 2 * count > max(old_counts[old], new_counts[new])
        and names[old] not in new_names
        and names[new] not in old_names
    }


def align_datasets(before: Dataset, after: Dataset) -> AlignedDatasets:
    """Assign common indices to the images and classes of `before` and `after`, through renames."""
    renamed_images = find_renamed_images(before, after)
    datasets = _align(before, after, renamed_images, {})
    if renamed_classes := _find_renamed_classes(datasets):
        return _align(before, after, renamed_images, renamed_classes)
    return datasets


def find_changed_boxes(datasets: AlignedDatasets) -> Array:
    """Return the (2, N) annotation indices before and after of each changed box, or ABSENT.

    A box that was only rescaled together with its image is not changed.
    """
    rescaled_mask = datasets.equivalent_mask.copy()
    image_indices = datasets.before.image_indices[datasets.box_pairs[0, rescaled_mask]]
    rescaled_mask[rescaled_mask] = datasets.rescaled_image_mask[image_indices]
    return datasets.box_pairs[:, ~rescaled_mask]
