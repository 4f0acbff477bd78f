"""Findings about VOC and CSV labels that the framework's data loader or converter rejects.

tests/test_label_verdicts.py checks these rules against the real data loaders, except those of
py-faster-rcnn, Fast R-CNN and Caffe SSD, which follow their source code.
"""

from collections.abc import Iterator
from enum import Flag, auto

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import RowFlag
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.recipe.model import RecipeSpec
from deltastats.transforms.loader_filters import find_images_with_annotations
from deltastats.transforms.resize import compute_padded_sizes, compute_resized_sizes
from deltastats.utils.ragged import Array

VOC_UNLOADABLE = FindingType(
    "voc-unloadable",
    "error",
    "VOC labels that the framework's data loader or converter rejects",
    "",
    "Correct the labels, or train on the COCO file that `deltastats fix` writes.",
    "The data loader raises, or drops or misreads them. They are measured here as intended.",
    {"tensorflow": "create_pascal_tf_record.py raises, or training does on its records."},
)
CSV_UNLOADABLE = FindingType(
    "csv-unloadable",
    "error",
    "CSV labels that the framework's converter rejects",
    "",
    VOC_UNLOADABLE.fix,
    "generate_tfrecord.py raises, or training does on its records.",
)
FINDING_TYPES = (VOC_UNLOADABLE, CSV_UNLOADABLE)

_MAX_NORMALIZED_CORNER = 1.1
"""TensorFlow's Faster R-CNN asserts this limit in `to_absolute_coordinates`."""


class LabelLoader(Flag):
    """The data loaders and converters that read VOC or CSV labels."""

    NONE = 0
    DETECTRON2 = auto()
    MMDET = auto()
    EFFDET = auto()
    TENSORFLOW = auto()
    PY_FASTER_RCNN = auto()
    FAST_RCNN = auto()
    CAFFE_SSD = auto()
    RCNN = PY_FASTER_RCNN | FAST_RCNN
    ALL = DETECTRON2 | MMDET | EFFDET | TENSORFLOW | RCNN | CAFFE_SSD


_L = LabelLoader
_RULES: dict[RowFlag, tuple[str, LabelLoader]] = {
    RowFlag.VOC_INVALID_SIZE: (
        "The width or height in <size> is not an integer.",
        _L.ALL & ~_L.RCNN,
    ),
    RowFlag.VOC_ZERO_SIZE: (
        "The width or height in <size> is 0.",
        _L.ALL & ~_L.RCNN,
    ),
    RowFlag.VOC_MISSING_SIZE: ("There is no <size>.", _L.DETECTRON2 | _L.EFFDET | _L.TENSORFLOW),
    RowFlag.VOC_NONSTANDARD_SYNTAX: (
        "Tags are not in lower case, or a number has a decimal comma.",
        _L.ALL,
    ),
    RowFlag.VOC_PADDED_NAME: ("A <name> has leading or trailing whitespace.", _L.ALL & ~_L.RCNN),
    RowFlag.VOC_FRACTIONAL_CORNER: (
        "A corner is not written as an integer.",
        _L.EFFDET | _L.CAFFE_SSD,
    ),
    RowFlag.VOC_MISSING_DIFFICULT: (
        "An object has no <difficult>.",
        _L.EFFDET | _L.TENSORFLOW | _L.PY_FASTER_RCNN,
    ),
    RowFlag.VOC_INVALID_DIFFICULT: (
        "<difficult> is not an integer.",
        _L.MMDET | _L.EFFDET | _L.TENSORFLOW | _L.PY_FASTER_RCNN,
    ),
    RowFlag.VOC_MISSING_POSE_OR_TRUNCATED: (
        "An object has no <pose>, or no integer in <truncated>.",
        _L.TENSORFLOW,
    ),
    RowFlag.VOC_MISSING_FOLDER: ("There is no <folder> in an <annotation> root.", _L.TENSORFLOW),
    RowFlag.VOC_NOT_UTF8: ("The file is not UTF-8.", _L.DETECTRON2 | _L.TENSORFLOW),
    RowFlag.VOC_ENCODING_DECLARATION: (
        "The XML declaration states an encoding, which lxml rejects in decoded text.",
        _L.TENSORFLOW,
    ),
    RowFlag.VOC_IMAGE_NOT_STEM_JPG: (
        "The data loader opens only the XML file's stem with the suffix .jpg, and the image has "
        "another name.",
        _L.ALL & ~_L.TENSORFLOW & ~_L.CAFFE_SSD,
    ),
    RowFlag.VOC_STALE_FILENAME: ("<filename> is not the name of the image file.", _L.TENSORFLOW),
    RowFlag.VOC_LIST_NOT_AN_ID: (
        "A line of the split list is not the stem of an XML file: it has a suffix, a directory or "
        "a byte-order mark.",
        _L.ALL,
    ),
    RowFlag.VOC_LIST_BLANK_LINE: (
        "The split list has a blank line.",
        _L.ALL & ~_L.DETECTRON2 & ~_L.CAFFE_SSD,
    ),
    RowFlag.VOC_LIST_PADDED_ID: (
        "An id in the split list has leading or trailing whitespace.",
        _L.MMDET | _L.EFFDET,
    ),
    RowFlag.VOC_LIST_SECOND_COLUMN: (
        "The split list has a second column.",
        _L.ALL & ~_L.TENSORFLOW,
    ),
    RowFlag.VOC_LIST_ID_WITH_SPACE: (
        "An id in the split list contains a space.",
        _L.DETECTRON2 | _L.TENSORFLOW | _L.CAFFE_SSD,
    ),
    RowFlag.CSV_NONSTANDARD_SYNTAX: (
        "The file is not comma-separated UTF-8 with one lower-case header on its first line, and "
        "with plain numbers as corners.",
        _L.TENSORFLOW,
    ),
    RowFlag.CSV_PADDED_CELL: (
        "A class or a file name has leading or trailing whitespace.",
        _L.TENSORFLOW,
    ),
    RowFlag.CSV_CLASS_NOT_TEXT: (
        "pandas does not read a class as text: it is empty or a word such as null, or all classes "
        "are numbers.",
        _L.TENSORFLOW,
    ),
}
"""For each flag of the VOC and CSV readers: its cause, and the data loaders that reject it."""


def get_label_loader(recipe: RecipeSpec) -> LabelLoader:
    """Return the data loader of `recipe` for VOC or CSV labels. torchvision has none."""
    if recipe.framework != "original":
        return _L.__members__.get(recipe.framework.upper(), _L.NONE)
    if not recipe.pixel_offset:
        return _L.CAFFE_SSD
    return _L.PY_FASTER_RCNN if recipe.anchors else _L.FAST_RCNN


def _get_corners_as_written(dataset: Dataset) -> tuple[Array, Array]:
    """Return the minima and maxima, each (2, N), before the data loader's shift."""
    minima, sides = np.split((dataset.original or dataset).annotations.xywh, 2)
    with np.errstate(all="ignore"):
        return minima, minima + sides


def _iter_unsigned_overflows(dataset: Dataset) -> Iterator[tuple[str, Array]]:
    """Yield causes and (N,) masks for the R-CNN loaders, which store 0-based corners as uint16."""
    minima, maxima = _get_corners_as_written(dataset)
    yield (
        "xmin or ymin is 0 or less; the data loader subtracts 1, which wraps around in uint16.",
        (minima <= 0).any(axis=0),
    )
    yield (
        "xmax exceeds the width, so the flipped xmin wraps around in uint16.",
        maxima[0] >= dataset.annotation_image_sizes[0] + 1,
    )


def _iter_corners_over_limit(
    dataset: Dataset, recipe: RecipeSpec, candidate_mask: Array
) -> Iterator[tuple[str, Array]]:
    """Yield the cause and (N,) mask of the boxes that fail TensorFlow's range assertion."""
    minima, maxima = _get_corners_as_written(dataset)
    image_sizes, resize = np.maximum(dataset.annotation_image_sizes, 1), recipe.resize
    flip_mask = np.array([[recipe.augment.flip > 0], [recipe.augment.vertical_flip > 0]])
    maxima = np.where(flip_mask, np.maximum(maxima, image_sizes - minima), maxima)
    input_sizes, _ = compute_resized_sizes(image_sizes, np.array(resize.size)[:, None], resize)
    with np.errstate(all="ignore"):
        largest = (
            maxima / image_sizes * input_sizes / compute_padded_sizes(input_sizes, resize)
        ).max(axis=0)
    if (over_mask := candidate_mask & (largest > _MAX_NORMALIZED_CORNER)).any():
        yield (
            "The converter keeps boxes past the image's edge, and Faster R-CNN asserts that no "
            f"normalized corner exceeds {_MAX_NORMALIZED_CORNER}; the largest, flips included, is "
            f"{largest[over_mask].max():.3g}. Clip the boxes.",
            over_mask,
        )


def _iter_rejected_rows(
    dataset: Dataset, recipe: RecipeSpec, causes: dict[RowFlag, str], kept_mask: Array
) -> Iterator[tuple[str, Array]]:
    """Yield each cause, with the (N,) mask of the annotations that it affects."""
    loader, annotations = get_label_loader(recipe), dataset.annotations
    for flag, cause in causes.items():
        image_mask = dataset.broadcast_image_mask(dataset.images.get_flag_mask(flag))
        yield cause, (annotations.get_flag_mask(flag) | image_mask) & ~dataset.row_error_mask
    if loader & _L.RCNN:
        voc_mask = kept_mask & dataset.get_format_mask("voc")
        yield from ((cause, mask & voc_mask) for cause, mask in _iter_unsigned_overflows(dataset))
    if loader is _L.TENSORFLOW and recipe.anchor_stage == "rpn":
        yield from _iter_corners_over_limit(dataset, recipe, kept_mask)


def _diagnose_background_files(
    dataset: Dataset, recipe: RecipeSpec, causes: dict[RowFlag, str]
) -> Iterator[Finding]:
    """Report XML files without objects, which the data loader parses nevertheless."""
    harmless_flags = {RowFlag.VOC_ZERO_SIZE}
    if get_label_loader(recipe) in _L.DETECTRON2 | _L.MMDET and not recipe.loader.keep_empty_images:
        harmless_flags.add(RowFlag.VOC_IMAGE_NOT_STEM_JPG)
    empty_mask = ~find_images_with_annotations(dataset, np.ones(len(dataset.annotations.ids), bool))
    flags = [
        flag
        for flag in causes
        if flag not in harmless_flags and (dataset.images.get_flag_mask(flag) & empty_mask).any()
    ]
    yield from VOC_UNLOADABLE.report_images(
        np.flatnonzero(dataset.images.get_flag_mask(*flags) & empty_mask),
        dataset,
        recipe,
        message=f"{VOC_UNLOADABLE.message}, in files without objects",
        cause=" ".join(map(causes.__getitem__, flags)),
    )


def diagnose_label_formats(
    dataset: Dataset, recipe: RecipeSpec, kept_mask: Array
) -> Iterator[Finding]:
    """Yield the findings for VOC and CSV sources. `kept_mask` (N,) selects the training boxes."""
    types_by_format = {"voc": VOC_UNLOADABLE, "csv": CSV_UNLOADABLE}
    if types_by_format.keys().isdisjoint(dataset.formats):
        return
    loader = get_label_loader(recipe)
    causes = {flag: cause for flag, (cause, loaders) in _RULES.items() if loader & loaders}
    rejected_rows = [
        (cause, mask)
        for cause, mask in _iter_rejected_rows(dataset, recipe, causes, kept_mask)
        if mask.any()
    ]
    for source_index, info in enumerate(dataset.source_infos):
        if not (finding_type := types_by_format.get(dataset.formats[source_index])):
            continue
        source_mask = dataset.annotations.source_indices == source_index
        if masks := {c: m & source_mask for c, m in rejected_rows if (m & source_mask).any()}:
            indices = np.flatnonzero(np.logical_or.reduce(list(masks.values())))
            yield from finding_type.report_annotations(
                indices, dataset, recipe, cause=" ".join(masks)
            )
        if flags := [flag for flag in causes if flag in info.file_flags]:
            yield finding_type.create_finding(
                recipe,
                len(flags),
                [flag.name for flag in flags],
                file=dataset.source_names[source_index],
                cause=" ".join(map(causes.__getitem__, flags)),
            )
    yield from _diagnose_background_files(dataset, recipe, causes)
