"""Construction of a Pairing from two runs: the changed boxes by class and by match status."""

from itertools import islice
from typing import get_args

import numpy as np

from deltastats.matching.run import Run
from deltastats.stats.pairing.alignment import AlignedDatasets, find_changed_boxes
from deltastats.stats.pairing.box_matching import ABSENT, AlignedDataset
from deltastats.stats.pairing.change_records import (
    MAX_LISTED_IMAGES,
    ChangedBox,
    ChangeType,
    ClassChanges,
    Pairing,
    StatusChange,
)
from deltastats.stats.results import ListedBox
from deltastats.stats.rows import BOX_STATUSES, NO_ANCHOR_STAGE, collect_box_rows, list_boxes
from deltastats.utils.ragged import Array

_CHANGE_TYPES: tuple[ChangeType, ...] = get_args(ChangeType)
ADDED, REMOVED, MOVED, RELABELLED = range(len(_CHANGE_TYPES))

_STATUSES = (*BOX_STATUSES, "trains", None)
"""`trains` is the status in a recipe without anchors; None means that the box is absent."""
_TRAINS, _NO_BOX = _STATUSES.index("trains"), _STATUSES.index(None)
_STATUS_SCORES = {"threshold": 2, "trains": 2, "forced": 1, None: 0, "unmatched": -3, "dropped": -4}
"""Scores for sorting changes. An annotated box without a target is worse than an absent box."""


def _compute_statuses(run: Run, version: AlignedDataset, annotation_indices: Array) -> Array:
    """Return each annotation's index into _STATUSES, matching only the images that contain them."""
    status = np.full(len(annotation_indices), _NO_BOX)
    present_mask = annotation_indices != ABSENT
    if present_mask.any():
        same_image_mask = np.isin(
            version.image_indices, version.image_indices.take(annotation_indices[present_mask])
        )
        rows = collect_box_rows(run.select_annotations(run.selection.kept_mask & same_image_mask))
        status[present_mask] = rows.status.take(annotation_indices[present_mask])
    return np.where(status == NO_ANCHOR_STAGE, _TRAINS, status)


def _score_transitions(statuses: Array) -> Array:
    """Return the score change for (2, N) `statuses` before and after; lower is more harmful."""
    before, after = np.array([_STATUS_SCORES[status] for status in _STATUSES]).take(statuses)
    return after - before


def _classify_changes(datasets: AlignedDatasets, changes: Array) -> Array:
    before, after = changes
    relabelled_mask = datasets.before.label_hashes[before] != datasets.after.label_hashes[after]
    return np.select(
        [before == ABSENT, after == ABSENT, relabelled_mask], [ADDED, REMOVED, RELABELLED], MOVED
    )


def _count_by_class(
    datasets: AlignedDatasets, changes: Array, change_types: Array
) -> list[ClassChanges]:
    old_classes = datasets.before.class_indices[changes[0]]
    new_classes = datasets.after.class_indices[changes[1]]
    columns = {
        "added": new_classes[change_types == ADDED],
        "removed": old_classes[change_types == REMOVED],
        "moved": old_classes[change_types == MOVED],
        "relabelled": old_classes[change_types == RELABELLED],
        "relabelled_to": new_classes[(change_types == RELABELLED) & (old_classes != new_classes)],
    }
    counts = np.array(
        [
            np.bincount(class_indices, minlength=len(datasets.class_names))
            for class_indices in columns.values()
        ]
    )
    classes = [
        (-sum(row), name, dict(zip(columns, row, strict=True)))
        for name, row in zip(datasets.class_names, counts.T.tolist(), strict=True)
        if any(row)
    ]
    return [ClassChanges(name=name, **row) for _, name, row in sorted(classes)]


def _count_transitions(statuses: Array) -> list[StatusChange]:
    pairs, counts = np.unique(statuses[0] * len(_STATUSES) + statuses[1], return_counts=True)
    before, after = distinct = np.stack(np.divmod(pairs, len(_STATUSES)))
    return [
        StatusChange(before=_STATUSES[before[i]], after=_STATUSES[after[i]], boxes=int(counts[i]))
        for i in np.argsort(_score_transitions(distinct), kind="stable")
    ]


def _list_optional_boxes(
    version: AlignedDataset, annotation_indices: Array
) -> list[ListedBox | None]:
    boxes = iter(list_boxes(version.dataset, annotation_indices[annotation_indices != ABSENT]))
    return [None if index == ABSENT else next(boxes) for index in annotation_indices.tolist()]


def _list_changed_boxes(
    datasets: AlignedDatasets, changes: Array, change_types: Array, statuses: Array
) -> list[ChangedBox]:
    columns = zip(
        change_types.tolist(),
        _list_optional_boxes(datasets.before, changes[0]),
        _list_optional_boxes(datasets.after, changes[1]),
        statuses.T.tolist(),
        strict=True,
    )
    return [
        ChangedBox(
            change=_CHANGE_TYPES[change],
            before=before,
            after=after,
            status_before=_STATUSES[status_before],
            status_after=_STATUSES[status_after],
        )
        for change, before, after, (status_before, status_after) in columns
    ]


def build_pairing(
    datasets: AlignedDatasets, before: Run, after: Run, max_listed_boxes: int | None
) -> Pairing:
    """Build the diff of the runs `before` and `after`, whose aligned datasets are `datasets`.

    `max_listed_boxes` limits the length of `Pairing.boxes`; None lists all changed boxes.
    """
    changes = find_changed_boxes(datasets)
    change_types = _classify_changes(datasets, changes)
    statuses = np.stack(
        [
            _compute_statuses(before, datasets.before, changes[0]),
            _compute_statuses(after, datasets.after, changes[1]),
        ]
    )
    listed_indices = np.lexsort((changes[0], changes[1], _score_transitions(statuses)))[
        :max_listed_boxes
    ]
    counts = np.bincount(change_types, minlength=len(_CHANGE_TYPES)).tolist()
    count_changes = datasets.image_counts[1] - datasets.image_counts[0]
    return Pairing(
        images_added=int(count_changes[count_changes > 0].sum()),
        images_removed=-int(count_changes[count_changes < 0].sum()),
        added_images=[
            datasets.image_names[i] for i in np.flatnonzero(count_changes > 0)[:MAX_LISTED_IMAGES]
        ],
        removed_images=[
            datasets.image_names[i] for i in np.flatnonzero(count_changes < 0)[:MAX_LISTED_IMAGES]
        ],
        images_renamed=len(datasets.renamed_images),
        renamed_images=dict(islice(datasets.renamed_images.items(), MAX_LISTED_IMAGES)),
        images_rescaled=int(datasets.rescaled_image_mask.sum()),
        unchanged=len(datasets.before.image_indices) - (len(change_types) - counts[ADDED]),
        added=counts[ADDED],
        removed=counts[REMOVED],
        moved=counts[MOVED],
        relabelled=counts[RELABELLED],
        classes=_count_by_class(datasets, changes, change_types),
        statuses=_count_transitions(statuses),
        boxes=_list_changed_boxes(
            datasets,
            changes[:, listed_indices],
            change_types[listed_indices],
            statuses[:, listed_indices],
        ),
    )
