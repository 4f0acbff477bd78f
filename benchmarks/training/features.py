"""Extract and cache the features of a dataset's images with a frozen ImageNet ResNet-18."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import box_convert
from torchvision.transforms.functional import normalize, to_tensor

BACKBONE_CHANNELS = (128, 256, 512)
"""Channel counts of the backbone's feature maps at strides 8, 16 and 32."""
_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Example(NamedTuple):
    image_id: int
    maps: list[Tensor]
    """Feature maps (1, C, H, W) at strides 8, 16 and 32."""
    boxes: Tensor
    """(N, 4) corners in pixels."""
    labels: Tensor
    """(N,) category ids, starting at 1."""


@functools.lru_cache(maxsize=2)
def load_examples(directory: Path, split: str) -> list[Example]:
    """Return the examples of `split`. The training split includes horizontally flipped copies."""
    cache = directory / f"{split}.features.pt"
    if not cache.exists():
        torch.save([tuple(example) for example in _extract_features(directory, split)], cache)
    return [
        Example(image_id, [m.float() for m in maps], boxes, labels)
        for image_id, maps, boxes, labels in torch.load(cache)
    ]


@torch.no_grad()
def _extract_features(directory: Path, split: str) -> list[Example]:
    backbone = torchvision.models.resnet18().eval()
    backbone.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    stem = nn.Sequential(
        backbone.conv1,
        backbone.bn1,
        backbone.relu,
        backbone.maxpool,
        backbone.layer1,
        backbone.layer2,
    )

    def compute_feature_maps(pixels: Tensor) -> list[Tensor]:
        stride8_map = stem(pixels[None].contiguous(memory_format=torch.channels_last))
        stride16_map = backbone.layer3(stride8_map)
        return [m.half() for m in (stride8_map, stride16_map, backbone.layer4(stride16_map))]

    coco, extracted = json.loads((directory / f"{split}.json").read_text()), []
    for image in coco["images"]:
        annotations = [
            annotation
            for annotation in coco["annotations"]
            if annotation["image_id"] == image["id"]
        ]
        boxes = box_convert(
            torch.tensor([annotation["bbox"] for annotation in annotations]).float(), "xywh", "xyxy"
        )
        labels = torch.tensor([annotation["category_id"] for annotation in annotations])
        pixels = to_tensor(Image.open(directory / image["file_name"]))
        pixels = normalize(pixels, _IMAGENET_MEAN, _IMAGENET_STD)
        extracted.append(Example(image["id"], compute_feature_maps(pixels), boxes, labels))
        if split == "train":
            flipped_boxes = boxes.clone()
            flipped_boxes[:, [0, 2]] = image["width"] - boxes[:, [2, 0]]
            extracted.append(
                Example(image["id"], compute_feature_maps(pixels.flip(2)), flipped_boxes, labels)
            )
    return extracted
