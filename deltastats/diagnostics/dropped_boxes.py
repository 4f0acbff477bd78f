"""Diagnostics of valid boxes that the data loader drops, by rule and by class."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.boxes import compute_input_box_sizes
from deltastats.diagnostics.finding import Finding, FindingType, Severity
from deltastats.diagnostics.formatting import format_quoted_names, report_dropped_boxes
from deltastats.diagnostics.loaders.labels import has_class_list_error
from deltastats.diagnostics.loaders.profiles import get_loader_profile
from deltastats.diagnostics.numbering import explain_unlisted_categories
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.ragged import Array

UNKNOWN_CATEGORY = FindingType(
    "unknown-category",
    "error",
    "a category_id that is not among the categories",
    "A category was removed from the list, or a label was mistyped.",
    "List the category or relabel the boxes.",
)
CROWD_BOX = FindingType(
    "crowd-box", "info", "marked iscrowd", "They outline groups of objects.", ""
)
IGNORE_BOX = FindingType(
    "ignore-box",
    "info",
    "marked ignore",
    "The dataset leaves them out of its evaluation.",
    "Delete them or mark them iscrowd, if this behavior is not intended.",
)
FILTERED_BOX = FindingType(
    "filtered-box",
    "info",
    "dropped by the data loader",
    "",
    "Change the rule if these boxes should train.",
    "They are excluded from training and from these statistics.",
)
LOST_CLASS = FindingType(
    "lost-class",
    "warning",
    "",
    "Each of its boxes is flagged crowd or ignore, invalid, or dropped by a data loader rule.",
    "See the other findings for the rule, or remove the class from the dataset.",
    "The model never learns it, and scores 0 on it.",
)
FINDING_TYPES = (UNKNOWN_CATEGORY, CROWD_BOX, IGNORE_BOX, FILTERED_BOX, LOST_CLASS)

_LARGE_DROP_FRACTION = 0.1
"""If at least this fraction of the annotations is dropped, the severity increases."""
_EFFECTS = {
    "drop": "{} drops them, and they are excluded here.",
    "keep": "{} trains on them like any other box, and they are counted here.",
    "raise": "{} raises on them; they are excluded here.",
}


class _DropRule(NamedTuple):
    """Message and severities for one data loader rule. `reason` can use `{key}` for loader keys."""

    reason: str
    severity: Severity
    large_drop_severity: Severity
    fix: str = FILTERED_BOX.fix


_DROP_RULES = {
    # The config or the annotations request these drops.
    "difficult": _DropRule("marked difficult", "info", "warning"),
    "indices": _DropRule("in images that `indices` leaves out", "info", "info"),
    "voc_min_side": _DropRule("a side under {voc_min_side:g} pixels", "info", "warning"),
    "classes": _DropRule("not in the class list", "warning", "warning"),
    # Valid datasets lose a few boxes to these: one box in COCO val2017 is 0.86 pixels tall.
    "min_image_side": _DropRule(
        "in an image with a side under {min_image_side}", "warning", "error"
    ),
    "min_side": _DropRule(
        "a side under {min_side:g} px", "warning", "error", "Redraw or delete them."
    ),
    "skip_speck_images": _DropRule("in an image with no box over a pixel", "warning", "error"),
    "overshoot": _DropRule("past the right or bottom edge", "warning", "error", "Clip them."),
    "max_boxes": _DropRule("after the first {max_boxes} of their image", "warning", "error"),
    # These drop a valid box because of another key of its annotation.
    "require_area": _DropRule(
        "`area` is not positive", "error", "error", "Set area to w × h; `deltastats fix` does so."
    ),
    "require_polygon": _DropRule(
        "no polygon of three or more points",
        "error",
        "error",
        "Write each polygon as x, y, x, y, …, or delete `segmentation` if only boxes train.",
    ),
}
_RULES_WITH_OWN_FINDINGS = ("crowd", "ignore", "unknown_category", "masks")


def _is_large_drop(dropped_mask: Array) -> bool:
    return bool(np.count_nonzero(dropped_mask) >= _LARGE_DROP_FRACTION * len(dropped_mask))


def _diagnose_crowd_and_ignore(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    annotations, loader = dataset.annotations, recipe.loader
    for finding_type, flag_mask, rule in (
        (CROWD_BOX, annotations.crowd_mask, loader.crowd),
        (IGNORE_BOX, annotations.ignore_mask, loader.ignore),
    ):
        severity = finding_type.severity
        if rule == "raise":
            severity = "error"
        elif rule == "drop" and _is_large_drop(flag_mask):
            severity = "warning"
        effect = _EFFECTS[rule].format(get_loader_profile(recipe).display_name)
        yield from report_dropped_boxes(
            finding_type, flag_mask, dataset, recipe, effect=effect, severity=severity
        )


def _diagnose_unknown_categories(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    annotations, rule = dataset.annotations, recipe.loader.unknown_category
    unlisted_mask = np.array([not c.is_listed and c.id is not None for c in dataset.categories])
    if not unlisted_mask.any():
        return
    effect = _EFFECTS[rule].format(get_loader_profile(recipe).display_name)
    if rule == "keep":
        effect += " Their label has no name, and may be beyond the head's classes."
    severity = "warning" if recipe.framework == "other" and rule == "keep" else "error"
    for source_index, info in enumerate(dataset.source_infos):
        source_mask = annotations.source_indices == source_index
        if not info.category_list or annotations.source_category_indices is None:
            continue
        fields = {"effect": effect, "severity": severity}
        category_indices = annotations.source_category_indices[source_mask]
        if cause := explain_unlisted_categories(info.category_list.categories, category_indices):
            fields["cause"] = f"{cause} The listed values then have the wrong class too."
            fields["fix"] = "Map every category_id to the id of its category, not only these."
        mask = unlisted_mask[annotations.category_indices] & source_mask
        yield from report_dropped_boxes(UNKNOWN_CATEGORY, mask, dataset, recipe, **fields)


def _diagnose_loader_rule(
    dataset: Dataset, recipe: RecipeSpec, rule_name: str, dropped_mask: Array
) -> Iterator[Finding]:
    loader, rule = recipe.loader, _DROP_RULES[rule_name]
    cause = (
        f"{get_loader_profile(recipe).display_name} has this rule: loader.{rule_name} in the "
        "recipe."
    )
    if rule_name == "max_boxes" and recipe.framework == "tensorflow":
        cause = "The input pipeline truncates to train_input_reader.max_number_of_boxes."
        box_counts = np.bincount(dataset.annotations.image_indices[dropped_mask])
        required_count = loader.max_boxes + box_counts.max()
        rule = rule._replace(fix=f"Set max_number_of_boxes to at least {required_count}.")
    elif rule_name == "classes" and loader.label_map:
        cause = "The converter raises on a name that the label map lacks, or the decoder drops it."
        rule = rule._replace(
            reason="not in the label map", fix="Correct the label map or the name."
        )
        # The converters for other formats raise on such a name.
        if (
            has_class_list_error(dataset, loader)
            or (dropped_mask & ~dataset.get_format_mask("coco")).any()
        ):
            rule = rule._replace(severity="error", large_drop_severity="error")
    elif rule_name == "classes" and loader.class_list == "default":
        rule = _DropRule(
            "the config has no class list, so the default applies: COCO's 80 names, or VOC's 20",
            "error",
            "error",
            "Give the dataset `metainfo=dict(classes=(…))`, with the names in the file.",
        )
    elif rule_name == "classes" and has_class_list_error(dataset, loader):
        rule = _DropRule(rule.reason, "error", "error", "Correct the class list.")
    reason = rule.reason.format_map(structs.asdict(loader))
    return report_dropped_boxes(
        FILTERED_BOX,
        dropped_mask,
        dataset,
        recipe,
        severity=rule.large_drop_severity if _is_large_drop(dropped_mask) else rule.severity,
        message=f"dropped: {reason}",
        cause=cause,
        fix=rule.fix,
    )


def _diagnose_resize_filter(
    dataset: Dataset, recipe: RecipeSpec, kept_mask: Array
) -> Iterator[Finding]:
    """Report boxes dropped after resizing. `sub-pixel-box` covers limits below 1 pixel."""
    if max(min_sizes := recipe.resize.min_sides) < 1:
        return
    dropped_mask = kept_mask & np.logical_or(
        *(compute_input_box_sizes(dataset, recipe) <= np.array(min_sizes)[:, None])
    )
    yield from report_dropped_boxes(
        FILTERED_BOX,
        dropped_mask,
        dataset,
        recipe,
        severity="warning" if _is_large_drop(dropped_mask) else "info",
        message="dropped: not over {:g}×{:g} pixels at the test-time size".format(*min_sizes),
        cause="The pipeline filters boxes after resizing: resize.min_sides in the recipe.",
    )


def _diagnose_lost_classes(
    dataset: Dataset, recipe: RecipeSpec, kept_mask: Array, unlisted_mask: Array | None
) -> Iterator[Finding]:
    """Report classes without training boxes, except those dropped by the class list."""
    category_indices, category_count = dataset.annotations.category_indices, len(dataset.categories)
    remaining_counts = np.bincount(
        category_indices[kept_mask if unlisted_mask is None else kept_mask | unlisted_mask],
        minlength=category_count,
    )
    lost_mask = (np.bincount(category_indices, minlength=category_count) > 0) & (
        remaining_counts == 0
    )
    names = [
        dataset.category_names[index]
        for index in np.flatnonzero(lost_mask)
        if dataset.categories[index].is_listed
    ]
    if names and kept_mask.any():
        message = (
            f"{format_quoted_names(names)} never train{'s' if len(names) == 1 else ''}: no box is "
            "left"
        )
        yield LOST_CLASS.create_finding(recipe, len(names), names, message=message)


def diagnose_dropped_boxes(
    dataset: Dataset, recipe: RecipeSpec, dropped_masks: dict[str, Array], kept_mask: Array
) -> Iterator[Finding]:
    """Yield the findings for `dropped_masks`, the (N,) mask of each data loader rule."""
    yield from _diagnose_unknown_categories(dataset, recipe)
    yield from _diagnose_crowd_and_ignore(dataset, recipe)
    for rule_name, dropped_mask in dropped_masks.items():
        if rule_name not in _RULES_WITH_OWN_FINDINGS:
            yield from _diagnose_loader_rule(dataset, recipe, rule_name, dropped_mask)
    yield from _diagnose_resize_filter(dataset, recipe, kept_mask)
    yield from _diagnose_lost_classes(dataset, recipe, kept_mask, dropped_masks.get("classes"))
