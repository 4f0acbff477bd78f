"""The verdict on a stage whose weights are 1,1,1,1."""

import pytest
from shapes import make_scattered_dataset
from support import make_proposals, save_json, save_npz

import deltastats

DATASET = make_scattered_dataset((60, 60), (150, 100), (80, 120), jitter=0.3)


@pytest.mark.parametrize("name", ["mmdet/retinanet", "torchvision/faster-rcnn", "effdet/d0"])
def test_unit_weights_in_anchor_stage_are_kept(name):
    verdict = deltastats.compute(DATASET, preset=name).stages[0].verdict
    assert (verdict.action, verdict.reason) == ("keep", "unnormalised")


def test_unit_weights_in_anchor_stage_pass_check(cli, tmp_path):
    save_json(tmp_path / "train.json", DATASET)
    assert (
        "check passed" in cli("check", "train.json", "--preset", "mmdet/retinanet").output.lower()
    )


def test_unit_weights_in_roi_stage_are_miscalibrated(tmp_path):
    save_npz(tmp_path / "boxes.npz", make_proposals(DATASET))
    keywords = {"weights": {"roi": [1] * 4}, "proposals": tmp_path / "boxes.npz"}
    verdict = deltastats.compute(DATASET, preset="mmdet/faster-rcnn", **keywords).stages[1].verdict
    assert (verdict.action, verdict.reason) == ("change", "off")
