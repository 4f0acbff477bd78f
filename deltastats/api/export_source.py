"""The report or recipe that `export` and `rescale` read, and its export plan."""

from pathlib import Path

from deltastats.api.recipe import Recipe
from deltastats.api.report import Report
from deltastats.frameworks.export_plan import ExportPlan
from deltastats.frameworks.export_sources import plan_recipe_export, plan_report_export
from deltastats.utils.errors import InputError


def load_export_source(path: Path) -> Report | Recipe:
    """Load a recipe from a .toml file, and a report from any other."""
    return Recipe.load(path) if path.suffix.lower() == ".toml" else Report.load(path)


def plan_export(
    source: Report | Recipe, framework: str, raw: bool, measured_weights: bool
) -> ExportPlan:
    """Return the settings that `export` writes for `source`, with those that they replace."""
    if isinstance(source, Report):
        return plan_report_export(source, framework, raw, measured_weights)
    if raw or measured_weights:
        flag = "--raw" if raw else "--measured-weights"
        raise InputError(f"{flag} requires a report: a recipe has no measured values")
    return plan_recipe_export(source)
