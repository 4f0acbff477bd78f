"""A schemaless parser for the Protocol Buffers text format."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from deltastats.recipe.tables import RecipeTable
from deltastats.utils.errors import InputError

# The messages of a pipeline.config nest about ten levels deep.
MAX_DEPTH = 100

_TOKEN = re.compile(
    r"""
      (?P<skip> \s+ | \#.* )
    | (?P<text> "[^"\\\n]*(?:\\.[^"\\\n]*)*" | '[^'\\\n]*(?:\\.[^'\\\n]*)*' )
    | (?P<word> [\w.+-]+ )
    | (?P<symbol> . )
    """,
    re.VERBOSE,
)
_CLOSING_BRACKETS = {"{": "}", "<": ">"}
_BOOLEANS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}


@dataclass
class Token:
    kind: str
    text: str
    start: int


def tokenize(text: str) -> Iterator[Token]:
    """Yield the tokens of `text` without its comments, and then one whose kind is "end"."""
    for match in _TOKEN.finditer(text):
        if match.lastgroup != "skip":
            yield Token(str(match.lastgroup), match[0], match.start())
    yield Token("end", "", len(text))


def _parse_scalar(word: str) -> bool | int | float | str:
    """Return `word` as a bool or a number. Any other word is an enum name."""
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    for number_type in (int, float):
        try:
            return number_type(word.removesuffix("f"))
        except ValueError:
            continue
    return word


class _Parser:
    def __init__(self, text: str, repeated: Collection[str], one_of: Collection[str]) -> None:
        self._text, self._repeated, self._one_of = text, repeated, one_of
        self._tokens = tokenize(text)
        self._lookahead = next(self._tokens)

    def _consume(self) -> Token:
        token, self._lookahead = self._lookahead, next(self._tokens, self._lookahead)
        return token

    def _accept(self, *symbols: str) -> bool:
        """Consume the next token and return True if it is one of `symbols`."""
        if is_match := self._lookahead.text in symbols:
            self._consume()
        return is_match

    def _create_syntax_error(self, expected: str) -> InputError:
        line = self._text.count("\n", 0, self._lookahead.start) + 1
        actual = repr(self._lookahead.text[:40]) if self._lookahead.text else "the end of the file"
        return InputError(
            f"line {line}: expected {expected}, got {actual}; fix the line, or give the "
            "pipeline.config that training used"
        )

    def parse_fields(
        self, message: RecipeTable, path: tuple[str, ...], closing: str
    ) -> RecipeTable:
        """Parse fields into `message` up to the bracket `closing`; "" is the end of the file."""
        if len(path) > MAX_DEPTH:
            raise self._create_syntax_error(f"at most {MAX_DEPTH} levels of brackets")
        while not self._accept(closing):
            if self._lookahead.kind != "word":
                raise self._create_syntax_error(
                    f"a field name or {closing}" if closing else "a field"
                )
            name = self._consume().text
            self._accept(":")
            if path and path[-1] in self._one_of and name not in message:
                message.clear()
            if name in self._repeated:
                message.setdefault(name, []).extend(self._parse_values(None, (*path, name)))
            elif values := self._parse_values(message.get(name), (*path, name)):
                message[name] = values[-1]
            self._accept(",", ";")
        return message

    def _parse_values(self, previous: Any, path: tuple[str, ...]) -> list[Any]:
        if not self._accept("["):
            return [self._parse_value(previous, path)]
        values = []
        while not self._accept("]"):
            values.append(self._parse_value(None, path))
            self._accept(",")
        return values

    def _parse_value(self, previous: Any, path: tuple[str, ...]) -> Any:
        if self._lookahead.text in _CLOSING_BRACKETS:
            message = previous if isinstance(previous, dict) else {}
            return self.parse_fields(message, path, _CLOSING_BRACKETS[self._consume().text])
        if self._lookahead.kind == "word":
            return _parse_scalar(self._consume().text)
        if self._lookahead.kind != "text":
            raise self._create_syntax_error("a value")
        parts = []
        while self._lookahead.kind == "text":
            parts.append(self._consume().text[1:-1])
        return "".join(parts)


def parse_text_proto(text: str, repeated: Collection[str], one_of: Collection[str]) -> RecipeTable:
    """Parse `text` into nested dicts. Escape sequences in strings are not decoded.

    A non-repeated field that occurs twice is merged as in the API's loader: messages are combined,
    and the later scalar replaces the previous one.

    Args:
        text: The content of the file.
        repeated: The names of the fields whose values are collected in lists.
        one_of: The names of the messages that keep only their last field.
    """
    return _Parser(text, repeated, one_of).parse_fields({}, (), "")
