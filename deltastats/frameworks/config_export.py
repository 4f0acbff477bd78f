"""Export a plan as a complete config file that inherits from the user's config."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deltastats.frameworks.detectron2 import snippet as detectron2
from deltastats.frameworks.export import format_header, render_snippet
from deltastats.frameworks.export_plan import ANCHOR_KEYS, ExportPlan
from deltastats.frameworks.load import ConfigFormat, LoadedConfig, get_config_format, read_config
from deltastats.frameworks.mmdet import derived_config as mmdet
from deltastats.frameworks.stock_configs import STOCK_CONFIG_NAMES, find_stock_config
from deltastats.frameworks.tensorflow import snippet as tensorflow
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.toml_io import read_config_text
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.output_kinds import add_checksum_comment
from deltastats.utils.text import format_truncated_list

_FORMATS = {
    "mmdet": ConfigFormat.MMDET,
    "detectron2": ConfigFormat.DETECTRON2,
    "tensorflow": ConfigFormat.TENSORFLOW,
}
"""The frameworks that have config files. For any other, the output file is the snippet."""
_SUFFIXES = {
    "detectron2": (".yaml", ".yml"),
    "tensorflow": (".config", ".pbtxt"),
    "caffe-ssd": (".prototxt",),
}
CONFIG_SUFFIXES = {".py", *(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)}


@dataclass(frozen=True)
class ConfigTarget:
    """An output config, and the config that it inherits from."""

    framework: str
    base: LoadedConfig | None = None
    """None if the framework has no config files, or if the stock config is not installed."""
    base_reference: str = ""
    """The base as the output refers to it: a path from its directory, or `mmdet::NAME`."""

    @property
    def input_paths(self) -> Sequence[Path]:
        return self.base.paths if self.base else ()


def _make_relative_reference(base_path: Path, output_path: Path) -> str:
    absolute_path = base_path.parent.resolve() / base_path.name
    if absolute_path.anchor != (directory := output_path.parent.resolve()).anchor:
        return absolute_path.as_posix()
    return Path(os.path.relpath(absolute_path, directory)).as_posix()


def _load_target(framework: str, base_path: Path, output_path: Path) -> ConfigTarget:
    reference = _make_relative_reference(base_path, output_path)
    return ConfigTarget(framework, read_config(base_path), reference)


def _find_stock_target(framework: str, preset_name: str) -> ConfigTarget | None:
    path = find_stock_config(preset_name)
    if framework == "mmdet":
        reference = f"mmdet::{STOCK_CONFIG_NAMES[preset_name]}"
        return ConfigTarget(framework, read_config(path) if path else None, reference)
    return ConfigTarget(framework, read_config(path), path.resolve().as_posix()) if path else None


def _list_differences(first: RecipeSpec, second: RecipeSpec) -> list[str]:
    """Return the dotted keys of the model and augmentation that differ."""
    # A detector without RoI stages has an arbitrary proposal count.
    ignored_keys = ("loader.",) if first.roi_stages else ("loader.", "proposals")
    return [k for k in ExportPlan(first, second).changed_keys if not k.startswith(ignored_keys)]


def resolve_config_target(
    output_path: Path,
    framework: str,
    base_recipe: RecipeSpec,
    base_path: Path | None,
    source_directories: Sequence[Path] = (),
) -> ConfigTarget:
    """Validate the name of the output, and find the config that it inherits from.

    Args:
        output_path: The config to write.
        framework: A key of EXPORTERS.
        base_recipe: The recipe that the exported changes are relative to.
        base_path: The user's config. For None or a recipe file, the base is the preset's stock
            config, or a file with the name and the settings of `base_recipe`.
        source_directories: Where to look for that file, besides the working directory and the
            directories of the output and of a recipe file.
    """
    if output_path.suffix.lower() not in (suffixes := _SUFFIXES.get(framework, (".py",))):
        raise InputError(
            f"--output must end in {' or '.join(suffixes)} for {framework}, or in .toml for a "
            f"recipe; got {output_path.name}"
        )
    if framework not in _FORMATS:
        return ConfigTarget(framework)
    name, search_directories = base_recipe.name, [*source_directories, Path(), output_path.parent]
    if base_path and get_config_format(base_path) is ConfigFormat.RECIPE:
        search_directories, base_path = [base_path.parent, *search_directories], None
    if base_path:
        if get_config_format(base_path) is not _FORMATS[framework]:
            raise InputError(
                f"--to {framework} requires a {_FORMATS[framework].value}, got {base_path}"
            )
        return _load_target(framework, base_path, output_path)
    has_stock_config = name in STOCK_CONFIG_NAMES and name.startswith(f"{framework}/")
    if has_stock_config and (target := _find_stock_target(framework, name)):
        return target
    for path in (directory / Path(name).name for directory in search_directories):
        if get_config_format(path) is _FORMATS[framework] and path.is_file():
            target = _load_target(framework, path, output_path)
            if target.base and not _list_differences(target.base.recipe, base_recipe):
                return target
    raise InputError(
        f"{output_path.name} must inherit from your {_FORMATS[framework].value}, and none was "
        f"found for {name}; give it with --config"
    )


def _check_base(plan: ExportPlan, base: LoadedConfig) -> None:
    """Raise InputError if `plan` cannot apply to `base`, and note any other difference."""
    differences = _list_differences(base.recipe, plan.base)
    has_other_levels = "anchors.strides" in differences and (
        plan.is_changed(*ANCHOR_KEYS) or not plan.restated_keys.isdisjoint(ANCHOR_KEYS)
    )
    if set(base.recipe.stages) != set(plan.base.stages) or has_other_levels:
        raise InputError(
            f"it has other stages or pyramid levels than {plan.base.name}; measure it with --config"
        )
    if differences and plan.base.framework == base.recipe.framework:
        plan.notes.append(
            f"The base config differs from {plan.base.name} in "
            f"{format_truncated_list(differences)}, so the measured statistics may not apply. "
            "Measure this file with --config."
        )


def render_config(plan: ExportPlan, target: ConfigTarget) -> str:
    """Return the text of the config, with a checksum that shows whether the user edited it."""
    framework, base = target.framework, target.base
    if framework not in _FORMATS:
        return add_checksum_comment(render_snippet(plan, framework))
    with prefix_errors(base.paths[0] if base else target.base_reference):
        if base:
            _check_base(plan, base)
        if framework == "mmdet":
            base_path = base.paths[0] if base else None
            lines = mmdet.generate_config_lines(plan, base_path, target.base_reference)
        elif framework == "detectron2":
            lines = detectron2.generate_config_lines(plan, target.base_reference)
        else:
            assert base is not None
            lines = tensorflow.generate_config_lines(
                plan, base.recipe, read_config_text(base.paths[0])
            )
    return add_checksum_comment("\n".join([format_header(plan, framework), *lines]).rstrip() + "\n")
