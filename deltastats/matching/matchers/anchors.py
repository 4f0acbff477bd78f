"""Match ground truth to anchors, by IoU threshold or with ATSS."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from deltastats.geometry.boxes import compute_areas
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.matching.anchors.windows import compute_window_pairs, find_windows
from deltastats.matching.matchers.assign import (
    assign_positives,
    classify_matches,
    find_low_quality_matches,
    get_group_argmax_mask,
)
from deltastats.matching.matchers.atss import find_atss_pairs
from deltastats.matching.matchers.bipartite import find_bipartite_matches
from deltastats.matching.matches import THRESHOLD_MATCH, BestAnchors, Matches
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import AugmentedImages
from deltastats.utils.ragged import split_into_batches

# A batch holds complete images, and is sized to fit in the CPU cache.
BOX_SHAPES_PER_BATCH = 1 << 17
CANDIDATES_PER_BATCH = 1 << 17

_CROWDED_AREA_RATIO = 20
"""Total box area / image area above which an image is crowded. Real images stay below 10."""
_CROWDED_SEARCH_IOU = 0.5


def _choose_search_iou(images: AugmentedImages, stage: StageRecipe) -> float:
    """Return the IoU from which all pairs are computed. It affects speed only.

    In a crowded image, the own-best rule would test each low-quality match against every box. A
    search IoU below the threshold resolves almost all of those matches in the first search.
    """
    if stage.rescue != "own-best":
        return stage.iou
    total_areas = np.bincount(images.box_image_indices, compute_areas(images.boxes), len(images))
    is_crowded = (total_areas / images.image_extents.prod(axis=0)).max() > _CROWDED_AREA_RATIO
    return min(stage.iou, _CROWDED_SEARCH_IOU) if is_crowded else stage.iou


def _match_by_iou(
    grid: AnchorGrid, all_images: AugmentedImages, stage: StageRecipe
) -> Iterator[Matches]:
    full_lattice, search_iou = (
        grid.build_lattice(all_images.image_sizes),
        _choose_search_iou(all_images, stage),
    )
    all_windows = find_windows(
        grid, full_lattice, all_images.pixel_boxes, all_images.box_image_indices, search_iou
    )
    window_offsets, candidate_counts = all_windows.count_candidates(len(all_images))
    for batch in split_into_batches(candidate_counts, CANDIDATES_PER_BATCH):
        images, lattice = all_images[batch], full_lattice[batch]
        windows = all_windows[window_offsets[batch.start] : window_offsets[batch.stop]]
        windows = replace(
            windows,
            gt_indices=windows.gt_indices - all_images.box_offsets[batch.start],
            image_indices=windows.image_indices - batch.start,
        )
        pairs, best_ious = compute_window_pairs(windows, grid, lattice, images.boxes, search_iou)
        best_anchors = BestAnchors.from_pairs(pairs, best_ious)
        if stage.rescue == "bipartite":
            pairs, low_quality_mask = find_bipartite_matches(
                pairs, best_ious, grid, lattice, images, stage
            )
        else:
            low_quality_mask = find_low_quality_matches(pairs, best_ious, stage)
        positives = assign_positives(pairs, low_quality_mask, images, stage, search_iou)
        yield Matches(
            images, positives, classify_matches(positives.iou, stage), best_anchors=best_anchors
        )


def _match_by_atss(
    grid: AnchorGrid, images: AugmentedImages, stage: StageRecipe
) -> Iterator[Matches]:
    pairs, best_anchors = find_atss_pairs(
        grid, grid.build_lattice(images.image_sizes), images, stage.top_k
    )
    positives = pairs.take(
        np.flatnonzero(get_group_argmax_mask(pairs.reference_keys, pairs.iou, pairs.gt_indices))
    )
    yield Matches(
        images,
        positives,
        np.full(len(positives), THRESHOLD_MATCH, np.int8),
        best_anchors=best_anchors,
    )


def match_anchors(
    grid: AnchorGrid, images: AugmentedImages, stage: StageRecipe
) -> Iterator[Matches]:
    """Find the positive anchors of `images`, exactly as the framework's matcher does.

    The one difference is that a box that overlaps no anchor gets no low-quality match.

    Args:
        grid: The recipe's anchors.
        images: Augmented images with (4, N) ground-truth boxes in input coordinates.
        stage: The matcher, its IoU threshold and its rule for low-quality matches.

    Yields:
        The unsampled Matches of consecutive slices of `images`. `pairs.gt_indices` index the boxes
        of that slice, `Matches.images`. Slices without boxes may be omitted.

    Raises:
        InputError: If an image exceeds a limit on anchors or candidate pairs.
    """
    match, cost_per_shape = (
        (_match_by_atss, stage.top_k) if stage.matcher == "atss" else (_match_by_iou, 1)
    )
    costs = (np.diff(images.box_offsets) + 1) * len(grid.shape_levels) * cost_per_shape
    for batch in split_into_batches(costs, BOX_SHAPES_PER_BATCH):
        if images.box_offsets[batch.start] == images.box_offsets[batch.stop]:
            continue
        for matches in match(grid, images[batch], stage):
            if grid.settings.border >= 0 and grid.settings.border_applies == "after":
                image_indices = matches.images.box_image_indices.take(matches.pairs.gt_indices)
                image_sizes = matches.images.image_sizes.take(image_indices, axis=1)
                inside_mask = grid.is_inside_border(matches.pairs.reference_boxes, image_sizes)
                matches = matches.take(np.flatnonzero(inside_mask))
            yield matches
