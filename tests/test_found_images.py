"""Image files that a reader finds are checked without --images."""

import pytest
from annotation_support import DETECTRON2, get_annotation_errors
from label_sets import (
    SAMPLES,
    build_coco,
    format_csv,
    save_images,
    save_voc,
    save_yolo,
    write_file,
)
from PIL import Image
from support import TORCHVISION_PRESET, save_json

from deltastats import fix

FIRST_STEM, FIRST_SIZE, _ = SAMPLES[0]


def save_source(label_format, root):
    """Write labels and images in `label_format`. Return the source and the first image's path."""
    subdirectory = {"voc": "JPEGImages", "yolo": "images/train", "csv": "", "coco": "train"}
    save_images(directory := root / subdirectory[label_format])
    if label_format == "voc":
        save_voc(root)
    elif label_format == "yolo":
        save_yolo(root)
    elif label_format == "coco":
        save_json(directory / "_annotations.coco.json", build_coco())
    else:
        write_file(root := root / "labels.csv", format_csv())
    return root, directory / f"{FIRST_STEM}.jpg"


@pytest.mark.parametrize("label_format", ["voc", "yolo", "csv", "coco"])
def test_truncated_image_is_an_error_and_fix_drops_it(label_format, tmp_path):
    source, image_path = save_source(label_format, tmp_path)
    assert not get_annotation_errors(source)
    image_path.write_bytes(image_path.read_bytes()[:-100])
    errors = get_annotation_errors(source)
    assert {code: f.file_names for code, f in errors.items()} == {
        "unreadable-image": [image_path.name]
    }
    assert image_path.name.encode() not in fix(source, max_fraction=0.5, augment=False).content


@pytest.mark.parametrize("label_format", ["csv", "coco"])
def test_image_that_is_absent_among_found_ones_is_missing(label_format, tmp_path):
    source, image_path = save_source(label_format, tmp_path)
    image_path.unlink()
    assert get_annotation_errors(source)["missing-image"].file_names == [image_path.name]


@pytest.mark.parametrize(
    ("preset", "codes"), [(TORCHVISION_PRESET, {"wrong-size"}), (DETECTRON2, set())]
)
def test_check_and_fix_agree_on_exif_rotated_yolo_images(preset, codes, tmp_path):
    source, image_path = save_source("yolo", tmp_path)
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", FIRST_SIZE[::-1]).save(image_path, exif=exif)
    assert set(get_annotation_errors(source, preset)) == codes
    findings = fix(source, preset=preset, augment=False).check.report.findings
    assert {finding.code for finding in findings if finding.severity == "error"} == codes


def test_csv_name_that_leads_out_is_not_opened(tmp_path):
    write_file(tmp_path / "private.jpg", "no image")
    text = format_csv().replace(f"{FIRST_STEM}.jpg", "../private.jpg")
    write_file(path := tmp_path / "labels/labels.csv", text)
    assert not get_annotation_errors(path)
