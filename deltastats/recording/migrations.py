"""The pickled state of Recording and Accumulator, and its migration from release 0.1.0.

A current pickle contains only the public class names and built-in types, so it does not depend on
the package layout. A 0.1.0 pickle names modules that no longer exist and contains private
attributes. It also names `deltastats.recipe.model.StageRecipe`, which must stay importable.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, TypedDict, TypeVar, cast

from deltastats.utils.errors import InputError

STATE_VERSION = 1

State = TypeVar("State")


class AccumulatorSettings(TypedDict):
    """The arguments of `Accumulator`."""

    source: Literal["anchors", "proposals"]
    weights: tuple[float, ...]
    means: tuple[float, ...]
    cap: int
    beta: float
    loss: Literal["deltas", "boxes"]


class AccumulatorState(TypedDict):
    """The pickled state of an Accumulator. Arrays are stored as nested lists."""

    version: int
    settings: AccumulatorSettings
    images: int
    moments: dict[Literal["sums", "products"], Any] | None
    forced: Any
    histogram: dict[Literal["counts", "density", "low", "high"], Any]


class RecordingState(TypedDict):
    """The pickled state of a Recording."""

    version: int
    origin: str
    stages: dict[str, Any]
    faults: dict[tuple[str, str], int]
    """Error counts by finding code and stage name."""


class LegacyAttributes(dict[str, Any]):
    """The attributes of an internal object in a 0.1.0 pickle, by their names in that release."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.update(attributes)


def register_pickle_modules(package: str, classes: dict[str, type]) -> None:
    """Make each `module.Class` key of `classes` importable under `package`.

    Only `deltastats.live` and `deltastats.analysis` call this, and only a 0.1.0 pickle imports
    those.
    """
    for path, replacement in classes.items():
        module_name, _, class_name = f"{package}.{path}".rpartition(".")
        module = sys.modules[module_name] = ModuleType(module_name)
        setattr(module, class_name, replacement)


def upgrade_state(stored: dict[str, Any], migrate: Callable[[dict[str, Any]], State]) -> State:
    """Return `stored` in the current version. `migrate` converts the unversioned 0.1.0 state."""
    if "version" not in stored:
        return migrate(stored)
    if stored["version"] != STATE_VERSION:
        raise InputError(
            f"expected a pickle with state version {STATE_VERSION}, got {stored['version']!r}; "
            "upgrade deltastats to open it"
        )
    return cast(State, stored)


def migrate_accumulator_state(attributes: dict[str, Any]) -> AccumulatorState:
    """Convert the instance attributes of a 0.1.0 Accumulator to state version 1."""
    statistics, stage = attributes["_tally"], attributes["_recipe"]
    return {
        "version": 1,
        "settings": {
            "source": attributes["source"],
            "weights": stage.weights,
            "means": stage.means,
            "cap": stage.cap,
            "beta": stage.beta,
            "loss": stage.loss,
        },
        "images": attributes["images"],
        "moments": statistics["moments"].get("total"),
        "forced": statistics["forced"],
        "histogram": statistics["histogram"],
    }


def migrate_recording_state(attributes: dict[str, Any]) -> RecordingState:
    """Convert the instance attributes of a 0.1.0 Recording to state version 1."""
    return {
        "version": 1,
        "origin": attributes["origin"],
        "stages": attributes["stages"],
        "faults": dict(attributes["_faults"]),
    }
