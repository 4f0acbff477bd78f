"""Greedy one-to-one matching of ranked candidate pairs."""

import numpy as np

from deltastats.utils.ragged import Array


def _get_first_occurrence_mask(indices: Array, index_count: int) -> Array:
    """Return a mask of the first occurrence of each value in `indices`, all < `index_count`."""
    positions, first_positions = np.arange(len(indices)), np.full(index_count, len(indices))
    np.minimum.at(first_positions, indices, positions)
    return first_positions.take(indices) == positions


def match_greedily(
    left_indices: Array, right_indices: Array, max_rounds: int | None = None
) -> Array:
    """Accept candidate pairs in order, skipping each pair that reuses an accepted index.

    A pair that is the first remaining candidate of both of its indices is certain to be accepted,
    so each vectorized round accepts all such pairs at once.

    Args:
        left_indices: (N,) non-negative int. The left item of each candidate, best candidate first.
        right_indices: (N,) non-negative int. The right item of each candidate.
        max_rounds: Reject the candidates that are undecided after this many rounds. None decides
            all of them, which takes one round per link in the longest chain of conflicts.

    Returns:
        (M,) int positions of the accepted candidates, ordered by round and then by position.
    """
    positions = np.arange(len(left_indices))
    left_used_mask = np.zeros(left_indices.max(initial=-1) + 1, bool)
    right_used_mask = np.zeros(right_indices.max(initial=-1) + 1, bool)
    accepted = [positions[:0]]
    for _ in range(len(positions) if max_rounds is None else max_rounds):
        if not len(positions):
            break
        mutual_positions = np.flatnonzero(
            _get_first_occurrence_mask(left_indices, len(left_used_mask))
            & _get_first_occurrence_mask(right_indices, len(right_used_mask))
        )
        accepted.append(positions.take(mutual_positions))
        left_used_mask[left_indices.take(mutual_positions)] = True
        right_used_mask[right_indices.take(mutual_positions)] = True
        undecided_positions = np.flatnonzero(
            ~(left_used_mask.take(left_indices) | right_used_mask.take(right_indices))
        )
        positions = positions.take(undecided_positions)
        left_indices = left_indices.take(undecided_positions)
        right_indices = right_indices.take(undecided_positions)
    return np.concatenate(accepted)
