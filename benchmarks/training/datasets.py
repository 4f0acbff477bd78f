"""The training benchmark's public datasets, resized to a fixed size and split randomly.

The labels are the work of each dataset's authors, under its own terms. None is kept in the project.
"""

import json
import random
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

TRAIN_FRACTION = 0.7
MAX_IMAGES = 400
Box = tuple[str, float, float, float, float]
"""The class name, then x1, y1, x2, y2 in normalized coordinates."""
LabeledImages = Iterator[tuple[Path, list[Box]]]


def _read_voc(labels: Path, images: Path) -> LabeledImages:
    for path in sorted(labels.glob("*.xml")):
        image, boxes = images / f"{path.stem}.jpg", []
        width, height = Image.open(image).size
        for item in ElementTree.parse(path).iter("object"):
            keys = ("xmin", "ymin", "xmax", "ymax")
            x1, y1, x2, y2 = (float(item.findtext(f"bndbox/{key}", "")) for key in keys)
            name = item.findtext("name", "")
            boxes.append((name, x1 / width, y1 / height, x2 / width, y2 / height))
        yield image, boxes


def _read_yolo(labels: Path, images: Path, class_override: str = "") -> LabeledImages:
    for image in sorted(images.iterdir()):
        path = labels / f"{image.stem}.txt"
        if image.suffix.lower() in (".jpg", ".png") and path.exists():
            boxes = []
            for name, *numbers in filter(None, map(str.split, path.read_text().splitlines())):
                x, y, w, h = map(float, numbers)
                boxes.append((class_override or name, x - w / 2, y - h / 2, x + w / 2, y + h / 2))
            yield image, boxes


def _read_deep_pcb(root: Path) -> LabeledImages:
    side = 640
    for path in sorted(root.glob("PCBData/*/*_not/*.txt")):
        directory = path.parent.with_name(path.parent.name.removesuffix("_not"))
        boxes = []
        for *numbers, name in filter(None, map(str.split, path.read_text().splitlines())):
            x1, y1, x2, y2 = (int(number) / side for number in numbers)
            boxes.append((name, x1, y1, x2, y2))
        yield directory / f"{path.stem}_test.jpg", boxes


@dataclass(frozen=True)
class Source:
    repository: str
    """The GitHub repository, as owner/name."""
    size: tuple[int, int]
    """Width and height after resizing: multiples of 128, the coarsest stride."""
    read: Callable[[Path], LabeledImages]


DATASETS = {
    "bccd": Source(
        "Shenggan/BCCD_Dataset",
        (384, 256),
        lambda root: _read_voc(root / "BCCD/Annotations", root / "BCCD/JPEGImages"),
    ),
    "neu": Source(
        "Marfbin/NEU-DET-with-yolov8",
        (256, 256),
        lambda root: _read_yolo(
            root / "data/NEU-DET/train/labels", root / "data/NEU-DET/train/images"
        ),
    ),
    "cars": Source(
        "jekhor/aerial-cars-dataset", (512, 256), lambda root: _read_yolo(root, root, "vehicle")
    ),
    "pcb": Source("tangsanli5201/DeepPCB", (256, 256), _read_deep_pcb),
    "raccoon": Source(
        "experiencor/raccoon_dataset",
        (256, 256),
        lambda root: _read_voc(root / "annotations", root / "images"),
    ),
}


def _write_split(
    path: Path, items: list[tuple[Path, list[Box]]], classes: list[str], size: tuple[int, int]
) -> None:
    width, height = size
    images, annotations = [], []
    for number, (source_path, boxes) in enumerate(items):
        name = f"images/{path.stem}_{number}.jpg"
        Image.open(source_path).convert("RGB").resize(size).save(path.parent / name, quality=95)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for label, x1, y1, x2, y2 in boxes:
            bbox = [x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": classes.index(label) + 1,
                    "bbox": [round(value, 2) for value in bbox],
                    "area": round(bbox[2] * bbox[3], 1),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, start=1)]
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def prepare_dataset(name: str, work_directory: Path) -> Path:
    """Return the directory with train.json, val.json and images, created on first use."""
    source, directory = DATASETS[name], work_directory / "sets" / name
    if (directory / "val.json").exists():
        return directory
    clone = work_directory / "downloads" / source.repository.split("/")[1]
    if not clone.exists():
        url = f"https://github.com/{source.repository}"
        subprocess.run(["git", "clone", "--depth", "1", url, clone], check=True)
    items = []
    for image, boxes in source.read(clone):
        if valid_boxes := [box for box in boxes if box[3] > box[1] and box[4] > box[2]]:
            items.append((image, valid_boxes))
    random.Random(0).shuffle(items)
    items = items[:MAX_IMAGES]
    classes = sorted({box[0] for _, boxes in items for box in boxes})
    train_count = int(TRAIN_FRACTION * len(items))
    (directory / "images").mkdir(parents=True, exist_ok=True)
    _write_split(directory / "train.json", items[:train_count], classes, source.size)
    _write_split(directory / "val.json", items[train_count:], classes, source.size)
    return directory
