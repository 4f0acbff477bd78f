"""`tune`: the settings that it changes or keeps, and its agreement with `compute`."""

import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shapes import make_scattered_dataset
from support import make_proposals, save_json, save_npz

import deltastats
from deltastats.api.measure import open_run
from deltastats.frameworks.export import EXPORTERS, find_omitted_keys
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.recipe.tables import list_preset_names, load_preset
from deltastats.stats.measurement import measure_stage
from deltastats.tuning import fitting, search_space
from deltastats.tuning.sampling import sample_boxes, split_images
from deltastats.tuning.search_space import SearchDimension
from deltastats.tuning.tuner import Tuner
from deltastats.tuning.variants import tile_images
from deltastats.utils.errors import InputError

RETINANET, RPN = "mmdet/retinanet", "mmdet/faster-rcnn"
SMALL_BOXES = make_scattered_dataset((12, 12), (18, 12), (10, 16), jitter=0.2)
WELL_MATCHED_BOXES = make_scattered_dataset((60, 60), (150, 100), (80, 120), jitter=0.3)
WITH_ANCHORS = [name for name in list_preset_names() if load_preset(name).anchors]


def tune(data, evaluate_variants=False, **keywords):
    """Run `deltastats.tune`. Unless `evaluate_variants`, skip the four variant searches."""
    with pytest.MonkeyPatch.context() as patch:
        if not evaluate_variants:
            patch.setattr(Tuner, "evaluate_variant", lambda *arguments: iter(()))
        return deltastats.tune(data, **({"augment": False, "jobs": 1} | keywords))


def get_reasons(tuning):
    return {decision.setting: decision.reason for decision in tuning.decisions}


def count_anchors_per_cell(recipe):
    return AnchorGrid(recipe, recipe.anchors).shape_counts.tolist()


def get_class_coverage(stage):
    return {group.name: group.coverage for group in stage.groups["category"]}


@pytest.fixture(scope="module")
def tuned():
    return tune(SMALL_BOXES, preset=RETINANET, evaluate_variants=True)


def test_small_boxes_change_anchors_and_thresholds(tuned):
    stage = tuned.recipe.stages["dense"]
    assert tuned.before.coverage.threshold == 0
    assert 0.5 < tuned.anchors_alone.threshold < tuned.after.coverage.threshold
    assert (stage.iou, stage.background_iou, stage.loss_weight) == (0.4, 0.3, 1)
    assert stage.weights == (1, 1, 1, 1)


def test_anchor_values_are_round_distinct_and_proportional_to_stride(tuned):
    anchors = tuned.recipe.anchors
    assert set(anchors.sizes[0]) <= set(search_space.PIXEL_SIZES) and set(anchors.ratios[0]) <= set(
        search_space.RATIOS
    )
    assert all(
        high >= 1.2 * low
        for values in (*anchors.sizes, *anchors.ratios)
        for low, high in pairwise(values)
    )
    assert np.array_equal(anchors.sizes, np.outer([1, 2, 4, 8, 16], anchors.sizes[0]))


def test_statistics_equal_compute_on_held_out_images(tuned):
    run = open_run(SMALL_BOXES, preset=RETINANET, augment=False)
    split = split_images(run)
    held_out = set(split.held_out.training_set.image_indices)
    assert held_out.isdisjoint(
        [
            *split.representative.training_set.image_indices,
            *split.class_balanced.training_set.image_indices,
        ]
    )
    assert (tuned.held_out_images, tuned.searched_images) == (13, 27)
    annotations = [
        annotation
        for annotation in SMALL_BOXES["annotations"]
        if annotation["image_id"] - 1 in held_out
    ]
    stage = deltastats.compute(
        SMALL_BOXES | {"annotations": annotations}, config=tuned.recipe, augment=False
    ).stages[0]
    assert (stage.positives, stage.std, stage.coverage) == (
        tuned.after.positives,
        tuned.after.std,
        tuned.after.coverage,
    )


def test_anchors_are_validated_on_held_out_images_only():
    """Anchors fitted to small boxes are rejected if the held-out boxes are large."""
    assert get_reasons(tune(SMALL_BOXES, preset=RPN))["anchors"] == "gain"
    split = split_images(open_run(SMALL_BOXES, preset=RPN, augment=False))
    large_boxes = open_run(WELL_MATCHED_BOXES, preset=RPN, augment=False)
    recipe, decision = fitting.fit_anchors(split._replace(held_out=large_boxes), load_preset(RPN))
    assert (decision.action, recipe.anchors) == ("keep", load_preset(RPN).anchors)


def test_search_never_receives_held_out_boxes(monkeypatch):
    run, samples = open_run(SMALL_BOXES, preset=RPN, augment=False), []

    def record_sample(space, boxes, current_anchors, threshold):
        samples.append(boxes)
        return current_anchors

    monkeypatch.setattr(fitting, "search_anchors", record_sample)
    split = split_images(run)._replace(held_out=open_run(WELL_MATCHED_BOXES, preset=RPN))
    fitting.fit_anchors(split, run.recipe)
    (boxes,) = samples
    assert (boxes.corners[2:] - boxes.corners[:2]).max() < 50


def test_tuning_is_deterministic_and_idempotent(tuned):
    assert (
        tune(SMALL_BOXES, preset=RETINANET, evaluate_variants=True, jobs=2).to_json()
        == tuned.to_json()
    )
    again = tune(SMALL_BOXES, config=tuned.recipe)
    assert (again.action, again.recipe) == ("keep", tuned.recipe)


@pytest.mark.parametrize("name", WITH_ANCHORS)
def test_every_preset_keeps_its_cost_and_is_exportable(name):
    start = load_preset(name)
    tuning = tune(
        make_scattered_dataset((300, 30), (260, 35), (200, 25), images=36),
        preset=name,
        evaluate_variants=True,
    )
    recipe = tuning.recipe
    assert (count_anchors_per_cell(recipe), recipe.anchors.strides) == (
        count_anchors_per_cell(start),
        start.anchors.strides,
    )
    assert (recipe.resize, tuning.cost.pixels, tuning.cost.anchors) == (start.resize, 1, 1)
    if "atss" in name:
        assert (tuning.action, get_reasons(tuning)["anchors"]) == ("keep", "atss")
    elif name == "tensorflow/faster-rcnn":
        assert (tuning.action, get_reasons(tuning)["anchors"]) == ("keep", "no-evidence")
    elif name == "original/faster-rcnn":
        assert recipe.anchors.ratios == start.anchors.ratios
        assert recipe.stages["rpn"].weights == (1, 1, 1, 1)
    else:
        assert get_reasons(tuning)["anchors"] == "gain"
        assert tuning.after.coverage.threshold > tuning.before.coverage.threshold
        to = start.framework if start.framework in EXPORTERS else "caffe-ssd"
        assert not find_omitted_keys(recipe, start, to)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (WELL_MATCHED_BOXES, "small-gain"),
        (make_scattered_dataset((12, 12), (14, 14), (10, 10), images=10), "too-few"),
        (make_scattered_dataset((12, 12), images=60), "too-few"),
        (make_scattered_dataset((1, 1), (1, 2), (2, 1), jitter=0), "small-gain"),
    ],
)
def test_anchors_are_kept(data, reason):
    tuning = tune(data, preset=RPN)
    assert (get_reasons(tuning)["anchors"], tuning.recipe.anchors) == (
        reason,
        load_preset(RPN).anchors,
    )


def test_thresholds_are_kept_for_large_boxes():
    stage = tune(WELL_MATCHED_BOXES, preset=RETINANET).recipe.stages["dense"]
    assert (stage.iou, stage.background_iou) == (0.5, 0.4)


def test_rpn_threshold_is_lowered_for_small_boxes():
    tiny_boxes = make_scattered_dataset((8, 8), (9, 7), (7, 9))
    stages = [
        tune(data, preset=RPN).recipe.stages["rpn"]
        for data in (tiny_boxes, SMALL_BOXES, WELL_MATCHED_BOXES)
    ]
    assert [(s.iou, s.background_iou) for s in stages] == [(0.3, 0.3), (0.5, 0.3), (0.7, 0.3)]


def test_rare_class_keeps_its_recall():
    data = make_scattered_dataset(
        *[(10, 10)] * 20, (500, 500), names=[*map(str, range(20)), "rare"]
    )
    for annotation in data["annotations"]:
        annotation["category_id"] = 21 if annotation["category_id"] == 21 else 1
    tuning = tune(data, preset=RPN)
    before, after = get_class_coverage(tuning.before), get_class_coverage(tuning.after)
    assert before["0"].unmatched > 0.9 and after["0"].unmatched < 0.1
    assert (
        after["rare"].unmatched == 0 and after["rare"].threshold >= before["rare"].threshold - 0.1
    )


def test_anchors_that_lower_a_class_recall_are_rejected(monkeypatch):
    tiny = open_run(SMALL_BOXES, preset=RPN, anchor_sizes=[8, 12, 16, 24, 32]).recipe.anchors
    monkeypatch.setattr(fitting, "search_anchors", lambda *arguments: tiny)
    tuning = tune(make_scattered_dataset((12, 12), (14, 14), (10, 10), (500, 500)), preset=RPN)
    assert (get_reasons(tuning)["anchors"], tuning.recipe.anchors) == (
        "class-loses",
        load_preset(RPN).anchors,
    )


def test_gain_in_a_single_class_changes_anchors():
    data = make_scattered_dataset(*[(100, 100)] * 11, (400, 40))
    tuning = tune(data, preset=RPN)
    before, after = (
        get_class_coverage(tuning.before)["c11"],
        get_class_coverage(tuning.after)["c11"],
    )
    assert before.unmatched > 0.5 and after.unmatched < 0.1


@pytest.mark.parametrize(
    ("variant", "pixels", "anchors"),
    [("finer-level", 1, 4), ("larger-input", 2.25, 2.25), ("more-anchors", 1, 5 / 3)],
)
def test_selected_variant_matches_its_listed_result(tuned, variant, pixels, anchors):
    (listed,) = (result for result in tuned.ways if result.name == variant)
    selected = tune(SMALL_BOXES, preset=RETINANET, **{variant.replace("-", "_"): True})
    assert (selected.anchors_alone or selected.after.coverage, selected.cost) == (
        listed.coverage,
        listed.cost,
    )
    assert (listed.cost.pixels, listed.cost.anchors) == pytest.approx((pixels, anchors), rel=0.04)
    assert not find_omitted_keys(selected.recipe, selected.start, "mmdet")


def test_tiling_preserves_box_positions():
    run = open_run(make_scattered_dataset((20, 20), (30, 10), size=(1600, 1200)), preset=RPN)
    tiles = tile_images(run, 4).training_set
    assert sorted(tiles.annotation_indices) == sorted(run.training_set.annotation_indices)
    assert (tiles.image_sizes.T == (400, 300)).all()
    x, y, width, height = run.dataset.annotations.xywh[:, tiles.annotation_indices]
    left, top = x - (x + width / 2) // 400 * 400, y - (y + height / 2) // 300 * 300
    expected = np.clip([left, top, left + width, top + height], 0, np.array([[400], [300]] * 2))
    assert tiles.corners == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["torchvision/retinanet", "mmdet/cascade-rcnn", "original/ssd300"])
def test_search_ious_equal_matcher_ious(name):
    run = open_run(
        make_scattered_dataset((30, 30), (200, 90), size=(640, 427), images=8, jitter=0.6),
        preset=name,
    )
    records = measure_stage(run, run.recipe.anchor_stage).coverage.match_records
    ious = sample_boxes(run, 10**6).compute_best_ious(run.recipe.anchors)
    assert np.sort(ious) == pytest.approx(np.sort(records.best_iou), abs=1e-3)


@given(st.lists(st.floats(1e-3, 1e4), min_size=1, max_size=12))
def test_nearest_values_are_valid_candidates(target_values):
    dimension = SearchDimension(search_space.RATIOS, min_factor=1.3)
    values = dimension.find_nearest_values(target_values)
    assert (
        len(values) == len(target_values)
        and dimension.is_valid(values)
        and set(values) <= set(dimension.candidate_values)
    )


def test_misinterpreted_box_format_skips_the_search():
    data = make_scattered_dataset((200, 200), (150, 150), (100, 100))
    for annotation in data["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["bbox"] = [x, y, x + width, y + height]
    tuning = tune(data, preset=RPN)
    assert (tuning.action, get_reasons(tuning)["anchors"]) == ("keep", "suspect-input")
    assert str(tuning).startswith("Fix the data first")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"preset": "original/rcnn"}, "no anchors to tune"),
        ({"preset": RPN, "finer_level": True}, "--finer-level is not possible"),
        ({"preset": "mmdet/ssd300", "larger_input": True}, "--larger-input is not possible"),
    ],
)
def test_unsupported_request_raises_input_error(keywords, message):
    with pytest.raises(InputError, match=message):
        tune(SMALL_BOXES, **keywords)


def test_proposals_are_rejected(tmp_path):
    path = save_npz(tmp_path / "boxes.npz", make_proposals(SMALL_BOXES))
    with pytest.raises(InputError, match="give the proposals to `compute`"):
        tune(SMALL_BOXES, proposals=path)


def test_the_command_writes_every_output(cli, tmp_path):
    data = SMALL_BOXES | {
        "categories": [c | {"name": f"<b>{c['id']}"} for c in SMALL_BOXES["categories"]]
    }
    save_json(tmp_path / "train.json", data)
    outputs = ["--output", "t.toml", "--json", "t.json", "--html", "t.html", "--plot", "t.png"]
    result = cli("tune", "train.json", "--preset", RPN, "--no-augment", *outputs, "--to", "mmdet")
    compile(result.stdout, "snippet", "exec")
    assert result.stdout == cli("export", "t.toml", "--to", "mmdet").stdout
    assert "anchor_generator.scales" in result.stdout and result.stderr.startswith(
        "Change the anchors"
    )
    sizes = json.loads((tmp_path / "t.json").read_text("utf-8"))["recipe"]["anchors"]["sizes"]
    assert np.array_equal(deltastats.Recipe.load(tmp_path / "t.toml").anchors.sizes, sizes)
    page = (tmp_path / "t.html").read_text("utf-8")
    assert "&lt;b&gt;1" in page and "<b>1" not in page
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


def test_keep_writes_the_recipe_too_and_no_output_replaces_the_data(cli, tmp_path):
    save_json(tmp_path / "train.json", WELL_MATCHED_BOXES)
    assert cli(
        "tune", "train.json", "--preset", "mmdet/atss", "--output", "t.toml"
    ).stdout.startswith("Keep")
    assert deltastats.Recipe.load(tmp_path / "t.toml") == deltastats.Recipe.preset("mmdet/atss")
    cli("tune", "train.json", "--output", "train.json", code=2)
    assert json.loads((tmp_path / "train.json").read_text()) == WELL_MATCHED_BOXES


def test_large_dataset_is_subsampled_and_includes_rare_class():
    data = make_scattered_dataset(*[(60, 60)] * 50, images=600)
    for annotation in data["annotations"]:
        annotation["category_id"] = 1
    rare = data["annotations"][::3000]
    for annotation in rare:
        annotation["category_id"] = 2
    split = split_images(open_run(data, preset=RPN))
    assert len(split.representative.training_set.annotation_indices) == 12_000
    sampled_indices = set(split.held_out.training_set.annotation_indices) | set(
        split.class_balanced.training_set.annotation_indices
    )
    assert sampled_indices >= {annotation["id"] - 1 for annotation in rare}
    assert "10,000" in str(tune(data, preset="mmdet/atss"))


def test_thin_boxes_do_not_produce_zero_width_anchors():
    data = make_scattered_dataset((12, 0.3), (10, 0.2), (14, 0.3))
    recipe = tune(
        data, preset="torchvision/faster-rcnn", overrides={"loader.skip_speck_images": False}
    ).recipe
    assert AnchorGrid(recipe, recipe.anchors).shape_sides.min() >= 0.5


def test_uneven_levels_are_not_searched():
    sizes = [[32, 40], [64], [128], [256], [512]]
    tuning = tune(SMALL_BOXES, preset=RPN, overrides={"anchors.sizes": sizes, "framework": "other"})
    assert (get_reasons(tuning)["anchors"], count_anchors_per_cell(tuning.recipe)) == (
        "uneven-levels",
        [6, 3, 3, 3, 3],
    )


def test_tensorflow_ssd_sizes_end_at_input_size_and_respect_strides():
    anchors = {
        "shapes": "ssd-layers",
        "strides": [16, 32, 64],
        "sizes": [[0.2, 0.5], [0.5, 0.8], [0.8, 1]],
        "ratios": [[1, 0.5, 2]],
    }
    overrides = {f"anchors.{key}": value for key, value in anchors.items()}
    data = make_scattered_dataset((60, 60), (70, 50), (50, 70))
    tuning = tune(data, preset="tensorflow/ssd-fpnlite320", overrides=overrides)
    sizes = tuning.recipe.anchors.sizes
    assert (get_reasons(tuning)["anchors"], sizes[-1][1]) == ("gain", 1)
    assert (np.array(sizes)[:, 0] * 320 >= [12, 24, 48]).all()


def test_classes_have_equal_weight_unless_very_rare():
    data = make_scattered_dataset(*[(60, 60)] * 10)
    for annotation in data["annotations"]:
        annotation["category_id"] = 1 if annotation["id"] > 22 else 2 if annotation["id"] > 2 else 3
    boxes = sample_boxes(open_run(data, preset=RPN, augment=False), 100)
    assert np.bincount(boxes.class_indices, boxes.box_weights) == pytest.approx(
        np.array([10, 10, 2]) / 22
    )


def test_search_keeps_a_ratio_needed_by_one_class():
    wide = [(100 * ratio**0.5, 100 / ratio**0.5) for ratio in (5, 12, 30)] * 5
    tuning = tune(make_scattered_dataset(*wide, (64, 256), jitter=0.03), preset=RPN)
    assert get_reasons(tuning)["anchors"] == "gain" and max(tuning.recipe.anchors.ratios[0]) >= 1.5


def test_weights_alone_change_only_if_miscalibrated():
    assert tune(WELL_MATCHED_BOXES, preset=RETINANET).action == "keep"
    tuning = tune(WELL_MATCHED_BOXES, preset=RETINANET, weights=[0.1, 0.1, 0.2, 0.2])
    assert [d.setting for d in tuning.decisions if d.action == "change"] == ["weights"]
    assert "% →" not in str(tuning)
