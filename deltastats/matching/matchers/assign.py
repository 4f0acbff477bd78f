"""Assignment by IoU threshold, with each framework's rule for low-quality matches.

A low-quality match makes a box's best reference boxes positive even if their IoU is below the
threshold. `stage.rescue` selects the rule:

- own-best (torchvision, Detectron2): every reference box that ties for a box's highest IoU becomes
  positive, and is assigned to the box with which it has its own highest IoU.
- claim-all (MMDetection): those reference boxes are assigned to that box. The last box wins.
- claim-first: only the first of the tied reference boxes is assigned. The last box wins.
- claim-first-earliest: as claim-first, but the first box wins.
- bipartite (Caffe): see the `bipartite` module.
"""

from dataclasses import replace

import numpy as np

from deltastats.geometry.boxes import compute_areas, compute_iou, compute_overlap
from deltastats.geometry.spatial_index import PAIRS_PER_BATCH, BoxIndex
from deltastats.matching.matches import LOW_QUALITY_MATCH, THRESHOLD_MATCH, BoxPairs
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import AugmentedImages
from deltastats.utils.ragged import (
    Array,
    expand_ranges,
    find_run_offsets,
    sort_keys,
    split_into_batches,
)

_LOW_QUALITY_SCORE = 2
"""Higher than any IoU."""
_MAX_UNTILED_BOXES = 32
"""Up to this many boxes in an image, testing all of them is faster than tiling the image."""
_ROUNDING_MARGIN = 0.999
"""Loosens an IoU bound, so that float32 rounding cannot exclude a competing box that ties."""


def get_group_argmax_mask(group_keys: Array, scores: Array, tiebreak_keys: Array) -> Array:
    """Select the element with the highest score in each group.

    For example, with reference keys as groups, IoUs as scores and gt_indices as tiebreak keys, an
    anchor with IoUs of 0.5, 0.8 and 0.8 with boxes 0, 1 and 2 is assigned to box 1.

    Args:
        group_keys: (P,) non-negative int, in any order.
        scores: (P,) float.
        tiebreak_keys: (P,) int. On equal scores the lowest key wins, and then the first element.

    Returns:
        (P,) bool with exactly one True in each group.
    """
    sorted_keys, order = sort_keys(group_keys)
    repeat_mask = np.zeros(len(sorted_keys) + 1, bool)
    np.equal(sorted_keys[1:], sorted_keys[:-1], out=repeat_mask[1:-1])
    # Most groups have one element, so only the larger groups are reduced.
    shared_positions = np.flatnonzero(repeat_mask[1:] | repeat_mask[:-1])
    argmax_mask = np.ones(len(sorted_keys), bool)
    if len(shared_positions):
        indices = order.take(shared_positions)
        offsets = find_run_offsets(sorted_keys.take(shared_positions))
        starts, counts = offsets[:-1], np.diff(offsets)
        scores = scores.take(indices)
        max_mask = scores == np.maximum.reduceat(scores, starts).repeat(counts)
        ranks = np.where(max_mask, tiebreak_keys.take(indices), np.iinfo(np.intp).max)
        best_positions = np.flatnonzero(ranks == np.minimum.reduceat(ranks, starts).repeat(counts))
        argmax_mask[indices] = False
        argmax_mask[indices.take(best_positions.take(np.searchsorted(best_positions, starts)))] = (
            True
        )
    return argmax_mask


def _meets_threshold(ious: Array, stage: StageRecipe) -> Array:
    return ious > stage.iou if stage.strict else ious >= stage.iou


def classify_matches(ious: Array, stage: StageRecipe) -> Array:
    """Return THRESHOLD_MATCH or LOW_QUALITY_MATCH, as int8, for positives with these `ious`."""
    return np.where(
        _meets_threshold(ious, stage), np.int8(THRESHOLD_MATCH), np.int8(LOW_QUALITY_MATCH)
    )


def find_low_quality_matches(pairs: BoxPairs, best_ious: Array, stage: StageRecipe) -> Array:
    """Return a (P,) mask of the pairs that `stage.rescue` makes positive regardless of threshold.

    `best_ious` (N,) is the highest IoU of each ground-truth box.
    """
    if stage.rescue == "none":
        return np.zeros(len(pairs), bool)
    match_mask = (pairs.iou == best_ious.take(pairs.gt_indices)) & (pairs.iou >= stage.rescue_floor)
    if stage.rescue in ("claim-first", "claim-first-earliest"):
        tied_indices = np.flatnonzero(match_mask)
        first_keys = np.full(len(best_ious), np.iinfo(np.int64).max)
        np.minimum.at(
            first_keys, pairs.gt_indices.take(tied_indices), pairs.reference_keys.take(tied_indices)
        )
        match_mask &= pairs.reference_keys == first_keys.take(pairs.gt_indices)
    return match_mask


def _find_competing_boxes(
    pairs: BoxPairs, group_starts: Array, images: AugmentedImages
) -> tuple[Array, Array]:
    """Find the boxes that may have a higher IoU with the reference boxes of low-quality matches.

    A competing box must intersect the bounding box of a group's reference boxes by enough to reach
    the group's IoU.

    Args:
        pairs: Low-quality matches, grouped by ground-truth box. All IoUs of a group are equal.
        group_starts: (G,) index of each group's first pair.
        images: The images that `pairs` refer to.

    Returns:
        (group_indices, gt_indices) of the distinct competitors, sorted by group.
    """
    group_gt_indices, reference_boxes = pairs.gt_indices.take(group_starts), pairs.reference_boxes
    low = np.minimum.reduceat(reference_boxes[:2], group_starts, axis=1)
    bounds = np.concatenate([low, np.maximum.reduceat(reference_boxes[2:], group_starts, axis=1)])
    min_reference_areas = np.minimum.reduceat(compute_areas(reference_boxes), group_starts)
    min_ious, gt_areas = (
        pairs.iou.take(group_starts) * _ROUNDING_MARGIN,
        compute_areas(images.boxes),
    )
    spatial_index = BoxIndex(
        images.boxes, images.box_image_indices, images.image_extents, _MAX_UNTILED_BOXES
    )
    key_batches = []
    for group_indices, gt_indices in spatial_index.iter_candidates(
        bounds, images.box_image_indices.take(group_gt_indices)
    ):
        # The x axis alone excludes most candidates.
        disjoint_mask = images.boxes[0].take(gt_indices) >= bounds[2].take(group_indices)
        disjoint_mask |= images.boxes[2].take(gt_indices) <= bounds[0].take(group_indices)
        positions = np.flatnonzero(
            ~disjoint_mask & (gt_indices != group_gt_indices.take(group_indices))
        )
        group_indices, gt_indices = group_indices.take(positions), gt_indices.take(positions)
        gt_boxes, group_bounds = (
            images.boxes.take(gt_indices, axis=1),
            bounds.take(group_indices, axis=1),
        )
        overlaps = compute_overlap(gt_boxes[:2], gt_boxes[2:], group_bounds[:2], group_bounds[2:])
        min_unions = np.maximum(gt_areas.take(gt_indices), min_reference_areas.take(group_indices))
        competing_mask = overlaps.prod(axis=0) >= min_ious.take(group_indices) * min_unions
        key_batches.append(
            group_indices[competing_mask] * len(gt_areas) + gt_indices[competing_mask]
        )
    keys = np.sort(np.concatenate(key_batches))
    return np.divmod(keys.take(find_run_offsets(keys)[:-1]), len(gt_areas))


def _reassign_to_best_boxes(
    positives: BoxPairs, low_quality_indices: Array, images: AugmentedImages
) -> BoxPairs:
    """Assign each positive in `low_quality_indices` to the box with which its IoU is highest."""
    if not len(low_quality_indices):
        return positives
    low_quality_pairs = positives.take(low_quality_indices)
    result = replace(positives, gt_indices=positives.gt_indices.copy(), iou=positives.iou.copy())
    group_offsets = find_run_offsets(low_quality_pairs.gt_indices)
    group_indices, competitor_indices = _find_competing_boxes(
        low_quality_pairs, group_offsets[:-1], images
    )
    pair_counts = np.diff(group_offsets).take(group_indices)
    for batch in split_into_batches(pair_counts, PAIRS_PER_BATCH):
        positions, pair_indices = expand_ranges(
            group_offsets.take(group_indices[batch]), pair_counts[batch]
        )
        gt_indices = competitor_indices[batch].take(positions)
        result_indices = low_quality_indices.take(pair_indices)
        ious = compute_iou(
            images.boxes.take(gt_indices, axis=1),
            low_quality_pairs.reference_boxes.take(pair_indices, axis=1),
        )
        current_ious = result.iou.take(result_indices)
        tiebreak_mask = (ious == current_ious) & (
            gt_indices < result.gt_indices.take(result_indices)
        )
        better_indices = np.flatnonzero((ious > current_ious) | tiebreak_mask)
        argmax_mask = get_group_argmax_mask(
            pair_indices.take(better_indices),
            ious.take(better_indices),
            gt_indices.take(better_indices),
        )
        better_indices = better_indices[argmax_mask]
        result_indices = result_indices.take(better_indices)
        result.gt_indices[result_indices] = gt_indices[better_indices]
        result.iou[result_indices] = ious[better_indices]
    return result


def assign_positives(
    pairs: BoxPairs,
    low_quality_mask: Array,
    images: AugmentedImages,
    stage: StageRecipe,
    search_iou: float = 1,
) -> BoxPairs:
    """Select the positives among `pairs`, with one ground-truth box for each reference box.

    Args:
        pairs: P candidates, including every pair that meets the threshold or is a low-quality
            match.
        low_quality_mask: (P,) bool, True for the low-quality matches.
        images: The images that `pairs` refer to.
        stage: The IoU threshold and the rule for low-quality matches.
        search_iou: `pairs` also includes every pair with at least this IoU. A value below the
            threshold saves searching for competing boxes, and does not change the result.

    Returns:
        The positives, in the order of `pairs`.
    """
    eligible_mask = _meets_threshold(pairs.iou, stage) | low_quality_mask
    if stage.rescue == "own-best" and search_iou < stage.iou:
        eligible_mask |= np.isin(pairs.reference_keys, pairs.reference_keys[low_quality_mask])
    eligible_indices = np.flatnonzero(eligible_mask)
    gt_indices, scores = pairs.gt_indices.take(eligible_indices), pairs.iou.take(eligible_indices)
    if stage.rescue not in ("none", "own-best"):
        # A low-quality match outranks any IoU. Equal scores go to the lowest gt_index.
        priorities = 0 if stage.rescue == "claim-first-earliest" else gt_indices
        scores = np.where(
            low_quality_mask.take(eligible_indices), _LOW_QUALITY_SCORE + priorities, scores
        )
    argmax_mask = get_group_argmax_mask(
        pairs.reference_keys.take(eligible_indices), scores, gt_indices
    )
    positives = pairs.take(eligible_indices[argmax_mask])
    if stage.rescue != "own-best":
        return positives
    final_mask = _meets_threshold(positives.iou, stage) | (positives.iou >= search_iou)
    return _reassign_to_best_boxes(positives, np.flatnonzero(~final_mask), images)
