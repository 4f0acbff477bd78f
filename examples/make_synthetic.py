"""Write synthetic.json: synthetic street scene annotations, without image files.

python examples/make_synthetic.py
"""

import json
from pathlib import Path

import numpy as np

# Median width and height in pixels, and mean number of boxes per image.
CLASSES = {
    "car": (130, 85, 2.0),
    "person": (45, 120, 1.6),
    "bus": (300, 190, 0.3),
    "sign": (16, 16, 0.6),
    "barrier": (260, 26, 0.15),
}
IMAGE_SIZES = [(640, 480), (640, 427), (800, 600)]

rng = np.random.default_rng(0)
images, annotations = [], []
for image_id in range(1, 201):
    size = IMAGE_SIZES[rng.integers(len(IMAGE_SIZES))]
    images.append(
        {"id": image_id, "file_name": f"{image_id:04}.jpg", "width": size[0], "height": size[1]}
    )
    for category_id, (*median_size, mean_count) in enumerate(CLASSES.values(), start=1):
        for _ in range(rng.poisson(mean_count)):
            sides = np.minimum(
                rng.lognormal(0, 0.45) * rng.lognormal(0, 0.15, 2) * median_size, size
            )
            box = np.floor(np.append(rng.uniform(0, size - sides), sides) * 10) / 10
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_id,
                    "bbox": box.tolist(),
                    "area": round(box[2] * box[3], 1),
                    "iscrowd": 0,
                }
            )

coco = {
    "info": {"description": "Synthetic data from make_synthetic.py. No real images or labels."},
    "categories": [
        {"id": category_id, "name": name} for category_id, name in enumerate(CLASSES, start=1)
    ],
    "images": images,
    "annotations": annotations,
}
Path(__file__).with_name("synthetic.json").write_text(
    json.dumps(coco).replace("}, ", "},\n") + "\n"
)
