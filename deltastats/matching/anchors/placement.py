"""Shift base anchors to their grid cells along one axis, with each framework's rounding."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deltastats.utils.ragged import Array


@dataclass
class AxisAnchors:
    """Base anchors and their cells along one axis. The arrays broadcast against each other."""

    base_low: Array
    """The base anchor's x1 or y1, relative to its cell."""
    base_high: Array
    """The base anchor's x2 or y2, relative to its cell."""
    cell_indices: Array
    """float32 column or row indices."""
    cell_offsets: Array | None
    """The position of the anchor's center within its cell, in cells; None for 0."""
    steps: Array
    """float32 distance between adjacent cells, in pixels."""
    canvas_side: float
    """The padded image's side at the test-time size, in pixels."""
    has_even_spacing: bool
    """Whether `steps` is canvas_side / cell count, rounded to float32."""

    @property
    def cell_centers(self) -> Array:
        """The anchor centers, in cells."""
        if self.cell_offsets is None:
            return self.cell_indices
        return self.cell_indices + self.cell_offsets

    @property
    def pixel_centers(self) -> Array:
        """The anchor centers, in float32 pixels."""
        return (self.cell_centers * self.steps).astype(np.float32, copy=False)

    @property
    def canvas_steps(self) -> Array:
        """The canvas side, in steps."""
        step_counts = self.canvas_side / self.steps
        return np.rint(step_counts) if self.has_even_spacing else step_counts


PlacementFunction = Callable[[AxisAnchors], tuple[Array, Array]]
"""Returns the low and high edges, in the units and precision that the framework matches in."""


def place_in_pixels(anchors: AxisAnchors) -> tuple[Array, Array]:
    """Add the base anchors to float32 centers, as most frameworks do."""
    centers = anchors.pixel_centers
    return centers + anchors.base_low, centers + anchors.base_high


def place_in_float64(anchors: AxisAnchors) -> tuple[Array, Array]:
    """Compute pixels in float64 and round them to float32, as effdet does."""
    steps = anchors.steps
    if anchors.has_even_spacing:
        steps = anchors.canvas_side / anchors.canvas_steps.astype(np.float64)
    centers = anchors.cell_centers * steps.astype(np.float64)
    low, high = centers + anchors.base_low, centers + anchors.base_high
    return low.astype(np.float32), high.astype(np.float32)


def place_and_denormalize(anchors: AxisAnchors) -> tuple[Array, Array]:
    """Compute normalized coordinates and convert them to pixels, as torchvision's SSD does."""
    centers = anchors.cell_centers.astype(np.float32) / anchors.canvas_steps
    low, high = centers + anchors.base_low, centers + anchors.base_high
    return low * anchors.canvas_side, high * anchors.canvas_side


def place_and_normalize_by_division(anchors: AxisAnchors) -> tuple[Array, Array]:
    """Compute pixels and divide them by the canvas side in float64, as Caffe does."""
    centers = anchors.pixel_centers.astype(np.float64)
    return (
        ((centers + anchors.base_low) / anchors.canvas_side).astype(np.float32),
        ((centers + anchors.base_high) / anchors.canvas_side).astype(np.float32),
    )


def place_and_normalize_by_reciprocal(anchors: AxisAnchors) -> tuple[Array, Array]:
    """Compute pixels and multiply by 1 / canvas side, as TensorFlow's multiscale generator does."""
    low, high = place_in_pixels(anchors)
    reciprocal = np.float32(1) / np.float32(anchors.canvas_side)
    return low * reciprocal, high * reciprocal


def place_in_normalized_coordinates(anchors: AxisAnchors) -> tuple[Array, Array]:
    """Compute normalized coordinates directly, as TensorFlow's SSD generator does."""
    steps = 1 / anchors.canvas_steps
    centers = anchors.cell_indices * steps
    if anchors.cell_offsets is not None:
        centers = centers + anchors.cell_offsets.astype(np.float32) * steps
    return centers + anchors.base_low, centers + anchors.base_high
