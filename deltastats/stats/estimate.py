"""Estimation of the RoI stages that have no proposal file, by simulation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deltastats.geometry.spatial_index import BoxIndex
from deltastats.matching import simulation
from deltastats.matching.matchers.proposals import transform_proposals
from deltastats.matching.proposals.batches import ProposalBatch
from deltastats.matching.run import Run
from deltastats.matching.stream import TargetBatch
from deltastats.stats.box_groups import BoxGroups
from deltastats.stats.delta_accumulator import DeltaAccumulator
from deltastats.stats.measurement import ProposalSummary, StageMeasurement
from deltastats.stats.moments import compute_mean_and_std
from deltastats.transforms.augmented_dataset import AugmentedImages, InputTransforms
from deltastats.utils.ragged import Array
from deltastats.utils.threads import map_in_threads

_SAMPLE_BOX_COUNT = 4000
"""Number of boxes to simulate. Their sampling error is far below the model's error."""


@dataclass
class _SimulationSample:
    """The sample of images that a simulation runs on."""

    augmented_images: AugmentedImages
    frames: InputTransforms
    index: BoxIndex
    count_scale: float
    """Number of dataset images that each sampled image represents."""
    measured_proposals: simulation.StageInput | None = None
    """Measured proposals that enter the first simulated stage, if a proposal file gave any."""


def _sample_ground_truth(run: Run) -> _SimulationSample:
    image_count = len(run.training_set.image_indices)
    sampled_count = min(
        int(np.searchsorted(run.training_set.box_offsets, _SAMPLE_BOX_COUNT)), image_count
    )
    augmented_images, frames = run.augmented_dataset.augment_images(np.arange(sampled_count), 1)
    count_scale = image_count / max(sampled_count, 1)
    if (
        keep_mask := simulation.subsample_overlapping_boxes(augmented_images, run.options.seed)
    ) is not None:
        augmented_images, count_scale = (
            augmented_images.select_boxes(keep_mask),
            count_scale / keep_mask.mean(),
        )
    return _SimulationSample(
        augmented_images,
        frames,
        BoxIndex(
            augmented_images.boxes,
            augmented_images.box_image_indices,
            augmented_images.image_extents,
        ),
        count_scale,
    )


def _sample_proposals(run: Run, proposal_summary: ProposalSummary) -> _SimulationSample:
    batch = ProposalBatch.concatenate_sorted(proposal_summary.sample)
    augmented_images, frames = run.augmented_dataset.augment_images(batch.training_image_indices, 1)
    box_index = BoxIndex(
        augmented_images.boxes, augmented_images.box_image_indices, augmented_images.image_extents
    )
    proposals = transform_proposals(batch.boxes, batch.box_counts, frames)
    proposal_count = run.recipe.proposals if len(run.options.proposals) == 1 else 0
    count_scale = (
        len(run.training_set.image_indices) - len(proposal_summary.stream.missing_image_indices)
    ) / len(batch.training_image_indices)
    measured = simulation.select_measured_proposals(
        proposals, augmented_images, box_index, proposal_count
    )
    return _SimulationSample(augmented_images, frames, box_index, count_scale, measured)


def _compute_std_range(
    accumulators: list[DeltaAccumulator], parameters: simulation.RangeParameters
) -> Array:
    """Return the minimum and maximum σ over `accumulators`, widened by a margin; shape (2, 4)."""
    stds = [
        compute_mean_and_std(accumulator.moments["total"].sums)[1][:, 0]
        for accumulator in accumulators
        if accumulator.moments
    ]
    if not stds:
        return np.full((2, 4), np.nan)
    return np.array(
        [
            np.fmin.reduce(stds) / parameters.lower_margin,
            np.fmax.reduce(stds) * parameters.upper_margin,
        ]
    )


def estimate_stages(
    run: Run,
    proposal_summary: ProposalSummary | None = None,
    model: simulation.SimulationParameters = simulation.FITTED_PARAMETERS,
    range_parameters: simulation.RangeParameters = simulation.FITTED_RANGE_PARAMETERS,
    states: Sequence[simulation.TrainingState] = (),
) -> dict[str, StageMeasurement]:
    """Estimate the RoI stages that follow the measured stages.

    Args:
        run: The dataset, recipe and options.
        proposal_summary: Summary of the last proposal file, whose boxes start the simulation.
            Without a usable one, the simulation starts from the ground truth.
        model: Parameters of the proposal simulation.
        range_parameters: Parameters of the range of σ.
        states: The points in training to simulate. The first is reported; all of them determine
            the range of σ. The default goes from convergence back to the first steps.

    Returns:
        A measurement for each estimated stage, by stage name.
    """
    file_count = len(run.options.proposals)
    if not (estimated_names := run.recipe.roi_stages[file_count:]):
        return {}
    if proposal_summary and proposal_summary.error:
        proposal_summary = None
    # Rerun the last measured stage, because its sampler selects the boxes for the next stage.
    simulated_names = run.recipe.roi_stages[file_count - 1 if proposal_summary else 0 :]
    stages = [run.get_effective_stage(name) for name in simulated_names]
    sample = (
        _sample_proposals(run, proposal_summary) if proposal_summary else _sample_ground_truth(run)
    )
    augmented_images, box_groups = sample.augmented_images, BoxGroups.from_run(run)

    states = states or [
        simulation.TrainingState(1.0),
        simulation.TrainingState(0.5),
        simulation.TrainingState(0.0, ignores_box_size=True),
        simulation.TrainingState(0.0, range_parameters.untrained_hit_rate),
    ]

    def simulate_stages(state: simulation.TrainingState) -> list[DeltaAccumulator]:
        # Only the first entry of `states` needs breakdowns by group.
        state_groups = box_groups if state == states[0] else BoxGroups(box_groups.image_indices)
        accumulators = [DeltaAccumulator(state_groups, stage.whitens) for stage in stages]
        if not len(augmented_images.training_box_indices):
            return accumulators
        rng = np.random.default_rng(run.options.seed)
        incoming = sample.measured_proposals or simulation.simulate_proposals(
            augmented_images, run.recipe.proposals, state, model, rng
        )
        stage_matches = simulation.simulate_cascade(
            incoming, augmented_images, sample.index, stages, state, model, rng
        )
        for accumulator, stage, matches in zip(accumulators, stages, stage_matches, strict=True):
            accumulator.add(TargetBatch(matches, sample.frames, stage))
            accumulator.flush()
        return accumulators

    accumulators_by_state = map_in_threads(simulate_stages, states, run.options.jobs)
    return {
        name: StageMeasurement(
            "estimated",
            accumulators[0],
            sample.count_scale,
            std_range=_compute_std_range(accumulators, range_parameters),
            estimated_from=simulated_names[0] if proposal_summary else "ground truth",
        )
        for name, *accumulators in zip(simulated_names, *accumulators_by_state, strict=True)
        if name in estimated_names
    }
