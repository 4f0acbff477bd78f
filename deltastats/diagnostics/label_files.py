"""Findings about the rows of VOC, YOLO and CSV labels."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.text import sanitize_text

_MAX_EXPLAINED_ROWS = 3
_EXCLUDED_EFFECT = "A data loader raises on them or skips them. They are excluded here."

_ROW_ERROR_TYPES = (
    FindingType(
        "broken-row",
        "error",
        "a row that is not a class and a box",
        "",
        "Correct or delete the rows.",
        _EXCLUDED_EFFECT,
    ),
    FindingType(
        "broken-label-file",
        "error",
        "a label file that is missing or cannot be read",
        "",
        "Restore or export the files again, or remove their images from the split.",
        "A data loader raises on it or skips its image. Each file counts as one annotation here.",
    ),
    FindingType(
        "label-without-image",
        "error",
        "labels whose image is missing or cannot be read",
        "",
        "Restore the images, or delete their labels.",
        _EXCLUDED_EFFECT,
    ),
    FindingType(
        "label-without-size",
        "error",
        "labels that state no image size, and have no image to take it from",
        "",
        "Add the sizes, or pass --images DIR.",
        _EXCLUDED_EFFECT,
    ),
    FindingType(
        "class-beyond-names",
        "error",
        "a class number that has no name",
        "",
        "Add the names, or relabel the boxes. YOLO's classes count from 0.",
        _EXCLUDED_EFFECT,
    ),
)
UNNAMED_CLASSES = FindingType(
    "unnamed-classes",
    "info",
    "no class names were found",
    "The YOLO labels have no data.yaml or names file, or the table has no class column.",
    "Add the names, if you want results by class.",
    "YOLO classes are named by their indices, and a table's boxes all have one class.",
)
AMBIGUOUS_POLYGONS = FindingType(
    "ambiguous-polygons",
    "warning",
    "YOLO rows read as polygons may be rotated boxes or keypoints",
    "Every polygon has the same number of points, as oriented boxes (four) and keypoints do.",
    "For keypoints, add kpt_shape to data.yaml. Convert rotated boxes to axis-aligned ones.",
    "The box that encloses each row's points is measured.",
)
FINDING_TYPES = (*_ROW_ERROR_TYPES, UNNAMED_CLASSES, AMBIGUOUS_POLYGONS)


def _find_row_errors(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    """Yield one finding for each error code and source, explaining its first rows."""
    errors, groups = dataset.row_errors, defaultdict(list)
    for row, error in errors.items():
        groups[error.code, dataset.annotations.source_indices[row]].append(row)
    type_by_code = {finding_type.code: finding_type for finding_type in _ROW_ERROR_TYPES}
    for (code, _), rows in groups.items():
        cause = " ".join(
            sanitize_text(f"{dataset.annotations.ids[row]} {errors[row].reason}.", 300)
            for row in rows[:_MAX_EXPLAINED_ROWS]
        )
        yield from type_by_code[code].report_annotations(
            np.array(rows), dataset, recipe, cause=cause
        )


def diagnose_label_files(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    yield from _find_row_errors(dataset, recipe)
    for file, info in zip(dataset.source_names, dataset.source_infos, strict=True):
        if not info.has_class_names:
            yield UNNAMED_CLASSES.create_finding(recipe, 1, file=file)
        if info.ambiguous_polygons:
            yield AMBIGUOUS_POLYGONS.create_finding(recipe, 1, file=file)
