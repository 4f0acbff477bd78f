"""The supported methods of dicts, lists and strings."""

from typing import Any

from deltastats.frameworks.config_eval import containers
from deltastats.frameworks.config_eval.containers import iterate_items
from deltastats.frameworks.config_eval.scope import Scope
from deltastats.frameworks.config_eval.values import (
    Budget,
    ConfigDict,
    LazyIterable,
    TrackedDict,
    TrackedList,
    is_optional,
    require_resolved,
    to_builtin,
)

STRING_METHODS = frozenset(
    {"endswith", "join", "lower", "replace", "split", "startswith", "strip", "upper"}
)
MUTATING_METHODS = frozenset(
    {"append", "clear", "extend", "insert", "merge", "pop", "remove", "setdefault", "update"}
)
# These mutate no dict or list, even where their result is unresolved.
READ_ONLY_METHODS = frozenset({"copy", "count", "get", "index", "items", "keys", "values"})
# These consume their argument at once, so it may be a LazyIterable.
CONSUMING_METHODS = frozenset({"join", "update"})


def _call_string_method(text: str, name: str, arguments: list[Any], budget: Budget) -> Any:
    if name == "join":
        arguments = [list(iterate_items(argument, budget)) for argument in arguments]
    arguments = to_builtin(arguments, budget)
    budget.charge(len(text))
    match name, arguments:  # The cost of these is a product, so it is charged in advance.
        case "join" | "strip", [argument]:
            budget.charge(len(text) * len(argument))
        case "replace", [old, new, *_]:
            budget.charge(text.count(old) * len(new))
    result = getattr(text, name)(*arguments)
    return TrackedList(result) if isinstance(result, list) else result


def _merge_config_dict(mapping: ConfigDict, changes: Any, scope: Scope) -> None:
    copies = [containers.copy_deep(value, scope.budget, {}) for value in (changes, mapping)]
    merged = containers.merge_dicts(copies[0], copies[1], scope.budget, keep_markers=False)
    entries = require_resolved(merged).items()
    mapping.clear()
    for key, value in entries:
        containers.set_item(mapping, key, value, scope)


def _call_dict_method(mapping: TrackedDict, name: str, arguments: list[Any], scope: Scope) -> Any:
    budget = scope.budget
    match name, arguments:
        case "get" | "pop", [key, *default]:
            key = to_builtin(key, budget)
            may_be_absent = is_optional(mapping.get(key))
            if isinstance(mapping, ConfigDict):
                default = default or [None]
            value = getattr(mapping, name)(key, *default)
            return scope.create_union(value, value, *default) if may_be_absent else value
        case "setdefault", [key, default]:
            if containers.has_key(mapping, key, budget):
                return mapping[key]
            containers.set_item(mapping, key, default, scope)
            return default
        case "keys", []:
            return LazyIterable(iterate_items(mapping, budget), (mapping,))
        case "values", []:
            return LazyIterable((mapping[k] for k in iterate_items(mapping, budget)), (mapping,))
        case "items", []:
            pairs = ((key, mapping[key]) for key in iterate_items(mapping, budget))
            return LazyIterable(pairs, (mapping,))
        case "merge", [changes] if isinstance(mapping, ConfigDict):
            return _merge_config_dict(mapping, changes, scope)
    raise NotImplementedError


def _call_list_method(items: TrackedList, name: str, arguments: list[Any], budget: Budget) -> Any:
    match name, arguments:
        case "append", [item]:
            return items.append(item)
        case "extend", [source]:
            return items.extend(iterate_items(tuple(items) if source is items else source, budget))
    budget.charge(len(items))
    match name, arguments:
        case "insert", [index, item]:
            return items.insert(require_resolved(index), item)
        case "pop", _:
            return items.pop(*map(require_resolved, arguments))
        case "remove", [item]:
            del items[to_builtin(items, budget).index(to_builtin(item, budget))]
            return None
    raise NotImplementedError


def call_method(
    owner: Any, name: str, arguments: list[Any], keywords: TrackedDict, scope: Scope
) -> Any:
    """Return `owner.name(*arguments, **keywords)`, or raise NotImplementedError."""
    if isinstance(owner, str) and name in STRING_METHODS and not keywords:
        return _call_string_method(owner, name, arguments, scope.budget)
    if not isinstance(require_resolved(owner), TrackedDict | TrackedList):
        raise NotImplementedError
    if name not in READ_ONLY_METHODS:
        scope.require_unconditional()
    if name == "update" and isinstance(owner, TrackedDict):
        changes = TrackedDict() if isinstance(owner, ConfigDict) else owner
        for source in (*arguments, keywords):
            containers.update_dict(changes, source, scope)
        if isinstance(owner, ConfigDict):
            containers.update_config_dict(owner, changes, scope)
        return None
    if keywords:
        raise NotImplementedError
    if name == "copy":
        return containers.copy_shallow(owner, scope.budget)
    if name == "clear":
        return owner.clear()
    if isinstance(owner, TrackedDict):
        return _call_dict_method(owner, name, arguments, scope)
    return _call_list_method(owner, name, arguments, scope.budget)
