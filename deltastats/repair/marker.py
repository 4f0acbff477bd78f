"""The marker by which `fix` recognizes its own copies. It is the first key of the file:

    {"deltastats_fix": {"source":"train.json","source_id":"5d41402a","checksum":"9e107d9d"},
    "images": […], …}

Data loaders ignore unknown top-level keys. Editing the file invalidates the checksum.
"""

import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from deltastats.utils.files import PathLike

MARKER_KEY = "deltastats_fix"
COPY_DESCRIPTION = "an unedited copy that fix made from the same source and split"
_PREFIX = b'{"%s": ' % MARKER_KEY.encode()
_HEADER = re.compile(re.escape(_PREFIX) + rb'(\{.*?"checksum":"\w{8}"\}),')
_MAX_HEADER_BYTES = 1 << 14
_CHUNK_BYTES = 1 << 24


class Marker(msgspec.Struct):
    source: str
    """The name of the source, for human readers."""
    source_id: str
    """A hash of the source's path relative to the copy, and of the split. It hides the path."""
    checksum: str
    """The CRC-32 of all bytes that follow the marker."""


def compute_checksum(chunks: Iterable[bytes | memoryview]) -> str:
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _parse_header(head: bytes) -> tuple[Marker, int] | None:
    """Return the marker at the start of `head` and the offset of the next byte, or None."""
    if (match := _HEADER.match(head[:_MAX_HEADER_BYTES])) is None:
        return None
    try:
        return msgspec.json.decode(match[1], type=Marker), match.end()
    except ValueError:
        return None


def split_marker(content: bytes) -> tuple[Marker | None, bytes]:
    """Return the marker and the unmarked content of an unedited copy; else (None, content)."""
    if header := _parse_header(content):
        marker, offset = header
        body = memoryview(content)[offset:]
        if compute_checksum([body]) == marker.checksum:
            return marker, b"{" + body
    return None, content


def has_marker(path: Path) -> bool:
    """Return True if the file starts with a marker. The checksum is not verified."""
    with path.open("rb") as file:
        return _parse_header(file.read(_MAX_HEADER_BYTES)) is not None


def _resolve_directory(path: Path) -> str:
    return os.path.realpath(path.absolute().parent)


@dataclass(frozen=True)
class FixSource:
    """The annotations from which a copy was made."""

    name: str
    location: Path | str
    """The source's path, or the checksum of its content if it is a pipe or an object."""
    split: str | None
    annotation_count: int
    input_paths: list[PathLike]
    """Every file that was read. No output may replace one."""
    marker: Marker | None
    """The source's own marker, if it is an unedited copy."""

    def _identify(self, output: Path) -> tuple[str, str]:
        """Return the marker's `source` and `source_id`, which survive moving the project."""
        location, output_directory = self.location, _resolve_directory(output)
        if isinstance(location, Path):
            # A copy of a copy keeps the original's identity, so that a second run is a no-op.
            if self.marker and _resolve_directory(location) == output_directory:
                return self.marker.source, self.marker.source_id
            try:
                relative_path = os.path.relpath(os.path.realpath(location), output_directory)
                location = Path(relative_path).as_posix()
            except ValueError:  # Windows has no relative path between two drives.
                location = str(location)
        return self.name, compute_checksum([os.fsencode(f"{location}\n{self.split or ''}")])

    def add_marker(self, content: bytes, output: Path) -> list[bytes]:
        """Return the chunks of the file that stores the JSON object `content` at `output`."""
        body = content[content.index(b"{") + 1 :]
        marker = Marker(*self._identify(output), compute_checksum([body]))
        return [_PREFIX + msgspec.json.encode(marker) + b",", body]

    def is_own_copy(self, path: Path) -> bool:
        """Return True if `path` is an unedited copy of this source and split."""
        with path.open("rb") as file:
            if (header := _parse_header(file.read(_MAX_HEADER_BYTES))) is None:
                return False
            marker, offset = header
            file.seek(offset)
            chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
            is_same_source = marker.source_id == self._identify(path)[1]
            return is_same_source and compute_checksum(chunks) == marker.checksum
