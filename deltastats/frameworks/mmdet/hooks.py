"""The method hooks that record the positive samples of an MMDetection model."""

import functools
from typing import Any

from deltastats.recipe.stage import make_roi_stage_names
from deltastats.recording.hooks import (
    BoundArguments,
    HookRegistry,
    PairRecorder,
    has_class_name,
    list_heads,
    require_class,
    unwrap_compiled,
)


def _register_stage(
    hooks: HookRegistry, name: str, head: Any, threshold: float = 0, cap: int = 0
) -> PairRecorder:
    require_class(head.bbox_coder, "DeltaXYWHBBoxCoder")
    is_loss_on_boxes = head.reg_decoded_bbox or type(unwrap_compiled(head)).__name__ == "ATSSHead"
    beta = getattr(getattr(head, "loss_bbox", None), "beta", 0)
    return hooks.add_stage(
        name,
        threshold,
        [1 / std for std in head.bbox_coder.stds],
        head.bbox_coder.means,
        cap=cap,
        beta=(getattr(head, "train_cfg", None) or {}).get("smoothl1_beta", beta),
        loss="boxes" if is_loss_on_boxes else "deltas",
    )


def register_hooks(model: Any, hooks: HookRegistry) -> None:
    """Register a hook for each stage of `model`."""

    def get_tensor(boxes: Any) -> Any:
        return getattr(boxes, "tensor", boxes)

    def record_assignment(
        record_pairs: PairRecorder, arguments: BoundArguments, result: Any
    ) -> None:
        positive_mask = result.gt_inds > 0
        gt_boxes = get_tensor(arguments["gt_instances"].bboxes)[result.gt_inds[positive_mask] - 1]
        record_pairs(gt_boxes, get_tensor(arguments["pred_instances"].priors)[positive_mask])

    def record_samples(record_pairs: PairRecorder, arguments: BoundArguments, _: Any) -> None:
        for image in arguments["sampling_results"]:
            record_pairs(get_tensor(image.pos_gt_bboxes), get_tensor(image.pos_priors))

    for attribute in ("rpn_head", "bbox_head"):
        for head in list_heads(getattr(model, attribute, None)):
            # The RPN detector stores its head in bbox_head.
            name = "rpn" if attribute == "rpn_head" or has_class_name(head, "RPNHead") else "dense"
            require_class(head, "AnchorHead")
            require_class(head.assigner, "MaxIoUAssigner", "ATSSAssigner")
            require_class(head.sampler, "RandomSampler", "PseudoSampler")
            cap = int(getattr(head.sampler, "num", 0) * getattr(head.sampler, "pos_fraction", 0))
            record_pairs = _register_stage(
                hooks, name, head, getattr(head.assigner, "pos_iou_thr", 0), cap
            )
            hooks.add_hook(
                head.assigner, "assign", functools.partial(record_assignment, record_pairs)
            )
    heads = list_heads(getattr(getattr(model, "roi_head", None), "bbox_head", None))
    for name, head in zip(make_roi_stage_names(len(heads)), heads, strict=True):
        hooks.add_hook(
            head,
            "get_targets",
            functools.partial(record_samples, _register_stage(hooks, name, head)),
        )
