"""The labels that each data loader assigns, checked against its class list and its head."""

import pytest
from annotation_support import DETECTRON2, MMDET, get_annotation_errors, get_annotation_findings
from msgspec import structs
from support import TORCHVISION_PRESET, get_shared_path, make_coco

from deltastats.recipe import tables

NAMES = ("nut", "bolt", "washer")


def make_parts_dataset(first_id=1, names=NAMES):
    data = make_coco([[100.0 * n, 50, 60, 60] for n in range(3)], names=names)
    for entries, key in ((data["categories"], "id"), (data["annotations"], "category_id")):
        for entry in entries:
            entry[key] += first_id - 1
    return data


@pytest.mark.parametrize(
    ("preset", "background"),
    [
        (TORCHVISION_PRESET, True),
        ("torchvision/ssd300", True),
        ("effdet/d0", True),
        ("torchvision/retinanet", False),
        (DETECTRON2, False),
        (MMDET, False),
    ],
)
def test_category_zero_is_background_only_where_ids_are_softmax_labels(preset, background):
    assert set(get_annotation_errors(make_parts_dataset(0), preset)) == (
        {"background-label"} if background else set()
    )


@pytest.mark.parametrize(
    ("preset", "classes", "codes"),
    [
        (DETECTRON2, 3, set()),
        (DETECTRON2, 2, {"background-label"}),
        (DETECTRON2, 1, {"background-label", "label-out-of-range"}),
        (TORCHVISION_PRESET, 4, set()),
        (TORCHVISION_PRESET, 3, {"label-out-of-range"}),
        ("effdet/d0", 3, set()),
        ("effdet/d0", 2, {"label-out-of-range"}),
    ],
)
def test_labels_must_be_below_num_classes(preset, classes, codes):
    assert (
        set(get_annotation_errors(make_parts_dataset(), preset, {"num_classes": classes})) == codes
    )


def test_detectron2_sorts_ids_and_mmdetection_does_not():
    data = make_parts_dataset()
    data["categories"].reverse()
    for preset, expected_suffix in ((DETECTRON2, "(washer: 1)"), (MMDET, "(nut: 1)")):
        assert get_annotation_errors(data, preset, {"num_classes": 2})[
            "background-label"
        ].message.endswith(expected_suffix)


def test_misspelled_class_is_reported_with_its_dropped_boxes():
    findings = get_annotation_errors(
        make_parts_dataset(), MMDET, {"classes": ["nut", "Bolt", "washer"]}
    )
    assert findings["absent-class"].message.startswith('"Bolt"')
    assert "did you mean bolt" in findings["absent-class"].message
    assert findings["filtered-box"].message.endswith("(bolt: 1)")


def test_explicit_subset_warns_and_default_class_list_fails():
    subset = {"classes": ["nut", "washer"]}
    assert {
        c: f.severity
        for c, f in get_annotation_findings(make_parts_dataset(), MMDET, subset).items()
    } == {"filtered-box": "warning"}
    (finding,) = get_annotation_errors(
        make_parts_dataset(), MMDET, subset | {"class_list": "default"}
    ).values()
    assert "metainfo" in finding.fix


def test_string_class_list_selects_every_substring():
    data = make_parts_dataset(names=("nut", "walnut", "bolt"))
    findings = get_annotation_errors(data, MMDET, {"classes": ["walnut"], "class_list": "text"})
    assert "class-list-text" in findings
    assert findings["filtered-box"].message.endswith("(bolt: 1)")
    in_a_file = {"classes": ["classes.txt"], "class_list": "text"}
    assert get_annotation_findings(data, MMDET, in_a_file)["class-list-text"].severity == "warning"
    assert not get_annotation_errors(data, MMDET, in_a_file)


def test_placeholder_with_a_class_name_consumes_a_label():
    data = make_parts_dataset()
    data["categories"].insert(0, {"id": 0, "name": "nut"})
    assert {c: f.severity for c, f in get_annotation_findings(data).items()} == {
        "repeated-category": "warning"
    }
    assert "background-label" in get_annotation_errors(data, MMDET)


def test_one_id_with_two_names_is_an_error():
    data = make_parts_dataset()
    data["categories"].append({"id": 1, "name": "screw"})
    assert get_annotation_errors(data)["same-id"].message.endswith('id 1 is "nut", "screw"')
    assert "repeated-category" not in get_annotation_findings(data)
    data["categories"][-1]["name"] = "nut"
    assert not get_annotation_errors(data)


def test_each_file_is_labeled_by_its_own_category_list():
    other = make_parts_dataset(names=NAMES[::-1])
    assert '"nut"' in get_annotation_errors([make_parts_dataset(), other])["label-conflict"].message
    assert "label-conflict" not in get_annotation_findings(
        [make_parts_dataset(), make_parts_dataset(5)]
    )
    errors = get_annotation_errors([make_parts_dataset(), other], MMDET, {"classes": list(NAMES)})
    assert set(errors) == {"class-order", "label-conflict"}
    assert errors["class-order"].file == "data 2"


@pytest.mark.parametrize(
    "preset", [DETECTRON2, MMDET, TORCHVISION_PRESET, "tensorflow/faster-rcnn"]
)
def test_csv_gets_label_findings_but_no_coco_type_findings(preset, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text(
        "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        "a.jpg,640,480,nut,9,9,80,80\na.jpg,640,480,bolt,90,9,180,80\n",
        "utf-8-sig",
    )
    assert not get_annotation_findings(path, preset)
    assert not get_annotation_findings(path, preset, {"classes": ["bolt", "nut"]})
    assert set(get_annotation_errors(path, preset, {"num_classes": 1})) & {
        "background-label",
        "label-out-of-range",
    }
    assert set(get_annotation_errors(path, preset, {"masks": "bitmap"})) == {"unusable-mask"}


def test_unknown_data_loader_gets_warnings():
    data = make_parts_dataset()
    del data["annotations"][0]["id"]
    for framework, severity in (("original", "error"), ("other", "warning")):
        recipe = structs.replace(tables.load_preset(MMDET), framework=framework)
        assert get_annotation_findings(data, None, config=recipe)["absent-key"].severity == severity


@pytest.mark.parametrize(
    ("file", "options", "codes"),
    [
        ("image_id_text", {}, {"mismatched-id"}),
        ("ids_all_zero", {}, {"duplicate-id"}),
        ("ids_absent", {}, {"absent-key"}),
        ("bbox_empty", {}, {"absent-key"}),
        ("category_off_by_one", {}, {"unknown-category"}),
        ("area_absent", {}, set()),
        ("area_absent", {"preset": MMDET}, {"absent-key"}),
        ("clean", {"config": "mm_ok.py"}, set()),
        ("clean", {"config": "mm_class_typo.py"}, {"absent-class", "filtered-box"}),
        ("clean", {"config": "mm_no_metainfo.py"}, {"filtered-box"}),
        ("parent_category", {"config": "d2_three_classes.yaml"}, {"background-label"}),
        ("no_masks", {"config": "d2_mask.yaml"}, {"unusable-mask"}),
        ("half_normalised", {"preset": MMDET}, {"normalised-box", "filtered-box"}),
        ("centres", {}, {"centre-format"}),
    ],
)
def test_public_cases(file, options, codes):
    if "config" in options:
        options = {"preset": None, "config": get_shared_path(f"cases/{options['config']}")}
    assert set(get_annotation_errors(get_shared_path(f"cases/{file}.json"), **options)) == codes


def test_missing_masks_are_info_for_a_torchvision_box_model():
    assert {
        c: f.severity
        for c, f in get_annotation_findings(make_parts_dataset(), TORCHVISION_PRESET).items()
    } == {"unusable-mask": "info"}
