"""Data and helper functions shared by the tests."""

import json
from pathlib import Path

import numpy as np
import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent
DATA_DIRECTORY = REPOSITORY_ROOT / "tests/data"
EXAMPLE_PATH = REPOSITORY_ROOT / "examples/synthetic.json"
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
TORCHVISION_PRESET = "torchvision/faster-rcnn"


def get_shared_path(name):
    """Return the path of a public data file next to the checkout; skip the test if it is absent."""
    if not (SHARED_DIRECTORY / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return SHARED_DIRECTORY / name


def make_coco(*images, size=(640, 480), names=("thing",)):
    """Build a COCO dict from one list of (x, y, w, h) boxes for each image. Ids start at 1."""
    rows = [(image, box) for image, boxes in enumerate(images, start=1) for box in boxes]
    return {
        "images": [
            {"id": image, "file_name": f"{image}.jpg", "width": size[0], "height": size[1]}
            for image in range(1, len(images) + 1)
        ],
        "annotations": [
            {"id": n, "image_id": image, "category_id": 1 + n % len(names), "bbox": box}
            | {"area": 1, "iscrowd": 0}
            for n, (image, box) in enumerate(rows, start=1)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, start=1)],
    }


def take_first_images(data, count):
    images = data["images"][:count]
    ids = {image["id"] for image in images}
    annotations = [dict(a) for a in data["annotations"] if a["image_id"] in ids]
    return data | {"images": images, "annotations": annotations}


def group_corners_by_image(data):
    boxes = {image["id"]: [] for image in data["images"]}
    for annotation in data["annotations"]:
        x, y, w, h = annotation["bbox"]
        boxes[annotation["image_id"]].append([x, y, x + w, y + h])
    return {image: np.array(corners).reshape(-1, 4) for image, corners in boxes.items()}


def make_proposals(data, per_box=30, spread=0.15, seed=0):
    """Return float32 proposals (N, 4), jittered around the ground truth, by image id."""
    rng, proposals = np.random.default_rng(seed), {}
    for image, gt_boxes in zip(data["images"], group_corners_by_image(data).values(), strict=True):
        if len(repeated := gt_boxes.repeat(per_box, axis=0)):
            boxes = repeated + rng.normal(0, spread, repeated.shape) * np.tile(
                repeated[:, 2:] - repeated[:, :2], 2
            )
            boxes = boxes.clip(0, [image["width"], image["height"]] * 2)
            proposals[image["id"]] = (boxes * 4).round().astype(np.float32) / 4
    return proposals


def save_npz(path, proposals, **extra_arrays):
    ids = np.repeat(list(proposals), [len(boxes) for boxes in proposals.values()])
    np.savez(path, image_id=ids, boxes=np.concatenate(list(proposals.values())), **extra_arrays)
    return path


def save_json(path, data):
    path.write_text(json.dumps(data))
    return path


def get_findings_by_code(report, severity=None):
    return {f.code: f for f in report.findings if severity in (None, f.severity)}


def get_stage_moments(report):
    return [(stage.positives, stage.mean, stage.std) for stage in report.stages]


def assert_same_targets(first, second, tolerance=1e-5):
    assert first.positives == second.positives
    assert first.mean == pytest.approx(second.mean, abs=tolerance)
    assert first.std == pytest.approx(second.std, abs=tolerance)
