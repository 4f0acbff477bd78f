"""COCO files as exporters save them give the clean file's result, or an error with the cause."""

import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask
from strategies import coco_datasets
from support import (
    EXAMPLE_PATH,
    TORCHVISION_PRESET,
    get_findings_by_code,
    get_shared_path,
    get_stage_moments,
    make_coco,
    save_json,
    take_first_images,
)

from deltastats import InputError, Report, compute
from deltastats.recipe.tables import list_preset_names

CLEAN = take_first_images(json.loads(EXAMPLE_PATH.read_text()), 12)
TEXT = json.dumps(CLEAN)


def measure_moments(source, **options):
    return get_stage_moments(compute(source, preset="detectron2/retinanet", **options))


def transform_coco(annotation=lambda a: a, image=lambda i: i, **top):
    return (
        CLEAN
        | {"annotations": list(map(annotation, CLEAN["annotations"]))}
        | {"images": list(map(image, CLEAN["images"]))}
        | top
    )


def transform_ids(map_image_id, map_reference):
    return transform_coco(
        lambda a: a | {"image_id": map_reference(a["image_id"])},
        lambda i: i | {"id": map_image_id(i["id"])},
    )


def remove_keys(*keys):
    return lambda entry: {key: value for key, value in entry.items() if key not in keys}


def transform_boxes(convert):
    sizes = {image["id"]: [image["width"], image["height"]] * 2 for image in CLEAN["images"]}
    return transform_coco(
        lambda a: a | {"bbox": list(convert(*a["bbox"], np.array(sizes[a["image_id"]])))}
    )


EQUIVALENT_DATA = {
    "string ids": transform_ids(int, str),
    "float ids": transform_ids(float, lambda n: f"{n}.0"),
    "padded ids": transform_ids(lambda n: f"{n:06}", int),
    "text ids": transform_ids(lambda n: f"img-{n}", lambda n: f"img-{n}"),
    "huge ids": transform_ids(lambda n: 10**30 + n, lambda n: str(10**30 + n)),
    "numbers as strings": transform_coco(
        lambda a: (
            a
            | {"bbox": list(map(str, a["bbox"])), "area": "12", "iscrowd": "0", "category_id": "1"}
        ),
        lambda i: i | {"width": str(i["width"]), "height": float(i["height"])},
    ),
    "bbox as text": transform_coco(lambda a: a | {"bbox": str(a["bbox"])}),
    "booleans and nulls": transform_coco(
        lambda a: a | {"iscrowd": False, "ignore": "false", "area": None, "segmentation": None}
    ),
    "bare minimum": transform_coco(
        remove_keys("id", "area", "iscrowd"), remove_keys("file_name"), categories=None
    ),
    "repeated ids": transform_coco(lambda a: a | {"id": 1}),
    "repeated images": transform_coco(images=CLEAN["images"] * 2),
    "NaN elsewhere": transform_coco(
        lambda a: a | {"area": math.nan, "score": -math.inf}, info='a "NaN\\'
    ),
}
EQUIVALENT_FILES = {
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 BE": TEXT.encode("utf-16-be"),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "CRLF": json.dumps(CLEAN, indent=2).replace("\n", "\r\n").encode(),
} | {name: json.dumps(data).encode() for name, data in EQUIVALENT_DATA.items()}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_file_gives_the_clean_result(name, tmp_path):
    (tmp_path / "gt").write_bytes(EQUIVALENT_FILES[name])
    assert measure_moments(tmp_path / "gt") == measure_moments(CLEAN)


def test_standard_input(cli):
    report = Report.from_json(
        cli("compute", "-", "--json", "-", stdin=EQUIVALENT_FILES["gzip"]).stdout
    )
    assert get_stage_moments(report) == get_stage_moments(compute(CLEAN))


def test_numpy_values_in_a_dict():
    data = transform_coco(
        lambda a: a | {"bbox": np.array(a["bbox"]), "image_id": np.int64(a["image_id"])}
    )
    assert measure_moments(data) == measure_moments(CLEAN)


def test_nan_inside_a_name_stays_text(tmp_path):
    name = 'say \\"NaN", -Infinity'
    data = make_coco([[1.0, 1, 50, 50], [math.nan, 1, math.inf, 1]], names=[name])
    report = compute(save_json(tmp_path / "gt.json", data))
    assert report.stages[0].groups["category"][0].name == name
    assert get_findings_by_code(report)["non-finite-box"].annotation_ids == [2]


@pytest.mark.parametrize(
    ("box_format", "convert"),
    [
        ("xyxy", lambda x, y, w, h, _: [x, y, x + w, y + h]),
        ("xywh-norm", lambda x, y, w, h, size: [x, y, w, h] / size),
        ("cxcywh-norm", lambda x, y, w, h, size: [x + w / 2, y + h / 2, w, h] / size),
    ],
)
def test_box_formats(box_format, convert):
    assert measure_moments(transform_boxes(convert), box_format=box_format) == measure_moments(
        CLEAN
    )


def test_an_empty_bbox_comes_from_the_segmentation():
    pixels = np.zeros((480, 640), np.uint8, order="F")
    pixels[20:70, 10:50] = 1
    runs = [10 * 480 + 20, *[50, 430] * 39, 50, 410 + 590 * 480]
    expected = measure_moments(make_coco([[10.0, 20, 40, 50]]))
    for empty, segmentation in (
        ([], [[10, 20, 50, 20, 30, 40], [12, 60, 20, 70, 15, 65]]),
        (None, [10, 20, 50, 20, 30, 70]),
        ([], mask.encode(pixels)),
        ("", {"size": [480, 640], "counts": runs}),
    ):
        data = make_coco([empty])
        data["annotations"][0]["segmentation"] = segmentation
        assert measure_moments(data) == expected


@given(
    st.lists(
        st.lists(st.integers(0, 300).map(lambda n: [1.5] * n), max_size=3), min_size=1, max_size=6
    )
)
def test_detectron2_drops_boxes_with_no_usable_polygon(segmentations):
    data = make_coco([[9.0 * n, 9, 50, 50] for n in range(len(segmentations))])
    for annotation, polygons in zip(data["annotations"], segmentations, strict=True):
        annotation["segmentation"] = polygons
    kept_count = sum(
        not polygons or any(len(p) >= 6 and len(p) % 2 == 0 for p in polygons)
        for polygons in segmentations
    )
    assert compute(data, preset="detectron2/retinanet", augment=False).data.used_boxes == kept_count


def test_sizes_from_an_option_or_from_headers(tmp_path):
    data = make_coco([[9.0, 9, 50, 50]], [[5.0, 9, 20, 70]], size=(120, 90))
    expected = measure_moments(data)
    data["images"] = [
        {"id": 1, "file_name": "C:\\old\\1.png"},
        {"id": 2, "file_name": "../2.jpg", "width": 0},
    ]
    Image.new("L", (120, 90)).save(tmp_path / "1.png")
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (90, 120)).save(tmp_path / "2.jpg", exif=exif)
    assert (
        measure_moments(data, images=tmp_path)
        == measure_moments(data, image_size=(120, 90))
        == expected
    )
    (tmp_path / "elsewhere").mkdir()
    with pytest.raises(InputError, match="is not in"):
        measure_moments(data, images=tmp_path / "elsewhere")


INVALID_FILES = {
    "is empty": b" \n",
    "--image-size": transform_coco(image=remove_keys("width")),
    "--box-format": transform_boxes(lambda x, y, w, h, size: [x, y, w, h] / size),
    "rotated": transform_boxes(lambda *box: [*box[:4], 0.3]),
    "two different images": transform_coco(image=lambda i: i | {"id": 1}),
    "--proposals": [{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 1}],
    "captions": transform_coco(lambda a: {"image_id": a["image_id"], "caption": "a cat"}),
    "no annotations": transform_coco(annotations=[]),
    "VOC": b"<annotation><size/></annotation>",
    "YOLO": b"0 0.5 0.5 0.25 0.25\n",
    "text before its JSON": b"// exported today\n" + TEXT.encode(),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "cut off after byte 900": TEXT[:900].encode(),
    "line 2, column": b'{"images": [],\n "annotations": [}]}',
    "damaged gzip": gzip.compress(TEXT.encode())[:200],
    "save it as UTF-8": TEXT.replace("car", "café").encode("cp1252"),
    "nested": b'{"info":' + b"[" * 200_000 + b"]" * 200_000 + b"}",
    "200 times its compressed size": gzip.compress(b" " * 2**24) * 40,
    "limit of 100,000": make_coco([[1, 1, 9, 9]] * 100_001),
    "limit of 1,000,000": make_coco([[1, 1, 9, 9]], size=(10**7, 9)),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_gives_a_one_line_error(cause, cli, tmp_path):
    content = INVALID_FILES[cause]
    (tmp_path / "gt.json").write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    (line,) = cli("compute", "gt.json", code=2).stderr.splitlines()
    assert line.startswith("error: gt.json: ")
    assert cause in line


def test_anchor_count_limit():
    with pytest.raises(InputError, match="anchors, over the limit"):
        compute(CLEAN, preset=TORCHVISION_PRESET, input_size=(90_000, 90_000))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("taco_unofficial", {"non-finite-box": 15, "outside-image": 8}),
        ("citypersons_val", {"ignore-box": 2638, "absent-key": None}),
        ("roboflow_rbc", {"duplicate-box": 1}),
        ("oil_tanks", {"absent-key": None}),
        ("via_export", {"mismatched-id": 49, "label-out-of-range": None}),
        *((name, {}) for name in ("lvis_val_100", "visdrone_50")),
        *((name, {}) for name in ("publaynet_samples", "voc2007_test", "neu_60", "raccoon_60")),
    ],
)
def test_public_exports(name, expected):
    """A count of None is any count."""
    report = compute(
        get_shared_path(f"data/exports/{name}.json"), preset="mmdet/ssd300", image_size=(512, 512)
    )
    counts = {code: finding.count for code, finding in get_findings_by_code(report).items()}
    assert all(counts[code] == (count or counts[code]) for code, count in expected.items())
    assert set(get_findings_by_code(report, "error")) <= set(expected)
    assert all(report.stages[0].std)


def assert_report_or_input_error(source, preset):
    try:
        report = compute(source, preset=preset)
    except InputError:
        return
    assert Report.from_json(report.to_json()) == report  # NaN equals nothing
    assert "nan" not in str(report).split()


@settings(max_examples=150)
@given(coco_datasets(), st.sampled_from(list_preset_names()))
def test_tiny_and_overlapping_boxes_give_bounded_statistics(data, preset):
    for stage in compute(data, preset=preset).stages:
        assert not stage.images or max(stage.std) < (1 if stage.source == "estimated" else 99)


arbitrary_json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4)
    | st.sampled_from([1e-30, 1e-4, 1e15, 1e38, -1e38, 10**400, 999_999, "1e999", 1, 0]),
    lambda inner: st.lists(inner, max_size=5)
    | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
    max_leaves=6,
)  # fmt: skip


@settings(max_examples=300)
@given(st.data(), st.sampled_from(list_preset_names()))
def test_corrupt_values_give_a_report_or_input_error(tmp_path_factory, data, preset):
    damaged = make_coco([[10.0, 10, 50, 60], [300, 200, 9, 9]], [[], [5, 5, 300, 200]])
    damaged["annotations"][2]["segmentation"] = {"size": [4, 4], "counts": "52203"}
    for _ in range(data.draw(st.integers(1, 4))):
        parent, key = damaged, data.draw(st.sampled_from([*damaged, "annotations", "annotations"]))
        while (
            isinstance(child := parent[key], list | dict)
            and child
            and data.draw(st.integers(0, 9)) < 9
        ):
            keys = (
                [*child, *["bbox"] * 3 * ("bbox" in child)]
                if isinstance(child, dict)
                else range(len(child))
            )
            parent, key = child, data.draw(st.sampled_from(keys))
        parent[key] = data.draw(arbitrary_json_values)
    assert_report_or_input_error(
        save_json(tmp_path_factory.getbasetemp() / "damaged.json", damaged), preset
    )


@settings(max_examples=150)
@given(
    st.integers(0, len(TEXT)),
    st.integers(0, 30),
    st.binary(max_size=3) | st.sampled_from([b"NaN", b"e9"]),
)
def test_corrupt_bytes_give_a_report_or_input_error(tmp_path_factory, start, length, patch):
    path, content = tmp_path_factory.getbasetemp() / "damaged.json", TEXT.encode()
    path.write_bytes(content[:start] + patch + content[start + length :])
    assert_report_or_input_error(path, "detectron2/retinanet")
