"""A conservative model of code that is not interpreted, based on the names that it uses."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from deltastats.frameworks.config_eval.scope import Scope
from deltastats.frameworks.config_eval.values import Unresolved, collect_aliases

# Code that uses one of these names or attributes can rebind any variable.
REFLECTIVE_NAMES = frozenset(
    {"globals", "locals", "vars", "exec", "eval", "f_globals", "f_locals", "__globals__"}
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def is_read_only(node: ast.AST) -> bool:
    """Return True if `node` is an expression that can neither mutate nor bind anything."""
    effects = (ast.stmt, ast.Call, ast.NamedExpr, ast.Lambda, ast.GeneratorExp)
    return not any(
        isinstance(child, effects)
        or (isinstance(child, ast.Attribute | ast.Subscript) and isinstance(child.ctx, ast.Store))
        for child in ast.walk(node)
    )


def _can_access_every_variable(node: ast.AST) -> bool:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name in REFLECTIVE_NAMES
        case ast.Global() | ast.alias("*"):
            return True
        case ast.GeneratorExp():  # It may rebind a variable whenever it is advanced.
            return any(isinstance(child, ast.NamedExpr) for child in ast.walk(node))
        case ast.ClassDef():  # An overloaded operator may mutate any of its operands.
            return any(
                name.startswith("__") and name != "__init__"
                for statement in node.body
                for name in _iterate_bound_names(statement)
            )
    return False


def _iterate_bound_names(node: ast.AST) -> Iterator[str]:
    """Yield the names that `node` may bind or delete in the scope that contains it."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            yield name
        case ast.alias(name, alias):
            yield alias or name.partition(".")[0]
        case ast.comprehension():
            children.remove(node.target)
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            yield name
            children = [child for child in children if not isinstance(child, ast.stmt)]
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
            yield name
        case ast.MatchStar(name=str(name)) | ast.MatchMapping(rest=str(name)):
            yield name
    for child in children:
        yield from _iterate_bound_names(child)


def _get_used_names(node: ast.AST) -> set[str]:
    """Return the names that `node` may read from the scope that contains it."""
    if isinstance(node, ast.Name):
        return {node.id}
    body: list[ast.AST] = []
    parameters = set()
    if isinstance(node, _FUNCTIONS):
        body = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        parameters = {argument.arg for argument in node.args.args}
    body_ids, names = set(map(id, body)), set()
    for child in ast.iter_child_nodes(node):
        names |= _get_used_names(child) - (parameters if id(child) in body_ids else set())
    return names


def _summarize_code(node: ast.expr | ast.stmt, scope: Scope, *operands: Any) -> Unresolved:
    """Return an Unresolved that aliases `operands` and everything that `node` can access."""
    children = list(ast.walk(node))
    scope.budget.charge(len(children))
    names = _get_used_names(node)
    values = [*operands, *map(scope.local_variables.get, names)]
    if any(map(_can_access_every_variable, children)):
        values.append(scope.variables)
    if any(isinstance(child, (*_FUNCTIONS, ast.GeneratorExp)) for child in children):
        # This code reads the variables when it is called, so later assignments count too.
        return replace(scope.create_unresolved(node, *values), global_names=frozenset(names))
    return scope.create_unresolved(node, *values, *map(scope.variables.get, names))


def can_access_value(node: ast.expr, value: Any, scope: Scope) -> bool:
    """Return True if `node` may reach the container `value` through the names that it uses."""
    variables = [scope.variables.get(name) for name in _get_used_names(node)]
    aliases = collect_aliases([_summarize_code(node, scope), variables], scope.budget)
    return any(alias is value for alias in aliases)


def skip_code(
    node: ast.expr | ast.stmt, scope: Scope, *operands: Any, cause: Unresolved | None = None
) -> Unresolved:
    """Apply the worst case of executing `node` any number of times, and return its result.

    `operands` are values that `node` has already evaluated. `cause` replaces the default reason.
    """
    summary = _summarize_code(node, scope, *operands)
    cause = cause or summary
    scope.stored_iterables.clear()
    if is_read_only(node):
        return scope.create_union(cause, summary)
    scope.invalidate_values(cause, summary)
    with scope.enter_unresolved_branch(cause):
        for name in _iterate_bound_names(node):
            scope.bind_name(name, None)
    return Unresolved(cause.reason)


def define_function(node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Unresolved:
    """Return a function, which has no effect until it is called or passed to unsupported code."""
    header: list[ast.AST] = [node.args]
    if isinstance(node, ast.FunctionDef):
        header += [*node.decorator_list, *filter(None, [node.returns])]
    # Decorators and default values are evaluated by the definition itself.
    if scope.local_variables or any(map(_get_used_names, header)):
        return skip_code(node, scope)
    return _summarize_code(node, scope)
