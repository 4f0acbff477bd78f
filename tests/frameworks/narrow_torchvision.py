"""torchvision detectors with few channels, and a training pass over a dataset."""

import torch
from torchvision import models, ops
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, backbone_utils, faster_rcnn
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

CLASS_COUNT, CHANNELS = 6, 8
SMALL_INPUT = {"min_size": 256, "max_size": 400}


def build_fpn_backbone(first_layer, extra_blocks=None):
    """Return a ResNet-FPN backbone whose finest level is ResNet layer `first_layer`."""
    resnet = models.ResNet(models.resnet.BasicBlock, [1] * 4, norm_layer=ops.FrozenBatchNorm2d)
    layers = range(first_layer, 5)
    names = {f"layer{layer}": str(index) for index, layer in enumerate(layers)}
    widths = [32 * 2**layer for layer in layers]
    return backbone_utils.BackboneWithFPN(
        resnet.requires_grad_(False), names, widths, CHANNELS, extra_blocks
    )


def build_retinanet(**options):
    backbone = build_fpn_backbone(2, LastLevelP6P7(CHANNELS, CHANNELS))
    return detection.RetinaNet(backbone, CLASS_COUNT, **SMALL_INPUT | options)


def build_faster_rcnn(**options):
    box_head = faster_rcnn.TwoMLPHead(CHANNELS * 7 * 7, CHANNELS)
    predictor = faster_rcnn.FastRCNNPredictor(CHANNELS, CLASS_COUNT)
    heads = {"box_head": box_head, "box_predictor": predictor, "box_batch_size_per_image": 64}
    return detection.FasterRCNN(build_fpn_backbone(1), **SMALL_INPUT | heads | options)


class Ssd300Backbone(torch.nn.Module):
    """A cheap backbone with the feature map sizes of SSD300's VGG."""

    out_channels = (3,) * 6

    def forward(self, images):
        pool = torch.nn.functional.adaptive_avg_pool2d
        return {str(side): pool(images, side) for side in (38, 19, 10, 5, 3, 1)}


def build_ssd300():
    boxes = anchor_utils.DefaultBoxGenerator(
        [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        scales=[0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
        steps=[8, 16, 32, 64, 100, 300],
    )
    return detection.ssd.SSD(Ssd300Backbone(), boxes, (300, 300), CLASS_COUNT)


def build_ssdlite():
    return detection.ssdlite320_mobilenet_v3_large(
        weights=None, weights_backbone=None, num_classes=CLASS_COUNT
    )


def generate_batches(data):
    """Yield batches of one random-noise image with its target."""
    for image in data["images"]:
        xywh = [a["bbox"] for a in data["annotations"] if a["image_id"] == image["id"]]
        size = image["height"], image["width"]
        corners = ops.box_convert(torch.tensor(xywh).float().view(-1, 4), "xywh", "xyxy")
        labels = torch.ones(len(xywh)).long()
        target = {"boxes": ops.clip_boxes_to_image(corners, size), "labels": labels}
        yield [torch.rand(3, *size)], [target]


def generate_losses(model, data):
    for module in model.train().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()  # A batch of one has no statistics.
    return (sum(model(*batch).values()) for batch in generate_batches(data))
