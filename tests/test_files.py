"""The overwrite rule: an output replaces only an empty file or an output of the same kind."""

import json
import os
from functools import partial

import pytest
from matplotlib.figure import Figure
from PIL import Image
from support import EXAMPLE_PATH, make_coco, save_json

import deltastats
from deltastats import InputError

SMALL = make_coco([[9.0, 9, 70, 90], [20, 30, 90, 60]])
PRESET = ["--preset", "mmdet/atss"]
REPORT_OUTPUTS = ["--json=o.json", "--csv=o.csv", "--markdown=o.md", "--html=o.html"]
OUTPUTS = {
    "compute gt.json": [*REPORT_OUTPUTS, "--plot=o.png", "--boxes=boxes.csv"],
    "compute gt.json more.json": ["--boxes=boxes.csv"],
    "check gt.json --baseline more.json": [
        *REPORT_OUTPUTS,
        *("--plot=o.svg", "--boxes=boxes.csv", "--junit=o.xml", "--changes=changes.csv"),
    ],
    "compare gt.json more.json": [*REPORT_OUTPUTS, "--plot=o.pdf", "--changes=changes.csv"],
    "tune gt.json": ["--output=o.toml", "--json=o.json", "--html=o.html", "--plot=o.png"],
}
USER_FILES = {
    "--json": [json.dumps(SMALL), json.dumps({"schema_version": 1} | SMALL), "model = {}", " "],
    "--csv": ["filename,class,xmin,ymin,xmax,ymax\n", "stage,source,by,notes\n"],
    "--markdown": ["## deltastats\n\nMy notes.\n"],
    "--html": ["<!doctype html><title>deltastats: my notes</title>"],
    "--junit": ['<?xml version="1.0"?>\n<testsuites name="pytest tests"/>'],
    "--boxes": ["annotation_id,image_id,reviewer\n"],
}


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("command", OUTPUTS)
def test_every_output_replaces_its_own_kind_and_needs_force_otherwise(command, cli, tmp_path):
    save_json(tmp_path / "gt.json", SMALL)
    save_json(tmp_path / "more.json", SMALL)
    arguments = [*command.split(), *PRESET]
    paths = [tmp_path / flag.partition("=")[2] for flag in OUTPUTS[command]]
    for flag, path in zip(OUTPUTS[command], paths, strict=True):
        path.write_text("mine")
        assert "--force" in cli(*arguments, flag, code=2).stderr
        assert path.read_text() == "mine"
    cli(*arguments, *OUTPUTS[command], "--force")
    assert not any(path.read_bytes() == b"mine" for path in paths)
    cli(*arguments, *OUTPUTS[command])


@pytest.mark.parametrize(
    ("flag", "content"), [(flag, text) for flag, texts in USER_FILES.items() for text in texts]
)
def test_a_user_file_that_resembles_an_output_is_kept(flag, content, cli, tmp_path):
    (tmp_path / "mine").write_text(content)
    assert "exists and is not" in cli("check", EXAMPLE_PATH, flag, "mine", code=2).stderr
    assert (tmp_path / "mine").read_text() == content


def test_an_image_or_another_matplotlib_plot_is_kept(cli, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "photo.png")
    for suffix in ("png", "svg", "pdf"):
        Figure().savefig(tmp_path / f"plot.{suffix}")
    for path in tmp_path.iterdir():
        assert "is not a plot" in cli("compute", EXAMPLE_PATH, "--plot", path, code=2).stderr


def test_an_output_of_another_kind_is_kept(cli, report):
    report.save("baseline.json")
    for arguments in (
        ["compute", "--csv"],
        ["tune", "--json"],
        ["compare", EXAMPLE_PATH, "--json"],
    ):
        assert "--force" in cli(*arguments, "baseline.json", EXAMPLE_PATH, code=2).stderr


def test_a_table_with_an_added_column_is_kept(cli, tmp_path):
    arguments = ["compute", save_json(tmp_path / "gt.json", SMALL), *PRESET, "--boxes", "boxes.csv"]
    cli(*arguments)
    (path := tmp_path / "boxes.csv").write_text(path.read_text().replace("\n", ",reviewed\n"))
    cli(*arguments, code=2)


def test_an_empty_file_is_replaced(tmp_path, report):
    (path := tmp_path / "summary").touch()
    report.save(path)
    assert path.read_text() == report.to_json()


def test_an_edited_or_printed_recipe_is_kept(tmp_path):
    recipe, path = deltastats.Recipe.preset("mmdet/retinanet"), tmp_path / "my.toml"
    recipe.save(path)
    recipe.save(path)
    assert deltastats.Recipe.load(path) == recipe
    saved_text = path.read_text("utf-8")
    for text in (
        saved_text.replace("iou = 0.5", "iou = 0.4"),
        saved_text + "# x",
        recipe.to_toml(),
    ):
        path.write_text(text, "utf-8")
        with pytest.raises(InputError, match="not an unedited recipe"):
            recipe.save(path)
        assert path.read_text("utf-8") == text


def test_tune_does_not_replace_a_config(cli, tmp_path):
    (config := tmp_path / "my_config.py").write_text("model = dict(type='RetinaNet')")
    arguments = ["tune", EXAMPLE_PATH, "--preset", "mmdet/retinanet", "--to", "mmdet"]
    assert "--force" in cli(*arguments, "--output", config, code=2).stderr
    assert config.read_text() == "model = dict(type='RetinaNet')"


def test_python_writers_need_force_and_never_replace_an_input(tmp_path):
    deltastats.Recipe.preset("mmdet/atss").save(config := tmp_path / "config.svg")
    keywords = {"config": config}
    report, tuning = deltastats.compute(SMALL, **keywords), deltastats.tune(SMALL, **keywords)
    results = report, tuning, deltastats.check(report), deltastats.compare(report, report)
    savable = report, report.recipe, tuning, tuning.recipe, deltastats.Recipe.load(config)
    for write in [result.plot for result in results] + [result.save for result in savable]:
        with pytest.raises(InputError, match="is an input"):
            write(config, force=True)
        (path := tmp_path / "mine.svg").write_text("mine")
        with pytest.raises(InputError, match="force=True"):
            write(path)
        write(path, force=True)
        assert path.read_bytes() != b"mine"


def test_force_never_replaces_an_input(cli, example, tmp_path, report):
    ground_truth = save_json(tmp_path / "gt.json", example)
    report.save("base.json")
    (tmp_path / "link.json").symlink_to(ground_truth)
    os.link(ground_truth, tmp_path / "hard.json")
    (tmp_path / "c.yaml").write_text("_BASE_: base.yaml")
    (tmp_path / "base.yaml").write_text("MODEL: {}")
    (tmp_path / "pyproject.toml").write_text("[tool.deltastats]")
    before = read_directory(tmp_path)
    run = partial(cli, "check", "gt.json", "--baseline", "base.json", "--config", "c.yaml", code=2)
    for name in before:
        assert "is an input" in run("--json", name, "--force").stderr
    tune = partial(cli, "tune", "gt.json", "--config=c.yaml", "--to=detectron2", "--force", code=2)
    for name in ("c.yaml", "base.yaml"):
        assert "is an input" in tune("--output", name).stderr
    assert read_directory(tmp_path) == before


def test_force_never_replaces_an_image_of_the_dataset(cli, tmp_path):
    data = make_coco([[9.0, 9, 70, 90]])
    data["images"][0]["file_name"] = "1.png"
    Image.new("RGB", (640, 480)).save(tmp_path / "1.png")
    arguments = [save_json(tmp_path / "gt.json", data), *PRESET, "--images", "."]
    assert "is an input" in cli("compute", *arguments, "--plot=1.png", "--force", code=2).stderr


@pytest.mark.parametrize(("path", "cause"), [("--csv", "an option"), ("out/", "directory path")])
def test_an_option_or_directory_as_output_path_is_rejected(path, cause, cli, tmp_path, report):
    assert cause in cli("compute", EXAMPLE_PATH, "--json", path, code=2).stderr
    with pytest.raises(InputError, match=cause):
        report.save(path)
    assert not list(tmp_path.iterdir())


def test_dev_stdout_is_standard_output(cli, report):
    assert cli("compute", EXAMPLE_PATH, "--json", "/dev/stdout").stdout == report.to_json()


@pytest.mark.parametrize("option", [None, "--json", "--config", "--proposals", "--images"])
def test_a_symlink_loop_is_an_error(option, cli, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    arguments = [EXAMPLE_PATH, option, "loop"] if option else ["loop"]
    assert "loop" in cli("compute", *arguments, code=2).stderr


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (("--json", "no/such/r.json"), "directory does not exist"),
        (("--html", "."), "is a directory"),
        (("--json", "r", "--csv", "r"), "two outputs"),
        (("--plot", "p.jpg"), ".png, .svg or .pdf"),
    ],
)
def test_an_invalid_output_fails_before_the_input_is_read(outputs, cause, cli):
    assert cause in cli("compute", "absent.json", *outputs, code=2).stderr


def test_a_failed_write_leaves_the_old_file(report, tmp_path, monkeypatch):
    (tmp_path / "r.json").write_text("old")

    def raise_disk_full(path, target):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "replace", raise_disk_full)
    with pytest.raises(InputError, match="No space"):
        report.save(tmp_path / "r.json", force=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]
