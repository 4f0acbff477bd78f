"""The report in a terminal."""

import re
import shlex

import pytest
from rich.cells import cell_len
from support import EXAMPLE_PATH, get_shared_path, make_coco, save_json

import deltastats
from deltastats.render.terminal import render_comparison_lines, render_report_lines
from deltastats.render.terminal_layout import wrap_command

RETINANET = "mmdet/retinanet"


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_the_default_report_fits_a_screen_and_leaves_the_rest_to_verbose(cli):
    brief, verbose = (cli("compute", EXAMPLE_PATH, *more).stdout for more in ([], ["--verbose"]))
    assert len(brief.splitlines()) <= 30
    assert re.search(r"\nstage +mean +σ +1/σ +BBOX_REG_WEIGHTS\n", brief)
    for detail in ("±", "RMS", "L1 loss", "most variance"):
        assert detail in " ".join(verbose.split()) and detail not in brief


def test_the_table_has_the_values_of_the_stage(report):
    lines = str(report).splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith("rpn "))
    stage, (shifts, scales) = report.stage("rpn"), (line.split() for line in lines[start:][:2])
    assert shifts[:3] == ["rpn", "dx", "dy"] and scales[:3] == ["(anchors)", "dw", "dh"]
    columns = (stage.mean, stage.std, stage.weights, stage.configured_weights)
    for cells, half in ((shifts[3:], slice(2)), (scales[3:], slice(2, 4))):
        expected = [value for column in columns for value in column[half]]
        assert list(map(float, cells)) == pytest.approx(expected, rel=0.03, abs=0.005)


@pytest.mark.parametrize("name", ["exports/visdrone_50.json", "coco/val2017_boxes.json"])
def test_real_data_fits_a_screen(name):
    assert len(str(deltastats.compute(get_shared_path(f"data/{name}"))).splitlines()) <= 30


@pytest.mark.parametrize("columns", [200, 80, 60, 40])
def test_lines_follow_the_terminal_and_truncate_no_number(columns, report, monkeypatch):
    def render_numbers():
        comparison = deltastats.compare(report, report)
        lines = [*render_report_lines(report), *render_report_lines(report, "size", verbose=True)]
        lines += render_comparison_lines(comparison, "level")
        text = "\n".join(line.plain for line in lines)
        return max(map(cell_len, text.splitlines())), set(re.findall(r"\d\.\d{3}", text))

    _, expected = render_numbers()
    monkeypatch.setenv("COLUMNS", str(columns))
    max_width, actual = render_numbers()
    assert max_width <= min(columns, 80) and actual == expected


def test_a_wrapped_command_parses_to_the_same_arguments(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    arguments = [
        "deltastats",
        "tune",
        "a b/it's $HOME.json",
        "--preset",
        RETINANET,
        "--set",
        "a=[1, 2]",
    ]
    lines = [line.plain for line in wrap_command(tuple(arguments))]
    assert len(lines) > 2 and shlex.split("\n".join(lines).replace("\\\n", "")) == arguments


def test_many_categories_are_listed_worst_first(cli, tmp_path):
    names = [f"類別 {n} " + "long " * 20 for n in range(300)]
    data = make_coco(*([[9.0, 9, 76, 76]] for _ in names), names=names)
    data["annotations"][76]["bbox"] = [9.0, 9, 3, 3]
    path = save_json(tmp_path / "gt.json", data)
    lines = cli("compute", path, "--preset", RETINANET, "--by", "category").stdout.splitlines()
    table = lines[lines.index("dense (anchors) by category, worst first") :]
    assert table[2].startswith("類別 77 ")
    assert table[22].startswith("and 280 more")
    assert max(map(cell_len, table)) <= 80


def test_every_dropped_box_is_counted_once_under_its_rule_and_class():
    valid, empty = [9.0, 9, 50, 50], [9.0, 9, 0, 0]
    data = make_coco([valid] * 5, [empty, empty], [[99.0, 9, 70, 70]], [], names=["nut", "bolt"])
    for annotation in data["annotations"][2:6]:
        annotation["iscrowd"] = 1
    output = str(deltastats.compute(data, preset=RETINANET))
    assert "2 of 4 images, 3 of 8 boxes" in output
    assert "2 boxes left out (degenerate-box): nut 1, bolt 1" in output
    assert output.count(" left out (") == 2
    assert "3 boxes left out (loader.crowd): bolt 2, nut 1" in output


def test_the_default_detector_is_labelled_as_the_default(cli):
    assert "only the default" in cli("compute", EXAMPLE_PATH).stdout
    assert "only the default" not in cli("compute", EXAMPLE_PATH, "--preset", RETINANET).stdout
