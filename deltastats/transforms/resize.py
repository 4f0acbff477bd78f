"""The sizes that each framework resizes and pads images to."""

import numpy as np

from deltastats.recipe.augmentation import Resize
from deltastats.utils.ragged import Array


def compute_resized_sizes(
    image_sizes: Array, target_sizes: Array, resize: Resize
) -> tuple[Array, Array]:
    """Compute image sizes after resizing, with the framework's rounding.

    Each `resize.rounding` reproduces a framework's operation order, because a product such as
    300 × (1333 / 500) can be within one rounding error of an integer.

    Args:
        image_sizes: (2, V) float width and height in pixels.
        target_sizes: (2, V) or (2, 1) in pixels, interpreted like `resize.size`.
        resize: The resize mode and rounding.

    Returns:
        The new (2, V) sizes in pixels, and the (2, V) factors that scale box coordinates.
    """
    if resize.mode == "none":
        return image_sizes, np.ones_like(image_sizes)
    if resize.mode == "warp":
        new_sizes = np.broadcast_to(target_sizes, image_sizes.shape).astype(np.float64)
        return new_sizes, new_sizes / image_sizes
    # The two rows of target_sizes limit the short and long side in "fit", else width and height.
    first_sides, second_sides = (
        (image_sizes.min(axis=0), image_sizes.max(axis=0)) if resize.mode == "fit" else image_sizes
    )
    scales, max_scales = target_sizes[0] / first_sides, target_sizes[1] / second_sides
    match resize.rounding:
        case "floor":
            new_sizes = np.floor(image_sizes * np.minimum(scales, max_scales))
        case "nearest":
            new_sizes = np.floor(image_sizes * np.minimum(scales, max_scales) + 0.5)
        case "two-step":
            fitted_sizes = np.where(
                image_sizes == first_sides, target_sizes[0], image_sizes * scales
            )
            second_scales = np.minimum(target_sizes[1] / fitted_sizes.max(axis=0), 1)
            new_sizes = np.floor(fitted_sizes * second_scales + 0.5)
        case "float32":
            scales = np.minimum(scales, max_scales).astype(np.float32)
            new_sizes = np.rint(image_sizes.astype(np.float32) * scales).astype(np.float64)
        case "one-factor":
            scales = np.where(np.rint(scales * second_sides) > target_sizes[1], max_scales, scales)
            new_sizes = np.maximum(np.rint(image_sizes * scales), 1)
            return new_sizes, np.broadcast_to(scales, image_sizes.shape)
        case "floor-one-factor":
            scales = np.minimum(scales, max_scales)
            new_sizes = np.maximum(np.floor(image_sizes * scales), 1)
            return new_sizes, np.broadcast_to(scales, image_sizes.shape)
    new_sizes = np.maximum(new_sizes, 1)
    return new_sizes, new_sizes / image_sizes


def compute_padded_sizes(image_sizes: Array, resize: Resize) -> Array:
    """Return the (2, V) canvas sizes, in pixels, that resized `image_sizes` are padded to."""
    canvas_sizes = np.maximum(image_sizes, np.array(resize.pad_size)[:, None])
    if resize.mode == "inside":
        canvas_sizes = np.maximum(canvas_sizes, np.array(resize.size)[:, None])
    return np.ceil(canvas_sizes / resize.pad_multiple) * resize.pad_multiple
