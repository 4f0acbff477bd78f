"""The engine's entry point: a dataset combined with a recipe.

Example:
    run = Run(dataset, recipe, RunOptions(augment=False))
    for batch in run.iter_batches("rpn"):
        print(batch.deltas.std(axis=1))
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.formats.voc.loader_shift import apply_voc_shift
from deltastats.datasets.proposals.proposal_file import ProposalFile
from deltastats.matching.proposal_stream import FirstStage, ProposalStream
from deltastats.matching.stream import AnchorStream, TargetBatch
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.origin import OriginKind
from deltastats.recipe.stage import StageRecipe
from deltastats.transforms.augmented_dataset import NO_AUGMENT, AugmentedDataset
from deltastats.transforms.loader_filters import sort_reversed_corners
from deltastats.transforms.training_set import TrainingSet, apply_loader_filters, build_training_set
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.ragged import Array
from deltastats.utils.threads import get_cpu_count

ProgressCallback = Callable[[str, float], None]
"""Called with the name of the current stage and the fraction of it that is complete."""

DEFAULT_RIDGE = 1000.0
"""R-CNN's ridge regression coefficient λ."""


def ignore_progress(stage_name: str, fraction: float) -> None:
    pass


@dataclass(frozen=True)
class RunOptions:
    """Measurement settings that are not part of the recipe."""

    augment: bool = True
    sampling: bool = True
    seed: int = 0
    jobs: int = field(default_factory=get_cpu_count)
    proposals: tuple[ProposalFile, ...] = ()
    """The input proposals of the first RoI stages, one file for each stage."""
    ridge: float = DEFAULT_RIDGE
    progress: ProgressCallback = ignore_progress


@dataclass(frozen=True)
class RunOrigin:
    """The provenance of a run, which its report states."""

    recipe: str = "Recipe object"
    """A description of the source of the recipe."""
    changes: tuple[str, ...] = ()
    """The overrides that were applied to it, as `key: before → after`."""
    arguments: tuple[str, ...] = ()
    """Command-line arguments that select the same data and detector, with file names for paths."""
    kind: OriginKind = OriginKind.RECIPE_OBJECT


@dataclass(frozen=True)
class AnnotationSelection:
    """The annotations that a data loader keeps. Runs with equal loaders share one."""

    dataset: Dataset
    """The dataset after the data loader's coordinate conversions."""
    kept_mask: Array
    """One bool for each annotation, True if it is used for training."""
    dropped_masks: dict[str, Array]
    """For the recipe key of each filter, a mask of the valid annotations that it drops."""
    training_set: TrainingSet


@dataclass(frozen=True, repr=False)
class Run:
    """A dataset, a recipe and options. Derived data is computed on first use and cached."""

    source_dataset: Dataset
    """The dataset as it was read."""
    recipe: RecipeSpec
    options: RunOptions = field(default_factory=RunOptions)
    origin: RunOrigin = RunOrigin()
    selection_override: AnnotationSelection | None = None
    """If set, it replaces the selection that `recipe.loader` would make."""

    @cached_property
    def selection(self) -> AnnotationSelection:
        if self.selection_override:
            return self.selection_override
        loader = self.recipe.loader
        dataset = sort_reversed_corners(apply_voc_shift(self.source_dataset, loader), loader)
        kept_mask, dropped_masks = apply_loader_filters(dataset, loader)
        training_set = build_training_set(dataset, loader, kept_mask, self.options.seed)
        return AnnotationSelection(dataset, kept_mask, dropped_masks, training_set)

    @property
    def dataset(self) -> Dataset:
        """The dataset after the data loader's coordinate conversions."""
        return self.selection.dataset

    @property
    def training_set(self) -> TrainingSet:
        return self.selection.training_set

    @cached_property
    def augmented_dataset(self) -> AugmentedDataset:
        augment = self.recipe.augment if self.options.augment else NO_AUGMENT
        return AugmentedDataset(self.training_set, self.recipe, augment)

    @property
    def measured_stages(self) -> list[str]:
        """The names of the anchor stage and of the RoI stages that have a proposal file."""
        anchor_stages = [self.recipe.anchor_stage] if self.recipe.anchor_stage else []
        return anchor_stages + self.recipe.roi_stages[: len(self.options.proposals)]

    def with_recipe(self, recipe: RecipeSpec) -> "Run":
        """Return a run with another recipe. The selection is reused if the loader is equal."""
        has_same_loader = recipe.loader == self.recipe.loader
        return replace(
            self, recipe=recipe, selection_override=self.selection if has_same_loader else None
        )

    def with_options(self, **changes: Any) -> "Run":
        """Return a run with these fields of RunOptions replaced."""
        options = replace(self.options, **changes)
        has_same_seed = options.seed == self.options.seed
        return replace(
            self, options=options, selection_override=self.selection if has_same_seed else None
        )

    def select_annotations(self, kept_mask: Array) -> "Run":
        """Return a run that uses only the annotations in `kept_mask`, one bool for each."""
        training_set = build_training_set(
            self.dataset, self.recipe.loader, kept_mask, self.options.seed
        )
        selection = replace(self.selection, kept_mask=kept_mask, training_set=training_set)
        return replace(self, selection_override=selection)

    def select_images(self, images: Array | slice) -> "Run":
        """Return a run on the TrainingSet images that `images` selects: indices, a mask or a slice.

        The TrainingSet is shuffled, so a slice is a random sample.
        """
        image_mask = np.zeros(len(self.training_set.image_indices), bool)
        image_mask[images] = True
        kept_mask = np.zeros_like(self.selection.kept_mask)
        kept_mask[
            self.training_set.annotation_indices[image_mask.repeat(self.training_set.box_counts)]
        ] = True
        return self.select_annotations(kept_mask)

    def get_effective_stage(self, name: str) -> StageRecipe:
        """Return the stage `name`, with its sampler removed if `options.sampling` is False."""
        stage = self.recipe.stages[name]
        return stage if self.options.sampling else structs.replace(stage, cap=0, batch=0)

    def open_stream(self, name: str) -> AnchorStream | ProposalStream:
        """Return the TargetStream of the stage `name`.

        Raises:
            InputError: If `name` is not in `measured_stages`, or its proposal file is unusable.
        """
        if name not in self.measured_stages:
            raise InputError(f"stage {name} is not measured: it has neither anchors nor proposals")
        if name == self.recipe.anchor_stage:
            return AnchorStream(self.augmented_dataset, self.get_effective_stage(name))
        roi_names, files = self.recipe.roi_stages, self.options.proposals
        first_stage = (
            FirstStage(self.get_effective_stage(roi_names[0]), files[0])
            if name != roi_names[0]
            else None
        )
        with prefix_errors((file := files[roi_names.index(name)]).path):
            return ProposalStream(
                self.augmented_dataset, self.get_effective_stage(name), file, first_stage
            )

    def iter_batches(self, name: str) -> Iterator[TargetBatch]:
        """Match a measured stage on the calling thread. `collect_stage` uses all threads.

        Args:
            name: One of `measured_stages`.

        Yields:
            Batches of complete augmented images. `deltas` are the (4, P) unweighted dx, dy, dw, dh
            of the positives, and `matches.sampling_weights` their (P,) sampling probabilities.
        """
        for chunk in self.open_stream(name).iter_chunks():
            yield from chunk.batches
