"""Read config and TOML files, and format a recipe as commented TOML."""

import json
from pathlib import Path
from typing import Any

import msgspec
import tomli

from deltastats.recipe.fields import Section
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.tables import RecipeTable
from deltastats.utils.errors import InputError
from deltastats.utils.text import decode_text

MAX_CONFIG_BYTES = 8 << 20


def read_config_text(path: Path) -> str:
    """Return the text of `path`, or raise InputError if it exceeds MAX_CONFIG_BYTES."""
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"is over the limit of {MAX_CONFIG_BYTES >> 20} MiB for a config")
    return decode_text(content)


def read_toml(path: Path) -> RecipeTable:
    try:
        return tomli.loads(read_config_text(path))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"is not valid TOML: {error}") from None


def format_toml_value(value: Any) -> str:
    """Format `value` as an inline TOML value. None values in a table are omitted."""
    value = msgspec.to_builtins(value)
    if isinstance(value, dict):
        entries = (
            f"{key} = {format_toml_value(item)}" for key, item in value.items() if item is not None
        )
        return f"{{ {', '.join(entries)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_toml_value, value))}]"
    # JSON's numbers and strings are valid TOML, except for an unescaped DEL character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _format_section(section: Section, with_comments: bool) -> list[str]:
    lines = []
    for field in msgspec.structs.fields(section):
        value = getattr(section, field.name)
        if value is None or isinstance(value, Section | dict):
            continue
        if with_comments:
            schema = msgspec.json.schema(field.type)
            lines.append(f"# {schema['description']}")
            if "enum" in schema:
                lines.append(f"# One of: {', '.join(schema['enum'])}")
        lines.append(f"{field.name} = {format_toml_value(value)}")
    return lines


def format_recipe(recipe: RecipeSpec) -> str:
    """Return a recipe file. The first section of each type has a comment for every key."""
    sections = {
        "loader": recipe.loader,
        "resize": recipe.resize,
        "augment": recipe.augment,
        "anchors": recipe.anchors,
        "pipeline": recipe.pipeline,
    } | {f"stages.{name}": stage for name, stage in recipe.stages.items()}
    lines = ["# A deltastats recipe: deltastats compute GT.json --config THIS_FILE"]
    lines += _format_section(recipe, with_comments=True)
    commented_types = set()
    for name, section in sections.items():
        if section is not None:
            is_first_of_type = type(section) not in commented_types
            commented_types.add(type(section))
            lines += ["", *([f"# {section.__doc__}"] if is_first_of_type else []), f"[{name}]"]
            lines += _format_section(section, with_comments=is_first_of_type)
    if recipe.changed_from:
        lines += [
            "",
            "# Original values of the overridden keys. `deltastats export` writes the differences.",
        ]
        lines += ["[changed_from]"]
        lines += [
            f"{format_toml_value(key)} = {format_toml_value(value)}"
            for key, value in recipe.changed_from.items()
        ]
    return "\n".join(lines) + "\n"
