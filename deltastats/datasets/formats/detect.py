"""Detect the format of a source that consists of several files, and call its reader."""

from dataclasses import replace
from pathlib import Path

from deltastats.datasets.builder import RawDataset
from deltastats.datasets.formats.file_index import (
    FileIndex,
    FileListing,
    find_child,
    get_directory,
    list_files,
    make_absolute,
    make_relative_names,
)
from deltastats.datasets.formats.layout import Layout
from deltastats.datasets.formats.roboflow import SplitFileLayout, find_split_file_layout
from deltastats.datasets.formats.splits import SplitFiles, reject_split_option
from deltastats.datasets.formats.unsupported import describe_unsupported_file
from deltastats.datasets.formats.voc.labels import read_voc
from deltastats.datasets.formats.voc.layout import find_voc_layout, select_voc_files
from deltastats.datasets.formats.yolo.config import YoloConfig, find_data_yaml, read_config
from deltastats.datasets.formats.yolo.file_roles import classify_text_files, find_label_directory
from deltastats.datasets.formats.yolo.labels import read_yolo
from deltastats.datasets.formats.yolo.layout import find_config_layout, find_directory_layout
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.text import format_truncated_list, sanitize_text

_PROBE_COUNT = 3
"""How many files of each suffix are tested for an unsupported format."""


def _read_yolo_config(
    config: YoloConfig, options: ReadOptions, file_index: FileIndex
) -> RawDataset:
    return read_yolo(find_config_layout(config, options, file_index), config, options)


def _build_no_labels_error(directory: Path, listing: FileListing) -> InputError:
    for suffix in ("json", "xml", "txt"):
        for path in listing.by_suffix[suffix][:_PROBE_COUNT]:
            if message := describe_unsupported_file(Path(path)):
                return InputError(
                    f"{sanitize_text(make_relative_names([path], directory)[0])} {message}"
                )
    paths = [
        path for suffix in ("json", "jsonl", "csv", "yaml") for path in listing.by_suffix[suffix]
    ]
    if not paths:
        return InputError(
            "is a directory with no VOC XML or YOLO text files; pass the label directory, a "
            "data.yaml, or a COCO or CSV file"
        )
    names = format_truncated_list(make_relative_names(paths, directory))
    return InputError(f"is a directory with no VOC or YOLO labels; pass one of its files: {names}")


def _read_directory(directory: Path, options: ReadOptions) -> RawDataset | SplitFileLayout:
    file_index = FileIndex()
    listing = file_index.list_files(directory, find_label_directory(directory))
    voc_paths = [] if options.label_format == "yolo" else select_voc_files(listing.by_suffix["xml"])

    # A data.yaml names its files, so only VOC files in the standard directory compete with it.
    annotations = find_child(directory, "annotations")
    has_annotations = annotations and any(
        Path(path).is_relative_to(annotations) for path in set(map(get_directory, voc_paths))
    )
    if (
        options.label_format != "voc"
        and not has_annotations
        and (path := find_data_yaml(directory))
    ):
        with prefix_errors(path.name):
            if (config := read_config(path)).splits:
                return _read_yolo_config(config, options, file_index)

    yolo_paths: list[str] = []
    if options.label_format != "voc":
        yolo_paths, list_paths = classify_text_files(listing, file_index)
    if voc_paths and yolo_paths:
        voc_example, yolo_example = map(
            sanitize_text, make_relative_names([voc_paths[0], yolo_paths[0]], directory)
        )
        raise InputError(
            f"contains both VOC labels ({voc_example}) and YOLO labels ({yolo_example}); pass "
            "--label-format voc or --label-format yolo"
        )
    if voc_paths:
        return read_voc(find_voc_layout(directory, voc_paths, options, file_index), options)
    if yolo_paths:
        layout, config = find_directory_layout(
            directory, yolo_paths, list_paths, options, file_index
        )
        return read_yolo(layout, config, options)
    if options.label_format:
        raise InputError(f"has no labels of --label-format {options.label_format}")
    if split_files := find_split_file_layout(directory, listing, options.split, file_index):
        return split_files
    raise _build_no_labels_error(directory, listing)


def read_multi_file_source(path: Path, options: ReadOptions) -> RawDataset | SplitFileLayout:
    """Read a directory, a data.yaml, a Darknet .data file, one XML file or a VOC split list.

    Returns:
        The labels; or, for a directory that has one COCO or table file for each split, the files
        that the caller must read.
    """
    path.stat()  # Raises for a missing source.
    path, suffix = make_absolute(path), path.suffix.lower()
    if path.is_dir():
        return _read_directory(path, options)
    if suffix == ".xml":
        reject_split_option(options.split)
        images = list_files(make_absolute(options.images)).images if options.images else []
        return read_voc(Layout(SplitFiles(None, [], [str(path)], images), FileIndex()), options)
    if suffix == ".txt":
        lists = next(parent for parent in path.parents if parent.name.lower() == "imagesets")
        voc_options = replace(options, split=options.split or path.stem, label_format="voc")
        return _read_directory(lists.parent, voc_options)
    return _read_yolo_config(read_config(path), options, FileIndex())
