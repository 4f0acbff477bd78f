"""Score how unusual each residual is for its class, box size and confidence."""

import numpy as np

from deltastats.utils.ragged import Array, counts_to_offsets

SUSPECT_SCORE = 5.0
"""A label with this score is listed. Normal residuals exceed it once in 20,000 labels."""
_PRIOR_COUNT = 10
"""A class with this many matches gets half of its own center and spread, and half the overall."""
_MIN_SPREAD = 0.005
_MIN_CONFIDENCE = 1e-3
_MAD_TO_STD = 1.4826
_BACKFITTING_STEPS = 3
_CONFIDENCE_EXPONENT = 0.25
"""An unconfident detection is more often wrong by far than its typical spread implies."""


def _compute_group_medians(values: Array, group_indices: Array, counts: Array) -> Array:
    """Return the (4, groups) medians of `values` (4, N). No group may be empty."""
    starts = counts_to_offsets(counts)[:-1]
    middle_indices = np.array([starts + (counts - 1) // 2, starts + counts // 2])
    return np.array(
        [row[np.lexsort((row, group_indices))[middle_indices]].mean(axis=0) for row in values]
    )


def _fit_spread(deviations: Array, covariates: Array, group_indices: Array, counts: Array) -> Array:
    """Return the (4, N) σ of absolute `deviations`, log-linear in `covariates` (N, K) by group."""
    # The offset keeps deviations near zero from dominating the logarithms.
    offsets = 0.25 * np.median(deviations, axis=1, keepdims=True) + 0.1 * _MIN_SPREAD
    targets = np.log(deviations + offsets)
    projection, group_effects = np.linalg.pinv(covariates), np.zeros_like(targets)
    for _ in range(_BACKFITTING_STEPS):
        trend = (targets - group_effects) @ projection.T @ covariates.T
        sums = np.array([np.bincount(group_indices, row) for row in targets - trend])
        group_effects = (sums / (counts + _PRIOR_COUNT)).take(group_indices, axis=1)
    spread = np.exp(trend + group_effects)
    spread *= _MAD_TO_STD * np.median(deviations / spread, axis=1, keepdims=True)
    return np.maximum(spread, _MIN_SPREAD)


def compute_outlier_scores(
    deltas: Array, category_indices: Array, areas: Array, confidences: Array
) -> Array:
    """Return the (N,) norm of each residual's distance from its class's median, in fitted σ.

    Args:
        deltas: (4, N) residuals of N >= 1 matches.
        category_indices: (N,) class of each match.
        areas: (N,) area of the detection, which a wrong label does not affect.
        confidences: (N,) score of the detection.
    """
    _, group_indices, counts = np.unique(category_indices, return_inverse=True, return_counts=True)
    centered = deltas - np.median(deltas, axis=1, keepdims=True)
    medians = _compute_group_medians(centered, group_indices, counts)
    centered -= (medians * counts / (counts + _PRIOR_COUNT)).take(group_indices, axis=1)
    confidences = np.maximum(confidences, _MIN_CONFIDENCE)
    covariates = np.column_stack([np.ones(len(areas)), np.log(areas), np.log(confidences)])
    spread = _fit_spread(np.abs(centered), covariates, group_indices, counts)
    weights = (confidences / np.median(confidences)) ** _CONFIDENCE_EXPONENT
    return np.linalg.norm(centered / spread, axis=0) * weights
