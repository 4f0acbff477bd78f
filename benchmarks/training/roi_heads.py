"""RoI heads that record their regression targets: torchvision's, and a cascade made of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss
from torchvision.ops import MultiScaleRoIAlign, clip_boxes_to_image

from benchmarks.training.job import Job, TargetStatistics

Targets = list[dict[str, Tensor]]
_CASCADE_IOUS = (0.5, 0.6, 0.7)
_CASCADE_LOSS_WEIGHTS = {"detectron2-cascade": (1, 1, 1), "mmdet-cascade": (1, 0.5, 0.25)}


class RoiStage(RoIHeads):
    """torchvision's RoIHeads, which also keeps the deltas of the positives that it trains on."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.recorded_targets: list[tuple[Tensor, Tensor]] = []

    def select_training_samples(self, proposals: list[Tensor], targets: Targets) -> Any:
        samples = super().select_training_samples(proposals, targets)
        self.recorded_targets.append((torch.cat(samples[2]), torch.cat(samples[3])))
        return samples

    def match_all_boxes(self, proposals: list[Tensor], targets: Targets) -> Any:
        """Like `select_training_samples`, without appending ground truth or sampling."""
        gt_boxes, gt_labels = ([target[key] for target in targets] for key in ("boxes", "labels"))
        gt_indices, labels = self.assign_targets_to_proposals(proposals, gt_boxes, gt_labels)
        matched = [boxes[indices] for boxes, indices in zip(gt_boxes, gt_indices, strict=True)]
        deltas = self.box_coder.encode(matched, proposals)
        self.recorded_targets.append((torch.cat(labels), torch.cat(deltas)))
        return proposals, gt_indices, labels, deltas

    def pop_statistics(self) -> TargetStatistics:
        """Return the statistics of the unweighted deltas recorded since the last call."""
        labels, deltas = (
            torch.cat(column).cpu() for column in zip(*self.recorded_targets, strict=True)
        )
        self.recorded_targets.clear()
        deltas = deltas[labels > 0] / torch.tensor(self.box_coder.weights)
        std = [round(value, 5) for value in deltas.std(dim=0, correction=0).nan_to_num().tolist()]
        return TargetStatistics(len(deltas), int((deltas == 0).all(dim=1).sum()), std)


class CascadeHeads(nn.Module):
    """Three class-agnostic regressors in sequence, with either framework's sampling.

    Detectron2 appends ground truth and samples once, and passes that sample through all stages.
    MMDetection does both in every stage, after it removes the previous stage's ground truth.
    """

    def __init__(self, stages: list[RoiStage], detector: str) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.samples_every_stage = detector == "mmdet-cascade"
        self.loss_weights = _CASCADE_LOSS_WEIGHTS[detector]

    def forward(
        self,
        features: dict[str, Tensor],
        boxes: list[Tensor],
        shapes: list[tuple[int, int]],
        targets: Targets | None = None,
    ) -> tuple[Targets, dict[str, Tensor]]:
        losses, stage_logits = {}, []
        for index, stage in enumerate(self.stages):
            if self.training:
                is_sampled = index == 0 or self.samples_every_stage
                select = stage.select_training_samples if is_sampled else stage.match_all_boxes
                boxes, _, labels, target_deltas = select(boxes, targets)
            pooled = stage.box_roi_pool(features, boxes, shapes)
            logits, class_deltas = stage.box_predictor(stage.box_head(pooled))
            deltas = class_deltas[:, :4]
            class_deltas = deltas.repeat(1, logits.shape[1])
            stage_logits.append(logits)
            if self.training:
                stage_losses = fastrcnn_loss(logits, class_deltas, labels, target_deltas)
                losses[f"stage{index}"] = self.loss_weights[index] * sum(stage_losses)
            if stage is self.stages[-1]:
                break
            regressed = stage.box_coder.decode(deltas.detach(), boxes)[:, 0]
            regressed = regressed.split([len(image_boxes) for image_boxes in boxes])
            boxes = list(map(clip_boxes_to_image, regressed, shapes))
            if self.training:
                boxes = list(map(self._filter_regressed_boxes, boxes, target_deltas))
        if self.training:
            return [], losses
        mean_logits = torch.stack(stage_logits).mean(dim=0)
        columns = stage.postprocess_detections(mean_logits, class_deltas, boxes, shapes)
        keys = ("boxes", "scores", "labels")
        return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)], {}

    def _filter_regressed_boxes(self, boxes: Tensor, target_deltas: Tensor) -> Tensor:
        keep_mask = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        if self.samples_every_stage:
            keep_mask &= target_deltas.any(dim=1)
        return boxes[keep_mask]


def build_roi_heads(
    job: Job,
    class_count: int,
    pooler: MultiScaleRoIAlign,
    *,
    channels: int,
    hidden_size: int,
    batch_size_per_image: int,
    score_threshold: float,
) -> RoiStage | CascadeHeads:
    """Return the second stage of `job`. A cascade's stage n has n times `job.roi_weights`."""
    assert isinstance(job.roi_weights, tuple)
    stages = [
        RoiStage(
            pooler,
            TwoMLPHead(channels * pooler.output_size[0] ** 2, hidden_size),
            FastRCNNPredictor(hidden_size, class_count + 1),
            fg_iou_thresh=iou,
            bg_iou_thresh=iou,
            batch_size_per_image=batch_size_per_image,
            positive_fraction=0.25,
            bbox_reg_weights=tuple(number * weight for weight in job.roi_weights),
            score_thresh=score_threshold,
            nms_thresh=0.5,
            detections_per_img=100,
        )
        for number, iou in enumerate(_CASCADE_IOUS[: 1 if job.detector == "two-stage" else 3], 1)
    ]
    return stages[0] if job.detector == "two-stage" else CascadeHeads(stages, job.detector)
