"""The part of a torchvision snippet that replaces the anchors, and adapts the head and neck.

Only layers whose shape changes are replaced, so the others keep their pretrained weights. Each
replacement checks the model first, so the snippet is idempotent.
"""

import textwrap
from collections.abc import Iterator

from deltastats.frameworks import snippet_values
from deltastats.frameworks.export_plan import ExportPlan, UnsupportedSettingError
from deltastats.frameworks.snippet_values import RESNET_LEVELS, format_literal, simplify_numbers
from deltastats.recipe.anchors import Anchors

_DETECTION_PACKAGE = "torchvision.models.detection"

_RPN_HEAD = f"""\
from {_DETECTION_PACKAGE}.rpn import RPNHead
head = model.rpn.head
if head.cls_logits.out_channels != {{count}}:
    fresh = RPNHead(model.backbone.out_channels, {{count}}).to(head.cls_logits.weight)
    head.cls_logits, head.bbox_pred = fresh.cls_logits, fresh.bbox_pred"""

_RETINANET_HEAD = f"""\
from {_DETECTION_PACKAGE}.retinanet import RetinaNetHead
scores, offsets = model.head.classification_head, model.head.regression_head
if offsets.bbox_reg.out_channels // 4 != {{count}}:
    fresh = RetinaNetHead(model.backbone.out_channels, {{count}}, scores.num_classes)
    fresh.to(offsets.bbox_reg.weight)
    scores.cls_logits, scores.num_anchors = fresh.classification_head.cls_logits, {{count}}
    offsets.bbox_reg = fresh.regression_head.bbox_reg"""

_SSD_HEAD = """\
import torch
for head in (model.head.classification_head, model.head.regression_head):
    for block, count in zip(head.module_list, model.anchor_generator.num_anchors_per_location()):
        last, outputs = list(block.modules())[-1], count * head.num_columns
        if last.out_channels != outputs:
            fresh = torch.nn.Conv2d(last.in_channels, outputs, last.kernel_size).to(last.weight)
            last.weight, last.bias, last.out_channels = fresh.weight, fresh.bias, outputs"""

_ADD_LEVEL = """\
if "layer{layer}" not in body.return_layers:
    finer = FeaturePyramidNetwork([body.layer{next_layer}[0].conv1.in_channels], channels)
    body.return_layers["layer{layer}"] = "p{level}"
    fpn.inner_blocks.insert(0, finer.inner_blocks[0])
    fpn.layer_blocks.insert(0, finer.layer_blocks[0])"""

_DROP_LEVEL = """\
if body.return_layers.pop("layer{layer}", None):
    del fpn.inner_blocks[0], fpn.layer_blocks[0]"""

# The FPN's extra_blocks, which produce the levels above the ResNet's, by the coarsest level.
_TOP_BLOCKS = {5: "None", 6: "LastLevelMaxPool()", 7: "LastLevelP6P7(channels, channels)"}


def _export_neck(anchors: Anchors, base_anchors: Anchors) -> Iterator[str]:
    levels, base_levels = (
        snippet_values.require_pyramid_levels(anchors),
        snippet_values.require_pyramid_levels(base_anchors),
    )
    if levels[-1] not in _TOP_BLOCKS:
        raise UnsupportedSettingError("torchvision's pyramid ends at stride 32, 64 or 128")
    top_block = _TOP_BLOCKS[levels[-1]] if levels[-1] != base_levels[-1] else ""
    imported_names = ["FeaturePyramidNetwork"] if levels[0] < base_levels[0] else []
    if "(" in top_block:
        imported_names.append(top_block.partition("(")[0])
    if imported_names:
        yield f"from torchvision.ops.feature_pyramid_network import {', '.join(imported_names)}"
    yield "body, fpn = model.backbone.body, model.backbone.fpn"
    yield "channels = model.backbone.out_channels"
    for level in reversed(range(levels[0], base_levels[0])):
        layer = RESNET_LEVELS.index(level) + 1
        yield _ADD_LEVEL.format(layer=layer, next_layer=layer + 1, level=level)
    for level in range(base_levels[0], levels[0]):
        yield _DROP_LEVEL.format(layer=RESNET_LEVELS.index(level) + 1)
    if top_block:
        yield f"fpn.extra_blocks = {top_block}"
    yield "fpn.to(next(body.parameters()))"


def _export_default_boxes(plan: ExportPlan) -> Iterator[str]:
    anchors = snippet_values.require_fixed_strides(plan)
    yield f"from {_DETECTION_PACKAGE}.anchor_utils import DefaultBoxGenerator"
    yield "model.anchor_generator = DefaultBoxGenerator("
    level_ratios = [simplify_numbers(ratios) for _, ratios in anchors.get_level_settings()]
    yield f"    aspect_ratios={format_literal(level_ratios)},"
    yield f"    scales={format_literal(snippet_values.flatten_ssd_sizes(anchors))},"
    yield "    steps=model.anchor_generator.steps,"
    yield "    clip=model.anchor_generator.clip,"
    yield ")"


def _generate_function_body(plan: ExportPlan) -> Iterator[str]:
    anchors, base_anchors = plan.anchors
    counts, base_counts = plan.count_anchors_per_cell()
    # If the anchors are restated, the model's current number of anchors per cell is unknown.
    needs_head = counts != base_counts or "anchors.sizes" in plan.restated_keys
    if anchors.traits.mirrored_ratios and anchors.traits.relative_sizes:
        yield from _export_default_boxes(plan)
        if needs_head:
            yield _SSD_HEAD
        return
    count, is_rpn = snippet_values.require_equal_anchor_counts(anchors), "rpn" in plan.stages
    if plan.is_changed("anchors.strides"):
        yield from _export_neck(anchors, base_anchors)
    sizes, ratios = (
        tuple(tuple(simplify_numbers(level)) for level in levels)
        for levels in zip(*anchors.get_level_settings(), strict=True)
    )
    yield f"from {_DETECTION_PACKAGE}.anchor_utils import AnchorGenerator"
    yield f"{'model.rpn' if is_rpn else 'model'}.anchor_generator = AnchorGenerator("
    yield f"    sizes={format_literal(sizes)},"
    if len(set(ratios)) == 1:
        yield f"    aspect_ratios=({format_literal(ratios[0])},) * {len(ratios)},"
    else:
        yield f"    aspect_ratios={format_literal(ratios)},"
    yield ")"
    if needs_head:
        yield (_RPN_HEAD if is_rpn else _RETINANET_HEAD).format(count=count)


def export_anchors(plan: ExportPlan) -> Iterator[str]:
    """Yield the code inside a function, so that its names and imports shadow none of the user's."""
    yield "def set_anchors(model):"
    yield textwrap.indent("\n".join(_generate_function_body(plan)), "    ")
    yield ""
    yield "set_anchors(model)"
