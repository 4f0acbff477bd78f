"""The state of one export: which settings changed, and which of them were omitted."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.recipe.anchors import Anchors
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.stage import StageKind, StageRecipe
from deltastats.recipe.tables import flatten_recipe

Item = TypeVar("Item")

ANCHOR_KEYS = tuple(f"anchors.{key}" for key in ("strides", "sizes", "ratios", "base_sizes"))
SIZE_KEYS = ("resize.mode", "resize.size", "augment.sizes", "augment.size_sampling")
# Key components that describe the recipe or its checks, and have no equivalent in a config.
_METADATA_KEYS = {
    "version",
    "name",
    "framework",
    "assumptions",
    "tolerance",
    "clamp",
    "unsupported",
    "pipeline",
}
# The default of every supported RPN and RetinaNet. A version 1 recipe has no background_iou.
_DEFAULT_BACKGROUND_IOU = {StageKind.RPN: 0.3, StageKind.DENSE: 0.4}


class UnsupportedSettingError(Exception):
    """The framework's config cannot express a setting. The message gives the reason."""


def get_training_settings(recipe: RecipeSpec) -> dict[str, Any]:
    """Return the settings of `recipe` that affect training, by dotted key."""
    return {
        key: value
        for key, value in flatten_recipe(recipe).items()
        if _METADATA_KEYS.isdisjoint(key.split("."))
    }


def make_stage_keys(name: str, *keys: str) -> tuple[str, ...]:
    """Return the dotted recipe key of each of `keys` in the stage `name`."""
    return tuple(f"stages.{name}.{key}" for key in keys)


def _find_changed_keys(recipe: RecipeSpec, base: RecipeSpec) -> list[str]:
    """Return the dotted keys that differ. An added or removed stage or anchor table is one key."""
    base_settings = get_training_settings(base)
    unshared_tables = [f"stages.{name}" for name in sorted(set(recipe.stages) ^ set(base.stages))]
    if (recipe.anchors is None) != (base.anchors is None):
        unshared_tables.append("anchors")
    prefixes = tuple(f"{table}." for table in unshared_tables)
    return unshared_tables + [
        key
        for key, value in get_training_settings(recipe).items()
        if value != base_settings.get(key) and not key.startswith(prefixes)
    ]


class ExportPlan:
    """The changes to export. An exporter updates `omitted_keys` and `notes` as it runs.

    Args:
        recipe: The settings that the config should have.
        base: The settings that the config has now.
        restated_keys: Keys to export even if they are unchanged, where the framework supports them.
    """

    def __init__(
        self, recipe: RecipeSpec, base: RecipeSpec, restated_keys: Collection[str] = ()
    ) -> None:
        self.recipe, self.base = recipe, base
        self.changed_keys = _find_changed_keys(recipe, base)
        self.restated_keys = set(restated_keys)
        self.omitted_keys = dict.fromkeys(self.changed_keys, "")
        """Each changed key that is not exported yet, with the reason or an empty string."""
        self.notes: list[str] = []
        self.rescale_arguments = "RECIPE.toml"
        """The arguments with which `deltastats rescale` converts to this plan's weights."""

    def is_changed(self, *keys: str) -> bool:
        """Return True if any of `keys` differs between `recipe` and `base`."""
        return any(key in self.changed_keys for key in keys)

    def is_exported(self, *keys: str) -> bool:
        """Return True if any of `keys` is changed and has been exported."""
        return any(key in self.changed_keys and key not in self.omitted_keys for key in keys)

    def export_keys(
        self, keys: Collection[str], exporter: Callable[..., Iterable[Item]], *arguments: Any
    ) -> list[Item]:
        """Return the items of `exporter(self, *arguments)` if any of `keys` is to be exported.

        If `exporter` raises UnsupportedSettingError, `keys` stay omitted and the result is empty.
        """
        if not self.is_changed(*keys) and self.restated_keys.isdisjoint(keys):
            return []
        previous_notes = list(self.notes)
        try:
            items = list(exporter(self, *arguments))
        except UnsupportedSettingError as error:
            self.notes = previous_notes
            self.omit_keys(keys, str(error))
            return []
        self.omitted_keys = {
            key: reason for key, reason in self.omitted_keys.items() if key not in keys
        }
        return items

    def copy_setting(self, key: str, config_key: str) -> list[tuple[str, Any]]:
        """Export the value of `key` unchanged, under the framework's `config_key`."""
        return self.export_keys(
            [key], lambda _: [(config_key, get_training_settings(self.recipe)[key])]
        )

    def omit_keys(self, keys: Collection[str], reason: str) -> None:
        """Record `reason` for each of `keys` that is changed and not exported."""
        self.omitted_keys |= {key: reason for key in keys if key in self.omitted_keys}

    def omit_stage(self, name: str, reason: str) -> None:
        """Record `reason` for each changed key of the stage `name`."""
        self.omit_keys(make_stage_keys(name, *StageRecipe.__struct_fields__), reason)

    @property
    def stages(self) -> dict[str, StageRecipe]:
        """The stages of `recipe` that `base` also has."""
        return {
            name: stage for name, stage in self.recipe.stages.items() if name in self.base.stages
        }

    @property
    def anchors(self) -> tuple[Anchors, Anchors]:
        """The anchors of `recipe` and of `base`."""
        if not (self.recipe.anchors and self.base.anchors):
            raise UnsupportedSettingError("the detector has no anchors")
        return self.recipe.anchors, self.base.anchors

    def count_anchors_per_cell(self) -> tuple[list[int], list[int]]:
        """Return the counts of `recipe` and `base`: one per level, or one if all are equal."""

        def count_anchors(recipe: RecipeSpec, anchors: Anchors) -> list[int]:
            level_counts = AnchorGrid(recipe, anchors).shape_counts.tolist()
            return level_counts if len(set(level_counts)) > 1 else level_counts[:1]

        return count_anchors(self.recipe, self.anchors[0]), count_anchors(
            self.base, self.anchors[1]
        )

    def changes_layer_shapes(self) -> bool:
        """Return True if the exported anchors need other layers than a checkpoint of `base` has."""
        if not self.is_exported(*ANCHOR_KEYS):
            return False
        counts, base_counts = self.count_anchors_per_cell()
        return counts != base_counts or self.is_exported("anchors.strides")

    def resolve_thresholds(self, name: str) -> tuple[float, float]:
        """Return the background and positive IoU of the stage `name`; background <= positive."""
        stage, base_stage = self.recipe.stages[name], self.base.stages[name]
        if stage.matcher == "atss":
            raise UnsupportedSettingError("ATSS computes its thresholds adaptively")
        background = (
            base_stage.background_iou if stage.background_iou is None else stage.background_iou
        )
        default = _DEFAULT_BACKGROUND_IOU.get(StageKind.from_stage_name(name))
        if background is None and default and stage.rescue in ("own-best", "claim-all"):
            background = default
            self.notes.append(
                f"{name}: the recipe states no background threshold, so it is set to the default "
                f"{default:g}. Restore your value if it differs."
            )
        if background is None or background == base_stage.background_iou == base_stage.iou:
            background = stage.iou  # A config with a single threshold keeps a single threshold.
        if background > stage.iou:
            self.notes.append(
                f"{name}: the background threshold cannot exceed the positive threshold, so it "
                f"is lowered from {background:g} to {stage.iou:g}."
            )
        return min(background, stage.iou), stage.iou
