"""Evaluation of assignment, augmented assignment and `del`."""

import ast
from typing import Any

from deltastats.frameworks.config_eval import calls, containers
from deltastats.frameworks.config_eval.expressions import ExpressionEvaluator
from deltastats.frameworks.config_eval.scope import EVALUATION_ERRORS
from deltastats.frameworks.config_eval.values import (
    ConfigDict,
    LazyIterable,
    TrackedDict,
    TrackedList,
    Unresolved,
    get_unresolved,
    require_resolved,
)


class AssignmentEvaluator(ExpressionEvaluator):
    def _evaluate_target(self, target: ast.Attribute | ast.Subscript) -> tuple[Any, Any]:
        """Return the container and the key that `target` refers to. Both may be unresolved."""
        container = self.evaluate(target.value)
        if isinstance(target, ast.Subscript):
            return container, self.evaluate_key(target.slice)
        if isinstance(container, ConfigDict):
            return container, target.attr
        return container, get_unresolved(container) or self.scope.create_unresolved(target)

    def _store_item(self, target: ast.expr, container: Any, key: Any, value: Any) -> None:
        try:
            containers.set_item(container, require_resolved(key), value, self.scope)
        except EVALUATION_ERRORS as error:
            cause = self.scope.create_unresolved(target, error=error)
            self.scope.invalidate_values(cause, container, value)

    def assign_variable(self, name: str, node: ast.expr) -> None:
        """Execute `name = node`. An iterator stays resolved for its first use only."""
        value = self.evaluate_iterable(node)
        if isinstance(iterable := value, LazyIterable):
            value = self.scope.create_unresolved(node, iterable)
            self.scope.stored_iterables[value] = iterable
        self.scope.bind_name(name, value)

    def assign_target(self, target: ast.expr, value: Any) -> None:
        self.budget.charge(1)
        match target:
            case ast.Name(name):
                self.scope.bind_name(name, value)
            case ast.Attribute() | ast.Subscript():
                self._store_item(target, *self._evaluate_target(target), value)
            case ast.Tuple(parts) | ast.List(parts):
                try:
                    items = list(containers.iterate_items(value, self.budget))
                    if len(items) != len(parts) or any(isinstance(p, ast.Starred) for p in parts):
                        raise NotImplementedError
                except EVALUATION_ERRORS as error:
                    items = [self.scope.create_unresolved(target, value, error=error)] * len(parts)
                for part, item in zip(parts, items, strict=True):
                    self.assign_target(part.value if isinstance(part, ast.Starred) else part, item)

    def delete_target(self, target: ast.expr) -> None:
        match target:
            case ast.Name(name) if name in self.scope.variables:
                self.scope.delete_entry(self.scope.variables, name)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self.delete_target(part)
            case ast.Attribute() | ast.Subscript():
                container, key = self._evaluate_target(target)
                try:
                    containers.delete_item(container, require_resolved(key), self.scope)
                except EVALUATION_ERRORS as error:
                    cause = self.scope.create_unresolved(target, error=error)
                    self.scope.invalidate_values(cause, container)

    def run_augmented_assignment(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            old = self.evaluate(node.target)
            self.assign_target(node.target, self._apply_in_place(node, old))
            return
        container, key = self._evaluate_target(node.target)
        try:
            old = containers.get_item(container, require_resolved(key), self.budget)
        except EVALUATION_ERRORS as error:
            old = self.scope.create_unresolved(node, container, error=error)
        new = self._apply_in_place(node, old)
        self._store_item(node.target, container, key, new)

    def _apply_in_place(self, node: ast.AugAssign, old: Any) -> Any:
        """Return the result of `node` for the target's value `old`. A container is mutated."""
        if isinstance(old, TrackedList) and isinstance(node.op, ast.Add):
            operand = self.evaluate_extension(node.value, old)
        else:
            operand = self.evaluate(node.value)
        if not isinstance(old, TrackedList | TrackedDict | Unresolved):
            return self.apply_operator(node, node.op, old, operand)
        if isinstance(old, TrackedList) and isinstance(node.op, ast.Mult):
            self._store_item(
                node.target, old, slice(None), self.apply_operator(node, node.op, old, operand)
            )
            return old
        method = {ast.Add: "extend", ast.BitOr: "update"}.get(type(node.op), "")
        result = calls.evaluate_method_call(node, old, method, [operand], TrackedDict(), self.scope)
        return result if isinstance(result, Unresolved) else old
