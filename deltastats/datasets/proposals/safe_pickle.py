"""Reading a pickle as data. Each global that it may load maps to an inert stub defined here."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

_MAX_EXPANSION = 8
"""Maximum ratio of loaded size to file size. Real dumps reach about 2 with old protocols."""
_BASE_LIMIT_BYTES = 1 << 22
_POINTER_BYTES = 8


class InertObject:
    """A stub for a pickled object that stores its arguments and state, and runs no code."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _build_array(content: Any, dtype: InertObject, shape: Any = (-1,), order: Any = "C") -> Array:
    """Build a numeric or string array. NumPy's constructors would also build object pointers."""
    code, byte_order = dtype.args[0], dtype.state[1]
    if not re.fullmatch(r"[biufSU]\d+", code) or byte_order not in ("<", ">", "|", "="):
        raise InputError(f"holds an array of type {code}, which is refused; save plain numbers")
    return np.frombuffer(content, byte_order + code).reshape(shape, order=order)


class _PickledArray(InertObject):
    to_bytes: Callable[[Any], Any]

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran_order, content = state
        self.state = _build_array(
            self.to_bytes(content), dtype, shape, "F" if fortran_order else "C"
        )


def unwrap_array(value: Any) -> Any:
    """Return the array that `value` is a stub for, or else `value` itself."""
    return value.state if isinstance(value, _PickledArray) else value


class _SizeLimit:
    """Limits the loaded size of a pickle, which can refer to one value any number of times."""

    def __init__(self, file_size: int) -> None:
        self.remaining_bytes = _BASE_LIMIT_BYTES + _MAX_EXPANSION * file_size

    def add_bytes(self, size: int) -> None:
        self.remaining_bytes -= size
        if self.remaining_bytes < 0:
            raise InputError(
                f"is a pickle that expands to over {_MAX_EXPANSION} times its size, by repeating "
                "its values; save the boxes as .npz"
            )

    def to_bytes(self, text: Any) -> Any:
        """Return `text` as bytes. Old protocols store bytes as Latin-1 strings."""
        if isinstance(text, str):
            self.add_bytes(len(text))
            return text.encode("latin-1")
        return text

    def add_value(self, value: Any) -> None:
        """Count the size of `value` as if none of its parts were shared."""
        pending = [value]
        while pending:
            match value := pending.pop():
                case np.ndarray():
                    self.add_bytes(value.nbytes)
                case str() | bytes():
                    self.add_bytes(len(value))
                case InertObject():
                    self.add_bytes(_POINTER_BYTES)
                    pending.append(value.state)
                case dict():
                    self.add_bytes(_POINTER_BYTES)
                    pending += value.items()
                case list() | tuple() | set() | frozenset():
                    self.add_bytes(_POINTER_BYTES * len(value))
                    pending += value


def _create_stubs(size_limit: _SizeLimit) -> dict[str, Any]:
    """Return the stub of each allowed global. They are new per file: a pickle can mutate them."""
    inert_type = type("Object", (InertObject,), {})
    array = type("Array", (_PickledArray,), {"to_bytes": staticmethod(size_limit.to_bytes)})
    return {
        "numpy.ndarray": inert_type,
        "numpy.dtype": inert_type,
        "numpy.core.multiarray._reconstruct": array,
        "numpy.core.multiarray.scalar": lambda dtype, raw: _build_array(
            size_limit.to_bytes(raw), dtype
        ).item(),
        "numpy.core.numeric._frombuffer": lambda *args: _build_array(*args),
        "_codecs.encode": lambda text, _: size_limit.to_bytes(text),
        "builtins.bytes": lambda: b"",
        "builtins.set": inert_type,
        "collections.OrderedDict": lambda: {},
        "mmengine.structures.instance_data.InstanceData": inert_type,
        "detectron2.structures.boxes.BoxMode": lambda mode: mode,
    }


class _Unpickler(pickle.Unpickler):
    allowed: dict[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy._core", "numpy.core")
        qualified_name = qualified_name.replace("__builtin__", "builtins")
        if qualified_name not in self.allowed:
            raise InputError(
                f"is a pickle that refers to {module}.{name}, which is refused: only lists, dicts "
                "and NumPy arrays are read. Save the boxes as .npz"
            )
        return self.allowed[qualified_name]


def unpickle(path: Path) -> Any:
    """Load the pickle at `path` without running code. Raises InputError for any other global."""
    with path.open("rb") as file:
        unpickler = _Unpickler(file, encoding="latin1")
        size_limit = _SizeLimit(path.stat().st_size)
        unpickler.allowed = _create_stubs(size_limit)
        try:
            content = unpickler.load()
            size_limit.add_value(content)
            return content
        except InputError:
            raise
        except Exception as error:  # The pickle module documents no closed list of errors.
            raise InputError(
                "is cut off, or is not a proposal file: .npz, COCO results JSON, a Detectron2 or "
                f"MMDetection pickle, or .mat ({type(error).__name__}: {error})"
            ) from None
