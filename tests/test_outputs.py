"""The output formats: the JSON schema, determinism, and escaping of users' text."""

import csv
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import msgspec
import pytest
from markdown_it import MarkdownIt
from support import DATA_DIRECTORY, EXAMPLE_PATH, REPOSITORY_ROOT, make_coco, save_json

import deltastats
from deltastats import InputError, Report
from deltastats.report import schema

SCHEMA = json.loads((REPOSITORY_ROOT / "docs/report.schema.json").read_text())


def test_standard_output_has_only_the_requested_format(cli, report):
    assert cli("compute", EXAMPLE_PATH, "--json", "-").stdout == report.to_json()
    assert "only one" in cli("compute", EXAMPLE_PATH, "--json", "-", "--csv", "-", code=2).stderr
    assert cli("--version").stdout == f"deltastats {deltastats.__version__}\n"


def test_csv_and_frame_are_equal(report):
    frame, rows = report.to_frame(), list(csv.DictReader(io.StringIO(report.to_csv())))
    assert frame["std"].tolist() == [float(row["std"]) for row in rows]
    assert frame["weight"].tolist()[:4] == report.stages[0].weights


def normalize_schema(part):
    """Remove version differences: docstring indentation, `anyOf` order and `propertyNames`."""
    if isinstance(part, str):
        return " ".join(part.split())
    if not isinstance(part, dict):
        return part
    normalized = {
        key: normalize_schema(value) for key, value in part.items() if key != "propertyNames"
    }
    return normalized | {"anyOf": sorted(map(str, map(normalize_schema, part.get("anyOf", []))))}


def test_reports_follow_the_published_schema(report):
    current = json.loads(json.dumps(msgspec.json.schema(schema.BaseReport)["$defs"]))
    assert normalize_schema(SCHEMA["$defs"]) == normalize_schema(current)
    jsonschema.validate(report.to_dict(), SCHEMA)
    assert Report.from_json(report.to_json()) == report


def test_a_stored_version_1_report_loads_completely(tmp_path):
    stored = Report.load(DATA_DIRECTORY / "report-v1.json")
    assert stored.stages[1].regression.test_pairs
    stored.plot(tmp_path / "again.png")
    assert (tmp_path / "again.png").read_bytes().startswith(b"\x89PNG")
    assert not deltastats.compare(stored, stored).drift
    assert "Ridge regressor" in str(stored)


def test_a_newer_or_damaged_report_is_refused(report):
    for change, cause in (
        ({"schema_version": 99}, "upgrade"),
        ({"stages": [{}]}, "unexpected value"),
    ):
        with pytest.raises(InputError, match=cause):
            Report.from_json(json.dumps(report.to_dict() | change))


@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_plots_are_deterministic(suffix, start, tmp_path):
    report = deltastats.compute(EXAMPLE_PATH, preset="mmdet/atss")
    paths = [tmp_path / f"{n}.{suffix}" for n in range(2)]
    for path in paths:
        report.plot(path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert paths[0].read_bytes().startswith(start)


def test_off_axis_values_are_annotated(report):
    notes = [text.get_text() for text in report.plot().axes[0].texts]
    low = report.stages[0].histograms.low[0]
    assert any("off axis" in note and f"{low:.1f} to" in note for note in notes)


@pytest.mark.parametrize("command", ["compute", "compare", "check"])
def test_names_are_escaped_in_every_output(command, cli, tmp_path):
    name = "=1+[red]x[/red]|<script>\x1b[2J\n$\\bad{$ **b** [a](http://b.c) @me &amp;<h2>h</h2>"
    escaped_name = name.replace("\x1b", "\\x1b").replace("\n", "\\n")
    data = make_coco([[9.0, 9, 50, 50], [9, 9, 0, 0]], names=[name])
    data["images"][0]["file_name"] = name
    path = save_json(tmp_path / "$\\bad{$<b>```.json", data)
    outputs = ["--csv", "o.csv", "--markdown", "o.md", "--html", "o.html", "--plot", "o.svg"]
    extra_arguments = {"compare": [path], "check": ["--junit", "o.xml"]}.get(command, [])
    options = ["--preset", "mmdet/atss", "--by", "category", *outputs]
    stdout = cli(command, path, *extra_arguments, *options, code=int(command == "check")).stdout
    assert "[red]x[/red]" in stdout and "\x1b" not in stdout

    groups = {row["group"] for row in csv.DictReader((tmp_path / "o.csv").open())}
    assert f"'{escaped_name}" in groups
    page = MarkdownIt("commonmark").enable("table").render((tmp_path / "o.md").read_text())
    tree = ElementTree.fromstring(f"<page>{page}</page>")
    assert escaped_name in [(cell.text or "").replace("\u200b", "") for cell in tree.iter("td")]
    assert not {"script", "a", "b"} & {element.tag for element in tree.iter()}
    page = (tmp_path / "o.html").read_text()
    assert page.count("<script>") == 1 and ">h</h2>" not in page and "\x1b" not in page
    assert path.name in "".join(ElementTree.parse(tmp_path / "o.svg").getroot().itertext())
    if command == "check":
        assert escaped_name in ElementTree.parse(tmp_path / "o.xml").find(".//failure").text


def test_a_notebook_shows_the_summary_and_the_table():
    data = make_coco([[9.0, 9, 50, 50], [9, 9, 0, 0]], names=["<i>$1 or $2"])
    report = deltastats.compute(data, preset="mmdet/faster-rcnn")
    tree = ElementTree.fromstring(report._repr_html_())
    assert "degenerate-box" in tree.find("p").text
    assert [row[0].text for row in tree.find("table/tbody")] == [
        "rpn",
        "(anchors)",
        "roi",
        "(estimated)",
    ]
    assert "<i>$1 or $2 1" in "".join(tree.itertext()) and tree.find(".//i") is None


@pytest.mark.parametrize("command", [["compute", "gt.json"], ["compare", "gt.json", "gt.json"]])
def test_every_output_states_the_settings_used(command, cli, tmp_path):
    save_json(tmp_path / "gt.json", make_coco([[9.0, 9, 90, 90]]))
    (tmp_path / "mine.toml").write_text('extends = "mmdet/atss"\nassumptions = ["It is so."]')
    (tmp_path / "pyproject.toml").write_text(
        '[tool.deltastats]\nconfig = "mine.toml"\nbox-format = "xyxy"'
    )
    outputs = ["--markdown", "o.md", "--html", "o.html", "--plot", "o.svg"]
    stdout = cli(*command, "--input-size", "512", *outputs).stdout
    for text in (stdout, *((tmp_path / name).read_text() for name in outputs[1::2])):
        for expected_text in ("from pyproject.toml", "read as xyxy", "Assumed: It is so.", "512"):
            assert expected_text in text


def test_the_terminal_report_imports_no_heavy_library():
    heavy = {"pandas", "matplotlib", "scipy", "yaml", "jinja2", "PIL"}
    command = [sys.executable, "-X", "importtime", "-m", "deltastats", "compute", EXAMPLE_PATH]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "numpy" in loaded and not loaded & heavy
