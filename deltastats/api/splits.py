"""Open and measure the validation splits of a check, and relate them to the training split."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, get_args

from msgspec import structs

from deltastats.api.measure import GroundTruth
from deltastats.api.option_values import parse_directory
from deltastats.api.options import READ_OPTION_NAMES
from deltastats.api.report import Report
from deltastats.api.sides import MeasuredSide, Side, measure_side, open_side
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.formats.splits import select_splits
from deltastats.diagnostics.finding import Finding, Severity
from deltastats.diagnostics.splits import Split, diagnose_classes, diagnose_leaks, diagnose_shifts
from deltastats.matching.run import Run
from deltastats.report.compare import compare_reports, get_source_name
from deltastats.stats.drift import Limits
from deltastats.stats.drift.counts import SIZES_TEST
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.text import format_count, format_truncated_list, sanitize_text


@dataclass(frozen=True)
class SplitRequest:
    """One value of `val`: annotations, or the name of a split of the training source."""

    source: GroundTruth
    images: Path | None = None
    """Its image directory, if that is not the training split's."""


def _get_run(side: MeasuredSide) -> Run:
    if not side.run:
        raise InputError("val requires annotations for every split, got a report")
    return side.run


def _list_split_names(dataset: Dataset) -> list[str]:
    return list(dict.fromkeys(name for info in dataset.source_infos for name in info.split_names))


def _is_split_name(source: object, dataset: Dataset) -> bool:
    """A split takes precedence over a path with the same name, which `./name` selects."""
    with suppress(InputError):
        return isinstance(source, str) and bool(select_splits(_list_split_names(dataset), source))
    return False


def _reopen_side(training: MeasuredSide) -> Side:
    """Return the source of `training`, to read another of its splits."""
    dataset, content = _get_run(training).source_dataset, training.side.content
    paths = list(dict.fromkeys(info.path for info in dataset.source_infos))
    if isinstance(content, Dataset) and all(paths):
        return Side(list(filter(None, paths)))
    if isinstance(content, Dataset) or training.side.path == Path("-"):
        raise InputError("val names a split of a source that cannot be read again; pass a file")
    return training.side


def _measure_split(request: SplitRequest, training: MeasuredSide) -> MeasuredSide:
    """Measure a split with the options of `training`, except its split and its RoI inputs."""
    dataset, source = _get_run(training).source_dataset, request.source
    assert training.options
    values: dict[str, Any] = {name: getattr(dataset.options, name) for name in READ_OPTION_NAMES}
    if isinstance(source, Dataset):
        values = dict.fromkeys(values)
    values |= {"split": None, "images": request.images or values["images"]}
    options = replace(training.options.without_roi_inputs(), **values)
    if _is_split_name(source, dataset):
        return measure_side(_reopen_side(training), None, replace(options, split=str(source)))
    if isinstance(source, str) and source != "-" and not os.path.lexists(source):
        names = format_truncated_list(_list_split_names(dataset), 20) or "it has none"
        raise InputError(
            f"val: expected a path or a split of {get_source_name(training.report)} ({names}), "
            f"got {source!r}"
        )
    side = open_side(source)
    measured = measure_side(side, training.side, options)
    if side.path and len(_list_split_names(_get_run(measured).source_dataset)) > 1:
        # By default, a source with several splits is read as its training split.
        measured = measure_side(side, training.side, replace(options, split="val"))
    _get_run(measured)
    return measured


def _build_split_names(sides: Sequence[MeasuredSide]) -> list[str]:
    """Name each side by its split or its file; where those repeat, add its directory or number."""
    names = []
    for side in sides:
        splits = side.report.data.splits
        names.append(
            splits[0] if len(set(splits)) == 1 and splits[0] else get_source_name(side.report)
        )
    names = [
        f"{side.side.path.absolute().parent.name}/{name}"
        if side.side.path and names.count(name) > 1
        else name
        for side, name in zip(sides, names, strict=True)
    ]
    return [
        sanitize_text(f"{name} ({index + 1})" if name in names[:index] else name, 200)
        for index, name in enumerate(names)
    ]


def _diagnose_split(
    side: MeasuredSide, training: MeasuredSide, splits: Sequence[Split], limits: Limits
) -> Iterator[Finding]:
    """`splits` starts with that of `training`, and ends with that of `side`."""
    recipe, (*earlier_splits, split) = _get_run(training).recipe, splits
    yield from diagnose_classes(split, splits[0], recipe)
    for earlier in earlier_splits:
        yield from diagnose_leaks(split, earlier, recipe)
    # A split that does not train has no use for findings about anchors and targets.
    for finding in side.report.findings:
        if not finding.stage and (finding.file or finding not in training.report.findings):
            yield finding
    tests = {SIZES_TEST, *(stage.name for stage in training.report.stages)}
    drift = compare_reports(training.report, side.report, limits).drift
    yield from diagnose_shifts([s for s in drift if s.stage in tests], splits[0], recipe)


def _add_split_findings(
    training: MeasuredSide, sides: dict[str, MeasuredSide], training_name: str, limits: Limits
) -> dict[str, MeasuredSide]:
    splits, results = [Split(training_name, _get_run(training).source_dataset)], {}
    for name, side in sides.items():
        splits.append(Split(name, _get_run(side).source_dataset))
        findings = list(_diagnose_split(side, training, splits, limits))
        findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
        report = Report.from_base(structs.replace(side.report, findings=findings), side.input_paths)
        results[name] = replace(side, report=report)
    return results


def _relocate_path(path: Path, current: Path, baseline: Path) -> Path | None:
    """Return the existing counterpart of `path` in the baseline's checkout.

    With `main/data/train.json` as the `baseline` of `data/train.json`, the counterpart of
    `data/val.json` is `main/data/val.json`.
    """
    current, baseline = (p if p.is_dir() else p.parent for p in (current, baseline))
    counterpart = baseline / os.path.relpath(path, current)
    return counterpart if counterpart.exists() and not counterpart.samefile(path) else None


def _find_baseline_request(
    request: SplitRequest, current: MeasuredSide, baseline: MeasuredSide
) -> SplitRequest | None:
    """Return the earlier version of the split that `request` selects, if `baseline` has one."""
    source, images = request.source, request.images
    current_path, baseline_path = current.side.path, baseline.side.path
    if images and current_path and baseline_path:
        images = _relocate_path(images, current_path, baseline_path) or images
    if _is_split_name(source, _get_run(current).source_dataset):
        is_present = _is_split_name(source, _get_run(baseline).source_dataset)
        return SplitRequest(source, images) if is_present else None
    if not (isinstance(source, str | os.PathLike) and current_path and baseline_path):
        return None
    path = _relocate_path(Path(source), current_path, baseline_path)
    return SplitRequest(path, images) if path else None


def _load_stored_splits(side: MeasuredSide) -> dict[str, MeasuredSide]:
    reports = side.report.validation or {}
    return {name: MeasuredSide(Side(r), Report.from_base(r)) for name, r in reports.items()}


def measure_splits(
    requests: Sequence[SplitRequest],
    current: MeasuredSide,
    baseline: MeasuredSide | None,
    limits: Limits,
) -> dict[str, tuple[MeasuredSide, MeasuredSide | None]]:
    """Return each validation split by name, with its version in `baseline` if that has one.

    The report of a split includes the findings about its relation to the other splits. Without
    `requests`, the splits are those that a stored report of `current` holds.
    """
    baseline_sides = _load_stored_splits(baseline) if baseline else {}
    if not requests:
        stored = _load_stored_splits(current)
        return {name: (side, baseline_sides.get(name)) for name, side in stored.items()}
    measured = [_measure_split(request, current) for request in requests]
    training_name, *names = _build_split_names([current, *measured])
    sides = dict(zip(names, measured, strict=True))
    sides = _add_split_findings(current, sides, training_name, limits)
    if baseline and baseline.run:
        for name, request in zip(names, requests, strict=True):
            if baseline_request := _find_baseline_request(request, current, baseline):
                with prefix_errors(f"the baseline of {name}"):
                    baseline_sides[name] = _measure_split(baseline_request, baseline)
        baseline_sides = _add_split_findings(baseline, baseline_sides, training_name, limits)
    return {name: (side, baseline_sides.get(name)) for name, side in sides.items()}


def describe_split(name: str, side: MeasuredSide, training: MeasuredSide) -> str:
    """Return a line with the size of a split, and the method that looked for its leaks."""
    data = side.report.data
    line = f"Split {name}: {format_count(data.images, 'image')}"
    line += f", {format_count(data.annotations or 0, 'annotation')}"
    if not (side.run and training.run):
        return line
    paths = [*side.run.source_dataset.images.paths, *training.run.source_dataset.images.paths]
    if all(paths):
        return f"{line}; images compared by content"
    if any(paths):
        hint = (
            " (--val-images sets this split's directory)" if not any(paths[: data.images]) else ""
        )
        missing = format_count(paths.count(None), "image")
        return f"{line}; {missing} with no file compared by name, size and boxes{hint}"
    return f"{line}; images compared by name, size and boxes, as there are no image files"


def parse_split_requests(val: Any, val_images: Any) -> list[SplitRequest]:
    """Pair the `val` and `val_images` of `check`. Each is None, one value, or a list."""
    sources, directories = (
        [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
        for value in (val, val_images)
    )
    if directories and len(directories) != len(sources):
        raise InputError(
            f"val_images: expected one directory for each val ({len(sources)}), "
            f"got {len(directories)}"
        )
    paths = [parse_directory("val_images", directory) for directory in directories]
    return [SplitRequest(*pair) for pair in zip_longest(sources, paths)]
