"""`record` and `Recording`: the regression targets that a live model encodes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from deltastats.api.report import Report
from deltastats.diagnostics.catalog import FINDING_TYPES_BY_CODE
from deltastats.diagnostics.stages import diagnose_statistics
from deltastats.frameworks.detectron2 import hooks as detectron2
from deltastats.frameworks.mmdet import hooks as mmdet
from deltastats.frameworks.torchvision import hooks as torchvision
from deltastats.geometry.boxes import compute_iou, compute_sides
from deltastats.recipe.origin import OriginKind
from deltastats.recording import migrations
from deltastats.recording.accumulator import Accumulator
from deltastats.recording.hooks import HookRegistry, unwrap_model
from deltastats.report.schema import DataSummary, RunSettings
from deltastats.stats.results import STAGE_NAME_PATTERN
from deltastats.utils.errors import InputError

# The framework compares a float32 IoU with its threshold; the IoU computed here is float64.
_IOU_TOLERANCE = 1e-6
_HOOK_INSTALLERS = {
    "torchvision": torchvision.register_hooks,
    "detectron2": detectron2.register_hooks,
    "mmdet": mmdet.register_hooks,
}


class Recording:
    """One Accumulator for each stage. It can be pickled and merged.

    Args:
        stages: The accumulators by stage name, in pipeline order.
        origin: The value of the report's `origin` key.
    """

    __module__ = "deltastats"  # Pickles store this path, so it must not depend on the layout.

    def __init__(
        self, stages: Mapping[str, Accumulator] | None = None, origin: str = "recording"
    ) -> None:
        self.stages = dict(stages or {})
        self.origin = origin
        self._error_counts: Counter[tuple[str, str]] = Counter()

    def add_tensors(self, stage: str, gt: Any, boxes: Any, threshold: float) -> None:
        """Add the positive matches of one image. Invalid boxes are counted and skipped.

        Args:
            stage: The stage name.
            gt: A tensor (N, 4) of ground-truth boxes, as x1, y1, x2, y2 in pixels.
            boxes: The anchor or proposal matched to each row of `gt`, in the same format.
            threshold: The IoU below which a match is a low-quality match.
        """
        gt_boxes, reference_boxes = (
            tensor.detach().cpu().double().numpy().T for tensor in (gt, boxes)
        )
        with np.errstate(all="ignore"):
            box_sides = np.concatenate([compute_sides(gt_boxes), compute_sides(reference_boxes)])
        valid_mask = (np.isfinite(box_sides) & (box_sides > 0)).all(axis=0)
        gt_boxes, reference_boxes = gt_boxes[:, valid_mask], reference_boxes[:, valid_mask]
        ious = compute_iou(gt_boxes, reference_boxes)
        self._error_counts["non-finite-target", stage] += int((~valid_mask).sum())
        self._error_counts["stray-target", stage] += int((ious == 0).sum())
        self.stages[stage].add(
            gt_boxes.T, reference_boxes.T, forced=ious < threshold - _IOU_TOLERANCE
        )

    def merge(self, other: "Recording") -> "Recording":
        """Add the statistics of `other`, such as another rank's recording, and return self."""
        if list(self.stages) != list(other.stages):
            raise InputError(
                "only recordings with the same stages can be merged: "
                f"expected {list(self.stages)}, got {list(other.stages)}"
            )
        for name, accumulator in self.stages.items():
            accumulator.merge(other.stages[name])
        self._error_counts += other._error_counts
        return self

    def __getstate__(self) -> migrations.RecordingState:
        return {
            "version": migrations.STATE_VERSION,
            "origin": self.origin,
            "stages": dict(self.stages),
            "faults": dict(self._error_counts),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = migrations.upgrade_state(stored, migrations.migrate_recording_state)
        self.stages, self.origin = state["stages"], state["origin"]
        self._error_counts = Counter(state["faults"])

    def report(self) -> Report:
        """Return a report of the targets recorded so far. It has no recipe."""
        image_count = max((accumulator.images for accumulator in self.stages.values()), default=0)
        if not image_count:
            raise InputError("nothing was recorded; run the model on targets in training mode")
        if not all(re.search(STAGE_NAME_PATTERN, name) for name in self.stages):
            raise InputError(
                f"stages must be named rpn, dense, roi, or roi1, roi2, …; got {list(self.stages)}"
            )
        stages = [accumulator.stage(name) for name, accumulator in self.stages.items()]
        findings = [
            FINDING_TYPES_BY_CODE[code].create_finding(None, count, stage=name)
            for (code, name), count in (+self._error_counts).items()
        ]
        findings += [finding for stage in stages for finding in diagnose_statistics(stage)]
        return Report(
            origin=self.origin,
            origin_kind=OriginKind.RECORDING,
            data=DataSummary(images=image_count, used_images=image_count),
            settings=RunSettings(),
            stages=stages,
            findings=findings,
            recipe=None,
        )


def _register_hooks(model: Any, hooks: HookRegistry) -> None:
    """Hook `model` for the first supported framework that defines its class or a base class."""
    packages = (base.__module__.partition(".")[0] for base in type(model).__mro__)
    if package := next((name for name in packages if name in _HOOK_INSTALLERS), None):
        _HOOK_INSTALLERS[package](model, hooks)
    if not hooks.stages:
        raise InputError(
            f"{type(model).__name__} is not an anchor-based torchvision, Detectron2 or "
            "MMDetection detector; use a deltastats.Accumulator instead"
        )


@contextmanager
def record(model: Any) -> Iterator[Recording]:
    """Record the regression targets of `model` while the `with` block runs.

    Losses, gradients and random state are unchanged. A copy or pickle of `model` that is made
    inside the block has no hooks.

    Args:
        model: An anchor-based torchvision, Detectron2 or MMDetection detector in training mode,
            optionally wrapped by `torch.compile` or DistributedDataParallel.

    Yields:
        The recording, which each forward pass adds to.
    """
    model = unwrap_model(model)
    recording = Recording(origin=f"recording of {type(model).__name__}")
    with ExitStack() as exit_stack:
        _register_hooks(model, HookRegistry(exit_stack, recording.stages, recording.add_tensors))
        yield recording
