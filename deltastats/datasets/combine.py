"""Concatenating the datasets of several sources."""

from collections import Counter
from dataclasses import fields, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from deltastats.datasets.dataset import Annotations, Category, Dataset, Images
from deltastats.utils.ragged import Array, counts_to_offsets

_Arrays = TypeVar("_Arrays", Images, Annotations)
_Value = TypeVar("_Value")


def _concatenate_arrays(arrays: list[Array | None], counts: list[int]) -> Array | None:
    """Concatenate along the last axis. An array that is None becomes `count` zeros."""
    example = next((array for array in arrays if array is not None), None)
    if example is None:
        return None
    filled = [
        np.zeros((*example.shape[:-1], count), example.dtype) if array is None else array
        for array, count in zip(arrays, counts, strict=True)
    ]
    return np.concatenate(filled, axis=-1)


def _concatenate_fields(parts: list[_Arrays]) -> _Arrays:
    counts = [len(part.ids) for part in parts]
    columns: dict[str, Any] = {}
    for field in fields(parts[0]):
        values = [getattr(part, field.name) for part in parts]
        if isinstance(values[0], dict):
            columns[field.name] = {
                flag: _concatenate_arrays([masks.get(flag) for masks in values], counts)
                for flag in dict.fromkeys(chain.from_iterable(values))
            }
        elif isinstance(values[0], list):
            columns[field.name] = list(chain.from_iterable(values))
        else:
            columns[field.name] = _concatenate_arrays(values, counts)
    return type(parts[0])(**columns)


def _merge_categories(parts: list[Dataset]) -> tuple[list[Category], list[list[int]]]:
    """Return one category for each name, and the merged index of each part's categories."""
    merged: dict[tuple[str, bool, int], tuple[int, Category]] = {}
    category_indices: list[list[int]] = []
    for part in parts:
        name_counts: Counter[str] = Counter()
        category_indices.append([])
        for category in part.categories:
            name_counts[category.name] += 1
            key = category.name, category.is_listed, name_counts[category.name]
            category_indices[-1].append(merged.setdefault(key, (len(merged), category))[0])
    return [category for _, category in merged.values()], category_indices


def combine_datasets(parts: list[Dataset]) -> Dataset:
    """Concatenate `parts`, each of one source. Ids stay per source; categories merge by name."""
    categories, category_indices = _merge_categories(parts)
    image_offsets = counts_to_offsets(np.array([len(part.images.ids) for part in parts]))
    annotation_offsets = counts_to_offsets(
        np.array([len(part.annotations.ids) for part in parts])
    ).tolist()

    def merge_by_annotation(tables: list[dict[int, _Value]]) -> dict[int, _Value]:
        return {
            annotation_offsets[file] + index: value
            for file, table in enumerate(tables)
            for index, value in table.items()
        }

    images, annotations = [], []
    for file, part in enumerate(parts):
        part_annotations = part.annotations
        images.append(replace(part.images, source_indices=part.images.source_indices + file))
        annotations.append(
            replace(
                part_annotations,
                source_indices=part_annotations.source_indices + file,
                image_indices=np.where(
                    part_annotations.image_indices < 0,
                    -1,
                    part_annotations.image_indices + image_offsets[file],
                ),
                category_indices=np.take(category_indices[file], part_annotations.category_indices),
            )
        )
    return Dataset(
        source_names=[part.source_names[0] for part in parts],
        options=parts[0].options,
        formats=[part.formats[0] for part in parts],
        source_infos=[part.source_infos[0] for part in parts],
        images=_concatenate_fields(images),
        annotations=_concatenate_fields(annotations),
        categories=categories,
        unknown_image_ids=merge_by_annotation([part.unknown_image_ids for part in parts]),
        row_errors=merge_by_annotation([part.row_errors for part in parts]),
        polygons=merge_by_annotation([part.polygons for part in parts]),
        keypoints=merge_by_annotation([part.keypoints for part in parts]),
        read_paths=[path for part in parts for path in part.read_paths],
    )
