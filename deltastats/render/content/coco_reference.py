"""The anchor recall of the stock detectors on COCO val2017, as a reference for a user's data."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.tables import load_preset

COCO_RECALLS_PATH = Path(__file__).with_suffix(".json")
"""Written by tools/measure_coco.py."""


class PresetRecall(msgspec.Struct):
    """A preset's anchor recall at its positive threshold, with and without augmentation."""

    augmented: float
    plain: float


class CocoReference(NamedTuple):
    recall: float
    preset_name: str
    is_exact: bool
    """True if the user's recipe has the same anchors, resizing and augmentation as the preset."""


def load_coco_recalls() -> dict[str, PresetRecall]:
    return msgspec.json.decode(COCO_RECALLS_PATH.read_bytes(), type=dict[str, PresetRecall])


def _get_matcher_settings(recipe: RecipeSpec) -> tuple[object, ...]:
    """Return the settings that define anchor recall under `recipe`."""
    name = recipe.anchor_stage or ""
    stage = recipe.stages[name]
    return name, stage.matcher, stage.iou if stage.matcher == "iou" else stage.top_k


def _compare_sections(recipe: RecipeSpec, stock: RecipeSpec, augment: bool) -> list[bool]:
    return [
        recipe.anchors == stock.anchors,
        recipe.resize == stock.resize,
        recipe.augment == stock.augment or not augment,
    ]


def find_coco_reference(recipe: RecipeSpec, augment: bool) -> CocoReference | None:
    """Return the recall of the framework's most similar preset with the same matcher, if any."""
    recalls = load_coco_recalls()
    framework_presets = [name for name in recalls if name.startswith(f"{recipe.framework}/")]
    candidates = map(load_preset, [recipe.name] if recipe.name in recalls else framework_presets)
    matcher_settings = _get_matcher_settings(recipe)
    closest = max(
        (stock for stock in candidates if _get_matcher_settings(stock) == matcher_settings),
        key=lambda stock: (
            sum(_compare_sections(recipe, stock, augment)),
            stock.stages.keys() == recipe.stages.keys(),
        ),
        default=None,
    )
    if closest is None:
        return None
    recall = recalls[closest.name].augmented if augment else recalls[closest.name].plain
    return CocoReference(recall, closest.name, all(_compare_sections(recipe, closest, augment)))
