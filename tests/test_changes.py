"""Against a baseline, destructive edits fail with their pattern named, and harmless ones pass."""

import copy

import numpy as np
import pytest
from annotation_edits import (
    DESTRUCTIVE_EDITS,
    HARMLESS_EDITS,
    map_boxes,
    prefix_file_names,
    rename_class,
    replace_file_names,
    replace_images,
    rescale_images,
    round_boxes,
    swap_class_ids,
)
from support import make_coco, save_json

import deltastats

OPTIONS = {"preset": "mmdet/retinanet", "augment": False}
ZERO_WIDTH_BOX = [10.13, 10.46, 0, 20.3]


def make_dataset(image_count=24, seed=0, box_count=3):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([0, 0, 30, 30], [480, 320, 150, 150], (image_count, box_count, 4))
    return make_coco(*boxes.round(2).tolist(), names=("cat", "dog", "fox"))


def apply_edits(data, *edits):
    data = copy.deepcopy(data)
    for edit in edits:
        edit(data, np.random.default_rng(0))
    return data


def check(data, baseline, **keywords):
    return deltastats.check(data, baseline, **OPTIONS, **keywords)


def compute_report(data):
    return deltastats.Report.from_json(deltastats.compute(data, **OPTIONS).to_json())


def get_case(result, name):
    (case,) = (case for case in result.cases if case.name == name)
    return case


def list_changes(result):
    return [str(shift) for shift in result.comparison.drift if shift.stage == "changes"]


@pytest.mark.parametrize("name", DESTRUCTIVE_EDITS)
def test_destructive_edit_fails_with_its_pattern_until_the_limit_is_raised(name):
    edit, expected_text = DESTRUCTIVE_EDITS[name]
    before = make_dataset()
    after = apply_edits(before, edit)
    details = [line for case in check(after, before).failures for line in case.details]
    assert any(expected_text in line for line in details)
    assert check(after, before, limits=deltastats.Limits(changed=1, labels=1)).passed


@pytest.mark.parametrize("name", HARMLESS_EDITS)
def test_harmless_edit_passes(name):
    before = make_dataset()
    result = check(apply_edits(before, HARMLESS_EDITS[name]), before)
    assert result.passed and get_case(result, "changes").status == "pass"


@pytest.mark.parametrize(
    ("function", "expected_text"),
    [
        (lambda x, y, w, h, *size: (size[0] - x - w, size[1] - y - h, w, h), "72 rotated by 180°"),
        (lambda x, y, w, h, *size: (y, x, h, w), "72 with x and y swapped"),
    ],
)
def test_exact_transform_is_named_after_renaming_and_rescaling(function, expected_text):
    before = make_dataset()
    after = apply_edits(before, rescale_images, lambda data, _: map_boxes(data, function))
    assert list_changes(check(after, before))[0].endswith(expected_text)


def test_mirrored_boxes_fail_even_if_they_overlap_their_old_position():
    before = make_coco(*([[100.0 + n, 50, 400, 300]] for n in range(8)))
    after = make_coco(*([[140.0 - n, 50, 400, 300]] for n in range(8)))
    assert list_changes(check(after, before))[0].endswith("8 mirrored left to right")


def test_shifted_normalized_boxes_are_found_on_images_of_another_size():
    def scale_to_image_sizes(data, _):
        for image in data["images"]:
            image["width"] += 10 * image["id"]
        map_boxes(data, lambda x, y, w, h, width, _: (x * width / 640, y, w * width / 640, h))

    def shift_annotations(data, _):
        for annotation in data["annotations"]:
            annotation["image_id"] = annotation["image_id"] % 24 + 1

    before = apply_edits(make_dataset(), scale_to_image_sizes)
    after = apply_edits(make_dataset(), shift_annotations, scale_to_image_sizes)
    assert "moved to another image" in list_changes(check(after, before))[0]


@pytest.mark.parametrize(("removed_count", "expected_count"), [(14, 0), (15, 1)])
def test_limit_is_a_fraction_of_the_existing_boxes(removed_count, expected_count):
    before = make_dataset()
    after = before | {"annotations": before["annotations"][removed_count:]}
    assert len(list_changes(check(after, before))) == expected_count


def make_dataset_with_rare_class():
    data = make_dataset(60)
    for index, annotation in enumerate(data["annotations"]):
        annotation["category_id"] = 3 if index in (0, 3, 6, 9) else 1 + index % 2
    return data


def test_rare_class_fails_alone_but_not_among_scattered_corrections():
    before = make_dataset_with_rare_class()
    after = copy.deepcopy(before)
    for index in (0, 3, 6):
        after["annotations"][index]["category_id"] = 1
    assert list_changes(check(after, before)) == [
        "changes, category fox: existing boxes changed 3 of 4 (75%): 3 relabelled from fox to cat"
    ]
    del after["annotations"][30::11]
    assert not list_changes(check(after, before))


def test_changes_in_two_images_are_a_correction():
    before = make_dataset(4)
    assert not list_changes(check(before | {"annotations": before["annotations"][6:]}, before))


def test_repairing_invalid_boxes_is_not_a_change():
    before = make_dataset()
    for annotation in before["annotations"][::3]:
        annotation["bbox"][2] = 0
    for annotation in before["annotations"][1::3]:
        annotation["bbox"][2] = 5000
    after = apply_edits(before)
    del after["annotations"][::3]
    map_boxes(after, lambda x, y, w, h, width, _: (x, y, min(w, width - x), h))
    assert get_case(check(after, before), "changes").status == "pass"


@pytest.mark.parametrize(
    ("edits", "baseline_type"),
    [
        *(([edit], "report") for edit in (prefix_file_names, round_boxes, rename_class)),
        ([prefix_file_names, round_boxes, rename_class, rescale_images], "annotations"),
        ([replace_file_names], "annotations"),
        ([round_boxes], "annotations"),
    ],
)
def test_known_errors_stay_known(edits, baseline_type):
    before = make_dataset(30)
    for annotation in before["annotations"][:3]:
        annotation["bbox"] = ZERO_WIDTH_BOX
    # With new ids, the boxes can be paired only by their coordinates.
    after = apply_edits(before, *edits)
    for annotation in after["annotations"]:
        annotation["id"] += 1000
    baseline = compute_report(before) if baseline_type == "report" else before
    result = check(after, baseline)
    assert result.passed and get_case(result, "degenerate-box").faults.known == 3
    after["annotations"][9]["bbox"] = ZERO_WIDTH_BOX
    assert get_case(check(after, baseline), "degenerate-box").faults.new == 1


@pytest.mark.parametrize("make_baseline", [compute_report, dict])
def test_renamed_class_is_reported(make_baseline):
    before = make_dataset()
    after = copy.deepcopy(before)
    after["categories"][0]["name"] = "Cat"
    result = check(after, make_baseline(before))
    assert result.passed and get_case(result, "renamed classes").reason == "cat → Cat"
    assert not result.comparison.only_first and "cat" in result.comparison.first.census.classes
    assert "B renames cat → Cat" in str(deltastats.compare(make_baseline(before), after, **OPTIONS))


def test_merging_into_a_listed_class_is_not_a_rename():
    before = make_dataset()
    before["categories"].append({"id": 4, "name": "owl"})
    after = copy.deepcopy(before)
    after["categories"][2] = {"id": 3, "name": "bat"}
    for annotation in after["annotations"]:
        annotation["category_id"] += annotation["category_id"] == 3
    result = check(after, before)
    assert not result.comparison.renamed_classes
    assert any("relabelled from fox to owl" in line for line in list_changes(result))


def test_rescaled_and_renamed_images_have_no_changed_box():
    before = make_dataset()
    result = check(apply_edits(before, rescale_images, prefix_file_names), before)
    pairing = result.comparison.pairing
    assert (pairing.images_renamed, pairing.images_rescaled, pairing.changed) == (24, 24, 0)
    assert "1.jpg → data/1.jpg" in str(result) and "24 images resized" in str(result)


def test_rescaling_is_not_drift_of_the_size_groups(example):
    def halve(data, _):
        map_boxes(data, lambda *values: np.divide(values[:4], 2))
        for image in data["images"]:
            image["width"], image["height"] = image["width"] // 2, image["height"] // 2

    assert check(apply_edits(example, halve), compute_report(example)).passed


def test_equal_file_names_in_other_directories_are_paired_by_their_path():
    before = make_dataset()
    for image in before["images"]:
        image["file_name"] = f"{'ab'[image['id'] % 2]}\\{image['id'] // 2}.png"
    after = apply_edits(before, round_boxes)
    for image in after["images"]:
        image["file_name"] = f"data/{'ab'[image['id'] % 2]}/{image['id'] // 2}.jpg"
    assert check(after, before).comparison.pairing.images_renamed == 24


@pytest.mark.parametrize(
    ("preset", "expected_text"),
    [("mmdet/retinanet", "cat 0 → 2"), ("torchvision/retinanet", None)],
)
def test_labels_follow_the_data_loader(preset, expected_text):
    """MMDetection numbers the categories in list order, and torchvision uses their ids."""
    before = make_dataset()
    baseline = deltastats.compute(before, preset=preset, augment=False)
    case = get_case(
        deltastats.check(before | {"categories": before["categories"][::-1]}, baseline), "labels"
    )
    assert expected_text in case.details[0] if expected_text else case.status == "pass"
    appended = before | {"categories": [*before["categories"], {"id": 4, "name": "ant"}]}
    assert deltastats.check(appended, baseline).passed
    assert not deltastats.check(apply_edits(before, swap_class_ids), baseline).passed


def test_replaced_images_are_a_warning_against_a_report():
    before = make_dataset()
    after = apply_edits(before, lambda data, rng: replace_images(data, 1, rng))
    assert get_case(check(after, compute_report(before)), "changes").status == "warn"
    assert "changes" not in [case.name for case in check(before, compute_report(before)).cases]


def test_replacing_the_only_image_fails():
    before = make_dataset(1)
    assert not check(apply_edits(before, lambda d, rng: replace_images(d, 1, rng)), before).passed


def make_splits(leaked_count):
    train, val = make_dataset(60), make_dataset(20, seed=1)
    for split, data in (("train", train), ("val", val)):
        for image in data["images"][leaked_count:]:
            image["file_name"] = f"{split}/{image['file_name']}"
    return train, val


@pytest.mark.parametrize("leaked_count", [0, 1])
def test_separate_datasets_get_no_count_test_and_no_changes(leaked_count):
    train, val = make_splits(leaked_count)
    for sides, options in (((train, val), OPTIONS), (map(compute_report, (train, val)), {})):
        comparison = deltastats.compare(*sides, **options)
        assert not comparison.drift and comparison.pairing is None
        assert "separate datasets" in comparison.untested["counts"]
    assert {case.name for case in check(val, train).failures} == {"counts", "changes"}


def test_changes_output_is_refused_for_separate_datasets(cli, tmp_path):
    paths = [save_json(tmp_path / f"{n}.json", data) for n, data in enumerate(make_splits(0))]
    arguments = ("compare", *paths, "--preset", OPTIONS["preset"], "--changes", "changes.csv")
    assert "share almost no images" in cli(*arguments, code=2).stderr
    assert not (tmp_path / "changes.csv").exists()
