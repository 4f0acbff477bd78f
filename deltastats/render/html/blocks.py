"""The view objects of a page. The templates read nothing else.

`blocks.html` renders each block with the macro that its `macro` attribute names.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from deltastats.render.content.elements import Command, TextTable, Tone, VerdictView
from deltastats.render.content.glossary import DEFINITIONS, find_terms
from deltastats.render.plot_panels import LegendEntry
from deltastats.utils.text import sanitize_text


class Block:
    macro: ClassVar[str]


@dataclass(frozen=True)
class Paragraph(Block):
    macro = "paragraph"
    text: str
    is_muted: bool = False
    bold_prefix: str = ""
    has_code_spans: bool = False
    """If True, text between backticks is shown as code."""


@dataclass(frozen=True)
class Subheading(Block):
    macro = "subheading"
    text: str


@dataclass(frozen=True)
class Preformatted(Block):
    """A command, snippet or recipe, with a Copy button."""

    macro = "preformatted"
    text: str


@dataclass(frozen=True)
class LineList(Block):
    macro = "line_list"
    lines: Sequence[str]
    is_muted: bool = False
    """If True, the list also has no bullets."""


@dataclass(frozen=True)
class Card(Block):
    macro = "card"
    tone: Tone
    children: Sequence[Block]


@dataclass(frozen=True)
class Collapsible(Block):
    macro = "collapsible"
    summary: str
    children: Sequence[Block]


@dataclass(frozen=True)
class Responsive(Block):
    """The same content in two layouts. A phone shows `narrow`, and anything else `wide`."""

    macro = "responsive"
    wide: Sequence[Block]
    narrow: Sequence[Block]


@dataclass(frozen=True)
class DefinitionList(Block):
    macro = "definition_list"
    definitions: dict[str, str]


@dataclass(frozen=True)
class TableBlock(Block):
    macro = "table"
    table: TextTable
    is_interactive: bool = True
    """If True, the table has a filter, a row count, a Copy button and sortable columns."""


@dataclass(frozen=True)
class Chart:
    label: str
    url: str


@dataclass(frozen=True)
class ChartGrid(Block):
    macro = "chart_grid"
    charts: Sequence[Chart]
    show_captions: bool = False


@dataclass(frozen=True)
class Legend(Block):
    macro = "legend"
    entries: Sequence[LegendEntry]


@dataclass(frozen=True)
class Crop:
    """A square part of an image. The outlines are (x, y, width, height) in crop pixels."""

    url: str
    side_length: int
    outline: list[float] | None
    """The annotation; None for a detection without one."""
    reference_outline: list[float] | None
    """The best anchor or the detection; None if the annotation has neither."""
    needs_marker: bool
    """True if the box is too small to see, so that a circle is drawn around it."""
    title: str
    severity: str
    detail: str
    image_name: str
    annotation_id: str
    """Empty if there is no annotation."""
    note: str = ""
    """Set if the box is too far from the image to be drawn at its position."""


@dataclass(frozen=True)
class CropGrid(Block):
    macro = "crop_grid"
    crops: Sequence[Crop]


@dataclass(frozen=True)
class PageSection:
    """A part of a page with an entry in its table of contents."""

    title: str
    blocks: Sequence[Block]

    @property
    def element_id(self) -> str:
        return "-".join(re.findall("[a-z0-9]+", self.title.lower()))


@dataclass(frozen=True)
class Page:
    title: str
    heading_lines: Sequence[str]
    verdict_cards: Sequence[Card]
    header_blocks: Sequence[Block]
    sections: Sequence[PageSection]
    tone: Tone = "neutral"
    footer: str = ""


def build_command_blocks(commands: Sequence[Command]) -> list[Block]:
    """The paths in `commands` are relative to the directory of the first positional argument."""
    if not commands:
        return []
    _, _, source, *_ = commands[0]
    return [
        *(Preformatted(sanitize_text(shlex.join(command))) for command in commands),
        Paragraph(f"Run in the directory that contains {source}.", is_muted=True),
    ]


def build_verdict_cards(verdicts: Iterable[VerdictView]) -> list[Card]:
    return [
        Card(verdict.tone, [Paragraph(verdict.text), *build_command_blocks(verdict.commands)])
        for verdict in verdicts
    ]


def define_terms(*terms: str) -> DefinitionList:
    """Return the definitions of `terms`, which must be keys of the glossary."""
    return DefinitionList({term: DEFINITIONS[term] for term in terms})


def define_terms_in(texts: Iterable[str]) -> DefinitionList:
    """Return the definitions of the glossary terms that occur in `texts`."""
    return define_terms(*find_terms(texts))


def remove_repeated_definitions(sections: Iterable[PageSection]) -> list[PageSection]:
    """Return `sections` with only the first definition of each term."""
    defined_terms: set[str] = set()

    def filter_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if isinstance(block, Collapsible):
                yield replace(block, children=list(filter_blocks(block.children)))
            elif not isinstance(block, DefinitionList):
                yield block
            elif new := {k: v for k, v in block.definitions.items() if k not in defined_terms}:
                defined_terms.update(new)
                yield DefinitionList(new)

    return [replace(section, blocks=list(filter_blocks(section.blocks))) for section in sections]


def build_titled_tables(tables: Iterable[TextTable], is_interactive: bool = True) -> list[Block]:
    return [
        block
        for table in tables
        for block in (Subheading(table.title), TableBlock(table, is_interactive))
    ]
