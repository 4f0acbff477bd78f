"""Export a recipe's changes as a text proto for the end of a pipeline.config.

The API merges a message that occurs twice: scalars are replaced, but repeated fields are
concatenated. Only selecting a different anchor generator clears them, so the snippet does that
first.
"""

from collections.abc import Iterator
from typing import Any

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import (
    ANCHOR_KEYS,
    SIZE_KEYS,
    ExportPlan,
    UnsupportedSettingError,
    make_stage_keys,
)
from deltastats.frameworks.snippet_values import (
    ConfigSetting,
    round_significant,
    single_precision,
)
from deltastats.frameworks.tensorflow.text_editing import format_proto_lines, set_proto_fields
from deltastats.recipe.anchors import Anchors
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.pipeline_hints import PipelineHints

INSTRUCTIONS = (
    "Paste this at the very end of your pipeline.config. The API merges it into the model that is "
    "already there."
)

_GENERATOR_KEYS = {"ssd": "anchor_generator", "faster_rcnn": "first_stage_anchor_generator"}
_DUMMY_COMPUTATION_KEY = "run_fine_tune_checkpoint_dummy_computation"
_HARD_CODED_REASON = (
    "the API's Faster R-CNN hard-codes its weights and thresholds in core/target_assigner.py"
)


def _invert_ratios(ratios: tuple[float, ...]) -> list[float]:
    """Convert `ratios` from height / width to the API's width / height."""
    return single_precision(1 / ratio for ratio in ratios)


def _build_multiscale_generator(anchors: Anchors, normalized: bool) -> dict[str, Any]:
    ratios, base_scales = (
        snippet_values.require_shared_ratios(anchors),
        snippet_values.compute_octave_base_scales(anchors),
    )
    if len(set(single_precision(base_scales))) > 1:
        raise UnsupportedSettingError(
            "the smallest size must be the same multiple of each level's stride"
        )
    levels = snippet_values.require_pyramid_levels(anchors)
    return {
        "min_level": levels[0],
        "max_level": levels[-1],
        "anchor_scale": single_precision(base_scales)[0],
        "scales_per_octave": len(anchors.sizes[0]),
        "aspect_ratios": _invert_ratios(ratios),
        "normalize_coordinates": normalized,
    }


def _build_grid_generator(anchors: Anchors) -> dict[str, Any]:
    (stride,), (base,) = anchors.strides, anchors.base_sizes or anchors.strides
    pixels = {"": base, "_stride": stride, "_offset": anchors.offset * stride}
    if not all(float(value).is_integer() for value in pixels.values()):
        raise UnsupportedSettingError(
            "the base size, stride and offset must be whole numbers of pixels"
        )
    return {
        "scales": single_precision(size / base for size in anchors.sizes[0]),
        "aspect_ratios": _invert_ratios(snippet_values.require_shared_ratios(anchors)),
        **{side + key: int(value) for key, value in pixels.items() for side in ("height", "width")},
    }


def _build_ssd_generator(anchors: Anchors) -> dict[str, Any]:
    *scales, last_scale = snippet_values.flatten_ssd_sizes(anchors)
    if last_scale != 1 or len(set(anchors.ratios)) > 1:
        raise UnsupportedSettingError(
            "the API's SSD requires one list of ratios and a last size of 1"
        )
    interpolated_ratio = anchors.between_ratio
    return {
        "num_layers": len(scales),
        "scales": single_precision(scales),
        "aspect_ratios": _invert_ratios(anchors.ratios[0]),
        "interpolated_scale_aspect_ratio": _invert_ratios((interpolated_ratio,))[0]
        if interpolated_ratio
        else 0,
        "reduce_boxes_in_lowest_layer": anchors.reduce_lowest,
    }


def _export_anchors(plan: ExportPlan, key: str, is_ssd: bool, neck: str) -> Iterator[ConfigSetting]:
    anchors, _ = plan.anchors
    if anchors.traits.paired_sizes and not anchors.traits.mirrored_ratios:
        yield (
            f"{key}.ssd_anchor_generator",
            _build_ssd_generator(snippet_values.require_fixed_strides(plan)),
        )
    elif len(anchors.strides) == 1 and not is_ssd:
        yield f"{key}.grid_anchor_generator", _build_grid_generator(anchors)
    else:
        yield (
            f"{key}.multiscale_anchor_generator",
            _build_multiscale_generator(anchors, normalized=is_ssd),
        )
    if plan.is_changed("anchors.strides"):
        if not is_ssd:
            raise UnsupportedSettingError(
                "the levels of the API's Faster R-CNN depend on its backbone"
            )
        levels = snippet_values.require_pyramid_levels(anchors)
        # fpn and bifpn are alternatives, so setting one would clear the other.
        yield f"feature_extractor.{neck}", {"min_level": levels[0], "max_level": levels[-1]}


def _export_input_size(plan: ExportPlan) -> Iterator[ConfigSetting]:
    snippet_values.check_resize_mode(plan, "fit", "warp")
    resize = plan.recipe.resize
    if plan.recipe.augment.sizes or plan.is_changed("augment.steps"):
        raise UnsupportedSettingError(
            "other augmentation steps have sizes that must change with it"
        )
    if resize.mode == "warp":
        resizer, names = "fixed_shape_resizer", ("width", "height")
    else:
        resizer, names = "keep_aspect_ratio_resizer", ("min_dimension", "max_dimension")
    yield f"image_resizer.{resizer}", dict(zip(names, resize.size, strict=True))


def _export_coder(plan: ExportPlan) -> Iterator[ConfigSetting]:
    weights = snippet_values.reorder_y_first(round_significant(plan.recipe.stages["dense"].weights))
    for name, weight in zip(("y", "x", "height", "width"), weights, strict=True):
        yield f"box_coder.faster_rcnn_box_coder.{name}_scale", weight


def _export_thresholds(plan: ExportPlan) -> Iterator[ConfigSetting]:
    background, positive = plan.resolve_thresholds("dense")
    yield "matcher.argmax_matcher.matched_threshold", positive
    yield "matcher.argmax_matcher.unmatched_threshold", background


def _export_ssd(plan: ExportPlan) -> Iterator[ConfigSetting]:
    yield from plan.export_keys(make_stage_keys("dense", "weights"), _export_coder)
    yield from plan.export_keys(
        make_stage_keys("dense", "iou", "background_iou"), _export_thresholds
    )
    yield from plan.copy_setting("stages.dense.loss_weight", "loss.localization_weight")


def _export_faster_rcnn(plan: ExportPlan) -> Iterator[ConfigSetting]:
    for name in plan.stages:
        plan.omit_keys(
            make_stage_keys(name, "weights", "iou", "background_iou"), _HARD_CODED_REASON
        )
    yield from plan.copy_setting("stages.rpn.loss_weight", "first_stage_localization_loss_weight")
    yield from plan.copy_setting("stages.roi.loss_weight", "second_stage_localization_loss_weight")
    yield from plan.copy_setting("proposals", "first_stage_max_proposals")


def _export_checkpoint_loading(plan: ExportPlan, checkpoint_type: str) -> Iterator[ConfigSetting]:
    """Yield the train_config keys with which TensorFlow 2 restores a detector of other shapes."""
    has_new_levels = plan.is_exported("anchors.strides")
    if not plan.changes_layer_shapes() or checkpoint_type == "classification":
        return
    if checkpoint_type == "unknown":
        plan.notes.append(
            'To fine-tune from a detector, fine_tune_checkpoint_type must be "detection"'
            + (f", with {_DUMMY_COMPUTATION_KEY}: false." if has_new_levels else ".")
        )
        return
    if checkpoint_type == "full":
        plan.notes.append('The checkpoint type becomes "detection", which restores no head.')
        yield "train_config.fine_tune_checkpoint_type", "detection"
    if has_new_levels:
        # The API asserts that the checkpoint has every variable that exists when it is restored.
        plan.notes.append(
            "The checkpoint is restored as each layer is built, so that the new layers need not be "
            "in it. That requires use_moving_average: false in the optimizer."
        )
        yield f"train_config.{_DUMMY_COMPUTATION_KEY}", False


def _build_changed_fields(plan: ExportPlan, recipe: RecipeSpec) -> dict[str, Any]:
    """Return the changes as nested messages. `recipe` is that of the config that they go into."""
    hints, is_ssd = recipe.pipeline or PipelineHints(), "dense" in plan.stages
    model_key = "ssd" if is_ssd else "faster_rcnn"
    # pad_to_max_dimension derives the padded size from max_dimension.
    derived_keys = ("resize.pad_size",) if plan.is_changed("resize.size") else ()
    settings = [
        *plan.export_keys(
            ANCHOR_KEYS, _export_anchors, _GENERATOR_KEYS[model_key], is_ssd, hints.neck
        ),
        *plan.export_keys((*SIZE_KEYS, *derived_keys), _export_input_size),
        *(_export_ssd(plan) if is_ssd else _export_faster_rcnn(plan)),
    ]
    return snippet_values.nest_settings(
        [
            *((f"model.{model_key}.{key}", value) for key, value in settings),
            *_export_checkpoint_loading(plan, hints.checkpoint_type),
        ]
    )


def generate_lines(plan: ExportPlan) -> list[str]:
    """Return the lines of the snippet."""
    fields = _build_changed_fields(plan, plan.base)
    lines = list(format_proto_lines(fields))
    for model_key, model in fields.get("model", {}).items():
        if (key := _GENERATOR_KEYS[model_key]) in model:
            reset = f"{key} {{ flexible_grid_anchor_generator {{}} }}  # clears the lists"
            lines.insert(2, f"    {reset}")  # It is the first field of the model's message.
    return lines


def generate_config_lines(plan: ExportPlan, recipe: RecipeSpec, text: str) -> list[str]:
    """Return the pipeline.config `text`, whose recipe is `recipe`, with the changes applied."""
    fields = _build_changed_fields(plan, recipe)
    return ["", set_proto_fields(text, fields, replaced=_GENERATOR_KEYS.values())]
