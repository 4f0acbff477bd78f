"""The two sides of a check or a comparison. Each is a stored report, or annotations to measure."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deltastats.api.arguments import get_detector_arguments
from deltastats.api.measure import GroundTruth, measure_data
from deltastats.api.options import READ_OPTION_NAMES, MeasureOptions, get_flag
from deltastats.api.recipe_source import RecipeSource
from deltastats.api.report import Report
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.sources import (
    BufferedFile,
    is_json,
    is_multi_file_source,
    read_source_bytes,
    select_applicable_options,
)
from deltastats.matching.run import Run
from deltastats.recipe import tables
from deltastats.recipe.model import RecipeSpec
from deltastats.report import migrations, schema
from deltastats.report.compare import get_source_name
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.files import PathLike
from deltastats.utils.text import sanitize_text

ReportOrData = schema.BaseReport | GroundTruth

_LARGE_FILE_BYTES = 64 << 20
"""A file of this size is recognized as a report only if it starts with `schema_version`."""
_HEAD_BYTES = 100


@dataclass(frozen=True)
class Side:
    """A report, or annotations that are not parsed yet, with their path if they have one."""

    content: ReportOrData
    path: Path | None = None

    @property
    def report(self) -> schema.BaseReport | None:
        return self.content if isinstance(self.content, schema.BaseReport) else None


@dataclass(frozen=True)
class MeasuredSide:
    """A side with its report. `run` and `options` are None if the side was given as a report."""

    side: Side
    report: Report
    run: Run | None = None
    options: MeasureOptions | None = None

    @property
    def input_paths(self) -> list[PathLike]:
        return [*self.report.input_paths, *([self.side.path] if self.side.path else [])]


def _is_large_annotation_file(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < _LARGE_FILE_BYTES:
        return False
    with path.open("rb") as file:
        return b'"schema_version"' not in file.read(_HEAD_BYTES)


def open_side(source: ReportOrData) -> Side:
    """Decide whether `source` is a report or annotations, and load it if it is a report."""
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if not isinstance(source, str | os.PathLike):
        return Side(source)
    with prefix_errors(source):
        path = Path(source)
        if is_multi_file_source(path) or _is_large_annotation_file(path):
            return Side(path, path)
        content = read_source_bytes(source)
        if is_json(content, path) and schema.is_report(content):
            return Side(Report.from_json(content), path)
        # A regular file is read again later, so that two are never in memory. A pipe cannot be.
        return Side(path if path.is_file() else BufferedFile(path, content), path)


def _reject_unused_options(reports: Sequence[schema.BaseReport], options: MeasureOptions) -> None:
    """Raise InputError for an option that affects measurement, as `reports` are all measured."""
    ignored_names = ["jobs", "progress"]
    if all(report.recipe and report.recipe.name == options.preset for report in reports):
        ignored_names.append("preset")
    if flags := [get_flag(name) for name in options.explicit_values if name not in ignored_names]:
        raise InputError(
            f"{', '.join(flags)} would have no effect, as a report is already measured; pass the "
            "annotations instead of the report, or omit the option"
        )


def _upgrade_recipe(report: schema.BaseReport, recipe: RecipeSpec) -> RecipeSpec:
    """For a version 1 report of an unmodified preset, return the preset with its newer keys."""
    if report.schema_version == 1 and recipe.name in tables.list_preset_names():
        preset = tables.load_preset(recipe.name)
        if not tables.diff_recipes(recipe, preset, key_filter=migrations.is_v1_recipe_key):
            return preset
    return recipe


def resolve_options(
    sides: Sequence[Side], options: MeasureOptions, detector_option_names: Sequence[str]
) -> MeasureOptions:
    """Return the options with which the annotations among `sides` are measured.

    They inherit the recipe, augmentation, sampling and seed of a report among `sides`, unless one
    of the options in `detector_option_names` is set.
    """
    reports = [side.report for side in sides if side.report]
    if len(reports) == len(sides):
        _reject_unused_options(reports, options)
        return options
    if not reports or options.explicit_values.keys() & detector_option_names:
        return options
    if not (report := reports[0]).recipe:
        return options
    source = RecipeSource(
        _upgrade_recipe(report, report.recipe),
        report.origin,
        report.get_origin_kind(),
        changes=tuple(report.changes),
        stored_arguments=get_detector_arguments(report),
    )
    return replace(
        options,
        config=source,
        augment=options.augment and report.settings.augment,
        sampling=options.sampling and report.settings.sampling,
        seed=options.seed or report.settings.seed,
    )


def _drop_foreign_read_options(side: Side, other: Side, options: MeasureOptions) -> MeasureOptions:
    """Unset the read options that apply to the format of `other` but not to that of `side`."""
    if not (side.path and other.path) or other.report:
        return options
    applicable, other_applicable = (
        select_applicable_options(path, options.read_options) for path in (side.path, other.path)
    )
    unset_values: dict[str, Any] = {
        name: None
        for name in READ_OPTION_NAMES
        if getattr(other_applicable, name) == getattr(options, name) != getattr(applicable, name)
    }
    return replace(options, **unset_values)


def measure_side(side: Side, other: Side | None, options: MeasureOptions) -> MeasuredSide:
    """Measure `side`, unless it is a report. `other` is the side that it will be compared with."""
    content = side.content
    if isinstance(content, schema.BaseReport):
        return MeasuredSide(
            side, content if isinstance(content, Report) else Report.from_base(content)
        )
    if other:
        options = _drop_foreign_read_options(side, other, options)
    measured = measure_data(content, options)
    return MeasuredSide(side, measured.report, measured.run, options)


def find_baseline_images(baseline: Side, current: Side, images: Path | None) -> Path | None:
    """Return the baseline's own image directory if it has one, and otherwise `images`.

    With `main/data/train.json` as the baseline of `data/train.json`, the baseline's checkout is
    `main`, and its images are at `main/<images>`.
    """
    if not (images and baseline.path and current.path):
        return images
    suffix, baseline_parts = (
        Path(os.path.relpath(current.path)).parts,
        baseline.path.absolute().parts,
    )
    directory = Path(*baseline_parts[: -len(suffix) or None], os.path.relpath(images))
    return directory if baseline_parts[-len(suffix) :] == suffix and directory.is_dir() else images


def share_image_directory(first: MeasuredSide, second: MeasuredSide) -> bool:
    one, other = (
        side.run.source_dataset.options.images if side.run else None for side in (first, second)
    )
    return bool(one and other and one.samefile(other))


def _list_label_files(measured: MeasuredSide) -> list[str]:
    """Return the label files that were just read; none for a report or for data in memory."""
    if not measured.run or isinstance(measured.side.content, Dataset | BufferedFile):
        return []
    infos = measured.run.source_dataset.source_infos
    if not all(info.path for info in infos):
        return []
    return [path for info in infos for path in info.label_paths or [str(info.path)]]


def reject_same_label_files(first: MeasuredSide, second: MeasuredSide) -> None:
    """Raise InputError if both sides were read from the same files, and so cannot differ."""
    first_paths, second_paths = map(_list_label_files, (first, second))
    if not first_paths or len(first_paths) != len(second_paths):
        return
    resolved_paths = set(map(os.path.realpath, first_paths))
    if all(os.path.realpath(path) in resolved_paths for path in second_paths):
        first_name, second_name = (
            sanitize_text(side.side.path or get_source_name(side.report), 200)
            for side in (first, second)
        )
        raise InputError(
            f"{first_name} and {second_name} resolve to the same label files, such as "
            f"{sanitize_text(min(resolved_paths), 200)}, so no change could be detected; give each "
            "version its own copy of the labels, referenced by relative paths"
        )


def format_side_names(sides: Sequence[MeasuredSide]) -> tuple[str, str]:
    """Return the file names, with the parent directory only where the names are equal."""
    paths = [measured.side.path and measured.side.path.absolute() for measured in sides]
    if paths[0] != paths[1] and len({path and path.name for path in paths}) == 1:
        names = [f"{path.parent.name}/{path.name}" for path in paths if path]
    else:
        names = [
            path.name if path and measured.side.report else get_source_name(measured.report)
            for path, measured in zip(paths, sides, strict=True)
        ]
    first, second = (sanitize_text(name, 200) for name in names)
    return first, second
