"""Operations on dicts and lists, with the semantics of Python and of MMEngine's ConfigDict."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from deltastats.frameworks.config_eval.scope import Scope
from deltastats.frameworks.config_eval.values import (
    Budget,
    ConfigDict,
    LazyIterable,
    TrackedDict,
    TrackedList,
    Unresolved,
    get_unresolved,
    is_optional,
    require_resolved,
    to_builtin,
)

_DELETE_KEY = "_delete_"


def iterate_checked(items: Iterable[Any], container: Any, budget: Budget) -> Iterator[Any]:
    """Yield `items`, a live view of `container`, for as long as `container` stays valid."""
    require_resolved(container)
    try:
        for item in items:
            budget.charge(1)
            yield item
            require_resolved(container)
    except RecursionError:
        raise
    except RuntimeError as error:  # A dict changed size during iteration.
        raise ValueError from error


def iterate_items(value: Any, budget: Budget) -> Iterator[Any]:
    """Yield the items of `iter(value)` lazily, so that a mutation during a loop is visible."""
    if isinstance(require_resolved(value), LazyIterable):
        yield from value.items
        return
    for item in iterate_checked(value, value, budget):
        if isinstance(value, dict):
            has_key(value, item, budget)
        yield item


def has_key(mapping: dict[Any, Any], key: Any, budget: Budget) -> bool:
    """Return `key in mapping`, which is unresolved for an optional entry."""
    key = to_builtin(key, budget)
    if is_optional(value := require_resolved(mapping).get(key)):
        require_resolved(value)
    return key in mapping


def get_length(value: Any, budget: Budget) -> int:
    """Return `len(value)`."""
    if isinstance(value, dict | LazyIterable):
        return sum(1 for _ in iterate_items(value, budget))
    return len(require_resolved(value))


def get_item(container: Any, key: Any, budget: Budget) -> Any:
    """Return `container[key]`. `key` is a built-in value or a slice."""
    item = require_resolved(container)[key]
    if not isinstance(key, slice):
        return item
    budget.charge(len(item))
    return TrackedList(item) if isinstance(item, list) else item


def _convert_for_storage(value: Any, budget: Budget) -> Any:
    """Return what a ConfigDict stores: another ConfigDict itself, or a copy of any container."""
    budget.charge(1)
    if isinstance(value, ConfigDict) or get_unresolved(value):
        return value
    if isinstance(value, dict):
        return ConfigDict({key: _convert_for_storage(item, budget) for key, item in value.items()})
    if isinstance(value, list | tuple):
        items = TrackedList(_convert_for_storage(item, budget) for item in value)
        return items if isinstance(value, list) else tuple(items)
    return value


def set_item(container: Any, key: Any, value: Any, scope: Scope) -> None:
    """Execute `container[key] = value`. `key` is a built-in value or a slice."""
    if isinstance(require_resolved(container), ConfigDict):
        value = _convert_for_storage(value, scope.budget)
    if isinstance(container, TrackedDict) and not isinstance(key, slice):
        scope.assign_entry(container, key, value)
        return
    scope.require_unconditional()
    if isinstance(key, slice):
        value = list(iterate_items(value, scope.budget))
        scope.budget.charge(len(container))
    list.__setitem__(container, key, value)


def delete_item(container: Any, key: Any, scope: Scope) -> None:
    """Execute `del container[key]`."""
    if isinstance(require_resolved(container), TrackedDict):
        scope.delete_entry(container, key)
        return
    scope.require_unconditional()
    scope.budget.charge(len(container))
    del container[key]


def copy_shallow(container: TrackedDict | TrackedList, budget: Budget) -> Any:
    """Return `container.copy()`."""
    budget.charge(len(container))
    if isinstance(container, ConfigDict):
        return _convert_for_storage(TrackedDict(container), budget)
    return type(container)(container)


def copy_deep(value: Any, budget: Budget, memo: dict[int, Any]) -> Any:
    """Return `copy.deepcopy(value, memo)`: parts that alias each other do so in the copy too."""
    budget.charge(1)
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, Unresolved):
        copies = [copy_deep(alias, budget, memo) for alias in value.aliases if alias is not value]
        return replace(value, aliases=(*value.aliases, *copies))
    if isinstance(value, tuple):
        return tuple(copy_deep(item, budget, memo) for item in value)
    if get_unresolved(value) or not isinstance(value, dict | list):
        return value
    result = memo[id(value)] = type(value)()
    if isinstance(result, list):
        result += [copy_deep(item, budget, memo) for item in value]
        return result
    for key in value:
        item = copy_deep(value[key], budget, memo)
        result[key] = _convert_for_storage(item, budget) if type(value) is ConfigDict else item
    return result


def update_dict(mapping: TrackedDict, source: Any, scope: Scope) -> None:
    """Execute `dict.update(mapping, source)`, where `source` is a dict or an iterable of pairs."""
    if isinstance(require_resolved(source), dict):
        source = tuple(source.items())
    for pair in iterate_items(source, scope.budget):
        key, value = iterate_items(pair, scope.budget)
        scope.put_entry(mapping, to_builtin(key, scope.budget), value)


def update_config_dict(mapping: ConfigDict, changes: TrackedDict, scope: Scope) -> None:
    """Execute `mapping.update(changes)`, which updates nested dicts in place."""
    scope.budget.charge(len(changes))
    for key, new in list(changes.items()):
        old = mapping.get(key)
        if not (isinstance(old, dict | Unresolved) and isinstance(new, dict | Unresolved)):
            set_item(mapping, key, new, scope)
        elif unresolved := get_unresolved(old) or get_unresolved(new):
            scope.invalidate_values(unresolved, old, new)
            mapping[key] = Unresolved(unresolved.reason, is_optional=is_optional(old))
        else:
            assert isinstance(old, ConfigDict) and isinstance(new, TrackedDict)
            update_config_dict(old, new, scope)


def merge_dicts(changes: Any, base: Any, budget: Budget, *, keep_markers: bool = True) -> Any:
    """Return `base` overridden by `changes`. Dicts merge recursively unless `_delete_` is true.

    With `keep_markers`, a dict whose key `base` lacks keeps its `_delete_`, as it does when
    MMEngine merges files. `ConfigDict.merge` removes it.
    """
    budget.charge(1)
    if get_unresolved(changes) or not isinstance(changes, dict):
        return changes
    delete = changes.get(_DELETE_KEY)
    if unresolved := get_unresolved(delete) or (None if delete else get_unresolved(base)):
        return unresolved
    result = TrackedDict(base if isinstance(base, dict) and not delete else {})
    budget.charge(len(result) + len(changes))
    for key, value in changes.items():
        if key in result or not keep_markers:
            value = merge_dicts(value, result.get(key), budget, keep_markers=keep_markers)
        result[key] = value
    result.pop(_DELETE_KEY, None)
    return result
