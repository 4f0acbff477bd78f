"""The files that `residuals` writes, and its overwrite rule."""

import copy
import json
import pickle
import re
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from residual_support import make_labels, make_result, make_results
from support import save_json

from deltastats import InputError, residuals

DATA = make_labels(image_count=6)
RESULTS = make_results(DATA)
OUTPUTS = {
    "--json": "o.json",
    "--csv": "o.csv",
    "--markdown": "o.md",
    "--html": "o.html",
    "--plot": "o.png",
    "--boxes": "boxes.csv",
}
COMMAND = ("residuals", "gt.json", "results.json")


@pytest.fixture(autouse=True)
def save_inputs(tmp_path):
    save_json(tmp_path / "gt.json", DATA)
    save_json(tmp_path / "results.json", RESULTS)


def test_each_output_replaces_its_own_kind_and_needs_force_otherwise(cli):
    for flag, name in OUTPUTS.items():
        Path(name).write_text("mine")
        assert "--force" in cli(*COMMAND, flag, name, code=2).stderr
        assert Path(name).read_text() == "mine"
    flags = [f"{flag}={name}" for flag, name in OUTPUTS.items()]
    cli(*COMMAND, *flags, "--force")
    contents = [Path(name).read_bytes() for name in OUTPUTS.values()]
    cli(*COMMAND, *flags)
    assert [Path(name).read_bytes() for name in OUTPUTS.values()] == contents
    assert "exists and is not" in cli("compute", "gt.json", "--boxes=boxes.csv", code=2).stderr


def test_an_input_is_never_replaced(cli):
    assert "is an input" in cli(*COMMAND, "--json=results.json", "--force", code=2).stderr
    with pytest.raises(InputError, match="is an input"):
        residuals("gt.json", "results.json").save("results.json", force=True)
    Path("yolo").mkdir()
    Path("yolo/im.1.txt").write_text("".join(f"{n} 0.5 0.5 1 1 0.9\n" for n in range(3)))
    save_json(
        Path("gt.json"),
        DATA | {"annotations": [DATA["annotations"][0] | {"bbox": [0, 0, 640, 480]}]},
    )
    arguments = "residuals", "gt.json", "yolo", "--csv=yolo/im.1.txt", "--force"
    assert "is an input" in cli(*arguments, code=2).stderr


def test_json_csv_and_frames_hold_the_same_numbers(cli):
    cli(*COMMAND, "--json=o.json", "--csv=o.csv", "--boxes=boxes.csv", "--by=size")
    result = residuals("gt.json", "results.json")
    assert json.loads(Path("o.json").read_text()) == result.to_dict()
    frame = pd.concat([result.to_frame(), result.to_frame("size")], ignore_index=True)
    pd.testing.assert_frame_equal(pd.read_csv("o.csv"), frame)
    assert frame["mean"][:4].tolist() == result.mean
    assert frame["std_high_pixels"][:4].tolist() == result.pixels.std_interval[1]
    columns = ["annotation_id", "iou", "dx", "outlier_score"]
    pd.testing.assert_frame_equal(
        pd.read_csv("boxes.csv")[columns], result.boxes[columns], atol=1e-6
    )
    with pytest.raises(InputError, match="by must be category or size, got 'level'"):
        result.to_frame("level")


def test_a_project_setting_is_applied_and_stated(cli):
    Path("pyproject.toml").write_text('[tool.deltastats]\npreset = "mmdet/atss"\nby = "size"\n')
    output = cli(*COMMAND).stdout
    assert "By size" in output and "Settings from pyproject.toml (by)" in output


def test_a_crop_shows_the_label_beside_the_detection(tmp_path):
    data = copy.deepcopy(DATA)
    results = list(map(make_result, data["annotations"]))
    results.append(make_result(results[0], bbox=[0, 0, 4, 4]))
    results.append(make_result(results[-2], bbox=[0, 0, 4, 4]))
    x, y, w, h = data["annotations"][0]["bbox"]
    data["annotations"][0]["bbox"] = [x, y, 2 * w, h]
    Image.new("RGB", (640, 480)).save(tmp_path / "im.1.jpg")
    page = residuals(data, results, images=tmp_path).to_html()
    widths = re.findall(r'<rect class="(\w+)" x="\S+" y="\S+" width="(\S+)"', page)
    assert [name for name, _ in widths] == ["anchor", "box", "anchor"]
    assert float(widths[1][1]) == pytest.approx(2 * float(widths[0][1]), abs=0.2)
    assert "No crop of 1 box" in page
    assert "With --images DIR" in residuals(data, results).to_html()


def test_a_pickled_result_keeps_its_box_table():
    result = residuals(DATA, RESULTS)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).boxes, result.boxes)
