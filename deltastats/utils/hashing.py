"""Counter-based hashing: the same key gives the same numbers, in any order or thread."""

import numpy as np

from deltastats.utils.ragged import Array

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def mix_hash(keys: Array, salt: Array | int) -> Array:
    """Hash uint64 `keys` with a non-negative `salt`, using SplitMix64's finalizer."""
    state = keys + (np.atleast_1d(salt).astype(np.uint64) + 1) * _GOLDEN_GAMMA
    state ^= state >> 30
    state *= 0xBF58476D1CE4E5B9
    state ^= state >> 27
    state *= 0x94D049BB133111EB
    state ^= state >> 31
    return state


def hash_to_uniform(keys: Array, salt: Array | int) -> Array:
    """Map uint64 `keys` and a non-negative `salt` to uniform float64 values in [0, 1)."""
    return (mix_hash(keys, salt) >> 11).view(np.int64) * 2.0**-53
