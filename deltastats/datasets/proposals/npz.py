"""`.npz` files with image_id, boxes and perhaps features, read as a stream."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from deltastats.datasets.dataset import Images
from deltastats.datasets.json_file import get_max_decompressed_size, make_size_limit_error
from deltastats.datasets.proposals.proposal_file import (
    ProposalFile,
    make_array_reader,
    match_runs_by_id,
)
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array, find_run_offsets

_IDS_PER_READ = 1 << 18


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    archive_errors = (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        SyntaxError,
        TokenError,
    )
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (*archive_errors, ValueError) as error:
        raise InputError(f"is a cut-off or damaged .npz file ({error}); write it again") from None


class _ArchiveArray:
    """One array of the archive. Calling it streams its rows, as a `RowReader`."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.entry = path, f"{key}.npy"
        with _open_archive(path) as archive, archive.open(self.entry) as stream:
            self.shape, self.fortran_order, self.dtype = self._read_header(stream)
            size = archive.getinfo(self.entry).file_size
        if self.dtype.kind not in ("iufSU" if key == "image_id" else "iuf") or not self.shape:
            raise InputError(f"has {key} of type {self.dtype}; save it as a plain array")
        if math.prod(self.shape) * self.dtype.itemsize > size:
            raise InputError(f"is damaged: {key} is shorter than its header says")
        if size > get_max_decompressed_size(path.stat().st_size):
            raise make_size_limit_error()

    @staticmethod
    def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        if is_version_1:
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)

    def __call__(self, counts: Sequence[int]) -> Iterator[Array]:
        row_shape = self.shape[1:]
        with _open_archive(self.path) as archive, archive.open(self.entry) as stream:
            if self.fortran_order:
                yield from make_array_reader(np.lib.format.read_array(stream, allow_pickle=False))(
                    counts
                )
                return
            self._read_header(stream)
            for count in counts:
                content = stream.read(count * math.prod(row_shape) * self.dtype.itemsize)
                yield np.frombuffer(content, self.dtype).reshape(count, *row_shape)


def _find_id_runs(ids: _ArchiveArray) -> tuple[Array, Array]:
    """Return the id and the length of each run of equal ids."""
    block_count, remainder = divmod(ids.shape[0], _IDS_PER_READ)
    values, lengths = [], []
    for block in ids([_IDS_PER_READ] * block_count + [remainder]):
        offsets = find_run_offsets(block.ravel())
        values.append(block.take(offsets[:-1]))
        lengths.append(np.diff(offsets))
    starts = find_run_offsets(run_ids := np.concatenate(values))[:-1]
    return run_ids.take(starts), np.add.reduceat(np.concatenate(lengths), starts)


def read_npz(path: Path, images: Images) -> ProposalFile:
    """Open an archive with the arrays image_id (N,), boxes (N, 4) and optionally features."""
    with _open_archive(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not {"image_id", "boxes"} <= set(keys):
        raise InputError(
            f"needs the arrays image_id (N) and boxes (N×4), and has {', '.join(keys) or 'none'}"
        )
    ids, boxes = _ArchiveArray(path, "image_id"), _ArchiveArray(path, "boxes")
    if boxes.shape != (ids.shape[0], 4) or ids.shape[1:] not in ((), (1,)):
        raise InputError(f"has image_id {ids.shape} and boxes {boxes.shape}, not N and N×4")
    file = match_runs_by_id(*_find_id_runs(ids), boxes, images)
    if "features" in keys:
        file.read_features = features = _ArchiveArray(path, "features")
        if len(features.shape) != 2 or features.shape[0] != ids.shape[0] or not features.shape[1]:
            raise InputError(f"has features {features.shape}, not {ids.shape[0]}×D")
    return file
