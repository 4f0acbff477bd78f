"""Decide whether a report passes `check`."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec import UNSET, structs

from deltastats.diagnostics.catalog import FINDING_TYPES_BY_CODE
from deltastats.diagnostics.finding import Finding
from deltastats.diagnostics.loaders.image_files import MISSING_IMAGE, UNREADABLE_IMAGE
from deltastats.matching.run import Run
from deltastats.report.baseline import align_matcher_findings, must_match_by_id
from deltastats.report.baseline_keys import translate_baseline_keys
from deltastats.report.check_cases import (
    build_drift_cases,
    build_finding_cases,
    build_weight_cases,
)
from deltastats.report.check_schema import CASE_STATUS_ORDER, CheckCase, CheckRecord
from deltastats.report.compare import BaseComparison, list_setting_differences
from deltastats.report.schema import BaseReport
from deltastats.utils.errors import InputError, format_suggestion
from deltastats.utils.text import format_count, format_truncated_list

_MAX_DIFFERENCES = 5
_SHARED_IMAGES_NOTE = (
    "Both sides were read against the same images, so every missing or unreadable image counts as "
    "new. Use a report as the baseline to tolerate those that are known."
)


@dataclass(frozen=True)
class CheckRules:
    """The failure criteria of a check, other than the drift limits."""

    tolerance: float | None = None
    """The largest allowed factor between weight × σ and 1; overrides that of each stage."""
    accept: Collection[str] = ()
    """Codes of errors that do not fail the check."""
    fail_on: Collection[str] = ()
    """Codes of warnings and info findings that fail the check."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not self.tolerance > 1:
            raise InputError(f"tolerance must be a factor above 1, got {self.tolerance:g}")
        for code in (*self.accept, *self.fail_on):
            if code not in FINDING_TYPES_BY_CODE:
                raise InputError(
                    f"unknown finding code {code!r}{format_suggestion(code, FINDING_TYPES_BY_CODE)}"
                )
            if code in self.accept and code in self.fail_on:
                raise InputError(f"{code} is in both accept and fail-on; remove it from one")


@dataclass(repr=False)
class BaseCheckResult:
    """The outcome of a check."""

    report: BaseReport
    cases: list[CheckCase]
    """Sorted by status, failures first."""
    comparison: BaseComparison | None
    """Set if there is a baseline, which is its first side."""
    notes: list[str]
    """Limits of the comparison with the baseline."""
    run: Run | None
    """None if a stored report was checked instead of annotations."""
    splits: dict[str, "BaseCheckResult"] = field(default_factory=dict)
    """The result of each validation split by name. Its cases are in `cases` too."""

    def __repr__(self) -> str:
        return f"<{self.headline}>"

    @property
    def failures(self) -> list[CheckCase]:
        return [case for case in self.cases if case.status == "fail"]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def findings(self) -> list[Finding]:
        """The findings of the report and of every validation split."""
        return [f for result in (self, *self.splits.values()) for f in result.report.findings]

    @property
    def warnings(self) -> list[str]:
        """The distinct codes of the warnings, new or known."""
        codes = (finding.code for finding in self.findings if finding.severity == "warning")
        return list(dict.fromkeys(codes))

    @property
    def headline(self) -> str:
        if self.passed:
            return "check passed"
        return f"check failed: {format_count(len(self.failures), 'failure')}"

    def to_record(self) -> CheckRecord:
        comparison = self.comparison
        return CheckRecord(
            result="check passed" if self.passed else "check failed",
            passed=self.passed,
            failures=[case.name for case in self.failures],
            warnings=self.warnings,
            baseline=comparison.names[0] if comparison else None,
            notes=self.notes,
            cases=self.cases,
            drift=comparison.drift if comparison else [],
            pairing=comparison.pairing if comparison else None,
        )

    def to_json(self) -> str:
        """Return the report with this result under `check`; it is usable as a baseline."""
        validation = {name: split.report for name, split in self.splits.items()} or UNSET
        return structs.replace(self.report, check=self.to_record(), validation=validation).to_json()

    def add_split(self, name: str, split: "BaseCheckResult") -> None:
        """Add a validation split, with the cases about its findings and its failed drift tests."""
        # The weights apply only to the data that trains.
        weight_names = {case.name for case in build_weight_cases(split.report, None, None)}
        split.cases = [
            structs.replace(case, name=f"{case.name} in {name}", split=name)
            for case in split.cases
            if case.name not in weight_names
            and (case.faults or case.name == "findings" or case.status not in ("pass", "skip"))
        ]
        self.splits[name] = split
        self.cases += split.cases
        self.cases.sort(key=lambda case: CASE_STATUS_ORDER.index(case.status))


def require_same_settings(baseline: BaseReport, report: BaseReport) -> None:
    """Raise InputError unless `baseline` and `report` were measured with the same settings."""
    differences = list_setting_differences(baseline, report)
    if not differences:
        return
    if not (baseline.recipe and report.recipe):
        raise InputError(
            "a recording can be checked only against another recording; use `compare` to see it "
            "beside a report of annotations"
        )
    # Another preset differs in dozens of keys, so only the first entry, its name, is listed.
    is_other_preset = baseline.recipe.name != report.recipe.name
    limit = 1 if is_other_preset and len(differences) > _MAX_DIFFERENCES else _MAX_DIFFERENCES
    listed = format_truncated_list(differences, limit, max_length=400, separator="; ")
    raise InputError(
        f"the baseline was made with another recipe ({listed}); "
        "to use the baseline's recipe, set no detector in the options or in pyproject.toml, or "
        "else make a new baseline"
    )


def _describe_baseline_limits(comparison: BaseComparison) -> Iterator[str]:
    baseline, report = comparison.first, comparison.second
    if must_match_by_id(report, baseline):
        yield (
            "A version 1 report identifies annotations by id, so renumbered ones count as new. "
            "Make a new baseline to identify them by image, box and category."
        )
    else:
        if baseline.deltastats_version != report.deltastats_version:
            yield (
                f"The baseline is from deltastats {baseline.deltastats_version}. "
                "Findings that it did not look for count as new."
            )
        if baseline.settings.box_format != report.settings.box_format:
            yield f"The baseline's boxes were read as {baseline.settings.box_format}."
    if report.settings.has_image_directory and not baseline.settings.has_image_directory:
        yield "The baseline was made without --images, so errors in the images count as new."
    if baseline.settings.has_image_directory and not report.settings.has_image_directory:
        yield "The baseline was made with --images. Without it, errors in the images look fixed."
    if comparison.pairing and report.data.proposals:
        yield "The proposals were not used for the baseline, so their findings count as new."
    if comparison.pairing and report.data.checkpoint:
        yield "The checkpoint was not run on the baseline, so its stages' findings count as new."


def _align_baseline(comparison: BaseComparison, has_shared_images: bool) -> BaseReport:
    """Return the baseline with the findings that the second side's are classified against."""
    baseline = translate_baseline_keys(comparison)
    if has_shared_images:
        # The present directory is no evidence of which files existed at the time of the baseline.
        codes = MISSING_IMAGE.code, UNREADABLE_IMAGE.code
        baseline.findings = [finding for finding in baseline.findings if finding.code not in codes]
    if comparison.datasets:
        return align_matcher_findings(
            baseline, comparison.second, comparison.datasets.changed_image_masks
        )
    return baseline


def _make_names_unique(cases: list[CheckCase]) -> list[CheckCase]:
    """Number repeated case names, because test reporters identify a case by its name."""
    name_counts: Counter[str] = Counter()
    result = []
    for case in cases:
        name_counts[case.name] += 1
        suffix = f" ({name_counts[case.name]})" if name_counts[case.name] > 1 else ""
        result.append(structs.replace(case, name=case.name + suffix))
    return result


def check_report(
    report: BaseReport,
    rules: CheckRules,
    comparison: BaseComparison | None = None,
    run: Run | None = None,
    has_shared_images: bool = False,
) -> BaseCheckResult:
    """Evaluate the findings, weights and drift of `report`.

    Args:
        report: The report to check.
        rules: The weight tolerance, and the finding codes to accept or to fail on.
        comparison: The baseline (first side) compared with `report` (second side), if any.
        run: The run that produced `report`, if it was measured from annotations.
        has_shared_images: True if the baseline was read against the image directory of `report`.
    """
    baseline = _align_baseline(comparison, has_shared_images) if comparison else None
    dataset = run.dataset if run else None
    cases = [
        *build_finding_cases(report, baseline, rules.accept, rules.fail_on, dataset),
        *build_weight_cases(report, baseline, rules.tolerance),
        *(build_drift_cases(comparison) if comparison else ()),
    ]
    cases.sort(key=lambda case: CASE_STATUS_ORDER.index(case.status))
    notes = list(_describe_baseline_limits(comparison)) if comparison else []
    notes += [_SHARED_IMAGES_NOTE] if has_shared_images else []
    return BaseCheckResult(report, _make_names_unique(cases), comparison, notes, run)
