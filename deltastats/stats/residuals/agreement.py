"""Measure how well a sample of confident detections overlaps the labels of any class.

This needs no matching, so it can compare interpretations of a file whose boxes are far off.
"""

from dataclasses import dataclass

import numpy as np

from deltastats.geometry.boxes import compute_iou
from deltastats.stats.residuals.box_errors import (
    SCALE_AND_OFFSET,
    SIMPLE_MODELS,
    ErrorModel,
    FittedTransform,
    SimpleErrorModel,
    select_best_transform,
)
from deltastats.stats.residuals.boxes import BoxSet
from deltastats.utils.ragged import (
    Array,
    compute_group_max,
    counts_to_offsets,
    expand_ranges,
    find_run_offsets,
    sort_keys,
)

MIN_SAMPLE_SIZE = 20
"""With fewer detections, neither a transform nor chance overlap is tested for."""
ALIGNED_IOU = 0.6
"""From this mean best IoU, the detections evidently are in the labels' coordinates."""
_MAX_SAMPLE_SIZE, _MAX_PAIRS = 1000, 100_000
_MIN_ALIGNMENT_GAIN, _ALIGNMENT_Z_SCORE = 0.05, 5
_VOTED_CELL_COUNT, _REFIT_COUNT, _MIN_REFIT_IOU = 4, 3, 0.2


@dataclass(frozen=True)
class PairSample:
    """S detections, each paired with every label of its image, which gives P pairs."""

    detection_indices: Array
    """(S,) indices into the detections as they were read."""
    image_indices: Array
    image_sizes: Array
    """(2, S) size of each detection's image."""
    pair_positions: Array
    """(P,) ascending position in the sample of each pair's detection."""
    pair_labels: BoxSet

    def compute_pair_ious(self, corners: Array) -> Array:
        """Return the (P,) IoUs, given the (4, S) `corners` of the sampled detections."""
        with np.errstate(all="ignore"):
            ious = compute_iou(corners.take(self.pair_positions, axis=1), self.pair_labels.corners)
        return np.where(ious > 0, ious, 0)

    def compute_best_ious(self, corners: Array) -> Array:
        """Return the (S,) highest IoU of each detection with any label."""
        offsets = find_run_offsets(self.pair_positions)
        return compute_group_max(self.compute_pair_ious(corners), offsets)

    def find_best_pairs(self, corners: Array, min_iou: float) -> Array:
        """Return the indices of the pairs with a detection's best IoU, if that is >= `min_iou`."""
        thresholds = np.maximum(self.compute_best_ious(corners), min_iou).take(self.pair_positions)
        return np.flatnonzero(self.compute_pair_ious(corners) >= thresholds)


def pair_with_labels(
    detection_indices: Array, image_indices: Array, labels: BoxSet, image_sizes: Array
) -> PairSample:
    """Pair each detection with the labels of the image at its entry of `image_indices`."""
    counts = np.bincount(labels.image_indices, minlength=image_sizes.shape[1])
    starts = counts_to_offsets(counts).take(image_indices)
    positions, sorted_indices = expand_ranges(starts, counts.take(image_indices))
    pair_labels = labels.take(sort_keys(labels.image_indices)[1].take(sorted_indices))
    sizes = image_sizes.take(image_indices, axis=1)
    return PairSample(detection_indices, image_indices, sizes, positions, pair_labels)


def draw_sample(
    scores: Array, image_indices: Array, labels: BoxSet, image_sizes: Array
) -> PairSample:
    """Sample from the most confident detections: half as many as their images have labels.

    A detection whose score is negative, or whose image has no label, is never drawn.
    """
    label_counts = np.bincount(labels.image_indices, minlength=image_sizes.shape[1])
    indices = np.flatnonzero((label_counts.take(image_indices) > 0) & (scores >= 0))
    used_image_mask = np.bincount(image_indices, minlength=len(label_counts)) > 0
    confident_count = (label_counts[used_image_mask].sum() + 1) // 2
    # Shuffling first makes the choice among equal scores random.
    indices = np.random.default_rng(0).permutation(indices)
    if confident_count < len(indices):
        positions = np.argpartition(-scores.take(indices), confident_count)[:confident_count]
        indices = indices.take(np.sort(positions))
    indices = indices[:_MAX_SAMPLE_SIZE]
    pair_offsets = counts_to_offsets(label_counts.take(image_indices.take(indices)))
    indices = indices[pair_offsets[:-1] < _MAX_PAIRS]
    return pair_with_labels(indices, image_indices.take(indices), labels, image_sizes)


def is_significant_gain(gains: Array, z_score: float) -> bool:
    """Return True if the mean of `gains` is over `z_score` standard errors above zero."""
    return bool(gains.mean() * np.sqrt(len(gains)) > z_score * gains.std())


def _vote_for_transforms(
    model: ErrorModel, estimates: Array, cell_size: float
) -> list[FittedTransform]:
    """Return a transform for each of the fullest cells of a 2D histogram of `estimates` (2, P)."""
    cells = np.rint(estimates / cell_size).clip(-1e6, 1e6)
    _, cell_indices, counts = np.unique(
        cells[0] * 4e6 + cells[1], return_inverse=True, return_counts=True
    )
    return [
        FittedTransform(
            model, np.median(estimates[:, cell_indices == index], axis=1, keepdims=True)
        )
        for index in np.argsort(-counts, kind="stable")[:_VOTED_CELL_COUNT]
    ]


def _compute_aligned_ious(transform: FittedTransform, sample: PairSample, corners: Array) -> Array:
    return sample.compute_best_ious(transform.undo(corners, sample.image_sizes))


def _refit_transform(
    transform: FittedTransform, model: ErrorModel, sample: PairSample, corners: Array
) -> tuple[FittedTransform, float]:
    """Alternately pair the boxes and fit `model`. Return the result with its mean best IoU."""
    for _ in range(_REFIT_COUNT):
        indices = sample.find_best_pairs(
            transform.undo(corners, sample.image_sizes), _MIN_REFIT_IOU
        )
        if len(positions := sample.pair_positions.take(indices)):
            labels = sample.pair_labels.corners[:, indices]
            transform = model.fit(labels, corners[:, positions], sample.image_sizes[:, positions])
    return transform, _compute_aligned_ious(transform, sample, corners).mean()


def _search_model(
    model: SimpleErrorModel, sample: PairSample, corners: Array
) -> tuple[FittedTransform, float]:
    positions, labels = sample.pair_positions, sample.pair_labels.corners
    estimates = model.estimate_parameters(
        labels, corners.take(positions, axis=1), sample.image_sizes.take(positions, axis=1)
    )
    transforms = _vote_for_transforms(model, estimates, model.get_resolution(labels))
    best = max(transforms, key=lambda item: _compute_aligned_ious(item, sample, corners).mean())
    return _refit_transform(best, model, sample, corners)


def find_alignment(sample: PairSample, corners: Array) -> FittedTransform | None:
    """Search for a transform so large that it would keep detections from matching their labels.

    Every pair of a detection and a label votes for the parameters that would map one to the other.
    The true pairs agree, whereas the others are scattered.
    """
    if len(sample.detection_indices) < MIN_SAMPLE_SIZE:
        return None
    if (ious := sample.compute_best_ious(corners)).mean() >= ALIGNED_IOU:
        return None
    candidates = [_search_model(model, sample, corners) for model in SIMPLE_MODELS]
    # Two parameters can be voted on. The four of this model start from the other models' fits.
    candidates += [_refit_transform(t, SCALE_AND_OFFSET, sample, corners) for t, _ in candidates]
    transform, _ = select_best_transform(candidates)
    gains = _compute_aligned_ious(transform, sample, corners) - ious
    is_better = gains.mean() > _MIN_ALIGNMENT_GAIN
    return transform if is_better and is_significant_gain(gains, _ALIGNMENT_Z_SCORE) else None
