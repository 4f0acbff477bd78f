"""The verdicts that open a report or a comparison, and the commands that they suggest."""

import re
import shlex

import pytest
from support import (
    DATA_DIRECTORY,
    REPOSITORY_ROOT,
    get_shared_path,
    make_coco,
    make_proposals,
    save_json,
    save_npz,
    take_first_images,
)

import deltastats
from deltastats.recipe.tables import list_preset_names, load_preset
from deltastats.render.content.coco_reference import load_coco_recalls
from deltastats.render.content.comparison import build_comparison_verdicts
from deltastats.render.content.elements import format_number, format_percent, format_series
from deltastats.render.content.verdicts import build_report_verdicts

RETINANET = "mmdet/retinanet"


def make_square_grid(side, images=40):
    """Return a dataset with twelve squares of `side` pixels per image."""
    return make_coco(
        *(
            [[20.0 + 150 * (n % 4), 20 + 150 * (n // 4) + image % 9, side, side] for n in range(12)]
            for image in range(images)
        )
    )


def sort_by_subject(verdicts):
    """Return `verdicts` in the order data, anchors, weights."""
    return sorted(verdicts, key=lambda v: ("weights" in v.headline, "data" not in v.headline))


def compute_verdicts(data, **keywords):
    return sort_by_subject(build_report_verdicts(deltastats.compute(data, **keywords)))


def collapse_whitespace(text):
    return " ".join(text.split())


def find_commands(output):
    return [
        shlex.split(line)
        for line in re.findall(r"^ +(deltastats .*)", output.replace("\\\n", ""), re.M)
    ]


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_healthy_data_has_three_verdicts_and_no_problem(report):
    weights, data, anchors = build_report_verdicts(report)
    assert data.text.startswith("The data can be trained on") and data.tone == "good"
    assert anchors.headline == "The anchors fit"
    assert f"at IoU 0.7: {report.stages[0].coverage.threshold:.0%} (COCO: 37%)" in anchors.text
    assert (
        weights.text.startswith("Keep the weights: 1,1,1,1 is by design") and not weights.commands
    )
    assert not data.commands and not anchors.commands
    for text in (str(report), report.to_markdown().partition("## deltastats")[2]):
        text = collapse_whitespace(text)
        assert text.startswith(weights.text)
        assert text.index("1/σ") < text.index(f"{data.text} {anchors.text}")


def test_an_error_in_the_data_precedes_the_weights():
    report = deltastats.compute(REPOSITORY_ROOT / "examples/export.json", preset=RETINANET)
    assert [verdict.headline for verdict in build_report_verdicts(report)] == [
        "The data is not ready for training",
        "Keep the weights",
        "The anchors fit poorly",
    ]


@pytest.mark.parametrize("name", ["mmdet/faster-rcnn", RETINANET])
def test_each_anchor_recall_agrees_with_the_box_table_at_its_stated_iou(name, example):
    text = compute_verdicts(example, preset=name, augment=False)[1].text
    best_iou = deltastats.boxes(example, preset=name).best_iou.dropna()
    recalls = dict(re.findall(r"at IoU ([\d.]+): (\d+)%", text))
    assert recalls.keys() == {"0.5", "0.5" if name == RETINANET else "0.7"}
    for iou, recall in recalls.items():
        assert int(recall) == pytest.approx(100 * (best_iou >= float(iou)).mean(), abs=1)


def test_check_offers_the_tune_command_once(cli, tmp_path):
    save_json(tmp_path / "my gt.json", make_square_grid(9))
    output = cli("check", "my gt.json", "--preset", RETINANET).stdout
    assert find_commands(output) == [["deltastats", "tune", "my gt.json", "--preset", RETINANET]]


def test_tune_states_both_thresholds_if_they_differ():
    text = collapse_whitespace(
        str(deltastats.tune(REPOSITORY_ROOT / "examples/export.json", preset=RETINANET))
    )
    assert "Anchor recall is at IoU 0.5 before and at IoU 0.4 after. At IoU 0.5, it is" in text


def test_each_problem_has_a_command_that_runs_as_shown(cli, tmp_path):
    data = make_square_grid(9)
    data["annotations"][0]["bbox"][2] = 0
    (tmp_path / "my data").mkdir()
    save_json(tmp_path / "my data/gt.json", data)
    given = ["my data/gt.json", "--preset", RETINANET, "--weights", "99,99,99,99"]
    fix, measure, export, tune = find_commands(cli("compute", *given, "--markdown", "r.md").stdout)
    assert fix == ["deltastats", "fix", *given, "--output", "clean.json"]
    assert tune == ["deltastats", "tune", *given]
    for arguments in (fix, measure):
        cli(*arguments[1:])
    assert "target_stds" in cli(*export[1:]).stdout
    assert "can be trained on" in cli("compute", "clean.json", "--preset", RETINANET).stdout
    assert "my data" not in (tmp_path / "r.md").read_text()


@pytest.mark.parametrize("images", [40, 20])
def test_plain_fix_is_not_suggested_for_boxes_in_another_format(images):
    example = make_square_grid(100)
    for annotation in example["annotations"][: 12 * images]:
        x, y, w, h = annotation["bbox"]
        annotation["bbox"] = [x, y, x + w, y + h]
    example["annotations"][-1]["bbox"] = [None] * 4
    data, anchors, _ = compute_verdicts(example, preset=RETINANET)
    assert data.tone == "error"
    assert data.commands[0][:2] == ("deltastats", "check")
    assert "cannot be judged" in anchors.text


def test_a_detector_that_cannot_be_built_is_not_a_data_error():
    data, anchors, _ = compute_verdicts(
        make_square_grid(64), preset="detectron2/retinanet", iou=0.3
    )
    assert data.tone == "good"
    assert anchors.tone == "error" and "cannot be built" in anchors.text


@pytest.mark.parametrize(
    ("side", "keywords", "expected"),
    [
        (9, {"preset": RETINANET}, "Keep the weights: 1,1,1,1 is by design in the dense stage."),
        (
            64,
            {"preset": "mmdet/atss"},
            "Keep the weights: the loss is on decoded boxes in the dense stage.",
        ),
        (64, {"preset": "original/rcnn"}, "Keep the weights: the framework computes its own"),
        (0, {"preset": RETINANET}, "cannot be judged: there are no positives in the dense stage."),
    ],
)
def test_the_weights_verdict_gives_its_reason(side, keywords, expected):
    weights = compute_verdicts(make_square_grid(side), **keywords)[-1]
    assert expected in weights.text and not weights.commands


def test_an_older_report_gets_no_verdict_that_it_never_tested():
    _, data, anchors = build_report_verdicts(
        deltastats.Report.load(DATA_DIRECTORY / "report-v1.json")
    )
    assert "can be trained on" not in data.text
    assert (
        anchors.text.startswith("The anchors were not judged") and "Anchor recall" in anchors.text
    )


def test_an_error_that_only_matching_finds_is_a_data_error():
    data = make_coco([[100.0, 100, 80, 60], [22.0, 22, 4, 4]])
    sparse = {"anchors.strides": [64], "anchors.sizes": [[16]], "resize.mode": "none"}
    verdict = compute_verdicts(
        data, preset="torchvision/faster-rcnn", overrides=sparse, augment=False
    )[0]
    assert verdict.tone == "error" and "no-anchor-overlap" in verdict.text


def test_advice_from_an_estimate_says_so():
    weights = compute_verdicts(
        make_square_grid(64), preset="mmdet/faster-rcnn", weights={"roi": [0.1, 0.1, 0.2, 0.2]}
    )
    assert "roi from 0.1,0.1,0.2,0.2 to an estimated " in weights[-1].text


def test_the_export_is_measured_on_the_same_proposals(cli, example, tmp_path):
    data = take_first_images(example, 60)
    gt_path, boxes = save_json(tmp_path / "gt.json", data), tmp_path / "p.npz"
    save_npz(boxes, make_proposals(data, spread=0.02))
    output = cli("compute", gt_path, "--preset", "mmdet/faster-rcnn", "--proposals", boxes).stdout
    assert f"--proposals {boxes}" in shlex.join(find_commands(output)[-2])


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"preset": "mmdet/ssd300"}, "(COCO: {augmented})"),
        ({"preset": "mmdet/ssd300", "augment": False}, "(COCO: {plain})"),
        ({"preset": "mmdet/ssd300", "weights": [5, 5, 5, 5]}, "(COCO: {augmented})"),
        ({"preset": RETINANET, "input_size": 400}, f"(COCO with the stock {RETINANET}: 88%)"),
        ({"preset": RETINANET, "iou": 0.6}, "(no COCO reference for this detector)"),
    ],
)
def test_the_coco_reference_names_its_detector(keywords, expected):
    recall = load_coco_recalls()["mmdet/ssd300"]
    expected = expected.format(
        augmented=format_percent(recall.augmented), plain=format_percent(recall.plain)
    )
    assert expected in compute_verdicts(make_square_grid(64, images=4), **keywords)[1].text


def test_an_imported_config_is_measured_against_its_nearest_preset(tmp_path):
    config = tmp_path / "mine.toml"
    config.write_text(
        'extends = "detectron2/retinanet"\nname = "mine"\n[resize]\nsize = [99, 200]\n'
    )
    text = compute_verdicts(make_square_grid(64, images=4), config=config)[1].text
    assert "COCO with the stock detectron2/retinanet" in text


def test_every_preset_with_anchors_has_a_coco_reference():
    assert list(load_coco_recalls()) == [
        name for name in list_preset_names() if load_preset(name).anchors
    ]


def test_the_coco_references_are_those_of_val2017(monkeypatch):
    data = deltastats.load(get_shared_path("data/coco/val2017_boxes.json"))
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "tools")
    from measure_coco import measure_anchor_recall

    # Whatever changes a preset's plain recall changes its augmented one too.
    recalls = load_coco_recalls()
    measured = {name: measure_anchor_recall(data, name, augment=True) for name in recalls}
    assert measured == pytest.approx({name: recalls[name].augmented for name in recalls}, abs=0.002)
    plain = measure_anchor_recall(data, "mmdet/ssd300", augment=False)
    assert plain == pytest.approx(recalls["mmdet/ssd300"].plain, abs=0.002)


def test_a_comparison_names_all_that_differs_in_the_terminal_and_in_markdown(cli, tmp_path):
    for directory, side, prefix in (("v1", 100, "old"), ("v2", 50, "new")):
        data = make_square_grid(side)
        names = [f"kept {n}" for n in range(7)] + [f"{prefix} {n}" for n in range(5)]
        data["categories"] = [{"id": n, "name": name} for n, name in enumerate(names)]
        for annotation in data["annotations"]:
            annotation["category_id"] = annotation["id"] % len(names)
        if directory == "v2":
            data["annotations"][0]["bbox"][2] = 0
        (tmp_path / directory).mkdir()
        save_json(tmp_path / directory / "gt.json", data)
    options = ("--preset", RETINANET, "--markdown", "c.md")
    output = cli("compare", "v1/gt.json", "v2/gt.json", *options).stdout
    assert output.startswith("B's boxes are 0.50× as large") and "Drift: B differs from A" in output
    assert "deltastats fix v2/gt.json" in output
    for text in map(collapse_whitespace, (output, (tmp_path / "c.md").read_text())):
        assert "A has no errors; B has errors (degenerate-box)." in text
        assert "deltastats fix " in text and "A: v1/gt.json" in text
        assert all(f"category kept {n}" in text for n in range(7))
        assert all(f"{prefix} {n}" in text for prefix in ("old", "new") for n in range(5))


def test_no_drift_is_never_claimed_for_what_was_not_tested(report):
    drift, errors = build_comparison_verdicts(deltastats.compare(report, report))
    assert drift.text == (
        "No drift in the counts, the training labels and the deltas of rpn; "
        "the deltas of roi1, roi2 and roi3 could not be tested."
    )
    assert errors.tone == "good"


@pytest.mark.parametrize(
    ("value", "spec", "expected"),
    [(1129, ",.0f", "1,129"), (-0.001, "+.2f", "+0.00"), (-1e-4, ".0%", "0%"), (-2, ".1f", "-2.0")],
)
def test_format_number_keeps_the_value_and_drops_the_sign_of_zero(value, spec, expected):
    cell = format_number(value, spec)
    assert (cell, cell.value) == (expected, value)


def test_percentages_and_series_are_formatted_for_prose():
    assert list(map(format_percent, [0, 0.001, 0.174, 0.999, 1])) == [
        "0%",
        "under 1%",
        "17%",
        "over 99%",
        "100%",
    ]
    assert [format_series("abcdef"[:count]) for count in (1, 2, 4, 6)] == [
        "a",
        "a and b",
        "a, b, c and d",
        "a, b, c and 3 more",
    ]
