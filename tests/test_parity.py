"""Compare with results that tools/framework_targets.py recorded from the frameworks."""

import hashlib
import json

import dense
import numpy as np
import pytest
from support import DATA_DIRECTORY, SHARED_DIRECTORY, get_shared_path, make_coco

import deltastats
from deltastats.api.measure import open_run
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.recipe.overrides import apply_overrides

PUBLIC_RESULTS_PATH = SHARED_DIRECTORY / "reference/expected.jsonl"
LITE_SIZES = [3 * 2 ** (level + octave / 3) for level in range(3, 8) for octave in range(3)]
CHANGED_PRESETS = {
    "effdet/d3": {"preset": "effdet/d0", "input_size": 896},
    # 320 is not a multiple of the last stride.
    "effdet/lite0": {"preset": "effdet/d0", "input_size": 320, "anchor_sizes": LITE_SIZES},
}


def get_detector_keywords(name):
    """Return `compute`'s keywords for a preset, a modified preset or a TensorFlow config."""
    config = DATA_DIRECTORY / f"configs/{name}.config"
    is_preset = name in ("tensorflow/faster-rcnn", "tensorflow/ssd-fpnlite320")
    if config.exists() and not is_preset:
        return {"config": config}
    return CHANGED_PRESETS.get(name, {"preset": name})


def load_cases(path):
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [pytest.param(row, id=f"{row['preset']}-{row.get('file', 'anchors')}") for row in rows]


def assert_parity(path, expected):
    variants = {"all": False, "sampled": True}
    if expected["sampled"] == expected["all"]:
        del variants["all"]
    run = open_run(path, **get_detector_keywords(expected["preset"]))
    # Estimating the RoI stages would take most of the time.
    recipe = apply_overrides(
        run.recipe, {f"stages.{name}": False for name in run.recipe.roi_stages}
    )
    for key, sampling in variants.items():
        (stage,) = deltastats.compute(path, config=recipe, augment=False, sampling=sampling).stages
        assert stage.positives == expected["positives"]
        assert stage.mean == pytest.approx(expected[key]["mean"], abs=1e-5)
        assert stage.std == pytest.approx(expected[key]["std"], abs=1e-5)


@pytest.mark.parametrize("expected", load_cases(DATA_DIRECTORY / "parity/expected.jsonl"))
def test_synthetic_edge_cases_match_the_frameworks(expected):
    assert_parity(DATA_DIRECTORY / "parity" / expected["file"], expected)


@pytest.mark.parametrize("expected", load_cases(PUBLIC_RESULTS_PATH))
def test_public_datasets_match_the_frameworks(expected):
    assert_parity(next(get_shared_path("data").glob(f"*/{expected['file']}")), expected)


@pytest.mark.parametrize("expected", load_cases(DATA_DIRECTORY / "parity/anchors.jsonl"))
def test_anchors_are_bit_identical_to_the_frameworks(expected):
    data = make_coco([[9, 9, 99, 99]], size=expected["image"])
    run = open_run(data, augment=False, **get_detector_keywords(expected["preset"]))
    size = run.augmented_dataset.augment_images(np.arange(1), 1)[0].image_sizes[:, 0]
    grid = AnchorGrid(run.recipe, run.recipe.anchors)
    anchors, _ = dense.generate_all_anchors(grid, size)
    anchors = anchors[dense.is_inside_border(grid, anchors, size)]
    assert len(anchors) == expected["count"]
    assert anchors[[0, -1]].tolist() == expected["ends"]
    without_negative_zero = anchors.astype("<f4") + 0
    assert hashlib.sha256(without_negative_zero.tobytes()).hexdigest()[:16] == expected["digest"]
