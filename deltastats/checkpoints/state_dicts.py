"""Find the detectors in a checkpoint's content, whatever wraps them.

A detector is a set of tensors whose keys share the prefix of a `backbone.` key. All three
frameworks have that module, so `module.`, `model.` and `ema.module.` need no list.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from deltastats.checkpoints.containers import as_tensor
from deltastats.checkpoints.inert_pickle import get_global_name
from deltastats.checkpoints.tensors import StoredTensor
from deltastats.utils.errors import InputError
from deltastats.utils.text import sanitize_text

_BACKBONE_KEY = re.compile(r"(|.*?\.)backbone\.")
_EMA_NAME = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
COMPILED_PREFIX = "_orig_mod."
"""`torch.compile` inserts this into the name of each parameter of a compiled module."""
_MAX_WRAPPER_DEPTH = 4


@dataclass(frozen=True)
class StateDict:
    """The tensors of one detector."""

    location: str
    """The wrappers' keys and the key prefix, such as `state_dict/module.`; empty if it is bare."""
    tensors: dict[str, StoredTensor]
    """By the key that the unwrapped, uncompiled model has, in the checkpoint's order."""

    @property
    def is_ema(self) -> bool:
        return bool(_EMA_NAME.search(self.location))

    def get_tensor(self, key: str) -> StoredTensor:
        if key not in self.tensors:
            raise InputError(f"has no layer {key}")
        return self.tensors[key]


def _iter_mappings(content: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield (location, dict) breadth first. A dict with several locations is yielded once."""
    level, visited_ids = [("", content)], set()
    for _ in range(_MAX_WRAPPER_DEPTH):
        children = []
        for location, value in level:
            if isinstance(value, dict) and id(value) not in visited_ids:
                visited_ids.add(id(value))
                yield location, value
                children += [(f"{location}{k}/", v) for k, v in value.items() if isinstance(k, str)]
        level = children


def find_state_dicts(content: Any) -> list[StateDict]:
    """Return every detector in `Checkpoint.content`, EMA copies included.

    Raises:
        InputError: If there is none.
    """
    state_dicts = []
    for location, mapping in _iter_mappings(content):
        tensors = {
            key.replace(COMPILED_PREFIX, ""): tensor
            for key, value in mapping.items()
            if isinstance(key, str) and (tensor := as_tensor(value))
        }
        for prefix in dict.fromkeys(m[1] for key in tensors if (m := _BACKBONE_KEY.match(key))):
            members = {
                k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)
            }
            state_dicts.append(StateDict(location + prefix, members))
    if state_dicts:
        return state_dicts
    if not isinstance(content, dict) and (name := get_global_name(content)):
        raise InputError(f"is a pickled {name}, which is code; save model.state_dict() instead")
    raise InputError("has no detector: no state dict in it has a layer named backbone.*")


def select_trained_state_dict(state_dicts: list[StateDict]) -> StateDict:
    """Return the detector that is not an EMA copy, or the only one."""
    candidates = [state_dict for state_dict in state_dicts if not state_dict.is_ema] or state_dicts
    if len(candidates) > 1:
        locations = sanitize_text(", ".join(candidate.location for candidate in candidates), 200)
        raise InputError(f"has {len(candidates)} detectors ({locations}); save one state dict")
    return candidates[0]
