"""Export a recipe's changes as Python code that modifies an effdet model config."""

from collections.abc import Iterator

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    SIZE_KEYS,
    ExportPlan,
    UnsupportedSettingError,
    make_stage_keys,
)
from deltastats.frameworks.snippet_values import RESNET_LEVELS, ConfigSetting, format_literal

INSTRUCTIONS = (
    "Paste this after `config = get_efficientdet_config(...)`, and before the model is built from "
    "it with EfficientDet(config) or create_model_from_config(config). Give the data loader "
    "config.image_size as its input size."
)

_PRETRAINED_LOADER = """
from effdet import factory as effdet_factory, helpers as effdet_helpers

def load_matching_layers(model, url):  # pretrained=True calls this
    shapes = {{k: v.shape for k, v in model.state_dict().items(){condition}}}
    effdet_helpers.load_pretrained(
        model, url, lambda old: {{k: v for k, v in old.items() if shapes.get(k) == v.shape}}, False
    )

effdet_factory.load_pretrained = load_matching_layers"""
"""effdet loads pretrained weights strictly, which raises if a layer has another shape."""


def _export_levels(plan: ExportPlan) -> Iterator[ConfigSetting]:
    levels = snippet_values.require_pyramid_levels(plan.anchors[0])
    yield "min_level", levels[0]
    yield "max_level", levels[-1]
    yield "num_levels", len(levels)
    # A timm backbone indexes its outputs from 0, which has stride 2.
    yield "backbone_indices", [level - 1 for level in levels if level in RESNET_LEVELS]


def _export_anchors(plan: ExportPlan) -> Iterator[ConfigSetting]:
    anchors, _ = plan.anchors
    ratios, scales = (
        snippet_values.require_shared_ratios(anchors),
        snippet_values.compute_octave_base_scales(anchors),
    )
    if plan.is_changed("anchors.strides"):
        yield from _export_levels(plan)
    yield "anchor_scale", scales[0] if len(set(scales)) == 1 else scales
    yield "num_scales", len(anchors.sizes[0])
    yield "aspect_ratios", [anchors.compute_ratio_factors(ratio) for ratio in ratios]


def _export_input_size(plan: ExportPlan) -> Iterator[ConfigSetting]:
    snippet_values.check_resize_mode(plan, "inside")
    (width, height), max_stride = plan.recipe.resize.size, max(plan.anchors[0].strides)
    if width % max_stride or height % max_stride or plan.recipe.augment.sizes:
        raise UnsupportedSettingError(
            f"effdet supports one input size, in multiples of {max_stride:g}"
        )
    yield "image_size", (height, width)


def generate_lines(plan: ExportPlan) -> list[str]:
    """Return the lines of the snippet."""
    name = snippet_values.select_single_stage(plan, "EfficientDet has one stage")
    plan.omit_keys(make_stage_keys(name, "weights"), "effdet's coder has no weights")
    plan.omit_keys(
        make_stage_keys(name, "iou", "background_iou"),
        "the threshold is not in effdet's config; it is the match_threshold of AnchorLabeler",
    )
    settings = [
        *plan.export_keys((*ANCHOR_KEYS, "anchors.short_root"), _export_anchors),
        *plan.export_keys(SIZE_KEYS, _export_input_size),
        *plan.copy_setting(f"stages.{name}.loss_weight", "box_loss_weight"),
        *plan.copy_setting(f"stages.{name}.beta", "delta"),
    ]
    lines = [f"config.{key} = {format_literal(value)}" for key, value in settings]
    if not plan.changes_layer_shapes():
        return lines
    # The neck's and heads' layers are numbered by level, so new levels change what a name means.
    has_new_levels = plan.is_exported("anchors.strides")
    loaded_layers = "only the backbone" if has_new_levels else "each layer whose shape is unchanged"
    plan.notes.append(
        f"create_model_from_config(config, pretrained=True) then loads {loaded_layers}. "
        "checkpoint_path= still requires a checkpoint with the new shapes."
    )
    condition = ' if k.startswith("backbone.")' if has_new_levels else ""
    return [*lines, _PRETRAINED_LOADER.format(condition=condition)]
