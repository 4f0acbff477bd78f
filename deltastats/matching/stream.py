"""A stage's targets as a stream of batches, and the stream of an anchor stage."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from deltastats.geometry.coder import encode_deltas
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.matching.matchers.anchors import match_anchors
from deltastats.matching.matches import LOW_QUALITY_MATCH, THRESHOLD_MATCH, Matches
from deltastats.matching.proposals.batches import ProposalBatch
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import AugmentedDataset, InputTransforms
from deltastats.utils.ragged import Array, split_into_batches

UNMATCHED = 2
"""The status of a ground-truth box is THRESHOLD_MATCH, LOW_QUALITY_MATCH or UNMATCHED."""
STATUS_NAMES = ("threshold", "forced", "unmatched")
BOXES_PER_CHUNK = 1 << 14
"""Large enough to amortize the fixed cost of a chunk, and small enough to balance the threads."""


def get_coder_side_offset(stage: StageRecipe) -> float:
    """Return the pixels that the stage's box coder subtracts from every width and height."""
    # The original implementations add 1e-14 instead of 1, so that no side is ever 0.
    return 1 - 1e-14 if stage.coder_drops_pixel else 0


@dataclass
class TargetBatch:
    """The P positives of some complete augmented images, which contain N ground-truth boxes."""

    matches: Matches
    transforms: InputTransforms
    stage: StageRecipe
    proposals: ProposalBatch | None = None
    """The rows of the proposal file that were matched, if the stage has a file."""

    @cached_property
    def gt_boxes(self) -> Array:
        """(4, P) ground-truth box of each positive, in the units of `AugmentedImages.boxes`."""
        return self.matches.images.boxes.take(self.matches.pairs.gt_indices, axis=1)

    @cached_property
    def deltas(self) -> Array:
        """(4, P) unweighted dx, dy, dw, dh."""
        return encode_deltas(
            self.gt_boxes, self.matches.pairs.reference_boxes, get_coder_side_offset(self.stage)
        )

    @cached_property
    def training_box_indices(self) -> Array:
        """(P,) index of each positive's ground-truth box in the TrainingSet."""
        return self.matches.images.training_box_indices.take(self.matches.pairs.gt_indices)

    @cached_property
    def gt_status(self) -> Array:
        """(N,) int8 status of each box, from the positives assigned to it, not its best IoU."""
        gt_indices = self.matches.pairs.gt_indices
        status = np.full(len(self.matches.images.box_image_indices), UNMATCHED, np.int8)
        status[gt_indices] = LOW_QUALITY_MATCH
        status[gt_indices[self.matches.match_types == THRESHOLD_MATCH]] = THRESHOLD_MATCH
        return status

    @cached_property
    def transform_indices(self) -> Array:
        """(N,) index of each box's image in `transforms`."""
        return self.matches.images.box_image_indices + self.matches.images.transform_offset


class StreamChunk(NamedTuple):
    """A unit of work for one thread. Its images do not depend on the number of threads."""

    batches: Iterator[TargetBatch]
    """A lazy iterator: matching runs on the thread that consumes it."""
    progress: float
    """The fraction of the stage that is complete after this chunk."""


class TargetStream(Protocol):
    """The targets of a measured stage."""

    pass_count: int
    """The number of augmented copies of each image."""

    def iter_chunks(self) -> Iterable[StreamChunk]: ...


class AnchorStream:
    """The TargetStream of an rpn or dense stage."""

    def __init__(self, augmented_dataset: AugmentedDataset, stage: StageRecipe) -> None:
        recipe = augmented_dataset.recipe
        assert recipe.anchors is not None
        self.augmented_dataset = augmented_dataset
        self.stage = stage
        self.pass_count = augmented_dataset.pass_count
        self.grid = AnchorGrid(recipe, recipe.anchors)

    def iter_chunks(self) -> Iterator[StreamChunk]:
        image_slices = split_into_batches(
            self.augmented_dataset.training_set.box_counts * self.pass_count, BOXES_PER_CHUNK
        )
        for chunk_count, image_slice in enumerate(image_slices, start=1):
            yield StreamChunk(self._match_images(image_slice), chunk_count / len(image_slices))

    def _match_images(self, image_slice: slice) -> Iterator[TargetBatch]:
        image_indices = np.arange(image_slice.start, image_slice.stop)
        images, transforms = self.augmented_dataset.augment_images(image_indices, self.pass_count)
        for matches in match_anchors(self.grid, images, self.stage):
            yield TargetBatch(matches.apply_sampler(self.stage.cap), transforms, self.stage)
