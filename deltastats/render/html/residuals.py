"""Render a residuals report as a self-contained HTML page."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from deltastats._version import __version__
from deltastats.datasets.dataset import Dataset
from deltastats.render.content import residuals as content
from deltastats.render.content.elements import TextTable
from deltastats.render.content.glossary import SIZES_TERM
from deltastats.render.html import blocks, render_page
from deltastats.render.html.blocks import Block, Crop, PageSection, Paragraph, TableBlock
from deltastats.render.html.charts import TwoPanelRenderer
from deltastats.render.html.crops import MAX_CROPS, build_crop, load_image
from deltastats.render.plot_panels import RESIDUAL_LEGEND, draw_residual_histogram
from deltastats.report.residuals import BaseResiduals
from deltastats.stats.residuals.boxes import convert_to_corners
from deltastats.stats.residuals.results import ListedDetection, SuspectLabel
from deltastats.utils.text import format_count, sanitize_id, sanitize_text

_CROPS_CAPTION = "The label is the solid yellow outline, and the detection the dashed blue one."
_DEFINITIONS = {
    "dx, dy": "the label's center minus the detection's, in the detection's widths and heights",
    "dw, dh": "the logarithm of the label's width or height over the detection's",
    "px": "the same differences in original pixels",
    "outlier score": "the distance of a residual from its class's median, in standard deviations "
    "that are fitted to class, box size and confidence",
}


def _get_image_directory(dataset: Dataset) -> Path | None:
    found_directory = dataset.source_infos[0].image_directory
    return dataset.options.images or (Path(found_directory) if found_directory else None)


def _build_entry_crop(entry: SuspectLabel | ListedDetection, directory: Path) -> Crop | None:
    label, detection = (
        (entry, entry.detection) if isinstance(entry, SuspectLabel) else (None, entry)
    )
    # Detectors run on images as they are displayed.
    if not (image := load_image(directory, detection.file_name or "", apply_exif=True)):
        return None
    title, detail = sanitize_text(detection.category, 80), f"confidence {detection.score:.2f}"
    if label and label.outlier_score is None:
        title = f"{sanitize_text(label.category, 80)}, detected as {title}"
    elif label:
        title += f", score {label.outlier_score:.1f}"
    return build_crop(
        image,
        label.bbox if label else None,
        convert_to_corners(np.array(detection.bbox)),
        title=title,
        severity="warning",
        detail=f"IoU {label.iou:.2f}, {detail}" if label else detail,
        image_name=content.format_detection_image(detection),
        annotation_id=sanitize_id(label.annotation_id, 80) if label else "",
    )


def _build_review_blocks(
    table: TextTable, entries: Iterable[SuspectLabel | ListedDetection], directory: Path | None
) -> Iterator[Block]:
    if not table.rows:
        return
    if not directory:
        yield TableBlock(table)
        yield Paragraph("With --images DIR, this page shows crops of the first.", is_muted=True)
        return
    attempts = [_build_entry_crop(entry, directory) for entry in islice(entries, MAX_CROPS)]
    if crops := list(filter(None, attempts)):
        yield from (Paragraph(_CROPS_CAPTION, is_muted=True), blocks.CropGrid(crops))
    if skipped_count := len(attempts) - len(crops):
        yield Paragraph(
            f"No crop of {format_count(skipped_count, 'box')}: the image is not readable in the "
            "image directory.",
            is_muted=True,
        )
    yield TableBlock(table)


def _build_sections(result: BaseResiduals, directory: Path | None) -> Iterator[PageSection]:
    draw = partial(draw_residual_histogram, histograms=result.histograms, moments=result)
    yield PageSection(
        "Bias and spread",
        [
            blocks.Legend(RESIDUAL_LEGEND),
            TwoPanelRenderer().render_all_coordinates(draw, "Residuals"),
            TableBlock(content.build_moments_table(result), is_interactive=False),
            blocks.DefinitionList(_DEFINITIONS),
            *blocks.build_titled_tables(
                content.build_group_table(result, by) for by in result.groups
            ),
            blocks.define_terms(SIZES_TERM),
        ],
    )
    for table, entries in (
        (content.build_suspect_table(result), result.suspects),
        (content.build_mismatch_table(result), result.class_mismatches),
        (content.build_unlabelled_table(result), result.unlabelled),
    ):
        yield PageSection(table.title, list(_build_review_blocks(table, entries, directory)))


def render_residuals_page(result: BaseResiduals, dataset: Dataset) -> str:
    """Return the page of `result`. It has crops if the images of `dataset` can be found."""
    page = blocks.Page(
        title=f"residuals of {content.describe_sources(result)}",
        heading_lines=[content.describe_sources(result)],
        verdict_cards=blocks.build_verdict_cards(content.build_residual_verdicts(result)),
        header_blocks=[blocks.LineList(content.describe_residual_context(result), is_muted=True)],
        sections=list(_build_sections(result, _get_image_directory(dataset))),
        footer=f"deltastats {__version__}",
    )
    return render_page(page)
