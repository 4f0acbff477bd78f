"""Measurement of one stage: the collectors that consume its stream, and their results."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from deltastats.matching.matches import APPENDED_GT
from deltastats.matching.proposal_stream import ProposalStream
from deltastats.matching.proposals.batches import ProposalBatch
from deltastats.matching.run import Run
from deltastats.matching.stream import AnchorStream, TargetBatch
from deltastats.recipe.stage import StageRecipe
from deltastats.stats.box_groups import BoxGroups
from deltastats.stats.collector import collect_stage
from deltastats.stats.coverage import CoverageAccumulator
from deltastats.stats.delta_accumulator import DeltaAccumulator
from deltastats.stats.results import Regression, Source
from deltastats.stats.ridge import fit_regressor
from deltastats.utils.errors import prefix_errors
from deltastats.utils.ragged import Array

ProposalErrorType = Literal["unrelated", "unusable"]

_SAMPLE_ROW_COUNT = 200_000
"""Number of measured proposals that are kept as input for estimating later stages."""


def _find_last_sampled_image(stream: ProposalStream) -> int:
    """Return the index of the last sampled image. Images are shuffled, so a prefix is a sample."""
    row_counts = np.where(
        stream.row_counts < 0,
        0,
        stream.row_counts + stream.augmented_dataset.training_set.box_counts,
    )
    return int(np.searchsorted(np.cumsum(row_counts), _SAMPLE_ROW_COUNT))


class ProposalSummary:
    """Counts a proposal file's non-finite rows and positives, and keeps a sample of its images."""

    def __init__(self, stream: ProposalStream, last_sampled_index: int) -> None:
        self.stream, self._last_sampled_index = stream, last_sampled_index
        self.non_finite_count = 0
        self.positive_count = 0
        """Number of positives, without appended ground truth."""
        self.sample: list[ProposalBatch] = []

    def add(self, batch: TargetBatch) -> None:
        assert batch.proposals is not None
        self.non_finite_count += batch.proposals.non_finite_count
        self.positive_count += int(np.count_nonzero(batch.matches.match_types != APPENDED_GT))
        if (
            sampled_mask := batch.proposals.training_image_indices <= self._last_sampled_index
        ).any():
            self.sample.append(batch.proposals.select_images(sampled_mask))

    def flush(self) -> None:
        pass

    def merge(self, other: "ProposalSummary") -> None:
        self.non_finite_count += other.non_finite_count
        self.positive_count += other.positive_count
        self.sample += other.sample

    @cached_property
    def error(self) -> ProposalErrorType | None:
        """The reason that the proposals cannot be used, or None."""
        if self.stream.sample.has_mismatched_image_ids():
            return "unrelated"
        return None if self.positive_count else "unusable"


@dataclass
class StageMeasurement:
    """The accumulated state of one stage."""

    source: Source
    accumulator: DeltaAccumulator
    count_scale: float = 1.0
    """Factor that converts accumulated counts to counts for one pass over the whole dataset."""
    coverage: CoverageAccumulator | None = None
    anchor_sizes: Array | None = None
    """(2, anchor shapes) width and height in input pixels."""
    proposal_summary: ProposalSummary | None = None
    regression: Regression | None = None
    std_range: Array | None = None
    """(2, 4) minimum and maximum σ of an estimated stage."""
    estimated_from: str | None = None

    @property
    def proposal_error(self) -> ProposalErrorType | None:
        """The reason that the stage's proposals cannot be used, or None."""
        return self.proposal_summary.error if self.proposal_summary else None


def measure_stage(run: Run, stage_name: str) -> StageMeasurement:
    """Match and accumulate the targets of one stage.

    Args:
        run: The dataset, recipe and options.
        stage_name: The anchor stage, or an RoI stage that has a proposal file.

    Returns:
        The stage's accumulators, which `summarize_stage` converts to a report entry.
    """
    stream = run.open_stream(stage_name)
    if isinstance(stream, AnchorStream):
        return _measure_anchor_stage(run, stage_name, stream)
    with prefix_errors(stream.file.path):
        return _measure_proposal_stage(run, stage_name, stream)


def _measure_anchor_stage(run: Run, stage_name: str, stream: AnchorStream) -> StageMeasurement:
    box_groups = BoxGroups.from_run(run, level_count=len(stream.grid.shape_counts))
    accumulator, coverage = collect_stage(
        run,
        stage_name,
        lambda: (
            DeltaAccumulator(box_groups, stream.stage.whitens),
            CoverageAccumulator(box_groups),
        ),
        stream,
    )
    return StageMeasurement(
        "anchors", accumulator, 1 / stream.pass_count, coverage, stream.grid.shape_sides
    )


def _measure_proposal_stage(run: Run, stage_name: str, stream: ProposalStream) -> StageMeasurement:
    box_groups, last_sampled_index = BoxGroups.from_run(run), _find_last_sampled_image(stream)
    accumulator, proposal_summary = collect_stage(
        run,
        stage_name,
        lambda: (
            DeltaAccumulator(box_groups, stream.stage.whitens),
            ProposalSummary(stream, last_sampled_index),
        ),
        stream,
    )
    regression = (
        fit_regressor(run, stage_name, stream.file, box_groups)
        if stream.file.read_features
        else None
    )
    return StageMeasurement(
        "proposals",
        accumulator,
        1 / stream.pass_count,
        proposal_summary=proposal_summary,
        regression=regression,
    )


def to_annotation_indices(run: Run, *box_indices: Array) -> Array:
    """Map training-set `box_indices` to unique annotation indices in ascending order."""
    return np.unique(
        run.training_set.annotation_indices[np.concatenate([np.zeros(0, np.intp), *box_indices])]
    )


def find_zero_overlap_annotations(run: Run, measurement: StageMeasurement) -> Array:
    """Return the indices of the annotations that overlap no anchor in some augmented image."""
    if not measurement.coverage:
        return to_annotation_indices(run)
    records = measurement.coverage.match_records
    return to_annotation_indices(run, records.box_indices[records.best_iou == 0])


def matches_zero_iou_boxes(stage: StageRecipe) -> bool:
    """Return True if `stage` forces a low-quality match for a box whose best IoU is 0."""
    return stage.rescue not in ("none", "bipartite") and stage.rescue_floor == 0


def exclude_zero_overlap_boxes(run: Run, stage_name: str, measurement: StageMeasurement) -> Run:
    """Return `run` without the boxes that the stage would match at IoU 0, for the later stages."""
    error_indices = find_zero_overlap_annotations(run, measurement)
    if not len(error_indices) or not matches_zero_iou_boxes(run.recipe.stages[stage_name]):
        return run
    keep_mask = run.selection.kept_mask.copy()
    keep_mask[error_indices] = False
    return run.select_annotations(keep_mask)
