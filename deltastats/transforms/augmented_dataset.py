"""A training set as the network receives it: augmented, resized and filtered."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from deltastats.geometry.boxes import compute_sides
from deltastats.recipe.augmentation import Augment
from deltastats.recipe.model import RecipeSpec
from deltastats.transforms.box_transforms import BoxTransform, TransformList
from deltastats.transforms.pipeline import PipelineBuilder
from deltastats.transforms.random_source import RandomSource
from deltastats.transforms.state import TransformState
from deltastats.transforms.training_set import TrainingSet
from deltastats.utils.ragged import Array, counts_to_offsets, expand_ranges

NO_AUGMENT = Augment(flip=0)
MAX_PASSES = 24
"""More passes over the same few images cost time and add little information."""
_SUFFICIENT_BOX_COUNT = 60_000
"""With this many augmented boxes, the sampling noise of augmentation is negligible in a report."""


@dataclass
class AugmentedImages:
    """V augmented images and their N ground-truth boxes, grouped by image."""

    training_image_indices: Array
    """(V,) index of each image in the TrainingSet."""
    image_sizes: Array
    """(2, V) width and height at the network's input, in pixels, before padding."""
    box_offsets: Array
    """(V + 1,) index of each image's first box, followed by N."""
    box_image_indices: Array
    """(N,) index of each box's augmented image."""
    training_box_indices: Array
    """(N,) index of each box in the TrainingSet."""
    boxes: Array
    """(4, N) x1, y1, x2, y2 in the framework's precision. The width is always x2 - x1."""
    is_normalized: bool
    """Whether `boxes` are normalized coordinates instead of pixels."""
    transform_offset: int = 0
    """Index of the first image in the InputTransforms that were created with these images."""

    def __len__(self) -> int:
        return len(self.training_image_indices)

    def __getitem__(self, image_slice: slice) -> "AugmentedImages":
        box_offsets = self.box_offsets[image_slice.start : image_slice.stop + 1]
        box_slice = slice(box_offsets[0], box_offsets[-1])
        return AugmentedImages(
            self.training_image_indices[image_slice],
            self.image_sizes[:, image_slice],
            box_offsets - box_offsets[0],
            self.box_image_indices[box_slice] - image_slice.start,
            self.training_box_indices[box_slice],
            np.ascontiguousarray(self.boxes[:, box_slice]),
            self.is_normalized,
            self.transform_offset + image_slice.start,
        )

    def select_boxes(self, box_mask: Array) -> "AugmentedImages":
        """Return the same images with only the boxes in `box_mask` (N,)."""
        if box_mask.all():
            return self
        image_indices = self.box_image_indices[box_mask]
        return replace(
            self,
            box_offsets=counts_to_offsets(np.bincount(image_indices, minlength=len(self))),
            box_image_indices=image_indices,
            training_box_indices=self.training_box_indices[box_mask],
            boxes=self.boxes.compress(box_mask, axis=1),
        )

    @property
    def image_extents(self) -> Array:
        """(2, V) `image_sizes` in the units of `boxes`."""
        return np.ones_like(self.image_sizes) if self.is_normalized else self.image_sizes

    @property
    def pixel_boxes(self) -> Array:
        """(4, N) `boxes` in input pixels."""
        if not self.is_normalized:
            return self.boxes
        return self.boxes * np.tile(self.image_sizes, (2, 1)).take(self.box_image_indices, axis=1)


@dataclass
class InputTransforms:
    """The mapping between original pixels and the input coordinates of V augmented images."""

    recipe: RecipeSpec
    transform: BoxTransform
    image_sizes: Array
    """(2, V) width and height at the network's input, in pixels, before padding."""
    flip_mask: Array
    """(2, V) bool: whether each image is flipped horizontally, and vertically."""

    def to_input(
        self, boxes: Array, image_indices: Array, integer_mask: Array | None = None
    ) -> Array:
        """Map boxes to input coordinates with the framework's operations and precision.

        Args:
            boxes: (4, N) x1, y1, x2, y2 in original pixels. Not modified.
            image_indices: (N,) int. The augmented image of each box.
            integer_mask: (N,) bool, True for boxes stored as four integers; None if unknown.

        Returns:
            (4, N) float32 in the units of `AugmentedImages.boxes`. With inclusive corners the
            result is float64, and 1 is added to x2 and y2.
        """
        match self.recipe.resize.arithmetic:
            case "float32":
                boxes = boxes.astype(np.float32, order="C")
            case "float64" | "as-written":
                boxes = boxes.astype(np.float64, order="C")
            case "shares" | "normalised":
                boxes = boxes.astype(np.result_type(boxes, np.float32), order="C")
        boxes = self.transform.apply(boxes, image_indices, integer_mask)
        boxes = boxes.astype(np.float32, copy=False)
        if pixel_offset := self.recipe.pixel_offset:
            boxes = boxes.astype(np.float64)
            boxes[2:] += pixel_offset
        return boxes

    def to_original(self, boxes: Array, image_indices: Array) -> Array:
        """Map `boxes` (4, N) from the units of `AugmentedImages.boxes` to original pixels."""
        boxes, pixel_offset = boxes.astype(np.float64, order="C"), self.recipe.pixel_offset
        boxes[2:] -= pixel_offset
        boxes = self.transform.apply_inverse(boxes, image_indices)
        boxes[2:] += pixel_offset
        return boxes


def _exceeds_min_sides(
    boxes: Array, state: TransformState, min_sides: tuple[float, float]
) -> Array:
    """Return an (N,) mask of the input boxes that are wider and taller than `min_sides` pixels."""
    thresholds = np.array(min_sides, boxes.dtype)[:, None]
    if state.is_normalized:
        thresholds = thresholds / state.image_sizes.take(state.box_image_indices, axis=1)
    width_mask, height_mask = compute_sides(boxes) > thresholds
    return width_mask & height_mask


@dataclass(frozen=True)
class AugmentedDataset:
    """A training set together with the recipe that transforms it."""

    training_set: TrainingSet
    recipe: RecipeSpec
    augment: Augment
    """`recipe.augment`, or NO_AUGMENT."""

    @cached_property
    def pass_count(self) -> int:
        """Augmented copies per image: 1, or an even number that keeps augmentation noise low."""
        augment = self.augment
        has_flip = augment.flip + augment.vertical_flip + augment.diagonal_flip > 0
        has_size_range = augment.size_sampling == "range" or augment.size_factor != (1, 1)
        if has_size_range or augment.zoom_out or augment.crop != "none" or augment.steps:
            max_passes = MAX_PASSES
        else:
            # Passes are stratified, so this many cover every size with and without a flip.
            size_count = max(len(augment.sizes), 1)
            max_passes = 1 if size_count == 1 and not has_flip else min(2 * size_count, MAX_PASSES)
        box_count = max(len(self.training_set.annotation_indices), 1)
        pass_count = min(math.ceil(_SUFFICIENT_BOX_COUNT / box_count), max_passes)
        return pass_count if pass_count == 1 else pass_count + pass_count % 2

    def augment_images(
        self, image_indices: Array, pass_count: int
    ) -> tuple[AugmentedImages, InputTransforms]:
        """Augment and resize some images. The result is deterministic for a given seed.

        Args:
            image_indices: (I,) int indices into the TrainingSet's images.
            pass_count: The number of augmented copies of each image.

        Returns:
            V = I × pass_count augmented images, with the copies of an image adjacent, and the
            transforms that map other boxes, such as proposals, into them.
        """
        training_set, recipe = self.training_set, self.recipe
        positions, pass_indices = expand_ranges(
            np.zeros_like(image_indices), np.full_like(image_indices, pass_count)
        )
        source_indices = image_indices.take(positions)
        box_image_indices, box_indices = expand_ranges(
            training_set.box_offsets.take(source_indices),
            training_set.box_counts.take(source_indices),
        )
        original_boxes = training_set.corners.take(box_indices, axis=1)

        state = TransformState(
            image_sizes=training_set.image_sizes.take(source_indices, axis=1),
            flip_mask=np.zeros((2, len(source_indices)), bool),
            initial_boxes=original_boxes,
            box_image_indices=box_image_indices,
            kept_mask=np.ones(len(box_indices), bool),
        )
        image_keys = training_set.random_keys.take(source_indices)
        random = RandomSource.from_image_keys(image_keys, pass_indices, pass_count)
        pipeline = PipelineBuilder(
            recipe.resize, self.augment, recipe.pixel_offset
        ).build_pipeline()
        state = pipeline.apply(state, random)
        transforms = InputTransforms(
            recipe, TransformList(state.transforms), state.image_sizes, state.flip_mask
        )

        integer_mask = training_set.integer_mask.take(box_indices)
        boxes = transforms.to_input(original_boxes, box_image_indices, integer_mask)
        kept_mask = state.kept_mask & _exceeds_min_sides(boxes, state, recipe.resize.min_sides)
        if recipe.pixel_offset:
            # Adding pixel_offset would give a positive side to a box with x2 < x1 or y2 < y1.
            kept_mask &= (original_boxes[2:] >= original_boxes[:2]).all(axis=0)
        images = AugmentedImages(
            source_indices,
            state.image_sizes,
            counts_to_offsets(np.bincount(box_image_indices, minlength=len(source_indices))),
            box_image_indices,
            box_indices,
            boxes,
            state.is_normalized,
        )
        return images.select_boxes(kept_mask), transforms
