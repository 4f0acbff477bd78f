"""Converting entries of the `annotations` list to arrays, without the file's other lists."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET

from deltastats.datasets.flags import CocoFlag, CocoForm, CocoKey, FlagMasks, build_flag_masks
from deltastats.datasets.formats.coco.schema import (
    NUMBER_TYPES,
    CocoAnnotation,
    CvatAttributes,
    Scalar,
    classify_value,
    parse_boolean,
    parse_float,
    parse_float_array,
    read_scalars,
)
from deltastats.datasets.formats.coco.segmentation import compute_enclosing_box, flag_segmentations
from deltastats.datasets.json_file import decode_untyped
from deltastats.utils.ragged import Array

NULL_ENTRY_FLAG = CocoFlag("annotations", "null-entry")
_BLOCK_SIZE = 4096
"""Maximum annotations per block, which bounds the size of the temporary arrays."""
_BOX_LIST_DECODER = msgspec.json.Decoder(list[tuple[float, float, float, float]])
_FLOAT_SYNTAX: Any = re.compile(rb"[.eE]")
_MISSING_BOX = [np.nan] * 4


@dataclass
class AnnotationBlock:
    """N consecutive annotations. The last axis of each array has length N, unless stated."""

    ids: list[Scalar]
    image_ids: Sequence[Any]
    category_ids: list[Any]
    boxes: Array
    """(4, N) coordinates as written, NaN where the box is missing."""
    areas: Array
    integer_mask: Array
    crowd_mask: Array
    ignore_mask: Array
    flags: FlagMasks
    rle_sizes: Array
    """(2, RLE masks) stated width and height of each segmentation that has one of `RLE_FLAGS`."""
    visible_keypoint_counts: dict[int, int | None]
    """For each annotation with a `keypoints` key; None if it is not a list of numbers."""


def _parse_box(annotation: CocoAnnotation) -> tuple[list[float], CocoForm | None]:
    """Return the four numbers of a `bbox` in any form, and the form unless it is standard."""
    value = decode_untyped(annotation.bbox)
    form: CocoForm | None = None
    if isinstance(value, list) and len(value) == 1:
        value, form = value[0], "nested"
    if isinstance(value, str):
        value = re.findall(r"[^\s,;()\[\]]+", value)
    if isinstance(value, list) and len(value) == 4:
        box = list(map(parse_float, value))
        is_text = "text" in map(classify_value, value) and not any(map(math.isnan, box))
        return box, "text" if is_text else form
    if isinstance(value, list) and len(value) == 5:
        return _MISSING_BOX, "five"
    derived_box = compute_enclosing_box(annotation.segmentation)
    return (derived_box, "derived") if derived_box else (_MISSING_BOX, "missing")


def _decode_standard_boxes(raws: list[Any]) -> list[Any]:
    """Decode all of `raws` in one call, or return [] unless each is a list of four numbers."""
    try:
        return _BOX_LIST_DECODER.decode(b"[%b]" % b",".join(raws))
    except ValueError:
        return []


def _read_boxes(block: list[CocoAnnotation]) -> tuple[Array, Array, FlagMasks]:
    """Return the boxes (4, N) as written, the mask of those written as integers, and flags."""
    raws: list[Any] = [annotation.bbox for annotation in block]
    flags: FlagMasks = {}
    if not (rows := _decode_standard_boxes(raws)):
        parsed = list(map(_parse_box, block))
        rows = [box for box, _ in parsed]
        occurrences = ((i, CocoFlag("bbox", form)) for i, (_, form) in enumerate(parsed) if form)
        flags = build_flag_masks(len(block), occurrences)
    boxes = np.fromiter(chain.from_iterable(rows), np.float64, 4 * len(rows)).reshape(-1, 4).T
    integer_mask = (boxes == np.rint(boxes)).all(axis=0)
    if (derived_mask := flags.get(CocoFlag("bbox", "derived"))) is not None:
        integer_mask &= ~derived_mask
    indices = np.flatnonzero(integer_mask)
    integer_mask[indices] = [not _FLOAT_SYNTAX.search(raws[index]) for index in indices.tolist()]
    return boxes, integer_mask, flags


def _iter_boolean_flags(key: CocoKey, value: Any) -> Iterator[CocoFlag]:
    """Yield the flag for the value of `iscrowd` or `ignore`, if it is not a number."""
    if value is UNSET:
        yield CocoFlag(key, "absent")
    elif type(value) not in NUMBER_TYPES:
        yield CocoFlag(key, "text" if value else "blank")


def _read_optional_keys(
    block: AnnotationBlock, index: int, annotation: CocoAnnotation
) -> Iterator[CocoFlag]:
    """Store `iscrowd`, `ignore` and `keypoints` at `index`, and yield the flags."""
    block.crowd_mask[index] = parse_boolean(annotation.iscrowd)
    block.ignore_mask[index] = parse_boolean(annotation.ignore)
    yield from _iter_boolean_flags("iscrowd", annotation.iscrowd)
    yield from _iter_boolean_flags("ignore", annotation.ignore)
    attributes = annotation.attributes
    # A rotation by 180 degrees leaves a box unchanged.
    if isinstance(attributes, CvatAttributes) and parse_float(attributes.rotation) % 180 > 0:
        yield CocoFlag("attributes", "rotation")
    if annotation.keypoints:
        keypoints = decode_untyped(annotation.keypoints)
        if isinstance(keypoints, list) and set(map(type, keypoints)) <= NUMBER_TYPES:
            block.visible_keypoint_counts[index] = sum(v > 0 for v in keypoints[2::3])
        else:
            block.visible_keypoint_counts[index] = None
            if keypoints:
                yield CocoFlag("keypoints", "text")


def _pack_integers(values: list[Any]) -> Sequence[Any]:
    """Return `values` as an array, in a fifth of the memory, if all are 64-bit integers."""
    with suppress(OverflowError):
        if set(map(type, values)) == {int}:
            return array("q", values)
    return values


def _read_block(entries: list[Any]) -> AnnotationBlock:
    """Convert `entries`. One that is not an object is flagged, and read as an empty annotation."""
    count, flags = len(entries), FlagMasks()
    if set(map(type, entries)) != {CocoAnnotation}:
        flags[NULL_ENTRY_FLAG] = np.array([not isinstance(e, CocoAnnotation) for e in entries])
        entries = [e if isinstance(e, CocoAnnotation) else CocoAnnotation() for e in entries]
    ids, id_flags = read_scalars("id", [a.id for a in entries])
    areas, area_flags = read_scalars("area", [a.area for a in entries])
    boxes, integer_mask, box_flags = _read_boxes(entries)
    segmentation_flags, rle_sizes = flag_segmentations([a.segmentation for a in entries])
    block = AnnotationBlock(
        ids=ids,
        image_ids=_pack_integers([a.image_id for a in entries]),
        category_ids=[a.category_id for a in entries],
        boxes=boxes,
        areas=parse_float_array(areas),
        integer_mask=integer_mask,
        crowd_mask=np.zeros(count, bool),
        ignore_mask=np.zeros(count, bool),
        flags=flags | box_flags | segmentation_flags | id_flags | area_flags,
        rle_sizes=rle_sizes,
        visible_keypoint_counts={},
    )
    occurrences = [
        (index, flag)
        for index, a in enumerate(entries)
        if a.iscrowd != 0 or a.ignore != 0 or a.attributes or a.keypoints
        for flag in _read_optional_keys(block, index, a)
    ]
    block.flags |= build_flag_masks(count, occurrences)
    return block


def read_blocks(entries: list[Any]) -> list[AnnotationBlock]:
    """Convert consecutive `entries` of the `annotations` list, which need not be objects."""
    starts = range(0, len(entries), _BLOCK_SIZE)
    return [_read_block(entries[start : start + _BLOCK_SIZE]) for start in starts]
