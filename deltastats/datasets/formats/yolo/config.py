"""The class names and splits of a YOLO source: data.yaml, Darknet's .data file, or a names file.

Only the keys that are named here are read. In particular `download`, which is code, is not.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from deltastats.datasets.formats.file_index import find_child, find_children
from deltastats.datasets.formats.splits import list_split_synonyms, parse_split_kind
from deltastats.datasets.formats.yolo.file_roles import find_label_directory
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.path_suffixes import list_path_suffixes
from deltastats.utils.text import decode_text, format_truncated_list, sanitize_text

MAX_CLASS_INDEX = 100_000
_MAX_CONFIG_BYTES = 8 << 20
_NAMES_FILES = ("classes.txt", "_darknet.labels", "labels.txt")
_NON_SPLIT_KEYS = ("path", "names", "nc", "download", "kpt_shape")
_LABEL_DEPTH = 2
"""train/labels and labels/train are this many levels below the dataset's directory."""


@dataclass
class YoloConfig:
    """
    Attributes:
        paths: The files that were read.
        class_names: The name of each class index, if the source states them.
        splits: The image directories or list files of each split, as written.
        base_directories: The directories against which those are resolved, in order.
        keypoint_shape: The number of keypoints in a row, and of values in a keypoint (2 or 3).
    """

    paths: list[Path] = field(default_factory=list)
    class_names: dict[int, str] | None = None
    splits: dict[str, list[str]] = field(default_factory=dict)
    base_directories: list[Path] = field(default_factory=list)
    keypoint_shape: tuple[int, int] | None = None


class ResolvedPath(NamedTuple):
    path: Path
    is_exact: bool
    """False if directories were removed from the written path or renamed."""


def exists_or_has_labels(path: Path) -> bool:
    """An image directory counts as present if its labels are, since CI often has no images."""
    return os.path.exists(path) or os.path.isdir(find_label_directory(path))  # noqa: PTH110, PTH112


def _iter_candidates(written: str) -> Iterator[ResolvedPath]:
    parsed, suffixes = PureWindowsPath(written), list_path_suffixes(written)
    components = suffixes[0] if suffixes else ()
    if components and not parsed.anchor:
        # Roboflow writes ../train/images for train/images. This comes first, because the parent
        # directory may be another checkout with the same layout.
        yield ResolvedPath(Path(*components), True)
    yield ResolvedPath(Path(parsed.as_posix()), True)
    # Without the split's name, as in train/images or images/train, a path is another split's.
    split_offset = next(
        (n for n in (1, 2) if components[-n:] and parse_split_kind(components[-n:][0])), 0
    )
    suffixes = [suffix for suffix in (*suffixes, ()) if len(suffix) >= split_offset]
    yield from (ResolvedPath(Path(*suffix), False) for suffix in suffixes)
    for word in list_split_synonyms(components[-split_offset]) if split_offset else ():
        for suffix in map(list, suffixes):
            suffix[-split_offset] = word
            yield ResolvedPath(Path(*suffix), False)


def resolve_path(
    written: str,
    base_directories: list[Path],
    is_match: Callable[[Path], bool] = exists_or_has_labels,
    allow_base: bool = False,
) -> ResolvedPath | None:
    """Find a path that may have been written on another machine.

    Under each base directory in turn, try the path as written, then without its leading
    directories, then with another word for its split (`val` for `valid`).

    Args:
        written: The path in a config or list.
        base_directories: Absolute directories, the source's own first.
        is_match: Returns True for an acceptable candidate.
        allow_base: Whether all components may be removed, which leaves the base directory.
    """
    for base_directory in dict.fromkeys(base_directories):
        for candidate, is_exact in _iter_candidates(written):
            if candidate.parts or is_exact or allow_base:
                path = Path(os.path.normpath(base_directory / candidate))
                if is_match(path):
                    return ResolvedPath(path, is_exact)
    return None


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(
            f"exceeds the limit of {_MAX_CONFIG_BYTES >> 20} MiB; pass the label directory"
        )
    return decode_text(path.read_bytes())


def _load_yaml(path: Path) -> dict[Any, Any]:
    import yaml

    try:
        # BaseLoader constructs only strings, so a class called "no" or "7" keeps its name.
        mapping = yaml.load(_read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        message = sanitize_text(" ".join(str(error).split()), 300)
        raise InputError(f"is not valid YAML ({message})") from None
    if not isinstance(mapping, dict):
        return {}
    return {key.lower(): value for key, value in mapping.items()}


def _is_class_index(value: object) -> bool:
    return isinstance(value, str) and value.isdecimal() and float(value) <= MAX_CLASS_INDEX


def _parse_class_names(mapping: dict[Any, Any]) -> dict[int, str] | None:
    if not (names := mapping.get("names")):
        if not _is_class_index(mapping.get("nc")):
            return None
        return {index: str(index) for index in range(int(mapping["nc"]))}
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if isinstance(names, dict) and all(
        _is_class_index(index) and isinstance(name, str) for index, name in names.items()
    ):
        return dict(sorted((int(index), name) for index, name in names.items()))
    raise InputError("`names` is not a list of classes; expected names: [cat, dog]")


def _parse_splits(mapping: dict[Any, Any]) -> dict[str, list[str]]:
    splits = {}
    for key, value in mapping.items():
        values = value if isinstance(value, list) else [value]
        paths = [path for path in values if isinstance(path, str) and path not in ("", "null", "~")]
        if paths and key not in _NON_SPLIT_KEYS:
            splits[key] = paths
    return splits


def _parse_keypoint_shape(value: object) -> tuple[int, int] | None:
    match value:
        case None | "" | "null":
            return None
        case [str(count), "2" | "3" as value_count] if _is_class_index(count):
            return int(count), int(value_count)
    raise InputError("`kpt_shape` is not [keypoint count, 2 or 3]; expected kpt_shape: [17, 3]")


def _read_data_yaml(path: Path) -> YoloConfig:
    mapping = _load_yaml(path)
    base_directories = [path.parent, path.parent.parent]
    if isinstance(written_root := mapping.get("path"), str) and written_root:
        # Ultralytics resolves `path` against a `datasets` directory beside its own.
        root = resolve_path(written_root, [*base_directories, path.parent.parent / "datasets"])
        base_directories = [root.path, *base_directories] if root else base_directories
    return YoloConfig(
        paths=[path],
        class_names=_parse_class_names(mapping),
        splits=_parse_splits(mapping),
        base_directories=base_directories,
        keypoint_shape=_parse_keypoint_shape(mapping.get("kpt_shape")),
    )


def _read_names_file(path: Path) -> dict[int, str]:
    with prefix_errors(path.name):
        lines = _read_text(path).strip().splitlines()
    return {index: line.strip() or str(index) for index, line in enumerate(lines)}


def _read_darknet_data(path: Path) -> YoloConfig:
    """Read lines such as `train = data/train.txt` and `names = data/obj.names`."""
    pairs = (line.partition("=") for line in _read_text(path).splitlines())
    values = {key.strip().lower(): value.strip() for key, _, value in pairs}
    splits = {
        key: [value] for key, value in values.items() if key.isalnum() and parse_split_kind(key)
    }
    config = YoloConfig([path], None, splits, [path.parent, path.parent.parent])
    if values.get("names"):
        names_file = resolve_path(values["names"], config.base_directories, os.path.isfile)
        if names_file is None:
            raise InputError(f"`names` is {sanitize_text(values['names'])}, which was not found")
        config.paths.append(names_file.path)
        config.class_names = _read_names_file(names_file.path)
    return config


def read_config(path: Path) -> YoloConfig:
    """Read a data.yaml or a Darknet .data file."""
    return _read_darknet_data(path) if path.suffix.lower() == ".data" else _read_data_yaml(path)


def find_data_yaml(directory: Path) -> Path | None:
    """Return the data.yaml of `directory`, or else its only YAML file that has `names`."""
    if path := find_child(directory, "data.yaml", "data.yml", "dataset.yaml", "dataset.yml"):
        return path
    paths = []
    for path in find_children(directory, ".yaml", ".yml"):
        with suppress(InputError):  # The file belongs to another program.
            if "names" in _load_yaml(path):
                paths.append(path)
    if len(paths) > 1:
        names = format_truncated_list([path.name for path in paths])
        raise InputError(f"contains several YOLO configs; pass one of: {names}")
    return paths[0] if paths else None


def find_darknet_config(directory: Path) -> YoloConfig | None:
    """Return the config in the .data file of `directory`, if exactly one defines splits."""
    configs = []
    for path in find_children(directory, ".data"):
        with suppress(InputError):  # Other programs use this suffix too.
            configs.append(_read_darknet_data(path))
    configs = [config for config in configs if config.splits]
    return configs[0] if len(configs) == 1 else None


def find_class_names(source: Path, label_paths: list[str]) -> YoloConfig:
    """Read the nearest data.yaml or names file: in `source`, beside the labels, or just above."""
    label_directory, label_path_set = Path(label_paths[0]).parent, set(label_paths)
    nearby = (source, label_directory, *label_directory.parents[:_LABEL_DEPTH], source.parent)
    for directory in dict.fromkeys(nearby):
        if path := find_child(directory, "data.yaml", "dataset.yaml"):
            with prefix_errors(path.name):
                return _read_data_yaml(path)
        paths = [
            path
            for path in find_children(directory, ".names", *_NAMES_FILES)
            if path.suffix.lower() == ".names" or path.name.lower() in _NAMES_FILES
            if str(path) not in label_path_set
        ]
        name_tables = list(map(_read_names_file, paths))
        if any(names != name_tables[0] for names in name_tables):
            raise InputError(
                f"has different class names in {format_truncated_list([p.name for p in paths])}; "
                "pass a data.yaml or a Darknet .data file whose `names` selects one"
            )
        if paths:
            return YoloConfig(paths, name_tables[0])
    return YoloConfig()
