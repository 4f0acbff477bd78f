"""Definitions of the technical terms, which a page shows in the first section that uses them."""

import math
import re
from collections.abc import Iterable

from deltastats.stats.box_groups import SIZE_AREAS

SIZES_TERM = "small, medium, large"

DEFINITIONS = {
    "anchor": "one of the fixed reference boxes that the detector places on a grid and regresses",
    "anchor recall": (
        "the fraction of boxes that have an anchor with at least the stated IoU; at the positive "
        "threshold, the anchor must also be assigned to that box"
    ),
    "IoU": "the area of the intersection of two boxes, divided by the area of their union",
    "best IoU": "the highest IoU of a box with any anchor",
    "by threshold": "the box is assigned an anchor whose IoU reaches the positive threshold",
    "forced": "a low-quality match: the box is assigned its best anchor, below the threshold",
    "unmatched": "the box is assigned no anchor, so the stage is not trained on it",
    "positives": "the anchors or proposals that are assigned to a box",
    "deltas": "the regression targets: center offsets dx, dy and log size ratios dw, dh",
    "weights": "the factors that a detector multiplies the deltas by, before its loss",
    "σ": "the standard deviation of a delta",
    "1/σ": "the weight that would give a delta a standard deviation of 1",
    "configured": "the weight that the detector multiplies a delta by",
    "BBOX_REG_WEIGHTS": "Detectron2's key for the configured weights",
    "target_stds": "MMDetection's key for σ as it is configured, which is 1 / weight",
    "box_coder.weights": "torchvision's attribute for the configured weights",
    "faster_rcnn_box_coder": "TensorFlow's message whose four scales are the configured weights",
    "unnormalised": "the weights are 1,1,1,1, so the deltas are used as they are",
    "RMS": "the root mean square of the weighted deltas; near 1 if the weights normalize them",
    "estimated": "simulated, because the stage's input comes from a trained model",
    "rpn": "the region proposal network: the first stage, which regresses anchors into proposals",
    "dense": "the only stage of a one-stage detector, which regresses anchors into detections",
    "roi": "a later stage, which refines proposals; a cascade has roi1, roi2 and so on",
    "level": "one of the feature maps that have anchors; its stride is their spacing in pixels",
    SIZES_TERM: (
        "a box whose area in original image pixels is under {0}×{0}, from {0}×{0} to under "
        "{1}×{1}, or at least {1}×{1}"
    ).format(*map(math.isqrt, SIZE_AREAS)),
    "GT at 0": "ground truth that is appended to the proposals; its deltas are 0, and have no bar",
    "paired boxes": "the boxes of the images that both sides have, compared image by image",
    "drift": "a difference that is statistically significant and exceeds its limit",
}


def find_terms(texts: Iterable[str]) -> list[str]:
    """Return the defined terms that occur in `texts`, also capitalized, plural or numbered."""
    text = " ".join(texts)
    return [
        term
        for term in DEFINITIONS
        if re.search(rf"(?<![\w/-]){term}[s\d]?(?![\w-])", text, re.IGNORECASE)
    ]
