"""The results of matching: pairs of ground-truth and reference boxes, and sampled positives."""

from dataclasses import dataclass, replace

import numpy as np

from deltastats.transforms.augmented_dataset import AugmentedImages
from deltastats.utils.ragged import Array, concatenate_columns, find_run_offsets

THRESHOLD_MATCH, LOW_QUALITY_MATCH, APPENDED_GT = range(3)
"""Match types: the IoU threshold, a low-quality match, or ground truth appended to proposals."""
MATCH_TYPE_NAMES = ("threshold", "forced", "appended")
"""The name of each match type in reports and tables."""


@dataclass
class BoxPairs:
    """P pairs of a ground-truth box and a reference box."""

    gt_indices: Array
    """(P,) index of the ground-truth box in `AugmentedImages.boxes`."""
    reference_keys: Array
    """(P,) int that identifies the reference box and sorts in the framework's order."""
    iou: Array
    """(P,) float."""
    reference_boxes: Array
    """(4, P) x1, y1, x2, y2 in the units of `AugmentedImages.boxes`."""
    level: Array
    """(P,) int8 pyramid level of the anchor; 0 for a proposal."""

    def __len__(self) -> int:
        return len(self.gt_indices)

    def _list_columns(self) -> list[Array]:
        return [self.gt_indices, self.reference_keys, self.iou, self.reference_boxes, self.level]

    def take(self, pair_indices: Array) -> "BoxPairs":
        return BoxPairs(*(column.take(pair_indices, axis=-1) for column in self._list_columns()))

    @staticmethod
    def concatenate(*parts: "BoxPairs") -> "BoxPairs":
        return BoxPairs(*concatenate_columns(part._list_columns() for part in parts))


@dataclass
class BestAnchors:
    """The anchor with the highest IoU for each of N boxes; all zeros if no anchor overlaps it."""

    iou: Array
    """(N,) float."""
    level: Array
    """(N,) int8 pyramid level."""
    corners: Array
    """(4, N) x1, y1, x2, y2 in the units of `AugmentedImages.boxes`."""

    @staticmethod
    def from_pairs(pairs: BoxPairs, best_ious: Array) -> "BestAnchors":
        """Select each box's last pair with an IoU of `best_ious` (N,). `pairs` is sorted by box."""
        tied_indices = np.flatnonzero(pairs.iou == best_ious.take(pairs.gt_indices))
        pair_indices = tied_indices.take(
            find_run_offsets(pairs.gt_indices.take(tied_indices))[1:] - 1
        )
        levels, corners = np.zeros(len(best_ious), np.int8), np.zeros((4, len(best_ious)))
        gt_indices = pairs.gt_indices.take(pair_indices)
        levels[gt_indices] = pairs.level.take(pair_indices)
        corners[:, gt_indices] = pairs.reference_boxes.take(pair_indices, axis=1)
        return BestAnchors(best_ious, levels, corners)


@dataclass
class Matches:
    """The P positives of some augmented images. A reference box occurs at most once."""

    images: AugmentedImages
    pairs: BoxPairs
    match_types: Array
    """(P,) int8: THRESHOLD_MATCH, LOW_QUALITY_MATCH or APPENDED_GT."""
    sampling_weights: Array | None = None
    """(P,) probability of passing all samplers, this stage's included; None if all are 1."""
    prior_weights: Array | None = None
    """(P,) probability of having passed an earlier stage's sampler; None if all are 1."""
    best_anchors: BestAnchors | None = None
    """None for an RoI stage."""

    def take(self, pair_indices: Array) -> "Matches":
        """Return a subset of the positives. It must be called before any weights are set."""
        return replace(
            self,
            pairs=self.pairs.take(pair_indices),
            match_types=self.match_types.take(pair_indices),
        )

    def apply_sampler(self, max_positives: int) -> "Matches":
        """Set `sampling_weights` to the expectation of a random sampler.

        Each of an image's n positives is kept with probability min(1, max_positives / n).
        `max_positives` = 0 keeps all of them.
        """
        weights = self.prior_weights
        if max_positives:
            image_indices = self.images.box_image_indices.take(self.pairs.gt_indices)
            positive_counts = np.bincount(image_indices, self.prior_weights)
            if positive_counts.max(initial=0) > max_positives:
                image_weights = max_positives / np.maximum(positive_counts, max_positives)
                weights = image_weights.take(image_indices)
                if self.prior_weights is not None:
                    weights *= self.prior_weights
        return replace(self, sampling_weights=weights)
