"""The parts of a residuals report. These types define its JSON format.

A Quad is dx, dy, dw, dh, from the detection to its label. An interval is 95%, clustered by image:
lower bounds, then upper bounds. An undefined value is None.
"""

from typing import Literal

from msgspec import Struct

from deltastats.datasets.dataset import Id
from deltastats.stats.results import Interval, ListedBox, Quad

ResidualGroupBy = Literal["category", "size"]
TransformKind = Literal[
    "offset",
    "shift",
    "box-size",
    "scale",
    "scale-offset",
    "long-side",
    "short-side",
    "warp",
    "letterbox",
]


class ResidualMoments(Struct, kw_only=True):
    mean: Quad
    std: Quad
    mean_interval: Interval
    std_interval: Interval


class ResidualGroup(ResidualMoments, kw_only=True):
    """The residuals of all labels, or of one category or size."""

    name: str
    labels: int
    """Valid labels, without crowd and ignore regions."""
    matched: int
    matched_fraction: float
    mean_iou: float | None
    pixels: ResidualMoments
    """The differences in center x, center y, width and height, in original pixels."""


class Transform(Struct, kw_only=True):
    """A transform that maps the labels to the detections."""

    kind: TransformKind
    x: float
    y: float
    """Pixels for `offset`, box sides for `shift`, a factor for `box-size`, `scale` and
    `scale-offset`, and the input size in pixels for the other kinds."""
    offset: list[float] | None = None
    """For `scale-offset`: the x and y in pixels that are added after scaling."""


class Cause(Transform, kw_only=True):
    iou_gain: float
    """The increase in the matches' mean IoU if the transform is undone."""
    iou_gain_interval: list[float]


class ListedDetection(Struct, kw_only=True):
    image_id: Id
    file_name: str | None
    category: str
    score: float
    bbox: Quad
    """x, y, width and height in original pixels, after the report's `alignment` is undone."""


class SuspectLabel(ListedBox, kw_only=True):
    detection: ListedDetection
    iou: float
    outlier_score: float | None = None
    """None if the detection has another class."""
