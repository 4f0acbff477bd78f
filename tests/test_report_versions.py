"""Reports that an earlier release stored. tests/data/report-v1.json is never regenerated."""

import json

import msgspec
import pytest
from support import DATA_DIRECTORY, REPOSITORY_ROOT, make_coco, take_first_images

import deltastats
from deltastats import Report
from deltastats.render.terminal import render_report_lines
from deltastats.report import migrations, schema

V1_REPORT_PATH = DATA_DIRECTORY / "report-v1.json"
FAST_OPTIONS = {"preset": "mmdet/retinanet", "augment": False}


def convert_to_v1(report):
    content = migrations.downgrade_to_v1(report.to_dict() | {"schema_version": 1})
    content["findings"] = [
        f for f in content["findings"] if migrations.is_v1_finding_code(f["code"])
    ]
    return Report.from_json(json.dumps(content))


def get_case(result, name):
    (case,) = (case for case in result.cases if case.name == name)
    return case


def test_version_1_round_trips_without_change():
    stored = Report.load(V1_REPORT_PATH)
    assert stored.schema_version == 1 and stored.census is None
    assert stored.to_dict() == json.loads(V1_REPORT_PATH.read_text())


def test_the_published_schema_has_the_reports_keys():
    def list_keys(document):
        return {
            name: list(definition.get("properties") or definition["enum"])
            for name, definition in document["$defs"].items()
        }

    published = json.loads(
        (REPOSITORY_ROOT / "docs/report.schema.json").read_text(encoding="utf-8")
    )
    assert list_keys(published) == list_keys(msgspec.json.schema(schema.BaseReport)), (
        "run tools/write_schema.py"
    )


def test_new_reports_are_version_2_and_round_trip(report):
    assert report.schema_version == 2
    assert Report.from_json(report.to_json()).to_json() == report.to_json()


def test_a_report_without_input_totals_round_trips_and_renders(report):
    content = report.to_dict()
    del content["data"]["totals"]
    stored = Report.from_json(json.dumps(content))
    assert stored.to_dict() == content
    assert not any("Input" in line.plain for line in render_report_lines(stored, verbose=True))


@pytest.mark.parametrize(("annotation_id", "status"), [("x", "known"), ("y", "fail")])
def test_a_stored_version_1_baseline_matches_annotations_by_id(annotation_id, status, example):
    data = take_first_images(example, 8)
    data["annotations"].append({"id": annotation_id, "image_id": 1, "category_id": 1})
    data["annotations"][-1] |= {"bbox": [5.0, 5, 0, 5], "area": 1, "iscrowd": 0}
    result = deltastats.check(data, V1_REPORT_PATH)
    assert get_case(result, "degenerate-box").status == status
    assert result.passed == (status == "known")
    assert "by id" in result.notes[0]


def test_keys_that_recipes_have_gained_do_not_refuse_version_1(example):
    current = deltastats.compute(example, **FAST_OPTIONS)
    stored = convert_to_v1(current)
    assert stored.recipe != current.recipe
    assert deltastats.check(current, stored).passed
    assert deltastats.check(example, stored).report.recipe == current.recipe
    with pytest.raises(deltastats.InputError, match=r"stages\.dense\.iou"):
        deltastats.check(example, stored, iou=0.45, **FAST_OPTIONS)


def test_a_finding_that_version_1_lacked_fails_and_says_why():
    data = make_coco([[9.0, 9, 80, 80]])
    del data["annotations"][0]["area"]
    current = deltastats.compute(data, **FAST_OPTIONS)
    failures = deltastats.check(current, convert_to_v1(current)).failures
    assert failures and all("did not look for this" in case.details[0] for case in failures)


def test_version_1_detects_a_missing_class(example):
    stored = convert_to_v1(deltastats.compute(example, **FAST_OPTIONS))
    example["annotations"] = [a for a in example["annotations"] if a["category_id"] != 4]
    assert "category sign" in get_case(deltastats.check(example, stored), "counts").details[0]


def test_version_1_with_no_anchors_says_what_it_cannot_test(example):
    stored = convert_to_v1(deltastats.compute(example, preset="original/rcnn"))
    example["annotations"] = example["annotations"][::2]
    result = deltastats.check(example, stored)
    assert [case.name for case in result.failures] == ["counts"]
    assert {"class counts", "sizes"} < set(result.comparison.untested)
