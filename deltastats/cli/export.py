"""`deltastats export`."""

import sys
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Option

from deltastats.api.export_source import load_export_source, plan_export
from deltastats.cli.console import print_lines
from deltastats.cli.export_messages import print_omitted_keys
from deltastats.cli.flags import MeasuredWeightsFlag
from deltastats.cli.outputs import STDOUT, ForceFlag, define_output_flag, validate_output_files
from deltastats.frameworks.config_export import render_config, resolve_config_target
from deltastats.frameworks.export import (
    EXPORTERS,
    merge_into_config,
    parse_framework_name,
    render_snippet,
)
from deltastats.recipe.toml_io import format_recipe, read_config_text
from deltastats.utils import output_kinds as kinds
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.files import write_output
from deltastats.utils.text import sanitize_text


def export(
    source: Annotated[
        Path,
        Argument(
            metavar="REPORT.json|RECIPE.toml", help="From `compute --json`, or `tune --output`."
        ),
    ],
    to: Annotated[str, Option(help=f"One of {', '.join(EXPORTERS)}.", metavar="FRAMEWORK")],
    measured_weights: MeasuredWeightsFlag = False,
    raw: Annotated[
        bool, Option("--raw", help="The unrounded 1/σ and means, whatever the verdicts.")
    ] = False,
    into: Annotated[
        Path | None,
        Option(help="Print this Detectron2 config with the changes in it.", metavar="CONFIG"),
    ] = None,
    output: Annotated[
        Path | None,
        define_output_flag("A complete config that inherits from yours; or a .toml recipe."),
    ] = None,
    config: Annotated[
        Path | None,
        Option(
            help="The config that --output inherits from; default: the measured one.",
            metavar="FILE",
        ),
    ] = None,
    force: ForceFlag = False,
) -> None:
    """Write what differs from the preset or config, as a config or a snippet for your framework.

    Example: deltastats export tuned.toml --to mmdet --output tuned.py
    """
    framework = parse_framework_name(to)
    if into and framework != "detectron2":
        raise InputError(f"--into is for Detectron2's YAML; omit it, and paste the {to} snippet")
    if into and output:
        raise InputError("--into prints its result; with --output, give the config with --config")
    plan = plan_export(load_export_source(source), framework, raw, measured_weights)
    if output and output.suffix.lower() == ".toml":
        content = kinds.add_checksum_comment(format_recipe(plan.recipe)).encode()
        input_paths = [source, *filter(None, [config])]
        validate_output_files([(output, kinds.RECIPE_TOML)], input_paths, force)
        write_output(output, content, kinds.RECIPE_TOML, force=force)
        return
    if output and output != STDOUT:
        target = resolve_config_target(output, framework, plan.base, config, [source.parent])
        validate_output_files([(output, kinds.CONFIG)], [source, *target.input_paths], force)
        write_output(output, render_config(plan, target).encode(), kinds.CONFIG, force=force)
        base = f", based on {target.base_reference}" if target.base_reference else ""
        print_lines([Text(sanitize_text(f"Wrote {output}{base}."))])
    elif into:
        with prefix_errors(into):
            text = merge_into_config(read_config_text(into), plan)
        sys.stdout.write(text)
    else:
        sys.stdout.write(render_snippet(plan, framework))
    if output or not sys.stdout.isatty():  # The user has not seen the header comment.
        print_omitted_keys(plan, framework)
