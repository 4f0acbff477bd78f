"""Find the last regression layer of each stage by its name in a state dict."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from deltastats.checkpoints.state_dicts import COMPILED_PREFIX
from deltastats.recipe.stage import StageKind


class LayerPattern(NamedTuple):
    """The name of one kind of regression layer in a framework's detectors."""

    kind: StageKind
    name: str
    """A regular expression in which `/` is a separator. `index` captures a cascade's stage."""
    coder_paths: tuple[str, ...]
    """The attribute paths of the stage's coders. `{}` is `.N` in a cascade, otherwise empty."""
    has_output_scales: bool = False
    """Whether each pyramid level multiplies the layer's output by a learned scalar."""


_CASCADE_INDEX = r"(?:/(?P<index>\d{1,2}))?"
_MMDET_DENSE_CODER = ("bbox_head.bbox_coder",)
# Detectron2 precedes torchvision, whose RoI layer has the same name but never lacks an RPN.
_PATTERNS = {
    "detectron2": (
        LayerPattern(
            StageKind.RPN,
            "proposal_generator/rpn_head/anchor_deltas",
            ("proposal_generator.box2box_transform",),
        ),
        LayerPattern(StageKind.DENSE, "(?<!rpn/)head/bbox_pred", ("box2box_transform",)),
        LayerPattern(
            StageKind.ROI,
            f"roi_heads/box_predictor{_CASCADE_INDEX}/bbox_pred",
            ("roi_heads.box_predictor{}.box2box_transform",),
        ),
    ),
    "torchvision": (
        LayerPattern(StageKind.RPN, "rpn/head/bbox_pred", ("rpn.box_coder",)),
        LayerPattern(
            StageKind.DENSE,
            "head/regression_head/bbox_reg",
            ("head.regression_head.box_coder", "box_coder"),
        ),
        # SSD has one layer on each level. SSDLite's follows a depthwise block.
        LayerPattern(
            StageKind.DENSE, r"head/regression_head/module_list/\d+(?:/1)?", ("box_coder",)
        ),
        LayerPattern(StageKind.ROI, "roi_heads/box_predictor/bbox_pred", ("roi_heads.box_coder",)),
    ),
    "mmdet": (
        LayerPattern(StageKind.RPN, "rpn_head/rpn_reg", ("rpn_head.bbox_coder",)),
        LayerPattern(StageKind.RPN, "bbox_head/rpn_reg", _MMDET_DENSE_CODER),
        LayerPattern(StageKind.DENSE, "bbox_head/(?:retina_reg|conv_reg)", _MMDET_DENSE_CODER),
        # In SSD, only the last layer of a level is a bare convolution; the others add `.conv`.
        LayerPattern(StageKind.DENSE, r"bbox_head/reg_convs/\d+/\d+", _MMDET_DENSE_CODER),
        LayerPattern(
            StageKind.DENSE, "bbox_head/atss_reg", _MMDET_DENSE_CODER, has_output_scales=True
        ),
        LayerPattern(
            StageKind.ROI,
            f"roi_head/bbox_head{_CASCADE_INDEX}/fc_reg",
            ("roi_head.bbox_head{}.bbox_coder",),
        ),
    ),
}
RESCALED_FRAMEWORKS = tuple(_PATTERNS)
_FLAT_EMA_PREFIX = "ema_"
"""MMDetection 2 stores the EMA of the parameter `a.b` as the buffer `ema_a_b`."""


@dataclass(frozen=True)
class RegressionLayer:
    """A layer whose output channel c predicts coordinate c % 4 of (dx, dy, dw, dh)."""

    stage_name: str
    weight_key: str
    bias_key: str
    coder_paths: tuple[str, ...]
    """The attribute paths of the stage's coders, from the module that has this state dict."""
    has_output_scales: bool


def _match_layer(key: str, pattern: LayerPattern) -> RegressionLayer | None:
    name = key.replace(COMPILED_PREFIX, "")
    is_flat_ema = name.startswith(_FLAT_EMA_PREFIX) and "." not in name
    prefix, separator = (_FLAT_EMA_PREFIX, "_") if is_flat_ema else (r"(?:.*\.)?", r"\.")
    expression = f"(?P<prefix>{prefix}){pattern.name}/weight".replace("/", separator)
    if not (match := re.fullmatch(expression, name)):
        return None
    index = match.groupdict().get("index")
    coder_paths = tuple(
        match["prefix"] + path.format(f".{index}" if index else "") for path in pattern.coder_paths
    )
    return RegressionLayer(
        stage_name=f"roi{int(index) + 1}" if index else pattern.kind.value,
        weight_key=key,
        bias_key=key.removesuffix("weight") + "bias",
        coder_paths=() if is_flat_ema else coder_paths,
        has_output_scales=pattern.has_output_scales,
    )


def find_regression_layers(keys: Iterable[object], framework: str) -> list[RegressionLayer]:
    """Return the layers of `framework` among a state dict's `keys`, under any prefix."""
    return [
        layer
        for key in keys
        if isinstance(key, str) and key.endswith("weight")
        for pattern in _PATTERNS[framework]
        if (layer := _match_layer(key, pattern))
    ]


def detect_framework(keys: Iterable[object]) -> str | None:
    """Return the framework with the most regression layers among `keys`, if any has one."""
    keys = list(keys)
    layer_counts = {name: len(find_regression_layers(keys, name)) for name in RESCALED_FRAMEWORKS}
    framework = max(layer_counts, key=layer_counts.__getitem__)
    return framework if layer_counts[framework] else None
