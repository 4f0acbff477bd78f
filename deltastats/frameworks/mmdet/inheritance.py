"""Resolve an MMDetection config and its bases as MMEngine does."""

import ast
import functools
import re
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from deltastats.frameworks.config_eval.containers import merge_dicts
from deltastats.frameworks.config_eval.statements import (
    EvaluatorHooks,
    evaluate_expression,
    evaluate_module,
    parse_source,
)
from deltastats.frameworks.config_eval.values import (
    BaseReference,
    Budget,
    ConfigDict,
    TrackedDict,
    Unresolved,
    copy_tree,
    get_unresolved,
    require_resolved,
    to_builtin,
)
from deltastats.frameworks.config_files import ConfigFiles, find_package_directories
from deltastats.frameworks.mmdet.migrations import find_snippet_function
from deltastats.utils.errors import InputError

_BASE_KEY = "_base_"
# {{$NAME:default}} or {{'$NAME:default'}}. The bounded repeats keep the search linear.
_ENVIRONMENT_VARIABLE = re.compile(
    r"\{\{['\"]?\s{0,9}\$(\w{1,99})\s{0,9}:\s{0,9}(\S{0,999}?)\s{0,9}['\"]?\}\}"
)
_FILE_VARIABLE = re.compile(r"\{\{\s*(fileDirname|fileBasename(?:NoExtension)?|fileExtname)\s*\}\}")
# MMDetection's own files with these names define no model and no data.
_RUNTIME_FILENAME = re.compile(r"default_runtime\.py|schedule_\w+\.py")
# The config directories of a wheel and of a source checkout, relative to the package.
_PACKAGE_CONFIG_DIRECTORIES = (".mim/configs", "../configs")


def _substitute_templates(text: str, path: Path, files: ConfigFiles) -> str:
    """Replace MMEngine's text templates. The environment may hold secrets, so it is not read."""
    file_variables = {
        "fileDirname": path.absolute().parent.as_posix(),
        "fileBasename": path.name,
        "fileBasenameNoExtension": path.stem,
        "fileExtname": path.suffix,
    }

    def get_file_variable(match: re.Match[str]) -> str:
        files.budget.charge(len(file_variables[match[1]]))
        return file_variables[match[1]]

    def get_default(match: re.Match[str]) -> str:
        files.add_assumption(f"The environment variable {match[1]} is taken to be unset.")
        return match[2]

    return _ENVIRONMENT_VARIABLE.sub(get_default, _FILE_VARIABLE.sub(get_file_variable, text))


def _find_base(
    reference: str,
    referrer: Path,
    package_directories: list[Path],
    is_package_relative: bool,
    files: ConfigFiles,
) -> Path | None:
    """Return the base file `reference`, or None for a missing one that cannot affect targets."""
    for directory in package_directories if is_package_relative else []:
        if (directory / reference).is_file():
            return directory / reference
    if path := files.find_file(reference, referrer, package_directories):
        return path
    if not _RUNTIME_FILENAME.fullmatch(PurePosixPath(reference).name):
        raise InputError(
            f"its base {reference} is not at that path, nearby or in an installed MMDetection; "
            "correct the path, run `pip install --no-deps mmdet`, or use the config's copy in the "
            "work directory"
        )
    files.add_assumption(
        f"{reference} does not exist here, and is taken to set no model and no data."
    )
    return None


def _find_listed_base(entry: Any, referrer: Path, files: ConfigFiles) -> Path | None:
    """Return the file for an entry of `_base_`, which is a path or `package::path`."""
    if not isinstance(entry, str):
        raise InputError(f"{_BASE_KEY} contains {entry!r}; make it a path, or a list of paths")
    if not entry.endswith(".py"):
        advice = format_dump_advice(files.paths[0])
        raise InputError(f"its base {entry} is not a .py file; {advice}")
    package, _, reference = entry.rpartition("::")
    directories = find_package_directories(package or "mmdet", *_PACKAGE_CONFIG_DIRECTORIES)
    return _find_base(reference, referrer, directories, bool(package), files)


def _get_base_expression(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Assign([ast.Name("_base_"), *_], value):
            return value
    return None


def _resolve_listed_bases(statements: list[ast.stmt], path: Path, files: ConfigFiles) -> ConfigDict:
    """Return the variables of all files in the first assignment to `_base_`."""
    variables = ConfigDict()
    if not (expression := next(filter(None, map(_get_base_expression, statements)), None)):
        return variables
    entries = to_builtin(evaluate_expression(expression, path.name, files.budget), files.budget)
    for entry in entries if isinstance(entries, list) else [entries]:
        if not (base_path := _find_listed_base(entry, path, files)):
            variables.missing_value = Unresolved(f"{entry} is missing")
            continue
        base = resolve_config(base_path, files)
        # An unresolved value may be a function or a module, which MMEngine omits from a config.
        if duplicates := [k for k in base if k in variables and not get_unresolved(base[k])]:
            raise InputError(
                f"two of its bases define {duplicates[0]}, which MMDetection rejects; remove one"
            )
        variables.update(base)
    return variables


def _substitute_base_reference(value: Any, base: ConfigDict, budget: Budget) -> Any:
    """Return the value in `base` if `value` is a `{{_base_.a.b}}`, and otherwise `value`."""
    if not isinstance(value, BaseReference):
        return value
    target: Any = base
    budget.charge(len(value.keys))
    for key in value.keys:
        if unresolved := get_unresolved(target):
            return unresolved
        if not isinstance(target, dict) or (key not in target and not base.missing_value):
            raise InputError(f"its bases do not define {'.'.join(value.keys)}; correct the name")
        target = target.get(key, base.missing_value)
    return target


def _import_base(module: str, level: int, referrer: Path, files: ConfigFiles) -> TrackedDict:
    """Return the variables of a module that is imported under `with read_base():`."""
    reference = "../" * (level - 1) + module.replace(".", "/") + ".py"
    if level:
        directories = find_package_directories("mmdet", "configs")
    else:
        directories = find_package_directories(module.partition(".")[0], "..")
    path = _find_base(reference, referrer, directories, not level, files)
    return resolve_config(path, files) if path else TrackedDict()


def _is_read_base_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.With) and ast.unparse(statement.items[0]) == "read_base()"


def resolve_config(path: Path, files: ConfigFiles) -> ConfigDict:
    """Return the variables of the config at `path`, merged with those of its bases.

    A value that only execution would give is an Unresolved.
    """
    with files.open_config(path) as text:
        statements = parse_source(_substitute_templates(text, path, files))
        base = _resolve_listed_bases(statements, path, files)
        statements = [statement for statement in statements if not _get_base_expression(statement)]
        # MMEngine imports the bases before it executes any statement, and each of them once.
        statements.sort(key=lambda statement: not _is_read_base_block(statement))
        import_base = functools.cache(functools.partial(_import_base, referrer=path, files=files))
        hooks = EvaluatorHooks(import_base, find_snippet_function)
        variables = evaluate_module(statements, path.name, {_BASE_KEY: base}, files.budget, hooks)
        config = {
            name: value
            for name, value in require_resolved(variables).items()
            if name != _BASE_KEY and not str(name).startswith("__")
        }
        substitute = functools.partial(_substitute_base_reference, base=base, budget=files.budget)
        merged = merge_dicts(copy_tree(config, files.budget, substitute), base, files.budget)
        return copy_tree(require_resolved(merged), files.budget)


def format_dump_advice(path: Path) -> str:
    """Return the instructions for dumping the config at `path` with every value resolved."""
    script = "import sys, mmengine; mmengine.Config.fromfile(sys.argv[1]).dump(sys.argv[2])"
    return (
        "use the config's copy in the work directory, or dump one where MMDetection is installed "
        f"(version 2 has mmcv for mmengine): python -c '{script}' "
        f"{shlex.quote(str(path))} resolved.py"
    )
