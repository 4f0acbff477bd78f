"""`deltastats tune`."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from deltastats.api.options import MeasureOptions
from deltastats.api.recipe_source import load_preset_source
from deltastats.api.tuning import Tuning, plan_tuning_export, run_tuning
from deltastats.cli import panels
from deltastats.cli.console import print_lines, show_progress
from deltastats.cli.export_messages import print_omitted_keys
from deltastats.cli.flags import (
    GroundTruthPaths,
    MeasuredWeightsFlag,
    MeasureFlags,
    with_full_paths,
)
from deltastats.cli.outputs import STDOUT, ForceFlag, OutputWriter, define_output_flag
from deltastats.frameworks.config_export import (
    CONFIG_SUFFIXES,
    ConfigTarget,
    render_config,
    resolve_config_target,
)
from deltastats.frameworks.export import parse_framework_name
from deltastats.recipe.overrides import get_base_recipe
from deltastats.render.terminal import render_tuning_lines
from deltastats.utils import output_kinds as kinds
from deltastats.utils.errors import InputError


def _define_variant_flag(flag: str, description: str) -> Any:
    return Option(flag, help=description, rich_help_panel="Higher-cost options")


@dataclass
class VariantFlags:
    """The architecture variants, which raise the compute cost."""

    finer_level: Annotated[
        bool, _define_variant_flag("--finer-level", "Add a level with half the smallest stride.")
    ] = False
    larger_input: Annotated[
        bool, _define_variant_flag("--larger-input", "Enlarge the input by a factor of 1.5.")
    ] = False
    more_anchors: Annotated[
        bool, _define_variant_flag("--more-anchors", "Add two aspect ratios to each location.")
    ] = False


def _render_recipe(tuning: Tuning) -> str:
    return kinds.add_checksum_comment(tuning.recipe.to_toml())


def _render_config(target: ConfigTarget, tuning: Tuning) -> str:
    text = render_config(plan := plan_tuning_export(tuning), target)
    print_omitted_keys(plan, target.framework)
    return text


def _resolve_target(
    output: Path | None, framework: str | None, options: MeasureOptions
) -> ConfigTarget | None:
    """Return None unless the suffix of `output` is that of a framework's config."""
    if not output or output.suffix.lower() not in CONFIG_SUFFIXES:
        return None
    if not framework:
        raise InputError(f"--output {output.name} requires --to; for a recipe, use a .toml name")
    source = options.config or load_preset_source(options.preset)
    base_path = next(iter(source.paths), None)
    return resolve_config_target(output, framework, get_base_recipe(source.recipe), base_path)


def tune(
    files: GroundTruthPaths,
    flags: MeasureFlags,
    variants: VariantFlags,
    measured_weights: MeasuredWeightsFlag = False,
    to: Annotated[
        str | None,
        Option(
            help="Print the settings to paste, or write them to --output.",
            metavar="FRAMEWORK",
            rich_help_panel=panels.OUTPUT,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        define_output_flag("The tuned recipe as .toml, or with --to a complete config."),
    ] = None,
    json: Annotated[Path | None, define_output_flag("Everything, as JSON.")] = None,
    html: Annotated[Path | None, define_output_flag("One self-contained page.")] = None,
    plot: Annotated[
        Path | None, define_output_flag("Boxes and anchors, as .png, .svg or .pdf.")
    ] = None,
    force: ForceFlag = False,
) -> None:
    """Fit anchors and thresholds to the data, at the same compute cost.

    Example: deltastats tune train.json --preset mmdet/retinanet --to mmdet
    """
    options = flags.to_options()
    framework = None if to is None else parse_framework_name(to)
    target = _resolve_target(output, framework, options)
    prints_snippet = bool(framework and not target)
    writer = OutputWriter[Tuning](
        force,
        (output, kinds.CONFIG, partial(_render_config, target))
        if target
        else (output, kinds.RECIPE_TOML, _render_recipe),
        (json, kinds.TUNING_JSON, Tuning.to_json),
        (html, kinds.HTML, Tuning.to_html),
        (plot, kinds.PLOT, Tuning.plot),
        (STDOUT if prints_snippet else None, kinds.SNIPPET, lambda tuning: tuning.export(to or "")),
    )
    base_paths = target.input_paths if target else ()
    writer.validate([*files, *options.input_paths, *base_paths])
    with show_progress() as progress:
        tuning = run_tuning(
            files,
            replace(options, progress=progress),
            measured_weights=measured_weights,
            **asdict(variants),
        )

    lines = render_tuning_lines(
        with_full_paths(tuning, files, options), suggest_export=not framework
    )
    if prints_snippet:
        # The snippet follows the summary, so that it is last in a terminal.
        print_lines(lines, stderr=True)
    writer.write(tuning, [*tuning.input_paths, *base_paths])
    if not writer.uses_stdout:
        print_lines(lines)
