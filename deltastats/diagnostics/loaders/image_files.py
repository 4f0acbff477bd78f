"""Diagnostics of the image files, and of the loader's `indices`."""

from collections.abc import Iterator

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.flags import ImageFileFlag
from deltastats.diagnostics.finding import Finding, FindingType
from deltastats.diagnostics.loaders.profiles import get_loader_profile
from deltastats.recipe.model import RecipeSpec
from deltastats.transforms.loader_filters import find_images_with_annotations, list_loaded_images
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count, format_truncated_list

_RAISE_EFFECT = "The data loader raises when it reads one, which may be late in the first epoch."

MISSING_IMAGE = FindingType(
    "missing-image",
    "error",
    "not in the image directory",
    "The copy is incomplete, or the names differ in their directories, extension or letter case.",
    "Restore the files, correct `file_name`, or remove the images from the dataset.",
    _RAISE_EFFECT,
    unit="image",
)
UNREADABLE_IMAGE = FindingType(
    "unreadable-image",
    "error",
    "empty, truncated or not an image",
    "A download or a copy was interrupted, or the file is a Git LFS pointer.",
    "Copy them again, or remove them from the dataset.",
    _RAISE_EFFECT,
    {"mmdet": "MMDetection raises, or trains on a truncated JPEG with blank pixels."},
    unit="image",
)
UNCHECKED_IMAGE = FindingType(
    "unchecked-image",
    "warning",
    "not checked, as the path leads out of the --images directory",
    "The file is a link out of the directory, or its name is absolute or begins with `..`.",
    "Pass a directory that contains the files themselves.",
    "The data loader follows the path; nothing outside the directory is read here.",
    unit="image",
)
UNSUPPORTED_IMAGE = FindingType(
    "unsupported-image",
    "error",
    "in a format that the framework does not accept",
    "The content is not what the suffix says, as when a WebP download is saved as .jpg.",
    "Convert them to JPEG; renaming the files does not change their format.",
    "TensorFlow decodes only JPEG, PNG, GIF and BMP, and its VOC converter accepts only JPEG.",
    unit="image",
)
WRONG_SIZE = FindingType(
    "wrong-size",
    "error",
    "not of the stated size",
    "The images were resized after labelling, or the labelling tool and the data loader differ on "
    "EXIF rotation.",
    "Apply any EXIF rotation to the pixels, and update the sizes and boxes to match the files.",
    unit="image",
)
INDEX_OUT_OF_RANGE = FindingType(
    "index-out-of-range",
    "error",
    "",
    "`indices` counts the images that are left after the loader's filters.",
    "Shorten the list.",
    "The data loader raises.",
)
FINDING_TYPES = (
    MISSING_IMAGE,
    UNREADABLE_IMAGE,
    UNCHECKED_IMAGE,
    UNSUPPORTED_IMAGE,
    WRONG_SIZE,
    INDEX_OUT_OF_RANGE,
)


def _diagnose_sizes(dataset: Dataset, recipe: RecipeSpec, loaded_mask: Array) -> Iterator[Finding]:
    """Report loaded images whose decoded size differs from their stated size."""
    images, profile = dataset.images, get_loader_profile(recipe)
    stored_sizes, displayed_sizes = images.stored_sizes, images.displayed_sizes
    if stored_sizes is None or displayed_sizes is None:
        return
    decoded_sizes = displayed_sizes if profile.applies_exif else stored_sizes
    mismatch_mask = (
        (decoded_sizes[0] > 0) & (images.sizes[0] > 0) & (decoded_sizes != images.sizes).any(axis=0)
    )
    image_indices = np.flatnonzero(loaded_mask & mismatch_mask)

    def describe_size(image_index: int) -> str:
        name = images.names[image_index]
        is_rotated = (stored_sizes[:, image_index] != displayed_sizes[:, image_index]).any()
        note = "" if not is_rotated else " by EXIF" if profile.applies_exif else " without EXIF"
        return "{} is {:.0f}×{:.0f}".format(name, *decoded_sizes[:, image_index]) + note

    exif = "applies" if profile.applies_exif else "does not apply"
    effect = f"{profile.display_name} {profile.wrong_size_effect} It {exif} EXIF rotation."
    for file_index in np.unique(images.source_indices[image_indices]):
        indices = image_indices[images.source_indices[image_indices] == file_index]
        sizes = format_truncated_list(list(map(describe_size, indices)), max_length=200)
        message = f"{format_count(len(indices), 'image')}: {WRONG_SIZE.message}; {sizes}"
        yield from WRONG_SIZE.report_images(
            indices, dataset, recipe, message=message, effect=effect
        )


def _diagnose_indices(dataset: Dataset, recipe: RecipeSpec) -> Iterator[Finding]:
    if not isinstance(indices := recipe.loader.indices, tuple):
        return
    for file, image_indices in zip(
        dataset.source_names, list_loaded_images(dataset, recipe.loader), strict=True
    ):
        if invalid_indices := [
            index for index in indices if not -len(image_indices) <= index < len(image_indices)
        ]:
            message = (
                f"`indices` has {format_truncated_list(invalid_indices)}, but "
                f"{format_count(len(image_indices), 'image')} load"
            )
            yield INDEX_OUT_OF_RANGE.create_finding(
                recipe, len(invalid_indices), file=file, message=message
            )


def diagnose_image_files(
    dataset: Dataset, recipe: RecipeSpec, kept_mask: Array
) -> Iterator[Finding]:
    """Yield the image findings. `kept_mask` (N,) selects the training annotations."""
    yield from _diagnose_indices(dataset, recipe)
    images = dataset.images
    if images.stored_sizes is None:
        return
    loaded_mask = find_images_with_annotations(dataset, kept_mask) | recipe.loader.keep_empty_images
    coco_mask = np.array([name == "coco" for name in dataset.formats])[images.source_indices]
    for finding_type, error_mask in (
        (MISSING_IMAGE, images.get_flag_mask(ImageFileFlag.MISSING)),
        (UNREADABLE_IMAGE, images.get_flag_mask(ImageFileFlag.UNREADABLE)),
    ):
        yield from finding_type.report_images(
            np.flatnonzero(error_mask & loaded_mask), dataset, recipe
        )
        effect = "They have no training box, so the default data loaders skip them. Others raise."
        yield from finding_type.report_images(
            np.flatnonzero(error_mask & ~loaded_mask),
            dataset,
            recipe,
            severity="warning",
            effect=effect,
        )
    relocated_indices = np.flatnonzero(
        images.get_flag_mask(ImageFileFlag.RELOCATED) & loaded_mask & coco_mask
    )
    for finding in MISSING_IMAGE.report_images(relocated_indices, dataset, recipe):
        finding.message += " under its `file_name`, though there without the leading directories"
        yield finding
    outside_indices = np.flatnonzero(images.get_flag_mask(ImageFileFlag.OUTSIDE_DIRECTORY))
    yield from UNCHECKED_IMAGE.report_images(outside_indices, dataset, recipe)
    if recipe.framework == "tensorflow":
        voc_mask = np.array([name == "voc" for name in dataset.formats])[images.source_indices]
        unsupported_mask = images.get_flag_mask(ImageFileFlag.UNCOMMON_FORMAT) | (
            images.get_flag_mask(ImageFileFlag.NOT_JPEG) & voc_mask
        )
        yield from UNSUPPORTED_IMAGE.report_images(
            np.flatnonzero(unsupported_mask), dataset, recipe
        )
    yield from _diagnose_sizes(dataset, recipe, loaded_mask)
