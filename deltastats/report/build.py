"""Measure every stage of a run, and assemble the results and findings into a report."""

from typing import get_args

from msgspec import UNSET, UnsetType

from deltastats.datasets.accounting import InputCounts, SkipRule, SourceAccounting
from deltastats.diagnostics.anchor_fit import diagnose_anchor_fit
from deltastats.diagnostics.catalog import FILE_LEVEL_ERROR_CODES, diagnose_annotations
from deltastats.diagnostics.finding import Finding, Severity
from deltastats.diagnostics.label_files import diagnose_label_files
from deltastats.diagnostics.loaders.labels import get_training_labels
from deltastats.diagnostics.proposals import diagnose_proposals
from deltastats.diagnostics.settings import diagnose_settings
from deltastats.diagnostics.stages import diagnose_stage
from deltastats.matching.run import Run
from deltastats.report.schema import (
    BaseReport,
    CheckpointSample,
    DataSummary,
    ItemTotals,
    RunSettings,
    SourceTotals,
)
from deltastats.stats.census import compute_census, count_dropped_boxes
from deltastats.stats.estimate import estimate_stages
from deltastats.stats.measurement import StageMeasurement, exclude_zero_overlap_boxes, measure_stage
from deltastats.stats.results import Stage
from deltastats.stats.summary import add_breakdowns, summarize_stage


def collect_data_findings(run: Run) -> list[Finding]:
    """Return the findings on the label files and annotations, which need no matching."""
    selection = run.selection
    return [
        *diagnose_label_files(run.dataset, run.recipe),
        *diagnose_annotations(
            run.dataset, run.recipe, selection.dropped_masks, selection.kept_mask
        ),
    ]


def _build_stage(
    run: Run, name: str, measurement: StageMeasurement, findings: list[Finding]
) -> Stage:
    """Summarize `measurement`. The `findings` so far may mark its input as unreliable."""
    is_input_suspect = any(
        f.code in FILE_LEVEL_ERROR_CODES or (f.code, f.stage) == ("final-detections", name)
        for f in findings
    )
    stage = summarize_stage(
        name,
        run.recipe.stages[name],
        measurement,
        is_input_suspect,
        run.recipe.has_hard_coded_weights(name),
    )
    add_breakdowns(stage, measurement, run)
    return stage


def _convert_counts(counts: InputCounts) -> ItemTotals:
    skipped = {rule.value: counts.skipped[rule] for rule in SkipRule if counts.skipped[rule]}
    return ItemTotals(
        total=counts.total, read=counts.read, reported=counts.reported, skipped=skipped
    )


def _convert_accounting(accounting: SourceAccounting) -> SourceTotals:
    files, rows = map(_convert_counts, (accounting.files, accounting.rows))
    return SourceTotals(files=files, rows=rows)


def _describe_checkpoint(run: Run) -> CheckpointSample | UnsetType:
    if not (files := run.options.proposals) or not files[0].is_from_checkpoint:
        return UNSET
    return CheckpointSample(file=files[0].name, images=len(files[0].image_indices))


def build_data_summary(run: Run) -> DataSummary:
    """Return the `data` section of the report of `run`."""
    return DataSummary(
        files=run.dataset.source_names,
        splits=[info.split for info in run.dataset.source_infos],
        proposals=[file.name for file in run.options.proposals if not file.is_from_checkpoint],
        checkpoint=_describe_checkpoint(run),
        images=len(run.dataset.images.ids),
        annotations=len(run.dataset.annotations.ids),
        used_images=len(run.training_set.image_indices),
        used_boxes=len(run.training_set.annotation_indices),
        dropped=count_dropped_boxes(run.selection),
        formats=list(run.dataset.formats),
        labels=get_training_labels(run.dataset, run.recipe, run.selection.kept_mask),
        totals=[_convert_accounting(info.accounting) for info in run.dataset.source_infos],
    )


def build_run_settings(run: Run) -> RunSettings:
    """Return the `settings` section of the report of `run`."""
    options = run.options
    return RunSettings(
        augment=options.augment,
        sampling=options.sampling,
        seed=options.seed,
        passes=run.augmented_dataset.pass_count,
        box_format=run.source_dataset.options.box_format or "xywh",
        arguments=list(run.origin.arguments),
    )


def build_report(run: Run) -> BaseReport:
    """Measure the stages that have anchors or proposals, and estimate the others."""
    findings, stages = [*diagnose_settings(run), *collect_data_findings(run)], []
    settings = build_run_settings(run)
    survey = None
    for name in run.measured_stages:
        measurement = measure_stage(run, name)
        findings += diagnose_proposals(run, name, measurement)
        stages.append(_build_stage(run, name, measurement, findings))
        findings += diagnose_stage(run, stages[-1], measurement)
        if measurement.coverage:
            findings += diagnose_anchor_fit(run, stages[-1], measurement)
        run, survey = (
            exclude_zero_overlap_boxes(run, name, measurement),
            measurement.proposal_summary,
        )
    for name, measurement in estimate_stages(run, survey).items():
        stages.append(_build_stage(run, name, measurement, findings))
        findings += diagnose_stage(run, stages[-1], measurement)
    return BaseReport(
        origin=run.origin.recipe,
        origin_kind=run.origin.kind,
        changes=list(run.origin.changes),
        data=build_data_summary(run),
        census=compute_census(run.dataset, run.training_set),
        settings=settings,
        stages=stages,
        findings=sorted(findings, key=lambda f: get_args(Severity).index(f.severity)),
        recipe=run.recipe,
    )
