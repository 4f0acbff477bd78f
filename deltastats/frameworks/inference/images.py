"""Decode a training image, and augment its pixels as the engine augments its boxes."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from deltastats.datasets.image_header import DECODED_FORMATS
from deltastats.diagnostics.loaders.profiles import get_loader_profile
from deltastats.matching.run import Run
from deltastats.transforms.augmented_dataset import AugmentedImages, InputTransforms
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.ragged import Array

_UNIT_POINTS = np.array([[0, 1, 0], [0, 0, 1]] * 2, np.float64)
"""(0, 0), (1, 0) and (0, 1), as boxes without extent."""


@dataclass(frozen=True)
class NetworkInput:
    """One augmented image."""

    pixels: Array
    """(H, W, 3) uint8 RGB, before normalization and padding."""
    ground_truth: AugmentedImages
    transforms: InputTransforms

    def to_original(self, boxes: Array) -> Array:
        """Map `boxes` (N, 4) from input pixels to float32 original pixels."""
        corners = self.transforms.to_original(boxes.T, np.zeros(len(boxes), np.intp))
        return corners.T.astype(np.float32)


def _decode_image(run: Run, training_index: int) -> Image.Image:
    images, index = run.dataset.images, run.training_set.image_indices[training_index]
    if not (path := images.paths[index] if images.paths else None):
        name = images.names[index] or f"with id {images.ids[index]!r} and no file name"
        directory = run.source_dataset.options.images or "the dataset's directory"
        raise InputError(f"the image {name} is not in {directory}; check --images")
    with prefix_errors(path):
        try:
            with Image.open(path, formats=DECODED_FORMATS) as stored:
                if get_loader_profile(run.recipe).applies_exif:
                    ImageOps.exif_transpose(stored, in_place=True)
                image = stored.convert("RGB")
        except (ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot be decoded: {error}") from None
        width, height = run.training_set.image_sizes[:, training_index]
        if image.size != (width, height):
            raise InputError(
                f"is {image.width}×{image.height}, but its annotations state {width:g}×{height:g}"
            )
    return image


def _warp_image(image: Image.Image, transforms: InputTransforms) -> Image.Image:
    """Resize with antialiasing, then flip, transpose, crop and pad by copying pixels."""
    points = transforms.to_original(_UNIT_POINTS, np.zeros(3, np.intp))[:2]
    input_to_original = np.column_stack([points[:, 1:] - points[:, :1], points[:, 0]])
    pixel_sides = np.abs(input_to_original[:, :2]).sum(axis=1)
    resized_size = np.maximum(np.rint(image.size / pixel_sides), 1).astype(int)
    input_to_resized = input_to_original * (resized_size / image.size)[:, None]
    width, height = transforms.image_sizes[:, 0].astype(int).tolist()
    return image.resize(tuple(resized_size.tolist()), Image.Resampling.BILINEAR).transform(
        (width, height), Image.Transform.AFFINE, input_to_resized.ravel().tolist()
    )


def load_network_input(run: Run, training_index: int) -> NetworkInput:
    """Return the TrainingSet image `training_index`, as it is augmented in a single pass."""
    ground_truth, transforms = run.augmented_dataset.augment_images(np.array([training_index]), 1)
    image = _warp_image(_decode_image(run, training_index), transforms)
    return NetworkInput(np.asarray(image), ground_truth, transforms)
