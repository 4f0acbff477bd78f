"""Row-level results: one row for each annotation, or for each positive match."""

from typing import NamedTuple

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.geometry.boxes import compute_sides
from deltastats.matching.run import Run
from deltastats.matching.stream import STATUS_NAMES, TargetBatch
from deltastats.stats.collector import RowCollector, collect_stage
from deltastats.stats.moments import to_json_numbers
from deltastats.stats.results import ListedBox
from deltastats.utils.ragged import Array, concatenate_columns

BOX_STATUSES = (*STATUS_NAMES, "dropped")
DROPPED = BOX_STATUSES.index("dropped")
NO_ANCHOR_STAGE = -1


class BoxRows(NamedTuple):
    """The anchor match of each of the dataset's N annotations, at the test-time size."""

    status: Array
    """Index into BOX_STATUSES. A recipe without anchors has DROPPED or NO_ANCHOR_STAGE."""
    input_sizes: Array
    """(2, N) width and height in input pixels; NaN if dropped."""
    positives: Array
    """Number of positives before sampling."""
    best_iou: Array
    """NaN if dropped."""
    level: Array
    """Pyramid level of the best anchor; -1 if no anchor overlaps the box."""
    best_anchor: Array
    """(4, N) corners in original pixels; NaN if no anchor overlaps the box."""


class MatchRows(NamedTuple):
    """The P positives of a stage, over all augmentation passes."""

    annotation_indices: Array
    """Index into the Dataset's annotations."""
    pass_indices: Array
    """Zero-based index of the augmentation pass."""
    flipped: Array
    """(2, P) masks of horizontal and vertical flips."""
    reference_boxes: Array
    """(4, P) corners of the anchor or proposal, in original pixels."""
    level: Array
    iou: Array
    match_type: Array
    weight: Array
    """Probability that the sampler keeps the positive, divided by the number of passes."""
    deltas: Array
    """(4, P) deltas, as the framework computes them in the augmented image."""


class _BoxCollector(RowCollector):
    def add(self, batch: TargetBatch) -> None:
        augmented_images, best = batch.matches.images, batch.matches.best_anchors
        assert best is not None
        overlap_mask = best.iou > 0
        rows = BoxRows(
            status=batch.gt_status,
            input_sizes=compute_sides(augmented_images.pixel_boxes),
            positives=np.bincount(
                batch.matches.pairs.gt_indices, minlength=len(augmented_images.box_image_indices)
            ),
            best_iou=best.iou,
            level=np.where(overlap_mask, best.level, -1),
            best_anchor=np.where(
                overlap_mask,
                batch.transforms.to_original(best.corners, batch.transform_indices),
                np.nan,
            ),
        )
        self.parts.append((augmented_images.training_box_indices, *rows))


class _MatchCollector(RowCollector):
    def __init__(self, annotation_indices: Array, pass_count: int) -> None:
        super().__init__()
        self.annotation_indices, self.pass_count = annotation_indices, pass_count

    def add(self, batch: TargetBatch) -> None:
        matches, pairs = batch.matches, batch.matches.pairs
        frame_indices = batch.transform_indices.take(pairs.gt_indices)
        weights = (
            np.ones(len(pairs)) if matches.sampling_weights is None else matches.sampling_weights
        )
        rows = MatchRows(
            annotation_indices=self.annotation_indices.take(batch.training_box_indices),
            pass_indices=(frame_indices % self.pass_count).astype(np.int8),
            flipped=batch.transforms.flip_mask.take(frame_indices, axis=1),
            reference_boxes=batch.transforms.to_original(pairs.reference_boxes, frame_indices),
            level=pairs.level,
            iou=pairs.iou,
            match_type=matches.match_types,
            weight=weights / self.pass_count,
            deltas=batch.deltas,
        )
        self.parts.append(rows)


def collect_box_rows(run: Run) -> BoxRows:
    """Match every annotation of `run` to the anchors, without augmentation."""
    run, annotation_count = run.with_options(augment=False), len(run.selection.kept_mask)
    rows = BoxRows(
        status=np.full(annotation_count, DROPPED, np.int8),
        input_sizes=np.full((2, annotation_count), np.nan),
        positives=np.zeros(annotation_count, np.int64),
        best_iou=np.full(annotation_count, np.nan),
        level=np.full(annotation_count, -1, np.int8),
        best_anchor=np.full((4, annotation_count), np.nan),
    )
    if stage_name := run.recipe.anchor_stage:
        (collector,) = collect_stage(run, stage_name, lambda: (_BoxCollector(),))
        for box_indices, *columns in collector.parts:
            annotation_indices = run.training_set.annotation_indices.take(box_indices)
            for output_column, column in zip(rows, columns, strict=True):
                output_column[..., annotation_indices] = column
    else:
        augmented_images, _ = run.augmented_dataset.augment_images(
            np.arange(len(run.training_set.image_indices)), 1
        )
        annotation_indices = run.training_set.annotation_indices.take(
            augmented_images.training_box_indices
        )
        rows.status[annotation_indices] = NO_ANCHOR_STAGE
        rows.input_sizes[:, annotation_indices] = compute_sides(augmented_images.pixel_boxes)
    return rows


def collect_match_rows(run: Run, stage_name: str) -> MatchRows:
    """Return every positive of the stage `stage_name`."""
    stream, annotation_indices = run.open_stream(stage_name), run.training_set.annotation_indices
    (collector,) = collect_stage(
        run, stage_name, lambda: (_MatchCollector(annotation_indices, stream.pass_count),), stream
    )
    empty_column = np.zeros(0, np.int8)
    empty_flips, empty_boxes = np.zeros((2, 0), bool), np.zeros((4, 0), np.float32)
    empty = MatchRows(
        empty_column,
        empty_column,
        empty_flips,
        empty_boxes,
        empty_column,
        empty_column,
        empty_column,
        np.zeros(0),
        empty_boxes,
    )
    return MatchRows(*concatenate_columns([empty, *collector.parts]))


_MAX_COORDINATE = 1e30
"""The largest magnitude that the report schema allows."""


def list_boxes(dataset: Dataset, annotation_indices: Array) -> list[ListedBox]:
    """Return the report record of each annotation in `annotation_indices`."""
    annotations = dataset.annotations
    xywh = annotations.xywh.take(annotation_indices, axis=1)
    columns = zip(
        annotations.source_indices.take(annotation_indices).tolist(),
        dataset.get_annotation_ids(annotation_indices),
        dataset.get_image_ids(annotation_indices),
        dataset.get_image_names(annotation_indices),
        annotations.category_indices.take(annotation_indices).tolist(),
        to_json_numbers(
            np.where(np.isfinite(xywh), xywh.clip(-_MAX_COORDINATE, _MAX_COORDINATE), np.nan).T, 3
        ),
        strict=True,
    )
    return [
        ListedBox(
            file=dataset.source_names[file_index],
            annotation_id=annotation_id,
            image_id=image_id,
            file_name=file_name,
            category=dataset.categories[category_index].name,
            bbox=bbox,
        )
        for file_index, annotation_id, image_id, file_name, category_index, bbox in columns
    ]
