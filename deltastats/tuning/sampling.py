"""Sampling for the search: the held-out split of the images, and class-balanced box samples."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.matching.anchors.windows import compute_nearest_cell_ious
from deltastats.matching.run import Run
from deltastats.recipe.anchors import Anchors
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.ragged import Array, expand_ranges, find_run_offsets, offsets_to_group_indices

FULL_WEIGHT_BOX_COUNT = 10
"""A class with fewer boxes has a proportionally lower weight, which limits the effect of outliers.
"""


@dataclass(frozen=True)
class BoxSample:
    """A sample of N augmented boxes of C classes, weighted so that the classes are balanced."""

    recipe: RecipeSpec
    corners: Array
    """(4, N) corners in input pixels."""
    input_sizes: Array
    """(2, V) unique sizes of the augmented images."""
    size_indices: Array
    """(N,) indices into `input_sizes`."""
    image_indices: Array
    """(N,) indices into the training set's images."""
    class_indices: Array
    """(N,) class indices in [0, C)."""
    annotation_counts: Array
    """(C,) number of annotations of each class in the sampled run."""
    class_names: list[str]

    @cached_property
    def class_weights(self) -> Array:
        """(C,) class weights that sum to 1."""
        capped_counts = np.minimum(self.annotation_counts, FULL_WEIGHT_BOX_COUNT)
        return capped_counts / capped_counts.sum()

    @cached_property
    def sample_counts(self) -> Array:
        return np.bincount(self.class_indices)

    @cached_property
    def box_weights(self) -> Array:
        """(N,) box weights that sum to 1."""
        return (self.class_weights / self.sample_counts)[self.class_indices]

    def compute_class_means(self, values: Array) -> Array:
        """Return the (C,) mean of `values` (N,) in each class."""
        return np.bincount(self.class_indices, values) / self.sample_counts

    def compute_best_ious(self, anchors: Anchors) -> Array:
        """Return each box's IoU with its best anchor on the real grid, shape (N,)."""
        grid = AnchorGrid(self.recipe, anchors)
        ious, _ = compute_nearest_cell_ious(
            grid, grid.build_lattice(self.input_sizes), self.corners, self.size_indices
        )
        return ious.max(axis=0)


def rank_within_label(labels: Array) -> Array:
    """Return, for each entry of `labels`, the number of earlier entries with the same label."""
    order = np.argsort(labels, kind="stable")
    counts = np.diff(find_run_offsets(labels[order]))
    ranks = np.empty(len(labels), np.intp)
    ranks[order] = expand_ranges(np.zeros_like(counts), counts)[1]
    return ranks


def sample_boxes(run: Run, max_count: int) -> BoxSample:
    """Sample up to `max_count` augmented boxes of `run`, round-robin over the classes."""
    training, names = run.training_set, run.dataset.category_names
    augmented_images, _ = run.augmented_dataset.augment_images(
        np.arange(len(training.image_indices)), run.augmented_dataset.pass_count
    )
    category_indices = run.dataset.annotations.category_indices[training.annotation_indices]
    shuffled = np.random.default_rng(run.options.seed).permutation(
        len(augmented_images.training_box_indices)
    )
    class_ranks = rank_within_label(
        category_indices[augmented_images.training_box_indices[shuffled]]
    )
    sampled_indices = shuffled[np.argsort(class_ranks, kind="stable")[:max_count]]

    sampled_categories, class_indices = np.unique(
        category_indices[augmented_images.training_box_indices[sampled_indices]],
        return_inverse=True,
    )
    input_sizes, size_indices = np.unique(
        augmented_images.image_sizes[:, augmented_images.box_image_indices[sampled_indices]],
        axis=1,
        return_inverse=True,
    )
    return BoxSample(
        recipe=run.recipe,
        corners=np.ascontiguousarray(augmented_images.pixel_boxes[:, sampled_indices], np.float32),
        input_sizes=input_sizes,
        size_indices=size_indices.ravel(),
        image_indices=augmented_images.training_image_indices[
            augmented_images.box_image_indices[sampled_indices]
        ],
        class_indices=class_indices,
        annotation_counts=np.bincount(category_indices)[sampled_categories],
        class_names=[names[index] for index in sampled_categories],
    )


MIN_IMAGE_COUNT, MIN_BOX_COUNT = 15, 100
"""With less data, the held-out third cannot distinguish an improvement from noise."""
_SUFFICIENT_BOX_COUNT = 12_000
"""Number of boxes at which a measured fraction is accurate to about one percentage point."""
_POOL_BOX_COUNT = 4_000


class TuningSplit(NamedTuple):
    """The subsets of the images that are used for fitting and for validation."""

    representative: Run
    """Random images, representative of the dataset; used to choose the number of tiles."""
    class_balanced: Run
    """Images that contain boxes of every class; used to fit anchors and thresholds."""
    held_out: Run
    """Random images for validation, disjoint from the other two subsets."""

    @property
    def searched_image_count(self) -> int:
        return len(
            np.union1d(
                self.representative.training_set.image_indices,
                self.class_balanced.training_set.image_indices,
            )
        )


def _slice_sufficient_images(run: Run, start: int, stop: int) -> slice:
    """Return the shortest slice of images `start` to `stop` with _SUFFICIENT_BOX_COUNT boxes."""
    offsets = run.training_set.box_offsets
    sufficient_stop = int(np.searchsorted(offsets, offsets[start] + _SUFFICIENT_BOX_COUNT))
    return slice(start, min(stop, max(sufficient_stop, start + MIN_IMAGE_COUNT)))


def has_too_little_data(run: Run) -> bool:
    return (
        len(run.training_set.image_indices) < MIN_IMAGE_COUNT
        or len(run.training_set.annotation_indices) < MIN_BOX_COUNT
    )


def sample_without_split(run: Run) -> TuningSplit:
    """Return one sample as all three subsets, for data that is not searched."""
    sample = run.select_images(
        _slice_sufficient_images(run, 0, len(run.training_set.image_indices))
    )
    return TuningSplit(sample, sample, sample)


def split_images(run: Run) -> TuningSplit:
    """Hold out up to a third of the images. The training set is already shuffled by the seed."""
    training = run.training_set
    image_count = len(training.image_indices)
    held_out = _slice_sufficient_images(run, 0, image_count // 3)
    remaining_boxes = slice(training.box_offsets[held_out.stop], None)
    class_ranks = rank_within_label(
        run.dataset.annotations.category_indices[training.annotation_indices[remaining_boxes]]
    )
    pool_positions = np.argsort(class_ranks, kind="stable")[:_POOL_BOX_COUNT]
    return TuningSplit(
        representative=run.select_images(_slice_sufficient_images(run, held_out.stop, image_count)),
        class_balanced=run.select_images(
            np.unique(
                offsets_to_group_indices(training.box_offsets)[remaining_boxes][pool_positions]
            )
        ),
        held_out=run.select_images(held_out),
    )
