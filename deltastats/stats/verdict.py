"""The verdict on a stage's weights, and the effect of a change on the loss.

`decide_weights` is the only function that judges weights. Every output displays its stored result,
and every command that writes weights takes them from `select_weights`.
"""

import numpy as np

from deltastats.matching.matches import APPENDED_GT
from deltastats.recipe.stage import StageRecipe
from deltastats.stats.histogram import compute_bin_edges, sum_bin_counts
from deltastats.stats.measurement import StageMeasurement
from deltastats.stats.moments import to_json_numbers
from deltastats.stats.results import Histograms, LossScale, Stage, Verdict, VerdictReason
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_numbers

ESTIMATE_CHANGE_FACTOR = 4
"""An estimate recommends a change only if its whole range of weight × σ is this factor from 1."""
_OPT_IN_REASONS = ("unnormalised", "fits", "uncertain", "hard-coded")
"""The reasons to keep weights that `--measured-weights` overrides."""
ROUNDING_RULE = (
    "1/σ is rounded to a multiple of 1 from 10 up, of 0.5 from 3, of 0.1 from 0.5, and else of "
    "0.01. Before that, an x and y pair within 20% is replaced by its geometric mean."
)


def invert_positive(values: Array) -> Array:
    """Return 1 / `values`, with NaN for values that are not positive."""
    return 1 / np.where(values > 0, values, np.nan)


def round_weights(weights: Array) -> Array:
    """Round `weights` (4,) by ROUNDING_RULE."""
    pairs = weights.reshape(2, 2)
    geometric_means = np.sqrt(pairs.prod(axis=1, keepdims=True))
    similar_mask = pairs.max(axis=1, keepdims=True) < 1.2 * pairs.min(axis=1, keepdims=True)
    values = np.where(similar_mask, geometric_means, pairs).ravel()
    step = np.select([values >= 10, values >= 3, values >= 0.5], [1, 0.5, 0.1], 0.01)
    return np.maximum(np.rint(values / step), 1) * step


def compute_loss_scale(
    histograms: Histograms, stage: StageRecipe, suggested: Array
) -> LossScale | None:
    """Return a zero prediction's loss with `suggested`, divided by that with `stage.weights`."""
    edges = np.array([compute_bin_edges(histograms, index) for index in range(4)])
    distance = np.abs((edges[:, 1:] + edges[:, :-1]) / 2 - np.array(stage.means)[:, None])
    counts, beta = sum_bin_counts(histograms), stage.beta or 1.0

    def compute_losses(weights: Array) -> Array:
        error = distance * weights[:, None]
        smooth = np.where(error < beta, error**2 / (2 * beta), error - beta / 2)
        return np.array([(error * counts).sum(), (smooth * counts).sum()])

    with np.errstate(all="ignore"):
        l1, smooth_l1 = to_json_numbers(
            compute_losses(suggested) / compute_losses(np.array(stage.weights)), 3
        )
    return LossScale(l1=l1, smooth_l1=smooth_l1, beta=beta) if l1 and smooth_l1 else None


def compute_deviation_factor(weighted_std: Array) -> Array:
    """Return max(x, 1 / x) for each x in `weighted_std`."""
    with np.errstate(divide="ignore"):
        return np.maximum(weighted_std, 1 / weighted_std)


def get_miscalibrated_mask(std_interval: Array, weights: Array, factor: float) -> Array:
    """Return a (4,) mask: `std_interval` (2, 4) × `weights` is outside [1 / factor, factor]."""
    low, high = std_interval * weights
    return (low > factor) | ((high < 1 / factor) & (high > 0))


def _correct_far_estimate(stage: StageRecipe, measurement: StageMeasurement) -> float | None:
    """Return a correction factor for σ if the weights are far outside the estimate, else None."""
    if measurement.std_range is None or stage.loss != "deltas":
        return None
    weights = np.array(stage.weights)
    if not get_miscalibrated_mask(measurement.std_range, weights, ESTIMATE_CHANGE_FACTOR).any():
        return None
    # Small boxes get few simulated proposals, so the zero deltas of appended ground truth dilute σ.
    counts = measurement.accumulator.histogram.counts[0].sum(axis=1)
    with np.errstate(all="ignore"):
        return float(np.sqrt(counts.sum() / (counts.sum() - counts[APPENDED_GT])))


def decide_weights(
    stage: StageRecipe,
    measurement: StageMeasurement,
    std: Array,
    std_interval: Array,
    *,
    suspect_input: bool,
    is_hard_coded: bool,
) -> tuple[Verdict, Array]:
    """Decide whether to replace `stage.weights`. docs/training.md has the evidence.

    Args:
        stage: The stage's configuration. `stage.tolerance` is also the limit of `check`.
        measurement: The stage's accumulated targets.
        std: (4,) σ of the deltas.
        std_interval: (2, 4) lower and upper bounds of the 95% interval of `std`.
        suspect_input: Whether a finding indicates that the input is misinterpreted.
        is_hard_coded: Whether the framework has no setting for the weights.

    Returns:
        The verdict, and the (4,) suggested weights.
    """
    weights, suggested = np.array(stage.weights), round_weights(invert_positive(std))
    configured_text = format_numbers(stage.weights)

    def keep_weights(reason: VerdictReason, explanation: str) -> tuple[Verdict, Array]:
        text = f"keep {configured_text} ({explanation})"
        return Verdict(action="keep", reason=reason, text=text), suggested

    if measurement.proposal_error:
        text = "no verdict: the proposals cannot be used"
        return Verdict(action="none", reason="unusable-proposals", text=text), suggested
    if np.isnan(std).all():
        text = "no positives to measure"
        return Verdict(action="keep", reason="no-positives", text=text), suggested
    if stage.normalise != "weights":
        prefix = "an estimate; " if measurement.source == "estimated" else ""
        text = f"{prefix}the framework computes its own constants for each class"
        return Verdict(action="keep", reason="per-class", text=text), suggested
    if dilution_factor := _correct_far_estimate(stage, measurement):
        suggested = round_weights(invert_positive(std * dilution_factor))
        text = f"change {configured_text} to about {format_numbers(suggested)} (an estimate)"
        return Verdict(action="change", reason="far-from-estimate", text=text), suggested
    if measurement.source == "estimated":
        return keep_weights("estimated", "only an estimate")
    if stage.loss == "boxes":
        return keep_weights("box-loss", "the loss is on decoded boxes")
    if suspect_input:
        return keep_weights("suspect-input", "the input is unreliable")
    if measurement.source == "anchors" and (weights == 1).all():
        return keep_weights("unnormalised", "unnormalised by design")
    limit_text = f"{stage.tolerance:g}×"
    is_off = get_miscalibrated_mask(std_interval, weights, stage.tolerance).any()
    if is_off and is_hard_coded:
        return keep_weights("hard-coded", "the framework hard-codes them")
    if is_off and np.isfinite(suggested).all():
        text = f"change {configured_text} to {format_numbers(suggested)} (over {limit_text} off)"
        return Verdict(action="change", reason="off", text=text), suggested
    if compute_deviation_factor(std * weights).max() > stage.tolerance:
        return keep_weights("uncertain", f"not clearly over {limit_text} off")
    return keep_weights("fits", f"within {limit_text} of 1/σ")


def select_weights(stage: Stage, measured_weights: bool) -> tuple[list[float] | None, str]:
    """Return the weights to write for `stage`, or None to keep them, and the reason.

    The result follows the stage's verdict, unless `measured_weights` opts in to the suggested
    weights. That has no effect on an estimate, or where the weights do not scale the loss.
    """
    weights = [weight for weight in stage.suggested_weights if weight]
    if len(weights) < len(stage.suggested_weights):  # A delta is constant, so 1/σ is undefined.
        return None, stage.verdict.text
    if stage.verdict.action == "change":
        return weights, stage.verdict.text
    is_opted_in = measured_weights and stage.verdict.reason in _OPT_IN_REASONS
    if is_opted_in and weights != stage.configured_weights:
        change_text = f"{format_numbers(stage.configured_weights)} to {format_numbers(weights)}"
        return weights, f"change {change_text} (requested with --measured-weights)"
    return None, stage.verdict.text
