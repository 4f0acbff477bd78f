"""Read the input of `fix` as a COCO file, whatever its format."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from deltastats.api.measure import GroundTruth, create_run, get_input_paths
from deltastats.api.options import (
    READ_OPTION_NAMES,
    MeasureOptions,
)
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import CocoFlag
from deltastats.datasets.formats.coco.read import read_coco
from deltastats.datasets.json_file import convert_to_utf8
from deltastats.datasets.options import ReadOptions
from deltastats.datasets.sources import (
    BufferedFile,
    Source,
    encode_source_as_json,
    is_multi_file_source,
    read_source_bytes,
)
from deltastats.diagnostics.box_formats import LAYOUT_BY_CODE
from deltastats.diagnostics.boxes import IGNORED_ROTATION
from deltastats.diagnostics.finding import Finding
from deltastats.matching.run import Run
from deltastats.repair.changes import ChangeLog
from deltastats.repair.class_ids import collect_categories
from deltastats.repair.convert import convert_to_coco, reject_misread_boxes
from deltastats.repair.marker import FixSource, Marker, compute_checksum, split_marker
from deltastats.repair.options import RepairOptions
from deltastats.report.build import collect_data_findings
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.text import format_count


@dataclass
class CocoInput:
    """The annotations as a COCO file, whatever their original format."""

    content: bytes
    run: Run
    """The run that read `content`."""
    findings: list[Finding]
    source: FixSource
    row_locations: list[str] | None = None
    """The `file:line` of each annotation, if converted from label files."""


def get_single_source(
    ground_truth: GroundTruth, options: MeasureOptions
) -> tuple[Source, MeasureOptions]:
    """Return the source and its options. A Dataset lacks masks and other keys, so is read again."""
    sources: Any = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    dataset = sources[0] if sources and isinstance(sources[0], Dataset) else None
    if (source_count := len(sources) * (len(dataset.source_names) if dataset else 1)) != 1:
        raise InputError(f"fix takes one file or directory, got {source_count}; run it for each")
    if dataset is None:
        return sources[0], options
    if (path := dataset.source_infos[0].path) is None:
        raise InputError("this dataset was not read from a file; pass its source to fix")
    read_values = {name: getattr(dataset.options, name) for name in READ_OPTION_NAMES}
    return path, replace(options, **read_values | options.explicit_values)


def _read_into_memory(source: Source) -> tuple[Marker | None, Source]:
    """Read a single file, pipe or object once, and separate the marker of an earlier copy."""
    if is_multi_file_source(source):
        return None, source
    if isinstance(source, str | os.PathLike):
        with prefix_errors(source):
            path, content = Path(source), read_source_bytes(source)
    else:
        with prefix_errors("data"):
            path, content = Path("data"), encode_source_as_json(source)
    marker, content = split_marker(content)
    return marker, BufferedFile(path, content)


def include_found_images(options: MeasureOptions, dataset: Dataset) -> MeasureOptions:
    """Return `options` with the image directory of `dataset`, so that a copy is checked alike."""
    found_directory = dataset.source_infos[0].image_directory
    images = dataset.options.images or (Path(found_directory) if found_directory else None)
    return replace(options, images=images)


def read_copy(content: bytes, name: str, options: MeasureOptions) -> tuple[Dataset, MeasureOptions]:
    """Read a copy, which is a single split with x, y, w, h boxes and every image size stated."""
    dataset = read_coco(content, name, ReadOptions(images=options.images))
    cleared: dict[str, Any] = {name: None for name in READ_OPTION_NAMES if name != "images"}
    return dataset, replace(options, **cleared)


def _is_mixed_format(dataset: Dataset, findings: list[Finding]) -> bool:
    """Return True if the --box-format of a COCO file fits only a part of it.

    Raises:
        InputError: It contradicts most of the boxes, or they are normalized.
    """
    box_format, xywh = dataset.source_infos[0].box_format, dataset.annotations.xywh
    misread_count = sum(finding.count for finding in findings if finding.code in LAYOUT_BY_CODE)
    negative_count = int(np.count_nonzero((xywh[2:] < 0).any(axis=0)))
    if 2 * max(misread_count, negative_count) > xywh.shape[1]:
        raise InputError(
            f"{dataset.source_names[0]}: most boxes are not {box_format}; check --box-format"
        )
    if box_format.endswith("-norm"):
        reject_misread_boxes(dataset, findings)
    return misread_count > 0


def read_as_coco(
    source: Source, options: MeasureOptions, repair_options: RepairOptions, log: ChangeLog
) -> CocoInput:
    """Read `source`, test its box format, and convert it if it is not COCO."""
    is_path = isinstance(source, str | os.PathLike)
    marker, source = _read_into_memory(source)
    if marker and options.box_format not in (None, "xywh"):
        log.add_note("--box-format was not applied: fix wrote this file, as x, y, w, h.")
        options = replace(options, box_format=None)
    # Repairs match no boxes, so they need neither augmentation nor proposals.
    read_options = replace(options, augment=False, proposals=())
    run = create_run(source, read_options)
    dataset, findings = run.source_dataset, collect_data_findings(run)
    if len(dataset.source_names) > 1:
        raise InputError(f"{source}: has one file for each split; run fix for each --split")
    source_info = dataset.source_infos[0]
    content = source.content if isinstance(source, BufferedFile) else b""
    if (path := source_info.path) and (not is_path or path.is_fifo()):
        path = None  # An object or a pipe is identified by its content.
    fix_source = FixSource(
        name=dataset.source_names[0],
        location=path or compute_checksum([content]),
        split=source_info.split,
        annotation_count=len(dataset.annotations.ids),
        input_paths=get_input_paths(run, options),
        marker=marker,
    )
    is_coco = dataset.formats == ["coco"]
    if is_coco and source_info.box_format != "xywh" and _is_mixed_format(dataset, findings):
        misread = next(finding for finding in findings if finding.code in LAYOUT_BY_CODE)
        log.add_note(
            f"--box-format {options.box_format} was not applied, because the file also has "
            f"{misread.message}. Convert only the other images."
        )
        run = create_run(source, replace(read_options, box_format=None))
        findings = collect_data_findings(run)
    elif options.box_format not in (None, "xywh"):
        log.add_note(
            "The copy's boxes are x, y, w, h: read it without a box format, as an option or in "
            "pyproject.toml."
        )
    if is_coco:
        if not isinstance(source, BufferedFile):  # A directory with one COCO file for each split.
            content = read_source_bytes(source_info.label_paths[0])
        if source_info.flag_counts[CocoFlag("file", "encoding")]:
            log.add_note("The copy is plain UTF-8, the only encoding that pycocotools reads.")
        return CocoInput(convert_to_utf8(content), run, findings, fix_source)

    reject_misread_boxes(dataset, findings)
    for finding in findings:
        if finding.code == IGNORED_ROTATION.code:
            log.add_note(
                f"The copy has no angles, so {format_count(finding.count, 'rotated box')} will "
                f"train unrotated. {finding.fix}"
            )
    categories = collect_categories(dataset, source, log)
    content, locations = convert_to_coco(
        dataset, categories, run.recipe.loader, repair_options, log
    )
    read_options = include_found_images(read_options, dataset)
    run = create_run(*read_copy(content, fix_source.name, read_options))
    return CocoInput(content, run, collect_data_findings(run), fix_source, locations)
