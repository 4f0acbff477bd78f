"""Recover the settings that a torchvision anchor generator was constructed with.

A generator computes its cell anchors once, in its constructor. Assigning `sizes`, `scales` or
`aspect_ratios` later has no effect on training. If those attributes do not reproduce the computed
anchors, the settings are inferred from the anchors.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deltastats.utils.errors import InputError

Numbers = list[float]
LevelSettings = tuple[Numbers, Numbers]
"""One level's sizes and ratios."""

# Numbers of decimals to try; the result has the fewest that reproduce the anchors.
_DECIMAL_COUNTS = range(10)
_NO_SOLUTION_MESSAGE = (
    "the anchor generator's anchors were assigned directly, and no sizes and ratios produce them; "
    "measure this model with deltastats.record"
)


def _round_values(values: Sequence[float], decimals: int) -> Numbers:
    return [round(float(value), decimals) for value in values]


def _reproduces_anchors(generator: Any, level: LevelSettings, cell_anchors: Any) -> bool:
    if not all(values and min(values) > 0 for values in level):
        return False
    # With mixed precision, the generator stores its anchors in a narrower dtype.
    return bool(generator.generate_anchors(*level).to(cell_anchors).equal(cell_anchors))


def _solve_level(half_sides: np.ndarray) -> LevelSettings | None:
    """Return sizes and ratios that round to `half_sides` (R, S, 2), or None if there are none.

    The logarithm of a half-side is linear in ln(size / 2) and ln √ratio, so this is a linear
    program. It maximizes the margin to the rounding boundaries.
    """
    from scipy.optimize import linprog

    ratio_count, size_count, _ = half_sides.shape
    rows, upper_bounds = [], []
    for ratio_index, size_index, axis in np.ndindex(half_sides.shape):
        coefficients = np.zeros(size_count + ratio_count)
        coefficients[size_index] = 1
        coefficients[size_count + ratio_index] = 1 if axis else -1
        half_side = half_sides[ratio_index, size_index, axis]
        rows += [[*coefficients, 1], [*-coefficients, 1]]
        upper_bounds += [np.log(half_side + 0.5), -np.log(max(half_side - 0.5, 0.1))]
    objective = [0] * (size_count + ratio_count) + [-1]
    solution = linprog(objective, rows, upper_bounds, bounds=(None, None))
    if not solution.success:
        return None
    return (2 * np.exp(solution.x[:size_count])).tolist(), np.exp(
        2 * solution.x[size_count:-1]
    ).tolist()


def _minimize_decimals(generator: Any, level: LevelSettings, cell_anchors: Any) -> LevelSettings:
    """Round each value of `level` to the fewest decimals that still reproduce `cell_anchors`."""
    sizes, ratios = map(list, level)
    for values in (sizes, ratios):
        for index, exact in enumerate(values):
            for candidate in (*(round(exact, decimals) for decimals in _DECIMAL_COUNTS), exact):
                values[index] = candidate
                if _reproduces_anchors(generator, (sizes, ratios), cell_anchors):
                    break
    return sizes, ratios


def _infer_level(generator: Any, cell_anchors: Any) -> LevelSettings:
    half_sides = np.array(cell_anchors[:, 2:].tolist())
    count = len(half_sides)
    for size_count in (number for number in range(1, count + 1) if count % number == 0):
        level = _solve_level(half_sides.reshape(-1, size_count, 2))
        if level and _reproduces_anchors(generator, level, cell_anchors):
            return _minimize_decimals(generator, level, cell_anchors)
    raise InputError(_NO_SOLUTION_MESSAGE)


def _read_level_attributes(generator: Any, index: int) -> LevelSettings | None:
    """Return the generator's sizes and ratios for level `index`, or None if they are malformed."""
    try:
        sizes, ratios = generator.sizes[index], generator.aspect_ratios[index]
        return list(map(float, sizes)), list(map(float, ratios))
    except (IndexError, TypeError):
        return None


def read_anchor_levels(generator: Any) -> tuple[list[LevelSettings], bool]:
    """Return the levels of an AnchorGenerator, and whether its attributes match them."""
    levels, matches_attributes = [], True
    for index, cell_anchors in enumerate(generator.cell_anchors):
        level = _read_level_attributes(generator, index)
        if not level or not _reproduces_anchors(generator, level, cell_anchors):
            level, matches_attributes = _infer_level(generator, cell_anchors), False
        levels.append(level)
    return levels, matches_attributes


def _reproduces_default_boxes(generator: Any, scales: Numbers, ratios: list[Numbers]) -> bool:
    built_sizes = generator._wh_pairs
    if len(ratios) != len(built_sizes) or len(scales) <= len(built_sizes):
        return False
    pairs = zip(type(generator)(ratios, scales=scales)._wh_pairs, built_sizes, strict=True)
    return all(candidate.equal(actual.cpu()) for candidate, actual in pairs)


def _make_ssd_levels(scales: Numbers, ratios: list[Numbers]) -> list[LevelSettings]:
    return [(scales[index : index + 2], level_ratios) for index, level_ratios in enumerate(ratios)]


def read_default_box_levels(generator: Any) -> tuple[list[LevelSettings], bool]:
    """Return the levels of a DefaultBoxGenerator, and whether its attributes match them."""
    scales = list(map(float, generator.scales))
    ratios = [list(map(float, level)) for level in generator.aspect_ratios]
    if _reproduces_default_boxes(generator, scales, ratios):
        return _make_ssd_levels(scales, ratios), True
    # Widths and heights (A, 2): the square, the intermediate square, then two boxes per ratio.
    built_sizes = [np.array(pairs.tolist()) for pairs in generator._wh_pairs]
    exact_scales = [pairs[0, 0] for pairs in built_sizes] + [
        built_sizes[-1][1, 0] ** 2 / built_sizes[-1][0, 0]
    ]
    for decimals in _DECIMAL_COUNTS:
        scales = _round_values(exact_scales, decimals)
        ratios = [_round_values(pairs[2::2, 0] / pairs[2::2, 1], decimals) for pairs in built_sizes]
        if all(map(all, ratios)) and _reproduces_default_boxes(generator, scales, ratios):
            break
    # If no rounding reproduces the boxes, the result is accurate to float32 precision.
    return _make_ssd_levels(scales, ratios), False
