"""A random dataset, written in each format, is read and converted without any change."""

import csv
import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
import yaml
from fix_support import convert_labels
from hypothesis import given, settings
from hypothesis import strategies as st
from label_sets import extract_rows, format_voc, save_images, write_file

from deltastats import load

STEMS = [
    *("license_plate_1", "README-shot", "requirements", "test", "train_7", "classes_2", "labels"),
    *("007", "7", "a.b", "photo.jpg", "two words", "naïve 猫", "x,y", "it's", "#1", "[a]", "-1"),
]
CLASS_NAMES = [
    *('pipe 2"', '"quoted"', "a,b", "a;b", "R&D <1>", "traffic light", "猫", "#tag", "a: b"),
    *("no", "null", "NaN", "1.5", "007", "7", "class", "jpg", "train", "Cat", "cat", "object"),
]


@st.composite
def draw_dataset(draw):
    """Return (stem, (width, height), rows) for each image. Only the first must have a box."""
    images = []
    for stem in draw(st.lists(st.sampled_from(STEMS), min_size=1, max_size=5, unique=True)):
        width, height = size = draw(st.integers(40, 300)), draw(st.integers(40, 300))
        rows = []
        for _ in range(draw(st.integers(0 if images else 1, 3))):
            x1, y1 = draw(st.integers(0, width - 8)), draw(st.integers(0, height - 8))
            x2, y2 = draw(st.integers(x1 + 4, width)), draw(st.integers(y1 + 4, height))
            rows.append((draw(st.sampled_from(CLASS_NAMES)), x1, y1, x2, y2))
        images.append((stem, size, rows))
    return images


def save_as_coco(root, images):
    rows = [(index, row) for index, (_, _, image_rows) in enumerate(images) for row in image_rows]
    data = {
        "images": [
            {"id": index, "file_name": f"{stem}.jpg", "width": width, "height": height}
            for index, (stem, (width, height), _) in enumerate(images)
        ],
        "annotations": [
            {"image_id": index, "category_id": CLASS_NAMES.index(name) + 1}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index, (name, x1, y1, x2, y2) in rows
        ],
        "categories": [{"id": index + 1, "name": name} for index, name in enumerate(CLASS_NAMES)],
    }
    return write_file(root / "labels.json", json.dumps(data))


def save_as_voc(root, images):
    save_images(root / "JPEGImages", images)
    for stem, size, rows in images:
        escaped_rows = [(escape(name), *corners) for name, *corners in rows]
        write_file(root / f"Annotations/{stem}.xml", format_voc(size, escaped_rows))
    return root


def save_as_yolo(root, images):
    save_images(root / "images/train", images)
    for stem, size, rows in images:
        lines = []
        for name, x1, y1, x2, y2 in rows:
            box = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            values = (f"{value / side:.6f}" for value, side in zip(box, size * 2, strict=True))
            lines.append(f"{CLASS_NAMES.index(name)} {' '.join(values)}\n")
        write_file(root / f"labels/train/{stem}.txt", "".join(lines))
    write_file(root / "data.yaml", yaml.safe_dump({"train": "images/train", "names": CLASS_NAMES}))
    return root


def save_as_csv(root, images):
    with (root / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"])
        for stem, size, rows in images:
            writer.writerows([f"{stem}.jpg", *size, *row] for row in rows or [[""] * 5])
    return root / "labels.csv"


@pytest.mark.parametrize("save_dataset", [save_as_coco, save_as_voc, save_as_yolo, save_as_csv])
@settings(max_examples=25)
@given(draw_dataset())
def test_boxes_classes_and_images_survive_reading_and_fix(save_dataset, images):
    expected_rows = sorted(
        (f"{stem}.jpg", *size, *row) for stem, size, rows in images for row in rows
    )
    with tempfile.TemporaryDirectory() as directory:
        source = save_dataset(Path(directory), images)
        # torchvision's data loader does not shift VOC's corners.
        _, copy = convert_labels(source, "torchvision/retinanet")
        for dataset in (load(source), load(copy)):
            assert extract_rows(dataset) == expected_rows
            assert sorted(dataset.images.names) == sorted(f"{stem}.jpg" for stem, _, _ in images)
