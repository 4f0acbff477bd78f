"""Random numbers that depend only on an image's content, not on its index or on the thread."""

import math
from dataclasses import dataclass, replace

import numpy as np

from deltastats.utils.hashing import hash_to_uniform, mix_hash
from deltastats.utils.ragged import Array

# Salts keep the random values of one augmented image independent. Changing one changes reports.
FLIP_SALT, SIZE_SALT, LONG_SIDE_SALT, SIZE_FACTOR_SALT, ZOOM_SALT, CROP_SALT, CHOICE_SALT = range(7)
# These two ranges overlap neither the salts above nor, for up to 900 passes, each other.
_FIRST_PASS_SALT = 100
_FIRST_STEP_SALT = 1000


def draw_uniform(keys: Array, count: int) -> Array:
    """Return (count, *keys.shape) independent float64 values in [0, 1) for uint64 `keys`."""
    return hash_to_uniform(keys, np.arange(count).reshape(-1, *[1] * keys.ndim))


@dataclass(frozen=True)
class RandomSource:
    """A counter-based generator for V augmented images. Each draw is (V,) float64 in [0, 1)."""

    image_keys: Array
    """(V,) uint64, equal for all passes over one image."""
    pass_keys: Array
    """(V,) uint64, distinct for each pass over an image."""
    pass_indices: Array
    """(V,) int in range(pass_count)."""
    pass_count: int

    @staticmethod
    def from_image_keys(image_keys: Array, pass_indices: Array, pass_count: int) -> "RandomSource":
        pass_keys = mix_hash(image_keys, pass_indices + _FIRST_PASS_SALT)
        return RandomSource(image_keys, pass_keys, pass_indices, pass_count)

    def __getitem__(self, image_mask: Array) -> "RandomSource":
        return RandomSource(
            self.image_keys[image_mask],
            self.pass_keys[image_mask],
            self.pass_indices[image_mask],
            self.pass_count,
        )

    def derive_step_source(self, step_index: int) -> "RandomSource":
        """Return an independent source for the step at `step_index` of a step list."""
        salt = _FIRST_STEP_SALT + step_index
        return replace(
            self,
            image_keys=mix_hash(self.image_keys, salt),
            pass_keys=mix_hash(self.pass_keys, salt),
        )

    def derive_keys(self, salt: int) -> Array:
        """Return (V,) uint64 keys, for a step that needs many values per image."""
        return mix_hash(self.pass_keys, salt)

    def draw_independent(self, salt: int) -> Array:
        """Draw values that are independent between the passes over an image."""
        return hash_to_uniform(self.pass_keys, salt)

    def draw_alternating(self, salt: int) -> Array:
        """Draw values that alternate between the two halves of [0, 1) in consecutive passes."""
        return (hash_to_uniform(self.image_keys, salt) + self.pass_indices % 2 / 2) % 1

    def draw_stratified(self, salt: int) -> Array:
        """Draw values that are evenly spaced over [0, 1), one for each pair of passes."""
        stratum_offsets = self.pass_indices // 2 / math.ceil(self.pass_count / 2)
        return (hash_to_uniform(self.image_keys, salt) + stratum_offsets) % 1
