import pytest
from frameworks import live, pasting
from frameworks.pasting import (
    STRIDES_4_TO_128,
    make_anchor_overrides,
    make_size_overrides,
    make_stage_overrides,
)
from support import save_json

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("detectron2")

import yaml  # noqa: E402
from detectron2 import model_zoo  # noqa: E402
from detectron2.config import get_cfg  # noqa: E402
from detectron2.modeling import build_model  # noqa: E402
from frameworks.test_detectron2 import CASCADE, FPN, RETINANET, generate_losses  # noqa: E402

# A typical user config: a model zoo base, and its own MODEL section.
USER_CONFIG = """\
_BASE_: {base}
MODEL:
  WEIGHTS: mine.pth  # must be preserved
  DEVICE: cpu
  MASK_ON: False
  PIXEL_MEAN: [0, 0, 0]
  RESNETS:
    STEM_OUT_CHANNELS: 4
    RES2_OUT_CHANNELS: 8
    WIDTH_PER_GROUP: 2
  FPN:
    OUT_CHANNELS: 8
  ROI_BOX_HEAD:
    FC_DIM: 8
INPUT:
  MIN_SIZE_TEST: 320
"""
CHANGES = {
    "anchors": (RETINANET, make_anchor_overrides(STRIDES_4_TO_128[1:])),
    "finer level": (RETINANET, make_anchor_overrides(STRIDES_4_TO_128)),
    "more anchors": (
        RETINANET,
        make_anchor_overrides(STRIDES_4_TO_128[1:], ratios=(0.2, 0.5, 1, 2, 5)),
    ),
    "input size": (RETINANET, make_size_overrides(400, 500)),
    "thresholds": (RETINANET, make_stage_overrides("dense", iou=0.35, weights=(5, 6, 2, 3))),
    "fewer rpn levels": (
        FPN,
        make_anchor_overrides(STRIDES_4_TO_128[1:4]) | {"anchors.offset": 0.5, "anchors.border": 9},
    ),
    "two stages": (
        FPN,
        make_stage_overrides("rpn", iou=0.5, background_iou=0.2, cap=29, batch=100, loss_weight=0.5)
        | make_stage_overrides("roi", iou=0.6, weights=(8, 7, 4, 3), loss_weight=2),
    ),
    "cascade": (
        CASCADE,
        make_stage_overrides("roi1", iou=0.45)
        | make_stage_overrides("roi3", weights=(25, 25, 12, 12)),
    ),
    "shorter cascade": (CASCADE, {"stages.roi3": False}),
}


@pytest.fixture
def annotation_path(tmp_path):
    return save_json(tmp_path / "truth.json", live.make_small_dataset(3))


def write_user_config(directory, base_config):
    (directory / "mine.yaml").write_text(
        USER_CONFIG.format(base=model_zoo.get_config_file(base_config))
    )
    return directory / "mine.yaml"


def load_config(*paths):
    config = get_cfg()
    for path in paths:
        config.merge_from_file(str(path))
    return config


def assert_trains_as_predicted(config, annotation_path, recipe):
    assert config.MODEL.WEIGHTS == "mine.pth"
    model = build_model(config)
    pasting.assert_predicted(
        pasting.record_training(model, generate_losses(model, config, annotation_path)),
        annotation_path,
        recipe,
    )
    return model


@pytest.mark.parametrize("name", CHANGES)
def test_a_snippet_trains_on_the_predicted_positives(name, annotation_path, tmp_path, cli):
    base_config, settings = CHANGES[name]
    user_config_path, tuned_path = write_user_config(tmp_path, base_config), tmp_path / "tuned.yaml"
    recipe, snippet = pasting.make_complete_snippet(
        deltastats.Recipe.load(user_config_path), settings
    )
    tuned_path.write_text(snippet)
    config = load_config(user_config_path, tuned_path)
    assert_trains_as_predicted(config, annotation_path, recipe)

    tuned_path.write_text(snippet.replace("\n# _BASE_", "\n_BASE_"))
    assert load_config(tuned_path) == config

    deltastats.Recipe.from_spec(recipe).save("tuned.toml")
    tuned_path.write_text(
        cli("export", "tuned.toml", "--to", "detectron2", "--into", user_config_path).stdout
    )
    assert_trains_as_predicted(load_config(tuned_path), annotation_path, recipe)

    (tmp_path / "new").mkdir()
    cli("export", "tuned.toml", "--to", "detectron2", "--output", "new/tuned.yaml")
    assert_trains_as_predicted(load_config("new/tuned.yaml"), annotation_path, recipe)


@pytest.mark.parametrize(
    ("base_config", "tune_flags"), [(RETINANET, pasting.ALL_TUNE_FLAGS), (FPN, {})]
)
def test_tuned_snippet_trains_on_the_predicted_positives(base_config, tune_flags, tmp_path):
    user_config_path, tuned_path = write_user_config(tmp_path, base_config), tmp_path / "tuned.yaml"
    user_config_path.write_text(user_config_path.read_text() + "  MIN_SIZE_TRAIN: (288, 320)\n")
    recipe, snippet, data = pasting.tune_on_small_boxes(
        deltastats.Recipe.load(user_config_path), **tune_flags
    )
    tuned_path.write_text(snippet)
    assert_trains_as_predicted(
        load_config(user_config_path, tuned_path), save_json(tmp_path / "truth.json", data), recipe
    )


def test_snippet_sets_thresholds_and_loss_weights(tmp_path):
    user_config_path, tuned_path = write_user_config(tmp_path, FPN), tmp_path / "tuned.yaml"
    base = deltastats.Recipe.load(user_config_path)
    tuned_path.write_text(pasting.make_complete_snippet(base, CHANGES["two stages"][1])[1])
    model = build_model(load_config(user_config_path, tuned_path))
    rpn, heads = model.proposal_generator, model.roi_heads
    assert rpn.anchor_matcher.thresholds[1:-1] == [0.2, 0.5]
    assert heads.proposal_matcher.thresholds[1:-1] == [0.6]
    assert rpn.loss_weight == {"loss_rpn_cls": 1, "loss_rpn_loc": 0.5}
    assert heads.box_predictor.loss_weight == {"loss_box_reg": 2}


def test_snippet_appended_to_a_config_raises_yaml_error(tmp_path):
    user_config_path = write_user_config(tmp_path, RETINANET)
    _, snippet = pasting.make_complete_snippet(
        deltastats.Recipe.load(user_config_path), CHANGES["anchors"][1]
    )
    user_config_path.write_text(user_config_path.read_text() + snippet)
    with pytest.raises(yaml.YAMLError, match="single document"):
        load_config(user_config_path)


def test_empty_snippet_leaves_the_config_unchanged(tmp_path):
    user_config_path, tuned_path = write_user_config(tmp_path, FPN), tmp_path / "tuned.yaml"
    tuned_path.write_text(
        pasting.make_complete_snippet(deltastats.Recipe.load(user_config_path), {})[1]
    )
    assert load_config(user_config_path, tuned_path) == load_config(user_config_path)
