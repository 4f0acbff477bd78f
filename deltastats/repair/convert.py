"""Convert VOC, YOLO or CSV labels to a COCO file, which is then repaired like any other."""

import re
from collections import Counter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from deltastats.datasets.box_formats import COORDINATE_DECIMALS
from deltastats.datasets.dataset import Category, Dataset
from deltastats.datasets.formats.voc.loader_shift import apply_voc_shift
from deltastats.diagnostics.box_formats import LAYOUT_BY_CODE, SWAPPED_SIZE
from deltastats.diagnostics.catalog import FINDING_TYPES_BY_CODE
from deltastats.diagnostics.finding import Finding
from deltastats.recipe.loader import Loader
from deltastats.repair.changes import ChangeLog, Edit
from deltastats.repair.masks import AREA_DIGITS, compute_mask_area
from deltastats.repair.options import RepairOptions
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count, format_truncated_list, sanitize_text

_POINT_DIGITS = 2
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")
_VOC_SHIFT_NOTES = {
    "minima": "1 was subtracted from xmin and ymin",
    "all": "The corners were truncated and 1 was subtracted from each",
}


class ConvertedLabels(NamedTuple):
    content: bytes
    """The COCO file."""
    row_locations: list[str]
    """The `file:line` of each of its annotations."""


def reject_misread_boxes(dataset: Dataset, findings: list[Finding]) -> None:
    """Raise InputError if converting the boxes would bake in a wrong box format."""
    is_normalized = dataset.source_infos[0].box_format.endswith("-norm")
    for finding in findings:
        if finding.code in LAYOUT_BY_CODE or (is_normalized and finding.code == SWAPPED_SIZE.code):
            raise InputError(
                f"{dataset.source_names[0]}: {finding.code}: {finding.message}. {finding.cause} "
                f"Nothing was written, because a converted copy would hide that. {finding.fix}"
            )


def _build_images(dataset: Dataset) -> list[dict[str, Any]]:
    images, default_size = dataset.images, dataset.options.image_size or (0, 0)
    # Readers leave a background image without a size.
    sizes = np.where(images.sizes.T > 0, images.sizes.T, default_size).astype(np.int64).tolist()
    for name, path in zip(images.names, images.paths or (), strict=False):
        # The readers escape the undecodable bytes of a name, which then names no file.
        if name and path and "\\x" in name and _UNDECODABLE_BYTE.search(path):
            raise InputError(
                f"{dataset.source_names[0]}: the image name {sanitize_text(name)} is not UTF-8, "
                "which JSON requires; rename the file"
            )
    return [
        {"id": index + 1, "file_name": name, "width": width, "height": height}
        for index, (name, (width, height)) in enumerate(zip(images.names, sizes, strict=True))
    ]


def _shift_voc_boxes(dataset: Dataset, loader: Loader, log: ChangeLog) -> Array:
    """Return the boxes (4, N) as `loader` reads VOC, except that none moves out of its image."""
    original_xywh, shifted = dataset.annotations.xywh, apply_voc_shift(dataset, loader)
    if shifted is dataset:
        return original_xywh
    log.add_note(
        f"{_VOC_SHIFT_NOTES[loader.voc_shift]}, as this data loader does with VOC, but no box was "
        "moved out of its image."
    )
    origins, sides = np.split(shifted.annotations.xywh, 2)
    with np.errstate(all="ignore"):
        excess = np.where((origins < 0) & (original_xywh[:2] >= 0), -origins, 0)
        return np.concatenate([origins + excess, sides - excess]).round(COORDINATE_DECIMALS)


def _build_annotation(
    dataset: Dataset, index: int, box: list[float], loader: Loader
) -> dict[str, Any]:
    """Return the COCO entry of annotation `index`, without its ids."""
    annotations, mask_area = dataset.annotations, 0.0
    entry: dict[str, Any] = {"bbox": box}
    if (polygon := dataset.polygons.get(index)) is not None:
        points = np.reshape(polygon, (-1, 2)) * dataset.annotation_image_sizes[:, index]
        entry["segmentation"] = [points.round(_POINT_DIGITS).ravel().tolist()]
        mask_area = compute_mask_area(entry["segmentation"])
    entry["area"] = round(mask_area or abs(box[2] * box[3]), AREA_DIGITS)
    is_excluded = annotations.difficult_mask[index] and loader.difficult == "drop"
    entry["iscrowd"] = int(annotations.crowd_mask[index] or is_excluded)
    if (keypoints := dataset.keypoints.get(index)) is not None:
        triples = np.nan_to_num(np.reshape(keypoints, (-1, 3)), posinf=0, neginf=0)
        points = (triples[:, :2] * dataset.annotation_image_sizes[:, index]).round(_POINT_DIGITS)
        entry["keypoints"] = [
            value
            for (x, y), visibility in zip(points.tolist(), triples[:, 2].tolist(), strict=True)
            for value in (x, y, int(visibility) if visibility.is_integer() else visibility)
        ]
        entry["num_keypoints"] = int(np.count_nonzero(triples[:, 2]))
    flag_masks = {
        "difficult": annotations.difficult_mask,
        "ignore": annotations.ignore_mask,
        "truncated": annotations.truncated_mask,
        "occluded": annotations.occluded_mask,
    }
    return entry | {key: 1 for key, mask in flag_masks.items() if mask is not None and mask[index]}


def _drop_invalid_rows(dataset: Dataset, options: RepairOptions, log: ChangeLog) -> set[int]:
    """Log and return the indices of the rows that COCO cannot represent.

    Raises:
        InputError: They exceed the limit. A COCO copy cannot preserve them as evidence.
    """
    row_ids = dataset.annotations.ids
    # A class without a name becomes an unlisted category, since all labels may be off by one.
    errors = {i: e for i, e in dataset.row_errors.items() if e.code != "class-beyond-names"}
    for code, count in Counter(error.code for error in errors.values()).most_common(1):
        if options.exceeds_limit(count, len(row_ids)):
            index = next(index for index, error in errors.items() if error.code == code)
            reason = (
                f"{FINDING_TYPES_BY_CODE[code].message} ({sanitize_text(row_ids[index])} "
                f"{errors[index].reason})"
            )
            excess = options.describe_excess(count, len(row_ids), "rows", reason)
            raise InputError(
                f"{dataset.source_names[0]}: nothing was written; it would lose {excess}"
            )
    for index, error in errors.items():
        before = msgspec.json.encode(sanitize_text(error.reason)).decode()
        edit = Edit(sanitize_text(row_ids[index]), None, before, None)
        log.add_edit("dropped", "annotation", FINDING_TYPES_BY_CODE[error.code].message, edit)
    return set(errors)


def _exclude_difficult_rows(dataset: Dataset, loader: Loader, log: ChangeLog) -> set[int]:
    """Log the difficult boxes that `loader` excludes, and return those that must be dropped."""
    difficult_mask = dataset.annotations.difficult_mask & ~dataset.row_error_mask
    indices = np.flatnonzero(difficult_mask).tolist() if loader.difficult == "drop" else []
    for index in indices:
        location = sanitize_text(dataset.annotations.ids[index])
        if loader.crowd == "drop":
            edit = Edit(location, "iscrowd", None, "1")
            log.add_edit("mended", "annotation", "difficult, so excluded with iscrowd", edit)
        else:
            edit = Edit(location, None, '"is difficult"', None)
            log.add_edit("dropped", "annotation", "difficult, which this data loader skips", edit)
    return set() if loader.crowd == "drop" else set(indices)


def convert_to_coco(
    dataset: Dataset,
    categories: list[Category],
    loader: Loader,
    options: RepairOptions,
    log: ChangeLog,
) -> ConvertedLabels:
    """Convert one source. `categories` are the listed categories of all of its splits."""
    annotations, source_info = dataset.annotations, dataset.source_infos[0]
    boxes = _shift_voc_boxes(dataset, loader, log).T.tolist()
    if source_info.image_directory:
        log.add_note(f"File names are relative to {source_info.image_directory}.")
    if fields := [
        f"{name} ({format_count(count, 'row')})"
        for name, count in source_info.unread_fields.items()
    ]:
        log.add_note(f"Not carried into the copy: {format_truncated_list(fields, 20)}.")
    dropped_indices = _drop_invalid_rows(dataset, options, log)
    dropped_indices |= _exclude_difficult_rows(dataset, loader, log)
    kept_indices = [index for index in range(len(boxes)) if index not in dropped_indices]
    if not kept_indices:
        raise InputError(
            f"{dataset.source_names[0]}: every box would be dropped; `deltastats check` lists the "
            "causes"
        )
    # YOLO's names can repeat, but its ids are the same in every split.
    id_by_name = {} if dataset.formats == ["yolo"] else {c.name: c.id for c in categories}
    category_ids = [id_by_name.get(category.name, category.id) for category in dataset.categories]
    image_indices, category_indices = (
        annotations.image_indices.tolist(),
        annotations.category_indices.tolist(),
    )
    coco = {
        "info": {},  # pycocotools' loadRes requires this key.
        "images": _build_images(dataset),
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_indices[index] + 1,
                "category_id": category_ids[category_indices[index]],
                **_build_annotation(dataset, index, boxes[index], loader),
            }
            for annotation_id, index in enumerate(kept_indices, start=1)
        ],
        "categories": [{"id": category.id, "name": category.name} for category in categories],
    }
    row_locations = [sanitize_text(annotations.ids[index]) for index in kept_indices]
    return ConvertedLabels(msgspec.json.encode(coco), row_locations)
