"""Pascal VOC XML files and split lists."""

import re

import pytest
from label_sets import (
    SAMPLES,
    build_expected_rows,
    extract_rows,
    format_voc,
    format_voc_object,
    get_row_error_codes,
    save_images,
    save_voc,
    write_file,
)
from support import TORCHVISION_PRESET, get_findings_by_code

from deltastats import InputError, compute, load
from deltastats.api.measure import open_run

PART = format_voc_object("hand", 1, 1, 9, 9).replace("object>", "part>")
SYNTAX_VARIANTS = {
    "as it is": str,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "one line": lambda text: text.replace("\n", ""),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Latin-1": lambda text: f'<?xml version="1.0" encoding="ISO-8859-1"?><!--é-->{text}'.encode(
        "latin-1"
    ),
    "capital tags": lambda text: re.sub("<[^>]*>", lambda tag: tag[0].upper(), text),
    "capital corners": lambda text: text.replace("xmin", "Xmin"),
    "namespace": lambda text: text.replace("<annotation>", '<annotation xmlns="urn:voc">'),
    "padded": lambda text: re.sub(r">(\w+)<", r">\n  \1\n<", text),
    "decimals": lambda text: re.sub(r">(\d+)<", r">\1.0<", text),
    "decimal commas": lambda text: re.sub(r"(\d+)</([xy])", r"\1,0</\2", text),
    "parts": lambda text: text.replace("<object>", f"<object>{PART}"),
    "comment": lambda text: text.replace(
        "<size>", f"<!--{format_voc_object('x', 1, 1, 5, 5)}--><size>"
    ),
}


@pytest.mark.parametrize("variant", SYNTAX_VARIANTS)
def test_syntax_variants_give_the_same_boxes(tmp_path, variant):
    dataset = load(save_voc(tmp_path, transform=SYNTAX_VARIANTS[variant]))
    assert extract_rows(dataset) == build_expected_rows()
    assert len(set(dataset.annotations.ids)) == 18
    assert not dataset.annotations.difficult_mask.any()


@pytest.mark.parametrize(
    ("variant", "lines"),
    [("CRLF", "3 4 5"), ("UTF-16", "3 4 5"), ("comment", "4 5 6"), ("one line", "1 1#2 1#3")],
)
def test_annotation_id_is_file_and_line(tmp_path, variant, lines):
    dataset = load(save_voc(tmp_path, SAMPLES[:1], SYNTAX_VARIANTS[variant]))
    assert dataset.annotations.ids == [f"im0.xml:{line}" for line in lines.split()]


def test_split_lists_select_files(tmp_path):
    lists = {"train": ["im1", "im0"], "val": ["im2.jpg"], "nut_val": ["im3  1", "im4 -1"]}
    root = save_voc(tmp_path / "VOC2007", **lists)
    for source in (tmp_path, root, root / "Annotations"):
        assert load(source).images.ids == ["im1", "im0"]
    assert load(root, split="val").images.ids == ["im2"]
    assert load(root / "ImageSets/Main/val.txt").images.ids == ["im2"]
    assert load(root, split="nut_val").images.ids == ["im3", "im4"]
    assert len(load(root, split="all").images.ids) == 6
    with pytest.raises(
        InputError, match="no test split; pass --split with one of: train, val, all"
    ):
        load(root, split="test")
    save_voc(tmp_path / "VOC2012", trainval=["im5"], test=["im4"])
    assert load(tmp_path / "VOC2012").images.ids == ["im5"]
    with pytest.raises(InputError, match="one or more of: VOC2007 VOC2012"):
        load(tmp_path)


def test_split_directories_select_files(tmp_path):
    for split, (stem, size, rows) in zip(("train", "valid"), SAMPLES, strict=False):
        write_file(tmp_path / split / f"{stem}.XML", format_voc(size, rows))
    assert extract_rows(load(tmp_path)) == build_expected_rows(SAMPLES[:1])
    assert extract_rows(load(tmp_path, split="val")) == build_expected_rows(SAMPLES[1:2])


def test_invalid_rows_are_findings_and_valid_rows_are_read(tmp_path):
    root = save_voc(tmp_path, train=[f"im{n}" for n in range(6)] + ["rows", "cut", "gone", "bare"])
    rows = [("nut", 1, "n/a", 9, 9), ("", 1, 1, 9, 9), ("nut", 1, 1, "", 9)]
    text = format_voc((99, 99), rows).replace("</annot", "<object><name>a</name></object></annot")
    write_file(root / "Annotations/rows.xml", text)
    write_file(root / "Annotations/cut.xml", format_voc((99, 99), rows)[:90])
    write_file(root / "Annotations/bare.xml", format_voc((0, 0), [("nut", 1, 1, 9, 9)]))
    dataset = load(root)
    assert extract_rows(dataset) == build_expected_rows()
    assert get_row_error_codes(dataset) == {
        f"rows.xml:{line}": "broken-row" for line in (3, 4, 5, 6)
    } | {
        "cut.xml:3": "broken-label-file",
        "gone.xml:1": "broken-label-file",
        "bare.xml:3": "label-without-size",
    }
    errors = get_findings_by_code(compute(dataset, preset="detectron2/retinanet"), "error")
    assert errors.keys() == {"broken-row", "broken-label-file", "label-without-size"}
    assert "rows.xml:3 has 'n/a' as its ymin." in errors["broken-row"].cause


def test_labels_without_images_are_a_finding_only_beside_other_images(tmp_path):
    root = save_voc(tmp_path)
    save_images(root / "SegmentationClass", SAMPLES[:1])
    (root / "JPEGImages").mkdir()
    assert not load(root).row_errors
    save_images(root / "JPEGImages", SAMPLES[1:])
    assert get_row_error_codes(load(root)) == {
        f"im0.xml:{n}": "label-without-image" for n in (3, 4, 5)
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_entities_are_never_expanded(tmp_path, encoding):
    secret = write_file(tmp_path / "secret", "nut")
    for stem, value in (("inner", '"nut"'), ("outer", f'SYSTEM "{secret.as_uri()}"')):
        text = f"<!DOCTYPE a [<!ENTITY e {value}>]>" + format_voc((99, 99), [("&e;", 1, 1, 9, 9)])
        write_file(tmp_path / f"Annotations/{stem}.xml", text.encode(encoding))
    dataset = load(save_voc(tmp_path))
    assert extract_rows(dataset) == build_expected_rows()
    assert ["entities" in error.reason for error in dataset.row_errors.values()] == [True, True]


def test_zero_size_is_read_from_the_image_and_reported_for_loaders(tmp_path):
    root = save_voc(tmp_path, transform=lambda text: re.sub(r"(width|height)>\d+", r"\1>0", text))
    with pytest.raises(InputError, match="--images DIR, or --image-size"):
        load(root)
    save_images(root / "JPEGImages")
    assert extract_rows(dataset := load(root)) == build_expected_rows()
    assert (
        get_findings_by_code(compute(dataset, preset="mmdet/retinanet"), "error")[
            "voc-unloadable"
        ].count
        == 18
    )
    assert not get_findings_by_code(compute(dataset, preset="torchvision/retinanet"), "error")


# tests/frameworks/test_voc_loaders.py tests the real data loaders against the same rules.
@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        (TORCHVISION_PRESET, [[10.5, 20, 60.75, 90], [30, 30, 80, 80]]),
        ("detectron2/faster-rcnn", [[9.5, 19, 60.75, 90], [29, 29, 80, 80], [4, 4, 5, 50]]),
        ("mmdet/faster-rcnn", [[9, 19, 59, 89]]),
        ("original/faster-rcnn", [[9, 19, 59, 89], [4, 4, 4, 49]]),
    ],
)
def test_recipe_applies_its_loaders_shift_and_difficult_rule(tmp_path, preset, expected):
    rows = [("nut", 10.5, 20, 60.75, 90), ("nut", 30, 30, 80, 80, 1), ("nut", 5, 5, 5, 50)]
    dataset = load(save_voc(tmp_path, [("im", (99, 99), rows)]))
    # The first recipe's shift must not carry over.
    run = open_run(dataset, preset="mmdet/retinanet").with_recipe(
        open_run(dataset, preset=preset).recipe
    )
    assert run.training_set.corners.T.tolist() == expected
    assert dataset.annotations.xywh[0].tolist() == [10.5, 30, 5]


def add_to_objects(xml):
    return lambda text: text.replace("<bndbox>", f"{xml}<bndbox>")


@pytest.mark.parametrize("extra_xml", ["", "<note>nonstandard</note>"])
def test_flags_are_indexed_across_files(tmp_path, extra_xml):
    easy, difficult = ("nut", 1, 1, 9, 9), ("nut", 1, 1, 9, 9, 1)
    samples = [("a", (99, 99), [easy, easy]), ("b", (99, 99), [easy, difficult])]
    flags = "<difficult>1</difficult><truncated>1</truncated><occluded>1</occluded>"

    def transform(text):
        return add_to_objects(extra_xml)(text.replace("<difficult>1</difficult>", flags))

    annotations = load(save_voc(tmp_path, samples, transform)).annotations
    for mask in (annotations.difficult_mask, annotations.truncated_mask, annotations.occluded_mask):
        assert mask.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("xml", "unread_fields"),
    [
        ("<pose>Unspecified</pose>", {}),
        ("<pose>Left</pose>", {"pose": 3}),
        (f"{PART}<pose>Left</pose><note/>", {"part": 3, "pose": 3}),
        ("<polygon>1,1 2,2 3,1</polygon>", {"polygon": 3}),
    ],
)
def test_unread_tags_are_counted(tmp_path, xml, unread_fields):
    dataset = load(save_voc(tmp_path, SAMPLES[:1], add_to_objects(xml)))
    assert dataset.source_infos[0].unread_fields == unread_fields


def test_polygon_is_kept_in_normalized_coordinates(tmp_path):
    xml = "<polygon><x1>20</x1><y1>30</y1><x2>100</x2><y2>30</y2><x3>50</x3><y3>150</y3></polygon>"
    dataset = load(save_voc(tmp_path, SAMPLES[1:2], add_to_objects(xml)))
    assert list(dataset.polygons[0]) == [0.1, 0.1, 0.5, 0.1, 0.25, 0.5]
    assert not dataset.source_infos[0].unread_fields


def test_rotated_boxes_are_named(tmp_path):
    save_voc(tmp_path, transform=lambda text: text.replace("bndbox", "robndbox"))
    with pytest.raises(InputError, match=r"im0\.xml:3 is a rotated box"):
        load(tmp_path)
    attribute = "<attribute><name>rotation</name><value>{}</value></attribute>"
    for angle, expected in ((45, True), (0.0, False)):
        xml = f"<attributes>{attribute.format(angle)}</attributes>"
        report = compute(
            save_voc(tmp_path, transform=add_to_objects(xml)), preset=TORCHVISION_PRESET
        )
        assert ("ignored-rotation" in get_findings_by_code(report, "warning")) == expected


def test_integer_class_names_are_the_category_ids(tmp_path):
    rows = [(name, 1, 1, 9, 9) for name in ("10", "2", "0")]
    categories = load(save_voc(tmp_path, [("im", (99, 99), rows)])).categories
    assert [(category.id, category.name) for category in categories] == [
        (0, "0"),
        (2, "2"),
        (10, "10"),
    ]


def save_named_voc(root, stated_names):
    for stem, name in stated_names.items():
        text = format_voc(*SAMPLES[0][1:]).replace("<size>", f"<filename>{name}</filename><size>")
        write_file(root / f"Annotations/{stem}.xml", text)
    return root


def test_image_without_a_file_has_its_stated_name_unless_that_is_repeated(tmp_path):
    stated_names = {
        "a_1": "C:\\IMG_1.png",
        "b.jpg": "b.jpg",
        "c": "old.png",
        "d": "old.png",
        "e": "x",
    }
    images = load(save_named_voc(tmp_path, stated_names)).images
    assert images.names == ["IMG_1.png", "b.jpg", "c.png", "d.png", "x.jpg"]
    assert images.ids == list(stated_names)


def test_existing_image_file_takes_precedence_over_the_stated_name(tmp_path):
    save_named_voc(tmp_path, {"im0": "stale.png", "label_1": "im3.jpg"})
    image_directory = save_images(tmp_path / "JPEGImages", SAMPLES[::3])
    dataset = load(tmp_path)
    assert dataset.images.paths == [str(image_directory / name) for name in ("im0.jpg", "im3.jpg")]
    assert dataset.images.names == ["im0.jpg", "im3.jpg"]
    # MMDetection would open label_1.jpg.
    assert (
        get_findings_by_code(compute(dataset, preset="mmdet/retinanet"), "error")[
            "voc-unloadable"
        ].count
        == 3
    )
