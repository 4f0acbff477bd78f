"""What a page holds for a reader who has only the page: its tables, commands and snippet."""

import html
import json
import re
import shlex

import pytest
from PIL import Image
from support import make_coco, save_json

import deltastats
from deltastats.render import html as pages
from deltastats.render.content.comparison import build_comparison_verdicts
from deltastats.render.content.findings import MAX_TABLE_ROWS

OPTIONS = {"preset": "mmdet/retinanet", "augment": False}
BOX = [400.0, 120, 60, 40]


@pytest.fixture(autouse=True)
def skip_charts(monkeypatch):
    monkeypatch.setattr(pages.sections, "build_measurement_sections", lambda report: [])


def parse_table(page, section_id):
    """Return the rows of the first table of a section, as dicts by column."""
    table = page.partition(f'<h2 id="{section_id}">')[2].partition("</table>")[0]
    header, *rows = (
        [re.sub("<.*?>", "", cell) for cell in re.findall("<t[hd][ >].*?</t[hd]>", row)]
        for row in table.split("<tr>")[1:]
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def make_broken_data(count):
    """Annotations 2 to `count` + 1 have no width; the y of each is its id divided by 10."""
    return make_coco([BOX, *([5.0, n / 10, 0, 7] for n in range(2, count + 2))])


def test_the_table_lists_boxes_beyond_those_that_a_report_stores():
    dataset = deltastats.load(make_broken_data(310))
    report = deltastats.compute(dataset, **OPTIONS)
    rows = parse_table(report.to_html(dataset), "boxes-with-findings")
    assert [(row["annotation"], row["y"]) for row in rows] == [
        (str(n), f"{n / 10:g}") for n in range(2, 312)
    ]
    stored_page = deltastats.Report.from_json(report.to_json()).to_html()
    rows = parse_table(stored_page, "boxes-with-findings")
    assert (len(rows), rows[-1]["annotation"], rows[-1]["y"]) == (310, "311", "–")
    assert "A report stores only ids after" in stored_page


@pytest.mark.parametrize("known_count", [300, 1200])
def test_new_boxes_are_listed_before_known_ones(known_count):
    baseline = deltastats.compute(make_broken_data(known_count), **OPTIONS)
    page = deltastats.check(make_broken_data(known_count + 10), baseline).to_html()
    rows = parse_table(page, "boxes-with-findings")
    row_count = min(known_count + 10, MAX_TABLE_ROWS)
    assert [row["status"] for row in rows] == ["new"] * 10 + ["known"] * (row_count - 10)
    assert [int(row["annotation"]) - known_count for row in rows[:10]] == list(range(2, 12))
    assert ("1,000 of 1,210 rows" in page) == (known_count == 1200)
    assert "JSON report" not in page


def test_each_validation_split_has_its_own_table(tmp_path):
    val_data = make_broken_data(2)
    val_data["images"][0]["file_name"] = "val.jpg"
    val_path = save_json(tmp_path / "val.json", val_data)
    result = deltastats.check(make_coco([[9, 9, 50, 50]]), val=val_path, **OPTIONS)
    rows = parse_table(result.to_html(), "boxes-with-findings-in-val-json")
    assert [row["annotation"] for row in rows] == ["2", "3"]


def test_missing_and_wrong_size_images_have_a_table(tmp_path):
    Image.new("RGB", (320, 240)).save(tmp_path / "1.jpg")
    dataset = deltastats.load(make_coco(*[[BOX]] * 9), images=tmp_path)
    for page in (
        deltastats.compute(dataset, **OPTIONS).to_html(dataset),
        deltastats.check(dataset, **OPTIONS).to_html(),
    ):
        columns = "finding", "stated size", "actual size"
        rows = parse_table(page, "images-with-findings")
        assert {row["image"]: [row[column] for column in columns] for row in rows} == {
            "1.jpg": ["wrong-size", "640×480", "320×240"],
            **{f"{n}.jpg": ["missing-image", "–", "–"] for n in range(2, 10)},
        }
        assert "JSON report" not in page


@pytest.mark.parametrize(
    ("annotations", "images", "expected"),
    [
        ("bccd/a.json", "bccd", "."),
        ("bccd/a.json", "bccd/images/train", "images/train"),
        ("bccd/annotations/a.json", "bccd/images/train", "../images/train"),
    ],
)
def test_a_command_runs_beside_the_annotations(
    annotations, images, expected, cli, tmp_path, monkeypatch
):
    path = tmp_path / annotations
    for directory in (path.parent, tmp_path / images, tmp_path / "work"):
        directory.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (640, 480)).save(tmp_path / images / "1.jpg")
    save_json(path, make_coco([BOX] * 30 + [[5.0, 5, 0, 7]], size=(640, 480)))
    (path.parent / "recipe.toml").write_text('extends = "mmdet/retinanet"')
    monkeypatch.chdir(tmp_path / "work")
    options = "--images", f"../{images}", "--config", path.parent / "recipe.toml"
    page = cli("compute", f"../{annotations}", *options, "--html", "-").stdout
    assert "Run in the directory that contains a.json." in page and str(tmp_path) not in page
    _, *arguments = shlex.split(html.unescape(re.search("<pre>(.*?)</pre>", page)[1]))
    assert arguments[:6] == ["fix", "a.json", "--config", "recipe.toml", "--images", expected]
    monkeypatch.chdir(path.parent)
    cli(*arguments, "--max-fraction", "1")
    assert len(json.loads((path.parent / "clean.json").read_text())["images"]) == 1


def test_a_distant_path_is_stored_as_a_placeholder(tmp_path):
    for directory in ("data", "home/user/images"):
        (tmp_path / directory).mkdir(parents=True)
    Image.new("RGB", (640, 480)).save(tmp_path / "home/user/images/1.jpg")
    path = save_json(tmp_path / "data/a.json", make_coco([BOX]))
    report = deltastats.compute(path, images=tmp_path / "home/user/images", **OPTIONS)
    assert report.settings.arguments[-2:] == ["--images", "/path/to/images"]


def test_a_comparison_leads_with_the_plain_difference():
    def make_data(factor, box_count):
        sides = [factor * (30.0 + n % 7) for n in range(60)]
        return make_coco(*([[90.0 * i, 9, s, s] for i in range(box_count)] for s in sides))

    def get_first_verdict(second):
        comparison = deltastats.compare(make_data(1, 2), second, **OPTIONS)
        return build_comparison_verdicts(comparison)[0].text

    assert get_first_verdict(make_data(2, 3)) == (
        "B's boxes are 2.00× as large as A's: the geometric mean side is 11.9% of the image's, "
        "against 5.9%. B has 3.0 boxes per training image, against 2.0 in A."
    )
    comparison = deltastats.compare(make_data(1, 2), make_data(2, 2), **OPTIONS)
    assert "the box sizes" in build_comparison_verdicts(comparison)[1].text
    assert get_first_verdict(make_data(1, 2)).startswith("No drift")
