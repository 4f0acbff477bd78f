"""Each finding is reported for its error, with the affected annotations."""

import math
import re

import pytest
from support import (
    REPOSITORY_ROOT,
    TORCHVISION_PRESET,
    get_findings_by_code,
    get_shared_path,
    get_stage_moments,
    make_coco,
    save_json,
    take_first_images,
)

from deltastats import compute
from deltastats.diagnostics.catalog import FINDING_TYPES_BY_CODE

VALID_BOX = [100.0, 100, 60, 60]


@pytest.mark.parametrize(
    ("code", "invalid_fields"),
    [
        ("non-finite-box", {"bbox": [1, math.nan, 5, 5]}),
        ("non-finite-box", {"bbox": [1, 1, math.inf, 5]}),
        ("non-finite-box", {"bbox": [1, None, 1e300, "wide"]}),
        ("missing-box", {"bbox": []}),
        ("missing-box", {"bbox": [1, 2, 3]}),
        ("degenerate-box", {"bbox": [9, 9, 0, 5]}),
        ("degenerate-box", {"bbox": [9, 9, 5, -5]}),
        ("outside-image", {"bbox": [5000, 9, 5, 5]}),
        ("outside-image", {"bbox": [-5, 9, 5, 5]}),
        ("unknown-image", {"image_id": "nowhere"}),
    ],
)
def test_invalid_annotation_is_reported_and_excluded(code, invalid_fields, example, tmp_path):
    clean = take_first_images(example, 10)
    invalid_annotation = clean["annotations"][0] | {"id": 9000} | invalid_fields
    data = clean | {"annotations": [invalid_annotation, *clean["annotations"]]}
    report = compute(save_json(tmp_path / "gt.json", data), preset=TORCHVISION_PRESET)
    ((reported_code, finding),) = get_findings_by_code(report, "error").items()
    assert (reported_code, finding.count, finding.annotation_ids) == (code, 1, [9000])
    assert finding.image_ids == [invalid_annotation["image_id"]]
    assert finding.cause and finding.effect and finding.fix
    assert "9000" in str(report)
    assert get_stage_moments(report) == get_stage_moments(compute(clean, preset=TORCHVISION_PRESET))


def test_effect_depends_on_the_framework():
    data = make_coco([VALID_BOX, [9, 9, 0, 5]])
    assert (
        "raise"
        in get_findings_by_code(compute(data, preset=TORCHVISION_PRESET))["degenerate-box"].effect
    )
    assert "drops" in get_findings_by_code(compute(data))["degenerate-box"].effect


def test_a_box_that_overlaps_no_anchor():
    between = [22.0, 22, 4, 4]
    sparse = {"anchors.strides": [64], "anchors.sizes": [[16]], "resize.mode": "none"}
    options = {"overrides": sparse, "augment": False}
    report = compute(make_coco([VALID_BOX, between]), preset=TORCHVISION_PRESET, **options)
    finding = get_findings_by_code(report, "error")["no-anchor-overlap"]
    assert finding.annotation_ids == [2]
    assert "every anchor" in finding.effect
    assert get_stage_moments(report) == get_stage_moments(
        compute(make_coco([VALID_BOX]), preset=TORCHVISION_PRESET, **options)
    )
    with_floor = compute(make_coco([VALID_BOX, between]), preset="mmdet/faster-rcnn", **options)
    assert "no-anchor-overlap" in get_findings_by_code(with_floor, "warning")


def test_corners_given_as_sizes(example):
    for annotation in example["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation["bbox"] = [x, y, x + w, y + h]
    report = compute(example, preset="mmdet/ssd300")
    assert set(get_findings_by_code(report, "error")) == {"corner-format"}
    assert report.stages[0].verdict.reason == "suspect-input"


@pytest.mark.parametrize("step", [1, 10])
def test_swapped_width_and_height(example, step):
    for image in example["images"][::step]:
        image["width"], image["height"] = image["height"], image["width"]
    assert "swapped-size" in get_findings_by_code(
        compute(example, preset="mmdet/retinanet"), "error"
    )


@pytest.mark.parametrize(
    ("code", "box"),
    [
        ("past-edge", [10.0, 450, 50, 80]),
        ("sub-pixel-box", [10.0, 10, 0.4, 30]),
        ("duplicate-box", VALID_BOX),
    ],
)
def test_warnings_name_the_box(code, box):
    report = compute(make_coco([VALID_BOX, box]), preset=TORCHVISION_PRESET)
    assert get_findings_by_code(report, "warning")[code].annotation_ids == [2]
    assert not get_findings_by_code(report, "error")


def test_targets_beyond_the_decode_clamp():
    report = compute(
        make_coco([VALID_BOX, [5.0, 300, 600, 4]]), preset=TORCHVISION_PRESET, anchor_sizes=[8] * 5
    )
    assert get_findings_by_code(report)["beyond-clamp"].annotation_ids == [2]


def test_few_tiny_boxes_report_mean_offset_and_few_images():
    report = compute(
        make_coco(*([[9.0 * n, 50, 5, 5]] for n in range(8))), preset=TORCHVISION_PRESET
    )
    assert {"mean-offset", "few-images"} <= set(get_findings_by_code(report))


@pytest.mark.parametrize(
    ("preset", "boxes"),
    [
        (TORCHVISION_PRESET, 3),
        ("detectron2/faster-rcnn", 1),
        ("mmdet/faster-rcnn", 1),
        ("original/faster-rcnn", 3),
    ],
)
def test_crowd_ignore_and_unknown_category_follow_the_preset(preset, boxes):
    data = make_coco([[50.0 * n, 50, 40, 40] for n in range(4)])
    for annotation, fields in zip(
        data["annotations"], ({"iscrowd": 1}, {"ignore": True}, {"category_id": 7}), strict=False
    ):
        annotation |= fields
    report = compute(data, preset=preset)
    assert report.data.used_boxes == boxes
    findings = get_findings_by_code(report)
    assert [
        findings[c].annotation_ids for c in ("crowd-box", "ignore-box", "unknown-category")
    ] == [
        [1],
        [2],
        [3],
    ]


def test_annotations_without_ids_are_identified_by_index():
    data = make_coco([VALID_BOX, [1, 1, 0, 0]])
    del data["annotations"][1]["id"]
    assert get_findings_by_code(compute(data))["degenerate-box"].annotation_ids == ["#1"]


@pytest.mark.parametrize("box", [[9.0, 9, 4, 4], [9, 9, 0, 0]])
def test_no_positives_is_an_error_instead_of_nan(box):
    report = compute(make_coco([box]), preset="mmdet/faster-rcnn")
    assert report.stages[0].std == report.stages[0].weights == [None] * 4
    assert get_findings_by_code(report, "error")["no-positives"].stage == "rpn"
    assert "no positives" in str(report)
    assert "no positives" in report.to_html()


def test_the_docs_list_every_code():
    documented_codes = re.findall(
        r"^\| `([a-z]+-[a-z-]+)`", (REPOSITORY_ROOT / "docs/findings.md").read_text("utf-8"), re.M
    )
    assert sorted(documented_codes) == sorted(FINDING_TYPES_BY_CODE)


def test_val2017_raises_no_error():
    assert not get_findings_by_code(
        compute(get_shared_path("data/coco/val2017_boxes.json")), "error"
    )
