"""`check --val`: class conflicts, leaks, missing classes and shifts between splits."""

import csv
import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from PIL import Image
from support import REPOSITORY_ROOT, make_coco, save_json

import deltastats
from deltastats import InputError

FAST = {"preset": "torchvision/retinanet", "input_size": 96, "augment": False, "tolerance": 99}
FAST_FLAGS = ("--preset", FAST["preset"], "--input-size", 96, "--no-augment", "--tolerance", 99)


def make_split(prefix, seed, image_count=6, scale=1):
    """Return a COCO dict of 640x480 images named PREFIX1.jpg, …, each with a cat and a dog."""
    boxes = np.random.default_rng(seed).uniform(80, 200, (image_count, 2, 4)) * [1, 1, scale, scale]
    data = make_coco(*boxes.round().tolist(), names=("cat", "dog"))
    for image in data["images"]:
        image["file_name"] = prefix + image["file_name"]
    return data


def copy_first_image(source, destination, *, with_boxes=True):
    destination["images"][0] = dict(source["images"][0])
    if with_boxes:
        for index in range(2):
            destination["annotations"][index]["bbox"] = source["annotations"][1 - index]["bbox"]


def get_split_findings(train, val, **keywords):
    result = deltastats.check(train, val=val, **FAST | keywords)
    return {f.code: f for f in result.findings if f.code.startswith("split-")}


def save_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((640, 480), Image.Resampling.BILINEAR).save(path)


def write_yolo(root, names="[cat, dog]", **stems_by_split):
    """Write a Roboflow layout in which every image has other pixels and another box."""
    seed = 0
    for split, stems in stems_by_split.items():
        (root / split / "labels").mkdir(parents=True)
        for stem in stems:
            save_image(root / split / f"images/{stem}.jpg", seed := seed + 1)
            (root / split / f"labels/{stem}.txt").write_text(f"0 0.5 0.5 0.3{seed} 0.4\n")
    lines = [f"{split.removesuffix('id')}: {split}/images" for split in stems_by_split]
    (root / "data.yaml").write_text("\n".join([*lines, f"names: {names}"]))
    return root / "data.yaml"


@pytest.fixture
def train():
    return make_split("a", 0)


@pytest.fixture
def val():
    return make_split("b", 1)


def test_independent_splits_have_no_split_findings():
    assert not get_split_findings(make_split("a", 0, 200), make_split("b", 1, 30))


def test_each_split_is_checked(train, val):
    val["annotations"][0]["bbox"][2] = 0
    result = deltastats.check(train, val=val, **FAST)
    [name] = result.splits
    assert [(case.name, case.split) for case in result.failures] == [
        (f"degenerate-box in {name}", name)
    ]
    assert not any("weights" in case.name for case in result.cases if case.split)


@pytest.mark.parametrize(
    ("categories", "preset", "expected_text"),
    [
        ({1: "dog", 2: "cat"}, "torchvision", '"dog" has id 1 here and 2 there'),
        ({1: "cat", 2: "wolf"}, "torchvision", 'id 2 is "wolf" here and "dog" there'),
        ({2: "dog", 1: "cat"}, "mmdet", 'gives "dog" label 0 here and 1 there'),
        ({2: "dog"}, "detectron2", 'gives "dog" label 0 here and 1 there'),
        ({2: "dog", 1: "cat"}, "torchvision", None),
        ({2: "dog"}, "torchvision", None),
    ],
)
def test_class_conflicts_follow_the_data_loader(categories, preset, expected_text, train, val):
    val["categories"] = [{"id": id_, "name": name} for id_, name in categories.items()]
    val["annotations"] = [a for a in val["annotations"] if a["category_id"] in categories]
    finding = get_split_findings(train, val, preset=f"{preset}/retinanet").get(
        "split-class-conflict"
    )
    assert expected_text in finding.message if expected_text else not finding


@pytest.mark.parametrize(
    ("val_class", "expected_code"),
    [("dog", "split-missing-class"), ("Dog", "split-class-conflict")],
)
def test_tables_are_compared_by_class_name(val_class, expected_code, tmp_path):
    header = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
    rows = "a.jpg,640,480,cat,9,9,200,200\nb.jpg,640,480,dog,9,9,300,200\n"
    (tmp_path / "train.csv").write_text(header + rows)
    (tmp_path / "val.csv").write_text(f"{header}c.jpg,640,480,{val_class},9,9,200,300\n")
    assert next(iter(get_split_findings(tmp_path / "train.csv", tmp_path / "val.csv"))) == (
        expected_code
    )


def test_yolo_sources_with_reordered_names_conflict(tmp_path):
    train = write_yolo(tmp_path / "one", train=["a"])
    val = write_yolo(tmp_path / "two", "[dog, cat]", train=["b"], valid=["c", "d"])
    result = deltastats.check(train, val=val, **FAST)
    assert [case.name for case in result.failures] == ["split-class-conflict in val"]
    assert result.splits["val"].report.data.images == 2


def test_missing_classes_and_shifts_are_warnings():
    train, val = make_split("a", 0, 60), make_split("b", 1, 40, scale=0.5)
    val["annotations"] = [a for a in val["annotations"] if a["category_id"] == 1]
    for first, second in ((train, val), (val, train)):
        result = deltastats.check(first, val=second, **FAST)
        assert result.passed and {"split-missing-class", "split-shift"} <= set(result.warnings)
    assert not deltastats.check(train, val=val, fail_on="split-shift", **FAST).passed


def test_a_leak_by_name_and_boxes(train, val):
    copy_first_image(train, val)
    val["images"][0]["file_name"] = "other\\directory\\a1.png"
    finding = get_split_findings(train, val)["split-leak"]
    assert finding.image_ids == [1] and "the same name and boxes" in finding.cause


@pytest.mark.parametrize(
    ("train_width", "val_width", "expected_codes"),
    [(640, 640, ["split-possible-leak"]), (613, 613, ["split-leak"]), (613, 640, [])],
)
def test_a_shared_name_is_a_leak_only_with_a_rare_size(
    train_width, val_width, expected_codes, train, val
):
    copy_first_image(train, val, with_boxes=False)
    train["images"][0]["width"], val["images"][0]["width"] = train_width, val_width
    assert list(get_split_findings(train, val)) == expected_codes


def test_separately_numbered_splits_pass():
    train, val = make_split("", 0), make_split("", 1)
    assert deltastats.check(train, val=val, **FAST).passed
    for image in val["images"][2:]:
        image["width"] = 700
    assert not get_split_findings(train, val)


@pytest.mark.parametrize("change", ["rename", "re-encode", "replace"])
def test_image_files_decide_by_content(change, tmp_path):
    train, val = make_split("", 0, 1), make_split("", change == "rename", 1)
    save_image(original := tmp_path / "train/1.jpg", 0)
    save_image(other := tmp_path / "val/1.jpg", 1)
    if change == "rename":
        val["images"][0]["file_name"] = shutil.copy(original, other.with_stem("2")).name
    elif change == "re-encode":
        Image.open(original).save(other, quality=30)
    findings = get_split_findings(train, val, images=original.parent, val_images=other.parent)
    assert list(findings) == ([] if change == "replace" else ["split-leak"])


def test_split_names_and_roboflow_copies(cli, tmp_path):
    write_yolo(
        tmp_path,
        train=["ship_jpg.rf.0a", "ship_jpg.rf.1b", "0001"],
        valid=["ship_jpg.rf.2c", "0001"],
        test=["boat_jpg.rf.3d"],
    )
    shutil.copy("valid/images/0001.jpg", "test/images/boat_jpg.rf.3d.jpg")
    arguments = ("check", "data.yaml", *FAST_FLAGS, "--json", "-")
    report = json.loads(cli(*arguments, "--val", "val", "--val", "test", code=1).stdout)
    assert report["check"]["failures"] == ["split-augmented-copy in val", "split-leak in test"]
    assert "also in val" in report["validation"]["test"]["findings"][0]["message"]
    cli(*arguments, "--val", "val", "--accept", "split-augmented-copy")
    assert "(train, val, test), got 'dev'" in cli(*arguments, "--val", "dev", code=2).stderr
    loaded = deltastats.load("data.yaml")
    assert list(deltastats.check(loaded, val=["val", "test"], **FAST).splits) == ["val", "test"]


def test_every_output_has_the_split_failure(cli, train, val):
    copy_first_image(train, val)
    val["annotations"][3]["bbox"][2] = 0
    for directory, data in (("train", train), ("val", val)):
        Path(directory).mkdir()
        save_json(Path(directory, "gt.json"), data)
    suffixes = {"json": "json", "csv": "csv", "markdown": "md", "html": "html", "junit": "xml"}
    flags = [f"--{flag}=out.{suffix}" for flag, suffix in (suffixes | {"plot": "svg"}).items()]
    result = cli("check", "train/gt.json", "--val", "val/gt.json", *FAST_FLAGS, *flags, code=1)
    name = "split-leak in val/gt.json"
    outputs = {path.suffix: path.read_text("utf-8") for path in Path().glob("out.*")}
    for text in (result.stdout, *outputs.values()):
        assert name in " ".join(text.replace("\\", "").split())
    assert ElementTree.fromstring(outputs[".xml"]).get("failures") == "2"
    assert (
        "Split val/gt.json: 6 images"
        in next(csv.DictReader(io.StringIO(outputs[".csv"])))["settings"]
    )
    schema = json.loads((REPOSITORY_ROOT / "docs/report.schema.json").read_text("utf-8"))
    jsonschema.validate(json.loads(outputs[".json"]), schema)
    assert name in [case.name for case in deltastats.check("out.json").failures]
    overwrite = ("--val", "val/gt.json", "--json", "val/gt.json", "--force")
    cli("check", "train/gt.json", *FAST_FLAGS, *overwrite, code=2)


@pytest.mark.parametrize("baseline", ["main/train.json", "report.json"])
def test_a_baseline_knows_the_errors_of_each_split(baseline, cli, train, val):
    copy_first_image(train, val)
    val["annotations"][3]["bbox"][2] = 0
    Path("main").mkdir()
    for directory in ("main", "."):
        save_json(Path(directory, "train.json"), train)
        save_json(Path(directory, "val.json"), val)
    arguments = ("check", "train.json", "--val", "val.json", *FAST_FLAGS)
    cli(*arguments, "--json", "report.json", code=1)
    assert "split-leak in val.json: 1 known" in cli(*arguments, "--baseline", baseline).stdout
    val["annotations"][5]["bbox"][2] = 0
    save_json(Path("val.json"), val)
    assert "1 new, 1 known" in cli(*arguments, "--baseline", baseline, code=1).stdout


def test_val_in_the_settings(cli, train, val, tmp_path, monkeypatch):
    save_json(tmp_path / "train.json", train)
    save_json(tmp_path / "val.json", val)
    Path("pyproject.toml").write_text('[tool.deltastats]\nfiles = "train.json"\nval = "val.json"')
    Path("nested").mkdir()
    monkeypatch.chdir("nested")
    assert "Split val.json" in cli("check", *FAST_FLAGS).stdout


def test_invalid_requests(train, val, tmp_path):
    with pytest.raises(InputError, match="got a report"):
        deltastats.check(train, val=deltastats.compute(val, preset=FAST["preset"]), **FAST)
    with pytest.raises(InputError, match=r"one directory for each val \(2\), got 1"):
        deltastats.check(train, val=[val, val], val_images=tmp_path, **FAST)
