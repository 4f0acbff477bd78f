"""Simulate proposals and regressors, to estimate the RoI stages that have no proposal file.

Only the boxes are simulated. Matching, appending ground truth and sampling follow the recipe.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from deltastats.geometry.boxes import clip_boxes, compute_areas, compute_sides, has_positive_area
from deltastats.geometry.coder import encode_deltas
from deltastats.geometry.spatial_index import BoxIndex
from deltastats.matching.matchers.assign import get_group_argmax_mask
from deltastats.matching.matchers.proposals import (
    Proposals,
    compute_sampling_probabilities,
    find_proposal_pairs,
    match_proposals,
)
from deltastats.matching.matches import APPENDED_GT, Matches
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import AugmentedImages
from deltastats.utils.ragged import Array


@dataclass(frozen=True)
class SimulationParameters:
    """The free parameters of the simulation, fitted by tools/fit_estimate.py."""

    early_proposals_per_box: float = 32.4
    """The number of proposals around a large box early in training."""
    late_proposals_per_box: float = 36.6
    """The number of proposals around a large box at convergence."""
    half_saturation_size: float = 63.7
    """The √area, in input pixels, of a box with half as many proposals as a large box."""
    proposal_std_xy: float = 0.232
    """σ of the proposals' dx and dy, before any IoU threshold."""
    proposal_std_wh: float = 0.39
    """σ of the proposals' dw and dh, before any IoU threshold."""
    residual_fraction: float = 0.359
    """The fraction of a delta that remains after a converged regressor."""
    noise_std: float = 0.0327
    """σ of the noise that a converged regressor adds to dx and dy; twice this for dw and dh."""


@dataclass(frozen=True)
class RangeParameters:
    """The parameters that affect only `std_range`, fitted by benchmarks/training/fit_range.py."""

    untrained_hit_rate: float = 0.126
    """An untrained RPN's proposals around a box, divided by proposals × box area / image area."""
    lower_margin: float = 1.19
    """The divisor of the lowest simulated σ, to allow for model error."""
    upper_margin: float = 1.1
    """The multiplier of the highest simulated σ."""


class TrainingState(NamedTuple):
    """A point in training to simulate."""

    progress: float
    """0 for untrained RoI regressors, 1 for a converged detector."""
    untrained_hit_rate: float | None = None
    """As in RangeParameters if the RPN is untrained too, otherwise None."""
    ignores_box_size: bool = False
    """Whether small boxes get as many proposals as large ones, which gives the highest σ."""


FITTED_PARAMETERS = SimulationParameters()
FITTED_RANGE_PARAMETERS = RangeParameters()
SIMULATED_PROPOSAL_COUNT = 30_000
"""The total over all boxes. With this many, σ varies by less than 1% between seeds."""
_DRAWS_PER_BOX_RANGE = (4, 4000)
"""The limits on SIMULATED_PROPOSAL_COUNT / box count."""
_MIN_REGRESSED_IOU = 0.3
"""A measured proposal with a lower IoU is assumed to remain negative in every later stage."""
_MAX_OVERLAP_DEPTH = 40
"""The mean number of boxes near a box's center. Every image of COCO val2017 is well below it."""
_MIN_SIMULATED_SIDE = 3
"""In pixels; applies to stages with `coder_drops_pixel`."""


@dataclass
class StageInput:
    """The R boxes that enter a stage."""

    proposals: Proposals
    gt_indices: Array
    """(R,) the ground-truth box that the regressor moves each proposal towards."""
    candidate_counts: Array
    """(V,) number of boxes that enter in each image, including negatives that are not simulated."""

    def replace_boxes(self, boxes: Array) -> "StageInput":
        return replace(self, proposals=replace(self.proposals, boxes=boxes))


def _make_reference_boxes(deltas: Array, gt_indices: Array, images: AugmentedImages) -> Array:
    """Return the (4, R) boxes whose targets for `gt_indices` are `deltas`, clipped to the image."""
    gt_boxes = images.boxes.take(gt_indices, axis=1)
    reference_sides = compute_sides(gt_boxes) * np.exp(-deltas[2:])
    low = gt_boxes[:2] + compute_sides(gt_boxes) / 2 - (deltas[:2] + 0.5) * reference_sides
    boxes = np.concatenate([low, low + reference_sides]).astype(gt_boxes.dtype, copy=False)
    clip_boxes(
        boxes,
        images.image_extents.astype(gt_boxes.dtype).take(
            images.box_image_indices.take(gt_indices), axis=1
        ),
    )
    return boxes


def _draw_normal_deltas(
    rng: np.random.Generator, count: int, std_xy: float, std_wh: float
) -> Array:
    stds = np.array([[std_xy], [std_xy], [std_wh], [std_wh]], np.float32)
    return rng.standard_normal((4, count), np.float32) * stds


def subsample_overlapping_boxes(images: AugmentedImages, seed: int) -> Array | None:
    """Return an (N,) mask of the boxes to simulate, or None for all of them.

    Each proposal is tested against every box that it overlaps, so the cost is quadratic in the
    overlap depth. An image deeper than _MAX_OVERLAP_DEPTH is randomly subsampled to that depth.
    """
    spatial_index = BoxIndex(images.boxes, images.box_image_indices, images.image_extents)
    box_depths = spatial_index.count_boxes_near_centers(images.boxes, images.box_image_indices)
    box_counts = np.maximum(np.diff(images.box_offsets), 1)
    mean_depths = np.bincount(images.box_image_indices, box_depths, len(images)) / box_counts
    if mean_depths.max(initial=0) <= _MAX_OVERLAP_DEPTH:
        return None
    kept_fractions = _MAX_OVERLAP_DEPTH / np.maximum(mean_depths, _MAX_OVERLAP_DEPTH)
    return np.random.default_rng(seed).random(len(images.box_image_indices)) < kept_fractions.take(
        images.box_image_indices
    )


def _compute_proposal_counts(
    images: AugmentedImages,
    proposals_per_image: int,
    state: TrainingState,
    parameters: SimulationParameters,
) -> Array:
    """Return the (N,) expected number of proposals around each ground-truth box."""
    gt_areas: Array = compute_areas(images.pixel_boxes).astype(np.float64)
    if state.untrained_hit_rate is not None:
        # An untrained RPN spreads its proposals over the whole image.
        image_areas = images.image_sizes.prod(axis=0, dtype=float).take(images.box_image_indices)
        area_fractions: Array = gt_areas / image_areas
        return state.untrained_hit_rate * proposals_per_image * area_fractions
    early_count, late_count = parameters.early_proposals_per_box, parameters.late_proposals_per_box
    large_box_count = early_count + state.progress * (late_count - early_count)
    if state.ignores_box_size:
        return np.full(len(gt_areas), large_box_count)
    return large_box_count * gt_areas / (gt_areas + parameters.half_saturation_size**2)


def simulate_proposals(
    images: AugmentedImages,
    proposals_per_image: int,
    state: TrainingState,
    parameters: SimulationParameters,
    rng: np.random.Generator,
) -> StageInput:
    """Draw proposals with normally distributed deltas around each ground-truth box.

    Every box gets the same number of draws. Their `prior_weights` sum to the box's expected number
    of proposals, scaled down if an image would exceed `proposals_per_image`.
    """
    gt_count = len(images.training_box_indices)
    draw_count = int(np.clip(SIMULATED_PROPOSAL_COUNT // gt_count, *_DRAWS_PER_BOX_RANGE))
    gt_indices = np.arange(gt_count).repeat(draw_count)
    deltas = _draw_normal_deltas(
        rng, len(gt_indices), parameters.proposal_std_xy, parameters.proposal_std_wh
    )
    boxes = _make_reference_boxes(deltas, gt_indices, images)
    expected_counts = _compute_proposal_counts(images, proposals_per_image, state, parameters)
    image_totals = np.maximum(
        np.bincount(images.box_image_indices, expected_counts), proposals_per_image
    )
    expected_counts *= (proposals_per_image / image_totals).take(images.box_image_indices)
    weights = (expected_counts / draw_count).take(gt_indices)
    proposals = Proposals(boxes, images.box_image_indices.take(gt_indices), weights)
    return StageInput(proposals, gt_indices, np.full(len(images), float(proposals_per_image)))


def select_measured_proposals(
    proposals: Proposals, images: AugmentedImages, spatial_index: BoxIndex, proposals_per_image: int
) -> StageInput:
    """Select the proposals with IoU >= _MIN_REGRESSED_IOU, each paired with its best box."""
    pairs = find_proposal_pairs(proposals, spatial_index, _MIN_REGRESSED_IOU)
    pairs = pairs.take(
        np.flatnonzero(get_group_argmax_mask(pairs.reference_keys, pairs.iou, pairs.gt_indices))
    )
    selected = Proposals(
        pairs.reference_boxes,
        proposals.box_image_indices.take(pairs.reference_keys),
        np.ones(len(pairs)),
    )
    # A file may omit distant negatives, which the framework's sampler still chooses from.
    candidate_counts = np.maximum(
        np.bincount(proposals.box_image_indices, minlength=len(images)), proposals_per_image
    )
    return StageInput(selected, pairs.gt_indices, candidate_counts.astype(np.float64))


def _sample_stage_input(
    stage_input: StageInput, matches: Matches, stage: StageRecipe, keep_appended_gt: bool
) -> StageInput:
    """Return the output of the stage's sampler: all boxes, weighted by their probability."""
    images, pairs, proposals = matches.images, matches.pairs, stage_input.proposals
    assert matches.sampling_weights is not None
    candidate_counts = stage_input.candidate_counts
    weights = compute_sampling_probabilities(proposals, matches, stage, candidate_counts)
    if stage.batch:
        candidate_counts = np.minimum(candidate_counts, stage.batch)
    boxes, gt_indices = proposals.boxes, stage_input.gt_indices.copy()
    appended_mask = matches.match_types == APPENDED_GT
    gt_indices[pairs.reference_keys[~appended_mask]] = pairs.gt_indices[~appended_mask]
    if keep_appended_gt:
        boxes = np.concatenate([boxes, pairs.reference_boxes[:, appended_mask]], axis=1)
        weights = np.concatenate([weights, matches.sampling_weights[appended_mask]])
        gt_indices = np.concatenate([gt_indices, pairs.gt_indices[appended_mask]])
    return StageInput(
        Proposals(boxes, images.box_image_indices.take(gt_indices), weights),
        gt_indices,
        candidate_counts,
    )


def _simulate_regression(
    stage_input: StageInput,
    images: AugmentedImages,
    progress: float,
    parameters: SimulationParameters,
    rng: np.random.Generator,
) -> StageInput:
    """Move each non-empty box towards its ground truth by scaling its deltas and adding noise."""
    boxes, gt_indices = stage_input.proposals.boxes, stage_input.gt_indices
    valid_mask, gt_boxes = has_positive_area(boxes), images.boxes.take(gt_indices, axis=1)
    residual_fraction = 1 - progress * (1 - parameters.residual_fraction)
    deltas = encode_deltas(gt_boxes, np.where(valid_mask, boxes, gt_boxes)) * residual_fraction
    noise_std = progress * parameters.noise_std
    deltas += _draw_normal_deltas(rng, len(gt_indices), noise_std, 2 * noise_std)
    regressed_boxes = _make_reference_boxes(deltas, gt_indices, images)
    return stage_input.replace_boxes(np.where(valid_mask, regressed_boxes, boxes))


def simulate_cascade(
    stage_input: StageInput,
    images: AugmentedImages,
    spatial_index: BoxIndex,
    stages: list[StageRecipe],
    state: TrainingState,
    parameters: SimulationParameters,
    rng: np.random.Generator,
) -> Iterator[Matches]:
    """Match and sample each stage, and simulate the regressor that feeds the next.

    Args:
        stage_input: The boxes that enter `stages[0]`.
        images: Augmented images with (4, N) ground-truth boxes.
        spatial_index: The BoxIndex of `images.boxes`.
        stages: Consecutive RoI stages.
        state: The point in training.
        parameters: The regressor's residual fraction and noise.
        rng: The source of that noise.

    Yields:
        The sampled Matches of each stage.
    """
    for stage, next_stage in zip(stages, [*stages[1:], None], strict=True):
        if stage.coder_drops_pixel:
            # This coder divides by almost 0 for a one-pixel box, so do not simulate tiny boxes.
            boxes = stage_input.proposals.boxes
            large_mask = (compute_sides(boxes) >= _MIN_SIMULATED_SIDE).all(axis=0)
            stage_input = stage_input.replace_boxes(np.where(large_mask, boxes, 0))
        matches = match_proposals(
            stage_input.proposals, images, spatial_index, stage
        ).apply_sampler(stage.cap)
        yield matches
        if next_stage:
            # A framework that appends ground truth at every stage first removes the boxes that came
            # from the previous one's. They are also removed in one state, so that std_range covers
            # the σ of the proposals alone, which is what a proposal file measures.
            is_proposals_only = state.progress == 0 and state.untrained_hit_rate is None
            keep_appended_gt = not is_proposals_only and not next_stage.append_truth
            stage_input = _sample_stage_input(stage_input, matches, stage, keep_appended_gt)
            stage_input = _simulate_regression(stage_input, images, state.progress, parameters, rng)
