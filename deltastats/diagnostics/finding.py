"""Findings, and the finding types that create them from a stable code and default messages."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
from msgspec import UNSET, Struct, UnsetType, field, structs

from deltastats.datasets.dataset import Dataset, Id
from deltastats.datasets.identity import (
    get_image_identifiers,
    hash_annotations,
    hash_texts,
    truncate_keys,
)
from deltastats.recipe.model import RecipeSpec
from deltastats.stats.census import HashKey
from deltastats.stats.results import ListedBox
from deltastats.stats.rows import list_boxes
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count

Severity = Literal["error", "warning", "info"]

MAX_LISTED_BOXES = 200
"""Maximum number of annotations that a finding lists with their box."""


class Finding(Struct, kw_only=True, dict=True):
    """One problem in the input. Its lists have an entry for each affected annotation or image."""

    code: str
    severity: Severity
    count: int
    message: str
    cause: str
    effect: str
    fix: str
    file: str | None = None
    stage: str | None = None
    annotation_ids: list[Id] = field(default_factory=list)
    image_ids: list[Id | None] = field(default_factory=list)
    file_names: list[str | None] = field(default_factory=list)
    """Image file names of the first entries."""
    keys: list[HashKey] = field(default_factory=list)
    """Hash of each entry's image, box and category, which identifies it in a baseline."""
    boxes: list[ListedBox] = field(default_factory=list)
    """The first 200 annotations."""
    tuning_helps: bool | UnsetType = UNSET
    """For a warning on the anchor fit: whether `tune` would change the anchors or thresholds."""

    @cached_property
    def annotation_indices(self) -> Array:
        """Each entry's index in the Dataset. Not serialized, so empty in a loaded report."""
        return np.zeros(0, np.intp)

    def __repr__(self) -> str:
        return f"<{self.severity} {self.code}, count {self.count:,}: {self.message}>"


MAX_LISTED_FILE_NAMES = 5
"""Maximum number of annotations for which a finding lists the image's file name."""


@dataclasses.dataclass(frozen=True)
class FindingType:
    """The stable code, default severity and default messages of one type of finding."""

    code: str
    severity: Severity
    message: str
    cause: str
    fix: str
    effect: str = ""
    """Effect on training, for frameworks that have no entry in `effects`."""
    effects: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unit: str = ""
    """If set, the message starts with the count in this unit, such as `3 images: `."""

    def create_finding(
        self, recipe: RecipeSpec | None, count: int, subjects: Iterable[str] = (), **fields: Any
    ) -> Finding:
        """Create a finding of this type; `fields` override the defaults.

        `recipe` selects the framework's effect. `subjects` has one string per entry, such as a
        class name, whose hash identifies the entry in a baseline. It must not contain an id or a
        line number.
        """
        defaults: dict[str, Any] = {
            "severity": self.severity,
            "message": f"{format_count(count, self.unit)}: {self.message}"
            if self.unit
            else self.message,
            "cause": self.cause,
            "effect": self.effects.get(recipe.framework, self.effect) if recipe else self.effect,
            "fix": self.fix,
            "keys": truncate_keys(hash_texts(subjects)).tolist(),
        }
        return Finding(code=self.code, count=count, **(defaults | fields))

    def report_annotations(
        self,
        annotation_indices: Array,
        dataset: Dataset,
        recipe: RecipeSpec,
        original_indices: Array | None = None,
        **fields: Any,
    ) -> Iterator[Finding]:
        """Yield one finding for each file that contains any of `annotation_indices`.

        Annotation ids are unique only within a file. For duplicates, `original_indices` has the
        first occurrence of each.
        """
        if not len(annotation_indices):
            return
        keys = hash_annotations(dataset, annotation_indices)
        if original_indices is not None:
            keys = _canonicalize_duplicate_keys(
                keys, original_indices, hash_annotations(dataset, original_indices)
            )
        file_indices = dataset.annotations.source_indices.take(annotation_indices)
        for file_index in np.flatnonzero(np.bincount(file_indices)):
            indices = annotation_indices[file_indices == file_index]
            finding = self.create_finding(
                recipe,
                len(indices),
                file=dataset.source_names[file_index],
                annotation_ids=dataset.get_annotation_ids(indices),
                image_ids=dataset.get_image_ids(indices),
                file_names=dataset.get_image_names(indices[:MAX_LISTED_FILE_NAMES]),
                keys=truncate_keys(keys[file_indices == file_index]).tolist(),
                boxes=list_boxes(dataset, indices[:MAX_LISTED_BOXES]),
                **fields,
            )
            finding.annotation_indices = indices
            yield finding

    def report_images(
        self, image_indices: Array, dataset: Dataset, recipe: RecipeSpec, **fields: Any
    ) -> Iterator[Finding]:
        """Yield one finding for each file that contains any of `image_indices`."""
        file_indices = dataset.images.source_indices.take(image_indices)
        for file_index in np.flatnonzero(np.bincount(file_indices)):
            indices = image_indices[file_indices == file_index].tolist()
            yield self.create_finding(
                recipe,
                len(indices),
                get_image_identifiers(dataset, indices),
                file=dataset.source_names[file_index],
                image_ids=[dataset.images.ids[index] for index in indices],
                file_names=[dataset.images.names[index] for index in indices],
                **fields,
            )


def select_entries(finding: Finding, positions: list[int], dataset: Dataset | None) -> Finding:
    """Return a copy of `finding` with only the entries at the ascending `positions`.

    If `dataset` is None, only the entries that `finding` already lists have a box.
    """

    def select(entries: list[Any]) -> list[Any]:
        return [entries[position] for position in positions if position < len(entries)]

    subset = structs.replace(
        finding,
        count=len(positions),
        annotation_ids=select(finding.annotation_ids),
        image_ids=select(finding.image_ids),
        file_names=select(finding.file_names),
        keys=select(finding.keys),
        boxes=select(finding.boxes),
    )
    if dataset and len(annotation_indices := finding.annotation_indices):
        subset.annotation_indices = indices = annotation_indices[positions]
        subset.boxes = list_boxes(dataset, indices[:MAX_LISTED_BOXES])
        subset.file_names = dataset.get_image_names(indices[:MAX_LISTED_FILE_NAMES])
    return subset


def _canonicalize_duplicate_keys(
    keys: Array, original_indices: Array, original_keys: Array
) -> Array:
    """Make the `keys` of duplicates independent of their order in the file.

    A group of duplicates is represented by all its members except the one with the lowest key. If
    that member is not the first occurrence, it takes the first occurrence's key.
    """
    order = np.lexsort((keys, original_indices))
    lowest = order[np.unique(original_indices[order], return_index=True)[1]]
    keys = keys.copy()
    keys[lowest] = np.maximum(keys[lowest], original_keys[lowest])
    return keys
