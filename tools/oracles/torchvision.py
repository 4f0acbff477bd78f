"""torchvision has no box loader, so this applies the filters of its reference scripts."""

import json
from collections import defaultdict
from functools import cache

import torch
from torchvision.models import detection
from torchvision.ops import box_iou

from oracles import Targets, compute_feature_map_sizes

BUILDERS = {
    "faster-rcnn": detection.fasterrcnn_resnet50_fpn,
    "faster-rcnn-mobilenet": detection.fasterrcnn_mobilenet_v3_large_fpn,
    "faster-rcnn-mobilenet320": detection.fasterrcnn_mobilenet_v3_large_320_fpn,
    "retinanet": detection.retinanet_resnet50_fpn,
    "retinanet-v2": detection.retinanet_resnet50_fpn_v2,
    "ssd300": detection.ssd300_vgg16,
    "ssdlite320": detection.ssdlite320_mobilenet_v3_large,
}
STRIDES = {"faster-rcnn": (4, 8, 16, 32, 64), "retinanet": (8, 16, 32, 64, 128)}
STRIDES["retinanet-v2"] = STRIDES["retinanet"]


@cache
def build_model(detector):
    return BUILDERS[detector](weights=None, weights_backbone=None).eval()


@cache
def make_feature_maps(detector, height, width):
    if detector in STRIDES:
        return [
            torch.empty(1, 0, *size)
            for size in compute_feature_map_sizes(height, width, STRIDES[detector])
        ]
    with torch.no_grad():
        return list(build_model(detector).backbone(torch.zeros(1, 3, height, width)).values())


def load_images_and_boxes(path):
    coco, xywh = json.loads(path.read_bytes()), defaultdict(list)
    for annotation in coco["annotations"]:
        if not annotation.get("iscrowd"):
            xywh[annotation["image_id"]].append(annotation["bbox"])
    for image in coco["images"]:
        width, height = image["width"], image["height"]
        boxes = torch.tensor(xywh[image["id"]], dtype=torch.float32).reshape(-1, 4)
        if not (boxes[:, 2:] > 1).all(dim=1).any():
            continue
        boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height, width, height]))
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)]
        if len(boxes):
            yield torch.zeros(3, height, width), boxes


def generate_targets(detector, path):
    model = build_model(detector)
    head = getattr(model, "rpn", model)
    coder = detection._utils.BoxCoder((1.0, 1.0, 1.0, 1.0))
    for pixels, boxes in load_images_and_boxes(path):
        batch, (target,) = model.transform([pixels], [{"boxes": boxes}])
        (anchors,) = head.anchor_generator(
            batch, make_feature_maps(detector, *batch.tensors.shape[-2:])
        )
        # One call on a crowded image would allocate several times the size of its result.
        ious = torch.cat([box_iou(chunk, anchors) for chunk in target["boxes"].split(64)])
        gt_indices = head.proposal_matcher(ious)
        positive_mask = gt_indices >= 0
        deltas = coder.encode_single(
            target["boxes"][gt_indices[positive_mask]], anchors[positive_mask]
        )
        targets = Targets(anchors.numpy(), deltas.numpy())
        if sampler := getattr(head, "fg_bg_sampler", None):
            targets.cap = sampler.batch_size_per_image * sampler.positive_fraction
        yield targets
