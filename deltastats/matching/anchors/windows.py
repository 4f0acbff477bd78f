"""Find the anchors that overlap each box, without the full boxes × anchors IoU matrix.

For one box and one anchor shape, the intersection is (overlap in x) × (overlap in y), and each
overlap decreases linearly with distance. The nearest cell therefore bounds the shape's IoU, and
inverting the IoU formula gives the window of cells that can reach a given IoU. Windows include a
margin for rounding; the IoUs inside them are computed exactly as the framework computes them.
"""

from dataclasses import dataclass

import numpy as np

from deltastats.geometry.boxes import (
    compute_areas,
    compute_centers,
    compute_iou_from_areas,
    compute_overlap,
    compute_sides,
)
from deltastats.matching.anchors.grid import AnchorGrid, Lattice
from deltastats.matching.matches import BoxPairs
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array, compute_group_max, counts_to_offsets, expand_ranges

MAX_CANDIDATES_PER_IMAGE = 50_000_000
_MIN_POSITIVE_IOU = np.finfo(np.float32).tiny


@dataclass
class SearchWindows:
    """W rectangles of grid cells, each for one box and one anchor shape, sorted by box."""

    gt_indices: Array
    """(W,) int."""
    shape_indices: Array
    """(W,) int."""
    image_indices: Array
    """(W,) int."""
    steps: Array
    """(2, W) float32 distance between adjacent cells, in pixels."""
    first_cells: Array
    """(2, W) int first column and row."""
    cell_counts: Array
    """(2, W) int number of columns and rows."""

    def __getitem__(self, window_slice: slice) -> "SearchWindows":
        return SearchWindows(
            self.gt_indices[window_slice],
            self.shape_indices[window_slice],
            self.image_indices[window_slice],
            self.steps[:, window_slice],
            self.first_cells[:, window_slice],
            self.cell_counts[:, window_slice],
        )

    def count_candidates(self, image_count: int) -> tuple[Array, Array]:
        """Return the (V + 1,) offsets of each image's windows, and its (V,) number of cells.

        Raises:
            InputError: If an image has more than MAX_CANDIDATES_PER_IMAGE cells.
        """
        offsets = np.searchsorted(self.image_indices, np.arange(image_count + 1))
        candidate_counts = np.diff(counts_to_offsets(self.cell_counts.prod(axis=0)).take(offsets))
        if candidate_counts.max() > MAX_CANDIDATES_PER_IMAGE:
            raise InputError(
                f"the boxes of one image have {candidate_counts.max():,} candidate anchors, "
                f"over the limit of {MAX_CANDIDATES_PER_IMAGE:,}; "
                "check anchors.strides and the IoU threshold"
            )
        return offsets, candidate_counts


def compute_nearest_cell_ious(
    grid: AnchorGrid, lattice: Lattice, gt_boxes: Array, image_indices: Array
) -> tuple[Array, list[Array]]:
    """Compute each box's IoU with the nearest anchor of each shape, which is the shape's highest.

    Args:
        grid: The S anchor shapes.
        lattice: Their cells in each image.
        gt_boxes: (4, N) float32 x1, y1, x2, y2 in input pixels.
        image_indices: (N,) int. The image of each box in `lattice`.

    Returns:
        The (S, N) IoUs, and the (S, N) overlaps in x and in y, in pixels. All are upper bounds,
        because the overlaps include `lattice.edge_tolerances`.
    """
    gt_centers, gt_sides = compute_centers(gt_boxes), compute_sides(gt_boxes)
    tolerances = lattice.edge_tolerances.take(image_indices)
    shape_indices = np.arange(len(grid.shape_levels))[:, None]
    overlaps = []
    for axis in (0, 1):
        steps = lattice.steps[axis].take(image_indices, axis=1)
        positions = gt_centers[axis] - grid.compute_origins(axis, shape_indices, steps)
        cells = np.rint(positions / steps)
        np.maximum(cells, lattice.first_cells[axis].take(image_indices, axis=1), out=cells)
        np.minimum(cells, lattice.last_cells[axis].take(image_indices, axis=1), out=cells)
        distances = np.multiply(cells, steps, out=cells)
        distances -= positions
        anchor_sides = grid.shape_sides[axis, :, None]
        lengths = (gt_sides[axis] / 2 + tolerances) + anchor_sides / 2
        lengths -= np.abs(distances, out=distances)
        np.minimum(lengths, gt_sides[axis], out=lengths)
        np.minimum(lengths, anchor_sides, out=lengths)
        overlaps.append(np.maximum(lengths, 0, out=lengths))
    ious = compute_iou_from_areas(
        overlaps[0] * overlaps[1], compute_areas(gt_boxes), grid.shape_sides.prod(axis=0)[:, None]
    )
    return ious, overlaps


def find_windows(
    grid: AnchorGrid,
    lattice: Lattice,
    gt_boxes: Array,
    image_indices: Array,
    iou_threshold: float,
    best_iou_fractions: Array | float = 1.0,
) -> SearchWindows:
    """Find windows that contain every anchor with IoU >= min(iou_threshold, fraction × best IoU).

    Args:
        grid: The anchor shapes.
        lattice: Their cells in each image.
        gt_boxes: (4, N) x1, y1, x2, y2 in input pixels.
        image_indices: (N,) int, ascending. The image of each box in `lattice`.
        iou_threshold: The IoU from which every anchor is needed.
        best_iou_fractions: A scalar or (N,) array in [0, 1]: the fraction of each box's highest IoU
            from which every anchor is needed.

    Returns:
        One window for each box and shape that can reach that IoU.
    """
    gt_boxes = gt_boxes.astype(np.float32, copy=False)
    gt_areas = compute_areas(gt_boxes)
    if grid.settings.clip:
        # Only the part of a box inside the canvas can overlap a clipped anchor.
        gt_boxes = gt_boxes.clip(0, np.tile(grid.canvas_size, (2, 1))).astype(np.float32)
    gt_centers, gt_sides = compute_centers(gt_boxes), compute_sides(gt_boxes)
    tolerances, anchor_areas = (
        lattice.edge_tolerances.take(image_indices),
        grid.shape_sides.prod(axis=0),
    )
    iou_bounds, max_overlaps = compute_nearest_cell_ious(grid, lattice, gt_boxes, image_indices)
    best_ious = iou_bounds.max(axis=0)
    if grid.settings.clip:
        # Clipping leaves the intersections unchanged and can only reduce an anchor's area.
        intersections = max_overlaps[0] * max_overlaps[1]
        best_ious = compute_iou_from_areas(intersections, gt_areas, anchor_areas[:, None]).max(
            axis=0
        )
        anchor_areas = grid.compute_min_clipped_areas(lattice)
        iou_bounds = compute_iou_from_areas(
            intersections, gt_areas, np.maximum(anchor_areas[:, None], intersections)
        )

    # An edge error of `tolerances` changes an IoU by less than this margin.
    iou_margins = tolerances * (8 / grid.shape_sides.min())
    min_ious = np.minimum(best_ious * best_iou_fractions, iou_threshold) - iou_margins
    min_ious = np.maximum(min_ious, _MIN_POSITIVE_IOU).astype(np.float32, copy=False)
    gt_indices, shape_indices = np.divmod(
        np.flatnonzero((iou_bounds >= min_ious).T), len(grid.shape_levels)
    )

    min_ious, image_indices = min_ious.take(gt_indices), image_indices.take(gt_indices)
    area_sums = gt_areas.take(gt_indices) + anchor_areas.take(shape_indices)
    min_intersections = min_ious / (1 + min_ious) * area_sums
    # Flat indices into the (S, N) overlaps and the (S, V) arrays of the lattice.
    overlap_indices = shape_indices * len(gt_areas) + gt_indices
    lattice_indices = shape_indices * lattice.steps.shape[2] + image_indices
    steps = lattice.steps.reshape(2, -1).take(lattice_indices, axis=1)
    first_cells, cell_counts = np.empty((2, 2, len(gt_indices)), np.intp)
    for axis in (0, 1):
        radii = (gt_sides[axis] / 2 + tolerances).take(gt_indices) + (
            grid.shape_sides[axis] / 2
        ).take(shape_indices)
        radii -= min_intersections / max_overlaps[1 - axis].take(overlap_indices)
        origins = grid.compute_origins(axis, shape_indices, steps[axis])
        positions = gt_centers[axis].take(gt_indices) - origins
        first = np.ceil((positions - radii) / steps[axis])
        first = np.maximum(first, lattice.first_cells[axis].take(lattice_indices))
        last = np.floor((positions + radii) / steps[axis])
        last = np.minimum(last, lattice.last_cells[axis].take(lattice_indices))
        first_cells[axis], cell_counts[axis] = first, np.maximum(last - first + 1, 0)
    return SearchWindows(gt_indices, shape_indices, image_indices, steps, first_cells, cell_counts)


def compute_window_pairs(
    windows: SearchWindows,
    grid: AnchorGrid,
    lattice: Lattice,
    gt_boxes: Array,
    iou_threshold: float,
    best_iou_fractions: Array | float = 1.0,
) -> tuple[BoxPairs, Array]:
    """Compute the exact IoUs inside `windows`.

    Args:
        windows: The result of `find_windows` for the same boxes and remaining arguments.
        grid: The anchor shapes.
        lattice: Their cells in each image.
        gt_boxes: (4, N) in the units and precision of `AugmentedImages.boxes`.
        iou_threshold: As in `find_windows`.
        best_iou_fractions: As in `find_windows`.

    Returns:
        The pairs with a positive IoU >= min(iou_threshold, fraction × best IoU), sorted by box,
        and the (N,) highest IoU of each box.
    """
    # Edges, overlaps and keys depend only on the column or only on the row.
    axis_values = []
    for axis in (0, 1):
        window_indices, cells = expand_ranges(windows.first_cells[axis], windows.cell_counts[axis])
        shape_indices = windows.shape_indices.take(window_indices)
        gt_indices = windows.gt_indices.take(window_indices)
        steps = windows.steps[axis].take(window_indices)
        low, high = grid.compute_edges(axis, shape_indices, cells.astype(np.float32), steps)
        overlaps = compute_overlap(
            gt_boxes[axis].take(gt_indices), gt_boxes[axis + 2].take(gt_indices), low, high
        )
        cells *= lattice.key_strides[axis].take(shape_indices)
        axis_values.append((low, high, overlaps, cells))
    (x1, x2, x_overlaps, column_keys), (y1, y2, y_overlaps, row_keys) = axis_values
    # After the loop, window_indices, shape_indices and gt_indices have one entry per row.
    image_keys = windows.image_indices * lattice.keys_per_image
    row_keys += (image_keys + lattice.key_offsets[windows.shape_indices])[window_indices]

    column_counts, row_counts = windows.cell_counts
    row_indices, column_indices = expand_ranges(
        counts_to_offsets(column_counts).take(window_indices), column_counts.take(window_indices)
    )
    ious = compute_iou_from_areas(
        x_overlaps.take(column_indices) * y_overlaps.take(row_indices),
        compute_areas(gt_boxes).take(gt_indices).take(row_indices),
        (x2 - x1).take(column_indices) * (y2 - y1).take(row_indices),
    )
    window_offsets = np.searchsorted(windows.gt_indices, np.arange(gt_boxes.shape[1] + 1))
    best_ious = compute_group_max(
        ious, counts_to_offsets(column_counts * row_counts).take(window_offsets)
    )
    min_ious = np.maximum(
        np.minimum(best_ious * best_iou_fractions, iou_threshold), _MIN_POSITIVE_IOU
    )
    kept_indices = np.flatnonzero(
        ious >= min_ious.astype(ious.dtype).take(gt_indices).take(row_indices)
    )

    row_indices, column_indices = row_indices.take(kept_indices), column_indices.take(kept_indices)
    anchors = np.empty((4, len(kept_indices)), x1.dtype)
    for output, edges, indices in zip(
        anchors, (x1, y1, x2, y2), (column_indices, row_indices) * 2, strict=True
    ):
        edges.take(indices, out=output, mode="clip")
    keys = row_keys.take(row_indices) + column_keys.take(column_indices)
    levels = grid.shape_levels.take(shape_indices).take(row_indices)
    pairs = BoxPairs(gt_indices.take(row_indices), keys, ious.take(kept_indices), anchors, levels)
    return pairs, best_ious
