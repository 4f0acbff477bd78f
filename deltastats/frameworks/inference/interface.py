"""What each framework's module builds, and from what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from deltastats.checkpoints.state_dicts import StateDict
from deltastats.recipe.model import RecipeSpec
from deltastats.utils.ragged import Array


@dataclass(frozen=True)
class ModelSpec:
    """The inputs of a framework module's `Network` class."""

    recipe: RecipeSpec
    """The source of the coders' weights and means, the proposal count and the padding."""
    state_dict: StateDict
    config_path: Path | None
    """The framework's config; None for torchvision, whose layers the state dict determines."""
    device: str | None
    """A torch device name; None selects CUDA if it is available, and otherwise the CPU."""


class ProposalNetwork(Protocol):
    """The RPN and the cascade regressors of a detector. Boxes are corners in input pixels."""

    def propose_boxes(self, pixels: Array) -> Array:
        """Return the (N, 4) training proposals of an (H, W, 3) uint8 RGB image at input size."""

    def refine_boxes(self, stage_index: int, boxes: Array) -> Array:
        """Return `boxes` (N, 4) of the last image after that RoI stage's regressor, clipped."""
