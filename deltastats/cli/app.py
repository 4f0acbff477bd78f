"""The entry point.

No third-party library is imported at module level, so that `main` handles a Ctrl-C or an error
during the remaining imports.
"""

import gc
import io
import os
import sys
from contextlib import suppress

from deltastats.cli.termination import (
    EXIT_CHECK_FAILED,
    EXIT_ERROR,
    EXIT_INTERRUPTED,
    CheckFailed,
    disable_keyboard_interrupt,
    print_error,
)


def _configure_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # Python sets a stream that was closed at start-up to None.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115, PTH123 (open until exit)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _describe_internal_error(error: BaseException) -> str:
    """Name the exception and the innermost frame of this package that it passed through."""
    from traceback import walk_tb

    locations = [
        f"{frame.f_globals['__name__']}:{line_number}"
        for frame, line_number in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("deltastats.")
    ]
    return (
        f"internal error in {locations[-1]}: {type(error).__name__}: {str(error)[:300]} "
        "(a bug in deltastats; set DELTASTATS_TRACEBACK=1 for the traceback)"
    )


def _run_app() -> int:
    """Run the command line and return its exit code."""
    try:
        from deltastats.cli.commands import app

        app(prog_name="deltastats")
    except CheckFailed:
        return EXIT_CHECK_FAILED
    except SystemExit as request:
        # Typer and Rich exit with 1 on an EOFError or a broken pipe.
        return int(request.code or 0) if request.code in (None, 0, EXIT_INTERRUPTED) else EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        if os.environ.get("DELTASTATS_TRACEBACK"):
            sys.__excepthook__(type(error), error, error.__traceback__)
        print_error(_describe_internal_error(error))
        return EXIT_ERROR
    return 0


def main() -> None:
    disable_keyboard_interrupt()
    # A run creates few reference cycles, and each collection scans every decoded annotation.
    gc.disable()
    _configure_streams()
    exit_code = _run_app()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Python flushes again on exit, and would report a closed pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if not gc.isenabled():
        gc.freeze()  # Otherwise the interpreter still runs a full collection on exit.
    sys.exit(exit_code)
