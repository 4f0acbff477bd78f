"""The change in one statistic between two datasets, and its significance test."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

MIN_EFFECTIVE_IMAGES = 20
"""Minimum effective image count in each dataset. With fewer, a test has little power."""
GROUP_FACTOR = 2
"""Factor on the limit for a category or size group, relative to the whole dataset."""
SIZE_FALSE_ALARM_RATE = 2e-3
"""Family-wise false-alarm rate of the box size tests. A mean log size is close to t-distributed."""
_EPSILON = 1e-9
"""Lower bound on a limit or standard error that is used as a divisor."""
_DIGITS = 6


@dataclass(frozen=True)
class Limits:
    """The minimum effect sizes that count as drift."""

    mean: float = 0.15
    """Change in a mean, in units of σ."""
    std: float = 0.1
    """Relative change in a σ."""
    shape: float = 0.05
    """Maximum distance between the two cumulative distributions (Kolmogorov-Smirnov)."""
    coverage: float = 0.05
    """Change in the fraction of boxes with a match status."""
    size: float = 0.15
    """Relative change in the geometric mean of the box size or aspect ratio."""
    count: float = 0.2
    """Relative decrease in the number of images or training boxes."""
    changed: float = 0.2
    """Fraction of the existing images that were removed, or of their boxes that were changed."""
    labels: float = 0
    """Fraction of the classes whose training label changed."""


class Shift(Struct, frozen=True):
    """The change in one statistic between two datasets."""

    stage: str
    """A stage's name, or `counts`, `sizes`, `paired boxes`, `changes` or `labels`."""
    group: str | None
    """A group such as `category person`; None for the whole dataset."""
    what: str
    before: float
    after: float
    magnitude: float
    """The change divided by its limit."""
    sigmas: float
    """The change, in standard errors."""
    freedom: float
    change: str
    """The two values, formatted for display."""

    def __str__(self) -> str:
        scope = f"{self.stage}, {self.group}" if self.group else self.stage
        return f"{scope}: {self.what} {self.change}"


@dataclass(frozen=True)
class DriftScope:
    """The scope of a test: a whole stage or dataset, or one of its groups."""

    stage: str
    group: str | None = None

    def measure_shift(
        self,
        statistic: str,
        values: Sequence[float],
        *,
        change: float,
        limit: float,
        error: float,
        degrees_of_freedom: float,
        template: str = "{:.3g} → {:.3g}",
    ) -> Iterator[Shift]:
        """Yield a Shift, unless `change` or `error` is not finite.

        Args:
            statistic: Display name of the statistic.
            values: Its value before and after.
            change: Size of the change, in the unit of `limit` and `error`.
            limit: Minimum effect size for a whole dataset; GROUP_FACTOR applies to a group.
            error: Standard error of `change`.
            degrees_of_freedom: Degrees of freedom of the t test.
            template: Format string for `values`.
        """
        if math.isfinite(change) and math.isfinite(error):
            limit *= GROUP_FACTOR if self.group else 1
            scores = change / max(limit, _EPSILON), change / max(error, _EPSILON)
            before, after, magnitude, sigmas, degrees_of_freedom = (
                round(float(number), _DIGITS) for number in (*values, *scores, degrees_of_freedom)
            )
            text = template.format(*values)
            yield Shift(
                self.stage,
                self.group,
                statistic,
                before,
                after,
                magnitude,
                sigmas,
                degrees_of_freedom,
                text,
            )


def format_category_group(name: str) -> str:
    return f"category {name}"


def sort_by_magnitude(shifts: Iterable[Shift]) -> list[Shift]:
    return sorted(shifts, key=lambda shift: -shift.magnitude)


def select_largest_per_group(shifts: Iterable[Shift]) -> list[Shift]:
    """Return the shift with the largest magnitude in each group, in descending order."""
    largest: dict[str, Shift] = {}
    for shift in sort_by_magnitude(shifts):
        if shift.group:
            largest.setdefault(shift.group, shift)
    return list(largest.values())


def select_significant(shifts: Iterable[Shift], false_alarm_rate: float) -> list[Shift]:
    """Return the `shifts` that exceed their limit and are significant in a two-sided t test.

    Half of `false_alarm_rate` is divided among the shifts without a group, and half among those
    with one (Bonferroni correction).
    """
    shifts, significant_shifts = list(shifts), []
    for family in ([s for s in shifts if not s.group], [s for s in shifts if s.group]):
        if candidates := [shift for shift in family if shift.magnitude > 1]:
            from scipy.special import stdtrit

            tail_probability = false_alarm_rate / 2 / len(family) / 2
            critical_values = -stdtrit(
                np.maximum([shift.freedom for shift in candidates], 1), tail_probability
            )
            significant_shifts += [
                s for s, t in zip(candidates, critical_values, strict=True) if s.sigmas > t
            ]
    return sort_by_magnitude(significant_shifts)
