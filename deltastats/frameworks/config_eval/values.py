"""The evaluator's value types, and the budget that bounds its time and memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from deltastats.utils.errors import InputError

# The largest config that MMDetection ships takes less than a tenth of this.
MAX_STEPS = 1_000_000
# Larger integers are unresolved, so that every number has a fixed size.
MAX_INTEGER_BITS = 64


class Budget:
    """A step counter. Each item or character that is created, copied or visited costs a step."""

    def __init__(self) -> None:
        self.step_count = 0

    def charge(self, step_count: int) -> None:
        """Add `step_count` to the total, and raise InputError if that exceeds MAX_STEPS."""
        self.step_count += step_count
        if self.step_count > MAX_STEPS:
            raise InputError(
                f"expands to more than the limit of {MAX_STEPS:,} values; "
                "remove the part that grows so large, or write a recipe file"
            )


@dataclass(frozen=True, eq=False)
class Unresolved:
    """A value that only execution would give. It is an error only if the recipe depends on it."""

    reason: str
    """For example "line 7 of a.py needs Python"."""
    aliases: tuple[Any, ...] = ()
    """The containers and functions that the value may be or contain."""
    global_names: frozenset[str] = frozenset()
    """For a function, the global variables that its body reads."""
    import_name: str = ""
    """For an imported or built-in object, its qualified name."""
    implementation: Callable[..., None] | None = None
    """For a recognized function, an equivalent that takes the Scope and then its arguments."""
    is_optional: bool = False
    """For a dict's value, whether its key may be absent."""


@dataclass(frozen=True)
class BaseReference:
    """`{{_base_.a.b}}`, which MMEngine substitutes after it has executed the file."""

    keys: tuple[str, ...]


@dataclass(frozen=True)
class LazyIterable:
    """The result of `zip`, `dict.items` or the like. It has exactly one consumer."""

    items: Iterable[Any]
    sources: tuple[Any, ...]


class UnresolvedValueError(Exception):
    """An operation required the value of an Unresolved."""

    def __init__(self, unresolved: Unresolved) -> None:
        self.reason = unresolved.reason


class TrackedList(list[Any]):
    invalidated: Unresolved | None = None
    """Set once unsupported code may have mutated the list."""


class TrackedDict(dict[Any, Any]):
    invalidated: Unresolved | None = None
    """Set once unsupported code may have mutated the dict."""


class ConfigDict(TrackedDict):
    """MMEngine's dict: keys are attributes, it stores copies, and `update` is recursive."""

    missing_value: Unresolved | None = None
    """The value of any absent key, if a base file that may define it was not found."""

    def __missing__(self, key: Any) -> Unresolved:
        if self.missing_value is None:
            raise KeyError(key)
        return self.missing_value


def get_unresolved(value: Any) -> Unresolved | None:
    """Return the Unresolved that `value` is or was invalidated by. Items are not inspected."""
    return value if isinstance(value, Unresolved) else getattr(value, "invalidated", None)


def get_import_name(value: Any) -> str:
    """Return the qualified name of an imported or built-in object, or an empty string."""
    return value.import_name if isinstance(value, Unresolved) else ""


def require_resolved(value: Any) -> Any:
    """Return `value`, or raise UnresolvedValueError. Items are not inspected."""
    if unresolved := get_unresolved(value):
        raise UnresolvedValueError(unresolved)
    return value


def is_optional(value: Any) -> bool:
    """Return True if `value` is a dict's value whose key may be absent."""
    return isinstance(value, Unresolved) and value.is_optional


def require_bounded(value: Any) -> Any:
    """Return `value`, or raise OverflowError for an integer of more than MAX_INTEGER_BITS."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise OverflowError
    return value


def to_builtin(value: Any, budget: Budget) -> Any:
    """Return a deep copy of `value` in built-in types. Every part of it must be resolved."""
    budget.charge(1 + len(value) if isinstance(value, str | bytes | range) else 1)
    if isinstance(require_resolved(value), dict):
        return {to_builtin(key, budget): to_builtin(item, budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_builtin(item, budget) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, BaseReference | LazyIterable):
        raise TypeError(f"a {type(value).__name__} has no value yet")
    return value


def copy_tree(value: Any, budget: Budget, convert_leaf: Callable[[Any], Any] | None = None) -> Any:
    """Return a copy of `value` that has no aliases, with every dict made a ConfigDict.

    MMEngine copies a file's variables in this way. `convert_leaf` maps each resolved scalar.
    """
    budget.charge(1)
    if unresolved := get_unresolved(value):
        return Unresolved(
            unresolved.reason, import_name=unresolved.import_name, is_optional=is_optional(value)
        )
    if isinstance(value, dict):
        return ConfigDict({k: copy_tree(item, budget, convert_leaf) for k, item in value.items()})
    if isinstance(value, list | tuple):
        items = TrackedList(copy_tree(item, budget, convert_leaf) for item in value)
        return items if isinstance(value, list) else tuple(items)
    return convert_leaf(value) if convert_leaf else value


def collect_aliases(values: Iterable[Any], budget: Budget) -> tuple[Any, ...]:
    """Return the valid containers and the functions that are reachable from `values`."""
    stack, visited = list(values), set()
    aliases: list[Any] = []
    while stack:
        budget.charge(1)
        value = stack.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, Unresolved):
            stack += value.aliases
            if value.global_names:
                aliases.append(value)
        elif isinstance(value, LazyIterable):
            stack += value.sources
        elif isinstance(value, dict | list | tuple) and not get_unresolved(value):
            stack += value.values() if isinstance(value, dict) else value
            if isinstance(value, TrackedDict | TrackedList):
                aliases.append(value)
    return tuple(aliases)
