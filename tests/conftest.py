import json

import pytest
from hypothesis import HealthCheck, settings
from support import EXAMPLE_PATH
from typer.testing import CliRunner

import deltastats
from deltastats.cli.commands import app

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run the command line in an empty directory and assert its exit code. Exceptions propagate."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def example():
    return json.loads(EXAMPLE_PATH.read_text())


@pytest.fixture(scope="session")
def report():
    return deltastats.compute(EXAMPLE_PATH)
