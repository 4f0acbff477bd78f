"""Write checkpoints in each container format, without torch."""

import io
import json
import pickle
import struct
import sys
import types
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np

CONTAINERS = ["zip", "legacy", "pkl2", "pkl4", "pkl5", "safetensors"]
_STORAGE_NAMES = {"float32": "FloatStorage", "float16": "HalfStorage", "int64": "LongStorage"}
_SAFETENSORS_NAMES = {"float32": "F32", "float16": "F16", "int64": "I64"}


def _create_torch_modules():
    """Return stand-ins for the modules whose globals `torch.save` refers to."""
    modules = {name: types.ModuleType(name) for name in ("torch", "torch._utils")}
    names = [("torch", name) for name in _STORAGE_NAMES.values()]
    for module, name in [*names, ("torch._utils", "_rebuild_tensor_v2")]:
        setattr(modules[module], name, type(name, (), {"__module__": module}))
    return modules


def _pickle_like_torch(content, is_legacy):
    """Return the pickle of `content` with its arrays as torch tensors, and their storages."""
    modules, storages = _create_torch_modules(), {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            storage = types.SimpleNamespace(key=str(len(storages)))
            storages[storage.key] = array = value.copy()
            strides = tuple(stride // array.itemsize for stride in array.strides)
            arguments = (storage, 0, array.shape, strides, False, OrderedDict())
            return modules["torch._utils"]._rebuild_tensor_v2, arguments

        def persistent_id(self, value):
            if not isinstance(value, types.SimpleNamespace):
                return None
            array = storages[value.key]
            storage_type = getattr(modules["torch"], _STORAGE_NAMES[array.dtype.name])
            return ("storage", storage_type, value.key, "cpu", array.size, *[None] * is_legacy)

    with mock.patch.dict(sys.modules, modules):
        Pickler(pickled := io.BytesIO(), 2).dump(content)
    return pickled.getvalue(), storages


def _encode_safetensors(arrays):
    header, offset = {}, 0
    for name, array in arrays.items():
        header[name] = {
            "dtype": _SAFETENSORS_NAMES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [offset, offset := offset + array.nbytes],
        }
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(a.tobytes() for a in arrays.values())


def save_checkpoint(path, content, container="zip"):
    """Save `content`, whose tensors are NumPy arrays, in one of CONTAINERS. Returns `path`."""
    if container == "safetensors":
        path.write_bytes(_encode_safetensors(content))
    elif container.startswith("pkl"):
        path.write_bytes(pickle.dumps(content, int(container[-1])))
    elif container == "legacy":
        pickled, storages = _pickle_like_torch(content, is_legacy=True)
        header = [pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {})]
        arrays = [struct.pack("<q", array.size) + array.tobytes() for array in storages.values()]
        path.write_bytes(b"".join([*header, pickled, pickle.dumps(list(storages), 2), *arrays]))
    else:
        pickled, storages = _pickle_like_torch(content, is_legacy=False)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickled)
            for key, array in storages.items():
                archive.writestr(f"archive/data/{key}", array.tobytes())
    return path
