"""Classify the text files of a YOLO source as labels, image lists or neither."""

import os
import re
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from deltastats.datasets.accounting import SkipRule
from deltastats.datasets.formats.file_index import (
    IMAGE_DIRECTORY_NAMES,
    FileIndex,
    FileListing,
    find_child,
    get_stem,
    group_by_directory,
    read_prefix,
    remove_image_suffix,
)
from deltastats.datasets.formats.splits import KIND_BY_SPLIT_WORD
from deltastats.utils.path_suffixes import MAX_COMPONENT_COUNT

_PREFIX_BYTES = 1024
# A line of one token followed by at least two numbers. Truncated rows must match too, so that
# they are reported.
_LABEL_ROW = re.compile(
    rb'(?:^|[\r\n])[ \t]*[^\s,;#]+(?:[ \t,;"]+(?:[-+]?[\d.][\d.eE+-]*|nan|-?inf)){2,}'
    rb'[ \t,;"]*(?:[\r\n#]|$)'
)


class TextContent(Enum):
    EMPTY = auto()
    LABEL_ROWS = auto()
    IMAGE_LIST = auto()
    OTHER = auto()


class TextFiles(NamedTuple):
    label_paths: list[str]
    list_paths: list[str]


def detect_text_content(path: str) -> TextContent:
    """Classify a text file by its first kilobyte."""
    prefix = read_prefix(path, _PREFIX_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe").strip()
    if not prefix:
        return TextContent.EMPTY
    if _LABEL_ROW.search(prefix):
        return TextContent.LABEL_ROWS
    first_line = prefix.splitlines()[0].strip().decode("latin-1")
    is_image_path = remove_image_suffix(first_line) != first_line
    return TextContent.IMAGE_LIST if is_image_path else TextContent.OTHER


def find_label_directory(image_directory: Path) -> Path:
    """Return `image_directory` with its last `images` replaced by `labels`.

    If there is no such `labels` directory, the labels are beside the images.
    """
    for directory in (image_directory, *image_directory.parents[:MAX_COMPONENT_COUNT]):
        if directory.name.lower() in IMAGE_DIRECTORY_NAMES:
            labels = find_child(directory.parent, "labels")
            return labels / image_directory.relative_to(directory) if labels else image_directory
    return image_directory


def classify_text_files(listing: FileListing, file_index: FileIndex) -> TextFiles:
    """Return the label files and the image lists among the text files of `listing`.

    A file at the label path of an image is that image's labels, whatever its name and content.
    Any other file is classified by its content. An empty file, or one with the stem of an image
    elsewhere, is labels only in a directory that has other label files.
    """
    texts_by_directory = group_by_directory(listing.by_suffix["txt"])
    image_stems: set[str] = set()
    expected_paths: set[str] = set()
    for directory, image_paths in group_by_directory(listing.images).items():
        label_directory = str(find_label_directory(Path(directory)))
        if label_directory not in texts_by_directory:
            label_directory = directory
        elif label_directory != directory:
            file_index.skip(texts_by_directory.pop(directory, []), SkipRule.SUPERSEDED)
        stems = list(map(get_stem, image_paths))
        image_stems.update(stems)
        expected_paths.update(f"{label_directory}{os.sep}{stem}" for stem in stems)

    text_files = TextFiles([], [])
    for paths in texts_by_directory.values():
        contents = [
            TextContent.LABEL_ROWS if path[:-4] in expected_paths else detect_text_content(path)
            for path in paths
        ]
        has_labels = TextContent.LABEL_ROWS in contents
        for path, content in zip(paths, contents, strict=True):
            if content is TextContent.LABEL_ROWS:
                text_files.label_paths.append(path)
            elif content is TextContent.IMAGE_LIST or get_stem(path).lower() in KIND_BY_SPLIT_WORD:
                text_files.list_paths.append(path)
            elif has_labels and (content is TextContent.EMPTY or get_stem(path) in image_stems):
                text_files.label_paths.append(path)
    return text_files
