"""`--output-format github`, the composite action and the pre-commit hook."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
import yaml
from support import REPOSITORY_ROOT, make_coco, save_json

FAST_FLAGS = ("--preset", "torchvision/retinanet", "--input-size", "96", "--tolerance", "99")
VALID_BOX, ZERO_WIDTH_BOX = [9.0, 9, 200, 200], [9.0, 9, 0, 200]
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
VOC_OBJECT = (
    "<object><name>cat</name><bndbox><xmin>9</xmin><ymin>9</ymin><xmax>{}</xmax><ymax>200</ymax>"
    "</bndbox></object>\n"
)
VOC_SIZE = "<size><width>640</width><height>480</height></size>"

requires_bash = pytest.mark.skipif(sys.platform == "win32", reason="the steps are shell scripts")


@pytest.fixture(autouse=True)
def unset_workspace(monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)


def parse_commands(text, level="error"):
    """Return the properties and message of each workflow command, split as the runner does."""
    commands = []
    for header, message in re.findall(rf"^\s*::{level} (.*?)::(.*)$", text, re.MULTILINE):
        properties = dict(item.split("=", 1) for item in header.split(","))
        commands.append({key: unquote(v) for key, v in (properties | {"text": message}).items()})
    return commands


def list_locations(text):
    return [(command.get("file"), command.get("line")) for command in parse_commands(text)]


def write_files(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("arguments", "contents", "expected_location"),
    [
        (
            "a.csv",
            {"a.csv": f"{CSV_HEADER}a.jpg,640,480,cat,9,9,200,200\na.jpg,640,480,cat,9,9,9,200\n"},
            ("a.csv", "3"),
        ),
        (
            "voc",
            {
                "voc/Annotations/a.xml": f"<annotation>\n{VOC_SIZE}\n{VOC_OBJECT.format(200)}"
                f"{VOC_OBJECT.format(9)}</annotation>"
            },
            ("voc/Annotations/a.xml", "4"),
        ),
        (
            "yolo --val val --image-size 640x480",
            {
                "yolo/train/labels/a.txt": "0 0.5 0.5 0.3 0.3\n",
                "yolo/val/labels/a/b.txt": "0 0.5 0.5 0.3 0.3\n",
                "yolo/val/labels/b.txt": "0 0.5 0.5 0.4 0.4\n\n0 0.5 0.5 0 0.4\n",
            },
            ("yolo/val/labels/b.txt", "3"),
        ),
    ],
)
def test_annotations_name_the_file_and_line(arguments, contents, expected_location, cli):
    write_files(contents)
    result = cli("check", *arguments.split(), *FAST_FLAGS, "--output-format=github", code=1)
    assert list_locations(result.stdout) == [expected_location]


def test_only_new_errors_are_annotated_relative_to_the_workspace(cli, tmp_path, monkeypatch):
    rows = [f"{n}.jpg,640,480,cat,9,9,{xmax},200\n" for n, xmax in enumerate([200, 9, 9])]
    write_files({"old.csv": CSV_HEADER + "".join(rows[:2]), "new.csv": CSV_HEADER + "".join(rows)})
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    flags = ("--baseline=old.csv", "--output-format=github", "--markdown=-", "-q", *FAST_FLAGS)
    result = cli("check", "new.csv", *flags, code=1)
    assert list_locations(result.stderr) == [(f"{tmp_path.name}/new.csv", "4")]
    assert not list_locations(result.stdout)


@pytest.mark.skipif(sys.platform == "win32", reason="the file name has a colon")
def test_user_text_is_escaped(cli):
    data = make_coco([VALID_BOX, ZERO_WIDTH_BOX], names=["x\n::error::y ##[error] %0A"])
    path = save_json(Path("a,line=7::%0A.json"), data)
    output = cli("check", path, *FAST_FLAGS, "--output-format=github", code=1).stdout
    [command] = parse_commands(output)
    assert command["file"] == path.name and "line" not in command
    assert r"x\n::error::y ##\[error] %0A" in command["text"]
    assert "##[" not in output and not re.search(r"^\s*::error::", output, re.MULTILINE)


def run_shell(script, directory, variables=None):
    identity = {f"GIT_{r}_{k}": "test" for r in ("AUTHOR", "COMMITTER") for k in ("NAME", "EMAIL")}
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    environment = os.environ | identity | (variables or {})
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=True
    ).stdout.strip()


def run_action(inputs, event_name, origin, workspace, runner_temp):
    """Run the action's steps, and return the arguments with which it calls `deltastats`."""
    action = yaml.safe_load((REPOSITORY_ROOT / "action.yml").read_text())
    context = {f"inputs.{name}": spec.get("default") for name, spec in action["inputs"].items()}
    context |= {f"inputs.{name}": value for name, value in inputs.items()}
    context |= {"github.event.pull_request.base.sha": "stale", "steps.target.outputs.sha": ""}
    variables = {
        "RUNNER_TEMP": str(runner_temp),
        "GITHUB_WORKSPACE": str(workspace),
        "GITHUB_SHA": run_shell("git rev-parse HEAD", workspace),
        "GITHUB_OUTPUT": str(runner_temp / "output"),
        "GITHUB_STEP_SUMMARY": str(runner_temp / "summary"),
    }
    conditions = {
        None: lambda: True,
        "steps.target.outputs.sha": lambda: context["steps.target.outputs.sha"],
        "inputs.baseline == 'true' && github.event_name == 'pull_request'": lambda: (
            context["inputs.baseline"] == "true" and event_name == "pull_request"
        ),
    }

    def expand(text):
        return re.sub(r"\$\{\{ (.*?) \}\}", lambda match: context[match[1]], text)

    # In place of the first two steps, which download Python and the dependencies.
    write_files({runner_temp / "deltastats/bin/deltastats": '#!/bin/sh\nprintf "%s\\n" "$@"'})
    (runner_temp / "deltastats/bin/deltastats").chmod(0o755)
    for step in action["runs"]["steps"][2:]:
        if not conditions[step.get("if")]():
            continue
        if "run" in step:
            assert "${{" not in step["run"], "inputs must reach a script through its environment"
            environment = variables | {name: expand(text) for name, text in step["env"].items()}
            run_shell(
                step["run"], workspace / expand(step.get("working-directory", "")), environment
            )
        else:
            path, sha = step["with"]["path"], expand(step["with"]["ref"])
            clone = f"git clone -q {shlex.quote(str(origin))} {path}"
            run_shell(f"{clone}; git -C {path} checkout -q {sha}", workspace)
        if step.get("id") == "target":
            output = (runner_temp / "output").read_text()
            context["steps.target.outputs.sha"] = output.strip().removeprefix("sha=")
    return (runner_temp / "summary").read_text().splitlines()


@requires_bash
@pytest.mark.parametrize(
    ("event_name", "had_annotations", "expected_lines"),
    [
        ("pull_request", True, ["4"]),
        ("pull_request", False, ["3", "4"]),
        ("push", True, ["3", "4"]),
    ],
)
def test_the_action_annotates_new_errors(
    event_name, had_annotations, expected_lines, cli, tmp_path, monkeypatch
):
    origin, workspace, runner_temp = (tmp_path / name for name in ("origin", "work", "temp"))
    rows = [f"{n}.jpg,640,480,cat,9,9,{xmax},200\n" for n, xmax in enumerate([200, 9, 9])]
    run_shell("git init -q -b target origin", tmp_path)
    for row_count in (2, 3):
        if had_annotations or row_count == 3:
            train = CSV_HEADER + "v.jpg,640,480,cat,9,9,300,300\n"
            val = CSV_HEADER + "".join(rows[:row_count])
            write_files({"origin/data/my train.csv": train, "origin/data/val.csv": val})
        run_shell(f"git add -A; git commit -qm. --allow-empty; git switch -qc b{row_count}", origin)
    run_shell("git switch -qc merge target; git merge -q --no-ff -m. b3", origin)
    run_shell(f"git clone -q --depth 1 {shlex.quote(origin.as_uri())} work", tmp_path)

    inputs = {"annotations": "my train.csv\n", "val": "val.csv", "working-directory": "data"}
    inputs["arguments"] = "\n".join(FAST_FLAGS)
    arguments = run_action(inputs, event_name, origin, workspace, runner_temp)
    assert not run_shell("git status --porcelain", workspace)
    monkeypatch.chdir(workspace / "data")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(workspace))
    result = cli(*arguments, code=1)
    assert list_locations(result.stderr) == [("data/val.csv", line) for line in expected_lines]
    assert "check failed" in result.stdout


def test_the_hook_checks_the_files_of_the_project(cli):
    [hook] = yaml.safe_load((REPOSITORY_ROOT / ".pre-commit-hooks.yaml").read_text())
    assert hook["pass_filenames"] is False
    Path("pyproject.toml").write_text('[tool.deltastats]\nfiles = "train.json"')
    for boxes, code in (([VALID_BOX], 0), ([VALID_BOX, ZERO_WIDTH_BOX], 1)):
        save_json(Path("train.json"), make_coco(boxes))
        output = cli(*hook["entry"].split()[1:], *FAST_FLAGS, code=code).stdout
        assert ("degenerate-box" in output) == bool(code)
