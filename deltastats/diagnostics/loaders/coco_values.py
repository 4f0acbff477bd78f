"""Findings about nonstandard COCO values that a framework's data loader rejects or misreads."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import CocoFlag, CocoForm, CocoKey, make_coco_flags
from deltastats.diagnostics.duplicates import find_duplicate_keys
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.diagnostics.formatting import report_dropped_boxes
from deltastats.diagnostics.loaders.profiles import (
    DEFAULT_MASK_BEHAVIORS,
    AnnotationScope,
    LoaderBehavior,
    get_loader_profile,
)
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count

_FIX_HINT = "`deltastats fix` writes a copy that loads, where the correct value is unambiguous."

ABSENT_KEY = FindingType(
    "absent-key",
    "error",
    "",
    "The exporter leaves out a key that this data loader reads.",
    f"Add it. {_FIX_HINT}",
)
WRONG_TYPE = FindingType(
    "wrong-type",
    "error",
    "",
    "The exporter writes a value in a type that this data loader does not convert.",
    f"Write it as COCO's own files do. {_FIX_HINT}",
)
MISMATCHED_ID = FindingType(
    "mismatched-id",
    "error",
    "",
    'Loaders compare ids as they are written, so "7" is not 7.',
    f"Write every id as an integer. {_FIX_HINT}",
)
DUPLICATE_ID = FindingType(
    "duplicate-id",
    "error",
    "",
    "Ids restart in each image, or files were merged.",
    f"Renumber the annotations. {_FIX_HINT}",
)
UNUSABLE_MASK = FindingType(
    "unusable-mask",
    "error",
    "",
    "The file was exported with boxes alone, or with masks that this data loader cannot use.",
    "Export polygons as [[x, y, x, y, …]], or train without masks.",
)
KEYPOINTS = FindingType(
    "unusable-keypoints",
    "error",
    "",
    "The exporter writes a `keypoints` key, which loaders read even for a box model.",
    "Delete the key if only boxes train.",
)
FILE_ENCODING = FindingType(
    "file-encoding",
    "error",
    "",
    "An editor or PowerShell saved it in that encoding.",
    f"Save it as UTF-8 without a byte-order mark. {_FIX_HINT}",
)
OTHER_BOX_FORMAT = FindingType(
    "other-box-format",
    "warning",
    "",
    "The file is measured as --box-format says, which no stock COCO loader supports.",
    "Convert it with `deltastats fix`, unless your own loader reads that box format.",
    "A stock loader takes each bbox for x, y, width and height in pixels.",
)
FINDING_TYPES = (
    ABSENT_KEY,
    WRONG_TYPE,
    MISMATCHED_ID,
    DUPLICATE_ID,
    UNUSABLE_MASK,
    KEYPOINTS,
    FILE_ENCODING,
    OTHER_BOX_FORMAT,
)

_MESSAGES: dict[CocoForm, str] = {
    "absent": "{} is absent",
    "null": "{} is null",
    "blank": "{} is null or empty",
    "empty": "{} is empty",
    "text": "{} is text",
    "word": "{} is non-numeric text",
    "number": "{} is a number",
    "float": "{} is a float",
    "list": "{} is a list or an object",
    "zero": "{} is 0",
    "null-entry": "an entry of {} is null or not an object",
    "mismatch": "{} is text on one side and a number on the other, or is padded differently",
    "mixed": "{} is text, while others are numbers",
    "repeated": "a duplicate annotation id",
    "encoding": "the file has a byte-order mark, or is UTF-16 or UTF-32",
    "nested": "{} is a list within a list",
    "derived": "no bbox of four numbers; the box here is taken from the segmentation",
    "flat": "{} is one flat list, and not a list of polygons",
    "short": "no polygon has three or more points",
    "short-first": "the first polygon has under three points",
    "text-numbers": "a polygon holds text or null",
    "rle": "{} is RLE",
    "packed-rle": "{} is compressed RLE",
    "rle-size": "{} is RLE of another size than its image",
    "broken-rle": "{} is RLE without counts or size",
    "partial": "{} is not a list of numbers, or is absent although the image's first one has it",
    "unseen": "{} without any visible point",
    "few": "{} with under 10 visible points in the image",
}
"""The message for each form of a flag. The placeholder is the flag's key."""
_TRAINS_MASKS = "the config (MASK_ON, with_mask) trains masks"
_TYPES_BY_KEY: dict[CocoKey, FindingType] = {
    "segmentation": UNUSABLE_MASK,
    "keypoints": KEYPOINTS,
    "file": FILE_ENCODING,
}
_TYPES_BY_FORM: dict[CocoForm, FindingType] = {
    "absent": ABSENT_KEY,
    "derived": ABSENT_KEY,
    "mismatch": MISMATCHED_ID,
    "mixed": MISMATCHED_ID,
    "repeated": DUPLICATE_ID,
}


def _describe_flag(
    flag: CocoFlag, behavior: LoaderBehavior, recipe: RecipeSpec
) -> tuple[FindingType, dict[str, Any]]:
    key, form = flag
    finding_type = _TYPES_BY_KEY.get(key) or _TYPES_BY_FORM.get(form, WRONG_TYPE)
    entry_key = key.rpartition(".")[2]
    name = "`width` or `height`" if entry_key == "size" else f"`{entry_key}`"
    message = _MESSAGES[form].format(name)
    fields: dict[str, Any] = {"severity": behavior.severity}
    if finding_type is UNUSABLE_MASK and recipe.loader.masks == "none":
        fields["cause"] = "This data loader reads `segmentation` even for a box model."
        fields["fix"] = "Write polygons as [[x, y, x, y, …]], or delete the key."
    elif finding_type is UNUSABLE_MASK:
        qualifier = " as polygons" if recipe.loader.masks == "polygon" else ""
        message = f"{_TRAINS_MASKS}{qualifier}, but {message}"
    effect = f"{get_loader_profile(recipe).display_name} {behavior.effect}"
    return finding_type, fields | {"message": message, "effect": effect}


def _find_duplicate_ids(dataset: Dataset) -> tuple[Array, Array]:
    """Return the indices of the annotations with a duplicate id, and of its first occurrence."""
    annotations = dataset.annotations
    try:
        keys = np.frombuffer(array("q", annotations.ids), np.int64)  # type: ignore[type-var]
    except (TypeError, OverflowError):
        codes_by_id: dict[Any, int] = {}
        keys = np.array(
            [codes_by_id.setdefault(id_, len(codes_by_id)) for id_ in annotations.ids], np.int64
        )
    no_id_mask = annotations.get_flag_mask(
        *make_coco_flags("id", "absent", "list"), CocoFlag("annotations", "null-entry")
    )
    comparable_mask = dataset.get_format_mask("coco") & ~no_id_mask
    return find_duplicate_keys(
        mix_hash(mix_hash(keys.view(np.uint64), 0), annotations.source_indices),
        np.flatnonzero(comparable_mask),
    )


def _get_scope_mask(
    scope: AnnotationScope, dataset: Dataset, drop_masks: dict[str, Array], kept_mask: Array
) -> Array:
    """Return the mask of `scope`. Boxes dropped for their mask count as kept, to be reported."""
    match scope:
        case "all":
            return np.ones_like(kept_mask)
        case "unignored":
            return ~drop_masks.get("ignore", np.zeros_like(kept_mask))
        case "loaded":
            return kept_mask | drop_masks.get("masks", False) | drop_masks.get("crowd", False)
        case "kept":
            return kept_mask | drop_masks.get("masks", False)


def _report_flag(
    flag: CocoFlag,
    behavior: LoaderBehavior,
    dataset: Dataset,
    recipe: RecipeSpec,
    scope_mask: Array,
) -> Iterator[Finding]:
    """Yield the findings for `flag` on annotations in `scope_mask`, on images and on sources."""
    finding_type, fields = _describe_flag(flag, behavior, recipe)
    message = fields.pop("message")
    if flag in dataset.annotations.flags:
        flag_mask = dataset.annotations.flags[flag] & scope_mask
        if behavior.drops_boxes:
            yield from report_dropped_boxes(
                finding_type, flag_mask, dataset, recipe, message=message, **fields
            )
        else:
            yield from finding_type.report_annotations(
                np.flatnonzero(flag_mask), dataset, recipe, message=message, **fields
            )
    if flag in dataset.images.flags:
        images = np.flatnonzero(dataset.images.flags[flag])
        for finding in finding_type.report_images(images, dataset, recipe, **fields):
            finding.message = f"{format_count(finding.count, 'image')}: {message}"
            yield finding
    for file, info in zip(dataset.source_names, dataset.source_infos, strict=True):
        if count := info.flag_counts[flag]:
            list_key, dot, _ = flag.key.partition(".")
            prefix = f"{count:,} of the {list_key}: " if dot else ""
            yield finding_type.create_finding(
                recipe, count, [str(flag)], file=file, message=prefix + message, **fields
            )


def _report_masks_of_box_model(
    behaviors: dict[CocoFlag, LoaderBehavior],
    dataset: Dataset,
    recipe: RecipeSpec,
    kept_mask: Array,
) -> Iterator[Finding]:
    """Yield one count without a list of boxes, since masks are usually absent file-wide."""
    if count := int((dataset.annotations.get_flag_mask(*behaviors) & kept_mask).sum()):
        _, fields = _describe_flag(*next(iter(behaviors.items())), recipe)
        fields["message"] = (
            f"{format_count(count, 'box')}: no mask that the reference loader can decode"
        )
        fields["cause"] = "The annotations have boxes alone, or masks in another form."
        fields["fix"] = "Pass --use-v2 to its train.py, or read boxes alone in your own loader."
        yield UNUSABLE_MASK.create_finding(recipe, count, ["masks"], **fields)


def _report_formats_without_masks(
    dataset: Dataset, recipe: RecipeSpec, kept_mask: Array
) -> Iterator[Finding]:
    """Report the boxes without masks in non-COCO sources, where only YOLO polygons have one."""
    if recipe.loader.masks != "none":
        boxes_only_mask = kept_mask & ~dataset.get_format_mask("coco")
        boxes_only_mask[list(dataset.polygons)] = False
        message, effect = f"{_TRAINS_MASKS}, but these are boxes alone", "The mask head raises."
        boxes = np.flatnonzero(boxes_only_mask)
        yield from UNUSABLE_MASK.report_annotations(
            boxes, dataset, recipe, message=message, effect=effect
        )


def diagnose_coco_values(
    dataset: Dataset, recipe: RecipeSpec, drop_masks: dict[str, Array], kept_mask: Array
) -> Iterator[Finding]:
    """Yield the findings for the flags that the recipe's data loader does not tolerate."""
    yield from _report_formats_without_masks(dataset, recipe, kept_mask)
    if "coco" not in dataset.formats:
        return
    profile, masks = get_loader_profile(recipe), recipe.loader.masks
    behaviors = dict(profile.behaviors)
    if masks != "none":
        behaviors |= profile.mask_behaviors.get(masks, DEFAULT_MASK_BEHAVIORS[masks])
    elif masks in profile.mask_behaviors:
        yield from _report_masks_of_box_model(
            dict(profile.mask_behaviors[masks]), dataset, recipe, kept_mask
        )

    present_flags = {*dataset.annotations.flags, *dataset.images.flags}.union(
        *(info.flag_counts for info in dataset.source_infos)
    )
    for flag, behavior in behaviors.items():
        if flag in present_flags:
            scope_mask = _get_scope_mask(behavior.scope, dataset, drop_masks, kept_mask)
            yield from _report_flag(flag, behavior, dataset, recipe, scope_mask)

    if (flag := CocoFlag("id", "repeated")) in behaviors:
        duplicates, originals = _find_duplicate_ids(dataset)
        finding_type, fields = _describe_flag(flag, behaviors[flag], recipe)
        yield from finding_type.report_annotations(
            duplicates, dataset, recipe, original_indices=originals, **fields
        )
    if (box_format := dataset.options.box_format or "xywh") != "xywh":
        message = f"boxes are written as {box_format}, and not as COCO's xywh"
        yield OTHER_BOX_FORMAT.create_finding(recipe, 1, [box_format], message=message)
