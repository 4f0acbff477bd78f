"""Diagnostics of duplicate annotations, and of one image id shared by all annotations."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count, sanitize_text

DUPLICATE_BOX = FindingType(
    "duplicate-box",
    "warning",
    "the same box as an earlier one in the image",
    "Labelled twice, or merged twice.",
    "Delete the duplicates.",
    "Only the first of them gets any anchor.",
)
SHARED_IMAGE_ID = FindingType(
    "piled-boxes",
    "error",
    "",
    "The exporter wrote the same image_id on every annotation.",
    "Export again, with each annotation's own image.",
    "One image trains with the boxes of all, and the others with none.",
    unit="image",
)
FINDING_TYPES = (DUPLICATE_BOX, SHARED_IMAGE_ID)

_EFFECTS_BY_MATCH_RULE = {
    "claim-all": "Both get anchors: the last takes the best ones, and the first keeps any others.",
    "claim-first": "Both get anchors: the last takes the best one, and the first keeps any others.",
    "bipartite": "Each is given an anchor of its own, and the first keeps any others.",
}
"""Effect for each low-quality match rule under which a duplicate gets an anchor."""
_EXPORT_BUG_OCCURRENCES = 10
"""Number of occurrences of one box that indicates an exporter bug."""
_SHARED_ID_FRACTION, _SHARED_ID_MIN_IMAGES = 0.9, 10
"""Minimum fraction of a file's boxes in one image, and minimum number of images in the file."""


def find_duplicate_keys(keys: Array, indices: Array) -> tuple[Array, Array]:
    """Return the `indices` whose key already occurred, and the first index with each such key."""
    keys = keys.take(indices)
    sorted_keys = np.sort(keys)
    duplicate_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    if not len(duplicate_keys):
        return indices[:0], indices[:0]
    positions = np.flatnonzero(
        duplicate_keys.take(np.searchsorted(duplicate_keys, keys), mode="clip") == keys
    )
    _, first_positions, group_indices = np.unique(
        keys[positions], return_index=True, return_inverse=True
    )
    original_positions = positions[first_positions[group_indices]]
    duplicate_mask = original_positions != positions
    return indices[positions[duplicate_mask]], indices[original_positions[duplicate_mask]]


def diagnose_duplicate_boxes(
    dataset: Dataset, recipe: RecipeSpec, kept_mask: Array
) -> Iterator[Finding]:
    """Report training boxes that duplicate an earlier box of the same image."""
    keys = mix_hash(dataset.box_hashes, dataset.annotations.image_indices + 1)
    duplicate_indices, original_indices = find_duplicate_keys(keys, np.flatnonzero(kept_mask))
    if not len(duplicate_indices):
        return
    fields: dict[str, Any] = {}
    if (max_occurrences := np.bincount(original_indices).max() + 1) >= _EXPORT_BUG_OCCURRENCES:
        fields["message"] = f"{DUPLICATE_BOX.message}; one box is there {max_occurrences:,} times"
        fields["cause"] = "The exporter wrote the same box repeatedly."
        if len(duplicate_indices) >= kept_mask.sum() / 2:
            fields["severity"] = "error"
            fields["fix"] = "Export again: the duplicates may have replaced other boxes."
    if recipe.anchor_stage:
        low_quality_rule = recipe.stages[recipe.anchor_stage].rescue
        fields["effect"] = _EFFECTS_BY_MATCH_RULE.get(low_quality_rule, DUPLICATE_BOX.effect)
    yield from DUPLICATE_BOX.report_annotations(
        duplicate_indices, dataset, recipe, original_indices=original_indices, **fields
    )


def diagnose_shared_image_id(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    """Report each file in which one image has almost all boxes."""
    images = dataset.images
    # Bin 0 counts the annotations of unknown images.
    counts = np.bincount(dataset.annotations.image_indices + 1, minlength=len(images.ids) + 1)[1:]
    for file_index in range(len(dataset.source_names)):
        image_indices = np.flatnonzero(images.source_indices == file_index)
        if len(image_indices) < _SHARED_ID_MIN_IMAGES:
            continue
        fullest_index = image_indices[counts[image_indices].argmax()]
        total = counts[image_indices].sum()
        empty_count = int((counts[image_indices] == 0).sum())
        # With fewer boxes than images, labelling may only have begun.
        min_count = max(_SHARED_ID_FRACTION * total, len(image_indices))
        if counts[fullest_index] >= min_count and empty_count >= _SHARED_ID_FRACTION * len(
            image_indices
        ):
            message = (
                f"image {sanitize_text(images.ids[fullest_index], 40)} holds "
                f"{counts[fullest_index]:,} of the {total:,} boxes, "
                f"and {format_count(empty_count, 'image')} have none: one image_id for all"
            )
            yield from SHARED_IMAGE_ID.report_images(
                np.array([fullest_index]), dataset, recipe, message=message
            )
