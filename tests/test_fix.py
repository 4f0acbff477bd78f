"""`fix` on COCO files: what it repairs and what it drops."""

import copy
import json
import math

import pytest
from fix_support import DETECTRON2, MMDET, TORCHVISION, get_left_codes, run_fix
from hypothesis import given, settings
from hypothesis import strategies as st
from label_sets import SAMPLES, build_coco, save_images
from PIL import Image
from support import save_json

from deltastats import InputError, fix, load
from deltastats.repair.codes import REPAIRABLE_CODES

SQUARE = [[10, 10, 50, 10, 50, 40, 10, 40]]
RLE = {"size": [251, 333], "counts": [5, 7, 83571]}
POINTS = [{"x": 1, "y": 1}, {"x": 9, "y": 1}, {"x": 9, "y": 9}]


def make_coco_with_first(**values):
    data = build_coco()
    data["annotations"][0] |= values
    return data


@pytest.mark.parametrize(
    ("values", "expected_values"),
    [
        ({"id": "1", "image_id": "1.0", "iscrowd": "no"}, {"id": 1, "image_id": 1, "iscrowd": 0}),
        ({"id": 2.5}, {"id": 19, "original_id": 2.5}),
        (
            {"bbox": "10, 10, 40, 30", "area": "7.5"},
            {"bbox": [10.0, 10.0, 40.0, 30.0], "area": 7.5},
        ),
        ({"bbox": [50, 10, -40, 30], "area": -1200}, {"bbox": [10, 10, 40, 30], "area": 1200.0}),
        ({"bbox": [], "segmentation": SQUARE}, {"bbox": [10.0, 10.0, 40.0, 30.0]}),
        ({"bbox": [0, 0, 0, 0], "segmentation": SQUARE}, {"bbox": [10, 10, 40, 30]}),
        ({"area": None, "segmentation": [[0, 0, 40, 0, 0, 30]]}, {"area": 600.0}),
        ({"area": 0, "segmentation": {"size": [251, 333], "counts": [5, 7, 83571]}}, {"area": 7.0}),
        ({"area": 0, "segmentation": {"size": [251, 333], "counts": "57ccY2"}}, {"area": 7.0}),
        ({"segmentation": SQUARE[0]}, {"segmentation": SQUARE}),
        ({"segmentation": [[[1, 1], [9, 1], [9, 9]]]}, {"segmentation": [[1, 1, 9, 1, 9, 9]]}),
        ({"segmentation": [[1, 1, 9, 9]]}, {"segmentation": []}),
        ({"segmentation": [RLE]}, {"segmentation": RLE}),
        ({"segmentation": json.dumps(RLE)}, {"segmentation": RLE}),
        ({"segmentation": POINTS}, {"segmentation": [[1, 1, 9, 1, 9, 9]]}),
        ({"segmentation": [POINTS]}, {"segmentation": [[1, 1, 9, 1, 9, 9]]}),
        ({"ignore": 1}, {"ignore": 0, "iscrowd": 1}),
    ],
)
def test_unambiguous_error_is_repaired_and_logged(values, expected_values):
    data = make_coco_with_first(**values)
    result, repaired = run_fix(data)
    expected = copy.deepcopy(data)
    expected["annotations"][0] |= expected_values
    assert repr(repaired) == repr(expected)
    logged_values = {edit.key: json.loads(edit.after) for c in result.changes for edit in c.edits}
    assert (logged_values, get_left_codes(result)) == (expected_values, set())


@pytest.mark.parametrize("values", [{"ignore": 1}, {"segmentation": [[1, 1, 9, 9]]}])
def test_value_that_the_data_loader_accepts_is_unchanged(values):
    assert run_fix(make_coco_with_first(**values), MMDET)[0].changes == []


@pytest.mark.parametrize(
    ("values", "preset", "reason"),
    [
        ({"bbox": [1, 1, 0, 9]}, DETECTRON2, "no width"),
        ({"bbox": [1, "NaN", 9, 9]}, DETECTRON2, "NaN"),
        ({"bbox": [1, 1, 9, 9, 30]}, DETECTRON2, "no bbox of four numbers"),
        ({"bbox": [900, 1, 9, 9]}, DETECTRON2, "outside"),
        ({"bbox": [1, 1, 0.5, 9]}, MMDET, "side under"),
        ({"image_id": 99}, DETECTRON2, "image_id that is not listed"),
        ({"category_id": 99}, DETECTRON2, "category_id that is not listed"),
    ],
)
def test_unusable_annotation_is_dropped_and_logged(values, preset, reason):
    data = make_coco_with_first(**values)
    result, repaired = run_fix(data, preset)
    assert repaired["annotations"] == data["annotations"][1:]
    [change] = result.changes
    assert (change.action, change.ids, get_left_codes(result)) == ("dropped", [1], set())
    assert reason in change.reason
    assert json.loads(change.edits[0].before) == data["annotations"][0]


def test_unknown_keys_and_order_are_preserved(tmp_path):
    data = {"licenses": ["é", "NaN"], **build_coco(), "NaN": {"z": -math.inf, "a": 10**30}}
    data["annotations"].reverse()
    rle = {"counts": "57ccY2", "size": [251, 333]}
    for annotation in data["annotations"]:
        del annotation["iscrowd"]
        annotation |= {"segmentation": rle, "keypoints": [1.10, 2, 2], "score": math.nan}
    repaired = json.loads(fix(save_json(tmp_path / "gt.json", data), preset=DETECTRON2).content)
    assert [annotation.pop("iscrowd") for annotation in repaired["annotations"]] == [0] * 18
    assert repr(repaired) == repr(data)


def test_string_ids_become_integers_in_every_reference():
    data = build_coco()
    string_ids = {1: "c", 2: "a", 3: "b"}
    for image in data["images"]:
        image |= {"id": f"im{image['id']}", "neg_category_ids": ["a", "c"]}
    for category in data["categories"]:
        category["id"] = string_ids[category["id"]]
    for annotation in data["annotations"]:
        annotation |= {
            "image_id": f"im{annotation['image_id']}",
            "category_id": string_ids[annotation["category_id"]],
        }
    _, repaired = run_fix(data)
    assert [(c["id"], c["original_id"]) for c in repaired["categories"]] == [
        (3, "c"),
        (1, "a"),
        (2, "b"),
    ]
    assert [(a["image_id"], a["category_id"]) for a in repaired["annotations"][2:4]] == [
        (1, 2),
        (2, 3),
    ]
    assert repaired["images"][0]["neg_category_ids"] == [1, 3]


def convert_to_corners(data):
    for annotation in data["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation |= {"bbox": [x, y, x + w, y + h], "area": (x + w) * (y + h)}
    return data


def test_box_format_is_converted_once_and_only_if_given(tmp_path):
    corners = convert_to_corners(build_coco())
    result, repaired = run_fix(corners, clip=True)
    assert (repaired, get_left_codes(result)) == (corners, {"corner-format"})
    assert run_fix(corners, box_format="xyxy")[1] == build_coco()
    fix(corners, tmp_path / "clean.json", preset=DETECTRON2, box_format="xyxy")
    assert fix(tmp_path / "clean.json", preset=DETECTRON2, box_format="xyxy").changes == []
    with pytest.raises(InputError, match="check --box-format"):
        fix(build_coco(), box_format="xyxy")


@pytest.mark.parametrize(
    ("segmentation", "reason"),
    [([[1, 2], *SQUARE], "unusable polygon removed"), ("masks/1.png", "unusable mask removed")],
)
def test_lost_mask_data_is_logged_as_removed(segmentation, reason):
    [change] = run_fix(make_coco_with_first(segmentation=segmentation))[0].changes
    assert change.reason.startswith(reason)
    assert json.loads(change.edits[0].before) == segmentation


def test_clip_drop_duplicates_and_renumber_labels_are_opt_in():
    data = make_coco_with_first(bbox=[300.5, -5, 50, 50])
    data["annotations"] += [data["annotations"][1] | {"id": 19}]
    data["annotations"] += [data["annotations"][1] | {"id": 20, "category_id": 3}]
    for entry in data["annotations"]:
        entry["category_id"] *= 10
    data["categories"] = [
        {"id": 0, "name": "parts", "supercategory": "none"},
        *(category | {"id": category["id"] * 10} for category in data["categories"]),
        {"id": 5, "name": "unused here"},
    ]
    assert run_fix(data, TORCHVISION)[1] == data
    _, repaired = run_fix(data, TORCHVISION, clip=True, drop_duplicates=True, renumber_labels=True)
    assert repaired["annotations"][0]["bbox"] == [300.5, 0, 32.5, 45]
    assert repaired["annotations"][0]["area"] == 32.5 * 45
    assert [a["id"] for a in repaired["annotations"]] == [*range(1, 19), 20]
    assert [a["category_id"] for a in repaired["annotations"][:3]] == [2, 3, 4]
    assert [(c["id"], c["name"][0]) for c in repaired["categories"]] == [
        *zip((2, 3, 4, 1), "bnwu", strict=True)
    ]


def test_sizes_are_taken_from_images_only_if_unambiguous(tmp_path):
    data, image_directory = build_coco(), save_images(tmp_path, SAMPLES[:5])
    del data["images"][0]["width"]
    data["images"][1] |= {"width": 20, "height": 30}
    Image.new("L", (834, 380)).save(image_directory / "im2.jpg")
    result, repaired = run_fix(data, images=image_directory, max_fraction=0.2)
    assert repaired["images"] == build_coco()["images"][:5]
    assert repaired["annotations"] == data["annotations"][:15]
    assert get_left_codes(result) == {"wrong-size"}
    assert "im2.jpg" in result.notes[0]
    result, repaired = run_fix(data, images=image_directory, correct_sizes=True, max_fraction=0.2)
    assert (repaired["images"][2]["width"], get_left_codes(result)) == (834, set())


def test_maskless_boxes_are_dropped_for_a_mask_model_unless_all_are_maskless():
    masks = {"overrides": {"loader.masks": "polygon"}}
    result, repaired = run_fix(build_coco(), **masks)
    assert (repaired, get_left_codes(result)) == (build_coco(), {"unusable-mask"})
    result, repaired = run_fix(make_coco_with_first(segmentation=SQUARE), max_fraction=1, **masks)
    assert (len(repaired["annotations"]), get_left_codes(result)) == (1, set())


def test_loaded_dataset_is_read_again(tmp_path):
    path = save_json(tmp_path / "gt.json", convert_to_corners(make_coco_with_first(extra="kept")))
    repaired = json.loads(fix(load(path, box_format="xyxy"), preset=DETECTRON2).content)
    assert repaired == make_coco_with_first(extra="kept")
    with pytest.raises(InputError, match="not read from a file"):
        fix(load(build_coco()))


VALUES = st.sampled_from(
    [None, True, -1, 0, 2, 1.5, 1e300, 10**30, "", "2", "02", "x", "NaN", [], [1], [[]], {}, SQUARE]
) | st.lists(st.sampled_from([-9, 0, 0.5, 20, 1e308, "7", None]), min_size=4, max_size=6)
KEYS = {
    "annotations": "id image_id category_id bbox bbox area iscrowd ignore segmentation",
    "images": "id width file_name",
    "categories": "id name supercategory",
}
FIELDS = st.sampled_from([(table, key) for table in KEYS for key in KEYS[table].split()])


@settings(max_examples=25)
@given(
    st.lists(st.tuples(FIELDS, st.integers(0, 1), VALUES), min_size=1, max_size=4), st.booleans()
)
def test_fix_is_idempotent_or_raises_input_error(damage, enable_options):
    data = build_coco(SAMPLES[:3])
    for (table, key), index, value in damage:
        data[table][index][key] = value
    options = dict.fromkeys(("clip", "drop_duplicates", "renumber_labels"), enable_options)
    try:
        load(data)
    except InputError:
        return
    result, _ = run_fix(data, **options)
    # A lost file name cannot be reconstructed.
    lost_file_name = any(key == "file_name" for (_, key), _, _ in damage)
    is_over_limit = any("Left " in note for note in result.notes)
    assert is_over_limit or get_left_codes(result) & REPAIRABLE_CODES <= (
        {"absent-key", "wrong-type"} if lost_file_name else set()
    )
