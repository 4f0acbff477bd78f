"""Families of systematic errors, as transforms that map labels to detections.

In all methods, boxes are (4, N) corners, and `sizes` (2, N) are the sizes of their images.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deltastats.geometry.boxes import compute_centers, compute_sides
from deltastats.geometry.coder import decode_deltas
from deltastats.stats.residuals.results import TransformKind
from deltastats.utils.ragged import Array

_MIN_CENTER = 0.5
"""In pixels. Keeps the ratio of two centers positive and finite."""
_MIN_SCALE, _REWEIGHTING_STEPS = 1e-3, 4


@dataclass(frozen=True)
class ErrorModel(ABC):
    """A family of transforms."""

    kind: TransformKind
    penalty: float = field(default=0, kw_only=True)
    """The mean IoU by which it must beat a simpler family that may be the same transform."""

    @abstractmethod
    def fit(self, labels: Array, detections: Array, sizes: Array) -> "FittedTransform":
        """Fit the parameters to N >= 1 pairs, some of which may be wrong."""

    @abstractmethod
    def undo(self, parameters: Array, detections: Array, sizes: Array) -> Array:
        """Apply the inverse of the transform with the column of `parameters`."""

    def to_values(self, parameters: Array) -> Array:
        """Convert `parameters` to the values that are reported."""
        return parameters


class SimpleErrorModel(ErrorModel):
    """A family with one parameter for x and one for y, which a single pair determines."""

    @abstractmethod
    def estimate_parameters(self, labels: Array, detections: Array, sizes: Array) -> Array:
        """Return the (2, N) parameters that would explain each pair by itself."""

    @abstractmethod
    def get_resolution(self, labels: Array) -> float:
        """Return a parameter difference that changes the IoU noticeably but not entirely."""

    def fit(self, labels: Array, detections: Array, sizes: Array) -> "FittedTransform":
        estimates = self.estimate_parameters(labels, detections, sizes)
        return FittedTransform(self, np.median(estimates, axis=1, keepdims=True))


class FittedTransform(NamedTuple):
    model: ErrorModel
    parameters: Array

    def undo(self, detections: Array, sizes: Array) -> Array:
        return self.model.undo(self.parameters, detections, sizes)


class _PixelOffset(SimpleErrorModel):
    def estimate_parameters(self, labels: Array, detections: Array, sizes: Array) -> Array:
        return compute_centers(detections) - compute_centers(labels)

    def undo(self, parameters: Array, detections: Array, sizes: Array) -> Array:
        return detections - np.tile(parameters, (2, 1))

    def get_resolution(self, labels: Array) -> float:
        return 0.25 * float(np.median(compute_sides(labels)))


class _RelativeShift(SimpleErrorModel):
    """An offset in units of the box's width and height."""

    def estimate_parameters(self, labels: Array, detections: Array, sizes: Array) -> Array:
        return (compute_centers(detections) - compute_centers(labels)) / compute_sides(detections)

    def undo(self, parameters: Array, detections: Array, sizes: Array) -> Array:
        return detections - np.tile(parameters * compute_sides(detections), (2, 1))

    def get_resolution(self, labels: Array) -> float:
        return 0.15


class _BoxSize(SimpleErrorModel):
    """A scale about the center of each box. The parameters are logarithms."""

    def estimate_parameters(self, labels: Array, detections: Array, sizes: Array) -> Array:
        return np.log(compute_sides(detections) / compute_sides(labels))

    def undo(self, parameters: Array, detections: Array, sizes: Array) -> Array:
        return decode_deltas(np.concatenate([np.zeros((2, 1)), -parameters]), detections)

    def get_resolution(self, labels: Array) -> float:
        return 0.15

    def to_values(self, parameters: Array) -> Array:
        return np.exp(parameters)


@dataclass(frozen=True)
class _Resize(SimpleErrorModel):
    """A scale about the origin by exp(parameters) / `get_length(sizes)`."""

    get_length: Callable[[Array], Array | float]
    keeps_aspect: bool = True
    is_padded: bool = False
    """If True, each image is first centered in a square."""

    def _compute_padding(self, sizes: Array) -> Array:
        return (sizes.max(axis=0) - sizes) / 2 if self.is_padded else np.zeros((2, 1))

    def estimate_parameters(self, labels: Array, detections: Array, sizes: Array) -> Array:
        label_centers = compute_centers(labels) + self._compute_padding(sizes)
        centers = np.array([compute_centers(detections), label_centers]).clip(_MIN_CENTER)
        if self.keeps_aspect:
            centers[:] = centers.sum(axis=1, keepdims=True)
        scales = centers[0] / centers[1]
        return np.log(scales * self.get_length(sizes))

    def undo(self, parameters: Array, detections: Array, sizes: Array) -> Array:
        scales = np.exp(parameters) / self.get_length(sizes)
        corners = detections.reshape(2, 2, -1) / scales - self._compute_padding(sizes)
        return corners.reshape(4, -1)

    def get_resolution(self, labels: Array) -> float:
        return 0.02

    def to_values(self, parameters: Array) -> Array:
        return np.exp(parameters)


class _ScaleAndOffset(ErrorModel):
    """A scale about the origin, then an offset. The parameters are x and y of each."""

    def fit(self, labels: Array, detections: Array, sizes: Array) -> FittedTransform:
        """Regress the detections' corners on the labels', reweighted by Cauchy's function."""
        x, y = (np.hstack([boxes[:2], boxes[2:]]) for boxes in (labels, detections))
        weights = precisions = np.tile(compute_sides(labels), 2) ** -2.0
        for _ in range(_REWEIGHTING_STEPS):
            x_mean, y_mean = (np.average(v, 1, weights, keepdims=True) for v in (x, y))
            covariance, variance = (np.sum(weights * (x - x_mean) * v, 1) for v in (y, x - x_mean))
            scales = (covariance / variance).clip(_MIN_SCALE)[:, None]
            offsets = y_mean - scales * x_mean
            errors = (y - scales * x - offsets) ** 2 * precisions
            weights = precisions / (1 + errors / (4 * np.median(errors) + 1e-12))
        return FittedTransform(self, np.concatenate([scales, offsets]))

    def undo(self, parameters: Array, detections: Array, sizes: Array) -> Array:
        return ((detections.reshape(2, 2, -1) - parameters[2:]) / parameters[:2]).reshape(4, -1)


SCALE_AND_OFFSET = _ScaleAndOffset("scale-offset", penalty=0.02)
SIMPLE_MODELS = (
    _PixelOffset("offset"),
    _RelativeShift("shift"),
    _BoxSize("box-size"),
    _Resize("scale", lambda sizes: 1.0, keeps_aspect=False),
    _Resize("long-side", lambda sizes: sizes.max(axis=0), penalty=0.01),
    _Resize("short-side", lambda sizes: sizes.min(axis=0), penalty=0.011),
    _Resize("warp", lambda sizes: sizes, keeps_aspect=False, penalty=0.015),
    _Resize("letterbox", lambda sizes: sizes.max(axis=0), is_padded=True, penalty=0.015),
)


def select_best_transform(
    candidates: list[tuple[FittedTransform, float]],
) -> tuple[FittedTransform, float]:
    """Return the (transform, mean IoU) with the highest IoU after its model's penalty."""
    return max(candidates, key=lambda candidate: candidate[1] - candidate[0].model.penalty)
