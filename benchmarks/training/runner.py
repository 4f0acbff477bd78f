"""Train jobs in parallel processes, each after its prerequisite."""

import multiprocessing
import traceback
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path

import msgspec
import torch

from benchmarks.training.datasets import prepare_dataset
from benchmarks.training.features import load_examples
from benchmarks.training.job import Job, Result, read_results
from benchmarks.training.train import train_and_evaluate

_MIN_STD = 0.01
"""After very few steps, all positives can be appended ground truth, whose σ is 0."""


def _initialize_worker() -> None:
    # A single thread fixes the summation order, which makes each seed reproducible on a CPU.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = True


def _cache_features(directory: Path) -> None:
    for split in ("train", "val"):
        load_examples(directory, split)


def _resolve_roi_weights(job: Job, results: dict[Job, Result]) -> Job:
    if not isinstance(job.roi_weights, Job):
        return job
    final_std = results[job.roi_weights].windows[-1].stages[0].std
    return msgspec.structs.replace(
        job, roi_weights=tuple(round(1 / max(std, _MIN_STD), 1) for std in final_std)
    )


def run_jobs(jobs: list[Job], work_directory: Path, worker_count: int) -> dict[Job, Result]:
    """Train the `jobs` that results.jsonl lacks, in order, and return all of its results.

    A job that raises is reported and skipped, as is one whose prerequisite raised or diverged.
    """
    results_path = work_directory / "results.jsonl"
    results_path.touch()
    results = read_results(results_path)
    ordered_jobs = dict.fromkeys(item for job in jobs for item in (job.prerequisite, job) if item)
    pending = [job for job in ordered_jobs if job not in results]
    pretraining_jobs = {job.pretraining for job in pending}
    running: dict[Future[Result], Job] = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(worker_count, context, _initialize_worker) as pool:
        names = {job.data for job in pending if job.network == "small"}
        list(pool.map(_cache_features, [prepare_dataset(name, work_directory) for name in names]))
        while True:
            trained_jobs = {job for job, result in results.items() if not result.diverged}
            ready = [job for job in pending if job.prerequisite in {None, *trained_jobs}]
            for job in ready[: worker_count - len(running)]:
                pending.remove(job)
                path = job.get_checkpoint_path(work_directory) if job in pretraining_jobs else None
                resolved_job = _resolve_roi_weights(job, results)
                running[pool.submit(train_and_evaluate, resolved_job, work_directory, path)] = job
            if not running:
                return results
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                if error := future.exception():
                    traceback.print_exception(error)
                    continue
                results[job] = msgspec.structs.replace(future.result(), job=job)
                with results_path.open("ab") as file:
                    file.write(msgspec.json.encode(results[job]) + b"\n")
