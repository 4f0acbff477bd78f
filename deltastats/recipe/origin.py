"""The kinds of source that a recipe can have."""

from enum import Enum


class OriginKind(str, Enum):
    """The source of a report's recipe. The values are stored under the key `origin_kind`."""

    DEFAULT_PRESET = "default-preset"
    PRESET = "preset"
    FRAMEWORK_CONFIG = "framework-config"
    RECIPE_FILE = "recipe-file"
    RECIPE_OBJECT = "recipe-object"
    RECORDING = "recording"

    @property
    def may_be_edited(self) -> bool:
        """True if the recipe may differ from its preset in keys that `changed_from` omits."""
        return self in (OriginKind.RECIPE_FILE, OriginKind.RECIPE_OBJECT)
