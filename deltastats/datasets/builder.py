"""Building a Dataset from the output of any reader: image sizes, limits and pixel boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from deltastats.datasets.box_formats import BoxFormat, to_pixel_xywh, undo_rounding
from deltastats.datasets.dataset import (
    Annotations,
    Category,
    Dataset,
    Format,
    Id,
    Images,
    RowError,
    SourceInfo,
)
from deltastats.datasets.flags import FlagMasks
from deltastats.datasets.images import HeaderCache, fill_image_sizes
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

MAX_BOXES_PER_IMAGE = 100_000


@dataclass
class RawDataset:
    """One source as its reader found it. `build_dataset` takes ownership of its arrays.

    A field that has the name of a field of Dataset or Annotations has the same meaning.
    """

    format: Format
    images: Images
    """Sizes are 0 where the labels state none."""
    categories: list[Category]
    ids: list[Any]
    image_indices: Array
    category_indices: Array
    boxes: Array
    """(4, N) coordinates in `box_format`."""
    box_format: BoxFormat
    missing_box_mask: Array | None = None
    integer_mask: Array | None = None
    crowd_mask: Array | None = None
    ignore_mask: Array | None = None
    difficult_mask: Array | None = None
    no_area_mask: Array | None = None
    no_polygon_mask: Array | None = None
    """A mask that is None is False for every annotation."""
    truncated_mask: Array | None = None
    occluded_mask: Array | None = None
    stated_areas: Array | None = None
    source_category_indices: Array | None = None
    pixel_box_mask: Array | None = None
    """(N,) mask of the boxes that are x, y, w, h in pixels regardless of `box_format`."""
    has_rounded_coordinates: bool = False
    """The boxes were drawn in pixels and saved as normalized coordinates with about 6 decimals."""
    flags: FlagMasks = field(default_factory=dict)
    source_info: SourceInfo = field(default_factory=SourceInfo)
    unknown_image_ids: dict[int, Id | None] = field(default_factory=dict)
    row_errors: dict[int, RowError] = field(default_factory=dict)
    polygons: dict[int, Sequence[float]] = field(default_factory=dict)
    keypoints: dict[int, Sequence[float]] = field(default_factory=dict)
    read_paths: list[str] = field(default_factory=list)
    header_cache: HeaderCache = field(default_factory=dict)


def _count_boxes_per_image(raw: RawDataset) -> Array:
    ids = raw.images.ids
    # Bin 0 counts the annotations of unknown images.
    counts = np.bincount(raw.image_indices + 1, minlength=len(ids) + 1)[1:]
    if counts.max() > MAX_BOXES_PER_IMAGE:
        raise InputError(
            f"has {counts.max():,} boxes in image {ids[counts.argmax()]!r}, over the limit "
            f"of {MAX_BOXES_PER_IMAGE:,}; tile the image as you would for training"
        )
    return counts


def _convert_boxes_to_pixels(raw: RawDataset) -> Array:
    xywh = np.ascontiguousarray(raw.boxes)
    selection: Array | slice = slice(None)
    if raw.pixel_box_mask is not None and raw.pixel_box_mask.any():
        selection = np.flatnonzero(~raw.pixel_box_mask)
    image_size = raw.images.sizes.take(raw.image_indices[selection], axis=1)
    xywh[:, selection] = to_pixel_xywh(xywh[:, selection], image_size, raw.box_format)
    if raw.has_rounded_coordinates:
        xywh[:, selection] = undo_rounding(xywh[:, selection], image_size)
    return xywh


def build_dataset(raw: RawDataset, name: str, options: ReadOptions) -> Dataset:
    """Complete the image sizes of `raw` and convert its boxes to x, y, w, h in pixels.

    Args:
        raw: The output of a reader; its arrays are modified.
        name: The display name of the source.
        options: The default image size and the image directory.

    Raises:
        InputError: An annotated image has no size, or the source exceeds a limit.
    """
    annotated_mask = _count_boxes_per_image(raw) > 0
    opened_paths = fill_image_sizes(raw.images, annotated_mask, options, raw.header_cache)
    count = len(raw.ids)
    raw.images.paths = raw.images.paths or [None] * len(raw.images.ids)

    def fill_mask(mask: Array | None) -> Array:
        return np.zeros(count, bool) if mask is None else mask

    annotations = Annotations(
        ids=raw.ids,
        source_indices=np.zeros(count, np.int32),
        image_indices=raw.image_indices,
        category_indices=raw.category_indices,
        xywh=_convert_boxes_to_pixels(raw),
        # Halving or scaling the coordinates leaves fractions.
        integer_mask=fill_mask(raw.integer_mask if raw.box_format in ("xywh", "xyxy") else None),
        missing_box_mask=fill_mask(raw.missing_box_mask),
        crowd_mask=fill_mask(raw.crowd_mask),
        ignore_mask=fill_mask(raw.ignore_mask),
        difficult_mask=fill_mask(raw.difficult_mask),
        no_area_mask=fill_mask(raw.no_area_mask),
        no_polygon_mask=fill_mask(raw.no_polygon_mask),
        truncated_mask=raw.truncated_mask,
        occluded_mask=raw.occluded_mask,
        flags=raw.flags,
        stated_areas=raw.stated_areas,
        source_category_indices=raw.source_category_indices,
    )
    return Dataset(
        source_names=[name],
        options=options,
        formats=[raw.format],
        source_infos=[replace(raw.source_info, box_format=raw.box_format)],
        images=raw.images,
        annotations=annotations,
        categories=raw.categories,
        unknown_image_ids=raw.unknown_image_ids,
        row_errors=raw.row_errors,
        polygons=raw.polygons,
        keypoints=raw.keypoints,
        read_paths=[*raw.read_paths, *opened_paths],
    )
