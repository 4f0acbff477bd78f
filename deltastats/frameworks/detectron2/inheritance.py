"""Parse a Detectron2 YAML config, and merge it with its bases."""

import ast
from pathlib import Path
from typing import Any

import yaml

from deltastats.frameworks.config_eval.containers import merge_dicts
from deltastats.frameworks.config_eval.statements import evaluate_expression, parse_source
from deltastats.frameworks.config_eval.values import Budget, TrackedDict, Unresolved, copy_tree
from deltastats.frameworks.config_files import ConfigFiles, find_package_directories
from deltastats.frameworks.config_node import ConfigNode
from deltastats.utils.errors import InputError

_PYTHON_TAG = "tag:yaml.org,2002:python/"
# A longer string is not a number or a tuple of sizes, so it is not parsed.
_MAX_LITERAL_LENGTH = 4096


class _ConfigLoader(yaml.SafeLoader):
    """A safe loader that also reads Python tags, without executing them."""

    def __init__(self, text: str, filename: str, budget: Budget) -> None:
        super().__init__(text)
        self.filename, self.budget = filename, budget

    def flatten_mapping(self, node: Any) -> None:
        """Charge for merge keys (<<), which in older PyYAML can double a mapping on each line."""
        super().flatten_mapping(node)
        self.budget.charge(len(node.value))

    def construct_python_value(self, tag: str, node: Any) -> Any:
        if tag == "tuple":
            return self.construct_sequence(node)
        if tag == "object/apply:eval":
            match parse_source(self.construct_sequence(node)[0].strip()):
                case [ast.Expr(expression)]:
                    ast.increment_lineno(expression, node.start_mark.line)
                    return evaluate_expression(expression, self.filename, self.budget)
        return Unresolved(f"line {node.start_mark.line + 1} of {self.filename} needs Python")


_ConfigLoader.add_multi_constructor(_PYTHON_TAG, _ConfigLoader.construct_python_value)


def _decode_literals(value: Any, budget: Budget) -> Any:
    """Return `value` with strings such as "(640, 800)" parsed as literals, as in Detectron2."""
    budget.charge(1)
    if isinstance(value, dict):
        return TrackedDict({key: _decode_literals(item, budget) for key, item in value.items()})
    if isinstance(value, str) and len(value) <= _MAX_LITERAL_LENGTH:
        budget.charge(len(value))
        try:
            (statement,) = parse_source(value)
            return ast.literal_eval(statement.value)  # type: ignore[attr-defined]
        except (ValueError, TypeError, AttributeError):
            pass
    return copy_tree(value, budget)


def _parse_yaml(text: str, path: Path, budget: Budget) -> TrackedDict:
    try:
        table = _ConfigLoader(text, path.name, budget).get_single_data()
    except InputError:
        raise
    except (yaml.YAMLError, TypeError, AttributeError, LookupError, ValueError) as error:
        problem = " ".join(str(error).split())
        if "expected a single document" in problem:
            raise InputError(
                "contains two YAML documents; put a snippet from `export` in a file of its own, "
                "or use `export --into`"
            ) from None
        raise InputError(f"is not plain YAML: {problem}; correct it") from None
    if not isinstance(table, dict):
        raise InputError(
            "contains no keys; give the config.yaml that training leaves in its output directory"
        )
    return _decode_literals(table, budget)


def resolve_config(path: Path, files: ConfigFiles) -> TrackedDict:
    """Return the config at `path`, merged with the files in its `_BASE_`."""
    with files.open_config(path) as text:
        config = _parse_yaml(text, path, files.budget)
        references = ConfigNode(config).get("_BASE_", list[str] | str, [])
        config.pop("_BASE_", None)
        base = TrackedDict()
        for reference in references if isinstance(references, list) else [references]:
            package_directories = find_package_directories(
                "detectron2", "model_zoo/configs", "../configs"
            )
            if not (base_path := files.find_file(reference, path, package_directories)):
                raise InputError(
                    f"its _BASE_, {reference}, is not at that path, nearby or in an installed "
                    "Detectron2; correct the path, or use the config.yaml in the output directory"
                )
            base = merge_dicts(resolve_config(base_path, files), base, files.budget)
        return merge_dicts(config, base, files.budget)
