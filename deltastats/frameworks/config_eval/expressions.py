"""Evaluation of expressions."""

import ast
import builtins
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from deltastats.frameworks.config_eval import calls, containers, methods, operations, side_effects
from deltastats.frameworks.config_eval.comprehensions import (
    evaluate_comprehension,
    is_pure_generator,
)
from deltastats.frameworks.config_eval.containers import iterate_items
from deltastats.frameworks.config_eval.scope import EVALUATION_ERRORS, Scope
from deltastats.frameworks.config_eval.values import (
    BaseReference,
    ConfigDict,
    LazyIterable,
    TrackedDict,
    TrackedList,
    Unresolved,
    UnresolvedValueError,
    get_import_name,
    is_optional,
    require_bounded,
    require_resolved,
    to_builtin,
)
from deltastats.utils.errors import InputError

# A format specification such as 03d or .2f. A larger width could exhaust the memory.
_SHORT_FORMAT = re.compile(r"\D{0,4}\d{0,2}(\.\d{1,2})?\D?")
# MMEngine's ConfigDict has these attributes besides those of dict. They take precedence over keys.
_CONFIG_DICT_ATTRIBUTES = frozenset(
    {"build_lazy", "deepcopy", "freeze", "lazy", "merge", "scope", "to_dict", "unfreeze"}
)


def _split_dotted_name(node: ast.expr) -> tuple[str, ...]:
    """Return the parts of `a.b.c`, or an empty tuple for any other expression."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if parts := _split_dotted_name(owner):
            return (*parts, name)
    return ()


class ExpressionEvaluator:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.budget = scope, scope.budget

    def evaluate(self, node: ast.expr) -> Any:
        """Return the value of `node`, in a form that may be stored."""
        value = self.evaluate_iterable(node)
        if isinstance(value, LazyIterable):
            return self.scope.create_unresolved(node, value)
        return value

    def evaluate_iterable(self, node: ast.expr) -> Any:
        """Return the value of `node`, which may be a LazyIterable, for a single consumer."""
        self.budget.charge(1)
        operands: list[Any] = []

        def evaluate_operand(child: ast.expr) -> Any:
            operands.append(self.evaluate(child))
            return operands[-1]

        try:
            value = require_bounded(self._evaluate_node(node, evaluate_operand))
        except EVALUATION_ERRORS as error:
            return self.scope.create_unresolved(node, *operands, error=error)
        if is_optional(value):
            return replace(value, is_optional=False)
        if isinstance(value, Unresolved):
            return self.scope.stored_iterables.pop(value, value)
        return value

    def evaluate_sequence(self, node: ast.expr) -> Any:
        """Like `evaluate_iterable`, for a consumer that exhausts the value at once."""
        if isinstance(node, ast.GeneratorExp):
            self.budget.charge(sum(1 for _ in ast.walk(node)))
            if is_pure_generator(node):
                return evaluate_comprehension(node, self)
        return self.evaluate_iterable(node)

    def evaluate_extension(self, node: ast.expr, items: Any) -> Any:
        """Return the argument of `items.extend`. A generator may see `items` grow."""
        if isinstance(node, ast.GeneratorExp) and side_effects.can_access_value(
            node, items, self.scope
        ):
            return self.evaluate(node)
        return self.evaluate_sequence(node)

    def _evaluate_node(self, node: ast.expr, evaluate_operand: Callable[[ast.expr], Any]) -> Any:
        """`evaluate_operand` evaluates a child that an unresolved result may alias."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._look_up_name(node, name)
            case ast.List(items):
                return self._build_list(items, self.evaluate)
            case ast.Tuple(items):
                result = self._build_list(items, self.evaluate)
                return tuple(result) if isinstance(result, list) else result
            case ast.Dict(keys, values):
                return self._build_dict(keys, values)
            case ast.Set([ast.Set([inner])]) if _split_dotted_name(inner)[:1] == ("_base_",):
                return BaseReference(_split_dotted_name(inner)[1:])
            case ast.Set(items):
                return self.scope.create_unresolved(node, self._build_list(items, self.evaluate))
            case ast.Attribute(owner, name) if name not in side_effects.REFLECTIVE_NAMES:
                return self.get_attribute(evaluate_operand(owner), name)
            case ast.Subscript(owner, subscript):
                container, key = evaluate_operand(owner), self.evaluate_key(subscript)
                return containers.get_item(container, require_resolved(key), self.budget)
            case ast.UnaryOp(ast.Not(), operand):
                return not operations.get_truth_value(self.evaluate(operand), self.budget)
            case ast.UnaryOp(ast.USub(), operand):
                return -require_resolved(evaluate_operand(operand))
            case ast.BinOp(left, operation, right):
                operands = evaluate_operand(left), evaluate_operand(right)
                return self.apply_operator(node, operation, *operands)
            case ast.Compare():
                return self._evaluate_comparison(node)
            case ast.BoolOp(operation, parts):
                for index, part in enumerate(parts[:-1]):
                    truth = self.evaluate_truth(value := self.evaluate(part))
                    if isinstance(truth, Unresolved):
                        return self._evaluate_branches(truth, parts[index + 1 :], value)
                    if truth == isinstance(operation, ast.Or):
                        return value
                return self.evaluate(parts[-1])
            case ast.IfExp(test, if_true, if_false):
                if isinstance(truth := self.evaluate_truth(self.evaluate(test)), Unresolved):
                    return self._evaluate_branches(truth, [if_true, if_false])
                return self.evaluate(if_true if truth else if_false)
            case ast.JoinedStr(parts):
                return "".join(to_builtin([self.evaluate(part) for part in parts], self.budget))
            case ast.FormattedValue(inner, conversion, specification):
                value = self.evaluate(inner)
                pattern = require_resolved(self.evaluate(specification)) if specification else ""
                if conversion != -1 or not _SHORT_FORMAT.fullmatch(pattern):
                    raise NotImplementedError
                return format(to_builtin(value, self.budget), pattern)
            case ast.ListComp() | ast.DictComp():
                return evaluate_comprehension(node, self)
            case ast.SetComp():
                return self.scope.create_unresolved(node, evaluate_comprehension(node, self))
            case ast.Call():
                return self._evaluate_call(node)
            case ast.NamedExpr(ast.Name(name), inner):
                self.scope.bind_name(name, value := self.evaluate(inner))
                return value
            case ast.Lambda():
                return side_effects.define_function(node, self.scope)
        return side_effects.skip_code(node, self.scope)

    def evaluate_truth(self, value: Any) -> bool | Unresolved:
        """Return `bool(value)`."""
        try:
            return operations.get_truth_value(value, self.budget)
        except UnresolvedValueError as error:
            return Unresolved(error.reason)

    def evaluate_key(self, node: ast.expr) -> Any:
        """Return a subscript as a built-in value, a slice or an Unresolved."""
        parts = [node.lower, node.upper, node.step] if isinstance(node, ast.Slice) else [node]
        values = [self.evaluate(part) if part else None for part in parts]
        try:
            values = to_builtin(values, self.budget)
        except EVALUATION_ERRORS as error:
            return self.scope.create_unresolved(node, error=error)
        return slice(*values) if isinstance(node, ast.Slice) else values[0]

    def get_attribute(self, owner: Any, name: str) -> Any:
        """Return an attribute of an imported object, or a ConfigDict's value for a key."""
        if import_name := get_import_name(owner):
            self.budget.charge(len(import_name) + len(name))
            return replace(owner, import_name=f"{import_name}.{name}")
        is_key = not hasattr(dict, name) and name not in _CONFIG_DICT_ATTRIBUTES
        if not (isinstance(require_resolved(owner), ConfigDict) and is_key):
            raise NotImplementedError
        return owner[name]

    def apply_operator(
        self, node: ast.expr | ast.stmt, operation: ast.operator, left: Any, right: Any
    ) -> Any:
        """Return the result of a binary operator."""
        try:
            return operations.apply_operator(operation, left, right, self.scope)
        except EVALUATION_ERRORS as error:
            result = self.scope.create_unresolved(node, left, right, error=error)
        if isinstance(operation, ast.BitOr):  # On a ConfigDict, it updates nested dicts in place.
            configs = [alias for alias in result.aliases if isinstance(alias, ConfigDict)]
            self.scope.invalidate_values(result, configs)
        return result

    def _look_up_name(self, node: ast.expr, name: str) -> Any:
        scope = self.scope
        for variables in (scope.local_variables, scope.variables):
            if name in variables:
                return variables[name]
        if name in ("inf", "nan"):  # MMEngine's dumps use these names without an import.
            return float(name)
        if not (hasattr(builtins, name) or name.startswith("__") or scope.condition):
            location = scope.format_location(node)
            raise InputError(f"{location} uses {name}, which is not defined; define it")
        aliases = (scope.variables,) if name in side_effects.REFLECTIVE_NAMES else ()
        return replace(scope.create_unresolved(node), import_name=name, aliases=aliases)

    def _evaluate_branches(
        self, condition: Unresolved, nodes: list[ast.expr], *alternatives: Any
    ) -> Unresolved:
        with self.scope.enter_unresolved_branch(condition):
            return self.scope.create_union(condition, *map(self.evaluate, nodes), *alternatives)

    def _evaluate_comparison(self, node: ast.Compare) -> Any:
        left = self.evaluate(node.left)
        evaluate_right = self.evaluate_iterable if len(node.ops) == 1 else self.evaluate
        for index, operation in enumerate(node.ops):
            right = evaluate_right(node.comparators[index])
            try:
                if not operations.compare_values(operation, left, right, self.budget):
                    return False
            except EVALUATION_ERRORS as error:
                result = self.scope.create_unresolved(node, error=error)
                self._evaluate_branches(result, node.comparators[index + 1 :])
                return result
            left = right
        return True

    def _build_list(
        self, nodes: list[ast.expr], evaluate_item: Callable[[ast.expr], Any]
    ) -> TrackedList | Unresolved:
        items, failure = TrackedList(), None
        for node in nodes:
            if not isinstance(node, ast.Starred):
                items.append(evaluate_item(node))
                continue
            source = self.evaluate_sequence(node.value)
            try:
                items += iterate_items(source, self.budget)
            except EVALUATION_ERRORS as error:
                items.append(failure := self.scope.create_unresolved(node, source, error=error))
        return self.scope.create_union(failure, items) if failure else items

    def _build_dict(
        self, keys: Sequence[ast.expr | None], values: list[ast.expr]
    ) -> TrackedDict | Unresolved:
        """Evaluate a dict display, in which a key of None stands for `**`."""
        result, failures = TrackedDict(), []
        for key, node in zip(keys, values, strict=True):
            source = [(self.evaluate(key), self.evaluate(node))] if key else self.evaluate(node)
            try:
                containers.update_dict(result, source, self.scope)
            except EVALUATION_ERRORS as error:
                failures.append(self.scope.create_unresolved(node, source, error=error))
        return self.scope.create_union(failures[0], result, failures) if failures else result

    def _evaluate_call(self, node: ast.Call) -> Any:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        target = self.evaluate(
            node.func.value if isinstance(node.func, ast.Attribute) else node.func
        )
        if method and get_import_name(target):
            method, target = "", self.get_attribute(target, method)
        name = get_import_name(target)
        is_consumed = name in operations.CONSUMING_FUNCTIONS or name == "set" or method == "join"
        has_one_operand = len(node.args) == 1 and all(
            isinstance(keyword.value, ast.Constant) for keyword in node.keywords
        )
        evaluate_argument: Callable[[ast.expr], Any] = self.evaluate
        if method == "extend" and isinstance(target, list):
            evaluate_argument = partial(self.evaluate_extension, items=target)
        elif is_consumed and has_one_operand:
            evaluate_argument = self.evaluate_sequence
        elif (
            is_consumed or name in operations.LAZY_FUNCTIONS or method in methods.CONSUMING_METHODS
        ):
            evaluate_argument = self.evaluate_iterable
        arguments = self._build_list(node.args, evaluate_argument)
        keywords = self._build_dict(
            [ast.Constant(keyword.arg) if keyword.arg else None for keyword in node.keywords],
            [keyword.value for keyword in node.keywords],
        )
        if method:
            return calls.evaluate_method_call(node, target, method, arguments, keywords, self.scope)
        return calls.evaluate_function_call(node, target, arguments, keywords, self.scope)
