"""Anchor-stage delta statistics, computed by the training frameworks' own code.

    python tools/framework_targets.py PRESET COCO_JSON    print them, as one JSON object
    python tools/framework_targets.py FRAMEWORK           rewrite its rows in tests/data/parity

`all` counts every positive once, as `compute --no-augment --no-sampling` does. `sampled` weights
an image's n positives by min(1, cap / n), the expectation of the framework's random sampler, as
`compute --no-augment` does. docs/development.md says how to install the frameworks.
"""

import hashlib
import importlib
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

PARITY_DIRECTORY = Path(__file__).parent.parent / "tests/data/parity"
# tests/test_parity.py defines the recipes of the detectors that are not presets.
DETECTORS = {
    "torchvision": [
        "faster-rcnn",
        "faster-rcnn-mobilenet",
        "faster-rcnn-mobilenet320",
        "retinanet",
        "retinanet-v2",
        "ssd300",
        "ssdlite320",
    ],
    "detectron2": ["faster-rcnn", "faster-rcnn-c4", "cascade-rcnn", "retinanet"],
    "mmdet": ["faster-rcnn", "cascade-rcnn", "retinanet", "atss", "ssd300"],
    "effdet": ["d0", "d3", "lite0"],
    "tensorflow": [
        "faster-rcnn",
        "faster-rcnn-clipped",
        "faster-rcnn-fpn",
        "ssd-fpnlite320",
        "ssd-mobilenet",
        "ssd-padded",
    ],
}
# After resizing, neither side is a multiple of any stride.
ANCHOR_IMAGE_SIZE = (641, 427)


def run_oracle(preset, path):
    framework, detector = preset.split("/")
    with redirect_stdout(sys.stderr):
        yield from importlib.import_module(f"oracles.{framework}").generate_targets(detector, path)


def compute_moments(deltas, weights=None):
    if not len(deltas):
        return {"mean": [None] * 4, "std": [None] * 4}
    mean = np.average(deltas, axis=0, weights=weights)
    variance = np.average((deltas - mean) ** 2, axis=0, weights=weights)
    return {"mean": mean.round(7).tolist(), "std": np.sqrt(variance).round(7).tolist()}


def compute_statistics(preset, path):
    deltas, weights = [], []
    for image in run_oracle(preset, path):
        deltas.extend(image.deltas.tolist())
        weights.extend(min(1, image.cap / len(image.deltas)) for _ in image.deltas)
    return {
        "preset": preset,
        "file": path.name,
        "positives": len(deltas),
        "all": compute_moments(np.array(deltas)),
        "sampled": compute_moments(np.array(deltas), weights),
    }


def hash_anchors(anchors):
    """Return a hash of the float32 bits of `anchors` (N, 4). Adding 0 normalizes -0 to 0."""
    return hashlib.sha256((anchors.astype("<f4", order="C") + 0).tobytes()).hexdigest()[:16]


def summarize_anchors(preset):
    width, height = ANCHOR_IMAGE_SIZE
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [9, 9, 99, 99]}
    coco = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": width, "height": height}],
        "annotations": [box | {"area": 1, "iscrowd": 0}],
        "categories": [{"id": 1, "name": "a"}],
    }
    with TemporaryDirectory() as directory:
        (path := Path(directory, "one.json")).write_text(json.dumps(coco))
        (image,) = run_oracle(preset, path)
    return {
        "preset": preset,
        "image": ANCHOR_IMAGE_SIZE,
        "count": len(image.anchors),
        "ends": image.anchors[[0, -1]].tolist(),
        "digest": hash_anchors(image.anchors),
    }


def replace_rows(path, framework, rows):
    stored_rows = map(json.loads, path.read_text().splitlines())
    other_rows = [row for row in stored_rows if not row["preset"].startswith(f"{framework}/")]
    sorted_rows = sorted(other_rows + rows, key=lambda row: (row["preset"], row.get("file")))
    path.write_text("".join(json.dumps(row) + "\n" for row in sorted_rows))


def store_results(framework):
    presets = [f"{framework}/{detector}" for detector in DETECTORS[framework]]
    rows = [
        compute_statistics(preset, path)
        for preset in presets
        for path in PARITY_DIRECTORY.glob("*.json")
    ]
    replace_rows(PARITY_DIRECTORY / "expected.jsonl", framework, rows)
    replace_rows(
        PARITY_DIRECTORY / "anchors.jsonl", framework, list(map(summarize_anchors, presets))
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case [framework] if framework in DETECTORS:
            store_results(framework)
        case [preset, path]:
            print(json.dumps(compute_statistics(preset, Path(path))))
        case _:
            sys.exit(__doc__)
