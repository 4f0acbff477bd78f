"""The search space of a recipe's anchors: the settings that its framework's config can express.

The pyramid levels and the number of anchors per cell are fixed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec import structs

from deltastats.recipe.anchors import Anchors, AnchorShapeRule
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.ragged import Array

_DECADE = (10, 11, 12, 14, 16, 18, 20, 22, 25, 28, 32, 36, 40, 45, 50, 56, 64, 72, 80, 90)
"""One decade of round candidate values, each about an eighth above the previous one."""

PIXEL_SIZES = (3, 4, 5, 6, 7, 8, 9, *(step * decade for decade in (1, 10, 100) for step in _DECADE))
RELATIVE_SIZES = (*(step / decade for decade in (1000, 100) for step in _DECADE), 1, 1.1)
"""Anchor sizes as fractions of the input side."""
RATIOS_ABOVE_ONE = (1.2, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, 40, 50)
RATIOS = (
    *(0.02, 0.025, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.12, 0.15, 0.2, 0.25, 0.3, 0.4),
    *(0.5, 0.6, 0.7, 0.8, 1, *RATIOS_ABOVE_ONE),
)
LEVEL_MULTIPLIERS = (1, 1.5, 2, 3, 4, 6, 8)
"""Multipliers for the anchor sizes of a coarse pyramid level."""


Values = tuple[float, ...]
SearchPoint = tuple[Values, ...]
"""A point in a SearchSpace: the values of each dimension."""

MIN_SIZE_FACTOR, MIN_RATIO_FACTOR = 1.2, 1.3
"""Minimum factor between consecutive values. Closer anchors are near-duplicates."""
MIN_SIZE_IN_STRIDES = 0.75
"""Minimum anchor size in strides. A smaller anchor covers little of its cell."""
_DISTINCT_FACTOR = 1.001
"""A minimum factor that only requires distinct values."""

_OCTAVE_RULES: tuple[AnchorShapeRule, ...] = ("stretched", "multiscale")
"""Shape rules whose config has one scale; the other sizes divide its octave evenly."""
_SINGLE_SCALE_RULES: tuple[AnchorShapeRule, ...] = ("multiscale",)
"""Shape rules that use the same scale on every level."""
_FIXED_LAST_SIZE_RULES: tuple[AnchorShapeRule, ...] = ("ssd-layers",)
"""Shape rules in which the size after the last level is always the input size."""
_FIXED_RATIO_RULES: tuple[AnchorShapeRule, ...] = ("integer",)
"""Shape rules with hard-coded ratios (py-faster-rcnn)."""


@dataclass(frozen=True)
class SearchDimension:
    """One searched setting: an ascending tuple of candidate values, at least `min_factor` apart."""

    candidate_values: Values
    min_factor: float = 1

    def is_valid(self, values: Values) -> bool:
        return all(high >= low * self.min_factor for low, high in pairwise(values))

    def find_nearest_values(self, target_values: Sequence[float] | Array) -> Values:
        """Return a valid tuple near `target_values`. Values repeat if candidates run out."""
        values: list[float] = []
        for target, ceiling in zip(
            sorted(target_values), self._find_highest_values(len(target_values)), strict=True
        ):
            floor = values[-1] * self.min_factor if values else 0
            available = [
                candidate for candidate in self.candidate_values if floor <= candidate <= ceiling
            ] or [ceiling]
            values.append(available[np.abs(np.log(np.divide(available, target))).argmin()])
        return tuple(values)

    def _find_highest_values(self, count: int) -> list[float]:
        """Return the highest valid list of `count` values."""
        values = [self.candidate_values[-1]]
        while len(values) < count:
            below = (
                candidate
                for candidate in self.candidate_values
                if candidate * self.min_factor <= values[0]
            )
            values.insert(0, max(below, default=self.candidate_values[0]))
        return values[:count]

    def shift_values(self, values: Values, value_indices: range, step: int) -> Values | None:
        """Move the values at `value_indices` by `step` candidates; return None if invalid."""
        candidate_indices = [
            self.candidate_values.index(value) + (step if i in value_indices else 0)
            for i, value in enumerate(values)
        ]
        if min(candidate_indices) < 0 or max(candidate_indices) >= len(self.candidate_values):
            return None
        shifted = tuple(self.candidate_values[index] for index in candidate_indices)
        return shifted if self.is_valid(shifted) else None


@dataclass(frozen=True)
class SearchSpace:
    dimensions: tuple[SearchDimension, ...]
    """Sizes, ratios and, for a pyramid, the size multipliers of the coarser levels."""
    initial_point: SearchPoint
    """The point nearest to the recipe's anchors."""
    build_anchors: Callable[[SearchPoint], Anchors]
    size_unit: float = 1
    """Number of input pixels that a size of 1 represents."""
    is_valid: Callable[[SearchPoint], bool] = lambda point: True
    """Constraint that involves more than the spacing within one dimension."""

    @property
    def has_level_multipliers(self) -> bool:
        return len(self.dimensions) > 2 and len(self.dimensions[2].candidate_values) > 1

    def uses_level_multipliers(self, point: SearchPoint) -> bool:
        return self.has_level_multipliers and point[2] != self.initial_point[2]


def _build_size_dimension(anchors: Anchors, min_factor: float, unit: float = 1) -> SearchDimension:
    candidates = RELATIVE_SIZES if anchors.traits.relative_sizes else PIXEL_SIZES
    min_size = MIN_SIZE_IN_STRIDES * anchors.strides[0] / unit
    return SearchDimension(
        tuple(size for size in candidates[:-1] if size >= min_size) + candidates[-1:], min_factor
    )


def _build_fixed_dimension(values: Sequence[float]) -> SearchDimension:
    """Return a dimension whose only valid tuple is `values`."""
    return SearchDimension(tuple(sorted(set(values))), min_factor=_DISTINCT_FACTOR)


def _build_pyramid_space(anchors: Anchors) -> SearchSpace:
    """Return the space of one size list and one ratio list for all levels, which share a head.

    The sizes of coarse levels have extra multipliers, for data with both very small and very large
    objects.
    """
    sizes, ratios = anchors.get_level_settings()[0]
    stride_ratios = [stride / anchors.strides[0] for stride in anchors.strides]
    uses_octaves = anchors.shapes in _OCTAVE_RULES
    dimensions = (
        _build_size_dimension(anchors, MIN_SIZE_FACTOR),
        _build_fixed_dimension(ratios)
        if anchors.shapes in _FIXED_RATIO_RULES
        else SearchDimension(RATIOS, MIN_RATIO_FACTOR),
        SearchDimension((1,) if anchors.shapes in _SINGLE_SCALE_RULES else LEVEL_MULTIPLIERS),
    )

    def build_anchors(point: SearchPoint) -> Anchors:
        finest_sizes, ratios, multipliers = point
        if uses_octaves:
            finest_sizes = tuple(finest_sizes[0] * 2 ** (k / len(sizes)) for k in range(len(sizes)))
        factors = np.multiply(stride_ratios, (1, *multipliers))
        level_sizes = tuple(map(tuple, np.outer(factors, finest_sizes).tolist()))
        base_sizes = anchors.base_sizes
        if anchors.shapes == "scaled":
            # MMDetection has one list of scales, so the multipliers go into the base sizes.
            has_multipliers = any(multiplier != 1 for multiplier in multipliers)
            base_sizes = tuple((factors * anchors.strides[0]).tolist()) if has_multipliers else ()
        return structs.replace(anchors, sizes=level_sizes, ratios=(ratios,), base_sizes=base_sizes)

    initial_point = (
        dimensions[0].find_nearest_values(sizes[:1] if uses_octaves else sizes),
        dimensions[1].find_nearest_values(ratios),
        (1,) * (len(stride_ratios) - 1),
    )
    return SearchSpace(dimensions, initial_point, build_anchors)


def _build_ssd_space(anchors: Anchors, input_side: int) -> SearchSpace:
    """Return the space of one size per level plus one; each level uses a prefix of the ratios."""
    unit = input_side if anchors.traits.relative_sizes else 1
    level_sizes = [sizes[0] for sizes, _ in anchors.get_level_settings()] + [anchors.sizes[-1][1]]
    size_dimension = _build_size_dimension(anchors, _DISTINCT_FACTOR, unit)
    last_size: Values = ()
    if anchors.shapes in _FIXED_LAST_SIZE_RULES:
        level_sizes, last_size = level_sizes[:-1], (1,)
        size_dimension = SearchDimension(
            tuple(size for size in size_dimension.candidate_values if size < 1), _DISTINCT_FACTOR
        )
    ratio_candidates = RATIOS_ABOVE_ONE if anchors.traits.mirrored_ratios else RATIOS
    dimensions = size_dimension, SearchDimension(ratio_candidates, MIN_RATIO_FACTOR)
    initial_point = (
        dimensions[0].find_nearest_values(level_sizes),
        dimensions[1].find_nearest_values(max(anchors.ratios, key=len)),
    )
    level_count = len(anchors.strides)
    min_sizes = np.minimum(
        initial_point[0][:level_count], np.multiply(anchors.strides, MIN_SIZE_IN_STRIDES / unit)
    )

    def build_anchors(point: SearchPoint) -> Anchors:
        sizes, ratios = point
        level_ratios = tuple(ratios[: len(old_ratios)] for old_ratios in anchors.ratios)
        return structs.replace(
            anchors, sizes=tuple(pairwise(sizes + last_size)), ratios=level_ratios
        )

    def is_valid(point: SearchPoint) -> bool:
        return bool((point[0][:level_count] >= min_sizes).all())

    return SearchSpace(dimensions, initial_point, build_anchors, unit, is_valid)


def build_search_space(recipe: RecipeSpec) -> SearchSpace:
    assert recipe.anchors is not None
    if recipe.anchors.traits.paired_sizes:
        return _build_ssd_space(recipe.anchors, min(recipe.resize.size))
    return _build_pyramid_space(recipe.anchors)
