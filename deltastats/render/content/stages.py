"""The notes on the stages of a report, and the tables of their outliers and groups."""

from collections.abc import Iterator, Sequence

from deltastats.recipe.stage import StageRecipe
from deltastats.render.content.elements import (
    MISSING_VALUE,
    TextTable,
    format_integer,
    format_number,
)
from deltastats.report.descriptions import format_stage_label
from deltastats.report.schema import BaseReport
from deltastats.stats.results import Coverage, Group, GroupBy, Stage
from deltastats.stats.verdict import select_weights
from deltastats.utils.text import format_count, format_numbers, sanitize_id, sanitize_text

_CHECKPOINT_NOTE = (
    "A checkpoint is valid only with the weights that it was trained with; `deltastats rescale` "
    "converts it. No accuracy gain is implied."
)
_ANCHOR_TRIAL_NOTE = (
    "In training trials of small detectors, measured weights usually scored a little higher than "
    "1,1,1,1, but not reliably, and sometimes lower."
)
_ROI_TRIAL_NOTE = (
    "In training trials of a small detector's RoI head, measured weights only tied with "
    "10,10,5,5, and 1,1,1,1 was worse."
)
_PRIOR_BOX_COUNT = 2
"""Pseudo-count of matched boxes in each group, so that a group of one box does not rank first."""


def get_stage_recipe(report: BaseReport, stage: Stage) -> StageRecipe | None:
    return report.recipe.stages.get(stage.name) if report.recipe else None


def describe_threshold(stage_recipe: StageRecipe | None) -> str:
    """Return the phrase that completes "anchor recall at", such as `IoU 0.7`."""
    if stage_recipe is None:
        return "the positive threshold"
    return f"IoU {stage_recipe.iou:g}" if stage_recipe.matcher == "iou" else "the ATSS threshold"


def format_positive_count(stage: Stage) -> str:
    return f"{'~' if stage.source == 'estimated' else ''}{stage.positives:,}"


def describe_positives(stage: Stage) -> str:
    return f"{format_positive_count(stage)} {'positive' if stage.positives == 1 else 'positives'}"


def describe_coverage(report: BaseReport, stage: Stage, coverage: Coverage) -> str:
    threshold = describe_threshold(get_stage_recipe(report, stage))
    text = (
        f"Anchor recall at {threshold}: {coverage.threshold:.1%}. Boxes with only forced matches: "
        f"{coverage.forced:.1%}. Unmatched boxes: {coverage.unmatched:.1%}."
    )
    if report.settings.augment and report.settings.passes > 1:
        text += (
            f" These are means over {report.settings.passes} augmented passes; the per-box table "
            "is not augmented."
        )
    return text


def _format_stds(values: Sequence[float | None]) -> str:
    return ", ".join(map(format_number, values))


def describe_stage(report: BaseReport, stage: Stage) -> Iterator[str]:
    """Yield the notes that follow the table of `stage`."""
    if isinstance(stage.estimated_from, str) and stage.estimated_from != "ground truth":
        yield f"Estimated from the boxes measured at {sanitize_text(stage.estimated_from)}."
    if stage.verdict.reason == "per-class":
        yield "The per-class constants are under --by category, and in the JSON report."
    if stage.coverage:
        yield describe_coverage(report, stage, stage.coverage)
    if stage.forced_share and stage.source != "estimated":
        std = _format_stds(stage.threshold_std)
        yield f"{stage.forced_share:.1%} of targets are forced; without them σ is {std}."
    if loss := stage.loss_scale:
        yield (
            f"Weights of {format_numbers(stage.suggested_weights)} would make the L1 loss "
            f"{loss.l1:.2g}× and the smooth-L1 loss (β={loss.beta:.2g}) {loss.smooth_l1:.2g}× as "
            "large."
        )
    if stage.verdict.action == "change":
        yield _CHECKPOINT_NOTE
    elif weights := select_weights(stage, measured_weights=True)[0]:
        yield f"To opt in to {format_numbers(weights)}, pass --measured-weights to `export`."
        if stage.verdict.reason == "unnormalised":
            yield _ANCHOR_TRIAL_NOTE
    if stage.name in ("roi", "roi1") and all(stage.configured_weights):
        yield _ROI_TRIAL_NOTE
    if stage.influence and (boxes := stage.influence.boxes):
        image_name = sanitize_text(boxes[0].file_name or f"image {boxes[0].image_id}", 80)
        yield (
            f"The top {format_count(len(boxes), 'annotation')} give "
            f"{sum(box.value for box in boxes):.1%} of the variance, led by annotation "
            f"{sanitize_id(boxes[0].annotation_id)} ({image_name}); without them σ is "
            f"{_format_stds(stage.influence.std_without)}."
        )
    yield from describe_regression(stage)


def describe_regression(stage: Stage) -> Iterator[str]:
    """Yield the result of the ridge regression, which exists if the proposals had features."""
    if fit := stage.regression:
        yield (
            f"Ridge regressor of {stage.name} (λ={fit.ridge:g}) on "
            f"{format_count(fit.test_pairs, 'held-out pair')}: "
            f"IoU {fit.iou_before:.3f} → {fit.iou_after:.3f}; "
            f"σ {_format_stds(fit.std_before)} → {_format_stds(fit.residual_std)}."
        )


def build_outlier_tables(stage: Stage) -> Iterator[TextTable]:
    """Yield the annotations with the most variance, and those with the lowest best IoU."""
    for title, value_column, spec, boxes in (
        ("most variance", "fraction", ".2%", stage.influence.boxes if stage.influence else []),
        ("lowest best IoU", "IoU", ".3f", stage.anchor_fit.worst if stage.anchor_fit else []),
    ):
        rows = [
            [
                sanitize_id(box.annotation_id),
                sanitize_text(box.file_name or box.image_id, 80),
                sanitize_text(box.category, 60),
                *(format_number(side, ".4g") for side in box.bbox[2:]),
                format_number(box.value, spec),
            ]
            for box in boxes
        ]
        if rows:
            header = ["annotation", "image", "class", "w", "h", value_column]
            yield TextTable(f"{stage.name}: {title}", header, rows, label_count=3)


def _rank_group(group: Group) -> tuple[float, float]:
    """Return a sort key: by forced plus twice the unmatched fraction, then by σ, descending."""
    miss_score = 0.0
    if coverage := group.coverage:
        shrinkage = coverage.boxes / (coverage.boxes + _PRIOR_BOX_COUNT)
        miss_score = (coverage.forced + 2 * coverage.unmatched) * shrinkage
    return -miss_score, -max(std or 0 for std in group.std)


def _build_group_row(group: Group, stage: Stage) -> list[str]:
    def format_cells(values: Sequence[float | None]) -> list[str]:
        spec = ".2f" if stage.source == "estimated" else ".3f"
        return [format_number(value if group.positives else None, spec) for value in values]

    row = [
        sanitize_text(group.name, 100),
        format_integer(group.positives),
        *format_cells(group.std),
    ]
    if not stage.coverage:
        return row + format_cells(group.mean[2:])
    if not (coverage := group.coverage):
        return [*row, format_integer(0), MISSING_VALUE, MISSING_VALUE]
    fractions = (format_number(value, ".0%") for value in (coverage.forced, coverage.unmatched))
    return [*row, format_integer(coverage.boxes), *fractions]


def build_group_tables(report: BaseReport, by: GroupBy | None) -> Iterator[TextTable]:
    """Yield each measured stage's groups, worst first; estimated stages if none is measured."""
    if by is None:
        return
    measured = [stage for stage in report.stages if stage.source != "estimated"]
    for stage in measured or report.stages:
        header = [by, "positives", "σ dx", "σ dy", "σ dw", "σ dh"]
        header += ["boxes", "forced", "unmatched"] if stage.coverage else ["mean dw", "mean dh"]
        groups = sorted(stage.groups.get(by, []), key=_rank_group)
        if rows := [_build_group_row(group, stage) for group in groups]:
            yield TextTable(f"{format_stage_label(stage)} by {by}, worst first", header, rows)
