"""The totals of files and rows in the JSON report and under --verbose."""

import json
from pathlib import Path

from PIL import Image
from support import make_coco, save_json

PRESET_FLAGS = ("--preset", "mmdet/retinanet", "--no-augment")


def read_totals(cli, *sources):
    """Return the totals of the JSON report, and the verbose output as one line."""
    output = cli("compute", *sources, *PRESET_FLAGS, "--json", "report.json", "-v").stdout
    return json.loads(Path("report.json").read_text())["data"]["totals"], " ".join(output.split())


def test_each_coco_file_has_its_own_totals(cli, tmp_path):
    save_json(tmp_path / "a.json", make_coco([[9.0, 9, 50, 50]] * 1200))
    save_json(tmp_path / "b.json", make_coco([[9.0, 9, 60, 60]]))
    totals, output = read_totals(cli, "a.json", "b.json")
    assert [source["rows"]["total"] for source in totals] == [1200, 1]
    assert "Input a.json: 1 file (1 read); 1,200 rows (1,200 read)" in output
    assert "Input" not in cli("compute", "a.json", *PRESET_FLAGS).stdout
    assert "B: Input b.json" in cli("compare", "a.json", "b.json", *PRESET_FLAGS, "-v").stdout


def test_the_totals_of_a_directory_add_up(cli, tmp_path):
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (tmp_path / "data" / kind / split).mkdir(parents=True)
        Image.new("RGB", (64, 48)).save(tmp_path / f"data/images/{split}/a.jpg")
        (tmp_path / f"data/labels/{split}/a.txt").write_text("0 .5 .5 .4 .4\n\n0 .4 .4 .5 .5\n")
    (tmp_path / "data/notes.md").write_text("Not labels.")
    (totals,), output = read_totals(cli, "data")
    assert (totals["files"]["total"], totals["files"]["skipped"]["other-split"]) == (5, 2)
    assert totals["rows"]["read"] == 2
    for counts in totals.values():
        assert counts["total"] == counts["read"] + counts["reported"] + sum(
            counts["skipped"].values()
        )
    assert "5 files (2 read, 2 in another split" in output
