"""Moments, intervals, breakdowns and their independence of input order."""

import pickle

import numpy as np
import pytest
from support import (
    EXAMPLE_PATH,
    TORCHVISION_PRESET,
    get_shared_path,
    get_stage_moments,
    make_coco,
    save_json,
    take_first_images,
)

import deltastats
from deltastats import Accumulator, Recording, compute
from deltastats.matching import stream
from deltastats.matching.matchers import anchors as anchor_stage
from deltastats.stats.histogram import sum_bin_counts


def accumulate_deltas(images, **options):
    accumulator = Accumulator(**options)
    for deltas in images:
        accumulator.add_deltas(deltas)
    return accumulator


def make_clustered_deltas(rng, image_count=60):
    """Return per-image deltas whose variance is mostly between images."""
    return [
        rng.normal(0, 0.3, 4) + rng.normal(0, 0.1, (rng.integers(1, 30), 4))
        for _ in range(image_count)
    ]


def test_cap_weights_positives_by_sampling_probability():
    images = make_clustered_deltas(np.random.default_rng(0))
    weights = np.concatenate([[min(1, 8 / len(d))] * len(d) for d in images])
    deltas, stage = np.concatenate(images), accumulate_deltas(images, cap=8).stage()
    mean = np.average(deltas, 0, weights)
    assert stage.positives == len(deltas)
    assert stage.sampled == pytest.approx(weights.sum())
    assert stage.mean == pytest.approx(mean)
    assert stage.std == pytest.approx(np.sqrt(np.average((deltas - mean) ** 2, 0, weights)))
    assert sum_bin_counts(stage.histograms).sum(axis=1) == pytest.approx(weights.sum(), abs=0.01)


def test_intervals_have_nominal_coverage_for_clustered_targets():
    rng, contains_true_value = np.random.default_rng(1), []
    for _ in range(60):
        stage = accumulate_deltas(make_clustered_deltas(rng)).stage()
        (low, high), (std_low, std_high) = (
            np.array(stage.mean_interval),
            np.array(stage.std_interval),
        )
        contains_true_value.append(
            [(low < 0) & (high > 0), (std_low < 0.1**0.5) & (std_high > 0.1**0.5)]
        )
    assert np.mean(contains_true_value, axis=(0, 2)) == pytest.approx([0.95, 0.93], abs=0.04)


def test_accumulators_merge_across_processes():
    images = make_clustered_deltas(np.random.default_rng(2))
    first, second = (
        accumulate_deltas(images[:20]),
        pickle.loads(pickle.dumps(accumulate_deltas(images[20:]))),
    )
    merged, single_pass = (first + second).stage(), accumulate_deltas(images).stage()
    assert first.images == 20
    assert (merged.positives, merged.images) == (single_pass.positives, 60)
    assert merged.std == pytest.approx(single_pass.std)
    assert merged.std_error == pytest.approx(single_pass.std_error)
    with pytest.raises(deltastats.InputError, match="same configuration"):
        first.merge(Accumulator(weights=(2, 2, 2, 2)))


def test_a_recording_saves_plots_and_compares(tmp_path, report):
    deltas = make_clustered_deltas(np.random.default_rng(3))
    recorded = Recording({"roi": accumulate_deltas(deltas, weights=(10, 10, 5, 5))}).report()
    recorded.save(tmp_path / "r.json")
    assert deltastats.Report.load(tmp_path / "r.json") == recorded
    assert recorded.stages[0].verdict.action == "change"
    assert len(recorded.plot().axes) == 4
    assert recorded.stages[0].verdict.text in recorded.to_html()
    assert [(a.name, b.name) for a, b in deltastats.compare(recorded, report).pairs] == [
        ("roi", "roi1")
    ]


def test_loss_scale_and_rms_match_the_targets():
    deltas = np.random.default_rng(4).normal([0.3, 0, 0, 0], [0.4, 0.4, 0.8, 0.8], (200, 100, 4))
    stage = accumulate_deltas(deltas, weights=(10, 10, 5, 5), beta=1).stage()
    old, new = (np.abs(deltas * w) for w in ([10, 10, 5, 5], stage.suggested_weights))
    smooth = [np.where(t < 1, t**2 / 2, t - 0.5).sum() for t in (old, new)]
    assert stage.suggested_weights == [2.5, 2.5, 1.2, 1.2]
    assert stage.rms == pytest.approx(np.sqrt((old**2).mean(axis=(0, 1))))
    assert stage.loss_scale.l1 == pytest.approx(new.sum() / old.sum(), rel=0.01)
    assert stage.loss_scale.smooth_l1 == pytest.approx(smooth[1] / smooth[0], rel=0.01)


@pytest.mark.parametrize(
    ("preset", "weights", "reasons"),
    [
        (TORCHVISION_PRESET, {"roi": [20] * 4}, ["unnormalised", "estimated"]),
        ("torchvision/ssd300", {"dense": [7, 7, 2.5, 2.5]}, ["fits"]),
        ("torchvision/ssd300", {"dense": [30, 30, 5, 5]}, ["off"]),
        ("mmdet/atss", None, ["box-loss"]),
    ],
)
def test_verdicts(preset, weights, reasons):
    verdicts = [
        stage.verdict for stage in compute(EXAMPLE_PATH, preset=preset, weights=weights).stages
    ]
    assert [v.reason for v in verdicts] == reasons
    assert [v.action == "change" for v in verdicts] == [r == "off" for r in reasons]


@pytest.mark.parametrize("preset", ["detectron2/cascade-rcnn", "original/ssd300"])
def test_output_is_independent_of_order_threads_and_chunk_size(preset, example, monkeypatch):
    expected = compute(example, preset=preset, jobs=1).to_json()
    example["images"].reverse()
    assert compute(example, preset=preset, jobs=5).to_json() == expected
    monkeypatch.setattr(stream, "BOXES_PER_CHUNK", 1500)
    monkeypatch.setattr(anchor_stage, "CANDIDATES_PER_BATCH", 3000)
    assert compute(example, preset=preset).to_json() == expected


def test_multiple_files_equal_their_concatenation(example, tmp_path, report):
    first = take_first_images(example, 80)
    rest = [
        a | {"image_id": a["image_id"] - 80} for a in example["annotations"] if a["image_id"] > 80
    ]
    second = {
        "images": [image | {"id": image["id"] - 80} for image in example["images"][80:]],
        "annotations": [a | {"category_id": 10 - a["category_id"]} for a in rest],
        "categories": [c | {"id": 10 - c["id"]} for c in example["categories"]],
    }
    both = compute([save_json(tmp_path / "a.json", first), save_json(tmp_path / "b.json", second)])
    assert get_stage_moments(both) == get_stage_moments(report)
    assert both.stages[0].groups == report.stages[0].groups


@pytest.mark.parametrize("preset", ["detectron2/faster-rcnn", "mmdet/ssd300"])
def test_augmentation_noise_is_below_the_standard_error(preset):
    stages = [compute(EXAMPLE_PATH, preset=preset, seed=seed).stages[0] for seed in range(6)]
    assert (np.std([s.std for s in stages], axis=0) < 0.6 * np.array(stages[0].std_error)).all()


@pytest.mark.parametrize("by", ["category", "size", "level"])
def test_groups_recombine_to_the_total(report, by):
    stage, frame = report.stages[0], report.to_frame(by).query("stage == 'rpn'")
    for index, (_, rows) in enumerate(frame.groupby("coordinate", sort=False)):
        rows = rows.fillna(0)
        mean = np.average(rows["mean"], weights=rows.sampled)
        mean_square = np.average(rows["std"] ** 2 + rows["mean"] ** 2, weights=rows.sampled)
        assert rows.positives.sum() == stage.positives
        assert mean == pytest.approx(stage.mean[index], abs=1e-9)
        assert np.sqrt(mean_square - mean**2) == pytest.approx(stage.std[index], abs=1e-9)
        assert np.average(rows.forced, weights=rows.boxes) == pytest.approx(stage.coverage.forced)


def test_coverage_counts_assigned_targets():
    fits, small, wide = [104, 104, 64, 64], [500, 500, 8, 8], [200, 300, 480, 40]
    data = make_coco([fits, fits, small, wide], size=(800, 800))
    stage = compute(data, preset=TORCHVISION_PRESET, augment=False).stages[0]
    coverage = stage.coverage
    # The duplicate has a best IoU of 1 but is unmatched.
    assert (coverage.boxes, coverage.threshold, coverage.forced, coverage.unmatched) == (
        4,
        0.25,
        0.5,
        0.25,
    )
    assert [box.annotation_id for box in stage.anchor_fit.worst[:2]] == [3, 4]
    assert (3.0, 0.0, 0.0, 1.0, 0.0) in stage.anchor_fit.shapes


def test_std_without_influential_boxes_matches_recomputation(example):
    example["annotations"][40]["bbox"] = [5.5, 200.5, 600.0, 2.0]
    options = {"preset": TORCHVISION_PRESET, "augment": False, "sampling": False}
    influence = compute(example, **options).stages[0].influence
    ids = [box.annotation_id for box in influence.boxes]
    assert (len(ids), ids[0]) == (10, 41)
    example["annotations"] = [a for a in example["annotations"] if a["id"] not in ids]
    assert compute(example, **options).stages[0].std == pytest.approx(
        influence.std_without, abs=1e-3
    )


def test_coco_object_equals_its_file():
    from pycocotools.coco import COCO

    path = get_shared_path("data/coco/val2014_100.json")
    assert get_stage_moments(compute(COCO(path))) == get_stage_moments(compute(path))
