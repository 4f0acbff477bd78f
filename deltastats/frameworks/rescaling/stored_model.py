"""Convert every state dict in a checkpoint's content, and the entries that depend on them.

The content is what `torch.load` or `read_checkpoint` returns. The new coders are recorded in each
state dict's `_metadata` attribute, which `torch.save` keeps and `load_state_dict` ignores.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from deltastats.checkpoints.containers import Checkpoint, SafetensorsCheckpoint, as_tensor
from deltastats.checkpoints.inert_pickle import PickledObject
from deltastats.frameworks.mmdet.stage_paths import format_coder_statement
from deltastats.frameworks.mmdet.stored_config import read_stored_recipe
from deltastats.frameworks.rescaling.conversion import CoderChange, Coders, convert_layer
from deltastats.frameworks.rescaling.layers import detect_framework, find_regression_layers
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import sanitize_text

MARKER_KEY = "deltastats_rescale"
_MAX_WRAPPER_DEPTH = 16

KeyPath = tuple[Any, ...]
"""The keys and list indices that lead from the content to one of its entries."""


def encode_marker(coders: Coders) -> str:
    return msgspec.json.encode(coders).decode()


def decode_marker(text: Any) -> Coders:
    """Return the coders that an earlier conversion recorded under MARKER_KEY."""
    try:
        return msgspec.json.decode(text, type=Coders)
    except (msgspec.DecodeError, TypeError) as error:
        raise InputError(f"its {MARKER_KEY} entry is invalid: {error}") from None


def read_header_marker(checkpoint: Checkpoint) -> Coders | None:
    """Return the coders in a safetensors header, whose state dict can have no attributes."""
    metadata = checkpoint.metadata if isinstance(checkpoint, SafetensorsCheckpoint) else {}
    return decode_marker(metadata[MARKER_KEY]) if MARKER_KEY in metadata else None


def _get_attributes(state_dict: Any) -> dict[str, Any]:
    if isinstance(state_dict, PickledObject):
        return state_dict.state or {}
    return getattr(state_dict, "__dict__", {})


def _copy_with_marker(state_dict: Mapping[Any, Any], marker: str) -> dict[Any, Any]:
    result, attributes = OrderedDict(state_dict), _get_attributes(state_dict)
    metadata = OrderedDict(attributes.get("_metadata") or {}) | {MARKER_KEY: {"coders": marker}}
    vars(result).update(attributes, _metadata=metadata)
    return result


def _get_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of any kind of tensor, and None for another value."""
    if isinstance(value, np.ndarray) or hasattr(value, "new_tensor"):
        return tuple(value.shape)
    return tensor.shape if (tensor := as_tensor(value)) else None


def _replace_values(tensor: Any, values: Array) -> Any:
    """Return a tensor like `tensor` with `values`. Only that of a loaded file is modified."""
    if stored := as_tensor(tensor):
        stored.write_values(values)
        return tensor
    if isinstance(tensor, np.ndarray):
        return values.astype(tensor.dtype)
    return tensor.new_tensor(values)


def _format_path(path: KeyPath) -> str:
    return sanitize_text("/".join(map(str, path)), 100)


def _iter_dicts(content: Any) -> Iterator[tuple[KeyPath, dict[Any, Any]]]:
    """Yield each dict under nested dicts and lists. A shared container is expanded once."""
    pending: list[tuple[KeyPath, Any]] = [((), content)]
    visited_ids = set()
    for path, value in pending:
        if isinstance(value, dict):
            yield path, value
        if id(value) not in visited_ids and len(path) < _MAX_WRAPPER_DEPTH:
            visited_ids.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [
                ((*path, key), item) for key, item in items if isinstance(item, dict | list)
            ]


def _replace_entry(container: Any, path: KeyPath, value: Any) -> Any:
    """Return `container` with `value` at `path`, copying only the containers on that path."""
    if not path:
        return value
    result = copy.copy(container)
    result[path[0]] = _replace_entry(container[path[0]], path[1:], value)
    return result


@dataclass
class ConversionResult:
    content: Any
    converted_paths: list[str] = field(default_factory=list)
    """The location of each converted state dict. That of a bare state dict is empty."""
    reset_optimizer_paths: list[str] = field(default_factory=list)
    updated_config_paths: list[str] = field(default_factory=list)


class StoredModel:
    """The state dicts, optimizer states and MMEngine configs in a checkpoint's content."""

    def __init__(self, content: Any) -> None:
        if not isinstance(content, dict):
            raise InputError(
                "expected a state dict, or a dict that contains one; save model.state_dict()"
            )
        self._content = content
        dicts = list(_iter_dicts(content))
        distinct_dicts = {id(entries): entries for _, entries in dicts}
        if not (framework := detect_framework(k for d in distinct_dicts.values() for k in d)):
            raise InputError(
                "found no box regression layer of torchvision, Detectron2 or MMDetection"
            )
        self.framework = framework
        layers = {key: find_regression_layers(d, framework) for key, d in distinct_dicts.items()}
        self._state_dicts = [(path, d, layers[id(d)]) for path, d in dicts if layers[id(d)]]
        self._optimizers = [
            (path, d) for path, d in dicts if d.get("state") and "param_groups" in d
        ]
        # MMEngine stores the config's text twice, and DetInferencer builds the model from it.
        self._configs = {
            (*path, "cfg"): entries["cfg"]
            for path, entries in dicts
            if framework == "mmdet"
            and path in (("meta",), ("message_hub", "runtime_info"))
            and isinstance(entries.get("cfg"), str)
        }

    @property
    def stage_names(self) -> list[str]:
        return [layer.stage_name for _, _, layers in self._state_dicts for layer in layers]

    def read_marker(self) -> Coders | None:
        """Return the coders that an earlier conversion recorded, if there was one."""
        for _, state_dict, _ in self._state_dicts:
            if entry := (_get_attributes(state_dict).get("_metadata") or {}).get(MARKER_KEY):
                return decode_marker(entry.get("coders"))
        return None

    def read_config_recipe(self) -> RecipeSpec | None:
        """Return the detector of the stored MMDetection config, if there is a readable one."""
        return next(map(read_stored_recipe, self._configs.values()), None)

    def _require_no_unnamed_copy(self, shapes: set[tuple[int, ...]]) -> None:
        """Raise InputError for a copy of a layer outside the state dicts, as in a list of EMAs."""
        visited_ids = {id(entries) for _, entries, *_ in (*self._state_dicts, *self._optimizers)}
        pending = [] if id(self._content) in visited_ids else list(self._content.items())
        for key, value in pending:
            if id(value) in visited_ids or inspect.isclass(value) or inspect.ismodule(value):
                continue
            visited_ids.add(id(value))
            if (shape := _get_shape(value)) in shapes:
                raise InputError(
                    f"its entry {sanitize_text(key, 100)} has a tensor with the shape {shape} of a "
                    "regression layer, but not its name, so it cannot be converted; remove that "
                    "entry, or save it as a state dict"
                )
            if isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                pending += [(key, item) for item in items]
            elif shape is None:
                pending.append((key, getattr(value, "__dict__", None)))

    def convert(self, changes: Mapping[str, CoderChange], coders: Coders) -> ConversionResult:
        """Return the content with `changes` applied, and `coders` recorded as its marker."""
        # Tied tensors of a loaded file share memory, so all are read before any is written.
        new_values = [
            {
                key: values
                for layer in layers
                if layer.stage_name in changes
                for key, values in convert_layer(entries, layer, changes[layer.stage_name]).items()
            }
            for _, entries, layers in self._state_dicts
        ]
        self._require_no_unnamed_copy(
            {values.shape for by_key in new_values for values in by_key.values() if values.ndim > 1}
        )
        result = ConversionResult(self._content)
        for (path, entries, _), values_by_key in zip(self._state_dicts, new_values, strict=True):
            state_dict = _copy_with_marker(entries, encode_marker(coders))
            state_dict |= {
                key: _replace_values(entries[key], v) for key, v in values_by_key.items()
            }
            result.content = _replace_entry(result.content, path, state_dict)
            result.converted_paths.append(_format_path(path))
        # The new weights change the gradient of every shared layer, so no moment estimate has an
        # exact conversion. An optimizer initializes a missing state on its next step.
        for path, _ in self._optimizers:
            result.content = _replace_entry(result.content, (*path, "state"), {})
            result.reset_optimizer_paths.append(_format_path(path))
        for path, text in self._configs.items():
            lines = [format_coder_statement(n, c.new.means, c.new.stds) for n, c in changes.items()]
            result.content = _replace_entry(result.content, path, "\n".join([text, *lines, ""]))
            result.updated_config_paths.append(_format_path(path))
        return result
