"""The page's table of boxes with findings, and the crops of the worst."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import TORCHVISION_PRESET, make_coco, save_json

import deltastats
from deltastats import InputError
from deltastats.diagnostics.finding import Finding
from deltastats.matching.run import Run
from deltastats.recipe.tables import load_preset
from deltastats.render.content.findings import MAX_TABLE_ROWS, build_box_table, group_entries
from deltastats.render.html.crops import MAX_CROPS, extract_crops
from deltastats.report.build import collect_data_findings
from deltastats.stats.rows import list_boxes

PRESET = "mmdet/retinanet"
BOX = [400.0, 120, 60, 40]


def save_image(path, mode="RGB", fill="red", **options):
    """Save a black image in which BOX is filled. With `exif`, the pixels are stored rotated."""
    image, (x, y, w, h) = Image.new(mode, (640, 480)), map(int, BOX)
    image.paste(Image.new(mode, (w, h), fill), (x, y))
    path.parent.mkdir(exist_ok=True)
    if "exif" in options:
        image = image.transpose(Image.Transpose.ROTATE_90)
    image.save(path, **options)


def make_finding(boxes, code="code"):
    texts = dict.fromkeys(("message", "cause", "effect", "fix"), "")
    ids = {
        "annotation_ids": [box.annotation_id for box in boxes],
        "image_ids": [box.image_id for box in boxes],
    }
    return Finding(code=code, severity="error", count=len(boxes), boxes=boxes, **texts, **ids)


def crop_boxes(data, directory, annotation_indices=None, preset_name=PRESET):
    """Return the crops, skipped count and table of the findings, or of `annotation_indices`."""
    run = Run(deltastats.load(data, images=directory), load_preset(preset_name))
    if annotation_indices is None:
        findings = [f for f in collect_data_findings(run) if f.severity != "info"]
    else:
        findings = [make_finding(list_boxes(run.dataset, np.array(annotation_indices)))]
    return *extract_crops(findings, run, directory), build_box_table(group_entries(findings), None)


def assert_outline_matches_fill(crop):
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(crop.url.partition(",")[2]))))
    rows, columns = np.nonzero(pixels[..., 0] > 180)
    assert len(rows), "the crop does not contain the filled box"
    expected = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
    assert crop.outline == pytest.approx(expected, abs=3)


def test_the_outlines_are_of_the_box_and_of_its_best_anchor(tmp_path):
    save_image(tmp_path / "1.jpg")
    data = make_coco([BOX])
    (crop,), *_ = crop_boxes(data, tmp_path, [0])
    assert_outline_matches_fill(crop)
    box, anchor = np.array(crop.outline), np.array(crop.reference_outline)
    overlap = np.minimum(box[:2] + box[2:], anchor[:2] + anchor[2:]) - np.maximum(box, anchor)[:2]
    drawn_iou = overlap.prod() / (box[2:].prod() + anchor[2:].prod() - overlap.prod())
    (expected,) = deltastats.boxes(data, preset=PRESET)["best_iou"]
    assert [drawn_iou, float(crop.detail.split()[-1])] == pytest.approx([expected] * 2, abs=0.01)


def test_a_box_with_negative_sides_is_drawn_without_an_anchor(tmp_path):
    save_image(tmp_path / "1.jpg")
    (crop,), *_ = crop_boxes(make_coco([[460.0, 160, -60, -40], BOX]), tmp_path)
    assert_outline_matches_fill(crop)
    assert crop.reference_outline is None


@pytest.mark.parametrize("position", [(900, 9), (9000, 9), (9, -9000), (1e12, 1e12)])
def test_a_box_outside_the_image_is_inside_its_crop(position, tmp_path):
    save_image(tmp_path / "1.jpg")
    (crop,), *_ = crop_boxes(make_coco([[*position, 60, 200]]), tmp_path, [0])
    x, y, width, height = crop.outline
    assert min(x, y) > 0 and max(x + width, y + height) < crop.side_length
    assert crop.needs_marker == bool(crop.note) == (position != (900, 9))


def test_a_sixteen_bit_image_is_rescaled(tmp_path):
    save_image(tmp_path / "1.jpg", "I;16", 100, format="PNG")
    (crop,), *_ = crop_boxes(make_coco([BOX]), tmp_path, [0])
    assert_outline_matches_fill(crop)


@pytest.mark.parametrize("applies_exif", [True, False])
def test_exif_rotation_is_applied_only_if_the_data_loader_applies_it(applies_exif, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90° clockwise for display.
    save_image(tmp_path / "1.jpg", exif=exif)
    if applies_exif:
        data, preset_name = make_coco([BOX]), PRESET
    else:
        x, y, w, h = BOX
        data, preset_name = make_coco([[y, 640 - x - w, h, w]], size=(480, 640)), TORCHVISION_PRESET
    (crop,), *_ = crop_boxes(data, tmp_path, [0], preset_name)
    assert_outline_matches_fill(crop)


def test_no_file_outside_the_image_directory_is_opened(tmp_path):
    directory, outside_path = tmp_path / "images", tmp_path / "private/outside.jpg"
    save_image(outside_path)
    save_image(directory / "target.jpg")
    (directory / "link.jpg").symlink_to(outside_path)
    (directory / "linked").symlink_to(outside_path.parent)
    (directory / "inside.jpg").symlink_to("target.jpg")
    (directory / "text.jpg").write_text("no image")
    names = ["inside.jpg", "text.jpg", "link.jpg", "linked/outside.jpg", str(outside_path)]
    names.append("../private/outside.jpg")
    data = make_coco(*([BOX] for _ in names))
    for image, name in zip(data["images"], names, strict=True):
        image["file_name"] = name

    opened = []
    with pytest.MonkeyPatch.context() as patch:
        original = Image.open
        patch.setattr(Image, "open", lambda file, **k: opened.append(file) or original(file, **k))
        crops, skipped_count, _ = crop_boxes(data, directory, range(len(names)))
    assert [crop.image_name for crop in crops] == ["inside.jpg"]
    assert skipped_count == len(names) - 1
    paths = [Path(file.name if isinstance(file, io.IOBase) else file) for file in opened]
    assert paths and all(path.resolve().parent == directory.resolve() for path in paths)


def test_crops_are_ordered_by_severity_and_then_by_best_iou(tmp_path):
    save_image(tmp_path / "1.jpg")
    past_edge = [[600.0, 9, 80, 40], [638.0, 200, 80, 40]]
    data = make_coco([*past_edge, BOX, BOX, [1e12, 9, 9, 9], [None, 9, 9, 9]])
    crops, _, table = crop_boxes(data, tmp_path)
    assert [crop.annotation_id for crop in crops] == ["5", "2", "4", "1"]
    assert {row[table.header.index("annotation")] for row in table.rows} == {
        "1",
        "2",
        "4",
        "5",
        "6",
    }


def test_the_crops_and_the_table_are_bounded(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, (480, 640, 3), np.uint8) * 255
    Image.fromarray(noise).save(tmp_path / "1.jpg", format="BMP")
    data = make_coco([[200.0 + n / 100, 150, 140, 140] for n in range(3000)])
    crops, _, table = crop_boxes(data, tmp_path, range(3000))
    assert len(crops) == MAX_CROPS
    assert sum(len(crop.url) for crop in crops) < 1_200_000
    assert len(table.rows) == MAX_TABLE_ROWS
    assert "1,000 of 3,000 rows; --boxes" in table.note


def test_a_short_finding_keeps_its_rows_beside_a_long_one():
    boxes = list_boxes(deltastats.load(make_coco([BOX])), np.array([0]))
    findings = [make_finding(boxes * 2000, "long"), make_finding(boxes * 7, "short")]
    codes = [row[1] for row in build_box_table(group_entries(findings), None).rows]
    assert (codes.count("long"), codes.count("short")) == (MAX_TABLE_ROWS - 7, 7)


def test_the_command_and_the_api_show_the_same_crops(cli, tmp_path):
    save_image(tmp_path / "images/1.jpg")
    path = save_json(tmp_path / "gt.json", make_coco([BOX, BOX]))
    options = ("--preset", PRESET, "--images", "images", "--json", "r.json", "--html", "-")
    page = cli("compute", path, *options).stdout
    assert len(re.findall('<rect class="(?:box|anchor)"', page)) == 2
    stored = deltastats.Report.load("r.json")
    assert stored.to_html(deltastats.load(path, images="images")) == page
    with pytest.raises(InputError, match="the report was measured on"):
        stored.to_html(deltastats.load(make_coco([BOX]), images="images"))
