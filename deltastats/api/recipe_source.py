"""A loaded recipe and its provenance: a preset, a config file, a Recipe object or a report."""

from dataclasses import dataclass
from pathlib import Path

from deltastats.frameworks.load import ConfigFormat, read_config
from deltastats.recipe import tables
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.origin import OriginKind
from deltastats.utils.files import PathLike
from deltastats.utils.text import sanitize_text


@dataclass(frozen=True)
class RecipeSource:
    """A recipe before the options modify it.

    Attributes:
        recipe: The loaded recipe.
        origin: The value of the report's `origin` key.
        origin_kind: The value of the report's `origin_kind` key.
        paths: Every file that loading read, starting with the config itself.
        changes: For a report's recipe, the report's `changes`.
        stored_arguments: For a report's recipe, the stored arguments that selected it.
    """

    recipe: RecipeSpec
    origin: str
    origin_kind: OriginKind
    paths: tuple[Path, ...] = ()
    changes: tuple[str, ...] = ()
    stored_arguments: tuple[str, ...] | None = None


def load_preset_source(name: str | None) -> RecipeSource:
    """Load the preset `name`, or the default preset for None."""
    if name:
        return RecipeSource(tables.load_preset(name), "preset", OriginKind.PRESET)
    recipe = tables.load_preset(tables.DEFAULT_PRESET)
    return RecipeSource(recipe, "default preset", OriginKind.DEFAULT_PRESET)


def load_config_source(config: RecipeSpec | PathLike) -> RecipeSource:
    """Load a config or recipe file, or wrap a Recipe object."""
    if isinstance(config, RecipeSpec):
        return RecipeSource(config, "Recipe object", OriginKind.RECIPE_OBJECT)
    path = Path(config)
    loaded = read_config(path)
    origin = f"{loaded.format.value} {sanitize_text(path.name)}"
    is_recipe_file = loaded.format is ConfigFormat.RECIPE
    kind = OriginKind.RECIPE_FILE if is_recipe_file else OriginKind.FRAMEWORK_CONFIG
    return RecipeSource(loaded.recipe, origin, kind, tuple(loaded.paths))
