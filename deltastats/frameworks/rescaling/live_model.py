"""Convert a torchvision, Detectron2 or MMDetection model in memory, together with its coders."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from deltastats.frameworks.rescaling.conversion import (
    Coders,
    CoderValues,
    convert_layer,
    find_changes,
    format_coders,
    require_stages,
)
from deltastats.frameworks.rescaling.layers import detect_framework, find_regression_layers
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array

_CODER_CLASS_NAMES = {
    "torchvision": "BoxCoder",
    "detectron2": "Box2BoxTransform",
    "mmdet": "DeltaXYWHBBoxCoder",
}


def _get_coder(model: Any, path: str, framework: str) -> Any:
    coder = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), model)
    if (expected_name := _CODER_CLASS_NAMES[framework]) != type(coder).__name__:
        raise InputError(f"model.{path} must be a {expected_name}, got {type(coder).__name__}")
    return coder


def _read_coder(coder: Any, framework: str) -> CoderValues:
    if framework == "mmdet":
        return CoderValues(tuple(1 / std for std in coder.stds), tuple(coder.means))
    return CoderValues(tuple(map(float, coder.weights)))


def _write_coder(coder: Any, framework: str, values: CoderValues) -> None:
    if framework == "mmdet":
        coder.stds, coder.means = values.stds, list(values.means)
    else:
        coder.weights = values.weights


def rescale_model(model: Any, get_new_coders: Callable[[str], Coders]) -> None:
    """Convert every detector in the module `model` in place. An error leaves it unchanged.

    Args:
        model: A `torch.nn.Module`. The coders that it has now are the old ones.
        get_new_coders: Returns the coders to convert to, given the name of the model's framework.
    """
    state_dict = model.state_dict()
    if not (framework := detect_framework(state_dict)):
        raise InputError(
            f"{type(model).__name__} has no box regression layer of torchvision, Detectron2 or "
            "MMDetection"
        )
    layers, new_coders = find_regression_layers(state_dict, framework), get_new_coders(framework)
    require_stages(new_coders, [layer.stage_name for layer in layers], "the model")
    new_values: dict[str, Array] = {}
    changed_coders = []
    for layer in (layer for layer in layers if layer.stage_name in new_coders):
        name = layer.stage_name
        coders = [_get_coder(model, path, framework) for path in layer.coder_paths]
        old, *others = (_read_coder(coder, framework) for coder in coders)
        if not all(map(old.is_close, others)):
            raise InputError(
                f"{' and '.join(layer.coder_paths)} must have the same weights, got {old} and "
                f"{others[0]}"
            )
        if change := find_changes({name: old}, {name: new_coders[name]}).get(name):
            new_values |= convert_layer(state_dict, layer, change)
            changed_coders += [(coder, change.new) for coder in coders]
    if not changed_coders:
        raise InputError(
            f"the model's coders already have these weights ({format_coders(new_coders)}). If it "
            "was built with the new config but holds old parameters, convert its state dict instead"
        )
    for key, values in new_values.items():
        # A state dict's tensors share the parameters' memory, and track no gradients.
        state_dict[key].copy_(state_dict[key].new_tensor(values))
    for coder, coder_values in changed_coders:
        _write_coder(coder, framework, coder_values)
