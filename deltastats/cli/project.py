"""`[tool.deltastats]` in pyproject.toml, converted to command-line arguments.

A key is the long flag of any command, so a new flag is a setting too. A table such as
`[tool.deltastats.check]` applies to one command, and takes precedence.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typer.core import TyperArgument, TyperCommand

from deltastats.utils.errors import InputError, format_suggestion, prefix_errors

_TABLE = "tool.deltastats"
_FILES_KEY = "files"
_COMMAND_LINE_ONLY_KEYS = ("force", "isolated")
"""With `force`, the pyproject.toml of a cloned repository could replace any of the user's files."""
_EXCLUSIVE_KEYS = {"preset", "config"}
"""A source with higher precedence that has one of these keys overrides both."""
_OPPOSITE_KEYS = {"accept": "fail-on", "fail-on": "accept"}
"""A code in one flag is removed from the opposite setting."""


@dataclass(frozen=True)
class AppliedSettings:
    """The settings that were added to a command line."""

    path: str = ""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The key of each parameter that received a value, by the parameter's name."""
    merged_names: Collection[str] = ()
    """The parameters among `keys` that the command line sets too."""

    def __str__(self) -> str:
        return f"{self.path} ({', '.join(self.keys.values())})" if self.keys else ""


class ConfigurableCommand(TyperCommand):
    """A command whose parameters have defaults in pyproject.toml."""

    path_names: Collection[str] = ()
    """The parameters whose type is Path. Their settings are relative to pyproject.toml."""

    def get_setting_parameters(self) -> dict[str, Any]:
        """Return the parameter of each key."""
        parameters: dict[str, Any] = {}
        arguments = [p for p in self.params if isinstance(p, TyperArgument)]
        if [argument.metavar for argument in arguments] == ["GT"]:
            parameters[_FILES_KEY] = arguments[0]
        for option in self.params:
            if option not in arguments and not getattr(option, "hidden", False):
                keys = [flag[2:] for flag in option.opts if flag.startswith("--")]
                # A repeatable flag also has the plural name of its Python keyword.
                keys += [str(option.name).replace("_", "-")] if option.multiple else []
                parameters |= dict.fromkeys(keys, option)
        return parameters


CommandLoaders = Mapping[str, Callable[[], ConfigurableCommand]]


def find_pyproject() -> Path | None:
    """Return the nearest pyproject.toml at or above the working directory."""
    candidates = (directory / "pyproject.toml" for directory in (Path.cwd(), *Path.cwd().parents))
    return next(filter(Path.is_file, candidates), None)


def _validate_keys(table: Any, table_key: str, loaders: CommandLoaders) -> None:
    """Require each key to belong to one of the commands, which are imported only as needed."""
    if not isinstance(table, dict):
        raise InputError(f"{table_key}: expected a table, got {table!r}")
    if forbidden_keys := [key for key in _COMMAND_LINE_ONLY_KEYS if key in table]:
        raise InputError(f"{table_key}.{forbidden_keys[0]}: only the command line can set it")
    valid_keys = set(loaders) if table_key == _TABLE else set()
    for load_command in loaders.values():
        if valid_keys.issuperset(table):
            return
        valid_keys.update(load_command().get_setting_parameters())
    if unknown_keys := [f"{table_key}.{key}" for key in table if key not in valid_keys]:
        candidates = (f"{table_key}.{key}" for key in valid_keys)
        raise InputError(
            f"unknown key {unknown_keys[0]}{format_suggestion(unknown_keys[0], candidates)}"
        )


def _read_settings(path: Path, command_name: str, loaders: CommandLoaders) -> dict[str, Any]:
    """Return the shared settings, overridden by those in the command's own table."""
    from deltastats.recipe.toml_io import read_toml

    tools = read_toml(path).get("tool")
    table = tools.get("deltastats", {}) if isinstance(tools, dict) else {}
    own_loader = {command_name: loaders[command_name]}
    _validate_keys(table, _TABLE, {**own_loader, **loaders})
    _validate_keys(own_table := table.get(command_name, {}), f"{_TABLE}.{command_name}", own_loader)
    overridden_keys = _EXCLUSIVE_KEYS if own_table.keys() & _EXCLUSIVE_KEYS else ()
    return {key: value for key, value in table.items() if key not in overridden_keys} | own_table


def _format_table(table: dict[str, Any]) -> list[str]:
    from deltastats.recipe.tables import flatten_table
    from deltastats.recipe.toml_io import format_toml_value

    return [
        f"{k}={v if isinstance(v, str) else format_toml_value(v)}"
        for k, v in flatten_table(table).items()
    ]


def _convert_value(key: str, value: Any, parameter: Any) -> list[str]:
    """Return the text of each use of a flag that takes a value, or of each argument."""
    is_repeatable = parameter.multiple or key == _FILES_KEY
    items = value if isinstance(value, list) else [value]
    if items and all(type(item) in (int, float) for item in items):
        return [",".join(map(str, items))]
    if all(isinstance(item, str) for item in items) and (is_repeatable or items is not value):
        return items
    if isinstance(value, dict) and "=" in (parameter.metavar or ""):
        return _format_table(value)
    expected = (parameter.metavar or "a value") + (", or a list of them" if is_repeatable else "")
    raise InputError(f"{_TABLE}.{key}: expected {expected}, got {value!r}")


def _resolve_path(text: str, parameter: Any, command: ConfigurableCommand, directory: str) -> str:
    """Make a path relative to the working directory. A `GT|SPLIT` value may be a split's name."""
    from deltastats.datasets.formats.splits import KIND_BY_SPLIT_WORD

    path = os.path.join(directory, text)  # noqa: PTH118 (keeps the ./ that marks it as a path)
    if parameter.name in command.path_names:
        return text if text == "-" else path
    is_source = str(parameter.metavar).startswith("GT|") and text not in KIND_BY_SPLIT_WORD
    return path if is_source and os.path.lexists(path) else text


def _list_arguments(
    key: str, value: Any, command: ConfigurableCommand, given: Mapping[str, Any], directory: str
) -> Iterator[str]:
    """Yield the arguments for one setting. `given` has the command line's values by key."""
    parameter = command.get_setting_parameters()[key]
    flag = max(parameter.opts, key=len)
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise InputError(f"{_TABLE}.{key}: expected true or false, got {value!r}")
        yield from [flag] if value and key not in given else []
        return
    texts = _convert_value(key, value, parameter)
    if key in _OPPOSITE_KEYS:
        excluded_codes = ",".join(given.get(_OPPOSITE_KEYS[key], [])).split(",")
        texts = [code for text in texts for code in text.split(",") if code not in excluded_codes]
    # NAME=VALUE flags override a table entry by entry, because the last value of a name counts.
    if key not in given or (isinstance(value, dict) and all("=" in text for text in given[key])):
        for text in texts:
            resolved = _resolve_path(text, parameter, command, directory)
            yield resolved if key == _FILES_KEY else f"{flag}={resolved}"


def convert_settings(
    command: ConfigurableCommand, given_values: Mapping[str, Any], loaders: CommandLoaders
) -> tuple[list[str], AppliedSettings]:
    """Return the arguments to put before those of the command line, and their description.

    Args:
        command: The command that runs.
        given_values: The unconverted value of each parameter that the command line sets, by name.
        loaders: A function that imports each command, by the command's name.
    """
    if (path := find_pyproject()) is None:
        return [], AppliedSettings()
    parameters = command.get_setting_parameters()
    given = {key: given_values[p.name] for key, p in parameters.items() if p.name in given_values}
    overridden_keys = _EXCLUSIVE_KEYS if given.keys() & _EXCLUSIVE_KEYS else ()
    arguments, keys, directory = [], {}, os.path.relpath(path.parent)
    with prefix_errors(path):
        for key, value in _read_settings(path, str(command.name), loaders).items():
            if key not in parameters or key in overridden_keys:
                continue
            if added := list(_list_arguments(key, value, command, given, directory)):
                arguments += added
                keys[parameters[key].name] = key
    return arguments, AppliedSettings(os.path.relpath(path), keys, keys.keys() & given_values)
