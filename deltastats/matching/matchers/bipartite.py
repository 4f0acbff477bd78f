"""Caffe SSD's bipartite matching: repeatedly match the unmatched box and anchor of highest IoU."""

import numpy as np

from deltastats.geometry.greedy_matching import match_greedily
from deltastats.matching.anchors.grid import AnchorGrid, Lattice
from deltastats.matching.anchors.windows import compute_window_pairs, find_windows
from deltastats.matching.matches import BoxPairs
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import AugmentedImages
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import (
    Array,
    argsort_descending,
    find_run_offsets,
    offsets_to_group_indices,
    sort_keys,
)

MAX_BOXES_ON_ONE_ANCHOR = 600
"""Each box with the same best anchor costs a matching round. VisDrone's images reach 160."""

_SEARCH_DECAY = 0.6
"""A box whose candidates are all taken is searched again from this fraction of the previous IoU."""
_MIN_SEARCH_FRACTION = 0.01
"""Below this fraction of the box's best IoU, the next search includes every overlapping anchor."""


def _validate_boxes_per_anchor(pairs: BoxPairs, best_ious: Array) -> None:
    best_anchor_keys = np.sort(pairs.reference_keys[pairs.iou == best_ious.take(pairs.gt_indices)])
    box_count = np.diff(find_run_offsets(best_anchor_keys)).max(initial=0)
    if box_count > MAX_BOXES_ON_ONE_ANCHOR:
        raise InputError(
            f"{box_count:,} boxes of one image lie on top of each other and have the same best "
            f"anchor, over the limit of {MAX_BOXES_ON_ONE_ANCHOR} for Caffe's matching; look for "
            "duplicate boxes or image ids with another preset, such as mmdet/ssd300"
        )


def _match_one_to_one(pairs: BoxPairs, pair_indices: Array) -> Array:
    """Return the subset of `pair_indices` that greedy matching accepts.

    Pairs are ranked by descending IoU, then by anchor, then by box.
    """
    pair_indices = pair_indices.take(sort_keys(pairs.gt_indices.take(pair_indices))[1])
    anchor_keys, order = sort_keys(pairs.reference_keys.take(pair_indices))
    anchor_indices, pair_indices = (
        offsets_to_group_indices(find_run_offsets(anchor_keys)),
        pair_indices.take(order),
    )
    order = argsort_descending(pairs.iou.take(pair_indices))
    anchor_indices, pair_indices = anchor_indices.take(order), pair_indices.take(order)
    return pair_indices.take(match_greedily(pairs.gt_indices.take(pair_indices), anchor_indices))


def find_bipartite_matches(
    pairs: BoxPairs,
    best_ious: Array,
    grid: AnchorGrid,
    lattice: Lattice,
    images: AugmentedImages,
    stage: StageRecipe,
) -> tuple[BoxPairs, Array]:
    """Match each ground-truth box to a distinct anchor with IoU > `stage.rescue_floor`.

    A box whose candidates are all taken is searched again from a lower IoU. The new pairs cannot
    affect a match whose IoU is at least the previous search IoU, so such a match is final.

    Args:
        pairs: Every pair that meets `stage.iou` or has its box's highest IoU.
        best_ious: (N,) highest IoU of each box.
        grid: The recipe's anchors.
        lattice: Their cells in each of `images`.
        images: The images that `pairs` refer to.
        stage: The IoU threshold and floor.

    Returns:
        The pairs that meet the threshold together with the bipartite matches, sorted by box, and a
        mask of the latter.
    """
    _validate_boxes_per_anchor(pairs, best_ious)
    threshold, min_iou = stage.iou, stage.rescue_floor
    search_fractions, pending_mask = np.ones(len(best_ious), np.float32), best_ious > min_iou
    threshold_pairs = pairs.take(np.flatnonzero(pairs.iou >= threshold))
    final_matches = [pairs.take(np.zeros(0, np.intp))]
    while pending_mask.any():
        match_indices = _match_one_to_one(pairs, np.flatnonzero(pairs.iou > min_iou))
        unmatched_mask = pending_mask.copy()
        unmatched_mask[pairs.gt_indices.take(match_indices)] = False
        search_ious = np.minimum(search_fractions * best_ious, threshold)
        pending_mask &= ~unmatched_mask | (search_ious > min_iou)
        unmatched_mask &= pending_mask

        min_final_ious = np.zeros(len(images), best_ious.dtype)
        np.maximum.at(
            min_final_ious, images.box_image_indices[unmatched_mask], search_ious[unmatched_mask]
        )
        image_indices = images.box_image_indices.take(pairs.gt_indices.take(match_indices))
        final_indices = match_indices[
            pairs.iou.take(match_indices) >= min_final_ious.take(image_indices)
        ]
        final_matches.append(pairs.take(final_indices))
        pending_mask[pairs.gt_indices.take(final_indices)] = False
        if not len(gt_indices := np.flatnonzero(unmatched_mask)):
            break

        fractions = search_fractions[gt_indices]
        fractions = np.where(fractions > _MIN_SEARCH_FRACTION, fractions * _SEARCH_DECAY, 0)
        search_fractions[gt_indices] = fractions
        windows = find_windows(
            grid,
            lattice,
            images.pixel_boxes[:, gt_indices],
            images.box_image_indices[gt_indices],
            threshold,
            fractions,
        )
        windows.count_candidates(len(images))  # Enforces the limit on candidates.
        new_pairs, _ = compute_window_pairs(
            windows, grid, lattice, images.boxes[:, gt_indices], threshold, fractions
        )
        new_pairs.gt_indices = gt_indices.take(new_pairs.gt_indices)
        retained_indices = np.flatnonzero((pending_mask & ~unmatched_mask).take(pairs.gt_indices))
        pairs = BoxPairs.concatenate(pairs.take(retained_indices), new_pairs)
        matched_keys = np.concatenate([matches.reference_keys for matches in final_matches])
        pairs = pairs.take(np.flatnonzero(~np.isin(pairs.reference_keys, matched_keys)))
    all_pairs = BoxPairs.concatenate(threshold_pairs, *final_matches)
    order = sort_keys(all_pairs.gt_indices)[1]
    return all_pairs.take(order), order >= len(threshold_pairs)
