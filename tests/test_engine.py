"""The stream, its collectors and the estimate, on small inputs."""

import numpy as np
import pytest
from support import EXAMPLE_PATH, TORCHVISION_PRESET, make_coco
from test_estimate import PAPER

import deltastats
from deltastats.api.measure import open_run
from deltastats.matching.matches import LOW_QUALITY_MATCH
from deltastats.recipe import tables
from deltastats.stats.histogram import INNER_EDGES


@pytest.fixture(scope="module")
def run():
    return open_run(EXAMPLE_PATH, preset=TORCHVISION_PRESET)


def test_streamed_deltas_match_the_report(run):
    batches = list(run.iter_batches("rpn"))
    stage = deltastats.compute(EXAMPLE_PATH, preset=TORCHVISION_PRESET, sampling=False).stages[0]
    deltas = np.concatenate([batch.deltas for batch in batches], axis=1)
    assert deltas.std(axis=1, dtype=float) == pytest.approx(stage.std)
    with pytest.raises(deltastats.InputError, match="not measured"):
        next(run.iter_batches("roi"))


def test_derived_runs_reuse_or_recompute_the_selection(run):
    for name in ("torchvision/retinanet", "mmdet/retinanet"):
        reused, fresh = (
            run.with_recipe(tables.load_preset(name)),
            open_run(EXAMPLE_PATH, preset=name),
        )
        assert (reused.training_set is run.training_set) == name.startswith("torchvision")
        assert np.array_equal(
            *(next(variant.iter_batches("dense")).deltas for variant in (reused, fresh))
        )
    subset = run.select_images(slice(10, 20)).training_set
    assert subset.image_indices.tolist() == run.training_set.image_indices[10:20].tolist()
    assert (
        run.with_options(seed=1).training_set.random_keys.tolist()
        != run.training_set.random_keys.tolist()
    )


def test_histograms_and_stds_agree_with_the_matches_table():
    rows = deltastats.matches(EXAMPLE_PATH, preset=TORCHVISION_PRESET)
    stage = deltastats.compute(EXAMPLE_PATH, preset=TORCHVISION_PRESET).stages[0]
    # Many deltas are 0, or a rounding error below it, and count as 0.
    edges, data = np.array([-99, *INNER_EDGES, 99]) - 2e-8, stage.histograms
    for index, name in enumerate(("dx", "dy", "dw", "dh")):
        for kind in ("threshold", "forced"):
            selected_rows = rows[rows.kind == kind]
            counts = np.histogram(selected_rows[name], edges, weights=selected_rows.weight)[0]
            assert getattr(data, kind)[index] == pytest.approx(counts, abs=1)
        selected_rows = rows[rows.kind == "threshold"]
        expected_std = np.sqrt(np.cov(selected_rows[name], aweights=selected_rows.weight, ddof=0))
        assert stage.threshold_std[index] == pytest.approx(expected_std, abs=1e-6)
        extremes = rows[name].min(), rows[name].max()
        assert (data.low[index], data.high[index]) == pytest.approx(extremes, abs=1e-6)
    for density, y_column, x_column in (
        (data.shift_density, "dy", "dx"),
        (data.scale_density, "dh", "dw"),
    ):
        counts = np.histogram2d(rows[y_column], rows[x_column], edges[::4], weights=rows.weight)[0]
        assert density == pytest.approx(counts.ravel(), abs=1)


def test_group_standard_errors_are_clustered_by_image():
    options = {"preset": TORCHVISION_PRESET, "augment": False}
    rows, boxes = (
        deltastats.matches(EXAMPLE_PATH, **options),
        deltastats.boxes(EXAMPLE_PATH, **options),
    )
    stage = deltastats.compute(EXAMPLE_PATH, **options).stages[0]
    size = np.digitize(boxes.w * boxes.h, [32**2, 96**2])
    rows["size"] = rows.annotation_id.map(dict(zip(boxes.annotation_id, size, strict=True)))
    for group_index, group in enumerate(stage.groups["size"]):
        selected_rows = rows[rows["size"] == group_index]
        weight = selected_rows.weight.groupby(selected_rows.image_id).sum()
        effective_count = weight.sum() ** 2 / (weight**2).sum()
        deviation = selected_rows.dw - group.mean[2]
        assert (group.images, group.positives) == (len(weight), len(selected_rows))
        assert group.effective_images == pytest.approx(effective_count, abs=1e-3)
        for error, terms in (
            (group.mean_error[2], deviation),
            (group.std_error[2], (deviation**2 - group.std[2] ** 2) / (2 * group.std[2])),
        ):
            squares = (
                (terms * selected_rows.weight).groupby(selected_rows.image_id).sum() ** 2
            ).sum()
            expected = np.sqrt(squares * effective_count / (effective_count - 1)) / weight.sum()
            assert error == pytest.approx(expected, abs=1e-6)
    assert stage.anchor_fit.best_iou == np.histogram(boxes.best_iou, 50, (0, 1))[0].tolist()
    worst = boxes.nsmallest(10, "best_iou").best_iou
    assert [box.value for box in stage.anchor_fit.worst] == pytest.approx(worst.tolist(), abs=1e-6)


def test_low_quality_match_is_assigned_to_the_anchors_best_box():
    # The 4×4 box's best anchors are 32×32, and each has a higher IoU with the 40×40 box.
    data = make_coco([[398.0, 398, 4, 4], [380.0, 380, 40, 40]], size=(800, 800))
    (batch,) = open_run(data, preset="detectron2/faster-rcnn", augment=False).iter_batches("rpn")
    assert set(batch.training_box_indices) == {1}
    assert (batch.matches.match_types == LOW_QUALITY_MATCH).any()


def test_estimate_is_close_to_the_published_stds(report):
    np.testing.assert_allclose([stage.std for stage in report.stages[1:]], PAPER, rtol=0.09)


def test_estimate_matches_its_recorded_values(report):
    """If the simulation changes, its parameters must be refitted with tools/fit_estimate.py."""
    stages = report.stages[1:]
    assert [stage.positives for stage in stages] == pytest.approx([8530, 11614, 12169], rel=0.02)
    ranges = [[stage.std_range[0][0], stage.std_range[1][0]] for stage in stages]
    np.testing.assert_allclose(ranges, [[0.095, 0.132], [0.054, 0.104], [0.034, 0.072]], rtol=0.03)


def test_box_without_anchor_overlap_is_excluded_from_later_stages():
    overrides = {"anchors.strides": [64], "anchors.sizes": [[16]], "resize.mode": "none"}
    data = make_coco([[100.0, 100, 60, 60], [22.0, 22, 4, 4]])
    for preset, expected_box_count in ((TORCHVISION_PRESET, 1), ("mmdet/faster-rcnn", 2)):
        report = deltastats.compute(data, preset=preset, overrides=overrides, augment=False)
        assert report.data.used_boxes == expected_box_count
