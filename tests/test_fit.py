"""Findings on low anchor recall and unmatched boxes."""

import numpy as np
import pytest
from shapes import make_scattered_dataset
from support import get_findings_by_code, get_shared_path

import deltastats
from deltastats.recipe.tables import list_preset_names, load_preset

FIT_CODES = {"poor-anchor-fit", "unmatched-box", "unmatched-class"}
WITH_ANCHORS = [name for name in list_preset_names() if load_preset(name).anchors]


def get_fit_findings(data, **keywords):
    return {f.code: f for f in deltastats.compute(data, **keywords).findings if f.code in FIT_CODES}


def test_well_matched_boxes_have_no_findings():
    assert not get_fit_findings(
        make_scattered_dataset((60, 60), (150, 100)), preset="mmdet/retinanet"
    )


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((12, 12), "All of the boxes are under 22 pixels after augmentation (median 12); the"),
        ((400, 20), "All of the boxes are over 4 times as wide as they are tall (median 20)"),
        ((20, 400), "All of the boxes are over 4 times as tall as they are wide (median 20)"),
    ],
)
def test_poor_fit_reports_its_cause_and_fix(shape, cause):
    result = get_fit_findings(
        make_scattered_dataset(shape, jitter=0.01, images=100), preset="mmdet/retinanet"
    )["poor-anchor-fit"]
    assert (result.severity, result.count, result.stage) == ("warning", 100, "dense")
    assert result.cause.startswith(cause)
    assert result.fix == "Run `deltastats tune`."


def test_boxes_beyond_the_largest_anchor():
    data = make_scattered_dataset((400, 400), jitter=0)
    result = get_fit_findings(data, preset="mmdet/faster-rcnn", anchor_sizes=[8, 16, 32, 64, 128])
    assert result["poor-anchor-fit"].cause.endswith("(median 400); the largest anchor is 128.")


def test_unmatched_boxes_and_classes_are_named():
    data = make_scattered_dataset((100, 100), (10, 10), (300, 6), names=["big", "speck", "wire"])
    result = get_fit_findings(data, preset="mmdet/faster-rcnn")
    unmatched_ids = [
        annotation["id"] for annotation in data["annotations"] if annotation["category_id"] != 1
    ]
    assert (result["unmatched-box"].severity, result["unmatched-box"].annotation_ids) == (
        "warning",
        unmatched_ids,
    )
    assert result["unmatched-class"].message.endswith("most boxes: speck (100%), wire (100%)")


def test_few_unmatched_boxes_have_info_severity():
    data = make_scattered_dataset((100, 100), (60, 60))
    data["annotations"][0]["bbox"] = [5, 5, 8, 8]
    result = get_fit_findings(data, preset="mmdet/faster-rcnn")
    assert [(f.code, f.severity, f.annotation_ids) for f in result.values()] == [
        ("unmatched-box", "info", [1])
    ]


def test_tiny_boxes_in_large_images_recommend_tiling():
    data = make_scattered_dataset((20, 20), size=(6400, 6400), jitter=0)
    result = get_fit_findings(data, preset="mmdet/retinanet")["poor-anchor-fit"]
    assert "(median 2.5); the smallest anchor is 32" in result.cause
    assert result.fix.startswith("Tile the images")


def test_atss_has_no_recall_warning():
    assert not get_fit_findings(make_scattered_dataset((20, 20)), preset="mmdet/atss")


@pytest.mark.parametrize("name", ["mmdet/faster-rcnn", "detectron2/retinanet"])
def test_worse_anchors_never_give_fewer_warnings(name):
    data, default_sizes = (
        make_scattered_dataset((40, 40), (50, 30), (30, 50)),
        np.ravel(load_preset(name).anchors.sizes),
    )
    counts = [
        len(
            get_findings_by_code(
                deltastats.compute(data, preset=name, anchor_sizes=default_sizes * factor),
                "warning",
            )
        )
        for factor in (1, 1.5, 2, 2.5, 3, 5, 8, 16)
    ]
    assert counts == sorted(counts) and counts[0] == 0 < counts[-1]


@pytest.mark.parametrize("name", WITH_ANCHORS)
def test_presets_warn_on_visdrone_and_publaynet_but_not_on_coco(name):
    def get_fit_warnings(data):
        return FIT_CODES.intersection(
            get_findings_by_code(deltastats.compute(data, preset=name), "warning")
        )

    # The finest stride of this preset is 32, which is too coarse for COCO's small boxes.
    is_coarse = name == "torchvision/faster-rcnn-mobilenet"
    assert bool(get_fit_warnings(get_shared_path("data/coco/val2014_100.json"))) == is_coarse
    assert get_fit_warnings(get_shared_path("data/exports/visdrone_50.json"))
    uses_iou_matcher = load_preset(name).stages[load_preset(name).anchor_stage].matcher == "iou"
    assert (
        bool(get_fit_warnings(get_shared_path("data/exports/publaynet_samples.json")))
        == uses_iou_matcher
    )


def test_large_boxes_are_tested_separately_for_small_inputs():
    data = make_scattered_dataset((200, 200), (100, 100), (700, 50))
    assert "poor-anchor-fit" in get_fit_findings(data, preset="mmdet/retinanet", input_size=400)
    tiny_boxes = make_scattered_dataset((200, 200), (100, 100), (20, 20))
    assert "poor-anchor-fit" not in get_fit_findings(
        tiny_boxes, preset="mmdet/retinanet", input_size=400
    )
    assert "poor-anchor-fit" in get_fit_findings(
        make_scattered_dataset((200, 200), (100, 100), (10, 10)), preset="mmdet/retinanet"
    )
