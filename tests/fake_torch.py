"""A NumPy-backed fake of the tensor methods that the package calls."""

import numpy as np


class Tensor(np.ndarray):
    def detach(self):
        return self

    cpu = double = detach

    def numpy(self):
        return np.array(self, np.float64)

    def to(self, other):
        return self.astype(other.dtype)

    def equal(self, other):
        return np.array_equal(self, other)


def make_tensor(values):
    return np.array(values, np.float32).view(Tensor)
