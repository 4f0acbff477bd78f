"""The Typer application, which imports each command's module on demand."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, cast, get_args, get_origin

import typer
from typer.core import TyperArgument, TyperGroup

from deltastats._version import __version__
from deltastats.cli import panels
from deltastats.cli.project import AppliedSettings, ConfigurableCommand, convert_settings
from deltastats.cli.termination import EXIT_ERROR, enable_keyboard_interrupt, print_error
from deltastats.utils.errors import InputError

COMMANDS = (
    "compute",
    "tune",
    "check",
    "fix",
    "compare",
    "export",
    "rescale",
    "residuals",
    "presets",
)
"""Command NAME is the function NAME in the module `deltastats.cli.NAME`."""

_HIDDEN_PANELS = {"tune": panels.PROPOSALS, "compare": panels.PROPOSALS}
"""The shared flags that a command cannot use. Its help omits them; their settings are ignored."""
_COMMON_FLAGS = {
    "quiet": typer.Option("--quiet", "-q", help="Print no summary; only errors and failures."),
    "isolated": typer.Option("--isolated", help="Ignore the settings in pyproject.toml."),
}
_SETTINGS_KEY = "deltastats.settings"


@contextmanager
def _report_expected_errors(settings: AppliedSettings) -> Iterator[None]:
    """Report invalid input and exhausted resources in one line. `app.main` reports bugs."""
    suffix = f" [settings from {settings}]" if settings.keys else ""
    try:
        yield
    except BrokenPipeError:
        return
    except typer.BadParameter as error:
        error.message += suffix
        raise
    except (InputError, OSError) as error:
        print_error(f"{error}{suffix}")
        raise typer.Exit(EXIT_ERROR) from None
    except MemoryError:
        print_error("out of memory; try --jobs 1, or fewer images")
        raise typer.Exit(EXIT_ERROR) from None


class _Command(ConfigurableCommand):
    """Adds the project's settings to its arguments, and groups the options in its help."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Typer's own list of the arguments shows their Python types.
        summary, *paragraphs = (self.help or "").split("\n\n")
        arguments = [param for param in self.params if isinstance(param, TyperArgument)]
        descriptions = [f"{a.metavar or str(a.name).upper()}: {a.help}" for a in arguments]
        self.short_help, self.help = summary, "\n\n".join([summary, *descriptions, *paragraphs])
        for param in self.params:
            if param in arguments or panels.get_panel(param) == _HIDDEN_PANELS.get(str(self.name)):
                param.hidden = True  # type: ignore[attr-defined]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = defaultdict(list)
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                records[panels.get_panel(param)].append(record)
        for panel in sorted(records, key=panels.get_position):
            with formatter.section(panel):
                formatter.write_dl(records[panel])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        added_arguments: list[str] = []
        settings = AppliedSettings()
        values = self.make_parser(ctx).parse_args(list(args))[0]
        # The parser stores a placeholder for an absent argument.
        given = {n: v for n, v in values.items() if v and isinstance(v, str | list | tuple | bool)}
        # The help option's name depends on the version of Click.
        help_name = getattr(self.get_help_option(ctx), "name", None)
        if not (ctx.resilient_parsing or given.keys() & {help_name, "isolated"}):
            loaders = {name: functools.partial(_load_command, name) for name in COMMANDS}
            with _report_expected_errors(settings):
                added_arguments, settings = convert_settings(self, given, loaders)
        ctx.meta[_SETTINGS_KEY] = settings
        with _report_expected_errors(settings):
            return super().parse_args(ctx, [*added_arguments, *args])
        raise typer.Exit  # The help was written to a closed pipe.


def _adapt_command(command: Callable[..., None]) -> Callable[..., None]:
    """Return the function that Typer calls for `command`.

    Each dataclass parameter is replaced with its `Annotated` fields, and the common flags are
    added. A dataclass field named `project` receives the AppliedSettings.
    """
    groups = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(group_type := parameter.annotation) and isinstance(group_type, type):
            fields = inspect.signature(group_type).parameters.values()
            flags = [field for field in fields if get_origin(field.annotation) is Annotated]
            groups[name] = group_type, flags
            parameters += flags
        else:
            parameters.append(parameter)
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [parameter.replace(kind=kind) for parameter in parameters]
    parameters.append(inspect.Parameter("context", kind, annotation=typer.Context))
    for name, option in _COMMON_FLAGS.items():
        annotation = Annotated[bool, option]
        parameters.append(inspect.Parameter(name, kind, default=False, annotation=annotation))

    @functools.wraps(command)
    def wrapper(context: typer.Context, quiet: bool, isolated: bool, **values: Any) -> None:
        from deltastats.cli.console import is_quiet

        is_quiet.set(quiet)
        settings = context.meta[_SETTINGS_KEY]
        for name, (group_type, flags) in groups.items():
            group_values = {flag.name: values.pop(flag.name) for flag in flags}
            if hasattr(group_type, "project"):
                group_values["project"] = settings
            values[name] = group_type(**group_values)
        enable_keyboard_interrupt()
        with _report_expected_errors(settings):
            command(**values)
            sys.stdout.flush()

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _contains_path_type(annotation: Any) -> bool:
    return annotation is Path or any(map(_contains_path_type, get_args(annotation)))


@functools.cache
def _load_command(name: str) -> _Command:
    function = _adapt_command(getattr(import_module(f"deltastats.cli.{name}"), name))
    command_app = typer.Typer(add_completion=False, rich_markup_mode=None)
    command_app.command(cls=_Command)(function)
    command = cast(_Command, typer.main.get_command(command_app))
    annotations = function.__annotations__
    command.path_names = [key for key in annotations if _contains_path_type(annotations[key])]
    return command


class _LazyCommandGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # An unknown name loads every command, so that Typer can suggest the closest.
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:
            self.commands[name] = _load_command(name)
        return self.commands.get(cmd_name)


app = typer.Typer(
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Rich's tables would show each option's Python type.
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"deltastats {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Check your annotations and anchors against the detector that you really train.

    Example: deltastats compute train.json --preset torchvision/faster-rcnn
    """
