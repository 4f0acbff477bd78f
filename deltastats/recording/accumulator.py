"""Statistics of regression targets that the caller has already matched."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from deltastats.geometry.coder import convert_box_pairs, convert_box_rows, encode_deltas
from deltastats.matching.matches import APPENDED_GT, LOW_QUALITY_MATCH, THRESHOLD_MATCH
from deltastats.recipe.stage import StageRecipe
from deltastats.recipe.tables import convert_table
from deltastats.recording.migrations import (
    STATE_VERSION,
    AccumulatorSettings,
    AccumulatorState,
    migrate_accumulator_state,
    upgrade_state,
)
from deltastats.stats.box_groups import BoxGroups
from deltastats.stats.delta_accumulator import DeltaAccumulator
from deltastats.stats.measurement import StageMeasurement
from deltastats.stats.moments import Moments
from deltastats.stats.results import Stage
from deltastats.stats.summary import summarize_stage
from deltastats.utils.errors import InputError

_SINGLE_IMAGE_GROUPS = BoxGroups(np.zeros(1, np.intp), {})


class Accumulator:
    """One stage's target statistics, in constant memory. It can be pickled and merged.

    Args:
        weights: The box coder's weights for dx, dy, dw and dh.
        means: The box coder's means, in the same order.
        source: The kind of reference box. With "proposals", an all-zero delta counts as appended
            ground truth.
        cap: The sampler's maximum number of positives per image, or 0 for no limit. Add all
            positives of an image; each is weighted by its probability of being sampled.
        beta: The transition point of the smooth-L1 loss; 0 is the L1 loss.
        loss: Whether the regression loss is computed on "deltas" or on decoded "boxes".
    """

    __module__ = "deltastats"  # Pickles store this path, so it must not depend on the layout.

    def __init__(
        self,
        weights: Sequence[float] = (1, 1, 1, 1),
        means: Sequence[float] = (0, 0, 0, 0),
        *,
        source: Literal["anchors", "proposals"] = "proposals",
        cap: int = 0,
        beta: float = 0,
        loss: Literal["deltas", "boxes"] = "deltas",
    ) -> None:
        if source not in ("anchors", "proposals"):
            raise InputError(f"source must be anchors or proposals, got {source!r}")
        coder = {"weights": list(map(float, weights)), "means": list(map(float, means))}
        table = {**coder, "cap": cap, "beta": beta, "loss": loss}
        self._recipe: StageRecipe = convert_table(table, StageRecipe, "", {})
        self._statistics = DeltaAccumulator(_SINGLE_IMAGE_GROUPS)
        self.source = source
        self.images = 0

    def add(self, gt: ArrayLike, boxes: ArrayLike, forced: ArrayLike | None = None) -> None:
        """Add the positive matches of one image.

        Args:
            gt: Ground-truth boxes (N, 4), as x1, y1, x2, y2 in pixels.
            boxes: The anchor or proposal matched to each row of `gt`, in the same format.
            forced: A boolean mask (N,) of the low-quality matches.
        """
        self.add_deltas(encode_deltas(*convert_box_pairs(gt, boxes)).T, forced)

    def add_deltas(self, deltas: ArrayLike, forced: ArrayLike | None = None) -> None:
        """Add the regression targets of one image.

        Args:
            deltas: Unweighted dx, dy, dw and dh (N, 4).
            forced: A boolean mask (N,) of the low-quality matches.
        """
        values = convert_box_rows(deltas, "deltas")
        count = values.shape[1]
        match_types = np.full(count, THRESHOLD_MATCH, np.int8)
        if forced is not None:
            match_types[np.asarray(forced, bool)] = LOW_QUALITY_MATCH
        if self.source == "proposals":
            match_types[~values.any(axis=0)] = APPENDED_GT
        cap = self._recipe.cap
        sampling_weights = np.full(count, cap / count) if 0 < cap < count else None
        box_indices = levels = np.zeros(count, np.intp)  # The caller provides neither.
        self._statistics.add_deltas(values, box_indices, levels, match_types, sampling_weights)
        self._statistics.flush()
        self._statistics.clear_box_records()
        self.images += 1

    def merge(self, other: "Accumulator") -> "Accumulator":
        """Add the statistics of `other`, which must cover different images, and return self."""
        if (self._recipe, self.source) != (other._recipe, other.source):
            raise InputError(
                "only accumulators with the same configuration can be merged: expected "
                f"{self._get_settings()}, got {other._get_settings()}"
            )
        self._statistics.merge(other._statistics)
        self.images += other.images
        return self

    def __add__(self, other: "Accumulator") -> "Accumulator":
        return copy.deepcopy(self).merge(other)

    def stage(self, name: str = "roi") -> Stage:
        """Return the current statistics (`positives`, `mean`, `std`, …) as the stage `name`."""
        return summarize_stage(name, self._recipe, StageMeasurement(self.source, self._statistics))

    def _get_settings(self) -> AccumulatorSettings:
        return {
            "source": self.source,
            "weights": self._recipe.weights,
            "means": self._recipe.means,
            "cap": self._recipe.cap,
            "beta": self._recipe.beta,
            "loss": self._recipe.loss,
        }

    def __getstate__(self) -> AccumulatorState:
        histogram, total = self._statistics.histogram, self._statistics.moments.get("total")
        return {
            "version": STATE_VERSION,
            "settings": self._get_settings(),
            "images": self.images,
            "moments": (
                {"sums": total.sums.tolist(), "products": total.products.tolist()}
                if total
                else None
            ),
            "forced": self._statistics.forced_sums.tolist(),
            "histogram": {
                "counts": histogram.counts.tolist(),
                "density": histogram.density.tolist(),
                "low": histogram.low.tolist(),
                "high": histogram.high.tolist(),
            },
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = upgrade_state(stored, migrate_accumulator_state)
        Accumulator.__init__(self, **state["settings"])
        self.images = state["images"]
        if moments := state["moments"]:
            sums, products = np.array(moments["sums"]), np.array(moments["products"])
            self._statistics.moments["total"] = Moments(sums, products)
        self._statistics.forced_sums = np.array(state["forced"])
        histogram, arrays = self._statistics.histogram, state["histogram"]
        histogram.counts, histogram.density = (
            np.array(arrays["counts"]),
            np.array(arrays["density"]),
        )
        histogram.low, histogram.high = np.array(arrays["low"]), np.array(arrays["high"])
