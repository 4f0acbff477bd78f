"""Read the data_augmentation_options of a pipeline.config as recipe steps."""

from deltastats.frameworks.config_node import ConfigNode
from deltastats.recipe.tables import RecipeTable

# Boxes are in normalized coordinates until the model's resizer, so scaling preserves them too.
_BOX_PRESERVING_OPTIONS = {
    "adjust_gamma",
    "convert_class_logits_to_softmax",
    "normalize_image",
    "random_adjust_brightness",
    "random_adjust_contrast",
    "random_adjust_hue",
    "random_adjust_saturation",
    "random_black_patches",
    "random_distort_color",
    "random_downscale_to_target_pixels",
    "random_image_scale",
    "random_jpeg_quality",
    "random_patch_gaussian",
    "random_pixel_value_scale",
    "random_rgb_to_gray",
    "remap_labels",
    "rgb_to_gray",
    "subtract_channel_mean",
}
_CROP_DEFAULTS = {
    "min_object_covered": 1,
    "min_aspect_ratio": 0.75,
    "max_aspect_ratio": 1.33,
    "min_area": 0.1,
    "max_area": 1,
    "overlap_thresh": 0.3,
    "random_coef": 0,
}
_SSD_CROPS = [
    _CROP_DEFAULTS
    | {"min_aspect_ratio": 0.5, "max_aspect_ratio": 2, "random_coef": 0.15}
    | {"min_object_covered": cover, "overlap_thresh": cover}
    for cover in (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
]


def _apply_with_probability(step: RecipeTable, probability: float) -> list[RecipeTable]:
    if probability == 1:
        return [step]
    return [{"step": "choice", "options": [[step], []], "chances": [probability, 1 - probability]}]


def _read_crop(option: ConfigNode, defaults: RecipeTable) -> list[RecipeTable]:
    values = {key: option.get(key, float, default) for key, default in defaults.items()}
    crop = {
        "step": "cover-crop",
        "cover": values["min_object_covered"],
        "aspect_range": [values["min_aspect_ratio"], values["max_aspect_ratio"]],
        "area_range": [values["min_area"], values["max_area"]],
        "keep_from": values["overlap_thresh"],
        "clip": option.get("clip_boxes", bool, True),
    }
    return _apply_with_probability(crop, 1 - values["random_coef"])


def _read_ssd_crop(option: ConfigNode) -> list[RecipeTable]:
    configured_crops = [
        _read_crop(operation, dict.fromkeys(_CROP_DEFAULTS, 0))
        for operation in option.list_children("operations")
    ]
    default_crops = [_read_crop(ConfigNode({}, option.path), defaults) for defaults in _SSD_CROPS]
    return [{"step": "choice", "options": configured_crops or default_crops}]


def _read_scale_jitter(option: ConfigNode) -> list[RecipeTable]:
    size = [option.get("output_size", int, 512)] * 2
    factor = [option.get("scale_min", float, 0.1), option.get("scale_max", float, 2)]
    return [
        {"step": "resize", "mode": "inside", "sizes": [size], "size_factor": factor},
        {"step": "crop", "smallest": size},
        {"step": "pad", "size": size},
    ]


def _read_steps(name: str, option: ConfigNode) -> list[RecipeTable] | None:
    """Return the steps of the option `name`, or None if it is not supported."""
    match name:
        case "random_horizontal_flip":
            return [{"step": "flip", "horizontal": option.get("probability", float, 0.5)}]
        case "random_vertical_flip":
            probability = option.get("probability", float, 0.5)
            return [{"step": "flip", "horizontal": 0, "vertical": probability}]
        case "random_rotation90":
            return _apply_with_probability({"step": "turn"}, option.get("probability", float, 0.5))
        case "random_crop_image":
            return _read_crop(option, _CROP_DEFAULTS)
        case "ssd_random_crop":
            return _read_ssd_crop(option)
        case "random_scale_crop_and_pad_to_square":
            return _read_scale_jitter(option)
    return [] if name in _BOX_PRESERVING_OPTIONS else None


def read_augmentation(train_config: ConfigNode) -> RecipeTable:
    """Return the recipe's augment table."""
    steps: list[RecipeTable] = []
    unsupported = []
    for option in train_config.list_children("data_augmentation_options"):
        for name in option.table:
            if (option_steps := _read_steps(name, option[name])) is None:
                unsupported.append(name)
            steps += option_steps or []
    flip = 0
    if steps and steps[0].get("horizontal"):
        flip = steps.pop(0)["horizontal"]
    if any(step["step"] == "resize" for step in steps):
        # The model's image_resizer runs after the augmentation.
        steps.append({"step": "resize"})
    return {"flip": flip, "steps": steps, "unsupported": list(dict.fromkeys(unsupported))}
