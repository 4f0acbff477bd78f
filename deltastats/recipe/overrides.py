"""Override the keys of a recipe, directly or through the shorthand options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import tomli
from msgspec import json, structs

from deltastats.recipe.input_size import make_input_size_overrides
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.tables import RecipeTable, build_recipe, convert_to_table, merge_tables
from deltastats.utils.errors import InputError, format_suggestion

Numbers = Sequence[float]


@dataclass(frozen=True)
class Changes:
    """The shorthand options of `compute`, and `overrides` by dotted key. None changes nothing."""

    input_size: int | tuple[int, int] | None = None
    anchor_sizes: Numbers | None = None
    anchor_ratios: Numbers | None = None
    iou: float | Numbers | Mapping[str, float] | None = None
    weights: Numbers | Mapping[str, Numbers] | None = None
    overrides: Mapping[str, Any] | None = None


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `key=value` with a TOML value. Quotes and a list's outer brackets are optional."""
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--set expects key=value, such as stages.rpn.iou=0.6, got {text!r}")
    for toml_text in (value, f"[{value}]"):
        try:
            return key.strip(), tomli.loads(f"value = {toml_text}")["value"]
        except (tomli.TOMLDecodeError, RecursionError):
            continue
    return key.strip(), value.strip()


def _make_stage_overrides(value: Any, recipe: RecipeSpec, key: str) -> RecipeTable:
    """Return overrides of `key` from a mapping by stage name, or from one value for each stage."""
    stage_names = list(recipe.stages)
    if not isinstance(value, Mapping):
        if len(value) != len(stage_names):
            example = "0.6" if key == "iou" else "8,8,4,4"
            raise InputError(
                f"{key}: this recipe has the stages {', '.join(stage_names)}; name the stage, "
                f"as in --{key} {stage_names[-1]}={example}"
            )
        value = dict(zip(stage_names, value, strict=True))
    for name in value:
        if name not in stage_names:
            raise InputError(
                f"{key}: this recipe has no stage {name}{format_suggestion(name, stage_names)}"
            )
        if key == "iou" and recipe.stages[name].matcher == "atss":
            raise InputError(f"iou: ATSS sets its own thresholds; try stages.{name}.top_k")
    return {f"stages.{name}.{key}": np.asarray(item).tolist() for name, item in value.items()}


def _make_anchor_overrides(recipe: RecipeSpec, changes: Changes) -> RecipeTable:
    overrides: RecipeTable = {}
    if changes.anchor_sizes is None and changes.anchor_ratios is None:
        return overrides
    if not recipe.anchors:
        raise InputError(f"{recipe.name} has no anchors to change")
    level_count, traits = len(recipe.anchors.strides), recipe.anchors.traits
    if changes.anchor_ratios is not None:
        ratios = [float(ratio) for ratio in changes.anchor_ratios]
        # Shapes with mirrored ratios add the square and each inverse themselves.
        unmirrored_ratios = dict.fromkeys(
            round(max(ratio, 1 / ratio), 6) if ratio > 0 else ratio
            for ratio in ratios
            if ratio != 1
        )
        overrides["anchors.ratios"] = [
            list(unmirrored_ratios) if traits.mirrored_ratios else ratios
        ]
    if changes.anchor_sizes is not None:
        sizes, paired = np.array(changes.anchor_sizes, float), traits.paired_sizes
        if paired and len(sizes) != level_count + 1:
            raise InputError(
                f"anchor_sizes must have {level_count + 1} values, one for each level and one "
                f"more, got {len(sizes)}"
            )
        if not paired and len(sizes) % level_count:
            raise InputError(
                f"anchor_sizes must have the same number of values for each of {level_count} "
                f"levels, got {len(sizes)} values"
            )
        table = (
            np.stack([sizes[:-1], sizes[1:]], axis=1) if paired else sizes.reshape(level_count, -1)
        )
        overrides["anchors.sizes"] = table.tolist()
    return overrides


def _parse_input_size(input_size: object) -> list[int]:
    sides = np.ravel(np.array(input_size, object)).tolist()
    if len(sides) not in (1, 2) or not all(isinstance(side, Real) for side in sides):
        raise InputError(
            f"input_size is {input_size!r}; give one number or two, as in input_size=(800, 1333)"
        )
    return np.array(sides).tolist()


def _expand_changes(recipe: RecipeSpec, changes: Changes) -> RecipeTable:
    overrides = _make_anchor_overrides(recipe, changes)
    if changes.input_size is not None:
        overrides |= make_input_size_overrides(recipe, _parse_input_size(changes.input_size))
    if (iou := changes.iou) is not None:
        overrides |= _make_stage_overrides(
            iou if isinstance(iou, Mapping) else np.ravel(iou), recipe, "iou"
        )
    if (weights := changes.weights) is not None:
        overrides |= _make_stage_overrides(
            weights if isinstance(weights, Mapping) else [weights], recipe, "weights"
        )
    return overrides | dict(changes.overrides or {})


def _nest_dotted_key(key: str, value: Any) -> RecipeTable:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def get_base_recipe(recipe: RecipeSpec) -> RecipeSpec:
    """Return `recipe` with its overrides undone: the preset or config that it was made from."""
    table: RecipeTable = convert_to_table(recipe) | {"changed_from": {}}
    for key, value in recipe.changed_from.items():
        *section_names, field_name = key.split(".")
        section = table
        for name in section_names:
            if not isinstance(section := section.setdefault(name, {}), dict):
                raise InputError(f"changed_from: {key} is not a key of a recipe")
        if value is False and not isinstance(section.get(field_name), bool):
            section.pop(field_name, None)
        else:
            section[field_name] = value
    return build_recipe(table)


def _find_original_values(base: RecipeTable, table: RecipeTable, prefix: str = "") -> RecipeTable:
    """Return the values of `base` that differ in `table`, by dotted key; False if absent."""
    original_values: RecipeTable = {}
    for key in base | table:
        before, after = base.get(key, False), table.get(key, False)
        if isinstance(before, dict):
            original_values |= _find_original_values(before, after or {}, f"{prefix}{key}.")
        elif key not in base or key not in table or before != after:
            original_values[prefix + key] = before
    return original_values


def apply_overrides(recipe: RecipeSpec, overrides: Mapping[str, Any]) -> RecipeSpec:
    """Return a validated copy of `recipe` with `overrides`, by dotted key, merged into it.

    Its `changed_from` records the differences from the base recipe, including earlier overrides.
    """
    table: RecipeTable = convert_to_table(recipe) | {"changed_from": {}}
    for key, value in overrides.items():
        table = merge_tables(table, _nest_dotted_key(key, value))
    result = build_recipe(table)
    original_values = _find_original_values(
        convert_to_table(get_base_recipe(recipe)), convert_to_table(result)
    )
    # The JSON round trip turns tuples into lists, as saving and loading the recipe would.
    return structs.replace(result, changed_from=json.decode(json.encode(original_values)))


def with_changes(recipe: RecipeSpec, changes: Changes) -> RecipeSpec:
    """Return `recipe` with the shorthand options applied, and then `changes.overrides`."""
    return apply_overrides(recipe, _expand_changes(recipe, changes))
