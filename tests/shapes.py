"""Synthetic datasets with given box shapes."""

import numpy as np
from support import make_coco


def make_scattered_dataset(*shapes, size=(800, 800), images=40, names=None, jitter=0.1):
    """Return a COCO dict in which each (width, height) is a class with one box in each image."""
    rng = np.random.default_rng(0)
    data = make_coco(
        *[[]] * images, size=size, names=names or [f"c{n}" for n in range(len(shapes))]
    )
    for image in data["images"]:
        for category, shape in zip(data["categories"], shapes, strict=True):
            sides = np.minimum(np.array(shape) * np.exp(rng.normal(0, jitter, 2)), size)
            bbox = [*rng.uniform(0, np.array(size) - sides).tolist(), *sides.tolist()]
            data["annotations"].append(
                {
                    "id": len(data["annotations"]) + 1,
                    "image_id": image["id"],
                    "category_id": category["id"],
                    "bbox": bbox,
                    "area": bbox[2] * bbox[3],
                    "iscrowd": 0,
                }
            )
    return data
