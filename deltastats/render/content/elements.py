"""The elements that every output consists of: sentences, tables and formatted numbers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from deltastats.utils.text import format_truncated_list

Tone = Literal["good", "neutral", "warning", "error"]
Command = tuple[str, ...]
"""A command line as unquoted arguments, starting with the program name."""

MISSING_VALUE = "–"
MAX_SERIES_LENGTH = 4
"""The maximum number of items that a sentence lists."""


@dataclass(frozen=True)
class VerdictView:
    """A displayed verdict: a headline, the evidence for it, and the commands to run next."""

    headline: str
    evidence: str = ""
    tone: Tone = "neutral"
    commands: tuple[Command, ...] = ()
    separator: str = ": "
    terminator: str = "."

    @property
    def text(self) -> str:
        return self.separator.join(filter(None, [self.headline, self.evidence])) + self.terminator


class NumericCell(str):
    """A formatted number that keeps its value, so that sorting never has to parse the text."""

    value: float

    def __new__(cls, text: str, value: float) -> "NumericCell":
        cell = super().__new__(cls, text)
        cell.value = value
        return cell


@dataclass(frozen=True)
class TextTable:
    """A table of formatted cells. The first `label_count` columns are names, the rest numbers."""

    title: str
    header: list[str]
    rows: list[list[str]]
    label_count: int = 1
    note: str = ""


def format_number(value: float | None, spec: str = ".3f") -> str:
    """Format `value` by `spec`, with no minus sign if it rounds to zero. None is a dash."""
    if value is None:
        return MISSING_VALUE
    rounds_to_zero = format(abs(value), spec) == format(0.0, spec)
    return NumericCell(format(0.0 if rounds_to_zero else value, spec), value)


def format_integer(value: float | None) -> str:
    """Format a count with thousands separators, rounding a mean count."""
    return format_number(value, ",.0f")


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a whole percentage that is 0% or 100% only at exactly 0 or 1."""
    if fraction is None:
        return MISSING_VALUE
    if 0 < fraction < 0.005:
        return NumericCell("under 1%", fraction)
    return NumericCell("over 99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}", fraction)


def format_transition(cells: Iterable[str]) -> str:
    """Join `cells` with arrows, as in `29% → 95%`. The result sorts by the last one."""
    cells = list(cells)
    text, last = " → ".join(cells), cells[-1]
    return NumericCell(text, last.value) if isinstance(last, NumericCell) else text


def format_series(items: Sequence[str], max_count: int = MAX_SERIES_LENGTH) -> str:
    """Join `items` as `a, b and c`, or as `a, b, c and 9 more` if there are over `max_count`."""
    if len(items) > max_count:
        return format_truncated_list(items, max_count - 1)
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def split_code_spans(text: str) -> list[tuple[str, bool]]:
    """Split `text` into (part, is_code) pairs; code is what stands between backticks."""
    return [(part, index % 2 == 1) for index, part in enumerate(re.split("`([^`]+)`(?!`)", text))]
