"""How the process ends: exit codes, error messages and Ctrl-C."""

import os
import signal
import sys
from contextlib import suppress

EXIT_CHECK_FAILED = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


class CheckFailed(SystemExit):
    """The only way to exit with EXIT_CHECK_FAILED."""

    def __init__(self) -> None:
        super().__init__(EXIT_CHECK_FAILED)


def print_error(message: object) -> None:
    """Print `message` on standard error as one sanitized line."""
    from deltastats.utils.text import escape_ci_commands, sanitize_text

    with suppress(OSError):
        print(escape_ci_commands(f"error: {sanitize_text(message)}"), file=sys.stderr)


def _exit_immediately(signal_number: int, frame: object) -> None:
    os._exit(EXIT_INTERRUPTED)


def disable_keyboard_interrupt() -> None:
    """Exit at once on Ctrl-C. An import can swallow a KeyboardInterrupt, or raise ImportError."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_immediately)


def enable_keyboard_interrupt() -> None:
    """Let Ctrl-C raise KeyboardInterrupt again, so that a command removes its temporary files."""
    if signal.getsignal(signal.SIGINT) is _exit_immediately:
        signal.signal(signal.SIGINT, signal.default_int_handler)
