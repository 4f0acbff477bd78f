"""The Object Detection API's own records, input pipeline, backbones, anchors and assigner."""

import pytest

pytest.importorskip("object_detection")

import tensorflow as tf
from frameworks.oracle_checks import (
    assert_matches_oracle,
    assert_same_in_distribution,
    import_oracle,
)
from support import DATA_DIRECTORY, EXAMPLE_PATH

pytestmark = pytest.mark.frameworks
CONFIGS = sorted((DATA_DIRECTORY / "configs/tensorflow").iterdir())


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_config_targets_match_the_api(config):
    assert_matches_oracle(
        import_oracle("tensorflow").generate_targets(config.stem, EXAMPLE_PATH), config=config
    )


@pytest.mark.parametrize("name", ["ssd-fpnlite320", "ssd-mobilenet", "ssd-padded"])
def test_augmentation_in_distribution(name):
    tf.random.set_seed(0)
    expected = import_oracle("tensorflow").generate_targets(
        name, EXAMPLE_PATH, augment=True, epochs=8
    )
    assert_same_in_distribution(
        expected, 8, config=DATA_DIRECTORY / f"configs/tensorflow/{name}.config"
    )
