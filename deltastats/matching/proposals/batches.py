"""Read a proposal file in batches of complete images, indexed like the training set."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from deltastats.datasets.proposals.proposal_file import ProposalFile
from deltastats.transforms.training_set import TrainingSet
from deltastats.utils.ragged import (
    Array,
    concatenate_columns,
    counts_to_offsets,
    expand_ranges,
    split_into_batches,
)

ROWS_PER_BATCH = 1 << 18
"""4 MB of boxes, which bounds the memory used for a file of any size."""
_IMAGE_COST = 64
"""The fixed cost of processing an image, in proposals."""


@dataclass
class ProposalBatch:
    """The R proposals of I images, grouped by image."""

    training_image_indices: Array
    """(I,) index of each image in the TrainingSet."""
    box_counts: Array
    """(I,) number of proposals in each image."""
    boxes: Array
    """(4, R) float32 x1, y1, x2, y2 in original pixels."""
    row_indices: Array
    """(R,) row of each proposal in the file."""
    non_finite_count: int = 0
    """The number of rows of these images that were dropped for a NaN or infinite coordinate."""

    def select_images(self, image_mask: Array, box_mask: Array | bool = True) -> "ProposalBatch":
        """Return the images in `image_mask` (I,), with only their boxes in `box_mask` (R,)."""
        if image_mask.all() and np.all(box_mask):
            return self
        kept_mask = image_mask.repeat(self.box_counts) & box_mask
        box_counts = np.diff(counts_to_offsets(kept_mask).take(counts_to_offsets(self.box_counts)))[
            image_mask
        ]
        boxes = self.boxes.compress(kept_mask, axis=1)
        return ProposalBatch(
            self.training_image_indices[image_mask], box_counts, boxes, self.row_indices[kept_mask]
        )

    @staticmethod
    def concatenate_sorted(parts: "list[ProposalBatch]") -> "ProposalBatch":
        """Concatenate `parts` in the TrainingSet's image order, whatever the file's order is."""
        image_indices, box_counts, boxes, row_indices = concatenate_columns(
            (part.training_image_indices, part.box_counts, part.boxes, part.row_indices)
            for part in parts
        )
        order = np.argsort(image_indices)
        _, box_order = expand_ranges(counts_to_offsets(box_counts)[order], box_counts[order])
        return ProposalBatch(
            image_indices[order], box_counts[order], boxes[:, box_order], row_indices[box_order]
        )


@dataclass
class RawProposalBatch:
    """Consecutive rows as stored. One thread reads them, and the worker threads convert them."""

    image_indices: Array
    """(I,) index of each image in the TrainingSet, or -1 if it is not used for training."""
    box_counts: Array
    """(I,) number of rows of each image."""
    boxes: Array
    """(R, 4) in the file's dtype and box format."""
    first_row: int
    is_xywh: bool

    def compute_corners(self, pixel_offset: int) -> Array:
        """Return (4, R) float32 x1, y1, x2, y2; `pixel_offset` is 1 for inclusive corners."""
        with np.errstate(all="ignore"):
            corners = np.array(self.boxes.T, np.float32, order="C")
            if self.is_xywh:
                corners[2:] += corners[:2] - pixel_offset
        return corners

    def to_proposal_batch(self, pixel_offset: int) -> ProposalBatch:
        """Return the finite boxes of the training images."""
        row_indices = np.arange(self.first_row, self.first_row + len(self.boxes))
        batch = ProposalBatch(
            self.image_indices, self.box_counts, self.compute_corners(pixel_offset), row_indices
        )
        batch = batch.select_images(self.image_indices >= 0)
        finite_mask = np.logical_and.reduce(np.isfinite(batch.boxes))
        non_finite_count = int(np.count_nonzero(~finite_mask))
        return replace(
            batch.select_images(batch.training_image_indices >= 0, finite_mask),
            non_finite_count=non_finite_count,
        )


def find_training_image_indices(file: ProposalFile, training_set: TrainingSet) -> Array:
    """Return the TrainingSet index of each image entry of `file`, or -1 if it has none."""
    # The extra last element is the result for an unknown image, whose Dataset index is -1.
    lookup = np.full(
        max(file.image_indices.max(), training_set.image_indices.max(initial=0)) + 2, -1
    )
    lookup[training_set.image_indices] = np.arange(len(training_set.image_indices))
    return lookup[file.image_indices]


def read_batches(file: ProposalFile, training_set: TrainingSet) -> Iterator[RawProposalBatch]:
    """Yield the batches of `file` that contain a training image, in file order."""
    image_indices, row_offsets = (
        find_training_image_indices(file, training_set),
        counts_to_offsets(file.row_counts),
    )
    image_slices = split_into_batches(file.row_counts + _IMAGE_COST, ROWS_PER_BATCH)
    row_counts = [int(row_offsets[batch.stop] - row_offsets[batch.start]) for batch in image_slices]
    for batch, boxes in zip(image_slices, file.read_boxes(row_counts), strict=True):
        if (image_indices[batch] >= 0).any():
            yield RawProposalBatch(
                image_indices[batch],
                file.row_counts[batch],
                boxes,
                row_offsets[batch.start],
                file.is_xywh,
            )
