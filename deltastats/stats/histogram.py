"""Mergeable histograms of deltas, with fixed bins that cover all real numbers."""

import numpy as np

from deltastats.matching.matches import APPENDED_GT, LOW_QUALITY_MATCH, THRESHOLD_MATCH
from deltastats.stats.moments import to_json_numbers
from deltastats.stats.results import BINS, DENSITY_BINS, Histograms
from deltastats.utils.ragged import Array

# Bins are uniform in d / (|d| + _KNEE): 0.003 wide at d = 0, and wider in the tails.
_KNEE = 0.4
_STEPS = np.linspace(-1, 1, BINS + 1)[1:-1]
INNER_EDGES = _KNEE * _STEPS / (1 - np.abs(_STEPS))
BINS_PER_DENSITY_BIN = BINS // DENSITY_BINS


class DeltaHistogram:
    """Weighted counts of dx, dy, dw and dh. The attribute names are keys of pickled state."""

    def __init__(self) -> None:
        self.counts = np.zeros((4, 3, BINS))
        """Counts by coordinate, match type and bin."""
        self.density = np.zeros((2, DENSITY_BINS**2))
        """Flattened 2D histograms of (dy, dx) and of (dh, dw), without appended ground truth."""
        self.low, self.high = np.full(4, np.inf), np.full(4, -np.inf)

    def add(self, deltas: Array, match_types: Array, weights: Array | None) -> None:
        """Count `deltas` (4, P), given their `match_types` (P,) and optional `weights` (P,)."""
        self.low = np.minimum(self.low, deltas.min(axis=1))
        self.high = np.maximum(self.high, deltas.max(axis=1))
        positions = np.abs(deltas)
        positions += _KNEE
        np.divide(deltas, positions, out=positions)
        positions *= BINS / 2
        positions += BINS / 2
        bins = np.minimum(positions, BINS - 1, out=positions).astype(np.int16)
        for counts, flat_bins in zip(
            self.counts, bins + match_types.astype(np.int16) * BINS, strict=True
        ):
            counts += np.bincount(flat_bins, weights, counts.size).reshape(counts.shape)
        bins //= BINS_PER_DENSITY_BIN
        flat_bins = bins[1::2] * DENSITY_BINS + bins[::2]
        flat_bins[:, match_types == APPENDED_GT] = DENSITY_BINS**2
        for density, pair_bins in zip(self.density, flat_bins, strict=True):
            density += np.bincount(pair_bins, weights, density.size + 1)[:-1]

    def merge(self, other: "DeltaHistogram") -> None:
        self.counts += other.counts
        self.density += other.density
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)

    def summarize(self, count_scale: float) -> Histograms:
        """Return the report's histograms, with all counts multiplied by `count_scale`."""
        counts, density = self.counts * count_scale, to_json_numbers(self.density * count_scale, 4)
        return Histograms(
            inner_edges=to_json_numbers(INNER_EDGES, 6),
            low=to_json_numbers(self.low, 6),
            high=to_json_numbers(self.high, 6),
            threshold=to_json_numbers(counts[:, THRESHOLD_MATCH], 4),
            forced=to_json_numbers(counts[:, LOW_QUALITY_MATCH], 4),
            appended=to_json_numbers(counts[0, APPENDED_GT].sum(), 4),
            shift_density=density[0],
            scale_density=density[1],
        )


def compute_bin_edges(histograms: Histograms, coordinate_index: int) -> Array:
    """Return the BINS + 1 edges of one coordinate, clipped to its observed minimum and maximum."""
    low, high = histograms.low[coordinate_index], histograms.high[coordinate_index]
    return np.clip([low, *histograms.inner_edges, high], low, high)


def sum_bin_counts(histograms: Histograms) -> Array:
    """Return the bin counts summed over all match types, shape (4, BINS)."""
    totals = np.add(histograms.threshold, histograms.forced)
    totals[:, BINS // 2] += histograms.appended
    return totals
