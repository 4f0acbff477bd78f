"""Recovery of the settings that a torchvision anchor generator was constructed with."""

import math

import numpy as np
import pytest
from fake_torch import make_tensor
from hypothesis import given, settings
from hypothesis import strategies as st

from deltastats import InputError
from deltastats.frameworks.torchvision.anchor_recovery import (
    read_anchor_levels,
    read_default_box_levels,
)


class FakeAnchorGenerator:
    def __init__(self, sizes, ratios):
        self.sizes, self.aspect_ratios = sizes, ratios
        self.cell_anchors = list(map(self.generate_anchors, sizes, ratios))

    def generate_anchors(self, sizes, ratios):
        half_sides = np.array([[s / r**0.5, s * r**0.5] for r in ratios for s in sizes]) / 2
        return make_tensor(np.hstack([-half_sides, half_sides]).round())


class FakeDefaultBoxGenerator:
    def __init__(self, aspect_ratios, scales):
        self.aspect_ratios, self.scales, self._wh_pairs = aspect_ratios, scales, []
        for scale, next_scale, ratios in zip(scales, scales[1:], aspect_ratios, strict=False):
            pairs = [[scale] * 2, [math.sqrt(scale * next_scale)] * 2]
            for root in map(math.sqrt, ratios):
                pairs += [[scale * root, scale / root], [scale / root, scale * root]]
            self._wh_pairs.append(make_tensor(pairs))


def test_attributes_that_reproduce_the_anchors_are_returned():
    assert read_anchor_levels(FakeAnchorGenerator([[32.3, 40]], [[0.51]])) == (
        [([32.3, 40], [0.51])],
        True,
    )


@pytest.mark.parametrize("assigned", [((8,), (16,)), ((8, 16, 32),), (8, 16), None])
def test_sizes_assigned_later_are_ignored(assigned):
    generator = FakeAnchorGenerator([[32], [64]], [[0.5, 1, 2]] * 2)
    generator.sizes = assigned
    assert read_anchor_levels(generator) == ([([32], [0.5, 1, 2]), ([64], [0.5, 1, 2])], False)


@settings(max_examples=25)
@given(
    st.lists(st.floats(4, 900), min_size=1, max_size=4),
    st.lists(st.floats(0.1, 9), min_size=1, max_size=4),
)
def test_inferred_settings_reproduce_the_anchors(sizes, ratios):
    generator = FakeAnchorGenerator([sizes], [ratios])
    generator.sizes = generator.aspect_ratios = ()
    (level,), _ = read_anchor_levels(generator)
    assert generator.generate_anchors(*level).equal(generator.cell_anchors[0])


def test_unreproducible_anchors_raise_input_error():
    generator = FakeAnchorGenerator([[32]], [[1]])
    generator.cell_anchors = [make_tensor([[-5, -5, 5, 5], [-40, -10, 40, 10]])]
    with pytest.raises(InputError, match="assigned directly"):
        read_anchor_levels(generator)


def test_default_boxes_assigned_later_are_ignored():
    generator = FakeDefaultBoxGenerator([[2], [2, 3]], [0.07, 0.33, 1.05])
    levels = [([0.07, 0.33], [2]), ([0.33, 1.05], [2, 3])]
    assert read_default_box_levels(generator) == (levels, True)
    generator.scales = [0.01, 0.1, 0.5]
    assert read_default_box_levels(generator) == (levels, False)
