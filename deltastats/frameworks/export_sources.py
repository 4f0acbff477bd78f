"""Export plans for a recipe or a report: the settings to export, and their base."""

import ast
from typing import Any

from msgspec import structs

from deltastats.frameworks.export_plan import SIZE_KEYS, ExportPlan, make_stage_keys
from deltastats.recipe import tables
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.overrides import apply_overrides, get_base_recipe
from deltastats.recipe.stage import StageKind
from deltastats.report.descriptions import format_stage_label
from deltastats.report.schema import BaseReport
from deltastats.stats.results import Stage
from deltastats.stats.verdict import select_weights
from deltastats.utils.errors import InputError


def plan_recipe_export(recipe: RecipeSpec) -> ExportPlan:
    """Plan the export of `recipe`, which may have manual edits that `changed_from` omits."""
    base = get_base_recipe(recipe)
    if base.name in tables.list_preset_names():
        # Ignore the loader table: no snippet sets it, and an older recipe has fewer of its keys.
        return ExportPlan(
            recipe, structs.replace(tables.load_preset(base.name), loader=base.loader)
        )
    # The config is not available for comparison, and restating an unchanged value is harmless.
    restated_keys = ["anchors.sizes", *SIZE_KEYS]
    for name in recipe.stages:
        restated_keys += make_stage_keys(name, "iou", "weights", "loss_weight")
    plan = ExportPlan(recipe, base, restated_keys)
    plan.notes.append(
        f"{base.name} is not a preset, so the anchors, input size, thresholds and weights are "
        "written whether or not they changed."
    )
    return plan


def _restore_changed_from(recipe: RecipeSpec, changes: list[str]) -> RecipeSpec:
    """Fill `changed_from`, which a version 1 report lacks, from its `key: old → new` changes."""
    changed_from: dict[str, Any] = {}
    for change in changes:
        key, _, values = change.partition(": ")
        old = values.partition(" → ")[0]
        if old == "absent":  # Version 1 stored every key of a table, so the table was absent.
            changed_from[key.rpartition(".")[0]] = False
            continue
        try:
            changed_from[key] = ast.literal_eval(old)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            changed_from[key] = old  # Strings are listed without quotes.
    return structs.replace(recipe, changed_from=changed_from)


def _build_recording_recipe(report: BaseReport) -> RecipeSpec:
    """Return a recipe with only the box coder settings of a recording's `report`."""
    stages = {
        stage.name: {"weights": stage.configured_weights, "means": stage.configured_means}
        for stage in report.stages
    }
    table: tables.RecipeTable = {"name": report.origin, "stages": stages}
    if any(StageKind.from_stage_name(name).uses_anchors for name in stages):
        table["anchors"] = {"strides": [1], "sizes": [[1]]}  # An anchor stage requires anchors.
    return tables.build_recipe(table)


def _plan_report_recipe(report: BaseReport) -> ExportPlan:
    """Plan the export of the recipe of `report`, before its verdicts are applied."""
    recipe = report.recipe or _build_recording_recipe(report)
    if report.changes and not recipe.changed_from:
        recipe = _restore_changed_from(recipe, report.changes)
    if report.get_origin_kind().may_be_edited:
        return plan_recipe_export(recipe)
    return ExportPlan(recipe, get_base_recipe(recipe))


def _select_coder_settings(
    stage: Stage, raw: bool, measured_weights: bool
) -> tuple[dict[str, Any], str]:
    """Return the weights and means to set for `stage`, and the reason for them."""
    is_configured = all(stage.configured_weights)
    is_measured = stage.source != "estimated" and all(stage.weights)
    if is_measured and (raw or not is_configured):
        return {"weights": stage.weights, "means": stage.mean}, "the measured values"
    if not is_configured:
        raise InputError(
            f"{format_stage_label(stage)} has neither configured nor measured weights; "
            "measure it with --checkpoint or --proposals"
        )
    weights, reason = select_weights(stage, measured_weights)
    return {"weights": weights} if weights else {}, reason


def plan_report_export(
    report: BaseReport, framework: str, raw: bool, measured_weights: bool = False
) -> ExportPlan:
    """Plan the export of `report` with the weights that its verdicts decide on.

    `measured_weights` opts in to the rounded 1/σ of the stages that would keep their weights.
    `raw` takes precedence, and selects the unrounded 1/σ and the means.
    """
    initial_plan = _plan_report_recipe(report)
    settings: dict[str, Any] = {}
    verdict_notes = []
    for stage in report.stages:
        if stage.name not in initial_plan.recipe.stages:
            raise InputError(f"the report's recipe has no stage {stage.name}; compute it again")
        values, reason = _select_coder_settings(stage, raw, measured_weights)
        settings |= {f"stages.{stage.name}.{key}": value for key, value in values.items()}
        verdict_notes.append(f"{format_stage_label(stage)}: {reason}.")
    # Restate kept weights only for the same framework: another has different defaults.
    restated_keys = set(settings)
    if initial_plan.recipe.framework == framework:
        restated_keys |= initial_plan.restated_keys | {
            f"stages.{stage.name}.weights" for stage in report.stages
        }
    plan = ExportPlan(
        apply_overrides(initial_plan.recipe, settings), initial_plan.base, restated_keys
    )
    plan.rescale_arguments = "REPORT.json"
    if raw or measured_weights:
        plan.rescale_arguments += " --raw" if raw else " --measured-weights"
    plan.notes += [
        *(initial_plan.notes if initial_plan.recipe.framework == framework else []),
        *verdict_notes,
    ]
    return plan
