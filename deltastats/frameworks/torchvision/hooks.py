"""The method hooks that record the positive samples of a torchvision model."""

from typing import Any

from deltastats.recording.hooks import BoundArguments, HookRegistry, has_class_name, require_class

# torchvision hard-codes this smooth-L1 beta for the RPN and the RoI head.
_RCNN_BETA = 1 / 9


def _register_rcnn_hooks(model: Any, hooks: HookRegistry) -> None:
    rpn, heads = model.rpn, model.roi_heads
    cap = int(rpn.fg_bg_sampler.batch_size_per_image * rpn.fg_bg_sampler.positive_fraction)
    threshold = rpn.proposal_matcher.high_threshold
    record_rpn_pairs = hooks.add_stage(
        "rpn", threshold, rpn.box_coder.weights, cap=cap, beta=_RCNN_BETA
    )
    record_roi_pairs = hooks.add_stage("roi", 0, heads.box_coder.weights, beta=_RCNN_BETA)

    def record_assignment(arguments: BoundArguments, result: Any) -> None:
        for anchors, labels, gt_boxes in zip(arguments["anchors"], *result, strict=True):
            record_rpn_pairs(gt_boxes[labels == 1], anchors[labels == 1])

    def record_samples(arguments: BoundArguments, result: Any) -> None:
        for target, boxes, gt_indices, labels in zip(
            arguments["targets"], *result[:3], strict=True
        ):
            record_roi_pairs(target["boxes"][gt_indices[labels > 0]], boxes[labels > 0])

    hooks.add_hook(rpn, "assign_targets_to_anchors", record_assignment)
    hooks.add_hook(heads, "select_training_samples", record_samples)


def register_hooks(model: Any, hooks: HookRegistry) -> None:
    """Register a hook for each stage of `model`."""
    if hasattr(model, "rpn"):
        return _register_rcnn_hooks(model, hooks)
    require_class(model, "RetinaNet", "SSD")
    head = model.head.regression_head
    # RetinaNet encodes in its head, and SSD in the model.
    owner = head if hasattr(head, "box_coder") else model
    is_loss_on_boxes = getattr(head, "_loss_type", "l1") not in ("l1", "smooth_l1")
    record_pairs = hooks.add_stage(
        "dense",
        model.proposal_matcher.high_threshold,
        owner.box_coder.weights,
        beta=1 if has_class_name(model, "SSD") else 0,
        loss="boxes" if is_loss_on_boxes else "deltas",
    )

    def record_matches(arguments: BoundArguments, _: Any) -> None:
        columns = (arguments[key] for key in ("targets", "anchors", "matched_idxs"))
        for target, anchors, gt_indices in zip(*columns, strict=True):
            record_pairs(target["boxes"][gt_indices[gt_indices >= 0]], anchors[gt_indices >= 0])

    hooks.add_hook(owner, "compute_loss", record_matches)
