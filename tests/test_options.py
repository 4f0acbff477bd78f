"""The options object: one definition, parsed once, and visible in every signature."""

import inspect
import re
import shlex
from dataclasses import fields
from typing import get_type_hints

import pytest
from support import EXAMPLE_PATH, make_coco, save_json

import deltastats
from deltastats import InputError
from deltastats.api.options import OPTION_SPECS, MeasureKeywords, ReadKeywords, get_flag
from deltastats.datasets.options import ReadOptions
from deltastats.frameworks import load

SMALL = make_coco([[9.0, 9, 70, 90]])
MEASURING_FUNCTIONS = ["compute", "boxes", "matches", "check", "compare", "tune", "fix"]


def test_keywords_fields_and_flags_agree(cli):
    assert MeasureKeywords.__annotations__.keys() == OPTION_SPECS.keys()
    read_names = {field.name for field in fields(ReadOptions)}
    assert ReadKeywords.__annotations__.keys() == read_names - {"process_count"} | {"jobs"}
    flags = set(re.findall(r"^  (--[\w-]+)", cli("compute", "--help").stdout, re.MULTILINE))
    assert {get_flag(name) for name in OPTION_SPECS} - flags == {"--progress"}


@pytest.mark.parametrize("name", ["load", *MEASURING_FUNCTIONS])
def test_help_shows_and_describes_every_parameter(name):
    function = getattr(deltastats, name)
    parameters = inspect.signature(function).parameters
    expected = ReadKeywords if name == "load" else MeasureKeywords
    assert expected.__annotations__.keys() <= parameters.keys()
    assert re.findall(r"^    ([a-z_]+): ", function.__doc__, re.MULTILINE) == list(parameters)
    assert "Args:" in function.__doc__ and "Returns:" in function.__doc__


def test_annotations_resolve_at_run_time():
    assert get_type_hints(deltastats.compute)["seed"] is int


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="did you mean preset"):
        deltastats.compute(SMALL, prest="mmdet/atss")
    with pytest.raises(TypeError, match="'seed'"):
        deltastats.load(SMALL, seed=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", -1),
        ("seed", "1"),
        ("jobs", 0),
        ("ridge", float("nan")),
        ("image_size", "640"),
        ("input_size", "big"),
        ("anchor_sizes", "a,b"),
        ("iou", ["0.5", "roi=0.6"]),
        ("box_format", "xy"),
        ("images", "absent"),
        ("label_format", "coco"),
        ("columns", ["class"]),
        ("overrides", "a=1"),
    ],
)
def test_an_invalid_value_names_the_option_and_the_value(name, value):
    with pytest.raises(InputError, match=rf"^{name}: expected .*, got {re.escape(repr(value))}$"):
        deltastats.compute(SMALL, **{name: value})


@pytest.mark.parametrize(
    "command",
    ["compute", "tune", "check --baseline old.json", "compare old.json", "fix -o clean.json"],
)
def test_a_config_is_parsed_once(command, cli, tmp_path, monkeypatch):
    for name in ("gt.json", "old.json"):
        save_json(tmp_path / name, SMALL)
    (tmp_path / "my.toml").write_text('extends = "mmdet/atss"')
    paths, read_toml = [], load.read_toml
    monkeypatch.setattr(load, "read_toml", lambda path: paths.append(path) or read_toml(path))
    cli(*command.split(), "gt.json", "--config", "my.toml")
    assert len(paths) == 1


def test_stored_arguments_reproduce_the_report(cli):
    report = deltastats.compute(
        EXAMPLE_PATH,
        preset="mmdet/faster-rcnn",
        input_size=(300, 500),
        anchor_ratios=[1 / 3, 1, 3],
        iou={"rpn": 0.6},
        weights={"roi": (8, 8, 4, 4)},
        overrides={"stages.rpn.background_iou": 0.2},
        augment=False,
        image_size="64x48",
    )
    _, *flags = report.settings.arguments
    assert "--iou rpn=0.6 --weights roi=8,8,4,4" in shlex.join(flags)
    repeated = deltastats.Report.from_json(
        cli("compute", EXAMPLE_PATH, *flags, "--json", "-").stdout
    )
    assert repeated.settings == report.settings
    assert repeated.stages[0].std == pytest.approx(report.stages[0].std, rel=1e-12)
