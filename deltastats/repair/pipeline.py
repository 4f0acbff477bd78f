"""Run all repairs on a COCO file, in order."""

from dataclasses import replace

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.catalog import FILE_LEVEL_ERROR_CODES
from deltastats.diagnostics.finding import Finding
from deltastats.recipe.model import RecipeSpec
from deltastats.repair.annotations import AnnotationRepairer, drop_annotations_without_mask
from deltastats.repair.boxes import BoxPlan, drop_duplicate_boxes, plan_boxes
from deltastats.repair.categories import repair_categories
from deltastats.repair.changes import ChangeLog
from deltastats.repair.coco_document import CocoDocument
from deltastats.repair.images import plan_images, repair_images
from deltastats.repair.options import RepairOptions
from deltastats.transforms.loader_filters import find_images_with_annotations
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array


def _find_misread_images(dataset: Dataset, findings: list[Finding]) -> Array:
    """Return a mask (I,) of the images whose boxes look like another format or another image's."""
    annotation_mask = np.zeros(len(dataset.annotations.ids), bool)
    for finding in findings:
        if finding.code in FILE_LEVEL_ERROR_CODES:
            annotation_mask[finding.annotation_indices] = True
    return find_images_with_annotations(dataset, annotation_mask)


def _require_kept_annotations(plan: BoxPlan, dataset: Dataset) -> None:
    if not plan.kept_mask.any():
        reason = max(plan.drop_masks, key=lambda reason: plan.drop_masks[reason].sum())
        raise InputError(
            f"{dataset.source_names[0]}: every annotation would be dropped (most common reason: "
            f"{reason}), so nothing was written; `deltastats check` lists the causes"
        )


def repair_document(
    document: CocoDocument,
    dataset: Dataset,
    findings: list[Finding],
    recipe: RecipeSpec,
    options: RepairOptions,
    log: ChangeLog,
    row_locations: list[str] | None = None,
) -> None:
    """Replace the `images`, `annotations` and `categories` of `document` with repaired lists.

    Args:
        document: The COCO file.
        dataset: The same file, as read.
        findings: The data findings of `dataset` under `recipe`.
        recipe: Selects the data loader that must accept the result.
        options: The optional repairs, and the limit on destructive ones.
        log: Receives every edit and note.
        row_locations: The `file:line` of each annotation, if converted from label files.
    """
    raw_annotations, loader = document.get_entries("annotations"), recipe.loader
    image_plan = plan_images(dataset, recipe, options, log)
    suspect_image_mask = image_plan.wrong_size_mask | _find_misread_images(dataset, findings)
    dropped_image_mask = np.logical_or.reduce(list(image_plan.drop_masks.values()))
    dataset = replace(dataset, images=replace(dataset.images, sizes=image_plan.sizes))

    box_plan = plan_boxes(
        dataset,
        raw_annotations,
        dataset.broadcast_image_mask(dropped_image_mask),
        dataset.broadcast_image_mask(suspect_image_mask),
        loader,
        options,
        log,
    )
    if loader.masks != "none":
        drop_annotations_without_mask(box_plan, dataset, raw_annotations, log)
    if options.drop_duplicates:
        drop_duplicate_boxes(box_plan, dataset)
    _require_kept_annotations(box_plan, dataset)

    raw_categories = document.get_entries("categories")
    category_entries, category_ids = repair_categories(
        raw_categories, dataset, box_plan.kept_mask, options.renumber_labels, log
    )
    old_category_ids = (category.id for category in dataset.categories)
    category_id_map = dict(zip(old_category_ids, category_ids, strict=True))
    raw_images = document.get_entries("images")
    document.set_entries(
        "images", repair_images(raw_images, dataset, image_plan, category_id_map, log)
    )
    repairer = AnnotationRepairer(dataset, box_plan, image_plan.new_ids, category_ids, loader, log)
    document.set_entries("annotations", repairer.repair_entries(raw_annotations, row_locations))
    document.set_entries("categories", category_entries)
