import json
import pickle
import zipfile

import dense
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat
from sklearn.linear_model import Ridge
from support import (
    DATA_DIRECTORY,
    EXAMPLE_PATH,
    TORCHVISION_PRESET,
    assert_same_targets,
    get_findings_by_code,
    get_shared_path,
    group_corners_by_image,
    make_proposals,
    save_json,
    save_npz,
    take_first_images,
)

from deltastats import BoxCoder, InputError, compute
from deltastats.matching.proposals import batches as proposal_batches
from deltastats.stats.ridge import predict_ridge

SIX_IMAGES = take_first_images(json.loads(EXAMPLE_PATH.read_text()), 6)
BOXES = make_proposals(SIX_IMAGES, per_box=10)
FORTY_IMAGES = take_first_images(json.loads(EXAMPLE_PATH.read_text()), 40)
UNSCALED = {"augment": False, "overrides": {"resize.mode": "none"}}


def measure_roi_stage(data, path, preset=TORCHVISION_PRESET, **options):
    return compute(data, preset=preset, proposals=path, **options).stage("roi")


def to_xywh(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def save_results(path):
    rows = [
        {"image_id": str(i), "bbox": b}
        for i, boxes in BOXES.items()
        for b in to_xywh(boxes).tolist()
    ]
    save_json(path, rows[::2] + rows[1::2])


def save_shuffled_npz(path):
    ids = np.repeat(list(BOXES), [len(b) for b in BOXES.values()]).astype(str)
    order = np.random.default_rng(0).permutation(len(ids))
    boxes = np.asfortranarray(np.concatenate(list(BOXES.values()))[order], float)
    with path.open("wb") as file:
        np.savez_compressed(file, image_id=ids[order], boxes=boxes, scores=order)


def save_mat(path):
    cells = np.empty((2, len(BOXES)), object)
    for column, (image, boxes) in enumerate(BOXES.items()):
        cells[:, column] = boxes[:, [1, 0, 3, 2]] + 1, f"{image:04}"
    savemat(path, {"boxes": cells[0], "images": cells[1]}, appendmat=False)


def make_pickle_writer(content, protocol):
    return lambda path: path.write_bytes(pickle.dumps(content, protocol))


WRITERS = {
    "results": save_results,
    "shuffled npz": save_shuffled_npz,
    "mat": save_mat,
    "real detectron2": lambda path: path.write_bytes(
        (DATA_DIRECTORY / "proposals/detectron2.pkl").read_bytes()
    ),
    "real mmdet": lambda path: path.write_bytes(
        (DATA_DIRECTORY / "proposals/mmdet.pkl").read_bytes()
    ),
    "old names, xywh": make_pickle_writer(
        {
            "indexes": list(map(np.int64, BOXES)),
            "boxes": list(map(to_xywh, BOXES.values())),
            "bbox_mode": 1,
        },
        0,
    ),
    "plain dicts": make_pickle_writer(
        {f"x/{i:04}.jpg": {"bboxes": b} for i, b in BOXES.items()}, 5
    ),
    "list": make_pickle_writer(
        [BOXES.get(image["id"], np.zeros((0, 4))) for image in SIX_IMAGES["images"]], 2
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_are_detected_from_content_and_agree(name, tmp_path, monkeypatch):
    expected = measure_roi_stage(SIX_IMAGES, save_npz(tmp_path / "p.npz", BOXES))
    WRITERS[name](tmp_path / "proposals")
    monkeypatch.setattr(proposal_batches, "ROWS_PER_BATCH", 200)
    assert_same_targets(measure_roi_stage(SIX_IMAGES, tmp_path / "proposals"), expected, 1e-9)


def compute_reference_deltas(data, proposals, threshold, append):
    for image, boxes in proposals.items():
        ground_truth = group_corners_by_image(data)[image]
        boxes = np.vstack([boxes, ground_truth]) if append else boxes
        ious = dense.compute_iou_matrix(ground_truth, boxes)
        positive = ious.max(axis=0) >= threshold
        yield BoxCoder().encode(ground_truth[ious.argmax(axis=0)[positive]], boxes[positive])


@pytest.mark.parametrize(
    ("preset", "samples_later_stages"),
    [("detectron2/cascade-rcnn", False), ("mmdet/cascade-rcnn", True)],
)
def test_each_stage_appends_and_caps_as_its_framework_does(preset, samples_later_stages, tmp_path):
    boxes = make_proposals(FORTY_IMAGES, per_box=70)
    path = save_npz(tmp_path / "p.npz", boxes)
    # In another order, the later files' rows are not known to be the first one's.
    reversed_path = save_npz(tmp_path / "turned.npz", dict(reversed(boxes.items())))
    stages = compute(
        FORTY_IMAGES, preset=preset, proposals=[path, reversed_path, reversed_path], **UNSCALED
    ).stages[1:]
    for stage, threshold, sampled in zip(
        stages, (0.5, 0.6, 0.7), (True, samples_later_stages, samples_later_stages), strict=True
    ):
        images = list(compute_reference_deltas(FORTY_IMAGES, boxes, threshold, append=sampled))
        weights = np.concatenate(
            [[min(1, 128 / len(d)) if sampled else 1] * len(d) for d in images]
        )
        deltas = np.concatenate(images)
        variance = np.cov(deltas.T, aweights=weights, ddof=0).diagonal()
        assert (stage.source, stage.positives) == ("proposals", len(deltas))
        assert stage.std == pytest.approx(np.sqrt(variance), abs=1e-5)


def test_later_stages_are_estimated_from_the_measured_boxes(tmp_path):
    def stages(spread):
        path = save_npz(tmp_path / "p.npz", make_proposals(FORTY_IMAGES, spread=spread))
        return compute(FORTY_IMAGES, proposals=path).stages

    tight, loose = stages(0.03), stages(0.2)
    assert [stage.source for stage in tight] == ["anchors", "proposals", "estimated", "estimated"]
    assert tight[2].estimated_from == "roi1"
    assert tight[2].std[0] < 0.8 * loose[2].std[0]


def test_absent_and_unknown_images_are_excluded_and_reported(tmp_path):
    irregular = BOXES | {999: BOXES[1], 1: np.vstack([BOXES[1], [[np.nan, 0, 5, 5], [3, 3, 3, 3]]])}
    report = compute(
        FORTY_IMAGES, preset=TORCHVISION_PRESET, proposals=save_npz(tmp_path / "odd.npz", irregular)
    )
    assert_same_targets(
        report.stage("roi"), measure_roi_stage(SIX_IMAGES, save_npz(tmp_path / "p.npz", BOXES))
    )
    findings = get_findings_by_code(report)
    assert findings["images-without-proposals"].count == report.data.used_images - len(BOXES)
    assert findings["unknown-proposal-image"].image_ids == [999]
    assert findings["non-finite-proposal"].count == 1


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        ("wrong scale", lambda boxes: boxes * 800 / 480),
        ("wrong scale", lambda boxes: boxes * 0.6),
        ("wrong scale", lambda boxes: boxes * 5),
        ("normalised", lambda boxes: boxes / 800),
        ("axis order", lambda boxes: boxes[:, [1, 0, 3, 2]]),
        ("x, y, w, h", to_xywh),
    ],
)
def test_wrong_scale_or_box_format_raises(cause, damage, tmp_path):
    damaged = {image: damage(boxes) for image, boxes in make_proposals(FORTY_IMAGES).items()}
    with pytest.raises(InputError, match=cause):
        measure_roi_stage(FORTY_IMAGES, save_npz(tmp_path / "p.npz", damaged))


def test_final_detections_are_reported_and_change_no_weights(tmp_path):
    path = save_npz(tmp_path / "p.npz", make_proposals(FORTY_IMAGES, per_box=1, spread=0.02))
    report = compute(FORTY_IMAGES, preset=TORCHVISION_PRESET, proposals=path)
    assert "final-detections" in get_findings_by_code(report)
    assert report.stage("roi").verdict.action == "keep"


def test_public_detections_and_selective_search():
    results = get_shared_path("data/proposals/sahi_results.json")
    assert "final-detections" in get_findings_by_code(
        compute(get_shared_path("data/proposals/sahi_gt.json"), proposals=results)
    )
    for name in ("000004", "001551"):
        path = get_shared_path(f"data/proposals/{name}_boxes.mat")
        report = compute(
            get_shared_path("data/exports/voc2007_test.json"),
            preset="original/fast-rcnn",
            proposals=path,
        )
        assert report.stages[0].images == 1
        assert report.stages[0].positives > 10
        assert "final-detections" not in get_findings_by_code(report)


def test_fast_rcnn_equals_its_source():
    """The values are from Fast R-CNN's `_compute_targets`, run on these boxes."""
    ground_truth, boxes = (
        get_shared_path("data/cascade/coco.json"),
        get_shared_path("data/cascade/coco_late_stage1.npz"),
    )
    stage = measure_roi_stage(ground_truth, boxes, "original/fast-rcnn", augment=False)
    assert stage.positives == 3152
    assert stage.std == pytest.approx([0.1265088, 0.1269431, 0.2366681, 0.2406917], abs=1e-5)


def test_an_inverted_inclusive_proposal_is_empty(tmp_path):
    data = FORTY_IMAGES | {
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [5, 0, 1, 50]}]
    }
    path = save_npz(tmp_path / "p.npz", {1: np.array([[5, 0, 4.8, 49], *[[90, 90, 99, 99]] * 9])})
    assert measure_roi_stage(data, path, "original/fast-rcnn").positives == 1


def test_rcnn_whitens_each_class_above_an_iou_of_0_6(tmp_path):
    # With the extra pixel, the first proposal's IoU is exactly 0.6.
    data = FORTY_IMAGES | {
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 60, 50]}]
    }
    boxes = np.array([[0, 0, 99, 49], [0, 0, 89, 49], [3, 2, 59, 55], [5, 0, 70, 44]], float)
    stage = measure_roi_stage(data, save_npz(tmp_path / "p.npz", {1: boxes}), "original/rcnn")
    deltas = BoxCoder().encode([[0, 0, 59, 49]] * 4, [*boxes[1:], [0, 0, 59, 49]])
    (group,) = stage.groups["category"]
    covariance, whitening = np.cov(deltas.T, ddof=0), np.array(group.whitening)
    assert group.mean == pytest.approx(deltas.mean(axis=0))
    np.testing.assert_allclose(group.covariance, covariance, atol=1e-9)
    np.testing.assert_allclose(
        whitening @ (covariance + 0.001 * np.eye(4)) @ whitening, np.eye(4), atol=1e-5
    )


@pytest.mark.parametrize("width", [5, 80])
def test_ridge_equals_scikit_learn_on_whitened_targets(width):
    rng = np.random.default_rng(0)
    features, deltas, unseen = (
        rng.normal(1, 9, (40, width)),
        rng.normal(1, 2, (40, 4)),
        rng.normal(size=(7, width)),
    )
    values, vectors = np.linalg.eigh(np.cov(deltas.T, ddof=0))
    whiten = vectors / np.sqrt(values + 0.001) @ vectors.T
    model = Ridge(1000, fit_intercept=False).fit(
        np.c_[features, np.ones(40)], (deltas - deltas.mean(0)) @ whiten
    )
    expected = model.predict(np.c_[unseen, np.ones(7)]) @ np.linalg.inv(whiten) + deltas.mean(0)
    np.testing.assert_allclose(predict_ridge(features, deltas, unseen, 1000), expected)


@pytest.mark.parametrize("preset", ["original/rcnn", TORCHVISION_PRESET])
def test_the_regressor_is_scored_on_held_out_images(preset, tmp_path):
    boxes, rng = make_proposals(FORTY_IMAGES, spread=0.08), np.random.default_rng(0)
    informative = np.concatenate(
        list(compute_reference_deltas(FORTY_IMAGES, boxes, 0, append=False))
    )
    path = save_npz(tmp_path / "p.npz", boxes, features=informative)
    fit, regularized_fit = (
        measure_roi_stage(FORTY_IMAGES, path, preset, ridge=ridge).regression
        for ridge in (1000, 1e9)
    )
    assert fit.iou_after > 0.9 > fit.iou_before
    assert (np.divide(fit.residual_std, fit.std_before) < 0.4).all()
    assert regularized_fit.iou_after == pytest.approx(regularized_fit.iou_before, abs=0.01)
    noise = save_npz(
        tmp_path / "noise.npz", boxes, features=rng.normal(size=(len(informative), 600))
    )
    assert (
        measure_roi_stage(FORTY_IMAGES, noise, preset, ridge=1).regression.iou_after
        < fit.iou_before
    )


class FileCreatingPayload:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize(
    "payload", [FileCreatingPayload(), np.array([None, 1])], ids=["call", "object array"]
)
def test_pickles_are_never_run(payload, cli, tmp_path):
    (tmp_path / "p.pkl").write_bytes(pickle.dumps({"ids": [1], "boxes": [payload]}))
    np.savez(tmp_path / "p.npz", image_id=[1], boxes=np.array([[FileCreatingPayload()] * 4]))
    assert "refused" in cli("compute", EXAMPLE_PATH, "--proposals", "p.pkl", code=2).stderr
    assert "plain array" in cli("compute", EXAMPLE_PATH, "--proposals", "p.npz", code=2).stderr
    assert not (tmp_path / "touched").exists()


def test_invalid_proposal_arguments_raise(tmp_path):
    path = save_npz(tmp_path / "p.npz", {999: BOXES[1]})
    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        archive.writestr("data.pkl", "")
    for cause, files in {
        "only unknown images": path,
        "one for each RoI stage": [path, path],
        "ground truth": EXAMPLE_PATH,
        "needs the arrays": tmp_path / "model.pth",
        "No such file": tmp_path / "absent",
    }.items():
        with pytest.raises(InputError, match=cause):
            measure_roi_stage(SIX_IMAGES, files)


def test_mat_file_that_crashes_scipy_raises(tmp_path):
    savemat(tmp_path / "p.mat", {"boxes": np.ones((3, 4))})
    content = bytearray((tmp_path / "p.mat").read_bytes())
    content[content.index(b"boxes") + 8] = 200  # The type of the numbers, past SciPy's table.
    (tmp_path / "p.mat").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        measure_roi_stage(SIX_IMAGES, tmp_path / "p.mat")


@settings(max_examples=150)
@given(
    st.sampled_from([name for name in WRITERS if name != "mat"]),
    st.floats(0, 1),
    st.binary(max_size=2),
)
def test_corrupt_files_give_a_report_or_input_error(tmp_path_factory, name, position, patch):
    WRITERS[name](path := tmp_path_factory.getbasetemp() / "damaged")
    content = path.read_bytes()
    start = int(position**3 * len(content))
    path.write_bytes(content[:start] + (patch and patch + content[start + len(patch) :]))
    try:
        assert measure_roi_stage(SIX_IMAGES, path, "original/fast-rcnn").source == "proposals"
    except InputError as error:
        assert str(error).startswith(str(path))
