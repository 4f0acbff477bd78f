"""Export a recipe's changes as Python code that modifies a constructed torchvision model."""

from collections.abc import Iterator

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    SIZE_KEYS,
    ExportPlan,
    UnsupportedSettingError,
    make_stage_keys,
)
from deltastats.frameworks.snippet_values import format_literal, round_significant
from deltastats.frameworks.torchvision.snippet_anchors import export_anchors
from deltastats.recipe.stage import StageKind

LOSS_NAMES = {
    StageKind.RPN: "loss_rpn_box_reg",
    StageKind.DENSE: "bbox_regression",
    StageKind.ROI: "loss_box_reg",
}
_STAGE_MODULES = {
    StageKind.RPN: "model.rpn",
    StageKind.DENSE: "model",
    StageKind.ROI: "model.roi_heads",
}

_LOSS_HOOK = """
def weigh_box_losses(model, inputs, losses):  # torchvision has no setting for it
    if model.training:
        for name, weight in model.box_loss_weights.items():
            losses[name] = losses[name] * weight

if not hasattr(model, "box_loss_weights"):
    model.box_loss_weights = {}
    model.register_forward_hook(weigh_box_losses)"""


INSTRUCTIONS = (
    "Paste this after the line that builds `model` and loads its pretrained weights, and "
    "before the optimizer is created. Do the same wherever you load the new checkpoint."
)


def _export_input_size(plan: ExportPlan) -> Iterator[str]:
    recipe = plan.recipe
    if recipe.resize.mode == "warp" and not recipe.augment.sizes:
        yield f"model.transform.fixed_size = {format_literal(recipe.resize.size)}"
        return
    snippet_values.check_resize_mode(plan, "fit")
    test_size, sizes = recipe.resize.size, snippet_values.get_training_sizes(recipe)
    uses_choice = recipe.augment.size_sampling == "choice"
    if (
        not uses_choice
        or test_size not in sizes
        or any(max_size != test_size[1] for _, max_size in sizes)
    ):
        raise UnsupportedSettingError(
            "torchvision requires one max_size and a list of min_size values with the test size"
        )
    min_sizes = [min_size for min_size, _ in sizes]
    min_sizes.remove(test_size[0])
    # In eval mode, torchvision uses the last min_size.
    yield f"model.transform.min_size = {format_literal((*min_sizes, test_size[0]))}"
    yield f"model.transform.max_size = {test_size[1]}"


def _export_thresholds(plan: ExportPlan, name: str) -> Iterator[str]:
    background, positive = plan.resolve_thresholds(name)
    matcher = f"{_STAGE_MODULES[StageKind.from_stage_name(name)]}.proposal_matcher"
    if plan.recipe.stages[name].rescue == "claim-first" and background != positive:
        raise UnsupportedSettingError(
            "torchvision's SSD has one threshold for positives and background"
        )
    yield f"{matcher}.high_threshold = {format_literal(positive)}"
    yield f"{matcher}.low_threshold = {format_literal(background)}"


def _export_weights(plan: ExportPlan, name: str) -> Iterator[str]:
    weights = format_literal(tuple(round_significant(plan.recipe.stages[name].weights)))
    yield f"{_STAGE_MODULES[StageKind.from_stage_name(name)]}.box_coder.weights = {weights}"
    if StageKind.from_stage_name(name) is StageKind.DENSE:
        yield 'if hasattr(model.head.regression_head, "box_coder"):  # RetinaNet encodes here'
        yield f"    model.head.regression_head.box_coder.weights = {weights}"


def _export_sampler(plan: ExportPlan, name: str) -> Iterator[str]:
    stage, sampler = (
        plan.recipe.stages[name],
        f"{_STAGE_MODULES[StageKind.from_stage_name(name)]}.fg_bg_sampler",
    )
    yield f"{sampler}.batch_size_per_image = {stage.batch}"
    yield (
        f"{sampler}.positive_fraction = "
        f"{format_literal(snippet_values.compute_positive_fraction(stage))}"
    )


def _export_loss_weight(plan: ExportPlan, name: str) -> Iterator[str]:
    weight = plan.recipe.stages[name].loss_weight
    if weight != 1 or plan.is_changed(*make_stage_keys(name, "loss_weight")):
        loss_name = LOSS_NAMES[StageKind.from_stage_name(name)]
        yield f'model.box_loss_weights["{loss_name}"] = {format_literal(weight)}'


def generate_lines(plan: ExportPlan) -> list[str]:
    """Return the lines of the snippet."""
    code = plan.export_keys(ANCHOR_KEYS, export_anchors) + plan.export_keys(
        SIZE_KEYS, _export_input_size
    )
    loss_weights: list[str] = []
    for name in plan.stages:
        if name in plan.recipe.roi_stages[1:]:
            plan.omit_stage(name, "torchvision has no cascade")
            continue
        code += plan.export_keys(
            make_stage_keys(name, "iou", "background_iou"), _export_thresholds, name
        )
        code += plan.export_keys(make_stage_keys(name, "weights"), _export_weights, name)
        loss_weights += plan.export_keys(
            make_stage_keys(name, "loss_weight"), _export_loss_weight, name
        )
        if StageKind.from_stage_name(name) is not StageKind.DENSE:
            code += plan.export_keys(make_stage_keys(name, "cap", "batch"), _export_sampler, name)
    assignments = plan.copy_setting("resize.pad_multiple", "model.transform.size_divisible")
    if "rpn" in plan.stages:
        assignments += plan.copy_setting("proposals", 'model.rpn._post_nms_top_n["training"]')
    code += [f"{attribute} = {format_literal(value)}" for attribute, value in assignments]
    return [*code, _LOSS_HOOK, *loss_weights] if loss_weights else code
