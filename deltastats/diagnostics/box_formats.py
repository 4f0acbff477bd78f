"""Findings for boxes that were written in another format than the one they were read in."""

from collections.abc import Iterator

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics import format_evidence as evidence
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.diagnostics.format_evidence import MAX_NORMALIZED_VALUE, SourceBoxes
from deltastats.diagnostics.formatting import format_id_ranges
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.ragged import Array

_CONVERT = "Convert them. If the whole source is affected, read it with --box-format {}."
_WRONG_BOXES = "Training runs without an error, on boxes of the wrong size or position."

CORNER_FORMAT = FindingType(
    "corner-format",
    "error",
    "boxes that look like corners, x1, y1, x2, y2",
    "The last two numbers are read as a width and a height, but were written as a corner.",
    _CONVERT.format("xyxy"),
    "Training runs without an error, on boxes that are too large.",
)
CENTER_FORMAT = FindingType(
    "centre-format",
    "error",
    "boxes that look like centers, cx, cy, w, h",
    "The first two numbers are read as the top-left corner, but were written as the center.",
    _CONVERT.format("cxcywh"),
    _WRONG_BOXES,
)
XYWH_FORMAT = FindingType(
    "xywh-format",
    "error",
    "boxes that look like x, y, w, h",
    "They are read as corners or centers, but were written as the top-left corner and the size.",
    _CONVERT.format("xywh"),
    _WRONG_BOXES,
)
NORMALIZED_BOX = FindingType(
    "normalised-box",
    "error",
    "boxes that look normalized to [0, 1]",
    "Labels in normalized coordinates, as YOLO's are, were merged with labels in pixels.",
    "Multiply them by their image's width and height, and check whether x and y are the center.",
    "Each is a sub-pixel box in the top-left corner, so the object is lost.",
)
SWAPPED_SIZE = FindingType(
    "swapped-size",
    "error",
    "boxes that fit their image only with its width and height swapped",
    "EXIF rotation was applied for labeling, but not when the sizes were read.",
    "Swap those images' width and height, and apply the rotation to the pixels.",
    "Boxes are clipped or dropped, or lie on the wrong pixels.",
    {"detectron2": "Detectron2 raises if the stated size is not the rotated image's."},
)
FINDING_TYPES = (CORNER_FORMAT, CENTER_FORMAT, XYWH_FORMAT, NORMALIZED_BOX, SWAPPED_SIZE)

LAYOUT_BY_CODE = {
    CORNER_FORMAT.code: "xyxy",
    CENTER_FORMAT.code: "cxcywh",
    XYWH_FORMAT.code: "xywh",
}
"""The `--box-format`, without `-norm`, that each format finding indicates."""

_SWAPPED_NORMALIZATION_TEXT = {
    "cause": "The converter divided x by the image's height, and y by its width.",
    "fix": "Export the labels again, dividing x and w by the width, and y and h by the height.",
    "effect": _WRONG_BOXES,
}
_VOC_FIX = "Convert them: VOC's xmin, ymin, xmax and ymax are two corners, in pixels."
_AREA_TOLERANCE = 0.002
"""The relative error of an area whose coordinates are rounded to a tenth of a pixel."""


def _find_corner_areas(dataset: Dataset) -> Array:
    """Return a mask (N,) of the annotations whose `area` is (w - x)(h - y), and not w × h."""
    x, y, w, h = dataset.annotations.xywh
    if (areas := dataset.annotations.stated_areas) is None:
        return np.zeros(len(x), bool)
    with np.errstate(all="ignore"):
        is_corner_area = np.abs((w - x) * (h - y) - areas) < _AREA_TOLERANCE * areas
        return is_corner_area & (w * h > 1.02 * areas)


def _restore_unsorted_boxes(dataset: Dataset) -> Array:
    """Return the boxes (4, N) as they were before a data loader's rule sorted their corners."""
    xywh, reversed_axes = dataset.annotations.xywh, dataset.annotations.reversed_axes
    if reversed_axes is None:
        return xywh
    origins, sides = np.split(xywh, 2)
    with np.errstate(all="ignore"):
        unsorted_xywh = np.concatenate([origins + sides, -sides])
    return np.where(np.tile(reversed_axes, (2, 1)), unsorted_xywh, xywh)


def _test_layouts(
    boxes: SourceBoxes, layout: str, corner_area_mask: Array
) -> Iterator[tuple[FindingType, Array]]:
    """Yield (finding type, image mask) for each alternative to `layout`, most likely first."""
    if layout == "xywh":
        # Corners come first and alone, since `area` and deep overflow identify them decisively.
        if (corner_mask := evidence.detect_corners_read_as_xywh(boxes, corner_area_mask)).any():
            yield CORNER_FORMAT, corner_mask
        else:
            yield CENTER_FORMAT, evidence.detect_centers_read_as_xywh(boxes)
    elif layout == "cxcywh":
        # A top-left corner read as a center moves the box up and left: the mirror image.
        yield XYWH_FORMAT, evidence.detect_centers_read_as_xywh(boxes.mirror())
        yield CORNER_FORMAT, evidence.detect_corners_read_as_centers(boxes)
    else:
        yield XYWH_FORMAT, evidence.detect_sizes_read_as_corners(boxes, centered=False)
        yield CENTER_FORMAT, evidence.detect_sizes_read_as_corners(boxes, centered=True)


def _detect_errors(
    dataset: Dataset, source_index: int, indices: Array, boxes: SourceBoxes, corner_area_mask: Array
) -> Iterator[tuple[FindingType, Array, dict[str, str]]]:
    """Yield (finding type, box mask (B,), replacement wording) for the annotations `indices`."""
    box_format, label_format = (
        dataset.source_infos[source_index].box_format,
        dataset.formats[source_index],
    )
    layout, separator, suffix = box_format.partition("-")
    is_normalized, image_indices = bool(suffix), boxes.image_indices
    if not is_normalized:
        yield NORMALIZED_BOX, evidence.detect_normalized_boxes(boxes)[image_indices], {}
    # The user can confirm YOLO's default format, in case unusual valid boxes fail the tests.
    if label_format == "yolo" and dataset.options.box_format == box_format == "cxcywh-norm":
        return
    if matches := [
        pair for pair in _test_layouts(boxes, layout, corner_area_mask) if pair[1].any()
    ]:
        # Large boxes can fit both alternatives; the one that explains more images comes first.
        matches.sort(key=lambda pair: -pair[1].sum())
        formats = [LAYOUT_BY_CODE[match.code] + separator + suffix for match, _ in matches]
        fix = _CONVERT.format(" or ".join(formats) + (": both fit" if len(formats) > 1 else ""))
        finding_type, image_mask = matches[0]
        yield (
            finding_type,
            image_mask[image_indices],
            {"fix": _VOC_FIX if label_format == "voc" else fix},
        )
        return
    if is_normalized:
        image_mask, text = evidence.detect_swapped_normalization(boxes), _SWAPPED_NORMALIZATION_TEXT
    else:
        verified_mask = np.zeros(len(indices), bool)
        if (displayed_sizes := dataset.images.displayed_sizes) is not None:
            file_sizes = displayed_sizes.take(dataset.annotations.image_indices[indices], axis=1)
            verified_mask = (file_sizes == boxes.image_sizes).all(axis=0)
        image_mask, text = evidence.detect_swapped_sizes(boxes, verified_mask), {}
    yield SWAPPED_SIZE, image_mask[image_indices] & (boxes.overflow_fractions > 0).any(axis=0), text


def diagnose_box_formats(
    dataset: Dataset, recipe: RecipeSpec, past_edge_mask: Array
) -> Iterator[Finding]:
    """Test each source's box format. `past_edge` (N,) masks the boxes that leave their image."""
    annotations, xywh = dataset.annotations, dataset.annotations.xywh
    testable_mask = dataset.valid_mask | dataset.defect_masks["outside-image"]
    suspect_mask = past_edge_mask | (xywh.max(axis=0) <= MAX_NORMALIZED_VALUE)
    is_corner_source = [info.box_format.startswith("xyxy") for info in dataset.source_infos]
    if any(is_corner_source):
        # Reversed corners are the evidence for a width and a height that were read as a corner.
        corner_mask = np.take(is_corner_source, annotations.source_indices)
        xywh = np.where(corner_mask, _restore_unsorted_boxes(dataset), xywh)
        reversed_mask = corner_mask & (xywh[2:] < 0).any(axis=0)
        testable_mask |= reversed_mask & dataset.defect_masks["degenerate-box"]
        suspect_mask |= reversed_mask
    corner_area_mask = _find_corner_areas(dataset)
    # Fewer matches are chance, and a valid file should not pay for the per-image tests.
    if corner_area_mask.mean() >= 0.01:
        suspect_mask |= corner_area_mask
    for source_index in np.unique(
        annotations.source_indices[suspect_mask & testable_mask]
    ).tolist():
        indices = np.flatnonzero(testable_mask & (annotations.source_indices == source_index))
        image_indices, local_indices = np.unique(
            annotations.image_indices[indices], return_inverse=True
        )
        origins, sides = np.split(xywh.take(indices, axis=1), 2)
        boxes = SourceBoxes(
            local_indices, origins, sides, dataset.annotation_image_sizes.take(indices, axis=1)
        )
        with np.errstate(all="ignore"):
            errors = list(
                _detect_errors(dataset, source_index, indices, boxes, corner_area_mask[indices])
            )
        for finding_type, box_mask, text in errors:
            ids = [dataset.images.ids[i] for i in image_indices[boxes.find_images(box_mask)]]
            extent = f"in {len(ids):,} of {len(image_indices):,} images: {format_id_ranges(ids)}"
            fields = {"message": f"{finding_type.message}, {extent}", **text}
            yield from finding_type.report_annotations(
                indices[box_mask], dataset, recipe, None, **fields
            )
