"""Pipeline steps that pick a random window of each image: three crops and SSD's zoom-out."""

from dataclasses import dataclass

import numpy as np

from deltastats.geometry.boxes import compute_areas, compute_centers, compute_iou, compute_overlap
from deltastats.recipe.steps import CoverCropStep, CropStep, IouCropStep, ZoomOutStep
from deltastats.transforms.box_transforms import TranslateTransform
from deltastats.transforms.random_source import CROP_SALT, ZOOM_SALT, RandomSource, draw_uniform
from deltastats.transforms.state import TransformState
from deltastats.utils.hashing import hash_to_uniform, mix_hash
from deltastats.utils.ragged import Array, counts_to_offsets, expand_ranges, split_into_batches

_FIRST_TRIAL_COUNT = 4
"""Most IoU crops succeed within this many trials, so the rest are run only where needed."""
_PAIRS_PER_BATCH = 1 << 16
"""The number of (box, trial) pairs that fits in the CPU cache."""
_MAX_ASPECT_RATIO = 2
"""Every SSD implementation limits both width / height and height / width of a crop to this."""
_MAX_COVER_ATTEMPTS = 100
"""TensorFlow's Object Detection API leaves the image uncropped after this many failures."""


@dataclass
class RandomCrop:
    """Crop to a window that is drawn independently of the boxes.

    An image that loses all its boxes has no positives. MMDetection may replace it with a random
    other image, which changes the number of images per epoch but not the targets' distribution.
    """

    settings: CropStep
    input_size: tuple[int, int]

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        image_sizes = state.image_sizes
        size_draws, origin_draws = draw_uniform(random.derive_keys(CROP_SALT), 4).reshape(2, 2, -1)
        min_size = self.settings.smallest or self.input_size
        low, high = np.array([min_size, self.settings.largest or min_size])[:, :, None]
        if self.settings.relative:
            crop_sizes = np.floor(image_sizes * (low + size_draws * (high - low)) + 0.5)
        else:
            low, high = np.minimum(low, image_sizes), np.minimum(high, image_sizes)
            crop_sizes = np.floor(low + size_draws * (high - low + 1))
        crop_sizes = np.clip(crop_sizes, 1, image_sizes)
        origins = np.floor(origin_draws * (image_sizes - crop_sizes + 1))
        windows = np.concatenate([origins, origins + crop_sizes])
        return state.crop_images(windows).drop_outside_boxes()


@dataclass
class RandomZoomOut:
    """Place the image at a random position on a larger canvas."""

    settings: ZoomOutStep

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        apply_draws, factor_draws, *origin_draws = draw_uniform(random.derive_keys(ZOOM_SALT), 4)
        low, high = self.settings.range
        factors = np.where(apply_draws < self.settings.chance, low + factor_draws * (high - low), 1)
        canvas_sizes = np.floor(state.image_sizes * factors)
        origins = np.floor((canvas_sizes - state.image_sizes) * origin_draws)
        return state.add_transform(TranslateTransform(origins), canvas_sizes)


def _is_center_inside(boxes: Array, windows: Array) -> Array:
    """Return a mask of the boxes whose center is strictly inside the corresponding window."""
    centers = compute_centers(boxes)
    x_mask, y_mask = (centers > windows[:2]) & (centers < windows[2:])
    return x_mask & y_mask


@dataclass
class RandomIouCrop:
    """SSD's crop: draw a minimum IoU, try crops until one reaches it, and redraw on failure.

    The any-box rule draws IoUs without replacement, which is equivalent to a uniform choice among
    those that succeed.
    """

    settings: IouCropStep

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        boxes, image_indices = state.compute_boxes(), state.box_image_indices
        windows, cropped_mask = self._find_windows(
            state.image_sizes.astype(np.float32),
            boxes.compress(state.kept_mask, axis=1).astype(np.float32),
            np.bincount(image_indices[state.kept_mask], minlength=state.image_sizes.shape[1]),
            random.derive_keys(CROP_SALT),
        )
        inside_mask = _is_center_inside(boxes, windows.take(image_indices, axis=1))
        kept_mask = inside_mask | ~cropped_mask.take(image_indices)
        return state.crop_images(windows).filter_boxes(kept_mask)

    def _find_windows(
        self, image_sizes: Array, boxes: Array, box_counts: Array, keys: Array
    ) -> tuple[Array, Array]:
        """Return the (4, V) windows in pixels, and a (V,) mask that is False for a full image."""
        windows = np.concatenate([np.zeros_like(image_sizes), image_sizes])
        cropped_mask, box_offsets = np.zeros(len(keys), bool), counts_to_offsets(box_counts)
        iou_options = np.array(self.settings.ious, np.float32)
        option_permutations = draw_uniform(keys, len(iou_options)).argsort(axis=0)
        trial_groups = np.split(np.arange(self.settings.trials), [_FIRST_TRIAL_COUNT])
        pending_indices, attempt = np.flatnonzero(box_counts), 0
        while len(pending_indices):
            attempt_keys = mix_hash(keys, len(iou_options) + attempt)
            if self.settings.rule == "any-box":
                option_indices = option_permutations[attempt]
            else:
                option_indices = (hash_to_uniform(attempt_keys, 0) * len(iou_options)).astype(
                    np.intp
                )
            min_ious = iou_options[option_indices]
            pending_indices = pending_indices[min_ious[pending_indices] < 1]
            for trial_indices in filter(len, trial_groups):
                costs = box_counts[pending_indices] * len(trial_indices)
                for batch in split_into_batches(costs, _PAIRS_PER_BATCH):
                    indices = pending_indices[batch]
                    trial_keys = mix_hash(attempt_keys[indices, None], trial_indices + 1)
                    crops, valid_mask = self._draw_crops(image_sizes[:, indices, None], trial_keys)
                    valid_mask &= self._meets_iou_rule(
                        crops, boxes, box_offsets[indices], box_counts[indices], min_ious[indices]
                    )
                    successful_rows = np.flatnonzero(valid_mask.any(axis=1))
                    first_trials = valid_mask[successful_rows].argmax(axis=1)
                    windows[:, indices[successful_rows]] = crops[:, successful_rows, first_trials]
                    cropped_mask[indices[successful_rows]] = True
                pending_indices = pending_indices[~cropped_mask[pending_indices]]
            attempt += 1
        return windows, cropped_mask

    def _draw_crops(self, image_sizes: Array, keys: Array) -> tuple[Array, Array]:
        """Return crops (4, V, trials) of `image_sizes` (2, V, 1), and a mask of the valid ones."""
        draws, min_fraction = draw_uniform(keys, 4).astype(np.float32), self.settings.min_side
        fractions = min_fraction + (1 - min_fraction) * draws[:2]
        uses_single_scale = self.settings.rule == "any-box"
        if uses_single_scale:
            # Caffe draws one scale and one aspect ratio, both relative to the image's sides.
            min_ratio, scales = 1 / _MAX_ASPECT_RATIO, fractions[0]
            ratios = min_ratio + (_MAX_ASPECT_RATIO - min_ratio) * draws[1]
            ratio_roots = np.sqrt(ratios.clip(scales**2, scales**-2))
            fractions = np.stack([scales * ratio_roots, scales / ratio_roots])
        crop_sizes = np.maximum(np.floor(image_sizes * fractions), 1)
        origins = np.floor((image_sizes - crop_sizes) * draws[2:])
        valid_mask = (crop_sizes <= _MAX_ASPECT_RATIO * crop_sizes[::-1]).all(axis=0)
        return np.concatenate([origins, origins + crop_sizes]), valid_mask | uses_single_scale

    def _meets_iou_rule(
        self, crops: Array, boxes: Array, box_starts: Array, box_counts: Array, min_ious: Array
    ) -> Array:
        """Return a (V, trials) mask of the crops that satisfy `settings.rule` at `min_ious`."""
        image_indices, box_indices = expand_ranges(box_starts, box_counts)
        crops, boxes = crops.take(image_indices, axis=1), boxes.take(box_indices, axis=1)[..., None]
        iou_mask = compute_iou(boxes, crops) >= min_ious.take(image_indices)[:, None]
        starts = counts_to_offsets(box_counts)[:-1]
        if self.settings.rule == "any-box":
            return np.logical_or.reduceat(iou_mask, starts)
        inside_mask = _is_center_inside(boxes, crops)
        if self.settings.rule == "any-centred":
            return np.logical_or.reduceat(iou_mask & inside_mask, starts)
        every_box_mask = np.logical_and.reduceat(iou_mask, starts)
        return every_box_mask & np.logical_or.reduceat(inside_mask, starts)


def _is_covered(boxes: Array, windows: Array, min_fraction: float) -> Array:
    """Return a mask of the boxes with at least `min_fraction` of their area in their window."""
    widths, heights = compute_overlap(windows[:2], windows[2:], boxes[:2], boxes[2:])
    return widths * heights >= min_fraction * compute_areas(boxes)


@dataclass
class RandomCoverCrop:
    """TensorFlow's crop: a window that contains the fraction `settings.cover` of some box."""

    settings: CoverCropStep

    def apply(self, state: TransformState, random: RandomSource) -> TransformState:
        boxes, keys = state.compute_boxes(), random.derive_keys(CROP_SALT)
        image_sizes, image_indices = state.image_sizes, state.box_image_indices
        # TensorFlow's search uses boxes that are clipped to the image and truncated to pixels.
        max_coordinates = np.tile(image_sizes, (2, 1)).take(image_indices, axis=1)
        integer_boxes = np.floor(boxes.clip(0, max_coordinates))
        searched_mask = state.kept_mask & (compute_areas(integer_boxes) >= 1)
        integer_boxes = integer_boxes.compress(searched_mask, axis=1)
        box_counts = np.bincount(image_indices[searched_mask], minlength=len(keys))
        box_offsets = counts_to_offsets(box_counts)

        windows = np.concatenate([np.zeros_like(image_sizes), image_sizes])
        pending_indices = np.flatnonzero(box_counts)
        for attempt in range(_MAX_COVER_ATTEMPTS):
            if not len(pending_indices):
                break
            crops, valid_mask = self._draw_crops(
                image_sizes[:, pending_indices], mix_hash(keys[pending_indices], attempt)
            )
            valid_indices = np.flatnonzero(valid_mask)
            tried_indices = pending_indices[valid_indices]
            crop_indices, box_indices = expand_ranges(
                box_offsets[tried_indices], box_counts[tried_indices]
            )
            crop_indices = valid_indices.take(crop_indices)
            covered_mask = _is_covered(
                integer_boxes.take(box_indices, axis=1),
                crops.take(crop_indices, axis=1),
                self.settings.cover,
            )
            success_mask = np.bincount(crop_indices[covered_mask], minlength=len(valid_mask)) > 0
            windows[:, pending_indices[success_mask]] = crops[:, success_mask]
            pending_indices = pending_indices[~success_mask]

        kept_mask = _is_covered(boxes, windows.take(image_indices, axis=1), self.settings.keep_from)
        return state.crop_images(windows).filter_boxes(kept_mask).drop_outside_boxes()

    def _draw_crops(self, image_sizes: Array, keys: Array) -> tuple[Array, Array]:
        """Return crops (4, V) of `image_sizes` (2, V) in pixels, and a mask of the valid ones.

        The aspect ratio is drawn first, then one of the heights that `area_range` allows.
        """
        ratio_draws, height_draws, *origin_draws = draw_uniform(keys, 4)
        min_ratio, max_ratio = self.settings.aspect_range
        ratios = min_ratio + ratio_draws * (max_ratio - min_ratio)
        min_areas, max_areas = np.outer(self.settings.area_range, image_sizes.prod(axis=0))

        height_limits = np.minimum(np.floor((image_sizes[0] + 0.5) / ratios), image_sizes[1])
        max_heights = np.minimum(np.rint(np.sqrt(max_areas / ratios)), height_limits)
        min_heights = np.minimum(np.rint(np.sqrt(min_areas / ratios)), max_heights)
        heights = min_heights + np.floor(height_draws * (max_heights - min_heights + 1))
        # Adjust the height by one pixel where rounding has moved the area out of range.
        heights = np.where(heights * np.rint(heights * ratios) < min_areas, heights + 1, heights)
        heights = np.where(heights * np.rint(heights * ratios) > max_areas, heights - 1, heights)

        crop_sizes = np.stack([np.rint(heights * ratios), heights])
        crop_areas = crop_sizes.prod(axis=0)
        valid_mask = (crop_sizes <= image_sizes).all(axis=0)
        valid_mask &= (crop_areas >= min_areas) & (crop_areas <= max_areas)
        origins = np.floor((image_sizes - crop_sizes) * origin_draws)
        return np.concatenate([origins, origins + crop_sizes]), valid_mask
