"""python -m benchmarks.training.fit_range WORK_DIRECTORY

Fit `RangeParameters` of deltastats/matching/simulation.py to the RoI targets that the benchmark
recorded, and print the coverage of `std_range` on runs that were held out. It needs no torch.
"""

import functools
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.training.job import FULL_SIZE_INPUT, Job, Result, read_results
from deltastats.api.measure import open_run
from deltastats.matching.run import Run
from deltastats.matching.simulation import RangeParameters, TrainingState
from deltastats.stats.estimate import estimate_stages
from deltastats.utils.ragged import Array

_FIRST_COVERED_STEP = 10
"""Before this step, every positive can be appended ground truth, so that σ is 0."""
_HIT_RATES = np.geomspace(0.02, 2, 21).round(3).tolist()
_SMALL_TWO_STAGE_OVERRIDES = {"proposals": 200, "stages.roi.batch": 64, "stages.roi.cap": 16}


@functools.cache
def _open_run(work_directory: Path, data: str, network: str, detector: str) -> Run:
    """Return the dataset with the recipe that describes the RoI stages of a detector."""
    overrides: dict[str, Any] = {"augment.sizes": ()}
    overrides |= {"resize.mode": "none"} if network == "small" else {"resize.size": FULL_SIZE_INPUT}
    if (network, detector) == ("small", "two-stage"):
        overrides |= _SMALL_TWO_STAGE_OVERRIDES
    is_cascade = detector.endswith("-cascade")
    preset = detector.replace("-", "/") + "-rcnn" if is_cascade else "torchvision/faster-rcnn"
    return open_run(
        work_directory / "sets" / data / "train.json", preset=preset, overrides=overrides
    )


@functools.cache
def _simulate(
    key: tuple[Path, str, str, str], parameters: RangeParameters, is_initial: bool
) -> Array:
    states = [TrainingState(0, parameters.untrained_hit_rate)] if is_initial else []
    stages = estimate_stages(_open_run(*key), range_parameters=parameters, states=states)
    return np.array([stage.std_range for stage in stages.values()]).swapaxes(0, 1)


def simulate_range(
    work_directory: Path, job: Job, parameters: RangeParameters, is_initial: bool = False
) -> Array:
    """Return the range of σ, (2, stages, 4). With `is_initial`, it is that of the first steps."""
    return _simulate((work_directory, job.data, job.network, job.detector), parameters, is_initial)


def get_measured_std(result: Result) -> Array:
    """Return σ, (windows, stages, 4), from _FIRST_COVERED_STEP on."""
    windows = [window for window in result.windows if window.start >= _FIRST_COVERED_STEP]
    return np.array([[stage.std for stage in window.stages] for window in windows])


def fit_range_parameters(work_directory: Path, results: list[Result]) -> RangeParameters:
    """Fit the hit rate to the first stage's first window, and the margins to the others."""

    def compute_squared_error(hit_rate: float) -> float:
        parameters = RangeParameters(hit_rate, 1, 1)
        ratios = [
            simulate_range(work_directory, result.job, parameters, is_initial=True)[0, 0]
            / result.windows[0].stages[0].std
            for result in results
        ]
        return float(np.square(np.log(ratios)).sum())

    hit_rate = min(_HIT_RATES, key=compute_squared_error)
    lower_margin = upper_margin = 1.0
    for result in results:
        low, high = simulate_range(work_directory, result.job, RangeParameters(hit_rate, 1, 1))
        lower_margin = max(lower_margin, (low / get_measured_std(result)).max())
        upper_margin = max(upper_margin, (get_measured_std(result) / high).max())
    return RangeParameters(
        hit_rate, *(math.ceil(100 * m) / 100 for m in (lower_margin, upper_margin))
    )


def format_coverage(
    work_directory: Path, results: list[Result], parameters: RangeParameters
) -> str:
    """Return the number of σ in the range, the largest misses, and the range's median width."""
    ratios, widths = [], []
    for result in results:
        low, high = simulate_range(work_directory, result.job, parameters)
        std = get_measured_std(result)
        ratios += (std / std.clip(low, high)).ravel().tolist()
        widths += (high / low).ravel().tolist()
    return (
        f"{len(results)} runs, {ratios.count(1)} of {len(ratios)} in range, misses from "
        f"{min(ratios) - 1:+.0%} to {max(ratios) - 1:+.0%}, median width {np.median(widths):.1f}x"
    )


def main(work_directory: Path) -> None:
    all_results = read_results(work_directory / "results.jsonl").values()
    cascades = [r for r in all_results if r.windows and r.job.detector != "two-stage"]
    parameters = fit_range_parameters(work_directory, cascades)
    print(parameters)
    print("fitted cascades:", format_coverage(work_directory, cascades, parameters))
    names = sorted({result.job.data for result in cascades})
    for name in names if len(names) > 1 else ():
        others = fit_range_parameters(work_directory, [r for r in cascades if r.job.data != name])
        held_out = [result for result in cascades if result.job.data == name]
        print(
            f"held-out {name} cascades:", format_coverage(work_directory, held_out, others), others
        )
    two_stage = [r for r in all_results if r.windows and r.job.detector == "two-stage"]
    for name in sorted({result.job.data for result in two_stage}):
        held_out = [result for result in two_stage if result.job.data == name]
        print(f"held-out {name} two-stage:", format_coverage(work_directory, held_out, parameters))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
