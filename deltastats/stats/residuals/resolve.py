"""Resolve detections' images, classes and coordinates, and reject those of other data.

Where a file fits several conventions, the one that agrees best with the labels is used.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np

from deltastats.datasets.box_formats import BoxFormat, convert_box_format, is_normalized
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.detections.keys import (
    format_split_hint,
    list_class_mappings,
    list_image_mappings,
)
from deltastats.datasets.detections.raw import RawDetections
from deltastats.geometry.greedy_matching import match_greedily
from deltastats.stats.residuals import agreement
from deltastats.stats.residuals.box_errors import FittedTransform
from deltastats.stats.residuals.boxes import (
    BoxSet,
    convert_to_corners,
    convert_to_xywh,
    get_usable_mask,
)
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_truncated_list, sanitize_text

_UNKNOWN_SIDE = 1
_OTHER_LABEL_FORMATS: tuple[BoxFormat, ...] = ("xyxy", "cxcywh")
_MIN_FORMAT_GAIN = 0.2
_FORMAT_TOLERANCE = 0.02
"""A box format is preferred to a fitted transform whose mean IoU is at most this much higher."""
_CHANCE_Z_SCORE = 3
_MIN_CONFUSED_COUNT, _MIN_CONFUSED_FRACTION, _CONFUSION_RATIO = 5, 0.1, 5


@dataclass(frozen=True)
class ResolvedDetections:
    """The usable detections, and how their source was interpreted."""

    boxes: BoxSet
    alignment: FittedTransform | None
    """A transform that must be undone before matching."""
    image_key: str
    class_key: str


class _Interpretation(NamedTuple):
    image_key: str
    boxes: BoxSet
    """All detections, with their class key's index as the category. An unusable one scores -1."""
    sample: agreement.PairSample
    alignment: FittedTransform | None
    aligned_corners: Array
    """(4, S) corners of the sample after `alignment` is undone."""
    ious: Array


def get_image_sizes(dataset: Dataset) -> Array:
    """Return (2, images) sizes. An image without labels may state none: it gets _UNKNOWN_SIDE."""
    sizes = dataset.images.sizes
    for fallback in (
        dataset.images.displayed_sizes,
        np.reshape(dataset.options.image_size or (_UNKNOWN_SIDE,) * 2, (2, 1)),
    ):
        sizes = sizes if fallback is None else np.where(sizes > 0, sizes, fallback)
    return sizes.astype(np.float64)


def _convert_coordinates(coordinates: Array, sizes: Array, box_format: BoxFormat) -> Array:
    return convert_to_corners(convert_box_format(coordinates, sizes, box_format))


def _list_box_formats(raw: RawDetections) -> list[BoxFormat]:
    """Return the formats that have the unit of `raw`. Raises InputError if its own has not."""
    has_fractions = is_normalized(raw.coordinates[:, :1000])
    formats = [name for name in get_args(BoxFormat) if name.endswith("-norm") == has_fractions]
    if raw.box_format not in formats:
        unit = "normalized coordinates" if has_fractions else "coordinates in pixels"
        raise InputError(
            f"has {unit}, expected {raw.box_format}; pass --detection-format with one of "
            f"{', '.join(formats)}"
        )
    return formats


def _interpret(
    raw: RawDetections, image_key: str, image_mapping: Array, labels: BoxSet, image_sizes: Array
) -> _Interpretation:
    image_indices = image_mapping.take(raw.images.indices)
    sizes = image_sizes.take(image_indices, axis=1)
    if raw.box_format.endswith("-norm") and (sizes == _UNKNOWN_SIDE).all(axis=0).any():
        key = raw.images.keys[raw.images.indices[sizes.sum(axis=0).argmin()]]
        raise InputError(
            f"has normalized boxes in image {key!r}, whose size the ground truth does not state; "
            "pass --images DIR or --image-size WxH"
        )
    corners = _convert_coordinates(raw.coordinates, sizes, raw.box_format)
    usable_mask = get_usable_mask(corners) & (raw.scores >= 0)
    scores = np.where(usable_mask, raw.scores, -1)
    if usable_mask.mean() < 0.5:
        raise InputError(
            f"{(~usable_mask).sum():,} of its {len(scores):,} detections have no score, or no "
            f"finite, positive size when read as {raw.box_format}; check --detection-format"
        )
    boxes = BoxSet(corners, image_indices, raw.classes.indices, scores, np.arange(len(scores)))
    sample = agreement.draw_sample(scores, image_indices, labels, image_sizes)
    sampled_corners = corners.take(sample.detection_indices, axis=1)
    if alignment := agreement.find_alignment(sample, sampled_corners):
        sampled_corners = alignment.undo(sampled_corners, sample.image_sizes)
    ious = sample.compute_best_ious(sampled_corners)
    return _Interpretation(image_key, boxes, sample, alignment, sampled_corners, ious)


def _is_better_format(iou: float, given_iou: float, best: _Interpretation) -> bool:
    return iou >= max(given_iou + _MIN_FORMAT_GAIN, best.ious.mean() - _FORMAT_TOLERANCE)


def _require_box_format(
    raw: RawDetections, formats: list[BoxFormat], best: _Interpretation
) -> None:
    sample = best.sample
    coordinates = raw.coordinates.take(sample.detection_indices, axis=1)
    ious = {
        (name, is_swapped): sample.compute_best_ious(
            _convert_coordinates(values, sample.image_sizes, name)
        ).mean()
        for is_swapped, values in ((False, coordinates), (True, coordinates[[1, 0, 3, 2]]))
        for name in formats
    }
    (name, is_swapped), iou = max(ious.items(), key=lambda item: item[1])
    given_iou = ious[raw.box_format, False]
    if _is_better_format(iou, given_iou, best):
        raise InputError(
            f"its boxes are {name}{' with y before x' if is_swapped else ''}, not "
            f"{raw.box_format}: read so, the confident ones have a mean IoU with the labels of "
            f"{iou:.2f}, not {given_iou:.2f}; {'swap x and y, and ' if is_swapped else ''}pass "
            f"--detection-format {name}"
        )


def _require_label_format(dataset: Dataset, best: _Interpretation) -> None:
    """Test other formats of ground truth whose format is stated neither by it nor by the user."""
    if dataset.options.box_format or any(info.stated_box_format for info in dataset.source_infos):
        return
    sample, labels = best.sample, best.sample.pair_labels
    corners = best.boxes.corners.take(sample.detection_indices, axis=1)
    given_iou = sample.compute_best_ious(corners).mean()
    for name in _OTHER_LABEL_FORMATS:
        label_corners = _convert_coordinates(convert_to_xywh(labels.corners), np.ones(2), name)
        converted = replace(sample, pair_labels=labels._replace(corners=label_corners))
        if _is_better_format(iou := converted.compute_best_ious(corners).mean(), given_iou, best):
            raise InputError(
                f"the ground truth's boxes are {name}, not xywh: read so, their mean IoU with the "
                f"confident detections is {iou:.2f}, not {given_iou:.2f}; pass --box-format {name}"
            )


def _require_same_images(
    best: _Interpretation, labels: BoxSet, image_sizes: Array, dataset: Dataset
) -> None:
    """Require the detections to overlap their own image's labels more than another image's."""
    sample = best.sample
    images, positions = np.unique(sample.image_indices, return_inverse=True)
    if len(positions) < agreement.MIN_SAMPLE_SIZE or len(images) < 2:
        return
    other_images = np.roll(images, len(images) // 2).take(positions)
    shuffled = agreement.pair_with_labels(
        sample.detection_indices, other_images, labels, image_sizes
    )
    chance_ious = shuffled.compute_best_ious(best.aligned_corners)
    if best.ious.mean() < agreement.ALIGNED_IOU and not agreement.is_significant_gain(
        best.ious - chance_ious, _CHANCE_Z_SCORE
    ):
        raise InputError(
            "its detections seem to belong to other images: the confident ones have a mean IoU of "
            f"{best.ious.mean():.2f} with the labels of their image, and {chance_ious.mean():.2f} "
            "with those of another. Check that both have the same split and image ids"
            f"{format_split_hint(dataset)}, and that the detector is trained"
        )


def _select_class_mapping(
    raw: RawDetections, mappings: dict[str, Array], best: _Interpretation, dataset: Dataset
) -> str:
    """Return the key of the mapping that agrees best. Raises InputError if classes are permuted."""
    sample = best.sample
    pair_indices = sample.find_best_pairs(best.aligned_corners, 0.5)
    detection_indices = sample.detection_indices.take(sample.pair_positions.take(pair_indices))
    keys = raw.classes.indices.take(detection_indices)
    categories = sample.pair_labels.category_indices.take(pair_indices)
    class_key = max(mappings, key=lambda name: (mappings[name].take(keys) == categories).sum())

    # Find the one-to-one mapping that the overlaps suggest, and the keys on which it wins clearly.
    agreeing_mask = mappings[class_key].take(keys) == categories
    key_hits = np.bincount(keys, agreeing_mask, len(raw.classes.keys))
    category_hits = np.bincount(categories, agreeing_mask, len(dataset.categories))
    cells, counts = np.unique([keys, categories], axis=1, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    confusions = [
        (*cells[:, index], counts[index])
        for index in order.take(np.sort(match_greedily(*cells.take(order, axis=1))))
        if counts[index]
        > _CONFUSION_RATIO * max(key_hits[cells[0, index]], category_hits[cells[1, index]])
    ]
    confused_count = sum(count for _, _, count in confusions if count > 1)
    if confused_count >= max(_MIN_CONFUSED_COUNT, _MIN_CONFUSED_FRACTION * len(keys)):
        names = [sanitize_text(name, 40) for name in dataset.category_names]
        examples = [
            f"id {raw.classes.keys[key]!r} is on {names[category]!r}, "
            f"not {names[mappings[class_key][key]]!r}"
            for key, category, _ in confusions
        ]
        raise InputError(
            "its class ids differ from the ground truth's, judging by the labels that its boxes "
            f"overlap: {format_truncated_list(examples, 3, max_length=130, separator='; ')}. "
            "Convert them to the ground truth's category ids or names"
        )
    return class_key


def resolve_detections(
    raw: RawDetections, dataset: Dataset, labels: BoxSet, image_sizes: Array
) -> ResolvedDetections:
    """Interpret `raw` as detections on the images of `dataset`, whose usable boxes are `labels`.

    Raises:
        InputError: If `raw` has other images, other class ids or another box format.
    """
    image_mappings = list_image_mappings(raw.images.keys, dataset)
    class_mappings = list_class_mappings(raw.classes.keys, dataset)
    formats = _list_box_formats(raw)
    interpretations = [
        _interpret(raw, key, mapping, labels, image_sizes)
        for key, mapping in image_mappings.items()
    ]
    best = max(interpretations, key=lambda item: item.ious.sum() / max(len(item.ious), 1))
    if not len(best.ious):
        raise InputError("has no detection in an image with labels")
    _require_box_format(raw, formats, best)
    _require_label_format(dataset, best)
    _require_same_images(best, labels, image_sizes, dataset)
    class_key = _select_class_mapping(raw, class_mappings, best, dataset)
    boxes = best.boxes._replace(
        category_indices=class_mappings[class_key].take(raw.classes.indices)
    )
    if (boxes.scores < 0).any():
        boxes = boxes.take(np.flatnonzero(boxes.scores >= 0))
    return ResolvedDetections(boxes, best.alignment, best.image_key, class_key)
