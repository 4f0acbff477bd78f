"""The options of `fix`, including its limit on destructive changes."""

from dataclasses import dataclass

from deltastats.utils.errors import InputError

DEFAULT_MAX_FRACTION = 0.05
_ALWAYS_ALLOWED_COUNT = 2
"""This many entries are within the limit, so that a stray box in a small file is handled too."""


@dataclass(frozen=True)
class RepairOptions:
    clip: bool = False
    drop_duplicates: bool = False
    renumber_labels: bool = False
    correct_sizes: bool = False
    max_fraction: float = DEFAULT_MAX_FRACTION
    """The largest fraction of the entries that one rule may drop or sort."""

    def __post_init__(self) -> None:
        if not 0 <= self.max_fraction <= 1:
            raise InputError(f"--max-fraction must be in [0, 1], got {self.max_fraction:g}")

    def exceeds_limit(self, count: int, total: int) -> bool:
        """Return True if one rule must not change `count` of `total` entries."""
        return count > _ALWAYS_ALLOWED_COUNT and count / total > self.max_fraction

    def describe_excess(self, count: int, total: int, unit: str, reason: str) -> str:
        """Explain that `count` of `total` entries exceed the limit. `unit` is a plural noun."""
        return (
            f"{count:,} of {total:,} {unit} ({count / total:.1%}): {reason}. That exceeds "
            f"--max-fraction {self.max_fraction:g}, which suggests one error in the whole export. "
            "Correct it, or raise the limit."
        )
