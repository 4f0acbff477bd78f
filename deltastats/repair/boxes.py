"""Decide for each annotation whether its box is repaired, dropped or left as it is."""

from dataclasses import replace
from enum import Enum

import numpy as np
from msgspec import Raw

from deltastats.datasets import json_file
from deltastats.datasets.box_formats import COORDINATE_DECIMALS
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import CocoFlag, make_coco_flags
from deltastats.datasets.formats.coco.schema import CocoAnnotation
from deltastats.datasets.formats.coco.segmentation import compute_enclosing_box
from deltastats.diagnostics.numbering import explain_unlisted_categories, explain_unlisted_ids
from deltastats.geometry.boxes import sort_corners
from deltastats.recipe.loader import Loader
from deltastats.repair.changes import ChangeLog
from deltastats.repair.options import RepairOptions
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count

_DEFECT_REASONS = {
    "unknown-image": "an image_id that is not listed",
    "missing-box": "no bbox of four numbers, and no mask to derive one from",
    "non-finite-box": "NaN, infinite or non-numeric coordinates",
    "degenerate-box": "no width or no height",
    "outside-image": "entirely outside the image",
}


class BoxRepair(Enum):
    """A change to a `bbox`. The value is the reason in the change log."""

    RETYPED = "box written as four numbers"
    DERIVED = "box derived from the mask"
    CONVERTED = "box converted to x, y, w, h"
    SORTED = "reversed corners sorted"
    CLIPPED = "box clipped to the image"

    @property
    def invalidates_area(self) -> bool:
        return self in (BoxRepair.CONVERTED, BoxRepair.CLIPPED)


class BoxPlan:
    """The outcome for each of the N annotations of a dataset. All masks have shape (N,)."""

    def __init__(self, xywh: Array, options: RepairOptions, log: ChangeLog) -> None:
        self._options, self._log = options, log
        self.xywh = xywh
        """(4, N) repaired boxes in pixels."""
        self.repair_masks: dict[BoxRepair, Array] = {}
        """In the order of application."""
        self.drop_masks: dict[str, Array] = {}
        """Disjoint masks, by reason."""
        self.kept_mask = np.ones(xywh.shape[1], bool)
        self.preserved_mask = np.zeros(xywh.shape[1], bool)
        """Annotations that are evidence of a larger error. No later rule drops or moves them."""

    @property
    def editable_mask(self) -> Array:
        return self.kept_mask & ~self.preserved_mask

    def repair_boxes(self, repair: BoxRepair, mask: Array, xywh: Array) -> None:
        if mask.any():
            self.xywh = np.where(mask, xywh.round(COORDINATE_DECIMALS), self.xywh)
            self.repair_masks[repair] = mask | self.repair_masks.get(repair, False)

    def preserve_annotations(self, mask: Array, note: str) -> None:
        self.preserved_mask |= mask
        self._log.add_note(note)

    def apply_limit(self, reason: str, mask: Array) -> Array:
        """Return the editable annotations of `mask`, or preserve them all if they are too many."""
        mask = mask & self.editable_mask
        count, total = int(mask.sum()), len(mask)
        if not self._options.exceeds_limit(count, total):
            return mask
        excess = self._options.describe_excess(count, total, "annotations", reason)
        self.preserve_annotations(mask, f"Left {excess}")
        return np.zeros_like(mask)

    def drop_annotations(self, reason: str, mask: Array, limited: bool = True) -> None:
        """Drop the editable annotations of `mask`, subject to the limit if `limited` is True."""
        mask = self.apply_limit(reason, mask) if limited else mask & self.editable_mask
        if mask.any():
            self.drop_masks[reason] = mask
            self.kept_mask &= ~mask

    def apply_to(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the repaired boxes."""
        missing_mask = dataset.annotations.missing_box_mask & np.isnan(self.xywh[0])
        annotations = replace(dataset.annotations, xywh=self.xywh, missing_box_mask=missing_mask)
        return replace(dataset, annotations=annotations)


def _record_reader_repairs(plan: BoxPlan, dataset: Dataset) -> None:
    """Record the repairs that reading the file has already applied to `plan.xywh`."""
    annotations = dataset.annotations
    derived_mask = annotations.get_flag_mask(CocoFlag("bbox", "derived"))
    retyped_mask = annotations.get_flag_mask(*make_coco_flags("bbox", "text", "nested"))
    plan.repair_boxes(BoxRepair.RETYPED, retyped_mask, plan.xywh)
    plan.repair_boxes(BoxRepair.DERIVED, derived_mask, plan.xywh)
    if dataset.source_infos[0].box_format != "xywh":
        readable_mask = np.isfinite(plan.xywh).all(axis=0)
        plan.repair_boxes(BoxRepair.CONVERTED, readable_mask & ~derived_mask, plan.xywh)


def _preserve_misnumbered_references(plan: BoxPlan, dataset: Dataset) -> None:
    """Preserve unlisted category and image ids if another numbering explains all references."""
    categories, annotations = dataset.categories, dataset.annotations
    is_unlisted = [not category.is_listed and category.id is not None for category in categories]
    unknown_image_ids = set(dataset.unknown_image_ids.values()) - {None}
    image_ids = {
        dataset.images.ids[i] for i in np.unique(annotations.image_indices).tolist() if i >= 0
    }
    references = [
        (
            "category_id",
            np.take(is_unlisted, annotations.category_indices),
            explain_unlisted_categories(categories, annotations.category_indices),
        ),
        (
            "image_id",
            (annotations.image_indices < 0) & bool(unknown_image_ids),
            explain_unlisted_ids("image_id", image_ids | unknown_image_ids, dataset.images.ids),
        ),
    ]
    for key, unlisted_mask, cause in references:
        if cause and unlisted_mask.any():
            count = format_count(int(unlisted_mask.sum()), "annotation")
            note = f"{cause} Left {count} with an unlisted {key}: dropping would hide that."
            plan.preserve_annotations(unlisted_mask, note)


def _sort_reversed_corners(plan: BoxPlan) -> None:
    origins, sides = np.split(plan.xywh, 2)
    reversed_mask = plan.apply_limit("a negative width or height", (sides < 0).any(axis=0))
    if reversed_mask.any():
        corners = sort_corners(np.concatenate([origins, origins + sides]))
        sorted_xywh = np.concatenate([corners[:2], np.abs(sides)])
        plan.repair_boxes(BoxRepair.SORTED, reversed_mask, sorted_xywh)


def _derive_boxes_from_masks(plan: BoxPlan, dataset: Dataset, raw_entries: list[Raw]) -> None:
    """Replace missing, non-finite and empty boxes with the bounding box of their mask."""
    defects = plan.apply_to(dataset).defect_masks
    unusable_mask = defects["missing-box"] | defects["non-finite-box"] | defects["degenerate-box"]
    mask_xywh = np.full_like(plan.xywh, np.nan)
    for index in np.flatnonzero(unusable_mask & plan.editable_mask).tolist():
        annotation = json_file.decode_json(bytes(raw_entries[index]), CocoAnnotation)
        mask_xywh[:, index] = compute_enclosing_box(annotation.segmentation) or np.nan
    plan.repair_boxes(BoxRepair.DERIVED, (mask_xywh[2:] > 0).all(axis=0), mask_xywh)


def _clip_boxes(plan: BoxPlan, image_sizes: Array, mask: Array) -> None:
    minima, maxima = plan.xywh[:2], (plan.xywh[:2] + plan.xywh[2:]).round(COORDINATE_DECIMALS)
    overflow_mask = ((minima < 0) | (maxima > image_sizes)).any(axis=0)
    minima, maxima = np.maximum(minima, 0), np.minimum(maxima, image_sizes)
    clipped_xywh = np.concatenate([minima, maxima - minima])
    plan.repair_boxes(BoxRepair.CLIPPED, mask & overflow_mask, clipped_xywh)


def _drop_unknown_categories(plan: BoxPlan, dataset: Dataset, loader: Loader) -> None:
    categories, category_indices = dataset.categories, dataset.annotations.category_indices
    has_no_id = [category.id is None for category in categories]
    plan.drop_annotations("no category_id", np.take(has_no_id, category_indices))
    if loader.unknown_category != "keep":
        is_unlisted = [not category.is_listed for category in categories]
        reason = "a category_id that is not listed"
        plan.drop_annotations(reason, np.take(is_unlisted, category_indices))


def plan_boxes(
    dataset: Dataset,
    raw_entries: list[Raw],
    dropped_image_mask: Array,
    suspect_mask: Array,
    loader: Loader,
    options: RepairOptions,
    log: ChangeLog,
) -> BoxPlan:
    """Apply the box rules to the N annotations of `dataset`, whose JSON is `raw_entries`.

    `dropped_image_mask` (N,) selects the annotations of dropped images. `suspect_mask` (N,)
    selects those on images whose size or box format is in doubt; they are not sorted, clipped, or
    dropped for their position or a short side.
    """
    plan = BoxPlan(dataset.annotations.xywh, options, log)
    _record_reader_repairs(plan, dataset)
    null_mask = dataset.annotations.get_flag_mask(CocoFlag("annotations", "null-entry"))
    plan.drop_annotations("not an object", null_mask, limited=False)
    plan.drop_annotations("on an image that was dropped", dropped_image_mask, limited=False)
    _preserve_misnumbered_references(plan, dataset)
    with np.errstate(all="ignore"):
        plan.preserved_mask |= suspect_mask & (plan.xywh[2:] < 0).any(axis=0)
        _sort_reversed_corners(plan)
        _derive_boxes_from_masks(plan, dataset, raw_entries)
        for code, defect_mask in plan.apply_to(dataset).defect_masks.items():
            if code == "outside-image":
                defect_mask = defect_mask & ~suspect_mask
            plan.drop_annotations(_DEFECT_REASONS[code], defect_mask)
        if options.clip:
            _clip_boxes(plan, dataset.annotation_image_sizes, plan.editable_mask & ~suspect_mask)
        thin_mask = (plan.xywh[2:] < loader.min_side).any(axis=0) & ~suspect_mask
        reason = f"a side under the data loader's minimum of {loader.min_side:g}"
        plan.drop_annotations(reason, thin_mask)
    _drop_unknown_categories(plan, dataset, loader)
    return plan


def drop_duplicate_boxes(plan: BoxPlan, dataset: Dataset) -> None:
    """Drop each box that repeats an earlier one with the same image, category and flags."""
    dataset = plan.apply_to(dataset)
    annotations, keys = dataset.annotations, dataset.box_hashes
    flag_mask = annotations.crowd_mask | annotations.ignore_mask
    for column in (annotations.image_indices + 1, annotations.category_indices, flag_mask):
        keys = mix_hash(keys, column)
    duplicate_mask = plan.kept_mask & dataset.valid_mask
    candidate_indices = np.flatnonzero(duplicate_mask)
    first_positions = np.unique(keys[candidate_indices], return_index=True)[1]
    duplicate_mask[candidate_indices[first_positions]] = False
    plan.drop_annotations("a duplicate of an earlier box", duplicate_mask, limited=False)
