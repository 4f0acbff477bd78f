"""Migrations for stored reports of earlier schema versions.

Version 2 only adds keys, so a version 1 report decodes with their defaults. This module lists the
keys and finding codes of version 1, so that such a report is compared only on what it holds and is
saved unchanged. These lists never change.
"""

from typing import Any

from deltastats.recipe.origin import OriginKind
from deltastats.stats.census import BoxCounts, Census
from deltastats.stats.results import Coverage, Stage

JsonObject = dict[str, Any]

_V1_RECIPE_KEYS = {
    "": "version name framework proposals loader resize augment anchors stages",
    "loader": "corners crowd ignore unknown_category classes min_side require_area require_polygon "
    "min_image_side skip_speck_images",
    "resize": "mode size rounding arithmetic clip flip min_sides pad_multiple pad_size",
    "augment": "flip vertical_flip diagonal_flip sizes size_sampling size_factor zoom_out "
    "zoom_range crop crop_ious crop_min_side crop_trials unsupported",
    "anchors": "shapes strides sizes ratios offset spacing cells base_sizes size_major "
    "cap_at_image border border_applies",
    "stages": "matcher iou strict rescue rescue_floor top_k cap batch append_truth weights means "
    "normalise coder_drops_pixel loss beta tolerance",
}
"""Space-separated keys by recipe section; the empty section is the top level."""
_V1_DATA_KEYS = "files proposals images annotations used_images used_boxes"
_V1_SETTINGS_KEYS = "augment sampling seed passes"
_V1_FINDING_KEYS = (
    "code severity count message cause effect fix file stage annotation_ids image_ids file_names"
)
_V1_FINDING_CODES = (
    "non-finite-box missing-box degenerate-box outside-image unknown-image no-anchor-overlap "
    "corner-format swapped-size no-positives non-finite-target stray-target past-edge "
    "sub-pixel-box duplicate-box duplicate-id unknown-category beyond-clamp mean-offset few-images "
    "unknown-proposal-image images-without-proposals non-finite-proposal final-detections "
    "no-regression crowd-box ignore-box filtered-box truncated-box"
)
_ORIGIN_KIND_BY_PREFIX = {
    "default preset": OriginKind.DEFAULT_PRESET,
    "preset": OriginKind.PRESET,
    "recipe file": OriginKind.RECIPE_FILE,
    "Recipe object": OriginKind.RECIPE_OBJECT,
}
"""The prefixes of `origin` that releases before 0.3 wrote, other than for a framework's config."""


def derive_origin_kind(origin: str) -> OriginKind:
    """Return the kind of `origin`, for a report that has a recipe but no `origin_kind` key."""
    kinds = (kind for prefix, kind in _ORIGIN_KIND_BY_PREFIX.items() if origin.startswith(prefix))
    return next(kinds, OriginKind.FRAMEWORK_CONFIG)


def is_v1_finding_code(code: str) -> bool:
    """Return True if the release that wrote version 1 reports could emit `code`."""
    return code in _V1_FINDING_CODES.split()


def is_v1_recipe_key(dotted_key: str) -> bool:
    """Return True if version 1 stored `dotted_key`, such as `stages.rpn.iou`, in its recipe."""
    *sections, key = dotted_key.split(".")
    return key in _V1_RECIPE_KEYS.get(sections[0] if sections else "", "").split()


def _select_keys(content: JsonObject, keys: str) -> JsonObject:
    return {key: value for key, value in content.items() if key in keys.split()}


def _downgrade_recipe(recipe: JsonObject) -> JsonObject:
    result = _select_keys(recipe, _V1_RECIPE_KEYS[""])
    for section in ("loader", "resize", "augment", "anchors"):
        if result.get(section):
            result[section] = _select_keys(result[section], _V1_RECIPE_KEYS[section])
    result["stages"] = {
        name: _select_keys(stage, _V1_RECIPE_KEYS["stages"])
        for name, stage in result["stages"].items()
    }
    return result


def downgrade_to_v1(report: JsonObject) -> JsonObject:
    """Return `report` without the keys that were added after version 1."""
    return {key: value for key, value in report.items() if key != "census"} | {
        "data": _select_keys(report["data"], _V1_DATA_KEYS),
        "settings": _select_keys(report["settings"], _V1_SETTINGS_KEYS),
        "findings": [_select_keys(finding, _V1_FINDING_KEYS) for finding in report["findings"]],
        "recipe": report["recipe"] and _downgrade_recipe(report["recipe"]),
    }


def derive_v1_census(stage: Stage) -> Census | None:
    """Return box counts from the coverage of `stage`, or None if it is not an anchor stage.

    Version 1 has no `census` key, and the coverage is its only source of per-class counts.
    """

    def to_box_counts(coverage: Coverage) -> BoxCounts:
        return BoxCounts(boxes=coverage.boxes, effective_images=coverage.effective_images)

    if not stage.coverage:
        return None
    groups = stage.groups.get("category", [])
    return Census(
        total=to_box_counts(stage.coverage),
        classes={group.name: to_box_counts(group.coverage) for group in groups if group.coverage},
    )
