"""Deterministic, invertible transforms of box coordinates.

A pipeline step draws its random parameters and records them as a BoxTransform. The transforms are
then applied to both ground truth and proposals, in the framework's operation order and precision,
because the last bit of a coordinate can decide an IoU tie.

Parameters are (2, V) arrays: an x and a y value for each augmented image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deltastats.geometry.boxes import clip_boxes
from deltastats.utils.ragged import Array


def _gather_per_box(values: Array, image_indices: Array, boxes: Array) -> Array:
    """Return the entry of `values` (..., V) for each box, in the dtype of `boxes`."""
    return values.astype(boxes.dtype).take(image_indices, axis=-1)


def _reshape_to_points(boxes: Array) -> Array:
    """Return a (corner, axis, N) view that shares memory with `boxes`."""
    return boxes.reshape(2, 2, boxes.shape[1])


class BoxTransform:
    """A coordinate transform with separate parameters for each of V augmented images."""

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        """Transform `boxes`, which may be overwritten.

        Args:
            boxes: (4, N) C-contiguous float x1, y1, x2, y2.
            image_indices: (N,) int. The augmented image of each box.
            integer_mask: (N,) bool, True for boxes stored as four integers; None if unknown.

        Returns:
            (4, N) transformed boxes.
        """
        raise NotImplementedError

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        """Undo `apply`. Clipping and truncation have no inverse and leave `boxes` unchanged."""
        return boxes


@dataclass
class TranslateTransform(BoxTransform):
    offsets: Array

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        points = _reshape_to_points(boxes)
        points += _gather_per_box(self.offsets, image_indices, boxes)
        return boxes

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        return TranslateTransform(-self.offsets).apply(boxes, image_indices, None)


@dataclass
class ScaleTransform(BoxTransform):
    factors: Array
    truncates_integers: bool = False
    """Truncate the boxes in `integer_mask` after scaling, as Detectron2's integer arrays do."""

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        points = _reshape_to_points(boxes)
        with np.errstate(over="ignore"):
            points *= _gather_per_box(self.factors, image_indices, boxes)
        if self.truncates_integers and integer_mask is not None:
            np.trunc(boxes, out=boxes, where=integer_mask)
        return boxes

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        return ScaleTransform(1 / self.factors).apply(boxes, image_indices, None)


@dataclass
class NormalizeTransform(BoxTransform):
    """Convert pixels to float32 normalized coordinates."""

    image_sizes: Array

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        points = _reshape_to_points(boxes)
        points /= _gather_per_box(self.image_sizes, image_indices, boxes)
        return boxes.astype(np.float32, copy=False)

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        return ScaleTransform(self.image_sizes).apply(boxes, image_indices, None)


@dataclass
class ClipTransform(BoxTransform):
    """Clip coordinates to [0, max_coordinates]."""

    max_coordinates: Array

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        clip_boxes(boxes, _gather_per_box(self.max_coordinates, image_indices, boxes))
        return boxes


@dataclass
class FlipTransform(BoxTransform):
    """Map each coordinate c to max_coordinates - c on the axes that `flip_mask` selects."""

    flip_mask: Array
    max_coordinates: Array

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        for axis in np.flatnonzero(self.flip_mask.any(axis=1)):
            edges = _reshape_to_points(boxes)[:, axis]
            flipped_edges = (
                _gather_per_box(self.max_coordinates[axis], image_indices, boxes) - edges[::-1]
            )
            edges[:] = np.where(self.flip_mask[axis].take(image_indices), flipped_edges, edges)
        return boxes

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        return self.apply(boxes, image_indices, None)


class TransposeTransform(BoxTransform):
    """Swap x and y."""

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        return boxes.take([1, 0, 3, 2], axis=0)

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        return self.apply(boxes, image_indices, None)


@dataclass
class TransformList(BoxTransform):
    """Apply `transforms` in order."""

    transforms: Sequence[BoxTransform]

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        for transform in self.transforms:
            boxes = transform.apply(boxes, image_indices, integer_mask)
        return boxes

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        for transform in reversed(self.transforms):
            boxes = transform.apply_inverse(boxes, image_indices)
        return boxes


@dataclass
class ConditionalTransform(BoxTransform):
    """Apply `transform`, whose parameters cover a subset of the images, to that subset only."""

    subset_indices: Array
    """(V,) index of each image within the subset, or -1 if it is not in the subset."""
    transform: BoxTransform

    def _select_boxes(self, image_indices: Array) -> tuple[Array, Array]:
        """Return the indices of the subset's boxes, and their image indices within the subset."""
        subset_indices = self.subset_indices.take(image_indices)
        box_indices = np.flatnonzero(subset_indices >= 0)
        return box_indices, subset_indices.take(box_indices)

    def apply(self, boxes: Array, image_indices: Array, integer_mask: Array | None) -> Array:
        box_indices, subset_indices = self._select_boxes(image_indices)
        if integer_mask is not None:
            integer_mask = integer_mask.take(box_indices)
        subset_boxes = boxes.take(box_indices, axis=1)
        boxes[:, box_indices] = self.transform.apply(subset_boxes, subset_indices, integer_mask)
        return boxes

    def apply_inverse(self, boxes: Array, image_indices: Array) -> Array:
        box_indices, subset_indices = self._select_boxes(image_indices)
        subset_boxes = boxes.take(box_indices, axis=1)
        boxes[:, box_indices] = self.transform.apply_inverse(subset_boxes, subset_indices)
        return boxes
