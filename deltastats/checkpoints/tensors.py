"""A tensor in a checkpoint, as a view of the checkpoint's bytes."""

import math
from dataclasses import dataclass

import numpy as np

from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

BFLOAT16 = "bfloat16"
"""NumPy lacks this dtype. Its bits are the upper half of a float32."""


def get_storage_dtype(dtype_name: str) -> np.dtype[np.generic]:
    """Return the little-endian NumPy dtype that holds the bits of `dtype_name`."""
    return np.dtype("uint16" if dtype_name == BFLOAT16 else dtype_name).newbyteorder("<")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A readable and writable tensor. Tied tensors share memory, so read all before writing any."""

    view: Array
    is_bfloat16: bool = False

    @classmethod
    def from_buffer(
        cls,
        buffer: bytearray | memoryview,
        dtype_name: str,
        shape: tuple[int, ...],
        offset: int = 0,
        strides: tuple[int, ...] | None = None,
    ) -> "StoredTensor":
        """Return a view of `buffer`. `offset` and `strides` are in elements."""
        dtype = get_storage_dtype(dtype_name)
        if math.prod(shape) * dtype.itemsize > len(buffer):
            raise InputError(f"has a tensor of shape {shape} in a storage of {len(buffer):,} bytes")
        byte_strides = strides and tuple(stride * dtype.itemsize for stride in strides)
        view = np.ndarray(shape, dtype, buffer, offset * dtype.itemsize, byte_strides or None)
        return cls(view, dtype_name == BFLOAT16)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def read_values(self) -> Array:
        """Return a copy of the values; float32 for a bfloat16 tensor."""
        if self.is_bfloat16:
            return np.asarray(self.view.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return self.view.copy()

    def write_values(self, values: Array) -> None:
        """Store `values` in the loaded checkpoint, rounded to the nearest value of the dtype."""
        if self.is_bfloat16:
            bits = np.asarray(values, np.float32).view(np.uint32)
            values = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # Ties round to even.
        self.view[...] = values
