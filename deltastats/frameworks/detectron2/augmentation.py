"""Convert a Detectron2 config's INPUT and DATALOADER to a recipe's resize and augment tables."""

from typing import Any

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode, split_names
from deltastats.frameworks.crops import CROP_TYPES, MASK_CROP_ASSUMPTION, build_crop_step
from deltastats.recipe.tables import RecipeTable

_INPUT_KEYS = split_names(
    "MIN_SIZE_TRAIN MIN_SIZE_TRAIN_SAMPLING MAX_SIZE_TRAIN MIN_SIZE_TEST MAX_SIZE_TEST "
    "RANDOM_FLIP CROP FORMAT MASK_FORMAT COLOR_AUG_SSD"
)
# A recipe's maximum size. Configs use huge values for "no limit".
_MAX_IMAGE_SIDE = 100_000


def _is_enabled(settings: ConfigNode, key: str) -> bool:
    value = settings.get(key, Any, None)
    return bool(value.get("ENABLED", True) if isinstance(value, dict) else value)


def _list_unsupported_settings(config: ConfigNode) -> list[str]:
    settings = config.get_optional_child("INPUT")
    custom_keys = [key for key in settings.table if key not in _INPUT_KEYS]
    names = [settings.get_key_path(key) for key in custom_keys if _is_enabled(settings, key)]
    # Images with too few keypoints are skipped.
    if config.get_optional_child("MODEL").get("KEYPOINT_ON", bool, False):
        names.append("MODEL.KEYPOINT_ON")
    sampler = config.get_optional_child("DATALOADER").get_name("SAMPLER_TRAIN", "TrainingSampler")
    return names if sampler == "TrainingSampler" else [*names, sampler]


def _read_crop_steps(crop: ConfigNode, masks: str, files: ConfigFiles) -> list[RecipeTable]:
    if not crop.get("ENABLED", bool, False):
        return []
    if masks != "none":
        files.add_assumption(MASK_CROP_ASSUMPTION)
    crop_type = crop.get_choice("TYPE", "relative_range", *CROP_TYPES)
    size = crop.get("SIZE", tuple[float, float], (0.9, 0.9))
    # Boxes are clipped once, after the resize.
    return [build_crop_step(crop_type, size) | {"clip": False}]


def _read_sizes(settings: ConfigNode) -> tuple[RecipeTable, RecipeTable]:
    """Return the size keys of the resize table and of the augment table."""
    min_sizes = settings.get("MIN_SIZE_TRAIN", list[int] | int, [800])
    min_sizes = min_sizes if isinstance(min_sizes, list) else [min_sizes]
    test_min_size = settings.get("MIN_SIZE_TEST", int, 800)
    if not any(min_sizes):
        return {"mode": "none"}, {"sizes": []}
    settings.reject_if(
        "MIN_SIZE_TRAIN", not all(min_sizes), "give sizes, or 0 alone for no resizing"
    )
    max_size, test_max_size = (
        min(settings.get(key, int, 1333), _MAX_IMAGE_SIDE)
        for key in ("MAX_SIZE_TRAIN", "MAX_SIZE_TEST")
    )
    sampling = settings.get_choice("MIN_SIZE_TRAIN_SAMPLING", "choice", "range")
    # If only training resizes, its largest size is used as the test-time size.
    size = [test_min_size, test_max_size] if test_min_size else [max(min_sizes), max_size]
    return {"size": size}, {
        "sizes": [[min_size, max_size] for min_size in min_sizes],
        "size_sampling": sampling if len(min_sizes) > 1 else "choice",
    }


def read_data_tables(config: ConfigNode, files: ConfigFiles) -> RecipeTable:
    """Return the loader, resize and augment tables of `config`."""
    settings, masks = config.get_optional_child("INPUT"), "none"
    if config.get_optional_child("MODEL").get("MASK_ON", bool, False):
        has_polygons = settings.get_choice("MASK_FORMAT", "polygon", "bitmask") == "polygon"
        masks = "polygon" if has_polygons else "bitmap"
    resize, augment = _read_sizes(settings)
    flip = settings.get_choice("RANDOM_FLIP", "horizontal", "vertical", "none")
    augment |= {
        "flip": 0.5 if flip == "horizontal" else 0,
        "vertical_flip": 0.5 if flip == "vertical" else 0,
        "steps": _read_crop_steps(settings.get_optional_child("CROP"), masks, files),
        "unsupported": _list_unsupported_settings(config),
    }
    return {"loader": {"masks": masks}, "resize": resize, "augment": augment}
