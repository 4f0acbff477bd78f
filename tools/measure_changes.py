"""Measure how often `check --baseline` fails on harmless and on destructive edits.

    PYTHONPATH=tests python tools/measure_changes.py TRIALS COCO.json [COCO.json ...]

Each trial edits a random sample of a file's images. The results are in docs/method.md.
"""

import copy
import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from annotation_edits import DESTRUCTIVE_EDITS, HARMLESS_EDITS, select_boxes

from deltastats.api.checking import check_sides
from deltastats.api.options import parse_options
from deltastats.api.sides import Side, measure_side

IMAGE_COUNT = 600
OPTIONS = parse_options({"preset": "mmdet/retinanet", "jobs": 1})


def sample_images(data, rng):
    indices = np.sort(rng.permutation(len(data["images"]))[:IMAGE_COUNT])
    images = [{"file_name": f"{index}.jpg"} | data["images"][index] for index in indices]
    return data | {"images": images, "annotations": select_boxes(data, images)}


def check_edit(data, baseline, edit, rng):
    """Return the failed cases of the edited `data`, or None if it has too few classes to edit."""
    edited = copy.deepcopy(data)
    try:
        edit(edited, rng)
    except LookupError:
        return None
    return check_sides(measure_side(Side(edited), None, OPTIONS), baseline).failures


def measure_file(path, trial_count):
    """Count the trials, the failures, and the failures that name the edit, by (edit, outcome)."""
    data, counts = json.loads(Path(path).read_bytes()), Counter()
    edits = {name: (edit, None) for name, edit in HARMLESS_EDITS.items()} | DESTRUCTIVE_EDITS
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        sample = sample_images(data, rng)
        baseline = measure_side(Side(sample), None, OPTIONS)
        for name, (edit, expected_text) in edits.items():
            if (failures := check_edit(sample, baseline, edit, rng)) is None:
                continue
            details = [line for case in failures for line in case.details]
            counts[name, "trials"] += 1
            counts[name, "failed"] += bool(failures)
            if expected_text:
                counts[name, "named"] += any(expected_text in line for line in details)
            elif failures:
                print(f"{path}, seed {seed}, {name}: {failures[0]!r} {details[0]}", file=sys.stderr)
    return counts


def main(trial_count, *paths):
    for path in paths:
        counts = measure_file(path, int(trial_count))
        for name in HARMLESS_EDITS | DESTRUCTIVE_EDITS:
            outcomes = (f"{counts[name, key]} {key}" for key in ("trials", "failed", "named"))
            print(Path(path).name, name, *outcomes, sep="\t", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
