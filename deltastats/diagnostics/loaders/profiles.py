"""The behavior of each framework's COCO data loader on each irregularity that the reader flags.

A flag that is absent from a table is harmless. tests/test_loader_verdicts.py checks the first four
profiles against the real data loaders; the others follow their source code.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from deltastats.datasets.flags import CocoFlag, make_coco_flags
from deltastats.diagnostics.finding import Severity
from deltastats.recipe.model import RecipeSpec

AnnotationScope = Literal["all", "unignored", "loaded", "kept"]
"""The annotations on which a flag has an effect. `loaded` is `kept` plus the crowd boxes."""


class LoaderBehavior(NamedTuple):
    """The behavior of a data loader on one flag."""

    effect: str
    """Sentence that follows the profile's `display_name`."""
    scope: AnnotationScope = "all"
    severity: Severity = "error"
    drops_boxes: bool = False
    """True if boxes are dropped without an error; the finding then counts them by class."""


LoaderBehaviors = Mapping[CocoFlag, LoaderBehavior]


@dataclass(frozen=True)
class LoaderProfile:
    """The behavior of one framework's data loader."""

    display_name: str
    """The data loader's name, capitalized for the start of a sentence."""
    behaviors: LoaderBehaviors
    label_source: Literal["sorted", "listed", "ids"]
    """A label is the category's index in the sorted ids, its index in the file, or its id."""
    applies_exif: bool
    wrong_size_effect: str = (
        "uses the pixels as they are, so boxes drawn at the stated size are misplaced."
    )
    """Effect of an image whose size differs from its stated size."""
    mask_behaviors: Mapping[str, LoaderBehaviors] = field(default_factory=dict)
    """Additional behaviors by the recipe's `loader.masks`; the default is DEFAULT_MASK_BEHAVIORS.
    """
    uses_class_list: bool = False
    """The config lists the class names, and a label is an index into that list."""
    counts_background: bool = False
    """True if labels are ids and `num_classes` includes label 0."""


def _map_flags(
    behavior: LoaderBehavior, *groups: Iterable[CocoFlag]
) -> dict[CocoFlag, LoaderBehavior]:
    """Return a table that maps every flag in `groups` to `behavior`."""
    return dict.fromkeys(chain.from_iterable(groups), behavior)


def _map_to_raise(
    *groups: Iterable[CocoFlag], scope: AnnotationScope = "all"
) -> dict[CocoFlag, LoaderBehavior]:
    return _map_flags(LoaderBehavior("raises on it.", scope), *groups)


def _map_to_drop(
    *groups: Iterable[CocoFlag], scope: AnnotationScope = "kept"
) -> dict[CocoFlag, LoaderBehavior]:
    return _map_flags(
        LoaderBehavior("silently drops these boxes.", scope, drops_boxes=True), *groups
    )


_IMAGE_NOT_FOUND = LoaderBehavior(
    "finds no image for them and drops them; with none left, it stops.", drops_boxes=True
)
_FILE_NAME_BEHAVIORS = _map_to_raise(
    make_coco_flags("images.file_name", "absent", "null", "number", "float", "list")
)
_COMMON_BEHAVIORS = {
    **_map_to_raise(
        make_coco_flags("file", "encoding"),
        make_coco_flags("annotations", "null-entry"),
        make_coco_flags("images", "absent", "null-entry"),
    ),
    **_map_to_raise(
        make_coco_flags("categories", "null", "null-entry"),
        make_coco_flags("images.id", "absent", "null", "list"),
    ),
    **_map_to_raise(
        make_coco_flags("categories.id", "absent", "list"),
        make_coco_flags("image_id", "absent", "list"),
        make_coco_flags("category_id", "absent", "null", "list"),
    ),
    **_map_to_raise(make_coco_flags("bbox", "text", "nested", "derived"), scope="unignored"),
    CocoFlag("image_id", "mismatch"): _IMAGE_NOT_FOUND,
}
_PYCOCOTOOLS_BEHAVIORS = _COMMON_BEHAVIORS | {
    **_map_to_raise(make_coco_flags("id", "absent", "list")),
    CocoFlag("id", "repeated"): LoaderBehavior(
        "loads the last annotation with an id instead of the others."
    ),
}

_NO_MASK = LoaderBehavior("has no mask to train on for these boxes.", "kept")
_BITMAP_BEHAVIORS = _map_flags(
    _NO_MASK,
    make_coco_flags(
        "segmentation", "absent", "empty", "text", "number", "flat", "short", "broken-rle"
    ),
)
DEFAULT_MASK_BEHAVIORS = {
    "bitmap": _BITMAP_BEHAVIORS,
    "polygon": _BITMAP_BEHAVIORS
    | _map_flags(_NO_MASK, make_coco_flags("segmentation", "rle", "packed-rle", "rle-size")),
}

_DETECTRON2_MASKS = {
    **_map_to_raise(
        make_coco_flags("segmentation", "absent", "empty", "text-numbers", "rle-size"), scope="kept"
    ),
    **_map_to_drop(make_coco_flags("segmentation", "short", "text")),
}
DETECTRON2 = LoaderProfile(
    "Detectron2",
    {
        **_PYCOCOTOOLS_BEHAVIORS,
        **_FILE_NAME_BEHAVIORS,
        **_map_to_raise(
            make_coco_flags("id", "repeated"),
            make_coco_flags("images.id", "mixed"),
            make_coco_flags("images.size", "absent", "null", "text", "list", "zero"),
        ),
        **_map_to_raise(
            make_coco_flags("categories", "absent", "empty"),
            make_coco_flags("categories.id", "null", "mixed"),
            make_coco_flags("category_id", "mismatch"),
        ),
        **_map_to_raise(
            make_coco_flags("categories.name", "absent", "null", "number", "float", "list"),
            make_coco_flags("ignore", "blank", "text"),
        ),
        **_map_to_raise(
            make_coco_flags("segmentation", "flat", "number", "broken-rle"),
            make_coco_flags("keypoints", "text"),
        ),
        **_map_to_drop(make_coco_flags("iscrowd", "blank", "text")),
    },
    label_source="sorted",
    applies_exif=True,
    wrong_size_effect="raises on it.",
    mask_behaviors={
        "polygon": _DETECTRON2_MASKS
        | _map_to_raise(make_coco_flags("segmentation", "rle", "packed-rle"), scope="kept"),
        "bitmap": _DETECTRON2_MASKS,
    },
)

_MMDET_MASKS = {
    **_map_to_raise(make_coco_flags("segmentation", "absent", "empty", "flat"), scope="loaded"),
    **_map_to_drop(make_coco_flags("segmentation", "short", "broken-rle")),
}
MMDET = LoaderProfile(
    "MMDetection",
    {
        **_PYCOCOTOOLS_BEHAVIORS,
        **_FILE_NAME_BEHAVIORS,
        **_map_to_raise(
            make_coco_flags("id", "repeated"),
            make_coco_flags("images.size", "absent", "null", "text", "list"),
        ),
        **_map_to_raise(
            make_coco_flags("categories", "absent", "empty"),
            make_coco_flags("categories.name", "absent"),
            make_coco_flags("categories.id", "null"),
        ),
        **_map_to_raise(
            make_coco_flags("area", "absent", "null", "text", "list"), scope="unignored"
        ),
        **_map_to_drop(make_coco_flags("category_id", "null", "mismatch"), scope="all"),
        **_map_to_drop(
            make_coco_flags("iscrowd", "text"),
            make_coco_flags("ignore", "text"),
            make_coco_flags("images.size", "zero"),
        ),
        **_map_flags(
            LoaderBehavior("matches no class name to it, and drops its boxes."),
            make_coco_flags("categories.name", "null", "number", "float", "list"),
        ),
    },
    label_source="listed",
    uses_class_list=True,
    applies_exif=True,
    mask_behaviors={
        "polygon": _MMDET_MASKS
        | _map_to_raise(make_coco_flags("segmentation", "text-numbers"), scope="loaded")
        | _map_to_drop(
            make_coco_flags("segmentation", "text", "number", "rle", "packed-rle", "rle-size")
        ),
        "bitmap": _MMDET_MASKS
        | _map_to_raise(
            make_coco_flags("segmentation", "text", "number", "rle-size"), scope="loaded"
        ),
    },
)

_NO_MASK_FOR_TORCHVISION = make_coco_flags(
    "segmentation",
    "absent",
    "empty",
    "text",
    "number",
    "flat",
    "short",
    "short-first",
    "packed-rle",
    "broken-rle",
)
_SKIPS_IMAGE = "takes these for keypoint labels, and skips images with fewer than 10 visible."
TORCHVISION = LoaderProfile(
    "torchvision's reference loader",
    {
        **_PYCOCOTOOLS_BEHAVIORS,
        **_FILE_NAME_BEHAVIORS,
        **_map_to_raise(
            make_coco_flags("images.id", "mixed", "float"),
            make_coco_flags("images.size", "absent", "null", "list", "zero"),
        ),
        **_map_to_raise(
            make_coco_flags("category_id", "text"),
            make_coco_flags("iscrowd", "absent"),
            make_coco_flags("keypoints", "partial"),
        ),
        **_map_to_raise(make_coco_flags("area", "absent", "null", "text", "list"), scope="kept"),
        **_map_to_drop(make_coco_flags("iscrowd", "blank", "text")),
        CocoFlag("images.id", "text"): LoaderBehavior(
            "finds no annotation for an image whose id is text."
        ),
        CocoFlag("keypoints", "unseen"): LoaderBehavior(_SKIPS_IMAGE, drops_boxes=True),
        CocoFlag("keypoints", "few"): LoaderBehavior(
            _SKIPS_IMAGE, severity="warning", drops_boxes=True
        ),
    },
    label_source="ids",
    applies_exif=False,
    mask_behaviors={
        "none": _map_flags(
            LoaderBehavior(
                "decodes masks even for a box model and raises, unless it is run with --use-v2. "
                "A loader that reads boxes alone is not affected.",
                "kept",
                "info",
            ),
            _NO_MASK_FOR_TORCHVISION,
        ),
        "polygon": _map_to_raise(_NO_MASK_FOR_TORCHVISION, scope="kept")
        | _map_to_drop(make_coco_flags("segmentation", "rle", "rle-size")),
        "bitmap": _map_to_raise(_NO_MASK_FOR_TORCHVISION, scope="kept"),
    },
    counts_background=True,
)

EFFDET = LoaderProfile(
    "effdet",
    {
        **_PYCOCOTOOLS_BEHAVIORS,
        **_FILE_NAME_BEHAVIORS,
        **_map_to_raise(
            make_coco_flags("images.id", "mixed"),
            make_coco_flags("images.size", "absent", "null", "text", "list"),
            make_coco_flags("category_id", "word"),
        ),
        **_map_to_raise(
            make_coco_flags("categories", "absent"), make_coco_flags("categories.name", "absent")
        ),
        **_map_to_drop(
            make_coco_flags("iscrowd", "text"),
            make_coco_flags("ignore", "text"),
            make_coco_flags("images.size", "zero"),
        ),
    },
    label_source="ids",
    applies_exif=False,
)

TENSORFLOW = LoaderProfile(
    "TensorFlow's record converter",
    {
        **_COMMON_BEHAVIORS,
        **_FILE_NAME_BEHAVIORS,
        **_map_to_raise(
            make_coco_flags("images.size", "absent", "null", "text", "list", "zero"),
            make_coco_flags("category_id", "word"),
        ),
        **_map_to_raise(
            make_coco_flags("categories", "absent", "empty"),
            make_coco_flags("categories.id", "null", "text"),
        ),
        **_map_to_raise(
            make_coco_flags("categories.name", "absent", "null", "number", "float", "list")
        ),
        **_map_to_raise(
            make_coco_flags("area", "absent", "null", "text", "list"),
            make_coco_flags("iscrowd", "absent", "blank", "text"),
            scope="kept",
        ),
    },
    label_source="listed",
    applies_exif=False,
    wrong_size_effect=(
        "divides boxes by the stated size, or for CSV by the file's, so they are right only if "
        "drawn at that size."
    ),
)

ORIGINAL = LoaderProfile(
    "The original data loader",
    {
        **_PYCOCOTOOLS_BEHAVIORS,
        **_map_to_raise(
            make_coco_flags("images.id", "text", "float"),
            make_coco_flags("images.size", "absent", "null", "text", "list", "zero"),
        ),
        **_map_to_raise(
            make_coco_flags("categories", "absent", "empty"),
            make_coco_flags("categories.name", "absent"),
            make_coco_flags("category_id", "mismatch"),
        ),
        **_map_to_raise(make_coco_flags("area", "absent"), make_coco_flags("iscrowd", "absent")),
        **_map_to_drop(make_coco_flags("area", "null")),
    },
    label_source="listed",
    applies_exif=True,
)

UNKNOWN = LoaderProfile(
    "A loader built on pycocotools",
    {
        flag: behavior._replace(severity="warning")
        for flag, behavior in _PYCOCOTOOLS_BEHAVIORS.items()
    },
    label_source="listed",
    applies_exif=True,
)

_PROFILES_BY_FRAMEWORK = {
    "detectron2": DETECTRON2,
    "mmdet": MMDET,
    "torchvision": TORCHVISION,
    "effdet": EFFDET,
    "tensorflow": TENSORFLOW,
    "original": ORIGINAL,
}


def get_loader_profile(recipe: RecipeSpec) -> LoaderProfile:
    return _PROFILES_BY_FRAMEWORK.get(recipe.framework, UNKNOWN)
