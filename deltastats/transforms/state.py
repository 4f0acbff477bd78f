"""The state that pipeline steps pass to each other, and the interface of a step."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from deltastats.geometry.boxes import compute_sides, has_positive_area
from deltastats.transforms.box_transforms import BoxTransform, TransformList, TranslateTransform
from deltastats.transforms.random_source import RandomSource
from deltastats.utils.ragged import Array


@dataclass(frozen=True)
class TransformState:
    """V images and their N boxes, grouped by image, part of the way through the pipeline.

    Steps append to `transforms`, which are applied to the boxes once, after the last step.
    """

    image_sizes: Array
    """(2, V) width and height in pixels, after `transforms`."""
    flip_mask: Array
    """(2, V) bool: whether each image is now flipped horizontally, and vertically."""
    initial_boxes: Array
    """(4, N) x1, y1, x2, y2 before `transforms`."""
    box_image_indices: Array
    """(N,) the image of each box."""
    kept_mask: Array
    """(N,) bool, False for the boxes that a step has dropped."""
    transforms: tuple[BoxTransform, ...] = ()
    is_normalized: bool = False
    """Whether `transforms` end in normalized coordinates instead of pixels."""

    @property
    def image_extents(self) -> Array:
        """(2, V) `image_sizes` in the current units of the boxes."""
        return np.ones_like(self.image_sizes) if self.is_normalized else self.image_sizes

    def compute_boxes(self) -> Array:
        """Return the (4, N) float64 boxes after `transforms`, for a step that depends on them."""
        boxes = self.initial_boxes.astype(np.float64, order="C")
        return TransformList(self.transforms).apply(boxes, self.box_image_indices, None)

    def add_transform(
        self, transform: BoxTransform, image_sizes: Array | None = None
    ) -> "TransformState":
        """Return the state after `transform`, with new `image_sizes` if it changes them."""
        previous = self.transforms
        if (
            isinstance(transform, TranslateTransform)
            and previous
            and isinstance(last := previous[-1], TranslateTransform)
        ):
            # One addition has less rounding error than two, and takes half the time.
            previous, transform = (
                previous[:-1],
                TranslateTransform(last.offsets + transform.offsets),
            )
        image_sizes = self.image_sizes if image_sizes is None else image_sizes
        return replace(self, transforms=(*previous, transform), image_sizes=image_sizes)

    def filter_boxes(self, box_mask: Array) -> "TransformState":
        """Return the state with the boxes outside `box_mask` (N,) dropped."""
        return replace(self, kept_mask=self.kept_mask & box_mask)

    def crop_images(self, windows: Array) -> "TransformState":
        """Crop to `windows`, (4, V) corners in pixels. Boxes are neither clipped nor dropped."""
        translation = TranslateTransform(-windows[:2])
        return self.add_transform(translation, compute_sides(windows).astype(np.float64))

    def drop_outside_boxes(self) -> "TransformState":
        """Return the state with the boxes that do not intersect their image dropped."""
        boxes = self.compute_boxes()
        extents = self.image_extents.take(self.box_image_indices, axis=1)
        clipped_boxes = np.concatenate([np.maximum(boxes[:2], 0), np.minimum(boxes[2:], extents)])
        return self.filter_boxes(has_positive_area(clipped_boxes))


class PipelineStep(Protocol):
    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        """Return `state` after this step, with any random parameters drawn from `random`."""
