"""YOLO label rows and data.yaml."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_sets import (
    CLASS_NAMES,
    SAMPLES,
    build_expected_rows,
    extract_rows,
    get_row_error_codes,
    save_images,
    save_yaml,
    save_yolo,
    write_file,
)
from numpy import array
from PIL import Image
from support import get_findings_by_code

from deltastats import InputError, compute, load
from deltastats.datasets.box_formats import to_pixel_xywh, undo_rounding

SYNTAX_VARIANTS = {
    "CRLF and empty rows": lambda text: "\r\n" + text.replace("\n", "\r\n \r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "decimal commas": lambda text: text.replace(".", ","),
    "semicolons": lambda text: text.replace(" ", ";").replace(".", ","),
    "float classes": lambda text: re.sub(r"(?m)^(\d)", r"\1.0", text),
    "named classes": lambda text: re.sub(
        r"(?m)^\d", lambda number: CLASS_NAMES[int(number[0])], text
    ),
    "UTF-16": lambda text: text.encode("utf-16"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "commented row": lambda text: f"#0 .5 .5 .2 .2\n{text}",
    "comment": lambda text: f"# class x y w h\n{text}",
}


@pytest.mark.parametrize("variant", SYNTAX_VARIANTS)
def test_syntax_variants_give_the_same_boxes(tmp_path, variant):
    dataset = load(save_yaml(save_yolo(tmp_path, transform=SYNTAX_VARIANTS[variant])))
    assert extract_rows(dataset) == build_expected_rows()
    assert not dataset.row_errors


@given(st.integers(50, 20_000), st.data())
def test_integer_corners_survive_rounding_to_six_decimals(side, data):
    low = data.draw(st.integers(0, side - 1))
    high = data.draw(st.integers(low + 1, side))
    normalized = array([(low + high) / 2, (low + high) / 2, high - low, high - low]) / side
    size = array([[side], [side]])
    box = undo_rounding(to_pixel_xywh(normalized.round(6)[:, None], size, "cxcywh-norm"), size)
    assert box.ravel().tolist() == [low, low, high - low, high - low]


@pytest.mark.parametrize(
    ("train_path", "extra_yaml"),
    [
        ("../train/images", ""),
        ("/content/drive/parts/train/images", ""),
        (r"C:\Users\me\parts\train\images", ""),
        ("train", ""),
        ("[training/images]", ""),
        ("train/images", "path: ../datasets/parts"),
        ("list.txt", ""),
    ],
)
def test_foreign_paths_resolve_relative_to_the_yaml(tmp_path, train_path, extra_yaml):
    root = save_yolo(tmp_path / "parts", images="train/images", labels="train/labels")
    save_yolo(root, SAMPLES[:1], images="test/images", labels="test/labels")
    write_file(root / "list.txt", "".join(f"/data/train/images/im{n}.jpg\n" for n in range(6)))
    assert (
        extract_rows(load(save_yaml(root, train_path, extra_yaml)))
        == extract_rows(load(root))
        == build_expected_rows()
    )


def test_non_split_keys_are_read_only_on_request(tmp_path):
    save_yolo(tmp_path, SAMPLES[1:])
    save_yolo(tmp_path, SAMPLES[:1], images="images/night", labels="labels/night")
    config = save_yaml(tmp_path, extra_yaml="license: MIT\nnight: images/night")
    assert extract_rows(load(config, split="all")) == build_expected_rows(SAMPLES[1:])
    assert extract_rows(load(config, split="night")) == build_expected_rows(SAMPLES[:1])


def test_missing_split_does_not_resolve_to_another(tmp_path):
    save_yolo(tmp_path, images="images", labels="labels")
    with pytest.raises(InputError, match=r"\.\./valid/images of the split val was not found"):
        load(save_yaml(tmp_path, "images", "val: ../valid/images"), split="val")


def test_split_directories_without_a_yaml(tmp_path):
    save_yolo(tmp_path, SAMPLES[:4])
    save_yolo(tmp_path, SAMPLES[4:], images="images/val", labels="labels/val")
    assert load(tmp_path).category_names == ["0", "1", "2"]
    assert "unnamed-classes" in get_findings_by_code(
        compute(tmp_path, preset="torchvision/ssd300"), "info"
    )
    write_file(tmp_path / "classes.txt", "\r\n".join(CLASS_NAMES))
    write_file(tmp_path / "README.roboflow.txt", "Exported in 2021")
    assert extract_rows(load(tmp_path)) == build_expected_rows(SAMPLES[:4])
    assert extract_rows(load(tmp_path, split="valid")) == build_expected_rows(SAMPLES[4:])
    assert extract_rows(load(tmp_path / "labels/val")) == build_expected_rows(SAMPLES[4:])
    assert extract_rows(load(tmp_path / "images/val")) == build_expected_rows(SAMPLES[4:])


def test_darknet_lists_and_labels_beside_their_images(tmp_path):
    save_yolo(tmp_path, images="obj", labels="obj")
    write_file(tmp_path / "obj.names", "\n".join(CLASS_NAMES))
    write_file(tmp_path / "train.txt", "data/obj/im0.jpg\ndata/obj/im1.jpg\n")
    write_file(tmp_path / "test.txt", "data/obj/im2.jpg\n")
    assert extract_rows(load(tmp_path)) == build_expected_rows(SAMPLES[:2])
    assert extract_rows(load(tmp_path, split="all")) == build_expected_rows()


def test_no_images_are_needed_if_the_size_is_given(tmp_path):
    config = save_yaml(save_yolo(tmp_path / "parts", SAMPLES[::3], images=None))
    with pytest.raises(InputError, match="--images DIR, or --image-size"):
        load(config)
    assert extract_rows(load(config, image_size=SAMPLES[0][1])) == build_expected_rows(SAMPLES[::3])
    external = load(config, images=save_images(tmp_path / "external"))
    assert (extract_rows(external), len(external.images.ids)) == (
        build_expected_rows(SAMPLES[::3]),
        2,
    )


def test_image_sizes_apply_exif_rotation(tmp_path):
    config = save_yaml(save_yolo(tmp_path))
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", SAMPLES[0][1][::-1]).save(tmp_path / "images/train/im0.jpg", exif=exif)
    assert extract_rows(load(config)) == build_expected_rows()


@pytest.mark.parametrize(
    ("row", "extra_yaml", "corners"),
    [
        ("1 0.1 0.5 0.3 0.2 0.6 0.9", "", (20, 60, 120, 270)),
        ("1 0.5 0.5 0.2 0.2 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]", (80, 120, 120, 180)),
    ],
)
def test_polygons_and_keypoints(tmp_path, row, extra_yaml, corners):
    root = save_yolo(tmp_path, SAMPLES[1:2], transform=lambda _: row)
    assert extract_rows(load(save_yaml(root, extra_yaml=extra_yaml))) == [
        ("im1.jpg", 200, 300, "nut", *corners)
    ]


def test_invalid_rows_are_findings_and_valid_rows_are_read(tmp_path):
    config = save_yaml(save_yolo(tmp_path))
    save_images(tmp_path / "images/train", [(stem, (50, 50), []) for stem in ("rows", "empty")])
    rows = ["class x y w h", "0 .5 .5 .2", "0 .5 .5 .2 .2 .9", "0 25 25 9 9", "-1 .5 .5 .2 .2"]
    write_file(tmp_path / "labels/train/rows.txt", "\n".join([*rows, "3 .5 .5 .2 .2"]))
    write_file(tmp_path / "images/train/damaged.jpg", "")
    for stem in ("orphan", "damaged"):
        write_file(tmp_path / f"labels/train/{stem}.txt", "0 .5 .5 .2 .2")
    dataset = load(config)
    assert extract_rows(dataset) == build_expected_rows()
    assert len(dataset.images.ids) == 8
    assert get_row_error_codes(dataset) == {
        f"rows.txt:{line}": "broken-row" for line in range(1, 6)
    } | {
        "rows.txt:6": "class-beyond-names",
        "orphan.txt:1": "label-without-image",
        "damaged.txt:1": "label-without-image",
    }
    report = compute(dataset, preset="detectron2/retinanet")
    assert get_findings_by_code(report, "error").keys() == set(
        get_row_error_codes(dataset).values()
    )


def test_yaml_values_are_neither_executed_nor_converted(tmp_path):
    marker = tmp_path / "ran"
    text = (
        "train: images/train\nnames: {0: no, 1: 007, 2: null}\n"
        f"download: open('{marker}', 'w')\n"
        f"extra: !!python/object/apply:builtins.open ['{marker}', w]\n"
    )
    dataset = load(write_file(save_yolo(tmp_path) / "data.yaml", text))
    assert dataset.category_names == ["no", "007", "null"]
    assert not marker.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: [", "not valid YAML"),
        ("MODEL:\n  MASK_ON: true", "--config"),
        ("train: images/train\nnames: [[a], b]", "not a list of classes"),
    ],
)
def test_invalid_yaml_raises_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        load(write_file(tmp_path / "data.yaml", text))


def test_a_long_file_name_keeps_its_line_number(cli, tmp_path):
    name = "roboflow_" + "0123456789" * 6
    (tmp_path / f"{name}.txt").write_text("0 .5 .5 .2 .2\n0 .5 .5 0 .2\n")
    assert "789.txt:2" in cli("check", ".", "--image-size", "640x480", code=1).stdout


def load_rows(root, rows, extra_yaml="", **options):
    """Load one 200×300 image with the label `rows`."""
    save_yolo(root, SAMPLES[1:2], transform=lambda _: "\n".join(rows))
    return load(save_yaml(root, extra_yaml=extra_yaml), **options)


@pytest.mark.parametrize(
    ("row", "shape", "keypoints"),
    [
        ("0 .5 .5 .2 .1 .45 .5 1 0 0 0", [2, 3], [0.45, 0.5, 1, 0, 0, 0]),
        ("0 .5 .5 .2 .1 .45 .5 -1 -1", [2, 2], [0.45, 0.5, 2, -1, -1, 0]),
    ],
)
def test_keypoints_are_kept_and_checked_against_kpt_shape(tmp_path, row, shape, keypoints):
    dataset = load_rows(tmp_path, [row, f"{row} .5"], f"kpt_shape: {shape}")
    assert {index: list(values) for index, values in dataset.keypoints.items()} == {0: keypoints}
    assert get_row_error_codes(dataset) == {"im1.txt:2": "broken-row"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0 .5 .5 .2 .1 .45 .5 2 .55 .5 2"], r"im1\.txt:1 .* keypoints .*kpt_shape: \[2, 3\]"),
        (["0 .5 .5 .2 .1 .45 .5 1 .55 .5 0"], r"im1\.txt:1 .* keypoints"),
        (["0 .5 .5 .2 .1 .91 1", "0 .3 .3 .2 .1 .8 7"], r"im1\.txt:1 .* score and a track id"),
        (["0 .5 .5 .2 .1 .91 12"], r"im1\.txt:1 has 12.* track id"),
        (["0 .5 .5 .2 .1 .7"], r"im1\.txt:1 .* angle of a rotated box"),
        # A rectangle in pixels: (60, 30), (120, 90), (90, 120), (30, 60).
        (["0 .1 .1 .5 .1 .5 .4 .1 .4", "0 .3 .1 .6 .3 .45 .4 .15 .2"], r"im1\.txt:2 is a rotated"),
        (["0 .1 .2 .2 .1 .6 .5 .5 .6"], r"im1\.txt:1 is a rotated box"),
    ],
)
def test_rows_that_only_resemble_polygons_raise(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        load_rows(tmp_path, rows)


@pytest.mark.parametrize(
    ("rows", "is_ambiguous"),
    [
        (["0 .1 .2 .3 .1 .9 .5 .5 .6"], True),
        (["0 .5 .5 .2 .1 .45 .5 .55 .5 .5 .52"] * 10, True),
        (["0 .1 .1 .5 .1 .5 .4 .1 .4"], False),
        (["0 .1 .2 .2 .1 .6 .5 .5 .6", "0 .5 .5 .2 .1 .9 1"], False),
    ],
)
def test_polygons_of_equal_length_give_a_warning(tmp_path, rows, is_ambiguous):
    report = compute(load_rows(tmp_path, rows), preset="torchvision/ssd300")
    assert ("ambiguous-polygons" in get_findings_by_code(report, "warning")) == is_ambiguous


@pytest.mark.parametrize(
    ("box_format", "row"),
    [
        ("xyxy-norm", "1 .1 .2 .6 .9"),
        ("xywh-norm", "1 .1 .2 .5 .7"),
        ("xyxy", "1 20 60 120 270"),
        ("xywh", "1 20 60 100 210"),
        ("cxcywh", "1 70 165 100 210"),
    ],
)
def test_box_format_reads_corners_and_pixels(tmp_path, box_format, row):
    dataset = load_rows(tmp_path, [row], box_format=box_format)
    assert extract_rows(dataset) == [("im1.jpg", 200, 300, "nut", 20, 60, 120, 270)]


def test_pixel_rows_require_box_format_and_polygons_reject_it(tmp_path):
    with pytest.raises(InputError, match=r"has 270, expected a normalized .*--box-format"):
        load_rows(tmp_path, ["1 20 60 120 270"])
    with pytest.raises(InputError, match="omit --box-format"):
        load_rows(tmp_path, ["1 .1 .5 .3 .2 .6 .9"], box_format="xyxy-norm")
