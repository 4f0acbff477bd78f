"""Typed access to a dict in any framework's config, with the key's dotted path in each error."""

from __future__ import annotations

from typing import Any

import msgspec

from deltastats.frameworks.config_eval.values import (
    Budget,
    get_import_name,
    require_resolved,
    to_builtin,
)
from deltastats.utils.errors import InputError
from deltastats.utils.text import sanitize_text

_REQUIRED: Any = object()
_USE_NEAREST_PRESET = (
    "use the nearest preset instead: `deltastats presets` lists them, and --set changes any key"
)
ANNOTATIONS_ONLY_REMEDY = (
    "other detectors have other targets, so to check the annotations alone, use one of this "
    "framework's presets (`deltastats presets`)"
)


def split_names(text: str) -> tuple[str, ...]:
    """Return the whitespace-separated names in `text`."""
    return tuple(text.split())


def create_unsupported_error(problem: str, remedy: str = _USE_NEAREST_PRESET) -> InputError:
    """Return the error for a setting that cannot be modelled."""
    return InputError(f"{problem}; {remedy}")


class ConfigNode:
    """A dict in a config. A key whose value is None counts as absent.

    Reading a value that only execution would give raises UnresolvedValueError.
    """

    def __init__(self, table: Any, path: str = "") -> None:
        if not isinstance(require_resolved(table), dict):
            raise InputError(f"{path} must be a mapping; check its brackets and indentation")
        self.table, self.path = table, path

    def __contains__(self, key: str) -> bool:
        return self.table.get(key) is not None

    def get_key_path(self, key: str) -> str:
        """Return the dotted path of `key`."""
        return f"{self.path}.{key}".lstrip(".")

    def _create_missing_error(self, key: str) -> InputError:
        return InputError(f"{self.get_key_path(key)} is missing; add it, or give the whole config")

    def __getitem__(self, key: str) -> ConfigNode:
        if key not in self:
            raise self._create_missing_error(key)
        return ConfigNode(self.table[key], self.get_key_path(key))

    def get_optional_child(self, key: str) -> ConfigNode:
        """Return the dict under `key`, or an empty one."""
        return self[key] if key in self else ConfigNode({}, self.get_key_path(key))

    def _list_items_with_paths(self, key: str) -> list[tuple[Any, str]]:
        value = require_resolved(self.table.get(key))
        if isinstance(value, list | tuple):
            return [
                (item, f"{self.get_key_path(key)}[{index}]") for index, item in enumerate(value)
            ]
        return [(value, self.get_key_path(key))] if value else []

    def list_children(self, key: str) -> list[ConfigNode]:
        """Return the dicts under `key`, whose value is a list of dicts, one dict or absent."""
        return [ConfigNode(item, path) for item, path in self._list_items_with_paths(key)]

    def list_child_groups(self, key: str) -> list[list[ConfigNode]]:
        """Return the lists of dicts under `key`. A single dict counts as a list of one."""
        return [
            ConfigNode({path: item}).list_children(path)
            for item, path in self._list_items_with_paths(key)
        ]

    def get(self, key: str, value_type: Any, default: Any = _REQUIRED) -> Any:
        """Return the value of `key` as `value_type`. Without a `default`, the key is required."""
        if key not in self:
            if default is _REQUIRED:
                raise self._create_missing_error(key)
            return default
        try:
            return msgspec.convert(to_builtin(self.table[key], Budget()), value_type)
        # msgspec raises SystemError for some integers beyond the range of a float.
        except (msgspec.ValidationError, TypeError, SystemError) as error:
            raise InputError(f"{self.get_key_path(key)}: {error}; correct the value") from None

    def get_name(self, key: str, default: str = "") -> str:
        """Return the unqualified class name under `key`, which is a string or an import."""
        name = get_import_name(self.table.get(key)) or self.get(key, str, default)
        return name.rpartition(".")[2]

    @property
    def type(self) -> str:
        """The unqualified class name under `type`, or an empty string."""
        return self.get_name("type")

    def get_choice(self, key: str, *supported: str, remedy: str = _USE_NEAREST_PRESET) -> str:
        """Return the name under `key`, which must be in `supported`. The first is the default."""
        if (name := self.get_name(key, supported[0])) not in supported:
            names = ", ".join(filter(None, supported))
            raise create_unsupported_error(
                f"{self.get_key_path(key)} is {name}, and only {names} can be read", remedy
            )
        return name

    def require_type(self, *supported: str, remedy: str = _USE_NEAREST_PRESET) -> ConfigNode:
        """Return this node if its `type` is in `supported`, where "" permits an absent type."""
        if "" not in supported and "type" not in self:
            raise self._create_missing_error("type")
        self.get_choice("type", *supported, remedy=remedy)
        return self

    def reject_if(self, key: str, condition: object, remedy: str = _USE_NEAREST_PRESET) -> None:
        """If `condition` is true, raise an InputError that names `key` and its value."""
        if condition:
            value = sanitize_text(self.get(key, Any, None), 80)
            raise create_unsupported_error(
                f"{self.get_key_path(key)} = {value} is not supported", remedy
            )
