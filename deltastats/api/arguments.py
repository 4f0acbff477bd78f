"""Options as command-line arguments, for the commands that outputs suggest."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from deltastats.api.options import (
    DETECTOR_OPTION_NAMES,
    OPTION_SPECS,
    READ_OPTION_NAMES,
    MeasureOptions,
    get_flag,
)
from deltastats.api.recipe_source import RecipeSource
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.formats.file_index import make_absolute
from deltastats.report.schema import BaseReport
from deltastats.utils.text import sanitize_text

_MAX_SIBLING_DEPTH = 2
"""The number of components that a stored path may have after `..`, as in `../images/train`."""


def format_path(path: Path) -> str:
    """Return `path` as an argument, with a `./` prefix if it would be parsed as an option."""
    return f"./{path}" if str(path).startswith("-") and str(path) != "-" else str(path)


def _format_stored_path(directory: Path | None, path: Path) -> str:
    """Return `path` relative to `directory` if it is nearby, and otherwise a placeholder.

    Stored outputs are shared, so they must not reveal the directories above a dataset.
    """
    path = make_absolute(path)
    if directory and path.is_relative_to(directory.parent):
        relative = Path(os.path.relpath(path, directory))
        is_nearby = path.is_relative_to(directory) or len(relative.parts) <= 1 + _MAX_SIBLING_DEPTH
        # `..` leads elsewhere if `directory` is a symbolic link.
        if is_nearby and (directory / relative).resolve() == path.resolve():
            return sanitize_text(format_path(relative))
    return sanitize_text(f"/path/to/{path.name}")


def _format_config(source: RecipeSource, to_argument: Callable[[Path], str]) -> Sequence[str]:
    if source.stored_arguments is not None:
        return source.stored_arguments
    return ["--config", to_argument(source.paths[0]) if source.paths else "RECIPE.toml"]


def format_arguments(
    options: MeasureOptions, to_argument: Callable[[Path], str] = str
) -> Iterator[str]:
    """Yield the flags that select the detector of `options` and read the data in the same way.

    Args:
        options: The options to format.
        to_argument: Formats a path. By default, it is written as it was given.
    """
    for name, value in options.explicit_values.items():
        if name == "config":
            yield from _format_config(value, to_argument)
        elif name == "images":
            yield from (get_flag(name), to_argument(value))
        elif name == "augment":
            yield get_flag(name)
        elif format_values := OPTION_SPECS[name].format:
            for text in format_values(value):
                yield from (get_flag(name), text)


def format_stored_arguments(dataset: Dataset, options: MeasureOptions) -> tuple[str, ...]:
    """Return arguments that work in the directory that contains the first source's name.

    The read options come from `dataset`, which `load` may have read in an earlier call.
    """
    directory = dataset.source_infos[0].path
    for _ in Path(dataset.source_names[0]).parts:
        directory = directory and directory.parent
    to_argument = partial(_format_stored_path, directory)
    sources = zip(dataset.source_names, dataset.source_infos, strict=True)
    read_values = {name: getattr(dataset.options, name) for name in READ_OPTION_NAMES}
    return (
        *(to_argument(info.path) if info.path else name for name, info in sources),
        *format_arguments(replace(options, **read_values), to_argument),
    )


def get_detector_arguments(report: BaseReport) -> tuple[str, ...] | None:
    """Return the stored arguments that selected the recipe of `report`; None if it stores none."""
    if not report.settings.arguments:
        return None
    other_flags = {get_flag(name) for name in OPTION_SPECS if name not in DETECTOR_OPTION_NAMES}
    flags = report.settings.arguments[len(report.data.files) :]
    return tuple(takewhile(lambda argument: argument not in other_flags, flags))
