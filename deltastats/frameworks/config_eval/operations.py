"""The supported operators and functions. None of them mutates its arguments."""

import ast
import math
import operator
import posixpath
from collections.abc import Callable
from functools import partial
from typing import Any

from deltastats.frameworks.config_eval import containers
from deltastats.frameworks.config_eval.containers import iterate_items
from deltastats.frameworks.config_eval.scope import Scope
from deltastats.frameworks.config_eval.values import (
    MAX_INTEGER_BITS,
    Budget,
    LazyIterable,
    TrackedDict,
    TrackedList,
    require_bounded,
    require_resolved,
    to_builtin,
)

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MAX_ROUND_DIGITS = 300


def get_truth_value(value: Any, budget: Budget) -> bool:
    """Return `bool(value)`."""
    if isinstance(value, dict):
        return containers.get_length(value, budget) > 0
    return bool(require_resolved(value))


def apply_operator(operation: ast.operator, left: Any, right: Any, scope: Scope) -> Any:
    """Return the result of a binary operator. A sequence's size is charged before it is built."""
    match operation, require_resolved(left), require_resolved(right):
        case ast.BitOr(), _, _ if type(left) is type(right) is TrackedDict:
            return _create_dict(scope, left, right)
        case ast.Add(), str() | list() | tuple(), _:
            scope.budget.charge(len(left) + len(right))
        case ast.Mult(), str() | list() | tuple(), int():
            scope.budget.charge(len(left) * max(right, 0))
        case ast.Mult(), int(), str() | list() | tuple():
            scope.budget.charge(len(right) * max(left, 0))
        case ast.Pow(), int(), int() if right > MAX_INTEGER_BITS:
            raise OverflowError
        case _, int() | float(), int() | float() if type(operation) in _OPERATORS:
            pass
        case _:
            raise NotImplementedError
    result = _OPERATORS[type(operation)](left, right)
    return TrackedList(result) if isinstance(result, list) else require_bounded(result)


def compare_values(operation: ast.cmpop, left: Any, right: Any, budget: Budget) -> bool:
    """Return the result of one comparison."""
    if isinstance(operation, ast.Is | ast.IsNot):
        operands = require_resolved(left), require_resolved(right)
        # The identity of other immutable values depends on the interpreter.
        if not any(value is None or isinstance(value, bool | dict | list) for value in operands):
            raise NotImplementedError
        return (left is right) == isinstance(operation, ast.Is)
    if not isinstance(operation, ast.In | ast.NotIn):
        return _OPERATORS[type(operation)](to_builtin(left, budget), to_builtin(right, budget))
    if isinstance(right, TrackedDict):
        return containers.has_key(right, left, budget) == isinstance(operation, ast.In)
    if isinstance(right, LazyIterable):
        right = list(right.items)
    is_member = to_builtin(left, budget) in to_builtin(right, budget)
    return is_member == isinstance(operation, ast.In)


def _create_dict(scope: Scope, /, *sources: Any, **keywords: Any) -> TrackedDict:
    result = TrackedDict()
    for source in (*sources, keywords):
        containers.update_dict(result, source, scope)
    return result


def _create_list(scope: Scope, items: Any = ()) -> TrackedList:
    return TrackedList(iterate_items(items, scope.budget))


def _select_extreme(
    function: Callable[..., Any], scope: Scope, *values: Any, **options: Any
) -> Any:
    items = _create_list(scope, values[0] if len(values) == 1 else values)
    return function(items, key=partial(to_builtin, budget=scope.budget), **options)


def _sort_items(scope: Scope, items: Any, *, reverse: Any = False) -> TrackedList:
    key = partial(to_builtin, budget=scope.budget)
    return TrackedList(sorted(_create_list(scope, items), key=key, reverse=key(reverse)))


def _reduce_items(function: Callable[[Any], Any], scope: Scope, items: Any) -> Any:
    return function(to_builtin(_create_list(scope, items), scope.budget))


def _zip_items(scope: Scope, *sources: Any) -> LazyIterable:
    iterators = [iterate_items(source, scope.budget) for source in sources]
    return LazyIterable(zip(*iterators, strict=False), sources)


def _enumerate_items(scope: Scope, items: Any, start: Any = 0) -> LazyIterable:
    pairs = enumerate(iterate_items(items, scope.budget), require_resolved(start))
    return LazyIterable(pairs, (items,))


def _reverse_items(scope: Scope, items: Any) -> LazyIterable:
    if not isinstance(require_resolved(items), list | tuple | str | range):
        raise NotImplementedError
    return LazyIterable(containers.iterate_checked(reversed(items), items, scope.budget), (items,))


def _round_number(number: Any, ndigits: int | None = None) -> Any:
    return round(number, ndigits and max(ndigits, -_MAX_ROUND_DIGITS))


# These take the Scope first, and exhaust an iterable argument before they return.
CONSUMING_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "all": partial(_reduce_items, all),
    "any": partial(_reduce_items, any),
    "dict": _create_dict,
    "len": lambda scope, items: containers.get_length(items, scope.budget),
    "list": _create_list,
    "max": partial(_select_extreme, max),
    "min": partial(_select_extreme, min),
    "sorted": _sort_items,
    "sum": partial(_reduce_items, sum),
    "tuple": lambda scope, items=(): tuple(_create_list(scope, items)),
}
# These take the Scope first, and return a LazyIterable.
LAZY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "enumerate": _enumerate_items,
    "reversed": _reverse_items,
    "zip": _zip_items,
}
# These take built-in values, return an immutable value, and run in linear time.
_SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "bool": bool,
    "float": float,
    "int": int,
    "range": range,
    "round": _round_number,
    "str": str,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.sqrt": math.sqrt,
    "os.path.join": posixpath.join,
}
# These neither mutate nor call their arguments, even where their result is unresolved.
_READ_ONLY_FUNCTIONS = frozenset(
    {*CONSUMING_FUNCTIONS, *LAZY_FUNCTIONS, *_SCALAR_FUNCTIONS, "copy.deepcopy", "hasattr"}
    | {"isinstance", "json.dumps", "numpy.array", "print", "repr", "set", "type"}
)
# The parameters through which those functions call or mutate an argument after all.
_EFFECTFUL_PARAMETERS = {
    "max": {"key"},
    "min": {"key"},
    "sorted": {"key"},
    "json.dumps": {"cls", "default"},
}


def is_read_only_call(name: str, keywords: Any) -> bool:
    """Return True if calling the function `name` with `keywords` mutates no argument."""
    if parameters := _EFFECTFUL_PARAMETERS.get(name):
        return isinstance(keywords, dict) and parameters.isdisjoint(keywords)
    return name in _READ_ONLY_FUNCTIONS


def call_function(name: str, arguments: list[Any], keywords: TrackedDict, scope: Scope) -> Any:
    """Return the result of the function with qualified `name`, or raise NotImplementedError."""
    budget = scope.budget
    if function := CONSUMING_FUNCTIONS.get(name) or LAZY_FUNCTIONS.get(name):
        return function(scope, *arguments, **keywords)
    if name == "copy.deepcopy" and len(arguments) == 1 and not keywords:
        return containers.copy_deep(arguments[0], budget, {})
    if name not in _SCALAR_FUNCTIONS:
        raise NotImplementedError
    result = _SCALAR_FUNCTIONS[name](*to_builtin(arguments, budget), **to_builtin(keywords, budget))
    budget.charge(len(result) if isinstance(result, str) else 0)
    return result
