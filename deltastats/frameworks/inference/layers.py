"""The torch operations that the three frameworks share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import torch

from deltastats.frameworks.inference.interface import ModelSpec
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_truncated_list, sanitize_text

_UNUSED_KEY_PARTS = (".num_batches_tracked", ".cell_anchors.")
"""Buffers that only some library versions save, and that do not affect inference."""
_MISMATCH_REMEDY = "pass the --config or --preset that it was trained with"


def select_device(name: str | None) -> Any:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    # A build without the backend raises AssertionError or ImportError.
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"device {name!r} is not available: {reason}") from None
    return device


@contextmanager
def building_model() -> Iterator[None]:
    """Convert a framework's errors, and keep it away from standard output and the global RNG."""
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"its model cannot be built ({type(error).__name__}: {sanitize_text(error, 300)}). "
            "Configs are never run, so for a class of your own, import its module and call "
            "deltastats.compute"
        ) from None


def load_layers(model: Any, spec: ModelSpec, prefixes: Sequence[str]) -> None:
    """Load the layers under `prefixes`, and prepare `model` for inference on the device.

    Raises:
        InputError: Unless those layers are finite, and the same in the model and the checkpoint.
    """

    def select_keys(keys: Any) -> list[str]:
        return [
            key
            for key in keys
            if key.startswith(tuple(prefixes)) and not any(p in key for p in _UNUSED_KEY_PARTS)
        ]

    model_state, state = model.state_dict(), {}
    for key in select_keys(spec.state_dict.tensors):
        values = spec.state_dict.tensors[key].read_values()
        if key in model_state and values.shape != (shape := tuple(model_state[key].shape)):
            raise InputError(
                f"its layer {key} has shape {values.shape}, and {spec.recipe.name} expects "
                f"{shape}; {_MISMATCH_REMEDY}"
            )
        if not np.isfinite(values).all():
            raise InputError(f"its layer {key} has NaN or infinite values: training had diverged")
        state[key] = torch.from_numpy(values)
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError as error:  # The shape of a key that the framework renames while loading.
        raise InputError(f"{' '.join(str(error).split())} To fix, {_MISMATCH_REMEDY}") from None
    for problem, keys in (
        (f"lacks layers that {spec.recipe.name} has", result.missing_keys),
        (f"has layers that {spec.recipe.name} lacks", result.unexpected_keys),
    ):
        if keys := select_keys(keys):
            names = format_truncated_list(keys, 3, max_length=200)
            raise InputError(f"{problem}: {names}; {_MISMATCH_REMEDY}")
    model.requires_grad_(False).eval()


def convert_image(pixels: Array, device: Any) -> Any:
    """Return an (H, W, 3) array as a (3, H, W) tensor on `device`."""
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()).to(device)
