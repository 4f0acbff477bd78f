"""Read one Dataset from files, directories, dicts and pycocotools objects."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import msgspec

from deltastats.datasets.builder import RawDataset, build_dataset
from deltastats.datasets.combine import combine_datasets
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.file_content import Content
from deltastats.datasets.formats.coco.read import read_coco
from deltastats.datasets.formats.file_index import make_absolute
from deltastats.datasets.formats.table.records import is_data_frame, is_json_lines
from deltastats.datasets.images import find_relative_image, inspect_found_files
from deltastats.datasets.json_file import HEAD_BYTES, open_content, read_decompressed
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.text import sanitize_text


class CocoObject(Protocol):
    dataset: Any


class DataFrameLike(Protocol):
    """A pandas DataFrame, without importing pandas."""

    def itertuples(self) -> Any: ...


_COCO_KEYS = ("images", "annotations", "categories")
_MULTI_FILE_SUFFIXES = (".yaml", ".yml", ".data", ".xml")

Source = str | os.PathLike[str] | Mapping[str, Any] | CocoObject | DataFrameLike


@dataclass
class BufferedFile:
    """A path together with its bytes, since a pipe can be read only once."""

    path: Path
    content: bytes

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def _to_json_type(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


def _decode_rle_counts(annotation: Any) -> Any:
    """Decode RLE counts that pycocotools stores as bytes, which would be encoded as base64."""
    rle = annotation.get("segmentation") if isinstance(annotation, dict) else None
    if isinstance(rle, dict) and isinstance(rle.get("counts"), bytes):
        return annotation | {"segmentation": rle | {"counts": rle["counts"].decode("latin-1")}}
    return annotation


def encode_source_as_json(source: Source, keys: Collection[str] | None = None) -> bytes:
    """Encode a dict or a pycocotools object as JSON, restricted to `keys` if given."""
    document = getattr(source, "dataset", source)
    if not isinstance(document, Mapping):
        raise InputError(
            f"is a {type(source).__name__}, expected a path, a dict, a COCO object or a DataFrame"
        )
    selected = {key: value for key, value in document.items() if keys is None or key in keys}
    if isinstance(selected.get("annotations"), list):
        selected["annotations"] = list(map(_decode_rle_counts, selected["annotations"]))
    try:
        return msgspec.json.encode(selected, enc_hook=_to_json_type)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"is not JSON data: {error}") from None


def _build_source_names(sources: Sequence[Source]) -> list[str]:
    """Return the shortest unique suffix of each path, since reports get shared."""
    paths = [make_absolute(Path(s)) if isinstance(s, str | os.PathLike) else None for s in sources]
    if len({os.path.realpath(path) for path in paths if path}) < sum(map(bool, paths)):
        raise InputError("the same file is given twice")
    name_counts = Counter(path.name for path in paths if path)
    names = []
    for number, path in enumerate(paths, start=1):
        if path is None:
            names.append("data" if len(paths) == 1 else f"data {number}")
        elif name_counts[path.name] > 1:
            namesakes = [other for other in paths if other and other.name == path.name]
            names.append(path.relative_to(os.path.commonpath(namesakes)).as_posix())
        else:
            names.append("standard input" if path.name == "-" else path.name)
    return [sanitize_text(name) for name in names]


def read_source_bytes(source: Source) -> bytes:
    """Return the bytes of a source that is a single file or object."""
    if isinstance(source, BufferedFile):
        return source.content
    return (
        read_decompressed(Path(source))
        if isinstance(source, str | os.PathLike)
        else encode_source_as_json(source, _COCO_KEYS)
    )


def is_multi_file_source(source: Source) -> bool:
    """Return True for a directory or a VOC or YOLO source, False for a COCO or table file."""
    if isinstance(source, BufferedFile) or not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).absolute()
    parent_names = [parent.name.lower() for parent in path.parents[:2]]
    is_split_list = path.suffix.lower() == ".txt" and "imagesets" in parent_names
    return is_split_list or path.suffix.lower() in _MULTI_FILE_SUFFIXES or path.is_dir()


def _has_table_suffix(source: Source) -> bool:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    return name.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".jsonl", ".ndjson"))


def is_json(content: Content, source: Source) -> bool:
    """Return True if `content` is one JSON document, and not CSV or JSON Lines."""
    if not isinstance(content, bytes):
        content = content[:HEAD_BYTES]
    if isinstance(source, str | os.PathLike) and is_json_lines(content, os.fspath(source)):
        return False
    # The first visible character, after any byte-order mark and the NUL bytes of UTF-16.
    first = re.search(rb"[!-~]", content)
    if first is None or _has_table_suffix(source):
        # A table's title may start with a bracket too.
        return first is not None and first[0] == b"{"
    # JSON may follow a comment or a Markdown fence, which the COCO reader then reports.
    return first[0] in b"{[" or bool(re.match(rb'(?:.*\n){1,9}\s*\{\s*"', content[:4096]))


def select_applicable_options(source: Source, options: ReadOptions) -> ReadOptions:
    """Return the options that apply to `source` when the other side has another format."""
    if is_multi_file_source(source):
        return replace(options, box_format=None, columns=None)
    if _has_table_suffix(source):
        return replace(options, label_format=None)
    return replace(options, label_format=None, split=None, columns=None)


def _read_single_file(source: str | os.PathLike[str], name: str, options: ReadOptions) -> Dataset:
    path = Path(source)
    contents = [source.content if isinstance(source, BufferedFile) else open_content(path)]
    if is_json(contents[0], source):
        # Popping drops this reference, so that the reader can free the bytes early.
        dataset = read_coco(contents.pop(), name, options)
    else:
        from deltastats.datasets.formats.table.sources import read_table_file

        raw_dataset = read_table_file(contents.pop()[:], path, name, options)
        dataset = build_dataset(raw_dataset, name, options)
    return replace(dataset, read_paths=[str(path.absolute()), *dataset.read_paths])


def _inspect_images_beside(dataset: Dataset, directory: Path, process_count: int) -> None:
    """Check the images of a COCO file, if they are in its `directory`."""
    dataset.images.paths = [find_relative_image(directory, name) for name in dataset.images.names]
    if found_paths := list(filter(None, dataset.images.paths)):
        inspect_found_files(dataset.images, process_count)
        dataset.source_infos[0].image_directory = str(directory)
        dataset.read_paths += found_paths


def _read_multi_file(path: Path, name: str, options: ReadOptions) -> list[Dataset]:
    """Return one dataset, or one for each selected split that is a COCO or table file."""
    from deltastats.datasets.formats.detect import read_multi_file_source

    result = read_multi_file_source(path, options)
    if isinstance(result, RawDataset):
        return [build_dataset(result, name, options)]
    datasets = []
    for split, file_path in result.selected_paths.items():
        relative_name = sanitize_text(Path(file_path).relative_to(result.directory).as_posix())
        with prefix_errors(relative_name):
            file_options = replace(options, split=None)
            datasets.append(_read_single_file(file_path, f"{name}/{relative_name}", file_options))
        if datasets[-1].formats == ["coco"] and not options.images:
            _inspect_images_beside(datasets[-1], Path(file_path).parent, options.process_count)
        result.describe_source(datasets[-1], split)
    return datasets


def _read_source(source: Source, name: str, options: ReadOptions) -> list[Dataset]:
    if not isinstance(source, str | os.PathLike):
        with prefix_errors(name):
            if is_data_frame(source):
                from deltastats.datasets.formats.table.sources import read_data_frame

                return [build_dataset(read_data_frame(source, name, options), name, options)]
            return [read_coco(encode_source_as_json(source, _COCO_KEYS), name, options)]
    is_stdin = str(source) == "-"
    with prefix_errors(name if is_stdin else source):
        if is_multi_file_source(source):
            datasets = _read_multi_file(Path(source), name, options)
        else:
            datasets = [_read_single_file(source, name, options)]
    for dataset in datasets:
        dataset.source_infos[0].path = None if is_stdin else make_absolute(Path(source))
    return datasets


def _reject_duplicate_sources(dataset: Dataset) -> None:
    index_by_paths: dict[frozenset[str], int] = {}
    for index, info in enumerate(dataset.source_infos):
        first = index_by_paths.setdefault(frozenset(info.label_paths), index)
        if info.label_paths and first != index:
            raise InputError(
                f"{dataset.source_names[first]} and {dataset.source_names[index]} resolve to the "
                "same label files; pass one of them"
            )


def _reject_unused_options(dataset: Dataset, options: ReadOptions) -> None:
    files, infos = sanitize_text(", ".join(dataset.source_names), 200), dataset.source_infos
    if options.split and set(dataset.formats) == {"coco"} and not any(i.label_paths for i in infos):
        raise InputError(f"{files}: a COCO file is a single split; omit --split")
    if options.label_format and options.label_format not in dataset.formats:
        raise InputError(f"{files}: has no {options.label_format} labels; omit --label-format")
    if options.columns and "csv" not in dataset.formats:
        raise InputError(f"{files}: is not a table; omit --column")
    stated = {info.stated_box_format for info in infos}
    if options.box_format not in (None, "xywh") and stated.isdisjoint({None, options.box_format}):
        raise InputError(
            f"{files}: defines its own box format; omit --box-format, here and in pyproject.toml"
        )


def read_dataset(sources: Sequence[Source], options: ReadOptions) -> Dataset:
    """Read `sources`, which may differ in format, as one Dataset. Raises InputError."""
    if not sources:
        raise InputError("no ground-truth file was given")
    # Beside a COCO or table file, --box-format describes that file and not the YOLO labels.
    has_single_file = not all(map(is_multi_file_source, sources))
    parts = []
    for source, name in zip(sources, _build_source_names(sources), strict=True):
        is_exempt = has_single_file and is_multi_file_source(source)
        source_options = replace(options, box_format=None) if is_exempt else options
        parts += _read_source(source, name, source_options)
    dataset = replace(parts[0] if len(parts) == 1 else combine_datasets(parts), options=options)
    _reject_duplicate_sources(dataset)
    _reject_unused_options(dataset, options)
    return dataset
