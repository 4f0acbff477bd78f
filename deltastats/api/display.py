"""The text and plot output that the public result classes share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from deltastats.utils.files import PathLike
from deltastats.utils.text import escape_ci_commands

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.text import Text


def join_lines(lines: Iterable["Text"]) -> str:
    """Return terminal `lines` as unstyled text that is safe to print in a CI log."""
    return escape_ci_commands("\n".join(line.plain for line in lines))


def save_plot(
    figure: "Figure", path: PathLike | None, input_paths: Iterable[PathLike], force: bool
) -> "Figure":
    """Write `figure` to `path`, unless `path` is None, and return it."""
    from deltastats.render.plot import save_figure

    if path is not None:
        save_figure(figure, path, input_paths, force)
    return figure
