"""Match detections to labels of their class, and find the confident ones that have none."""

from typing import NamedTuple

import numpy as np

from deltastats.geometry.boxes import compute_areas, compute_iou, compute_overlap
from deltastats.geometry.coder import decode_deltas, encode_deltas
from deltastats.geometry.greedy_matching import match_greedily
from deltastats.stats.residuals.boxes import BoxSet, find_overlaps, index_by_class, index_by_image
from deltastats.utils.ragged import Array, argsort_descending

MIN_IOU = 0.2
"""Low, so that neither the spread nor a badly placed label is cut off."""
CORRECT_IOU = 0.5
"""COCO's lowest threshold for a correct detection, and for one that is inside a crowd region."""
_CANDIDATE_IOU = 0.05
_MAX_CENTERING_STEPS, _CENTERING_TOLERANCE = 8, 0.002


class Pairs(NamedTuple):
    """Pairs of a label and a detection, as indices into their BoxSets."""

    label_indices: Array
    detection_indices: Array
    ious: Array

    def take(self, indices: Array) -> "Pairs":
        return Pairs(*(column.take(indices) for column in self))


def get_crowd_mask(detections: BoxSet, crowds: BoxSet, image_sizes: Array) -> Array:
    """Return the mask of the detections that are at least half inside a crowd of their class."""
    crowd_mask = np.zeros(detections.box_count, bool)
    if not crowds.box_count:
        return crowd_mask
    index, groups = index_by_class(crowds, detections, image_sizes)
    indices = np.flatnonzero(groups >= 0)
    corners = detections.corners.take(indices, axis=1)
    for positions, crowd_indices in index.iter_candidates(corners, groups.take(indices)):
        boxes, regions = corners.take(positions, axis=1), crowds.corners.take(crowd_indices, axis=1)
        intersections = compute_overlap(boxes[:2], boxes[2:], regions[:2], regions[2:]).prod(axis=0)
        inside_mask = intersections >= CORRECT_IOU * compute_areas(boxes)
        crowd_mask[indices.take(positions[inside_mask])] = True
    return crowd_mask


def _find_candidates(labels: BoxSet, detections: BoxSet, image_sizes: Array) -> Pairs:
    index, groups = index_by_class(labels, detections, image_sizes)
    indices = np.flatnonzero(groups >= 0)
    positions, label_indices, ious = find_overlaps(
        index, detections.corners.take(indices, axis=1), groups.take(indices), _CANDIDATE_IOU
    )
    return Pairs(label_indices, indices.take(positions), ious)


def _select_matches(candidates: Pairs, scores: Array, min_ious: Array) -> Pairs:
    """Match greedily by confidence × IoU²; `scores` and `min_ious` have one entry per candidate.

    Confidence alone would give a label its neighbor's duplicate. IoU alone would choose, among
    many unconfident boxes, the one that happens to agree with a wrong label.
    """
    indices = np.flatnonzero(candidates.ious >= min_ious)
    priorities = scores.take(indices) * candidates.ious.take(indices) ** 2
    ranked = candidates.take(indices.take(argsort_descending(np.abs(priorities, dtype=np.float32))))
    return ranked.take(match_greedily(ranked.label_indices, ranked.detection_indices))


def match_detections(
    labels: BoxSet, detections: BoxSet, crowd_mask: Array, image_sizes: Array
) -> Pairs:
    """Match one-to-one, with the IoUs that remain after the median residual is removed.

    Any preference for a high IoU favors small residuals, and so shrinks a bias. Matching is
    therefore repeated on detections corrected by the median residual, until that is stable.
    As in COCO's evaluation, a detection in a crowd region is matched only at CORRECT_IOU.
    """
    candidates = _find_candidates(labels, detections, image_sizes)
    label_corners = labels.corners.take(candidates.label_indices, axis=1)
    detection_corners = detections.corners.take(candidates.detection_indices, axis=1)
    scores = detections.scores.take(candidates.detection_indices)
    min_ious = np.where(crowd_mask.take(candidates.detection_indices), CORRECT_IOU, MIN_IOU)
    center = np.zeros((4, 1))
    for _ in range(_MAX_CENTERING_STEPS):
        matches = _select_matches(candidates, scores, min_ious)
        if not len(matches.ious):
            break
        deltas = encode_deltas(
            labels.corners.take(matches.label_indices, axis=1),
            detections.corners.take(matches.detection_indices, axis=1),
        )
        previous_center, center = center, np.median(deltas, axis=1, keepdims=True)
        if np.abs(center - previous_center).max() < _CENTERING_TOLERANCE:
            break
        ious = compute_iou(label_corners, decode_deltas(center, detection_corners))
        candidates = candidates._replace(ious=ious)
    return matches.take(np.argsort(matches.label_indices))


def find_unexplained_detections(
    labels: BoxSet, detections: BoxSet, candidate_mask: Array, matches: Pairs, image_sizes: Array
) -> tuple[Pairs, Array]:
    """Classify the unmatched detections among `candidate_mask`, most confident first.

    Returns:
        The pairs of a label and a detection of another class that is more confident than the
        label's own match, and the indices of the detections that overlap no label by MIN_IOU.
    """
    indices = np.setdiff1d(np.flatnonzero(candidate_mask), matches.detection_indices)
    indices = indices.take(np.argsort(-detections.scores.take(indices), kind="stable"))
    queries = detections.take(indices)
    positions, label_indices, ious = find_overlaps(
        index_by_image(labels, image_sizes), queries.corners, queries.image_indices, MIN_IOU
    )
    same_class_mask = labels.category_indices[label_indices] == queries.category_indices[positions]
    duplicate_positions = positions[same_class_mask & (ious >= CORRECT_IOU)]
    match_scores = np.full(labels.box_count, -1.0)
    match_scores[matches.label_indices] = np.where(
        matches.ious >= CORRECT_IOU, detections.scores.take(matches.detection_indices), -1
    )
    mismatch_indices = np.flatnonzero(
        (ious >= CORRECT_IOU)
        & ~np.isin(positions, duplicate_positions)
        & (queries.scores.take(positions) > match_scores.take(label_indices))
    )
    order = np.lexsort((-ious.take(mismatch_indices), positions.take(mismatch_indices)))
    pairs = Pairs(label_indices, indices.take(positions), ious).take(mismatch_indices.take(order))
    accepted = match_greedily(pairs.label_indices, pairs.detection_indices)
    return pairs.take(np.sort(accepted)), np.delete(indices, positions)
