"""Terminal output and the progress bar."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.text import Text

from deltastats.api.display import join_lines
from deltastats.matching.run import ProgressCallback
from deltastats.utils.text import CI_COMMAND

_PROGRESS_DELAY_SECONDS = 0.7

is_quiet = ContextVar("is_quiet", default=False)
"""The value of `--quiet`."""


def print_lines(lines: Iterable[Text], stderr: bool = False, *, is_essential: bool = False) -> None:
    """Print `lines`, styled only on a terminal, with CI log commands escaped.

    With `--quiet`, nothing is printed unless `is_essential` is True.
    """
    if is_quiet.get() and not is_essential:
        return
    stream = sys.stderr if stderr else sys.stdout
    console = Console(file=stream)
    if not (lines := list(lines)):
        return
    if console.is_terminal:
        text = Text("\n").join(lines)
        offsets = [match.end() for match in CI_COMMAND.finditer(text.plain)]
        console.print(Text("\\").join(text.divide(offsets)), soft_wrap=True)
    else:
        stream.write(join_lines(lines) + "\n")


@contextmanager
def show_progress() -> Iterator[ProgressCallback | None]:
    """Yield a progress callback, or None if standard error is no terminal. The bar starts late."""
    if is_quiet.get() or not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("reading", total=None)
    timer = threading.Timer(_PROGRESS_DELAY_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda stage, fraction: bar.update(
            task, description=stage, completed=fraction, total=1 if fraction else None
        )
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
