"""Read the anchor generators of a pipeline.config, whose aspect ratios are width / height."""

import math
from itertools import pairwise

import numpy as np

from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.tensorflow.fields import (
    create_field_error,
    get_oneof_field,
    get_positive_float,
    get_positive_list,
)
from deltastats.recipe.fields import Count
from deltastats.recipe.tables import RecipeTable
from deltastats.utils.errors import InputError

# These backbones start at stride 16, and halve the sides of each feature map, rounding up.
_HALVING_BACKBONES = ("mobilenet", "mobiledet", "inception_v2", "_ppn")
_FIRST_SSD_LEVEL = 4
# A stride of 2^20 exceeds any image size.
_VALID_LEVELS = range(21)


def _read_ratios(generator: ConfigNode) -> list[list[float]]:
    return [[1 / ratio for ratio in get_positive_list(generator, "aspect_ratios")]]


def _read_strides(pyramid: ConfigNode) -> list[int]:
    low, high = pyramid.get("min_level", int, 3), pyramid.get("max_level", int, 7)
    if low > high or low not in _VALID_LEVELS or high not in _VALID_LEVELS:
        raise create_field_error(pyramid, f"has the levels {low} to {high}")
    return [2**level for level in range(low, high + 1)]


def _read_pyramid_strides(extractor: ConfigNode) -> list[int] | None:
    """Return the strides of the backbone's feature pyramid, or None if it has none."""
    if "bifpn" in extractor:
        return _read_strides(extractor["bifpn"])
    if "fpn" in extractor or "fpn" in extractor.get("type", str, ""):
        return _read_strides(extractor.get_optional_child("fpn"))
    return None


def _read_square_value(generator: ConfigNode, suffix: str, default: int) -> int:
    """Return the value of the fields `height{suffix}` and `width{suffix}`, which must be equal."""
    height, width = (generator.get(side + suffix, Count, default) for side in ("height", "width"))
    if height != width:
        raise create_field_error(
            generator, f"has height{suffix} {height} but width{suffix} {width}"
        )
    return height


def _read_grid_generator(generator: ConfigNode, extractor: ConfigNode) -> RecipeTable:
    base, stride = (
        _read_square_value(generator, "", 256),
        _read_square_value(generator, "_stride", 16),
    )
    feature_stride = extractor.get("first_stage_features_stride", int, 16)
    if stride != feature_stride or stride < 1:
        effect = (
            "the anchors cover only the top left of the image"
            if stride < feature_stride
            else "the anchors extend past the image, away from the features that predict them"
        )
        raise InputError(
            f"{generator.path} has a stride of {stride} on features of stride {feature_stride}, "
            f"so {effect}; set height_stride and width_stride to first_stage_features_stride"
        )
    return {
        "shapes": "grid",
        "strides": [stride],
        "base_sizes": [base],
        "sizes": [[base * scale for scale in get_positive_list(generator, "scales")]],
        "ratios": _read_ratios(generator),
        "offset": _read_square_value(generator, "_offset", 0) / stride,
    }


def _read_multiscale_generator(
    generator: ConfigNode, extractor: ConfigNode, normalized: bool
) -> RecipeTable:
    strides = _read_strides(generator)
    if strides != _read_pyramid_strides(extractor):
        raise InputError(
            f"{generator.path} and {extractor.path} have different levels, so the anchors would "
            "use the wrong feature maps; set the same min_level and max_level"
        )
    if generator.get("normalize_coordinates", bool, True) != normalized:
        raise InputError(
            f"{generator.path}: this model requires normalize_coordinates: "
            f"{str(normalized).lower()}"
        )
    base_sizes = [get_positive_float(generator, "anchor_scale", 4) * stride for stride in strides]
    count = generator.get("scales_per_octave", int, 2)
    generator.reject_if("scales_per_octave", not 1 <= count <= 64)
    return {
        "shapes": "multiscale" if normalized else "grid",
        "strides": strides,
        "base_sizes": base_sizes,
        "sizes": [[base * 2 ** (step / count) for step in range(count)] for base in base_sizes],
        "ratios": _read_ratios(generator),
        "offset": 0.5,
    }


def _read_ssd_scales(generator: ConfigNode, layer_count: int) -> list[float]:
    """Return `layer_count + 1` scales, computed from float32 values as in the API."""
    if "scales" in generator:
        scales = np.array(get_positive_list(generator, "scales"), np.float32).tolist()
        generator.reject_if("scales", len(scales) < layer_count)
    else:
        scale_range = (
            get_positive_float(generator, "min_scale", 0.2),
            get_positive_float(generator, "max_scale", 0.95),
        )
        low, high = np.array(scale_range, np.float32).tolist()
        scales = [low + (high - low) * layer / (layer_count - 1) for layer in range(layer_count)]
    return [*scales, 1.0][: layer_count + 1]


def _read_ssd_strides(extractor: ConfigNode, layer_count: int) -> list[int]:
    type_name = extractor.get("type", str, "")
    if strides := _read_pyramid_strides(extractor):
        return strides
    if type_name.startswith("embedded") or not any(
        name in type_name for name in _HALVING_BACKBONES
    ):
        raise create_field_error(
            extractor, f"is {type_name or 'untyped'} with feature maps of unknown size"
        )
    return [2 ** (_FIRST_SSD_LEVEL + layer) for layer in range(layer_count)]


def _read_ssd_generator(generator: ConfigNode, extractor: ConfigNode) -> RecipeTable:
    layer_count = generator.get("num_layers", int, 6)
    generator.reject_if("num_layers", not 2 <= layer_count <= len(_VALID_LEVELS) - _FIRST_SSD_LEVEL)
    for key in ("height_stride", "width_stride", "height_offset", "width_offset"):
        generator.reject_if(key, key in generator)
    for key in ("base_anchor_height", "base_anchor_width"):
        generator.reject_if(key, generator.get(key, float, 1) != 1)
    interpolated_ratio = generator.get("interpolated_scale_aspect_ratio", float, 1)
    return {
        "shapes": "ssd-layers",
        "strides": _read_ssd_strides(extractor, layer_count),
        "spacing": "even",
        "base_sizes": [],
        "sizes": list(pairwise(_read_ssd_scales(generator, layer_count))),
        "ratios": _read_ratios(generator),
        "offset": 0.5,
        "reduce_lowest": generator.get("reduce_boxes_in_lowest_layer", bool, True),
        "between_ratio": 1 / interpolated_ratio if interpolated_ratio > 0 else 0,
    }


def read_ssd_anchors(model: ConfigNode) -> RecipeTable:
    """Return the recipe's anchor table for the `ssd` message `model`."""
    type_name, generator = get_oneof_field(
        model["anchor_generator"], "multiscale_anchor_generator", "ssd_anchor_generator"
    )
    if type_name == "ssd_anchor_generator":
        return _read_ssd_generator(generator, model["feature_extractor"])
    return _read_multiscale_generator(generator, model["feature_extractor"], normalized=True)


def read_rpn_anchors(model: ConfigNode) -> RecipeTable:
    """Return the recipe's anchor table for the `faster_rcnn` message `model`."""
    type_name, generator = get_oneof_field(
        model["first_stage_anchor_generator"],
        "grid_anchor_generator",
        "multiscale_anchor_generator",
    )
    if type_name == "grid_anchor_generator":
        table = _read_grid_generator(generator, model["feature_extractor"])
    else:
        table = _read_multiscale_generator(generator, model["feature_extractor"], normalized=False)
    if model.get("clip_anchors_to_image", bool, False):
        table |= {"clip": True, "border": -1, "keep_touching": False}
    return table


def compute_padded_cells(anchors: RecipeTable, canvas: list[int], multiple: int) -> RecipeTable:
    """Return the `cells` key for a backbone that pads `canvas` (width, height) to `multiple`.

    The result is empty if no padding is needed.
    """
    if multiple <= 1 or not any(side % multiple for side in canvas):
        return {}
    padded = [math.ceil(side / multiple) * multiple for side in canvas]
    return {
        "cells": [[math.ceil(side / stride) for side in padded] for stride in anchors["strides"]]
    }
