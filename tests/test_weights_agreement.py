"""Every command and output gives the same answer on the weights, and on whether to tune."""

import numpy as np
import pytest
from shapes import make_scattered_dataset
from support import save_json

import deltastats
from deltastats.api.export_source import plan_export
from deltastats.render.content.verdicts import build_report_verdicts
from deltastats.render.terminal import render_report_lines
from deltastats.tuning.tuner import Tuner
from deltastats.utils.errors import InputError

PRESETS = [
    "mmdet/retinanet",
    "detectron2/faster-rcnn",
    "torchvision/ssd300",
    "tensorflow/faster-rcnn",
    "tensorflow/ssd-fpnlite320",
    "effdet/d0",
    "mmdet/atss",
]
WELL_MATCHED_BOXES = make_scattered_dataset((60, 60), (150, 100), (80, 120), jitter=0.3)


@pytest.fixture(autouse=True)
def skip_variant_searches(monkeypatch):
    monkeypatch.setattr(Tuner, "evaluate_variant", lambda *arguments: iter(()))


def make_random_dataset(rng):
    """Return three classes of a random size and aspect ratio, sometimes too few for a search."""
    shapes = np.exp(rng.uniform(np.log(5), np.log(300)) + rng.normal(0, 0.7, (3, 2)))
    return make_scattered_dataset(*shapes, images=rng.choice([12, 40, 40, 40]), jitter=0.3)


def render_text(report, verbose):
    lines = render_report_lines(report, verbose=verbose)
    return " ".join(" ".join(line.plain for line in lines).split())


def get_weights(recipe):
    return {name: list(stage.weights) for name, stage in recipe.stages.items()}


def get_decided_weights(report):
    return {
        s.name: s.suggested_weights if s.verdict.action == "change" else s.configured_weights
        for s in report.stages
    }


def assert_outputs_repeat_the_verdicts(report):
    is_change = any(stage.verdict.action == "change" for stage in report.stages)
    (view,) = (view for view in build_report_verdicts(report) if "weights" in view.headline)
    assert view.headline == ("Change the weights" if is_change else "Keep the weights")
    assert bool(view.commands) == is_change and view.text in render_text(report, False)
    # `rescale` converts a checkpoint to the weights of this plan too.
    plan = plan_export(report, report.recipe.framework, raw=False, measured_weights=False)
    assert get_weights(plan.recipe) == get_decided_weights(report)
    snippet = " ".join(report.export(report.recipe.framework).replace("#", "").split())
    cases = {case.name: case for case in deltastats.check(report).cases}
    for stage in report.stages:
        case = cases[f"{stage.name} weights"]
        assert (case.status == "fail") == (stage.verdict.reason == "off")
        for text in (render_text(report, True), snippet, " ".join([case.reason, *case.details])):
            assert stage.verdict.text in text


@pytest.mark.parametrize("seed", range(3 * len(PRESETS)))
def test_compute_check_export_and_tune_agree(seed):
    rng, preset = np.random.default_rng(seed), PRESETS[seed % len(PRESETS)]
    data, options = deltastats.load(make_random_dataset(rng)), {"augment": False, "jobs": 1}
    changes = {}
    if seed >= 2 * len(PRESETS):
        stage_names = deltastats.Recipe.preset(preset).stages
        changes["weights"] = {name: [rng.choice([0.2, 4, 12, 60])] * 4 for name in stage_names}
    assert_outputs_repeat_the_verdicts(
        deltastats.compute(data, preset=preset, **options, **changes)
    )

    tuning = deltastats.tune(data, preset=preset, **options, **changes)
    old_weights = {"weights": get_weights(tuning.start)}
    untuned_weights = deltastats.compute(data, config=tuning.recipe, **options, **old_weights)
    assert get_weights(tuning.recipe) == get_decided_weights(untuned_weights)
    assert untuned_weights.stages[0].verdict.text in tuning.decisions[-1].text

    tuned = deltastats.compute(data, config=tuning.recipe, **options)
    assert get_decided_weights(tuned) == get_weights(tuning.recipe)
    for text in (render_text(tuned, True), str(deltastats.check(tuned)), tuned.to_json()):
        assert "deltastats tune" not in text


def test_anchors_are_fitted_again_for_a_lowered_threshold():
    data = make_random_dataset(np.random.default_rng(100))
    tuning = deltastats.tune(data, preset="torchvision/faster-rcnn-mobilenet320")
    assert [decision.action for decision in tuning.decisions[:2]] == ["change", "change"]
    assert deltastats.tune(data, config=tuning.recipe).action == "keep"


@pytest.mark.parametrize(("side", "action"), [(12, "change"), (1, "keep")])
def test_compute_recommends_tune_only_if_it_changes_something(side, action):
    data = make_scattered_dataset(*[(side, side)] * 3, jitter=0)
    text = render_text(deltastats.compute(data, preset="effdet/d0"), False)
    assert deltastats.tune(data, preset="effdet/d0").action == action
    assert "The anchors fit poorly" in text
    assert ("deltastats tune" in text) == (action == "change")
    assert ("No new anchors are suggested" in text) == (action == "keep")


@pytest.mark.parametrize(("shape", "action"), [((14, 14), "keep"), ((600, 70), "change")])
def test_rpn_with_a_hard_coded_threshold_gets_new_anchors_only_for_large_boxes(shape, action):
    tuning = deltastats.tune(make_scattered_dataset(*[shape] * 3), preset="tensorflow/faster-rcnn")
    assert tuning.action == action and tuning.recipe.stages == tuning.start.stages


def test_hard_coded_weights_are_kept_and_do_not_fail_check():
    data = make_scattered_dataset((10, 10), (40, 40), (200, 200))
    report = deltastats.compute(data, preset="tensorflow/faster-rcnn")
    assert report.stages[0].std[2] * 5 > 3 and report.stages[0].verdict.reason == "hard-coded"
    assert deltastats.check(report).passed


def test_measured_weights_are_opt_in_for_tune_and_export(cli, tmp_path):
    arguments = [
        save_json(tmp_path / "gt.json", WELL_MATCHED_BOXES),
        "--preset",
        "mmdet/faster-rcnn",
    ]
    cli("compute", *arguments, "--json", "report.json")
    summary = cli("tune", *arguments, "--measured-weights", "--output", "tuned.toml").stdout
    assert (
        summary.startswith("Change the weights")
        and "--measured-weights" in summary.split("\n\n")[0]
    )
    report = deltastats.Report.load("report.json")
    expected = {"rpn": report.stages[0].suggested_weights, "roi": [10, 10, 5, 5]}
    assert get_weights(deltastats.Recipe.load("tuned.toml")) == expected
    assert (
        get_weights(plan_export(report, "mmdet", False, measured_weights=True).recipe) == expected
    )
    snippet = cli("export", "report.json", "--to", "mmdet", "--measured-weights").stdout
    assert snippet == report.export("mmdet", measured_weights=True) != report.export("mmdet")
    assert "REPORT.json --measured-weights" in snippet
    with pytest.raises(InputError, match="--measured-weights requires a report"):
        plan_export(deltastats.Recipe.load("tuned.toml"), "mmdet", False, measured_weights=True)


def test_tune_does_not_opt_in_to_weights_that_the_config_cannot_express():
    tuning = deltastats.tune(WELL_MATCHED_BOXES, preset="effdet/d0", measured_weights=True)
    assert (tuning.decisions[-1].action, tuning.decisions[-1].reason) == ("keep", "not-writable")
