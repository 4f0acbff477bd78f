"""Collect each RoI stage's input boxes from a network, on as many images as σ requires."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from deltastats.datasets.proposals.proposal_file import ProposalFile, stack_box_arrays
from deltastats.frameworks.inference.images import NetworkInput, load_network_input
from deltastats.frameworks.inference.interface import ProposalNetwork
from deltastats.geometry.boxes import has_positive_area
from deltastats.geometry.spatial_index import BoxIndex
from deltastats.matching.matchers.proposals import (
    Proposals,
    compute_sampling_probabilities,
    match_proposals,
)
from deltastats.matching.matches import APPENDED_GT
from deltastats.matching.run import Run, ignore_progress
from deltastats.recipe.stage import StageRecipe
from deltastats.stats.measurement import measure_stage
from deltastats.stats.summary import summarize_stage
from deltastats.transforms.augmented_dataset import AugmentedImages
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.threads import map_in_threads

TARGET_PRECISION = 0.03
"""By default, sampling stops when every σ's 95% interval is within this fraction of σ."""
MIN_IMAGE_COUNT = 50
"""The first sample. With fewer images, the interval's own width is unreliable."""
DEFAULT_MAX_IMAGE_COUNT = 2000
"""Bounds the time for a stage with so few positives that it does not reach TARGET_PRECISION."""
_GROWTH_RANGE = (1.1, 2)
"""The factors by which the sample may grow between two tests of its precision."""


def _sample_stage_input(
    boxes: Array,
    ground_truth: AugmentedImages,
    stage: StageRecipe,
    keeps_appended_gt: bool,
    rng: np.random.Generator,
) -> Array:
    """Return the `boxes` (N, 4) that pass the sampler of `stage`, and so reach the next stage."""
    proposals = Proposals(np.ascontiguousarray(boxes.T), np.zeros(len(boxes), np.intp))
    index = BoxIndex(ground_truth.boxes, ground_truth.box_image_indices, ground_truth.image_extents)
    matches = match_proposals(proposals, ground_truth, index, stage).apply_sampler(stage.cap)
    appended_mask = matches.match_types == APPENDED_GT
    candidate_counts = np.array([len(boxes) + np.count_nonzero(appended_mask)])
    probabilities = compute_sampling_probabilities(proposals, matches, stage, candidate_counts)
    if keeps_appended_gt:
        weights = matches.sampling_weights
        weights = np.ones(len(matches.pairs)) if weights is None else weights
        boxes = np.concatenate([boxes, matches.pairs.reference_boxes.T[appended_mask]])
        probabilities = np.concatenate([probabilities, weights[appended_mask]])
    return boxes[rng.random(len(boxes)) < probabilities].astype(np.float32)


def _iter_stage_inputs(
    network: ProposalNetwork,
    image: NetworkInput,
    stages: list[StageRecipe],
    rng: np.random.Generator,
) -> Iterator[Array]:
    """Yield the (N, 4) boxes that enter each of `stages`, in input pixels."""
    yield (boxes := network.propose_boxes(image.pixels))
    for index, (stage, next_stage) in enumerate(pairwise(stages)):
        # A framework that appends ground truth at every stage removes the previous stage's first.
        boxes = _sample_stage_input(
            boxes, image.ground_truth, stage, not next_stage.append_truth, rng
        )
        if len(boxes):
            boxes = network.refine_boxes(index, boxes)
        yield (boxes := boxes[has_positive_area(boxes.T)])


def _attach_proposals(run: Run, path: Path, boxes_by_image: list[list[Array]]) -> Run:
    """Return `run` with a ProposalFile for each RoI stage, over its first TrainingSet images."""
    image_indices, files = run.training_set.image_indices[: len(boxes_by_image)], []
    for name, boxes in zip(run.recipe.roi_stages, zip(*boxes_by_image, strict=True), strict=True):
        file = ProposalFile(image_indices, *stack_box_arrays(boxes), [], is_from_checkpoint=True)
        if not file.row_counts.any():
            raise InputError(f"{path}: its model yields no box for {name} in {len(boxes)} images")
        file.path = path
        files.append(file)
    return run.with_options(proposals=tuple(files))


def _compute_precision(run: Run) -> float:
    """Return the largest ratio of a 95% interval's half-width to σ, over the RoI stages."""
    run, ratios = run.with_options(progress=ignore_progress), []
    for name in run.recipe.roi_stages:
        stage = summarize_stage(name, run.recipe.stages[name], measure_stage(run, name))
        low, high = np.array(stage.std_interval, float)
        with np.errstate(invalid="ignore"):
            ratios.append((high - low) / (high + low))
    return float(np.nan_to_num(ratios, nan=1).max())


def add_network_proposals(
    run: Run, network: ProposalNetwork, path: Path, max_image_count: int | None
) -> Run:
    """Run `network` on a prefix of the shuffled training set, which is a seeded random sample.

    Args:
        run: A run without proposals.
        network: The model of `run.recipe`.
        path: The checkpoint, for the report and error messages.
        max_image_count: The sample size. None grows the sample until TARGET_PRECISION is reached.

    Returns:
        `run` with a ProposalFile for each RoI stage.
    """
    limit = min(max_image_count or DEFAULT_MAX_IMAGE_COUNT, len(run.training_set.image_indices))
    stages = [run.get_effective_stage(name) for name in run.recipe.roi_stages]
    rng = np.random.default_rng(run.options.seed)
    boxes_by_image: list[list[Array]] = []
    target_count, expected_count = limit if max_image_count else min(MIN_IMAGE_COUNT, limit), 0.0
    while len(boxes_by_image) < target_count:
        indices = range(len(boxes_by_image), target_count)
        for image in map_in_threads(partial(load_network_input, run), indices, run.options.jobs):
            stage_inputs = _iter_stage_inputs(network, image, stages, rng)
            boxes_by_image.append([image.to_original(boxes) for boxes in stage_inputs])
            count = len(boxes_by_image)
            run.options.progress(f"image {count}", count / max(target_count, expected_count))
        run = _attach_proposals(run, path, boxes_by_image)
        if count < limit and (precision := _compute_precision(run)) > TARGET_PRECISION:
            factor = (precision / TARGET_PRECISION) ** 2
            expected_count = min(count * factor, limit)
            target_count = min(math.ceil(count * np.clip(factor, *_GROWTH_RANGE)), limit)
    return run
