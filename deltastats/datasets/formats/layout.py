"""The files of one split of a VOC or YOLO source, and the totals of what was read from them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from deltastats.datasets.accounting import InputCounts, SkipRule
from deltastats.datasets.builder import RawDataset
from deltastats.datasets.dataset import Category, RowError
from deltastats.datasets.formats.file_index import (
    FileIndex,
    find_common_directory,
    get_name,
    get_stem,
    make_absolute,
    make_relative_names,
    pair_images,
    remove_image_suffix,
    remove_suffix,
)
from deltastats.datasets.formats.row_accumulator import (
    INVALID_FILE_CODE,
    MISSING_IMAGE_CODE,
    UNKNOWN_SIZE,
    RowAccumulator,
)
from deltastats.datasets.formats.splits import SplitFiles
from deltastats.datasets.formats.unsupported import describe_unsupported_file
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.processes import map_in_processes, split_evenly

MIN_FILES_PER_PROCESS = 4000
"""Parsing this many label files takes longer than starting a worker process."""


class LabelFile(NamedTuple):
    path: str
    name: str
    """The path relative to the common directory of the label files, as reports show it."""
    image_path: str | None


class MissingImage(NamedTuple):
    """An entry of a split list that has neither an image nor a label file."""

    name: str
    location: str
    """The list's name and the line number, such as "train.txt:3"."""


@dataclass
class Layout:
    """The result of layout discovery. All paths are absolute.

    Attributes:
        split: The selected split, its label files and the images that they may belong to.
        file_index: Every file that discovery encountered.
        config_paths: The split lists, class name files and configs that were read.
        background_paths: The images that are background if no label file is paired with them.
        missing_images: Listed images that do not exist, although other images do.
        is_listed: Whether a list names the images, so that a data loader opens every one.
    """

    split: SplitFiles
    file_index: FileIndex
    config_paths: list[str] = field(default_factory=list)
    background_paths: list[str] = field(default_factory=list)
    missing_images: list[MissingImage] = field(default_factory=list)
    is_listed: bool = False


class LayoutReader(ABC):
    """Collects the images and rows of a layout. A subclass parses the label files."""

    layout: Layout
    """Set by `add_layout`."""

    def __init__(self, rows: RowAccumulator, options: ReadOptions) -> None:
        self.rows, self.options = rows, options
        self.row_counts = rows.source_info.accounting.rows
        self._label_paths: list[str] = []
        """The label file of each image of `rows`. Background images come after these."""
        self._reported_paths: set[str] = set()

    @abstractmethod
    def add_label_file(self, label_file: LabelFile) -> None:
        """Add the image and the rows of `label_file`."""

    def merge(self, other: Any) -> None:
        """Append `other`, a reader of the same type that received later label files."""
        self.rows.merge(other.rows)
        self._label_paths += other._label_paths
        self._reported_paths |= other._reported_paths

    def _read_batch(self, label_files: Sequence[LabelFile]) -> "LayoutReader":
        """Return a copy of this empty reader that has received `label_files`."""
        reader = deepcopy(self)
        for label_file in label_files:
            reader.add_label_file(label_file)
        return reader

    def add_layout(self, layout: Layout) -> list[LabelFile]:
        """Add the label files of `layout`, in parallel if there are many, and return them."""
        paths = layout.split.label_paths
        names = make_relative_names(paths, find_common_directory(paths))
        image_paths = pair_images(paths, layout.split.image_paths)
        label_files = list(map(LabelFile, paths, names, image_paths))
        process_count = min(self.options.process_count, len(paths) // MIN_FILES_PER_PROCESS)
        batches = split_evenly(label_files, process_count)
        for reader in map_in_processes(self._read_batch, batches, process_count):
            self.merge(reader)
        self.layout, self.rows.requires_every_image = layout, layout.is_listed
        return label_files

    def add_image(self, label_file: LabelFile, name: str, size: tuple[float, float]) -> int:
        """Add the image of `label_file` and return its index. `name` is used if it has no file."""
        self._label_paths.append(label_file.path)
        return self.rows.add_image(name, size, label_file.image_path)

    def add_file_error(
        self, label_file: LabelFile, image_index: int, reason: str, line_number: int = 1
    ) -> None:
        """Report that `label_file` as a whole cannot be read."""
        self._reported_paths.add(label_file.path)
        location = f"{label_file.name}:{line_number}"
        self.rows.add_file_error(location, image_index, RowError(INVALID_FILE_CODE, reason))

    def _add_unlabelled_images(self) -> None:
        rows, layout = self.rows, self.layout
        labelled_paths = set(filter(None, rows.image_paths))
        labelled_stems = set(map(remove_suffix, labelled_paths))
        for path in layout.background_paths:
            if remove_suffix(path) not in labelled_stems:
                rows.add_image("", UNKNOWN_SIZE, path)
            elif path not in labelled_paths:
                # a.png is no background if a.txt was paired with a.jpg.
                layout.file_index.skip([path], SkipRule.SUPERSEDED)
        for name, location in layout.missing_images:
            error = RowError(
                MISSING_IMAGE_CODE, f"lists {name}, which has no image file and no label file"
            )
            rows.add_file_error(location, rows.add_image(name, UNKNOWN_SIZE, None), error)
            self._reported_paths.add(location)

    def _name_images(self) -> None:
        """Name each image that has a file by its path relative to the image directory."""
        rows = self.rows
        paths = {index: path for index, path in enumerate(rows.image_paths) if path}
        if not paths:
            return
        directory = find_common_directory(paths.values())
        if self.options.images and Path(directory).is_relative_to(
            make_absolute(self.options.images)
        ):
            directory = str(make_absolute(self.options.images))
        rows.source_info.image_directory = directory
        for index, name in zip(paths, make_relative_names(paths.values(), directory), strict=True):
            rows.image_names[index] = name

    def _count_files(self) -> InputCounts:
        layout, rows, reported_paths = self.layout, self.rows, self._reported_paths
        skip_rules = layout.file_index.skip_rules
        read_paths = {*layout.config_paths, *self._label_paths}
        # Images under --images are read, but are not files of the source.
        read_paths |= layout.file_index.paths.intersection(rows.image_paths)
        indices_with_rows = set(rows.image_indices)
        for index in rows.unusable_images:
            image_path = rows.image_paths[index]
            if image_path in read_paths:
                reported_paths.add(image_path)
            elif index < len(self._label_paths):
                label_path = self._label_paths[index]
                if index in indices_with_rows:
                    reported_paths.add(label_path)
                else:
                    read_paths.remove(label_path)
                    skip_rules[label_path] = SkipRule.EMPTY_WITHOUT_IMAGE
        read_paths -= reported_paths

        # An image is skipped under the same rule as its label file.
        split_rules = (SkipRule.OTHER_SPLIT, SkipRule.NO_SPLIT)
        rule_by_stem = {
            get_stem(path): rule for path, rule in skip_rules.items() if rule in split_rules
        }

        def find_skip_rule(path: str) -> SkipRule:
            if path in skip_rules:
                return skip_rules[path]
            if (stem := remove_image_suffix(name := get_name(path))) == name:
                return SkipRule.NOT_LABELS
            return rule_by_stem.get(stem, SkipRule.UNLABELLED_IMAGE)

        all_paths = layout.file_index.paths.union(read_paths, reported_paths, self._label_paths)
        skipped = Counter(map(find_skip_rule, all_paths - read_paths - reported_paths))
        return InputCounts(len(all_paths), len(read_paths), len(reported_paths), skipped)

    def build_raw_dataset(self, categories: Mapping[str, Category] | None = None) -> RawDataset:
        """Finish after the last label file. `categories` maps each row's label to its category."""
        rows, split = self.rows, self.layout.split
        self._add_unlabelled_images()
        self._name_images()
        info = rows.source_info
        info.split, info.split_names = split.name, split.split_names
        info.label_paths, info.stated_box_format = split.label_paths, rows.box_format
        rows.read_paths = [*self.layout.config_paths, *split.label_paths]
        try:
            raw_dataset = rows.build_raw_dataset(self.options, categories)
        except InputError as error:
            message = describe_unsupported_file(Path(split.label_paths[0]))
            raise InputError(message or str(error)) from None
        info.accounting.files = self._count_files()
        return raw_dataset
