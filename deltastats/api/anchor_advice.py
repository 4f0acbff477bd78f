"""Decide whether a report may recommend `tune`, by running the same search that `tune` would."""

from functools import partial

from deltastats.diagnostics.anchor_fit import recommends_tuning
from deltastats.matching.run import Run
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.tables import diff_recipes
from deltastats.report.schema import BaseReport

_PY_FASTER_RCNN_KEYS = ("sizes", "size", "iou", "background_iou")
"""The keys of the anchor stage that py-faster-rcnn's prototxt and YAML files can set."""
_HIGHER_COST_FIX = "Tile the images, or use a larger input, a finer level or more anchors."


def get_export_framework(recipe: RecipeSpec) -> str | None:
    """Return the `export --to` target of the detector of `recipe`; None if there is none."""
    if recipe.framework == "original" and recipe.anchors and recipe.anchors.traits.paired_sizes:
        return "caffe-ssd"
    return None if recipe.framework in ("original", "other") else recipe.framework


def is_exportable(start: RecipeSpec, recipe: RecipeSpec) -> bool:
    """Return True if a config of the framework of `start` can express `recipe`."""
    from deltastats.frameworks.export import find_omitted_keys

    if framework := get_export_framework(start):
        return not find_omitted_keys(recipe, start, framework)
    if start.framework == "other":
        return True
    return not diff_recipes(start, recipe, ignored=_PY_FASTER_RCNN_KEYS)


def revise_anchor_advice(report: BaseReport, run: Run) -> None:
    """Set `tuning_helps` on the anchor fit warnings, and replace their `fix` if it is False.

    The search takes a few tenths of a second, and runs only if the anchors have a warning.
    """
    if not (findings := list(filter(recommends_tuning, report.findings))):
        return
    from deltastats.tuning.tuner import find_keep_decision

    errors = [finding for finding in report.findings if finding.severity == "error"]
    keep_decision = find_keep_decision(run, errors, partial(is_exportable, run.recipe))
    for finding in findings:
        finding.tuning_helps = keep_decision is None
        if keep_decision:
            prefix = "" if keep_decision.reason == "suspect-input" else f"{_HIGHER_COST_FIX} "
            text = f"No new anchors are suggested at the same cost: {keep_decision.text}."
            finding.fix = prefix + text
