"""Behavior that the VOC, YOLO and CSV readers share."""

import json
import sys

import pytest
from label_sets import (
    SAMPLES,
    build_coco,
    format_csv,
    get_row_error_codes,
    save_images,
    save_voc,
    save_yaml,
    save_yolo,
    write_file,
)
from support import TORCHVISION_PRESET, get_findings_by_code, get_stage_moments, save_json

from deltastats import InputError, compute, load


@pytest.fixture
def sources(tmp_path):
    save_yaml(save_yolo(tmp_path / "yolo"))
    save_images(save_voc(tmp_path / "voc") / "JPEGImages")
    write_file(tmp_path / "labels.csv", format_csv())
    return {"voc": tmp_path / "voc", "yolo": tmp_path / "yolo", "csv": tmp_path / "labels.csv"}


@pytest.mark.parametrize(
    ("preset", "formats"),
    [("torchvision/retinanet", ["voc", "yolo", "csv"]), ("detectron2/retinanet", ["yolo", "csv"])],
)
def test_the_same_boxes_give_the_same_result(sources, preset, formats):
    expected = compute(build_coco(), preset=preset)
    for name in formats:
        report = compute(sources[name], preset=preset)
        assert get_stage_moments(report) == get_stage_moments(expected)
        assert list(get_findings_by_code(report)) == ["few-images"]


def test_images_are_found_at_any_depth_under_the_image_directory(sources, tmp_path):
    write_file(sources["csv"], format_csv().replace(".jpg", ""))
    for source in sources.values():
        dataset = load(source, images=tmp_path / "yolo")
        assert (dataset.images.ids[0], dataset.images.names[0]) == ("im0", "images/train/im0.jpg")
        assert not get_findings_by_code(
            compute(dataset, preset="mmdet/retinanet", augment=False), "error"
        )


def test_formats_combine_into_one_dataset(sources):
    write_file(sources["yolo"] / "labels/train/im0.txt", "oops\n")
    dataset = load([build_coco(), *sources.values()])
    assert dataset.formats == ["coco", "voc", "yolo", "csv"]
    assert [dataset.annotations.ids[row] for row in dataset.row_errors] == ["im0.txt:1"]
    assert dataset.valid_mask.sum() == 4 * 18 - 3
    assert sum(category.is_listed for category in dataset.categories) == 3


def test_dataset_repr_is_short(sources):
    assert repr(load(sources["voc"])) == "<Dataset voc: 6 images, 18 annotations, categories: 3>"


def test_input_files_are_recorded_and_never_overwritten(sources, cli):
    for root in (sources["voc"], sources["yolo"]):
        assert set(load(root).read_paths) == {str(p) for p in root.rglob("*") if p.is_file()}
    assert load(sources["csv"]).read_paths == [str(sources["csv"])]
    # Nothing in this one shows that it is a label file.
    empty = write_file(sources["yolo"] / "labels/train/im1.txt", "")
    assert "an input" in cli("compute", "yolo", "--json", empty, code=2).stderr
    assert empty.read_text() == ""


def test_a_broken_row_fails_the_check_with_its_file_and_line(sources, cli):
    with (sources["yolo"] / "labels/train/im2.txt").open("a") as file:
        file.write("\n1 0.5 0.5\n")
    cli("compute", "yolo", "--json", "report.json", "--preset", TORCHVISION_PRESET)
    findings = json.loads((sources["yolo"].parent / "report.json").read_text())["findings"]
    assert (findings[0]["code"], findings[0]["annotation_ids"]) == ("broken-row", ["im2.txt:5"])
    assert "im2.txt:5 has 2 numbers" in " ".join(cli("check", "yolo", code=1).stdout.split())


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("voc", {"split": "val"}, "has no splits"),
        ("csv", {"split": "val"}, "has no splits"),
        ("coco", {"split": "val"}, "omit --split"),
        ("yolo", {"split": "val"}, "one of: train, all"),
        ("yolo", {"box_format": "xyxy"}, "--box-format xywh-norm"),
        ("voc", {"box_format": "cxcywh"}, "omit --box-format"),
        ("csv", {"label_format": "voc"}, "omit --label-format"),
        ("voc", {"label_format": "yolo"}, "no labels of --label-format yolo"),
        ("voc", {"columns": {"class": "name"}}, "omit --column"),
    ],
)
def test_inapplicable_option_raises(sources, tmp_path, name, options, cause):
    sources["coco"] = save_json(tmp_path / "coco.json", build_coco())
    with pytest.raises(InputError, match=cause):
        load(sources[name], **options)


def test_directory_with_two_formats_is_ambiguous(tmp_path):
    save_yaml(save_yolo(save_voc(tmp_path)))
    with pytest.raises(InputError, match=r"both VOC labels.*and YOLO labels.*--label-format"):
        load(tmp_path)
    assert load(tmp_path / "data.yaml").formats == ["yolo"]
    assert load(tmp_path / "Annotations").formats == ["voc"]


def test_error_for_a_directory_without_labels_lists_its_files(tmp_path):
    with pytest.raises(InputError, match="no VOC XML or YOLO text files"):
        load(save_images(tmp_path, SAMPLES[:1]))
    write_file(tmp_path / "annotations/instances_train.json", "{}")
    with pytest.raises(InputError, match=r"one of its files: annotations/instances_train\.json"):
        load(tmp_path)


def test_links_are_followed_once_and_hidden_files_never(tmp_path):
    root = save_voc(tmp_path / "voc")
    (root / "Annotations/again").symlink_to(root)
    write_file(root / "Annotations/._im0.xml", b"\0\5\26\7")
    write_file(root / "Annotations/.ipynb_checkpoints/im0-checkpoint.xml", "<annotation/>")
    (root / "Annotations/loop.xml").symlink_to("loop.xml")
    dataset = load(root)
    assert (len(dataset.images.ids), get_row_error_codes(dataset)) == (
        6,
        {"loop.xml:1": "broken-label-file"},
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_non_utf8_file_name_is_escaped(tmp_path):
    root = save_voc(tmp_path, [("caf\udce9", *SAMPLES[0][1:])])
    assert "caf\\\\xe9.jpg" in compute(root, preset=TORCHVISION_PRESET).to_json()


def test_box_format_beside_a_coco_source_does_not_apply_to_yolo(sources):
    alone = load(sources["yolo"]).annotations.xywh
    combined = load([sources["yolo"], build_coco()], box_format="cxcywh").annotations.xywh
    assert (combined[:, :18] == alone).all()


@pytest.mark.parametrize(
    ("name", "text", "format_name"),
    [
        ("label_2/a.txt", "Car 0 0 1.1 262 86 314 167 1.5 1.6 3.9 2 1.7 20 1.2", "KITTI"),
        ("annotations.xml", '<annotations><image id="0"/></annotations>', "CVAT"),
    ],
)
def test_unsupported_format_in_a_directory_is_named(tmp_path, name, text, format_name):
    write_file(tmp_path / name, text)
    with pytest.raises(InputError, match=f"is in {format_name}"):
        load(tmp_path)
