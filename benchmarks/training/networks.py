"""A small RetinaNet and a small Faster R-CNN on cached features.

The anchors, matchers, samplers, coders and the whole second stage are torchvision's.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import (
    MultiScaleRoIAlign,
    batched_nms,
    box_iou,
    clip_boxes_to_image,
    sigmoid_focal_loss,
)

from benchmarks.training.features import BACKBONE_CHANNELS, Example
from benchmarks.training.job import STRIDES, Job
from benchmarks.training.roi_heads import build_roi_heads

HEAD_CHANNELS = 32
MAX_DETECTIONS = 100
Detections = dict[str, Tensor]
"""`boxes` (N, 4), `scores` (N,) and `labels` (N,), as torchvision's detectors return them."""


def _make_conv_block(inputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, HEAD_CHANNELS, kernel, stride, kernel // 2)
    return nn.Sequential(
        conv, nn.BatchNorm2d(HEAD_CHANNELS) if kernel == 1 else nn.GroupNorm(4, HEAD_CHANNELS)
    )


def _make_blank_images(count: int, shape: tuple[int, int]) -> ImageList:
    """Return an ImageList without pixel data; torchvision reads only the image sizes."""
    return ImageList(torch.empty(count, 0, *shape), [shape] * count)


class FeaturePyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            _make_conv_block(channels, kernel=1) for channels in BACKBONE_CHANNELS
        )
        self.down = nn.ModuleList(
            _make_conv_block(HEAD_CHANNELS, stride=2) for _ in STRIDES[len(BACKBONE_CHANNELS) :]
        )

    def forward(self, batch: list[Example]) -> list[Tensor]:
        stacks = [torch.cat(maps) for maps in zip(*(e.maps for e in batch), strict=True)]
        levels = [lateral(stack) for lateral, stack in zip(self.lateral, stacks, strict=True)]
        for level in (1, 0):
            levels[level] = levels[level] + functional.interpolate(
                levels[level + 1], scale_factor=2
            )
        for down in self.down:
            levels.append(down(levels[-1].relu()))
        return levels


class DenseDetector(nn.Module):
    """A RetinaNet with focal and L1 losses, each normalized by the image's positive count."""

    def __init__(self, job: Job, class_count: int, shape: tuple[int, int]) -> None:
        super().__init__()
        generator = AnchorGenerator(job.sizes, job.ratios)
        maps = [torch.empty(1, 0, shape[0] // s, shape[1] // s) for s in STRIDES]
        self.anchors = generator(_make_blank_images(1, shape), maps)[0]
        self.matcher = Matcher(job.iou, job.background_iou, allow_low_quality_matches=True)
        self.coder = BoxCoder(job.weights)
        self.job, self.class_count, self.shape = job, class_count, shape
        self.matches: dict[int, Tensor] = {}
        anchors_per_cell = generator.num_anchors_per_location()[0]
        self.pyramid = FeaturePyramid()
        # As in RetinaNet, every anchor starts with a score of 0.01.
        scores = self._make_tower("cls_logits", anchors_per_cell * class_count, -math.log(99))
        deltas = self._make_tower("bbox_reg", anchors_per_cell * 4, bias=0)
        # `deltastats.rescale` finds the regression layer by torchvision's name for it.
        self.head = nn.ModuleDict({"classification_head": scores, "regression_head": deltas})

    @staticmethod
    def _make_tower(output_name: str, outputs: int, bias: float) -> nn.Module:
        output_layer = nn.Conv2d(HEAD_CHANNELS, outputs, 1)
        nn.init.normal_(output_layer.weight, std=0.01)
        nn.init.constant_(output_layer.bias, bias)
        tower = nn.Sequential(
            _make_conv_block(HEAD_CHANNELS), nn.ReLU(), _make_conv_block(HEAD_CHANNELS), nn.ReLU()
        )
        tower.add_module(output_name, output_layer)
        return tower

    def forward(self, batch: list[Example]) -> list[Tensor]:
        """Return logits (images, anchors, classes) and deltas (images, anchors, 4)."""
        levels = self.pyramid(batch)
        return [
            torch.cat([tower(x).permute(0, 2, 3, 1).reshape(len(batch), -1, n) for x in levels], 1)
            for tower, n in zip(self.head.values(), (self.class_count, 4), strict=True)
        ]

    def compute_loss(self, batch: list[Example]) -> Tensor:
        losses = []
        for example, scores, deltas in zip(batch, *self(batch), strict=True):
            if id(example) not in self.matches:
                self.matches[id(example)] = self.matcher(box_iou(example.boxes, self.anchors))
            gt_indices = self.matches[id(example)]
            positive_indices = torch.nonzero(gt_indices >= 0)[:, 0]
            class_targets = torch.zeros_like(scores)
            class_targets[positive_indices, example.labels[gt_indices[positive_indices]] - 1] = 1
            valid_mask = gt_indices != Matcher.BETWEEN_THRESHOLDS
            focal = valid_mask.float() @ sigmoid_focal_loss(scores, class_targets)
            targets = self.coder.encode_single(
                example.boxes[gt_indices[positive_indices]], self.anchors[positive_indices]
            )
            l1 = functional.l1_loss(deltas[positive_indices], targets, reduction="sum")
            losses.append((focal.sum() + self.job.loss_weight * l1) / max(len(positive_indices), 1))
        return torch.stack(losses).mean()

    def detect(self, example: Example) -> Detections:
        scores, deltas = (output[0] for output in self([example]))
        top_scores, flat_indices = scores.flatten().sigmoid().topk(10 * MAX_DETECTIONS)
        anchor_indices, labels = (
            flat_indices // self.class_count,
            flat_indices % self.class_count + 1,
        )
        boxes = self.coder.decode_single(deltas[anchor_indices], self.anchors[anchor_indices])
        boxes = clip_boxes_to_image(boxes, self.shape)
        kept_indices = batched_nms(boxes, top_scores, labels, 0.5)[:MAX_DETECTIONS]
        return {
            "boxes": boxes[kept_indices],
            "scores": top_scores[kept_indices],
            "labels": labels[kept_indices],
        }


class TwoStageDetector(nn.Module):
    """A Faster or Cascade R-CNN whose RPN has the anchors, thresholds and weights of the job."""

    def __init__(self, job: Job, class_count: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self.job, self.shape = job, shape
        self.pyramid = FeaturePyramid()
        generator = AnchorGenerator(job.sizes, job.ratios)
        # A cascade keeps the frameworks' numbers of proposals and samples, because they affect σ.
        is_cascade = job.detector != "two-stage"
        self.rpn = RegionProposalNetwork(
            generator,
            RPNHead(HEAD_CHANNELS, generator.num_anchors_per_location()[0]),
            fg_iou_thresh=job.iou,
            bg_iou_thresh=job.background_iou,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 2000 if is_cascade else 150, "testing": 300},
            post_nms_top_n={"training": 2000 if is_cascade else 200, "testing": 200},
            nms_thresh=0.7,
        )
        self.rpn.box_coder = BoxCoder(job.weights)
        self.roi_heads = build_roi_heads(
            job,
            class_count,
            MultiScaleRoIAlign(["0", "1", "2"], 4, sampling_ratio=1),
            channels=HEAD_CHANNELS,
            hidden_size=128,
            batch_size_per_image=512 if is_cascade else 64,
            score_threshold=0.01,
        )

    def forward(self, batch: list[Example]) -> tuple[list[Detections], dict[str, Tensor]]:
        images = _make_blank_images(len(batch), self.shape)
        levels = {str(level_index): level for level_index, level in enumerate(self.pyramid(batch))}
        targets = [{"boxes": e.boxes, "labels": e.labels} for e in batch] if self.training else None
        proposals, rpn_losses = self.rpn(images, levels, targets)
        detections, roi_losses = self.roi_heads(levels, proposals, images.image_sizes, targets)
        return detections, rpn_losses | roi_losses

    def compute_loss(self, batch: list[Example]) -> Tensor:
        _, losses = self(batch)
        losses["loss_rpn_box_reg"] = self.job.loss_weight * losses["loss_rpn_box_reg"]
        return torch.stack(list(losses.values())).sum()

    def detect(self, example: Example) -> Detections:
        return self([example])[0][0]
