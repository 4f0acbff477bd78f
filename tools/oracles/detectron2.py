from functools import cache

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.data import detection_utils, transforms
from detectron2.data.datasets import load_coco_json
from detectron2.modeling import build_model
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, pairwise_iou

from oracles import Targets, compute_feature_map_sizes

CONFIGS = {
    "faster-rcnn": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
    "faster-rcnn-c4": "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml",
    "cascade-rcnn": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    "retinanet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
}


@cache
def build_config_and_model(detector):
    config = model_zoo.get_config(CONFIGS[detector])
    config.MODEL.DEVICE = "cpu"
    return config, build_model(config)


def resize_boxes(record, resize):
    transform = resize.get_transform(np.empty((record["height"], record["width"], 0)))
    size = (transform.new_h, transform.new_w)
    annotations = [
        detection_utils.transform_instance_annotations(
            {key: annotation[key] for key in ("bbox", "bbox_mode", "category_id")},
            transforms.TransformList([transform]),
            size,
        )
        for annotation in record["annotations"]
        if not annotation.get("iscrowd")
    ]
    instances = detection_utils.annotations_to_instances(annotations, size)
    return size, detection_utils.filter_empty_instances(instances).gt_boxes


def generate_targets(detector, path):
    config, model = build_config_and_model(detector)
    head, size_divisor = (
        getattr(model, "proposal_generator", model),
        model.backbone.size_divisibility or 1,
    )
    (resize,) = detection_utils.build_augmentation(config, is_train=False)
    coder = Box2BoxTransform((1.0, 1.0, 1.0, 1.0))
    for record in load_coco_json(str(path), ""):
        size, boxes = resize_boxes(record, resize)
        if not len(boxes):
            continue
        padded_size = [-(-side // size_divisor) * size_divisor for side in size]
        maps = compute_feature_map_sizes(*padded_size, head.anchor_generator.strides)
        anchors = Boxes.cat(head.anchor_generator([torch.empty(1, 0, *size) for size in maps]))
        gt_indices, labels = head.anchor_matcher(pairwise_iou(boxes, anchors))
        positive_mask = labels == 1
        deltas = coder.get_deltas(
            anchors.tensor[positive_mask], boxes.tensor[gt_indices[positive_mask]]
        )
        targets = Targets(anchors.tensor.numpy(), deltas.numpy())
        if head is not model:
            targets.cap = head.batch_size_per_image * head.positive_fraction
        yield targets
