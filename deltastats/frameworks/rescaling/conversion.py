"""The affine map from one box coder's regression targets to another's.

A regressor predicts `(delta - means) * weights`, so other weights or means are an affine change of
its last layer, and the decoded boxes stay the same.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from deltastats.checkpoints.containers import as_tensor
from deltastats.frameworks import snippet_values
from deltastats.frameworks.rescaling.layers import RegressionLayer
from deltastats.recipe.fields import Positive
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_numbers, sanitize_text

_COORDINATE_COUNT = 4
_ONE_PER_COORDINATE = Meta(min_length=_COORDINATE_COUNT, max_length=_COORDINATE_COUNT)
_RELATIVE_TOLERANCE = 1e-5
"""Exported values have six significant digits."""


class CoderValues(NamedTuple):
    """The weights and means of one stage's box coder, in the order dx, dy, dw, dh."""

    weights: Annotated[tuple[Positive, ...], _ONE_PER_COORDINATE]
    means: Annotated[tuple[float, ...], _ONE_PER_COORDINATE] = (0.0,) * _COORDINATE_COUNT

    @property
    def stds(self) -> list[float]:
        """The reciprocal weights, as an exported MMDetection config has them."""
        return snippet_values.round_significant(1 / weight for weight in self.weights)

    def is_close(self, other: "CoderValues") -> bool:
        return bool(np.allclose(self, other, rtol=_RELATIVE_TOLERANCE, atol=0))

    def __str__(self) -> str:
        means = f" with means {format_numbers(self.means, 6)}" if any(self.means) else ""
        return format_numbers(self.weights, 6) + means


Coders = dict[str, CoderValues]
"""The coder of each stage, by stage name."""


class CoderChange(NamedTuple):
    """The coder that a stage was trained with, and the one that it is converted to."""

    old: CoderValues
    new: CoderValues


def get_coders(recipe: RecipeSpec) -> Coders:
    """Return the coder of each stage of `recipe`, by stage name."""
    return {name: CoderValues(stage.weights, stage.means) for name, stage in recipe.stages.items()}


def compute_exported_coders(recipe: RecipeSpec, framework: str) -> Coders:
    """Return each stage's coder as the config exported to `framework` has it, after rounding."""
    if framework != "mmdet":  # The others take weights, and subtract no means.
        return {
            name: CoderValues(tuple(snippet_values.round_significant(stage.weights)))
            for name, stage in recipe.stages.items()
        }
    return {
        name: CoderValues(
            tuple(1 / std for std in snippet_values.compute_stds(stage)),
            tuple(snippet_values.round_significant(stage.means)),
        )
        for name, stage in recipe.stages.items()
    }


def require_stages(expected_names: Collection[str], names: Collection[str], owner: str) -> None:
    """Raise InputError unless the stages `names` of `owner` include `expected_names`."""
    if not set(expected_names) <= set(names):
        raise InputError(
            f"the report or recipe has the stages {', '.join(expected_names)}, but {owner} has "
            f"{', '.join(dict.fromkeys(names))}; they describe different detectors"
        )


def find_changes(old_coders: Coders, new_coders: Coders) -> dict[str, CoderChange]:
    """Return the change of each stage of `new_coders` that differs from `old_coders`."""
    return {
        name: CoderChange(old_coders[name], new)
        for name, new in new_coders.items()
        if not new.is_close(old_coders[name])
    }


def format_coders(coders: Coders) -> str:
    return "; ".join(f"{name} {coder}" for name, coder in coders.items())


def _read_values(key: str, tensor: Any) -> Array:
    """Return the values of a NumPy array, a torch tensor or a tensor of a loaded checkpoint."""
    if stored := as_tensor(tensor):
        tensor = stored.read_values()
    shape, dtype = tuple(getattr(tensor, "shape", ())), getattr(tensor, "dtype", type(tensor))
    if not shape or not shape[0] or shape[0] % _COORDINATE_COUNT or "float" not in str(dtype):
        raise InputError(
            f"{sanitize_text(key)} must be a floating-point tensor with 4 output channels for each "
            f"box, got {dtype} of shape {shape}"
        )
    return tensor if isinstance(tensor, np.ndarray) else tensor.detach().cpu().double().numpy()


def convert_layer(
    state_dict: Mapping[Any, Any], layer: RegressionLayer, change: CoderChange
) -> dict[str, Array]:
    """Return the new float64 weight and bias of `layer` by key. `state_dict` is not modified."""
    (old_weights, old_means), (new_weights, new_means) = np.array(change, float)
    scales, shifts = new_weights / old_weights, (old_means - new_means) * new_weights
    shifts_by_key = {layer.weight_key: np.zeros_like(shifts)}
    if has_bias := layer.bias_key in state_dict:
        shifts_by_key[layer.bias_key] = shifts
    if shifts.any() and (layer.has_output_scales or not has_bias):
        reason = "each level scales its output" if layer.has_output_scales else "it has no bias"
        raise InputError(
            f"{sanitize_text(layer.weight_key)} cannot be converted to other means, because "
            f"{reason}; keep the means of {layer.stage_name} at {format_numbers(old_means, 6)}"
        )
    converted = {}
    for key, key_shifts in shifts_by_key.items():
        values = _read_values(key, state_dict[key])
        grouped = values.reshape(len(values) // _COORDINATE_COUNT, _COORDINATE_COUNT, -1)
        converted[key] = (grouped * scales[:, None] + key_shifts[:, None]).reshape(values.shape)
    return converted
