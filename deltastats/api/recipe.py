"""The public Recipe class: a RecipeSpec with methods to load, save and export it."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from deltastats.frameworks.load import read_config
from deltastats.recipe import model, tables
from deltastats.recipe.toml_io import format_recipe
from deltastats.utils.files import PathLike, write_output
from deltastats.utils.output_kinds import RECIPE_TOML, add_checksum_comment


class Recipe(model.RecipeSpec, frozen=True, kw_only=True, dict=True):
    """Everything that decides a detector's regression targets."""

    @classmethod
    def from_spec(cls, spec: model.RecipeSpec, input_paths: Iterable[PathLike] = ()) -> "Recipe":
        """Copy the fields of `spec`. `save` refuses to replace any of `input_paths`."""
        recipe = cls(**structs.asdict(spec))
        recipe._input_paths.extend(input_paths)
        return recipe

    @cached_property
    def _input_paths(self) -> list[PathLike]:
        """Not a field, so it is neither compared nor serialized."""
        return []

    @classmethod
    def load(cls, source: PathLike) -> "Recipe":
        """Read the recipe file or the Detectron2, MMDetection or TensorFlow config at `source`."""
        loaded = read_config(Path(source))
        return cls.from_spec(loaded.recipe, loaded.paths)

    @classmethod
    def preset(cls, name: str) -> "Recipe":
        """Return the stock detector `name`, such as "mmdet/retinanet"."""
        return cls.from_spec(tables.load_preset(name))

    @classmethod
    def from_model(cls, model: Any) -> "Recipe":
        """Read a torchvision `model`, assuming the reference data loader and augmentation."""
        from deltastats.frameworks.torchvision.model_reader import read_model_recipe

        return cls.from_spec(read_model_recipe(model))

    def to_toml(self) -> str:
        """Return the text of a commented recipe file."""
        return format_recipe(self)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write a recipe file.

        Args:
            path: The destination. An existing file must be empty or an unedited saved recipe.
            force: Replace any other file too, unless the recipe was made from it.
        """
        content = add_checksum_comment(self.to_toml()).encode()
        write_output(path, content, RECIPE_TOML, input_paths=self._input_paths, force=force)

    def export(self, to: str) -> str:
        """Return a snippet for the framework `to` with the changes from the preset or config."""
        from deltastats.frameworks.export import render_snippet
        from deltastats.frameworks.export_sources import plan_recipe_export

        return render_snippet(plan_recipe_export(self), to)
