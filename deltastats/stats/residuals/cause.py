"""Find the one transform that explains a detector's bias."""

import numpy as np
from msgspec import structs

from deltastats.geometry.boxes import compute_iou
from deltastats.stats.moments import to_json_numbers
from deltastats.stats.residuals.box_errors import (
    SCALE_AND_OFFSET,
    SIMPLE_MODELS,
    FittedTransform,
    select_best_transform,
)
from deltastats.stats.residuals.results import Cause, Transform
from deltastats.stats.residuals.summary import SIGNIFICANCE_FACTOR, accumulate_moments
from deltastats.utils.ragged import Array

_MIN_IOU_GAIN = 0.002
_MAX_REMAINING_GAIN = 0.5
"""A transform explains the bias if a second one would add under this fraction of its gain."""
_MAX_SELECTION_MATCHES = 5000
"""The family is chosen on about this many matches. Its values and gain use all of them."""


def describe_transform(transform: FittedTransform) -> Transform:
    x, y, *offset = to_json_numbers(transform.model.to_values(transform.parameters[:, 0]), 4)
    return Transform(kind=transform.model.kind, x=x, y=y, offset=offset or None)


def _fit_best_transform(
    labels: Array, detections: Array, sizes: Array
) -> tuple[FittedTransform, float]:
    """Return the transform whose inverse gains the most mean IoU, and that gain."""
    iou = compute_iou(labels, detections).mean()
    transforms = [
        model.fit(labels, detections, sizes) for model in (*SIMPLE_MODELS, SCALE_AND_OFFSET)
    ]
    return select_best_transform(
        [(t, compute_iou(labels, t.undo(detections, sizes)).mean() - iou) for t in transforms]
    )


def find_cause(
    labels: Array, detections: Array, sizes: Array, image_indices: Array
) -> Cause | None:
    """Return the transform that explains the bias of M matches, or None if no single one does.

    Args:
        labels: (4, M) corners.
        detections: (4, M) corners, as they were read.
        sizes: (2, M) size of each match's image.
        image_indices: (M,) image of each match, by which the gain's interval is clustered.
    """
    step = -(-len(image_indices) // _MAX_SELECTION_MATCHES)
    sampled_labels, sampled_detections, sampled_sizes = (
        np.ascontiguousarray(array[:, ::step]) for array in (labels, detections, sizes)
    )
    transform, gain = _fit_best_transform(sampled_labels, sampled_detections, sampled_sizes)
    if gain < _MIN_IOU_GAIN:
        return None
    corrected = transform.undo(sampled_detections, sampled_sizes)
    if (
        _fit_best_transform(sampled_labels, corrected, sampled_sizes)[1]
        > _MAX_REMAINING_GAIN * gain
    ):
        return None
    transform = transform.model.fit(labels, detections, sizes)
    gains = compute_iou(labels, transform.undo(detections, sizes)) - compute_iou(labels, detections)
    interval = accumulate_moments(np.tile(gains, (4, 1)), image_indices).compute_intervals()[0][
        :, 0, 0
    ]
    if not gains.mean() > SIGNIFICANCE_FACTOR * (interval[1] - gains.mean()):
        return None
    return Cause(
        **structs.asdict(describe_transform(transform)),
        iou_gain=to_json_numbers(gains.mean(), 5),
        iou_gain_interval=to_json_numbers(interval, 5),
    )
