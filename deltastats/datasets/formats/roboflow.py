"""A directory with one COCO or table file for each split, as Roboflow exports it.

train/_annotations.coco.json    train/a.jpg
valid/_annotations.coco.json    valid/b.jpg
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from deltastats.datasets.accounting import InputCounts, SkipRule
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.formats.file_index import (
    FileIndex,
    FileListing,
    get_directory,
    get_name,
    group_by_directory,
)
from deltastats.datasets.formats.splits import parse_split_kind, reject_split_option, select_splits

_ANNOTATION_SUFFIXES = ("json", "jsonl", "csv")


@dataclass
class SplitFileLayout:
    """
    Attributes:
        selected_paths: The annotation file of each selected split. The key is None if the
            directory has a single file and no splits.
        split_names: All splits of the directory.
    """

    directory: Path
    selected_paths: dict[str | None, str]
    split_names: list[str]
    listing: FileListing
    file_index: FileIndex

    def describe_source(self, dataset: Dataset, split: str | None) -> None:
        """Record the directory's splits and file totals in the `dataset` read for `split`."""
        path, info = self.selected_paths[split], dataset.source_infos[0]
        info.label_paths = [path]
        if split:
            info.split, info.split_names = split, self.split_names
        image_names = {name.rpartition("/")[2] for name in dataset.images.names if name}
        other_directories = {self.directory / name for name in self.split_names if name != split}
        images, read_count = set(self.listing.images), 0
        skipped: Counter[SkipRule] = Counter()
        for directory, paths in group_by_directory(self.file_index.paths).items():
            is_other_split = any(map(Path(directory).is_relative_to, other_directories))
            for other in paths:
                if rule := self.file_index.skip_rules.get(other):
                    skipped[rule] += 1
                elif is_other_split:
                    skipped[SkipRule.OTHER_SPLIT] += 1
                elif other == path or (other in images and get_name(other) in image_names):
                    read_count += 1
                else:
                    skipped[
                        SkipRule.UNLABELLED_IMAGE if other in images else SkipRule.NOT_LABELS
                    ] += 1
        info.accounting.files = InputCounts(len(self.file_index.paths), read_count, 0, skipped)


def find_split_file_layout(
    directory: Path, listing: FileListing, requested: str | None, file_index: FileIndex
) -> SplitFileLayout | None:
    """Return the layout if each split directory, or else `directory`, has one annotation file."""
    paths = [path for suffix in _ANNOTATION_SUFFIXES for path in listing.by_suffix[suffix]]
    paths_by_split = {
        get_name(parent): group
        for parent, group in group_by_directory(paths).items()
        if Path(parent).parent == directory and parse_split_kind(get_name(parent))
    }
    selected_paths: dict[str | None, str]
    if paths_by_split and all(len(group) == 1 for group in paths_by_split.values()):
        selected = select_splits(paths_by_split, requested)
        selected_paths = {name: paths_by_split[name][0] for name in selected}
    elif len(paths) == 1 and get_directory(paths[0]) == str(directory):
        reject_split_option(requested)
        selected_paths = {None: paths[0]}
    else:
        return None
    return SplitFileLayout(directory, selected_paths, list(paths_by_split), listing, file_index)
