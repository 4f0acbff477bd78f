"""Read the Object Detection API's pipeline.config, with the defaults of its schema."""

from pathlib import Path

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import (
    ANNOTATIONS_ONLY_REMEDY,
    ConfigNode,
    create_unsupported_error,
)
from deltastats.frameworks.tensorflow.anchors import (
    compute_padded_cells,
    read_rpn_anchors,
    read_ssd_anchors,
)
from deltastats.frameworks.tensorflow.augmentation import read_augmentation
from deltastats.frameworks.tensorflow.fields import get_oneof_field, get_positive_float
from deltastats.frameworks.tensorflow.label_map import read_label_map
from deltastats.frameworks.tensorflow.text_format import parse_text_proto
from deltastats.recipe.fields import Count
from deltastats.recipe.tables import RecipeTable, make_sampler_table
from deltastats.recipe.toml_io import read_config_text
from deltastats.utils.errors import InputError

# The repeated fields and the oneof messages of the API's schema that this package reads.
_REPEATED_FIELDS = {"aspect_ratios", "scales", "data_augmentation_options", "operations"}
_ONEOF_MESSAGES = {
    "model",
    "anchor_generator",
    "first_stage_anchor_generator",
    "box_coder",
    "data_augmentation_options",
    "image_resizer",
    "localization_loss",
    "matcher",
    "similarity_calculator",
}
_CODER_SCALES = {"x_scale": 10, "y_scale": 10, "width_scale": 5, "height_scale": 5}
# Smooth-L1 equals the L2 loss if beta exceeds every delta.
_L2_BETA = 1e6


def _read_resizer(model: ConfigNode) -> tuple[RecipeTable, list[int] | None]:
    """Return the resize table, and the input's [width, height] if it is fixed."""
    type_name, resizer = get_oneof_field(
        model["image_resizer"],
        "fixed_shape_resizer",
        "keep_aspect_ratio_resizer",
        "identity_resizer",
        "pad_to_multiple_resizer",
    )
    if type_name == "fixed_shape_resizer":
        size = [resizer.get("width", Count, 300), resizer.get("height", Count, 300)]
        return {"mode": "warp", "size": size}, size
    if type_name != "keep_aspect_ratio_resizer":
        return {"mode": "none", "pad_multiple": resizer.get("multiple", Count, 1)}, None
    size = [resizer.get("min_dimension", Count, 600), resizer.get("max_dimension", Count, 1024)]
    resizer.reject_if("min_dimension", size[0] > size[1])
    if not resizer.get("pad_to_max_dimension", bool, False):
        return {"mode": "fit", "size": size}, None
    square = [size[1], size[1]]
    if size == square:
        return {"mode": "inside", "size": size}, square
    return {"mode": "fit", "size": size, "pad_size": square}, square


def _read_ssd_loss(loss: ConfigNode) -> RecipeTable:
    type_name, settings = get_oneof_field(
        loss["localization_loss"], "weighted_smooth_l1", "l1_localization_loss", "weighted_l2"
    )
    betas = {"l1_localization_loss": 0, "weighted_l2": _L2_BETA}
    return {
        "beta": betas.get(type_name, settings.get("delta", float, 1)),
        "loss_weight": loss.get("localization_weight", float, 1),
    }


def _read_ssd_stage(model: ConfigNode) -> RecipeTable:
    get_oneof_field(model["similarity_calculator"], "iou_similarity")
    _, coder = get_oneof_field(model["box_coder"], "faster_rcnn_box_coder")
    _, matcher = get_oneof_field(model["matcher"], "argmax_matcher")
    matcher.reject_if("ignore_thresholds", matcher.get("ignore_thresholds", bool, False))
    has_low_quality_matches = matcher.get("force_match_for_each_row", bool, False)
    return _read_ssd_loss(model["loss"]) | {
        "iou": matcher.get("matched_threshold", float, 0.5),
        "background_iou": matcher.get("unmatched_threshold", float, 0.5),
        "rescue": "claim-first-earliest" if has_low_quality_matches else "none",
        "weights": [
            get_positive_float(coder, key, default) for key, default in _CODER_SCALES.items()
        ],
    }


def _read_ssd(model: ConfigNode) -> RecipeTable:
    return {
        "extends": "tensorflow/ssd-fpnlite320",
        "anchors": read_ssd_anchors(model),
        "stages": {"dense": _read_ssd_stage(model)},
    }


def _read_faster_rcnn(model: ConfigNode) -> RecipeTable:
    """Return the recipe table. The API hard-codes thresholds and weights, as the preset does."""
    rpn = make_sampler_table(
        model.get("first_stage_minibatch_size", Count, 256),
        model.get("first_stage_positive_balance_fraction", float, 0.5),
    ) | {"loss_weight": model.get("first_stage_localization_loss_weight", float, 1)}
    roi = make_sampler_table(
        model.get("second_stage_batch_size", Count, 64),
        model.get("second_stage_balance_fraction", float, 0.25),
    ) | {"loss_weight": model.get("second_stage_localization_loss_weight", float, 1)}
    if "hard_example_miner" in model:
        # The miner replaces the sampler and selects by loss, which requires the model.
        roi |= {"cap": 0, "batch": 0}
    is_rpn_only = model.get("number_of_stages", Count, 2) == 1 or model.get(
        "first_stage_only", bool, False
    )
    return {
        "extends": "tensorflow/faster-rcnn",
        "proposals": model.get("first_stage_max_proposals", Count, 300),
        "anchors": read_rpn_anchors(model),
        "stages": {"rpn": rpn, "roi": False if is_rpn_only else roi},
    }


def _list_assumptions(model: ConfigNode) -> list[str]:
    assumptions = [
        "The TFRecords contain these annotations as the usual converter for their format writes "
        "them: create_coco_tf_record.py, create_pascal_tf_record.py or generate_tfrecord.py."
    ]
    backbone = model["feature_extractor"].get("type", str, "")
    if not backbone.endswith("_keras"):
        assumptions.append(f"The feature maps of {backbone} have ceil(side / stride) cells.")
    if "hard_example_miner" in model:
        assumptions.append("The second stage's hard_example_miner keeps every positive.")
    return assumptions


def _select_model(config: ConfigNode) -> tuple[str, ConfigNode]:
    if "model" not in config:
        raise InputError(
            "has no model { … }; give the pipeline.config that training uses, not the label map"
        )
    if "center_net" in config["model"]:
        raise create_unsupported_error(
            "CenterNet has no delta weights, and is not supported", ANNOTATIONS_ONLY_REMEDY
        )
    return get_oneof_field(config["model"], "ssd", "faster_rcnn")


def _read_backbone_padding(type_name: str, model: ConfigNode) -> int:
    """Return the multiple that the backbone pads its input to. Faster R-CNN pads only with FPN."""
    extractor = model["feature_extractor"]
    if type_name == "ssd":
        return extractor.get("pad_to_multiple", Count, 1)
    return extractor.get("pad_to_multiple", Count, 32) if "fpn" in extractor else 1


def _read_pipeline_hints(config: ConfigNode, model: ConfigNode) -> RecipeTable:
    """Return the `pipeline` section, or nothing if the config has none of its keys."""
    hints = {"neck": "bifpn"} if "bifpn" in model["feature_extractor"] else {}
    checkpoint_type = config.get_optional_child("train_config").get_name(
        "fine_tune_checkpoint_type"
    )
    if checkpoint_type in ("classification", "detection", "full"):
        hints["checkpoint_type"] = checkpoint_type
    return {"pipeline": hints} if hints else {}


def read_tensorflow_config(path: Path, files: ConfigFiles) -> RecipeTable:
    """Return the recipe table of the pipeline.config at `path`."""
    config = ConfigNode(parse_text_proto(read_config_text(path), _REPEATED_FIELDS, _ONEOF_MESSAGES))
    type_name, model = _select_model(config)
    table = _read_ssd(model) if type_name == "ssd" else _read_faster_rcnn(model)
    table |= _read_pipeline_hints(config, model)
    (resize, canvas), anchors = _read_resizer(model), table["anchors"]
    if canvas:
        anchors = anchors | compute_padded_cells(
            anchors, canvas, _read_backbone_padding(type_name, model)
        )
    elif type_name == "ssd" or anchors.get("clip"):
        raise create_unsupported_error(
            f"{model.path}.image_resizer produces variable input sizes, but these anchors can be "
            "measured only on a fixed size",
            "set pad_to_max_dimension or a fixed_shape_resizer in a copy of the config",
        )
    input_reader = config.get_optional_child("train_input_reader")
    return table | {
        "assumptions": _list_assumptions(model),
        "loader": {
            "num_classes": model.get("num_classes", Count, 0),
            "max_boxes": input_reader.get("max_number_of_boxes", Count, 100),
            **read_label_map(input_reader, path, files),
        },
        "resize": resize,
        "augment": read_augmentation(config.get_optional_child("train_config")),
        "anchors": anchors,
    }
