"""Every output of every command is well formed for seeded random datasets.

The datasets have counts of over 1,000, classes and images with no boxes, classes on only one side,
broken boxes, and names that are markup in some output format.
"""

import csv
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from residual_support import make_results
from rich.cells import cell_len
from support import make_coco, save_json

import deltastats
from deltastats.render.terminal import render_comparison_lines, render_report_lines

ODD_NAMES = [
    "::error::x",
    "a\n::warning::b",
    "<blink>x</blink>",
    "=1+1",
    "$x^{$",
    "[bold]a[/]",
    "{{ 1 }} {0}",
    "a|b`c",
    "\x1b[31mred\u202e",
    "類別 " * 40,
    "1,129",
    " ",
]
PRESETS = ["mmdet/retinanet", "detectron2/cascade-rcnn", "mmdet/atss", "torchvision/ssd300"]
BROKEN_BOXES = [[9.0, 9, 0, 0], [None, 9, 9, 9], [1e9, 9, 9, 9], [300.0, 9, 900, 20]]
COMMON_OUTPUTS = ["json.json", "csv.csv", "markdown.md", "html.html", "plot.svg"]
OUTPUTS = {
    "compute": [*COMMON_OUTPUTS, "boxes.csv"],
    "compare": [*COMMON_OUTPUTS, "changes.csv"],
    "check": [*COMMON_OUTPUTS, "boxes.csv", "changes.csv", "junit.xml"],
    "tune": ["json.json", "html.html", "plot.svg"],
    "fix": ["json.json"],
    "residuals": [*COMMON_OUTPUTS, "boxes.csv"],
}
"""Each file is written by the option that its stem names."""


def make_random_dataset(rng, large_class, box_count):
    """Return 30 images, the last one empty. All but 60 of the boxes are of `large_class`."""
    sides = np.exp(rng.normal(rng.uniform(2, 4.5), 0.5, (box_count, 2))).clip(1, 200)
    boxes = np.hstack([rng.uniform(0, 270, (box_count, 2)), sides]).round(1)
    images = [image_boxes.tolist() for image_boxes in np.array_split(boxes, 29)]
    data = make_coco(*images, [], names=[large_class, *ODD_NAMES])
    # The last class of the permutation gets no box.
    category_ids = rng.permutation(len(ODD_NAMES))[:-1] + 2
    for index, annotation in enumerate(rng.permutation(data["annotations"])):
        annotation["category_id"] = int(rng.choice(category_ids)) if index < 60 else 1
        if index < len(BROKEN_BOXES):
            annotation["bbox"] = BROKEN_BOXES[index]
        annotation["iscrowd"] = int(10 <= index < 20)
    for image, name in zip(data["images"], ODD_NAMES, strict=False):
        image["file_name"] = f"{name}.jpg"
    return data


def make_random_results(rng, data):
    """Return detections of most boxes. Some are too wide, of another class, or elsewhere."""
    annotations = [a for a in data["annotations"] if a["bbox"] not in BROKEN_BOXES]
    results = make_results({"annotations": annotations[50:]}, duplicate_count=0)
    for index, result in enumerate(results):
        if result["category_id"] > 1 or index < 20:
            x, y, w, h = result["bbox"]
            changes = [{"bbox": [x, y, 2 * w, h]}, {"bbox": [600, 470, 3, 3]}]
            changes.append({"category_id": int(rng.integers(2, len(ODD_NAMES)))})
            result.update(rng.choice(changes), score=1)
    return results


def assert_safe_text(text):
    assert not re.search(r"[\x00-\x09\x0b-\x1f\u202e]|^\s*::", text, re.M)


def assert_valid_terminal_output(text):
    assert_safe_text(text)
    assert text and max(map(cell_len, text.splitlines())) <= 81  # One for an escaped `::`.


def assert_valid_html(text):
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(text)
    assert "table" in tags and "blink" not in tags


def assert_valid_file(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".json":
        assert json.loads(text, parse_constant=pytest.fail)
        return
    assert_safe_text(text)
    if path.suffix == ".csv":
        rows = list(csv.reader(io.StringIO(text)))
        assert len(set(map(len, rows))) == 1 and not any("=1+1" in row for row in rows)
    elif path.suffix == ".html":
        assert_valid_html(text)
    elif path.suffix == ".md":
        assert "<blink>" not in text
        for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
            assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1
    else:
        assert not list(ElementTree.fromstring(text).iterfind(".//{*}blink"))


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize(
    ("command", "seed"), [(command, seed) for seed in range(2) for command in OUTPUTS]
)
def test_every_output_of_a_command_is_well_formed(command, seed, cli, tmp_path):
    rng = np.random.default_rng(seed)
    for name, other_name in (("old", "new"), ("new", "old")):
        data = make_random_dataset(rng, f"only in {name}", rng.integers(1100, 1400))
        # Both sides list both classes, so that one is not taken for a rename of the other.
        data["categories"].append({"id": 99, "name": f"only in {other_name}"})
        save_json(tmp_path / f"{name}.json", data)
    save_json(tmp_path / "results.json", make_random_results(rng, data))
    by = ("category", "size", "level")[seed]
    arguments = {
        "compute": ["new.json", "--by", by, "-v"],
        "compare": ["old.json", "new.json", "--by", by, "-v"],
        "check": ["new.json", "--baseline", "old.json", "--by", by, "-v"],
        "tune": ["new.json"],
        "fix": ["new.json", "--output", "fixed.json", "-v"],
        "residuals": ["new.json", "results.json", "--by", by, "-v"],
    }[command]
    paths = list(map(Path, OUTPUTS[command]))
    arguments += [argument for path in paths for argument in (f"--{path.stem}", path)]
    preset_flags = ["--preset", PRESETS[seed]] + ["--no-augment"] * (command != "fix")
    arguments += preset_flags if command != "residuals" else []
    result = cli(command, *arguments, code=int(command == "check"))
    # `fix -v` prints each JSON value unwrapped.
    (assert_safe_text if command == "fix" else assert_valid_terminal_output)(result.stdout)
    for path in paths:
        assert_valid_file(path)
    if command == "compare":
        assert re.search(r"only in new \| B \| 1,\d{3} ", Path("markdown.md").read_text("utf-8"))


@pytest.mark.parametrize("preset", [*PRESETS[2:], "original/rcnn"])
def test_text_outputs_are_well_formed_for_other_matchers(preset):
    rng = np.random.default_rng(2)
    old, new = (make_random_dataset(rng, name, 1200) for name in ("old", "new"))
    result = deltastats.check(new, old, preset=preset, augment=False)
    for output in (result, result.report, result.comparison):
        assert_valid_terminal_output(str(output))
    assert_valid_html(result.report._repr_html_())
    assert_safe_text(result.to_markdown("level") + result.report.to_markdown("category"))


def test_every_output_renders_if_no_box_is_valid(cli, tmp_path):
    for name in ("gt.json", "old.json"):
        save_json(tmp_path / name, make_coco(BROKEN_BOXES[:1], [], names=ODD_NAMES))
    (tmp_path / "images").mkdir()
    Image.new("RGB", (640, 480)).save(tmp_path / "images/1.jpg")
    paths = list(map(Path, OUTPUTS["check"]))
    arguments = [argument for path in paths for argument in (f"--{path.stem}", path)]
    arguments += ["--images", "images", "--by", "category", "-v"]
    assert_valid_terminal_output(
        cli("check", "gt.json", "--baseline", "old.json", *arguments).stdout
    )
    for path in paths:
        assert_valid_file(path)


@pytest.mark.parametrize("columns", [24, 80])
def test_terminal_output_keeps_counts_of_billions(columns, report, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    large = deltastats.Report.from_json(report.to_json())
    large.stages[0].groups["category"][0].positives = 1_234_567_890
    for lines in (
        render_report_lines(large, "category", verbose=True),
        render_comparison_lines(deltastats.compare(large, report), "category"),
    ):
        assert any("1,234,567,890" in line.plain for line in lines)
