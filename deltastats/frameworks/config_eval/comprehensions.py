"""Evaluation of comprehensions, and of generator expressions that are consumed at once."""

import ast
import copy
from typing import Any, Protocol

from deltastats.frameworks.config_eval.containers import iterate_items, update_dict
from deltastats.frameworks.config_eval.methods import MUTATING_METHODS
from deltastats.frameworks.config_eval.operations import get_truth_value
from deltastats.frameworks.config_eval.scope import EVALUATION_ERRORS, Scope
from deltastats.frameworks.config_eval.side_effects import skip_code
from deltastats.frameworks.config_eval.values import TrackedDict, TrackedList


class _Evaluator(Protocol):
    scope: Scope

    def evaluate(self, node: ast.expr) -> Any: ...

    def evaluate_iterable(self, node: ast.expr) -> Any: ...


def is_pure_generator(node: ast.GeneratorExp) -> bool:
    """Return True if evaluating `node` eagerly cannot change the value of any variable."""
    return not any(
        isinstance(child, ast.NamedExpr)
        or (isinstance(child, ast.Attribute) and child.attr in MUTATING_METHODS)
        for child in ast.walk(node)
    )


def _bind_loop_variables(target: ast.expr, value: Any, scope: Scope) -> None:
    scope.budget.charge(1)
    match target:
        case ast.Name(name):
            scope.local_variables[name] = value
        case ast.Tuple(parts) | ast.List(parts):
            for part, item in zip(parts, iterate_items(value, scope.budget), strict=True):
                _bind_loop_variables(part, item, scope)
        case _:
            raise NotImplementedError


def evaluate_comprehension(
    node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp, evaluator: _Evaluator
) -> Any:
    """Return the items of `node` as a dict or a list, or an Unresolved."""
    scope, evaluate = evaluator.scope, evaluator.evaluate
    result: Any = TrackedDict() if isinstance(node, ast.DictComp) else TrackedList()
    sources = []

    def run_loops(loop: ast.comprehension, *inner_loops: ast.comprehension) -> None:
        sources.append(evaluator.evaluate_iterable(loop.iter))
        for item in iterate_items(sources[-1], scope.budget):
            _bind_loop_variables(loop.target, item, scope)
            if not all(get_truth_value(evaluate(test), scope.budget) for test in loop.ifs):
                continue
            if inner_loops:
                run_loops(*inner_loops)
            elif isinstance(node, ast.DictComp):
                if not node.value:  # {**mapping for …}, from Python 3.15.
                    raise NotImplementedError
                update_dict(result, [(evaluate(node.key), evaluate(node.value))], scope)
            else:
                result.append(evaluate(node.elt))

    outer_variables = scope.local_variables
    scope.budget.charge(len(outer_variables))
    scope.local_variables = dict(outer_variables)
    try:
        run_loops(*node.generators)
    except EVALUATION_ERRORS as error:
        cause = scope.create_unresolved(node, error=error)
    else:
        return result
    finally:
        scope.local_variables = outer_variables
    if isinstance(sources[0], list | tuple):  # The loop exposes its items, but not the list.
        sources[0], node = tuple(sources[0]), copy.copy(node)
        first_loop = copy.copy(node.generators[0])
        first_loop.iter = ast.Constant(None)
        node.generators = [first_loop, *node.generators[1:]]
    return skip_code(node, scope, sources, result, cause=cause)
