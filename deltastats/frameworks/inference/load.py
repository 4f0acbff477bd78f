"""Check that a checkpoint belongs to a recipe, and build its network in the installed framework."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from deltastats.checkpoints.containers import read_checkpoint
from deltastats.checkpoints.state_dicts import (
    StateDict,
    find_state_dicts,
    select_trained_state_dict,
)
from deltastats.frameworks.inference.configs import diff_models, iter_stored_recipes
from deltastats.frameworks.inference.interface import ModelSpec, ProposalNetwork
from deltastats.frameworks.load import read_config
from deltastats.frameworks.stock_configs import find_stock_config
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.errors import InputError, prefix_errors


@dataclass(frozen=True)
class _Framework:
    title: str
    rpn_prefix: str
    """The prefix of the RPN's keys, which identifies the framework of a state dict."""
    has_configs: bool = True


_FRAMEWORKS = {
    "torchvision": _Framework("torchvision", "rpn.", has_configs=False),
    "detectron2": _Framework("Detectron2", "proposal_generator."),
    "mmdet": _Framework("MMDetection", "rpn_head."),
}


def require_runnable_recipe(recipe: RecipeSpec) -> None:
    """Raise InputError unless a checkpoint of `recipe` can be run, and would add to the report."""
    if not recipe.roi_stages:
        raise InputError(
            f"{recipe.name} has no RoI stage, and its targets do not depend on the model; "
            "omit --checkpoint"
        )
    if recipe.framework not in _FRAMEWORKS or recipe.anchor_stage != "rpn":
        raise InputError(
            f"--checkpoint runs the RPN of a torchvision, Detectron2 or MMDetection model, which "
            f"{recipe.name} does not have; pass --proposals instead"
        )


def _require_same_framework(state_dict: StateDict, recipe: RecipeSpec) -> None:
    names = [
        name
        for name, framework in _FRAMEWORKS.items()
        if any(key.startswith(framework.rpn_prefix) for key in state_dict.tensors)
    ]
    if not names:
        raise InputError(f"has no RPN: no layer {_FRAMEWORKS[recipe.framework].rpn_prefix}*")
    if recipe.framework not in names:
        raise InputError(
            f"is from {_FRAMEWORKS[names[0]].title}, and {recipe.name} is for "
            f"{_FRAMEWORKS[recipe.framework].title}; pass its --config, or a {names[0]}/ --preset"
        )


def _find_preset_config(recipe: RecipeSpec) -> Path:
    framework = _FRAMEWORKS[recipe.framework]
    if path := find_stock_config(recipe.name):
        return path
    raise InputError(
        f"{recipe.name} does not define the network's layers; pass the {framework.title} config "
        "that the checkpoint was trained with as --config"
    )


def _require_same_architecture(config_path: Path, recipe: RecipeSpec) -> None:
    """The config builds the anchors and the heads, so overrides must not have changed them."""
    configured = read_config(config_path).recipe
    differences = diff_models(configured, recipe, include_coders=False)
    if len(configured.roi_stages) != len(recipe.roi_stages):
        differences.append(f"RoI stages: {len(configured.roi_stages)} → {len(recipe.roi_stages)}")
    if differences:
        raise InputError(
            f"the model is built from {config_path.name}, so these must be set in a config and "
            f"not by options: {'; '.join(differences)}"
        )


def load_network(
    path: Path, recipe: RecipeSpec, config_path: Path | None, device: str | None
) -> ProposalNetwork:
    """Build the network of `recipe`, with the weights of the checkpoint at `path`.

    Args:
        path: The checkpoint.
        recipe: A recipe that passes `require_runnable_recipe`.
        config_path: The framework config that `recipe` was read from, if there is one.
        device: A torch device name, or None for CUDA if it is available.

    Raises:
        InputError: If the framework is not installed, or the checkpoint does not fit `recipe`.
    """
    framework, checkpoint = _FRAMEWORKS[recipe.framework], read_checkpoint(path)
    with prefix_errors(path):
        state_dict = select_trained_state_dict(find_state_dicts(checkpoint.content))
        _require_same_framework(state_dict, recipe)
        for source, stored_recipe in iter_stored_recipes(checkpoint, recipe):
            if differences := diff_models(stored_recipe, recipe, include_coders=True):
                raise InputError(
                    f"{source} differs from {recipe.name} ({'; '.join(differences)}); pass the "
                    "--config that belongs to it"
                )
        try:
            module = import_module(f"{__package__}.{recipe.framework}")
        # MMDetection asserts that it supports the installed version of mmcv.
        except (ImportError, AssertionError) as error:
            raise InputError(
                f"running it requires {framework.title}, which cannot be imported ({error}); "
                "install deltastats in the environment that trains the model"
            ) from None
        if framework.has_configs:
            config_path = config_path or _find_preset_config(recipe)
            _require_same_architecture(config_path, recipe)
        return module.Network(ModelSpec(recipe, state_dict, config_path, device))
