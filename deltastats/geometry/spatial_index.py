"""A spatial index that finds overlapping boxes without testing every pair in an image."""

from collections.abc import Iterator

import numpy as np

from deltastats.geometry.boxes import compute_centers, compute_iou, compute_sides
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import (
    Array,
    concatenate_columns,
    counts_to_offsets,
    expand_ranges,
    sort_keys,
    split_into_batches,
)

PAIRS_PER_BATCH = 1 << 16
"""The number of candidate pairs that fits in the CPU cache."""
MAX_PAIRS = 200_000_000
"""The limit for one query call, which covers a few images. 2,000 boxes each need under 1% of it."""
_ROUNDING_MARGIN = 0.99


class BoxIndex:
    """A uniform grid of tiles over each image, listing the boxes that touch each tile.

    In all methods, `queries` are (4, Q) boxes in the units of the indexed boxes, and
    `image_indices` (Q,) is the image of each query.

    Args:
        boxes: (4, N) x1, y1, x2, y2.
        image_indices: (N,) int. The image of each box.
        image_sizes: (2, I) width and height of each image, in the units of `boxes`.
        max_untiled_boxes: An image with at most this many boxes is a single tile, which is faster
            if there are few queries.
    """

    def __init__(
        self, boxes: Array, image_indices: Array, image_sizes: Array, max_untiled_boxes: int = 0
    ) -> None:
        self._boxes = boxes
        image_count = image_sizes.shape[1]
        box_counts = np.bincount(image_indices, minlength=image_count)
        area_fractions = (compute_sides(boxes) / image_sizes.take(image_indices, axis=1)).prod(
            axis=0
        )
        fraction_sums = np.bincount(image_indices, area_fractions, image_count) + 1e-9
        mean_fractions = fraction_sums / np.maximum(box_counts, 1)
        # Use about two tiles per box, but at most 16 tiles per mean box area.
        tile_counts = np.minimum(2 * box_counts, 16 / mean_fractions)
        tiles_per_side = np.ceil(np.sqrt(tile_counts)).astype(np.intp)
        self._tiles_per_side = np.where(box_counts > max_untiled_boxes, tiles_per_side, 1)
        self._tiles_per_unit = (self._tiles_per_side / image_sizes).astype(np.float32)
        self._tile_offsets = counts_to_offsets(self._tiles_per_side**2)
        # Padding prevents rounding from losing a box whose edge is exactly on a query's center.
        padding = compute_sides(boxes) * 0.01
        box_indices, tile_indices = self._find_touched_tiles(
            boxes[:2] - padding, boxes[2:] + padding, image_indices
        )
        tile_indices, order = sort_keys(tile_indices)
        self._entry_box_indices = box_indices.take(order)
        self._entry_counts = np.bincount(tile_indices, minlength=self._tile_offsets[-1])
        self._entry_offsets = counts_to_offsets(self._entry_counts)

    def _locate_points(self, points: Array, image_indices: Array) -> Array:
        """Return the (2, N) tile column and row of `points` (2, N), clamped to the image."""
        cells = (points * self._tiles_per_unit.take(image_indices, axis=1)).astype(np.intp)
        np.maximum(cells, 0, out=cells)
        return np.minimum(cells, self._tiles_per_side.take(image_indices) - 1, out=cells)

    def _flatten_cells(self, cells: Array, image_indices: Array) -> Array:
        """Return the tile index of each column and row in `cells` (2, N)."""
        row_offsets = cells[1] * self._tiles_per_side.take(image_indices)
        return self._tile_offsets.take(image_indices) + row_offsets + cells[0]

    def _find_center_tiles(self, queries: Array, image_indices: Array) -> Array:
        cells = self._locate_points(compute_centers(queries), image_indices)
        return self._flatten_cells(cells, image_indices)

    def _find_touched_tiles(
        self, low: Array, high: Array, image_indices: Array
    ) -> tuple[Array, Array]:
        """Return (rectangle_indices, tile_indices) for rectangles from `low` to `high` (2, N)."""
        first_cells = self._locate_points(low, image_indices)
        column_counts, row_counts = self._locate_points(high, image_indices) - first_cells + 1
        rectangle_indices, rows = expand_ranges(np.zeros_like(row_counts), row_counts)
        row_starts = self._flatten_cells(first_cells, image_indices).take(rectangle_indices)
        row_starts += rows * self._tiles_per_side.take(image_indices.take(rectangle_indices))
        row_indices, tile_indices = expand_ranges(row_starts, column_counts.take(rectangle_indices))
        return rectangle_indices.take(row_indices), tile_indices

    def _iter_tile_entries(
        self, query_indices: Array, tile_indices: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of (query_indices, box_indices) that pair a query with its tile's boxes."""
        counts, starts = (
            self._entry_counts.take(tile_indices),
            self._entry_offsets.take(tile_indices),
        )
        if counts.sum() > MAX_PAIRS:
            raise InputError(
                f"an image has up to {self._entry_counts.max():,} boxes on top of each other, "
                f"which would take over {MAX_PAIRS:,} comparisons to match; "
                "check the annotations' image ids"
            )
        for batch in split_into_batches(counts, PAIRS_PER_BATCH) or [slice(0)]:
            positions, entry_indices = expand_ranges(starts[batch], counts[batch])
            yield query_indices[batch].take(positions), self._entry_box_indices.take(entry_indices)

    def count_boxes_near_centers(self, queries: Array, image_indices: Array) -> Array:
        """Return the (Q,) number of boxes that touch the tile under each query's center."""
        return self._entry_counts.take(self._find_center_tiles(queries, image_indices))

    def iter_candidates(
        self, queries: Array, image_indices: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of (query_indices, box_indices) that include every intersecting pair.

        A pair occurs once for each tile that both of its boxes touch.
        """
        touched_tiles = self._find_touched_tiles(queries[:2], queries[2:], image_indices)
        return self._iter_tile_entries(*touched_tiles)

    def find_pairs(
        self, queries: Array, image_indices: Array, min_iou: float
    ) -> tuple[Array, Array, Array]:
        """Find every query and box of the same image with IoU >= `min_iou`.

        Returns:
            (query_indices, box_indices, ious), each (P,), sorted by query. If `min_iou` < 0.5, a
            pair may occur more than once.
        """
        if min_iou >= 0.5:
            # A box that covers half of a query contains the query's center.
            tile_indices = self._find_center_tiles(queries, image_indices)
            candidates = self._iter_tile_entries(np.arange(len(image_indices)), tile_indices)
        else:
            insets = compute_sides(queries) * (min_iou * _ROUNDING_MARGIN)
            inset_queries = np.concatenate([queries[:2] + insets, queries[2:] - insets])
            candidates = self.iter_candidates(inset_queries, image_indices)
        results = []
        for query_indices, box_indices in candidates:
            ious = compute_iou(
                self._boxes.take(box_indices, axis=1), queries.take(query_indices, axis=1)
            )
            kept_indices = np.flatnonzero(ious >= min_iou)
            results.append(
                [column.take(kept_indices) for column in (query_indices, box_indices, ious)]
            )
        query_indices, box_indices, ious = concatenate_columns(results)
        return query_indices, box_indices, ious
