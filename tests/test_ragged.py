"""Operations on ragged arrays, against plain Python."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deltastats.utils.ragged import (
    argsort_descending,
    counts_to_offsets,
    offsets_to_group_indices,
    sort_keys,
    sum_by_key,
)


@given(st.lists(st.integers(0, 5)) | st.lists(st.integers(0, 10**12)))
def test_sum_by_key_with_dense_and_sparse_keys(keys):
    values = np.arange(len(keys), dtype=float)
    distinct, (sums,) = sum_by_key(np.array(keys, np.int64), values[None])
    assert distinct.tolist() == sorted(set(keys))
    assert sums.tolist() == [values[np.equal(keys, key)].sum() for key in distinct]


@given(st.lists(st.floats(0, 1, width=32)))
def test_descending_order_is_stable(values):
    order = argsort_descending(np.abs(np.array(values)))
    assert order.tolist() == sorted(range(len(values)), key=lambda index: -values[index])


def test_descending_order_keeps_float64_precision():
    assert argsort_descending(np.array([0.5, 0.5 + 1e-12, 0.0, 0.5])).tolist() == [1, 0, 3, 2]


def test_sort_keys_with_keys_too_large_to_pack_with_an_index():
    keys, order = sort_keys(np.array([2**62, 5, 2**61, 5]))
    assert (keys.tolist(), order.tolist()) == ([5, 5, 2**61, 2**62], [1, 3, 2, 0])


@given(st.lists(st.integers(0, 3)) | st.lists(st.integers(0, 40)))
def test_group_indices_with_short_and_long_groups(counts):
    expected = [group for group, count in enumerate(counts) for _ in range(count)]
    assert offsets_to_group_indices(counts_to_offsets(np.array(counts, int))).tolist() == expected
