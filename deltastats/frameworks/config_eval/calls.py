"""Function and method calls. An unsupported call may mutate everything that it is passed."""

import ast
from typing import Any

from deltastats.frameworks.config_eval import methods, operations
from deltastats.frameworks.config_eval.scope import EVALUATION_ERRORS, Scope
from deltastats.frameworks.config_eval.values import Unresolved, get_import_name, require_resolved


def evaluate_function_call(
    node: ast.Call, function: Any, arguments: Any, keywords: Any, scope: Scope
) -> Any:
    """Return `function(*arguments, **keywords)`. Each of the three may be an Unresolved."""
    name = get_import_name(function)
    if name in ("globals", "locals") and not arguments and not scope.local_variables:
        return scope.variables
    try:
        require_resolved(arguments)
        require_resolved(keywords)
        if isinstance(function, Unresolved) and function.implementation:
            scope.require_unconditional()
            return function.implementation(scope, *arguments, **keywords)
        return operations.call_function(name, arguments, keywords, scope)
    except EVALUATION_ERRORS as error:
        result = scope.create_unresolved(node, function, arguments, keywords, error=error)
    if not operations.is_read_only_call(name, keywords):
        scope.invalidate_values(result, result)
    return result


def evaluate_method_call(
    node: ast.expr | ast.stmt, owner: Any, name: str, arguments: Any, keywords: Any, scope: Scope
) -> Any:
    """Return `owner.name(*arguments, **keywords)`. Each of the three may be an Unresolved."""
    try:
        return methods.call_method(
            owner, name, require_resolved(arguments), require_resolved(keywords), scope
        )
    except EVALUATION_ERRORS as error:
        result = scope.create_unresolved(node, owner, arguments, keywords, error=error)
    if isinstance(owner, str):
        return Unresolved(result.reason)
    if name not in methods.READ_ONLY_METHODS:
        scope.invalidate_values(result, result)
    elif isinstance(owner, Unresolved):  # It may be any object that has a method of this name.
        scope.invalidate_values(result, arguments, keywords)
    return result
