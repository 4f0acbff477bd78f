"""Keep a baseline's findings known after renaming, rescaling or rounding.

A finding identifies each occurrence by a hash of its image name, box and class name. This module
replaces the baseline's hashes with those that the same occurrences have in the later version.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from deltastats.datasets.identity import hash_annotations, hash_texts, truncate_keys
from deltastats.report.compare import BaseComparison
from deltastats.report.schema import BaseReport
from deltastats.stats.pairing.alignment import AlignedDatasets
from deltastats.stats.pairing.overlap import match_within_tolerance
from deltastats.stats.pairing.renames import get_path_key
from deltastats.utils.ragged import Array


def _build_key_map(old_keys: Array, new_keys: Array) -> dict[int, int]:
    return dict(
        zip(truncate_keys(old_keys).tolist(), truncate_keys(new_keys).tolist(), strict=True)
    )


def _map_name_keys(renames: Mapping[str, str]) -> dict[int, int]:
    return _build_key_map(hash_texts(renames), hash_texts(renames.values()))


def _map_annotation_keys(baseline: BaseReport, datasets: AlignedDatasets) -> dict[int, int]:
    """Map the keys of the baseline's annotations through the box-by-box comparison."""
    before, dataset = datasets.before, datasets.before.dataset
    old_indices, new_indices = datasets.box_pairs[:, datasets.equivalent_mask]
    xywh = before.xywh.copy()
    xywh[:, old_indices] = datasets.after.xywh[:, new_indices]
    image_names = [datasets.image_names[index] for index in before.dataset_image_indices.tolist()]
    translated = replace(
        dataset,
        images=replace(dataset.images, names=[*image_names]),
        annotations=replace(dataset.annotations, xywh=xywh),
        categories=[
            category._replace(name=datasets.renamed_classes.get(category.name, category.name))
            for category in dataset.categories
        ],
    )
    # Whole images are mapped, because a duplicate can have the key of the box that it repeats.
    image_mask = np.zeros(len(datasets.image_names), bool)
    for finding in baseline.findings:
        image_mask[before.image_indices[finding.annotation_indices]] = True
    indices = np.flatnonzero(image_mask[before.image_indices])
    return _build_key_map(hash_annotations(dataset, indices), hash_annotations(translated, indices))


def _collect_unmatched_boxes(
    report: BaseReport, other: BaseReport, renamed_classes: Mapping[str, str]
) -> tuple[Array, Array, Array]:
    """Return keys, group hashes and (4, N) xywh of the listed boxes whose key `other` lacks."""
    other_keys = {(finding.code, key) for finding in other.findings for key in finding.keys}
    keys, groups, boxes = [], [], []
    for finding in report.findings:
        for key, box in zip(finding.keys, finding.boxes, strict=False):
            if box.file_name and (finding.code, key) not in other_keys:
                class_name = renamed_classes.get(box.category, box.category)
                keys.append(key)
                groups.append(f"{finding.code}/{get_path_key(box.file_name)}/{class_name}")
                boxes.append(box.bbox)
    xywh = np.nan_to_num(np.array(boxes, float).reshape(-1, 4).T)
    return np.array(keys, np.uint64), hash_texts(groups), xywh


def _map_listed_keys(comparison: BaseComparison) -> dict[int, int]:
    """Map the keys of the boxes that two reports list, by file stem, class and coordinates."""
    baseline, report = comparison.first, comparison.second
    old_keys, old_groups, old_boxes = _collect_unmatched_boxes(
        baseline, report, comparison.renamed_classes
    )
    new_keys, new_groups, new_boxes = _collect_unmatched_boxes(report, baseline, {})
    old_indices, new_indices = match_within_tolerance(
        (old_groups, new_groups), (old_boxes, new_boxes)
    )
    return _build_key_map(old_keys[old_indices], new_keys[new_indices])


def translate_baseline_keys(comparison: BaseComparison) -> BaseReport:
    """Return the first side of `comparison`, with the finding keys of the second side."""
    baseline, key_map = comparison.first, _map_name_keys(comparison.renamed_classes)
    if datasets := comparison.datasets:
        key_map |= _map_name_keys(datasets.renamed_images)
        key_map |= _map_annotation_keys(baseline, datasets)
    else:
        key_map |= _map_listed_keys(comparison)
    findings = []
    for finding in baseline.findings:
        findings.append(structs.replace(finding, keys=[key_map.get(k, k) for k in finding.keys]))
        findings[-1].annotation_indices = finding.annotation_indices
    return structs.replace(baseline, findings=findings)
