"""A dataset as flat arrays that hold every annotation of its sources, valid or not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from deltastats.datasets.accounting import SourceAccounting
from deltastats.datasets.box_formats import BoxFormat
from deltastats.datasets.flags import CocoFlag, Flag, FlagMasks, RowFlag, merge_flag_masks
from deltastats.datasets.options import ReadOptions
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count, sanitize_text

Id = int | str
Format = Literal["coco", "voc", "yolo", "csv"]

# Half of float32's range, so that x + w is finite too.
_MAX_COORDINATE = 1.7e38
# The 64-bit FNV prime, which mixes each coordinate into the hash before the next is added.
_FNV_PRIME = 0x100000001B3


class Category(NamedTuple):
    id: Id | None
    name: str
    is_listed: bool
    """False if annotations use the category but the source's category list lacks it."""


class RowError(NamedTuple):
    """Why a row of VOC, YOLO or CSV labels cannot be used: a finding code and a description."""

    code: str
    reason: str


@dataclass(repr=False)
class Images:
    """The images of a dataset. The last axis of each array has one entry per image."""

    ids: list[Id]
    names: list[str | None]
    sizes: Array
    """(2, images) widths and heights; 0 where the source states none and no box needs one."""
    source_indices: Array
    """(images,) indices into `Dataset.source_names`."""
    flags: FlagMasks = field(default_factory=dict)
    paths: list[str | None] = field(default_factory=list)
    """The path of each image file that the reader found, or None."""
    stored_sizes: Array | None = None
    """(2, images) sizes from the image headers, before EXIF rotation; 0 for an unreadable file.
    None unless --images was given or the reader found image files."""
    displayed_sizes: Array | None = None
    """`stored_sizes` after EXIF rotation."""

    def get_flag_mask(self, *flags: Flag) -> Array:
        """Return the mask of the images that have any of `flags`."""
        return merge_flag_masks(self.flags, flags, len(self.ids))


@dataclass(repr=False)
class Annotations:
    """The annotations of a dataset. The last axis of each array has one entry per annotation."""

    ids: list[int | float | str | None]
    """As written in a COCO file; "file:line" in the other formats."""
    source_indices: Array
    """Indices into `Dataset.source_names`."""
    image_indices: Array
    """Indices into `Images`, or -1 for an unknown image."""
    category_indices: Array
    """Indices into `Dataset.categories`."""
    xywh: Array
    """(4, N) in original pixels; NaN where the box is missing."""
    missing_box_mask: Array
    integer_mask: Array
    """All four numbers of a COCO box are written without a decimal point."""
    crowd_mask: Array
    ignore_mask: Array
    no_area_mask: Array
    """The area field is present and not positive."""
    no_polygon_mask: Array
    """The segmentation has polygons, but none with three or more points."""
    difficult_mask: Array
    """The `difficult` flag of VOC or CSV labels."""
    flags: FlagMasks = field(default_factory=dict)
    stated_areas: Array | None = None
    """COCO's `area`, or NaN where it is not a number. None if no source is COCO."""
    source_category_indices: Array | None = None
    """Index into the source's own `CategoryList.categories`. None if no source is COCO."""
    truncated_mask: Array | None = None
    occluded_mask: Array | None = None
    """The user's own flags in VOC or CSV labels. None if the reader set none."""
    reversed_axes: Array | None = None
    """(2, N) mask of the axes along which the corners were sorted. None if none were."""

    def get_flag_mask(self, *flags: Flag) -> Array:
        """Return the mask of the annotations that have any of `flags`."""
        return merge_flag_masks(self.flags, flags, len(self.ids))


class CategoryList(NamedTuple):
    """The categories of one COCO file, from which data loaders derive their labels."""

    categories: list[Category]
    order: list[int]
    """The file's list as indices into `categories`, duplicates included."""
    names: list[str]
    """The name that each entry of `order` is written with."""


@dataclass
class SourceInfo:
    """Properties of one source (a file or a directory) as a whole."""

    path: Path | None = None
    """The absolute path, or None for standard input and in-memory data."""
    split: str | None = None
    split_names: list[str] = field(default_factory=list)
    """Every split that the source has."""
    label_paths: list[str] = field(default_factory=list)
    """The label files that were read from a directory."""
    accounting: SourceAccounting = field(default_factory=SourceAccounting)
    unread_fields: Counter[str] = field(default_factory=Counter)
    """For each table column or XML tag that is not read, the number of rows with a value in it."""
    ambiguous_polygons: bool = False
    """YOLO rows could be either oriented boxes or four-point polygons."""
    box_format: BoxFormat = "xywh"
    """The box format with which the coordinates were read."""
    image_directory: str = ""
    """The directory to which image names are relative, if the reader found one."""
    stated_box_format: BoxFormat | None = None
    """The box format, if the source itself determines it."""
    has_class_names: bool = True
    has_class_ids: bool = False
    """YOLO labels or a table state the category ids, which the reader otherwise assigns."""
    category_list: CategoryList | None = None
    """None unless the source is COCO."""
    flag_counts: Counter[CocoFlag] = field(default_factory=Counter)
    """Flags on a COCO file, its lists, and the ids and names in `images` and `categories`."""
    file_flags: set[RowFlag] = field(default_factory=set)
    """Flags on a VOC split list, or on a CSV file as a whole."""


@dataclass(repr=False, eq=False)
class Dataset:
    """Ground truth that has been read and can be measured with any recipe."""

    source_names: list[str]
    """The display name of each source (a file, a directory or an in-memory object)."""
    images: Images
    annotations: Annotations
    categories: list[Category]
    unknown_image_ids: dict[int, Id | None]
    """The image id of each annotation whose image is not listed."""
    options: ReadOptions = field(default_factory=ReadOptions)
    """The options with which the sources were read."""
    formats: list[Format] = field(default_factory=lambda: ["coco"])
    """The format of each source. "csv" stands for any table."""
    source_infos: list[SourceInfo] = field(default_factory=lambda: [SourceInfo()])
    """The properties of each source."""
    row_errors: dict[int, RowError] = field(default_factory=dict)
    """Errors by annotation index. An unreadable label file counts as one such annotation."""
    polygons: dict[int, Sequence[float]] = field(default_factory=dict)
    """YOLO's polygons by annotation index: normalized x, y, x, y, …."""
    keypoints: dict[int, Sequence[float]] = field(default_factory=dict)
    """YOLO's keypoints by annotation index: normalized x, y and visibility for each point."""
    read_paths: list[str] = field(default_factory=list)
    """Every label or image file of the sources. No output may replace one."""
    original: "Dataset | None" = None
    """The dataset before a recipe's loader rules changed its boxes, or None if they did not."""

    def __repr__(self) -> str:
        images = format_count(len(self.images.ids), "image")
        annotations = format_count(len(self.annotations.ids), "annotation")
        files = sanitize_text(", ".join(self.source_names), max_length=80)
        return f"<Dataset {files}: {images}, {annotations}, categories: {len(self.categories):,}>"

    def get_format_mask(self, name: Format) -> Array:
        """Return the mask (N,) of the annotations that were read from the format `name`."""
        return np.array([format_name == name for format_name in self.formats]).take(
            self.annotations.source_indices
        )

    @cached_property
    def category_names(self) -> list[str]:
        """A unique name for each category. Duplicate names get their id appended."""
        name_counts = Counter(category.name for category in self.categories)
        return [
            c.name if name_counts[c.name] == 1 else f"{c.name} ({c.id})" for c in self.categories
        ]

    @cached_property
    def annotation_image_sizes(self) -> Array:
        """(2, N) width and height of each annotation's image."""
        return self.images.sizes.take(self.annotations.image_indices, axis=1)

    @cached_property
    def row_error_mask(self) -> Array:
        """(N,) mask of the annotations in `row_errors`."""
        error_mask = np.zeros(len(self.annotations.ids), bool)
        error_mask[list(self.row_errors)] = True
        return error_mask

    @cached_property
    def defect_masks(self) -> dict[str, Array]:
        """Masks (N,) of the annotations that no data loader can use, by finding code.

        An annotation is only in the first mask that applies, and in none if it has a row error.
        """
        boxes = self.annotations.xywh
        masks: dict[str, Any] = {
            "unknown-image": self.annotations.image_indices < 0,
            "missing-box": self.annotations.missing_box_mask,
            "non-finite-box": ~(np.abs(boxes) < _MAX_COORDINATE).all(axis=0),
            "degenerate-box": (boxes[2:] <= 0).any(axis=0),
            "outside-image": (
                (boxes[:2] >= self.annotation_image_sizes) | (boxes[:2] <= -boxes[2:])
            ).any(0),
        }
        reported_mask = self.row_error_mask.copy()
        for code, mask in masks.items():
            masks[code] = mask & ~reported_mask
            reported_mask |= mask
        return masks

    @cached_property
    def valid_mask(self) -> Array:
        """(N,) mask of the annotations with neither a defect nor a row error."""
        return ~np.logical_or.reduce([self.row_error_mask, *self.defect_masks.values()])

    @cached_property
    def box_hashes(self) -> Array:
        """(N,) hash of each valid box, rounded to a hundredth of a pixel."""
        keys = np.zeros(len(self.valid_mask), np.uint64)
        for row in self.annotations.xywh:
            hundredths = np.rint(np.where(self.valid_mask, row, 0).clip(-1e9, 1e9) * 100)
            keys = keys * _FNV_PRIME + hundredths.astype(np.int64).view(np.uint64)
        return mix_hash(keys, 0)

    def broadcast_image_mask(self, image_mask: Array) -> Array:
        """Return the (N,) mask of the annotations whose image is in `image_mask` (I,)."""
        # The appended element is the result for an unknown image, whose index is -1.
        return np.append(image_mask, False)[self.annotations.image_indices]

    def get_annotation_ids(self, indices: Array) -> list[Id]:
        """Return the id of each annotation, or `#` and its index in its source if it has none."""
        ids, file = self.annotations.ids, self.annotations.source_indices
        local_indices = indices - np.searchsorted(file, file.take(indices))
        normalized_ids = [normalize_id(ids[index]) for index in indices.tolist()]
        return [
            f"#{n}" if id_ is None else id_
            for id_, n in zip(normalized_ids, local_indices.tolist(), strict=True)
        ]

    def get_image_ids(self, indices: Array) -> list[Id | None]:
        """Return the image id of each annotation in `indices`, whether or not it is listed."""
        ids, images = self.images.ids, self.annotations.image_indices.take(indices).tolist()
        return [
            ids[image] if image >= 0 else self.unknown_image_ids[index]
            for index, image in zip(indices.tolist(), images, strict=True)
        ]

    def get_image_names(self, indices: Array) -> list[str | None]:
        """Return the image name of each annotation in `indices`; None for an unknown image."""
        images = self.annotations.image_indices.take(indices).tolist()
        return [self.images.names[image] if image >= 0 else None for image in images]


def normalize_id(value: int | float | str | None) -> Id | None:
    """Normalize 7, 7.0, "7" and "7.0" to 7. A zero-padded id such as "007" stays a string."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, bool):
        return int(value)
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    digits = text.strip().removesuffix(".0")
    is_integer = len(digits) < 1000 and digits.isascii() and digits.removeprefix("-").isdigit()
    return int(digits) if is_integer and str(int(digits)) == digits else text


class IdIndex(dict[int | float | str | None, int]):
    """Maps an id to its index in `ids`, or to -1. Lookups normalize the id and ignore padding."""

    def __init__(self, ids: list[Id]) -> None:
        super().__init__(zip(ids, range(len(ids)), strict=True))
        self.ids = ids

    @staticmethod
    def _strip_padding(value: Id | None) -> Id | None:
        return normalize_id(value.lstrip("0") or "0") if isinstance(value, str) and value else value

    @cached_property
    def _indices_by_unpadded_id(self) -> dict[Id | None, int]:
        indices: dict[Id | None, int] = {}
        for index, value in enumerate(self.ids):
            key = self._strip_padding(value)
            indices[key] = -1 if key in indices else index
        return indices

    def __missing__(self, value: int | float | str | None) -> int:
        normalized = normalize_id(value)
        self[value] = (
            self[normalized]
            if normalized in self
            else self._indices_by_unpadded_id.get(self._strip_padding(normalized), -1)
        )
        return self[value]

    def find_indices(self, values: list[int | float | str | None]) -> Array:
        """Return the index of each of `values`, or -1."""
        return np.fromiter(map(self.__getitem__, values), np.intp, len(values))
