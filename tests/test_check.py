"""`check` and `compare`: rules, project settings, baselines and drift."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from support import (
    EXAMPLE_PATH,
    TORCHVISION_PRESET,
    get_shared_path,
    make_proposals,
    save_json,
    save_npz,
)

import deltastats
from deltastats.recipe.tables import list_preset_names

SSD = ("--preset", "torchvision/ssd300")


def halve_box_sizes(data, category=None):
    for annotation in data["annotations"]:
        if category in (None, annotation["category_id"]):
            annotation["bbox"][2:] = [side / 2 for side in annotation["bbox"][2:]]
    return data


@pytest.fixture
def invalid_path(example, tmp_path):
    example["annotations"][5]["bbox"][2] = 0
    return save_json(tmp_path / "broken.json", example)


@pytest.mark.parametrize("preset", list_preset_names())
def test_stock_presets_pass_on_val2017(preset):
    report = deltastats.compute(get_shared_path("data/coco/val2017_boxes.json"), preset=preset)
    assert deltastats.check(report).passed


def test_an_error_finding_fails_in_every_output(cli, invalid_path, tmp_path):
    result = cli("check", invalid_path, "--junit", "j.xml", "--markdown", "-", code=1)
    assert "\n## deltastats check failed" in result.stdout
    assert "FAIL degenerate-box" in result.stderr
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    (failure,) = suite.iterfind("testcase/failure")
    assert (suite.get("failures"), int(suite.get("tests"))) == ("1", len(suite))
    assert "annotation 6" in failure.text
    cli("check", invalid_path, "--accept", "degenerate-box")


def test_only_measured_normalised_stages_fail_on_weights(cli, example, tmp_path):
    wrong = ("check", EXAMPLE_PATH, "--preset", TORCHVISION_PRESET, "--weights", "roi=30,30,5,5")
    cli(*wrong)
    measured = ("--proposals", save_npz(tmp_path / "p.npz", make_proposals(example)))
    assert "more than 2× off 1: dx" in cli(*wrong, *measured, code=1).stdout
    cli(*wrong, *measured, "--tolerance", 4)
    cli("check", EXAMPLE_PATH, *SSD, "--weights", "2,2,1,1", code=1)


def test_flags_override_pyproject_settings(cli, invalid_path, tmp_path):
    settings = (
        '[tool.deltastats]\npreset = "mmdet/ssd300"\naccept = ["degenerate-box"]\ntolerance = 1.1\n'
    )
    (tmp_path / "pyproject.toml").write_text(settings)
    assert "mmdet/ssd300" in cli("check", invalid_path, code=1).stdout
    cli("check", invalid_path, "--tolerance", 3)
    assert TORCHVISION_PRESET in cli("check", invalid_path, "--preset", TORCHVISION_PRESET).stdout
    for line, message in {
        "tolerence = 2": "did you mean tool.deltastats.tolerance",
        "drift.sdt = 1": "did you mean std",
        'accept = ["degenerate"]': "did you mean degenerate-box",
    }.items():
        (tmp_path / "pyproject.toml").write_text(f"[tool.deltastats]\n{line}")
        assert message in cli("check", invalid_path, code=2).stderr


def test_drift_from_a_baseline_fails_and_names_the_category(cli, example, tmp_path, report):
    report.save("base.json")
    cli("check", EXAMPLE_PATH, "--baseline", "base.json")
    shrunk = save_json(tmp_path / "shrunk.json", halve_box_sizes(example, category=3))
    assert "category bus" in cli("check", shrunk, "--baseline", "base.json", code=1).stdout
    loose_limits = [
        argument
        for name in ("mean", "std", "shape", "coverage", "size")
        for argument in ("--drift", f"{name}=9")
    ]
    cli("check", shrunk, "--baseline", "base.json", *loose_limits)


def test_a_baseline_of_another_recipe_is_refused(cli, report):
    report.save("base.json")
    arguments = ("check", EXAMPLE_PATH, "--baseline", "base.json")
    assert "stages.rpn.iou: 0.7 → 0.6" in cli(*arguments, "--iou", "rpn=0.6", code=2).stderr
    assert "augment: True → False" in cli(*arguments, "--no-augment", code=2).stderr


def test_a_change_of_shape_alone_is_drift():
    rng = np.random.default_rng(0)

    def make_report(draw):
        accumulator = deltastats.Accumulator()
        for _ in range(1500):
            accumulator.add_deltas(draw((2, 4)))
        return deltastats.Recording({"roi": accumulator}).report()

    normal, bimodal = (
        make_report(rng.standard_normal),
        make_report(lambda shape: rng.choice([-1.0, 1.0], shape)),
    )
    assert {shift.what[:5] for shift in deltastats.compare(normal, bimodal).drift} == {"shape"}


def test_random_halves_do_not_drift():
    data = json.loads(get_shared_path("data/coco/val2017_boxes.json").read_bytes())
    ids = [image["id"] for image in data["images"]]
    for size in (100, 400, 2500):
        halves = np.random.default_rng(size).permutation(ids)[: 2 * size].reshape(2, -1).tolist()
        sides = [
            [a for a in data["annotations"] if a["image_id"] in half] for half in map(set, halves)
        ]
        assert not deltastats.compare(
            *(deltastats.compute(data | {"annotations": s}) for s in sides)
        ).drift


def test_compare_measures_annotations_with_the_reports_recipe(cli, example, tmp_path):
    cli("compute", EXAMPLE_PATH, *SSD, "--no-augment", "--json", "a.json")
    same = cli("compare", "a.json", EXAMPLE_PATH).stdout
    assert same.startswith("No drift") and "differently" not in same
    outputs = (
        "--plot",
        "c.svg",
        "--html",
        "c.html",
        "--csv",
        "c.csv",
        "--markdown",
        "c.md",
        "--json",
        "c.json",
    )
    changed = save_json(tmp_path / "b.json", halve_box_sizes(example))
    assert "\nDrift: " in cli("compare", "a.json", changed, *outputs, "--by", "size").stdout
    assert json.loads((tmp_path / "c.json").read_text())["drift"]
    assert all("Drift" in (tmp_path / name).read_text() for name in ("c.svg", "c.html", "c.md"))
    assert "\nB,dense,anchors,size,small" in (tmp_path / "c.csv").read_text()


def test_a_preset_mismatch_names_both_presets(cli):
    cli("compute", EXAMPLE_PATH, *SSD, "--no-augment", "--json", "ssd.json")
    cli("compute", EXAMPLE_PATH, "--preset", "original/rcnn", "--json", "rcnn.json")
    message = cli("check", EXAMPLE_PATH, "--baseline", "rcnn.json", *SSD, code=2).stderr
    assert "recipe: original/rcnn → torchvision/ssd300" in message and "set no detector" in message
    message = cli("compare", "ssd.json", "rcnn.json", code=2).stderr
    assert "torchvision/ssd300 (dense)" in message and "same preset" in message


def test_the_baselines_recipe_is_the_default(cli, tmp_path):
    cli(
        "compute",
        EXAMPLE_PATH,
        *SSD,
        "--iou",
        0.4,
        "--no-augment",
        "--seed",
        3,
        "--json",
        "base.json",
    )
    cli("check", EXAMPLE_PATH, "--baseline", "base.json", "--json", "now.json")
    before, after = (deltastats.Report.load(name) for name in ("base.json", "now.json"))
    assert (after.recipe, after.changes, after.stages) == (
        before.recipe,
        before.changes,
        before.stages,
    )
    # A project's own detector is not silently replaced.
    (tmp_path / "pyproject.toml").write_text('[tool.deltastats]\npreset = "mmdet/atss"')
    assert "mmdet/atss" in cli("check", EXAMPLE_PATH, "--baseline", "base.json", code=2).stderr


def test_measurement_options_are_rejected_for_two_reports(cli, report, tmp_path):
    report.save("a.json")
    arguments = ("compare", "a.json", "a.json")
    for option in (SSD, ("--iou", "rpn=0.6"), ("--no-augment",), ("--box-format", "xyxy")):
        assert f"{option[0]} would have no effect" in cli(*arguments, *option, code=2).stderr
    cli(*arguments, "--preset", report.recipe.name)
    (tmp_path / "pyproject.toml").write_text('[tool.deltastats]\npreset = "mmdet/atss"')
    cli(*arguments)


def test_badly_scaled_weights_in_the_baseline_are_known():
    scaled = deltastats.compute(EXAMPLE_PATH, preset=SSD[1], weights=(2, 2, 1, 1), augment=False)
    assert not deltastats.check(scaled).passed
    result = deltastats.check(scaled, scaled)
    assert result.passed
    assert [case.name for case in result.cases if case.status == "known"].count(
        "dense weights"
    ) == 1


def test_check_and_compare_accept_reports_paths_and_datasets(example, tmp_path):
    keywords = {"preset": "torchvision/retinanet", "augment": False}
    deltastats.compute(EXAMPLE_PATH, **keywords).save(tmp_path / "report.json")
    earlier = [tmp_path / "report.json", str(EXAMPLE_PATH), deltastats.load(EXAMPLE_PATH)]
    example["annotations"][5]["bbox"][2] = 0
    for baseline in earlier:
        result = deltastats.check(deltastats.load(example), baseline, **keywords)
        assert [case.name for case in result.failures] == ["degenerate-box"]
        paired = deltastats.compare(baseline, example, **keywords).pairing
        assert (paired is None) == (baseline is earlier[0])
    assert deltastats.check(earlier[0]).passed


def test_sides_with_equal_file_names_get_distinct_names(example, tmp_path):
    for directory in ("old", "new"):
        (tmp_path / directory).mkdir()
        save_json(tmp_path / directory / "train.json", example)
    old, new = (tmp_path / directory / "train.json" for directory in ("old", "new"))
    keywords = {"preset": "torchvision/retinanet", "augment": False}
    assert deltastats.compare(old, new, **keywords).names == ("old/train.json", "new/train.json")
    assert len(set(deltastats.compare(example, example, **keywords).names)) == 2
