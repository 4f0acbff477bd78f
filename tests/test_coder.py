"""The public BoxCoder."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltastats import BoxCoder, InputError

sides = st.floats(1, 50)
boxes = st.tuples(st.floats(-99, 99), st.floats(-99, 99), sides, sides).map(
    lambda xywh: [[xywh[0], xywh[1], xywh[0] + xywh[2], xywh[1] + xywh[3]]]
)


def test_encode_follows_the_formula():
    coder = BoxCoder(weights=(10, 10, 5, 5), means=(0.1, 0, 0, 0))
    targets = coder.encode([[10, 10, 50, 20]], [[0, 0, 20, 20]])
    assert targets[0].tolist() == pytest.approx([9, 2.5, 5 * math.log(2), 5 * math.log(0.5)])


@given(boxes, boxes)
def test_decode_inverts_encode(gt, reference):
    coder = BoxCoder((10, 8, 5, 4), (0.1, -0.1, 0.2, 0))
    np.testing.assert_allclose(coder.decode(coder.encode(gt, reference), reference), gt, atol=1e-9)


def test_only_decoding_is_clamped():
    targets = BoxCoder().encode([[0, 0, 1000, 1]], [[0, 0, 1, 1]])
    assert targets[0, 2] == pytest.approx(math.log(1000))
    x1, _, x2, _ = BoxCoder().decode(targets, [[0, 0, 1, 1]])[0]
    assert x2 - x1 == pytest.approx(1000 / 16)


def test_empty_input_gives_empty_output():
    assert BoxCoder().encode([], []).shape == BoxCoder().decode([], []).shape == (0, 4)


@pytest.mark.parametrize(
    ("gt", "message"),
    [
        ([[0, 0, 0, 1]], r"gt\[0\] must have x2 > x1 and y2 > y1, got \[0.0, 0.0, 0.0, 1.0\]"),
        ([[0, 0, math.nan, 1]], "gt must be finite, got nan"),
        ([[0, 0, 1]], r"gt must be N×4, got shape \(1, 3\)"),
        ([[0, 0, 1, 1]] * 2, "same number of rows, got 2 and 1"),
    ],
)
def test_invalid_boxes_raise_input_error(gt, message):
    with pytest.raises(InputError, match=message):
        BoxCoder().encode(gt, [[0, 0, 1, 1]])


@pytest.mark.parametrize(
    ("parameter", "value"), [("weights", (1, 1, 0, 1)), ("weights", (1, 1)), ("means", (0,))]
)
def test_invalid_parameters_raise_input_error(parameter, value):
    with pytest.raises(InputError, match=f"{parameter} must be four"):
        BoxCoder(**{parameter: value})
