"""Classify the occurrences of each finding as new, known from the baseline, or fixed.

An occurrence is one annotation or image that a finding lists.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import structs

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.identity import hash_texts, match_equal_keys
from deltastats.diagnostics.finding import Finding, select_entries
from deltastats.report.check_schema import OccurrenceCounts
from deltastats.report.schema import BaseReport
from deltastats.utils.ragged import Array

KeyFunction = Callable[[Finding], Array]
"""Returns one uint64 key per occurrence, or an empty array if the finding has only a count."""


def must_match_by_id(report: BaseReport, baseline: BaseReport) -> bool:
    """Return True if either report is of version 1, which stores ids but no content hashes."""
    return 1 in (report.schema_version, baseline.schema_version)


def _make_key_function(report: BaseReport, baseline: BaseReport | None) -> KeyFunction:
    use_hashes = not (baseline and must_match_by_id(report, baseline))
    # Ids are unique only within a file. A single file is not in the key, as it may be renamed.
    include_file = baseline and min(len(side.data.files) for side in (report, baseline)) > 1

    def compute_keys(finding: Finding) -> Array:
        if use_hashes and finding.keys:
            return np.array(finding.keys, np.uint64)
        file = finding.file if include_file else ""
        annotation_ids = finding.annotation_ids or [""] * len(finding.image_ids)
        return hash_texts(
            f"{file} {image_id} {annotation_id}"
            for image_id, annotation_id in zip(finding.image_ids, annotation_ids, strict=False)
        )

    return compute_keys


def _count_keyless_occurrences(finding: Finding, keys: Array) -> int:
    if len(keys):
        return 0
    # The `count` of a warning about a stage's statistics is a measurement, so it occurs once.
    is_measurement = bool(finding.stage) and finding.severity != "error"
    return 1 if is_measurement else max(finding.count, 1)


def _classify_group(
    findings: list[Finding],
    baseline_findings: list[Finding],
    compute_keys: KeyFunction,
    dataset: Dataset | None,
) -> list[tuple[Finding, OccurrenceCounts]]:
    """Classify findings of one code and stage, pooled over files so that a move stays known."""
    baseline_keys = [compute_keys(finding) for finding in baseline_findings]
    remaining_keys = np.concatenate([np.zeros(0, np.uint64), *baseline_keys])
    remaining_keyless = sum(map(_count_keyless_occurrences, baseline_findings, baseline_keys))
    results = []
    for finding in findings:
        keys = compute_keys(finding)
        known_indices, baseline_indices = match_equal_keys(keys, remaining_keys)
        remaining_keys = np.delete(remaining_keys, baseline_indices)
        new_indices = np.delete(np.arange(len(keys)), known_indices).tolist()
        counts = OccurrenceCounts(
            code=finding.code, new=len(new_indices), known=len(known_indices), mended=0
        )
        if keyless_count := _count_keyless_occurrences(finding, keys):
            counts.known = min(keyless_count, remaining_keyless)
            counts.new = keyless_count - counts.known
            remaining_keyless -= counts.known
        if counts.new:
            is_partly_known = len(known_indices) > 0
            counts.finding = (
                select_entries(finding, new_indices, dataset) if is_partly_known else finding
            )
        results.append((finding, counts))
    if not results:
        fixed = baseline_findings[0]
        results.append((fixed, OccurrenceCounts(code=fixed.code, new=0, known=0, mended=0)))
    results[0][1].mended = len(remaining_keys) + remaining_keyless
    return results


def align_matcher_findings(
    baseline: BaseReport, report: BaseReport, changed_image_masks: tuple[Array, Array]
) -> BaseReport:
    """Return `baseline` with the anchor-stage findings of `report` for all unchanged images.

    Anchor assignment also depends on box order and on the random augmentation. Neither may make
    an occurrence new in an image that did not change.

    Args:
        changed_image_masks: For `baseline` and `report`, a mask of the annotations whose image
            changed.
    """
    anchor_stage = report.recipe.anchor_stage if report.recipe else None

    def is_from_matcher(finding: Finding) -> bool:
        return bool(anchor_stage and finding.stage == anchor_stage and finding.annotation_ids)

    findings = [finding for finding in baseline.findings if not is_from_matcher(finding)]
    for side, mask in ((baseline, changed_image_masks[0]), (report, ~changed_image_masks[1])):
        for finding in filter(is_from_matcher, side.findings):
            if indices := np.flatnonzero(mask.take(finding.annotation_indices)).tolist():
                findings.append(select_entries(finding, indices, None))
    return structs.replace(baseline, findings=findings)


def classify_occurrences(
    report: BaseReport, baseline: BaseReport | None, dataset: Dataset | None = None
) -> Iterator[tuple[Finding, OccurrenceCounts]]:
    """Yield each finding of `report` with its counts, then the fully fixed ones of `baseline`.

    Args:
        dataset: The dataset of `report`. With it, new boxes are listed even if they come after
            the limit of a finding's stored `boxes`.
    """
    groups: dict[tuple[str, str | None], tuple[list[Finding], list[Finding]]]
    groups = defaultdict(lambda: ([], []))
    for side_index, side in enumerate((report, baseline)):
        for finding in side.findings if side else ():
            groups[finding.code, finding.stage][side_index].append(finding)
    compute_keys = _make_key_function(report, baseline)
    for findings, baseline_findings in groups.values():
        yield from _classify_group(findings, baseline_findings, compute_keys, dataset)
