"""Build the sections that several pages share. A section with no blocks is not rendered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from deltastats.recipe.toml_io import format_recipe
from deltastats.render import plot_panels
from deltastats.render.content import changes, stages, weights
from deltastats.render.content import comparison as comparison_content
from deltastats.render.content.elements import TextTable
from deltastats.render.content.glossary import SIZES_TERM
from deltastats.render.html.blocks import (
    Block,
    ChartGrid,
    Collapsible,
    Legend,
    LineList,
    PageSection,
    Paragraph,
    Preformatted,
    Responsive,
    Subheading,
    TableBlock,
    build_titled_tables,
    define_terms,
    define_terms_in,
)
from deltastats.render.html.charts import TwoPanelRenderer, render_coverage_charts
from deltastats.report.compare import BaseComparison
from deltastats.report.descriptions import (
    format_stage_label,
)
from deltastats.report.schema import BaseReport
from deltastats.stats.pairing.change_records import Pairing
from deltastats.stats.results import GroupBy
from deltastats.utils.text import sanitize_text

_LEADING_COLUMNS = ("unmatched", "forced", "boxes")
_DENSITY_CAPTION = (
    "The more a color differs from the background, the more targets there are, on a log scale. "
    "Ground truth that is appended to the proposals is not drawn."
)


def _build_anchor_blocks(report: BaseReport) -> Iterator[Block]:
    for stage in report.stages:
        if stage.anchor_fit:
            if stage.coverage:
                yield Paragraph(stages.describe_coverage(report, stage, stage.coverage))
            yield define_terms("anchor", "anchor recall", "forced", "unmatched", "best IoU")
            yield ChartGrid(render_coverage_charts(report, stage))


def build_weights_section(report: BaseReport, preceding_texts: Sequence[str] = ()) -> PageSection:
    """The section also defines the terms in `preceding_texts`, to keep the header short."""
    table = weights.build_overview_table(report)
    terms = define_terms_in(
        [*preceding_texts, *table.header, *map(format_stage_label, report.stages)]
    )
    narrow_blocks = build_titled_tables(
        weights.build_narrow_stage_tables(report), is_interactive=False
    )
    tables = Responsive(
        wide=[TableBlock(replace(table, note=""), is_interactive=False)], narrow=narrow_blocks
    )
    return PageSection("Weights", [tables, Paragraph(table.note, is_muted=True), terms])


def _build_histogram_blocks(report: BaseReport) -> Iterator[Block]:
    texts = ["positives, by threshold, forced, σ, RMS"]
    for stage in report.stages:
        texts.append(stage.verdict.text)
        if stage.source != "estimated" and stage.histograms and stage.histograms.appended:
            texts.append("GT at 0")
        if stage.anchor_fit:
            texts.append("anchor recall, unmatched, best IoU")
    yield from (Legend(plot_panels.list_legend_entries(report.stages)), define_terms_in(texts))
    renderer = TwoPanelRenderer()
    for stage in report.stages:
        table = weights.build_stage_table(report, stage)
        draw = partial(plot_panels.draw_histogram, stage=stage, key=weights.get_weights_key(report))
        yield Subheading(table.title)
        yield renderer.render_all_coordinates(draw, format_stage_label(stage))
        yield TableBlock(table, is_interactive=False)
        yield LineList(list(stages.describe_stage(report, stage)))
        for outliers in stages.build_outlier_tables(stage):
            yield Collapsible(outliers.title, [TableBlock(outliers)])
    if len(report.stages) > 1:
        draw = partial(plot_panels.draw_stage_overlay, stages=report.stages)
        yield from (Subheading("All stages"), renderer.render_all_coordinates(draw, "All stages"))


def _build_density_blocks(report: BaseReport) -> Iterator[Block]:
    renderer = TwoPanelRenderer(show_y_axis=True)
    charts = [
        renderer.render(partial(plot_panels.draw_density, stage=s), (0, 2), format_stage_label(s))
        for s in report.stages
    ]
    yield from (Paragraph(_DENSITY_CAPTION, is_muted=True), ChartGrid(charts, show_captions=True))


def _move_coverage_first(table: TextTable) -> TextTable:
    """Move the columns that rank the rows next to the names, so that a phone shows them."""
    indices = [table.header.index(name) for name in _LEADING_COLUMNS if name in table.header]
    indices = list(dict.fromkeys([0, *indices, *range(len(table.header))]))
    header, *rows = ([row[index] for index in indices] for row in (table.header, *table.rows))
    return replace(table, header=header, rows=rows)


def build_measurement_sections(report: BaseReport) -> Iterator[PageSection]:
    """Yield the sections on everything in `report` except its findings and weights."""
    yield PageSection("Histograms", list(_build_histogram_blocks(report)))
    yield PageSection("Anchors", list(_build_anchor_blocks(report)))
    yield PageSection("Densities", list(_build_density_blocks(report)))
    for by in get_args(GroupBy):
        if tables := list(map(_move_coverage_first, stages.build_group_tables(report, by))):
            terms = define_terms_in([*tables[0].header, *([SIZES_TERM] if by == "size" else [])])
            yield PageSection(f"By {by}", [terms, *build_titled_tables(tables)])
    if report.recipe:
        text = format_recipe(report.recipe)
        summary = f"Every setting of {sanitize_text(report.recipe.name, 200)}"
        children = [Preformatted(text), define_terms_in([text])]
        yield PageSection("Recipe", [Collapsible(summary, children)])


def build_drift_sections(comparison: BaseComparison, *notes: str) -> Iterator[PageSection]:
    """Yield the section on the drift tests, with `notes`, and that on one-sided classes."""
    lines = [f"Tested: {', '.join(comparison.tested)}"] if comparison.tested else []
    lines += comparison_content.describe_untested(comparison)
    if comparison.rare_classes:
        lines.append(f"Too rare for a per-class test: {', '.join(comparison.rare_classes)}")
    texts = ["drift", *comparison.tested, *comparison.untested]
    if any(shift.group for shift in (*comparison.drift, *comparison.movers)):
        texts.append(SIZES_TERM)
    terms = define_terms_in(texts)
    tables = build_titled_tables(comparison_content.build_drift_tables(comparison))
    yield PageSection("Drift", [terms, LineList([*notes, *lines]), *tables])
    if (one_sided := comparison_content.build_one_sided_table(comparison)).rows:
        yield PageSection(one_sided.title, [TableBlock(one_sided)])


def build_changes_section(pairing: Pairing | None) -> PageSection:
    blocks: list[Block] = []
    if pairing:
        blocks.append(LineList(list(changes.describe_box_changes(pairing))))
    if pairing and pairing.changed:
        blocks.append(define_terms("by threshold", "forced", "unmatched"))
        blocks += build_titled_tables(
            [changes.build_class_changes_table(pairing), changes.build_box_changes_table(pairing)]
        )
    return PageSection("Changes", blocks)
