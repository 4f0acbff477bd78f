"""Print the mean seconds per image of torchvision's IoU, matcher and coder, on a sample.

python torchvision_baseline.py GT.json IMAGES [PROPOSALS.npz]

With proposals, the first IMAGES images must each have 2,000 proposals.
"""

import json
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.ops import box_iou, clip_boxes_to_image


def load_sample(path, count):
    coco, boxes = json.loads(Path(path).read_bytes()), {}
    for annotation in coco["annotations"]:
        if not annotation["iscrowd"]:
            boxes.setdefault(annotation["image_id"], []).append(annotation["bbox"])
    for image in coco["images"][:count]:
        gt_boxes = torch.tensor(boxes.get(image["id"], []), dtype=torch.float32).reshape(-1, 4)
        gt_boxes[:, 2:] += gt_boxes[:, :2]
        yield (image["height"], image["width"]), gt_boxes


def match_and_encode(head, gt_boxes, references):
    gt_indices = head.proposal_matcher(box_iou(gt_boxes, references))
    positive_mask = gt_indices >= 0
    return head.box_coder.encode_single(
        gt_boxes[gt_indices[positive_mask]], references[positive_mask]
    )


def time_anchor_matching(model, images):
    for size, gt_boxes in images:
        if len(gt_boxes):
            batch, (target,) = model.transform([torch.zeros(3, *size)], [{"boxes": gt_boxes}])
            height, width = batch.tensors.shape[-2:]
            feature_maps = [
                torch.empty(1, 0, -(-height // s), -(-width // s)) for s in (4, 8, 16, 32, 64)
            ]
            (anchors,) = model.rpn.anchor_generator(batch, feature_maps)
            start = time.perf_counter()
            match_and_encode(model.rpn, target["boxes"], anchors)
            yield time.perf_counter() - start


def time_proposal_matching(model, images, path, per_image=2000):
    with zipfile.ZipFile(path) as archive, archive.open("boxes.npy") as member:
        np.lib.format.read_magic(member)
        np.lib.format.read_array_header_1_0(member)
        for size, gt_boxes in images:
            start = time.perf_counter()
            boxes = torch.frombuffer(bytearray(member.read(16 * per_image)), dtype=torch.float32)
            if len(gt_boxes):
                boxes = clip_boxes_to_image(boxes.reshape(-1, 4), size)
                match_and_encode(model.roi_heads, gt_boxes, torch.cat([boxes, gt_boxes]))
            yield time.perf_counter() - start


def main(path, count, proposals=None):
    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval()
    images = list(load_sample(path, int(count)))
    timings = (
        time_proposal_matching(model, images, proposals)
        if proposals
        else time_anchor_matching(model, images)
    )
    with torch.no_grad():
        print(sum(timings) / len(images))


if __name__ == "__main__":
    main(*sys.argv[1:])
