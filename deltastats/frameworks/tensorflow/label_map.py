"""Read the label map that a pipeline.config names: `item { id: 1 name: 'cat' }` for each class."""

import re
from pathlib import Path

from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.tensorflow.text_format import parse_text_proto
from deltastats.recipe.fields import Count
from deltastats.recipe.tables import RecipeTable
from deltastats.utils.errors import InputError, prefix_errors

_ESCAPE = re.compile(rb"""\\(?:([0-3]?[0-7]{1,2})|(["'\\]))""")
"""The escapes that protobuf writes in a name: an octal UTF-8 byte, a quote or a backslash."""


def _unescape_name(name: str) -> str:
    content = _ESCAPE.sub(lambda match: match[2] or bytes([int(match[1], 8)]), name.encode())
    return content.decode(errors="replace")


def _parse_label_map(text: str) -> dict[str, int]:
    """Return the label of each `name` and `display_name`, since the decoder looks up both."""
    label_by_name: dict[str, int] = {}
    for item in ConfigNode(parse_text_proto(text, {"item"}, ())).list_children("item"):
        label = item.get("id", Count, 0)
        names = [item.get(key, str) for key in ("name", "display_name") if key in item]
        if label == 0 and "background" not in names:
            raise InputError(
                f"{item.path}.id is 0, which TensorFlow reserves for the background and raises "
                "on; number the items from 1"
            )
        label_by_name |= dict.fromkeys(map(_unescape_name, names), label)
    if not label_by_name:
        raise InputError("has no item with a name; write item { id: 1 name: 'cat' } for each class")
    return label_by_name


def read_label_map(input_reader: ConfigNode, config_path: Path, files: ConfigFiles) -> RecipeTable:
    """Return the loader keys for `input_reader.label_map_path`, or none if it is not found."""
    reference = input_reader.get("label_map_path", str, "")
    if not (path := files.find_file(reference, config_path)):
        files.add_assumption("The label map was not found, and is assumed to have every class.")
        return {}
    with prefix_errors(f"its label map {path}"):
        label_by_name = _parse_label_map(files.read_text(path))
    return {"classes": list(label_by_name), "class_ids": list(label_by_name.values())}
