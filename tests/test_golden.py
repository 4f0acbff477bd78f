"""Numbers, stored keys and stored files of release 0.2.0. Never regenerate tests/data/golden."""

import gzip
import shutil

import pytest
import tomli
from golden import COMMANDS, SNIPPET_PRESETS, apply_weight_policy, find_differences, parse_output
from support import DATA_DIRECTORY

import deltastats

GOLDEN = DATA_DIRECTORY / "golden"
PASTED_CONFIGS = sorted((GOLDEN / "pasted").glob("*.txt"))
CONFIG_SUFFIXES = {"mmdet": ".py", "detectron2": ".yaml", "tensorflow": ".config"}


def read_golden(name):
    return gzip.decompress((GOLDEN / f"{name}.gz").read_bytes()).decode()


@pytest.mark.parametrize("name", COMMANDS)
def test_output_matches_the_release(name, cli, tmp_path):
    arguments = COMMANDS[name].split()
    for argument in arguments:
        if (GOLDEN / f"{argument}.gz").exists():
            (tmp_path / argument).write_text(read_golden(argument), encoding="utf-8")
    result = cli(*arguments, code=1 if arguments[0] == "check" else 0)
    expected, actual = parse_output(name, read_golden(name)), parse_output(name, result.stdout)
    apply_weight_policy(name, expected)
    assert list(find_differences(expected, actual)) == []


@pytest.mark.parametrize("name", ["cascade", "ssd", *SNIPPET_PRESETS])
def test_stored_report_loads_without_loss(name, tmp_path):
    text = read_golden(f"{name}.json")
    (tmp_path / "report.json").write_text(text, encoding="utf-8")
    report = deltastats.Report.load(tmp_path / "report.json")
    assert list(find_differences(parse_output(".json", text), report.to_dict())) == []


@pytest.mark.parametrize("path", PASTED_CONFIGS, ids=lambda path: path.stem)
def test_config_with_a_pasted_snippet_loads(path, tmp_path):
    shutil.copy(GOLDEN / "retinanet.txt", tmp_path / "retinanet.py")
    config = shutil.copy(path, tmp_path / f"config{CONFIG_SUFFIXES[path.stem.split('-')[0]]}")
    expected = tomli.loads(read_golden(f"pasted/{path.stem}.toml"))
    actual = tomli.loads(deltastats.Recipe.load(config).to_toml())
    assert list(find_differences(expected, actual)) == []


def test_find_differences_reports_changed_and_missing_values():
    expected = {"std": [0.1, 0.2], "count": 3, "message": "old"}
    actual = {"std": [0.1, 0.21], "message": "new", "added": 1}
    assert list(find_differences(expected, actual)) == [
        ".std[1]: expected 0.2, got 0.21",
        ".count is missing",
    ]
