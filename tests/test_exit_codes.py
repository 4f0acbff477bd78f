"""The process: exit codes, signals, standard streams and start-up imports."""

import os
import re
import signal
import subprocess
import sys

import pytest
from rich.text import Text
from support import EXAMPLE_PATH, make_coco, save_json

import deltastats
from deltastats.cli.console import print_lines

PROGRAM = [sys.executable, "-m", "deltastats"]
CI_COMMAND = re.compile(r"^\s*::|##(vso)?\[", re.MULTILINE)


def run_after(setup, *arguments, **environment):
    """Run the program in a process that first executes the Python code `setup`."""
    script = f"{setup}\nimport runpy\nrunpy.run_module('deltastats', run_name='__main__')"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def make_broken_renderer(exception):
    return (
        "from deltastats.api.checking import CheckResult\n"
        f"def fail(self): raise {exception}\n"
        "CheckResult.to_html = fail"
    )


def test_an_internal_error_exits_2_with_one_line():
    setup = make_broken_renderer("ValueError('bad\\n::error::x')")
    process = run_after(setup, "check", EXAMPLE_PATH, "--html", "-")
    assert process.returncode == 2
    assert re.fullmatch(
        r"error: internal error in deltastats\S+: ValueError: bad.*\n", process.stderr
    )
    process = run_after(setup, "check", EXAMPLE_PATH, "--html", "-", DELTASTATS_TRACEBACK="1")
    assert process.returncode == 2 and "Traceback" in process.stderr


@pytest.mark.parametrize("exception", ["EOFError", "SystemExit(1)"])
def test_a_library_cannot_exit_1(exception):
    process = run_after(make_broken_renderer(exception), "check", EXAMPLE_PATH, "--html", "-")
    assert process.returncode == 2 and "Traceback" not in process.stderr


def test_a_missing_dependency_exits_2():
    process = run_after("import sys; sys.modules['msgspec'] = None", "check", EXAMPLE_PATH)
    assert process.returncode == 2
    assert "msgspec" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import_is_quiet(module):
    setup = (
        "import signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "class Finder:\n"
        "    def find_spec(self, name, *rest):\n"
        f"        if name == {module!r}: signal.raise_signal(signal.SIGINT)\n"
        "sys.meta_path.insert(0, Finder())"
    )
    process = run_after(setup, "compute", EXAMPLE_PATH)
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")


def test_ctrl_c_during_a_command_is_quiet(tmp_path):
    os.mkfifo(tmp_path / "slow.json")
    process = subprocess.Popen(
        [*PROGRAM, "compute", tmp_path / "slow.json"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with (tmp_path / "slow.json").open("w"):
        process.send_signal(signal.SIGINT)
    assert process.communicate()[1].strip() == b""
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("source", "closed", "code"), [("-", "<&-", 2), (EXAMPLE_PATH, ">&-", 0), ("absent", "2>&-", 2)]
)
def test_a_closed_standard_stream_causes_no_traceback(source, closed, code):
    command = ["sh", "-c", f'"$@" {closed}', "sh", *PROGRAM, "compute", source]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode == code
    assert b"Traceback" not in process.stdout + process.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(("command", "code"), [("compute", 0), ("check", 1)])
def test_a_closed_pipe_is_quiet_and_keeps_the_exit_code(command, code, unbuffered, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    path = save_json(tmp_path / "gt.json", make_coco([[9, 9, 0, 0], [9, 9, 50, 50]]))
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    process = subprocess.run(
        [*PROGRAM, command, path], stdout=writer, stderr=subprocess.PIPE, env=environment
    )
    os.close(writer)
    assert (process.returncode, process.stderr) == (code, b"")


@pytest.mark.parametrize("name", ["::error::x", "word " * 7 + "::error::x", "a ##[error]x"])
def test_a_class_name_is_never_a_ci_log_command(name, cli, tmp_path):
    data = make_coco([[9.0, 9, 50, 50], [9, 9, 0, 0]], names=[name])
    data["images"][0]["file_name"] = name
    path, options = (
        save_json(tmp_path / "gt.json", data),
        ["--preset=mmdet/atss", "--by=category", "-v"],
    )
    texts = [
        cli("compute", path, *options).stdout,
        cli("compare", path, EXAMPLE_PATH, *options).stdout,
        cli("check", path, *options, "--json", "-", code=1).stderr,
        cli("compute", f"\n{name}", code=2).stderr,
        str(deltastats.check(data, preset="mmdet/atss")),
    ]
    for text in texts:
        assert "error" in text and not CI_COMMAND.search(text)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_ci_log_commands_are_escaped_on_every_line(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    print_lines([Text("::a"), Text("b ::c\n  ::d ##vso[e]")])
    assert capsys.readouterr().out == "\\::a\nb ::c\n  \\::d ##vso\\[e]\n"


def test_compute_loads_no_heavy_library():
    script = f"import sys, deltastats.cli.app; deltastats.compute({str(EXAMPLE_PATH)!r})"
    script += "; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"torch", "pandas", "matplotlib", "scipy", "yaml", "jinja2"}
