"""The bias, spread, cause and suspect labels that `residuals` reports."""

import copy

import numpy as np
import pytest
from residual_support import (
    LABELS,
    RESULTS,
    make_labels,
    make_result,
    make_results,
    transform_results,
)
from support import make_coco

from deltastats import InputError, residuals


def test_residuals_are_the_deltas_from_the_detection_to_its_label():
    data = make_coco([[10, 20, 100, 50]], [[0, 0, 20, 20]], [[0, 0, 0, 9]])
    result = residuals(data, [make_result(data["annotations"][0], bbox=[0, 20, 80, 40])])
    expected = [20 / 80, 5 / 40, np.log(100 / 80), np.log(50 / 40)]
    assert result.mean == pytest.approx(expected) and result.pixels.mean == [20, 5, 20, 10]
    assert (result.labels, result.matched, result.matched_fraction) == (2, 1, 0.5)
    assert result.boxes["status"].tolist() == ["matched", "unmatched", "invalid"]
    row = result.boxes.loc[0, ["iou", "dx", "dy", "dw", "dh"]]
    assert row.tolist() == pytest.approx([2800 / 5400, *expected])
    assert result.boxes["outlier_score"].isna().tolist() == [False, True, True]
    assert "Bias was not tested" in str(result) and "No detections in 2 of 3 images" in str(result)


def test_statistics_equal_those_of_the_box_table_in_every_group():
    result = residuals(LABELS, RESULTS)
    boxes = result.boxes
    boxes["size"] = np.select(
        [boxes.w * boxes.h < 32**2, boxes.w * boxes.h < 96**2], ["small", "medium"], "large"
    )
    assert result.std == pytest.approx([0.05] * 4, abs=0.006)
    for by, groups in result.groups.items():
        assert len(groups) == 3
        for group in groups:
            rows = boxes[boxes[by] == group.name]
            assert (group.labels, group.mean_iou) == (len(rows), pytest.approx(rows.iou.mean()))
            assert group.mean == pytest.approx(rows.loc[:, "dx":"dh"].mean().tolist(), abs=1e-6)
            assert group.pixels.std[2] == pytest.approx((rows.w - rows.detection_w).std(ddof=0))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda p, s, _: (p + s * [0.1, -0.1], s), [-0.1, 0.1, 0, 0]),
        (lambda p, s, _: (p + s * (1 - np.exp(0.1)) / 2, s * np.exp(0.1)), [0, 0, -0.1, -0.1]),
    ],
)
def test_a_bias_is_not_truncated_by_imprecise_duplicates(transform, expected):
    results = make_results(LABELS, noise=0.15, duplicate_count=5)
    biased = residuals(LABELS, transform_results(LABELS, results, transform))
    difference = np.subtract(biased.mean, residuals(LABELS, results).mean)
    assert difference == pytest.approx(expected, abs=0.005)


def letterbox(corner, sides, size):
    scale = 640 / size.max()
    return corner * scale + (640 - size * scale) / 2, sides * scale


@pytest.mark.parametrize(
    ("kind", "values", "transform"),
    [
        ("offset", [1, 1], lambda p, s, _: (p + 1, s)),
        ("offset", [0, 80], lambda p, s, _: (p + np.array([0, 80]), s)),
        ("shift", [0.1, 0], lambda p, s, _: (p + s * [0.1, 0], s)),
        ("box-size", [1.1, 1.1], lambda p, s, _: (p - 0.05 * s, 1.1 * s)),
        ("box-size", [0.9, 0.9], lambda p, s, _: (p + 0.05 * s, 0.9 * s)),
        ("scale", [1.01, 1.01], lambda p, s, _: (1.01 * p, 1.01 * s)),
        ("scale", [0.5, 2], lambda p, s, _: (p * [0.5, 2], s * [0.5, 2])),
        ("scale-offset", [0.5, 0.5], lambda p, s, _: (p / 2 + [0, 12], s / 2)),
        ("long-side", [1024] * 2, lambda p, s, size: np.array([p, s]) * 1024 / size.max()),
        ("short-side", [800] * 2, lambda p, s, size: np.array([p, s]) * 800 / size.min()),
        ("warp", [300, 300], lambda p, s, size: np.array([p, s]) * 300 / size),
        ("letterbox", [640, 640], letterbox),
    ],
)
def test_a_planted_transform_is_named_with_its_value_and_gain(kind, values, transform):
    result = residuals(LABELS, transform_results(LABELS, RESULTS, transform))
    cause, unbiased_iou = result.cause, residuals(LABELS, RESULTS).mean_iou
    tolerance = {"abs": 0.25} if kind == "offset" else {"abs": 0.008, "rel": 0.003}
    assert (cause.kind, [cause.x, cause.y]) == (kind, pytest.approx(values, **tolerance))
    assert cause.iou_gain == pytest.approx(unbiased_iou - result.mean_iou, abs=0.01)
    assert result.matched_fraction > 0.99 and result.suspect_count <= 2
    assert f"add {cause.iou_gain:.3f} to the mean IoU" in " ".join(str(result).split())


def test_two_equal_causes_are_a_bias_without_a_cause():
    results = transform_results(LABELS, RESULTS, lambda p, s, _: (p + s * [0.01, -0.09], 1.18 * s))
    result = residuals(LABELS, results)
    assert (result.cause, result.biased) == (None, ["dx", "dw", "dh"])


def test_unbiased_detections_raise_few_alarms_and_intervals_cover_zero():
    reports = []
    for seed in range(40):
        data = make_labels(seed, image_count=12, boxes_per_image=4)
        reports.append(residuals(data, make_results(data, seed, 0.1, duplicate_count=0)))
    assert not any(report.cause or report.alignment for report in reports)
    assert sum(bool(report.biased) for report in reports) <= 2
    low, high = np.array([report.mean_interval for report in reports]).transpose(1, 0, 2)
    assert 0.9 <= ((low < 0) & (high > 0)).mean() < 1


def test_a_score_accounts_for_class_and_confidence():
    data = make_labels(image_count=60)
    precise, imprecise = (make_results(data, noise=n, duplicate_count=0) for n in (0.02, 0.12))
    results = []
    for index, (first, second) in enumerate(zip(precise, imprecise, strict=True)):
        if first["category_id"] == 1:
            results.append(second)
        else:
            results.append(second | {"score": 0.1} if index % 3 == 0 else first)
    damaged = [a for i, a in enumerate(data["annotations"]) if a["category_id"] > 1 and i % 3][:6]
    for annotation in damaged:
        x, y, w, h = annotation["bbox"]
        annotation["bbox"] = [x, y, 1.3 * w, h]
    result, expected_ids = residuals(data, results), {a["id"] for a in damaged}
    assert set(result.boxes.nlargest(6, "outlier_score")["annotation_id"]) == expected_ids
    assert {suspect.annotation_id for suspect in result.suspects[:6]} == expected_ids
    assert not expected_ids & set(result.boxes.nsmallest(20, "iou")["annotation_id"])


def test_exact_detections_have_no_bias_and_no_suspect():
    result = residuals(LABELS, list(map(make_result, LABELS["annotations"])))
    assert result.mean == result.std == [0] * 4 and (result.boxes["outlier_score"] == 0).all()
    assert str(result).startswith("No significant bias") and "No suspect labels" in str(result)


def test_wrong_classes_and_missing_labels_are_listed_separately():
    data = copy.deepcopy(LABELS)
    results = [make_result(annotation) for annotation in data["annotations"]]
    relabelled, removed = data["annotations"][3], data["annotations"].pop(0)
    relabelled["category_id"] = relabelled["category_id"] % 3 + 1
    # Neither a duplicate, a second guess at the class, nor an unconfident box is listed.
    other = data["annotations"][20]
    results += [make_result(other), make_result(other, category_id=other["category_id"] % 3 + 1)]
    results.append(make_result(other, 0.5, bbox=[0, 0, 3, 3]))
    result = residuals(data, results)
    assert [m.annotation_id for m in result.class_mismatches] == [relabelled["id"]]
    assert [d.bbox for d in result.unlabelled] == [pytest.approx(removed["bbox"])]
    assert result.boxes["other_category"].dropna().tolist() == [
        result.class_mismatches[0].detection.category
    ]
    assert not result.suspects


@pytest.mark.parametrize("flag", ["iscrowd", "ignore"])
def test_crowd_regions_follow_coco(flag):
    boxes = [[0, 0, 300, 300], [10, 10, 40, 40], [100, 100, 40, 40]]
    data = make_coco(boxes, names=["a", "b"])
    for annotation in data["annotations"]:
        annotation["category_id"] = 1
    region, _, _ = data["annotations"]
    region[flag] = 1
    results = [
        make_result(region, bbox=[10, 10, 40, 40]),
        make_result(region, bbox=[120, 100, 40, 40]),  # IoU 1/3, so it belongs to the region.
        make_result(region, bbox=[279, 0, 40, 40]),  # Just over half inside.
        make_result(region, bbox=[281, 200, 40, 40]),
        make_result(region, bbox=[200, 200, 40, 40], category_id=2),
    ]
    result = residuals(data, results)
    assert result.boxes["status"].tolist() == ["crowd", "matched", "unmatched"]
    assert [detection.bbox[0] for detection in result.unlabelled] == [281, 200]


def test_coincident_boxes_are_all_matched_or_refused():
    data = make_coco([[9, 9, 50, 50]] * 1000)
    results = list(map(make_result, data["annotations"]))
    with pytest.raises(InputError, match="lie on 1,000 labels each, over the limit of 200"):
        residuals(data, results)
    del data["annotations"][60:]
    assert residuals(data, results[:60]).matched == 60


def test_labels_of_extreme_size_are_invalid():
    data = copy.deepcopy(LABELS)
    for annotation, side in zip(data["annotations"], (1e37, 1e-30), strict=False):
        annotation["bbox"] = [1, 1, side, side]
    result = residuals(data, transform_results(data, RESULTS, lambda p, s, _: (2 * p, 2 * s)))
    assert result.boxes["status"][:3].tolist() == ["invalid", "invalid", "matched"]


def test_a_cause_has_no_negative_zero():
    exact_results = list(map(make_result, LABELS["annotations"]))
    results = transform_results(LABELS, exact_results, lambda p, s, _: (p + s * [0.1, -0.001], s))
    assert "+0.10 of their width and +0.00 of" in str(residuals(LABELS, results))
