"""Print pip constraints that pin each dependency to the minimum version in pyproject.toml."""

from pathlib import Path

import tomli

project = tomli.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
for requirement in project["project"]["dependencies"]:
    print(requirement.replace(">=", "=="))
