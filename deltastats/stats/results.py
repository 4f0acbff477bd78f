"""Per-stage parts of a report. These types define the JSON format and docs/report.schema.json.

A Quad is dx, dy, dw, dh. Counts are per pass over the data. An undefined value is None.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from deltastats.datasets.dataset import Id

BINS = 256
DENSITY_BINS = 64
IOU_BINS = 50

Number = Annotated[float, Meta(ge=-1e30, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
_LENGTH_4 = Meta(min_length=4, max_length=4)
Quad = Annotated[list[Number | None], _LENGTH_4]
NonNegativeQuad = Annotated[list[NonNegative | None], _LENGTH_4]
Interval = Annotated[list[Quad], Meta(min_length=2, max_length=2)]
Matrix = Annotated[list[Quad], _LENGTH_4]
BinCounts = Annotated[
    list[Annotated[list[NonNegative], Meta(min_length=BINS, max_length=BINS)]], _LENGTH_4
]
Density = Annotated[list[NonNegative], Meta(min_length=DENSITY_BINS**2, max_length=DENSITY_BINS**2)]
STAGE_NAME_PATTERN = r"^(rpn|dense|roi[0-9]{0,3})$(?!\n)"
StageName = Annotated[str, Meta(pattern=STAGE_NAME_PATTERN)]
Source = Literal["anchors", "proposals", "estimated"]
GroupBy = Literal["category", "size", "level"]


class Coverage(Struct, kw_only=True):
    """The fractions of boxes that are matched by threshold, only by force, or not at all."""

    boxes: NonNegative
    threshold: NonNegative
    forced: NonNegative
    unmatched: NonNegative
    log_size: Number
    """The mean of ln √(width × height), in pixels at the network's input."""
    errors: NonNegativeQuad
    """Standard errors of the four values above."""
    effective_images: NonNegative


class Statistics(Struct, kw_only=True):
    """Moments of a set of targets. Errors are standard errors, clustered by image."""

    name: str
    positives: int
    sampled: NonNegative
    """Expected number of positives after sampling: the total weight of these moments."""
    images: int
    effective_images: NonNegative
    mean: Quad
    std: NonNegativeQuad
    weights: NonNegativeQuad
    mean_error: NonNegativeQuad
    std_error: NonNegativeQuad
    coverage: Coverage | None = None


class Group(Statistics, kw_only=True):
    """One category, box size or pyramid level of a stage."""

    covariance: Matrix | UnsetType = UNSET
    whitening: Matrix | UnsetType = UNSET
    """(covariance + 0.001 I) to the power -1/2, as R-CNN applies it."""


class Histograms(Struct, kw_only=True):
    """Sampled counts of the deltas. The outermost bins end at `low` and `high`."""

    inner_edges: Annotated[list[Number], Meta(min_length=BINS - 1, max_length=BINS - 1)]
    low: Annotated[list[Number], _LENGTH_4]
    high: Annotated[list[Number], _LENGTH_4]
    threshold: BinCounts
    forced: BinCounts
    appended: NonNegative
    """Appended ground truth, whose deltas are all 0. It is in no bin."""
    shift_density: Density
    """Row-major 2D histogram of dy (rows) and dx (columns), on every fourth edge."""
    scale_density: Density
    """Row-major 2D histogram of dh (rows) and dw (columns), on every fourth edge."""


class ListedBox(Struct, kw_only=True):
    """One annotation, valid or invalid."""

    file: str
    annotation_id: Id
    image_id: Id | None
    file_name: str | None
    category: str
    bbox: Quad
    """x, y, width and height in original pixels; None for a value that is absent or not finite."""


class ScoredBox(ListedBox, kw_only=True):
    """An annotation with the `value` that it was ranked by."""

    value: Number


class AnchorFit(Struct, kw_only=True):
    """Distribution of the box shapes and the anchor shapes, in input pixels."""

    best_iou: Annotated[list[NonNegative], Meta(min_length=IOU_BINS, max_length=IOU_BINS)]
    """Boxes by their best IoU with any anchor, in equal bins from 0 to 1."""
    shapes: list[tuple[Number, Number, NonNegative, NonNegative, NonNegative]]
    """Rows of log2 √area, log2(height / width), and box counts: threshold, forced, unmatched."""
    anchors: list[tuple[Number, Number]]
    """The same two coordinates of each anchor shape."""
    worst: list[ScoredBox]
    """The boxes with the lowest best IoU, which is their value."""


class Influence(Struct, kw_only=True):
    boxes: list[ScoredBox]
    """The boxes that contribute most to the variance; `value` is their fraction of it."""
    std_without: NonNegativeQuad


class Regression(Struct, kw_only=True):
    """A ridge regression from the proposals' features, scored on held-out images."""

    ridge: NonNegative
    per_class: bool
    train_pairs: int
    test_pairs: int
    std_before: NonNegativeQuad
    residual_mean: Quad
    residual_std: NonNegativeQuad
    iou_before: NonNegative
    iou_after: NonNegative


VerdictReason = Literal[
    "fits",
    "off",
    "uncertain",
    "unnormalised",
    "hard-coded",
    "estimated",
    "box-loss",
    "per-class",
    "suspect-input",
    "no-positives",
    "far-from-estimate",
    "unusable-proposals",
]


class Verdict(Struct, kw_only=True):
    action: Literal["keep", "change", "none"]
    reason: VerdictReason
    text: str


class LossScale(Struct, kw_only=True):
    """Ratio of a zero prediction's loss with the suggested weights to that with the configured."""

    l1: NonNegative
    smooth_l1: NonNegative
    beta: NonNegative


class Stage(Statistics, kw_only=True):
    """Statistics of one regressor's targets.

    An interval is 95%: lower bounds, then upper bounds.
    """

    name: StageName
    source: Source
    configured_weights: NonNegativeQuad
    configured_means: Quad
    suggested_weights: NonNegativeQuad
    rms: NonNegativeQuad
    """RMS of the configured targets: (delta - configured mean) × configured weight."""
    mean_interval: Interval
    std_interval: Interval
    weights_interval: Interval
    std_range: Interval | UnsetType = UNSET
    """Estimated stages only: σ from early in training to convergence."""
    estimated_from: str | UnsetType = UNSET
    """`ground truth`, or the measured stage whose boxes the estimate starts from."""
    threshold_std: NonNegativeQuad
    """σ without the forced matches."""
    forced_share: NonNegative
    verdict: Verdict
    loss_scale: LossScale | None = None
    histograms: Histograms | None = None
    anchor_fit: AnchorFit | None = None
    influence: Influence | None = None
    regression: Regression | None = None
    groups: dict[GroupBy, list[Group]] = field(default_factory=dict)
