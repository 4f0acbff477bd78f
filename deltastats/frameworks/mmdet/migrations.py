"""Read configs that contain a released MMDetection snippet.

A snippet defines one or two functions and calls them on `globals()`. The
reader executes nothing: it recognizes a definition by its fingerprint and calls the equivalent
here. Users' configs contain those definitions, so a fingerprint is never changed or removed.
"""

import ast
import hashlib
from collections.abc import Callable
from typing import Any

from deltastats.frameworks.config_eval.containers import has_key, iterate_items, set_item
from deltastats.frameworks.config_eval.scope import Scope
from deltastats.frameworks.config_eval.values import (
    TrackedDict,
    TrackedList,
    get_import_name,
    get_unresolved,
    require_resolved,
)
from deltastats.utils.errors import InputError


def _create_snippet_error(problem: str) -> InputError:
    return InputError(f"its deltastats snippet fails: {problem}; export a new one")


def _set_dotted_key(scope: Scope, config: Any, key: str, value: Any, was: Any = None) -> None:
    """`deltastats_set`: set `key`, copying each container on its path, which heads may share."""
    scope.budget.charge(len(key))
    *path, name = key.split(".")
    container, base = config, require_resolved(config).get("_base_")
    for component in path:
        base = get_unresolved(base) or (base.get(component) if isinstance(base, dict) else None)
        index = int(component) if component.isdigit() else component
        if index == component and not has_key(container, component, scope.budget):
            is_sequence = isinstance(require_resolved(base), list | tuple)
            set_item(container, component, base if is_sequence else TrackedDict(), scope)
        child = require_resolved(container[index])
        scope.budget.charge(len(child))
        copy = TrackedDict(child) if isinstance(child, dict) else TrackedList(child)
        set_item(container, index, copy, scope)
        container = require_resolved(container[index])
    if was is not None:
        owner = container if name in container else require_resolved(base) or {}
        if require_resolved(owner.get(name, 0)) != was:
            raise _create_snippet_error(f"{key} is not {was}")
    set_item(container, name, value, scope)


def _set_resize_sizes(scope: Scope, config: Any, names: Any, sizes: Any) -> None:
    """`deltastats_resize`: set `sizes` in each resize step under `names`, and in the base's."""
    files = [require_resolved(config), require_resolved(config.get("_base_", {}))]
    if not any("train_dataloader" in file for file in files):
        raise _create_snippet_error("this needs MMDetection 3")
    stack = [file.get(name) for file in files for name in iterate_items(names, scope.budget)]
    is_step_required, steps = any(stack), []
    while stack:
        scope.budget.charge(1)
        value = stack.pop()
        step_type = value.get("type") if isinstance(value, dict) else None
        step_type = get_import_name(step_type) or step_type
        if unresolved := get_unresolved(value) or get_unresolved(step_type):
            scope.invalidate_values(unresolved, value)  # It may contain a resize step.
            is_step_required = False
        elif isinstance(step_type, str) and "Resize" in step_type:
            steps.append(value)
        elif isinstance(value, dict | list | tuple):
            stack += value.values() if isinstance(value, dict) else value
    if is_step_required and not steps:
        raise _create_snippet_error(f"{names[0]} has no resize step")
    for step in steps:
        if has_key(step, "scales", scope.budget):
            set_item(step, "scales", sizes, scope)
        else:
            set_item(step, "scale", sizes if len(require_resolved(sizes)) > 1 else sizes[0], scope)


_IMPLEMENTATION_BY_FINGERPRINT: dict[str, Callable[..., None]] = {
    # 0.2.0
    "291cfd7485fc88baf141d699dec41470d24b797f87d1ddcdc0fe6354b5efd4f0": _set_dotted_key,
    "ada08bf3022017fb6876b0bab16bc22028ea07a82a4fa5bac5002f658fcacd85": _set_resize_sizes,
    # 0.3.0
    "947a226a35c398d05b599fde90429830c10e09377867121075a93cc55ca122bb": _set_dotted_key,
}


def _serialize_syntax(node: Any) -> Any:
    """Return a syntax tree as nested lists, which unlike `ast.dump` no Python version changes."""
    match node:
        case ast.Expr(ast.Constant(str())):  # A formatter may rewrite a docstring.
            return []
        case ast.Constant(value):
            return [value]
        case ast.AST():
            fields = {name: _serialize_syntax(value) for name, value in ast.iter_fields(node)}
            return [type(node).__name__, *([k, fields[k]] for k in sorted(fields) if fields[k])]
        case list():
            return [item for item in map(_serialize_syntax, node) if item]
    return node


def compute_fingerprint(definition: ast.FunctionDef) -> str:
    """Return a hash of `definition` that ignores formatting, comments and docstrings."""
    return hashlib.sha256(ascii(_serialize_syntax(definition)).encode()).hexdigest()


def find_snippet_function(definition: ast.FunctionDef) -> Callable[..., None] | None:
    """Return the equivalent of `definition`, if a released snippet contains that definition."""
    if not definition.name.startswith("deltastats_"):
        return None
    return _IMPLEMENTATION_BY_FINGERPRINT.get(compute_fingerprint(definition))
