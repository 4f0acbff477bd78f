"""Unusable input and settings without effect are reported, and produce no recommendation."""

import json
import pickle
import tracemalloc

import dense
import numpy as np
import pytest
from scipy import stats
from support import (
    EXAMPLE_PATH,
    TORCHVISION_PRESET,
    get_findings_by_code,
    get_shared_path,
    group_corners_by_image,
    make_coco,
    make_proposals,
    save_json,
    save_npz,
    take_first_images,
)

import deltastats
from deltastats import BoxCoder, InputError, compute
from deltastats.stats.moments import compute_t_quantile_975

DATASET = take_first_images(json.loads(EXAMPLE_PATH.read_text()), 40)
PROPOSALS = make_proposals(DATASET)


def rotate_image_ids(proposals):
    """Assign each image the next image's proposals, rescaled to its own size."""
    sizes = {i["id"]: np.array([i["width"], i["height"]] * 2) for i in DATASET["images"]}
    ids = list(proposals)
    pairs = zip(ids, ids[1:] + ids[:1], strict=True)
    return {
        image_id: proposals[next_id] * sizes[image_id] / sizes[next_id]
        for image_id, next_id in pairs
    }


@pytest.mark.parametrize(
    ("code", "proposals"),
    [
        ("unrelated-proposals", rotate_image_ids(PROPOSALS)),
        ("no-usable-proposal", {image: boxes * np.nan for image, boxes in PROPOSALS.items()}),
    ],
)
def test_unusable_proposals_get_no_verdict(code, proposals, tmp_path):
    report = compute(DATASET, proposals=save_npz(tmp_path / "p.npz", proposals))
    assert get_findings_by_code(report, "error")[code].stage == "roi1"
    assert report.stage("roi1").verdict.action == "none"
    assert report.stages[2:] == compute(DATASET).stages[2:]
    assert not deltastats.check(report).passed


def test_identical_images_do_not_make_proposals_unrelated(tmp_path):
    data = make_coco(*[[[100.0, 100, 80, 60], [300.0, 200, 90, 120]]] * 30)
    report = compute(data, proposals=save_npz(tmp_path / "p.npz", make_proposals(data, spread=0.1)))
    assert not get_findings_by_code(report, "error")


@pytest.mark.parametrize(
    ("name", "code"), [("shifted_ids", "unrelated-proposals"), ("all_nan", "no-usable-proposal")]
)
def test_public_unusable_proposals(name, code):
    report = compute(
        get_shared_path("data/cascade/coco.json"), proposals=get_shared_path(f"cases/{name}.npz")
    )
    assert set(get_findings_by_code(report, "error")) == {code}


@pytest.mark.parametrize("run", ["coco_early", "coco_late", "bccd_early", "bccd_late"])
def test_trained_cascades_have_no_proposal_findings(run):
    files = [get_shared_path(f"data/cascade/{run}_stage{n}.npz") for n in (1, 2, 3)]
    report = compute(get_shared_path(f"data/cascade/{run[:4]}.json"), proposals=files)
    assert not {"unrelated-proposals", "final-detections", "unsampled-stage"} & set(
        get_findings_by_code(report)
    )
    if run == "bccd_late":
        assert report.stage("roi2").std[0] == pytest.approx(0.057, abs=0.002)


def test_class_labelled_rows_are_final_detections_at_any_count(tmp_path):
    rows = [
        {"image_id": image, "category_id": n % 3, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for image, boxes in make_proposals(DATASET, per_box=301).items()
        for n, (x1, y1, x2, y2) in enumerate(boxes[:301].tolist())
    ]
    assert "final-detections" in get_findings_by_code(
        compute(DATASET, proposals=save_json(tmp_path / "r.json", rows))
    )


def test_later_stages_use_first_stage_sampling_probabilities(tmp_path):
    first = make_proposals(DATASET, per_box=150, spread=0.2)
    gt_by_image = group_corners_by_image(DATASET)
    second = {i: (boxes + gt_by_image[i].repeat(150, axis=0)) / 2 for i, boxes in first.items()}
    deltas, weights = [], []
    for image, gt_boxes in gt_by_image.items():
        if not len(gt_boxes):
            continue
        positive_mask = dense.compute_iou_matrix(gt_boxes, first[image]).max(axis=0) >= 0.5
        count = positive_mask.sum() + len(gt_boxes)
        sampled_count = min(count, 128)
        keep_probability = np.where(
            positive_mask,
            sampled_count / count,
            (512 - sampled_count) / (max(2000, len(positive_mask)) - count),
        )
        ious = dense.compute_iou_matrix(gt_boxes, second[image])
        second_positive_mask = ious.max(axis=0) >= 0.6
        deltas.append(
            BoxCoder().encode(
                gt_boxes[ious.argmax(axis=0)[second_positive_mask]],
                second[image][second_positive_mask],
            )
        )
        weights.append(keep_probability[second_positive_mask])
    variance = np.cov(np.concatenate(deltas).T, aweights=np.concatenate(weights), ddof=0)

    options = {"augment": False, "overrides": {"resize.mode": "none"}}
    files = [save_npz(tmp_path / f"{n}.npz", boxes) for n, boxes in enumerate((first, second))]
    report = compute(DATASET, proposals=files, **options)
    assert report.stage("roi2").std == pytest.approx(np.sqrt(variance.diagonal()), abs=1e-5)
    assert "unsampled-stage" not in get_findings_by_code(report)

    save_npz(files[1], {image: boxes[::-1] for image, boxes in second.items()})
    assert (
        get_findings_by_code(compute(DATASET, proposals=files, **options))["unsampled-stage"].stage
        == "roi2"
    )


@pytest.mark.parametrize(
    ("weights", "is_far"),
    [([0.1, 0.1, 0.2, 0.2], True), ([1] * 4, True), ([99] * 4, True), ([5, 5, 2, 2], False)],
)
def test_roi_weights_far_outside_the_estimate(weights, is_far):
    report = compute(DATASET, preset=TORCHVISION_PRESET, weights={"roi": weights})
    verdict, finding = (
        report.stage("roi").verdict,
        get_findings_by_code(report).get("weights-far-from-estimate"),
    )
    assert (verdict.action == "change", bool(finding)) == (is_far, is_far)
    assert "estimate" in verdict.text
    if weights[0] < 1:
        assert "10,10,5,5" in finding.cause


@pytest.mark.parametrize(
    ("weights", "exit_code"), [("0.1,0.1,0.2,0.2", 1), ("1,1,1,1", 0), ("10,10,5,5", 0)]
)
def test_sigma_given_as_weights_fails_check_on_an_estimated_stage(weights, exit_code, cli):
    flags = ["--preset", TORCHVISION_PRESET, "--weights", f"roi={weights}", "--no-augment"]
    output = cli("check", EXAMPLE_PATH, *flags, code=exit_code).stdout
    assert ("FAIL weights-far-from-estimate" in output) == bool(exit_code)


def test_tiny_boxes_keep_default_roi_weights():
    data = make_coco(*([[90.0 * n, 50, 12, 12]] for n in range(40)), size=(4000, 4000))
    assert compute(data).stage("roi1").verdict.action == "keep"
    wrong = compute(data, weights={"roi1": [0.1, 0.1, 0.2, 0.2]}).stage("roi1")
    assert wrong.suggested_weights == pytest.approx([8, 8, 4, 4], rel=0.15)


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"overrides": {"resize.size": [400, 600]}}, "resize.size"),
        ({"overrides": {"augment.flip": 1}, "augment": False}, "augment.flip"),
        ({"overrides": {"stages.rpn.cap": 9}, "sampling": False}, "stages.rpn.cap"),
        ({"overrides": {"stages.rpn.top_k": 5}}, "stages.rpn.top_k"),
        ({"overrides": {"stages.dense.iou": 0.3}, "preset": "mmdet/atss"}, "stages.dense.iou"),
        ({"weights": [8, 8, 4, 4], "preset": "original/fast-rcnn"}, "stages.roi.weights"),
        ({"ridge": 5}, "--ridge"),
    ],
)
def test_setting_without_effect_is_reported(options, key):
    report = compute(DATASET, **options)
    assert get_findings_by_code(report)["unused-setting"].message.startswith(
        f"{key} has no effect here: "
    )
    base_options = {k: v for k, v in options.items() if k in ("preset", "augment", "sampling")}
    assert report.stages[0].std == compute(DATASET, **base_options).stages[0].std


@pytest.mark.parametrize(
    "options",
    [
        {"input_size": "400x600"},
        {"input_size": 400, "augment": False},
        {"overrides": {"resize.size": [400, 600]}, "augment": False},
    ],
)
def test_setting_with_effect_is_not_reported(options):
    report = compute(DATASET, **options)
    assert "unused-setting" not in get_findings_by_code(report)
    assert report.stages[0].std != compute(DATASET, augment=report.settings.augment).stages[0].std


@pytest.mark.parametrize(
    ("code", "severity", "options"),
    [
        ("threshold-under-background", "error", {"iou": {"rpn": 0.2}}),
        ("threshold-under-background", "warning", {"iou": 0.3, "preset": "mmdet/retinanet"}),
        ("uneven-anchors", "error", {"overrides": {"anchors.sizes": [[16, 32], *[[64]] * 4]}}),
        ("anchor-count", "info", {"anchor_ratios": "0.5,1,2,4"}),
    ],
)
def test_unsupported_or_head_changing_settings_are_reported(code, severity, options):
    assert get_findings_by_code(compute(DATASET, **options))[code].severity == severity
    valid_report = compute(DATASET, iou={"rpn": 0.3}, anchor_ratios=[0.4, 1, 3])
    assert code not in get_findings_by_code(valid_report) | get_findings_by_code(
        compute(DATASET, preset="mmdet/ssd300")
    )


@pytest.mark.parametrize("keyword", ["input_size", "image_size", "anchor_sizes", "iou", "weights"])
@pytest.mark.parametrize("value", ["big", [[1], [2, 3]], -1, object()])
def test_invalid_keyword_raises_input_error(keyword, value):
    with pytest.raises(InputError):
        compute(DATASET, **{keyword: value})


def test_report_records_project_settings(cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.deltastats]\npreset = "mmdet/atss"\n')
    settings = json.loads(cli("compute", EXAMPLE_PATH, "--json", "-").stdout)["settings"]
    assert settings["project"] == "pyproject.toml (preset)"
    output = cli("compute", EXAMPLE_PATH, "--preset", TORCHVISION_PRESET, "--json", "-").stdout
    assert json.loads(output)["settings"]["project"] is None


def test_intervals_use_students_t():
    for degrees_of_freedom in (1, 1.5, 3, 8, 14.9, 15, 40, 1e6):
        assert compute_t_quantile_975(np.array([degrees_of_freedom])) == pytest.approx(
            stats.t.ppf(0.975, degrees_of_freedom), rel=1e-6
        )


def test_tiny_outliers_are_reported_as_dominant_boxes():
    images = [[[9.0 + n, 50, 60 + n, 70]] for n in range(60)]
    for n in (5, 25, 45):
        images[n][0][2:] = [1.2, 1.2]
    findings = get_findings_by_code(compute(make_coco(*images)))
    assert findings["dominant-box"].annotation_ids == [6, 26, 46]
    assert "few-images" not in findings


@pytest.mark.parametrize(
    ("preset", "is_reported"), [("mmdet/retinanet", True), (TORCHVISION_PRESET, False)]
)
def test_only_mmdetection_clamps_from_below(preset, is_reported):
    data = make_coco([[400.0, 400, 2, 200]], size=(800, 800))
    report = compute(data, preset=preset, anchor_sizes=[300] * 5)
    assert ("beyond-clamp" in get_findings_by_code(report)) == is_reported


def measure_peak_megabytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_coincident_boxes_are_estimated_in_bounded_memory():
    assert measure_peak_megabytes(lambda: compute(make_coco([[99.0, 99, 200, 150]] * 1000))) < 300


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"ids": [1], "boxes": [v]}])
def test_exponentially_nested_pickle_is_rejected(wrap, tmp_path):
    nested = [1.0] * 4
    for _ in range(40):
        nested = [nested, nested]
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(wrap(nested)))
    with pytest.raises(InputError, match="expands"):
        compute(make_coco([[9.0, 9, 50, 50]]), proposals=tmp_path / "p.pkl")


def test_too_many_coincident_boxes_for_bipartite_matching_are_rejected():
    with pytest.raises(InputError, match="on top of each other"):
        compute(make_coco([[99.0, 99, 200, 150]] * 1000), preset="original/ssd300")


def test_single_class_detections_are_detected_by_iou(tmp_path):
    close, distant_boxes = (
        make_proposals(DATASET, per_box=1, spread=0.02),
        np.tile([0.0, 0, 2, 2], (400, 1)),
    )
    padded = {image: np.vstack([boxes, distant_boxes]) for image, boxes in close.items()}
    report = compute(DATASET, proposals=save_npz(tmp_path / "p.npz", padded))
    assert "final-detections" in get_findings_by_code(report)


def test_only_measured_stages_have_a_loss_scale(report):
    assert [bool(stage.loss_scale) for stage in report.stages] == [True, False, False, False]
