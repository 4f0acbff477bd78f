"""Write the synthetic edge-case datasets in tests/data/parity.

Their expected.jsonl comes from the frameworks' own code; docs/development.md says how.
"""

import json
from pathlib import Path

import numpy as np

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "tests/data/parity"
COMMON_SIZES = [(640, 480), (480, 640), (500, 375), (640, 427)]
UNUSUAL_SIZES = [
    (500, 300),
    (640, 610),
    (33, 1001),
    (4001, 3003),
    (1333, 801),
    (97, 61),
    (1920, 270),
]
rng = np.random.default_rng(0)


def sample_boxes(image_size, sides, overhang=0.0):
    """Return xywh boxes with `sides` (N, 2) at random positions in an image of `image_size`.

    A box extends past the image by at most the fraction `overhang` of its sides.
    """
    sides = np.minimum(sides, image_size)
    max_corner = np.array(image_size) - sides
    corner = rng.uniform(-overhang * sides, max_corner + overhang * sides)
    return np.hstack([corner, sides]).round(2).tolist()


def sample_sides(count, low, high):
    """Return (count, 2) widths and heights, log-uniform between `low` and `high`."""
    return np.exp(rng.uniform(np.log(low), np.log(high), (count, 2)))


def make_thin_boxes(image_size):
    sides = np.stack([rng.uniform(80, 600, 6), rng.uniform(0.6, 6, 6)], axis=1)
    return sample_boxes(image_size, np.vstack([sides[:3], sides[3:, ::-1]]))


def make_duplicate_boxes(image_size):
    boxes = sample_boxes(image_size, sample_sides(4, 6, 250))
    nested = [[x + 1, y + 1, w - 2, h - 2] for x, y, w, h in boxes[:2]]
    return boxes + boxes[:3] + np.round(nested, 2).tolist() + boxes[:1]


def make_int_and_float_boxes(image_size):
    boxes = sample_boxes(image_size, sample_sides(8, 0.05, 0.9) * image_size)
    return boxes[:4] + [[int(x), int(y), int(w) + 2, int(h) + 2] for x, y, w, h in boxes[4:]]


DATASETS = {
    "tiny": [
        (image_size, sample_boxes(image_size, sample_sides(12, 0.7, 9)))
        for image_size in COMMON_SIZES
    ],
    "thin": [(image_size, make_thin_boxes(image_size)) for image_size in COMMON_SIZES],
    "duplicated": [(image_size, make_duplicate_boxes(image_size)) for image_size in COMMON_SIZES],
    "past-edge": [
        (image_size, sample_boxes(image_size, sample_sides(10, 10, 500), overhang=0.9))
        for image_size in COMMON_SIZES
    ],
    "odd-sizes": [
        (image_size, make_int_and_float_boxes(image_size)) for image_size in UNUSUAL_SIZES
    ],
    "crowded": [((640, 360), sample_boxes((640, 360), sample_sides(2000, 3, 40)))],
}

for name, images in DATASETS.items():
    rows = [(image_id, box) for image_id, (_, boxes) in enumerate(images) for box in boxes]
    coco = {
        "info": {"description": "Synthetic"},
        "images": [
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": width, "height": height}
            for image_id, ((width, height), _) in enumerate(images)
        ],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": 1 + annotation_id % 2,
                "bbox": box,
                "area": 1,
                "iscrowd": 0,
            }
            for annotation_id, (image_id, box) in enumerate(rows, start=1)
        ],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
    }
    (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(coco, separators=(",", ":")) + "\n")
