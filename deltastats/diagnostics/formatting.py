"""Formatting of class names, ids and per-class counts for the messages of findings."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from deltastats.datasets.dataset import Dataset, Id
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_truncated_list, sanitize_text

_MAX_LISTED_ITEMS = 5
"""Maximum number of listed items, which fit in one or two terminal lines."""
_MAX_NAME_LENGTH = 40


def format_quoted_names(names: Iterable[str]) -> str:
    """Format `names` as a truncated list of quoted strings."""
    return format_truncated_list([f'"{sanitize_text(name, _MAX_NAME_LENGTH)}"' for name in names])


def format_id_ranges(ids: list[Id]) -> str:
    """Format ascending `ids` with consecutive integers as ranges: `3, 21 to 40`."""
    runs: list[list[Id]] = []
    for id_ in ids:
        if runs and isinstance(id_, int) and runs[-1][-1] == id_ - 1:
            runs[-1].append(id_)
        else:
            runs.append([id_])
    ranges = [
        [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run for run in runs[:_MAX_LISTED_ITEMS]
    ]
    parts = [sanitize_text(part, _MAX_NAME_LENGTH) for run in ranges for part in run]
    omitted_count = sum(map(len, runs[_MAX_LISTED_ITEMS:]))
    return ", ".join(parts) + (f" and {omitted_count:,} more" if omitted_count else "")


def _format_class_counts(dataset: Dataset, annotation_indices: Array) -> str:
    """Format annotation counts by class in descending order: `nut: 30, bolt: 2`."""
    counts = np.bincount(dataset.annotations.category_indices.take(annotation_indices))
    category_indices = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    # A single omitted class would take as much space as listing it.
    listed_indices, omitted_indices = np.split(
        category_indices, [_MAX_LISTED_ITEMS + (len(category_indices) == _MAX_LISTED_ITEMS + 1)]
    )
    parts = [
        f"{sanitize_text(dataset.category_names[index], _MAX_NAME_LENGTH)}: {counts[index]:,}"
        for index in listed_indices
    ]
    if len(omitted_indices):
        parts.append(f"{counts[omitted_indices].sum():,} in {len(omitted_indices):,} other classes")
    return ", ".join(parts)


def report_dropped_boxes(
    finding_type: FindingType,
    dropped_mask: Array,
    dataset: Dataset,
    recipe: RecipeSpec,
    **fields: Any,
) -> Iterator[Finding]:
    """Report the annotations in `dropped_mask`, appending the counts by class to each message."""
    for finding in finding_type.report_annotations(
        np.flatnonzero(dropped_mask), dataset, recipe, **fields
    ):
        finding.message += f" ({_format_class_counts(dataset, finding.annotation_indices)})"
        yield finding
