"""Set fields in a text proto, keeping its comments and the layout of all other fields."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from deltastats.frameworks.snippet_values import format_literal
from deltastats.frameworks.tensorflow.text_format import Token, tokenize

_INDENT = "  "

_Edit = tuple[int, int, str]
"""The start and end offsets of the text to remove, and its replacement."""


@dataclass
class _Field:
    """One occurrence of a field, by its offsets in the text."""

    name: str
    start: int
    end: int = 0
    closing_offset: int = 0
    """The offset of a message's closing bracket."""
    children: list["_Field"] = field(default_factory=list)


def format_proto_lines(table: dict[str, Any], depth: int = 0) -> Iterator[str]:
    """Yield the lines of the fields in `table`, in which a dict is a message."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield f"{_INDENT * depth}{key} {{"
            yield from format_proto_lines(value, depth + 1)
            yield f"{_INDENT * depth}}}"
        else:
            yield f"{_INDENT * depth}{key}: {format_literal(value)}"


def _parse_fields(tokens: list[Token]) -> list[_Field]:
    """Pop fields from `tokens`, which are in reverse order, up to a closing bracket or the end."""
    fields = []
    while tokens[-1].kind == "word":
        name = tokens.pop()
        fields.append(current := _Field(name.text, name.start))
        if (last := tokens.pop()).text == ":":
            last = tokens.pop()
        if last.text in ("{", "<"):
            current.children = _parse_fields(tokens)
            last = tokens.pop()
            current.closing_offset = last.start
        list_depth = int(last.text == "[")
        # Adjacent strings are one value, and a comma or a semicolon may end a field.
        while list_depth or tokens[-1].kind == "text" or tokens[-1].text in (",", ";"):
            last = tokens.pop()
            list_depth += (last.text == "[") - (last.text == "]")
        current.end = last.start + len(last.text)
    return fields


def _list_edits(
    text: str,
    messages: Sequence[_Field],
    table: dict[str, Any],
    replaced: Collection[str],
    depth: int,
) -> Iterator[_Edit]:
    """Yield the edits that set `table` in a message that may occur several times."""
    for key, value in table.items():
        matches = [child for message in messages for child in message.children if child.name == key]
        if matches and isinstance(value, dict) and key not in replaced:
            yield from _list_edits(text, matches, value, replaced, depth + 1)
            continue
        new_text = "\n".join(format_proto_lines({key: value}, depth))
        if matches:
            yield matches[0].start, matches[0].end, new_text.lstrip()
            yield from ((match.start, match.end, "") for match in matches[1:])
            continue
        closing_offset = messages[-1].closing_offset
        head = text[:closing_offset].rstrip(" \t")
        if head.endswith("\n"):
            yield len(head), len(head), f"{new_text}\n"
        else:
            yield closing_offset, closing_offset, f"{' '.join(new_text.split())} "


def set_proto_fields(text: str, table: dict[str, Any], replaced: Collection[str] = ()) -> str:
    """Return `text` with the fields of `table` set.

    Args:
        text: A text proto that `parse_text_proto` accepts.
        table: The new values. A dict is merged into the message of that name.
        replaced: The names of the messages that are replaced whole instead.
    """
    text = text.replace("\r\n", "\n").rstrip() + "\n"
    children = _parse_fields(list(tokenize(text))[::-1])
    root = _Field("", 0, len(text), len(text), children)
    parts, offset = [], 0
    edits = _list_edits(text, [root], table, replaced, depth=0)
    for start, end, replacement in sorted(edits, key=lambda edit: edit[0]):
        parts += [text[offset:start], replacement]
        offset = end
    return "".join(parts) + text[offset:]
