"""The groups that statistics are broken down by: category, box size and pyramid level."""

from dataclasses import dataclass, field

import numpy as np

from deltastats.matching.run import Run
from deltastats.stats.moments import ImageGroupSums, Moments
from deltastats.utils.ragged import Array, offsets_to_group_indices

SIZE_NAMES = ("small", "medium", "large")
SIZE_AREAS = (32**2, 96**2)
"""COCO's area thresholds between the size groups, in squared original pixels."""


@dataclass(frozen=True)
class BoxGroups:
    """The image and the groups of each of the training set's N boxes."""

    image_indices: Array
    groups: dict[str, tuple[Array, int]] = field(default_factory=dict)
    """For each grouping: the (N,) group index of each box, and the number of groups."""
    level_count: int = 0
    """Number of pyramid levels; 0 for an RoI stage."""

    @staticmethod
    def from_run(run: Run, level_count: int = 0) -> "BoxGroups":
        annotations, annotation_indices = (
            run.dataset.annotations,
            run.training_set.annotation_indices,
        )
        area = annotations.xywh[2].take(annotation_indices) * annotations.xywh[3].take(
            annotation_indices
        )
        groups = {
            "category": (
                annotations.category_indices.take(annotation_indices),
                len(run.dataset.categories),
            ),
            "size": (np.digitize(area, SIZE_AREAS).astype(np.int8), len(SIZE_NAMES)),
        }
        return BoxGroups(
            offsets_to_group_indices(run.training_set.box_offsets), groups, level_count
        )

    def compute_box_moments(self, sums: Array, box_indices: Array) -> dict[str, Moments]:
        """Return the moments of `sums` (rows, N) under "total" and under each grouping."""
        image_indices, moments = self.image_indices.take(box_indices), {}
        # The total reuses the last grouping's per-image sums, which are fewer than the boxes.
        image_sums = ImageGroupSums(box_indices, image_indices, sums)
        for group_by, (group_indices, group_count) in self.groups.items():
            image_sums = ImageGroupSums.from_terms(
                sums, image_indices, group_indices.take(box_indices)
            )
            moments[group_by] = Moments.from_image_sums(image_sums, group_count)
        return moments | {
            "total": Moments.from_image_sums(
                ImageGroupSums.from_terms(image_sums.sums, image_sums.image_indices)
            )
        }

    def compute_level_moments(
        self, sums: Array, box_indices: Array, levels: Array
    ) -> dict[str, Moments]:
        """Return the moments of `sums` (rows, N) under "level"; empty for an RoI stage."""
        if not self.level_count:
            return {}
        return {
            "level": Moments.from_image_sums(
                ImageGroupSums.from_terms(sums, self.image_indices.take(box_indices), levels),
                self.level_count,
            )
        }


def merge_moments(destination: dict[str, Moments], source: dict[str, Moments]) -> None:
    """Add the moments of `source` to `destination` in place."""
    for group_by, moments in source.items():
        destination[group_by] = (
            destination[group_by] + moments if group_by in destination else moments
        )
