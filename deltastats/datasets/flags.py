"""Flags that readers set on annotations, images and sources that deviate from their format.

Flags are stored sparsely: a `FlagMasks` holds a boolean array only for the flags that occur.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from deltastats.utils.ragged import Array

CocoKey = Literal[
    # The file and its top-level lists.
    "file",
    "images",
    "annotations",
    "categories",
    # Keys of the entries of `images` and `categories`. "size" stands for width and height.
    "images.id",
    "images.file_name",
    "images.size",
    "categories.id",
    "categories.name",
    # Keys of an annotation.
    "id",
    "image_id",
    "category_id",
    "bbox",
    "area",
    "iscrowd",
    "ignore",
    "segmentation",
    "keypoints",
    "attributes",
]
CocoForm = Literal[
    # The JSON type or value.
    "absent",
    "null",
    "blank",
    "empty",
    "text",
    "word",
    "number",
    "float",
    "list",
    "zero",
    # Files, lists and ids.
    "encoding",
    "null-entry",
    "mismatch",
    "mixed",
    "repeated",
    # Boxes.
    "missing",
    "nested",
    "derived",
    "five",
    "rotation",
    # Segmentations.
    "flat",
    "short",
    "short-first",
    "text-numbers",
    "rle",
    "packed-rle",
    "rle-size",
    "broken-rle",
    # Keypoints.
    "partial",
    "unseen",
    "few",
]


class CocoFlag(NamedTuple):
    """The value of the COCO key `key` is written in the nonstandard form `form`."""

    key: CocoKey
    form: CocoForm

    def __str__(self) -> str:
        # Findings hash this text, and baselines store the hash.
        return f"{self.key}:{self.form}"


class RowFlag(Enum):
    """A property of VOC, YOLO or CSV labels that a framework's data loader may reject."""

    # One VOC object.
    VOC_NONSTANDARD_SYNTAX = auto()
    VOC_PADDED_NAME = auto()
    VOC_FRACTIONAL_CORNER = auto()
    VOC_MISSING_DIFFICULT = auto()
    VOC_INVALID_DIFFICULT = auto()
    VOC_MISSING_POSE_OR_TRUNCATED = auto()
    # One VOC file, in `Images.flags`.
    VOC_INVALID_SIZE = auto()
    VOC_ZERO_SIZE = auto()
    VOC_MISSING_SIZE = auto()
    VOC_MISSING_FOLDER = auto()
    VOC_NOT_UTF8 = auto()
    VOC_ENCODING_DECLARATION = auto()
    VOC_IMAGE_NOT_STEM_JPG = auto()
    VOC_STALE_FILENAME = auto()
    # A VOC split list or a whole CSV file, in `SourceInfo.file_flags`.
    VOC_LIST_NOT_AN_ID = auto()
    VOC_LIST_BLANK_LINE = auto()
    VOC_LIST_PADDED_ID = auto()
    VOC_LIST_SECOND_COLUMN = auto()
    VOC_LIST_ID_WITH_SPACE = auto()
    CSV_NONSTANDARD_SYNTAX = auto()
    CSV_PADDED_CELL = auto()
    CSV_CLASS_NOT_TEXT = auto()

    ROTATED = auto()
    """A table row has axis-aligned corners and a nonzero angle."""


class ImageFileFlag(Enum):
    """The result of looking for an image's file in the image directory."""

    MISSING = auto()
    UNREADABLE = auto()
    OUTSIDE_DIRECTORY = auto()
    """The name resolves to a path outside the image directory, which is never opened."""
    RELOCATED = auto()
    """The file was found only after removing leading directories from its name."""
    NOT_JPEG = auto()
    """The content is not plain JPEG, whatever the file's suffix."""
    UNCOMMON_FORMAT = auto()
    """The content is not JPEG, PNG, GIF or BMP."""


Flag = CocoFlag | RowFlag | ImageFileFlag
FlagMasks = dict[Flag, Array]
"""A boolean mask for each flag that occurs. An absent flag is False for every entry."""


def make_coco_flags(key: CocoKey, *forms: CocoForm) -> tuple[CocoFlag, ...]:
    """Return the flag of `key` for each of `forms`."""
    return tuple(CocoFlag(key, form) for form in forms)


def build_flag_masks(count: int, occurrences: Iterable[tuple[int, Flag]]) -> FlagMasks:
    """Return masks of length `count` from (index, flag) pairs."""
    masks: FlagMasks = defaultdict(lambda: np.zeros(count, bool))
    for index, flag in occurrences:
        masks[flag][index] = True
    return dict(masks)


def merge_flag_masks(masks: Mapping[Flag, Array], flags: Iterable[Flag], count: int) -> Array:
    """Return the mask (count,) of the entries that have any of `flags`."""
    present = [masks[flag] for flag in flags if flag in masks]
    return reduce(np.logical_or, present) if present else np.zeros(count, bool)
