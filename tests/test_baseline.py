"""A baseline separates new errors from known and fixed ones."""

import copy
import json
import random

import numpy as np
import pytest
from PIL import Image
from support import EXAMPLE_PATH, make_coco, save_json

import deltastats
from deltastats.diagnostics.finding import MAX_LISTED_BOXES

FAST_KEYWORDS = {"preset": "torchvision/retinanet", "augment": False}
VALID_BOX = [50.5, 60, 120, 90]


def get_error_record(result, code="degenerate-box"):
    (record,) = (case.faults for case in result.cases if case.faults and case.faults.code == code)
    return record


def count_errors(result, code="degenerate-box"):
    record = get_error_record(result, code)
    return record.new, record.known, record.mended


def zero_box_widths(data, indices):
    data = copy.deepcopy(data)
    for index in indices:
        data["annotations"][index]["bbox"][2] = 0
    return data


def shuffle_and_renumber(data, seed, new_annotation_ids=True):
    """Return a copy with shuffled and renumbered images and annotations."""
    data, rng = copy.deepcopy(data), random.Random(seed)
    for key in ("images", "annotations"):
        rng.shuffle(data[key])
    ids = {image["id"]: number for number, image in enumerate(data["images"], start=1)}
    for image in data["images"]:
        image["id"] = ids[image["id"]]
    for annotation in data["annotations"]:
        annotation["image_id"] = ids.get(annotation["image_id"], 10_000 + seed)
    for number, annotation in enumerate(data["annotations"] if new_annotation_ids else [], start=1):
        annotation["id"] = number
    return data


@pytest.fixture(params=["report", "annotations"])
def check_with_baseline(request):
    """A function that checks a dataset against a baseline, as a report or as annotations."""

    def check(data, earlier, **rules):
        if request.param == "annotations":
            return deltastats.check(data, earlier, **FAST_KEYWORDS, **rules)
        stored = deltastats.Report.from_json(deltastats.compute(earlier, **FAST_KEYWORDS).to_json())
        return deltastats.check(data, stored, **rules)

    return check


def test_known_errors_pass_and_new_ones_fail(example, check_with_baseline):
    earlier = zero_box_widths(example, range(40))
    assert not deltastats.check(earlier, **FAST_KEYWORDS).passed
    same = check_with_baseline(earlier, earlier)
    assert same.passed and count_errors(same) == (0, 40, 0)
    worse = check_with_baseline(zero_box_widths(earlier, [700, 800]), earlier)
    assert [case.name for case in worse.failures] == ["degenerate-box"]
    assert count_errors(worse) == (2, 40, 0)
    assert get_error_record(worse).finding.annotation_ids == [701, 801]


def test_fixing_one_box_does_not_hide_another(example, check_with_baseline):
    result = check_with_baseline(zero_box_widths(example, [1]), zero_box_widths(example, [0]))
    assert not result.passed and count_errors(result) == (1, 0, 1)
    fixed = check_with_baseline(example, zero_box_widths(example, [0]))
    assert fixed.passed and count_errors(fixed) == (0, 0, 1)


@pytest.mark.parametrize("key", ["image_id", "category_id", "bbox"])
def test_an_error_is_identified_by_image_box_and_category(key, check_with_baseline):
    earlier = make_coco([VALID_BOX, [9.0, 9, 0, 9]], [VALID_BOX], names=("a", "b"))
    later = copy.deepcopy(earlier)
    later["annotations"][1][key] = {"image_id": 2, "category_id": 2, "bbox": [11.0, 9, 0, 9]}[key]
    assert later != earlier and count_errors(check_with_baseline(later, earlier)) == (1, 0, 1)


def test_a_copy_of_a_known_error_is_new(check_with_baseline):
    zero_width_box = [9.0, 9, 0, 9]
    assert count_errors(
        check_with_baseline(
            make_coco([VALID_BOX, zero_width_box, zero_width_box]),
            make_coco([VALID_BOX, zero_width_box]),
        )
    ) == (1, 1, 0)


@pytest.mark.parametrize("seed", range(2))
def test_renumbering_and_reordering_change_nothing(seed, example, check_with_baseline):
    earlier = zero_box_widths(example, range(0, 60, 3))
    annotations = earlier["annotations"]
    annotations[100]["bbox"] = [float("nan"), 1, float("inf"), 1]
    annotations[101]["bbox"] = [5000.0, 1, 9, 9]
    annotations[102]["image_id"] = 999
    del annotations[103]["bbox"]
    for category in (2, 3, 4):
        annotations.append(annotations[200] | {"id": 1000 + category, "category_id": category})
    result = check_with_baseline(
        shuffle_and_renumber(earlier, seed), earlier, fail_on=["duplicate-box"]
    )
    assert result.passed
    records = [c.faults for c in result.cases if c.faults and c.name != "unmatched-box dense"]
    assert sum(record.known for record in records) >= 27
    assert not any(record.new or record.mended for record in records)


def test_an_unmatched_box_is_new_only_in_a_changed_image():
    competing_boxes = [[100.0, 100, 9, 9], [101.0, 101, 9, 9]]
    earlier = make_coco(competing_boxes, [VALID_BOX])
    rules = {"preset": "mmdet/retinanet", "augment": False, "fail_on": ["unmatched-box"]}
    reordered = deltastats.check(make_coco(competing_boxes[::-1], [VALID_BOX]), earlier, **rules)
    assert count_errors(reordered, "unmatched-box") == (0, 1, 0)
    crowded = deltastats.check(
        make_coco(competing_boxes, [VALID_BOX, *competing_boxes[::-1]]), earlier, **rules
    )
    assert count_errors(crowded, "unmatched-box") == (1, 0, 0) and not crowded.passed


def test_another_checkout_is_read_against_its_own_images(cli, tmp_path):
    for checkout in (tmp_path, tmp_path / "main"):
        (checkout / "images").mkdir(parents=True)
        save_json(checkout / "train.json", make_coco([VALID_BOX], [VALID_BOX]))
        for name in ("1.jpg", "2.jpg"):
            Image.new("RGB", (640, 480)).save(checkout / "images" / name)
    arguments = ("check", "train.json", "--images", "images", "--preset", FAST_KEYWORDS["preset"])
    cli(*arguments, "--baseline", "main/train.json")
    (tmp_path / "images/2.jpg").unlink()
    output = cli(*arguments, "--baseline", "main/train.json", code=1).stdout
    assert "1 new" in output and "2.jpg" in output
    (tmp_path / "main/train.json").rename(tmp_path / "old.json")
    output = cli(*arguments, "--baseline", "old.json", code=1).stdout
    assert "1 new" in output and "the same images" in output


def test_reordering_repeated_ids_changes_nothing(example, check_with_baseline):
    for annotation in example["annotations"][:30]:
        annotation["id"] %= 5
    later = shuffle_and_renumber(example, 0, new_annotation_ids=False)
    new, known, fixed = count_errors(check_with_baseline(later, example), "duplicate-id")
    assert known and (new, fixed) == (0, 0)


def test_new_errors_are_listed_after_many_known_ones(example, check_with_baseline):
    earlier = zero_box_widths(example, range(MAX_LISTED_BOXES + 10))
    result = check_with_baseline(zero_box_widths(earlier, [900]), earlier)
    (box,) = get_error_record(result).finding.boxes
    assert (box.annotation_id, box.bbox[2]) == (901, 0)
    assert "annotation 901" in str(result) and "annotation 1," not in str(result)


def test_a_warning_fails_on_request_and_only_when_new(example, check_with_baseline):
    later = copy.deepcopy(example)
    later["annotations"][0]["bbox"][2] = 5000
    plain = check_with_baseline(later, example)
    assert plain.passed and "past-edge" in plain.warnings
    assert not check_with_baseline(later, example, fail_on=["past-edge"]).passed
    assert check_with_baseline(later, later, fail_on=["past-edge"]).passed


def test_a_code_is_either_accepted_or_failed_on(cli, example, tmp_path):
    example["annotations"][0]["bbox"][2] = 5000
    arguments = (
        "check",
        save_json(tmp_path / "a.json", example),
        "--preset",
        FAST_KEYWORDS["preset"],
    )
    assert "did you mean past-edge" in cli(*arguments, "--fail-on", "past-edg", code=2).stderr
    both = ("--fail-on", "past-edge", "--accept", "past-edge")
    assert "remove it from one" in cli(*arguments, *both, code=2).stderr
    (tmp_path / "pyproject.toml").write_text('[tool.deltastats]\naccept = ["past-edge"]')
    cli(*arguments, "--fail-on", "past-edge", code=1)


def test_several_files_on_each_side(cli, tmp_path):
    zero_width_box = [9.0, 9, 0, 9]
    invalid, valid = make_coco([VALID_BOX, zero_width_box]), make_coco([VALID_BOX])
    files = [save_json(tmp_path / f"{n}.json", data) for n, data in enumerate([invalid, valid] * 2)]
    options = ("--preset", FAST_KEYWORDS["preset"], "--baseline", files[0], "--baseline", files[1])
    assert "1 known" in cli("check", files[3], files[2], *options).stdout
    assert "1 new" in cli("check", files[0], files[2], *options, code=1).stdout


def test_baseline_annotations_are_read_from_stdin(cli, example):
    arguments = ("check", EXAMPLE_PATH, "--baseline", "-", "--preset", FAST_KEYWORDS["preset"])
    assert "1 fixed" in cli(*arguments, stdin=json.dumps(zero_box_widths(example, [0]))).stdout


def test_stored_keys_never_change():
    data = make_coco([VALID_BOX, [9.0, 9, 0, 9], [np.nan, -1e300, np.inf, 1]], names=("é",))
    keys = {f.code: f.keys for f in deltastats.compute(data, **FAST_KEYWORDS).findings}
    assert (keys["degenerate-box"], keys["non-finite-box"]) == (
        [8433375024410916],
        [5012813912966657],
    )
