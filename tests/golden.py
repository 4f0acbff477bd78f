"""The commands whose outputs from release 0.2.0 are stored in tests/data/golden."""

import csv
import io
import json
import math
import re

import tomli

QUICK_CHANGES = "--anchor-ratios 0.3,1,3 --input-size 640"
# Output file name -> arguments. Commands run in order, in a directory that holds labels.json,
# baseline.json and the outputs of the earlier commands. `-` is the stored output.
COMMANDS = {
    "cascade.json": "compute labels.json --preset mmdet/cascade-rcnn --json -",
    "ssd.json": "compute labels.json --preset torchvision/ssd300 --json -",
    "by-size.csv": "compute labels.json --preset detectron2/retinanet --by size --csv -",
    "boxes.csv": "compute labels.json --preset torchvision/faster-rcnn --boxes -",
    "check.json": "check labels.json --baseline baseline.json --preset mmdet/retinanet --json -",
    "changes.csv": "check labels.json --baseline baseline.json --changes -",
    "compare.json": "compare baseline.json labels.json --preset effdet/d0 --json -",
    "tuned.toml": "tune baseline.json --preset mmdet/retinanet --output -",
    "tuned.json": "tune baseline.json --preset mmdet/retinanet --json -",
    "recipe.toml": "presets original/faster-rcnn",
}
SNIPPET_PRESETS = {
    "torchvision": "torchvision/retinanet",
    "detectron2": "detectron2/retinanet",
    "mmdet": "mmdet/retinanet",
    "effdet": "effdet/d0",
    "tensorflow": "tensorflow/ssd-fpnlite320",
    "caffe-ssd": "original/ssd300",
    "matterport": "detectron2/faster-rcnn",
}
for framework, preset in SNIPPET_PRESETS.items():
    changes = "--iou 0.45" if framework == "caffe-ssd" else QUICK_CHANGES
    COMMANDS[f"{framework}.json"] = f"compute baseline.json --preset {preset} {changes} --json -"
    COMMANDS[f"{framework}.txt"] = f"export {framework}.json --to {framework} --raw"

# Keys whose values are sentences or a release number, which a later release may change.
PROSE_KEYS = {
    "assumptions",
    "cause",
    "deltastats_version",
    "details",
    "effect",
    "fix",
    "message",
    "text",
}
PROSE_PATHS = re.compile(r"\.check\.cases\[\d+\]\.reason|\.changes")
# The range of an estimate was refitted, because that of 0.2.0 excluded σ of real training runs.
REFITTED_KEYS = {"std_range"}
# Drift tests that 0.2.0 lacks. They add entries to a check's `cases` and a comparison's `tested`.
ADDED_TESTS = ("changes", "labels")


def parse_output(name, text):
    """Return an output's data: JSON or TOML values, CSV rows, or a snippet's lines of code."""
    if name.endswith(".json"):
        return json.loads(text)
    if name.endswith(".toml"):
        return tomli.loads(text)
    if name.endswith(".csv"):
        return list(csv.DictReader(io.StringIO(text)))
    if name == "mmdet.txt":  # The helper functions' bodies are tested by loading pasted configs.
        text = re.sub(r"(?m)^    .*", "", text)
    return [line for line in text.splitlines() if line and not line.lstrip().startswith("#")]


def apply_weight_policy(name, expected):
    """Update the verdicts in `expected` that changed when measured weights became opt-in."""
    if not name.endswith(".json"):
        return
    stages = expected.get("stages", [])
    if name == "tuned.json":
        stages = [expected["before"], expected["after"]]
        expected["decisions"][2]["reason"] = "verdict"  # `tune` has no rule of its own.
    for verdict in (stage["verdict"] for stage in stages if "verdict" in stage):
        if verdict["reason"] == "unnormalised":
            verdict["action"] = "keep"
    if name in (
        "ssd.json",
        "caffe-ssd.json",
    ):  # Over 1.5× off, but within the tolerance of `check`.
        stages[0]["verdict"] |= {"action": "keep", "reason": "fits"}


def _is_close(expected, actual):
    try:
        return math.isclose(float(expected), float(actual), rel_tol=1e-5, abs_tol=2e-6)
    except (TypeError, ValueError):
        return False


def _remove_added_tests(entries):
    return [e for e in entries if (e["name"] if isinstance(e, dict) else e) not in ADDED_TESTS]


def find_differences(expected, actual, path=""):
    """Yield each value of `expected` that `actual` lacks or changes. Added keys are allowed."""
    if path in (".check.cases", ".tested"):
        actual = _remove_added_tests(actual)
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key not in actual:
                yield f"{path}.{key} is missing"
            elif key not in PROSE_KEYS | REFITTED_KEYS and not PROSE_PATHS.fullmatch(
                f"{path}.{key}"
            ):
                yield from find_differences(value, actual[key], f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*pair, f"{path}[{index}]")
    elif expected != actual and not _is_close(expected, actual):
        yield f"{path}: expected {expected!r:.200}, got {actual!r:.200}"
