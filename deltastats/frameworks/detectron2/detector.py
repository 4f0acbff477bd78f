"""Convert a Detectron2 config's MODEL to a recipe's anchors and stages, with its defaults."""

import re

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import (
    ANNOTATIONS_ONLY_REMEDY,
    ConfigNode,
    create_unsupported_error,
)
from deltastats.recipe.stage import make_roi_stage_names
from deltastats.recipe.tables import RecipeTable, make_sampler_table
from deltastats.utils.errors import InputError, format_suggestion
from deltastats.utils.text import sanitize_text

FloatList = list[float]
_ARCHITECTURES = ("GeneralizedRCNN", "ProposalNetwork", "PanopticFPN", "RetinaNet")
_ROI_HEADS = ("Res5ROIHeads", "StandardROIHeads", "CascadeROIHeads", "PointRendROIHeads")
_RESNET_BACKBONE = "build_resnet_backbone"
_FPN_BACKBONES = ("build_resnet_fpn_backbone", "build_retinanet_resnet_fpn_backbone")
# An FPN pads to the stride of its last input feature map.
_DEFAULT_FPN_PADDING = 32
_COCO_CLASS_COUNT = 80
# All keys of the sections in which an unknown key could change the targets.
_KNOWN_KEYS = {
    "ANCHOR_GENERATOR": "NAME SIZES ASPECT_RATIOS ANGLES OFFSET",
    "RPN": "HEAD_NAME IN_FEATURES BOUNDARY_THRESH IOU_THRESHOLDS IOU_LABELS CONV_DIMS "
    "BATCH_SIZE_PER_IMAGE POSITIVE_FRACTION BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT LOSS_WEIGHT "
    "BBOX_REG_WEIGHTS SMOOTH_L1_BETA PRE_NMS_TOPK_TRAIN PRE_NMS_TOPK_TEST POST_NMS_TOPK_TRAIN "
    "POST_NMS_TOPK_TEST NMS_THRESH",
}


def _reject_unknown_keys(model: ConfigNode) -> None:
    for name, keys in _KNOWN_KEYS.items():
        section = model.get_optional_child(name)
        for key in section.table:
            if key not in keys.split():
                raise InputError(
                    "unknown key "
                    f"{section.get_key_path(key)}{format_suggestion(str(key), keys.split())} If it "
                    "does not change which anchors match, remove it from a copy of the config"
                )


def _read_strides(model: ConfigNode, section: ConfigNode, default: list[str]) -> list[int]:
    """Return the strides of the section's IN_FEATURES: p3 or res3 has a stride of 2³ pixels."""
    is_dilated = model.get_optional_child("RESNETS").get("RES5_DILATION", int, 1) == 2
    strides = []
    for name in section.get("IN_FEATURES", list[str], default):
        if not (match := re.fullmatch(r"(?:p|res)([1-9])", name)):
            raise create_unsupported_error(
                f"{section.get_key_path('IN_FEATURES')} has {name}, of unknown stride"
            )
        strides.append(16 if is_dilated and name == "res5" else 2 ** int(match[1]))
    return strides


def _read_pad_multiple(model: ConfigNode, strides: list[int], files: ConfigFiles) -> int:
    backbone = model.get_optional_child("BACKBONE").get_name("NAME", _RESNET_BACKBONE)
    if backbone == _RESNET_BACKBONE:
        return 1
    if backbone in _FPN_BACKBONES:
        return max(
            _read_strides(model, model.get_optional_child("FPN"), []), default=_DEFAULT_FPN_PADDING
        )
    multiple = 1 if len(strides) == 1 else _DEFAULT_FPN_PADDING
    if strides:
        padding = f", and to pad its input to a multiple of {multiple}" if multiple > 1 else ""
        files.add_assumption(
            f"From the names of its levels, {backbone} is taken to have the strides "
            f"{', '.join(map(str, strides))}{padding}."
        )
    return multiple


def _read_anchors(model: ConfigNode, strides: list[int]) -> RecipeTable:
    generator = model.get_optional_child("ANCHOR_GENERATOR")
    generator.get_choice("NAME", "DefaultAnchorGenerator")

    def read_per_level(key: str, default: FloatList) -> list[FloatList]:
        values = generator.get(key, list[FloatList | float], default)
        return values if values and isinstance(values[0], list) else [values]

    return {
        "strides": strides,
        "sizes": read_per_level("SIZES", [32, 64, 128, 256, 512]),
        "ratios": read_per_level("ASPECT_RATIOS", [0.5, 1, 2]),
        "offset": generator.get("OFFSET", float, 0),
    }


def _read_thresholds(section: ConfigNode, thresholds: FloatList, labels: list[int]) -> RecipeTable:
    """Return the IoU keys. Each interval's label is 0 (negative), -1 (ignored) or 1 (positive)."""
    thresholds = section.get("IOU_THRESHOLDS", FloatList, thresholds)
    labels = section.get("IOU_LABELS", list[int], labels)
    index = labels.index(1) if 1 in labels else 0
    if len(labels) != len(thresholds) + 1 or not index or set(labels[index:]) != {1}:
        raise InputError(
            f"{section.get_key_path('IOU_LABELS')} = {sanitize_text(labels, 80)} does not match "
            f"IOU_THRESHOLDS; give it {len(thresholds) + 1} entries, and put its 1s last"
        )
    background = [
        upper_bound for upper_bound, label in zip(thresholds, labels, strict=False) if label == 0
    ]
    return {"iou": thresholds[index - 1], "background_iou": max(background, default=0)}


def _read_coder(section: ConfigNode, weights: FloatList, beta_key: str, beta: float) -> RecipeTable:
    is_loss_on_deltas = section.get("BBOX_REG_LOSS_TYPE", str, "smooth_l1") == "smooth_l1"
    return {
        "weights": section.get("BBOX_REG_WEIGHTS", FloatList, weights),
        "loss": "deltas" if is_loss_on_deltas else "boxes",
        "beta": section.get(beta_key, float, beta),
        "loss_weight": section.get("BBOX_REG_LOSS_WEIGHT", float, 1),
    }


def _read_sampler(section: ConfigNode, batch_size: int, fraction: float) -> RecipeTable:
    batch_size = section.get("BATCH_SIZE_PER_IMAGE", int, batch_size)
    return make_sampler_table(batch_size, section.get("POSITIVE_FRACTION", float, fraction))


def _read_roi_heads_name(heads: ConfigNode, files: ConfigFiles) -> str:
    """Return the stock class of the RoI heads. A name that extends a stock one is a subclass."""
    name = heads.get_name("NAME")
    for stock_name in _ROI_HEADS:
        if name != stock_name and name.startswith(stock_name):
            files.add_assumption(f"{name} is taken to match and sample as {stock_name} does.")
            return stock_name
    return heads.get_choice("NAME", *_ROI_HEADS)


def _read_roi_stages(model: ConfigNode, files: ConfigFiles) -> RecipeTable:
    heads = model.get_optional_child("ROI_HEADS")
    is_cascade = _read_roi_heads_name(heads, files) == "CascadeROIHeads"
    coder = _read_coder(
        model.get_optional_child("ROI_BOX_HEAD"), [10, 10, 5, 5], "SMOOTH_L1_BETA", 0
    )
    first_stage = coder | _read_sampler(heads, 512, 0.25) | _read_thresholds(heads, [0.5], [0, 1])
    if first_stage["background_iou"] == first_stage["iou"]:  # One threshold serves both.
        del first_stage["background_iou"]
    first_stage["append_truth"] = heads.get("PROPOSAL_APPEND_GT", bool, True)
    if not is_cascade:
        return {"roi": first_stage}
    cascade = model.get_optional_child("ROI_BOX_CASCADE_HEAD")
    ious = cascade.get("IOUS", FloatList, [0.5, 0.6, 0.7])
    default = [[10, 10, 5, 5], [20, 20, 10, 10], [30, 30, 15, 15]]
    weights = cascade.get("BBOX_REG_WEIGHTS", list[FloatList], default)
    if len(ious) != len(weights) or ious[:1] != [first_stage["iou"]]:
        raise InputError(
            f"{cascade.get_key_path('IOUS')} = {sanitize_text(ious, 80)} is inconsistent; give one "
            "IoU for each entry of BBOX_REG_WEIGHTS, starting with that of ROI_HEADS"
        )
    later_stages = [coder | {"iou": iou} for iou in ious[1:]]
    return {
        name: stage | {"weights": stage_weights}
        for name, stage, stage_weights in zip(
            make_roi_stage_names(len(ious)), [first_stage, *later_stages], weights, strict=True
        )
    }


def _read_retinanet(model: ConfigNode) -> RecipeTable:
    section = model.get_optional_child("RETINANET")
    stage = _read_coder(section, [1, 1, 1, 1], "SMOOTH_L1_LOSS_BETA", 0.1)
    return {
        "extends": "detectron2/retinanet",
        "loader": {"num_classes": section.get("NUM_CLASSES", int, _COCO_CLASS_COUNT)},
        "anchors": _read_anchors(
            model, _read_strides(model, section, ["p3", "p4", "p5", "p6", "p7"])
        ),
        "stages": {"dense": stage | _read_thresholds(section, [0.4, 0.5], [0, -1, 1])},
    }


def _read_two_stage_detector(config: ConfigNode, files: ConfigFiles, has_rois: bool) -> RecipeTable:
    model = config.get_optional_child("MODEL")
    # False removes the preset's table.
    stages: RecipeTable = {"rpn": False, "roi": False}
    table: RecipeTable = {"extends": "detectron2/faster-rcnn", "anchors": False, "stages": stages}
    if (
        model.get_optional_child("PROPOSAL_GENERATOR").get_choice(
            "NAME", "RPN", "PrecomputedProposals"
        )
        == "RPN"
    ):
        rpn = model.get_optional_child("RPN")
        table["anchors"] = _read_anchors(model, _read_strides(model, rpn, ["res4"]))
        table["anchors"]["border"] = rpn.get("BOUNDARY_THRESH", float, -1)
        table["proposals"] = rpn.get("POST_NMS_TOPK_TRAIN", int, 2000)
        stages["rpn"] = _read_coder(rpn, [1, 1, 1, 1], "SMOOTH_L1_BETA", 0) | _read_sampler(
            rpn, 256, 0.5
        )
        stages["rpn"] |= _read_thresholds(rpn, [0.3, 0.7], [0, -1, 1])
    else:
        datasets = config.get_optional_child("DATASETS")
        table["proposals"] = datasets.get("PRECOMPUTED_PROPOSAL_TOPK_TRAIN", int, 2000)
    if has_rois:
        stages |= _read_roi_stages(model, files)
        class_count = model.get_optional_child("ROI_HEADS").get(
            "NUM_CLASSES", int, _COCO_CLASS_COUNT
        )
        table["loader"] = {"num_classes": class_count}
    return table


def read_detector(config: ConfigNode, files: ConfigFiles) -> RecipeTable:
    """Return the anchors, stages, class count and padding of `config`."""
    model = config.get_optional_child("MODEL")
    architecture = model.get_choice(
        "META_ARCHITECTURE", *_ARCHITECTURES, remedy=ANNOTATIONS_ONLY_REMEDY
    )
    if architecture == "RetinaNet":
        table = _read_retinanet(model)
    else:
        table = _read_two_stage_detector(config, files, has_rois=architecture != "ProposalNetwork")
    _reject_unknown_keys(model)
    strides = table["anchors"]["strides"] if table["anchors"] else []
    return table | {"resize": {"pad_multiple": _read_pad_multiple(model, strides, files)}}
