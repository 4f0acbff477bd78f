"""Export a recipe's changes as an MMDetection config that inherits from another.

Example:
    _base_ = "my_config.py"

    model = dict(rpn_head=dict(anchor_generator=dict(scales=[4])))
    _base_.model.roi_head.bbox_head[1].bbox_coder.target_stds = [0.06, 0.06, 0.12, 0.12]

An override replaces a list whole, so a key inside a list is assigned through `_base_` instead.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from deltastats.frameworks.config_eval.values import get_import_name, get_unresolved
from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.export_plan import SIZE_KEYS, ExportPlan, UnsupportedSettingError
from deltastats.frameworks.mmdet import snippet
from deltastats.frameworks.mmdet.inheritance import resolve_config
from deltastats.frameworks.snippet_values import ConfigSetting, format_literal, nest_settings
from deltastats.recipe.toml_io import read_config_text
from deltastats.utils.errors import InputError

_LINE_LENGTH = 88
_INDENT = "    "
_IMPORTED_PACKAGE = re.compile(r"^[ \t]*(?:from[ \t]+(\.|\w+)|import[ \t]+(\w+))", re.MULTILINE)


def _find_entry(config: Any, key: str) -> tuple[int, Any]:
    """Return how many leading components of the dotted `key` exist, and its value or None."""
    components = key.split(".")
    for depth, component in enumerate(components):
        if isinstance(config, list | tuple) and component.isdigit():
            config = config[int(component)]
        elif isinstance(config, dict) and config.get(component) is not None:
            config = config[component]
        else:
            return depth, None
    return len(components), config


def _find_resize_steps(value: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dotted key and the settings of each resize step in `value`, which is at `key`."""
    if isinstance(value, dict) and "Resize" in str(
        get_import_name(value.get("type")) or value.get("type")
    ):
        yield key, value
    elif isinstance(value, dict | list | tuple) and not get_unresolved(value):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(name, int) or str(name).isidentifier():
                yield from _find_resize_steps(item, f"{key}.{name}")


def _export_input_size(plan: ExportPlan, config: dict[str, Any] | None) -> Iterator[ConfigSetting]:
    if config is None:
        raise UnsupportedSettingError(
            "the resize steps are in MMDetection's stock config, which is not installed; give "
            "your config with --config"
        )
    if "train_dataloader" not in config:
        raise UnsupportedSettingError("the input size is exported only for MMDetection 3")
    for names, scales in snippet.list_input_scales(plan):
        steps = [step for name in names for step in _find_resize_steps(config.get(name), name)]
        if not steps and any(config.get(name) for name in names):
            raise UnsupportedSettingError(f"{names[0]} has no resize step")
        for key, step in steps:
            if "scales" in step:
                yield f"{key}.scales", scales
            else:
                yield f"{key}.scale", scales if len(scales) > 1 else scales[0]


def _format_value(value: Any, prefix: str, depth: int = 0) -> str:
    """Return `prefix` and `value` as source code. A dict that exceeds one line is split."""
    if not isinstance(value, dict):
        return prefix + format_literal(value)
    items = [_format_value(item, f"{key}=", depth + 1) for key, item in value.items()]
    line = f"{prefix}dict({', '.join(items)})"
    if "\n" not in line and len(_INDENT * depth + line) < _LINE_LENGTH:
        return line
    body = "".join(f"{_INDENT * (depth + 1)}{item},\n" for item in items)
    return f"{prefix}dict(\n{body}{_INDENT * depth})"


def _format_assignments(
    settings: list[ConfigSetting], config: dict[str, Any] | None, namespace: str
) -> list[str]:
    """Return statements that modify the inherited values in place. A missing dict is created."""
    settings_by_target: dict[str, list[ConfigSetting]] = {}
    for key, value in settings:
        components = key.split(".")
        depth = len(components) if config is None else _find_entry(config, key)[0] + 1
        target, remainder = ".".join(components[:depth]), ["value", *components[depth:]]
        settings_by_target.setdefault(target, []).append((".".join(remainder), value))
    return [
        _format_value(
            nest_settings(items)["value"], namespace + re.sub(r"\.(\d+)", r"[\1]", target) + " = "
        )
        for target, items in settings_by_target.items()
    ]


def _is_pure_python_style(text: str) -> bool:
    """Decide as MMEngine does. A config can inherit only from one in the same style."""
    if re.search(r"^_base_\s*=", text, re.MULTILINE):
        return False
    packages = {match[1] or match[2] for match in _IMPORTED_PACKAGE.finditer(text)}
    return "read_base()" in text or bool(packages - {"mmengine", *sys.stdlib_module_names})


def _format_base_import(reference: str) -> list[str]:
    parts = PurePath(reference).with_suffix("").parts
    names = [part for part in parts if part != ".."]
    if not all(name.isidentifier() for name in names):
        raise InputError(
            f"it is in the pure-Python style, but {reference} cannot be imported; use file and "
            "directory names that are Python identifiers"
        )
    module = "." * (1 + parts.count("..")) + ".".join(names)
    return [
        "from mmengine.config import read_base",
        "",
        "with read_base():",
        f"    from {module} import *",
    ]


def _require_start_level(plan: ExportPlan, config: dict[str, Any]) -> None:
    start_level = ConfigNode(config)["model"].get_optional_child("neck").get("start_level", int, 0)
    if start_level != (expected := snippet.get_base_start_level(plan)):
        raise InputError(
            f"to change the pyramid levels, {snippet.START_LEVEL_KEY} must be {expected}, got "
            f"{start_level}; make the backbone output all four stages"
        )


def generate_config_lines(plan: ExportPlan, base_path: Path | None, reference: str) -> list[str]:
    """Return the lines of the new config.

    Args:
        plan: The changes to export.
        base_path: The config to inherit from, or None for a stock config that is not installed.
        reference: The value of `_base_`.
    """
    config = resolve_config(base_path, ConfigFiles()) if base_path else None
    settings = snippet.list_model_settings(plan)
    settings += plan.export_keys(SIZE_KEYS, _export_input_size, config)
    if config is not None:
        if snippet.START_LEVEL_KEY in dict(settings):
            _require_start_level(plan, config)
        settings = [(key, value) for key, value in settings if _find_entry(config, key)[1] != value]
    if base_path and _is_pure_python_style(read_config_text(base_path)):
        return [*_format_base_import(reference), "", *_format_assignments(settings, config, "")]
    list_settings = [setting for setting in settings if re.search(r"\.\d+\.", setting[0])]
    if list_settings and config is not None and "train_dataloader" not in config:
        raise InputError("a cascade's stages are exported only for MMDetection 3")
    overrides = nest_settings(setting for setting in settings if setting not in list_settings)
    return [
        f"_base_ = {reference!r}",
        "",
        *(_format_value(value, f"{name} = ") for name, value in overrides.items()),
        *_format_assignments(list_settings, config, "_base_."),
    ]
