"""The catalog of finding types, and the diagnostics that need only the annotations.

Codes are stable; docs/findings.md lists them.
"""

from collections.abc import Iterator

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics import (
    anchor_fit,
    box_formats,
    boxes,
    dropped_boxes,
    duplicates,
    label_files,
    proposals,
    settings,
    similar_classes,
    splits,
    stages,
)
from deltastats.diagnostics.finding import Finding
from deltastats.diagnostics.loaders import coco_values, image_files, label_formats, labels
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.ragged import Array

_FINDING_TYPES = (
    *boxes.FINDING_TYPES,
    *box_formats.FINDING_TYPES,
    *duplicates.FINDING_TYPES,
    *dropped_boxes.FINDING_TYPES,
    *coco_values.FINDING_TYPES,
    *labels.FINDING_TYPES,
    *similar_classes.FINDING_TYPES,
    *label_formats.FINDING_TYPES,
    *image_files.FINDING_TYPES,
    *label_files.FINDING_TYPES,
    *stages.FINDING_TYPES,
    *anchor_fit.FINDING_TYPES,
    *proposals.FINDING_TYPES,
    *settings.FINDING_TYPES,
    *splits.FINDING_TYPES,
)
FINDING_TYPES_BY_CODE = {finding_type.code: finding_type for finding_type in _FINDING_TYPES}
FILE_LEVEL_ERROR_CODES = tuple(
    finding_type.code for finding_type in (*box_formats.FINDING_TYPES, duplicates.SHARED_IMAGE_ID)
)
"""Findings that mean that the boxes are misinterpreted, which suppresses recommendations."""


def _get_past_edge_mask(dataset: Dataset) -> Array:
    """Return the (N,) mask of boxes that extend more than 1 pixel beyond their image."""
    origin, box_sizes = np.split(dataset.annotations.xywh, 2)
    with np.errstate(all="ignore"):
        return np.logical_or(
            *((origin < -1) | (origin + box_sizes > dataset.annotation_image_sizes + 1))
        )


def diagnose_annotations(
    dataset: Dataset, recipe: RecipeSpec, dropped_masks: dict[str, Array], kept_mask: Array
) -> Iterator[Finding]:
    """Yield all findings that do not require matching, with causes before their consequences.

    Args:
        dataset: The N annotations to diagnose.
        recipe: Selects the framework and its data loader rules.
        dropped_masks: (N,) mask of the dropped annotations for each data loader rule.
        kept_mask: (N,) mask of the annotations that are used for training.
    """
    past_edge_mask = _get_past_edge_mask(dataset)
    yield from label_formats.diagnose_label_formats(dataset, recipe, kept_mask)
    yield from duplicates.diagnose_shared_image_id(dataset, recipe)
    yield from box_formats.diagnose_box_formats(dataset, recipe, past_edge_mask)
    yield from coco_values.diagnose_coco_values(dataset, recipe, dropped_masks, kept_mask)
    yield from image_files.diagnose_image_files(dataset, recipe, kept_mask)
    yield from similar_classes.diagnose_similar_classes(dataset, recipe)
    yield from labels.diagnose_labels(dataset, recipe, kept_mask)
    yield from boxes.diagnose_invalid_boxes(dataset, recipe)
    yield from dropped_boxes.diagnose_dropped_boxes(dataset, recipe, dropped_masks, kept_mask)
    yield from boxes.diagnose_suspicious_boxes(dataset, recipe, kept_mask, past_edge_mask)
    yield from duplicates.diagnose_duplicate_boxes(dataset, recipe, kept_mask)
