"""The file formats of checkpoints: both of `torch.save`, safetensors, and a plain pickle.

Example:
    checkpoint = read_checkpoint(Path("model.pth"))
    bias = as_tensor(checkpoint.content["model"]["head.bias"])
    bias.write_values(bias.read_values() * 2)
    checkpoint.write(output_file)  # The same format, with every other entry unchanged.
"""

import io
import json
import pickle
import struct
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from deltastats.checkpoints.inert_pickle import ArrayBytes, dump_inert, get_global_name, load_inert
from deltastats.checkpoints.tensors import BFLOAT16, StoredTensor, get_storage_dtype
from deltastats.utils.errors import InputError, prefix_errors

_DTYPES = [
    # NumPy's name, torch's storage class, safetensors' name
    ("float64", "Double", "F64"),
    ("float32", "Float", "F32"),
    ("float16", "Half", "F16"),
    (BFLOAT16, "BFloat16", "BF16"),
    ("int64", "Long", "I64"),
    ("int32", "Int", "I32"),
    ("int16", "Short", "I16"),
    ("int8", "Char", "I8"),
    ("uint8", "Byte", "U8"),
    ("bool", "Bool", "BOOL"),
]
_DTYPE_BY_STORAGE = {f"{storage}Storage": dtype for dtype, storage, _ in _DTYPES}
_DTYPE_BY_SAFETENSORS_NAME = {name: dtype for dtype, _, name in _DTYPES}
_TORCH_PROTOCOL = 2
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_ZIP_ALIGNMENT = 64
_MAX_ZIP_EXPANSION = 8
"""Maximum ratio of an archive's content to its size. `torch.save` does not compress."""
_UINT64 = struct.Struct("<Q")


@contextmanager
def _reporting_corruption() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:  # pickle and zipfile document no closed list of errors.
        raise InputError(
            "is truncated, or is not a checkpoint from torch.save, safetensors or Detectron2 "
            f"({type(error).__name__}: {error})"
        ) from None


@dataclass(eq=False)
class _Storage:
    """The bytes behind torch tensors, and their persistent id: "storage", class, key, …"""

    reference: tuple[Any, ...]
    buffer: bytearray = field(default_factory=bytearray)

    @property
    def dtype_name(self) -> str:
        if (name := self.reference[1].global_name) not in _DTYPE_BY_STORAGE:
            raise InputError(f"has a tensor in a {name}, which is not supported")
        return _DTYPE_BY_STORAGE[name]


class Checkpoint(ABC):
    """A loaded checkpoint. `content` and its tensors may be modified before `write`."""

    content: Any
    """Dicts, lists and scalars as they were saved. Any other value is a PickledObject."""

    @abstractmethod
    def write(self, file: IO[bytes]) -> None:
        """Write the checkpoint to the seekable `file`, in the format that it was read from."""


class _TorchCheckpoint(Checkpoint):
    def _load_content(self, file: IO[bytes]) -> None:
        self._storages: dict[str, _Storage] = {}
        self.content = load_inert(file, self._load_storage)

    def _load_storage(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] != "storage":
            raise InputError("is a pickled model, which is code; save model.state_dict() instead")
        return self._storages.setdefault(reference[2], _Storage(reference))

    def _dump_content(self, file: IO[bytes]) -> None:
        def get_reference(value: Any) -> Any:
            return value.reference if isinstance(value, _Storage) else None

        dump_inert(self.content, file, _TORCH_PROTOCOL, get_reference)


class _TorchZip(_TorchCheckpoint):
    """The default since torch 1.6: NAME/data.pkl, and NAME/data/KEY for each storage."""

    def __init__(self, file: IO[bytes], file_size: int) -> None:
        with zipfile.ZipFile(file) as archive:
            if sum(info.file_size for info in archive.infolist()) > _MAX_ZIP_EXPANSION * file_size:
                raise InputError(f"expands to over {_MAX_ZIP_EXPANSION} times its size")
            self._records = {name: bytearray(archive.read(name)) for name in archive.namelist()}
        self._root = next(iter(self._records)).partition("/")[0]
        if f"{self._root}/constants.pkl" in self._records:
            raise InputError("is TorchScript, which is code; save model.state_dict() instead")
        if self._records.get(f"{self._root}/byteorder", b"little") != b"little":
            raise InputError("is big-endian, which is not supported")
        self._load_content(io.BytesIO(self._records[f"{self._root}/data.pkl"]))
        for key, storage in self._storages.items():
            storage.buffer = self._records[f"{self._root}/data/{key}"]

    def write(self, file: IO[bytes]) -> None:
        self._dump_content(pickled := io.BytesIO())
        records = self._records | {f"{self._root}/data.pkl": pickled.getvalue()}
        # This record lets torch compute the offsets that its own writer would have produced.
        records.pop(f"{self._root}/.format_version", None)
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in records.items():
                # An extra field aligns the content, for torch.load(mmap=True).
                info = zipfile.ZipInfo(name)
                info.CRC = 0
                padding = -(file.tell() + len(info.FileHeader()) + 4) % _ZIP_ALIGNMENT
                info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
                archive.writestr(info, content)


class _TorchLegacy(_TorchCheckpoint):
    """Three header pickles, the content, the storage keys, then each storage with its length."""

    def __init__(self, file: IO[bytes]) -> None:
        self._header = [_LEGACY_MAGIC_NUMBER, load_inert(file), load_inert(file)]
        self._load_content(file)
        self._keys = load_inert(file)
        for key in self._keys:
            storage = self._storages[key]
            (element_count,) = _UINT64.unpack(file.read(_UINT64.size))
            byte_count = element_count * get_storage_dtype(storage.dtype_name).itemsize
            storage.buffer = bytearray(file.read(byte_count))
            if len(storage.buffer) != byte_count:
                raise EOFError(f"storage {key} is incomplete")

    def write(self, file: IO[bytes]) -> None:
        for value in self._header:
            dump_inert(value, file, _TORCH_PROTOCOL)
        self._dump_content(file)
        dump_inert(self._keys, file, _TORCH_PROTOCOL)
        for storage in map(self._storages.__getitem__, self._keys):
            item_size = get_storage_dtype(storage.dtype_name).itemsize
            file.write(_UINT64.pack(len(storage.buffer) // item_size))
            file.write(storage.buffer)


class _Pickle(Checkpoint):
    """Detectron2's .pkl, whose tensors are NumPy arrays."""

    def __init__(self, content: Any, protocol: int) -> None:
        self.content, self._protocol = content, protocol

    def write(self, file: IO[bytes]) -> None:
        dump_inert(self.content, file, self._protocol)


class SafetensorsCheckpoint(Checkpoint):
    """`content` is a flat state dict whose keys are fixed. New entries go in `metadata`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._header = json.loads(file.read(_UINT64.unpack(file.read(_UINT64.size))[0]))
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self._buffer = bytearray(file.read())
        self.content = {
            name: StoredTensor.from_buffer(
                memoryview(self._buffer)[slice(*entry["data_offsets"])],
                _DTYPE_BY_SAFETENSORS_NAME[entry["dtype"]],
                tuple(entry["shape"]),
            )
            for name, entry in self._header.items()
        }

    def write(self, file: IO[bytes]) -> None:
        metadata = {"__metadata__": self.metadata} if self.metadata else {}
        header = json.dumps(metadata | self._header).encode()
        header += b" " * (-len(header) % _UINT64.size)
        file.write(_UINT64.pack(len(header)) + header)
        file.write(self._buffer)


def read_checkpoint(path: Path) -> Checkpoint:
    """Load the checkpoint at `path` into memory. Its format is detected from its content.

    Raises:
        InputError: If the file is unreadable, truncated or in no supported format.
    """
    with prefix_errors(path), path.open("rb") as file, _reporting_corruption():
        head, file_size = file.read(9), path.stat().st_size
        file.seek(0)
        if head.startswith(b"PK\x03\x04"):
            return _TorchZip(file, file_size)
        if head[4:] == b"\0\0\0\0{":
            return SafetensorsCheckpoint(file)
        if (content := load_inert(file)) == _LEGACY_MAGIC_NUMBER:
            return _TorchLegacy(file)
        return _Pickle(content, head[1] if head.startswith(pickle.PROTO) else _TORCH_PROTOCOL)


def _view_numpy_array(content: Any, dtype: Any, shape: Any, order: Any) -> StoredTensor | None:
    if dtype.args[0][0] not in "biuf":
        return None
    values = np.frombuffer(content, np.dtype(dtype.args[0]).newbyteorder(dtype.state[1]))
    return StoredTensor(values.reshape(shape, order=order))


def _make_writable(content: Any) -> ArrayBytes:
    """Protocols before 3 store bytes as a Latin-1 string, or as a call that encodes one."""
    if get_global_name(content):
        content = content.args[0] if content.args else b""
    if isinstance(content, str):
        content = content.encode("latin-1")
    return content if isinstance(content, ArrayBytes) else ArrayBytes(memoryview(content))


def as_tensor(value: Any) -> StoredTensor | None:
    """Return a view of `value`, a part of `Checkpoint.content`; None if it is not a tensor."""
    with _reporting_corruption():
        match (get_global_name(value) or "").replace("numpy._core", "numpy.core"):
            case "torch._utils._rebuild_parameter":
                return as_tensor(value.args[0])
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                storage, offset, shape, strides = value.args[:4]
                return StoredTensor.from_buffer(
                    storage.buffer, storage.dtype_name, shape, offset, strides
                )
            # The immutable bytes of an array are replaced, so that its view is writable.
            case "numpy.core.multiarray._reconstruct" if not isinstance(value.state[-1], list):
                version, shape, dtype, is_fortran, content = value.state
                value.state = (version, shape, dtype, is_fortran, _make_writable(content))
                return _view_numpy_array(value.state[-1], dtype, shape, "F" if is_fortran else "C")
            case "numpy.core.numeric._frombuffer":
                value.args = (_make_writable(value.args[0]), *value.args[1:])
                return _view_numpy_array(*value.args)
    return value if isinstance(value, StoredTensor) else None
