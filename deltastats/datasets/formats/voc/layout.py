"""Find the XML files and images of one split of a Pascal VOC source."""

import os
import re
from contextlib import suppress
from pathlib import Path

from deltastats.datasets.accounting import SkipRule
from deltastats.datasets.formats.file_index import (
    IMAGE_DIRECTORY_NAMES,
    FileIndex,
    find_child,
    find_children,
    find_common_directory,
    get_directory,
    group_by_directory,
    list_files,
    make_absolute,
    make_relative_names,
    read_prefix,
    remove_image_suffix,
    remove_suffix,
)
from deltastats.datasets.formats.layout import Layout
from deltastats.datasets.formats.splits import (
    ALL_SPLITS,
    SplitFiles,
    read_split_list,
    select_split_by_directory,
    select_splits,
)
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.text import sanitize_text

_PREFIX_BYTES = 4096
_VOC_TAG = re.compile(rb"<(\w+:)?(annotation|bndbox)[\s>]", re.IGNORECASE)
# In a per-class list, each image id is followed by whether the class occurs in the image.
_PRESENCE_FLAG = re.compile(r"\s+(-1|0|1)$")


def select_voc_files(xml_paths: list[str]) -> list[str]:
    """Return the XML files of every directory in which at least one file has VOC tags.

    The other files of such a directory are included, so that corrupt ones are reported.
    """
    return [
        path
        for paths in group_by_directory(xml_paths).values()
        if any(_VOC_TAG.search(read_prefix(path, _PREFIX_BYTES)) for path in paths)
        for path in paths
    ]


def _find_dataset_root(source: Path, label_paths: list[str]) -> Path:
    """Return the directory that contains Annotations and ImageSets, or else `source`."""
    if source.name.lower() == "annotations":
        return source.parent
    roots = {
        directory.parent
        for label_directory in map(Path, set(map(get_directory, label_paths)))
        for directory in (label_directory, *label_directory.parents)
        if directory.name.lower() == "annotations" and source in directory.parents
    }
    roots_with_lists = sorted(root for root in roots if find_child(root, "imagesets"))
    if len(roots_with_lists) > 1:
        names = sanitize_text(" ".join(str(root.relative_to(source)) for root in roots_with_lists))
        raise InputError(f"contains several VOC datasets; pass one or more of: {names}")
    return roots_with_lists[0] if roots_with_lists else source


def _find_split_lists(root: Path) -> dict[str, str]:
    """Return the path of each list in ImageSets/Main, or in ImageSets if that has no Main."""
    if (directory := find_child(root, "imagesets")) is None:
        return {}
    paths = find_children(find_child(directory, "main") or directory, ".txt")
    return {path.stem: str(path) for path in paths}


def _read_listed_paths(list_path: str, path_by_id: dict[str, str], directory: str) -> list[str]:
    """Return the XML paths in list order. An id without a file gets its expected path."""
    paths = []
    for image_id in read_split_list(list_path):
        if image_id not in path_by_id:
            image_id = remove_image_suffix(_PRESENCE_FLAG.sub("", image_id)).removesuffix(".xml")
        stem = image_id.rpartition("/")[2]
        path = path_by_id.get(image_id) or path_by_id.get(stem)
        paths.append(path or str(Path(directory, f"{stem}.xml")))
    return list(dict.fromkeys(paths))


def find_voc_layout(
    source: Path, label_paths: list[str], options: ReadOptions, file_index: FileIndex
) -> Layout:
    """Return the layout of the split that `options.split` selects.

    Args:
        source: The dataset's directory, its Annotations directory, or a directory above.
        label_paths: The VOC files under `source`.
        options: The split and the image directory.
        file_index: Receives the files that are encountered and skipped.
    """
    root = _find_dataset_root(source, label_paths)
    if options.images:
        image_paths = list_files(make_absolute(options.images)).images
    else:
        # JPEGImages excludes the segmentation masks, which have the same stems as the images.
        image_directory = find_child(root, *IMAGE_DIRECTORY_NAMES) or source
        image_paths = file_index.list_files(image_directory).images

    lists, annotations = _find_split_lists(root), find_child(root, "annotations")
    inside = [path for path in label_paths if path.startswith(f"{annotations}{os.sep}")]
    if 0 < len(inside) < len(label_paths) and not lists and options.split != ALL_SPLITS:
        [example] = make_relative_names([min(set(label_paths).difference(inside))], root)
        raise InputError(
            f"has VOC files both in Annotations and outside it ({sanitize_text(example)}); pass "
            "the Annotations directory, or --split all to read both"
        )
    if not lists:
        split = select_split_by_directory(root, label_paths, image_paths, options.split, file_index)
        return Layout(split, file_index)

    # VOC also has a list for each class, such as cat_train beside train.
    names = [name for name in lists if "_" not in name or name.rpartition("_")[2] not in lists]
    split = SplitFiles(ALL_SPLITS, names, inside or label_paths, image_paths)
    config_paths = []
    if options.split != ALL_SPLITS or ALL_SPLITS in lists:
        [name] = select_splits(lists if options.split in lists else names, options.split)
        directory = str(annotations) if inside else find_common_directory(label_paths)
        image_ids = map(remove_suffix, make_relative_names(split.label_paths, directory))
        path_by_id = dict(zip(image_ids, split.label_paths, strict=True))
        listed_paths = _read_listed_paths(lists[name], path_by_id, directory)
        if not listed_paths:
            raise InputError(
                f"the list of the split {sanitize_text(name)} is empty; pass another --split"
            )
        split, config_paths = split._replace(name=name, label_paths=listed_paths), [lists[name]]
        for other in set(names) - {name}:
            with suppress(InputError, OSError):  # An error in another split does not matter here.
                other_paths = _read_listed_paths(lists[other], path_by_id, directory)
                file_index.skip([lists[other], *other_paths], SkipRule.OTHER_SPLIT)
    file_index.skip(label_paths, SkipRule.NO_SPLIT)
    return Layout(split, file_index, config_paths, is_listed=bool(config_paths))
