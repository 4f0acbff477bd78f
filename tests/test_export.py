"""`export`: the settings that it reads from a report or a recipe file, and their base."""

import copy
import json

import pytest
import yaml
from support import DATA_DIRECTORY, EXAMPLE_PATH, take_first_images

import deltastats
from deltastats.recipe.overrides import apply_overrides

USER_CONFIG = """\
# My detector.
MODEL:
  WEIGHTS: mine.pth  # keep
  META_ARCHITECTURE: RetinaNet
  BACKBONE:
    NAME: build_retinanet_resnet_fpn_backbone
  ANCHOR_GENERATOR:
    SIZES: !!python/object/apply:eval ["[[x] for x in [32, 64, 128, 256, 512]]"]
    ASPECT_RATIOS:
    - - 1.0
      - 2.0  # tall
  # The head.
  RETINANET:
    NUM_CLASSES: 5
SOLVER: {BASE_LR: 0.01}"""


@pytest.fixture(scope="module")
def data():
    return take_first_images(json.loads(EXAMPLE_PATH.read_text()), 30)


def parse_model_section(snippet):
    return yaml.safe_load(snippet)["MODEL"]


def test_export_uses_suggested_weights_unless_raw(report):
    kept, raw = (parse_model_section(report.export("detectron2", raw)) for raw in (False, True))
    should_change = report.stages[0].verdict.action == "change"
    expected = report.stages[0].suggested_weights if should_change else [1, 1, 1, 1]
    assert kept["RPN"] == {"BBOX_REG_WEIGHTS": pytest.approx(expected)}
    assert raw["RPN"]["BBOX_REG_WEIGHTS"] == pytest.approx(report.stages[0].weights, rel=1e-5)
    for snippet in (kept, raw):
        assert snippet["ROI_BOX_CASCADE_HEAD"]["BBOX_REG_WEIGHTS"][2] == [30, 30, 15, 15]


def test_suggested_weights_replace_the_configured_weights(data, cli):
    report = deltastats.compute(data, preset="mmdet/ssd300", weights=[40, 40, 20, 20])
    assert report.stages[0].verdict.action == "change"
    report.stages[0].suggested_weights = [2.0, 4.0, 5.0, 10.0]
    report.save("r.json")
    snippet = cli("export", "r.json", "--to", "MMDetection").stdout
    assert 'bbox_head.bbox_coder.target_stds", [0.5, 0.25, 0.2, 0.1])' in snippet
    assert "loss scale by 0.2,0.4,1,2" in snippet


@pytest.mark.parametrize("to", ["matterport", "mmdet", "torchvision", "tensorflow", "caffe-ssd"])
def test_keep_verdict_exports_nothing_to_another_framework(to, report):
    kept = copy.deepcopy(report)
    for stage in kept.stages:
        stage.verdict.action = "keep"
    assert all(line.startswith("#") for line in kept.export(to).splitlines())
    assert not all(line.startswith("#") for line in kept.export("matterport", True).splitlines())


def test_report_exports_after_its_config_is_deleted(data, tmp_path, cli):
    (config := tmp_path / "mine.yaml").write_text(USER_CONFIG)
    deltastats.compute(data, config=config, anchor_ratios=[0.3, 1, 3], iou=0.45).save("r.json")
    config.unlink()
    snippet = cli("export", "r.json", "--to", "detectron2").stdout
    assert set(yaml.safe_load(snippet)) == {"MODEL"}
    assert parse_model_section(snippet)["ANCHOR_GENERATOR"]["ASPECT_RATIOS"] == [[0.3, 1, 3]]
    assert parse_model_section(snippet)["RETINANET"]["IOU_THRESHOLDS"] == [0.4, 0.45]
    assert '# _BASE_: "mine.yaml"' in snippet


def test_version_1_report_exports_its_listed_changes():
    stored = json.loads((DATA_DIRECTORY / "report-v1.json").read_text())
    stored["recipe"]["anchors"]["ratios"] = [[0.25, 1]]
    stored["recipe"]["stages"]["rpn"]["iou"] = 0.6
    stored["changes"] += [
        "anchors.ratios: ((0.5, 1, 2),) → ((0.25, 1.0),)",
        "stages.rpn.iou: 0.7 → 0.6",
    ]
    snippet = deltastats.Report.from_json(json.dumps(stored)).export("detectron2")
    assert parse_model_section(snippet)["ANCHOR_GENERATOR"]["ASPECT_RATIOS"] == [[0.25, 1]]
    assert parse_model_section(snippet)["RPN"]["IOU_THRESHOLDS"] == [0.3, 0.6]
    assert parse_model_section(snippet)["ROI_BOX_CASCADE_HEAD"]["IOUS"] == [0.5, 0.6]
    assert "NOT WRITTEN: stages.roi1.normalise = whiten" in snippet
    assert "states no background threshold" in snippet
    assert "anchors per cell change from 3 to 2" in snippet.replace("\n#", "")


def test_a_recording_exports_its_measured_weights():
    rpn = deltastats.Accumulator(source="anchors")
    rpn.add_deltas([[0.5, 0.25, 0.2, 0.1], [-0.5, -0.25, -0.2, -0.1]])
    snippet = deltastats.Recording({"rpn": rpn}).report().export("detectron2", raw=True)
    assert parse_model_section(snippet) == {"RPN": {"BBOX_REG_WEIGHTS": [2, 4, 5, 10]}}


PRESET_TOML = deltastats.Recipe.preset("detectron2/retinanet").to_toml()


@pytest.mark.parametrize(
    "text",
    [
        'extends = "detectron2/retinanet"\nstages.dense.iou = 0.45',
        PRESET_TOML.replace("\niou = 0.5", "\niou = 0.45"),
    ],
    ids=["extends", "printed and edited"],
)
def test_a_recipe_file_is_compared_with_its_preset(text, data, tmp_path, cli):
    (tmp_path / "my.toml").write_text(text)
    snippet = cli("export", "my.toml", "--to", "detectron2").stdout
    expected = {"IOU_THRESHOLDS": [0.4, 0.45], "IOU_LABELS": [0, -1, 1]}
    assert yaml.safe_load(snippet) == {"MODEL": {"RETINANET": expected}}
    report = deltastats.compute(data, config=tmp_path / "my.toml")
    assert parse_model_section(report.export("detectron2"))["RETINANET"].items() >= expected.items()


@pytest.mark.parametrize(
    ("source", "expected_kind"),
    [
        ({}, "default-preset"),
        ({"preset": "detectron2/retinanet"}, "preset"),
        ({"config": "mine.yaml"}, "framework-config"),
        ({"config": "my.toml"}, "recipe-file"),
        ({"config": deltastats.Recipe.preset("detectron2/retinanet")}, "recipe-object"),
    ],
)
def test_origin_kind_is_stored_or_derived(source, expected_kind, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(USER_CONFIG)
    (tmp_path / "my.toml").write_text(PRESET_TOML.replace("\niou = 0.5", "\niou = 0.45"))
    report = deltastats.compute(data, **source)
    stored = report.to_dict()
    assert stored.pop("origin_kind") == expected_kind
    old_report = deltastats.Report.from_json(json.dumps(stored))
    assert old_report.get_origin_kind().value == expected_kind
    assert old_report.export("detectron2") == report.export("detectron2")
    assert old_report.to_dict() == stored


def test_export_does_not_depend_on_the_origin_text(data, tmp_path):
    (tmp_path / "my.toml").write_text(PRESET_TOML.replace("\niou = 0.5", "\niou = 0.45"))
    report = deltastats.compute(data, config=tmp_path / "my.toml")
    report.origin = "preset"
    assert parse_model_section(report.export("detectron2"))["RETINANET"]["IOU_THRESHOLDS"] == [
        0.4,
        0.45,
    ]


def test_a_version_1_recipe_differs_only_where_it_was_changed(cli):
    snippet = cli("export", DATA_DIRECTORY / "recipe-v1.toml", "--to", "detectron2").stdout
    assert "NOT WRITTEN: stages.roi1.normalise = whiten (" in snippet
    assert set(parse_model_section(snippet)) == {"ROI_BOX_CASCADE_HEAD", "ROI_HEADS"}


def test_manual_edit_to_a_config_recipe_is_exported(tmp_path, cli):
    (tmp_path / "mine.yaml").write_text(USER_CONFIG)
    tuned = apply_overrides(deltastats.Recipe.load("mine.yaml"), {"anchors.ratios": [[3]]})
    text = deltastats.Recipe.from_spec(tuned).to_toml().replace("\niou = 0.5", "\niou = 0.45")
    (tmp_path / "tuned.toml").write_text(text)
    keys = parse_model_section(cli("export", "tuned.toml", "--to", "detectron2").stdout)
    assert keys["ANCHOR_GENERATOR"]["ASPECT_RATIOS"] == [[3]]
    assert keys["RETINANET"]["IOU_THRESHOLDS"] == [0.4, 0.45]


TUNED_RECIPE = """\
extends = "detectron2/retinanet"
anchors = { sizes = [[9]], ratios = [[3]], offset = 0.5 }
stages.dense = { weights = [5, 5, 2, 2], loss_weight = 2 }
augment.flip = 0
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_into_preserves_other_keys_and_comments(line_end, tmp_path, cli):
    (tmp_path / "tuned.toml").write_text(TUNED_RECIPE)
    (tmp_path / "mine.yaml").write_bytes(USER_CONFIG.replace("\n", line_end).encode())
    result = cli("export", "tuned.toml", "--to", "detectron2", "--into", "mine.yaml")
    assert result.stdout.partition("# My detector.\n")[2] == (
        "MODEL:\n"
        "  WEIGHTS: mine.pth  # keep\n"
        "  META_ARCHITECTURE: RetinaNet\n"
        "  BACKBONE:\n"
        "    NAME: build_retinanet_resnet_fpn_backbone\n"
        "  ANCHOR_GENERATOR:\n"
        "    OFFSET: 0.5\n"
        "    SIZES: [[9]]\n"
        "    ASPECT_RATIOS: [[3]] # tall\n"
        "  # The head.\n"
        "  RETINANET:\n"
        "    BBOX_REG_WEIGHTS: [5.0, 5.0, 2.0, 2.0]\n"
        "    NUM_CLASSES: 5\n"
        "SOLVER: {BASE_LR: 0.01}\n"
        "INPUT:\n"
        '  RANDOM_FLIP: "none"\n'
    )
    assert "NOT WRITTEN: stages.dense.loss_weight" in result.stderr


def test_into_nests_new_keys_where_several_sections_end_together(tmp_path, cli):
    (tmp_path / "tuned.toml").write_text(TUNED_RECIPE)
    (tmp_path / "mine.yaml").write_text("MODEL:\n    RETINANET:\n        NUM_CLASSES: 5")
    merged, standalone = (
        yaml.safe_load(cli("export", "tuned.toml", "--to", "detectron2", *into).stdout)
        for into in (["--into", "mine.yaml"], [])
    )
    standalone["MODEL"]["RETINANET"]["NUM_CLASSES"] = 5
    assert merged == standalone


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("--to detectron --raw", "", "Did you mean detectron2"),
        ("--to mmdet --raw", "", "requires a report"),
        ("--to mmdet --into mine.yaml", "", "for Detectron2"),
        ("--to detectron2 --into absent.yaml", "", "absent.yaml"),
        ("--to detectron2 --into mine.yaml", "", "not a Detectron2 config"),
        ("--to detectron2 --into mine.yaml", "MODEL: [", "not valid YAML"),
        ("--to detectron2 --into mine.yaml", "MODEL: 1", "MODEL must be a mapping"),
    ],
)
def test_invalid_arguments_exit_with_an_error_message(arguments, config, message, tmp_path, cli):
    (tmp_path / "tuned.toml").write_text(TUNED_RECIPE)
    (tmp_path / "mine.yaml").write_text(config)
    result = cli("export", "tuned.toml", *arguments.split(), code=2)
    assert message.lower() in " ".join(result.stderr.split()).lower()
    assert not result.stdout


def test_line_breaks_in_a_recipe_name_stay_inside_the_comment(tmp_path, cli):
    name = json.dumps("a\nraise SystemExit\u2028MODEL: 1\u0085b.yaml")
    (tmp_path / "my.toml").write_text(PRESET_TOML.replace('"detectron2/retinanet"', name))
    compile(snippet := cli("export", "my.toml", "--to", "mmdet").stdout, "snippet", "exec")
    assert "\nraise" not in snippet
    assert "RETINANET" in parse_model_section(cli("export", "my.toml", "--to", "detectron2").stdout)
