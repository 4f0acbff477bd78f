"""Every source of detections gives the same residuals, and a mismatched one names its cause."""

import contextlib
import copy
import io
import json

import numpy as np
import pandas as pd
import pytest
from label_sets import build_coco, generate_samples, save_voc, save_yaml, save_yolo, write_file
from pycocotools.coco import COCO
from residual_support import (
    CLASS_NAMES,
    LABELS,
    RESULTS,
    make_labels,
    make_results,
    transform_results,
)
from support import save_json

from deltastats import InputError, residuals


@pytest.fixture(scope="module")
def expected_mean():
    return pytest.approx(residuals(LABELS, RESULTS).mean, abs=1e-5)


def change_results(key, convert, results=RESULTS):
    return [result | {key: convert(result[key])} for result in results]


def save_yolo_results(directory, data, results):
    for image in data["images"]:
        size, lines = np.array([image["width"], image["height"]]), []
        for result in (r for r in results if r["image_id"] == image["id"]):
            corner, sides = np.reshape(result["bbox"], (2, 2)) / size
            row = [result["category_id"] - 1, *(corner + sides / 2), *sides, result["score"]]
            lines.append(" ".join(f"{value:.8g}" for value in row) + "\r\n")
        write_file(directory / image["file_name"].replace(".jpg", ".txt"), "".join(lines))
    return directory


@pytest.mark.parametrize("first_class", [0, 1])
@pytest.mark.parametrize("has_file_name", [False, True])
def test_ultralytics_results_are_read(first_class, has_file_name, expected_mean):
    data = copy.deepcopy(LABELS)
    for item in data["categories"] + data["annotations"]:
        item["category_id" if "bbox" in item else "id"] *= 10
    results = change_results("category_id", lambda value: value - 1 + first_class)
    results = change_results("image_id", "im.{}".format, results)
    if has_file_name:
        results = [result | {"file_name": f"{result['image_id']}.jpg"} for result in results]
    result = residuals(data, results)
    assert (result.mean, result.data.class_key) == (expected_mean, f"index from {first_class}")


def test_numeric_stems_that_are_also_ids_are_told_apart_by_overlap(expected_mean):
    data = copy.deepcopy(LABELS)
    for image in data["images"]:
        image["file_name"] = f"val/{41 - image['id']:06}.png"
    by_stem = residuals(data, change_results("image_id", lambda value: 41 - value))
    assert (by_stem.mean, by_stem.data.image_key) == (expected_mean, "file stem")
    assert residuals(data, RESULTS).data.image_key == "id"


def test_class_indices_that_are_also_ids_are_told_apart_by_overlap():
    results = [result for result in RESULTS if result["category_id"] > 1]
    shifted = change_results("category_id", lambda value: value - 1, results)
    assert residuals(LABELS, shifted).mean == residuals(LABELS, results).mean


def test_coco_ids_are_read_against_80_renumbered_classes(expected_mean):
    data = copy.deepcopy(LABELS)
    data["categories"] = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
    for annotation in data["annotations"]:
        annotation["category_id"] = {1: 1, 2: 12, 3: 80}[annotation["category_id"]]
    assert (
        residuals(data, change_results("category_id", {1: 1, 2: 13, 3: 90}.get)).mean
        == expected_mean
    )


def test_a_yolo_directory_is_read(tmp_path, expected_mean):
    save_yolo_results(tmp_path / "labels", LABELS, RESULTS)
    write_file(tmp_path / "labels/classes.txt", "\n".join(CLASS_NAMES))
    assert residuals(LABELS, tmp_path).mean == expected_mean


def test_yolo_and_voc_labels_are_read_and_another_split_is_named(tmp_path):
    samples = generate_samples(12)
    data = build_coco(samples)
    directory = save_yolo_results(tmp_path / "predict", data, make_results(data))
    save_yolo(tmp_path / "yolo", samples, images="images/val", labels="labels/val")
    save_yolo(tmp_path / "yolo", samples[:2])
    save_yaml(tmp_path / "yolo", extra_yaml="val: images/val\n")
    save_voc(tmp_path / "voc", samples)
    expected = pytest.approx(residuals(data, directory).std, abs=1e-5)
    assert residuals(tmp_path / "yolo", directory, split="val").std == expected
    assert residuals(tmp_path / "voc", directory).std == expected
    with pytest.raises(InputError, match=r"10 of its 12 images .* --split takes train, val"):
        residuals(tmp_path / "yolo", directory)


def test_data_frames_and_coco_objects_are_read(expected_mean):
    frame = pd.DataFrame(RESULTS)
    x, y, w, h = np.array(frame["bbox"].tolist()).T
    named = pd.DataFrame({"xmin": x, "ymin": y, "xmax": x + w, "ymax": y + h})
    named["confidence"] = frame["score"]
    named["class"] = np.take(CLASS_NAMES, frame["category_id"] - 1)
    named["filename"] = frame["image_id"].map(r"C:\val\im.{}.jpg".format)
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = LABELS | {"info": {}}
        coco.createIndex()
        loaded = coco.loadRes(copy.deepcopy(RESULTS))
    for source in (frame, named, loaded, change_results("bbox", np.float32)):
        assert residuals(LABELS, source).mean == expected_mean


def test_unusable_detections_are_counted_and_left_out(tmp_path, expected_mean):
    boxes = [[5, 5, 0, 9], [5, 5, np.nan, 9], [5, None, 9, 9], [np.inf, 5, 9, 9], [1e30, 5, 9, 9]]
    unusable = [RESULTS[0] | {"bbox": box} for box in boxes] + [RESULTS[0] | {"score": np.nan}]
    result = residuals(LABELS, save_json(tmp_path / "results.json", unusable + RESULTS))
    assert (result.mean, result.data.unusable_detections) == (expected_mean, 6)


@pytest.mark.parametrize(
    ("box_format", "transform"),
    [
        ("xyxy", lambda p, s, _: (p, p + s)),
        ("cxcywh", lambda p, s, _: (p + s / 2, s)),
        ("xywh-norm", lambda p, s, size: (p / size, s / size)),
    ],
)
def test_another_box_format_is_an_error_whose_advice_works(box_format, transform, expected_mean):
    results = transform_results(LABELS, RESULTS, transform)
    with pytest.raises(InputError, match=f"--detection-format .*{box_format}"):
        residuals(LABELS, results)
    assert residuals(LABELS, results, detection_format=box_format).mean == expected_mean


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (make_results(make_labels(seed=1)), "seem to belong to other images"),
        (change_results("image_id", lambda value: value + 39), "39 of its 40 images match no"),
        (change_results("category_id", lambda value: value + 100), "class ids that .* lacks: 10"),
        (change_results("category_id", {1: 2, 2: 1, 3: 3}.get), "id 1 is on 'nut', not 'bolt'"),
        (transform_results(LABELS, RESULTS, lambda p, s, _: (p[::-1], s[::-1])), "y before x"),
        (change_results("score", lambda value: 100 * value), r"confidence in \[0, 1\]"),
        (change_results("bbox", lambda box: box[:3]), r"length 4.*\[0\].bbox"),
        (change_results("bbox", lambda box: [9, 9, -9, 9]), "960 of its 960 detections have no"),
        ([RESULTS[0] | {"bbox": [0, 0, 2, 2]}], "no detection overlaps a label"),
        ([], "has no detections"),
        (LABELS, "is it the ground truth"),
        (pd.DataFrame(RESULTS).drop(columns="score"), "expected one column each"),
        (pd.DataFrame(RESULTS).assign(bbox="x"), "four coordinates in each row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mismatched_detections_are_an_error_with_the_cause(results, message):
    with pytest.raises(InputError, match=f"^detections: .*{message}"):
        residuals(LABELS, results)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0.5 0.5 0.1 0.1\n", "im.1.txt: has 5 numbers .* save_conf=True"),
        ("0 0.5 0.5 0.1 0.1 0.9\nbolt 1\n", "im.1.txt: expected rows of class"),
        ("0 320 240 64 48 0.9\n", "coordinates in pixels"),
        ("\n", "has no .txt file with rows"),
    ],
)
def test_an_invalid_yolo_file_is_an_error(text, message, tmp_path):
    write_file(tmp_path / "im.1.txt", text)
    with pytest.raises(InputError, match=message):
        residuals(LABELS, tmp_path)


def test_detections_are_read_from_standard_input(cli, tmp_path, expected_mean):
    save_json(tmp_path / "gt.json", LABELS)
    output = cli("residuals", "gt.json", "-", "--json", "-", stdin=json.dumps(RESULTS)).stdout
    assert json.loads(output)["mean"] == expected_mean


def test_normalized_detections_require_the_size_of_an_image_without_labels(tmp_path):
    data = LABELS | {"images": [*LABELS["images"], {"id": 99, "file_name": "empty.jpg"}]}
    write_file(save_yolo_results(tmp_path, LABELS, RESULTS) / "empty.txt", "0 .5 .5 .1 .1 1")
    with pytest.raises(InputError, match=r"image 'empty', whose size .* --image-size"):
        residuals(data, tmp_path)
    assert residuals(data, tmp_path, image_size=(200, 100)).unlabelled[0].bbox == [90, 45, 20, 10]


@pytest.mark.parametrize(
    ("box_format", "transform"),
    [("xyxy", lambda p, s, _: (p, p + s)), ("cxcywh", lambda p, s, _: (p + s / 2, s))],
)
def test_ground_truth_in_another_box_format_is_an_error(box_format, transform, expected_mean):
    data = LABELS | {"annotations": transform_results(LABELS, LABELS["annotations"], transform)}
    with pytest.raises(InputError, match=f"pass --box-format {box_format}"):
        residuals(data, RESULTS)
    assert residuals(data, RESULTS, box_format=box_format).mean == expected_mean
