"""The settings and the result of one training run. The field names are keys in results.jsonl."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import msgspec

STRIDES = (8, 16, 32, 64, 128)
"""The strides of the small network."""
FULL_SIZE_INPUT = (512, 1024)
"""The full-size network's short side and maximum long side: twice the size of each dataset."""
Weights = tuple[float, float, float, float]


class Job(msgspec.Struct, frozen=True, kw_only=True):
    data: str
    network: Literal["small", "full-size"] = "small"
    detector: Literal["dense", "two-stage", "detectron2-cascade", "mmdet-cascade"]
    sizes: tuple[tuple[float, ...], ...]
    """Anchor sizes for each pyramid level. `ratios` has the same layout."""
    ratios: tuple[tuple[float, ...], ...]
    iou: float
    background_iou: float
    weights: Weights = (1, 1, 1, 1)
    """The coder weights of the dense head or the RPN."""
    loss_weight: float = 1
    roi_weights: "Weights | Job" = (10, 10, 5, 5)
    """The first RoI stage's coder weights, or the job whose final 1/σ gives them."""
    pretraining: "Job | None" = None
    """The job whose checkpoint initializes every layer that does not depend on the classes."""
    rescale: bool = False
    """Whether to convert the pretrained regression layer to `weights`."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    steps: int = 400
    seed: int = 0

    @property
    def prerequisite(self) -> "Job | None":
        """The job that must finish before this one starts."""
        return self.roi_weights if isinstance(self.roi_weights, Job) else self.pretraining

    def get_checkpoint_path(self, work_directory: Path) -> Path:
        digest = hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]
        return work_directory / "checkpoints" / f"{digest}.pt"

    def make_recipe_keywords(self) -> dict[str, Any]:
        """Return the deltastats keyword arguments that describe this job's detector."""
        preset, stage = (
            ("retinanet", "dense") if self.detector == "dense" else ("faster-rcnn", "rpn")
        )
        overrides: dict[str, Any] = {
            "anchors.sizes": self.sizes,
            "anchors.ratios": self.ratios,
            f"stages.{stage}.iou": self.iou,
            f"stages.{stage}.background_iou": self.background_iou,
        }
        if self.network == "small":
            overrides |= {"resize.mode": "none", "anchors.strides": STRIDES}
        else:
            overrides["resize.size"] = FULL_SIZE_INPUT
        return {"preset": f"torchvision/{preset}", "overrides": overrides}


class TargetStatistics(msgspec.Struct):
    """The sampled positives of one RoI stage during one window of steps."""

    positive_count: int
    appended_count: int
    """The number of positives that are appended ground truth."""
    std: list[float]


class Window(msgspec.Struct):
    """The steps from `start` up to, but excluding, `stop`."""

    start: int
    stop: int
    stages: list[TargetStatistics]


class Result(msgspec.Struct, omit_defaults=True):
    job: Job
    ap: float
    """COCO-style AP, 0 to 100, on the validation split; 0 if training diverged."""
    seconds: float
    diverged: bool = False
    windows: list[Window] = []


def read_results(path: Path) -> dict[Job, Result]:
    results = msgspec.json.Decoder(Result).decode_lines(path.read_bytes())
    return {result.job: result for result in results}
