"""COCO's `segmentation`: flags for its nonstandard forms, and the box that encloses it.

Segmentations are most of a COCO file's bytes, so only the nonstandard ones are decoded.
"""

import re
from typing import Annotated, Any

import msgspec
import numpy as np

from deltastats.datasets.flags import (
    CocoFlag,
    CocoForm,
    FlagMasks,
    build_flag_masks,
    make_coco_flags,
    merge_flag_masks,
)
from deltastats.datasets.formats.coco.schema import NUMBER_TYPES, parse_float
from deltastats.datasets.json_file import decode_untyped
from deltastats.utils.ragged import Array, counts_to_offsets

RLE_FLAGS = make_coco_flags("segmentation", "rle", "packed-rle")
_MIN_POLYGON_LENGTH = 6
"""Three points. Detectron2 and MMDetection skip shorter polygons."""
_NESTED_NUMBER_LIST: Any = re.compile(rb"\[\s*\[\s*[-\d]")

_MaskSide = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]


class _Rle(msgspec.Struct):
    size: tuple[_MaskSide, _MaskSide]
    counts: str | list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


_DECODER = msgspec.json.Decoder(list[list[float] | float] | _Rle, strict=False)


def _has_valid_length(polygon: Any) -> bool:
    return len(polygon) >= _MIN_POLYGON_LENGTH and len(polygon) % 2 == 0


def _classify_polygons(polygons: list[Any]) -> CocoForm | None:
    if not all(isinstance(polygon, list) for polygon in polygons):
        return "flat"
    valid_polygons = list(filter(_has_valid_length, polygons))
    if not valid_polygons or all(isinstance(polygon[0], list) for polygon in valid_polygons):
        return "short"
    if not all(set(map(type, polygon)) <= NUMBER_TYPES for polygon in valid_polygons):
        return "text-numbers"
    return None if _has_valid_length(polygons[0]) else "short-first"


def _classify_rle(rle: dict[str, Any]) -> CocoForm:
    if not isinstance(rle.get("counts"), list | str) or not isinstance(rle.get("size"), list):
        return "broken-rle"
    return "rle" if isinstance(rle["counts"], list) else "packed-rle"


def _parse_rle_size(size: list[Any]) -> list[float]:
    """Return (width, height) from the `size` of an RLE mask, or NaN unless it is two numbers."""
    is_valid = len(size) == 2 and set(map(type, size)) <= NUMBER_TYPES
    return list(map(parse_float, reversed(size))) if is_valid else [np.nan] * 2


def _classify_segmentation(value: Any) -> CocoForm | None:
    """Return the form of the decoded segmentation `value`, or None for standard polygons."""
    if not value:
        return "empty"
    if isinstance(value, list):
        return _classify_polygons(value)
    if isinstance(value, dict):
        return _classify_rle(value)
    return "text" if isinstance(value, str) else "number"


def _find_non_numeric_indices(content: bytes, offsets: Array) -> list[int]:
    """Return the indices of the values in `content` that contain a string or a null."""
    indices = []
    for first_byte in (b'"', b"n"):
        end = 0
        while (offset := content.find(first_byte, end)) >= 0:
            indices.append(int(offsets.searchsorted(offset, "right")) - 1)
            end = int(offsets[indices[-1] + 1])
    return indices


def _detect_standard_polygons(raws: list[msgspec.Raw], content: bytes, offsets: Array) -> Array:
    """Return the mask of the values that are lists of polygons, the first with a valid length.

    Only punctuation is inspected. The mask has false negatives but no false positives.

    Args:
        raws: The JSON text of N values.
        content: The concatenation of `raws`.
        offsets: (N + 1,) offsets of the values in `content`.
    """
    characters, standard_mask = np.frombuffer(content, np.uint8), np.zeros(len(raws), bool)
    bracket_offsets = np.flatnonzero(characters == ord("]"))
    first_bracket_indices = bracket_offsets.searchsorted(offsets)
    bracket_counts = np.diff(first_bracket_indices)
    nested_indices = np.flatnonzero(bracket_counts >= 2)
    if not len(nested_indices):
        return standard_mask
    first_polygon_spans = np.stack(
        [offsets[nested_indices], bracket_offsets[first_bracket_indices[nested_indices]]], axis=1
    )
    # Summing in uint8 is several times faster. A count that wraps at 256 only causes a decoding.
    commas = (characters == ord(",")).view(np.uint8)
    comma_counts = np.add.reduceat(commas, first_polygon_spans.ravel(), dtype=np.uint8)[::2]
    standard_mask[nested_indices] = (comma_counts >= _MIN_POLYGON_LENGTH - 1) & (
        comma_counts % 2 == 1
    )
    multipart_indices = np.flatnonzero(standard_mask & (bracket_counts > 2))
    standard_mask[multipart_indices] = [
        bool(_NESTED_NUMBER_LIST.match(raws[index])) for index in multipart_indices.tolist()
    ]
    standard_mask[_find_non_numeric_indices(content, offsets)] = False
    return standard_mask


def flag_segmentations(raws: list[msgspec.Raw]) -> tuple[FlagMasks, Array]:
    """Flag each of the segmentations `raws` that is not standard polygons.

    Returns:
        The flags, and the stated width and height (2, RLE masks) of those with one of `RLE_FLAGS`.
    """
    lengths = np.fromiter(map(len, raws), np.intp, len(raws))
    absent_mask = lengths == 0
    if absent_mask.all():
        return {CocoFlag("segmentation", "absent"): absent_mask}, np.empty((2, 0))
    content, offsets = b"".join(raws), counts_to_offsets(lengths)
    first_bytes = np.frombuffer(content, np.uint8).take(offsets[:-1], mode="clip")
    empty_list_mask = (first_bytes == ord("[")) & (lengths == len("[]"))
    empty_mask = ~absent_mask & ((first_bytes == ord("n")) | empty_list_mask)
    classified_mask = absent_mask | empty_mask
    if not classified_mask.all():
        classified_mask |= _detect_standard_polygons(raws, content, offsets)
    occurrences, rle_sizes = [], []
    for index in np.flatnonzero(~classified_mask).tolist():
        if form := _classify_segmentation(value := decode_untyped(raws[index])):
            occurrences.append((index, flag := CocoFlag("segmentation", form)))
            if flag in RLE_FLAGS:
                rle_sizes.append(_parse_rle_size(value["size"]))
    flags = build_flag_masks(len(raws), occurrences)
    for flag, mask in (
        (CocoFlag("segmentation", "absent"), absent_mask),
        (CocoFlag("segmentation", "empty"), empty_mask),
    ):
        if mask.any():
            flags[flag] = mask | flags.get(flag, False)
    return flags, np.reshape(rle_sizes, (-1, 2)).T


def flag_rle_sizes(flags: FlagMasks, rle_sizes: Array, image_indices: Array, sizes: Array) -> None:
    """Replace the flag of each RLE mask whose size is not its image's with "rle-size".

    Args:
        flags: The masks (N,) from `flag_segmentations`, which are modified.
        rle_sizes: (2, RLE masks) from `flag_segmentations`.
        image_indices: (N,) indices into `sizes`, or -1.
        sizes: (2, images) stated widths and heights.
    """
    rle_mask = merge_flag_masks(flags, RLE_FLAGS, len(image_indices))
    image_sizes = sizes[:, image_indices[rle_mask]]
    mismatch_mask = np.zeros_like(rle_mask)
    mismatch_mask[rle_mask] = image_sizes.all(axis=0) & (rle_sizes != image_sizes).any(axis=0)
    if mismatch_mask.any():
        flags[CocoFlag("segmentation", "rle-size")] = mismatch_mask
        for flag in RLE_FLAGS:
            if flag in flags and (mask := flags.pop(flag) & ~mismatch_mask).any():
                flags[flag] = mask


def _decode_segmentation(raw: msgspec.Raw) -> list[list[float]] | _Rle:
    """Return polygons or an RLE mask; an empty list for any other value."""
    try:
        value = _DECODER.decode(raw)
    except ValueError:
        return []
    if isinstance(value, _Rle):
        return value
    # Some exporters write one polygon without the outer list.
    flat_polygon = [item for item in value if not isinstance(item, list)]
    return [flat_polygon] if flat_polygon else [item for item in value if isinstance(item, list)]


def _compute_rle_box(rle: _Rle) -> list[float] | None:
    from pycocotools import mask

    encoded = {"size": list(rle.size), "counts": rle.counts}
    if isinstance(rle.counts, list):
        encoded = mask.frPyObjects(encoded, *rle.size)
    elif not re.fullmatch("[0-o]*[0-O]", rle.counts):
        # pycocotools reads past the end of a string that stops inside a number.
        return None
    return mask.toBbox(encoded).tolist()


def compute_enclosing_box(raw: msgspec.Raw) -> list[float] | None:
    """Return the x, y, w, h that enclose the segmentation `raw`, or None if it has no points."""
    segmentation = _decode_segmentation(raw)
    if isinstance(segmentation, _Rle):
        return _compute_rle_box(segmentation)
    xs = [x for polygon in segmentation for x in polygon[0:-1:2]]
    ys = [y for polygon in segmentation for y in polygon[1::2]]
    if not xs:
        return None
    if not np.isfinite(xs + ys).all():
        return [np.nan] * 4
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
