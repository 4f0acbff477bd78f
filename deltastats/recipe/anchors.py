"""The `anchors` section of a recipe."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from deltastats.recipe.augmentation import Augment, Resize
from deltastats.recipe.fields import (
    Fraction,
    NonNegative,
    Numbers,
    Positive,
    Section,
    Signed,
    Size,
    describe_key,
)

AnchorShapeRule = Literal[
    "rounded",
    "area",
    "scaled",
    "integer",
    "stretched",
    "grid",
    "multiscale",
    "ssd-relative",
    "ssd-scaled",
    "ssd-normalised",
    "ssd-layers",
]

# Standard detectors have 15 to 45 shapes over all their levels.
MAX_SHAPES = 1000
# A relative size above this was probably given in pixels by mistake.
_MAX_RELATIVE_SIZE = 4


@dataclass(frozen=True)
class AnchorTraits:
    """How a value of `anchors.shapes` interprets the other keys, and what it requires."""

    paired_sizes: bool = False
    """A level's sizes are [its size, the next level's size]."""
    mirrored_ratios: bool = False
    """Two squares and each ratio's inverse are added to the ratios."""
    relative_sizes: bool = False
    """Sizes are fractions of the input's side."""
    normalized: bool = False
    """Anchors and boxes are matched in normalized coordinates."""
    inclusive: bool = False
    """Corners are integer pixels, with widths of x2 - x1 + 1."""
    fixed_canvas: bool = False
    """The anchors are valid for a single input size."""


_TRAITS: dict[AnchorShapeRule, AnchorTraits] = {
    "integer": AnchorTraits(inclusive=True),
    "stretched": AnchorTraits(fixed_canvas=True),
    "multiscale": AnchorTraits(normalized=True, fixed_canvas=True),
    "ssd-scaled": AnchorTraits(paired_sizes=True, mirrored_ratios=True),
    "ssd-relative": AnchorTraits(
        paired_sizes=True, mirrored_ratios=True, relative_sizes=True, fixed_canvas=True
    ),
    "ssd-normalised": AnchorTraits(
        paired_sizes=True, mirrored_ratios=True, normalized=True, fixed_canvas=True
    ),
    "ssd-layers": AnchorTraits(
        paired_sizes=True, relative_sizes=True, normalized=True, fixed_canvas=True
    ),
}


class Anchors(Section, frozen=True, kw_only=True):
    """The reference boxes of the rpn or dense stage."""

    shapes: Annotated[
        AnchorShapeRule,
        describe_key("The arithmetic that converts sizes and ratios to corners (docs/recipes.md)."),
    ] = "area"
    strides: Annotated[Numbers, describe_key("The stride of each level, in pixels.")]
    sizes: Annotated[
        tuple[Numbers, ...],
        describe_key(
            "A list for each level, or one for all. The ssd shapes take [size, next size]."
        ),
    ]
    ratios: Annotated[
        tuple[tuple[Positive, ...], ...],
        describe_key(
            "Height / width, listed like sizes. Most ssd shapes add each ratio's inverse."
        ),
    ] = ((0.5, 1, 2),)
    offset: Annotated[Fraction, describe_key("The anchor's center within its cell, in cells.")] = 0
    spacing: Annotated[
        Literal["stride", "floor", "even"],
        describe_key(
            "Distance between cells: the stride, or padded size / cells, floored or exact."
        ),
    ] = "stride"
    cells: Annotated[
        tuple[Size, ...],
        describe_key("[columns, rows] for each level; empty for ceil(padded / stride)."),
    ] = ()
    base_sizes: Annotated[
        tuple[Positive, ...],
        describe_key("Base sizes of scaled, grid and multiscale shapes; empty for the strides."),
    ] = ()
    size_major: Annotated[
        bool, describe_key("For scaled shapes, apply the size before the ratio.")
    ] = False
    cap_at_image: Annotated[
        bool, describe_key("For ssd-relative shapes, limit sides to the image.")
    ] = False
    border: Annotated[
        Signed,
        describe_key("Remove anchors more than this many pixels outside the image; -1 keeps all."),
    ] = -1
    border_applies: Annotated[
        Literal["before", "after"], describe_key("Apply border before or after matching.")
    ] = "before"
    border_from: Annotated[
        Literal["image", "padded"],
        describe_key("The right and bottom edge that border is measured from."),
    ] = "image"
    keep_touching: Annotated[
        bool, describe_key("Keep an anchor that ends exactly on the right or bottom border.")
    ] = False
    clip: Annotated[bool, describe_key("Clip anchors to the padded image before matching.")] = False
    short_root: Annotated[
        bool,
        describe_key("For stretched shapes, ratios 0.5 and 2 scale sides by 1.4 and 0.7, not √2."),
    ] = False
    reduce_lowest: Annotated[
        bool, describe_key("For ssd-layers shapes, the first level has three fixed shapes.")
    ] = False
    between_ratio: Annotated[
        NonNegative,
        describe_key("For ssd-layers shapes, the ratio at √(size × next size); 0 for none."),
    ] = 1

    def __post_init__(self) -> None:
        level_count = len(self.strides)
        for key, entries, shorthand_length in (
            ("sizes", self.sizes, 1),
            ("ratios", self.ratios, 1),
            ("cells", self.cells, 0),
            ("base_sizes", self.base_sizes, 0),
        ):
            if len(entries) not in (shorthand_length, level_count):
                raise ValueError(
                    f"{key} has {len(entries)} entries, but strides has {level_count} levels"
                )
        if min(self.strides) < 1:
            raise ValueError(f"strides must be at least 1 pixel, got {min(self.strides):g}")
        traits = self.traits
        if not traits.mirrored_ratios and not all(self.ratios):
            raise ValueError(
                "ratios must have at least one value for each level, got an empty list"
            )
        for sizes in self.sizes:
            if traits.paired_sizes and len(sizes) != 2:
                raise ValueError(
                    f"sizes must be [size, next size] for {self.shapes} shapes, got {list(sizes)}"
                )
            if traits.relative_sizes and max(sizes) > _MAX_RELATIVE_SIZE:
                raise ValueError(
                    f"{self.shapes} sizes must be fractions of the input's side, not pixels, "
                    f"got {max(sizes):g}"
                )
        shape_count = sum(len(sizes) * len(ratios) for sizes, ratios in self.get_level_settings())
        if shape_count > MAX_SHAPES:
            raise ValueError(
                f"sizes and ratios give {shape_count:,} anchor shapes, "
                f"over the limit of {MAX_SHAPES:,}"
            )

    @property
    def traits(self) -> AnchorTraits:
        return _TRAITS.get(self.shapes, AnchorTraits())

    @property
    def requires_fixed_canvas(self) -> bool:
        """Whether every padded image must have the same size."""
        return self.traits.fixed_canvas or self.clip

    def get_level_settings(self) -> list[tuple[tuple[float, ...], tuple[float, ...]]]:
        """Return (sizes, ratios) for each level."""
        return [
            (self.sizes[level % len(self.sizes)], self.ratios[level % len(self.ratios)])
            for level in range(len(self.strides))
        ]

    def compute_ratio_factors(self, ratio: float) -> tuple[float, float]:
        """Return the factors on width and height for `ratio`, as effdet's config lists them."""
        if self.short_root and ratio in (0.5, 2):
            return (1.4, 0.7) if ratio < 1 else (0.7, 1.4)
        width_factor = math.sqrt(1 / ratio)
        return width_factor, 1 / width_factor

    def validate_compatibility(self, resize: Resize, augment: Augment, pixel_offset: int) -> None:
        """Raise ValueError if these anchors are incompatible with the recipe's other sections."""
        traits = self.traits
        if traits.normalized != (resize.arithmetic == "normalised"):
            names = ", ".join(name for name, other in _TRAITS.items() if other.normalized)
            raise ValueError(
                f'resize.arithmetic = "normalised" and the anchors.shapes {names} require each '
                f'other, got "{resize.arithmetic}" and "{self.shapes}"'
            )
        if traits.normalized and (self.border >= 0 or self.clip):
            raise ValueError(f"anchors.border and clip are not supported for {self.shapes} anchors")
        if self.clip and self.border >= 0:
            raise ValueError(
                f"anchors.clip requires a negative anchors.border, got {self.border:g}"
            )
        if traits.inclusive != bool(pixel_offset):
            raise ValueError(
                'anchors.shapes = "integer" and loader.corners = "inclusive" require each other'
            )
        # Steps may crop a random size back to the canvas; AnchorGrid verifies that they do.
        has_random_size = not augment.steps and not augment.make_resize_step().uses_recipe_size
        if self.requires_fixed_canvas and (has_random_size or not resize.has_fixed_canvas):
            anchor_type = "clipped" if self.clip else self.shapes
            raise ValueError(
                f"{anchor_type} anchors need one fixed size; check resize.mode, resize.pad_size, "
                "augment.sizes and augment.size_factor"
            )
