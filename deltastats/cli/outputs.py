"""Output flags, and validating and writing a command's outputs."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from typer import BadParameter, Option

from deltastats.api.display import save_plot
from deltastats.cli import panels
from deltastats.cli.project import find_pyproject
from deltastats.stats.results import GroupBy
from deltastats.utils.errors import InputError
from deltastats.utils.files import (
    PathLike,
    get_plot_format,
    parse_output_path,
    validate_outputs,
    write_output,
)
from deltastats.utils.output_kinds import PLOT, OutputKind
from deltastats.utils.text import sanitize_text

STDOUT = Path("-")
_STDOUT_ALIASES = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")

Result = TypeVar("Result")


def _parse_output(text: str) -> Path:
    try:
        return STDOUT if text in _STDOUT_ALIASES else parse_output_path(text)
    except InputError as error:
        raise BadParameter(sanitize_text(error)) from None


def define_output_flag(description: str, *names: str) -> Any:
    """Define a flag whose value is a file to write, or `-` for standard output."""
    return Option(
        *names,
        help=description,
        metavar="PATH",
        parser=_parse_output,
        rich_help_panel=panels.OUTPUT,
    )


ForceFlag = Annotated[
    bool,
    Option(
        "--force",
        help="Replace an output file that deltastats did not write; never an input.",
        rich_help_panel=panels.OUTPUT,
    ),
]
BoxesPath = Annotated[Path | None, define_output_flag("One row for each annotation, as CSV.")]


@dataclass
class OutputFlags:
    """The output flags of compute, check and compare."""

    by: Annotated[
        GroupBy | None,
        Option(
            help="Add a breakdown by category, size or level.",
            metavar="GROUP",
            rich_help_panel=panels.OUTPUT,
        ),
    ] = None
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            "-v",
            help="Add intervals, RMS, loss scale and outliers.",
            rich_help_panel=panels.OUTPUT,
        ),
    ] = False
    json: Annotated[
        Path | None,
        define_output_flag("Everything, as JSON. Any PATH may be -, for standard output."),
    ] = None
    csv: Annotated[Path | None, define_output_flag("The statistics, as one table.")] = None
    markdown: Annotated[Path | None, define_output_flag("For a job summary or a comment.")] = None
    html: Annotated[Path | None, define_output_flag("One self-contained page.")] = None
    plot: Annotated[Path | None, define_output_flag("Histograms, as .png, .svg or .pdf.")] = None
    force: ForceFlag = False


def validate_output_files(
    outputs: Sequence[tuple[Path, OutputKind]], input_paths: Iterable[PathLike], force: bool
) -> None:
    """Raise InputError if an output could not be written. A path may be STDOUT."""
    if sum(path == STDOUT for path, _ in outputs) > 1:
        raise InputError("only one output can go to standard output")
    for path, kind in outputs:
        if kind is PLOT:
            get_plot_format(path)
    # A file redirected to standard input is an input too.
    inputs = [Path("/dev/stdin") if path == STDOUT else path for path in input_paths]
    inputs += filter(None, [find_pyproject()])
    validate_outputs([(path, kind) for path, kind in outputs if path != STDOUT], inputs, force)


class OutputWriter(Generic[Result]):
    """The outputs that were requested of a command whose result has the type `Result`."""

    def __init__(
        self, force: bool, *outputs: tuple[Path | None, OutputKind, Callable[[Result], Any]]
    ) -> None:
        """Each output is (path, kind, render). Those whose path is None were not requested.

        `render` converts the result to text, or to a matplotlib Figure if the kind is PLOT.
        """
        self._outputs = [(path, kind, render) for path, kind, render in outputs if path is not None]
        self._force = force

    @property
    def uses_stdout(self) -> bool:
        return any(path == STDOUT for path, _, _ in self._outputs)

    def validate(self, input_paths: Iterable[PathLike]) -> None:
        """Fail before the measurement starts if its result could not be written."""
        outputs = [(path, kind) for path, kind, _ in self._outputs]
        validate_output_files(outputs, input_paths, self._force)

    def write(self, result: Result, input_paths: Iterable[PathLike]) -> None:
        """Write the files and then standard output, so that a closed pipe loses no file.

        `input_paths` are all the files that the run read, including any found while reading.
        """
        self.validate(input_paths)
        for path, kind, render in sorted(self._outputs, key=lambda item: item[0] == STDOUT):
            if path == STDOUT:
                sys.stdout.write(render(result))
            elif kind is PLOT:
                save_plot(render(result), path, (), self._force)
            else:
                write_output(path, render(result).encode(), kind, force=self._force)
