"""Load a recipe from a recipe file or a framework's config."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import create_unsupported_error
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.overrides import apply_overrides
from deltastats.recipe.tables import RecipeTable, build_recipe, load_preset, resolve_extends
from deltastats.recipe.toml_io import read_config_text, read_toml
from deltastats.utils.errors import InputError, prefix_errors


class ConfigFormat(Enum):
    """The format of a `--config` file. Each value is the name that reports show."""

    DETECTRON2 = "Detectron2 config"
    MMDET = "MMDetection config"
    TENSORFLOW = "TensorFlow config"
    RECIPE = "recipe file"


_FORMAT_BY_SUFFIX = {
    ".py": ConfigFormat.MMDET,
    ".yaml": ConfigFormat.DETECTRON2,
    ".yml": ConfigFormat.DETECTRON2,
    ".config": ConfigFormat.TENSORFLOW,
    ".pbtxt": ConfigFormat.TENSORFLOW,
}


@dataclass(frozen=True)
class LoadedConfig:
    """The result of `read_config`."""

    recipe: RecipeSpec
    format: ConfigFormat
    paths: tuple[Path, ...]
    """Every file that was read: the config first, then its bases and class lists."""


def get_config_format(path: Path) -> ConfigFormat:
    """Return the format that the suffix of `path` selects."""
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower(), ConfigFormat.RECIPE)


def _read_framework_table(
    path: Path, config_format: ConfigFormat, files: ConfigFiles
) -> RecipeTable:
    # The readers are imported lazily, because a run with a preset needs none of them.
    from deltastats.frameworks.detectron2 import config as detectron2
    from deltastats.frameworks.mmdet.config import read_mmdet_table
    from deltastats.frameworks.tensorflow.config import read_tensorflow_config

    if config_format is ConfigFormat.TENSORFLOW:
        return read_tensorflow_config(path, files)
    if config_format is ConfigFormat.DETECTRON2:
        return detectron2.read_detectron2_table(path, files)
    try:
        return read_mmdet_table(path, files)
    except InputError:
        if detectron2.LAZY_CONFIG_IMPORT.search(read_config_text(path)):
            raise detectron2.create_lazy_config_error("LazyConfig") from None
        raise


def _read_framework_config(
    path: Path, config_format: ConfigFormat, files: ConfigFiles
) -> RecipeSpec:
    try:
        table = _read_framework_table(path, config_format, files)
    except RecursionError:
        raise InputError("is nested too deeply, or has a circular reference; flatten it") from None
    table["assumptions"] = [*table.get("assumptions", []), *files.assumptions]
    try:
        return build_recipe(resolve_extends({"name": path.name} | table))
    except InputError as error:
        raise create_unsupported_error(
            f"describes a detector that cannot be measured ({error})"
        ) from None


def _read_recipe_file(path: Path) -> RecipeSpec:
    table = {"name": path.name} | read_toml(path)
    if "extends" in table:  # The keys are recorded as overrides, which `export` writes.
        return apply_overrides(load_preset(str(table.pop("extends"))), table)
    if "stages" not in table:
        raise InputError('is not a whole recipe; start it with extends = "PRESET"')
    return build_recipe(table)


def read_config(path: Path) -> LoadedConfig:
    """Parse a recipe file or a framework's config, without executing it.

    Args:
        path: The file. Its suffix selects the format; an unknown suffix means a recipe file.

    Returns:
        The recipe, the format, and the paths of all files that were read.

    Raises:
        InputError: The file is unreadable or describes an unsupported detector.
    """
    config_format, files = get_config_format(path), ConfigFiles()
    with prefix_errors(path):
        if config_format is ConfigFormat.RECIPE:
            recipe = _read_recipe_file(path)
        else:
            recipe = _read_framework_config(path, config_format, files)
    return LoadedConfig(recipe, config_format, tuple(dict.fromkeys([path, *files.paths])))
