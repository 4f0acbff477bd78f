"""Corner sorting and greedy one-to-one matching."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deltastats.geometry.boxes import sort_corners
from deltastats.geometry.greedy_matching import match_greedily


def test_sort_corners_sorts_each_axis_independently():
    boxes = np.array([[1, 2, 3, 4], [3, 2, 1, 4], [1, 4, 3, 2], [3, 4, 1, 2]], np.float32).T
    sorted_boxes = sort_corners(boxes)
    assert sorted_boxes.T.tolist() == [[1, 2, 3, 4]] * 4
    assert sorted_boxes.dtype == np.float32


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9))))
def test_match_greedily_equals_sequential_matching(candidates):
    expected = []
    for position, (left, right) in enumerate(candidates):
        if all(left != candidates[i][0] and right != candidates[i][1] for i in expected):
            expected.append(position)
    assert sorted(match_greedily(*np.array(candidates, int).reshape(-1, 2).T)) == expected


def test_match_greedily_stops_after_max_rounds():
    # Each candidate conflicts with the previous one, so a round accepts only one.
    left_indices, right_indices = np.array([0, 0, 1, 1, 2]), np.array([0, 1, 1, 2, 2])
    assert match_greedily(left_indices, right_indices).tolist() == [0, 2, 4]
    assert match_greedily(left_indices, right_indices, max_rounds=2).tolist() == [0, 2]
