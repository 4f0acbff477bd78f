"""`export` and `tune` with `--output CONFIG`. Each config is read back with `--config`."""

import ast
from pathlib import Path

import pytest
from frameworks import pasting
from support import DATA_DIRECTORY, EXAMPLE_PATH

from deltastats import Recipe
from deltastats.frameworks import stock_configs
from deltastats.frameworks.export_plan import ExportPlan
from deltastats.frameworks.tensorflow.text_editing import set_proto_fields
from deltastats.recipe.overrides import apply_overrides

CASCADE_TEXT = (DATA_DIRECTORY / "configs/mmdet_cascade.txt").read_text()
CASCADE_CHANGES = (
    {"resize.size": [256, 400], "augment.sizes": [[200, 400], [256, 400]]}
    | {"anchors.ratios": [[0.25, 1, 4]]}
    | pasting.make_stage_overrides("rpn", iou=0.55, background_iou=0.3)
    | pasting.make_stage_overrides("roi2", weights=(16, 16, 8, 8), loss_weight=0.5)
)
DETECTRON2_TEXT = "MODEL:\n  META_ARCHITECTURE: GeneralizedRCNN\n"
FINER_LEVEL = pasting.TENSORFLOW_CHANGES["ssd-fpnlite320"]


def write_base(name, text):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def save_recipe(base, overrides):
    recipe = Recipe.from_spec(apply_overrides(base, overrides))
    recipe.save("new.toml")
    return recipe


def assert_reads_back(path, recipe):
    changed_keys = ExportPlan(Recipe.load(path), recipe).changed_keys
    # The export states the background threshold that the base's RoI stages leave implicit.
    assert set(changed_keys) <= {"stages.roi1.background_iou", "stages.roi2.background_iou"}


def read_tensorflow_text(name):
    return (DATA_DIRECTORY / f"configs/tensorflow/{name}.config").read_text()


@pytest.mark.parametrize("output", ["tuned.py", "mine/tuned.py", "other/tuned.py"])
def test_mmdet_config_inherits_with_plain_overrides(output, cli):
    base_path = write_base("mine/base.py", CASCADE_TEXT)
    Path("other").mkdir()
    recipe = save_recipe(Recipe.load(base_path), CASCADE_CHANGES)
    cli("export", "new.toml", "--to", "mmdet", "--config", base_path, "--output", output)
    assert_reads_back(output, recipe)
    text = Path(output).read_text()
    assert {type(statement) for statement in ast.parse(text).body} == {ast.Assign}
    assert "model = dict(" in text and "None" not in text
    assert "bbox_head[1].bbox_coder.target_stds = [0.0625, 0.0625, 0.125, 0.125]" in text
    assert "anchor_generator=dict(" in text and "strides" not in text


def test_mmdet_config_imports_a_pure_python_base(cli):
    text = f"from mmdet.models import FPN\n{CASCADE_TEXT}"
    recipe = save_recipe(Recipe.load(write_base("base.py", text)), CASCADE_CHANGES)
    Path("new").mkdir()
    cli("export", "new.toml", "--to", "mmdet", "--output", "new/tuned.py")
    assert "    from ..base import *\n" in Path("new/tuned.py").read_text()
    assert_reads_back("new/tuned.py", recipe)


def test_mmdet_preset_inherits_from_the_stock_config(cli, monkeypatch):
    monkeypatch.setattr(stock_configs, "find_package_directories", lambda *_: [])
    save_recipe(Recipe.preset("mmdet/cascade-rcnn"), CASCADE_CHANGES)
    result = cli("export", "new.toml", "--to", "mmdet", "--output", "tuned.py")
    text = Path("tuned.py").read_text()
    assert "_base_ = 'mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py'" in text
    assert "NOT WRITTEN: resize.size" in result.stderr


def test_detectron2_config_inherits_from_a_config_found_by_name(cli):
    base_path = write_base("base.yaml", DETECTRON2_TEXT)
    recipe = save_recipe(Recipe.load(base_path), {"stages.roi.weights": [8, 8, 4, 4]})
    cli("export", "new.toml", "--to", "detectron2", "--output", "tuned.yaml")
    assert '\n_BASE_: "base.yaml"\n' in Path("tuned.yaml").read_text()
    assert_reads_back("tuned.yaml", recipe)
    base_path.write_text(f"{DETECTRON2_TEXT}  RPN:\n    IOU_THRESHOLDS: [0.2, 0.4]\n")
    arguments = ("export", "new.toml", "--to", "detectron2", "--output", "tuned.yaml")
    assert "give it with --config" in cli(*arguments, code=2).output
    cli(*arguments, "--config", base_path)
    assert "The base config differs" in Path("tuned.yaml").read_text()


@pytest.mark.parametrize("name", pasting.TENSORFLOW_CHANGES)
@pytest.mark.parametrize("has_snippet", [False, True])
def test_tensorflow_config_is_an_edited_copy(name, has_snippet, cli):
    text = read_tensorflow_text(name)
    base = Recipe.load(write_base("base.config", text))
    if has_snippet:
        text += save_recipe(base, {"anchors.ratios": [[0.25, 1, 4]]}).export("tensorflow")
    recipe = save_recipe(
        Recipe.load(write_base("base.config", text)), pasting.TENSORFLOW_CHANGES[name]
    )
    cli("export", "new.toml", "--to", "tensorflow", "--output", "tuned.config")
    new_text, actual = Path("tuned.config").read_text(), Recipe.load("tuned.config")
    assert text.splitlines()[0] in new_text
    assert new_text.count("\nmodel {") == 1 + has_snippet
    assert actual.stages == recipe.stages and actual.resize == recipe.resize
    for key in ("sizes", "ratios"):
        values, expected = (sum(getattr(r.anchors, key), ()) for r in (actual, recipe))
        assert values == pytest.approx(expected)


def test_set_proto_fields_keeps_other_text():
    text = 'a {  # note\n  b: [1, 2],\n  b: 3\n  c: "x" "y"\n  d < e: 1 >\n  l: [{ m: [1] }]\n}'
    fields = {"a": {"b": [4], "d": {"f": 2}, "g": {"h": 5}}, "z": 1}
    assert set_proto_fields(text, fields) == (
        'a {  # note\n  b: [4]\n  \n  c: "x" "y"\n  d < e: 1 f: 2 >\n  l: [{ m: [1] }]\n'
        "  g {\n    h: 5\n  }\n}\nz: 1\n"
    )


def test_tensorflow_export_keeps_bifpn(cli):
    text = read_tensorflow_text("ssd-fpnlite320").replace("  fpn {", "  bifpn {")
    save_recipe(Recipe.load(write_base("base.config", text)), FINER_LEVEL)
    cli("export", "new.toml", "--to", "tensorflow", "--output", "tuned.config")
    snippet = cli("export", "new.toml", "--to", "tensorflow").stdout
    for exported in (snippet, Path("tuned.config").read_text()):
        assert " bifpn {" in exported and " fpn {" not in exported


@pytest.mark.parametrize(
    ("checkpoint_type", "expected_keys"),
    [
        ("classification", []),
        ("detection", ["run_fine_tune_checkpoint_dummy_computation: False"]),
        ("full", ['checkpoint_type: "detection"', "dummy_computation: False"]),
    ],
)
def test_tensorflow_export_sets_the_restore_keys(checkpoint_type, expected_keys, cli):
    text = read_tensorflow_text("ssd-fpnlite320")
    text += f'train_config {{ fine_tune_checkpoint_type: "{checkpoint_type}" }}'
    base = Recipe.load(write_base("base.config", text))
    snippet = save_recipe(base, FINER_LEVEL).export("tensorflow")
    assert snippet.partition("\ntrain_config {")[2].count(":") == len(expected_keys)
    assert all(key in snippet for key in expected_keys)
    assert "train_config" not in save_recipe(base, {"stages.dense.iou": 0.6}).export("tensorflow")


def test_effdet_snippet_replaces_the_loader_only_for_new_shapes(cli):
    base = Recipe.preset("effdet/d0")
    for ratios, is_replaced in (([0.3, 1, 3], False), ([0.25, 0.5, 1, 2, 4], True)):
        snippet = save_recipe(base, {"anchors.ratios": [ratios]}).export("effdet")
        assert ("effdet_factory.load_pretrained =" in snippet) == is_replaced


def test_tune_writes_a_config_or_a_recipe_by_suffix(cli):
    base_path = write_base("base.py", CASCADE_TEXT)
    arguments = ("tune", EXAMPLE_PATH, "--config", base_path, "--iou", "rpn=0.45", "--output")
    assert "deltastats_set" in cli(*arguments, "tuned.toml", "--to", "mmdet").stdout
    assert "deltastats_set" not in cli(*arguments, "tuned.py", "--to", "mmdet").stdout
    actual, expected = Recipe.load("tuned.py"), Recipe.load("tuned.toml")
    assert actual.stages["rpn"].iou == expected.stages["rpn"].iou != 0.6
    assert "requires --to" in cli(*arguments, "other.py", code=2).output


def test_users_configs_are_never_replaced(cli):
    write_base("root.py", CASCADE_TEXT)
    base_path = write_base("base.py", "_base_ = 'root.py'\n")
    save_recipe(Recipe.load(base_path), CASCADE_CHANGES)
    arguments = ("export", "new.toml", "--to", "mmdet", "--output")
    for name in ("base.py", "root.py"):
        assert "is an input" in cli(*arguments, name, "--force", code=2).output
    for _ in range(2):
        cli(*arguments, "tuned.py")
    Path("tuned.py").write_text(edited := Path("tuned.py").read_text() + "lr = 1\n")
    assert "not an unedited config" in cli(*arguments, "tuned.py", code=2).output
    assert Path("tuned.py").read_text() == edited


@pytest.mark.parametrize(
    ("preset", "arguments", "message"),
    [
        ("mmdet/retinanet", "mmdet --output a.yaml", "must end in .py"),
        ("mmdet/retinanet", "mmdet --output a.py --config base.py", "other stages"),
        ("mmdet/retinanet", "detectron2 --output a.yaml --config base.py", "Detectron2 config"),
        ("tensorflow/faster-rcnn", "tensorflow --output a.config", "give it with --config"),
    ],
)
def test_invalid_target_raises(preset, arguments, message, cli):
    write_base("base.py", CASCADE_TEXT)
    Recipe.preset(preset).save("new.toml")
    assert message in cli("export", "new.toml", "--to", *arguments.split(), code=2).output
    assert not list(Path().glob("a.*"))
