"""Repairs to the `images` list."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec
import numpy as np
from msgspec import Raw

from deltastats.datasets.dataset import Dataset, Id, normalize_id
from deltastats.datasets.flags import CocoFlag, ImageFileFlag
from deltastats.datasets.formats.file_index import remove_image_suffix
from deltastats.diagnostics.loaders.profiles import get_loader_profile
from deltastats.recipe.model import RecipeSpec
from deltastats.repair.changes import ChangeLog
from deltastats.repair.coco_document import CocoEntry, JsonText, iter_unique_entries
from deltastats.repair.ids import assign_integer_ids, repair_id
from deltastats.repair.options import RepairOptions
from deltastats.transforms.loader_filters import find_images_with_annotations
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count, format_truncated_list


@dataclass
class ImagePlan:
    """The outcome for each of the I images of a dataset. All masks have shape (I,)."""

    new_ids: list[int]
    sizes: Array
    """(2, I) repaired widths and heights in pixels."""
    drop_masks: dict[str, Array]
    """By reason; the first reason that applies is reported."""
    wrong_size_mask: Array
    """Images whose stated size is wrong and was not corrected."""


def _find_fitting_images(dataset: Dataset, sizes: Array) -> Array:
    """Return a mask (I,) of the images whose boxes exceed `sizes` (2, I) by at most 1 pixel."""
    xywh, image_indices = dataset.annotations.xywh, dataset.annotations.image_indices
    with np.errstate(all="ignore"):
        overflow_mask = (xywh[:2] + xywh[2:] > sizes.take(image_indices, axis=1) + 1).any(axis=0)
    return ~find_images_with_annotations(
        dataset, overflow_mask & (dataset.valid_mask | dataset.defect_masks["outside-image"])
    )


def _select_sizes_to_correct(
    dataset: Dataset,
    displayed_sizes: Array,
    wrong_size_mask: Array,
    options: RepairOptions,
    log: ChangeLog,
) -> Array:
    """Return the images of `wrong_size_mask` (I,) whose boxes refer to the file's displayed size.

    Annotators see an image after EXIF rotation, so the stored size is not a candidate.
    """
    images = dataset.images
    candidate_mask = wrong_size_mask & (displayed_sizes != images.sizes).any(axis=0)
    candidate_mask &= _find_fitting_images(dataset, displayed_sizes)
    if options.correct_sizes:
        return candidate_mask
    ambiguous_mask = candidate_mask & find_images_with_annotations(dataset, dataset.valid_mask)
    ambiguous_mask &= _find_fitting_images(dataset, images.sizes)
    if names := [str(images.names[index]) for index in np.flatnonzero(ambiguous_mask).tolist()]:
        log.add_note(
            f"The stated size of {format_count(len(names), 'image')} is wrong, but the boxes fit "
            f"both sizes: {format_truncated_list(names)}. If they were drawn on the current files, "
            "pass --correct-sizes."
        )
    return candidate_mask & ~ambiguous_mask


def _limit_image_drops(
    dataset: Dataset, drop_masks: dict[str, Array], options: RepairOptions, log: ChangeLog
) -> Iterator[tuple[str, Array]]:
    """Yield the items of `drop_masks` that stay within the limit, in images and in annotations."""
    for reason, image_mask in drop_masks.items():
        annotation_mask = dataset.broadcast_image_mask(image_mask)
        for mask, unit, cause in (
            (image_mask, "images", reason),
            (annotation_mask, "annotations", f"their images have {reason}"),
        ):
            if options.exceeds_limit(count := int(mask.sum()), len(mask)):
                log.add_note(f"Left {options.describe_excess(count, len(mask), unit, cause)}")
                break
        else:
            yield reason, image_mask


def plan_images(
    dataset: Dataset, recipe: RecipeSpec, options: RepairOptions, log: ChangeLog
) -> ImagePlan:
    images = dataset.images
    sizes, wrong_size_mask, drop_masks = images.sizes, np.zeros(len(images.ids), bool), {}
    stored_sizes, displayed_sizes = images.stored_sizes, images.displayed_sizes
    if stored_sizes is not None and displayed_sizes is not None:
        loaded_sizes = displayed_sizes if get_loader_profile(recipe).applies_exif else stored_sizes
        is_known = (loaded_sizes[0] > 0) & (sizes[0] > 0)
        wrong_size_mask = is_known & (loaded_sizes != sizes).any(axis=0)
        corrected_mask = _select_sizes_to_correct(
            dataset, displayed_sizes, wrong_size_mask, options, log
        )
        sizes = np.where(corrected_mask | (sizes[0] == 0), displayed_sizes, sizes)
        wrong_size_mask &= ~corrected_mask
        # If no image is readable, --images is more likely wrong than the annotations.
        if displayed_sizes.any():
            file_masks = {
                "no file in --images": images.get_flag_mask(ImageFileFlag.MISSING),
                "an unreadable file": images.get_flag_mask(ImageFileFlag.UNREADABLE),
            }
            drop_masks = dict(_limit_image_drops(dataset, file_masks, options, log))
    if default_size := dataset.options.image_size:
        sizes = np.where(sizes[0] == 0, np.array(default_size)[:, None], sizes)
    drop_masks["no size and no boxes"] = sizes[0] == 0
    # Unlisted references take part, so that no new id coincides with one of them.
    new_ids = assign_integer_ids([*images.ids, *set(dataset.unknown_image_ids.values())])
    return ImagePlan(new_ids[: len(images.ids)], sizes, drop_masks, wrong_size_mask)


def _find_file_name(entry: CocoEntry) -> str | None:
    """Return the only image name under another key, such as `im_name` or the end of `coco_url`."""
    values = [entry[key] for key in entry.values if key != "flickr_url"]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    paths = {item for item in items if isinstance(item, str) and remove_image_suffix(item) != item}
    names = {PurePosixPath(path).name if "://" in path else path for path in paths}
    return names.pop() if len(names) == 1 else None


def _repair_file_name(entry: CocoEntry) -> None:
    file_name = entry["file_name"]
    if isinstance(file_name, int | float):
        entry.set_value("file_name", str(file_name), "file_name written as a string")
    elif not isinstance(file_name, str) and (file_name := _find_file_name(entry)):
        entry.set_value("file_name", file_name, "file_name taken from another key")


def _update_category_lists(entry: CocoEntry, category_id_map: dict[Id | None, int]) -> None:
    """Apply the new category ids to LVIS's per-image lists, such as `neg_category_ids`."""
    for key in [key for key in entry.values if key.endswith("category_ids")]:
        old_ids = entry[key]
        if isinstance(old_ids, list) and all(isinstance(old, int | str) for old in old_ids):
            new_ids = [category_id_map.get(normalize_id(old), old) for old in old_ids]
            if new_ids != old_ids:
                entry.set_value(key, new_ids, "category list updated to the new ids")


def repair_images(
    raw_entries: list[Raw],
    dataset: Dataset,
    plan: ImagePlan,
    category_id_map: dict[Id | None, int],
    log: ChangeLog,
) -> Iterator[JsonText]:
    """Yield the entries of the repaired list. `category_id_map` maps old ids to new ids."""
    image_ids = dataset.images.ids
    if CocoFlag("images", "absent") in dataset.source_infos[0].flag_counts:
        raw_entries = [Raw(msgspec.json.encode({"id": image_id})) for image_id in image_ids]
    drop_reasons = {
        index: reason
        for reason, mask in reversed(plan.drop_masks.items())
        for index in np.flatnonzero(mask).tolist()
    }
    sizes = plan.sizes.T.astype(np.int64).tolist()
    for index, entry in iter_unique_entries(raw_entries, "image", image_ids, "file_name", log):
        if index in drop_reasons:
            entry.log_drop(drop_reasons[index])
            continue
        repair_id(entry, plan.new_ids[index])
        _repair_file_name(entry)
        for key, side in zip(("width", "height"), sizes[index], strict=True):
            entry.set_integer(key, side, f"{key} set")
        _update_category_lists(entry, category_id_map)
        yield entry.to_json()
