"""The overrides for a new input size: the resize, and the padding and crops after it."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs, to_builtins

from deltastats.recipe.augmentation import Resize
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.steps import ChoiceStep, CropStep, PadStep, ResizeStep, Step, contains_resize
from deltastats.utils.errors import InputError


def _rescale_steps(steps: Sequence[Step], factor: float) -> tuple[Step, ...]:
    """Reset the last resize to `resize.size`, and multiply later pixel sizes by `factor`."""
    new_steps = list(steps)
    for index, step in reversed(list(enumerate(steps))):
        if isinstance(step, ResizeStep):
            new_steps[index] = ResizeStep(size_factor=step.size_factor)
        elif isinstance(step, ChoiceStep):
            options = tuple(_rescale_steps(option, factor) for option in step.options)
            new_steps[index] = structs.replace(step, options=options)
        elif isinstance(step, CropStep) and not step.relative:
            new_steps[index] = structs.replace(
                step,
                smallest=_scale_sides(step.smallest, factor),
                largest=_scale_sides(step.largest, factor),
            )
        elif isinstance(step, PadStep):
            new_steps[index] = structs.replace(step, size=_scale_sides(step.size, factor))
        if contains_resize([step]):
            break
    return tuple(new_steps)


def _scale_sides(sides: Sequence[float], factor: float) -> tuple[int, ...]:
    return tuple(max(round(side * factor), 1) if side else 0 for side in sides)


def _make_resize_size(resize: Resize, sides: Sequence[int]) -> list[int]:
    """Return the value of `resize.size` for one or two `sides`, in the order of `resize.mode`."""
    if resize.mode in ("warp", "inside"):
        return [sides[0], sides[0]] if len(sides) == 1 else list(sides)
    return [sides[0], max(sides[0], resize.size[1])] if len(sides) == 1 else sorted(sides)


def make_input_size_overrides(recipe: RecipeSpec, sides: Sequence[int]) -> dict[str, Any]:
    """Return the overrides that give `recipe` a single input size, from one or two `sides`."""
    if recipe.anchors and recipe.anchors.cells:
        raise InputError("anchors.cells fixes this recipe's grids; --set it with resize.size")
    resize, size = recipe.resize, _make_resize_size(recipe.resize, sides)
    overrides: dict[str, Any] = {
        "resize.mode": "fit" if resize.mode == "none" else resize.mode,
        "resize.size": size,
        "augment.sizes": [],
        "augment.size_sampling": "choice",
    }
    if resize.pad_size == (max(resize.size), max(resize.size)):
        overrides["resize.pad_size"] = [max(size), max(size)]
    if contains_resize(recipe.augment.steps):
        factor = min(size) / min(resize.size)
        overrides["augment.steps"] = to_builtins(_rescale_steps(recipe.augment.steps, factor))
    return overrides
