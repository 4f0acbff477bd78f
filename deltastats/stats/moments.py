"""Mergeable weighted moments of four values, with standard errors clustered by image."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from deltastats.utils.ragged import Array, find_run_offsets, sum_by_key

# Row indices of an array of moment sums.
COUNT, WEIGHT, FIRST, SECOND, CROSS = 0, 1, slice(2, 6), slice(6, 10), slice(10, 16)
_CROSS_INDICES = np.triu_indices(4, 1)
_PRODUCT_ROW_COUNT = 2 + 5 * 4
"""Number of rows of Moments.products."""
_MAX_LOG_HALF_WIDTH = 9
"""Maximum half-width of the interval of ln σ. With 2 images, its exponential could overflow."""

_T_975_SERIES = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)
"""Cornish-Fisher coefficients of the t quantile, in powers of 1 / degrees of freedom."""
_MIN_SERIES_FREEDOM = 15
"""From this many degrees of freedom, the series is within 1e-6 of SciPy's quantile.

Importing SciPy would double the time of a short run.
"""


def compute_moment_terms(
    values: Array, weights: Array | None, counts: Array | None, cross: bool = False
) -> Array:
    """Return the contribution of each column of `values` (4, N) to the moment sums.

    `weights` and `counts` are (N,), or None for 1. The result has shape (10, N), or (16, N) if
    `cross` adds the cross products for the covariance.
    """
    rows = np.empty((CROSS.stop if cross else SECOND.stop, values.shape[1]))
    rows[COUNT] = 1 if counts is None else counts
    rows[WEIGHT] = 1 if weights is None else weights
    rows[FIRST] = values
    np.square(rows[FIRST], out=rows[SECOND])
    if cross:
        rows[CROSS] = rows[FIRST][_CROSS_INDICES[0]] * rows[FIRST][_CROSS_INDICES[1]]
    if weights is not None:
        rows[FIRST.start :] *= weights
    return rows


def compute_mean_and_std(sums: Array) -> tuple[Array, Array]:
    """Return the population mean and σ of moment `sums`; NaN where the total weight is 0."""
    with np.errstate(all="ignore"):
        weight = np.where(sums[WEIGHT] > 1e-9, sums[WEIGHT], np.nan)
        mean, mean_square = sums[FIRST] / weight, sums[SECOND] / weight
    variance = mean_square - mean**2
    # The variance of equal values is rounding error. Set it to 0 so that 1/σ is undefined.
    return mean, np.sqrt(np.where(variance < 1e-12 * mean_square + 1e-13, 0, variance))


def compute_t_quantile_975(degrees_of_freedom: Array) -> Array:
    """Return the 97.5% quantile of Student's t: a 95% interval's half-width in standard errors."""
    degrees_of_freedom = np.maximum(degrees_of_freedom, 1)
    if degrees_of_freedom.min() < _MIN_SERIES_FREEDOM:
        from scipy.special import stdtrit

        return stdtrit(degrees_of_freedom, 0.975)
    return np.polyval(_T_975_SERIES[::-1], 1 / degrees_of_freedom)


def to_json_numbers(values: Any, digits: int = 10) -> Any:
    """Convert `values` to Python floats or nested lists, with None for non-finite values.

    Rounding to `digits` decimals removes differences caused by summation order.
    """
    rounded = np.round(np.asarray(values, np.float64), digits) + 0.0
    finite_mask = np.isfinite(rounded)
    return rounded.tolist() if finite_mask.all() else np.where(finite_mask, rounded, None).tolist()  # type: ignore[call-overload]


class ImageGroupSums(NamedTuple):
    """Moment sums for each of K (group, image) pairs, sorted by group and then by image."""

    group_indices: Array
    image_indices: Array
    sums: Array
    """(rows, K) moment sums."""

    @staticmethod
    def from_terms(
        sums: Array, image_indices: Array, group_indices: Array | int = 0
    ) -> "ImageGroupSums":
        """Sum the N >= 1 columns of `sums` (rows, N) by group index and image index."""
        first_image = image_indices.min()
        image_span = image_indices.max() - first_image + 1
        pair_keys, pair_sums = sum_by_key(
            np.asarray(group_indices, np.int64) * image_span + (image_indices - first_image), sums
        )
        pair_groups = pair_keys // image_span
        return ImageGroupSums(
            pair_groups, pair_keys - pair_groups * image_span + first_image, pair_sums
        )


@dataclass
class Moments:
    """Moment sums of several groups; the last axis is the group. The field names are pickled."""

    sums: Array
    products: Array
    """Sums over images of 1 and w², then of w·s1, w·s2, s1², s1·s2 and s2² for each value.

    An image's w, s1 and s2 are its sums of weights, weighted values and weighted squares.
    """

    @staticmethod
    def from_image_sums(image_sums: ImageGroupSums, group_count: int = 1) -> "Moments":
        """Reduce `image_sums` by group. They must include all values of each of their images."""
        sums = image_sums.sums
        weight, first, second = sums[WEIGHT], sums[FIRST], sums[SECOND]
        table = np.zeros((len(sums) + _PRODUCT_ROW_COUNT, group_count))
        starts = find_run_offsets(image_sums.group_indices)[:-1]
        by_group = [
            np.add.reduceat(np.atleast_2d(values), starts, axis=1)
            for values in (
                sums,
                np.ones_like(weight),
                weight**2,
                weight * first,
                weight * second,
                first**2,
                first * second,
                second**2,
            )
        ]
        table[:, image_sums.group_indices.take(starts)] = np.concatenate(by_group)
        return Moments(table[: len(sums)], table[len(sums) :])

    @staticmethod
    def empty(group_count: int) -> "Moments":
        return Moments(
            np.zeros((CROSS.stop, group_count)), np.zeros((_PRODUCT_ROW_COUNT, group_count))
        )

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.sums + other.sums, self.products + other.products)

    @property
    def image_counts(self) -> Array:
        return self.products[0]

    @cached_property
    def effective_images(self) -> Array:
        """The effective sample size in images: (Σ w)² / Σ w²."""
        return self.sums[WEIGHT] ** 2 / np.maximum(self.products[1], 1e-300)

    def compute_standard_errors(self) -> tuple[Array, Array]:
        """Return the standard errors of the mean and of σ (delta method on per-image sums)."""
        mean, std = compute_mean_and_std(self.sums)
        ww = self.products[1]
        w1, w2, s11, s12, s22 = self.products[2:].reshape(5, 4, -1)
        offset = mean**2 - std**2
        mean_residuals = s11 - 2 * mean * w1 + mean**2 * ww
        variance_residuals = s22 - 4 * mean * s12 + 4 * mean**2 * s11
        variance_residuals += offset * (2 * w2 - 4 * mean * w1 + offset * ww)
        with np.errstate(all="ignore"):
            degrees_of_freedom = np.where(
                self.image_counts > 1, np.maximum(self.effective_images - 1, 0.5), np.nan
            )
            scale = np.sqrt(1 + 1 / degrees_of_freedom) / self.sums[WEIGHT]
            mean_error = np.sqrt(np.maximum(mean_residuals, 0)) * scale
            variance_error = np.sqrt(np.maximum(variance_residuals, 0)) * scale
            return mean_error, variance_error / (2 * np.where(std > 0, std, np.inf))

    def compute_intervals(self) -> tuple[Array, Array]:
        """Return the 95% intervals of the mean and of σ, each as (2 bounds, 4, groups)."""
        mean, std = compute_mean_and_std(self.sums)
        mean_error, std_error = self.compute_standard_errors()
        t_bounds = np.reshape([-1, 1], (2, 1, 1)) * compute_t_quantile_975(
            self.effective_images - 1
        )
        log_bounds = t_bounds * std_error / np.where(std > 0, std, np.inf)
        log_bounds = log_bounds.clip(-_MAX_LOG_HALF_WIDTH, _MAX_LOG_HALF_WIDTH)
        return mean + t_bounds * mean_error, std * np.exp(log_bounds)

    def compute_covariance(self) -> Array:
        """Return the (groups, 4, 4) covariance. The terms must be computed with `cross=True`."""
        mean, std = compute_mean_and_std(self.sums)
        with np.errstate(all="ignore"):
            off_diagonal = (
                self.sums[CROSS] / self.sums[WEIGHT]
                - mean[_CROSS_INDICES[0]] * mean[_CROSS_INDICES[1]]
            )
        matrix = np.zeros((4, 4, mean.shape[1]))
        matrix[_CROSS_INDICES] = matrix[_CROSS_INDICES[::-1]] = off_diagonal
        matrix[np.diag_indices(4)] = std**2
        return matrix.transpose(2, 0, 1)
