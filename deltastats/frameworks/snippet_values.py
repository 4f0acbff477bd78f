"""Conversions of recipe values that the exporters of several frameworks share.

A function raises UnsupportedSettingError if a value has no equivalent in the requested form.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from deltastats.frameworks.export_plan import ExportPlan, UnsupportedSettingError
from deltastats.recipe.anchors import Anchors
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.stage import StageRecipe

ConfigSetting = tuple[str, Any]
"""A dotted key of the framework's config, and its value."""

RESNET_LEVELS = range(2, 6)
"""The pyramid levels of a ResNet's four stages. Level n has stride 2**n."""
# Every framework stores anchor sizes as float32.
_FLOAT32_TOLERANCE = 1e-7


def format_literal(value: Any) -> str:
    """Return `value` as a Python literal. Lists and scalars are valid YAML and text proto too."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(format_literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, float):
        return np.format_float_positional(value + 0.0, trim="0")  # YAML parses 1e-05 as a string.
    return json.dumps(value) if isinstance(value, str) else repr(value)


def simplify_numbers(values: Iterable[float]) -> list[float]:
    """Return `values` with whole numbers as int: 32 instead of 32.0."""
    return [int(value) if float(value).is_integer() else float(value) for value in values]


def round_significant(values: Iterable[float]) -> list[float]:
    """Return `values` rounded to six significant digits."""
    return [float(f"{value:.6g}") for value in values]


def single_precision(values: Iterable[float]) -> list[float]:
    """Return the shortest decimal numbers that have the same float32 values as `values`."""
    return simplify_numbers(float(str(np.float32(value))) for value in values)


def compute_stds(stage: StageRecipe) -> list[float]:
    """Return the standard deviations that are equivalent to the weights of `stage`."""
    return round_significant(1 / weight for weight in stage.weights)


def reorder_y_first(values: list[float]) -> list[float]:
    """Reorder `values` from dx, dy, dw, dh to dy, dx, dh, dw."""
    dx, dy, dw, dh = values
    return [dy, dx, dh, dw]


def compute_positive_fraction(stage: StageRecipe) -> float:
    """Return a fraction for which `int(fraction * stage.batch)` equals `stage.cap`."""
    if not 0 < stage.cap <= stage.batch:
        raise UnsupportedSettingError(
            f"expected a sampler cap in [1, {stage.batch}], got {stage.cap}"
        )
    fraction = stage.cap / stage.batch
    return fraction if int(fraction * stage.batch) == stage.cap else (stage.cap + 0.5) / stage.batch


def get_training_sizes(recipe: RecipeSpec) -> tuple[tuple[int, int], ...]:
    """Return the input sizes that training draws from."""
    return recipe.augment.sizes or (recipe.resize.size,)


def check_resize_mode(plan: ExportPlan, *modes: str) -> None:
    """Require a resize mode that is unchanged and is one of `modes`."""
    mode = plan.recipe.resize.mode
    if mode not in modes or plan.is_changed("resize.mode"):
        raise UnsupportedSettingError(f'the snippet cannot change the resize mode to "{mode}"')


def require_equal_anchor_counts(anchors: Anchors) -> int:
    """Return the number of anchors per cell, which must be equal on all levels."""
    if anchors.traits.paired_sizes:
        raise UnsupportedSettingError(
            "the recipe has SSD anchors in another framework's convention"
        )
    counts = [len(sizes) * len(ratios) for sizes, ratios in anchors.get_level_settings()]
    if len(set(counts)) > 1:
        raise UnsupportedSettingError(
            f"the levels share one head, so their anchors per cell must be equal; got {counts}"
        )
    return counts[0]


def require_shared_ratios(anchors: Anchors) -> tuple[float, ...]:
    """Return the aspect ratios, which must be equal on all levels."""
    require_equal_anchor_counts(anchors)
    if len(set(anchors.ratios)) > 1:
        raise UnsupportedSettingError("the config supports one list of ratios for all levels")
    return anchors.ratios[0]


def find_shared_scales(anchors: Anchors, divisors: Iterable[float]) -> list[float] | None:
    """Return each level's sizes divided by its divisor, or None if the levels' results differ."""
    sizes = np.array([sizes for sizes, _ in anchors.get_level_settings()], float)
    scales = sizes / np.array(list(divisors))[:, None]
    return (
        scales[0].tolist()
        if np.allclose(scales, scales[0], rtol=_FLOAT32_TOLERANCE, atol=0)
        else None
    )


def compute_octave_base_scales(anchors: Anchors) -> list[float]:
    """Return each level's first size divided by its stride. Sizes must divide an octave evenly."""
    first_sizes = [sizes[0] for sizes, _ in anchors.get_level_settings()]
    steps = find_shared_scales(anchors, first_sizes)
    if not steps or not np.allclose(
        np.log2(steps), np.arange(len(steps)) / len(steps), atol=_FLOAT32_TOLERANCE
    ):
        raise UnsupportedSettingError("a level's n sizes must grow by a factor of 2^(1/n) each")
    return [first / stride for first, stride in zip(first_sizes, anchors.strides, strict=True)]


def require_pyramid_levels(anchors: Anchors) -> range:
    """Return the pyramid levels of `anchors`. Strides must double from a ResNet stage's stride."""
    first = round(math.log2(anchors.strides[0]))
    levels = range(first, first + len(anchors.strides))
    is_pyramid = len(levels) > 1 and anchors.strides == tuple(2**level for level in levels)
    if not is_pyramid or first not in RESNET_LEVELS or anchors.cells or anchors.traits.paired_sizes:
        raise UnsupportedSettingError(
            "levels can change only in a feature pyramid whose strides double from 4, 8, 16 or 32"
        )
    return levels


def is_ssd_in_pixels(anchors: Anchors) -> bool:
    """Return True for SSD anchors whose sizes are in pixels, not fractions of the image."""
    return anchors.traits.mirrored_ratios and not anchors.traits.relative_sizes


def require_fixed_strides(plan: ExportPlan) -> Anchors:
    """Return the recipe's anchors, whose strides must be unchanged."""
    anchors, _ = plan.anchors
    if plan.is_changed("anchors.strides"):
        raise UnsupportedSettingError("SSD's strides are fixed by its layers")
    return anchors


def flatten_ssd_sizes(anchors: Anchors) -> list[float]:
    """Return each level's minimum size, followed by the last level's maximum size."""
    pairs = [pair for pair, _ in anchors.get_level_settings()]
    chain = [size for size, _ in pairs] + [pairs[-1][1]]
    if [next_size for _, next_size in pairs] != chain[1:]:
        raise UnsupportedSettingError(
            "each level's second size must equal the next level's first size"
        )
    return chain


def nest_settings(settings: Iterable[ConfigSetting]) -> dict[str, Any]:
    """Convert dotted keys and their values to nested dicts."""
    table: dict[str, Any] = {}
    for key, value in settings:
        *path, leaf_key = key.split(".")
        parent = table
        for part in path:
            parent = parent.setdefault(part, {})
        parent[leaf_key] = value
    return table


def select_single_stage(plan: ExportPlan, reason: str) -> str:
    """Return the name of the stage that a one-stage detector uses. Omit the others for `reason`."""
    names = list(plan.recipe.stages)
    selected_name = next((name for name in names if name != "rpn"), names[0])
    for name in names:
        if name != selected_name:
            plan.omit_stage(name, reason)
    return selected_name
