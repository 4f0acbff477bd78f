"""Assertions that compare `compute` on the example with the oracles in tools/oracles."""

import importlib
import sys

import numpy as np
import pytest
from support import EXAMPLE_PATH, REPOSITORY_ROOT

import deltastats


def import_oracle(framework):
    if str(REPOSITORY_ROOT / "tools") not in sys.path:
        sys.path.append(str(REPOSITORY_ROOT / "tools"))
    return importlib.import_module(f"oracles.{framework}")


def concatenate_deltas(images):
    return np.concatenate([image.deltas for image in images]).astype(float)


def assert_matches_oracle(images, **detector):
    expected = concatenate_deltas(images)
    actual = deltastats.compute(EXAMPLE_PATH, augment=False, sampling=False, **detector).stages[0]
    assert actual.positives == len(expected)
    assert actual.mean == pytest.approx(expected.mean(axis=0), abs=1e-5)
    assert actual.std == pytest.approx(expected.std(axis=0), abs=1e-5)


def assert_same_in_distribution(images, epochs, **detector):
    expected, actual = (
        concatenate_deltas(images),
        deltastats.compute(EXAMPLE_PATH, **detector).stages[0],
    )
    print("real", len(expected) / epochs, expected.mean(axis=0), expected.std(axis=0))
    print("ours", actual.positives, actual.mean, actual.std)
    assert actual.positives == pytest.approx(len(expected) / epochs, rel=0.04)
    assert actual.mean == pytest.approx(expected.mean(axis=0), abs=0.015)
    assert actual.std == pytest.approx(expected.std(axis=0), rel=0.04)
