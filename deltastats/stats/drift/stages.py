"""Drift tests on the targets of the stages that two reports have in common."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from deltastats.geometry.coder import DELTA_NAMES
from deltastats.stats.drift.shift import (
    GROUP_FACTOR,
    MIN_EFFECTIVE_IMAGES,
    SIZE_FALSE_ALARM_RATE,
    DriftScope,
    Limits,
    Shift,
    select_largest_per_group,
    select_significant,
    sort_by_magnitude,
)
from deltastats.stats.histogram import sum_bin_counts
from deltastats.stats.results import Coverage, GroupBy, Stage, Statistics

TARGET_FALSE_ALARM_RATE = 1e-5
"""Family-wise false-alarm rate of all tests except box size.

It is far below the 1% target because a few thin boxes can dominate the moments, which makes their
tails heavier than Student's t.
"""
_CHANGED_GROUP_SIGMAS = 3
"""If there is drift, also list the groups that changed by this many standard errors."""
_MAX_LOG_SIZE = 50
"""Upper bound that keeps exp(log_size) finite for any stored report."""
_MIN_STD = 1e-9
SIZE_STATISTIC = "box size in pixels"
COVERAGE_STATISTICS = ("matched by threshold", "matched only by force", "unmatched")


def _get_degrees_of_freedom(scope: DriftScope, effective_images: Sequence[float]) -> float | None:
    """Return the degrees of freedom, or None for a group with too few images to test."""
    return (
        None
        if scope.group and min(effective_images) < MIN_EFFECTIVE_IMAGES
        else min(effective_images) - 1
    )


def _measure_moment_shifts(
    scope: DriftScope, pair: list[Statistics], limits: Limits
) -> Iterator[Shift]:
    effective_images = [statistics.effective_images for statistics in pair]
    if (degrees_of_freedom := _get_degrees_of_freedom(scope, effective_images)) is None:
        return
    # Each array has shape (4 coordinates, 2 datasets), with NaN where undefined.
    means, stds, mean_errors, std_errors = (
        np.array([getattr(statistics, key) for statistics in pair], float).T
        for key in ("mean", "std", "mean_error", "std_error")
    )
    for i, name in enumerate(DELTA_NAMES):
        yield from scope.measure_shift(
            f"mean of {name}",
            means[i],
            change=abs(means[i, 1] - means[i, 0]),
            limit=limits.mean * stds[i].max(),
            error=math.hypot(*mean_errors[i]),
            degrees_of_freedom=degrees_of_freedom,
        )
        std = np.maximum(stds[i], _MIN_STD)
        yield from scope.measure_shift(
            f"σ of {name}",
            stds[i],
            change=abs(math.log(std[1] / std[0])),
            limit=math.log1p(limits.std),
            error=math.hypot(*std_errors[i] / std),
            degrees_of_freedom=degrees_of_freedom,
        )


def _measure_coverage_shifts(
    scope: DriftScope, pair: list[Coverage], limits: Limits
) -> Iterator[Shift]:
    effective_images = [coverage.effective_images for coverage in pair]
    if (degrees_of_freedom := _get_degrees_of_freedom(scope, effective_images)) is None:
        return
    status_fractions = np.array(
        [(coverage.threshold, coverage.forced, coverage.unmatched) for coverage in pair]
    ).T
    *fraction_errors, size_errors = np.array([coverage.errors for coverage in pair], float).T
    for statistic, fractions, errors in zip(
        COVERAGE_STATISTICS, status_fractions, fraction_errors, strict=True
    ):
        yield from scope.measure_shift(
            statistic,
            fractions,
            change=abs(fractions[1] - fractions[0]),
            limit=limits.coverage,
            # A fraction of 0 or 1 has a sample error of 0, so bound it by one image's weight.
            error=math.hypot(*np.fmax(errors, 1 / np.maximum(effective_images, 1))),
            degrees_of_freedom=degrees_of_freedom,
            template="{:.1%} → {:.1%}",
        )
    yield from scope.measure_shift(
        SIZE_STATISTIC,
        [math.exp(min(coverage.log_size, _MAX_LOG_SIZE)) for coverage in pair],
        change=abs(pair[1].log_size - pair[0].log_size),
        limit=math.log1p(limits.size),
        error=math.hypot(*size_errors),
        degrees_of_freedom=degrees_of_freedom,
    )


def _measure_shifts(
    scope: DriftScope, first: Statistics, second: Statistics, limits: Limits
) -> Iterator[Shift]:
    yield from _measure_moment_shifts(scope, [first, second], limits)
    if first.coverage and second.coverage:
        yield from _measure_coverage_shifts(scope, [first.coverage, second.coverage], limits)


def _measure_shape_shifts(first: Stage, second: Stage, limits: Limits) -> Iterator[Shift]:
    if not (first.histograms and second.histograms):
        return
    cdfs = []
    for histograms in (first.histograms, second.histograms):
        cumulative_counts = sum_bin_counts(histograms).cumsum(axis=1)
        cdfs.append(
            cumulative_counts
            / np.where(cumulative_counts[:, -1:] > 0, cumulative_counts[:, -1:], 1)
        )
    effective_images = [max(first.effective_images, 1), max(second.effective_images, 1)]
    for name, distance in zip(DELTA_NAMES, np.abs(cdfs[0] - cdfs[1]).max(axis=1), strict=True):
        yield from DriftScope(first.name).measure_shift(
            f"shape of {name}",
            (0, distance),
            change=distance,
            limit=limits.shape,
            # Upper bound on the CDF's error: all targets of an image are perfectly correlated.
            error=0.5 * math.sqrt(1 / effective_images[0] + 1 / effective_images[1]),
            degrees_of_freedom=min(effective_images),
            template="(cumulative distributions differ by {1:.1%})",
        )


def _measure_group_shifts(
    first: Stage, second: Stage, limits: Limits, groupings: Sequence[GroupBy]
) -> Iterator[Shift]:
    for group_by in groupings:
        second_groups = {group.name: group for group in second.groups.get(group_by, [])}
        for group in first.groups.get(group_by, []):
            if group.name in second_groups:
                scope = DriftScope(first.name, f"{group_by} {group.name}")
                yield from _measure_shifts(scope, group, second_groups[group.name], limits)


def pair_stages(first: list[Stage], second: list[Stage]) -> list[tuple[Stage, Stage]]:
    """Pair the stages of `first` and `second` by name; `roi` is equivalent to `roi1`."""

    def get_key(stage: Stage) -> str:
        return "roi1" if stage.name == "roi" else stage.name

    second_stages = {get_key(stage): stage for stage in second}
    return [
        (stage, second_stages[get_key(stage)]) for stage in first if get_key(stage) in second_stages
    ]


def detect_stage_drift(
    pairs: list[tuple[Stage, Stage]], limits: Limits, groupings: Sequence[GroupBy]
) -> tuple[list[Shift], list[Shift]]:
    """Return the significant shifts and, if there are any, each changed group's largest shift.

    `groupings` are the keys of `Stage.groups` whose groups are tested individually.
    """
    shifts: list[Shift] = []
    for first, second in pairs:
        shifts += _measure_shifts(DriftScope(first.name), first, second, limits)
        shifts += _measure_shape_shifts(first, second, limits)
        shifts += _measure_group_shifts(first, second, limits, groupings)
    drift = select_significant(
        (shift for shift in shifts if shift.what == SIZE_STATISTIC), SIZE_FALSE_ALARM_RATE
    )
    drift += select_significant(
        (shift for shift in shifts if shift.what != SIZE_STATISTIC), TARGET_FALSE_ALARM_RATE
    )
    changed = (
        s for s in shifts if s.sigmas > _CHANGED_GROUP_SIGMAS and s.magnitude > 1 / GROUP_FACTOR
    )
    return sort_by_magnitude(drift), select_largest_per_group(changed) if drift else []
