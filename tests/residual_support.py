"""Seeded labels, and the results of a simulated detector on them."""

import numpy as np
from support import make_coco

CLASS_NAMES = ("bolt", "nut", "washer")
IMAGE_SIZES = [(640, 480), (500, 375), (427, 640), (900, 500)]


def make_labels(seed=0, image_count=40, boxes_per_image=8):
    """Return a COCO dict with random classes, boxes of 12 to 140 pixels, and four image sizes."""
    rng = np.random.default_rng(seed)
    sizes = np.resize(IMAGE_SIZES, (image_count, 2))
    sides = np.exp(rng.uniform(2.5, 4.95, (image_count, boxes_per_image, 1)))
    sides = sides * rng.uniform(0.7, 1, (image_count, boxes_per_image, 2))
    corners = rng.random(sides.shape) * (sizes[:, None] - sides)
    data = make_coco(*np.dstack([corners, sides]).round(1).tolist(), names=CLASS_NAMES)
    for image, (width, height) in zip(data["images"], sizes.tolist(), strict=True):
        image.update(width=width, height=height, file_name=f"im.{image['id']}.jpg")
    for annotation in data["annotations"]:
        annotation["category_id"] = int(rng.integers(1, 4))
    return data


def make_result(annotation, score=0.9, **changes):
    """Return a detection that equals `annotation`, apart from `changes`."""
    keys = "image_id", "category_id", "bbox"
    return {key: annotation[key] for key in keys} | {"score": score} | changes


def make_results(data, seed=0, noise=0.05, duplicate_count=2):
    """Return an unbiased detection of each label, and unconfident ones with thrice the noise."""
    rng, results = np.random.default_rng(seed + 1000), []
    for annotation in data["annotations"]:
        corner, sides = np.reshape(annotation["bbox"], (2, 2))
        for std, low, high in [(noise, 0.5, 1)] + [(3 * noise, 0.05, 0.3)] * duplicate_count:
            shift, log_scale = rng.normal(0, std, (2, 2))
            new_sides = sides * np.exp(log_scale)
            new_corner = corner + sides / 2 + (shift - 0.5) * new_sides
            bbox = [*new_corner.tolist(), *new_sides.tolist()]
            results.append(make_result(annotation, rng.uniform(low, high), bbox=bbox))
    return results


def transform_results(data, results, transform):
    """Replace each box with `transform(corner, sides, image_size)`, a new corner and sides."""
    sizes = {image["id"]: np.array([image["width"], image["height"]]) for image in data["images"]}
    boxes = (transform(*np.reshape(r["bbox"], (2, 2)), sizes[r["image_id"]]) for r in results)
    return [r | {"bbox": np.ravel(box).tolist()} for r, box in zip(results, boxes, strict=True)]


LABELS = make_labels()
RESULTS = make_results(LABELS)
