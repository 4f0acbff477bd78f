"""The flags that the measuring commands share."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from msgspec import structs
from typer import Argument, Option

from deltastats.api.arguments import format_arguments, format_path
from deltastats.api.options import LabelFormat, MeasureOptions, parse_options
from deltastats.cli import panels
from deltastats.cli.project import AppliedSettings
from deltastats.datasets.box_formats import BoxFormat
from deltastats.matching.run import DEFAULT_RIDGE
from deltastats.recipe.overrides import parse_override
from deltastats.recipe.tables import DEFAULT_PRESET, list_preset_names

if TYPE_CHECKING:
    from deltastats.api.report import Report
    from deltastats.api.tuning import Tuning

Result = TypeVar("Result", "Report", "Tuning")

GroundTruthPaths = Annotated[
    list[Path],
    Argument(
        metavar="GT",
        help="COCO JSON, a VOC directory, a YOLO data.yaml or directory, or CSV. Several are one "
        "dataset, and - is standard input.",
    ),
]
MeasuredWeightsFlag = Annotated[
    bool,
    Option(
        "--measured-weights", help="Use the rounded 1/σ even if the verdict is to keep the weights."
    ),
]


def _define_flag(
    panel: str, metavar: str | None, description: str, *names: str, **keywords: Any
) -> Any:
    return Option(*names, help=description, metavar=metavar, rich_help_panel=panel, **keywords)


_define_detector_flag = partial(_define_flag, panels.DETECTOR)
_define_data_flag = partial(_define_flag, panels.DATA)
_define_proposal_flag = partial(_define_flag, panels.PROPOSALS)
_define_general_flag = partial(_define_flag, panels.GENERAL)

ImageSizeFlag = Annotated[str | None, _define_data_flag("WxH", "For images that state no size.")]
BoxFormatFlag = Annotated[
    BoxFormat | None,
    _define_data_flag("FORMAT", "xywh, xyxy or cxcywh; add -norm for normalized coordinates."),
]
SplitFlag = Annotated[
    str | None, _define_data_flag("NAME", "The split to read; default the training split.")
]
LabelFormatFlag = Annotated[
    LabelFormat | None, _define_data_flag("FORMAT", "voc or yolo, for a directory that has both.")
]
ColumnFlags = Annotated[
    list[str] | None,
    _define_data_flag(
        "ROLE=NAME", "The CSV column for a role, such as class=species; repeatable.", "--column"
    ),
]


def _complete_preset(incomplete: str) -> list[str]:
    return [name for name in list_preset_names() if name.startswith(incomplete)]


@dataclass
class MeasureFlags:
    """The unparsed flag values. Each is named like its `MeasureOptions` field, or its negation."""

    preset: Annotated[
        str | None,
        _define_detector_flag(
            "NAME", f"A stock detector; default {DEFAULT_PRESET}.", autocompletion=_complete_preset
        ),
    ] = None
    config: Annotated[
        Path | None,
        _define_detector_flag(
            "FILE", "A recipe, or a Detectron2, MMDetection or TensorFlow config."
        ),
    ] = None
    input_size: Annotated[
        str | None,
        _define_detector_flag("SIZE", "Short side, SHORTxLONG, or WxH where images are warped."),
    ] = None
    anchor_sizes: Annotated[
        str | None,
        _define_detector_flag("N,N,…", "In input pixels; divided among the levels in order."),
    ] = None
    anchor_ratios: Annotated[str | None, _define_detector_flag("N,N,…", "Height / width.")] = None
    iou: Annotated[
        list[str] | None, _define_detector_flag("STAGE=N", "Positive IoU threshold; repeatable.")
    ] = None
    weights: Annotated[
        list[str] | None, _define_detector_flag("STAGE=X,Y,W,H", "Configured weights; repeatable.")
    ] = None
    overrides: Annotated[
        list[str] | None, _define_detector_flag("KEY=VALUE", "Any recipe key; repeatable.", "--set")
    ] = None
    no_augment: Annotated[
        bool,
        _define_detector_flag(
            None, "One pass at the test-time size, with no flip or crop.", "--no-augment"
        ),
    ] = False
    no_sampling: Annotated[
        bool, _define_detector_flag(None, "Count every positive once.", "--no-sampling")
    ] = False
    proposals: Annotated[
        list[Path] | None, _define_proposal_flag("FILE", "Proposals; one file for each RoI stage.")
    ] = None
    checkpoint: Annotated[
        Path | None,
        _define_proposal_flag("FILE", "Run this model on --images to measure the RoI stages."),
    ] = None
    max_images: Annotated[
        int | None,
        _define_proposal_flag("N", "Images to run it on; default enough to know σ to 3%."),
    ] = None
    device: Annotated[
        str | None, _define_proposal_flag("NAME", "Its torch device; default cuda if available.")
    ] = None
    image_size: ImageSizeFlag = None
    images: Annotated[
        Path | None, _define_data_flag("DIR", "Check the image files and their sizes.")
    ] = None
    box_format: BoxFormatFlag = None
    split: SplitFlag = None
    label_format: LabelFormatFlag = None
    columns: ColumnFlags = None
    ridge: Annotated[
        float, _define_proposal_flag("N", "λ of the regressor fitted to the proposals' features.")
    ] = DEFAULT_RIDGE
    seed: Annotated[
        int, _define_general_flag("N", "Random seed of the augmentation and estimates.")
    ] = 0
    jobs: Annotated[
        int | None, _define_general_flag("N", "Threads and processes; default one for each core.")
    ] = None
    project: AppliedSettings | None = None
    """Not a flag: the settings of pyproject.toml that supplied some values."""

    def keep_settings(self, names: Collection[str]) -> "MeasureFlags":
        """Return a copy in which only the fields in `names` keep a value from pyproject.toml."""
        project = self.project or AppliedSettings()
        dropped_names = project.keys.keys() - names - set(project.merged_names)
        defaults: dict[str, Any] = {
            field.name: field.default for field in fields(self) if field.name in dropped_names
        }
        keys = {name: key for name, key in project.keys.items() if name not in defaults}
        return replace(self, project=replace(project, keys=keys), **defaults)

    def to_options(self) -> MeasureOptions:
        """Parse the values and load the config. Call it once in a run."""
        if self.checkpoint:
            gc.enable()  # `main` disables it, but a framework's reference cycles can hold tensors.
        keywords = dict(vars(self))
        del keywords["project"]
        keywords["augment"] = not keywords.pop("no_augment")
        keywords["sampling"] = not keywords.pop("no_sampling")
        keywords["overrides"] = dict(map(parse_override, self.overrides or []))
        return replace(parse_options(keywords), project=str(self.project or "") or None)


def with_full_paths(result: Result, paths: Sequence[Path], options: MeasureOptions) -> Result:
    """Return a copy of `result` whose suggested commands run from the working directory.

    It is for the terminal only. Stored outputs are shared, so their paths are relative to the data.
    """
    arguments = [*map(format_path, paths), *format_arguments(options)]
    data = structs.replace(result.data, proposals=list(map(str, options.proposals)))
    if data.checkpoint:
        data.checkpoint = structs.replace(data.checkpoint, file=str(options.checkpoint))
    return structs.replace(
        result, settings=structs.replace(result.settings, arguments=arguments), data=data
    )
