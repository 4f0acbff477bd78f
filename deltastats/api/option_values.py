"""Parsers and formatters of option values.

A parser takes the option's name and its value, as a Python object or as command-line text, and
returns one canonical form. A formatter returns one command-line value for each use of the flag.
"""

import math
import os
import re
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

import numpy as np

from deltastats.recipe.tables import flatten_table
from deltastats.recipe.toml_io import format_toml_value
from deltastats.utils.errors import InputError, prefix_errors

MAX_IMAGES = 100_000
"""Their proposals are held in memory: 32 kB for each image, at 2,000 proposals."""
MAX_JOBS = 1024
MAX_SEED = 2**32 - 1


def _make_error(name: str, expected: str, value: object) -> InputError:
    return InputError(f"{name}: expected {expected}, got {value!r}")


def parse_numbers(name: str, value: Any) -> list[float]:
    """Parse `0.5`, `[16, 32]` or `"16,32"` into a flat list."""
    try:
        items = value.strip("()[] ").split(",") if isinstance(value, str) else np.ravel(value)
        return [float(item) for item in items]
    except (TypeError, ValueError, OverflowError):
        raise _make_error(name, "comma-separated numbers", value) from None


def parse_size(name: str, value: Any) -> tuple[int, ...]:
    """Parse `640`, `(640, 480)` or `"640x480"` into one or two positive integers."""
    try:
        sides = parse_numbers(
            name, re.sub("[xX×]", ",", value) if isinstance(value, str) else value
        )
    except InputError:
        sides = []
    if len(sides) not in (1, 2) or not all(side >= 1 and side.is_integer() for side in sides):
        raise _make_error(name, "a size such as 640x480", value)
    return tuple(map(int, sides))


def parse_width_height(name: str, value: Any) -> tuple[int, ...]:
    if len(sides := parse_size(name, value)) != 2:
        raise _make_error(name, "a width and a height, such as 640x480", value)
    return sides


def parse_stage_values(name: str, value: Any) -> list[float] | dict[str, float | list[float]]:
    """Parse numbers, a mapping from stage name to numbers, or a list of `STAGE=NUMBERS` strings."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        if all("=" in item for item in value):
            value = dict(item.split("=", 1) for item in value)
        elif len(value) == 1:
            value = value[0]
        else:
            raise _make_error(name, "STAGE=VALUE for each of several values", value)
    if not isinstance(value, Mapping):
        return parse_numbers(name, value)
    parsed = {stage: parse_numbers(name, numbers) for stage, numbers in value.items()}
    return {
        stage: numbers[0] if len(numbers) == 1 else numbers for stage, numbers in parsed.items()
    }


def parse_overrides(name: str, value: Any) -> dict[str, Any] | None:
    if not isinstance(value or {}, Mapping):
        raise _make_error(name, 'a mapping of dotted keys, such as {"anchors.border": 0}', value)
    return dict(value) if value else None


def parse_columns(name: str, value: Any) -> dict[str, str] | None:
    """Parse a mapping from role to column name, or a list of `ROLE=NAME` strings."""
    if isinstance(value, list) and all("=" in str(item) for item in value):
        value = dict(str(item).split("=", 1) for item in value)
    if not isinstance(value, Mapping) or not all(isinstance(v, str) for v in value.values()):
        raise _make_error(name, "a column name for each role, such as class=species", value)
    return dict(value) or None


def parse_choice(name: str, value: Any, *, choices: Any) -> Any:
    """Require `value` to be one of the values of the Literal type `choices`."""
    if value not in get_args(choices):
        raise _make_error(name, f"one of {', '.join(get_args(choices))}", value)
    return value


def parse_directory(name: str, value: Any) -> Path | None:
    if value and not os.path.isdir(value):  # noqa: PTH112 (Path.is_dir can raise)
        raise _make_error(name, "a directory", os.fspath(value))
    return Path(value) if value else None


def parse_existing_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name}: expected a path, got a value of type {type(value).__name__}")
    with prefix_errors(path := Path(value)):
        path.stat()
    return path


def parse_existing_paths(name: str, value: Any) -> tuple[Path, ...]:
    paths = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(parse_existing_path(name, path) for path in paths)


def parse_positive_number(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise _make_error(name, "a positive number", value)
    return float(value)


def parse_integer(name: str, value: Any, *, minimum: int, maximum: int) -> int:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise _make_error(name, f"an integer from {minimum} to {maximum:,}", value)
    return int(value)


def _join_numbers(values: Any, separator: str = ",") -> str:
    return separator.join(f"{value:.15g}" for value in np.ravel(values))


def format_text(value: object) -> list[str]:
    return [str(value)]


def format_size(sides: tuple[int, ...]) -> list[str]:
    return [_join_numbers(sides, "x")]


def format_stage_values(values: Any) -> list[str]:
    if isinstance(values, Mapping):
        return [f"{stage}={_join_numbers(numbers)}" for stage, numbers in values.items()]
    return [_join_numbers(values)]


def format_columns(columns: dict[str, str]) -> list[str]:
    return [f"{role}={column}" for role, column in columns.items()]


def format_overrides(overrides: dict[str, Any]) -> list[str]:
    return [f"{key}={format_toml_value(value)}" for key, value in flatten_table(overrides).items()]
