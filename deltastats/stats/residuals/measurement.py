"""Run the steps from raw detections to matches, residuals and outlier scores."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.detections.raw import RawDetections
from deltastats.geometry.boxes import compute_areas, compute_iou
from deltastats.geometry.coder import encode_deltas
from deltastats.stats.residuals import matching
from deltastats.stats.residuals.boxes import BoxSet
from deltastats.stats.residuals.outliers import compute_outlier_scores
from deltastats.stats.residuals.resolve import (
    ResolvedDetections,
    get_image_sizes,
    resolve_detections,
)
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array


@dataclass(frozen=True)
class ResidualMeasurement:
    """The M matches between the labels of a dataset and a detector's results."""

    dataset: Dataset
    image_sizes: Array
    labels: BoxSet
    crowds: BoxSet
    resolved: ResolvedDetections
    aligned: BoxSet
    """`resolved.boxes` after `resolved.alignment` is undone."""
    matches: matching.Pairs
    confident_score: float
    """The median confidence of the matched detections."""
    class_mismatches: matching.Pairs
    unlabelled_indices: Array

    @cached_property
    def matched_labels(self) -> BoxSet:
        return self.labels.take(self.matches.label_indices)

    @cached_property
    def matched_detections(self) -> BoxSet:
        """As they were read, without alignment."""
        return self.resolved.boxes.take(self.matches.detection_indices)

    @cached_property
    def ious(self) -> Array:
        return compute_iou(self.matched_labels.corners, self.matched_detections.corners)

    @cached_property
    def deltas(self) -> Array:
        """(4, M) residuals from each detection to its label."""
        return encode_deltas(self.matched_labels.corners, self.matched_detections.corners)

    @cached_property
    def outlier_scores(self) -> Array:
        detections = self.aligned.take(self.matches.detection_indices)
        return compute_outlier_scores(
            encode_deltas(self.matched_labels.corners, detections.corners),
            detections.category_indices,
            compute_areas(detections.corners),
            detections.scores,
        )


def split_labels(dataset: Dataset) -> tuple[BoxSet, BoxSet]:
    """Return the valid labels and crowd or ignore regions. Raises InputError without a label."""
    region_mask = dataset.annotations.crowd_mask | dataset.annotations.ignore_mask
    labels = BoxSet.from_annotations(dataset, ~region_mask)
    if not labels.box_count:
        raise InputError("has no valid box outside crowd regions; `deltastats check` lists why")
    return labels, BoxSet.from_annotations(dataset, region_mask)


def measure_residuals(
    dataset: Dataset, labels: BoxSet, crowds: BoxSet, raw: RawDetections
) -> ResidualMeasurement:
    """Match `raw` to the result of `split_labels(dataset)`. An InputError is about `raw`."""
    image_sizes = get_image_sizes(dataset)
    resolved = resolve_detections(raw, dataset, labels, image_sizes)
    aligned = resolved.boxes
    if resolved.alignment:
        sizes = image_sizes.take(aligned.image_indices, axis=1)
        aligned = aligned._replace(corners=resolved.alignment.undo(aligned.corners, sizes))
    crowd_mask = matching.get_crowd_mask(aligned, crowds, image_sizes)
    matches = matching.match_detections(labels, aligned, crowd_mask, image_sizes)
    if not len(matches.ious):
        raise InputError(
            f"no detection overlaps a label of its class by IoU {matching.MIN_IOU}; check that "
            "both have the same images, class ids and box format"
        )
    confident_score = float(np.median(aligned.scores.take(matches.detection_indices)))
    unexplained = matching.find_unexplained_detections(
        labels, aligned, (aligned.scores >= confident_score) & ~crowd_mask, matches, image_sizes
    )
    return ResidualMeasurement(
        dataset,
        image_sizes,
        labels,
        crowds,
        resolved,
        aligned,
        matches,
        confident_score,
        *unexplained,
    )
