"""The variables of one file, and their invalidation by unsupported code."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from deltastats.frameworks.config_eval.values import (
    Budget,
    LazyIterable,
    TrackedDict,
    Unresolved,
    UnresolvedValueError,
    collect_aliases,
    is_optional,
)
from deltastats.utils.errors import InputError

# The exceptions that make a result unresolved. NotImplementedError marks unsupported code.
EVALUATION_ERRORS = (
    UnresolvedValueError,
    NotImplementedError,
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)
_MAX_KEY_CHARACTERS = 60


class Scope:
    """The state of the evaluation of one file."""

    def __init__(self, filename: str, variables: TrackedDict, budget: Budget) -> None:
        self.filename, self.variables, self.budget = filename, variables, budget
        self.local_variables: dict[str, Any] = {}
        """The loop variables of the enclosing comprehensions."""
        self.condition: Unresolved | None = None
        """Set in a branch that may or may not be executed."""
        self.stored_iterables: dict[Unresolved, LazyIterable] = {}
        """The iterator that a variable's value stands for, until anything may have advanced it."""
        self._escaped_names: dict[str, Unresolved] = {}
        """The global variables that a function or generator may read at any later time."""

    def format_location(self, node: ast.expr | ast.stmt) -> str:
        return f"line {node.lineno} of {self.filename}"

    def create_unresolved(
        self, node: ast.expr | ast.stmt, *operands: Any, error: Exception | None = None
    ) -> Unresolved:
        """Return the result of `node`, which may alias any part of `operands`.

        `error` is the exception that stopped the evaluation. An InputError is raised again.
        """
        if isinstance(error, InputError):
            raise error
        if isinstance(error, UnresolvedValueError):
            reason = error.reason
        elif isinstance(error, KeyError) and isinstance(key := error.args[0], str):
            key = key[:_MAX_KEY_CHARACTERS]
            reason = f"{self.format_location(node)} reads the missing key {key!r}"
        else:
            reason = f"{self.format_location(node)} needs Python"
        return self.create_union(Unresolved(reason), *operands)

    def create_union(self, cause: Unresolved, *values: Any) -> Unresolved:
        """Return an Unresolved with the reason of `cause` that may alias any part of `values`."""
        return Unresolved(cause.reason, collect_aliases(values, self.budget))

    def invalidate_values(self, cause: Unresolved, *values: Any) -> None:
        """Invalidate all that is reachable from `values`, also through a function's globals."""
        self.stored_iterables.clear()
        marker, pending = Unresolved(cause.reason), list(values)
        while pending:
            aliases, pending = collect_aliases(pending, self.budget), []
            for alias in aliases:
                if not isinstance(alias, Unresolved):
                    alias.invalidated = marker
                    continue
                self.budget.charge(len(alias.global_names))
                for name in alias.global_names.difference(self._escaped_names):
                    self._escaped_names[name] = marker
                    pending.append(self.variables.get(name))

    def put_entry(self, mapping: TrackedDict, key: Any, value: Any) -> None:
        """Set `mapping[key]`. An optional `value` may also leave the old entry unchanged."""
        if key in mapping:
            old = mapping[key]
            if is_optional(value):
                value = replace(self.create_union(value, value, old), is_optional=is_optional(old))
            elif (
                is_optional(old)
                and mapping is not self.variables
                and key != next(reversed(mapping))
            ):
                # The key's position in the dict depends on whether it was present.
                value = replace(self.create_union(old, value), is_optional=True)
        if mapping is self.variables and key in self._escaped_names:
            self.invalidate_values(self._escaped_names[key], value)
        mapping[key] = value

    def assign_entry(self, mapping: TrackedDict, key: Any, value: Any) -> None:
        """Execute `mapping[key] = value` under the current condition."""
        if self.condition:
            value = replace(self.create_union(self.condition, value), is_optional=True)
        self.put_entry(mapping, key, value)

    def delete_entry(self, mapping: TrackedDict, key: Any) -> None:
        """Execute `del mapping[key]` under the current condition."""
        if not self.condition:
            del mapping[key]
        elif key in mapping:
            old = self.create_union(self.condition, mapping[key])
            mapping[key] = replace(old, is_optional=True)

    def bind_name(self, name: str, value: Any) -> None:
        """Assign a global variable."""
        self.assign_entry(self.variables, name, value)

    def require_unconditional(self) -> None:
        """Raise UnresolvedValueError in a branch that may or may not be executed."""
        if self.condition:
            raise UnresolvedValueError(self.condition)

    @contextmanager
    def enter_unresolved_branch(self, condition: Unresolved) -> Iterator[None]:
        """Evaluate code that is executed at most once, depending on `condition`."""
        outer_condition = self.condition
        self.condition = outer_condition or condition
        try:
            yield
        finally:
            self.condition = outer_condition
