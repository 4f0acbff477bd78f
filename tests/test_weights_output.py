"""The weights in the terminal, the page and the plot, for measured and for estimated stages."""

import re

import numpy as np
import pytest
from shapes import make_scattered_dataset
from support import make_coco

import deltastats
from deltastats.render.content.weights import build_overview_table, build_stage_table
from deltastats.render.terminal import render_report_lines

DATASET = make_scattered_dataset((60, 60), (150, 100), images=10)


def parse_range(cell):
    return [float(bound) for bound in cell.split("–")]


@pytest.mark.parametrize(
    ("preset", "key", "expected"),
    [
        ("detectron2/faster-rcnn", "BBOX_REG_WEIGHTS", "5, 5"),
        ("mmdet/faster-rcnn", "target_stds", "0.2, 0.2"),
        ("torchvision/ssd300", "box_coder.weights", "5, 5"),
        ("tensorflow/ssd-fpnlite320", "faster_rcnn_box_coder", "5, 5"),
        ("original/ssd300", "variance", "0.2, 0.2"),
        ("effdet/d0", "configured", "1, 1"),
    ],
)
def test_configured_values_are_under_the_key_that_export_writes(preset, key, expected):
    report = deltastats.compute(DATASET, preset=preset, augment=False)
    table = build_overview_table(report)
    assert (table.header[-1], " ".join(table.rows[-1][-1].split())) == (key, expected)
    if key != "configured":
        assert key in report.export(
            preset.partition("/")[0].replace("original", "caffe-ssd"), raw=True
        )


def test_estimate_is_printed_as_a_range_that_contains_its_bounds(report):
    stage = report.stage("roi2")
    std_bounds = np.array(stage.std_range)
    rows = {name: cells for name, *cells in build_stage_table(report, stage).rows}
    for name, bounds, step in (("σ", std_bounds, 0.01), ("1/σ", 1 / std_bounds[::-1], 1)):
        low, high = np.transpose(list(map(parse_range, rows[name])))
        assert ((bounds[0] - step < low) & (low <= bounds[0])).all()
        assert ((bounds[1] <= high) & (high < bounds[1] + step)).all()
    *_, std_cell, _, _ = build_overview_table(report).rows[5]
    expected = [std_bounds[0, 2:].min(), std_bounds[1, 2:].max()]
    assert parse_range(std_cell) == pytest.approx(expected, abs=0.01)


def test_no_output_gives_an_estimate_three_decimals():
    report = deltastats.compute(DATASET, preset="original/fast-rcnn")
    verbose = "\n".join(line.plain for line in render_report_lines(report, "size", verbose=True))
    assert "--checkpoint" in str(report) and "--checkpoint" in verbose
    for text in (
        str(report),
        verbose,
        report.to_markdown(),
        str(deltastats.compare(report, report)),
    ):
        assert not re.search(r"\d\.\d{3}", text)


def test_each_histogram_states_its_weights_and_an_estimate_is_hatched():
    report = deltastats.compute(DATASET, preset="mmdet/faster-rcnn")
    figure_axes = report.plot().axes
    for axes, weight in zip(figure_axes[:4], report.stages[0].weights, strict=True):
        assert axes.get_title("left").endswith(f"1/σ {weight:.1f}")
        assert all(patch.get_fill() and not patch.get_hatch() for patch in axes.patches)
    for axes, label in zip(figure_axes[4:8:2], ("0.1 (weight 10)", "0.2 (weight 5)"), strict=True):
        assert re.search(r"1/σ \d+–\d+$", axes.get_title("left"))
        assert f"target_stds {label}" in [text.get_text() for text in axes.texts]
        assert [(patch.get_fill(), bool(patch.get_hatch())) for patch in axes.patches] == [
            (False, True)
        ]


def test_page_starts_with_the_weights():
    page = deltastats.compute(DATASET, preset="mmdet/retinanet").to_html()
    assert re.findall(r"<h2[^>]*>([^<]+)", page)[0] == "Weights"
    assert page.index("Keep the weights") < page.index("The data can be trained on")


def test_rounding_is_explained_wherever_rounded_weights_are_advised():
    kept, changed = (
        deltastats.compute(DATASET, preset="mmdet/retinanet", weights=[weight] * 4)
        for weight in (1, 99)
    )
    assert "geometric mean" not in str(kept) and "deltastats export" not in str(kept)
    assert "geometric mean" in " ".join(str(changed).split())
    assert "geometric mean" in build_stage_table(kept, kept.stages[0]).note


def test_dropped_classes_are_listed_in_full_only_with_verbose():
    names = [f"kind{n}" for n in range(42)]
    data = make_coco(*([[9.0, 9, 50, 50]] * 2 for _ in range(84)), names=names)
    for annotation in data["annotations"][:42]:
        annotation["iscrowd"] = 1
    report = deltastats.compute(data, preset="mmdet/retinanet")
    verbose = " ".join(line.plain for line in render_report_lines(report, verbose=True))
    assert "42 boxes left out" in str(report) and len(re.findall(r"kind\d+ 1", str(report))) == 3
    assert all(name in verbose for name in names)
