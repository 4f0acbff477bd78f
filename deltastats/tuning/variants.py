"""Architecture variants that raise anchor recall at a higher compute cost, and that cost.

Each function in VARIANT_BUILDERS returns None if its variant does not apply to the recipe.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from deltastats.geometry.boxes import clip_boxes, compute_areas, compute_centers
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.matching.run import Run
from deltastats.recipe.model import RecipeSpec
from deltastats.transforms.resize import compute_padded_sizes, compute_resized_sizes
from deltastats.tuning.fitting import SMALL_BOX_STRIDES, get_anchor_stage
from deltastats.tuning.result import Cost, VariantName
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import find_run_offsets, offsets_to_group_indices

FINEST_STRIDE = 4
"""Stride of the finest feature map in common backbones."""
INPUT_SCALE_FACTOR = 1.5
RATIO_EXTENSION_FACTOR = 2
"""The two added ratios extend the current range by this factor at each end."""


class ArchitectureVariant(NamedTuple):
    """A recipe with a changed architecture, and a description of the change."""

    recipe: RecipeSpec
    text: str


def add_finer_level(recipe: RecipeSpec) -> ArchitectureVariant | None:
    anchors = recipe.anchors
    assert anchors is not None
    stride = anchors.strides[0] / 2
    if len(anchors.strides) == 1 or stride < FINEST_STRIDE or _has_fixed_grids(recipe):
        return None
    sizes, ratios = zip(*anchors.get_level_settings(), strict=True)
    finer = structs.replace(
        anchors,
        strides=(stride, *anchors.strides),
        sizes=(tuple(size / 2 for size in sizes[0]), *sizes),
        ratios=anchors.ratios if len(anchors.ratios) == 1 else (ratios[0], *ratios),
        base_sizes=anchors.base_sizes and (anchors.base_sizes[0] / 2, *anchors.base_sizes),
    )
    return ArchitectureVariant(
        structs.replace(recipe, anchors=finer), f"a level of stride {stride:g}"
    )


def enlarge_input(recipe: RecipeSpec) -> ArchitectureVariant | None:
    resize, augment = recipe.resize, recipe.augment
    if resize.mode == "none" or _has_fixed_grids(recipe):
        return None
    # A fixed canvas must stay a multiple of the coarsest stride.
    assert recipe.anchors is not None
    fixed_canvas = resize.has_fixed_canvas
    multiple = int(max(recipe.anchors.strides)) if fixed_canvas else 1

    def scale_size(size: tuple[int, int]) -> tuple[int, int]:
        first, second = (
            math.ceil(side * INPUT_SCALE_FACTOR / multiple) * multiple for side in size
        )
        return first, second

    changed = structs.replace(
        recipe,
        resize=structs.replace(
            resize, size=scale_size(resize.size), pad_size=scale_size(resize.pad_size)
        ),
        augment=structs.replace(augment, sizes=tuple(map(scale_size, augment.sizes))),
    )
    return ArchitectureVariant(changed, "an input of {}×{}".format(*changed.resize.size))


def add_anchor_ratios(recipe: RecipeSpec) -> ArchitectureVariant | None:
    anchors = recipe.anchors
    assert anchors is not None
    if get_anchor_stage(recipe).matcher == "atss":
        return None
    if anchors.traits.mirrored_ratios:
        # This shape rule adds the inverse of each ratio.
        ratios = tuple(
            (*level_ratios, max(level_ratios, default=1) * RATIO_EXTENSION_FACTOR)
            for level_ratios in anchors.ratios
        )
    else:
        ratios = tuple(
            (
                min(level_ratios) / RATIO_EXTENSION_FACTOR,
                *level_ratios,
                max(level_ratios) * RATIO_EXTENSION_FACTOR,
            )
            for level_ratios in anchors.ratios
        )
    changed = structs.replace(recipe, anchors=structs.replace(anchors, ratios=ratios))
    return ArchitectureVariant(changed, "two more ratios")


def _has_fixed_grids(recipe: RecipeSpec) -> bool:
    """Return True if the network's layers fix the input size and the levels, as in SSD."""
    assert recipe.anchors is not None
    return bool(recipe.anchors.cells) or recipe.anchors.traits.paired_sizes


VARIANT_BUILDERS: dict[VariantName, Callable[[RecipeSpec], ArchitectureVariant | None]] = {
    "finer-level": add_finer_level,
    "larger-input": enlarge_input,
    "more-anchors": add_anchor_ratios,
}


def compute_cost(run: Run) -> Cost:
    """Return the mean number of input pixels and of anchors per image, at the test-time size."""
    recipe = run.recipe
    assert recipe.anchors is not None
    size, _ = compute_resized_sizes(
        run.training_set.image_sizes, np.array(recipe.resize.size, float)[:, None], recipe.resize
    )
    canvas = compute_padded_sizes(size, recipe.resize)
    cell_counts = np.ceil(canvas[:, :, None] / recipe.anchors.strides).prod(axis=0)
    anchor_counts = cell_counts @ AnchorGrid(recipe, recipe.anchors).shape_counts
    return Cost(float(canvas.prod(axis=0).mean()), float(anchor_counts.mean()))


def compute_relative_cost(run: Run, baseline: Cost) -> Cost:
    """Return the cost of `run` as multiples of `baseline`."""
    run_cost = compute_cost(run)
    return Cost(
        round(run_cost.pixels / baseline.pixels, 2), round(run_cost.anchors / baseline.anchors, 2)
    )


MAX_TILES_PER_SIDE = 8


def choose_tiles_per_side(run: Run) -> int | None:
    """Return the tiles per side at which the median box is no longer small for the stride.

    Return None if the recipe does not resize, because tiling then enlarges nothing.
    """
    training, resize = run.training_set, run.recipe.resize
    assert run.recipe.anchors is not None
    if resize.mode == "none":
        return None
    _, scale = compute_resized_sizes(
        training.image_sizes, np.array(resize.size, float)[:, None], resize
    )
    areas = compute_areas(training.corners) * scale.prod(axis=0).repeat(training.box_counts)
    median_size = math.sqrt(max(np.median(areas), 1))
    required_count = math.ceil(SMALL_BOX_STRIDES * min(run.recipe.anchors.strides) / median_size)
    return min(max(required_count, 2), MAX_TILES_PER_SIDE)


def tile_images(run: Run, tiles_per_side: int) -> Run:
    """Split each image into `tiles_per_side`² tiles, each resized like a whole image.

    A box is assigned to the tile that contains its center, and clipped to it.
    """
    training = run.training_set
    image_indices = offsets_to_group_indices(training.box_offsets)
    tile_size = np.ceil(training.image_sizes / tiles_per_side)
    tile_coordinates = (compute_centers(training.corners) // tile_size[:, image_indices]).clip(
        0, tiles_per_side - 1
    )
    corners = (
        training.corners - np.tile(tile_coordinates * tile_size[:, image_indices], (2, 1))
    ).astype(np.float32)
    clip_boxes(corners, tile_size[:, image_indices].astype(np.float32))
    columns, rows = tile_coordinates.astype(np.intp)
    tile_indices = (image_indices * tiles_per_side + rows) * tiles_per_side + columns
    order = np.argsort(tile_indices, kind="stable")
    offsets = find_run_offsets(tile_indices[order])
    first_box_indices = order[offsets[:-1]]
    tiles = replace(
        training,
        image_indices=training.image_indices[image_indices[first_box_indices]],
        image_sizes=tile_size[:, image_indices[first_box_indices]],
        random_keys=mix_hash(
            training.random_keys[image_indices[first_box_indices]], tile_indices[first_box_indices]
        ),
        box_offsets=offsets,
        annotation_indices=training.annotation_indices[order],
        corners=corners[:, order],
        integer_mask=training.integer_mask[order],
    )
    return replace(run, selection_override=replace(run.selection, training_set=tiles))
