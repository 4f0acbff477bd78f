"""Base anchors: the anchors of one grid cell, for each value of `anchors.shapes`.

Each generator reproduces one framework's operation order and precision, which decide IoU ties.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deltastats.matching.anchors import placement
from deltastats.recipe.anchors import Anchors, AnchorShapeRule
from deltastats.utils.ragged import Array

_REDUCED_LEVEL_SIZE = 0.1
"""The normalized side of the square on TensorFlow's first level, with `anchors.reduce_lowest`."""


@dataclass
class PyramidLevel:
    """The anchor settings of one feature map."""

    settings: Anchors
    index: int
    sizes: Sequence[float]
    ratios: Sequence[float]
    """Height / width."""
    canvas_size: Array
    """(2,) width and height of the padded image at the test-time size, in pixels."""
    steps: Array
    """(2,) x and y distance between adjacent cells on that canvas, in pixels."""

    @property
    def stride(self) -> float:
        return self.settings.strides[self.index]

    @property
    def base_size(self) -> float:
        return (self.settings.base_sizes or self.settings.strides)[self.index]


@dataclass
class BaseAnchors:
    corners: Array
    """(4, shapes) in the framework's order; in pixels, or normalized if sizes are relative."""
    cell_offset: Array | float = 0.0
    """The offset to add to a cell index, in cells: one value for both axes, or (2,)."""


class AnchorGenerator(NamedTuple):
    generate_base_anchors: Callable[[PyramidLevel], BaseAnchors]
    place_anchors: placement.PlacementFunction = placement.place_in_pixels


def _make_corners(sides: Array, center: float = 0) -> Array:
    """Return (4, shapes) corners around `center` from widths and heights `sides` (2, ...)."""
    sides = sides.reshape(2, -1)
    return np.concatenate([center - 0.5 * sides, center + 0.5 * sides])


def _compute_ratio_factors(ratios: Sequence[float]) -> Array:
    """Return the (2, ratios) float32 factors on width and height."""
    height_factors = np.sqrt(np.array(ratios, np.float32))
    return np.stack([1 / height_factors, height_factors])


def _compute_tensorflow_sides(
    scales: Array | Sequence[float], ratios: Array | Sequence[float]
) -> Array:
    """Return (2, ...) float32 sides from sqrt(width / height), as TensorFlow computes them."""
    width_factors = np.sqrt((1 / np.asarray(ratios)).astype(np.float32))
    scales = np.asarray(scales, np.float32)
    return np.stack([scales * width_factors, scales / width_factors])


def _generate_torchvision_anchors(level: PyramidLevel) -> BaseAnchors:
    sides = _compute_ratio_factors(level.ratios)[:, :, None] * np.array(level.sizes, np.float32)
    return BaseAnchors(np.rint(_make_corners(sides)), level.settings.offset)


def _generate_detectron2_anchors(level: PyramidLevel) -> BaseAnchors:
    widths = np.sqrt(np.array(level.sizes, np.float64)[:, None] ** 2 / level.ratios)
    sides = np.stack([widths, widths * level.ratios])
    return BaseAnchors(_make_corners(sides).astype(np.float32), level.settings.offset)


def _generate_mmdet_anchors(level: PyramidLevel) -> BaseAnchors:
    scales = (np.array(level.sizes) / level.base_size).astype(np.float32)
    ratio_factors = _compute_ratio_factors(level.ratios)
    if level.settings.size_major:
        sides = (level.base_size * scales)[:, None] * ratio_factors[:, None, :]
    else:
        sides = (level.base_size * ratio_factors)[:, :, None] * scales
    return BaseAnchors(_make_corners(sides, level.settings.offset * level.base_size))


def _generate_py_faster_rcnn_anchors(level: PyramidLevel) -> BaseAnchors:
    widths = np.rint(np.sqrt(level.stride**2 / np.array(level.ratios)))
    unit_sides = np.stack([widths, np.rint(widths * level.ratios)])
    sides = unit_sides[:, :, None] * (np.array(level.sizes) / level.stride)
    return BaseAnchors(_make_corners(sides, level.settings.offset * level.stride))


def _generate_effdet_anchors(level: PyramidLevel) -> BaseAnchors:
    # If the input size is not divisible by the stride, sizes are scaled by step / stride.
    square_sides = np.outer(level.steps / level.stride, level.sizes)
    ratio_factors = np.array(
        [level.settings.compute_ratio_factors(ratio) for ratio in level.ratios]
    ).T
    sides = square_sides[:, :, None] * ratio_factors[:, None, :]
    return BaseAnchors(_make_corners(sides), level.settings.offset)


def _generate_tensorflow_grid_anchors(level: PyramidLevel) -> BaseAnchors:
    scales, ratios = np.meshgrid(np.array(level.sizes) / level.base_size, level.ratios)
    sides = _compute_tensorflow_sides(scales, ratios) * np.float32(level.base_size)
    return BaseAnchors(_make_corners(sides), level.settings.offset)


def _generate_tensorflow_multiscale_anchors(level: PyramidLevel) -> BaseAnchors:
    # The offset is 0 on an axis whose canvas side is not divisible by the stride.
    cell_offset = np.where(level.canvas_size % level.stride == 0, level.settings.offset, 0.0)
    return BaseAnchors(_generate_tensorflow_grid_anchors(level).corners, cell_offset)


def _generate_torchvision_ssd_anchors(level: PyramidLevel) -> BaseAnchors:
    size, intermediate_size = level.sizes[0], math.sqrt(level.sizes[0] * level.sizes[1])
    shapes = [(size, size), (intermediate_size, intermediate_size)]
    for factor in map(math.sqrt, level.ratios):
        shapes += [(size * factor, size / factor), (size / factor, size * factor)]
    sides = np.array(shapes, np.float32).T
    if level.settings.cap_at_image:
        sides = np.minimum(sides, 1)
    return BaseAnchors(_make_corners(sides), level.settings.offset)


def _generate_mmdet_ssd_anchors(level: PyramidLevel) -> BaseAnchors:
    size, next_size = level.sizes
    ratios = [1, 1, *(value for ratio in level.ratios for value in (1 / ratio, ratio))]
    sides = size * _compute_ratio_factors(ratios)
    sides[:, 1] *= math.sqrt(next_size / size)
    return BaseAnchors(_make_corners(sides, level.settings.offset * level.stride))


def _generate_caffe_ssd_anchors(level: PyramidLevel) -> BaseAnchors:
    size, next_size = level.sizes
    ratios = [1, 1, *(value for ratio in level.ratios for value in (ratio, 1 / ratio))]
    width_factors = np.sqrt(np.array(ratios, np.float32))
    sides = np.stack([size * width_factors, size / width_factors])
    sides[:, 1] = math.sqrt(size * next_size)
    return BaseAnchors(_make_corners(sides), level.settings.offset)


def _generate_tensorflow_ssd_anchors(level: PyramidLevel) -> BaseAnchors:
    # Sizes are fractions of the shorter side of the input.
    size, next_size = level.sizes
    shapes = [(size, ratio) for ratio in level.ratios]
    if level.index == 0 and level.settings.reduce_lowest:
        shapes = [(_REDUCED_LEVEL_SIZE, 1), (size, 0.5), (size, 2)]
    elif level.settings.between_ratio:
        shapes.append((math.sqrt(size * next_size), level.settings.between_ratio))
    canvas_size = level.canvas_size.astype(np.float32)
    sides = (
        _compute_tensorflow_sides(*np.array(shapes).T) * (canvas_size.min() / canvas_size)[:, None]
    )
    return BaseAnchors(_make_corners(sides), level.settings.offset)


ANCHOR_GENERATORS: dict[AnchorShapeRule, AnchorGenerator] = {
    "rounded": AnchorGenerator(_generate_torchvision_anchors),
    "area": AnchorGenerator(_generate_detectron2_anchors),
    "scaled": AnchorGenerator(_generate_mmdet_anchors),
    "integer": AnchorGenerator(_generate_py_faster_rcnn_anchors),
    "stretched": AnchorGenerator(_generate_effdet_anchors, placement.place_in_float64),
    "grid": AnchorGenerator(_generate_tensorflow_grid_anchors),
    "multiscale": AnchorGenerator(
        _generate_tensorflow_multiscale_anchors, placement.place_and_normalize_by_reciprocal
    ),
    "ssd-relative": AnchorGenerator(
        _generate_torchvision_ssd_anchors, placement.place_and_denormalize
    ),
    "ssd-scaled": AnchorGenerator(_generate_mmdet_ssd_anchors),
    "ssd-normalised": AnchorGenerator(
        _generate_caffe_ssd_anchors, placement.place_and_normalize_by_division
    ),
    "ssd-layers": AnchorGenerator(
        _generate_tensorflow_ssd_anchors, placement.place_in_normalized_coordinates
    ),
}
