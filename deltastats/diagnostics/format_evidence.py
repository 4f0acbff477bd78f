"""Geometric tests for boxes that were read in the wrong format or against swapped image sides.

Such boxes leave their images, but so do valid amodal boxes. Each test therefore requires evidence
that valid boxes do not produce, and returns an empty mask if the file is ambiguous.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from deltastats.utils.ragged import Array

MAX_NORMALIZED_VALUE = 1.5
"""A normalized coordinate exceeds 1 if its box overflows the image."""
_EDGE_TOLERANCE = 2
"""Pixels by which rounding and imprecise drawing may exceed an edge."""
_NEARLY_ALL_FRACTION = 0.9
_MIN_EVIDENCE_FRACTION = 0.15
"""Evidence must occur in this fraction of the images that it is to explain."""
_DEEP_OVERFLOW = 0.3
"""Valid boxes rarely have more than this fraction of a side outside; misread boxes often do."""
_WIDESPREAD_FRACTION = 0.25
"""Large boxes fit as corners anyway, so without other evidence this fraction must overflow."""
_MIN_EDGE_TEST_SIDE = 40
"""From this side length in pixels, a box rarely ends within a pixel of an edge by chance."""
_MIN_CORNER_BOX_COUNT = 3
"""One valid box in seven has w > x and h > y, as corners do, so this many rarely all have."""
_MIN_EXPECTED_NEAR_EDGE = 3.0
"""If this many boxes are expected near the top or left edge, observing none has p = 0.05."""


@dataclass
class SourceBoxes:
    """The B boxes of one source, on the I images that contain them. Coordinates are in pixels."""

    image_indices: Array
    """(B,) in [0, I)."""
    origins: Array
    """(2, B) top-left corners, as read."""
    sides: Array
    """(2, B) widths and heights, as read."""
    image_sizes: Array
    """(2, B) width and height of each box's image."""

    def find_images(self, box_mask: Array) -> Array:
        """Return a mask (I,) of the images with any True element in `box_mask`, (B,) or (2, B)."""
        image_mask = np.zeros(self.image_indices.max() + 1, bool)
        image_mask[self.image_indices[np.atleast_2d(box_mask).any(axis=0)]] = True
        return image_mask

    def find_fitting_images(self, minima: Array, maxima: Array) -> Array:
        """Return a mask (I,) of the images that contain all their boxes, given these corners."""
        is_outside = (minima < -_EDGE_TOLERANCE) | (maxima > self.image_sizes + _EDGE_TOLERANCE)
        return ~self.find_images(is_outside | (maxima <= minima))

    @cached_property
    def maxima(self) -> Array:
        return self.origins + self.sides

    @cached_property
    def overflow_image_mask(self) -> Array:
        """(I,) images with a box that leaves the image, as read."""
        return ~self.find_fitting_images(self.origins, self.maxima)

    @cached_property
    def overflow_fractions(self) -> Array:
        """(2, B) fraction of each side that lies beyond the right or bottom edge."""
        return np.maximum(self.maxima - self.image_sizes - _EDGE_TOLERANCE, 0) / self.sides

    def mirror(self) -> "SourceBoxes":
        """Return the sample flipped on both axes."""
        return replace(self, origins=self.image_sizes - self.maxima)

    def has_evidence(self, box_mask: Array, image_mask: Array) -> bool:
        """Return True if enough images of `image_mask` (I,) contain a box of `box_mask`."""
        if not image_mask.any():
            return False
        return bool(self.find_images(box_mask)[image_mask].mean() >= _MIN_EVIDENCE_FRACTION)

    def explains_overflow(self, resolved_mask: Array, overflow_fractions: Array) -> bool:
        """Return True if `resolved_mask` (I,) covers the overflow, and it is typical of misreading.

        People cut off by the bottom edge are common, so some boxes must overflow horizontally.
        """
        return (
            resolved_mask.sum() >= max(2, _NEARLY_ALL_FRACTION * self.overflow_image_mask.sum())
            and self.has_evidence(overflow_fractions > _DEEP_OVERFLOW, resolved_mask)
            and self.has_evidence(overflow_fractions[0] > 0, resolved_mask)
        )


def _extend_to_file(fitting_mask: Array, resolved_mask: Array) -> Array:
    """Return all fitting images if nearly all fit; otherwise only those with direct evidence."""
    return fitting_mask if fitting_mask.mean() >= _NEARLY_ALL_FRACTION else resolved_mask


def _has_widespread_overflow(boxes: SourceBoxes, resolved_mask: Array, fractions: Array) -> bool:
    return (
        resolved_mask.mean() >= _WIDESPREAD_FRACTION
        and boxes.has_evidence(fractions[1] > 0, resolved_mask)
        and boxes.explains_overflow(resolved_mask, fractions)
    )


def detect_corners_read_as_xywh(boxes: SourceBoxes, corner_area_mask: Array) -> Array:
    """Return the affected images (I,). `corner_area_mask` (B,): `area` agrees with corners."""
    fitting_mask = boxes.find_fitting_images(boxes.origins, boxes.sides)
    resolved_mask = fitting_mask & boxes.overflow_image_mask
    area_mask = fitting_mask & ~boxes.find_images(~corner_area_mask)
    mostly_outside_mask = boxes.find_images(boxes.overflow_fractions > 0.5)
    image_count = len(fitting_mask)
    # With wrong image sizes, many more boxes are mostly outside than corners explain.
    min_outside_count = max(2, image_count / 50, mostly_outside_mask.sum() / 3)
    if not (
        (resolved_mask & mostly_outside_mask).sum() >= min_outside_count
        # A mask's area agrees with the corners by chance for about one box in 200.
        or area_mask.sum() >= max(3, image_count / 20)
        or _has_widespread_overflow(boxes, resolved_mask, boxes.overflow_fractions)
    ):
        return np.zeros_like(fitting_mask)
    many_boxes_mask = fitting_mask & (np.bincount(boxes.image_indices) >= _MIN_CORNER_BOX_COUNT)
    evident_mask = resolved_mask | area_mask | many_boxes_mask
    return evident_mask if area_mask.any() else _extend_to_file(fitting_mask, evident_mask)


def detect_corners_read_as_centers(boxes: SourceBoxes) -> Array:
    """Return the affected images (I,). Such boxes overflow on all four sides."""
    fitting_mask = boxes.find_fitting_images(boxes.origins + boxes.sides / 2, boxes.sides)
    resolved_mask = fitting_mask & boxes.overflow_image_mask
    fractions = boxes.overflow_fractions + boxes.mirror().overflow_fractions
    is_detected = _has_widespread_overflow(boxes, resolved_mask, fractions)
    return _extend_to_file(fitting_mask, resolved_mask) & is_detected


def detect_centers_read_as_xywh(boxes: SourceBoxes) -> Array:
    """Return the images (I,) whose boxes lie half their size too far right and down."""
    half_sides = boxes.sides / 2
    true_maxima = boxes.origins + half_sides
    fitting_mask = boxes.find_fitting_images(boxes.origins - half_sides, true_maxima)
    resolved_mask = fitting_mask & boxes.overflow_image_mask
    # A center cannot have x < w / 2 or y < h / 2. Count the boxes that chance would put there.
    probabilities = np.minimum(half_sides / np.maximum(boxes.image_sizes - boxes.sides, 1), 1)
    expected_count = (1 - (1 - probabilities).prod(axis=0))[
        resolved_mask[boxes.image_indices]
    ].sum()
    # Read correctly, a truncated object ends exactly at the edge.
    at_edge = (np.abs(true_maxima - boxes.image_sizes) <= 1) & (boxes.sides >= _MIN_EDGE_TEST_SIDE)
    at_edge_count = (resolved_mask & boxes.find_images(at_edge)).sum()
    is_detected = at_edge_count >= max(3, boxes.overflow_image_mask.sum() / 4) or (
        expected_count >= _MIN_EXPECTED_NEAR_EDGE
        and boxes.explains_overflow(resolved_mask, boxes.overflow_fractions)
    )
    return _extend_to_file(fitting_mask, resolved_mask) & is_detected


def detect_sizes_read_as_corners(boxes: SourceBoxes, centered: bool) -> Array:
    """Return the images (I,) whose third and fourth numbers are w and h, but were read as x2, y2.

    Such boxes are reversed if w < x or h < y. A box drawn from its far corner is reversed too, but
    rarely stays inside its image when its corners are taken for a position and a size. `centered`
    selects whether the first two numbers are tested as the center or as the top-left corner.
    """
    true_origins = boxes.origins - boxes.maxima / 2 if centered else boxes.origins
    fitting_mask = boxes.find_fitting_images(true_origins, true_origins + boxes.maxima)
    reversed_box_mask = (boxes.sides < 0).any(axis=0)
    reversed_image_mask = boxes.find_images(reversed_box_mask)
    resolved_mask = fitting_mask & reversed_image_mask
    resolved_box_count = (reversed_box_mask & resolved_mask[boxes.image_indices]).sum()
    min_box_count = np.clip(_WIDESPREAD_FRACTION * len(reversed_box_mask), 3, 10)
    is_detected = (
        resolved_box_count >= min_box_count
        and resolved_mask.sum() >= _NEARLY_ALL_FRACTION * reversed_image_mask.sum()
    )
    is_whole_file = resolved_mask.mean() > 0.5
    image_mask = _extend_to_file(fitting_mask, resolved_mask) if is_whole_file else resolved_mask
    return image_mask & is_detected


def detect_swapped_sizes(boxes: SourceBoxes, verified_size_mask: Array) -> Array:
    """Return the images (I,) whose stated width and height are swapped.

    `verified_size_mask` (B,) selects the boxes whose image file has the stated size.
    """
    swapped = replace(boxes, image_sizes=boxes.image_sizes[::-1])
    resolved_mask = boxes.overflow_image_mask & ~swapped.overflow_image_mask
    return _confirm_swap(boxes, swapped, resolved_mask & ~boxes.find_images(verified_size_mask))


def detect_swapped_normalization(boxes: SourceBoxes) -> Array:
    """Return the images (I,) whose x values were divided by the height, and y by the width."""
    scales = boxes.image_sizes[::-1] / boxes.image_sizes
    rescaled = replace(boxes, origins=boxes.origins * scales, sides=boxes.sides * scales)
    return _confirm_swap(boxes, rescaled, boxes.overflow_image_mask & ~rescaled.overflow_image_mask)


def _confirm_swap(boxes: SourceBoxes, corrected: SourceBoxes, resolved_mask: Array) -> Array:
    """Return `resolved_mask` (I,) if the evidence for `corrected` suffices, else an empty mask."""
    is_overflowing = boxes.overflow_fractions > 0
    # One box past the short edge fits the swapped size by chance; many together do not.
    resolved_count = resolved_mask.sum()
    is_frequent = resolved_count >= 5 or (
        resolved_mask.mean() >= 1 / 3 and is_overflowing.sum() >= 2
    )
    ends_at_edge = np.abs(corrected.maxima - corrected.image_sizes) <= _EDGE_TOLERANCE
    is_too_long = boxes.sides > boxes.image_sizes + _EDGE_TOLERANCE
    evidence = (boxes.overflow_fractions > 0.5) | is_too_long | (is_overflowing & ends_at_edge)
    return resolved_mask & bool(
        is_frequent
        and boxes.has_evidence(evidence, resolved_mask)
        and resolved_count >= 0.7 * boxes.overflow_image_mask.sum()
    )


def detect_normalized_boxes(boxes: SourceBoxes) -> Array:
    """Return the images (I,) whose boxes are normalized coordinates that were read as pixels."""
    values = np.concatenate([boxes.origins, boxes.sides])
    image_mask = ~boxes.find_images(np.abs(values) > MAX_NORMALIZED_VALUE)
    image_mask &= boxes.find_images(values % 1 != 0)
    # One such image among many may contain an accidental click.
    return image_mask & bool(image_mask.sum() >= 2 or image_mask.mean() >= 0.2)
