"""Every output of `check` reports the same result."""

import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import make_coco, save_json, take_first_images

import deltastats
from deltastats.render.markdown import MAX_CHECK_BYTES

FAST_OPTIONS = {"preset": "torchvision/retinanet", "augment": False}
FLAGS = ("--preset", FAST_OPTIONS["preset"], "--no-augment")
OUTPUTS = {
    "--html": "o.html",
    "--markdown": "o.md",
    "--junit": "o.xml",
    "--json": "o.json",
    "--csv": "o.csv",
    "--plot": "o.svg",
}
VALID_BOX, DEGENERATE_BOX = [50.5, 60, 120, 90], [9.0, 9, 0, 9]


def read_output(name):
    return Path(name).read_text(encoding="utf-8")


@pytest.mark.parametrize("fails", [True, False])
def test_every_output_agrees_with_the_exit_code(fails, cli, example, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.deltastats]\ntolerance = 3")
    data = take_first_images(example, 60)
    data["annotations"][0]["bbox"] = DEGENERATE_BOX
    data["annotations"][1]["bbox"] = [9.0, 9, 5000, 90]
    earlier = save_json(tmp_path / "old.json", data)
    if fails:
        data["annotations"][70]["bbox"] = DEGENERATE_BOX
    flags = [argument for option in OUTPUTS.items() for argument in option]
    later = save_json(tmp_path / "new.json", data)
    output = cli("check", later, "--baseline", earlier, *FLAGS, *flags, code=int(fails)).stdout

    expected, unexpected = (
        ("check failed", "check passed") if fails else ("check passed", "check failed")
    )
    for text in (output, *map(read_output, OUTPUTS.values())):
        assert expected in text and unexpected not in text
        assert "past-edge" in text and "pyproject.toml (tolerance)" in text
    failures = ["degenerate-box"] if fails else []
    record = json.loads(read_output("o.json"))["check"]
    assert (record["passed"], record["failures"]) == (not fails, failures)
    assert "past-edge" in record["warnings"]
    cases = ElementTree.parse("o.xml").iter("testcase")
    assert [case.get("name") for case in cases if case.find("failure") is not None] == failures
    assert {row["failures"] for row in csv.DictReader(read_output("o.csv").splitlines())} == {
        "".join(failures)
    }
    for text in (output, read_output("o.md"), read_output("o.html")):
        assert re.findall(r"FAIL\W* ([\w-]+)", text) == failures
        # The examples are the new occurrences, not the known ones.
        assert re.findall(r"annotation (\d+), image", text)[:1] == ["71"] * fails
    assert f'<h1 class="{"error" if fails else "good"}"><div>{expected}' in read_output("o.html")
    assert ('<td class="label">new</td>' in read_output("o.html")) == fails


def test_the_json_is_a_report_and_a_baseline(cli, tmp_path):
    data = save_json(tmp_path / "a.json", make_coco([VALID_BOX, DEGENERATE_BOX]))
    cli("check", data, *FLAGS, "--json", "checked.json", code=1)
    stored = deltastats.Report.load("checked.json")
    assert stored.to_json() == read_output("checked.json") and stored.check.result == "check failed"
    assert stored.stages == deltastats.compute(data, **FAST_OPTIONS).stages
    cli("export", "checked.json", "--to", "torchvision")
    cli("check", data, "--baseline", "checked.json", "--json", "again.json")
    assert deltastats.Report.load("again.json").check.result == "check passed"


def test_junit_names_differ_with_two_inputs(cli, tmp_path):
    files = [
        save_json(tmp_path / name, make_coco([VALID_BOX, DEGENERATE_BOX]))
        for name in ("a.json", "b.json")
    ]
    cli("check", *files, *FLAGS, "--junit", "o.xml", code=1)
    names = [case.get("name") for case in ElementTree.parse("o.xml").iter("testcase")]
    assert names[:2] == ["degenerate-box a.json", "degenerate-box b.json"]
    assert len(set(names)) == len(names)


def test_markdown_fits_a_comment_whatever_failed():
    data = make_coco(
        [VALID_BOX, DEGENERATE_BOX, DEGENERATE_BOX, DEGENERATE_BOX], names=["<*>" * 100]
    )
    data["images"][0]["file_name"] = "<é>" * 100
    result = deltastats.check([data] * 60, **FAST_OPTIONS)
    text = result.to_markdown()
    assert MAX_CHECK_BYTES / 2 < len(text.encode()) <= MAX_CHECK_BYTES < 65_536
    assert "\n## deltastats check failed: 60 failures" in text and "Cut to fit" in text


def test_changes_and_boxes_list_every_row(cli, tmp_path):
    boxes = [[9.0 + n % 400, 9.0 + n // 400, 60, 60] for n in range(1200)]
    old = save_json(tmp_path / "old.json", make_coco(*([box] for box in boxes), names=["=a"]))
    new = save_json(
        tmp_path / "new.json", make_coco(*([[*box[:3], 61]] for box in boxes), names=["=a"])
    )
    loose_limits = ("--drift", "mean=9", "--drift", "std=9", "--drift", "shape=9")
    for _ in range(2):
        cli(
            "check",
            new,
            "--baseline",
            old,
            *FLAGS,
            *loose_limits,
            "--changes",
            "c.csv",
            "--boxes",
            "b.csv",
        )
    rows = list(csv.DictReader(read_output("c.csv").splitlines()))
    assert len(rows) == len(read_output("b.csv").splitlines()) - 1 == 1200
    assert {(r["change"], r["category_after"], r["h_before"], r["h_after"]) for r in rows} == {
        ("moved", "'=a", "60.0", "61.0")
    }
    assert "both sides" in cli("check", new, "--changes", "c.csv", code=2).stderr


def test_no_output_replaces_the_baseline(cli, report, example, tmp_path):
    report.save("base.json")
    stored = read_output("base.json")
    data = save_json(tmp_path / "a.json", example)
    cli("check", data, "--baseline", "base.json", "--json", "base.json", code=2)
    assert read_output("base.json") == stored
