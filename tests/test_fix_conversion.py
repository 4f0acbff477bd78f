"""`fix` on VOC, YOLO and CSV labels: what the COCO copy carries."""

import json

import pytest
from fix_support import DETECTRON2, MMDET, convert_labels
from label_sets import (
    SAMPLES,
    build_coco,
    format_csv,
    format_voc,
    save_images,
    save_voc,
    save_yaml,
    save_yolo,
    write_file,
)
from support import get_stage_moments, save_json

from deltastats import InputError, compute, fix

WASHERS_ONLY = [(*SAMPLES[1][:2], SAMPLES[1][2][2:])]


def get_values(copy, key):
    return [annotation.get(key) for annotation in copy["annotations"]]


def test_yolo_and_csv_convert_to_the_equivalent_coco_file(tmp_path):
    yolo = save_yaml(save_yolo(tmp_path / "yolo", transform=lambda text: f"{text}1 0.5\n"))
    assert (
        convert_labels(write_file(tmp_path / "a.csv", format_csv()))[1]
        == {"info": {}} | build_coco()
    )
    result, copy = convert_labels(yolo, max_fraction=1)
    assert copy == {"info": {}} | build_coco()
    assert result.changes[0].ids == [f"im{index}.txt:4" for index in range(6)]


def test_yolo_polygons_become_masks(tmp_path):
    root = save_yolo(tmp_path, SAMPLES[1:2], transform=lambda _: "1 0.1 0.1 0.6 0.1 0.1 0.5")
    [annotation] = convert_labels(save_yaml(root))[1]["annotations"]
    assert annotation["segmentation"] == [[20, 30, 120, 30, 20, 150]]
    assert (annotation["bbox"], annotation["area"]) == ([20, 30, 100, 120], 6000)


@pytest.mark.parametrize(
    ("shape", "values", "expected", "count"),
    [
        ([2, 3], "0.45 0.5 1 0 0 0", [90, 150, 1, 0, 0, 0], 1),
        ([2, 2], "0.45 0.5 0.55 0.6", [90, 150, 2, 110, 180, 2], 2),
    ],
)
def test_yolo_keypoints_are_carried_in_pixels(tmp_path, shape, values, expected, count):
    root = save_yolo(tmp_path, SAMPLES[1:2], transform=lambda _: f"1 0.5 0.5 0.2 0.4 {values}")
    [annotation] = convert_labels(save_yaml(root, extra_yaml=f"kpt_shape: {shape}"))[1][
        "annotations"
    ]
    assert (annotation["keypoints"], annotation["num_keypoints"]) == (expected, count)


def test_csv_flags_are_carried_and_other_columns_are_listed(tmp_path):
    header = "filename,width,height,class,xmin,ymin,xmax,ymax,difficult,ignore,annotator\n"
    rows = "a.jpg,640,480,cat,10,10,99,99,1,0,x\nb.jpg,640,480,cat,10,10,99,99,0,1,\n"
    source = write_file(tmp_path / "labels.csv", header + rows)
    result, copy = convert_labels(source, "torchvision/retinanet")
    assert (get_values(copy, "difficult"), get_values(copy, "ignore")) == ([1, None], [None, 1])
    assert "Not carried into the copy: annotator (1 row)." in result.notes


def test_voc_flags_are_carried_and_other_tags_are_listed(tmp_path):
    tags = "<truncated>1</truncated><color>red</color><bndbox>"
    root = save_voc(tmp_path, SAMPLES[:1], transform=lambda text: text.replace("<bndbox>", tags, 1))
    result, copy = convert_labels(root)
    assert get_values(copy, "truncated") == [1, None, None]
    assert any("Not carried" in note and "color" in note for note in result.notes)


@pytest.mark.parametrize("preset", [DETECTRON2, MMDET, "original/faster-rcnn"])
def test_voc_copy_has_the_statistics_of_its_source(tmp_path, preset):
    data = [(stem, size, [(*rows[0], 1), *rows[1:]]) for stem, size, rows in SAMPLES]
    root, options = save_voc(tmp_path / "voc", data), {"preset": preset, "augment": False}
    assert (
        get_stage_moments(fix(root, **options).check.report)[0]
        == get_stage_moments(compute(root, **options))[0]
    )


@pytest.mark.parametrize(("preset", "expected"), [(DETECTRON2, 100), (MMDET, 99)])
def test_voc_shift_keeps_a_zero_corner_inside_the_image(tmp_path, preset, expected):
    root = save_voc(tmp_path, [("a", (640, 480), [("cat", 0, 0, 100, 100)])])
    assert get_values(convert_labels(root, preset)[1], "bbox") == [[0, 0, expected, expected]]


def test_integer_classes_keep_their_ids(tmp_path):
    class_ids = [11, 2, 10, 0]
    data = [("a", (640, 480), [(class_id, 10, 10, 90, 90) for class_id in class_ids])]
    for source in (
        write_file(tmp_path / "a.csv", format_csv(data)),
        save_voc(tmp_path / "voc", data),
    ):
        copy = convert_labels(source)[1]
        assert get_values(copy, "category_id") == class_ids
        assert [category["id"] for category in copy["categories"]] == sorted(class_ids)


def test_listed_splits_get_the_same_category_ids(tmp_path):
    data = [SAMPLES[0], *WASHERS_ONLY]
    save_images(save_voc(tmp_path, data, train=["im0"], val=["im1"]) / "JPEGImages", data)
    copy = convert_labels(tmp_path, split="val")[1]
    assert (copy["categories"], get_values(copy, "category_id")) == (
        build_coco()["categories"],
        [3],
    )


@pytest.mark.parametrize("pattern", ["{}", "{}/Annotations", "{}_labels.csv", "{}/labels.csv"])
def test_sibling_splits_get_the_same_category_ids(tmp_path, pattern):
    for split, data in (("train", SAMPLES[:1]), ("valid", WASHERS_ONLY)):
        path = tmp_path / pattern.format(split)
        if path.suffix:
            write_file(path, format_csv(data))
        else:
            write_file(path / "a.xml", format_voc(*data[0][1:]))
    result, copy = convert_labels(path)
    assert (copy["categories"], get_values(copy, "category_id")) == (
        build_coco()["categories"],
        [3],
    )
    assert any("only other splits use: bolt, nut" in note for note in result.notes)


def test_unreadable_sibling_split_is_reported(tmp_path):
    write_file(tmp_path / "test.csv", "nothing useful")
    result, _ = convert_labels(write_file(tmp_path / "train.csv", format_csv()))
    assert any("may differ" in note and "test.csv" in note for note in result.notes)


def test_directory_of_coco_splits_keeps_unknown_keys(tmp_path):
    data = build_coco() | {"licenses": ["kept"]}
    for split in ("train", "valid"):
        save_json(save_images(tmp_path / split) / "_annotations.coco.json", data)
    assert convert_labels(tmp_path, split="valid")[1] == data


def test_rotated_boxes_are_reported_when_their_angle_is_not_carried(tmp_path):
    text = "filename,width,height,class,xmin,ymin,xmax,ymax,angle\na.jpg,640,480,cat,9,9,90,90,45\n"
    result, _ = convert_labels(write_file(tmp_path / "labels.csv", text))
    assert any("1 rotated box will train unrotated" in note for note in result.notes)


def test_class_id_column_is_kept_unless_splits_disagree(tmp_path):
    header = "filename,class_name,class_id,xmin,ymin,xmax,ymax\n"
    (tmp_path / "train.csv").write_text(f"{header}a.jpg,cat,7,1,1,50,50\na.jpg,ant,9,5,5,60,60\n")
    (tmp_path / "val.csv").write_text(f"{header}b.jpg,bee,2,1,1,50,50\n")
    copy = json.loads(fix(tmp_path / "train.csv", image_size="99x99").content)
    assert {c["name"]: c["id"] for c in copy["categories"]} == {"bee": 2, "cat": 7, "ant": 9}
    assert [annotation["category_id"] for annotation in copy["annotations"]] == [7, 9]

    (tmp_path / "val.csv").write_text(f"{header}b.jpg,bee,7,1,1,50,50\n")
    with pytest.raises(InputError, match="class ids disagree"):
        fix(tmp_path / "train.csv", image_size="99x99")


def test_json_lines_convert_with_their_background_images(tmp_path):
    (tmp_path / "metadata.jsonl").write_text(
        '{"file_name": "a.jpg", "objects": {"bbox": [[20, 30, 60, 50]], "category": [1]}}\n'
        '{"file_name": "b.jpg", "objects": {"bbox": [], "category": []}}\n'
    )
    copy = json.loads(fix(tmp_path / "metadata.jsonl", image_size="320x240").content)
    assert [(i["file_name"], i["width"]) for i in copy["images"]] == [
        ("a.jpg", 320),
        ("b.jpg", 320),
    ]
    assert [annotation["bbox"] for annotation in copy["annotations"]] == [[20, 30, 60, 50]]
