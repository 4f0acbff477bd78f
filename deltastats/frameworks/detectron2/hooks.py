"""The method hooks that record the positive samples of a Detectron2 model."""

from typing import Any

from deltastats.recipe.stage import StageKind, make_roi_stage_names
from deltastats.recording.hooks import (
    BoundArguments,
    HookRegistry,
    PairRecorder,
    list_heads,
    require_class,
)


def _register_stage(hooks: HookRegistry, name: str, head: Any, cap: int = 0) -> PairRecorder:
    require_class(getattr(head, "box2box_transform", head), "Box2BoxTransform")
    return hooks.add_stage(
        name,
        head.anchor_matcher.thresholds[-2] if StageKind.from_stage_name(name).uses_anchors else 0,
        head.box2box_transform.weights,
        cap=cap,
        beta=head.smooth_l1_beta,
        loss="deltas" if head.box_reg_loss_type == "smooth_l1" else "boxes",
    )


def _concatenate_levels(anchors: Any) -> Any:
    return type(anchors[0]).cat(anchors).tensor


def _attach_retinanet(model: Any, hooks: HookRegistry) -> None:
    record_pairs = _register_stage(hooks, "dense", model)

    def record_labels(arguments: BoundArguments, result: Any) -> None:
        anchors = _concatenate_levels(arguments["anchors"])
        for labels, gt_boxes in zip(*result, strict=True):
            positive_mask = (labels >= 0) & (labels != model.num_classes)
            record_pairs(gt_boxes[positive_mask], anchors[positive_mask])

    hooks.add_hook(model, "label_anchors", record_labels)


def _attach_rpn(rpn: Any, hooks: HookRegistry) -> None:
    record_pairs = _register_stage(
        hooks, "rpn", rpn, cap=int(rpn.batch_size_per_image * rpn.positive_fraction)
    )
    positive_masks: list[Any] = []

    def save_positive_mask(arguments: BoundArguments, _: Any) -> None:
        positive_masks.append(arguments["label"] == 1)  # The sampler overwrites these labels.

    def record_samples(arguments: BoundArguments, result: Any) -> None:
        anchors, gt_by_image = _concatenate_levels(arguments["anchors"]), result[1]
        for positive_mask, gt_boxes in zip(
            positive_masks[-len(gt_by_image) :], gt_by_image, strict=True
        ):
            record_pairs(gt_boxes[positive_mask], anchors[positive_mask])
        positive_masks.clear()

    hooks.add_hook(rpn, "_subsample_labels", save_positive_mask, before=True)
    hooks.add_hook(rpn, "label_and_sample_anchors", record_samples)


def _attach_roi_stage(name: str, predictor: Any, hooks: HookRegistry) -> None:
    record_pairs = _register_stage(hooks, name, predictor)

    def record_proposals(arguments: BoundArguments, _: Any) -> None:
        for image in arguments["proposals"]:
            positive_mask = (image.gt_classes >= 0) & (image.gt_classes < predictor.num_classes)
            gt_boxes = image.gt_boxes if image.has("gt_boxes") else image.proposal_boxes
            record_pairs(gt_boxes.tensor[positive_mask], image.proposal_boxes.tensor[positive_mask])

    hooks.add_hook(predictor, "losses", record_proposals)


def register_hooks(model: Any, hooks: HookRegistry) -> None:
    """Register a hook for each stage of `model`."""
    if hasattr(model, "label_anchors"):
        _attach_retinanet(model, hooks)
    if (rpn := getattr(model, "proposal_generator", None)) is not None:
        _attach_rpn(rpn, hooks)
    predictors = list_heads(getattr(getattr(model, "roi_heads", None), "box_predictor", None))
    for name, predictor in zip(make_roi_stage_names(len(predictors)), predictors, strict=True):
        _attach_roi_stage(name, predictor, hooks)
