"""Presets, recipe files and overrides."""

import pytest
from support import DATA_DIRECTORY, EXAMPLE_PATH, make_coco

from deltastats import InputError, Recipe, Report, compute
from deltastats.recipe.tables import diff_recipes, list_preset_names

MMDET = (DATA_DIRECTORY / "configs/mmdet_cascade.txt").read_text()


def write_and_load(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding)
    return Recipe.load(tmp_path / name)


@pytest.mark.parametrize("name", list_preset_names())
def test_printed_preset_round_trips_and_runs(name, cli, tmp_path):
    assert name in cli("presets").stdout
    recipe = write_and_load(tmp_path, "my.toml", cli("presets", name).stdout, "utf-16")
    assert recipe == Recipe.preset(name)
    data = make_coco([[9.0, 9, 70, 90]])
    report = compute(data, config=tmp_path / "my.toml")
    assert report.stages == compute(data, preset=name).stages
    assert report.origin == "recipe file my.toml"


def test_extends_can_change_levels_and_add_stages(tmp_path):
    text = """
        extends = "mmdet/cascade-rcnn"
        anchors = { strides = [8, 32], sizes = [[24, 48], [200]] }
        stages.roi4 = { iou = 0.8, append_truth = true }
    """
    report = compute(EXAMPLE_PATH, config=write_and_load(tmp_path, "my.toml", text))
    assert [stage.name for stage in report.stages] == ["rpn", "roi1", "roi2", "roi3", "roi4"]
    assert len(report.stages[0].groups["level"]) == 2
    assert report.recipe.anchors.border == 0


def test_stored_version_1_recipe_loads():
    recipe = Recipe.load(DATA_DIRECTORY / "recipe-v1.toml")
    assert recipe == Report.load(DATA_DIRECTORY / "report-v1.json").recipe


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("anchors.ratio=1", "unknown key anchors.ratio; did you mean anchors.ratios?"),
        ("stages.rpn.wieghts=1", "did you mean stages.rpn.weights?"),
        ("zoom_out=0", "did you mean augment.zoom_out?"),
        ("stages.rpn.iou=1.5", "stages.rpn.iou: Expected `float` <= 1"),
        ("stages.rpn.weights=1,1,0,1", "stages.rpn.weights[2]"),
        ("stages.rpn.iou=nan", "stages.rpn.iou"),
        ("resize.rounding=up", "choose from float32, floor"),
        ("anchors.sizes=[[1],[2]]", "sizes has 2 entries, but strides has 5 levels"),
        ("stages.roi7.iou=0.5", "roi1, roi2"),
        ("stages.rpn.matcher=atss", "several anchors in a cell"),
        ("version=2", "upgrade deltastats"),
        ("iou", "key=value"),
        ("anchors.strides=0.5,8,16,32,64", "strides must be at least 1 pixel, got 0.5"),
        ("augment.vertical_flip=0.7", "must sum to at most 1, got 1.2"),
        pytest.param(f"stages.rpn.beta={10**400}", "stages.rpn", id="a huge number"),
    ],
)
def test_invalid_override_error_names_the_key(setting, message, cli):
    assert message in cli("compute", EXAMPLE_PATH, "--set", setting, code=2).stderr


def test_shorthand_options_agree_between_cli_and_api(cli):
    flags = "--input-size 512 --anchor-sizes 16,32,64,128,256 --anchor-ratios 0.3,1 --iou rpn=0.6"
    flags += " --weights roi1=8,8,4,4 --set anchors.offset=0.5 --json -"
    report = Report.from_json(cli("compute", EXAMPLE_PATH, *flags.split()).stdout)
    assert report == compute(
        EXAMPLE_PATH,
        input_size=512,
        anchor_sizes=[16, 32, 64, 128, 256],
        anchor_ratios=[0.3, 1],
        iou={"rpn": 0.6},
        weights={"roi1": [8, 8, 4, 4]},
        overrides={"anchors.offset": 0.5},
    )
    assert (report.recipe.resize.size, report.recipe.augment.sizes) == ((512, 1333), ())
    assert report.recipe.anchors.sizes[0] == (16,)
    assert report.stages[1].configured_weights == [8, 8, 4, 4]
    assert "stages.rpn.iou: 0.7 → 0.6" in report.changes


def test_recipe_diff_applies_key_filter():
    first, second = Recipe.preset("mmdet/faster-rcnn"), Recipe.preset("detectron2/faster-rcnn")
    lines = diff_recipes(first, second, key_filter=lambda key: key == "framework")
    assert lines == ["framework: mmdet → detectron2"]


def test_mmdet_config_and_its_class_list(tmp_path):
    recipe = write_and_load(tmp_path, "config.py", MMDET)
    assert recipe.anchors.sizes == ((32,), (64,))
    assert [(stage.iou, stage.cap, stage.weights[0]) for stage in recipe.stages.values()] == [
        (0.6, 0, 1),
        (0.5, 64, 10),
        (0.65, 64, 20),
    ]
    assert (recipe.augment.sizes, recipe.augment.vertical_flip) == (
        ((500, 1000), (600, 1000)),
        0.25,
    )
    report = compute(EXAMPLE_PATH, config=tmp_path / "config.py")
    assert [group.name for group in report.stages[0].groups["category"]] == ["car", "bus"]
    assert report.origin == "MMDetection config config.py"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", "extends = 'mmdet/cascade'", "did you mean mmdet/cascade-rcnn"),
        ("c.toml", "name = 'mine'", "not a whole recipe"),
        ("c.toml", "[stages", "not valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_recipe_file_raises_input_error(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_and_load(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "text", "step"),
    [
        ("c.py", MMDET.replace("LoadImageFromFile", "Mosaic"), "Mosaic"),
        ("c.yaml", "INPUT: {MOSAIC: {ENABLED: true}}", "INPUT.MOSAIC"),
    ],
    ids=["mmdet", "detectron2"],
)
def test_unsupported_augmentation_requires_no_augment(name, text, step, cli, tmp_path):
    (tmp_path / name).write_text(text)
    message = cli("compute", EXAMPLE_PATH, "--config", name, code=2).stderr
    assert step in message and "--no-augment" in message
    assert "not augmented" in cli("compute", EXAMPLE_PATH, "--config", name, "--no-augment").stdout
