"""Ragged arrays: groups of unequal length, stored contiguously in flat arrays with offsets."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_INT64_BITS = 63
_MAX_KEY_RANGE_PER_ITEM = 3
"""Up to this ratio of key range to item count, `bincount` is faster than sorting."""
_MIN_MEAN_GROUP_SIZE = 6
"""Below this mean group size, `cumsum` is several times faster than `repeat`."""


def counts_to_offsets(counts: Array) -> Array:
    """Return the (G + 1,) offsets of groups with sizes `counts` (G,); the last is the total."""
    offsets = np.zeros(len(counts) + 1, np.intp)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def offsets_to_group_indices(offsets: Array) -> Array:
    """Return the group index of each item, (N,), from `offsets` (G + 1,)."""
    group_count, item_count = len(offsets) - 1, offsets[-1]
    if item_count > _MIN_MEAN_GROUP_SIZE * group_count:
        return np.arange(group_count).repeat(np.diff(offsets))
    steps = np.bincount(offsets[1:-1], minlength=item_count + 1)[:-1]
    return np.cumsum(steps, out=steps)


def expand_ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Concatenate each `range(start, start + count)`; return (group_indices, values)."""
    offsets = counts_to_offsets(counts)
    group_indices = offsets_to_group_indices(offsets)
    values = (starts - offsets[:-1]).take(group_indices)
    values += np.arange(len(group_indices))
    return group_indices, values


def concatenate_columns(parts: Iterable[Sequence[Array]]) -> list[Array]:
    """Concatenate the corresponding columns of the tables `parts` along their last axis."""
    return [np.concatenate(column, axis=-1) for column in zip(*parts, strict=True)]


def find_run_offsets(values: Array, *other_arrays: Array) -> Array:
    """Return the offsets of the runs of consecutive items that are equal in every array."""
    boundary_mask = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=boundary_mask[1:-1])
    for other_values in other_arrays:
        boundary_mask[1:-1] |= other_values[1:] != other_values[:-1]
    return np.flatnonzero(boundary_mask)


def compute_group_max(values: Array, offsets: Array) -> Array:
    """Return the maximum of `values` (N,) in each group, (G,); 0 for an empty group."""
    result = np.zeros(len(offsets) - 1, values.dtype)
    nonempty_indices = np.flatnonzero(offsets[1:] > offsets[:-1])
    result[nonempty_indices] = np.maximum.reduceat(values, offsets.take(nonempty_indices))
    return result


def sort_keys(keys: Array) -> tuple[Array, Array]:
    """Sort non-negative integer `keys`; return (sorted_keys, indices of the stable sort)."""
    index_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > _INT64_BITS:
        order = np.argsort(keys, kind="stable")
        return keys.take(order), order
    # `sort` is vectorized and several times faster than `argsort`, so each key's index is packed
    # into its low bits.
    packed_keys = keys.astype(np.int64) << index_bits
    packed_keys += np.arange(len(keys))
    packed_keys.sort()
    sorted_keys = packed_keys >> index_bits
    packed_keys -= sorted_keys << index_bits
    return sorted_keys, packed_keys


def argsort_descending(values: Array) -> Array:
    """Return the stable descending argsort of non-negative float32 or float64 `values`."""
    # Non-negative floats order like their bit patterns, which `sort_keys` sorts faster.
    as_integers = values.view(f"i{values.itemsize}")
    return sort_keys(as_integers.max(initial=0) - as_integers)[1]


def sum_by_key(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sum the columns of `values` (K, N) by `keys` (N,); return sorted keys (U,), sums (K, U)."""
    min_key = keys.min(initial=np.iinfo(keys.dtype).max)
    if len(keys) and keys.max() - min_key < _MAX_KEY_RANGE_PER_ITEM * len(keys):
        shifted = keys - min_key
        present_mask = np.bincount(shifted) > 0
        unique_keys = np.flatnonzero(present_mask) + min_key
        group_indices = (np.cumsum(present_mask) - 1).take(shifted)
    else:
        sorted_keys, order = sort_keys(keys)
        offsets = find_run_offsets(sorted_keys)
        unique_keys, group_indices = sorted_keys.take(offsets[:-1]), np.empty_like(order)
        group_indices[order] = offsets_to_group_indices(offsets)
    # `reduceat` has a cost per run, and is slower than `bincount` when most runs are short.
    sums = np.empty((len(values), len(unique_keys)))
    for row, row_values in zip(sums, values, strict=True):
        row[:] = np.bincount(group_indices, row_values, len(unique_keys))
    return unique_keys, sums


def split_into_batches(costs: Array, budget: float) -> list[slice]:
    """Split items into consecutive slices whose `costs` sum to about `budget`; none is empty."""
    batch_offsets = find_run_offsets(counts_to_offsets(costs)[:-1] // budget)
    return [slice(start, stop) for start, stop in pairwise(batch_offsets.tolist())]
