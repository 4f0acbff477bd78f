"""Helpers for the tests of `fix`."""

import copy
import json

from deltastats import fix

DETECTRON2, MMDET, TORCHVISION = "detectron2/retinanet", "mmdet/retinanet", "torchvision/retinanet"
FAST_OPTIONS = {"augment": False, "input_size": 128, "jobs": 1}


def convert_labels(source, preset=DETECTRON2, **keywords):
    """Return the result of `fix` and the parsed copy."""
    result = fix(source, preset=preset, **FAST_OPTIONS | keywords)
    return result, json.loads(result.content)


def run_fix(data, preset=DETECTRON2, **keywords):
    """Return the result and the parsed copy. Assert that a second run changes nothing."""
    keywords |= {"preset": preset, **FAST_OPTIONS}
    before = copy.deepcopy(data)
    result = fix(data, **keywords)
    assert repr(data) == repr(before)
    repaired = json.loads(result.content)
    assert fix(repaired, **keywords | {"box_format": None}).changes == []
    return result, repaired


def get_left_codes(result):
    return {case.faults.code for case in result.left if case.faults}
