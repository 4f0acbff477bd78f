"""Load any pickle as inert records, and write those records back as an equivalent pickle.

No global is imported or called. Each one becomes a new subclass of PickledObject, whose instances
store the arguments, items and state that the pickle supplies.
"""

import codecs
import copyreg
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

_MAPPING_GLOBALS = ("collections.OrderedDict", "collections.defaultdict")


class PickledObject:
    """The record of one call of the global `global_module`.`global_name`."""

    global_module: ClassVar[str]
    global_name: ClassVar[str]
    args: tuple[Any, ...]
    list_items: list[Any]
    dict_items: list[tuple[Any, Any]]
    state: Any = None
    is_call = False
    """True for the REDUCE opcode, and False for NEWOBJ, which calls only `__new__`."""

    def __new__(cls, *args: Any) -> "PickledObject":
        instance = super().__new__(cls)
        instance.args, instance.list_items, instance.dict_items = args, [], []
        return instance

    def __init__(self, *args: Any) -> None:
        self.is_call = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.dict_items.append((key, value))

    def extend(self, values: Iterable[Any]) -> None:
        self.list_items += values

    def __reduce__(self) -> tuple[Any, ...]:
        items = self.items() if isinstance(self, dict) else self.dict_items
        create: Any = type(self) if self.is_call else copyreg.__newobj__  # type: ignore[attr-defined]
        args = self.args if self.is_call else (type(self), *self.args)
        return create, args, self.state, iter(self.list_items), iter(items)


class _PickledMapping(PickledObject, dict[Any, Any]):
    """An OrderedDict or defaultdict, which callers read and modify as a dict."""

    __setitem__ = dict.__setitem__


class ArrayBytes(bytearray):
    """The writable content of a NumPy array. It is pickled as bytes, which NumPy requires."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if protocol >= 3:
            return bytes, (bytes(self),)
        return codecs.encode, (self.decode("latin-1"), "latin1")


def get_global_name(value: Any) -> str | None:
    """Return `module.name` for a PickledObject or its class, and None for any other value."""
    stub = value if isinstance(value, type) else type(value)
    return f"{stub.global_module}.{stub.global_name}" if issubclass(stub, PickledObject) else None


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise pickle.UnpicklingError(f"invalid global name {module!r}, {name!r}")
        base = _PickledMapping if f"{module}.{name}" in _MAPPING_GLOBALS else PickledObject
        return type("Stub", (base,), {"global_module": module, "global_name": name})


# Only the Python implementation can write a global without importing it.
class _InertPickler(pickle._Pickler):
    def save_global(self, obj: Any, name: str | None = None) -> None:
        if get_global_name(obj):
            self.write(pickle.GLOBAL + f"{obj.global_module}\n{obj.global_name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save_global(obj, name)  # type: ignore[misc]


def load_inert(file: IO[bytes], load_reference: Callable[[Any], Any] | None = None) -> Any:
    """Load the next pickle in `file`. `load_reference` resolves its persistent ids."""
    methods = {"persistent_load": staticmethod(load_reference)} if load_reference else {}
    return type("Unpickler", (_InertUnpickler,), methods)(file, encoding="latin1").load()


def dump_inert(
    value: Any,
    file: IO[bytes],
    protocol: int,
    get_reference: Callable[[Any], Any] = lambda value: None,
) -> None:
    """Pickle a result of `load_inert`. `get_reference` returns a value's persistent id, or None."""
    methods = {"persistent_id": staticmethod(get_reference)}
    type("Pickler", (_InertPickler,), methods)(file, protocol).dump(value)
