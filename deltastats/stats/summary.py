"""Conversion of a stage's measurement to its Stage entry in a report."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import UNSET, structs

from deltastats.matching.run import Run
from deltastats.recipe.stage import StageRecipe
from deltastats.stats.box_groups import SIZE_NAMES
from deltastats.stats.coverage import compute_log_scale_and_aspect
from deltastats.stats.delta_accumulator import DeltaAccumulator, find_influential_boxes
from deltastats.stats.measurement import StageMeasurement
from deltastats.stats.moments import (
    COUNT,
    WEIGHT,
    Moments,
    compute_mean_and_std,
    to_json_numbers,
)
from deltastats.stats.results import AnchorFit, Group, GroupBy, Influence, ScoredBox, Stage
from deltastats.stats.rows import list_boxes
from deltastats.stats.verdict import compute_loss_scale, decide_weights, invert_positive

WHITENING_RIDGE = 0.001
"""R-CNN adds this to the covariance's diagonal."""


def _build_statistics_fields(
    moments: Moments, count_scale: float, positive_count: int
) -> Iterator[dict[str, Any]]:
    """Yield each group's Statistics fields. The rounded positives sum to `positive_count`."""
    mean, std = compute_mean_and_std(moments.sums)
    mean_error, std_error = moments.compute_standard_errors()
    cumulative_counts = np.minimum(
        np.rint(np.cumsum(moments.sums[COUNT]) * count_scale + 1e-6), positive_count
    )
    columns = {
        "positives": np.diff(cumulative_counts, prepend=0).astype(int).tolist(),
        "sampled": to_json_numbers(moments.sums[WEIGHT] * count_scale, 8),
        "images": moments.image_counts.astype(int).tolist(),
        "effective_images": to_json_numbers(moments.effective_images, 3),
        "mean": to_json_numbers(mean.T),
        "std": to_json_numbers(std.T),
        "weights": to_json_numbers(invert_positive(std).T, 7),
        "mean_error": to_json_numbers(mean_error.T, 7),
        "std_error": to_json_numbers(std_error.T, 7),
    }
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _build_groups(
    measurement: StageMeasurement, group_by: GroupBy, names: Sequence[str], positive_count: int
) -> list[Group]:
    moments = measurement.accumulator.moments.get(group_by) or Moments.empty(len(names))
    groups = [
        Group(name=name, **fields)
        for name, fields in zip(
            names,
            _build_statistics_fields(moments, measurement.count_scale, positive_count),
            strict=True,
        )
    ]
    if measurement.coverage and measurement.coverage.moments:
        for group, coverage in zip(
            groups,
            measurement.coverage.summarize_groups(group_by, measurement.count_scale),
            strict=True,
        ):
            group.coverage = coverage
    if measurement.accumulator.tracks_covariance and group_by == "category":
        for group, covariance in zip(groups, moments.compute_covariance(), strict=True):
            if group.images:
                eigenvalues, eigenvectors = np.linalg.eigh(covariance)
                whitening = eigenvectors / np.sqrt(eigenvalues + WHITENING_RIDGE) @ eigenvectors.T
                group.covariance, group.whitening = (
                    to_json_numbers(covariance),
                    to_json_numbers(whitening, 7),
                )
    return [group for group in groups if group.images or group.coverage]


def _build_scored_box(run: Run, box_index: int, value: float) -> ScoredBox:
    (listed_box,) = list_boxes(run.dataset, run.training_set.annotation_indices[[box_index]])
    return ScoredBox(**structs.asdict(listed_box), value=to_json_numbers(value, 7))


def _build_influence(run: Run, accumulator: DeltaAccumulator) -> Influence:
    top_boxes = find_influential_boxes(accumulator)
    remaining_sums = accumulator.moments["total"].sums[:, 0] - sum(box.sums for box in top_boxes)
    return Influence(
        boxes=[_build_scored_box(run, box.box_index, box.variance_fraction) for box in top_boxes],
        std_without=to_json_numbers(compute_mean_and_std(remaining_sums)[1], 7),
    )


def summarize_stage(
    stage_name: str,
    recipe: StageRecipe,
    measurement: StageMeasurement,
    suspect_input: bool = False,
    is_hard_coded: bool = False,
) -> Stage:
    """Compute a stage's statistics, 95% intervals and verdict.

    Args:
        stage_name: Name of the resulting Stage.
        recipe: The stage's configuration.
        measurement: The stage's accumulated targets.
        suspect_input: Whether a finding indicates that the input is misinterpreted.
        is_hard_coded: Whether the framework has no setting for the weights.

    Returns:
        The Stage without groups, coverage or influence; `add_breakdowns` adds those.
    """
    accumulator = measurement.accumulator
    total = accumulator.moments.get("total") or Moments.empty(1)
    positive_count = int(np.rint(total.sums[COUNT, 0] * measurement.count_scale + 1e-6))
    mean, std, mean_interval, std_interval = (
        array[..., 0] for array in (*compute_mean_and_std(total.sums), *total.compute_intervals())
    )
    has_fixed_weights = recipe.normalise == "weights"
    weights, means = (
        np.array(values) if has_fixed_weights else np.full(4, np.nan)
        for values in (recipe.weights, recipe.means)
    )
    verdict, suggested = decide_weights(
        recipe,
        measurement,
        std,
        std_interval,
        suspect_input=suspect_input,
        is_hard_coded=is_hard_coded,
    )
    histograms = (
        accumulator.histogram.summarize(measurement.count_scale) if accumulator.moments else None
    )
    has_loss_scale = (
        measurement.source != "estimated" and has_fixed_weights and recipe.loss == "deltas"
    )
    return Stage(
        name=stage_name,
        source=measurement.source,
        **next(_build_statistics_fields(total, measurement.count_scale, positive_count)),
        configured_weights=to_json_numbers(weights),
        configured_means=to_json_numbers(means),
        suggested_weights=to_json_numbers(suggested),
        rms=to_json_numbers(np.hypot(std, mean - means) * weights, 7),
        mean_interval=to_json_numbers(mean_interval, 7),
        std_interval=to_json_numbers(std_interval, 7),
        weights_interval=to_json_numbers(invert_positive(std_interval[::-1]), 5),
        std_range=UNSET
        if measurement.std_range is None
        else to_json_numbers(measurement.std_range, 7),
        estimated_from=measurement.estimated_from or UNSET,
        threshold_std=to_json_numbers(
            compute_mean_and_std(
                total.sums[: len(accumulator.forced_sums), 0] - accumulator.forced_sums
            )[1],
            7,
        ),
        forced_share=to_json_numbers(
            accumulator.forced_sums[WEIGHT] / max(total.sums[WEIGHT, 0], 1e-9), 7
        ),
        verdict=verdict,
        loss_scale=compute_loss_scale(histograms, recipe, suggested)
        if histograms and has_loss_scale
        else None,
        histograms=histograms,
        regression=measurement.regression,
    )


def add_breakdowns(stage: Stage, measurement: StageMeasurement, run: Run) -> None:
    """Set the fields of `stage` that need the dataset: groups, coverage and listed boxes."""
    names: dict[GroupBy, Sequence[str]] = {
        "category": run.dataset.category_names,
        "size": SIZE_NAMES,
    }
    coverage = measurement.coverage
    if (
        coverage
        and coverage.moments
        and measurement.anchor_sizes is not None
        and run.recipe.anchors
    ):
        strides = run.recipe.anchors.strides
        names["level"] = [f"{level} (stride {stride:g})" for level, stride in enumerate(strides)]
        (stage.coverage,) = coverage.summarize_groups("total", measurement.count_scale)
        stage.anchor_fit = AnchorFit(
            best_iou=to_json_numbers(coverage.best_iou_counts * measurement.count_scale, 4),
            shapes=coverage.list_shape_bins(measurement.count_scale),
            anchors=[
                tuple(row)
                for row in to_json_numbers(
                    compute_log_scale_and_aspect(measurement.anchor_sizes).T, 4
                )
            ],
            worst=[
                _build_scored_box(run, box_index, iou)
                for box_index, iou in coverage.worst_boxes.items()
            ],
        )
    stage.groups = {
        group_by: _build_groups(measurement, group_by, group_names, stage.positives)
        for group_by, group_names in names.items()
    }
    if measurement.accumulator.moments and measurement.source != "estimated":
        stage.influence = _build_influence(run, measurement.accumulator)
