"""A section under `stages` in a recipe."""

from enum import Enum
from typing import Annotated, Literal

from msgspec import Meta

from deltastats.recipe.fields import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Signed,
    describe_key,
)


class StageKind(Enum):
    """The type of a stage's reference boxes and output."""

    RPN = "rpn"
    """Regresses anchors to proposals."""
    DENSE = "dense"
    """Regresses anchors to the final detections."""
    ROI = "roi"
    """Regresses the output boxes of the previous stage."""

    @classmethod
    def from_stage_name(cls, name: str) -> "StageKind":
        """Return the kind of the stage `name`: rpn, dense, roi, or roi1, roi2, … in a cascade."""
        return cls(name) if name in ("rpn", "dense") else cls.ROI

    @property
    def uses_anchors(self) -> bool:
        return self is not StageKind.ROI


def make_roi_stage_names(count: int) -> list[str]:
    """Return ["roi"] for a single RoI stage, and ["roi1", "roi2", …] for a cascade."""
    return ["roi"] if count == 1 else [f"roi{index + 1}" for index in range(count)]


class StageRecipe(Section, frozen=True, kw_only=True):
    """The matcher, sampler and box coder of one regression stage."""

    matcher: Annotated[Literal["iou", "atss"], describe_key("A fixed IoU threshold, or ATSS.")] = (
        "iou"
    )
    iou: Annotated[float, Meta(ge=0.01, le=1), describe_key("The minimum IoU of a positive.")] = 0.5
    background_iou: Annotated[
        Fraction | None,
        describe_key("A box is background below this IoU; if absent, below iou."),
    ] = None
    strict: Annotated[
        bool, describe_key("The IoU must be above the threshold, not equal to it.")
    ] = False
    rescue: Annotated[
        Literal[
            "none", "own-best", "claim-all", "claim-first", "claim-first-earliest", "bipartite"
        ],
        describe_key("The rule for low-quality (forced) matches (docs/method.md)."),
    ] = "none"
    rescue_floor: Annotated[Fraction, describe_key("The minimum IoU of a low-quality match.")] = 0
    top_k: Annotated[int, Meta(ge=2, le=100), describe_key("ATSS: candidates on each level.")] = 9
    cap: Annotated[Count, describe_key("Maximum sampled positives per image; 0 for no limit.")] = 0
    batch: Annotated[Count, describe_key("Sampled boxes per image; 0 if there is no sampler.")] = 0
    append_truth: Annotated[
        bool, describe_key("RoI stages: add the ground truth as proposals.")
    ] = False
    weights: Annotated[
        tuple[Positive, Positive, Positive, Positive],
        describe_key("Configured 1/σ of dx, dy, dw, dh."),
    ] = (1, 1, 1, 1)
    means: Annotated[
        tuple[Signed, Signed, Signed, Signed], describe_key("Subtracted before weighting.")
    ] = (
        0,
        0,
        0,
        0,
    )
    normalise: Annotated[
        Literal["weights", "per-class", "whiten"],
        describe_key("Normalize by weights and means, or by statistics measured for each class."),
    ] = "weights"
    coder_drops_pixel: Annotated[
        bool,
        describe_key("With inclusive corners, the coder's widths are x2 - x1, without the + 1."),
    ] = False
    loss: Annotated[
        Literal["deltas", "boxes"],
        describe_key("The loss is on deltas, or on decoded boxes (GIoU)."),
    ] = "deltas"
    beta: Annotated[NonNegative, describe_key("Smooth-L1's transition point; 0 for L1.")] = 0
    loss_weight: Annotated[NonNegative, describe_key("The factor on the regression loss.")] = 1
    clamp: Annotated[
        Literal["above", "both"],
        describe_key("The decoder clamps dw and dh from above, or on both sides."),
    ] = "above"
    tolerance: Annotated[
        float,
        Meta(gt=1, le=1e6),
        describe_key("`check` fails if weight × σ differs from 1 by more than this factor."),
    ] = 2

    @property
    def whitens(self) -> bool:
        return self.normalise == "whiten"
