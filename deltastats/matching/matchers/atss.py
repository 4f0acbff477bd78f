"""Adaptive Training Sample Selection (ATSS): each box has its own IoU threshold.

Each level has one anchor shape. A box's candidates are its `top_k` nearest anchors on each of the
L levels. A candidate is positive if its IoU is at least the mean + σ of the candidates' IoUs and
its center is inside the box.
"""

from dataclasses import dataclass

import numpy as np

from deltastats.geometry.boxes import (
    compute_areas,
    compute_centers,
    compute_iou_from_areas,
    compute_overlap,
)
from deltastats.matching.anchors.grid import AnchorGrid, Lattice
from deltastats.matching.matches import BestAnchors, BoxPairs
from deltastats.transforms.augmented_dataset import AugmentedImages
from deltastats.utils.ragged import Array

_CENTER_MARGIN = 0.01
"""MMDetection requires an anchor's center to be more than this many pixels inside the box."""


@dataclass
class _AxisCandidates:
    """Each box's nearest columns, or nearest rows, as (top_k, L, N) arrays in input pixels.

    They are sorted by distance. Entries beyond the number of cells on a level are NaN.
    """

    cell_indices: Array
    low_edges: Array
    high_edges: Array
    squared_distances: Array
    """Between the centers of the anchor and the box, along this axis."""
    overlaps: Array
    """The length of the intersection of the anchor and the box, along this axis."""


def _find_nearest_cells(
    positions: Array, first_cells: Array, last_cells: Array, count: int
) -> Array:
    """Return the (count, L, N) cells nearest to `positions`, nearest first, padded with NaN."""
    ranks = np.arange(count, dtype=np.float32)[:, None, None]
    # The n nearest cells form an interval, and each further rank extends one of its ends.
    starts = np.minimum(np.ceil(positions - (ranks + 1) / 2), last_cells - ranks)
    starts = np.maximum(starts, first_cells)
    cells = starts + ranks
    cells[1:] = np.where(starts[1:] < starts[:-1], starts[1:], cells[1:])
    valid_mask = (ranks <= last_cells - first_cells) & (first_cells >= 0)
    return np.where(valid_mask, cells, np.float32("nan"))


def _find_axis_candidates(
    axis: int, grid: AnchorGrid, lattice: Lattice, images: AugmentedImages, top_k: int
) -> _AxisCandidates:
    gt_centers, shape_indices = (
        compute_centers(images.boxes)[axis],
        np.arange(len(grid.shape_levels))[:, None],
    )
    steps, first_cells, last_cells = (
        values[axis].take(images.box_image_indices, axis=1)
        for values in (lattice.steps, lattice.first_cells, lattice.last_cells)
    )
    positions = (gt_centers - grid.compute_origins(axis, shape_indices, steps)) / steps
    cell_indices = _find_nearest_cells(positions, first_cells, last_cells, top_k)
    low, high = grid.compute_edges(axis, shape_indices, cell_indices, steps)
    overlaps = compute_overlap(images.boxes[axis], images.boxes[axis + 2], low, high)
    return _AxisCandidates(cell_indices, low, high, ((low + high) / 2 - gt_centers) ** 2, overlaps)


def _select_nearest_anchors(
    columns: _AxisCandidates, rows: _AxisCandidates, top_k: int
) -> tuple[Array, Array]:
    """Return each box's candidates, as (top_k × L, N) flat indices into `columns` and `rows`.

    The first L candidates are the nearest anchor of each level. Equal distances are resolved in the
    framework's anchor order: by row, then by column.
    """
    # At least i × j - 1 cells are nearer than the cell in the i-th column and j-th row by distance.
    ranks = np.arange(1, top_k + 1)
    row_ranks, column_ranks = np.nonzero(ranks[:, None] * ranks <= top_k)
    distances = np.sqrt(columns.squared_distances[column_ranks] + rows.squared_distances[row_ranks])
    # Offsets from the nearest cell are small enough for float32 to represent the order exactly.
    row_offsets = rows.cell_indices - rows.cell_indices[0]
    column_offsets = columns.cell_indices - columns.cell_indices[0]
    anchor_order = row_offsets[row_ranks] * (2 * top_k) + column_offsets[column_ranks]
    nearest_indices = np.lexsort((anchor_order, distances.astype(np.float32)), axis=0)[:top_k]

    _, level_count, gt_count = nearest_indices.shape
    flat_indices = np.arange(level_count * gt_count).reshape(level_count, gt_count)
    column_indices = column_ranks.take(nearest_indices) * flat_indices.size + flat_indices
    row_indices = row_ranks.take(nearest_indices) * flat_indices.size + flat_indices
    return column_indices.reshape(-1, gt_count), row_indices.reshape(-1, gt_count)


def _meets_adaptive_threshold(ious: Array, valid_mask: Array) -> Array:
    """Return a mask of the `ious` (candidates, N) that are >= their box's mean + σ."""
    counts = np.maximum(valid_mask.sum(axis=0), 1)
    means = ious.sum(axis=0, dtype=np.float64) / counts
    squared_deviations = np.where(valid_mask, ious - means, 0) ** 2
    stds = np.sqrt(squared_deviations.sum(axis=0) / np.maximum(counts - 1, 1))
    # torch computes a σ of NaN for a single candidate, so that candidate is never positive.
    return (ious >= means.astype(ious.dtype) + stds.astype(ious.dtype)) & valid_mask & (counts > 1)


def _has_center_inside(anchors: Array, gt_boxes: Array) -> Array:
    centers = compute_centers(anchors)
    return (np.minimum(centers - gt_boxes[:2], gt_boxes[2:] - centers) > _CENTER_MARGIN).all(axis=0)


def find_atss_pairs(
    grid: AnchorGrid, lattice: Lattice, images: AugmentedImages, top_k: int
) -> tuple[BoxPairs, BestAnchors]:
    """Find the pairs that satisfy the ATSS criteria.

    Args:
        grid: The recipe's anchors, with one shape per level.
        lattice: Their cells in each of `images`.
        images: Augmented images with (4, N) ground-truth boxes in input pixels, N > 0.
        top_k: The number of candidates on each level.

    Returns:
        The pairs sorted by box, in which an anchor may still occur with several boxes, and the
        best anchor of each box.
    """
    level_count, gt_count = len(grid.shape_levels), len(images.box_image_indices)
    columns, rows = (_find_axis_candidates(axis, grid, lattice, images, top_k) for axis in (0, 1))
    column_indices, row_indices = _select_nearest_anchors(columns, rows, top_k)
    anchor_widths = (columns.high_edges - columns.low_edges).take(column_indices)
    anchor_heights = (rows.high_edges - rows.low_edges).take(row_indices)
    intersections = columns.overlaps.take(column_indices) * rows.overlaps.take(row_indices)
    ious = compute_iou_from_areas(
        intersections, compute_areas(images.boxes), anchor_widths * anchor_heights
    )
    valid_mask = ~np.isnan(ious)
    ious[~valid_mask] = 0

    def gather_anchors(candidate_indices: Array) -> Array:
        x_indices, y_indices = (
            column_indices.take(candidate_indices),
            row_indices.take(candidate_indices),
        )
        low_edges = columns.low_edges.take(x_indices), rows.low_edges.take(y_indices)
        return np.stack(
            [*low_edges, columns.high_edges.take(x_indices), rows.high_edges.take(y_indices)]
        )

    gt_indices, candidate_ranks = np.nonzero(_meets_adaptive_threshold(ious, valid_mask).T)
    candidate_indices = candidate_ranks * gt_count + gt_indices
    levels = candidate_ranks % level_count
    cell_columns = columns.cell_indices.take(column_indices.take(candidate_indices)).astype(
        np.int64
    )
    cell_rows = rows.cell_indices.take(row_indices.take(candidate_indices)).astype(np.int64)
    keys = images.box_image_indices.take(
        gt_indices
    ) * lattice.keys_per_image + lattice.key_offsets.take(levels)
    keys += cell_columns + cell_rows * lattice.key_strides[1, levels]
    anchors = gather_anchors(candidate_indices)
    pairs = BoxPairs(
        gt_indices, keys, ious.take(candidate_indices), anchors, levels.astype(np.int8)
    )
    inside_mask = _has_center_inside(anchors, images.boxes.take(gt_indices, axis=1))

    best_levels = ious[:level_count].argmax(axis=0)
    best_indices = best_levels * gt_count + np.arange(gt_count)
    best_anchors = BestAnchors(
        ious.take(best_indices), best_levels.astype(np.int8), gather_anchors(best_indices)
    )
    return pairs.take(np.flatnonzero(inside_mask)), best_anchors
