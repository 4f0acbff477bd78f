import json
from functools import cache
from pathlib import Path
from unittest.mock import patch

import mmdet
import numpy as np
import torch
from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import LoadAnnotations, Resize
from mmdet.models.task_modules import DeltaXYWHBBoxCoder, anchor_inside_flags
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.structures import InstanceData

from oracles import Targets, compute_feature_map_sizes

CONFIGS = {
    "faster-rcnn": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "cascade-rcnn": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "atss": "atss/atss_r50_fpn_1x_coco.py",
    "ssd300": "ssd/ssd300_coco.py",
}
# VGG's feature map sizes are not ceil(size / stride), unlike an FPN's.
SSD300_FEATURE_MAP_SIZES = [(side, side) for side in (38, 19, 10, 5, 3, 1)]


@cache
def build_config_and_head(detector):
    register_all_modules()
    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / CONFIGS[detector])
    model = MODELS.build(config.model)
    return config, model.rpn_head if hasattr(model, "rpn_head") else model.bbox_head


def load_resized_boxes(config, path):
    (step,) = (step for step in config.test_pipeline if step.type == "Resize")
    resize = Resize(scale=step.scale, keep_ratio=step.keep_ratio)
    categories = json.loads(path.read_bytes())["categories"]
    dataset = CocoDataset(
        ann_file=str(path),
        metainfo={"classes": [category["name"] for category in categories]},
        data_prefix={"img": ""},
        filter_cfg={"filter_empty_gt": True, "min_size": 32},
    )
    for index in range(len(dataset)):
        record = dataset.get_data_info(index)
        record["img"] = np.zeros((record["height"], record["width"]), np.uint8)
        record = resize(LoadAnnotations()(record))
        boxes = record["gt_bboxes"].tensor[~torch.from_numpy(record["gt_ignore_flags"])]
        if len(boxes):
            yield record["img_shape"], boxes


def select_stable_topk(values, count, dim, largest):
    """Replace Tensor.topk, whose tie order depends on the build, with a lowest-index rule."""
    ordered = torch.sort(values, dim=dim, descending=largest, stable=True)
    return tuple(part.narrow(dim, 0, count) for part in ordered)


def generate_targets(detector, path):
    config, head = build_config_and_head(detector)
    size_divisor = config.model.data_preprocessor.pad_size_divisor
    strides = [stride for stride, _ in head.prior_generator.strides]
    for size, boxes in load_resized_boxes(config, path):
        padded_size = [-(-side // size_divisor) * size_divisor for side in size]
        maps = (
            SSD300_FEATURE_MAP_SIZES
            if detector == "ssd300"
            else compute_feature_map_sizes(*padded_size, strides)
        )
        (levels,), (valid,) = head.get_anchors(maps, [{"pad_shape": padded_size}], device="cpu")
        anchors = torch.cat(levels)
        inside_mask = anchor_inside_flags(
            anchors, torch.cat(valid), size, head.train_cfg.allowed_border
        )
        anchors = anchors[inside_mask]
        priors = [InstanceData(priors=anchors)]
        if detector == "atss":
            priors.append(head.get_num_level_anchors_inside(list(map(len, levels)), inside_mask))
        ground_truth = InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.long))
        with patch.object(torch.Tensor, "topk", select_stable_topk):
            gt_indices = head.assigner.assign(*priors, ground_truth).gt_inds - 1
        positive_mask = gt_indices >= 0
        deltas = DeltaXYWHBBoxCoder().encode(
            anchors[positive_mask], boxes[gt_indices[positive_mask]]
        )
        targets = Targets(anchors.numpy(), deltas.numpy())
        if hasattr(head.sampler, "num"):
            targets.cap = head.sampler.num * head.sampler.pos_fraction
        yield targets
