"""Render reports, comparisons, checks and tuning results as self-contained HTML pages."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from msgspec import UNSET, UnsetType

from deltastats.diagnostics.finding import Finding
from deltastats.matching.run import Run
from deltastats.recipe.toml_io import format_recipe
from deltastats.render.content import check, context
from deltastats.render.content import comparison as comparison_content
from deltastats.render.content import tuning as tuning_content
from deltastats.render.content.elements import NumericCell, Tone, split_code_spans
from deltastats.render.content.findings import build_box_table, build_image_table, group_entries
from deltastats.render.content.glossary import SIZES_TERM
from deltastats.render.content.verdicts import build_report_verdicts
from deltastats.render.html import finding_sections, sections
from deltastats.render.html.blocks import (
    Block,
    Card,
    ChartGrid,
    Collapsible,
    LineList,
    Page,
    PageSection,
    Paragraph,
    Preformatted,
    Subheading,
    TableBlock,
    build_command_blocks,
    build_titled_tables,
    build_verdict_cards,
    define_terms,
    remove_repeated_definitions,
)
from deltastats.render.html.charts import TwoPanelRenderer, render_tuning_charts
from deltastats.render.plot_panels import draw_pair_overlay
from deltastats.report.check import BaseCheckResult
from deltastats.report.check_schema import CaseStatus
from deltastats.report.compare import BaseComparison
from deltastats.report.descriptions import JSON_REPORT_SUFFIX
from deltastats.report.schema import BaseReport
from deltastats.tuning.result import BaseTuning
from deltastats.utils.output_kinds import HTML_MARKER
from deltastats.utils.text import format_count, sanitize_text

_STATUS_TONES: dict[CaseStatus, Tone] = {
    "fail": "error",
    "warn": "warning",
    "known": "warning",
    "mended": "good",
    "note": "neutral",
    "pass": "good",
    "skip": "neutral",
}


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "sanitize": lambda text: sanitize_text(text, 100_000),
        "format_count": format_count,
        "split_code_spans": split_code_spans,
    }
    environment.tests["numeric"] = lambda cell: isinstance(cell, NumericCell)
    return environment.get_template("page.html", globals={"generator_marker": Markup(HTML_MARKER)})


def render_page(page: Page) -> str:
    """Return `page` as HTML with its style sheet, script and images inlined."""
    return _load_template().render(
        page=replace(page, sections=remove_repeated_definitions(page.sections))
    )


def _format_footer(report: BaseReport) -> str:
    return f"deltastats {sanitize_text(report.deltastats_version, 40)}"


def render_report_page(report: BaseReport, run: Run | None = None) -> str:
    """Return the page of `report`. It has crops if `run`, its run, has an image directory."""
    verdicts = build_report_verdicts(report)
    page = Page(
        title=context.format_source(report),
        heading_lines=[context.describe_source(report)],
        verdict_cards=build_verdict_cards(verdicts),
        header_blocks=[LineList(context.describe_run_settings(report), is_muted=True)],
        sections=[
            sections.build_weights_section(report, [verdict.text for verdict in verdicts]),
            finding_sections.build_findings_section(report),
            *finding_sections.build_entry_sections(report.findings, run),
            *sections.build_measurement_sections(report),
        ],
        footer=_format_footer(report),
    )
    return render_page(page)


def _build_error_sections(comparison: BaseComparison) -> Iterator[PageSection]:
    sides = comparison_content.label_sides(comparison)
    aligned = comparison.datasets
    datasets = [aligned.before.dataset, aligned.after.dataset] if aligned else [None, None]
    for (label, report), dataset in zip(sides, datasets, strict=True):
        errors = [finding for finding in report.findings if finding.severity == "error"]
        blocks: list[Block] = [finding_sections.build_finding_card(e, report) for e in errors]
        blocks = blocks or [Paragraph("None.")]
        blocks += finding_sections.build_dropped_box_paragraphs(report)
        groups = group_entries(errors)
        tables = build_box_table(groups, dataset), build_image_table(groups, None)
        blocks += build_titled_tables(filter(None, tables))
        yield PageSection(f"Errors in {label}", blocks)


def _build_stage_pair_blocks(comparison: BaseComparison) -> Iterator[Block]:
    yield define_terms("positives", "deltas", "σ", "1/σ", "anchor recall", "estimated")
    renderer, tables = TwoPanelRenderer(), comparison_content.build_pair_tables(comparison)
    for pair, table in zip(comparison.pairs, tables, strict=True):
        yield Subheading(table.title)
        yield renderer.render_all_coordinates(partial(draw_pair_overlay, pair=pair), pair[0].name)
        yield TableBlock(table, is_interactive=False)


def render_comparison_page(comparison: BaseComparison) -> str:
    """Return the page with the difference, histograms, errors, drift and changes of the sides."""
    settings = comparison_content.describe_comparison_settings(comparison)
    page = Page(
        title=sanitize_text(" and ".join(comparison.names), 400),
        heading_lines=comparison_content.describe_sides(comparison),
        verdict_cards=build_verdict_cards(comparison_content.build_comparison_verdicts(comparison)),
        header_blocks=[LineList(settings, is_muted=True)],
        sections=[
            PageSection("Histograms", list(_build_stage_pair_blocks(comparison))),
            *_build_error_sections(comparison),
            *sections.build_drift_sections(comparison),
            sections.build_changes_section(comparison.pairing),
        ],
    )
    return render_page(page)


def _build_case_card(case: check.CaseView) -> Card:
    children = [
        Paragraph(case.reason, bold_prefix=f"{case.label} {case.name}:"),
        # The page's own tables list the annotations and images beyond the examples.
        *(Paragraph(line.removesuffix(JSON_REPORT_SUFFIX), is_muted=True) for line in case.details),
        *build_command_blocks(case.commands),
    ]
    return Card(_STATUS_TONES[case.status], children)


def _list_new_findings(result: BaseCheckResult, split: str | UnsetType) -> list[Finding] | None:
    """Return the findings of `split`, restricted to their new entries; None without a baseline."""
    if not result.comparison:
        return None
    counts = (case.faults for case in result.cases if case.split == split)
    return [count.finding for count in counts if count and count.finding]


def _build_check_sections(result: BaseCheckResult) -> Iterator[PageSection]:
    report, comparison = result.report, result.comparison
    cards = map(_build_case_card, check.build_case_views(result))
    yield PageSection("Results", [*cards, *finding_sections.build_dropped_box_paragraphs(report)])
    new_findings = _list_new_findings(result, UNSET)
    yield from finding_sections.build_entry_sections(report.findings, result.run, new_findings)
    for name, split in result.splits.items():
        yield from finding_sections.build_entry_sections(
            split.report.findings,
            split.run,
            _list_new_findings(result, name),
            f" in {sanitize_text(name, 200)}",
        )
    if comparison:
        yield sections.build_changes_section(comparison.pairing)
        yield from sections.build_drift_sections(comparison, "A is the baseline, and B is checked.")
    yield sections.build_weights_section(report)
    yield from sections.build_measurement_sections(report)


def render_check_page(result: BaseCheckResult) -> str:
    """Return the page with the cases of `result`, followed by the measurements of its report."""
    page = Page(
        title=f"{result.headline}; {context.format_source(result.report)}",
        heading_lines=[result.headline],
        tone="good" if result.passed else "error",
        verdict_cards=build_verdict_cards(check.build_check_verdicts(result)),
        header_blocks=[LineList(check.describe_check_context(result), is_muted=True)],
        sections=list(_build_check_sections(result)),
        footer=_format_footer(result.report),
    )
    return render_page(page)


def _build_tuning_sections(tuning: BaseTuning, snippet: str | None) -> Iterator[PageSection]:
    blocks: list[Block] = [LineList(list(tuning_content.describe_decisions(tuning)))]
    if tuning.action == "change":
        blocks.append(TableBlock(tuning_content.build_settings_table(tuning), is_interactive=False))
    yield PageSection("What to change", blocks)
    if snippet:
        yield PageSection("Config", [Preformatted(snippet)])

    coverage = tuning_content.build_coverage_table(tuning)
    suffix = ", before → after" if tuning_content.changes_matching(tuning) else ""
    blocks = [
        Paragraph(f"{coverage.title}{suffix}."),
        TableBlock(coverage, is_interactive=False),
        define_terms("anchor", "IoU", "anchor recall", "forced", "unmatched", SIZES_TERM),
        ChartGrid(render_tuning_charts(tuning), show_captions=True),
    ]
    yield PageSection("Coverage", blocks)
    yield PageSection("Classes", [TableBlock(tuning_content.build_class_table(tuning))])
    deltas = TableBlock(tuning_content.build_delta_table(tuning), is_interactive=False)
    yield PageSection("Deltas", [deltas, define_terms("deltas", "σ", "1/σ")])
    if tuning.ways:
        variants = tuning_content.build_variant_table(tuning)
        text = f"{variants.title}. Pixels and anchors are per image, relative to before tuning."
        blocks = [Paragraph(text), TableBlock(variants, is_interactive=False)]
        yield PageSection("Higher-cost options", blocks)
    recipe = Preformatted(format_recipe(tuning.recipe))
    yield PageSection("Recipe", [Collapsible("For --config, or for deltastats export", [recipe])])


def render_tuning_page(tuning: BaseTuning, snippet: str | None = None) -> str:
    """Return the page with the changed settings, their config `snippet`, and the coverage."""
    report = tuning_content.build_input_report(tuning)
    page = Page(
        title=f"tuning for {context.format_source(report)}",
        heading_lines=[context.describe_source(report)],
        verdict_cards=build_verdict_cards(tuning_content.build_tuning_verdicts(tuning)),
        header_blocks=[LineList(context.describe_run_settings(report), is_muted=True)],
        sections=list(_build_tuning_sections(tuning, snippet)),
    )
    return render_page(page)
