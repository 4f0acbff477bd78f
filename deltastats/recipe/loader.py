"""The `loader` section of a recipe."""

from typing import Annotated, Literal

from deltastats.recipe.fields import Count, NonNegative, Section, describe_key


class Loader(Section, frozen=True, kw_only=True):
    """Which annotations the data loader passes to training."""

    corners: Annotated[
        Literal["float32", "float64", "unrounded", "inclusive"],
        describe_key(
            "Precision of x + w; unrounded is also stored in float64, and inclusive is integer "
            "pixels with widths of x2 - x1 + 1."
        ),
    ] = "float32"
    crowd: Annotated[Literal["drop", "keep"], describe_key("Boxes with iscrowd set.")] = "drop"
    ignore: Annotated[
        Literal["drop", "keep", "raise"],
        describe_key(
            "Boxes with ignore set. With raise, the data loader fails and they are excluded."
        ),
    ] = "keep"
    unknown_category: Annotated[
        Literal["drop", "keep", "raise"],
        describe_key("Boxes whose category the file does not list."),
    ] = "keep"
    classes: Annotated[
        tuple[str, ...], describe_key("Category names to train on; empty for all.")
    ] = ()
    min_side: Annotated[
        NonNegative, describe_key("Drop boxes with a shorter side, before resizing.")
    ] = 0
    require_area: Annotated[bool, describe_key("Drop boxes whose area field is not positive.")] = (
        False
    )
    require_polygon: Annotated[
        bool, describe_key("Drop boxes that have polygons, but none of three or more points.")
    ] = False
    min_image_side: Annotated[Count, describe_key("Skip images with a shorter side.")] = 0
    skip_speck_images: Annotated[
        bool, describe_key("Skip images in which every box has a side of one pixel or less.")
    ] = False
    negative_sides: Annotated[
        Literal["drop", "swap"],
        describe_key("Boxes with a negative side; swap sorts their corners."),
    ] = "drop"
    overshoot: Annotated[
        Literal["keep", "drop"],
        describe_key("COCO or YOLO boxes that cross the image's right or bottom edge."),
    ] = "keep"
    max_boxes: Annotated[
        Count, describe_key("Keep the first n boxes of each image; 0 for all.")
    ] = 0
    voc_shift: Annotated[
        Literal["none", "minima", "all"],
        describe_key(
            "VOC's 1-based corners: subtract 1 from the minima, or truncate and shift all."
        ),
    ] = "none"
    difficult: Annotated[Literal["keep", "drop"], describe_key("VOC boxes marked difficult.")] = (
        "keep"
    )
    voc_min_side: Annotated[NonNegative, describe_key("Drop VOC boxes with a shorter side.")] = 0
    masks: Annotated[
        Literal["none", "polygon", "bitmap"],
        describe_key("The masks that training needs: none, polygons only, or polygons or RLE."),
    ] = "none"
    num_classes: Annotated[Count, describe_key("The config's class count; 0 if it has none.")] = 0
    class_list: Annotated[
        Literal["given", "default", "text"],
        describe_key(
            "Source of classes: a list in the config, the dataset class, or a single string."
        ),
    ] = "given"
    class_ids: Annotated[
        tuple[Count, ...],
        describe_key("The label of each name in classes, if they come from a label map."),
    ] = ()
    indices: Annotated[
        int | tuple[int, ...] | None,
        describe_key("Train on the first n images (the last, if negative), or on these indices."),
    ] = None
    keep_empty_images: Annotated[
        bool,
        describe_key(
            "Load images with no annotation of a selected class, so that indices counts them."
        ),
    ] = False

    @property
    def label_map(self) -> dict[str, int]:
        """The label of each name in TensorFlow's label map; empty if the recipe has none."""
        # An override of `classes` alone leaves ids that no longer correspond to it.
        is_aligned = len(self.classes) == len(self.class_ids)
        return dict(zip(self.classes, self.class_ids, strict=True)) if is_aligned else {}
