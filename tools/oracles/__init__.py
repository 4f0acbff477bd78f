"""The training frameworks' own code, run on a COCO file. Nothing here imports deltastats.

Each module has `generate_targets(detector, path)`, which yields `Targets` per training image.
The batch size is 1, and images have the test-time size and are not flipped.
"""

from dataclasses import dataclass

import numpy as np


@dataclass
class Targets:
    anchors: np.ndarray
    """(A, 4) x1, y1, x2, y2, as passed to the matcher."""
    deltas: np.ndarray
    """(P, 4) dx, dy, dw, dh, with weights of 1."""
    cap: float = np.inf
    """The maximum number of positives that the sampler keeps per image."""


def compute_feature_map_sizes(height, width, strides):
    """Return the (height, width) of the feature map at each of `strides`."""
    return [(-(-height // stride), -(-width // stride)) for stride in strides]


def swap_axes(rows):
    """Reorder the columns of `rows` (N, 4) from y, x, y, x to x, y, x, y."""
    return np.asarray(rows)[:, [1, 0, 3, 2]]
