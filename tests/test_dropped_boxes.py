"""The boxes that data loader rules drop, and the findings that report them."""

import numpy as np
import pytest
from annotation_support import DETECTRON2, MMDET, get_annotation_errors, get_annotation_findings
from support import TORCHVISION_PRESET, get_stage_moments, make_coco, take_first_images

import deltastats
from deltastats.api.measure import open_run

NAMES = ("nut", "bolt", "washer")


def make_dataset(image_count=10):
    """Return a dataset with one bolt, one washer and one nut in each image."""
    boxes = [[100.0 * n, 50, 60, 60] for n in range(1, 4)]
    return make_coco(*[boxes] * image_count, names=NAMES)


def get_kept_ids(data, preset=MMDET, **loader):
    run = open_run(data, preset=preset, overrides={f"loader.{k}": v for k, v in loader.items()})
    return (np.flatnonzero(run.selection.kept_mask) + 1).tolist()


@pytest.mark.parametrize(
    ("preset", "change", "rule", "few", "many"),
    [
        (MMDET, {"area": 0}, "`area` is not positive", "error", "error"),
        (DETECTRON2, {"segmentation": [[1, 2, 3, 4]]}, "no polygon of three", "error", "error"),
        (MMDET, {"bbox": [9.0, 9, 0.5, 40]}, "a side under 1 px", "warning", "error"),
        ("tensorflow/faster-rcnn", {"bbox": [600.0, 9, 41, 9]}, "right or bot", "warning", "error"),
    ],
)
def test_dropped_boxes_are_counted_by_rule_and_class(preset, change, rule, few, many):
    for dropped_count, severity, classes in (
        (1, few, "(bolt: 1)"),
        (4, many, "(bolt: 2, nut: 1, washer: 1)"),
    ):
        data = make_dataset()
        for annotation in data["annotations"][:dropped_count]:
            annotation |= change
        finding = get_annotation_findings(data, preset)["filtered-box"]
        assert (finding.severity, finding.count) == (severity, dropped_count)
        assert rule in finding.message and finding.message.endswith(classes)


def test_class_counts_are_truncated():
    data = make_coco([[9.0 * n, 9, 0, 9] for n in range(8)], [[9.0, 9, 9, 9]], names="abcdefgh")
    assert get_annotation_errors(data)["degenerate-box"].message.endswith(
        "e: 1, 3 in 3 other classes)"
    )


def test_dropping_a_class_or_a_large_fraction_is_a_warning():
    data = make_dataset()
    data["annotations"][0]["iscrowd"] = 1
    assert {code: f.severity for code, f in get_annotation_findings(data).items()} == {
        "crowd-box": "info"
    }
    for annotation in data["annotations"][::3]:
        annotation["iscrowd"] = 1
    findings = get_annotation_findings(data)
    assert findings["crowd-box"].severity == findings["lost-class"].severity == "warning"
    assert findings["lost-class"].message.startswith('"bolt" never trains')


def test_a_box_is_counted_once():
    data = make_dataset()
    data["annotations"][0] |= {"iscrowd": 1, "area": 0}
    assert set(get_annotation_findings(data, MMDET)) == {"crowd-box"}


def test_a_filter_after_resizing_is_counted():
    overrides = {"resize.min_sides": [8, 8]}
    data = make_coco([[9.0, 9, 4, 50], [50.0, 9, 5, 50]])
    findings = deltastats.compute(data, preset="mmdet/retinanet", overrides=overrides).findings
    assert [f.annotation_ids for f in findings if f.code == "filtered-box"] == [[1]]


@pytest.mark.parametrize(
    ("loader", "images"),
    [
        ({"indices": 2}, [1, 3]),
        ({"indices": -1}, [4]),
        ({"indices": [1, -1]}, [3, 4]),
        ({"indices": 2, "keep_empty_images": True}, [1]),
    ],
)
def test_indices_count_the_images_that_load(loader, images):
    box = [[9.0, 9, 50, 50]]
    data = make_coco(box, [], box, box)
    assert [data["annotations"][n - 1]["image_id"] for n in get_kept_ids(data, **loader)] == images


def test_an_index_past_the_images_is_an_error():
    assert set(get_annotation_errors(make_dataset(3), MMDET, {"indices": [0, 3]})) == {
        "index-out-of-range"
    }
    assert not get_annotation_errors(make_dataset(3), MMDET, {"indices": [0, 2]})


def test_max_boxes_applies_after_the_other_rules():
    data = make_dataset(2)
    data["annotations"][0]["iscrowd"] = 1
    assert get_kept_ids(data, max_boxes=2) == [2, 3, 4, 5]


def reverse_corners(example):
    data = take_first_images(example, 40)
    for index, annotation in enumerate(data["annotations"]):
        x, y, w, h = annotation["bbox"]
        annotation["bbox"] = [[x + w, y + h, -w, -h], [x + w, y, -w, h], [x, y, w, h]][index % 3]
    return data


def test_detectron2_trains_on_reversed_boxes(example):
    """The expected values are from Detectron2's own loader, anchors and matcher."""
    data = reverse_corners(example)
    report = deltastats.compute(data, preset=DETECTRON2, augment=False, sampling=False)
    positives, _, std = get_stage_moments(report)[0]
    assert (positives, std) == (
        808,
        pytest.approx([0.103146, 0.106051, 0.345885, 0.331616], abs=1e-5),
    )
    assert get_annotation_findings(data)["reversed-box"].severity == "warning"
    assert not get_annotation_errors(data)
    assert "degenerate-box" in get_annotation_errors(data, MMDET)


@pytest.mark.parametrize(
    ("preset", "both"),
    [
        (DETECTRON2, False),
        (TORCHVISION_PRESET, False),
        ("effdet/d0", False),
        ("mmdet/retinanet", True),
    ],
)
def test_duplicate_effect_matches_the_matcher(preset, both):
    data = make_coco([[100.0, 100, 90, 90]] * 2)
    assert (deltastats.boxes(data, preset=preset)["positives"] > 0).tolist() == [True, both]
    assert get_annotation_findings(data, preset)["duplicate-box"].effect.startswith("Both") == both


def test_past_edge_says_whether_the_pipeline_clips():
    data = make_coco([[600.0, 100, 90, 90]])
    for clip, width, expected_text in (("after", 40, "clips them"), ("never", 90, "does not clip")):
        settings = {"preset": MMDET, "overrides": {"resize.mode": "none", "resize.clip": clip}}
        assert deltastats.boxes(data, **settings)["input_w"].tolist() == [width]
        (finding,) = [f for f in deltastats.compute(data, **settings).findings if "edge" in f.code]
        assert expected_text in finding.effect


def test_tiny_boxes_are_reported_only_among_larger_boxes():
    tiny_box = [300.0, 300, 1.2, 1.2]
    data = make_dataset()
    data["annotations"][5]["bbox"] = tiny_box
    assert get_annotation_findings(data)["speck-box"].annotation_ids == [6]
    assert "speck-box" not in get_annotation_findings(
        make_coco([tiny_box, [9.0, 9, 6, 6], [50.0, 9, 6, 6]])
    )


@pytest.mark.parametrize(("angle", "warned"), [(60, True), (-30.5, True), (0, False), (180, False)])
def test_cvat_rotation(angle, warned):
    data = make_dataset(1)
    data["annotations"][0]["attributes"] = {"occluded": False, "rotation": angle}
    assert ("ignored-rotation" in get_annotation_findings(data)) == warned


def test_one_invalid_entry_does_not_reject_the_file():
    data = make_dataset()
    data["annotations"][1]["bbox"] = [9, 9, 50, 50, 0.3]
    data["annotations"][2] = None
    findings = get_annotation_errors(data)
    assert {code: f.annotation_ids for code, f in findings.items()} == {
        "rotated-box": [2],
        "wrong-type": ["#2"],
    }
    assert len(get_kept_ids(data)) == 28
