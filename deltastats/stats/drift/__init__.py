"""Drift tests: differences between two datasets that exceed both sampling noise and a limit."""

from deltastats.stats.drift.shift import Limits, Shift

__all__ = ["Limits", "Shift"]
