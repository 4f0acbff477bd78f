"""The commands and the Python in the README and the docs run as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import EXAMPLE_PATH, REPOSITORY_ROOT, save_json, take_first_images
from typer.testing import CliRunner

import deltastats
from deltastats.cli.commands import COMMANDS, app

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """A working directory with the examples and the input files that the docs name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY_ROOT / "examples", "examples")
    Path("main").mkdir()
    for name in ("train.json", "val.json", "main/train.json"):
        save_json(Path(name), take_first_images(json.loads(EXAMPLE_PATH.read_text()), 60))


def run_command_line(line):
    """Run a `deltastats …` shell line and return its standard output."""
    command, _, target = line.partition("  #")[0].partition(" > ")
    arguments = shlex.split(command)[1:]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code in ((0, 1) if arguments[0] == "check" else (0,)), result.output
    if target:
        Path(target.strip()).write_text(result.stdout, "utf-8")
    return result.stdout


def assert_prints(block):
    """The block is `$ COMMAND` and its output, in which … stands for any lines."""
    command, *lines = block.splitlines()
    pattern = "".join("(?:.*\n)*" if line == "…" else re.escape(line) + "\n" for line in lines)
    printed = run_command_line(command.removeprefix("$ "))
    assert re.fullmatch(pattern, printed), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, example_directory):
    names = {}
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
    ):
        if language == "console":
            assert_prints(block)
        elif language == "sh":
            for line in re.findall(r"(?:^|\.venv/bin/)(deltastats .*)", block, re.M):
                run_command_line(line)
        # Blocks that use a model need torch; the examples' tests run the same calls.
        elif language == "python" and not re.search(r"\bmodel\b", block):
            exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example_and_no_python_types(command, cli):
    text = cli(*command.split(), "--help").stdout
    assert f"Example: deltastats {command}" in text
    assert not re.search(r"<\w+[>\[]|\b(TEXT|INTEGER|FLOAT)\b", text)


def test_every_public_name_is_importable():
    assert all(getattr(deltastats, name) for name in dir(deltastats))
    assert not hasattr(deltastats, "absent")
