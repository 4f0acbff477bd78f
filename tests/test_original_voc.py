"""The VOC rules of the original detectors, which follow their source code and were not run."""

import re

import pytest
from annotation_support import get_annotation_errors
from label_sets import SAMPLES, save_voc

PRESETS = {"faster-rcnn", "fast-rcnn", "ssd300"}
RCNN_PRESETS = PRESETS - {"ssd300"}


@pytest.mark.parametrize(
    ("pattern", "replacement", "failing_presets"),
    [
        ("<name>", "<name> ", {"ssd300"}),
        (r"(<xmin>\d+)", r"\1.5", {"ssd300"}),
        (r"<xmin>\d+", "<xmin>0", RCNN_PRESETS),
        (r"<xmin>\d+", "<xmin>1", set()),
        (r"<xmax>\d+", f"<xmax>{SAMPLES[0][1][0] + 1}", RCNN_PRESETS),
        (r"<xmax>\d+", f"<xmax>{SAMPLES[0][1][0]}", set()),
        ("<difficult>0</difficult>", "", {"faster-rcnn"}),
    ],
)
def test_error_depends_on_the_data_loader(pattern, replacement, failing_presets, tmp_path):
    save_voc(tmp_path, SAMPLES[:1], lambda text: re.sub(pattern, replacement, text, count=1))
    for preset in PRESETS:
        errors = get_annotation_errors(tmp_path, f"original/{preset}")
        assert set(errors) == ({"voc-unloadable"} if preset in failing_presets else set()), preset
