"""`fix` never removes the evidence of an error in the whole file."""

import json
import math

import pytest
from fix_support import DETECTRON2, MMDET, convert_labels, get_left_codes, run_fix
from label_sets import (
    SAMPLES,
    build_coco,
    format_csv,
    generate_samples,
    save_images,
    save_yaml,
    save_yolo,
    write_file,
)
from support import make_coco

from deltastats import InputError, fix


def make_labeled_coco(category_ids, labels):
    data = make_coco(*([[10.0, 10, 90, 90]] for _ in labels))
    data["categories"] = [{"id": id_, "name": f"class {id_}"} for id_ in category_ids]
    for annotation, label in zip(data["annotations"], labels, strict=True):
        annotation["category_id"] = label
    return data


@pytest.mark.parametrize("preset", [DETECTRON2, MMDET])
@pytest.mark.parametrize(
    ("category_ids", "labels", "cause"),
    [
        ([1, 2, 3], [0, 1, 2], "+1 added"),
        ([0, 1, 2], [3, 1, 2], "-1 added"),
        ([1, 2, 5], [0, 1, 2], "contiguous indices"),
        ([1, 2, 5], [3, 1, 2], "contiguous indices"),
        ([1, 2, 3, 4], [1, 2, 7, 9], "another numbering"),
    ],
)
def test_misnumbered_labels_are_left_at_any_limit(category_ids, labels, cause, preset):
    data = make_labeled_coco(category_ids, labels)
    result, repaired = run_fix(data, preset, renumber_labels=True, max_fraction=1)
    assert repaired == data
    assert "unknown-category" in get_left_codes(result)
    assert cause in result.notes[0]


def test_image_ids_that_are_off_by_one_are_left():
    data = build_coco(generate_samples(30))
    for annotation in data["annotations"]:
        annotation["image_id"] -= 1
    result, repaired = run_fix(data, max_fraction=1)
    assert [a for a in repaired["annotations"] if a["image_id"] == 0] == data["annotations"][:3]
    assert "unknown-image" in get_left_codes(result)
    assert "Every image_id" in result.notes[0]


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"bbox": [50.0, 50, -20, 20]}, "degenerate-box"),
        ({"bbox": [1.0, 1, 0, 9]}, "degenerate-box"),
        ({"bbox": [1.0, math.inf, 9, 9]}, "non-finite-box"),
        ({"bbox": None}, "missing-box"),
        ({"bbox": [5000.0, 1, 9, 9]}, "outside-image"),
        ({"bbox": [1.0, 1, 0.5, 9]}, "filtered-box"),
        ({"image_id": 999}, "unknown-image"),
        ({"category_id": 99}, "unknown-category"),
        ({"category_id": None}, "wrong-type"),
    ],
)
def test_rule_is_applied_only_within_max_fraction(tmp_path, values, code):
    data = build_coco(generate_samples(10))
    for annotation in data["annotations"][:12:3]:
        annotation |= values
    source = write_file(tmp_path / "gt.json", json.dumps(data))
    result, repaired = convert_labels(source, MMDET, clip=True)
    assert repaired == data
    assert code in get_left_codes(result)
    assert "4 of 30 annotations (13.3%)" in result.notes[0]
    result, _ = convert_labels(source, MMDET, max_fraction=0.14)
    assert (result.changes[0].ids, get_left_codes(result)) == ([1, 4, 7, 10], set())


def test_many_missing_images_are_left(tmp_path):
    result, repaired = run_fix(build_coco(), images=save_images(tmp_path, SAMPLES[:3]))
    assert (repaired, get_left_codes(result)) == (build_coco(), {"missing-image"})
    assert "3 of 6 images" in result.notes[0]


def test_new_image_id_does_not_capture_an_unlisted_reference():
    data = build_coco()
    data["images"][0]["id"] = "first"
    for annotation, image_id in zip(data["annotations"], ["first"] * 3 + [7] * 3, strict=False):
        annotation["image_id"] = image_id
    result, repaired = run_fix(data)
    assert repaired["images"][0]["id"] != 7
    assert "unknown-image" in get_left_codes(result)


def test_box_format_is_not_applied_to_a_file_of_mixed_formats():
    data = make_coco(*([[300.0 + n, 200 + n, 60, 50]] for n in range(20)))
    for annotation in data["annotations"][:12]:
        x, y, w, h = annotation["bbox"]
        annotation |= {"bbox": [x, y, x + w, y + h], "area": w * h}
    result, repaired = run_fix(data, box_format="xyxy", max_fraction=1)
    assert (repaired, get_left_codes(result)) == (data, {"corner-format"})
    assert "x, y, w, h, in 8 of 20 images: 13 to 20" in result.notes[0]


def test_conversion_is_rejected_if_it_would_lose_many_rows(tmp_path):
    source = write_file(tmp_path / "labels.csv", format_csv() + "im0.jpg,333,251,nut,1,2,x,4\n" * 3)
    with pytest.raises(InputError, match=r"3 of 21 rows .*labels\.csv:20.*--max-fraction 0\.05"):
        fix(source, tmp_path / "clean.json")
    assert not (tmp_path / "clean.json").exists()
    assert len(convert_labels(source, max_fraction=0.2)[1]["annotations"]) == 18


def test_yolo_classes_that_count_from_one_are_left(tmp_path):
    root = save_yolo(tmp_path, transform=lambda text: f"\n{text}".replace("\n0 ", "\n3 "))
    result, _ = convert_labels(save_yaml(root), max_fraction=1)
    assert (result.changes, result.check.passed) == ([], False)


@pytest.mark.parametrize("max_fraction", [-0.1, 5, math.nan])
def test_max_fraction_outside_the_unit_interval_is_rejected(max_fraction):
    with pytest.raises(InputError, match=r"--max-fraction must be in \[0, 1\]"):
        fix(build_coco(), max_fraction=max_fraction)
