"""Read a Detectron2 YAML config as a recipe table."""

import re
from pathlib import Path

from deltastats.frameworks.config_eval.values import UnresolvedValueError
from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode, create_unsupported_error
from deltastats.frameworks.detectron2.augmentation import read_data_tables
from deltastats.frameworks.detectron2.detector import read_detector
from deltastats.frameworks.detectron2.inheritance import resolve_config
from deltastats.recipe.tables import RecipeTable, merge_tables
from deltastats.utils.errors import InputError

# A LazyConfig in Python imports from Detectron2 or has relative imports. MMDetection's configs
# have relative imports only inside a `with` block, so never at the start of a line.
LAZY_CONFIG_IMPORT = re.compile(r"^from (detectron2\b|\.)", re.MULTILINE)
_SECTIONS = ("MODEL", "INPUT", "DATALOADER", "DATASETS")


def create_lazy_config_error(description: str) -> InputError:
    return create_unsupported_error(
        f"is a Detectron2 {description}, which cannot be read without running it"
    )


def unwrap_wandb_config(config: ConfigNode) -> ConfigNode:
    """Weights & Biases saves each section under a key named value. Other configs are unchanged."""
    if "_wandb" not in config:
        return config
    return ConfigNode({key: config[key].table.get("value") for key in _SECTIONS if key in config})


def _convert_config(config: ConfigNode, files: ConfigFiles) -> RecipeTable:
    config = unwrap_wandb_config(config)
    if "MODEL" in config or "INPUT" in config:
        return merge_tables(read_detector(config, files), read_data_tables(config, files))
    if any(
        isinstance(section, dict) and "_target_" in section for section in config.table.values()
    ):
        raise create_lazy_config_error("LazyConfig dump")
    if "names" in config:
        raise InputError(
            "lists YOLO data, not a detector; give it as the annotations, with --preset"
        )
    raise create_unsupported_error(
        "has no MODEL or INPUT section, so it is not a Detectron2 config"
    )


def read_detectron2_table(path: Path, files: ConfigFiles) -> RecipeTable:
    """Return the recipe table of the config at `path`."""
    try:
        return _convert_config(ConfigNode(resolve_config(path, files)), files)
    except UnresolvedValueError as error:
        raise InputError(
            f"{error.reason}, and configs are never run; write the value out, or use the "
            "config.yaml that training leaves in its output directory"
        ) from None
