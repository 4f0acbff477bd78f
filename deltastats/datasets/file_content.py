"""The bytes of a file, read one slice at a time."""

import os
from pathlib import Path

from deltastats.utils.errors import InputError


def _get_version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class FileContent:
    """A regular file that supports `len` and slicing like `bytes`, and can be pickled.

    Unlike a memory map, which ends the process with SIGBUS if the file is truncated, a slice
    raises InputError if the file has changed since this object was created.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
        self._size, self._version = status.st_size, _get_version(status)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, end, _ = span.indices(self._size)
        with self._path.open("rb") as file:
            file.seek(start)
            content = file.read(end - start)
            if _get_version(os.fstat(file.fileno())) != self._version:
                raise InputError("changed while it was being read; run the command again")
        return content


Content = bytes | FileContent
"""`content[:]` returns all bytes of either type."""
