import copy
import pickle
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_support import CONTAINERS, save_checkpoint
from support import DATA_DIRECTORY, EXAMPLE_PATH

import deltastats
from deltastats import BoxCoder, InputError, Recipe
from deltastats.checkpoints.containers import as_tensor, read_checkpoint
from deltastats.frameworks.mmdet.stored_config import read_stored_recipe
from deltastats.recipe.overrides import apply_overrides

NEW_WEIGHTS, NEW_MEANS = (4, 8, 2.5, 2), (0.01, -0.02, 0.1, 0.2)
FEATURE_COUNT, BOXES = 5, np.tile([[10.0, 20, 50, 100]], (3, 1))
TORCHVISION_RCNN = {"rpn": ["rpn.head.bbox_pred"], "roi": ["roi_heads.box_predictor.bbox_pred"]}
# Each entry is a preset, and the regression layers of each of its stages.
DETECTORS = {
    "torchvision rcnn": ("torchvision/faster-rcnn", TORCHVISION_RCNN),
    "torchvision retinanet": (
        "torchvision/retinanet",
        {"dense": ["head.regression_head.bbox_reg"]},
    ),
    "torchvision ssd": (
        "torchvision/ssd300",
        {"dense": [f"head.regression_head.module_list.{level}" for level in ("0", "1", "2.1")]},
    ),
    "detectron2 retinanet": ("detectron2/retinanet", {"dense": ["head.bbox_pred"]}),
    "detectron2 cascade": (
        "detectron2/cascade-rcnn",
        {"rpn": ["proposal_generator.rpn_head.anchor_deltas"]}
        | {f"roi{n + 1}": [f"roi_heads.box_predictor.{n}.bbox_pred"] for n in range(3)},
    ),
    "mmdet retinanet": ("mmdet/retinanet", {"dense": ["bbox_head.retina_reg"]}),
    "mmdet ssd": ("mmdet/ssd300", {"dense": [f"bbox_head.reg_convs.{n}.0" for n in range(2)]}),
    "mmdet cascade": (
        "mmdet/cascade-rcnn",
        {"rpn": ["rpn_head.rpn_reg"]}
        | {f"roi{n + 1}": [f"roi_head.bbox_head.{n}.fc_reg"] for n in range(3)},
    ),
}
OTHER_LAYERS = [
    "backbone.conv1",
    "head.regression_head.module_list.2.0.0",
    "bbox_head.reg_convs.0.conv",
    "roi_heads.box_predictor.cls_score",
]


def make_state_dict(layers_by_stage=TORCHVISION_RCNN, prefix="", seed=0):
    rng, state_dict = np.random.default_rng(seed), OrderedDict()
    for layer in [*OTHER_LAYERS, *(name for names in layers_by_stage.values() for name in names)]:
        state_dict[f"{prefix}{layer}.weight"] = rng.normal(0, 0.1, (12, FEATURE_COUNT))
        state_dict[f"{prefix}{layer}.bias"] = rng.normal(0, 0.1, 12)
    return OrderedDict((key, values.astype(np.float32)) for key, values in state_dict.items())


def make_recipe(preset="torchvision/faster-rcnn", **settings):
    """Return `preset` with different new weights in each stage."""
    base, overrides = Recipe.preset(preset), {}
    for factor, name in enumerate(base.stages, start=1):
        stage = {"weights": [factor * weight for weight in NEW_WEIGHTS]} | settings
        overrides |= {f"stages.{name}.{key}": value for key, value in stage.items()}
    return Recipe.from_spec(apply_overrides(base, overrides))


def decode_boxes(state_dict, layer, stage):
    deltas = state_dict[f"{layer}.weight"] @ np.arange(FEATURE_COUNT) + state_dict[f"{layer}.bias"]
    return BoxCoder(stage.weights, stage.means).decode(deltas.reshape(-1, 4), BOXES)


def assert_same_boxes(original, converted, recipe, layers_by_stage=TORCHVISION_RCNN, prefix=""):
    base = Recipe.preset(recipe.name)
    assert list(converted) == list(original)
    for name, layers in layers_by_stage.items():
        for layer in layers:
            expected = decode_boxes(original, prefix + layer, base.stages[name])
            actual = decode_boxes(converted, prefix + layer, recipe.stages[name])
            assert actual == pytest.approx(expected, rel=1e-4, abs=1e-4)
    for key in (f"{prefix}{layer}.weight" for layer in OTHER_LAYERS):
        assert np.array_equal(converted[key], original[key])


def read_arrays(state_dict):
    return {key: as_tensor(value).read_values() for key, value in state_dict.items()}


@pytest.mark.parametrize("name", DETECTORS)
def test_converted_layers_decode_to_the_same_boxes(name):
    preset, layers = DETECTORS[name]
    recipe = make_recipe(preset, **({"means": NEW_MEANS} if "mmdet" in name else {}))
    original = make_state_dict(layers)
    converted = deltastats.rescale(original, recipe)
    assert_same_boxes(make_state_dict(layers), converted, recipe, layers)
    assert pickle.dumps(original) == pickle.dumps(make_state_dict(layers))
    assert {values.dtype for values in converted.values()} == {np.dtype("float32")}


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.detector."])
def test_key_prefix_is_kept(prefix):
    original = make_state_dict(prefix=prefix)
    converted = deltastats.rescale(original, make_recipe())
    assert_same_boxes(original, converted, make_recipe(), prefix=prefix)


@pytest.mark.parametrize("container", CONTAINERS)
def test_command_converts_each_format_once(container, cli, tmp_path):
    suffix = {"zip": "pth", "legacy": "pth", "safetensors": container}.get(container, "pkl")
    old_path = save_checkpoint(tmp_path / f"old.{suffix}", dict(make_state_dict()), container)
    old_bytes = old_path.read_bytes()
    make_recipe().save("new.toml")
    output = cli("rescale", old_path, "new.toml", "--output", f"new.{suffix}").output
    assert "rpn: 1,1,1,1 → 4,8,2.5,2\nroi: 10,10,5,5 → 8,16,5,4\n" in output
    converted = read_arrays(read_checkpoint(tmp_path / f"new.{suffix}").content)
    assert_same_boxes(make_state_dict(), converted, make_recipe())
    assert old_path.read_bytes() == old_bytes
    result = cli("rescale", f"new.{suffix}", "new.toml", "--output", f"twice.{suffix}", code=2)
    assert "already converted" in result.output
    assert not (tmp_path / f"twice.{suffix}").exists()


def test_second_recipe_starts_from_the_recorded_weights():
    original, second_recipe = make_state_dict(), make_recipe(weights=[3, 3, 7, 7])
    converted = deltastats.rescale(deltastats.rescale(original, make_recipe()), second_recipe)
    assert_same_boxes(original, converted, second_recipe)


def test_ema_is_converted_optimizer_is_reset_and_the_rest_is_kept(cli, tmp_path):
    groups = [{"lr": 0.02, "params": [0]}]
    content = {
        "model": make_state_dict(),
        "trainer": {"hooks": [{"ema": make_state_dict(prefix="module.", seed=1)}]},
        "optimizer": {
            "state": {0: {"momentum_buffer": np.ones((12, FEATURE_COUNT), np.float32)}},
            "param_groups": groups,
        },
        "epoch": 7,
    }
    content["model"]._metadata = {"": {"version": 2}}
    make_recipe().save("new.toml")
    old_path = save_checkpoint(tmp_path / "old.pth", content)
    output = cli("rescale", old_path, "new.toml", "--output", "new.pth").output
    assert "model, trainer/hooks/0/ema" in output and "moment estimates of optimizer" in output
    converted = read_checkpoint(tmp_path / "new.pth").content
    assert list(converted) == list(content) and converted["epoch"] == 7
    assert converted["optimizer"] == {"state": {}, "param_groups": groups}
    assert converted["model"].state["_metadata"][""] == {"version": 2}
    assert_same_boxes(content["model"], read_arrays(converted["model"]), make_recipe())
    ema, converted_ema = (c["trainer"]["hooks"][0]["ema"] for c in (content, converted))
    assert_same_boxes(ema, read_arrays(converted_ema), make_recipe(), prefix="module.")


def test_state_dict_under_two_keys_is_converted_once(cli, tmp_path):
    original = make_state_dict()
    old_path = save_checkpoint(tmp_path / "old.pkl", {"model": original, "best": original}, "pkl4")
    make_recipe().save("new.toml")
    cli("rescale", old_path, "new.toml", "--output", "new.pkl")
    for converted in pickle.loads((tmp_path / "new.pkl").read_bytes()).values():
        assert_same_boxes(original, converted, make_recipe())


def test_mmdet_2_ema_buffers_are_converted():
    preset, layers = DETECTORS["mmdet retinanet"]
    state_dict = make_state_dict(layers)
    state_dict |= {f"ema_{key.replace('.', '_')}": value for key, value in state_dict.items()}
    converted = deltastats.rescale(state_dict, make_recipe(preset, means=NEW_MEANS))
    for name in ("weight", "bias"):
        expected = converted[f"bbox_head.retina_reg.{name}"]
        assert np.array_equal(converted[f"ema_bbox_head_retina_reg_{name}"], expected)


def test_stored_mmdet_config_gives_the_old_weights_and_is_updated():
    preset, layers = copy.deepcopy(DETECTORS["mmdet cascade"])
    text = (DATA_DIRECTORY / "configs/mmdet_cascade.txt").read_text()
    text += "\nmodel['roi_head']['bbox_head'][1]['bbox_coder']['target_stds'] = [0.5] * 4\n"
    content = {"meta": {"cfg": text}, "state_dict": make_state_dict(layers)}
    recipe = Recipe.from_spec(
        apply_overrides(make_recipe(preset, means=NEW_MEANS), {"stages.roi3": False})
    )
    del layers["roi3"]
    converted = deltastats.rescale(content, recipe)
    old_stages, new_stages = (
        read_stored_recipe(c["meta"]["cfg"]).stages for c in (content, converted)
    )
    assert old_stages["roi2"].weights == (2, 2, 2, 2)
    for name, (layer,) in layers.items():
        assert new_stages[name].weights == pytest.approx(recipe.stages[name].weights, rel=1e-5)
        expected = decode_boxes(content["state_dict"], layer, old_stages[name])
        actual = decode_boxes(converted["state_dict"], layer, new_stages[name])
        assert actual == pytest.approx(expected, rel=1e-4)


def test_ema_without_parameter_names_raises():
    state_dict = make_state_dict()
    content = {"model": state_dict, "ema": {"shadow_params": list(state_dict.values())}}
    with pytest.raises(InputError, match=r"entry ema has a tensor with the shape \(12, 5\)"):
        deltastats.rescale(content, make_recipe())


@pytest.mark.parametrize("raw", [False, True])
def test_report_converts_to_the_exported_values(raw):
    preset, layers = DETECTORS["mmdet retinanet"]
    options = {} if raw else {"weights": NEW_WEIGHTS}
    report = deltastats.compute(EXAMPLE_PATH, preset=preset, **options)
    config = {"model": {"bbox_head": {}}}
    exec(report.export("mmdet", raw=raw), config)
    coder = config["model"]["bbox_head"]["bbox_coder"]
    exported = make_recipe(
        preset, weights=[1 / std for std in coder["target_stds"]], means=coder["target_means"]
    )
    original = make_state_dict(layers)
    converted = deltastats.rescale(original, report, raw=raw, trained_with=preset)
    assert any(coder["target_means"]) == raw
    assert_same_boxes(original, converted, exported, layers)


def test_snippet_gives_the_command_only_if_it_changes_weights():
    command = "# deltastats rescale OLD.pth {} --output NEW.pth\n"
    assert command.format("RECIPE.toml") in make_recipe().export("torchvision")
    report = deltastats.compute(EXAMPLE_PATH, preset="mmdet/retinanet", iou=0.45)
    assert command.format("REPORT.json --raw") in report.export("mmdet", raw=True)
    assert "rescale" not in report.recipe.export("mmdet")
    assert "rescale" not in make_recipe("tensorflow/ssd-fpnlite320").export("tensorflow")


def test_means_are_ignored_where_export_omits_them():
    converted = deltastats.rescale(make_state_dict(), make_recipe(means=NEW_MEANS))
    assert_same_boxes(make_state_dict(), converted, make_recipe())


def test_unknown_old_weights_require_trained_with():
    preset, layers = DETECTORS["mmdet retinanet"]
    state_dict, recipe = make_state_dict(layers), make_recipe("detectron2/retinanet")
    with pytest.raises(InputError, match=r"from mmdet, but .* detectron2.*--trained-with"):
        deltastats.rescale(state_dict, recipe)
    converted = deltastats.rescale(state_dict, recipe, trained_with=preset)
    assert_same_boxes(state_dict, converted, recipe, layers)
    report = deltastats.compute(EXAMPLE_PATH, preset=preset, weights=NEW_WEIGHTS)
    with pytest.raises(InputError, match=r"could be 1,1,1,1 .* or 4,8,2.5,2 .*--trained-with"):
        deltastats.rescale(state_dict, report, raw=True)


@pytest.mark.parametrize(
    ("content", "recipe", "message"),
    [
        (make_state_dict(), Recipe.preset("torchvision/faster-rcnn"), "nothing to convert"),
        (make_state_dict(), make_recipe("torchvision/ssd300"), "stages dense, but .* rpn, roi"),
        (make_state_dict({}), make_recipe(), "no box regression layer"),
        (
            make_state_dict() | {"rpn.head.bbox_pred.weight": np.ones((15, 2))},
            make_recipe(),
            r"rpn.head.bbox_pred.weight must be .* \(15, 2\)",
        ),
        (
            make_state_dict({"dense": ["bbox_head.atss_reg"]}),
            make_recipe("mmdet/atss", means=NEW_MEANS),
            "each level scales its output",
        ),
        ("model.pth", make_recipe(), "for a file, run `deltastats rescale`"),
        (make_state_dict(), 5, "must be a Report, a Recipe or a path, got int"),
    ],
)
def test_invalid_input_raises(content, recipe, message):
    with pytest.raises(InputError, match=message):
        deltastats.rescale(content, recipe)


def test_command_never_replaces_its_input_or_another_checkpoint(cli, tmp_path):
    paths = [save_checkpoint(tmp_path / name, make_state_dict()) for name in ("a.pth", "b.pth")]
    old_bytes = paths[0].read_bytes()
    make_recipe().save("new.toml")
    arguments = ("rescale", "a.pth", "new.toml", "--output")
    assert "is an input" in cli(*arguments, "a.pth", "--force", code=2).output
    assert "--force" in cli(*arguments, "b.pth", code=2).output
    assert "must end in .pth" in cli(*arguments, "b.pkl", code=2).output
    assert [path.read_bytes() for path in paths] == [old_bytes] * 2
    cli(*arguments, "b.pth", "--force")
    assert paths[1].read_bytes() != old_bytes


class FakeTensor(np.ndarray):
    new_tensor = staticmethod(np.asarray)

    def copy_(self, values):
        self[...] = values


def make_fake_model():
    state_dict = {key: values.view(FakeTensor) for key, values in make_state_dict().items()}
    rpn, roi_heads = (
        SimpleNamespace(box_coder=type("BoxCoder", (), {"weights": weights})())
        for weights in ((1, 1, 1, 1), (10, 10, 5, 5))
    )
    return SimpleNamespace(state_dict=lambda: state_dict, rpn=rpn, roi_heads=roi_heads)


def test_model_is_converted_in_place_with_its_coders_once():
    model = make_fake_model()
    assert deltastats.rescale(model, make_recipe()) is model
    assert model.roi_heads.box_coder.weights == (8, 16, 5, 4)
    with pytest.raises(InputError, match="already have these weights"):
        deltastats.rescale(model, make_recipe())
    assert_same_boxes(make_state_dict(), model.state_dict(), make_recipe())


def test_model_with_an_unsupported_coder_is_left_unchanged():
    model = make_fake_model()
    model.roi_heads.box_coder = None
    with pytest.raises(InputError, match=r"model.roi_heads.box_coder must be a BoxCoder"):
        deltastats.rescale(model, make_recipe())
    assert model.rpn.box_coder.weights == (1, 1, 1, 1)
    key = "rpn.head.bbox_pred.weight"
    assert np.array_equal(model.state_dict()[key], make_state_dict()[key])
