"""The comments of a snippet: omitted settings, and effects on the loss and on checkpoints."""

from collections.abc import Iterator

from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    ExportPlan,
    get_training_settings,
    make_stage_keys,
)
from deltastats.frameworks.rescaling.layers import RESCALED_FRAMEWORKS
from deltastats.utils.text import format_numbers, sanitize_text

_MAX_VALUE_LENGTH = 200


def _describe_change(plan: ExportPlan, key: str) -> str:
    settings = get_training_settings(plan.recipe)
    if key in settings:
        return f"{key} = {sanitize_text(settings[key], _MAX_VALUE_LENGTH)}"
    is_added = any(setting.startswith(f"{key}.") for setting in settings)
    return f"{'adding' if is_added else 'removing'} {key}"


def describe_omitted_keys(plan: ExportPlan, framework: str) -> Iterator[str]:
    """Yield a paragraph for each reason for which the exporter omitted changed keys."""
    changes_by_reason: dict[str, list[str]] = {}
    for key, reason in plan.omitted_keys.items():
        if not reason and key.endswith(".means"):
            reason = f"{framework} subtracts no mean"
        reason = reason or f"the exporter has no {framework} key for this setting"
        changes_by_reason.setdefault(reason, []).append(_describe_change(plan, key))
    for reason, changes in changes_by_reason.items():
        yield f"NOT WRITTEN: {'; '.join(changes)} ({reason})."
    if changes_by_reason:
        yield "Apply these manually. Without them, the measured statistics do not apply."


def _is_other_framework(plan: ExportPlan, framework: str) -> bool:
    return plan.recipe.framework not in (framework, "original", "other")


def describe_framework_mismatch(plan: ExportPlan, framework: str) -> Iterator[str]:
    """Yield a paragraph if the recipe is for a framework other than `framework`."""
    if _is_other_framework(plan, framework):
        yield (
            f"The recipe is for {plan.recipe.framework}. Only its changes are "
            f"written; all other keys keep their values in your {framework} config."
        )


def _describe_loss_scales(plan: ExportPlan) -> Iterator[str]:
    for name, stage in plan.stages.items():
        base_stage = plan.base.stages[name]
        if not plan.is_exported(*make_stage_keys(name, "weights")) or stage.loss != "deltas":
            continue
        factors = (new / old for new, old in zip(stage.weights, base_stage.weights, strict=True))
        scale = f"{name}: the weights multiply the L1 loss scale by {format_numbers(factors, 2)}"
        if plan.is_exported(*make_stage_keys(name, "loss_weight")):
            scale += (
                f", and its weight goes from {base_stage.loss_weight:g} to {stage.loss_weight:g}"
            )
        yield f"{scale}."


def _describe_replaced_layers(plan: ExportPlan) -> Iterator[str]:
    counts, base_counts = plan.count_anchors_per_cell()
    if counts != base_counts:
        yield (
            f"The anchors per cell change from {format_numbers(base_counts)} to "
            f"{format_numbers(counts)}, so the head's output layers change shape: they do not load "
            "from a checkpoint, and are reinitialized."
        )
    if plan.is_exported("anchors.strides"):
        yield "The pyramid levels change, so layers of the neck may not load from a checkpoint."


def _list_coder_keys(plan: ExportPlan) -> list[str]:
    return [key for name in plan.stages for key in make_stage_keys(name, "weights", "means")]


def _describe_checkpoint_effects(plan: ExportPlan, can_rescale: bool) -> Iterator[str]:
    keys_by_topic = {
        "anchors": (*ANCHOR_KEYS, "anchors.offset"),
        "weights": [] if can_rescale else _list_coder_keys(plan),
    }
    if topics := " and ".join(
        name for name, keys in keys_by_topic.items() if plan.is_exported(*keys)
    ):
        yield (
            f"Retrain the model: existing checkpoints were trained with the old {topics}, and "
            "predict wrong boxes with the new ones. They can still initialize training."
        )
    elif plan.is_exported(*(f"stages.{name}" for name in {*plan.recipe.stages, *plan.base.stages})):
        yield "Retrain the model: existing checkpoints have a different number of stages."
    elif not can_rescale:
        yield "Existing checkpoints still load, and their outputs decode as they did."
    if plan.is_exported(*ANCHOR_KEYS):
        yield from _describe_replaced_layers(plan)
    yield "No accuracy gain is implied."


def describe_effects(plan: ExportPlan, framework: str) -> Iterator[str]:
    """Yield paragraphs on how the exported changes affect the loss scale and checkpoints."""
    if not _is_other_framework(plan, framework):  # Otherwise the old weights are unknown.
        yield from _describe_loss_scales(plan)
    if plan.is_exported(*plan.changed_keys):
        can_rescale = framework in RESCALED_FRAMEWORKS and plan.is_exported(*_list_coder_keys(plan))
        yield " ".join(_describe_checkpoint_effects(plan, can_rescale))
        if can_rescale:
            yield (
                "Existing checkpoints were trained with the old weights, and predict wrong boxes "
                "with the new ones. Convert a checkpoint before you load it with these settings, "
                "using the report from `compute --json` or the recipe from `tune --output`:"
            )
            yield f"deltastats rescale OLD.pth {plan.rescale_arguments} --output NEW.pth"
    elif "anchors.sizes" in plan.restated_keys:
        yield "A checkpoint is valid only with the anchors and weights that it was trained with."
    elif not plan.omitted_keys:
        yield f"Nothing differs from {plan.base.name}, so there is nothing to change."
