"""Build the configs that `export --to tensorflow` writes, and restore checkpoints into them."""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from frameworks import live, pasting
from support import DATA_DIRECTORY, save_json

import deltastats
from deltastats.recipe.overrides import apply_overrides

pytestmark = pytest.mark.frameworks
pytest.importorskip("object_detection")

from frameworks.oracle_checks import concatenate_deltas, import_oracle  # noqa: E402

api = import_oracle("tensorflow")
tf = api.tf
FPN_TEXT = (DATA_DIRECTORY / "configs/tensorflow/ssd-fpnlite320.config").read_text()
BIFPN_TEXT = (
    FPN_TEXT.replace("ssd_mobilenet_v2_fpn_keras", "ssd_efficientnet-b0_bifpn_keras")
    .replace("depth_multiplier: 0.35", "")
    .replace("  fpn {", "  bifpn {")
    .replace("additional_layer_depth: 8", "num_iterations: 3 num_filters: 8")
)
MORE_ANCHORS = {"anchors.ratios": [[0.25, 0.5, 1, 2, 4]]}
FINER_LEVEL = pasting.OCTAVE_ANCHOR_OVERRIDES | {
    "anchors.base_sizes": [3 * stride for stride in pasting.STRIDES_4_TO_128]
}


def parse_config(text, parse=api.text_format.Parse):
    return parse(text, api.pipeline_pb2.TrainEvalPipelineConfig())


def export_config(cli, text, settings):
    """Return the recipe and the written config, after asserting that the snippet is equivalent."""
    Path("base.config").write_text(text)
    recipe = apply_overrides(deltastats.Recipe.load("base.config"), settings)
    deltastats.Recipe.from_spec(recipe).save("new.toml")
    cli("export", "new.toml", "--to", "tensorflow", "--output", "tuned.config")
    config = parse_config(Path("tuned.config").read_text())
    snippet = cli("export", "new.toml", "--to", "tensorflow").stdout
    assert parse_config(text + snippet, api.text_format.Merge) == config
    return recipe, config


@pytest.mark.parametrize("name", pasting.TENSORFLOW_CHANGES)
def test_config_gives_the_predicted_positives(name, cli, tmp_path, monkeypatch):
    text = (DATA_DIRECTORY / f"configs/tensorflow/{name}.config").read_text()
    recipe, config = export_config(cli, text, pasting.TENSORFLOW_CHANGES[name])
    monkeypatch.setattr(api, "read_config", lambda _: config)
    annotation_path = save_json(tmp_path / "truth.json", live.make_small_dataset())
    expected = concatenate_deltas(api.generate_targets(f"written {name}", annotation_path))
    report = deltastats.compute(annotation_path, config=recipe, augment=False, sampling=False)
    assert report.stages[0].positives == len(expected) > 0
    assert report.stages[0].std == pytest.approx(expected.std(axis=0), abs=1e-5)


@pytest.fixture
def load_fine_tune_checkpoint(monkeypatch):
    """Return the API's loader. A five-layer network stands in for EfficientNet."""
    for name in ("eval_util", "model_lib", "builders.optimizer_builder"):
        monkeypatch.setitem(sys.modules, f"object_detection.{name}", MagicMock())
    from object_detection import model_lib_v2
    from object_detection.models import ssd_efficientnet_bifpn_feature_extractor as extractor

    def build_backbone(**_):
        features = images = tf.keras.Input((None, None, 3))
        for level, name in extractor._EFFICIENTNET_LEVEL_ENDPOINTS.items():
            features = tf.keras.layers.Conv2D(2 + level, 3, 2, "same", name=name)(features)
        return tf.keras.Model(images, features)

    backbone_module = MagicMock(**{"EfficientNet.from_name": build_backbone})
    monkeypatch.setattr(extractor, "efficientnet_model", backbone_module)
    monkeypatch.setattr(model_lib_v2, "_ensure_model_is_built", lambda model, *_: run_model(model))
    return model_lib_v2.load_fine_tune_checkpoint


def run_model(model):
    model.predict(*model.preprocess(tf.zeros((1, 256, 256, 3))))


def list_kernels(model):
    variables = model._feature_extractor.variables
    return {variable.numpy().tobytes() for variable in variables if variable.shape.rank == 4}


@pytest.mark.parametrize(
    ("neck", "checkpoint_type", "settings"),
    [
        ("fpn", "full", MORE_ANCHORS),
        ("fpn", "detection", FINER_LEVEL),
        ("bifpn", "detection", FINER_LEVEL),
    ],
)
def test_checkpoint_restores(neck, checkpoint_type, settings, cli, load_fine_tune_checkpoint):
    text = (BIFPN_TEXT if neck == "bifpn" else FPN_TEXT).replace("320", "256")
    text = text.replace(
        "train_config {", f'train_config {{\n  fine_tune_checkpoint_type: "{checkpoint_type}"'
    )
    old_config, (_, config) = parse_config(text), export_config(cli, text, settings)
    assert config.model.ssd.feature_extractor.HasField(neck)
    run_model(old_model := api.model_builder.build(old_config.model, is_training=True))
    path = tf.train.Checkpoint(model=old_model).save("checkpoint/ckpt")

    def restore(model, train_config):
        restore_type = train_config.fine_tune_checkpoint_type
        runs_model = train_config.run_fine_tune_checkpoint_dummy_computation
        load_fine_tune_checkpoint(model, path, restore_type, 2, runs_model, None, True)

    reference_model = api.model_builder.build(config.model, is_training=True)
    with pytest.raises((AssertionError, ValueError)):
        restore(reference_model, old_config.train_config)
    with (strategy := tf.distribute.MirroredStrategy()).scope():
        model = api.model_builder.build(config.model, is_training=True)
        restore(model, config.train_config)
        strategy.run(tf.function(lambda: run_model(model)))
    assert list_kernels(old_model) <= list_kernels(model)
    shapes, expected_shapes = ([v.shape for v in m.variables] for m in (model, reference_model))
    assert shapes == expected_shapes
