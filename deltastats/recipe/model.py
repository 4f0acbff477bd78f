"""The recipe schema. The public subclass in `deltastats.api` adds loading and saving.

Pickles from the first release refer to this module by name.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from deltastats.recipe.anchors import Anchors
from deltastats.recipe.augmentation import Augment, Resize
from deltastats.recipe.fields import Section, describe_key
from deltastats.recipe.loader import Loader
from deltastats.recipe.pipeline_hints import PipelineHints
from deltastats.recipe.stage import StageKind, StageRecipe, make_roi_stage_names

RECIPE_VERSION = 1
_HARD_CODED_WEIGHTS = {("tensorflow", "rpn"): (10, 10, 5, 5), ("tensorflow", "roi"): (10, 10, 5, 5)}
"""Weights other than 1,1,1,1 that no config can change, by framework and stage name."""


class RecipeSpec(Section, frozen=True, kw_only=True):
    """All the settings that determine a detector's regression targets."""

    version: Annotated[int, describe_key("The version of the recipe format.")] = RECIPE_VERSION
    name: Annotated[str, describe_key("Shown in reports.")] = "custom"
    framework: Annotated[
        Literal["torchvision", "detectron2", "mmdet", "original", "effdet", "tensorflow", "other"],
        describe_key("The data loader that findings refer to. No statistic depends on it."),
    ] = "other"
    proposals: Annotated[
        int,
        Meta(ge=1, le=10**6),
        describe_key("Training proposals for each image; used by the estimate."),
    ] = 2000
    assumptions: Annotated[
        tuple[str, ...],
        describe_key("Assumptions made where a config was ambiguous. Shown in reports."),
    ] = ()
    changed_from: Annotated[
        dict[str, Any],
        describe_key("Original values of the overridden keys, for `export`; false if absent."),
    ] = field(default_factory=dict)
    loader: Loader = field(default_factory=Loader)
    resize: Resize = field(default_factory=Resize)
    augment: Augment = field(default_factory=Augment)
    anchors: Anchors | None = None
    pipeline: PipelineHints | None = None
    stages: Annotated[dict[str, StageRecipe], Meta(min_length=1, max_length=32)]

    def __post_init__(self) -> None:
        stage_names = list(self.stages)
        roi_stage_names = (
            stage_names[1:]
            if StageKind.from_stage_name(stage_names[0]).uses_anchors
            else stage_names
        )
        if roi_stage_names not in (["roi1"], make_roi_stage_names(len(roi_stage_names))):
            raise ValueError(
                f"stages are {', '.join(stage_names)}; they must be rpn or dense, "
                "then roi or roi1, roi2, …, in that order"
            )
        if (self.anchors is None) != (roi_stage_names == stage_names):
            raise ValueError("[anchors] and a stage named rpn or dense require each other")
        self.augment.validate_compatibility(self.resize)
        if self.anchors:
            self.anchors.validate_compatibility(self.resize, self.augment, self.pixel_offset)
        for name, stage in self.stages.items():
            self._validate_stage(name, stage)

    def _validate_stage(self, name: str, stage: StageRecipe) -> None:
        error_message = None
        if StageKind.from_stage_name(name) is StageKind.ROI:
            if stage.matcher == "atss" or stage.rescue == "bipartite":
                error_message = 'matcher = "atss" and rescue = "bipartite" require an anchor stage'
        elif stage.append_truth:
            error_message = "append_truth requires an RoI stage"
        elif stage.matcher == "atss" and self.anchors:
            if any(
                len(sizes) * len(ratios) != 1 for sizes, ratios in self.anchors.get_level_settings()
            ):
                error_message = "ATSS with several anchors in a cell has no defined nearest anchors"
            elif self.anchors.clip:
                error_message = "ATSS is not supported with anchors.clip"
            elif stage.rescue != "none":
                error_message = f'ATSS requires rescue = "none", got "{stage.rescue}"'
        if stage.coder_drops_pixel and not self.pixel_offset:
            error_message = 'coder_drops_pixel requires loader.corners = "inclusive"'
        if error_message:
            raise ValueError(f"stages.{name}: {error_message}")

    def has_hard_coded_weights(self, name: str) -> bool:
        """Return True if the weights of the stage `name` are constants in the framework's code."""
        return self.stages[name].weights == _HARD_CODED_WEIGHTS.get((self.framework, name))

    @property
    def pixel_offset(self) -> int:
        """1 if corners are inclusive, so that a width is x2 - x1 + 1; otherwise 0."""
        return int(self.loader.corners == "inclusive")

    @property
    def anchor_stage(self) -> str | None:
        """The name of the rpn or dense stage, if the recipe has one."""
        return next(iter(self.stages)) if self.anchors else None

    @property
    def roi_stages(self) -> list[str]:
        """The names of the RoI stages, in order."""
        return [name for name in self.stages if name != self.anchor_stage]
