"""The options of every measuring command and function, parsed once into one object.

To add an option, add a key to `MeasureKeywords`, a field of the same name to `MeasureOptions`, and
a flag to `cli.flags.MeasureFlags`. A field named like one of `ReadOptions` or `Changes` reaches it.
"""

# ruff: noqa: RUF009 (_define_option returns a dataclass field)

import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from deltastats.api import option_values as values
from deltastats.api.recipe_source import RecipeSource, load_config_source
from deltastats.datasets.box_formats import BoxFormat
from deltastats.datasets.options import ReadOptions
from deltastats.matching.run import DEFAULT_RIDGE, ProgressCallback
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.overrides import Changes
from deltastats.recipe.tables import DEFAULT_PRESET
from deltastats.utils.errors import InputError, format_suggestion
from deltastats.utils.files import PathLike
from deltastats.utils.threads import get_cpu_count

Function = TypeVar("Function", bound=Callable[..., Any])
LabelFormat = Literal["voc", "yolo"]


class ReadKeywords(TypedDict, total=False):
    """The keyword arguments of `load`."""

    label_format: LabelFormat | None
    split: str | None
    columns: Mapping[str, str] | None
    box_format: BoxFormat | None
    image_size: tuple[int, int] | str | None
    images: PathLike | None
    jobs: int | None


class MeasureKeywords(ReadKeywords, total=False):
    """The keyword arguments of `compute`, and of every function that measures."""

    preset: str | None
    config: RecipeSpec | PathLike | None
    input_size: int | tuple[int, int] | str | None
    anchor_sizes: Sequence[float] | str | None
    anchor_ratios: Sequence[float] | str | None
    iou: float | Sequence[float] | Mapping[str, float] | None
    weights: Sequence[float] | Mapping[str, Sequence[float]] | None
    overrides: Mapping[str, Any] | None
    augment: bool
    sampling: bool
    proposals: PathLike | Sequence[PathLike]
    checkpoint: PathLike | None
    max_images: int | None
    device: str | None
    ridge: float
    seed: int
    progress: ProgressCallback | None


@dataclass(frozen=True)
class OptionSpec:
    """How one option is documented, parsed and written on a command line.

    Attributes:
        description: The entry under `Args` in the public docstrings.
        parse: Converts (name, value) to the field's value; None stores the value unchanged.
        format: Converts the field's value to command-line values, for suggested commands.
        flag: The command-line flag, if it is not the option's name in kebab case.
    """

    description: str
    parse: Callable[[str, Any], Any] | None = None
    format: Callable[[Any], list[str]] | None = None
    flag: str | None = None


def _define_option(*spec: Any, default: Any = None, **spec_keywords: Any) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(*spec, **spec_keywords)})


@dataclass(frozen=True)
class MeasureOptions:
    """Validated options. `parse_options` builds them; the field order is the order of the flags."""

    preset: str | None = _define_option(
        f"Name of a stock detector; default {DEFAULT_PRESET}.", None, values.format_text
    )
    config: RecipeSource | None = _define_option(
        "A Recipe, or the path of a recipe file or a framework's config. Excludes preset.",
        lambda name, value: load_config_source(value),
    )
    input_size: tuple[int, ...] | None = _define_option(
        "Network input in pixels: short side, (short, long), or (width, height) if warped.",
        values.parse_size,
        values.format_size,
    )
    anchor_sizes: list[float] | None = _define_option(
        "Anchor sizes in input pixels, divided among the levels in order.",
        values.parse_numbers,
        values.format_stage_values,
    )
    anchor_ratios: list[float] | None = _define_option(
        "Anchor aspect ratios, as height / width.", values.parse_numbers, values.format_stage_values
    )
    iou: list[float] | dict[str, float] | None = _define_option(
        "Positive IoU thresholds: one for each stage, or a mapping from stage name.",
        values.parse_stage_values,
        values.format_stage_values,
    )
    weights: list[float] | dict[str, list[float]] | None = _define_option(
        "Configured (x, y, w, h) weights, or a mapping from stage name to them.",
        values.parse_stage_values,
        values.format_stage_values,
    )
    overrides: dict[str, Any] | None = _define_option(
        'Recipe values by dotted key, such as {"anchors.border": 0}.',
        values.parse_overrides,
        values.format_overrides,
        flag="--set",
    )
    augment: bool = _define_option(
        "If False, measure one pass at the test-time size, with no flip or crop.",
        default=True,
        flag="--no-augment",
    )
    label_format: LabelFormat | None = _define_option(
        'The labels to read from a directory that has both: "voc" or "yolo".',
        partial(values.parse_choice, choices=LabelFormat),
        values.format_text,
    )
    split: str | None = _define_option(
        "The split to read, in formats that have splits; default the training split.",
        None,
        values.format_text,
    )
    columns: dict[str, str] | None = _define_option(
        'For tables, the column name for each role, such as {"class": "species"}.',
        values.parse_columns,
        values.format_columns,
        flag="--column",
    )
    box_format: BoxFormat | None = _define_option(
        'Box layout: "xywh", "xyxy" or "cxcywh", plus "-norm" for normalized coordinates.',
        partial(values.parse_choice, choices=BoxFormat),
        values.format_text,
    )
    image_size: tuple[int, int] | None = _define_option(
        "(width, height) in pixels of the images whose size is not stated.",
        values.parse_width_height,
        values.format_size,
    )
    images: Path | None = _define_option(
        "Directory of the image files, to check them and their sizes.", values.parse_directory
    )
    sampling: bool = _define_option(
        "If False, count every positive once, ignoring the sampler.",
        default=True,
        flag="--no-sampling",
    )
    proposals: tuple[Path, ...] = _define_option(
        "Proposal files, one for each RoI stage to measure.",
        values.parse_existing_paths,
        default=(),
    )
    checkpoint: Path | None = _define_option(
        "A trained model's checkpoint, to run on a sample of the images for the RoI stages.",
        values.parse_existing_path,
    )
    max_images: int | None = _define_option(
        "Number of images to run the checkpoint on; default enough to know σ to 3%.",
        partial(values.parse_integer, minimum=1, maximum=values.MAX_IMAGES),
    )
    device: str | None = _define_option(
        "The torch device for the checkpoint; default cuda if it is available, else cpu.",
        lambda name, value: str(value),
    )
    ridge: float = _define_option(
        "Regularization λ of the regressor fitted to the proposals' features.",
        values.parse_positive_number,
        default=DEFAULT_RIDGE,
    )
    seed: int = _define_option(
        "Random seed of the augmentation and the estimates.",
        partial(values.parse_integer, minimum=0, maximum=values.MAX_SEED),
        default=0,
    )
    jobs: int | None = _define_option(
        "Number of threads, and of processes that read a large input; default one for each core.",
        partial(values.parse_integer, minimum=1, maximum=values.MAX_JOBS),
    )
    progress: ProgressCallback | None = _define_option(
        "Called with a stage name and the fraction completed."
    )
    project: str | None = None
    """Not an option: the report's `settings.project`, which only the command line sets."""

    def __post_init__(self) -> None:
        if self.preset is not None and self.config is not None:
            raise InputError("give a preset or a config, not both")
        if self.checkpoint and self.proposals:
            raise InputError("give a checkpoint or proposals, not both")
        for name in ("max_images", "device"):
            if getattr(self, name) and not self.checkpoint:
                raise InputError(f"{get_flag(name)} requires --checkpoint FILE")

    def without_roi_inputs(self) -> "MeasureOptions":
        """Return a copy with no proposals and no checkpoint."""
        return replace(self, proposals=(), checkpoint=None, max_images=None, device=None)

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The options that differ from their defaults, by name."""
        return {
            name: value
            for name in OPTION_SPECS
            if (value := getattr(self, name)) != getattr(_DEFAULT_OPTIONS, name)
        }

    @property
    def read_options(self) -> ReadOptions:
        process_count = self.jobs or get_cpu_count()
        return ReadOptions(**self._select_values(READ_OPTION_NAMES), process_count=process_count)

    @property
    def changes(self) -> Changes:
        return Changes(**self._select_values(CHANGE_OPTION_NAMES))

    @property
    def input_paths(self) -> list[Path]:
        """The files that these options name or have read."""
        config_paths = self.config.paths if self.config else ()
        return [*config_paths, *self.proposals, *filter(None, [self.checkpoint])]

    def _select_values(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name, value in self.explicit_values.items() if name in names}


_DEFAULT_OPTIONS = MeasureOptions()
OPTION_SPECS: dict[str, OptionSpec] = {
    option.name: option.metadata["spec"] for option in fields(MeasureOptions) if option.metadata
}
READ_OPTION_NAMES = [option.name for option in fields(ReadOptions) if option.name in OPTION_SPECS]
CHANGE_OPTION_NAMES = [option.name for option in fields(Changes)]
DETECTOR_OPTION_NAMES = ["preset", "config", *CHANGE_OPTION_NAMES]


def get_flag(name: str) -> str:
    """Return the command-line flag of the option `name`."""
    return OPTION_SPECS[name].flag or "--" + name.replace("_", "-")


def parse_options(
    keywords: Mapping[str, Any], keyword_type: type = MeasureKeywords
) -> MeasureOptions:
    """Validate `keywords` and load the config that they name. A None value selects the default.

    Raises:
        TypeError: For a keyword that the TypedDict `keyword_type` lacks.
        InputError: For an invalid value.
    """
    parsed = {}
    for name, value in keywords.items():
        if name not in (valid_names := keyword_type.__annotations__):
            raise TypeError(
                f"unexpected keyword argument {name!r}{format_suggestion(name, valid_names)}"
            )
        if value is not None:
            parse = OPTION_SPECS[name].parse
            parsed[name] = parse(name, value) if parse else value
    return MeasureOptions(**parsed)


def _describe_keywords(names: Sequence[str]) -> Iterator[str]:
    yield "Keyword Args:"
    for name in names:
        entry = f"{name}: {OPTION_SPECS[name].description}"
        yield textwrap.fill(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)


def document_options(function: Function, keyword_type: type = MeasureKeywords) -> Function:
    """Expand `**keywords` in the signature and docstring that `help(function)` shows.

    Editors and type checkers read the same keywords from `Unpack[keyword_type]`.
    """
    signature, types = inspect.signature(function), keyword_type.__annotations__
    *parameters, variadic = signature.parameters.values()
    names = [name for name in OPTION_SPECS if name in types]
    parameters += [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(_DEFAULT_OPTIONS, name),
            annotation=types[name],
        )
        for name in names
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    del function.__annotations__[variadic.name]
    function.__annotations__.update(types)
    head, heading, tail = (inspect.getdoc(function) or "").partition("\n\nReturns:")
    function.__doc__ = "\n".join([head, "", *_describe_keywords(names)]) + heading + tail
    return function
