"""Set keys in a YAML config, and keep its comments, its key order and its other values."""

import copy
import io
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark, YAMLError
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter
from ruamel.yaml.tokens import CommentToken

from deltastats.frameworks.snippet_values import format_literal
from deltastats.utils.errors import InputError

_REMEDY = "omit --into, and save the snippet as a separate file"
# ruamel.yaml stores the comments of a mapping's entry in four slots. This one follows the value.
_AFTER_VALUE = 2


class _Representer(RoundTripRepresenter):
    """Writes None as `null`, as Detectron2 does, instead of as an empty value."""


_Representer.add_representer(type(None), SafeRepresenter.represent_none)


def _is_block(value: Any) -> bool:
    return isinstance(value, CommentedMap | CommentedSeq) and not value.fa.flow_style()


def _iterate_tokens(slots: Any) -> Iterator[CommentToken]:
    if isinstance(slots, list):
        for slot in slots:
            yield from _iterate_tokens(slot)
    elif slots:
        yield slots


def _collect_comments(value: Any, tokens: dict[int, CommentToken], visited: set[int]) -> None:
    """Add every comment inside `value` to `tokens`, by its offset in the text."""
    if isinstance(value, CommentedMap | CommentedSeq) and id(value) not in visited:
        visited.add(id(value))
        for token in _iterate_tokens([value.ca.comment, *value.ca.items.values()]):
            tokens[token.start_mark.index] = token
        for item in value.values() if isinstance(value, dict) else value:
            _collect_comments(item, tokens, visited)


def _replace_value(mapping: CommentedMap, key: str, value: Any) -> None:
    """Set `mapping[key]`, and move the comments inside the old value to after the new one."""
    old, slots = mapping[key], mapping.ca.items.setdefault(key, [None] * 4)
    tokens = {token.start_mark.index: token for token in _iterate_tokens(slots[_AFTER_VALUE:])}
    if _is_block(old):
        _collect_comments(old, tokens, set())
    slots[_AFTER_VALUE:] = None, None
    if tokens:
        first, *others = (tokens[offset] for offset in sorted(tokens))
        text = first.value + "".join(
            " " * token.column + token.value if token.value[0] == "#" else token.value[1:]
            for token in others
        )
        slots[_AFTER_VALUE] = CommentToken(text, CommentMark(first.column))
    mapping[key] = value


def _apply_changes(
    mapping: CommentedMap, changes: dict[str, Any], yaml: YAML, is_root: bool = False
) -> CommentedMap:
    """Return a copy of `mapping` with `changes`. An alias of `mapping` keeps the old values."""
    result = mapping.copy()
    setattr(result, mapping.ca.attrib, copy.deepcopy(mapping.ca))
    setattr(result, mapping.anchor.attrib, type(mapping.anchor)())
    new_key_count = 0
    for key, change in changes.items():
        if not isinstance(change, dict):
            value = yaml.load(format_literal(change))
        elif isinstance(section := mapping.get(key, CommentedMap()), CommentedMap):
            value = _apply_changes(section, change, yaml)
        else:
            raise InputError(f"{key} must be a mapping; {_REMEDY}")
        if key not in mapping and not is_root:
            # A comment after the last key belongs to the next section, so new keys go first.
            result.insert(new_key_count, key, value)
            new_key_count += 1
        elif key not in mapping or isinstance(change, dict):
            result[key] = value
        else:
            _replace_value(result, key, value)
    return result


def set_yaml_keys(text: str, changes: dict[str, Any]) -> str:
    """Return the YAML document `text` with the values of the nested dict `changes`.

    The round-trip loader keeps a Python tag as data, so nothing in `text` is executed.
    """
    yaml, output = YAML(), io.StringIO()
    yaml.Representer, yaml.preserve_quotes = _Representer, True
    yaml.width = len(text) + len(repr(changes)) + 80  # No line is wrapped.
    if indentation := re.search(r"^ +(?=\w)", text, re.MULTILINE):
        yaml.indent(mapping=len(indentation[0]))
    try:
        config = yaml.load("\n".join([*text.splitlines(), ""]))
        if not isinstance(config, CommentedMap):
            raise InputError(f"is not a Detectron2 config, as it contains no keys; {_REMEDY}")
        yaml.dump(_apply_changes(config, changes, yaml, is_root=True), output)
    except InputError:
        raise
    except (YAMLError, RecursionError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    return output.getvalue()
