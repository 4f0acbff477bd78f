"""The terminal output of `fix`."""

from collections.abc import Iterator

from rich.text import Text

from deltastats.render.terminal_layout import wrap_text, wrap_with_label
from deltastats.repair.changes import Action, Change
from deltastats.repair.marker import FixSource
from deltastats.report.check import BaseCheckResult
from deltastats.utils.text import format_count, sanitize_text

_MAX_ID_COUNT = 5
_MAX_IDS_LENGTH = 80
_MAX_VALUE_LENGTH = 200
_HEADINGS: dict[Action, str] = {"dropped": "Dropped", "mended": "Fixed"}
_OPTION_BY_CODE = {
    "past-edge": "--clip",
    "duplicate-box": "--drop-duplicates",
    "background-label": "--renumber-labels",
    "label-out-of-range": "--renumber-labels",
}
"""The option that resolves each of these findings."""


def _render_change(change: Change, verbose: bool) -> Iterator[Text]:
    count = format_count(len(change.edits), change.subject).replace("categorys", "categories")
    title = f"{count}: {change.reason}"
    if not verbose:
        ids = list(dict.fromkeys(str(edit.id) for edit in change.edits[:_MAX_ID_COUNT]))
        if len(", ".join(ids)) > _MAX_IDS_LENGTH:
            ids = ids[:1]
        ellipsis = ", …" if len(change.edits) > len(ids) else ""
        yield from wrap_text(f"{title} ({', '.join(ids)}{ellipsis})", 2, 2)
        return
    yield from wrap_text(title, 2, 2)
    for edit in change.edits:
        before, after = (
            sanitize_text(" ".join((value or "absent").split()), _MAX_VALUE_LENGTH)
            for value in (edit.before, edit.after)
        )
        description = f"{edit.key} {before} → {after}" if edit.key else before
        yield Text(sanitize_text(f"    {edit.id}: {description}"))


def _render_check(check: BaseCheckResult) -> Iterator[Text]:
    if check.passed:
        yield Text("The copy passes `deltastats check` with this data loader.", "green")
    else:
        yield Text("Left, so `deltastats check` still fails on the copy", "bold red")
    for case in check.failures:
        yield from wrap_with_label("left", "bold red", f"{case.name}: {case.reason}")
        for detail in case.details:
            yield from wrap_text(detail, 4, 2)
    if check.warnings:
        yield from wrap_text(f"Warnings that remain: {', '.join(check.warnings)}.", 0, 2)
    codes = {finding.code for finding in check.report.findings}
    if options := [f"{flag} ({code})" for code, flag in _OPTION_BY_CODE.items() if code in codes]:
        yield from wrap_text(f"Optional repairs: {', '.join(options)}.", 0, 2)


def render_fix(
    source: FixSource,
    changes: list[Change],
    notes: list[str],
    check: BaseCheckResult,
    output_name: str | None = None,
    verbose: bool = False,
) -> Iterator[Text]:
    """Yield the lines that describe a FixResult. `output_name` is None if it was not saved."""
    report = check.report
    title = source.name + (f" ({source.split})" if source.split else "")
    yield from wrap_text(f"{title} → {output_name}" if output_name else title, 0, 2, style="bold")
    kept = f"{report.data.annotations:,} of {format_count(source.annotation_count, 'annotation')}"
    context = [f"{kept} kept, on {format_count(report.data.images, 'image')}"]
    context += [f"for {report.recipe.name} ({report.origin})"] if report.recipe else []
    context += [f"settings from {report.settings.project}"] if report.settings.project else []
    yield from wrap_text("; ".join(context), 0, 2, style="dim")
    for action, heading in _HEADINGS.items():
        if action_changes := [change for change in changes if change.action == action]:
            yield Text()
            yield Text(heading, "bold")
        for change in action_changes:
            yield from _render_change(change, verbose)
    yield Text()
    if not changes:
        yield Text("No entry was changed.")
    elif not verbose:
        yield Text("-v lists each change, and --json PATH saves the list.", "dim")
    for note in notes:
        yield from wrap_text(note, 0, 2, style="yellow")
    yield from _render_check(check)
