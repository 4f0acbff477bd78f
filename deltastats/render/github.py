"""The result of `check` as GitHub Actions workflow commands, which annotate the changed files."""

import os
import re
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from deltastats.datasets.dataset import Dataset, SourceInfo
from deltastats.diagnostics.finding import Finding
from deltastats.report.check import BaseCheckResult
from deltastats.report.check_schema import CheckCase
from deltastats.report.descriptions import describe_box, format_fix_line
from deltastats.utils.text import escape_ci_commands, sanitize_text

_LEVELS = {"fail": "error", "warn": "warning"}
_MAX_ANNOTATIONS_PER_CASE = 10
"""GitHub displays ten errors and ten warnings of a step."""
_ROW_ID = re.compile(r"(.+):(\d+)(?:#\d+)?", re.DOTALL)
"""Matches the id of a VOC, YOLO or CSV row. The groups are its file and line."""
_MESSAGE_ESCAPES = {ord(character): f"%{ord(character):02X}" for character in "%\r\n"}
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | {ord(":"): "%3A", ord(","): "%2C"}


class _Location(NamedTuple):
    path: Path | None = None
    line: int | None = None


def _find_source(dataset: Dataset | None, file: str | None) -> tuple[SourceInfo, bool]:
    """Return the source named `file`, by default the first, and whether its ids name lines."""
    if not dataset:
        return SourceInfo(), False
    index = dataset.source_names.index(file) if file in dataset.source_names else 0
    return dataset.source_infos[index], dataset.formats[index] != "coco"


def _locate_source(info: SourceInfo) -> _Location:
    if info.path and not info.path.is_dir():
        return _Location(info.path)
    return _Location(Path(info.label_paths[0]) if len(info.label_paths) == 1 else None)


def _locate_row(annotation_id: object, info: SourceInfo, dataset: Dataset) -> _Location:
    """Resolve a `file:line` id. Its file is a label file, a list of images, or the table itself."""
    if not (match := _ROW_ID.fullmatch(str(annotation_id))):
        return _locate_source(info)
    paths = [
        path
        for path in info.label_paths or [str(info.path or "")]
        if f"/{path}".replace(os.sep, "/").endswith(f"/{match[1]}")
    ] or [path for path in dataset.read_paths if path.endswith(os.sep + match[1])]
    # Ids are relative to the label files' common directory, so the shortest match is the file.
    return _Location(Path(min(paths, key=len)), int(match[2])) if paths else _locate_source(info)


def _format_command(case: CheckCase, location: _Location, lines: list[str], root: Path) -> str:
    properties: dict[str, object] = {}
    if location.path and (path := location.path.resolve()).is_relative_to(root):
        properties = {"file": path.relative_to(root).as_posix(), "line": location.line}
    properties["title"] = f"deltastats: {case.name}"
    header = ",".join(
        f"{key}={escape_ci_commands(sanitize_text(value)).translate(_PROPERTY_ESCAPES)}"
        for key, value in properties.items()
        if value
    )
    message = escape_ci_commands("\n".join(sanitize_text(line) for line in lines if line))
    return f"::{_LEVELS[case.status]} {header}::{message.translate(_MESSAGE_ESCAPES)}"


def _render_case(case: CheckCase, dataset: Dataset | None, root: Path) -> Iterator[str]:
    """Yield a command for each new row of a finding if rows have lines, and otherwise one."""
    finding: Finding | None = case.faults.finding if case.faults else None
    info, has_lines = _find_source(dataset, finding.file if finding else None)
    if not (dataset and finding and finding.boxes and has_lines):
        yield _format_command(case, _locate_source(info), [case.reason, *case.details], root)
        return
    for box in finding.boxes[:_MAX_ANNOTATIONS_PER_CASE]:
        lines = [
            case.reason,
            describe_box(box),
            finding.cause,
            finding.effect,
            format_fix_line(finding),
        ]
        yield _format_command(case, _locate_row(box.annotation_id, info, dataset), lines, root)


def render_github_annotations(result: BaseCheckResult, root: Path) -> str:
    """Return one line for each failure and new warning, with paths relative to `root`.

    The first line of every case precedes the second of any, so that GitHub's limit hides no case.
    """
    commands_by_case = []
    for case in result.cases:
        if case.status in _LEVELS:
            run = (result.splits[case.split] if case.split else result).run
            commands_by_case.append(
                _render_case(case, run.source_dataset if run else None, root.resolve())
            )
    commands = chain.from_iterable(zip_longest(*commands_by_case))
    return "".join(f"{command}\n" for command in commands if command)
