"""Write export.json: synthetic drone annotations of a car park, with common export errors.

python examples/make_export.py
"""

import json
from pathlib import Path

import numpy as np

# Median width and height in pixels, and mean number of boxes per image.
CLASSES = {"car": (34, 24, 5.0), "van": (48, 32, 1.5), "person": (13, 26, 2.0)}
IMAGE_SIZE = (1920, 1080)
EMPTY_BOX_IDS = (17, 240, 611)
"""Annotations with zero width and height, as left by a click without a drag."""

rng = np.random.default_rng(0)
images, annotations = [], []
for image_id in range(1, 121):
    images.append(
        {
            "id": image_id,
            "file_name": f"{image_id:03}.jpg",
            "width": IMAGE_SIZE[0],
            "height": IMAGE_SIZE[1],
        }
    )
    for category_id, (*median_size, mean_count) in enumerate(CLASSES.values(), start=1):
        for _ in range(rng.poisson(mean_count)):
            annotation_id = len(annotations) + 1
            sides = rng.lognormal(0, 0.3) * rng.lognormal(0, 0.12, 2) * median_size
            x, y, w, h = np.append(rng.uniform(0, IMAGE_SIZE - sides), sides).round(1).tolist()
            annotations.append(
                {
                    "id": annotation_id,
                    "image_id": str(image_id),
                    "category_id": category_id,
                    "bbox": [x, y, 0.0, 0.0] if annotation_id in EMPTY_BOX_IDS else [x, y, w, h],
                    "area": round(w * h, 1),
                    "iscrowd": 0,
                }
            )

coco = {
    "info": {"description": "Synthetic data from make_export.py. No real images or labels."},
    "categories": [
        {"id": category_id, "name": name} for category_id, name in enumerate(CLASSES, start=1)
    ],
    "images": images,
    "annotations": annotations,
}
Path(__file__).with_name("export.json").write_text(json.dumps(coco).replace("}, ", "},\n") + "\n")
