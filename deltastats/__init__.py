"""Measure the box-regression targets that your detector really trains on."""

from typing import TYPE_CHECKING, Any

from deltastats._version import __version__

if TYPE_CHECKING:
    from deltastats.api.exports import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "Accumulator",
    "BoxCoder",
    "CheckResult",
    "Comparison",
    "Dataset",
    "Finding",
    "FixResult",
    "InputError",
    "Limits",
    "Recipe",
    "Recording",
    "Report",
    "Residuals",
    "Stage",
    "Tuning",
    "__version__",
    "boxes",
    "check",
    "compare",
    "compute",
    "fix",
    "load",
    "matches",
    "record",
    "rescale",
    "residuals",
    "tune",
]


def __getattr__(name: str) -> Any:
    # The import is deferred so that the command line can install its Ctrl-C handler first.
    if name not in __all__:
        raise AttributeError(f"module 'deltastats' has no attribute {name!r}")
    from deltastats.api import exports

    return getattr(exports, name)


def __dir__() -> list[str]:
    return __all__
