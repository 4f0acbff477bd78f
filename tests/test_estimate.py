"""The simulation of RoI stages that have no proposal file."""

import re

import numpy as np
import pytest
from support import EXAMPLE_PATH, get_shared_path, make_coco

from deltastats import compare, compute

# Cai and Vasconcelos, arXiv 1712.00726, figure 2.
PAPER = [
    [0.1234, 0.1297, 0.2272, 0.2255],
    [0.0606, 0.0613, 0.1221, 0.1230],
    [0.0391, 0.0376, 0.0798, 0.0773],
]


@pytest.mark.parametrize("preset", ["detectron2/cascade-rcnn", "mmdet/cascade-rcnn"])
def test_estimate_is_calibrated_to_the_paper(preset):
    stages = compute(get_shared_path("data/coco/val2017_boxes.json"), preset=preset).stages[1:]
    np.testing.assert_allclose([stage.std for stage in stages], PAPER, rtol=0.15)


@pytest.mark.parametrize("preset", ["detectron2/cascade-rcnn", "mmdet/cascade-rcnn"])
@pytest.mark.parametrize("dataset_name", ["coco", "bccd"])
def test_std_range_contains_measured_stds(dataset_name, preset):
    gt_path = get_shared_path(f"data/cascade/{dataset_name}.json")
    low, high = np.array(
        [stage.std_range for stage in compute(gt_path, preset=preset).stages[1:]]
    ).swapaxes(0, 1)
    for phase in ("early", "late"):
        files = [
            get_shared_path(f"data/cascade/{dataset_name}_{phase}_stage{n}.npz") for n in (1, 2, 3)
        ]
        std = np.array(
            [stage.std for stage in compute(gt_path, preset=preset, proposals=files).stages[1:]]
        )
        assert ((0.9 * low <= std) & (std <= high)).all()
    assert (high / low <= [[1.5], [2.5], [2.5]]).all()


def test_std_range_of_small_boxes_spans_an_untrained_and_a_trained_rpn():
    """The limits are σ of dw in the benchmark's cars cascade, in steps 10 to 24 and 100 to 199."""
    boxes = [[20.0 * n, 40.0 * (n % 6), 12, 10] for n in range(24)]
    report = compute(
        make_coco(*[boxes] * 10, size=(512, 256)),
        preset="detectron2/cascade-rcnn",
        overrides={"resize.mode": "none", "augment.sizes": ()},
    )
    low, high = np.array([stage.std_range for stage in report.stages[1:]])[..., 2].T
    assert (low < [0.116, 0.062, 0.031]).all()
    assert (high > [0.198, 0.132, 0.069]).all()


def test_std_range_extends_lower_with_fewer_proposals():
    low_many, low_few = (
        np.array(compute(EXAMPLE_PATH, overrides={"proposals": count}).stage("roi1").std_range[0])
        for count in (2000, 100)
    )
    assert (low_few < 0.8 * low_many).all()


def test_estimate_responds_to_recipe_settings(report):
    std = np.array([stage.std for stage in report.stages[1:]])
    assert (std[1:] < std[:-1]).all()
    for stage in report.stages[1:]:
        assert (np.diff([stage.std_range[0], stage.std, stage.std_range[1]], axis=0) > 0).all()
    stricter = compute(EXAMPLE_PATH, iou={"roi1": 0.7}).stage("roi1")
    without_appended_gt = compute(
        EXAMPLE_PATH, overrides={"stages.roi1.append_truth": False}
    ).stage("roi1")
    assert (stricter.std < 0.6 * std[0]).all()
    assert (without_appended_gt.std > std[0]).all()


def test_estimate_is_labelled_in_every_output(report):
    texts = [str(report), report.to_markdown(), report.to_html(), report.export("mmdet")]
    texts += [report._repr_html_(), str(compare(report, report))]
    for text in texts:
        compact_text = re.sub(r"<[^>]*>|[\s|(),]+", "", text)
        assert re.search(r"roi3(dxdy[^a-z]*)?estimated", compact_text)
    assert "--checkpoint" in str(report)
    assert "roi1,estimated" in report.to_csv()
    assert "std_range" not in report.to_dict()["stages"][0]
    labels = [text.get_text() for axes in report.plot().axes for text in axes.texts]
    assert "roi2\nestimated" in labels
