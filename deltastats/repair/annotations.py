"""Repairs to the `annotations` list. Only entries that may change are decoded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import ne

import numpy as np
from msgspec import Raw

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import CocoFlag, CocoKey, make_coco_flags
from deltastats.datasets.formats.coco.schema import parse_boolean, parse_float
from deltastats.recipe.loader import Loader
from deltastats.repair.boxes import BoxPlan, BoxRepair
from deltastats.repair.changes import ChangeLog
from deltastats.repair.coco_document import CocoEntry, JsonText
from deltastats.repair.ids import assign_integer_ids, repair_id
from deltastats.repair.masks import AREA_DIGITS, compute_mask_area, recover_mask
from deltastats.utils.ragged import Array

_SCALAR_KEYS: tuple[CocoKey, ...] = ("id", "image_id", "category_id", "area", "iscrowd", "ignore")
_MALFORMED_MASK_FLAGS = make_coco_flags(
    "segmentation", "flat", "short", "short-first", "text", "text-numbers", "number", "broken-rle"
)
_MISSING_MASK_FLAGS = make_coco_flags("segmentation", "absent", "empty", "number", "broken-rle")


def drop_annotations_without_mask(
    plan: BoxPlan, dataset: Dataset, raw_entries: list[Raw], log: ChangeLog
) -> None:
    """Drop maskless annotations for a mask model, unless none has a mask: a config error."""
    maskless_mask = dataset.annotations.get_flag_mask(*_MISSING_MASK_FLAGS)
    malformed_mask = dataset.annotations.get_flag_mask(*_MALFORMED_MASK_FLAGS)
    for index in np.flatnonzero(malformed_mask & ~maskless_mask).tolist():
        entry = CocoEntry(raw_entries[index], "annotation", index, log)
        maskless_mask[index] = not recover_mask(entry["segmentation"]).segmentation
    training_mask = plan.kept_mask & ~dataset.annotations.crowd_mask
    if (training_mask & ~maskless_mask).any():
        plan.drop_annotations("no mask, which this model requires", maskless_mask & training_mask)


@dataclass
class AnnotationRepairer:
    """Applies a BoxPlan and the new image and category ids to the JSON entries."""

    dataset: Dataset
    plan: BoxPlan
    image_ids: list[int]
    """The new id of each image of `dataset`."""
    category_ids: list[int]
    """The new id of each category of `dataset`."""
    loader: Loader
    log: ChangeLog

    def __post_init__(self) -> None:
        self._malformed_mask = self.dataset.annotations.get_flag_mask(*_MALFORMED_MASK_FLAGS)

    def _find_candidates(self, renumbered_mask: Array) -> Array:
        """Return a mask (N,) of the annotations that may change. For most files it is empty."""
        dataset, annotations = self.dataset, self.dataset.annotations
        old_category_ids = (category.id for category in dataset.categories)
        image_changed = list(map(ne, dataset.images.ids, self.image_ids))
        category_changed = list(map(ne, old_category_ids, self.category_ids))
        # If a list's ids are strings, the references are too, and match them without a flag.
        file_flags = dataset.source_infos[0].flag_counts
        has_retyped_ids = any(flag.key in ("images.id", "categories.id") for flag in file_flags)
        coco_flags = (flag for flag in annotations.flags if isinstance(flag, CocoFlag))
        areas = annotations.stated_areas
        assert areas is not None  # The dataset was read from COCO.
        return np.logical_or.reduce(
            [
                renumbered_mask | has_retyped_ids,
                np.take(image_changed, annotations.image_indices),
                np.take(category_changed, annotations.category_indices),
                ~((areas > 0) & np.isfinite(areas)),
                annotations.ignore_mask,
                self._malformed_mask,
                ~self.plan.kept_mask,
                annotations.get_flag_mask(*(f for f in coco_flags if f.key in _SCALAR_KEYS)),
                *self.plan.repair_masks.values(),
            ]
        )

    def _repair_box(self, entry: CocoEntry, index: int) -> list[BoxRepair]:
        """Write the planned box, and return the repairs that produced it."""
        repairs = [repair for repair, mask in self.plan.repair_masks.items() if mask[index]]
        box = self.plan.xywh[:, index].tolist()
        # JSON has no NaN, so a preserved non-finite box stays as it is written.
        if not repairs or not all(map(math.isfinite, box)):
            return []
        # Detectron2 truncates integer boxes, so the number type is significant.
        old_box = entry["bbox"]
        had_integers = isinstance(old_box, list) and set(map(type, old_box)) == {int}
        if had_integers and all(value.is_integer() for value in box):
            box = list(map(int, box))
        entry.set_value("bbox", box, ", then ".join(repair.value for repair in repairs))
        return repairs

    def _repair_mask(self, entry: CocoEntry, index: int) -> None:
        segmentation, is_complete = recover_mask(entry["segmentation"])
        is_optional = self.loader.masks == "none" or self.dataset.annotations.crowd_mask[index]
        if segmentation:
            reason = "mask written in COCO's form" if is_complete else "unusable polygon removed"
            if repr(segmentation) != repr(entry["segmentation"]):
                entry.set_value("segmentation", segmentation, reason)
        elif self.loader.require_polygon and is_optional:
            reason = "unusable mask removed, so that the data loader keeps the box"
            entry.set_value("segmentation", [], reason)

    def _repair_area(self, entry: CocoEntry, index: int, box_resized: bool) -> None:
        raw_area, segmentation = entry["area"], entry["segmentation"]
        is_wrapped = isinstance(raw_area, list) and len(raw_area) == 1
        stated_area = parse_float(raw_area[0] if is_wrapped else raw_area)
        is_outdated = box_resized and not compute_mask_area(segmentation)
        if 0 < stated_area < math.inf and not is_outdated:
            if not isinstance(raw_area, int | float):
                entry.set_value("area", stated_area, "area written as a number")
            return
        width, height = self.plan.xywh[2:, index].tolist()
        area = compute_mask_area(segmentation) or abs(width * height)
        if math.isfinite(area) and (area := round(area, AREA_DIGITS) or area) != raw_area:
            entry.set_value("area", area, "area computed")

    def _repair_flags(self, entry: CocoEntry, index: int) -> None:
        for key in ("iscrowd", "ignore"):
            is_required = key == "iscrowd" or key in entry.values
            if is_required and not isinstance(entry[key], int | float):
                entry.set_value(key, int(parse_boolean(entry[key])), f"{key} written as 0 or 1")
        if self.dataset.annotations.ignore_mask[index] and self.loader.ignore == "raise":
            entry.set_value("ignore", 0, "ignore cleared, because the data loader raises on it")
            entry.set_integer("iscrowd", 1, "iscrowd set instead of ignore")

    def _repair_references(self, entry: CocoEntry, index: int) -> None:
        """Write the new image and category ids. A reference that has no target is unchanged."""
        annotations = self.dataset.annotations
        image_index, category_index = (
            annotations.image_indices[index],
            annotations.category_indices[index],
        )
        if image_index >= 0:
            reason = "image_id written as in its list"
            entry.set_integer("image_id", self.image_ids[image_index], reason)
        if self.dataset.categories[category_index].id is not None:
            reason = "category_id written as in its list"
            entry.set_integer("category_id", self.category_ids[category_index], reason)

    def _repair_entry(self, entry: CocoEntry, index: int, new_id: int) -> None:
        repair_id(entry, new_id)
        self._repair_references(entry, index)
        box_repairs = self._repair_box(entry, index)
        if self._malformed_mask[index]:
            self._repair_mask(entry, index)
        self._repair_area(entry, index, any(repair.invalidates_area for repair in box_repairs))
        self._repair_flags(entry, index)

    def repair_entries(
        self, raw_entries: list[Raw], row_locations: list[str] | None
    ) -> Iterator[JsonText]:
        """Yield the kept entries. If given, `row_locations` replace their ids in the log."""
        raw_ids, kept_indices = self.dataset.annotations.ids, np.flatnonzero(self.plan.kept_mask)
        old_ids = [raw_ids[index] for index in kept_indices.tolist()]
        new_ids = assign_integer_ids(old_ids)
        renumbered_mask = np.zeros(len(raw_entries), bool)
        renumbered_mask[kept_indices] = list(map(ne, old_ids, new_ids))
        drop_reasons = {
            index: reason
            for reason, mask in self.plan.drop_masks.items()
            for index in np.flatnonzero(mask).tolist()
        }
        remaining_ids, is_candidate = iter(new_ids), self._find_candidates(renumbered_mask).tolist()
        for index, raw in enumerate(raw_entries):
            new_id = None if index in drop_reasons else next(remaining_ids)
            if not is_candidate[index]:
                yield raw
                continue
            entry = CocoEntry(raw, "annotation", index, self.log)
            if row_locations:
                entry.log_id = row_locations[index]
            if new_id is None:
                entry.log_drop(drop_reasons[index])
            else:
                self._repair_entry(entry, index, new_id)
                yield entry.to_json()
