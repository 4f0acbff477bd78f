"""Drift tests on the census: decreases in image and box counts, and changes in box size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from deltastats.stats.census import SKETCH_SIZE, BoxCounts, Census
from deltastats.stats.drift.shift import (
    MIN_EFFECTIVE_IMAGES,
    SIZE_FALSE_ALARM_RATE,
    DriftScope,
    Limits,
    Shift,
    format_category_group,
    select_significant,
)

COUNTS_TEST, SIZES_TEST = "counts", "sizes"
COUNT_FALSE_ALARM_RATE = 2e-4
"""Family-wise false-alarm rate of the count tests."""
_MIN_CLASS_IMAGES = 5
"""Minimum effective image count of a tested class. One image can hold most of a rarer class."""
_COUNT_TEMPLATE = "{:,.0f} → {:,.0f}"
_NO_BOXES = BoxCounts(boxes=0, effective_images=0)


@dataclass(frozen=True)
class CensusSample:
    """The census of one dataset, with the number of images that it covers."""

    census: Census
    image_count: int
    used_image_count: int

    def estimate_variance(self, counts: BoxCounts) -> float:
        """Return the variance of `counts.boxes` over independent samples of equally many images."""
        return max(_sum_squared_counts(counts) - counts.boxes**2 / max(self.image_count, 1), 0)


def _sum_squared_counts(counts: BoxCounts) -> float:
    """Return the sum over images of the squared box count."""
    return counts.boxes**2 / counts.effective_images if counts.effective_images else 0


def estimate_turnover(before: Census, after: Census) -> float:
    """Estimate the fraction of `after`'s boxes that are new: 0 for a subset, 1 for a new sample."""
    if not before.sketch:
        return 1
    # A full sketch has no information on hashes above its last entry.
    max_known_key = before.sketch[-1] if len(before.sketch) >= SKETCH_SIZE else math.inf
    sample = {key for key in after.sketch if key <= max_known_key}
    # An empty sample means that almost all boxes were removed, which is not sampling noise.
    return len(sample - set(before.sketch)) / max(len(sample), 1)


def _compute_variance_proxy(probability: float) -> float:
    """Return the optimal sub-Gaussian variance proxy of a Bernoulli (Kearns and Saul, 1998).

    It exceeds the variance unless `probability` is 0, 0.5 or 1. The tail bound is needed because
    one removed image can contain half of a class.
    """
    if probability in (0, 0.5, 1):
        return probability * (1 - probability)
    return (1 - 2 * probability) / (2 * math.log((1 - probability) / probability))


def _measure_count_shifts(
    before: CensusSample, after: CensusSample, limits: Limits
) -> Iterator[Shift]:
    turnover = estimate_turnover(before.census, after.census)

    def measure_decrease(
        scope: DriftScope,
        old: BoxCounts,
        new: BoxCounts,
        scale: float = 1,
        extra_variance: float = 0,
    ) -> Iterator[Shift]:
        """Yield the decrease from `scale` × `old` to `new`; `extra_variance` adds to sampling's."""
        expected = scale * old.boxes
        variance = (
            turnover * (scale**2 * before.estimate_variance(old) + after.estimate_variance(new))
            + extra_variance
        )
        if expected:
            yield from scope.measure_shift(
                "boxes that train",
                (old.boxes, new.boxes),
                change=max(1 - new.boxes / expected, 0),
                limit=limits.count,
                error=math.sqrt(variance) / expected,
                degrees_of_freedom=before.used_image_count - 1,
                template=_COUNT_TEMPLATE,
            )

    yield from DriftScope(COUNTS_TEST).measure_shift(
        "images",
        (before.image_count, after.image_count),
        change=max(1 - after.image_count / max(before.image_count, 1), 0),
        limit=limits.count,
        # The image count is not a random variable.
        error=0,
        degrees_of_freedom=before.image_count - 1,
        template=_COUNT_TEMPLATE,
    )
    old_total, new_total = before.census.total, after.census.total
    yield from measure_decrease(DriftScope(COUNTS_TEST), old_total, new_total)

    # If the total decreased beyond the limit, test each class relative to that decrease.
    remaining_fraction = new_total.boxes / max(old_total.boxes, 1)
    scale = remaining_fraction if remaining_fraction < 1 - limits.count else 1
    # Removing or replacing random images adds variance to each class's count.
    retention_probability = min(
        (1 - turnover) * after.used_image_count / max(before.used_image_count, 1), 1
    )
    for name, old in before.census.classes.items():
        if old.effective_images >= _MIN_CLASS_IMAGES:
            new = after.census.classes.get(name, _NO_BOXES)
            extra_variance = _compute_variance_proxy(retention_probability) * _sum_squared_counts(
                old
            )
            yield from measure_decrease(
                DriftScope(COUNTS_TEST, format_category_group(name)),
                old,
                new,
                scale,
                extra_variance,
            )


def detect_count_drift(before: CensusSample, after: CensusSample, limits: Limits) -> list[Shift]:
    """Return the significant decreases in image and box counts. An increase is never drift."""
    return select_significant(_measure_count_shifts(before, after, limits), COUNT_FALSE_ALARM_RATE)


def _measure_size_shift(
    scope: DriftScope, old: BoxCounts, new: BoxCounts, limit: float
) -> Iterator[Shift]:
    effective_images = min(old.effective_images, new.effective_images)
    if (
        old.log_size is None
        or new.log_size is None
        or (scope.group and effective_images < MIN_EFFECTIVE_IMAGES)
    ):
        return
    errors = [
        math.nan if counts.log_size_error is None else counts.log_size_error
        for counts in (old, new)
    ]
    yield from scope.measure_shift(
        "box size as a share of the image",
        [math.exp(min(size, 0)) for size in (old.log_size, new.log_size)],
        change=abs(new.log_size - old.log_size),
        limit=math.log1p(limit),
        error=math.hypot(*errors),
        degrees_of_freedom=effective_images - 1,
        template="{:.1%} → {:.1%}",
    )


def detect_size_drift(before: Census, after: Census, limits: Limits) -> list[Shift]:
    """Return the significant changes in box size, for a recipe without an anchor stage."""
    shifts = list(
        _measure_size_shift(DriftScope(SIZES_TEST), before.total, after.total, limits.size)
    )
    for name, old in before.classes.items():
        scope = DriftScope(SIZES_TEST, format_category_group(name))
        shifts += _measure_size_shift(scope, old, after.classes.get(name, _NO_BOXES), limits.size)
    return select_significant(shifts, SIZE_FALSE_ALARM_RATE)
