"""Typed access to the fields of a pipeline.config."""

from typing import Annotated

from msgspec import Meta

from deltastats.frameworks.config_node import ConfigNode, create_unsupported_error
from deltastats.recipe.fields import Positive
from deltastats.utils.errors import InputError


def create_field_error(node: ConfigNode, problem: str) -> InputError:
    """Return the error for an unsupported message. `problem` is a predicate: "has …"."""
    return create_unsupported_error(f"{node.path} {problem}, which is not supported")


def get_oneof_field(node: ConfigNode, *supported: str) -> tuple[str, ConfigNode]:
    """Return the name and value of the oneof field that is set, which must be in `supported`."""
    name = next(iter(node.table), "empty")
    if name not in supported:
        raise create_unsupported_error(
            f"{node.path} is {name}, and only {', '.join(supported)} can be read"
        )
    return name, node[name]


def get_positive_float(node: ConfigNode, key: str, default: float) -> float:
    return node.get(key, Positive, default)


def get_positive_list(node: ConfigNode, key: str) -> list[float]:
    return node.get(key, Annotated[list[Positive], Meta(min_length=1, max_length=64)])
