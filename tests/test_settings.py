"""`[tool.deltastats]`, and the conventions that all commands share."""

import json
import re
from pathlib import Path

import pytest
from support import make_coco, save_json
from typer.testing import CliRunner

from deltastats.cli.commands import COMMANDS, app

VALID_BOX, ZERO_WIDTH_BOX = [9.0, 9, 70, 90], [9.0, 9, 0, 90]
PRESET = 'preset = "torchvision/retinanet"\n'


@pytest.fixture
def configure(tmp_path):
    """Write the body of `[tool.deltastats]`, next to a valid and an invalid annotation file."""
    save_json(tmp_path / "valid.json", make_coco([VALID_BOX]))
    save_json(tmp_path / "invalid.json", make_coco([VALID_BOX, ZERO_WIDTH_BOX]))
    return lambda body: (tmp_path / "pyproject.toml").write_text(f"[tool.deltastats]\n{body}")


def compute_report(cli, *arguments):
    return json.loads(cli("compute", *arguments, "--json", "-").stdout)


def test_a_bare_check_resolves_paths_against_the_project(cli, configure, tmp_path, monkeypatch):
    configure(PRESET + 'files = ["invalid.json"]\nbaseline = "old.json"\njunit = "out.xml"')
    save_json(tmp_path / "old.json", make_coco([VALID_BOX, ZERO_WIDTH_BOX]))
    (tmp_path / "nested").mkdir()
    monkeypatch.chdir("nested")
    assert "1 known" in cli("check").stdout
    assert (tmp_path / "out.xml").exists()
    assert "1 fixed" in cli("check", "../valid.json").stdout
    assert "Missing argument" in cli("check", "--isolated", code=2).stderr


def test_settings_equal_the_same_flags(cli, configure):
    flags = "--preset mmdet/faster-rcnn --input-size 300x500 --anchor-ratios 0.5,2 --iou rpn=0.6"
    flags += " --weights roi=8,8,4,4 --set stages.rpn.background_iou=0.2 --no-augment --seed 3"
    configure("""
        preset = "mmdet/faster-rcnn"
        input-size = [300, 500]
        anchor-ratios = [0.5, 2]
        iou = { rpn = 0.6 }
        weights.roi = [8, 8, 4, 4]
        set.stages.rpn.background_iou = 0.2
        no-augment = true
        no-sampling = false
        seed = 3
    """)
    expected = compute_report(cli, "valid.json", "--isolated", *flags.split())
    actual = compute_report(cli, "valid.json")
    keys = "preset, input-size, anchor-ratios, iou, weights, set, no-augment, seed"
    assert actual["settings"]["project"] == f"pyproject.toml ({keys})"
    actual["settings"]["project"] = None
    assert actual == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_in_the_help_is_a_key(command, cli, configure):
    flags = re.findall(r"^  (?:-\w, )?--([\w-]+)", cli(command, "-h").stdout, re.MULTILINE)
    keys = sorted(set(flags) - {"help", "force", "isolated"})
    # An unknown key is reported in preference to any value, and in the order of the file.
    configure("".join(f"{key} = 0\n" for key in [*keys, "zzz"]))
    assert "unknown key tool.deltastats.zzz" in cli(command, code=2).stderr


def test_precedence_is_flag_then_command_table_then_shared_table(cli, configure, tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "mmdet/faster-rcnn"')
    configure(
        PRESET + "seed = 1\niou = { rpn = 0.6, roi = 0.4 }\ntolerance = 3\n"
        '[tool.deltastats.compute]\nseed = 2\nconfig = "mine.toml"'
    )
    assert compute_report(cli, "valid.json")["settings"]["seed"] == 2
    report = compute_report(cli, "valid.json", "--seed", 0, "--iou", "rpn=0.65")
    assert report["settings"]["seed"] == 0
    assert [stage["iou"] for stage in report["recipe"]["stages"].values()] == [0.65, 0.4]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("input_size = 3", "did you mean tool.deltastats.input-size?"),
        ("check.clip = true", "unknown key tool.deltastats.check.clip"),
        ("check = 3", "tool.deltastats.check: expected a table, got 3"),
        ("force = true", "tool.deltastats.force: only the command line"),
        ("check.force = true", "tool.deltastats.check.force: only the command line"),
        ('no-augment = "yes"', "tool.deltastats.no-augment: expected true or false, got 'yes'"),
        ('preset = ["a", "b"]', "tool.deltastats.preset: expected NAME, got ['a', 'b']"),
        ("images = true", "tool.deltastats.images: expected DIR, got True"),
        ('seed = "x"', "[settings from pyproject.toml (seed)]"),
        ('images = "absent"', "[settings from pyproject.toml (images)]"),
        ("drift.std = -1", "got 'std=-1'"),
    ],
)
def test_an_invalid_setting_names_its_key(body, expected_message, cli, configure):
    configure(body)
    assert expected_message in cli("check", "valid.json", code=2).stderr
    cli("check", "-h")


def test_quiet_prints_only_failures_and_requested_outputs(cli, configure):
    configure(PRESET)
    assert cli("check", "valid.json", "-q").output == ""
    assert cli("compute", "invalid.json", "-q", "--csv", "out.csv").output == ""
    assert Path("out.csv").exists()
    failures = cli("check", "invalid.json", "-q", code=1).stdout
    assert "degenerate-box" in failures.splitlines()[0] and "weights" not in failures
    assert json.loads(cli("check", "valid.json", "-q", "--json", "-").output)["check"]["passed"]
    assert "check passed" in cli("check", "valid.json").stdout


def test_help_is_grouped_and_omits_unusable_options(cli, configure):
    assert cli("-h").stdout == cli("--help").stdout
    headings = re.findall(r"^(\w+):$", cli("compute", "-h").stdout, re.MULTILINE)
    assert headings[-5:] == ["Detector", "Data", "Proposals", "Output", "Options"]
    for command in ("tune", "compare"):
        assert not re.search("--proposals|--ridge", cli(command, "-h").stdout)
    configure(PRESET + 'proposals = ["absent.npz"]')
    cli("compare", "valid.json", "valid.json")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("ch", ["check"]),
        ("check --tol", ["--tolerance"]),
        ("check a.json --preset mmdet/r", ["mmdet/retinanet"]),
    ],
)
def test_bash_completion(words, expected, configure, cli):
    configure("invalid TOML")
    environment = {
        "_DELTASTATS_COMPLETE": "complete_bash",
        "COMP_WORDS": f"deltastats {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert (
        CliRunner().invoke(app, env=environment, prog_name="deltastats").stdout.split() == expected
    )
