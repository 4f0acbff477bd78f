"""`detector` is one of effdet's own models, such as d0 or lite0."""

import torch
from effdet.anchors import AnchorLabeler, Anchors
from effdet.config import get_efficientdet_config
from effdet.data.parsers import CocoParserCfg, create_parser
from effdet.data.transforms import ResizePad
from effdet.object_detection import BoxList
from PIL import Image

from oracles import Targets, swap_axes


def load_transformed_boxes(path, transform):
    """Yield each image's boxes (N, 4) as y1, x1, y2, x2, and its class labels (N,)."""
    parser = create_parser("coco", cfg=CocoParserCfg(ann_filename=str(path)))
    for index, image in enumerate(parser.img_infos):
        pixels = Image.new("1", (image["width"], image["height"]))
        _, labels = transform(pixels, parser.get_ann_info(index))
        if len(labels["bbox"]):
            yield torch.from_numpy(labels["bbox"]), torch.from_numpy(labels["cls"])


def generate_targets(detector, path, transform=None):
    config = get_efficientdet_config(f"tf_efficientdet_{detector}")
    anchors = Anchors.from_config(config)
    assigner = AnchorLabeler(anchors, config.num_classes).target_assigner
    for boxes, classes in load_transformed_boxes(
        path, transform or ResizePad(tuple(config.image_size))
    ):
        _, deltas, match = assigner.assign(BoxList(anchors.boxes), BoxList(boxes), classes)
        yield Targets(swap_axes(anchors.boxes), swap_axes(deltas[match.match_results >= 0]))
