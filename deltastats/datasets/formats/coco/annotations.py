"""Joining blocks of annotations, and resolving their references to images and categories."""

from collections import defaultdict
from itertools import chain

import numpy as np

from deltastats.datasets.dataset import Images, normalize_id
from deltastats.datasets.flags import CocoFlag, FlagMasks, merge_flag_masks
from deltastats.datasets.formats.coco.blocks import NULL_ENTRY_FLAG, AnnotationBlock
from deltastats.datasets.formats.coco.lists import CategoryResolver, ReferenceResolver
from deltastats.datasets.formats.coco.segmentation import flag_rle_sizes
from deltastats.utils.ragged import Array

_MIN_VISIBLE_KEYPOINTS = 10
"""torchvision's reference data loader skips an image with fewer visible keypoints."""


def join_blocks(blocks: list[AnnotationBlock]) -> AnnotationBlock:
    """Concatenate `blocks`, which must not be empty."""
    ids = list(chain.from_iterable(block.ids for block in blocks))
    flags: FlagMasks = defaultdict(lambda: np.zeros(len(ids), bool))
    keypoint_counts, start = {}, 0
    for block in blocks:
        for flag, mask in block.flags.items():
            flags[flag][start : start + len(mask)] = mask
        keypoint_counts.update({start + i: n for i, n in block.visible_keypoint_counts.items()})
        start += len(block.ids)
    return AnnotationBlock(
        ids=ids,
        image_ids=list(chain.from_iterable(block.image_ids for block in blocks)),
        category_ids=list(chain.from_iterable(block.category_ids for block in blocks)),
        boxes=np.concatenate([b.boxes for b in blocks], axis=1, out=np.empty((4, len(ids)))),
        areas=np.concatenate([block.areas for block in blocks]),
        integer_mask=np.concatenate([block.integer_mask for block in blocks]),
        crowd_mask=np.concatenate([block.crowd_mask for block in blocks]),
        ignore_mask=np.concatenate([block.ignore_mask for block in blocks]),
        flags=dict(flags),
        rle_sizes=np.concatenate([block.rle_sizes for block in blocks], axis=1),
        visible_keypoint_counts=keypoint_counts,
    )


class AnnotationArrays:
    """All `count` annotations of a file, with their references resolved.

    Attributes:
        values: The values as written.
        flags: The flags of `values`, and those that depend on the images and categories.
        unknown_images: The image id of each annotation whose image is not listed.
    """

    def __init__(
        self,
        values: AnnotationBlock,
        images: Images,
        image_resolver: ReferenceResolver,
        category_resolver: CategoryResolver,
    ) -> None:
        self.values, self.count, self.images = values, len(values.ids), images
        self.category_list = category_resolver.category_list
        self.image_indices, image_ids, image_flags = image_resolver.resolve_ids([*values.image_ids])
        category_indices, category_flags = category_resolver.resolve_ids(values.category_ids)
        self.category_indices = category_indices.astype(np.int32)
        self.unknown_images = {
            index: normalize_id(image_ids[index])
            for index in np.flatnonzero(self.image_indices < 0).tolist()
        }
        self.flags = values.flags | image_flags | category_flags
        flag_rle_sizes(self.flags, values.rle_sizes, self.image_indices, images.sizes)
        if NULL_ENTRY_FLAG in self.flags:
            # An entry that is not an object gets no flags for its absent keys.
            for flag, mask in self.flags.items():
                if isinstance(flag, CocoFlag) and flag.form == "absent":
                    mask &= ~self.flags[NULL_ENTRY_FLAG]

    def get_flag_mask(self, *flags: CocoFlag) -> Array:
        """Return the mask of the annotations that have any of `flags`."""
        return merge_flag_masks(self.flags, flags, self.count)

    def compute_keypoint_flags(self) -> FlagMasks:
        """Flag the annotations of the images whose first annotation has a `keypoints` key."""
        counts = self.values.visible_keypoint_counts
        if not counts:
            return {}
        key_mask, list_mask = np.zeros((2, self.count), bool)
        visible_counts = np.zeros(self.count, np.int32)
        key_mask[list(counts)] = True
        list_mask[list(counts)] = [count is not None for count in counts.values()]
        visible_counts[list(counts)] = [count or 0 for count in counts.values()]
        _, first_indices, groups = np.unique(
            self.image_indices, return_index=True, return_inverse=True
        )
        keypoint_image_mask = key_mask[first_indices][groups]
        too_few_mask = np.bincount(groups, visible_counts)[groups] < _MIN_VISIBLE_KEYPOINTS
        too_few_flag = CocoFlag("keypoints", "few" if visible_counts.any() else "unseen")
        return {
            CocoFlag("keypoints", "partial"): keypoint_image_mask & ~list_mask,
            too_few_flag: keypoint_image_mask & too_few_mask,
        }
