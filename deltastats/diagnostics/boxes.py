"""Diagnostics of individual boxes: invalid boxes, and valid but suspicious ones."""

from collections.abc import Iterator

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import CocoFlag, RowFlag, make_coco_flags
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.diagnostics.formatting import report_dropped_boxes
from deltastats.recipe.model import RecipeSpec
from deltastats.transforms.resize import compute_resized_sizes
from deltastats.utils.ragged import Array

_ALL_POSITIVE_EFFECT = "makes every anchor of the image positive, with finite targets and no error"
_NON_FINITE_EFFECT = "raises on null or text, silently drops a NaN box, and clips an infinite one."

NON_FINITE_BOX = FindingType(
    "non-finite-box",
    "error",
    "NaN, infinite, null or non-numeric coordinates",
    "The exporter took the bounds of an empty shape, or divided by zero.",
    "Redraw or delete them.",
    "The data loader raises or drops the box; otherwise the loss is NaN.",
    {
        "torchvision": f"torchvision's reference loader {_NON_FINITE_EFFECT}",
        "detectron2": f"Detectron2 {_NON_FINITE_EFFECT}",
        "mmdet": f"MMDetection {_NON_FINITE_EFFECT}",
        "effdet": f"effdet {_NON_FINITE_EFFECT}",
    },
)
MISSING_BOX = FindingType(
    "missing-box",
    "error",
    "no bbox of four numbers, and no segmentation to derive one from",
    "An image-level label, or a shape that was never drawn.",
    "Add a bbox or delete them.",
    "The data loader raises.",
)
ROTATED_BOX = FindingType(
    "rotated-box",
    "error",
    "a bbox of five numbers",
    "The fifth value is an angle, or a score from a model's output.",
    "Write the axis-aligned x, y, width and height only.",
    "The data loader raises; they are excluded here.",
)
DEGENERATE_BOX = FindingType(
    "degenerate-box",
    "error",
    "zero or negative width or height",
    "A click without a drag, or a box with reversed corners.",
    "Redraw or delete them.",
    "The data loader drops it, or its targets are not finite.",
    {
        "torchvision": "torchvision's models raise on it; its reference loader drops it.",
        "detectron2": "Detectron2 silently drops a box with no width or height. It sorts the "
        "corners of a negative one.",
        "mmdet": "MMDetection silently drops it.",
        "effdet": "effdet silently drops it.",
        "tensorflow": "TensorFlow's record writer skips it.",
        "original": "The data loader drops it, or trains on a one-pixel box.",
    },
)
OUTSIDE_IMAGE = FindingType(
    "outside-image",
    "error",
    "wholly outside the image",
    "The image was cropped, resized or rotated after labelling, or its size is wrong.",
    "Correct the image's width and height, or the boxes.",
    "The data loader drops it, or moves it to the image's edge.",
    {
        "torchvision": "torchvision's reference loader drops it; from another loader, a box "
        f"that overlaps no anchor {_ALL_POSITIVE_EFFECT}.",
        "detectron2": "Detectron2 clips it to nothing and silently drops it.",
        "mmdet": "MMDetection silently drops it.",
    },
)
UNKNOWN_IMAGE = FindingType(
    "unknown-image",
    "error",
    "an image_id that is not among the images",
    "Images were removed, or files merged, without their annotations.",
    "List the images or delete the annotations.",
    "The data loader silently drops them.",
)
REVERSED_BOX = FindingType(
    "reversed-box",
    "warning",
    "a negative width or height",
    "The box's corners are reversed.",
    "Write it from its top left corner; `deltastats fix` does so.",
    "This data loader sorts the corners, as do these statistics. Other loaders drop the box.",
)
PAST_EDGE = FindingType(
    "past-edge",
    "warning",
    "more than a pixel past the image's edge",
    "Boxes were drawn around the occluded part of an object, the image size is wrong, or some "
    "boxes are centres or corners.",
    "Clip them, unless that is intended. --images DIR checks the sizes.",
    "The data loader clips them, as do these statistics.",
)
SUB_PIXEL_BOX = FindingType(
    "sub-pixel-box",
    "warning",
    "under a pixel wide or tall after resizing",
    "Accidental clicks, or objects too small for this input size.",
    "Delete them, or train at a larger size or on tiles.",
    "They give the most extreme dw and dh, or none at all.",
)
SPECK_BOX = FindingType(
    "speck-box",
    "warning",
    "two pixels across at most, among far larger boxes",
    "Accidental clicks in the labelling tool.",
    "Inspect them, and delete those that are not objects.",
    "Such a box ties with many anchors, so with forced matches a few of them can dominate σ.",
)
IGNORED_ROTATION = FindingType(
    "ignored-rotation",
    "warning",
    "rotated by attributes.rotation or an angle column",
    "CVAT exports a rotated rectangle as its unrotated box, and the angle beside it.",
    "Replace each bbox with the axis-aligned bounds of the rotated box.",
    "No data loader reads the angle, so the training box does not fit its object.",
)
TRUNCATED_BOX = FindingType(
    "truncated-box",
    "info",
    "integer coordinates, which this data loader truncates after resizing",
    "Detectron2 scales an all-integer bbox in an integer array.",
    "Write 10.0 instead of 10 to keep the fractional part.",
    "Corners move by up to a pixel, in training and here.",
    unit="box",
)

_INVALID_BOX_TYPES = (NON_FINITE_BOX, MISSING_BOX, DEGENERATE_BOX, OUTSIDE_IMAGE, UNKNOWN_IMAGE)
FINDING_TYPES = (
    *_INVALID_BOX_TYPES,
    ROTATED_BOX,
    REVERSED_BOX,
    PAST_EDGE,
    SUB_PIXEL_BOX,
    SPECK_BOX,
    IGNORED_ROTATION,
    TRUNCATED_BOX,
)

_SPECIFIC_FLAGS_BY_CODE = {
    UNKNOWN_IMAGE.code: (
        CocoFlag("annotations", "null-entry"),
        *make_coco_flags("image_id", "absent", "list"),
    ),
    MISSING_BOX.code: (CocoFlag("bbox", "five"),),
}
"""For each code, the flags whose annotations get a more specific finding instead."""
_TINY_BOX_MAX_SIDE = 2
_TINY_BOX_MIN_RATIO = 30
"""Minimum ratio of the median box size to a tiny box's. It exempts datasets of tiny objects."""


def diagnose_invalid_boxes(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    """Yield the errors for boxes that no framework can train on."""
    annotations = dataset.annotations
    for finding_type in _INVALID_BOX_TYPES:
        if not (invalid_mask := dataset.defect_masks[finding_type.code]).any():
            continue
        invalid_mask = invalid_mask & ~annotations.get_flag_mask(
            *_SPECIFIC_FLAGS_BY_CODE.get(finding_type.code, ())
        )
        coco_mask = dataset.get_format_mask("coco")
        yield from report_dropped_boxes(finding_type, invalid_mask & coco_mask, dataset, recipe)
        # The framework-specific effects describe COCO data loaders only.
        yield from report_dropped_boxes(
            finding_type, invalid_mask & ~coco_mask, dataset, recipe, effect=finding_type.effect
        )
    yield from report_dropped_boxes(
        ROTATED_BOX, annotations.get_flag_mask(CocoFlag("bbox", "five")), dataset, recipe
    )


def compute_input_box_sizes(dataset: Dataset, recipe: RecipeSpec) -> Array:
    """Return each box's unclipped width and height at the test-time size, shape (2, N)."""
    image_sizes = np.maximum(dataset.images.sizes, 1)
    _, scale = compute_resized_sizes(
        image_sizes, np.array(recipe.resize.size)[:, None], recipe.resize
    )
    with np.errstate(all="ignore"):
        return dataset.annotations.xywh[2:] * scale.take(dataset.annotations.image_indices, axis=1)


def _get_tiny_box_mask(dataset: Dataset, kept_mask: Array) -> Array:
    long_sides = dataset.annotations.xywh[2:].max(axis=0)
    tiny_mask = kept_mask & (long_sides <= _TINY_BOX_MAX_SIDE)
    return (
        tiny_mask & (long_sides * _TINY_BOX_MIN_RATIO < np.median(long_sides[kept_mask]))
        if tiny_mask.any()
        else tiny_mask
    )


def diagnose_suspicious_boxes(
    dataset: Dataset, recipe: RecipeSpec, kept_mask: Array, past_edge_mask: Array
) -> Iterator[Finding]:
    """Yield the warnings for the training boxes in `kept_mask` (N,)."""
    annotations = dataset.annotations
    axes = annotations.reversed_axes
    reversed_mask = np.zeros_like(kept_mask) if axes is None else axes.any(axis=0)
    for finding_type, mask in (
        (REVERSED_BOX, reversed_mask),
        (SUB_PIXEL_BOX, compute_input_box_sizes(dataset, recipe).min(axis=0) < 1),
        (SPECK_BOX, _get_tiny_box_mask(dataset, kept_mask)),
        (
            IGNORED_ROTATION,
            annotations.get_flag_mask(CocoFlag("attributes", "rotation"), RowFlag.ROTATED),
        ),
    ):
        yield from finding_type.report_annotations(
            np.flatnonzero(mask & kept_mask), dataset, recipe
        )

    effect = PAST_EDGE.effect
    if recipe.resize.clip == "never":
        effect = "This pipeline does not clip: training and these statistics use the full box."
    yield from PAST_EDGE.report_annotations(
        np.flatnonzero(past_edge_mask & kept_mask), dataset, recipe, effect=effect
    )
    # This usually applies to the whole file, so only the count is reported.
    if recipe.resize.arithmetic == "as-written" and (
        integer_count := (annotations.integer_mask & kept_mask).sum()
    ):
        yield TRUNCATED_BOX.create_finding(recipe, int(integer_count))
