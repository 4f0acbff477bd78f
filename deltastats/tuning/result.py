"""The result of `tune`. These types define its JSON format."""

from typing import Literal

from msgspec import Struct

from deltastats.diagnostics.finding import Finding
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.origin import OriginKind
from deltastats.report.schema import DataSummary, RunSettings
from deltastats.stats.results import Coverage, Stage

TUNING_VERSION = 1
VariantName = Literal["finer-level", "larger-input", "more-anchors", "tiles"]
Setting = Literal["anchors", "thresholds", "weights"]
Reason = Literal[
    "chosen",
    "gain",
    "small-gain",
    "too-few",
    "class-loses",
    "atss",
    "uneven-levels",
    "suspect-input",
    "small-boxes",
    "no-evidence",
    "not-writable",
    "verdict",
]


class Decision(Struct, kw_only=True):
    setting: Setting | VariantName
    action: Literal["keep", "change"]
    reason: Reason
    text: str
    """The reason for the action; for a variant that the user selected, its description."""


class Cost(Struct):
    """Compute cost per image. In a Tuning, both values are multiples of the cost before tuning."""

    pixels: float
    """Input pixels, which determine the cost of the backbone."""
    anchors: float
    """Anchors, which determine the cost of the head."""


class VariantResult(Struct, kw_only=True):
    """Coverage and cost of an architecture variant, with fitted anchors and the old thresholds."""

    name: VariantName
    text: str
    coverage: Coverage
    cost: Cost
    estimated: bool = False


class BaseTuning(Struct, kw_only=True):
    """The result of tuning. All statistics are of the anchor stage, on held-out images."""

    tuning_version: int = TUNING_VERSION
    action: Literal["keep", "change"]
    decisions: list[Decision]
    origin: str
    origin_kind: OriginKind
    changes: list[str]
    data: DataSummary
    settings: RunSettings
    """The fields from `origin` to `settings` describe the input, as in a Report."""
    searched_images: int
    held_out_images: int
    """If no search ran, the number of images in the measured sample."""
    before: Stage
    after: Stage
    anchors_alone: Coverage | None
    """Coverage with the new anchors and the old thresholds; None if the thresholds are unchanged.
    """
    cost: Cost
    ways: list[VariantResult]
    errors: list[Finding]
    """Error findings in the annotations. Their boxes are excluded."""
    start: RecipeSpec
    """The recipe before tuning."""
    recipe: RecipeSpec
