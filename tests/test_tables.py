"""The per-box and per-match tables agree with the report."""

import copy
import csv
import io
import math

import dense
import numpy as np
import pytest
from support import (
    EXAMPLE_PATH,
    TORCHVISION_PRESET,
    make_coco,
    make_proposals,
    save_json,
    save_npz,
    take_first_images,
)

import deltastats
from deltastats.recipe.tables import list_preset_names

ANCHOR_PRESETS = [name for name in list_preset_names() if deltastats.Recipe.preset(name).anchors]
REFERENCE, ANCHOR = ([f"{a}_{c}" for c in ("x1", "y1", "x2", "y2")] for a in ("ref", "anchor"))
DELTAS = ["dx", "dy", "dw", "dh"]


@pytest.fixture(scope="module")
def data():
    return deltastats.load(EXAMPLE_PATH)


def get_corners(boxes):
    return np.stack([boxes.x, boxes.y, boxes.x + boxes.w, boxes.y + boxes.h], axis=1)


def assert_rows_match_stage(rows, stage):
    mean = np.average(rows[DELTAS], axis=0, weights=rows.weight)
    variance = np.average((rows[DELTAS] - mean) ** 2, axis=0, weights=rows.weight)
    assert len(rows) / (rows["pass"].max() + 1) == pytest.approx(stage.positives, abs=0.5)
    assert rows.weight.sum() == pytest.approx(stage.sampled)
    assert mean == pytest.approx(stage.mean, abs=1e-9)
    assert np.sqrt(variance) == pytest.approx(stage.std, abs=1e-9)
    forced = rows.weight[rows.kind == "forced"].sum() / stage.sampled
    assert forced == pytest.approx(stage.forced_share, abs=1e-6)


@pytest.mark.parametrize("preset", ANCHOR_PRESETS)
def test_boxes_agree_with_the_report(preset, data):
    boxes = deltastats.boxes(data, preset=preset)
    stage = deltastats.compute(data, preset=preset, augment=False).stages[0]
    trained = boxes[boxes.status != "dropped"]
    assert (len(trained), boxes.positives.sum()) == (stage.coverage.boxes, stage.positives)
    for status in ("threshold", "forced", "unmatched"):
        fraction = (trained.status == status).mean()
        assert fraction == pytest.approx(getattr(stage.coverage, status), abs=1e-9)
    log_size = np.log(trained.input_w * trained.input_h).mean() / 2
    assert log_size == pytest.approx(stage.coverage.log_size, abs=1e-5)
    by_level = [group.coverage.boxes for group in stage.groups["level"] if group.coverage]
    assert trained.level.fillna(0).value_counts().sort_index().tolist() == by_level


@pytest.mark.parametrize("preset", ANCHOR_PRESETS)
def test_the_best_anchor_is_in_original_pixels(preset, data):
    boxes = deltastats.boxes(data, preset=preset).dropna(subset="level")
    ious = dense.compute_iou_matrix(get_corners(boxes), boxes[ANCHOR].to_numpy()).diagonal()
    # py-faster-rcnn truncates coordinates to integers.
    tolerance = 0.05 if preset == "original/faster-rcnn" else 1e-3
    assert np.quantile(np.abs(ious - boxes.best_iou), 0.9) < tolerance


@pytest.mark.parametrize("preset", ANCHOR_PRESETS)
def test_matches_agree_with_the_report(preset, example):
    data = deltastats.load(take_first_images(example, 30))
    stage = deltastats.compute(data, preset=preset).stages[0]
    assert_rows_match_stage(deltastats.matches(data, preset=preset), stage)


@pytest.mark.parametrize("preset", ["detectron2/retinanet", TORCHVISION_PRESET, "mmdet/retinanet"])
def test_a_reference_box_encodes_to_its_deltas_in_original_pixels(preset, data):
    flips = {"augment.flip": 0.3, "augment.vertical_flip": 0.3}
    rows = deltastats.matches(data, preset=preset, overrides=flips)
    gt_rows = deltastats.boxes(data).set_index("annotation_id").loc[rows.annotation_id]
    deltas = deltastats.BoxCoder().encode(get_corners(gt_rows), rows[REFERENCE].to_numpy())
    deltas[:, :2] *= np.where(rows[["flip_x", "flip_y"]], -1, 1)
    assert rows.flip_x.mean() == pytest.approx(0.3, abs=0.1)
    np.testing.assert_allclose(deltas, rows[DELTAS], atol=1e-3)


def test_matches_of_a_stage_with_proposals(example, tmp_path):
    data = take_first_images(example, 20)
    proposals = make_proposals(data, per_box=60)
    options = {"preset": TORCHVISION_PRESET, "proposals": save_npz(tmp_path / "p.npz", proposals)}
    rows, report = deltastats.matches(data, **options), deltastats.compute(data, **options)
    for stage in report.stages:
        assert_rows_match_stage(rows[rows.stage == stage.name], stage)
    roi = rows[(rows.stage == "roi") & (rows["pass"] == 0)]
    assert (roi.kind == "appended").sum() == len(data["annotations"])
    assert roi.level.isna().all()
    first = roi[roi.kind == "threshold"].iloc[0]
    distances = np.abs(proposals[first.image_id] - first[REFERENCE].to_numpy(float)).max(axis=1)
    assert distances.min() < 1e-3


def make_invalid_data():
    matching_box, tiny_box = [104.0, 104, 64, 64], [500.0, 500, 0.5, 4]
    data = make_coco(
        [matching_box, matching_box, [1, math.nan, 5, 5], tiny_box, [9.0, 9, 40, 40]],
        size=(800, 800),
    )
    data["annotations"][4]["image_id"] = "lost"
    data["categories"][0]["name"] = "=thing"
    return data


def test_every_annotation_has_a_row_with_its_findings():
    boxes = deltastats.boxes(make_invalid_data(), preset=TORCHVISION_PRESET)
    assert boxes.status.tolist() == ["threshold", "unmatched", "dropped", "forced", "dropped"]
    assert boxes.image_id.tolist() == [1, 1, 1, 1, "lost"]
    assert boxes.loc[0, ["best_iou", "level", "input_w"]].tolist() == [1, 1, 64]
    listed_pairs = {
        (row.annotation_id, c) for row in boxes.itertuples() for c in row.findings.split(",")
    }
    report = deltastats.compute(make_invalid_data(), preset=TORCHVISION_PRESET)
    expected = {(id_, f.code) for f in report.findings for id_ in f.annotation_ids}
    assert listed_pairs - {(1, "")} == expected > {(2, "duplicate-box"), (3, "non-finite-box")}
    frame = report.findings_frame()
    assert frame.code.tolist() == [finding.code for finding in report.findings]
    assert frame.set_index("code").annotation_ids["duplicate-box"] == [2]


def test_boxes_csv_equals_the_data_frame(cli, tmp_path):
    path = save_json(tmp_path / "gt.json", make_invalid_data())
    text = cli("compute", path, "--preset", TORCHVISION_PRESET, "--boxes", "-").stdout
    rows, frame = (
        list(csv.DictReader(io.StringIO(text))),
        deltastats.boxes(path, preset=TORCHVISION_PRESET),
    )
    assert list(rows[0]) == list(frame)
    assert [row["status"] for row in rows] == frame.status.tolist()
    assert [row["level"] for row in rows] == ["1", "1", "", "0", ""]
    assert float(rows[3]["best_iou"]) == pytest.approx(frame.best_iou[3], abs=1e-6)
    assert rows[0]["category"] == "'=thing"


def test_tables_without_trainable_boxes():
    data = make_coco([[9, 9, 0, 0]])
    assert deltastats.boxes(data).status.tolist() == ["dropped"]
    assert list(deltastats.matches(data)) == list(deltastats.matches(EXAMPLE_PATH))
    assert deltastats.boxes(EXAMPLE_PATH, preset="original/rcnn").status.isna().all()
    with pytest.raises(deltastats.InputError, match="pass proposals"):
        deltastats.matches(EXAMPLE_PATH, preset="original/rcnn")


def test_a_loaded_dataset_is_reusable_and_not_mutated(example):
    original, data = copy.deepcopy(example), deltastats.load(example)
    for preset in ("mmdet/ssd300", "original/faster-rcnn", "detectron2/cascade-rcnn"):
        boxes = deltastats.boxes(data, preset=preset)
        boxes.loc[0, "x"] = -1
        assert deltastats.compute(data, preset=preset) == deltastats.compute(example, preset=preset)
    assert example == original
    with pytest.raises(deltastats.InputError, match="loaded already"):
        deltastats.compute(data, box_format="xyxy")
    with pytest.raises(TypeError, match="did you mean preset"):
        deltastats.compute(data, presets="mmdet/atss")
