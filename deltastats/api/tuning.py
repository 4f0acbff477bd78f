"""`tune` and its result class."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from msgspec import structs

from deltastats.api.anchor_advice import get_export_framework, is_exportable
from deltastats.api.display import join_lines, save_plot
from deltastats.api.measure import GroundTruth, create_run, get_input_paths
from deltastats.api.options import MeasureKeywords, MeasureOptions, document_options, parse_options
from deltastats.api.recipe import Recipe
from deltastats.frameworks.export_plan import ExportPlan
from deltastats.frameworks.export_sources import plan_recipe_export
from deltastats.recipe.overrides import get_base_recipe
from deltastats.report.schema import encode_json
from deltastats.tuning import result
from deltastats.tuning.result import VariantName
from deltastats.utils.errors import InputError
from deltastats.utils.files import PathLike, write_output
from deltastats.utils.output_kinds import TUNING_JSON

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from typing_extensions import Unpack


class Tuning(result.BaseTuning, kw_only=True, dict=True):
    """A detector tuned for one dataset: `recipe`, with its statistics `before` and `after`."""

    start: Recipe
    recipe: Recipe

    @classmethod
    def from_base(cls, base: result.BaseTuning, input_paths: Sequence[PathLike] = ()) -> "Tuning":
        """Copy the fields of `base`. `save` and `plot` refuse to replace any of `input_paths`."""
        recipes: dict[str, Any] = {
            "start": Recipe.from_spec(base.start, input_paths),
            "recipe": Recipe.from_spec(base.recipe, input_paths),
        }
        tuning = cls(**structs.asdict(base) | recipes)
        tuning.input_paths.extend(input_paths)
        return tuning

    @cached_property
    def input_paths(self) -> list[PathLike]:
        """The files that were read to make this result. They are not serialized."""
        return []

    def __repr__(self) -> str:
        return f"<Tuning of {self.start.name} for {', '.join(self.data.files)}: {self.action}>"

    def __str__(self) -> str:
        from deltastats.render.terminal import render_tuning_lines

        return join_lines(render_tuning_lines(self))

    def to_json(self) -> str:
        """Return the whole result as JSON."""
        return encode_json(self)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the result as JSON. `recipe.save` writes the tuned recipe.

        Args:
            path: The destination. An existing file must be empty or a JSON tuning result.
            force: Replace any other file too, unless it is an input of this result.
        """
        content = self.to_json().encode()
        write_output(path, content, TUNING_JSON, input_paths=self.input_paths, force=force)

    def to_html(self) -> str:
        """Return a self-contained page, with the snippet for the detector's framework."""
        from deltastats.render.html import render_tuning_page

        framework = get_export_framework(self.recipe) if self.action == "change" else None
        return render_tuning_page(self, framework and self.export(framework))

    def plot(self, path: PathLike | None = None, *, force: bool = False) -> "Figure":
        """Draw boxes and anchors, before and after. `path` and `force` are as for `Report.plot`."""
        from deltastats.render.plot import plot_tuning

        return save_plot(plot_tuning(self), path, self.input_paths, force)

    def export(self, to: str) -> str:
        """Return a snippet for the framework `to` with the changes from the preset or config."""
        from deltastats.frameworks.export import render_snippet

        return render_snippet(plan_tuning_export(self), to)


def plan_tuning_export(tuning: Tuning) -> ExportPlan:
    """Return the changes of `tuning` from its preset or config."""
    if tuning.origin_kind.may_be_edited:
        return plan_recipe_export(tuning.recipe)
    return ExportPlan(tuning.recipe, get_base_recipe(tuning.recipe))


def run_tuning(
    ground_truth: GroundTruth,
    options: MeasureOptions,
    *,
    finer_level: bool,
    larger_input: bool,
    more_anchors: bool,
    measured_weights: bool,
) -> Tuning:
    from deltastats.tuning.tuner import tune_recipe

    if options.proposals or options.checkpoint:
        subject = "proposals" if options.proposals else "checkpoint"
        raise InputError(f"`tune` fits the anchor stage; give the {subject} to `compute`")
    is_enabled: dict[VariantName, bool] = {
        "finer-level": finer_level,
        "larger-input": larger_input,
        "more-anchors": more_anchors,
    }
    variants = [name for name in is_enabled if is_enabled[name]]
    run = create_run(ground_truth, options)
    base = tune_recipe(run, variants, partial(is_exportable, run.recipe), measured_weights)
    base.settings.project = options.project
    return Tuning.from_base(base, get_input_paths(run, options))


@document_options
def tune(
    ground_truth: GroundTruth,
    *,
    finer_level: bool = False,
    larger_input: bool = False,
    more_anchors: bool = False,
    measured_weights: bool = False,
    **keywords: "Unpack[MeasureKeywords]",
) -> Tuning:
    """Fit a detector's anchors and IoU thresholds to the data, and judge its weights.

    The compute cost is unchanged unless an architecture variant is enabled. `proposals` and
    `checkpoint` are not supported.

    Args:
        ground_truth: As for `compute`.
        finer_level: Add a pyramid level with half the smallest stride.
        larger_input: Enlarge the network input by a factor of 1.5.
        more_anchors: Add two aspect ratios to each location.
        measured_weights: Adopt the measured weights even if their verdict is to keep.

    Returns:
        The tuned `recipe`, and the anchor stage's statistics before and after on held-out images.
    """
    return run_tuning(
        ground_truth,
        parse_options(keywords),
        finer_level=finer_level,
        larger_input=larger_input,
        more_anchors=more_anchors,
        measured_weights=measured_weights,
    )
