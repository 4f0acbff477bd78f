"""Find the label files and images of one split of a YOLO source."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from deltastats.datasets.accounting import SkipRule
from deltastats.datasets.formats.file_index import (
    FileIndex,
    find_child,
    get_directory,
    get_name,
    get_stem,
    group_by_directory,
    list_files,
    make_absolute,
    pair_images,
    remove_image_suffix,
)
from deltastats.datasets.formats.layout import Layout, MissingImage
from deltastats.datasets.formats.splits import (
    ALL_SPLITS,
    SplitFiles,
    parse_split_kind,
    read_split_list,
    select_split_by_directory,
    select_splits,
)
from deltastats.datasets.formats.yolo.config import (
    YoloConfig,
    find_class_names,
    find_darknet_config,
    resolve_path,
)
from deltastats.datasets.formats.yolo.file_roles import classify_text_files, find_label_directory
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.path_suffixes import list_path_suffixes
from deltastats.utils.text import sanitize_text

_PROBE_COUNT = 20
"""How many entries of a list are looked up to recognize their directory."""


@dataclass
class _SplitContents:
    """The files that the directories and list files of a split refer to."""

    file_index: FileIndex
    base_directories: list[Path]
    label_paths: list[str] = field(default_factory=list)
    image_paths: list[str] = field(default_factory=list)
    list_paths: list[str] = field(default_factory=list)
    missing_images: list[MissingImage] = field(default_factory=list)
    neighbor_paths: list[str] = field(default_factory=list)
    """Every labelled image's label file in the directories that the lists refer to."""

    def add(self, path: Path) -> None:
        """Add a list file, an image directory, or a directory that has images and labels."""
        if path.is_file():
            self._add_list(path)
            return
        listing = self.file_index.list_files(path, find_label_directory(path))
        self.label_paths += classify_text_files(listing, self.file_index).label_paths
        self.image_paths += listing.images

    def _add_list(self, path: Path) -> None:
        self.list_paths.append(str(path))
        line_numbers: dict[str, dict[str, int]] = defaultdict(dict)
        for entry, line_number in read_split_list(str(path)).items():
            written_directory, _, name = entry.rpartition("/")
            line_numbers[written_directory or "."][name] = line_number
        written_directories: dict[tuple[Path, str], str] = {}
        for written, names in line_numbers.items():
            directory = self._resolve_listed_directory(path, written, list(names)[:_PROBE_COUNT])
            # Labels in a separate directory take precedence over those beside the images.
            listing = self.file_index.list_files(
                directory, find_label_directory(directory), recursive=False
            )
            labels = {get_stem(label): label for label in listing.by_suffix["txt"]}
            images = {key(image): image for key in (get_stem, get_name) for image in listing.images}
            self.neighbor_paths += (path for stem, path in labels.items() if stem in images)
            for name, line_number in names.items():
                stem = remove_image_suffix(name)
                earlier = written_directories.setdefault((directory, stem), written)
                if earlier != written:
                    _require_same_path(f"{earlier}/{name}", f"{written}/{name}", directory / name)
                label, image = labels.get(stem), images.get(name) or images.get(stem)
                self.label_paths += [label] if label else []
                self.image_paths += [image] if image else []
                if not label and not image:
                    self.missing_images.append(MissingImage(name, f"{path.name}:{line_number}"))

    def _resolve_listed_directory(self, list_path: Path, written: str, names: list[str]) -> Path:
        base_directories = [list_path.parent, *self.base_directories]
        resolved = resolve_path(
            written, base_directories, partial(_has_image_or_label, names), allow_base=True
        ) or resolve_path(written, base_directories)
        if resolved is None:
            raise InputError(
                f"the directory {sanitize_text(written)} in the list "
                f"{sanitize_text(list_path.name)} was not found; correct the list, or pass the "
                "label directory"
            )
        return resolved.path


def _has_image_or_label(image_names: list[str], directory: Path) -> bool:
    label_directory = find_label_directory(directory)
    return any(
        os.path.isfile(path)  # noqa: PTH113 (never raises on a long name)
        for name in image_names
        for path in (directory / name, label_directory / f"{remove_image_suffix(name)}.txt")
    )


def _require_same_path(first: str, second: str, resolved: Path) -> None:
    """Raise InputError unless one of two paths that resolved alike is a suffix of the other."""
    shorter, longer = sorted(map(list_path_suffixes, (first, second)), key=len)
    if shorter and shorter[0] not in longer:
        raise InputError(
            f"the different paths {sanitize_text(first)} and {sanitize_text(second)} both resolve "
            f"to {sanitize_text(resolved)}, because at least one does not exist; correct the "
            "paths, or pass the split's directory"
        )


def _resolve_split(config: YoloConfig, splits: dict[str, list[str]], name: str) -> list[Path]:
    """Return the directories and list files of the split `name`."""
    paths = []
    for written in splits[name]:
        resolved = resolve_path(written, config.base_directories)
        if resolved is None:
            raise InputError(
                f"the path {sanitize_text(written)} of the split {sanitize_text(name)} was not "
                "found; correct the path, or pass the split's directory"
            )
        for other in () if resolved.is_exact else (p for group in splits.values() for p in group):
            resolved_other = resolve_path(other, config.base_directories)
            if resolved_other and resolved_other.path == resolved.path:
                _require_same_path(written, other, resolved.path)
        paths.append(resolved.path)
    return paths


def _complete_layout(layout: Layout, options: ReadOptions) -> Layout:
    """Take the images from --images if the source has none, and require label files."""
    split = layout.split
    if not split.label_paths:
        for_split = f" for the split {sanitize_text(split.name)}" if split.name else ""
        raise InputError(
            f"has no label files{for_split}; expected .txt files in a `labels` directory beside "
            "`images`, or beside the images"
        )
    if any(pair_images(split.label_paths, split.image_paths)):
        return layout
    # Unlabelled images under --images may belong to other splits, so only listed ones count.
    images = list_files(make_absolute(options.images)).images if options.images else []
    if not images:
        return replace(layout, background_paths=[], missing_images=[])
    image_by_name = {get_name(path): path for path in images}
    listed = layout.missing_images
    return replace(
        layout,
        split=split._replace(image_paths=images),
        background_paths=[image_by_name[name] for name, _ in listed if name in image_by_name],
        missing_images=[image for image in listed if image.name not in image_by_name],
    )


def find_config_layout(config: YoloConfig, options: ReadOptions, file_index: FileIndex) -> Layout:
    """Return the layout of the split of `config` that `options.split` selects."""
    # Any key may hold a path, but one that is not named like a split must be requested.
    splits = {
        name: paths
        for name, paths in config.splits.items()
        if parse_split_kind(name) or name == options.split
    }
    if not splits:
        raise InputError(
            "defines no split, expected a key such as `train`; pass the label directory, or pass "
            "a detector's config with --config"
        )
    selected = select_splits(splits, options.split)
    contents = _SplitContents(file_index, config.base_directories)
    others = _SplitContents(file_index, config.base_directories)
    for name in selected:
        for path in _resolve_split(config, splits, name):
            contents.add(path)
    for name in splits.keys() - selected:
        with suppress(InputError, OSError):  # An error in another split does not affect this one.
            for path in _resolve_split(config, splits, name):
                others.add(path)
    other_paths = [*others.label_paths, *others.image_paths, *others.list_paths]
    file_index.skip(other_paths, SkipRule.OTHER_SPLIT)
    file_index.skip(contents.neighbor_paths, SkipRule.NO_SPLIT)

    image_paths = list(dict.fromkeys(contents.image_paths))
    split = SplitFiles(
        name=selected[0] if len(selected) == 1 else ALL_SPLITS,
        split_names=list(splits),
        label_paths=list(dict.fromkeys(contents.label_paths)),
        image_paths=image_paths,
    )
    layout = Layout(split, file_index, contents.list_paths, image_paths, contents.missing_images)
    layout.is_listed = bool(contents.list_paths)
    return _complete_layout(layout, options)


def _select_background_candidates(split: SplitFiles, all_label_paths: list[str]) -> list[str]:
    """Return the images in the split's own image directories.

    A directory is the split's if it holds a labelled image of the split, or if it is under an
    `images` directory that has a `labels` counterpart. One that also holds labelled images of
    another split is shared, and does not show which split its unlabelled images belong to.
    """
    paired_paths = set(pair_images(split.label_paths, split.image_paths))
    other_stems = set(map(get_stem, all_label_paths)) - set(map(get_stem, split.label_paths))
    return [
        path
        for directory, paths in group_by_directory(split.image_paths).items()
        if not paired_paths.isdisjoint(paths)
        or find_label_directory(Path(directory)) != Path(directory)
        if parse_split_kind(get_name(directory)) or other_stems.isdisjoint(map(get_stem, paths))
        for path in paths
    ]


def find_directory_layout(
    directory: Path,
    label_paths: list[str],
    list_paths: list[str],
    options: ReadOptions,
    file_index: FileIndex,
) -> tuple[Layout, YoloConfig]:
    """Return the layout and class names of a directory that has no data.yaml with splits.

    The splits are, in order of precedence: the list files in `directory`, those that its Darknet
    .data file names, or its subdirectories.
    """
    config = find_darknet_config(directory) or YoloConfig(
        base_directories=[directory, directory.parent]
    )
    lists = {
        get_stem(path): [get_name(path)]
        for path in list_paths
        if get_directory(path) == str(directory)
    }
    if any(parse_split_kind(name) or name == options.split for name in lists):
        config.splits = lists
    if config.splits and options.split != ALL_SPLITS:
        layout = find_config_layout(config, options, file_index)
        file_index.skip(label_paths, SkipRule.NO_SPLIT)
    else:
        image_paths = file_index.list_files(directory).images
        for labels in (directory, directory.parent):
            if labels.name.lower() == "labels" and (images := find_child(labels.parent, "images")):
                image_paths += file_index.list_files(images / directory.relative_to(labels)).images
        split = select_split_by_directory(
            directory, label_paths, image_paths, options.split, file_index
        )
        if config.splits:
            split = split._replace(name=ALL_SPLITS, split_names=list(config.splits))
        backgrounds = _select_background_candidates(split, label_paths)
        layout = _complete_layout(Layout(split, file_index, [], backgrounds), options)
    if config.class_names is None:
        names_config = find_class_names(directory, layout.split.label_paths)
        config = replace(names_config, paths=[*config.paths, *names_config.paths])
    return layout, config
