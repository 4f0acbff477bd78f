"""Pipeline steps other than crops: flips, resizes, padding, filters and composition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from deltastats.geometry.boxes import compute_sides
from deltastats.recipe.augmentation import Resize
from deltastats.recipe.steps import FilterStep, FlipStep, PadStep, ResizeStep
from deltastats.transforms.box_transforms import (
    ClipTransform,
    ConditionalTransform,
    FlipTransform,
    NormalizeTransform,
    ScaleTransform,
    TransformList,
    TransposeTransform,
)
from deltastats.transforms.random_source import (
    CHOICE_SALT,
    FLIP_SALT,
    LONG_SIDE_SALT,
    SIZE_FACTOR_SALT,
    SIZE_SALT,
    RandomSource,
)
from deltastats.transforms.resize import compute_padded_sizes, compute_resized_sizes
from deltastats.transforms.state import PipelineStep, TransformState
from deltastats.utils.ragged import Array


@dataclass
class ClipBoxes:
    """Clip boxes to the image."""

    pixel_offset: int = 0
    """1 for inclusive corners, whose maximum coordinate is the image size - 1."""

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        return state.add_transform(ClipTransform(state.image_extents - self.pixel_offset))


@dataclass
class RandomFlip:
    """Apply at most one of a horizontal, a vertical and a diagonal flip."""

    settings: FlipStep
    pixel_offset: int

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        # [0, 1) is partitioned into horizontal, diagonal (both axes), vertical and no flip.
        probabilities = [self.settings.horizontal, self.settings.diagonal, self.settings.vertical]
        horizontal_end, diagonal_end, vertical_end = np.cumsum(probabilities)
        draws = random.draw_alternating(FLIP_SALT)
        flip_mask = np.stack(
            [draws < diagonal_end, (draws >= horizontal_end) & (draws < vertical_end)]
        )
        max_coordinates = state.image_extents - self.pixel_offset
        state = state.add_transform(FlipTransform(flip_mask, max_coordinates))
        return replace(state, flip_mask=state.flip_mask != flip_mask)


@dataclass
class Rotate90:
    """Rotate by 90° counterclockwise: a transpose followed by a vertical flip."""

    pixel_offset: int

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        state = state.add_transform(TransposeTransform(), state.image_sizes[::-1])
        return RandomFlip(FlipStep(horizontal=0, vertical=1), self.pixel_offset).apply(
            state, random
        )


@dataclass
class RandomResize:
    """Resize to a target size drawn from `settings`, with the mode and rounding of `resize`."""

    settings: ResizeStep
    resize: Resize

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        new_sizes, factors = compute_resized_sizes(
            state.image_sizes, self._draw_target_sizes(random), self.resize
        )
        if state.is_normalized:
            return replace(state, image_sizes=new_sizes)
        transform = ScaleTransform(factors, self.resize.arithmetic == "as-written")
        return state.add_transform(transform, new_sizes)

    def _draw_target_sizes(self, random: RandomSource) -> Array:
        """Return (2, V) sizes in pixels, interpreted like `resize.size`."""
        sizes = np.array(self.settings.sizes or [self.resize.size], np.float64).T
        draws = random.draw_stratified(SIZE_SALT)
        if self.settings.size_sampling == "range":
            low, high = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
            side_draws = np.stack([draws, random.draw_independent(LONG_SIDE_SALT)])
            target_sizes = low + np.floor((high - low + 1) * side_draws)
            if (self.resize.mode, self.resize.rounding) == ("fit", "nearest"):
                # If the two ranges overlap, MMDetection limits the short side by the smaller value.
                target_sizes.sort(axis=0)
        else:
            target_sizes = sizes.take((draws * sizes.shape[1]).astype(np.intp), axis=1)
        if self.settings.size_factor == (1, 1):
            return target_sizes
        min_factor, max_factor = self.settings.size_factor
        factors = min_factor + (max_factor - min_factor) * random.draw_independent(SIZE_FACTOR_SALT)
        target_sizes = target_sizes * factors
        # The frameworks that use mode "inside" round the resized image's size, not the target.
        return np.maximum(
            target_sizes if self.resize.mode == "inside" else np.floor(target_sizes), 1
        )


@dataclass
class PadImage:
    """Pad on the right and bottom, which changes no box."""

    settings: PadStep

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        sizes = np.maximum(state.image_sizes, np.array(self.settings.size)[:, None])
        if self.settings.square:
            sizes = np.maximum(sizes, sizes[::-1])
        return replace(state, image_sizes=sizes)


@dataclass
class FilterSmallBoxes:
    """Drop the boxes whose current width or height is <= `settings.min_sides`."""

    settings: FilterStep

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        min_sides = np.array(self.settings.min_sides)[:, None]
        width_mask, height_mask = compute_sides(state.compute_boxes()) > min_sides
        return state.filter_boxes(width_mask & height_mask)


class NormalizeBoxes:
    """Convert pixels to normalized coordinates."""

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        state = state.add_transform(NormalizeTransform(state.image_sizes))
        return replace(state, is_normalized=True)


@dataclass
class NormalizeToCanvas:
    """Rescale normalized coordinates to the padded image, whose size becomes the image size."""

    resize: Resize

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        canvas_sizes = compute_padded_sizes(state.image_sizes, self.resize)
        size_ratios = canvas_sizes.astype(np.float32) / state.image_sizes.astype(np.float32)
        return state.add_transform(ScaleTransform(1 / size_ratios), canvas_sizes)


class DenormalizeBoxes:
    """Convert normalized coordinates to pixels."""

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        return replace(state.add_transform(ScaleTransform(state.image_sizes)), is_normalized=False)


@dataclass
class Compose:
    """Apply `steps` in order with one random source, so no two may use the same salt."""

    steps: Sequence[PipelineStep]

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        for step in self.steps:
            state = step.apply(state, random)
        return state


@dataclass
class ComposeIndependent:
    """Apply `steps` in order with a random source each, so a step type may occur twice."""

    steps: Sequence[PipelineStep]

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        for step_index, step in enumerate(self.steps):
            state = step.apply(state, random.derive_step_source(step_index))
        return state


@dataclass
class RandomChoice:
    """Apply one of `options` to each image, with probability proportional to `weights`."""

    options: Sequence[PipelineStep]
    weights: Sequence[float]

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        interval_ends = np.cumsum(self.weights) / sum(self.weights)
        draws = random.draw_stratified(CHOICE_SALT)
        option_indices = np.searchsorted(interval_ends[:-1], draws, side="right")
        boxes, kept_mask = state.compute_boxes(), state.kept_mask.copy()
        image_sizes, flip_mask = state.image_sizes.copy(), state.flip_mask.copy()
        for option_index, option in enumerate(self.options):
            image_mask = option_indices == option_index
            if not image_mask.any():
                continue
            subset_indices = np.where(image_mask, np.cumsum(image_mask) - 1, -1)
            box_mask = image_mask.take(state.box_image_indices)
            subset = TransformState(
                image_sizes=image_sizes[:, image_mask],
                flip_mask=flip_mask[:, image_mask],
                initial_boxes=boxes.compress(box_mask, axis=1),
                box_image_indices=subset_indices.take(state.box_image_indices[box_mask]),
                kept_mask=kept_mask[box_mask],
            )
            subset = option.apply(subset, random[image_mask])
            image_sizes[:, image_mask] = subset.image_sizes
            flip_mask[:, image_mask] = subset.flip_mask
            kept_mask[box_mask] = subset.kept_mask
            transform = ConditionalTransform(subset_indices, TransformList(subset.transforms))
            state = state.add_transform(transform)
        return replace(state, image_sizes=image_sizes, flip_mask=flip_mask, kept_mask=kept_mask)
