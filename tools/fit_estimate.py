"""Fit the parameters of the estimated σ, and evaluate them on a held-out training run.

    python tools/fit_estimate.py instances_val2017.json RUNS_DIRECTORY

For each of the runs `coco` and `bccd`, the directory holds RUN.json and the boxes that entered a
trained cascade's three stages, early and late in training: RUN_{early,late}_stage{1,2,3}.npz.

Prints the values for `SimulationParameters` in deltastats/matching/simulation.py, and the errors in
docs/estimate.md. benchmarks/training/fit_range.py fits the range of σ.
"""

import sys
from dataclasses import astuple, fields
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import deltastats
from deltastats.api.measure import open_run
from deltastats.matching.simulation import SimulationParameters, TrainingState
from deltastats.stats.estimate import estimate_stages
from deltastats.stats.moments import COUNT, compute_mean_and_std

PRESET = "detectron2/cascade-rcnn"
RUNS = ("coco", "bccd")
# Cai and Vasconcelos, "Cascade R-CNN", arXiv 1712.00726, figure 2.
PAPER_STD = np.array(
    [
        [0.1234, 0.1297, 0.2272, 0.2255],
        [0.0606, 0.0613, 0.1221, 0.1230],
        [0.0391, 0.0376, 0.0798, 0.0773],
    ]
)
INITIAL_PARAMETERS = SimulationParameters(30, 30, 30, 0.25, 0.35, 0.5, 0.02)
# Positive counts vary severalfold between datasets and σ by a few percent, so counts weigh less.
COUNT_WEIGHT = 0.1


@cache
def open_cached_run(path, preset):
    return open_run(path, preset=preset)


def simulate_stages(path, parameters, progress=1.0, preset=PRESET):
    """Return σ (3, 4) and the first stage's positive count."""
    run, states = open_cached_run(path, preset), [TrainingState(progress)]
    stages = list(estimate_stages(run, None, parameters, states=states).values())
    sums = [stage.accumulator.moments["total"].sums for stage in stages]
    std = np.array([compute_mean_and_std(total)[1][:, 0] for total in sums])
    return std, sums[0][COUNT, 0] * stages[0].count_scale


@cache
def measure_stages(runs_directory, run, phase, preset=PRESET):
    """Return σ (3, 4) and the first RoI stage's positive count, measured from saved boxes."""
    files = [runs_directory / f"{run}_{phase}_stage{n}.npz" for n in (1, 2, 3)]
    stages = deltastats.compute(
        runs_directory / f"{run}.json", preset=preset, proposals=files
    ).stages
    return np.array([stage.std for stage in stages[1:]]), stages[1].positives


def fit_parameters(val2017, runs_directory, runs):
    """Fit proposal parameters to `runs` and the paper, and the converged regressor to the paper."""

    def compute_residuals(log_parameters):
        parameters = SimulationParameters(*np.exp(log_parameters).tolist())
        converged = simulate_stages(val2017, parameters)[0]
        errors = [
            np.log(converged / PAPER_STD).ravel(),
            0.02 * (log_parameters - np.log(astuple(INITIAL_PARAMETERS))),
        ]
        for run in runs:
            for phase, progress in (("early", 0.0), ("late", 1.0)):
                std, count = simulate_stages(runs_directory / f"{run}.json", parameters, progress)
                true_std, true_count = measure_stages(runs_directory, run, phase)
                errors += [np.log(std[0] / true_std[0]) / 2]
                errors += [[COUNT_WEIGHT * np.log(count / true_count)]]
        return np.concatenate(errors)

    def compute_jacobian(log_parameters):
        # The step is large because IoU thresholds make the residuals piecewise constant.
        steps = 0.05 * np.eye(len(log_parameters))
        return (
            np.array(
                [
                    compute_residuals(log_parameters + h) - compute_residuals(log_parameters - h)
                    for h in steps
                ]
            ).T
            / 0.1
        )

    solution = least_squares(
        compute_residuals,
        np.log(astuple(INITIAL_PARAMETERS)),
        compute_jacobian,
        xtol=1e-3,
        max_nfev=15,
    )
    return SimulationParameters(*(float(f"{value:.3g}") for value in np.exp(solution.x)))


def format_held_out_row(runs_directory, parameters, test_run, preset):
    std, _ = simulate_stages(runs_directory / f"{test_run}.json", parameters, preset=preset)
    error = (std / measure_stages(runs_directory, test_run, "late", preset)[0] - 1).mean(axis=1)
    return f"| `{preset}` | {test_run} | {', '.join(f'{e:+.0%}' for e in error)} |"


def main(val2017, runs_directory):
    parameters = fit_parameters(val2017, runs_directory, RUNS)
    for field in fields(parameters):
        print(f"{field.name} = {getattr(parameters, field.name)}")
    std = simulate_stages(val2017, parameters)[0]
    print(
        "\nval2017:",
        std.round(4).tolist(),
        f"worst error {np.abs(std / PAPER_STD - 1).max():.1%}\n",
    )
    for training_run, test_run in (RUNS, RUNS[::-1]):
        parameters = fit_parameters(val2017, runs_directory, [training_run])
        for preset in (PRESET, "mmdet/cascade-rcnn"):
            print(format_held_out_row(runs_directory, parameters, test_run, preset))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
