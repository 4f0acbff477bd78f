"""`rescale`: convert a model or a checkpoint to the weights and means that `export` writes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from deltastats.api.export_source import load_export_source, plan_export
from deltastats.api.recipe import Recipe
from deltastats.api.report import Report
from deltastats.frameworks.export_plan import ANCHOR_KEYS, ExportPlan
from deltastats.frameworks.rescaling.conversion import (
    CoderChange,
    Coders,
    compute_exported_coders,
    find_changes,
    format_coders,
    get_coders,
    require_stages,
)
from deltastats.frameworks.rescaling.live_model import rescale_model
from deltastats.frameworks.rescaling.stored_model import ConversionResult, StoredModel
from deltastats.recipe.tables import list_preset_names
from deltastats.utils.errors import InputError
from deltastats.utils.files import PathLike

Model = TypeVar("Model")
_TRAINED_WITH_ADVICE = (
    "give the config, recipe or preset that it was trained with, with --trained-with "
    "(trained_with= in Python)"
)


@dataclass(frozen=True)
class RescaleResult:
    """The outcome of `rescale_content`."""

    conversion: ConversionResult
    changes: dict[str, CoderChange]
    coders: Coders
    """The coder of every stage after the conversion."""
    has_new_anchors: bool
    """True if the source also changes the anchors, which no conversion compensates for."""


def load_training_recipe(trained_with: Recipe | PathLike) -> Recipe:
    """Load a preset by name, or a config, a recipe file or the recipe of a JSON report."""
    if isinstance(trained_with, Recipe):
        return trained_with
    if (name := os.fspath(trained_with)) in list_preset_names():
        return Recipe.preset(name)
    if not name.lower().endswith(".json"):
        return Recipe.load(name)
    if not (recipe := Report.load(name).recipe):
        raise InputError(f"{name}: this report has no recipe; give a config, recipe or preset")
    return recipe


def _infer_old_coders(source: Report | Recipe, plan: ExportPlan, framework: str) -> Coders:
    """Return the coders that the export replaces, unless the checkpoint could have others."""
    if plan.recipe.framework not in (framework, "other"):
        raise InputError(
            f"the checkpoint is from {framework}, but the report or recipe is for "
            f"{plan.recipe.framework}, so its current weights are unknown; {_TRAINED_WITH_ADVICE}"
        )
    base_coders = get_coders(plan.base)
    require_stages(plan.recipe.stages, base_coders, plan.base.name)
    if isinstance(source, Report) and source.recipe:
        configured_coders = get_coders(source.recipe)
        overridden = find_changes(base_coders, configured_coders)
        if overridden and find_changes(configured_coders, get_coders(plan.recipe)):
            name, (base, configured) = next(iter(overridden.items()))
            raise InputError(
                f"the checkpoint's {name} weights could be {base} (of {plan.base.name}) or "
                f"{configured} (as configured for the report); {_TRAINED_WITH_ADVICE}"
            )
    return base_coders


def rescale_content(
    content: Any,
    source: Report | Recipe,
    *,
    raw: bool,
    measured_weights: bool,
    training_recipe: Recipe | None,
    recorded_coders: Coders | None = None,
) -> RescaleResult:
    """Convert a checkpoint's `content`.

    Args:
        content: A state dict, or a dict that contains state dicts.
        source: The report or recipe whose export has the new weights and means.
        raw: As for `export`.
        measured_weights: As for `export`.
        training_recipe: The recipe that the checkpoint was trained with, if the user gave one.
        recorded_coders: The coders that an earlier conversion recorded outside `content`.
    """
    model = StoredModel(content)
    plan = plan_export(source, model.framework, raw, measured_weights)
    new_coders = compute_exported_coders(plan.recipe, model.framework)
    require_stages(new_coders, model.stage_names, "the checkpoint")
    if recorded_coders := recorded_coders or model.read_marker():
        old_coders = recorded_coders
    elif known_recipe := training_recipe or model.read_config_recipe():
        old_coders = get_coders(known_recipe)
    else:
        old_coders = _infer_old_coders(source, plan, model.framework)
    require_stages(new_coders, old_coders, "the config that the checkpoint was trained with")
    if not (changes := find_changes(old_coders, new_coders)):
        weights = f"these weights ({format_coders(new_coders)})"
        if recorded_coders:
            raise InputError(f"the checkpoint was already converted to {weights}; use it as it is")
        raise InputError(
            f"nothing to convert: the export keeps {weights}. With a report, --measured-weights "
            f"opts in to new ones. If the checkpoint has others, {_TRAINED_WITH_ADVICE}"
        )
    coders = old_coders | new_coders
    has_new_anchors = plan.is_changed(*ANCHOR_KEYS, "anchors.offset")
    return RescaleResult(model.convert(changes, coders), changes, coders, has_new_anchors)


def rescale(
    model_or_state_dict: Model,
    report_or_recipe: Report | Recipe | PathLike,
    *,
    raw: bool = False,
    measured_weights: bool = False,
    trained_with: Recipe | PathLike | None = None,
) -> Model:
    """Convert the regression layers to the weights and means that `export` writes.

    The decoded boxes stay the same, to within floating-point error.

    Args:
        model_or_state_dict: A torchvision, Detectron2 or MMDetection model, which is modified in
            place together with its box coders. Or a state dict, or a dict that contains state
            dicts, which is not modified.
        report_or_recipe: A Report, a Recipe, or the path of a .json report or .toml recipe.
        raw: Convert to a report's measured weights and means, as `export` does with `raw`.
        measured_weights: Convert to a report's rounded 1/σ even if its verdict is to keep.
        trained_with: For a state dict, the preset name, config or recipe that it was trained with.
            The default is the config that an MMDetection checkpoint stores, or else the preset or
            config that `report_or_recipe` was made from.

    Returns:
        The model itself, or a converted copy of the dict that shares all other tensors with it.

    Raises:
        InputError: If the stages do not match, or if it already has the new weights.
    """
    source = report_or_recipe
    if isinstance(source, str | os.PathLike):
        source = load_export_source(Path(source))
    if not isinstance(source, Report | Recipe):
        raise InputError(
            f"report_or_recipe must be a Report, a Recipe or a path, got {type(source).__name__}"
        )
    if isinstance(model_or_state_dict, dict):
        recipe = None if trained_with is None else load_training_recipe(trained_with)
        result = rescale_content(
            model_or_state_dict,
            source,
            raw=raw,
            measured_weights=measured_weights,
            training_recipe=recipe,
        )
        return cast(Model, result.conversion.content)
    if not hasattr(model_or_state_dict, "state_dict"):
        raise InputError(
            f"model_or_state_dict must be a model or a dict, got "
            f"{type(model_or_state_dict).__name__}; for a file, run `deltastats rescale`"
        )
    if trained_with is not None:
        raise InputError("trained_with requires a state dict: a model's coders have its weights")
    rescale_model(
        model_or_state_dict,
        lambda framework: compute_exported_coders(
            plan_export(source, framework, raw, measured_weights).recipe, framework
        ),
    )
    return model_or_state_dict
