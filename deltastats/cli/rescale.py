"""`deltastats rescale`."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Option

from deltastats.api.export_source import load_export_source
from deltastats.api.rescaling import RescaleResult, load_training_recipe, rescale_content
from deltastats.checkpoints.containers import SafetensorsCheckpoint, read_checkpoint
from deltastats.cli.console import print_lines
from deltastats.cli.flags import MeasuredWeightsFlag
from deltastats.cli.outputs import STDOUT, ForceFlag, define_output_flag, validate_output_files
from deltastats.frameworks.rescaling.stored_model import (
    MARKER_KEY,
    encode_marker,
    read_header_marker,
)
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.files import write_output
from deltastats.utils.output_kinds import OutputKind
from deltastats.utils.text import sanitize_text

_CHECKPOINT = OutputKind("a file that may be replaced by a checkpoint", lambda path: False)
_FORMAT_SUFFIXES = {".pkl", ".safetensors"}
"""Frameworks select their loader by these suffixes, and use `torch.load` for any other."""


def _validate_output_name(checkpoint_path: Path, output: Path) -> None:
    if output == STDOUT:
        raise InputError("--output must be a file: a checkpoint cannot go to standard output")
    suffixes = {checkpoint_path.suffix.lower(), output.suffix.lower()}
    if len(suffixes) > 1 and suffixes & _FORMAT_SUFFIXES:
        raise InputError(
            f"--output must end in {checkpoint_path.suffix or 'no suffix'}, because the format of "
            f"{checkpoint_path.name} is kept; got {output.name}"
        )


def _describe_result(result: RescaleResult, output: Path) -> Iterator[str]:
    conversion = result.conversion
    for name, (old, new) in result.changes.items():
        yield f"{name}: {old} → {new}"
    if any(conversion.converted_paths):
        yield f"Converted state dicts: {', '.join(filter(None, conversion.converted_paths))}."
    for path in conversion.updated_config_paths:
        yield f"Set the new weights in the stored config {path}."
    for path in conversion.reset_optimizer_paths:
        yield f"Reset the moment estimates of {path}; its learning rates are kept."
    yield f"Wrote {output}. Load it with the config that `deltastats export` writes."
    if result.has_new_anchors:
        yield "That config also changes the anchors, so train again before you use the detections."


def rescale(
    checkpoint_path: Annotated[
        Path,
        Argument(
            metavar="CHECKPOINT",
            help="From torchvision, Detectron2 or MMDetection: .pth, .pkl or .safetensors.",
        ),
    ],
    source: Annotated[
        Path,
        Argument(metavar="REPORT.json|RECIPE.toml", help="The file that you give to `export`."),
    ],
    output: Annotated[Path, define_output_flag("The converted checkpoint.")],
    raw: Annotated[
        bool, Option("--raw", help="The measured weights and means, as with `export --raw`.")
    ] = False,
    measured_weights: MeasuredWeightsFlag = False,
    trained_with: Annotated[
        str | None,
        Option(
            help="The config, recipe or preset of CHECKPOINT, if it is not the one measured.",
            metavar="CONFIG",
        ),
    ] = None,
    force: ForceFlag = False,
) -> None:
    """Convert a checkpoint to the weights that `export` writes, keeping its detections.

    Example: deltastats rescale model.pth report.json --output rescaled.pth
    """
    _validate_output_name(checkpoint_path, output)
    input_paths = [checkpoint_path, source, *([Path(trained_with)] if trained_with else [])]
    validate_output_files([(output, _CHECKPOINT)], input_paths, force)
    report_or_recipe = load_export_source(source)
    training_recipe = load_training_recipe(trained_with) if trained_with else None
    checkpoint = read_checkpoint(checkpoint_path)
    with prefix_errors(checkpoint_path):
        result = rescale_content(
            checkpoint.content,
            report_or_recipe,
            raw=raw,
            measured_weights=measured_weights,
            training_recipe=training_recipe,
            recorded_coders=read_header_marker(checkpoint),
        )
    checkpoint.content = result.conversion.content
    if isinstance(checkpoint, SafetensorsCheckpoint):
        checkpoint.metadata[MARKER_KEY] = encode_marker(result.coders)
    checkpoint.write(buffer := io.BytesIO())
    write_output(output, buffer.getvalue(), _CHECKPOINT, force=force)
    print_lines(Text(sanitize_text(line)) for line in _describe_result(result, output))
