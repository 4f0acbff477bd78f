"""An implicit anchor grid: an anchor is computed on demand from its shape and cell.

In array shapes, S is the number of anchor shapes over all levels, L is the number of levels, and
V is the number of augmented images. A leading axis of 2 is x and y.
"""

from dataclasses import dataclass, replace

import numpy as np

from deltastats.geometry.boxes import compute_centers, compute_sides
from deltastats.matching.anchors.base_anchors import ANCHOR_GENERATORS, BaseAnchors, PyramidLevel
from deltastats.matching.anchors.placement import AxisAnchors
from deltastats.recipe.anchors import Anchors
from deltastats.recipe.model import RecipeSpec
from deltastats.transforms.resize import compute_padded_sizes
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array, counts_to_offsets

MAX_ANCHORS_PER_IMAGE = 100_000_000
"""Hundreds of times the count of a standard detector. More indicates a mistyped stride or size."""
_MIN_ANCHOR_SIDE = 0.5
"""In pixels. Some frameworks round a smaller anchor to zero size."""
_OUT_OF_RANGE_CELL = -1e7
"""A cell index so far outside the image that its anchors overlap no box."""
_RELATIVE_EDGE_ERROR = 2.0**-21
"""Bounds the few float32 roundings, of 2^-24 each, in the computation of an anchor edge."""


@dataclass
class Lattice:
    """The cells that each anchor shape occupies in each of V augmented images.

    An anchor's key is an integer that sorts by image, level, row, column and shape, which is the
    order in which the frameworks list anchors.
    """

    steps: Array
    """(2, S, V) float32 distance between adjacent cells, in pixels."""
    first_cells: Array
    """(2, S, V) float32 index of the first cell that is matched; very negative if none is."""
    last_cells: Array
    """(2, S, V) float32 index of the last cell that is matched; very negative if none is."""
    key_strides: Array
    """(2, S) int difference between the keys of adjacent columns, and of adjacent rows."""
    key_offsets: Array
    """(S,) int key of each shape's anchor in the first cell of the first image."""
    keys_per_image: int
    edge_tolerances: Array
    """(V,) float32 upper bound on the rounding error of an anchor edge, in pixels."""

    def __getitem__(self, image_slice: slice) -> "Lattice":
        return replace(
            self,
            steps=self.steps[..., image_slice],
            first_cells=self.first_cells[..., image_slice],
            last_cells=self.last_cells[..., image_slice],
            edge_tolerances=self.edge_tolerances[image_slice],
        )


class AnchorGrid:
    """The anchor shapes of a recipe, concatenated over its levels, and their placement rule.

    Attributes:
        canvas_size: (2, 1) size of the padded image at the test-time size, in pixels.
        shape_counts: (L,) int number of shapes on each level.
        shape_levels: (S,) int8 level of each shape.
        shape_sides: (2, S) float32 width and height of each shape, in pixels, before clipping.
    """

    def __init__(self, recipe: RecipeSpec, settings: Anchors) -> None:
        self.settings = settings
        self.resize = recipe.resize
        self.pixel_offset = recipe.pixel_offset
        self.canvas_size = compute_padded_sizes(np.array(self.resize.size)[:, None], self.resize)
        self._generator = ANCHOR_GENERATORS[settings.shapes]
        base_anchors = self._generate_base_anchors()
        self.shape_counts = np.array([base.corners.shape[1] for base in base_anchors])
        self.shape_levels = np.repeat(
            np.arange(len(base_anchors), dtype=np.int8), self.shape_counts
        )
        self._base_corners = np.concatenate([base.corners for base in base_anchors], axis=1)
        offsets = np.array(
            [np.broadcast_to(base.cell_offset, 2) for base in base_anchors], np.float64
        )
        self._cell_offsets = offsets.T.take(self.shape_levels, axis=1) if offsets.any() else None
        self._base_centers = compute_centers(self._base_corners).astype(np.float32)
        pixels_per_unit = self.canvas_size if settings.traits.relative_sizes else 1
        self.shape_sides = (compute_sides(self._base_corners) * pixels_per_unit).astype(np.float32)
        if self.shape_sides.min() < _MIN_ANCHOR_SIDE:
            raise InputError(
                f"anchors.sizes and anchors.ratios must give sides of at least {_MIN_ANCHOR_SIDE} "
                f"pixels, got {self.shape_sides.min():.3g}"
            )

    def _generate_base_anchors(self) -> list[BaseAnchors]:
        steps = self._compute_cell_counts_and_steps(self.canvas_size)[1][:, :, 0]
        return [
            self._generator.generate_base_anchors(
                PyramidLevel(
                    self.settings, index, sizes, ratios, self.canvas_size[:, 0], steps[:, index]
                )
            )
            for index, (sizes, ratios) in enumerate(self.settings.get_level_settings())
        ]

    def _compute_cell_counts_and_steps(self, canvas_sizes: Array) -> tuple[Array, Array]:
        """Return the cell counts and the steps in pixels, both (2, L, V), of canvases (2, V)."""
        canvas_sizes = canvas_sizes[:, None]
        strides = np.array(self.settings.strides, np.float64)[:, None]
        cell_counts = np.ceil(canvas_sizes / strides)
        if self.settings.cells:
            cell_counts[:] = np.array(self.settings.cells).T[:, :, None]
        if self.settings.spacing == "floor":
            return cell_counts, np.maximum(canvas_sizes // cell_counts, 1)
        if self.settings.spacing == "even":
            return cell_counts, canvas_sizes / cell_counts
        return cell_counts, np.broadcast_to(strides, cell_counts.shape)

    def compute_edges(
        self, axis: int, shape_indices: Array, cell_indices: Array, steps: Array
    ) -> tuple[Array, Array]:
        """Compute anchor edges along one axis, bit for bit as the framework does.

        Args:
            axis: 0 for x, 1 for y.
            shape_indices: int indices in range(S). The three arrays broadcast against each other.
            cell_indices: float32 column or row indices.
            steps: float32 distances between adjacent cells, in pixels, from `Lattice.steps`.

        Returns:
            The low and high edges, in the units of `AugmentedImages.boxes`.
        """
        canvas_side, offsets = float(self.canvas_size[axis, 0]), self._cell_offsets
        low, high = self._generator.place_anchors(
            AxisAnchors(
                base_low=self._base_corners[axis].take(shape_indices),
                base_high=self._base_corners[axis + 2].take(shape_indices),
                cell_indices=cell_indices,
                cell_offsets=None if offsets is None else offsets[axis].take(shape_indices),
                steps=steps,
                canvas_side=canvas_side,
                has_even_spacing=self.settings.spacing == "even",
            )
        )
        if self.settings.clip:
            return low.clip(0, canvas_side), high.clip(0, canvas_side)
        return low, high

    def compute_origins(self, axis: int, shape_indices: Array, steps: Array) -> Array:
        """Return the center of each shape's unclipped anchor in cell 0 along `axis`, in pixels."""
        centers = self._base_centers[axis].take(shape_indices)
        if self._cell_offsets is None:
            return centers
        return centers + self._cell_offsets[axis].astype(np.float32).take(shape_indices) * steps

    def compute_min_clipped_areas(self, lattice: Lattice) -> Array:
        """Return the (S,) smallest area of each shape after clipping, in square pixels."""
        shape_indices, min_sides = np.arange(len(self.shape_levels)), []
        for axis in (0, 1):
            end_cells = np.stack([lattice.first_cells[axis, :, 0], lattice.last_cells[axis, :, 0]])
            low, high = self.compute_edges(
                axis, shape_indices, end_cells, lattice.steps[axis, :, 0]
            )
            min_sides.append((high - low).min(axis=0))
        return min_sides[0] * min_sides[1]

    def is_inside_border(self, anchors: Array, image_sizes: Array) -> Array:
        """Return a mask of the `anchors` (4, N) within `anchors.border` of `image_sizes` (2, N)."""
        limits = self._compute_high_limits(image_sizes)
        x_mask, y_mask = self._is_low_inside(anchors[:2]) & self._is_high_inside(
            anchors[2:], limits
        )
        return x_mask & y_mask

    def _compute_high_limits(self, image_sizes: Array) -> Array:
        """Return the (2, V) right and bottom limits that `anchors.border` sets, in pixels."""
        if self.settings.border_from == "padded":
            image_sizes = compute_padded_sizes(image_sizes, self.resize).astype(image_sizes.dtype)
        return image_sizes + (self.settings.border + self.pixel_offset)

    def _is_low_inside(self, low: Array) -> Array:
        return low >= -self.settings.border

    def _is_high_inside(self, high: Array, limits: Array) -> Array:
        return high <= limits if self.settings.keep_touching else high < limits

    def _find_inside_cell_range(
        self, axis: int, steps: Array, limits: Array
    ) -> tuple[Array, Array]:
        """Return the first and last cell, both (S, V), whose anchor is within `anchors.border`."""
        shape_indices = np.arange(len(self.shape_levels))[:, None]
        origins = self.compute_origins(axis, shape_indices, steps)
        half_sides = self.shape_sides[axis, :, None] / 2
        # Rounding can put the cell nearest to a limit on either side, so test its exact edge.
        first = np.rint((half_sides - self.settings.border - origins) / steps)
        last = np.rint((limits - half_sides - origins) / steps)
        first_mask = self._is_low_inside(self.compute_edges(axis, shape_indices, first, steps)[0])
        last_mask = self._is_high_inside(
            self.compute_edges(axis, shape_indices, last, steps)[1], limits
        )
        return np.where(first_mask, first, first + 1), np.where(last_mask, last, last - 1)

    def _validate_canvases(self, canvas_sizes: Array, cell_counts: Array) -> None:
        if self.settings.requires_fixed_canvas and (canvas_sizes != self.canvas_size).any():
            width, height = self.canvas_size[:, 0]
            raise InputError(
                f"these anchors are built for {width:.0f}×{height:.0f} pixels, but augment.steps "
                "produces other sizes; end the steps with a resize or a crop, or pass --no-augment"
            )
        anchor_count = (cell_counts.prod(axis=0) * self.shape_counts[:, None]).sum(axis=0).max()
        if anchor_count > MAX_ANCHORS_PER_IMAGE:
            raise InputError(
                f"an image would have {anchor_count:,.0f} anchors, over the limit of "
                f"{MAX_ANCHORS_PER_IMAGE:,}; check resize.size and anchors.strides"
            )

    def build_lattice(self, image_sizes: Array) -> Lattice:
        """Return the Lattice of images whose unpadded input sizes are `image_sizes` (2, V).

        Raises:
            InputError: If the anchors do not support these sizes, or would be too many.
        """
        canvas_sizes = compute_padded_sizes(image_sizes, self.resize)
        cell_counts, steps = self._compute_cell_counts_and_steps(canvas_sizes)
        self._validate_canvases(canvas_sizes, cell_counts)
        steps = steps.astype(np.float32).take(self.shape_levels, axis=1)
        last_cells = (cell_counts - 1).astype(np.float32).take(self.shape_levels, axis=1)
        first_cells = np.zeros_like(last_cells)
        if self.settings.border >= 0 and self.settings.border_applies == "before":
            for axis, limits in enumerate(
                self._compute_high_limits(image_sizes.astype(np.float32))
            ):
                first, last = self._find_inside_cell_range(axis, steps[axis], limits)
                first_cells[axis] = np.maximum(first, 0)
                last_cells[axis] = np.minimum(last, last_cells[axis])
            empty_mask = first_cells > last_cells
            first_cells[empty_mask] = last_cells[empty_mask] = _OUT_OF_RANGE_CELL

        column_counts, row_counts = cell_counts.max(axis=2).astype(np.int64)
        level_key_offsets = counts_to_offsets(column_counts * row_counts * self.shape_counts)
        indices_in_cell = (
            np.arange(len(self.shape_levels))
            - counts_to_offsets(self.shape_counts)[self.shape_levels]
        )
        max_coordinates = np.maximum(
            canvas_sizes.max(axis=0), (last_cells * steps).max(axis=(0, 1))
        )
        edge_tolerances = (max_coordinates + self.shape_sides.max()) * _RELATIVE_EDGE_ERROR
        return Lattice(
            steps,
            first_cells,
            last_cells,
            key_strides=np.stack([self.shape_counts, self.shape_counts * column_counts])[
                :, self.shape_levels
            ],
            key_offsets=level_key_offsets[self.shape_levels] + indices_in_cell,
            keys_per_image=int(level_key_offsets[-1]),
            edge_tolerances=edge_tolerances.astype(np.float32),
        )
