"""A dataset whose pixels show its boxes, for tests that run a model on images."""

import numpy as np
from PIL import Image
from support import make_coco, save_json

IMAGE_SIZE = (160, 120)
COLORS = [(230, 40, 20), (20, 90, 230)]


def write_drawn_dataset(directory, image_count, max_box_count=3):
    """Write PNG images of filled rectangles and `train.json`. Returns (JSON path, COCO dict)."""
    rng, boxes_by_image = np.random.default_rng(0), []
    for _ in range(image_count):
        sides = rng.integers(20, 60, (rng.integers(1, max_box_count + 1), 2))
        boxes_by_image.append(np.hstack([rng.integers(0, IMAGE_SIZE - sides), sides]) + 0.0)
    data = make_coco(*(b.tolist() for b in boxes_by_image), size=IMAGE_SIZE, names=("car", "bus"))
    for image in data["images"]:
        pixels = rng.integers(0, 20, (*IMAGE_SIZE[::-1], 3), np.uint8)
        for annotation in (a for a in data["annotations"] if a["image_id"] == image["id"]):
            x, y, width, height = map(int, annotation["bbox"])
            pixels[y : y + height, x : x + width] = COLORS[annotation["category_id"] - 1]
        image["file_name"] = f"{image['id']}.png"
        Image.fromarray(pixels).save(directory / image["file_name"], compress_level=0)
    return save_json(directory / "train.json", data), data
