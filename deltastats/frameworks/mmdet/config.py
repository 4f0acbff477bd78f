"""Read a config of MMDetection 2 or 3 as a recipe table, without executing it."""

from pathlib import Path

from deltastats.frameworks.config_eval.values import UnresolvedValueError
from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.mmdet.datasets import read_data_tables
from deltastats.frameworks.mmdet.detector import read_detector
from deltastats.frameworks.mmdet.inheritance import format_dump_advice, resolve_config
from deltastats.recipe.tables import RecipeTable, load_preset_table, merge_tables
from deltastats.utils.errors import InputError


def convert_config(config: ConfigNode, files: ConfigFiles) -> RecipeTable:
    """Return the recipe table of `config`, whose bases are already merged."""
    has_version_2_data = "data" in config
    version = 2 if has_version_2_data and "train_dataloader" not in config else 3
    if version == 3 and has_version_2_data and isinstance(config.table["data"], dict):
        files.add_assumption("`data`, from MMDetection 2, is unused beside train_dataloader.")
    model = read_detector(config, version, files)
    data, ends_padded = read_data_tables(config, version, files)
    # Version 3's Pad transform sets img_shape to the padded size.
    if version == 3 and ends_padded and model.get("anchors", {}).get("border", -1) >= 0:
        model["anchors"]["border_from"] = "padded"
    defaults = load_preset_table("mmdet/faster-rcnn")
    return merge_tables(
        merge_tables({key: defaults[key] for key in ("framework", "loader")}, model), data
    )


def read_mmdet_table(path: Path, files: ConfigFiles) -> RecipeTable:
    """Return the recipe table of the config at `path`."""
    try:
        return convert_config(ConfigNode(resolve_config(path, files)), files)
    except UnresolvedValueError as error:
        raise InputError(
            f"{error.reason}, and configs are never run; {format_dump_advice(path)}"
        ) from None
