"""Match ground truth to measured or simulated proposals."""

from dataclasses import dataclass

import numpy as np

from deltastats.geometry.boxes import compute_sides, has_positive_area
from deltastats.geometry.spatial_index import BoxIndex
from deltastats.matching.matchers.assign import (
    assign_positives,
    classify_matches,
    find_low_quality_matches,
)
from deltastats.matching.matches import APPENDED_GT, BoxPairs, Matches
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import AugmentedImages, InputTransforms
from deltastats.utils.ragged import (
    Array,
    counts_to_offsets,
    expand_ranges,
    offsets_to_group_indices,
    sort_keys,
)


@dataclass
class Proposals:
    """R proposals of some augmented images."""

    boxes: Array
    """(4, R) x1, y1, x2, y2 in the units of `AugmentedImages.boxes`."""
    box_image_indices: Array
    """(R,) index of each proposal's augmented image."""
    prior_weights: Array | None = None
    """(R,) probability of having passed an earlier stage's sampler; None if all are 1."""


def transform_proposals(boxes: Array, box_counts: Array, transforms: InputTransforms) -> Proposals:
    """Map each image's proposals into every augmented copy of that image.

    Args:
        boxes: (4, R) x1, y1, x2, y2 in original pixels, grouped by image.
        box_counts: (I,) number of proposals in each image.
        transforms: The transforms of I × pass_count augmented images.

    Returns:
        R × pass_count proposals, grouped by augmented image.
    """
    pass_count, offsets = (
        transforms.image_sizes.shape[1] // len(box_counts),
        counts_to_offsets(box_counts),
    )
    if pass_count == 1:
        image_indices = offsets_to_group_indices(offsets)
    else:
        image_indices, box_indices = expand_ranges(
            offsets[:-1].repeat(pass_count), box_counts.repeat(pass_count)
        )
        boxes = boxes.take(box_indices, axis=1)
    return Proposals(transforms.to_input(boxes, image_indices), image_indices)


def find_proposal_pairs(proposals: Proposals, spatial_index: BoxIndex, min_iou: float) -> BoxPairs:
    """Return the pairs with IoU >= `min_iou`, keyed by proposal index, without empty proposals."""
    keys, gt_indices, ious = spatial_index.find_pairs(
        proposals.boxes, proposals.box_image_indices, min_iou
    )
    reference_boxes = proposals.boxes.take(keys, axis=1)
    pairs = BoxPairs(gt_indices, keys, ious, reference_boxes, np.zeros(len(keys), np.int8))
    valid_mask = has_positive_area(reference_boxes)
    return pairs if valid_mask.all() else pairs.take(np.flatnonzero(valid_mask))


def match_proposals(
    proposals: Proposals, images: AugmentedImages, spatial_index: BoxIndex, stage: StageRecipe
) -> Matches:
    """Find the positive proposals, and append the ground truth if the stage does.

    Args:
        proposals: R proposals in the coordinates of `images`.
        images: Augmented images with (4, N) ground-truth boxes.
        spatial_index: The BoxIndex of `images.boxes`.
        stage: The IoU threshold, the rule for low-quality matches and `append_truth`.

    Returns:
        The unsampled positives, sorted by ground-truth box. The reference key of a proposal is its
        index, and that of an appended box is R + gt_index.
    """
    min_iou = stage.iou if stage.rescue == "none" else min(stage.iou, max(stage.rescue_floor, 1e-6))
    pairs = find_proposal_pairs(proposals, spatial_index, min_iou)
    if stage.coder_drops_pixel:
        # The coder subtracts 1 from each side, which must not become negative.
        pairs = pairs.take(np.flatnonzero((compute_sides(pairs.reference_boxes) >= 1).all(axis=0)))
    gt_count, proposal_count = len(images.training_box_indices), len(proposals.box_image_indices)
    best_ious = np.zeros(gt_count, pairs.iou.dtype)
    if stage.rescue != "none":
        np.maximum.at(best_ious, pairs.gt_indices, pairs.iou)
    pairs = assign_positives(
        pairs, find_low_quality_matches(pairs, best_ious, stage), images, stage
    )
    if stage.append_truth:
        gt_indices, levels = np.arange(gt_count), np.zeros(gt_count, np.int8)
        keys, ious = gt_indices + proposal_count, np.ones_like(best_ious)
        pairs = BoxPairs.concatenate(pairs, BoxPairs(gt_indices, keys, ious, images.boxes, levels))
    pairs = pairs.take(sort_keys(pairs.gt_indices)[1])
    match_types = classify_matches(pairs.iou, stage)
    match_types[pairs.reference_keys >= proposal_count] = APPENDED_GT
    prior_weights = proposals.prior_weights
    if prior_weights is not None:
        prior_weights = np.concatenate([prior_weights, np.ones(gt_count)]).take(
            pairs.reference_keys
        )
    return Matches(images, pairs, match_types, prior_weights=prior_weights)


def compute_sampling_probabilities(
    proposals: Proposals, matches: Matches, stage: StageRecipe, candidate_counts: Array
) -> Array:
    """Compute the probability that each proposal, positive or negative, passes the sampler.

    Args:
        proposals: The R proposals that were matched.
        matches: Their positives, after `apply_sampler`.
        stage: The sampler's batch size.
        candidate_counts: (V,) number of boxes that the sampler chooses from in each image,
            including negatives that are not in `proposals`.

    Returns:
        (R,) float64 probabilities, which include those of earlier samplers.
    """
    images, pairs = matches.images, matches.pairs
    probabilities = (
        np.ones(len(proposals.box_image_indices))
        if proposals.prior_weights is None
        else proposals.prior_weights.copy()
    )
    if stage.batch:
        image_indices = images.box_image_indices.take(pairs.gt_indices)
        sampled_positive_counts = np.bincount(image_indices, matches.sampling_weights, len(images))
        positive_counts = np.bincount(image_indices, matches.prior_weights, len(images))
        negative_quotas = np.maximum(stage.batch - sampled_positive_counts, 0)
        negative_counts = np.maximum(candidate_counts - positive_counts, 1)
        probabilities *= np.minimum(negative_quotas / negative_counts, 1).take(
            proposals.box_image_indices
        )
    proposal_mask = matches.match_types != APPENDED_GT
    probabilities[pairs.reference_keys[proposal_mask]] = (
        1 if matches.sampling_weights is None else matches.sampling_weights[proposal_mask]
    )
    return probabilities
