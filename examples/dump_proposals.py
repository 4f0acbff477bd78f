"""Save a torchvision model's training proposals for `deltastats compute --proposals`.

    python examples/dump_proposals.py proposals.npz        # needs torch and torchvision

For your own data, replace `model` with your trained one and `images` with your loader.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from torchvision.models.detection.transform import resize_boxes


@torch.no_grad()
def dump_proposals(model, images, path):
    """Save the RPN proposals to `path`. `images` yields (image id, 3×H×W tensor)."""
    model.eval()
    # Evaluation keeps fewer proposals than training does.
    for limits in (model.rpn._pre_nms_top_n, model.rpn._post_nms_top_n):
        limits["testing"] = limits["training"]
    image_ids, boxes = [], []
    for image_id, image in images:
        batch, _ = model.transform([image])
        (proposals,), _ = model.rpn(batch, model.backbone(batch.tensors))
        boxes.append(resize_boxes(proposals, batch.image_sizes[0], image.shape[-2:]).cpu().numpy())
        image_ids += [image_id] * len(proposals)
    np.savez(path, image_id=np.array(image_ids), boxes=np.concatenate(boxes))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None)
    entries = json.loads(Path(__file__).with_name("synthetic.json").read_text())["images"][:20]
    images = ((entry["id"], torch.rand(3, entry["height"], entry["width"])) for entry in entries)
    dump_proposals(model, images, sys.argv[1])
