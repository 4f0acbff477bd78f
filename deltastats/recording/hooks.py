"""Method hooks on the objects of a live model. No framework is imported.

Anchor stages are read before the sampler and weighted by the sampling probability, as in `compute`.
RoI stages are read after the sampler, because its output is the input of the next stage.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from deltastats.recipe.stage import StageKind
from deltastats.recording.accumulator import Accumulator
from deltastats.utils.errors import InputError

BoundArguments = dict[str, Any]
"""The arguments of one call, by parameter name."""
HookCallback = Callable[[BoundArguments, Any], None]
"""Receives the arguments and the return value of a hooked method."""
PairRecorder = Callable[[Any, Any], None]
"""Records one image's ground-truth boxes and the boxes matched to them, as (N, 4) tensors."""


def unwrap_compiled(module: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or `module` if it is not compiled."""
    return getattr(module, "_orig_mod", module)


def unwrap_model(model: Any) -> Any:
    """Return the detector inside any nesting of `torch.compile` and data-parallel wrappers."""
    model = unwrap_compiled(model)
    return unwrap_model(model.module) if hasattr(model, "module") else model


def has_class_name(component: Any, *class_names: str) -> bool:
    """Return True if the class of `component`, or a base class, is named in `class_names`."""
    return any(base.__name__ in class_names for base in type(unwrap_compiled(component)).__mro__)


def require_class(component: Any, *class_names: str) -> None:
    """Raise InputError unless `component` is an instance of a class named in `class_names`."""
    if not has_class_name(component, *class_names):
        raise InputError(
            f"{type(unwrap_compiled(component)).__name__} cannot be recorded: expected "
            f"{' or '.join(class_names)}. Use a deltastats.Accumulator instead"
        )


def list_heads(heads: Any) -> list[Any]:
    """Return `heads` as a list. It is an iterable of heads, a single head or None."""
    if heads is None:
        return []
    return list(heads) if hasattr(heads, "__iter__") else [heads]


def _disable_compilation(function: Callable[..., None]) -> Callable[..., None]:
    """Exclude `function` from `torch.compile`, which fails when it traces the NumPy calls."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler.disable(function) if compiler else function


@contextmanager
def _override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set the instance attribute `name` of `owner` to `value`, and restore it on exit."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(previous)


def _make_getstate(owner: Any, *names: str) -> Callable[[], dict[str, Any]]:
    """Return a `__getstate__` for `owner` that ignores later changes to the attributes `names`."""
    get_state = getattr(owner, "__getstate__", lambda: vars(owner))
    initial = {name: value for name, value in get_state().items() if name in names}
    return lambda: (
        {name: value for name, value in get_state().items() if name not in names} | initial
    )


@contextmanager
def hook_method(
    owner: Any, method_name: str, callback: HookCallback, before: bool = False
) -> Iterator[None]:
    """Call `callback(arguments, result)` after each call of the method `method_name` of `owner`.

    If `before` is true, `callback` runs before the method and `result` is None. The hook is
    excluded from `__getstate__`, so a pickle or a copy of `owner` does not contain it.
    """
    owner = unwrap_compiled(owner)
    original = getattr(owner, method_name)
    signature = inspect.signature(original)

    @_disable_compilation
    def run_callback(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        callback(signature.bind(*args, **kwargs).arguments, result)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before:
            run_callback(args, kwargs, None)
        result = original(*args, **kwargs)
        if not before:
            run_callback(args, kwargs, result)
        return result

    getstate = _make_getstate(owner, method_name, "__getstate__")
    with (
        _override_attribute(owner, "__getstate__", getstate),
        _override_attribute(owner, method_name, wrapper),
    ):
        yield


@dataclass
class HookRegistry:
    """The stages and method hooks that a framework's `register_hooks` adds to a recording."""

    exit_stack: ExitStack
    stages: dict[str, Accumulator]
    record_pairs: Callable[[str, Any, Any, float], None]
    """Called with the stage name, ground-truth boxes, matched boxes and IoU threshold."""

    def add_stage(self, name: str, threshold: float, *coder: Any, **settings: Any) -> PairRecorder:
        """Add the stage `name`, and return the function that records its matches.

        A match with IoU below `threshold` is a low-quality match. `coder` and `settings` are the
        positional and keyword arguments of the stage's Accumulator.
        """
        settings["source"] = (
            "anchors" if StageKind.from_stage_name(name).uses_anchors else "proposals"
        )
        self.stages[name] = Accumulator(*coder, **settings)
        return lambda gt_boxes, boxes: self.record_pairs(name, gt_boxes, boxes, threshold)

    def add_hook(
        self, owner: Any, method_name: str, callback: HookCallback, before: bool = False
    ) -> None:
        """Apply `hook_method` until the recording ends."""
        self.exit_stack.enter_context(hook_method(owner, method_name, callback, before))
