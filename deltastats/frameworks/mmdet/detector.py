"""Convert an MMDetection config's model to a recipe's anchors and stages."""

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import (
    ANNOTATIONS_ONLY_REMEDY,
    ConfigNode,
    create_unsupported_error,
    split_names,
)
from deltastats.frameworks.mmdet.anchors import FloatList, read_anchors
from deltastats.recipe.stage import make_roi_stage_names
from deltastats.recipe.tables import RecipeTable, load_preset_table, make_sampler_table
from deltastats.utils.errors import InputError

_DETECTORS = split_names(
    "FasterRCNN MaskRCNN CascadeRCNN HybridTaskCascade MaskScoringRCNN PointRend SCNet FastRCNN "
    "RPN TwoStageDetector RetinaNet ATSS SingleStageDetector"
)
_DENSE_HEADS = split_names("RetinaHead RetinaSepBNHead SSDHead ATSSHead AnchorHead")
_ROI_HEADS = split_names(
    "StandardRoIHead CascadeRoIHead HybridTaskCascadeRoIHead MaskScoringRoIHead PointRendRoIHead "
    "DoubleHeadRoIHead SCNetRoIHead"
)
_BOX_HEADS = split_names(
    "Shared2FCBBoxHead Shared4Conv1FCBBoxHead ConvFCBBoxHead BBoxHead DoubleConvFCBBoxHead "
    "SCNetBBoxHead"
)
# These keep as many positives as RandomSampler, but do not draw them uniformly.
_NON_UNIFORM_SAMPLERS = ("OHEMSampler", "CombinedSampler", "InstanceBalancedPosSampler")
_RANDOM_SAMPLERS = ("RandomSampler", "IoUBalancedNegSampler")
# With these classification losses, version 2 ignores a head's sampler.
_UNSAMPLED_LOSSES = ("FocalLoss", "GHMC", "QualityFocalLoss")
_COCO_CLASS_COUNT = 80


def _read_matcher(assigner: ConfigNode) -> RecipeTable:
    assigner.require_type("MaxIoUAssigner", "ATSSAssigner")
    assigner.reject_if(
        "ignore_iof_thr",
        assigner.get("ignore_iof_thr", float, -1) > 0,
        "it acts only on crowd and difficult boxes, so if you have none, set it to -1",
    )
    calculator = assigner.get_optional_child("iou_calculator").require_type("", "BboxOverlaps2D")
    calculator.reject_if("dtype", "dtype" in calculator)
    for key in ("alpha", "perm_repeat_gt_cfg"):
        assigner.reject_if(key, key in assigner)
    if assigner.type == "ATSSAssigner":
        return {"matcher": "atss", "top_k": assigner.get("topk", int)}
    negative_iou = assigner.get("neg_iou_thr", float | tuple[float, float], None)
    table = {
        "iou": assigner.get("pos_iou_thr", float),
        "background_iou": negative_iou[1] if isinstance(negative_iou, tuple) else negative_iou,
    }
    if assigner.get("match_low_quality", bool, True):
        assigns_all_ties = assigner.get("gt_max_assign_all", bool, True)
        table["rescue"] = "claim-all" if assigns_all_ties else "claim-first"
        table["rescue_floor"] = assigner.get("min_pos_iou", float, 0)
    return table


def _read_sampler(sampler: ConfigNode) -> RecipeTable:
    if sampler.type in ("", "PseudoSampler"):
        return {}
    return make_sampler_table(sampler.get("num", int), sampler.get("pos_fraction", float))


def _read_coder(head: ConfigNode, default_stds: FloatList, default_beta: float) -> RecipeTable:
    """Return a stage's coder and loss keys. The defaults are those of the head's class."""
    coder = head.get_optional_child("bbox_coder").require_type("", "DeltaXYWHBBoxCoder")
    stds = coder.get("target_stds", FloatList, [1.0] * 4 if coder.type else default_stds)
    coder.reject_if("target_stds", not all(std > 0 for std in stds), "make each of them positive")
    loss = head.get_optional_child("loss_bbox")
    betas = {"": default_beta, "SmoothL1Loss": loss.get("beta", float, 1)}
    is_loss_on_boxes = head.get("reg_decoded_bbox", bool, False) or head.type == "ATSSHead"
    return {
        "weights": [1 / std for std in stds],
        "means": coder.get("target_means", FloatList, [0] * 4),
        "loss": "boxes" if is_loss_on_boxes else "deltas",
        "beta": betas.get(loss.type, 0),
        "loss_weight": loss.get("loss_weight", float, 1),
        "clamp": "both",
    }


def _read_anchor_stage(head: ConfigNode, train_cfg: ConfigNode, version: int) -> RecipeTable:
    table = _read_matcher(train_cfg["assigner"]) | _read_coder(head, [1.0] * 4, 1 / 9)
    ignores_sampler = version == 2 and (
        head.type in ("SSDHead", "ATSSHead")
        or head.get_optional_child("loss_cls").type in _UNSAMPLED_LOSSES
    )
    if not ignores_sampler:
        sampler = train_cfg.get_optional_child("sampler").require_type(
            "", "PseudoSampler", *_RANDOM_SAMPLERS
        )
        table |= _read_sampler(sampler)
        sampler.reject_if(
            "add_gt_as_proposals",
            "cap" in table and sampler.get("add_gt_as_proposals", bool, True),
            "set it to False, as ground truth cannot be appended to anchors",
        )
    if head.type == "SSDHead":
        table["beta"] = train_cfg.get("smoothl1_beta", float, 1)
        table["tolerance"] = load_preset_table("mmdet/ssd300")["stages"]["dense"]["tolerance"]
    return table


def _read_roi_stage(head: ConfigNode, train_cfg: ConfigNode, files: ConfigFiles) -> RecipeTable:
    head.require_type(*_BOX_HEADS).reject_if("with_reg", not head.get("with_reg", bool, True))
    sampler = train_cfg.get_optional_child("sampler")
    sampler.require_type("", "PseudoSampler", *_RANDOM_SAMPLERS, *_NON_UNIFORM_SAMPLERS)
    if sampler.type in _NON_UNIFORM_SAMPLERS:
        files.add_assumption(
            f"Where an image has more RoI positives than {sampler.type} keeps, "
            "they are taken to be drawn at random."
        )
    table = _read_matcher(train_cfg["assigner"]) | _read_sampler(sampler)
    table["append_truth"] = "cap" in table and sampler.get("add_gt_as_proposals", bool, True)
    return table | _read_coder(head, [0.1, 0.1, 0.2, 0.2], 1)


def _read_roi_stages(
    heads: list[ConfigNode], train_cfg: ConfigNode, files: ConfigFiles
) -> RecipeTable:
    stage_cfgs = train_cfg.list_children("rcnn")
    if len(heads) != len(stage_cfgs):
        raise InputError(
            f"{train_cfg.get_key_path('rcnn')} has {len(stage_cfgs)} entries for {len(heads)} box "
            "heads; give one for each"
        )
    return {
        name: _read_roi_stage(head, stage_cfg, files)
        for name, head, stage_cfg in zip(
            make_roi_stage_names(len(heads)), heads, stage_cfgs, strict=True
        )
    }


def _require_supported_detector(model: ConfigNode) -> None:
    heads = {"rpn_head": ("RPNHead",), "bbox_head": _DENSE_HEADS, "roi_head": _ROI_HEADS}
    for head in (*model.list_children("rpn_head"), *model.list_children("bbox_head")):
        if "target_stds" in head:
            raise create_unsupported_error(
                f"{head.path} is in MMDetection 1's layout, which cannot be read"
            )
    for key, supported_types in heads.items():
        for head in model.list_children(key):
            head.require_type(*supported_types, remedy=ANNOTATIONS_ONLY_REMEDY)
    model.require_type(*_DETECTORS, remedy=ANNOTATIONS_ONLY_REMEDY)


def read_detector(config: ConfigNode, version: int, files: ConfigFiles) -> RecipeTable:
    """Return the anchors, stages, proposal count and class count of `config`."""
    model = config["model"]
    _require_supported_detector(model)
    # Until version 2.9, train_cfg was a top-level variable.
    has_top_level_train_cfg = version == 2 and "train_cfg" not in model
    train_cfg = (config if has_top_level_train_cfg else model).get_optional_child("train_cfg")
    stages: RecipeTable = {}
    table: RecipeTable = {"stages": stages}
    classifiers = []
    for name, key in (("rpn", "rpn_head"), ("dense", "bbox_head")):
        if key in model:
            head = model[key]
            stage_cfg = train_cfg["rpn"] if name == "rpn" else train_cfg
            border = {"border": stage_cfg.get("allowed_border", float, -1)}
            table["anchors"] = read_anchors(head["anchor_generator"]) | border
            stages[name] = _read_anchor_stage(head, stage_cfg, version)
            classifiers = [head] if name == "dense" else []
    if "roi_head" in model:
        classifiers = model["roi_head"].list_children("bbox_head")
        stages |= _read_roi_stages(classifiers, train_cfg, files)
        proposals = train_cfg.get_optional_child("rpn_proposal")
        # max_num is the name before version 2.10.
        table["proposals"] = proposals.get("max_per_img", int, proposals.get("max_num", int, 2000))
    class_counts = [head.get("num_classes", int, _COCO_CLASS_COUNT) for head in classifiers]
    return table | {"loader": {"num_classes": min(class_counts, default=0)}}
