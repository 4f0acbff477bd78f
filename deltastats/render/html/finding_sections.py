"""Build the cards of findings, and the sections on the boxes and images that they list."""

from collections.abc import Iterable, Iterator, Sequence

from deltastats.diagnostics.finding import Finding, Severity
from deltastats.matching.run import Run
from deltastats.render.content.context import describe_dropped_boxes
from deltastats.render.content.elements import Tone
from deltastats.render.content.findings import (
    build_box_table,
    build_image_table,
    format_advice,
    group_entries,
)
from deltastats.render.html.blocks import (
    Block,
    Card,
    Collapsible,
    CropGrid,
    PageSection,
    Paragraph,
    TableBlock,
    define_terms,
    define_terms_in,
)
from deltastats.render.html.crops import extract_crops
from deltastats.report.descriptions import format_finding_title, list_box_examples
from deltastats.report.schema import BaseReport
from deltastats.utils.text import format_count, sanitize_text

_SEVERITY_TONES: dict[Severity, Tone] = {"error": "error", "warning": "warning", "info": "neutral"}
_CROPS_CAPTION = (
    "The worst of the {} listed below, errors first. The solid yellow outline is the box, and "
    "the dashed blue one its best anchor. A circle marks a box too small to see, and gray is "
    "outside the image."
)


def build_finding_card(finding: Finding, report: BaseReport) -> Card:
    """Only an info finding has examples, because the page has tables for the others."""
    label = f"{finding.severity} {sanitize_text(finding.code, 80)}"
    children = [
        Paragraph(format_finding_title(finding, report), bold_prefix=label),
        Paragraph(format_advice(finding), has_code_spans=True),
    ]
    if finding.severity == "info":
        children += [Paragraph(line, is_muted=True) for line in list_box_examples(finding)]
    return Card(_SEVERITY_TONES[finding.severity], children)


def build_dropped_box_paragraphs(report: BaseReport) -> list[Block]:
    """Return one line per rule. A long list of classes is collapsed."""
    lines = zip(
        describe_dropped_boxes(report),
        describe_dropped_boxes(report, all_classes=True),
        strict=True,
    )
    return [
        Paragraph(full)
        if brief == full
        else Collapsible(full.partition("): ")[0] + ")", [Paragraph(full)])
        for brief, full in lines
    ]


def build_findings_section(report: BaseReport) -> PageSection:
    blocks: list[Block] = [
        build_finding_card(finding, report)
        for finding in report.findings
        if finding.severity != "info"
    ]
    if not blocks:
        blocks.append(Paragraph("No errors and no warnings."))
    blocks += build_dropped_box_paragraphs(report)
    if info_findings := [finding for finding in report.findings if finding.severity == "info"]:
        codes = ", ".join(dict.fromkeys(finding.code for finding in info_findings))
        cards = [build_finding_card(finding, report) for finding in info_findings]
        blocks.append(Collapsible(f"For information: {codes}", cards))
    blocks.append(define_terms_in(f"{f.message} {format_advice(f)}" for f in report.findings))
    return PageSection("Findings", blocks)


def _build_crop_blocks(findings: Sequence[Finding], run: Run | None, noun: str) -> Iterator[Block]:
    if not any(finding.boxes for finding in findings):
        return
    if not (run and (image_directory := run.dataset.options.images)):
        yield Paragraph("With --images DIR, this page shows crops of the worst.", is_muted=True)
        return
    crops, skipped_count = extract_crops(findings, run, image_directory)
    if crops:
        yield Paragraph(_CROPS_CAPTION.format(noun), is_muted=True)
        yield from (CropGrid(crops), define_terms("anchor", "best IoU"))
    if skipped_count:
        yield Paragraph(
            f"No crop of {format_count(skipped_count, 'box')}: the image is missing, unreadable, "
            "or a link to outside the image directory.",
            is_muted=True,
        )


def build_entry_sections(
    findings: Iterable[Finding],
    run: Run | None,
    new_findings: Sequence[Finding] | None = None,
    title_suffix: str = "",
) -> Iterator[PageSection]:
    """Yield the sections on the boxes and on the images that errors and warnings list.

    Args:
        findings: The findings of one report.
        run: The run of that report, if any. With an image directory, the boxes get crops.
        new_findings: The findings restricted to their new entries; None without a baseline.
        title_suffix: Text to append to the titles, such as ` in val`.
    """
    findings = [finding for finding in findings if finding.severity != "info"]
    groups = group_entries(findings, new_findings)
    if table := build_box_table(groups, run.dataset if run else None):
        if new_findings is None:
            crops = _build_crop_blocks(findings, run, "boxes")
        else:
            cropped = [finding for finding in new_findings if finding.severity != "info"]
            crops = _build_crop_blocks(cropped, run, "new boxes")
        yield PageSection(table.title + title_suffix, [*crops, TableBlock(table)])
    if table := build_image_table(groups, run):
        yield PageSection(table.title + title_suffix, [TableBlock(table)])
