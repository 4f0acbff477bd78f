"""`fix` and its result."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from deltastats.api.checking import check_sides
from deltastats.api.fix_input import (
    get_single_source,
    include_found_images,
    read_as_coco,
    read_copy,
)
from deltastats.api.measure import GroundTruth
from deltastats.api.options import (
    MeasureKeywords,
    MeasureOptions,
    document_options,
    parse_options,
)
from deltastats.api.sides import Side, measure_side
from deltastats.repair.changes import Change, ChangeLog
from deltastats.repair.coco_document import CocoDocument
from deltastats.repair.marker import COPY_DESCRIPTION, MARKER_KEY, FixSource
from deltastats.repair.options import DEFAULT_MAX_FRACTION, RepairOptions
from deltastats.repair.pipeline import repair_document
from deltastats.report.check import BaseCheckResult
from deltastats.report.check_schema import CheckCase
from deltastats.utils.errors import InputError
from deltastats.utils.files import PathLike, write_output
from deltastats.utils.output_kinds import OutputKind
from deltastats.utils.text import format_count, sanitize_text

if TYPE_CHECKING:
    from typing import Unpack

CHANGES_VERSION = 1


@dataclass(repr=False)
class FixResult:
    """A repaired COCO file, the changes that produced it, and its check result.

    Attributes:
        content: The copy as JSON. `save` adds the marker that identifies the file as generated.
        changes: One entry for each reason, with its edits.
        notes: Remarks on the whole file, including what was deliberately left unchanged.
        check: The result of `check` on the copy, with the same recipe.
        source: The annotations from which the copy was made.
    """

    content: bytes
    changes: list[Change]
    notes: list[str]
    check: BaseCheckResult
    source: FixSource

    def __repr__(self) -> str:
        edit_count = format_count(sum(len(change.edits) for change in self.changes), "change")
        return f"<FixResult {self.source.name}: {edit_count}; {self.check.headline}>"

    def __str__(self) -> str:
        from deltastats.render.fix import render_fix

        lines = render_fix(self.source, self.changes, self.notes, self.check)
        return "\n".join(line.plain for line in lines)

    @property
    def left(self) -> list[CheckCase]:
        """The cases on which `check` still fails for the copy."""
        return self.check.failures

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the copy to `path`.

        An existing file is replaced only if it is an unedited copy of the same source and split,
        or if `force` is True. An input is never replaced.
        """
        if os.fspath(path).endswith(".gz"):
            raise InputError(f"{path}: data loaders read uncompressed JSON; omit the .gz")
        chunks = self.source.add_marker(self.content, Path(path))
        kind = OutputKind(COPY_DESCRIPTION, self.source.is_own_copy)
        write_output(path, chunks, kind, input_paths=self.source.input_paths, force=force)

    def to_json(self) -> str:
        """Return every edit with its values before and after, the notes, and the failing cases."""
        report = self.check.report
        record = {
            "changes_version": CHANGES_VERSION,
            "source": self.source.name,
            "recipe": report.recipe and sanitize_text(report.recipe.name),
            "project": report.settings.project and sanitize_text(report.settings.project),
            "passes_check": self.check.passed,
            "notes": self.notes,
            "left": self.left,
            "changes": [
                {"action": change.action, "subject": change.subject, "reason": change.reason}
                | edit._asdict()
                for change in self.changes
                for edit in change.edits
            ],
        }
        return msgspec.json.format(msgspec.json.encode(record), indent=1).decode() + "\n"


def run_fix(
    ground_truth: GroundTruth, repair_options: RepairOptions, options: MeasureOptions
) -> FixResult:
    """Repair `ground_truth` and check the copy. Nothing is written."""
    source, options = get_single_source(ground_truth, options)
    if repair_options.correct_sizes and not options.images:
        raise InputError("--correct-sizes requires --images DIR")
    log = ChangeLog()
    coco = read_as_coco(source, options, repair_options, log)
    content, fix_source, recipe = coco.content, coco.source, coco.run.recipe
    document = CocoDocument(content)
    has_stale_marker = document.values.pop(MARKER_KEY, None) is not None
    repair_document(
        document,
        coco.run.source_dataset,
        coco.findings,
        recipe,
        repair_options,
        log,
        coco.row_locations,
    )
    is_modified = bool(log.changes or coco.row_locations or has_stale_marker)
    options = include_found_images(options, coco.run.source_dataset)
    # Each of these is as large as the file, so it is freed before the next is built.
    del coco
    content = document.to_bytes() if is_modified else content
    del document

    if recipe.augment.unsupported:
        options = replace(options, augment=False)
    copy, options = read_copy(content, fix_source.name, options)
    check = check_sides(measure_side(Side(copy), None, options))
    return FixResult(content, log.changes, log.notes, check, fix_source)


@document_options
def fix(
    ground_truth: GroundTruth,
    output: PathLike | None = None,
    *,
    clip: bool = False,
    drop_duplicates: bool = False,
    renumber_labels: bool = False,
    correct_sizes: bool = False,
    max_fraction: float = DEFAULT_MAX_FRACTION,
    force: bool = False,
    **keywords: "Unpack[MeasureKeywords]",
) -> FixResult:
    """Make a COCO copy of the annotations that the selected data loader accepts.

    Errors that have one correct repair are repaired, and annotations that cannot train are
    dropped, unless that would hide an error in the whole file.

    Args:
        ground_truth: One path, COCO dict or pycocotools `COCO` object, or the result of `load`.
        output: The path at which to save the copy, if any.
        clip: Clip boxes to their image.
        drop_duplicates: Drop boxes that repeat an earlier one of the same image and category.
        renumber_labels: Number the categories from 1, without gaps.
        correct_sizes: Take wrong image sizes from `images`, even if the boxes fit both sizes.
        max_fraction: The largest fraction of the annotations that one rule may drop or sort.
        force: Replace `output` even if it is not an unedited copy of the same source.

    Returns:
        The copy, its changes, and in `left` the cases on which `check` still fails.

    Raises:
        InputError: If an input or option is invalid, or if a conversion would hide an error.
    """
    repair_options = RepairOptions(
        clip, drop_duplicates, renumber_labels, correct_sizes, max_fraction
    )
    result = run_fix(ground_truth, repair_options, parse_options(keywords))
    if output is not None:
        result.save(output, force=force)
    return result
