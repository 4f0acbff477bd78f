"""`load` and `compute`, and the set-up that every measuring function shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deltastats.api.anchor_advice import revise_anchor_advice
from deltastats.api.arguments import format_stored_arguments
from deltastats.api.options import (
    READ_OPTION_NAMES,
    MeasureKeywords,
    MeasureOptions,
    ReadKeywords,
    document_options,
    parse_options,
)
from deltastats.api.recipe_source import load_preset_source
from deltastats.api.report import Report
from deltastats.datasets.dataset import Dataset
from deltastats.datasets.proposals.proposal_file import ProposalFile
from deltastats.datasets.sources import Source, read_dataset
from deltastats.matching.run import Run, RunOptions, RunOrigin, ignore_progress
from deltastats.recipe.origin import OriginKind
from deltastats.recipe.overrides import with_changes
from deltastats.recipe.tables import diff_recipes
from deltastats.report.build import build_report
from deltastats.utils.errors import InputError
from deltastats.utils.files import PathLike
from deltastats.utils.threads import get_cpu_count

if TYPE_CHECKING:
    from typing_extensions import Unpack

GroundTruth = Dataset | Source | Sequence[Source]


@dataclass(frozen=True)
class MeasuredData:
    """A report with the run and the options that produced it."""

    report: Report
    run: Run
    options: MeasureOptions


def load_dataset(ground_truth: GroundTruth, options: MeasureOptions) -> Dataset:
    sources: Any = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    if not any(isinstance(source, Dataset) for source in sources):
        return read_dataset(sources, options.read_options)
    if len(sources) > 1:
        raise InputError("loaded datasets cannot be joined; load their files in one call")
    loaded_options = replace(sources[0].options, box_format=sources[0].options.box_format or "xywh")
    for name in READ_OPTION_NAMES:
        if getattr(options, name) not in (None, getattr(loaded_options, name)):
            raise InputError(f"the dataset is loaded already; pass {name} to deltastats.load")
    return sources[0]


def _open_proposals(path: Path, dataset: Dataset) -> ProposalFile:
    from deltastats.datasets.proposals.read import open_proposals

    return open_proposals(path, dataset.images)


def create_run(ground_truth: GroundTruth, options: MeasureOptions) -> Run:
    """Build the recipe, read the annotations and open the proposal files. Nothing is matched."""
    source = options.config or load_preset_source(options.preset)
    recipe = with_changes(source.recipe, options.changes)
    if options.augment and recipe.augment.unsupported:
        raise InputError(
            f"{recipe.name} trains with {', '.join(recipe.augment.unsupported)}, which is not "
            "modelled; pass --no-augment to measure at the test-time size"
        )
    if len(options.proposals) > len(recipe.roi_stages):
        raise InputError(
            f"{len(options.proposals)} proposal files were given, one for each RoI stage, but "
            f"{recipe.name} has {len(recipe.roi_stages)}"
        )
    progress = options.progress or ignore_progress
    progress("reading", 0)
    dataset = load_dataset(ground_truth, options)
    run_options = RunOptions(
        augment=options.augment,
        sampling=options.sampling,
        seed=options.seed,
        jobs=options.jobs or get_cpu_count(),
        proposals=tuple(_open_proposals(path, dataset) for path in options.proposals),
        ridge=options.ridge,
        progress=progress,
    )
    changes = (*source.changes, *diff_recipes(source.recipe, recipe))
    origin = RunOrigin(
        source.origin, changes, format_stored_arguments(dataset, options), source.origin_kind
    )
    return Run(dataset, recipe, run_options, origin)


def _run_checkpoint(run: Run, options: MeasureOptions) -> Run:
    """Return `run` with the boxes of the checkpoint's model as proposals, if there is one."""
    if not options.checkpoint:
        return run
    from deltastats.frameworks.inference.load import load_network, require_runnable_recipe
    from deltastats.frameworks.inference.proposals import add_network_proposals

    require_runnable_recipe(run.recipe)
    if not (run.source_dataset.options.images or any(run.dataset.images.paths)):
        raise InputError("--checkpoint requires --images DIR")
    source = options.config
    is_framework_config = run.origin.kind is OriginKind.FRAMEWORK_CONFIG
    config_path = source.paths[0] if source and source.paths and is_framework_config else None
    run.options.progress("loading the model", 0)
    network = load_network(options.checkpoint, run.recipe, config_path, options.device)
    return add_network_proposals(run, network, options.checkpoint, options.max_images)


def open_run(ground_truth: GroundTruth, **keywords: "Unpack[MeasureKeywords]") -> Run:
    """Create a run from the keyword arguments of `compute`."""
    options = parse_options(keywords)
    return _run_checkpoint(create_run(ground_truth, options), options)


def get_input_paths(run: Run, options: MeasureOptions) -> list[PathLike]:
    """Return every file that was read for `run`. No output of the run may replace one."""
    return [*run.source_dataset.read_paths, *options.input_paths]


def measure_data(
    ground_truth: GroundTruth, options: MeasureOptions, *, with_advice: bool = False
) -> MeasuredData:
    """Measure the data. `with_advice` runs an anchor search, for a report that is displayed."""
    run = _run_checkpoint(create_run(ground_truth, options), options)
    report = Report.from_base(build_report(run), get_input_paths(run, options))
    report.settings.project = options.project
    run = run.with_options(progress=ignore_progress)
    if with_advice:
        revise_anchor_advice(report, run)
    return MeasuredData(report, run, options)


@partial(document_options, keyword_type=ReadKeywords)
def load(ground_truth: GroundTruth, **keywords: "Unpack[ReadKeywords]") -> Dataset:
    """Read annotations once, for use in any number of calls with any recipes.

    Args:
        ground_truth: A path, a COCO dict, a pycocotools `COCO` object, or a list of those, which
            are read as one dataset.

    Returns:
        The dataset, which every function accepts as `ground_truth`.

    Raises:
        InputError: If the annotations or an option are invalid.
    """
    return load_dataset(ground_truth, parse_options(keywords, ReadKeywords))


@document_options
def compute(ground_truth: GroundTruth, **keywords: "Unpack[MeasureKeywords]") -> Report:
    """Match anchors or proposals to the ground truth and measure the regression targets.

    Args:
        ground_truth: A path, a COCO dict, a pycocotools `COCO` object, a list of those, or the
            result of `load`.

    Returns:
        A report with the findings, and each stage's mean, σ and 1/σ of (dx, dy, dw, dh).

    Raises:
        InputError: If an input file or an option is invalid.
    """
    return measure_data(ground_truth, parse_options(keywords), with_advice=True).report
