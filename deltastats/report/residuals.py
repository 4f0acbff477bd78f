"""The residuals report: its JSON format, how it is built, and its per-annotation table."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs

from deltastats._version import __version__
from deltastats.datasets.box_formats import BoxFormat
from deltastats.datasets.detections.raw import RawDetections
from deltastats.geometry.boxes import compute_areas, compute_centers, compute_iou, compute_sides
from deltastats.geometry.coder import DELTA_NAMES
from deltastats.matching.matches import THRESHOLD_MATCH
from deltastats.report.columns import Columns, build_file_column, build_id_columns, take_or_none
from deltastats.report.schema import encode_json
from deltastats.stats.box_groups import SIZE_AREAS, SIZE_NAMES
from deltastats.stats.histogram import DeltaHistogram
from deltastats.stats.moments import to_json_numbers
from deltastats.stats.residuals import results
from deltastats.stats.residuals.boxes import convert_to_xywh
from deltastats.stats.residuals.cause import describe_transform, find_cause
from deltastats.stats.residuals.matching import Pairs
from deltastats.stats.residuals.measurement import ResidualMeasurement
from deltastats.stats.residuals.outliers import SUSPECT_SCORE
from deltastats.stats.residuals.summary import MatchedResiduals, list_biased_coordinates
from deltastats.stats.results import Histograms
from deltastats.stats.rows import list_boxes
from deltastats.utils.ragged import Array

MAX_LISTED = 1000
"""The maximum length of each list of labels or detections."""
_STATUSES = ("invalid", "crowd", "unmatched", "matched")


class ResidualInputs(Struct, kw_only=True):
    """What was read, and how it was interpreted."""

    files: list[str]
    splits: list[str | None]
    images: int
    annotations: int
    crowds: int
    detection_file: str
    detections: int
    unusable_detections: int
    """Detections that were skipped: they have no score, or no finite, positive size."""
    detected_images: int
    """Images with at least one detection."""
    labels_in_undetected_images: int
    image_key: str
    class_key: str
    box_format: BoxFormat
    detection_format: BoxFormat
    project: str | None = None


class BaseResiduals(results.ResidualGroup, kw_only=True):
    """The residuals of one detector on one dataset."""

    data: ResidualInputs
    biased: list[str]
    """The coordinates whose mean differs significantly from zero, by at least 0.01."""
    cause: results.Cause | None
    alignment: results.Transform | None
    """A transform that was undone to match the detections. The statistics still include it."""
    confident_score: float
    suspect_count: int
    class_mismatch_count: int
    unlabelled_count: int
    suspects: list[results.SuspectLabel]
    class_mismatches: list[results.SuspectLabel]
    unlabelled: list[results.ListedDetection]
    groups: dict[results.ResidualGroupBy, list[results.ResidualGroup]]
    histograms: Histograms

    def to_json(self) -> str:
        """Return the report as JSON."""
        version = {"residuals_version": 1, "deltastats_version": __version__}
        return encode_json(version | structs.asdict(self))

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `to_json` as Python objects."""
        return msgspec.json.decode(self.to_json())


def _list_detections(
    measured: ResidualMeasurement, indices: Array
) -> list[results.ListedDetection]:
    dataset, boxes = measured.dataset, measured.aligned.take(indices[:MAX_LISTED])
    columns = (
        boxes.image_indices.tolist(),
        boxes.category_indices.tolist(),
        to_json_numbers(boxes.scores, 6),
        to_json_numbers(convert_to_xywh(boxes.corners).T, 3),
    )
    return [
        results.ListedDetection(
            image_id=dataset.images.ids[image_index],
            file_name=dataset.images.names[image_index],
            category=dataset.categories[category_index].name,
            score=score,
            bbox=bbox,
        )
        for image_index, category_index, score, bbox in zip(*columns, strict=True)
    ]


def _list_suspects(
    measured: ResidualMeasurement, pairs: Pairs, outlier_scores: Array
) -> list[results.SuspectLabel]:
    labels = measured.labels.take(pairs.label_indices[:MAX_LISTED])
    detection_corners = measured.aligned.corners.take(pairs.detection_indices[:MAX_LISTED], axis=1)
    columns = (
        list_boxes(measured.dataset, labels.source_indices),
        _list_detections(measured, pairs.detection_indices),
        to_json_numbers(compute_iou(labels.corners, detection_corners), 4),
        to_json_numbers(outlier_scores[:MAX_LISTED], 3),
    )
    return [
        results.SuspectLabel(
            **structs.asdict(box), detection=detection, iou=iou, outlier_score=score
        )
        for box, detection, iou, score in zip(*columns, strict=True)
    ]


def _describe_inputs(
    measured: ResidualMeasurement, raw: RawDetections, name: str
) -> ResidualInputs:
    dataset, resolved = measured.dataset, measured.resolved
    detected_mask = np.bincount(resolved.boxes.image_indices, minlength=len(dataset.images.ids)) > 0
    return ResidualInputs(
        files=dataset.source_names,
        splits=[info.split for info in dataset.source_infos],
        images=len(dataset.images.ids),
        annotations=len(dataset.annotations.ids),
        crowds=measured.crowds.box_count,
        detection_file=name,
        detections=len(raw.scores),
        unusable_detections=len(raw.scores) - resolved.boxes.box_count,
        detected_images=int(detected_mask.sum()),
        labels_in_undetected_images=int((~detected_mask.take(measured.labels.image_indices)).sum()),
        image_key=resolved.image_key,
        class_key=resolved.class_key,
        box_format=dataset.options.box_format or "xywh",
        detection_format=raw.box_format,
    )


def build_residuals(measured: ResidualMeasurement, raw: RawDetections, name: str) -> BaseResiduals:
    """Summarize `measured`, whose detections `raw` were read from the source called `name`."""
    labels, matches, mismatches = measured.labels, measured.matches, measured.class_mismatches
    image_indices = measured.matched_labels.image_indices
    targets, boxes = measured.matched_labels.corners, measured.matched_detections.corners
    pixels = np.concatenate([f(targets) - f(boxes) for f in (compute_centers, compute_sides)])
    residuals = MatchedResiduals(
        matches.label_indices, image_indices, measured.ious, measured.deltas, pixels
    )
    (total,) = residuals.summarize(np.zeros(labels.box_count, np.intp), ["all"])
    size_indices = np.digitize(compute_areas(labels.corners), SIZE_AREAS)
    histogram = DeltaHistogram()
    histogram.add(measured.deltas, np.full(len(image_indices), THRESHOLD_MATCH), None)
    scores, alignment = measured.outlier_scores, measured.resolved.alignment
    suspect_indices = np.flatnonzero(scores >= SUSPECT_SCORE)
    suspect_indices = suspect_indices.take(np.argsort(-scores.take(suspect_indices), kind="stable"))
    sizes = measured.image_sizes.take(image_indices, axis=1)
    # A gain is measured on the matches that its transform was fitted to, so it is optimistic.
    is_significant = alignment or any(list_biased_coordinates(m, 0) for m in (total, total.pixels))
    return BaseResiduals(
        **structs.asdict(total),
        data=_describe_inputs(measured, raw, name),
        biased=[DELTA_NAMES[index] for index in list_biased_coordinates(total)],
        cause=find_cause(targets, boxes, sizes, image_indices) if is_significant else None,
        alignment=describe_transform(alignment) if alignment else None,
        confident_score=round(measured.confident_score, 6),
        suspect_count=len(suspect_indices),
        class_mismatch_count=len(mismatches.ious),
        unlabelled_count=len(measured.unlabelled_indices),
        suspects=_list_suspects(measured, matches.take(suspect_indices), scores[suspect_indices]),
        class_mismatches=_list_suspects(
            measured, mismatches, np.full(len(mismatches.ious), np.nan)
        ),
        unlabelled=_list_detections(measured, measured.unlabelled_indices),
        groups={
            "category": residuals.summarize(
                labels.category_indices, measured.dataset.category_names
            ),
            "size": residuals.summarize(size_indices, SIZE_NAMES),
        },
        histograms=histogram.summarize(1),
    )


def build_residual_columns(measured: ResidualMeasurement) -> Columns:
    """Return one row per annotation, in file order. An unmatched one has NaN for its residual."""
    dataset, detections = measured.dataset, measured.matched_detections
    annotation_count, matched_indices = (
        len(dataset.annotations.ids),
        measured.matched_labels.source_indices,
    )
    statuses = np.zeros(annotation_count, np.intp)
    for status, boxes in enumerate((measured.crowds, measured.labels, measured.matched_labels), 1):
        statuses[boxes.source_indices] = status
    other_categories, mismatches = np.full(annotation_count, -1), measured.class_mismatches
    other_categories[measured.labels.source_indices.take(mismatches.label_indices)] = (
        measured.aligned.category_indices.take(mismatches.detection_indices)
    )
    names = [
        *("iou", *DELTA_NAMES, "outlier_score", "confidence"),
        *(f"detection_{name}" for name in "xywh"),
    ]
    values = np.full((len(names), annotation_count), np.nan)
    values[:, matched_indices] = np.vstack(
        [
            *(measured.ious, measured.deltas, measured.outlier_scores, detections.scores),
            convert_to_xywh(detections.corners),
        ]
    )
    return {
        **build_id_columns(dataset),
        **dict(zip("xywh", dataset.annotations.xywh.copy(), strict=True)),
        "status": take_or_none(_STATUSES, statuses),
        **dict(zip(names, values, strict=True)),
        "other_category": take_or_none(dataset.category_names, other_categories),
        **build_file_column(dataset),
    }
