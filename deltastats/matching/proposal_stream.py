"""The targets of an RoI stage, from a file of its input proposals."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from deltastats.datasets.proposals.proposal_file import ProposalFile
from deltastats.geometry.boxes import compute_iou
from deltastats.geometry.spatial_index import BoxIndex
from deltastats.matching.matchers.proposals import (
    compute_sampling_probabilities,
    match_proposals,
    transform_proposals,
)
from deltastats.matching.proposals.batches import (
    ProposalBatch,
    RawProposalBatch,
    find_training_image_indices,
    read_batches,
)
from deltastats.matching.proposals.checks import ProposalSample
from deltastats.matching.stream import StreamChunk, TargetBatch
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import (
    AugmentedDataset,
    AugmentedImages,
    InputTransforms,
)
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

_MIN_ROWS_FOR_ONE_PASS = 10_000_000
"""With this many proposals, the sampling noise of random flips is negligible."""
_REFINED_IOU, _REFINED_FRACTION = 0.3, 0.8
"""A regressor's output exceeds _REFINED_IOU with its input for over _REFINED_FRACTION of boxes."""


class FirstStage(NamedTuple):
    """A cascade's first RoI stage. Detectron2 samples only there, for all later stages."""

    stage: StageRecipe
    file: ProposalFile


class ProposalStream:
    """The TargetStream of an RoI stage.

    Args:
        augmented_dataset: The ground truth.
        stage: The matcher, sampler and coder.
        file: The stage's input proposals, in original pixels.
        first_stage: The first RoI stage, if `stage` is a later stage of a cascade.

    Attributes:
        sample: The first rows of `file`, for validation.
        sampling_stage: The earlier stage whose sampler also weights this stage's rows, if any.
        has_unsampled_rows: Whether `file` has more rows for an image than the first stage's
            sampler keeps, and the rows cannot be aligned with the first stage's file.

    Raises:
        InputError: If `file` has no training image, or its coordinates are evidently wrong.
    """

    def __init__(
        self,
        augmented_dataset: AugmentedDataset,
        stage: StageRecipe,
        file: ProposalFile,
        first_stage: FirstStage | None = None,
    ) -> None:
        self.augmented_dataset = augmented_dataset
        self.stage = stage
        self.file = file
        # Resizing does not change a proposal's deltas, so one pass for each flip is sufficient.
        is_one_pass = file.is_from_checkpoint or file.row_counts.sum() >= _MIN_ROWS_FOR_ONE_PASS
        self.pass_count = 1 if is_one_pass else min(augmented_dataset.pass_count, 2)
        self._pixel_offset = augmented_dataset.recipe.pixel_offset
        training_set = augmented_dataset.training_set
        if len(self.missing_image_indices) == len(training_set.image_indices):
            raise InputError("has none of the images that this recipe would train on")
        first_batch = next(read_batches(file, training_set))
        self.sample = ProposalSample(
            first_batch.to_proposal_batch(self._pixel_offset), training_set
        )
        self.sampling_stage: FirstStage | None = None
        self.has_unsampled_rows = False
        if file.is_from_checkpoint:
            return
        self.sample.validate_coordinates(augmented_dataset.recipe.resize)
        if first_stage and first_stage.stage.batch and not stage.batch:
            if self._is_aligned_with(first_stage.file, first_batch):
                self.sampling_stage = first_stage
            else:
                self.has_unsampled_rows = bool(self.row_counts.max() > first_stage.stage.batch)

    def _is_aligned_with(self, earlier_file: ProposalFile, first_batch: RawProposalBatch) -> bool:
        """Return True if each row is the regressed version of the same row in `earlier_file`."""
        has_same_images = np.array_equal(self.file.image_indices, earlier_file.image_indices)
        if not has_same_images or not np.array_equal(self.file.row_counts, earlier_file.row_counts):
            return False
        earlier_batch = next(read_batches(earlier_file, self.augmented_dataset.training_set))
        with np.errstate(all="ignore"):
            ious = compute_iou(
                earlier_batch.compute_corners(self._pixel_offset),
                first_batch.compute_corners(self._pixel_offset),
            )
        return bool(np.mean(ious > _REFINED_IOU) > _REFINED_FRACTION)

    @cached_property
    def row_counts(self) -> Array:
        """(I,) number of rows in the file for each TrainingSet image; -1 if it has no entry."""
        image_indices = find_training_image_indices(self.file, self.augmented_dataset.training_set)
        row_counts = np.full(len(self.augmented_dataset.training_set.image_indices), -1)
        row_counts[image_indices[image_indices >= 0]] = self.file.row_counts[image_indices >= 0]
        return row_counts

    @property
    def missing_image_indices(self) -> Array:
        """Indices of the TrainingSet images that have no entry in the file."""
        return np.flatnonzero(self.row_counts < 0)

    def iter_chunks(self) -> Iterator[StreamChunk]:
        training_set, row_count = self.augmented_dataset.training_set, self.file.row_counts.sum()
        raw_batches = read_batches(self.file, training_set)
        earlier_batches = (
            read_batches(self.sampling_stage.file, training_set)
            if self.sampling_stage
            else repeat(None)
        )
        for raw_batch, earlier_batch in zip(raw_batches, earlier_batches, strict=False):
            progress = (raw_batch.first_row + len(raw_batch.boxes)) / row_count
            yield StreamChunk(self._match_batch(raw_batch, earlier_batch), progress)

    def _compute_prior_weights(
        self,
        batch: ProposalBatch,
        earlier_batch: RawProposalBatch,
        images: AugmentedImages,
        transforms: InputTransforms,
        spatial_index: BoxIndex,
    ) -> Array:
        """Return the probability that `sampling_stage` kept each row of `batch`, in each pass."""
        assert self.sampling_stage is not None
        stage = self.sampling_stage.stage
        boxes = earlier_batch.compute_corners(self._pixel_offset)
        boxes = boxes.take(batch.row_indices - earlier_batch.first_row, axis=1)
        boxes = np.where(np.isfinite(boxes).all(axis=0), boxes, 0)
        proposals = transform_proposals(boxes, batch.box_counts, transforms)
        matches = match_proposals(proposals, images, spatial_index, stage).apply_sampler(stage.cap)
        # A file may omit distant negatives, which the framework's sampler still chooses from.
        candidate_counts = np.maximum(
            batch.box_counts.repeat(self.pass_count), self.augmented_dataset.recipe.proposals
        )
        return compute_sampling_probabilities(proposals, matches, stage, candidate_counts)

    def _match_batch(
        self, raw_batch: RawProposalBatch, earlier_batch: RawProposalBatch | None
    ) -> Iterator[TargetBatch]:
        batch = raw_batch.to_proposal_batch(self._pixel_offset)
        images, transforms = self.augmented_dataset.augment_images(
            batch.training_image_indices, self.pass_count
        )
        spatial_index = BoxIndex(images.boxes, images.box_image_indices, images.image_extents)
        proposals = transform_proposals(batch.boxes, batch.box_counts, transforms)
        if earlier_batch:
            weights = self._compute_prior_weights(
                batch, earlier_batch, images, transforms, spatial_index
            )
            proposals = replace(proposals, prior_weights=weights)
        matches = match_proposals(proposals, images, spatial_index, self.stage)
        yield TargetBatch(matches.apply_sampler(self.stage.cap), transforms, self.stage, batch)
