"""Recipes as nested dicts (TOML tables): presets, `extends`, merging, diffing and validation."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import tomli

from deltastats.recipe.anchors import Anchors
from deltastats.recipe.augmentation import Augment, Resize
from deltastats.recipe.loader import Loader
from deltastats.recipe.model import RECIPE_VERSION, RecipeSpec
from deltastats.recipe.pipeline_hints import PipelineHints
from deltastats.recipe.stage import StageKind, StageRecipe
from deltastats.utils.errors import InputError, format_suggestion

RecipeTable = dict[str, Any]

DEFAULT_PRESET = "detectron2/cascade-rcnn"
PRESET_DIRECTORY = Path(__file__).parent / "presets"
_UNSUPPORTED_DETECTOR_PATTERN = (
    r"yolo\w*|fcos|\w*detr|dino|centernet|cornernet|rtmdet|foveabox|reppoints"
)
_SECTION_TYPES = {
    "": RecipeSpec,
    "loader": Loader,
    "resize": Resize,
    "augment": Augment,
    "anchors": Anchors,
    "pipeline": PipelineHints,
    "stages": StageRecipe,
}


def list_preset_names() -> list[str]:
    return sorted(f"{path.parent.name}/{path.stem}" for path in PRESET_DIRECTORY.glob("*/*.toml"))


def _reject_unsupported_detector(name: str) -> None:
    if match := re.search(_UNSUPPORTED_DETECTOR_PATTERN, name.rpartition("/")[2], re.IGNORECASE):
        raise InputError(
            f"{match[0]} has no delta weights, and is not supported: it does not regress dx, dy, "
            "dw and dh from anchors. `deltastats presets` lists the detectors that do"
        )


def load_preset_table(name: str) -> RecipeTable:
    """Return the unvalidated table of the preset `name`, with `extends` resolved."""
    if name not in (names := list_preset_names()):
        _reject_unsupported_detector(name)
        suggestion = format_suggestion(name, names)
        raise InputError(f"unknown preset {name!r}{suggestion} `deltastats presets` lists them")
    table = tomli.loads((PRESET_DIRECTORY / f"{name}.toml").read_text(encoding="utf-8"))
    return resolve_extends(table) | {"name": name}


def load_preset(name: str) -> RecipeSpec:
    return build_recipe(load_preset_table(name))


def resolve_extends(table: RecipeTable) -> RecipeTable:
    """Return `table` merged over the preset that its `extends` key names, if it has one."""
    if "extends" not in table:
        return table
    changes = {key: value for key, value in table.items() if key != "extends"}
    return merge_tables(load_preset_table(str(table["extends"])), changes)


def merge_tables(base: RecipeTable, changes: RecipeTable) -> RecipeTable:
    """Merge tables recursively. False removes a table, and any other value replaces the old one."""
    merged = dict(base)
    for key, value in changes.items():
        if not isinstance(base.get(key), dict):
            merged[key] = value
        elif value is False:
            del merged[key]
        else:
            merged[key] = merge_tables(base[key], value) if isinstance(value, dict) else value
    return merged


def convert_to_table(recipe: RecipeSpec) -> RecipeTable:
    """Return `recipe` as nested dicts, without the None values that TOML cannot represent."""

    def drop_none_values(table: RecipeTable) -> RecipeTable:
        values = ((key, value) for key, value in table.items() if value is not None)
        return {
            key: drop_none_values(value) if isinstance(value, dict) else value
            for key, value in values
        }

    return drop_none_values(msgspec.to_builtins(recipe))


def flatten_recipe(recipe: RecipeSpec) -> RecipeTable:
    """Return the values of `recipe` by dotted key, excluding `changed_from`."""
    return flatten_table(convert_to_table(recipe) | {"changed_from": {}})


def flatten_table(table: RecipeTable, prefix: str = "") -> RecipeTable:
    """Return the leaf values of `table` by dotted key, each key starting with `prefix`."""
    flat_table: RecipeTable = {}
    for key, value in table.items():
        flat_table |= (
            flatten_table(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {prefix + key: value}
        )
    return flat_table


def format_setting(value: Any) -> str:
    """Format `value` compactly, as in `0.6`, `10,10,5,5`, `32,40 / 64,80`."""
    if isinstance(value, dict):
        return " ".join(
            f"{key}={format_setting(item)}" for key, item in value.items() if item is not None
        )
    if isinstance(value, list | tuple):
        items = list(map(format_setting, value))
        return (" / " if any("," in item for item in items) else ",").join(items) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return "absent" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def diff_recipes(
    first: RecipeSpec,
    second: RecipeSpec,
    ignored: tuple[str, ...] = (),
    key_filter: Callable[[str], bool] | None = None,
) -> list[str]:
    """Return a `key: first → second` line for each setting that differs.

    Args:
        first: The recipe on the left of the arrow.
        second: The recipe on the right.
        ignored: Field names to skip in every section.
        key_filter: If given, only the dotted keys for which it returns True are compared.
    """
    first_values, second_values = flatten_recipe(first), flatten_recipe(second)
    return [
        f"{key}: {format_setting(first_values.get(key))} → {format_setting(second_values.get(key))}"
        for key in first_values | second_values
        if key.rpartition(".")[2] not in ignored
        and (key_filter is None or key_filter(key))
        and first_values.get(key) != second_values.get(key)
    ]


def _make_stage_sort_key(name: str) -> tuple[bool, int, str]:
    return StageKind.from_stage_name(name) is StageKind.ROI, len(name), name


def build_recipe(table: RecipeTable) -> RecipeSpec:
    """Validate `table` and return the Recipe, or raise an InputError that names the invalid key."""
    version = table.get("version", RECIPE_VERSION)
    if version != RECIPE_VERSION:
        raise InputError(
            f"recipe format {version!r} is unknown to this deltastats, which reads format "
            f"{RECIPE_VERSION}; upgrade deltastats"
        )
    if isinstance(stages := table.get("stages"), dict):
        # Convert each stage separately, because msgspec's error paths omit the keys of a mapping.
        table = table | {
            "stages": {
                name: convert_table(stages[name], StageRecipe, f"stages.{name}", _SECTION_TYPES)
                for name in sorted(stages, key=_make_stage_sort_key)
            }
        }
    return convert_table(table, RecipeSpec, "", _SECTION_TYPES)


def convert_table(
    table: Any, struct_type: Any, table_key: str, section_types: dict[str, Any]
) -> Any:
    """Convert `table` to a Struct, or raise an InputError that names the invalid key.

    Args:
        table: The parsed TOML value.
        struct_type: The msgspec Struct to convert it to.
        table_key: The dotted key of `table` in error messages; empty for the top level.
        section_types: The Struct of each top-level key, used to suggest valid keys and values.
    """
    try:
        return msgspec.convert(table, struct_type)
    except SystemError:  # From msgspec, for some integers beyond a float's range.
        message, path = "a number is too large to convert to a float", ""
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
    key = (table_key + path.rstrip("`")).strip(".")
    section_type = section_types.get(key.partition(".")[0], struct_type)
    fields = {field.encode_name: field.type for field in msgspec.structs.fields(section_type)}
    if unknown_match := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        prefix = f"{key}." if key else ""
        valid_keys = [prefix + name for name in fields]
        if not key:
            valid_keys += [
                f"{name}.{field}"
                for name, struct in section_types.items()
                if name not in ("", "stages")
                for field in struct.__struct_fields__
            ]
        unknown_key = prefix + unknown_match[1]
        raise InputError(f"unknown key {unknown_key}{format_suggestion(unknown_key, valid_keys)}")
    if message.startswith("Invalid enum value") and (name := key.rpartition(".")[2]) in fields:
        choices = msgspec.json.schema(fields[name]).get("enum", [])
        message += f"; choose from {', '.join(choices)}" if choices else ""
    raise InputError(f"{key}: {message}" if key else message)


def make_sampler_table(batch: int, positive_fraction: float) -> RecipeTable:
    """Return a stage's `batch` and `cap` for a random sampler with these parameters."""
    if not 1 <= batch * positive_fraction <= 1e6:
        raise InputError(
            "a sampler's batch size × positive fraction must be between 1 and 1,000,000, "
            f"got {batch} × {positive_fraction:g}"
        )
    return {"batch": batch, "cap": int(batch * positive_fraction)}
