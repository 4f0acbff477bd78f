"""The `resize` and `augment` sections of a recipe."""

from typing import Annotated, Literal

from deltastats.recipe.fields import (
    AtLeastOne,
    Count,
    Fraction,
    NonNegative,
    Pixels,
    Positive,
    Section,
    Size,
    describe_key,
)
from deltastats.recipe.steps import (
    SSD_IOUS,
    FlipStep,
    IouCropStep,
    Ious,
    PositiveFraction,
    ResizeMode,
    ResizeStep,
    SizeSampling,
    Steps,
    Trials,
    ZoomOutStep,
    walk_steps,
)


class Resize(Section, frozen=True, kw_only=True):
    """How the stored image is resized and padded to the network's input."""

    mode: Annotated[
        ResizeMode,
        describe_key(
            "Keep the aspect ratio; keep it and pad to the size; stretch; or do not resize."
        ),
    ] = "fit"
    size: Annotated[
        Size,
        describe_key("Test-time size: [short side, longest side] to fit, else [width, height]."),
    ] = (800, 1333)
    rounding: Annotated[
        Literal["floor", "nearest", "two-step", "one-factor", "floor-one-factor", "float32"],
        describe_key("How the new size is rounded (docs/recipes.md)."),
    ] = "nearest"
    arithmetic: Annotated[
        Literal["float32", "float64", "as-written", "shares", "normalised"],
        describe_key("The precision of box scaling (docs/recipes.md)."),
    ] = "float32"
    clip: Annotated[
        Literal["before", "after", "never"],
        describe_key("Clip boxes to the image before or after scaling."),
    ] = "after"
    flip: Annotated[Literal["before", "after"], describe_key("Flip before or after scaling.")] = (
        "after"
    )
    min_sides: Annotated[
        tuple[NonNegative, NonNegative],
        describe_key("Keep boxes wider and taller than this, after scaling."),
    ] = (0, 0)
    pad_multiple: Annotated[Pixels, describe_key("Pad right and bottom to a multiple of this.")] = (
        32
    )
    pad_size: Annotated[
        tuple[Count, Count], describe_key("Pad to at least this [width, height] first.")
    ] = (
        0,
        0,
    )

    @property
    def has_fixed_canvas(self) -> bool:
        """Whether every image is padded to the same size at test time."""
        if self.mode == "fit":
            return min(self.pad_size) >= max(self.size)
        return self.mode != "none"


class Augment(Section, frozen=True, kw_only=True):
    """Training augmentation: zoom-out, crop, steps, resize. --no-augment disables it."""

    flip: Annotated[Fraction, describe_key("Probability of a horizontal flip.")] = 0.5
    vertical_flip: Annotated[Fraction, describe_key("Probability of a vertical flip.")] = 0
    diagonal_flip: Annotated[
        Fraction, describe_key("Probability of both; the three are mutually exclusive.")
    ] = 0
    sizes: Annotated[
        tuple[Size, ...],
        describe_key("Training sizes, in the format of resize.size; empty for that size."),
    ] = ()
    size_sampling: Annotated[
        SizeSampling, describe_key("Draw one of sizes, or any size between its two entries.")
    ] = "choice"
    size_factor: Annotated[
        tuple[Positive, Positive], describe_key("Range of a random factor on the drawn size.")
    ] = (1, 1)
    zoom_out: Annotated[
        Fraction, describe_key("Probability of placing the image on a larger canvas.")
    ] = 0
    zoom_range: Annotated[
        tuple[AtLeastOne, AtLeastOne], describe_key("Range of canvas side / image side.")
    ] = (1, 4)
    crop: Annotated[
        Literal["none", "any-centred", "every-box", "any-box"],
        describe_key("SSD's crop; the value selects which boxes must reach the drawn IoU."),
    ] = "none"
    crop_ious: Annotated[Ious, describe_key("Minimum IoUs to draw from; 1 skips the crop.")] = (
        SSD_IOUS
    )
    crop_min_side: Annotated[
        PositiveFraction, describe_key("The crop's minimum side, as a fraction of the image's.")
    ] = 0.3
    crop_trials: Annotated[Trials, describe_key("Attempts for each drawn IoU.")] = 50
    unsupported: Annotated[
        tuple[str, ...],
        describe_key("Augmentations that are not supported; any requires --no-augment."),
    ] = ()
    steps: Annotated[
        Steps,
        describe_key("Crops, choices and more, in order. The resize is last unless it is listed."),
    ] = ()

    def __post_init__(self) -> None:
        # The keys above are shorthands for steps, which validate their values on construction.
        self.make_flip_step()
        self.make_resize_step()
        self.make_crop_step()

    def validate_compatibility(self, resize: Resize) -> None:
        """Raise ValueError if `resize.rounding` does not support `resize.mode` or a step's mode."""
        modes = [step.mode for step in walk_steps(self.steps) if isinstance(step, ResizeStep)]
        if "inside" in [resize.mode, *modes] and resize.rounding in ("two-step", "one-factor"):
            raise ValueError(
                f'resize.rounding = "{resize.rounding}" does not support mode "inside"'
            )

    def make_flip_step(self) -> FlipStep:
        return FlipStep(
            horizontal=self.flip, vertical=self.vertical_flip, diagonal=self.diagonal_flip
        )

    def make_resize_step(self) -> ResizeStep:
        return ResizeStep(
            sizes=self.sizes, size_sampling=self.size_sampling, size_factor=self.size_factor
        )

    def make_zoom_step(self) -> ZoomOutStep:
        return ZoomOutStep(chance=self.zoom_out, range=self.zoom_range)

    def make_crop_step(self) -> IouCropStep | None:
        if self.crop == "none":
            return None
        return IouCropStep(
            rule=self.crop,
            ious=self.crop_ious,
            min_side=self.crop_min_side,
            trials=self.crop_trials,
        )
