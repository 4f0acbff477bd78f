"""The entries of `augment.steps`. Each is a table whose `step` key names its type."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta

from deltastats.recipe.fields import (
    AtLeastOne,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Size,
)

PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
Sides = Annotated[tuple[Positive, ...], Meta(max_length=2)]
"""[width, height], or empty for the key's default."""
ResizeMode = Literal["fit", "inside", "warp", "none"]
SizeSampling = Literal["choice", "range"]
IouRule = Literal["any-centred", "every-box", "any-box"]
Ious = Annotated[tuple[Fraction, ...], Meta(min_length=1)]
Trials = Annotated[int, Meta(ge=1, le=200)]

SSD_IOUS = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
# Probabilities such as 3 × (1 / 3) can sum to slightly more than 1.
_PROBABILITY_TOLERANCE = 1e-9


class _Step(Section, frozen=True, kw_only=True, tag_field="step", omit_defaults=True):
    pass


class ResizeStep(_Step, frozen=True, kw_only=True, tag="resize"):
    """Resize the image. Without keys, it uses `resize` and `augment.sizes`."""

    mode: ResizeMode | None = None
    sizes: tuple[Size, ...] = ()
    size_sampling: SizeSampling = "choice"
    size_factor: tuple[Positive, Positive] = (1, 1)

    def __post_init__(self) -> None:
        if self.size_sampling == "range" and len(self.sizes) != 2:
            raise ValueError(f'size_sampling = "range" needs two sizes, got {len(self.sizes)}')

    @property
    def uses_recipe_size(self) -> bool:
        return not self.sizes and self.size_factor == (1, 1)


class FlipStep(_Step, frozen=True, kw_only=True, tag="flip"):
    """The probability of each flip. The three are mutually exclusive."""

    horizontal: Fraction = 0.5
    vertical: Fraction = 0
    diagonal: Fraction = 0

    def __post_init__(self) -> None:
        total = self.horizontal + self.vertical + self.diagonal
        if total > 1 + _PROBABILITY_TOLERANCE:
            raise ValueError(f"the flip probabilities must sum to at most 1, got {total:g}")


class TurnStep(_Step, frozen=True, kw_only=True, tag="turn"):
    """Rotate by 90° counterclockwise. Put it in a choice to make it random."""


class CropStep(_Step, frozen=True, kw_only=True, tag="crop"):
    """Crop to a random window, whose width and height are drawn independently."""

    smallest: Sides = ()
    """Empty for `resize.size`."""
    largest: Sides = ()
    """Empty for `smallest`."""
    relative: bool = False
    """The sides are fractions of the image's, not pixels."""
    clip: bool = True

    def __post_init__(self) -> None:
        actual = f"got smallest = {list(self.smallest)} and largest = {list(self.largest)}"
        if 1 in (len(self.smallest), len(self.largest)):
            raise ValueError(f"a crop's sizes must be [width, height], {actual}")
        if not self.smallest and (self.largest or self.relative):
            raise ValueError("a crop with largest or relative requires smallest = [width, height]")
        if any(low > high for low, high in zip(self.smallest, self.largest, strict=False)):
            raise ValueError(f"a crop's smallest must not be larger than its largest, {actual}")
        if self.relative and max(self.smallest + self.largest) > 1:
            raise ValueError(f"a relative crop's sizes must be fractions of at most 1, {actual}")


class ZoomOutStep(_Step, frozen=True, kw_only=True, tag="zoom-out"):
    """SSD's zoom-out: place the image on a canvas of `range` times its sides."""

    chance: Fraction = 0.5
    range: tuple[AtLeastOne, AtLeastOne] = (1, 4)


class IouCropStep(_Step, frozen=True, kw_only=True, tag="iou-crop"):
    """SSD's crop to a random minimum IoU with the boxes. It keeps the boxes centered in it."""

    rule: IouRule = "every-box"
    ious: Ious = SSD_IOUS
    min_side: PositiveFraction = 0.3
    trials: Trials = 50

    def __post_init__(self) -> None:
        if 1 not in self.ious:
            raise ValueError(f"ious must include 1, which skips the crop, got {list(self.ious)}")


class CoverCropStep(_Step, frozen=True, kw_only=True, tag="cover-crop"):
    """TensorFlow's crop to a window that contains the fraction `cover` of some box."""

    cover: Fraction = 1
    aspect_range: tuple[Positive, Positive] = (0.75, 1.33)
    """Width / height."""
    area_range: tuple[PositiveFraction, PositiveFraction] = (0.1, 1)
    keep_from: Fraction = 0.3
    """A box is kept if at least this fraction of it is in the window."""
    clip: bool = True


class PadStep(_Step, frozen=True, kw_only=True, tag="pad"):
    """Pad right and bottom, to at least `size` and then, if `square` is set, to a square."""

    size: tuple[Count, Count] = (0, 0)
    square: bool = False


class FilterStep(_Step, frozen=True, kw_only=True, tag="filter"):
    """Keep the boxes that are wider and taller than this, in the current pixels."""

    min_sides: tuple[NonNegative, NonNegative] = (1, 1)


class ChoiceStep(_Step, frozen=True, kw_only=True, tag="choice"):
    """Apply one of several lists of steps, chosen at random."""

    options: Annotated["tuple[Steps, ...]", Meta(min_length=1, max_length=64)]
    chances: tuple[Fraction, ...] = ()
    """The probability of each option; empty for equal probabilities."""

    def __post_init__(self) -> None:
        # Configs round probabilities, such as 0.33 for a third.
        sums_to_one = abs(sum(self.chances) - 1) < 0.02
        if self.chances and not (len(self.chances) == len(self.options) and sums_to_one):
            raise ValueError(
                f"chances must have one value for each of {len(self.options)} options and "
                f"sum to 1, got {list(self.chances)}"
            )


Step = (
    ResizeStep
    | FlipStep
    | TurnStep
    | CropStep
    | ZoomOutStep
    | IouCropStep
    | CoverCropStep
    | PadStep
    | FilterStep
    | ChoiceStep
)
Steps = Annotated[tuple[Step, ...], Meta(max_length=64)]


def walk_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield `steps` and, recursively, the steps inside their choices."""
    for step in steps:
        yield step
        if isinstance(step, ChoiceStep):
            for option in step.options:
                yield from walk_steps(option)


def contains_resize(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, ResizeStep) for step in walk_steps(steps))
