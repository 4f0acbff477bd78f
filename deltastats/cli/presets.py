"""`deltastats presets`."""

import sys
from typing import Annotated

from typer import Argument

from deltastats.api.recipe import Recipe
from deltastats.recipe.tables import DEFAULT_PRESET, list_preset_names


def presets(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Print this preset as a recipe file.")
    ] = None,
) -> None:
    """List the stock detectors, or print one as a recipe to edit.

    Example: deltastats presets mmdet/retinanet > my.toml
    """
    if name is not None:
        sys.stdout.write(Recipe.preset(name).to_toml())
        return
    for preset in list_preset_names():
        stages = ", ".join(Recipe.preset(preset).stages)
        print(f"{preset:<38}{stages}{'  (default)' if preset == DEFAULT_PRESET else ''}")
