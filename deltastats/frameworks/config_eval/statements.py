"""Parsing, and evaluation of statements and whole files."""

import ast
import symtable
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from deltastats.frameworks.config_eval import containers, side_effects
from deltastats.frameworks.config_eval.assignments import AssignmentEvaluator
from deltastats.frameworks.config_eval.expressions import ExpressionEvaluator
from deltastats.frameworks.config_eval.scope import EVALUATION_ERRORS, Scope
from deltastats.frameworks.config_eval.values import Budget, TrackedDict, Unresolved
from deltastats.utils.errors import InputError


@dataclass(frozen=True)
class EvaluatorHooks:
    """The framework-specific parts of evaluation."""

    import_base: Callable[[str, int], TrackedDict]
    """Returns the variables of a base under `with read_base():`, given its module and level."""
    find_implementation: Callable[[ast.FunctionDef], Callable[..., None] | None]
    """Returns the `Unresolved.implementation` of a definition, if it is recognized."""


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


class _UnresolvedJump(Exception):
    """A `break` or `continue` may or may not be executed."""


def parse_source(text: str) -> list[ast.stmt]:
    """Return the statements of `text`, or raise InputError."""
    try:
        # A Windows path such as "C:\data" causes a SyntaxWarning.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # This raises on a deeply nested expression, on which Python 3.10's ast.parse crashes.
            symtable.symtable(text, "config", "exec")
            return ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = f" at line {error.lineno}" if isinstance(error, SyntaxError) else ""
        raise InputError(
            f"is not valid Python{line}: {getattr(error, 'msg', 'it is nested too deeply')}; "
            "correct it"
        ) from None


class _StatementEvaluator(AssignmentEvaluator):
    def __init__(self, scope: Scope, hooks: EvaluatorHooks) -> None:
        super().__init__(scope)
        self._hooks = hooks
        self._loop_depth = 0

    def run_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.budget.charge(1)
            self._run_statement(statement)

    def _run_branch(self, condition: Unresolved, statements: list[ast.stmt]) -> None:
        with self.scope.enter_unresolved_branch(condition):
            self.run_block(statements)

    def _run_statement(self, node: ast.stmt) -> None:
        scope = self.scope
        match node:
            case ast.Assign([ast.Name(name)], source):
                self.assign_variable(name, source)
            case ast.Assign([ast.Tuple() | ast.List()], source):
                self.assign_target(node.targets[0], self.evaluate_sequence(source))
            case ast.Assign(targets, source):
                value = self.evaluate(source)
                for target in targets:
                    self.assign_target(target, value)
            case ast.AnnAssign(target, annotation, source):
                if source:
                    self.assign_target(target, self.evaluate(source))
                side_effects.skip_code(annotation, scope)
            case ast.AugAssign():
                self.run_augmented_assignment(node)
            case ast.Expr(source):
                self.evaluate(source)
            case ast.Delete(targets):
                for target in targets:
                    self.delete_target(target)
            case ast.If(test, body, orelse):
                if isinstance(truth := self.evaluate_truth(self.evaluate(test)), Unresolved):
                    self._run_branch(truth, body + orelse)
                else:
                    self.run_block(body if truth else orelse)
            case ast.For():
                self._run_loop(node)
            case ast.Break() | ast.Continue():
                if scope.condition:
                    raise _UnresolvedJump
                raise _Break if isinstance(node, ast.Break) else _Continue
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))], body):
                for statement in body:
                    self._import_base(statement)
            case ast.With([ast.withitem(ast.Call(ast.Name("open")) as call, file)], body) if (
                "open" not in scope.variables
            ):  # A file suppresses no exception, so the body is unconditional.
                value = self.evaluate(call)
                if file:
                    self.assign_target(file, value)
                self.run_block(body)
            case ast.With() | ast.Try() | ast.Assert() | ast.Raise():
                self._run_exception_statement(node)
            case ast.Import() | ast.ImportFrom():
                self._import_names(node)
            case ast.FunctionDef(name):
                function = side_effects.define_function(node, scope)
                implementation = self._hooks.find_implementation(node)
                scope.bind_name(name, replace(function, implementation=implementation))
            case _:
                self._skip_statement(node)

    def _skip_statement(
        self, node: ast.stmt, *operands: Any, cause: Unresolved | None = None
    ) -> None:
        side_effects.skip_code(node, self.scope, *operands, cause=cause)
        jumps = (child for child in ast.walk(node) if isinstance(child, ast.Break | ast.Continue))
        if self._loop_depth and any(jumps):
            raise _UnresolvedJump

    def _run_exception_statement(self, node: ast.With | ast.Try | ast.Assert | ast.Raise) -> None:
        """Treat every part as conditional, since an exception can skip it and then be caught."""
        scope, cause = self.scope, self.scope.create_unresolved(node)
        if isinstance(node, ast.Assert):
            self.evaluate(node.test)
        with scope.enter_unresolved_branch(cause):
            for part in ast.iter_child_nodes(node):
                match part:
                    case ast.stmt():
                        self.run_block([part])
                    case ast.withitem(manager, target):
                        scope.invalidate_values(cause, self.evaluate(manager))
                        if target:
                            self.assign_target(target, cause)
                    case ast.ExceptHandler(exception_type, name, body):
                        if exception_type:
                            self.evaluate(exception_type)
                        if name:
                            scope.bind_name(name, cause)
                        self.run_block(body)
                    case ast.expr() if not (isinstance(node, ast.Assert) and part is node.test):
                        scope.invalidate_values(cause, self.evaluate(part))

    def _run_loop(self, node: ast.For) -> None:
        source, cause = self.evaluate_iterable(node.iter), None
        self._loop_depth += 1
        try:
            for item in containers.iterate_items(source, self.budget):
                self.assign_target(node.target, item)
                try:
                    self.run_block(node.body)
                except _Continue:
                    continue
        except _Break:
            return
        except (*EVALUATION_ERRORS, _UnresolvedJump) as error:
            cause = self.scope.create_unresolved(node, error=error)
        finally:
            self._loop_depth -= 1
        if cause:
            self._skip_statement(node, source, cause=cause)
        else:
            self.run_block(node.orelse)

    def _import_names(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if alias.name == "*":
                raise InputError(
                    f"{self.scope.format_location(node)} imports *, which may define any name; "
                    "import the names that are used"
                )
            if isinstance(node, ast.ImportFrom):
                name, import_name = alias.name, f"{'.' * node.level}{node.module}.{alias.name}"
            else:
                name = import_name = alias.name if alias.asname else alias.name.partition(".")[0]
            self.budget.charge(len(import_name))
            imported = replace(self.scope.create_unresolved(node), import_name=import_name)
            self.scope.bind_name(alias.asname or name, imported)

    def _import_base(self, node: ast.stmt) -> None:
        if not (isinstance(node, ast.ImportFrom) and node.module):
            raise InputError(
                f"{self.scope.format_location(node)} is inside read_base(); "
                "write only `from FILE import NAMES` there"
            )
        base = self._hooks.import_base(node.module, node.level)
        for alias in node.names:
            for name in base if alias.name == "*" else [alias.name]:
                self.budget.charge(1)
                value = base[name] if name in base else self.scope.create_unresolved(node)
                self.scope.bind_name(alias.asname or name, value)


def evaluate_module(
    statements: list[ast.stmt],
    filename: str,
    variables: dict[str, Any],
    budget: Budget,
    hooks: EvaluatorHooks,
) -> TrackedDict:
    """Evaluate a file statically.

    Args:
        statements: The result of `parse_source`.
        filename: The name that error messages show.
        variables: The global variables before the first statement.
        budget: The step counter that all files of the config share.
        hooks: The framework-specific parts of evaluation.

    Returns:
        The global variables after the last statement. The dict itself is invalidated if
        unsupported code may have rebound any of them.
    """
    # The optional entry stands for Python's own globals, and makes iteration over them unresolved.
    own_globals = Unresolved(f"globals() in {filename} needs Python", is_optional=True)
    scope = Scope(filename, TrackedDict(variables, __builtins__=own_globals), budget)
    try:
        _StatementEvaluator(scope, hooks).run_block(statements)
    except (_Break, _Continue, _UnresolvedJump):
        raise InputError(f"{filename} has a break or continue outside a loop; remove it") from None
    return scope.variables


def evaluate_expression(node: ast.expr, filename: str, budget: Budget) -> Any:
    """Return the value of an expression that uses no variables."""
    return ExpressionEvaluator(Scope(filename, TrackedDict(), budget)).evaluate(node)
