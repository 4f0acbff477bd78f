"""The random crop that Detectron2 and MMDetection share."""

from deltastats.recipe.tables import RecipeTable

CROP_TYPES = ("absolute", "absolute_range", "relative", "relative_range")
MASK_CROP_ASSUMPTION = (
    "Boxes are clipped at the crop's edge. Training also shrinks them to what is left of their "
    "masks, which is not modelled."
)


def build_crop_step(crop_type: str, size: tuple[float, float]) -> RecipeTable:
    """Return a recipe's crop step.

    `size` is (height, width), or (minimum side, maximum side) for "absolute_range".
    """
    if crop_type == "absolute_range":
        smallest, largest = [size[0], size[0]], [size[1], size[1]]
    else:
        smallest = [size[1], size[0]]
        largest = [1, 1] if crop_type == "relative_range" else smallest
    relative = crop_type.startswith("relative")
    return {"step": "crop", "smallest": smallest, "largest": largest, "relative": relative}
