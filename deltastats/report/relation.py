"""How the data of two reports is related: renamed classes, resized images, or no shared data."""

import math
from collections.abc import Mapping

from msgspec import structs

from deltastats.report.schema import BaseReport
from deltastats.stats.drift.counts import estimate_turnover
from deltastats.stats.pairing.alignment import AlignedDatasets
from deltastats.stats.pairing.renames import pair_unique_keys

_MIN_SHARED_FRACTION = 0.1
"""Datasets that share less are not versions of each other, though a few images may have leaked."""
_MAX_IMAGE_SIZE_RATIO = 1.1
"""Images whose mean sides differ by more have their boxes in different size groups."""


def share_images(datasets: AlignedDatasets) -> bool:
    """Return True if the smaller dataset has a substantial part of its images in the other."""
    listed_masks = datasets.image_counts > 0
    shared_count = listed_masks.all(axis=0).sum()
    return bool(shared_count >= _MIN_SHARED_FRACTION * listed_masks.sum(axis=1).min())


def share_boxes(first: BaseReport, second: BaseReport) -> bool:
    """Return False if the boxes that both reports sampled have almost nothing in common."""
    if not (first.census and first.census.sketch and second.census and second.census.sketch):
        return True
    smaller, larger = sorted([first.census, second.census], key=lambda census: census.total.boxes)
    return 1 - estimate_turnover(larger, smaller) >= _MIN_SHARED_FRACTION


def have_similar_image_sizes(first: BaseReport, second: BaseReport) -> bool:
    """Return False if both reports state their mean image size, and the two differ."""
    before, after = (report.census and report.census.log_image_size for report in (first, second))
    return not (before and after) or abs(after - before) < math.log(_MAX_IMAGE_SIZE_RATIO)


def infer_renamed_classes(first: BaseReport, second: BaseReport) -> dict[str, str]:
    """Return {old name: new name} for the one-sided classes with identical counts and sizes."""
    if not (first.census and second.census):
        return {}
    before, after = first.census.classes, second.census.classes
    old_names = [name for name in before if name not in after]
    new_names = [name for name in after if name not in before]
    index_pairs = pair_unique_keys(
        [structs.astuple(before[name]) for name in old_names],
        [structs.astuple(after[name]) for name in new_names],
    )
    return {old_names[old]: new_names[new] for old, new in index_pairs}


def rename_classes(report: BaseReport, renames: Mapping[str, str]) -> BaseReport:
    """Return a copy of `report` whose counts, labels and stage groups use the new class names."""
    if not (renames and report.census):
        return report
    stages = []
    for stage in report.stages:
        groups = [
            structs.replace(group, name=renames.get(group.name, group.name))
            for group in stage.groups.get("category", [])
        ]
        stages.append(structs.replace(stage, groups=stage.groups | {"category": groups}))
    classes = {renames.get(name, name): counts for name, counts in report.census.classes.items()}
    labels = {renames.get(name, name): label for name, label in report.data.labels.items()}
    return structs.replace(
        report,
        data=structs.replace(report.data, labels=labels),
        census=structs.replace(report.census, classes=classes),
        stages=stages,
    )
