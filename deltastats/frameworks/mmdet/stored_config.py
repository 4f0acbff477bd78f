"""Read the config text that MMDetection stores in a checkpoint, without executing it."""

from deltastats.frameworks.config_eval.statements import (
    EvaluatorHooks,
    evaluate_module,
    parse_source,
)
from deltastats.frameworks.config_eval.values import TrackedDict, UnresolvedValueError
from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.mmdet.detector import read_detector
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.tables import build_recipe
from deltastats.utils.errors import InputError

_NAME = "the stored config"


def read_stored_recipe(text: str) -> RecipeSpec | None:
    """Return the anchors and stages in the dumped config `text`; None if it cannot be read."""
    files, hooks = ConfigFiles(), EvaluatorHooks(lambda *_: TrackedDict(), lambda _: None)
    try:
        config = ConfigNode(evaluate_module(parse_source(text), _NAME, {}, files.budget, hooks))
        table = read_detector(config, 3 if "train_dataloader" in config else 2, files)
        return build_recipe(table | {"name": _NAME, "framework": "mmdet"})
    except (InputError, UnresolvedValueError, RecursionError):
        return None
