"""The result of `check` as stored in the JSON report. Field names are stored keys."""

from typing import Literal, get_args

from msgspec import UNSET, Struct, UnsetType, field

from deltastats.diagnostics.finding import Finding
from deltastats.stats.drift import Shift
from deltastats.stats.pairing.change_records import Pairing

CaseStatus = Literal["fail", "warn", "known", "mended", "note", "pass", "skip"]
"""Only `fail` fails the check."""
CASE_STATUS_ORDER: tuple[CaseStatus, ...] = get_args(CaseStatus)
"""The order in which outputs list the cases."""


class OccurrenceCounts(Struct, kw_only=True):
    """How many occurrences of a finding are new, known or fixed. With no baseline, all are new."""

    code: str
    new: int
    known: int
    mended: int
    finding: Finding | None = None
    """The finding restricted to its new occurrences; None if it has none or is informational."""


class CheckCase(Struct):
    """One test of a check. `name` is unique within the check."""

    name: str
    status: CaseStatus
    reason: str
    details: list[str] = field(default_factory=list)
    faults: OccurrenceCounts | None = None
    """Set if the case is about a finding."""
    split: str | UnsetType = UNSET
    """The name of the validation split that the case is about, if any."""

    @property
    def passed(self) -> bool | None:
        """None if the case was skipped."""
        return None if self.status == "skip" else self.status != "fail"

    def __repr__(self) -> str:
        return f"<{self.status} {self.name}: {self.reason}>"


class CheckRecord(Struct, kw_only=True):
    """The value of the `check` key of a report."""

    result: Literal["check passed", "check failed"]
    passed: bool
    failures: list[str]
    """The names of the cases that failed."""
    warnings: list[str]
    """The codes of the report's warnings, new or known."""
    baseline: str | None
    notes: list[str]
    cases: list[CheckCase]
    drift: list[Shift]
    pairing: Pairing | None
    """Set if both sides were annotations."""
