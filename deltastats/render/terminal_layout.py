"""Lay out paragraphs, commands and tables as terminal lines. Text is never parsed as markup."""

import shlex
import shutil
from collections.abc import Iterable, Iterator
from functools import cache

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from deltastats.render.content.elements import Command, TextTable, Tone, VerdictView
from deltastats.utils.text import sanitize_text

_MAX_WIDTH = 80
"""Also applies in a wider terminal, because longer lines are hard to read."""
_MIN_WIDTH = 24
_COLUMN_GAP = 2
_MIN_LABEL_WIDTH = 8
_TONE_STYLES: dict[Tone, str] = {
    "good": "bold green",
    "neutral": "bold",
    "warning": "bold yellow",
    "error": "bold red",
}


def _get_line_width() -> int:
    """Return the width of the terminal, or the COLUMNS variable, within the limits above."""
    return min(max(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MIN_WIDTH), _MAX_WIDTH)


@cache
def _get_console() -> Console:
    return Console()


def _split_lines(text: str, width: int) -> list[str]:
    """Wrap `text` to `width` terminal cells; many scripts take two cells per character."""
    return [line.plain.rstrip() for line in Text(text).wrap(_get_console(), width)]


def wrap_text(text: str, indent: int = 0, hang: int = 0, style: str = "") -> list[Text]:
    """Sanitize and wrap `text`. Lines after the first are indented by `hang` more columns."""
    if not (text := sanitize_text(text, 10_000).strip()):
        return []
    width = _get_line_width() - indent
    first_line = _split_lines(text, width)[0]
    other_lines = _split_lines(text[len(first_line) :].lstrip(), width - hang)
    lines = [first_line, *(" " * hang + line for line in other_lines if line)]
    return [Text(" " * indent + line, style) for line in lines]


def wrap_paragraphs(paragraphs: Iterable[str], indent: int = 0, style: str = "") -> list[Text]:
    """Wrap each of `paragraphs` with a hanging indent."""
    return [line for text in paragraphs for line in wrap_text(text, indent, 2, style)]


def wrap_with_label(label: str, style: str, text: str) -> list[Text]:
    """Wrap `text` after `label`, and apply `style` to the label."""
    lines = wrap_text(f"{label} {text}", hang=2)
    lines[0].stylize(style, 0, len(label))
    return lines


def _group_arguments(command: Command) -> list[str]:
    """Quote the arguments, and join each option with its value if the pair is short."""
    groups: list[str] = []
    follows_option = False
    for argument in command:
        quoted, is_option = sanitize_text(shlex.quote(argument)), argument.startswith("--")
        is_value = follows_option and not is_option
        if is_value and cell_len(groups[-1] + quoted) < _get_line_width() / 2:
            groups[-1] += f" {quoted}"
        else:
            groups.append(quoted)
        follows_option = is_option
    return groups


def wrap_command(command: Command) -> list[Text]:
    """Wrap `command` between arguments, with backslashes, so that it can be pasted."""
    indent, hanging_indent, continuation = " " * 4, " " * 6, " \\"
    program, *groups = _group_arguments(command)
    lines = [indent + program]
    for number, group in enumerate(groups, start=1):
        width = _get_line_width() - (len(continuation) if number < len(groups) else 0)
        if cell_len(f"{lines[-1]} {group}") <= width:
            lines[-1] += f" {group}"
        else:
            lines[-1] += continuation
            lines.append(hanging_indent + group)
    return [Text(line, "cyan") for line in lines]


def render_verdicts(views: Iterable[VerdictView]) -> Iterator[Text]:
    """Yield each verdict, with its headline in the color of its tone, and its commands."""
    for verdict in views:
        lines = wrap_text(verdict.text, hang=2)
        lines[0].stylize(_TONE_STYLES[verdict.tone], 0, len(verdict.headline))
        yield from lines
        for command in verdict.commands:
            yield from wrap_command(command)


def _measure_columns(rows: list[list[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def _fits_line(column_widths: Iterable[int]) -> bool:
    return sum(width + _COLUMN_GAP for width in column_widths) - _COLUMN_GAP <= _get_line_width()


def fits_terminal(table: TextTable) -> bool:
    """Return True if `table` fits the line width with no cell truncated."""
    return _fits_line(_measure_columns([table.header, *table.rows]))


def _split_columns(rows: list[list[str]], label_count: int) -> Iterator[list[int]]:
    """Yield groups of column indices that fit once labels are truncated; each starts with 0.

    Rich would truncate the numbers of a table that is too wide, so it is split instead.
    """
    widths = _measure_columns(rows)
    widths[:label_count] = [min(width, _MIN_LABEL_WIDTH) for width in widths[:label_count]]
    indices = [0]
    for index in range(1, len(widths)):
        if len(indices) > 1 and not _fits_line(widths[i] for i in [*indices, index]):
            yield indices
            indices = [0]
        indices.append(index)
    yield indices


def render_table(table: TextTable, max_rows: int | None = None) -> Iterator[Text]:
    """Yield the title, rows and note of `table`. Labels may be truncated, numbers never are."""
    rows = [table.header, *table.rows[:max_rows]]
    console = _get_console()
    yield from wrap_text(table.title, hang=2, style="bold")
    for indices in _split_columns(rows, table.label_count):
        grid = Table.grid(padding=(0, _COLUMN_GAP))
        for index in indices:
            is_label = index < table.label_count
            # Rich narrows only the columns that may wrap; their cells are truncated instead.
            grid.add_column(justify="left" if is_label else "right", no_wrap=not is_label)
        for row in rows:
            grid.add_row(*(Text(row[index], no_wrap=True) for index in indices))
        lines = console.render_lines(grid, console.options.update_width(_get_line_width()))
        for number, segments in enumerate(lines):
            yield Text("".join(s.text for s in segments).rstrip(), "" if number else "dim")
    if (omitted_count := len(table.rows) - len(rows[1:])) > 0:
        yield from wrap_text(
            f"and {omitted_count:,} more; --verbose and --html list all", style="dim"
        )
    yield from wrap_text(table.note, style="dim")
