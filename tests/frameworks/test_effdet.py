"""effdet's own loader, transforms, anchors and assigner."""

import random

import pytest

pytest.importorskip("effdet")

from effdet.data.transforms import Compose, RandomFlip, RandomResizePad
from frameworks.oracle_checks import (
    assert_matches_oracle,
    assert_same_in_distribution,
    import_oracle,
)
from support import EXAMPLE_PATH

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(("model", "size"), [("d0", 512), ("d1", 640)])
def test_preset_targets_match_effdet(model, size):
    assert_matches_oracle(
        import_oracle("effdet").generate_targets(model, EXAMPLE_PATH),
        preset="effdet/d0",
        input_size=size,
    )


def test_large_scale_jitter_in_distribution():
    random.seed(0)
    transform, epochs = Compose([RandomFlip(), RandomResizePad(512)]), 8
    expected = (
        image
        for _ in range(epochs)
        for image in import_oracle("effdet").generate_targets("d0", EXAMPLE_PATH, transform)
    )
    assert_same_in_distribution(expected, epochs, preset="effdet/d0")
