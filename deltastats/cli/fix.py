"""`deltastats fix`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from deltastats.api.fixing import run_fix
from deltastats.cli import outputs
from deltastats.cli.console import print_lines, show_progress
from deltastats.cli.flags import MeasureFlags
from deltastats.cli.outputs import STDOUT, ForceFlag, validate_output_files
from deltastats.render.fix import render_fix
from deltastats.repair.marker import COPY_DESCRIPTION, has_marker
from deltastats.repair.options import DEFAULT_MAX_FRACTION, RepairOptions
from deltastats.utils.files import write_output
from deltastats.utils.output_kinds import FIX_CHANGES_JSON, OutputKind


def _define_repair_flag(flag: str, description: str, metavar: str | None = None) -> Any:
    return Option(flag, help=description, metavar=metavar, rich_help_panel="Repairs")


def fix(
    file: Annotated[
        Path,
        Argument(metavar="GT", help="A COCO or CSV file, a VOC or YOLO directory, or data.yaml."),
    ],
    output: Annotated[
        Path, outputs.define_output_flag("The repaired copy, as COCO JSON.", "--output", "-o")
    ],
    flags: MeasureFlags,
    clip: Annotated[bool, _define_repair_flag("--clip", "Clip boxes to their image.")] = False,
    drop_duplicates: Annotated[
        bool, _define_repair_flag("--drop-duplicates", "Drop repeated boxes of the same class.")
    ] = False,
    renumber_labels: Annotated[
        bool,
        _define_repair_flag("--renumber-labels", "Number the categories from 1, without gaps."),
    ] = False,
    correct_sizes: Annotated[
        bool, _define_repair_flag("--correct-sizes", "Take wrong image sizes from --images.")
    ] = False,
    max_fraction: Annotated[
        float,
        _define_repair_flag(
            "--max-fraction", "The largest fraction of boxes that one rule may drop or sort.", "F"
        ),
    ] = DEFAULT_MAX_FRACTION,
    json: Annotated[Path | None, outputs.define_output_flag("Every change, as JSON.")] = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="List each change.")] = False,
    force: ForceFlag = False,
) -> None:
    """Write a COCO copy that the selected data loader accepts.

    Example: deltastats fix train.json --preset mmdet/faster-rcnn --output clean.json
    """
    options = flags.to_options()
    repair_options = RepairOptions(
        clip, drop_duplicates, renumber_labels, correct_sizes, max_fraction
    )
    # Whether an existing copy has the same source is known only after reading; `save` tests it.
    output_files = [(output, OutputKind(COPY_DESCRIPTION, has_marker))]
    output_files += [(json, FIX_CHANGES_JSON)] if json else []
    validate_output_files(output_files, [file, *options.input_paths], force)
    with show_progress() as progress:
        result = run_fix(file, repair_options, replace(options, progress=progress))
    validate_output_files(output_files, result.source.input_paths, force)
    # Files are written before standard output, so that a closed pipe loses none of them.
    if output != STDOUT:
        result.save(output, force=force)
    if json and json != STDOUT:
        write_output(json, result.to_json().encode(), FIX_CHANGES_JSON, force=force)
    if output == STDOUT:
        sys.stdout.buffer.writelines(result.source.add_marker(result.content, output))
    elif json == STDOUT:
        sys.stdout.write(result.to_json())
    name = "standard output" if output == STDOUT else str(output)
    lines = render_fix(result.source, result.changes, result.notes, result.check, name, verbose)
    print_lines(lines, stderr=STDOUT in (output, json))
