"""Build the per-annotation, per-positive and per-finding tables as named column arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.finding import Finding
from deltastats.geometry.coder import DELTA_NAMES
from deltastats.matching.matches import MATCH_TYPE_NAMES
from deltastats.matching.run import Run
from deltastats.stats.measurement import exclude_zero_overlap_boxes, measure_stage
from deltastats.stats.rows import BOX_STATUSES, MatchRows, collect_box_rows, collect_match_rows
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

Columns = dict[str, Array]
"""A missing value is NaN in a numeric column and None in any other."""

_CORNER_NAMES = ("x1", "y1", "x2", "y2")


def take_or_none(values: Sequence[Any], indices: Array) -> Array:
    """Return `values` at `indices` as an object array, with None for index -1."""
    return np.array([*values, None], object).take(indices)


def _convert_integer_ids(ids: Array) -> Array:
    """Return `ids` as int64 if all are integers, so that the column joins with user tables."""
    converted = np.array(ids.tolist()) if set(map(type, ids)) == {int} else ids
    return converted if converted.dtype == np.int64 else ids


def build_id_columns(dataset: Dataset) -> Columns:
    """Return the columns that identify each annotation."""
    annotations = dataset.annotations
    image_ids = take_or_none(dataset.images.ids, annotations.image_indices)
    for index, image_id in dataset.unknown_image_ids.items():
        image_ids[index] = image_id
    ids = dataset.get_annotation_ids(np.arange(len(annotations.ids)))
    return {
        "annotation_id": _convert_integer_ids(np.array(ids, object)),
        "image_id": _convert_integer_ids(image_ids),
        "file_name": take_or_none(dataset.images.names, annotations.image_indices),
        "category": take_or_none(dataset.category_names, annotations.category_indices),
    }


def build_file_column(dataset: Dataset) -> Columns:
    """Return a `file` column if there are several files, as ids are unique only within one."""
    has_several_files = len(dataset.source_names) > 1
    return (
        {"file": take_or_none(dataset.source_names, dataset.annotations.source_indices)}
        if has_several_files
        else {}
    )


def _join_finding_codes(findings: list[Finding], count: int) -> Array:
    """Return the comma-separated finding codes of each of `count` annotations."""
    masks_by_code = {finding.code: np.zeros(count, bool) for finding in findings}
    for finding in findings:
        masks_by_code[finding.code][finding.annotation_indices] = True
    codes = np.full(count, "", object)
    for code, mask in masks_by_code.items():
        previous_codes = codes[mask]
        codes[mask] = np.where(previous_codes == "", code, previous_codes + f",{code}")
    return codes


def build_box_columns(run: Run, findings: list[Finding]) -> Columns:
    """Return one row per annotation, in file order. `findings` must be those of `run`."""
    dataset, rows = run.dataset, collect_box_rows(run)
    return {
        **build_id_columns(dataset),
        **dict(zip("xywh", dataset.annotations.xywh.copy(), strict=True)),
        "input_w": rows.input_sizes[0],
        "input_h": rows.input_sizes[1],
        "status": take_or_none(BOX_STATUSES, rows.status),
        "best_iou": rows.best_iou,
        "level": np.where(rows.level < 0, np.nan, rows.level),
        "positives": rows.positives,
        "findings": _join_finding_codes(findings, len(rows.status)),
        **{
            f"anchor_{name}": row for name, row in zip(_CORNER_NAMES, rows.best_anchor, strict=True)
        },
        **build_file_column(dataset),
    }


def _build_stage_match_columns(
    stage: str, rows: MatchRows, id_columns: Columns, is_anchor_stage: bool
) -> Columns:
    return {
        "stage": np.full(len(rows.match_type), stage, object),
        **{name: column.take(rows.annotation_indices) for name, column in id_columns.items()},
        **{
            f"ref_{name}": row
            for name, row in zip(_CORNER_NAMES, rows.reference_boxes, strict=True)
        },
        "level": rows.level.astype(float)
        if is_anchor_stage
        else np.full(len(rows.match_type), np.nan),
        "iou": rows.iou.astype(float),
        "kind": take_or_none(MATCH_TYPE_NAMES, rows.match_type),
        "weight": rows.weight,
        **dict(zip(DELTA_NAMES, rows.deltas.astype(float), strict=True)),
        "pass": rows.pass_indices,
        "flip_x": rows.flipped[0],
        "flip_y": rows.flipped[1],
    }


def build_match_columns(run: Run) -> Columns:
    """Return one row per positive of each measured stage in each pass."""
    if not run.measured_stages:
        raise InputError(
            f"{run.recipe.name} has no anchors, so its matches are only estimated; pass proposals"
        )
    id_columns, stages = build_id_columns(run.dataset) | build_file_column(run.dataset), []
    for name in run.measured_stages:
        is_anchor_stage = name == run.recipe.anchor_stage
        stages.append(
            _build_stage_match_columns(
                name, collect_match_rows(run, name), id_columns, is_anchor_stage
            )
        )
        if is_anchor_stage and run.options.proposals:
            run = exclude_zero_overlap_boxes(run, name, measure_stage(run, name))
    return {name: np.concatenate([stage[name] for stage in stages]) for name in stages[0]}


def build_finding_columns(findings: list[Finding]) -> Columns:
    """Return one row per finding."""
    names = ("code", "severity", "count", "message", "cause", "effect", "fix", "file", "stage")
    return {
        name: np.fromiter((getattr(f, name) for f in findings), int if name == "count" else object)
        for name in (*names, "annotation_ids", "image_ids")
    }
