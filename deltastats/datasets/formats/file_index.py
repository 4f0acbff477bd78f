"""List the files under a source and pair label files with images.

File paths are absolute strings here: creating a Path for each would take longer than reading it.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from deltastats.datasets.accounting import SkipRule
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.text import sanitize_text

MAX_FILE_COUNT = 10_000_000
IMAGE_DIRECTORY_NAMES = ("jpegimages", "images")
_BLOCK_BYTES = 1 << 16
_IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "jp2", "png", "bmp", "gif"),
    *("tif", "tiff", "webp", "avif", "heic", "ppm", "pgm"),
}
_ROLE_DIRECTORY_NAMES = (*IMAGE_DIRECTORY_NAMES, "labels", "annotations")


@dataclass
class FileListing:
    """File paths grouped by type, sorted within each directory."""

    images: list[str] = field(default_factory=list)
    by_suffix: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The other files, by lower-case suffix without the dot."""


class FileIndex:
    """Scans each directory of a source once, and remembers the files for the source's totals.

    Attributes:
        paths: Every file that was encountered. A hidden directory counts as one file.
        skip_rules: The rule that applies to a file unless it ends up being read or reported.
    """

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.skip_rules: dict[str, SkipRule] = {}
        self._contents: dict[Path, tuple[list[str], list[Path]]] = {}

    def skip(self, paths: Iterable[str], rule: SkipRule) -> None:
        """Record `rule` for those of `paths` that have none yet."""
        for path in paths:
            self.skip_rules.setdefault(path, rule)

    def _scan(self, directory: Path) -> tuple[list[str], list[Path]]:
        """Return the visible files and subdirectories of `directory`."""
        if directory in self._contents:
            return self._contents[directory]
        files, subdirectories = [], []
        with prefix_errors(sanitize_text(directory.name)):
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                self.paths.add(entry.path)
                self.skip_rules[entry.path] = SkipRule.HIDDEN
            elif entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                files.append(entry.path)  # A dangling link is reported when it is opened.
            elif entry.is_dir():
                subdirectories.append(Path(entry.path))
            elif entry.is_file():  # Opening a pipe or a device could block.
                files.append(entry.path)
        self.paths.update(files)
        if len(self.paths) > MAX_FILE_COUNT:
            raise InputError(
                f"contains more than {MAX_FILE_COUNT:,} files; pass the directory of one dataset"
            )
        self._contents[directory] = files, subdirectories
        return files, subdirectories

    def list_files(self, *directories: Path, recursive: bool = True) -> FileListing:
        """List the visible files of those `directories` that exist, following links once."""
        listing, visited = FileListing(), set()
        pending = list(reversed(directories))
        while pending:
            directory = pending.pop()
            if not directory.is_dir() or (real_path := directory.resolve()) in visited:
                continue
            visited.add(real_path)
            files, subdirectories = self._scan(directory)
            for path in files:
                suffix = get_name(path).rpartition(".")[2].lower()
                group = listing.images if suffix in _IMAGE_SUFFIXES else listing.by_suffix[suffix]
                group.append(path)
            if recursive:
                pending += reversed(subdirectories)
        return listing


def list_files(directory: Path) -> FileListing:
    """List the files under `directory`, without adding them to the totals of a source."""
    return FileIndex().list_files(directory)


def make_absolute(path: Path) -> Path:
    """Return the absolute path without "..". Links stay, since labels are beside the link."""
    return Path(os.path.normpath(path.absolute()))


def _list_names(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))  # noqa: PTH208
    except (OSError, ValueError):
        return []


def find_children(directory: Path, *suffixes: str) -> list[Path]:
    """Return the visible files of `directory` whose lower-case name ends in one of `suffixes`."""
    names = (name for name in _list_names(directory) if name.lower().endswith(suffixes))
    return [directory / name for name in names if name[0] != "." and (directory / name).is_file()]


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the first of the lower-case `names` that `directory` contains, in any case."""
    actual_names = {name.lower(): name for name in _list_names(directory)}
    return next((directory / actual_names[name] for name in names if name in actual_names), None)


def get_directory(path: str) -> str:
    return path.rpartition(os.sep)[0]


def get_name(path: str) -> str:
    return path.rpartition(os.sep)[2]


def remove_suffix(path: str) -> str:
    return path.rpartition(".")[0]


def get_stem(path: str) -> str:
    return remove_suffix(get_name(path))


def remove_image_suffix(name: str) -> str:
    """Return `name` without its suffix if that is an image format's, else unchanged."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and suffix.lower() in _IMAGE_SUFFIXES else name


def group_by_directory(paths: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[get_directory(path)].append(path)
    return dict(groups)


def find_common_directory(paths: Iterable[str]) -> str:
    """Return the deepest directory that contains all of the file `paths`."""
    return os.path.commonpath(list({get_directory(path) or os.sep for path in paths}))


def make_relative_names(paths: Iterable[str], directory: str | Path) -> list[str]:
    """Return `paths` relative to `directory`, with forward slashes and non-UTF-8 bytes escaped."""
    start = len(str(directory).rstrip(os.sep)) + 1
    names = (path[start:].replace(os.sep, "/") for path in paths)
    return [
        name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
        for name in names
    ]


def _read_blocks(path: str, block_bytes: int) -> Iterator[bytes]:
    # This makes half the system calls of `open`, and they cost more than parsing a small file.
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        while block := os.read(descriptor, block_bytes):
            yield block
    finally:
        os.close(descriptor)


def read_bytes(path: str) -> bytes:
    return b"".join(_read_blocks(path, _BLOCK_BYTES))


def read_prefix(path: str, byte_count: int) -> bytes:
    """Return the start of a file without NUL bytes, so that ASCII in UTF-16 can be searched.

    A file that cannot be read gives no bytes.
    """
    try:
        return next(_read_blocks(path, byte_count), b"").replace(b"\0", b"")
    except OSError:
        return b""


def pair_images(label_paths: list[str], image_paths: list[str]) -> list[str | None]:
    """Return the image with the same stem for each label file, or None.

    Where a stem is not unique, the two paths must also be equal apart from directories such as
    `images` and `labels`.
    """
    if not image_paths:
        return [None] * len(label_paths)
    images_by_stem = defaultdict(list)
    for path in image_paths:
        images_by_stem[get_stem(path)].append(path)
    stems = list(map(get_stem, label_paths))
    repeated_stems = {
        stem for stem, count in Counter(stems).items() if count > 1 or len(images_by_stem[stem]) > 1
    }
    image_by_key = {
        _get_pairing_key(path): path
        for stem in repeated_stems
        for path in reversed(images_by_stem[stem])
    }
    return [
        image_by_key.get(_get_pairing_key(path))
        if stem in repeated_stems
        else next(iter(images_by_stem[stem]), None)
        for path, stem in zip(label_paths, stems, strict=True)
    ]


def _get_pairing_key(path: str) -> tuple[str, ...]:
    """Return the path components that a label file shares with its image."""
    components = remove_suffix(path).split(os.sep)  # noqa: PTH206
    return tuple(name for name in components if name.lower() not in _ROLE_DIRECTORY_NAMES)
