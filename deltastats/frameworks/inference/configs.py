"""The parts of a config that define the network, as plain data. No config is executed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from deltastats.checkpoints.containers import Checkpoint
from deltastats.frameworks.config_eval.values import (
    UnresolvedValueError,
    get_import_name,
    require_resolved,
    to_builtin,
)
from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.detectron2 import inheritance as detectron2
from deltastats.frameworks.detectron2.config import unwrap_wandb_config
from deltastats.frameworks.mmdet import inheritance as mmdet
from deltastats.frameworks.rescaling.stored_model import StoredModel, read_header_marker
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.tables import format_setting
from deltastats.utils.errors import InputError, prefix_errors

_REGISTERED_NAME = re.compile(r"((mmdet|mmpretrain)\.)?\w+")
"""MMEngine imports and calls any other dotted `type`, such as subprocess.run."""
_STOCK_CLASS = re.compile(r"(?:mmdet\.models|mmcv|torch\.nn)\.(?:\w+\.)*(\w+)")
_COMPARED_RELATIVE_TOLERANCE = 1e-3
"""Exported stds are the rounded reciprocals of weights."""


@contextmanager
def _reading_config(name: object) -> Iterator[ConfigFiles]:
    with prefix_errors(name):
        try:
            yield ConfigFiles()
        except UnresolvedValueError as error:
            raise InputError(f"{error.reason}, and configs are never run") from None


def read_detectron2_model(path: Path) -> dict[str, Any]:
    """Return the MODEL section and INPUT.FORMAT of the config at `path`."""
    with _reading_config(path) as files:
        config = unwrap_wandb_config(ConfigNode(detectron2.resolve_config(path, files)))
        return {
            "MODEL": to_builtin(config.get_optional_child("MODEL").table, files.budget),
            "INPUT": {"FORMAT": config.get_optional_child("INPUT").get("FORMAT", str, "BGR")},
        }


def _resolve_type(value: Any) -> str:
    """Return the registry name for a `type`, which is a string or an imported class."""
    name = get_import_name(value) or str(require_resolved(value))
    if match := _STOCK_CLASS.fullmatch(name):
        return match[1]
    if not _REGISTERED_NAME.fullmatch(name):
        raise InputError(f"type {name} is an import, and configs are never run; register the class")
    return name


def _resolve_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _resolve_type(item) if key == "type" else _resolve_types(item)
            for key, item in require_resolved(value).items()
            if key not in ("init_cfg", "pretrained", "_scope_")  # These download or import.
        }
    if isinstance(value, list | tuple):
        items = [_resolve_types(item) for item in require_resolved(value)]
        return items if isinstance(value, list) else tuple(items)
    return value


def read_mmdet_model(path: Path) -> dict[str, Any]:
    """Return `model` of the config at `path`, with only registry names as types."""
    with _reading_config(path) as files:
        return to_builtin(_resolve_types(mmdet.resolve_config(path, files)["model"]), files.budget)


def iter_stored_recipes(
    checkpoint: Checkpoint, recipe: RecipeSpec
) -> Iterator[tuple[str, RecipeSpec]]:
    """Yield a description and a recipe for each record that `checkpoint` has of its settings."""
    model = StoredModel(checkpoint.content)
    if stored_recipe := model.read_config_recipe():
        yield "its stored config", stored_recipe
    if coders := read_header_marker(checkpoint) or model.read_marker():
        stages = {
            name: structs.replace(stage, **coders[name]._asdict()) if name in coders else stage
            for name, stage in recipe.stages.items()
        }
        yield "the result of its `rescale`", structs.replace(recipe, stages=stages)


def _collect_anchor_settings(recipe: RecipeSpec) -> dict[str, Any]:
    if not (anchors := recipe.anchors):
        return {}
    sizes, ratios = zip(*anchors.get_level_settings(), strict=True)
    settings = {
        "strides": anchors.strides,
        "sizes": sizes,
        "ratios": ratios,
        "offset": [anchors.offset],
    }
    return {f"anchors.{key}": value for key, value in settings.items()}


def _collect_coder_settings(recipe: RecipeSpec) -> dict[str, Any]:
    return {
        f"stages.{name}.{key}": value
        for name, stage in recipe.stages.items()
        for key, value in (("weights", stage.weights), ("means", stage.means))
    }


def _are_close(first: Any, second: Any) -> bool:
    if first is None or second is None:
        return False
    first, second = np.hstack(first), np.hstack(second)
    return first.shape == second.shape and np.allclose(first, second, _COMPARED_RELATIVE_TOLERANCE)


def diff_models(first: RecipeSpec, second: RecipeSpec, include_coders: bool) -> list[str]:
    """Return `key: first → second` for each anchor setting, and coder setting, that differs."""
    first_values, second_values = (
        _collect_anchor_settings(recipe)
        | (_collect_coder_settings(recipe) if include_coders else {})
        for recipe in (first, second)
    )
    return [
        f"{key}: {format_setting(first_values.get(key))} → {format_setting(second_values.get(key))}"
        for key in first_values | second_values
        if not _are_close(first_values.get(key), second_values.get(key))
    ]
