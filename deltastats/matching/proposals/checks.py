"""Detect a wrong box format, scale or image id from the first rows of a proposal file."""

import numpy as np

from deltastats.geometry.boxes import clip_boxes, compute_centers, compute_sides
from deltastats.geometry.spatial_index import BoxIndex
from deltastats.matching.proposals.batches import ProposalBatch
from deltastats.recipe.augmentation import Resize
from deltastats.transforms.resize import compute_resized_sizes
from deltastats.transforms.training_set import TrainingSet
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import (
    Array,
    counts_to_offsets,
    expand_ranges,
    offsets_to_group_indices,
)

_AXIS_ORDER_ERROR = (
    "has boxes whose axis order looks like y1, x1, y2, x2; save them as x1, y1, x2, y2"
)
_SCALE_HINT = "save them in the original image's pixels"
_MAX_SAMPLE_ROWS = 60_000
"""Thirty images of 2,000 proposals, which take a few milliseconds to check."""
_MAX_COORDINATE = 1e9
"""In pixels. Coordinates are clipped to this, so that their products stay finite in float32."""
_MAX_DETECTIONS_PER_IMAGE = 300
"""The most that the frameworks' default evaluation settings keep."""

_MIN_COMPARED_IOU = 0.3
_WELL_MATCHED_IOU = 0.8
"""From this median best IoU, image ids are accepted; a fixed camera would fail the comparison."""
_MIN_IMAGE_COUNT = 5
_MIN_COMPARISON_COUNT = 15
_MIN_WIN_RATE = 0.68
"""A box's best proposal is from its own image 50% of the time by chance, over 90% when trained."""

_OUTSIDE_FRACTION = 0.05
"""A box is outside beyond this fraction of the image side; more such boxes than this is suspect."""
_SAME_SCALE_RANGE = (0.85, 1.15)


class ProposalSample:
    """The first images of a proposal batch and their ground truth, in original pixels."""

    def __init__(self, batch: ProposalBatch, training_set: TrainingSet) -> None:
        self._batch = batch = batch.select_images(
            counts_to_offsets(batch.box_counts)[:-1] < _MAX_SAMPLE_ROWS
        )
        self._image_indices = offsets_to_group_indices(counts_to_offsets(batch.box_counts))
        self._image_sizes = training_set.image_sizes.take(batch.training_image_indices, axis=1)
        self._box_image_sizes = self._image_sizes.take(self._image_indices, axis=1)
        gt_image_indices, gt_indices = expand_ranges(
            training_set.box_offsets[batch.training_image_indices],
            training_set.box_counts[batch.training_image_indices],
        )
        self._gt_boxes = training_set.corners.take(gt_indices, axis=1).astype(np.float32)
        clip_boxes(self._gt_boxes, self._image_sizes.take(gt_image_indices, axis=1))
        self._gt_boxes[2:] = np.maximum(self._gt_boxes[2:], self._gt_boxes[:2] + 1)
        self._spatial_index = BoxIndex(self._gt_boxes, gt_image_indices, self._image_sizes)

    def _find_pairs(
        self, boxes: Array, image_indices: Array, min_iou: float
    ) -> tuple[Array, Array, Array]:
        """Clip `boxes` to their images and return the result of `BoxIndex.find_pairs`."""
        boxes = boxes.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float32)
        clip_boxes(boxes, self._image_sizes.take(image_indices, axis=1))
        np.maximum(boxes[2:], boxes[:2], out=boxes[2:])
        return self._spatial_index.find_pairs(boxes, image_indices, min_iou)

    def _count_matches(self, boxes: Array, min_iou: float) -> Array:
        """Return, by gt_index, the number of `boxes` with IoU >= `min_iou`."""
        return np.bincount(self._find_pairs(boxes, self._image_indices, min_iou)[1])

    def _count_recalled_boxes(self, boxes: Array) -> int:
        """Return the number of ground-truth boxes that have IoU >= 0.7 with one of `boxes`."""
        return int(np.count_nonzero(self._count_matches(boxes, 0.7)))

    def _compute_outside_fraction(self, boxes: Array) -> float:
        limits = self._box_image_sizes * (1 + _OUTSIDE_FRACTION) + 2
        return float((boxes[2:] > limits).any(axis=0).mean())

    def _list_rescalings(self, boxes: Array, resize: Resize) -> dict[str, Array]:
        """Return `boxes` corrected for each plausible wrong scale, keyed by the error message."""
        _, scales = compute_resized_sizes(self._image_sizes, np.array(resize.size)[:, None], resize)
        message = f"has boxes in the wrong scale, that of the resized image; {_SCALE_HINT}"
        rescalings = {message: boxes / np.tile(scales, (2, 1)).take(self._image_indices, axis=1)}
        for factor in (
            np.quantile(boxes[2:] / self._box_image_sizes, 0.999),
            np.median(boxes[2:]) / np.median(self._gt_boxes[2:]),
        ):
            if factor > 0 and not _SAME_SCALE_RANGE[0] < factor < _SAME_SCALE_RANGE[1]:
                cause = f"has boxes in the wrong scale, about {factor:.2g} times the ground truth's"
                rescalings[f"{cause}; {_SCALE_HINT}"] = boxes / factor
        return rescalings

    def validate_coordinates(self, resize: Resize) -> None:
        """Raise InputError if the boxes are evidently not x1, y1, x2, y2 in original pixels."""
        boxes = self._batch.boxes.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float64)
        if not boxes.size:
            return
        transposed_boxes = boxes[[1, 0, 3, 2]]
        if boxes.max() <= 1.5 < self._image_sizes.min():
            raise InputError(f"has boxes in the wrong scale, normalised to 0–1; {_SCALE_HINT}")
        if (compute_sides(boxes) < 0).any(axis=0).mean() > 0.25:
            raise InputError("has boxes that look like x, y, w, h; save them as x1, y1, x2, y2")
        if (
            self._compute_outside_fraction(boxes) > _OUTSIDE_FRACTION
            and not self._compute_outside_fraction(transposed_boxes)
            and len(self._image_indices) >= 200
        ):
            raise InputError(_AXIS_ORDER_ERROR)

        alternatives = {_AXIS_ORDER_ERROR: transposed_boxes} | self._list_rescalings(boxes, resize)
        recalled_counts = {
            message: self._count_recalled_boxes(alternative)
            for message, alternative in alternatives.items()
        }
        message, best_count = max(recalled_counts.items(), key=lambda item: item[1])
        actual_count = self._count_recalled_boxes(boxes)
        # An alternative must recall 50% more boxes, and at least three standard errors more.
        is_significant = best_count - actual_count >= 3 * np.sqrt(best_count + actual_count)
        if best_count > 1.5 * actual_count and is_significant:
            raise InputError(message)
        if (compute_centers(boxes) > self._box_image_sizes).any(axis=0).mean() > 0.3:
            raise InputError(f"has boxes in the wrong scale: many lie off the image; {_SCALE_HINT}")

    def _compute_best_ious(self, boxes: Array, image_indices: Array) -> Array:
        """Return each ground-truth box's highest IoU with `boxes`; 0 below _MIN_COMPARED_IOU."""
        _, gt_indices, ious = self._find_pairs(boxes, image_indices, _MIN_COMPARED_IOU)
        best_ious = np.zeros(self._gt_boxes.shape[1], ious.dtype)
        np.maximum.at(best_ious, gt_indices, ious)
        return best_ious

    def resembles_detections(self, has_class_labels: bool) -> bool:
        """Return True if the boxes have class labels, or NMS has left about one per object."""
        match_counts = self._count_matches(self._batch.boxes, 0.5)
        if has_class_labels or not match_counts.any() or match_counts[match_counts > 0].mean() >= 2:
            return has_class_labels
        # Thousands of poor proposals can also match each object only once, but at a low IoU.
        is_accurate = (
            self._count_recalled_boxes(self._batch.boxes) > np.count_nonzero(match_counts) / 2
        )
        return bool(self._batch.box_counts.max() <= _MAX_DETECTIONS_PER_IMAGE or is_accurate)

    def has_mismatched_image_ids(self) -> bool:
        """Return True if an image's proposals match its boxes no better than another image's do."""
        image_count = len(self._batch.training_image_indices)
        if image_count < _MIN_IMAGE_COUNT or not len(self._image_indices):
            return False
        actual_ious = self._compute_best_ious(self._batch.boxes, self._image_indices)
        shifted_indices = (self._image_indices + 1) % image_count
        scales = self._image_sizes.take(shifted_indices, axis=1) / self._box_image_sizes
        shifted_ious = self._compute_best_ious(
            self._batch.boxes * np.tile(scales, (2, 1)), shifted_indices
        )
        win_count = np.count_nonzero(actual_ious > shifted_ious)
        comparison_count = win_count + np.count_nonzero(actual_ious < shifted_ious)
        return bool(
            np.median(actual_ious) < _WELL_MATCHED_IOU
            and comparison_count >= _MIN_COMPARISON_COUNT
            and win_count < _MIN_WIN_RATE * comparison_count
        )
