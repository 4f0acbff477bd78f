"""python -m benchmarks.training WORK_DIRECTORY [EXPERIMENT ...] [--full-size] [--workers N]

Download the datasets into the directory, train the jobs missing from its results.jsonl, and print
each variant's AP. It needs torch, torchvision, pycocotools, safetensors and huggingface_hub.
"""

import argparse
import statistics
from pathlib import Path

from msgspec import structs

from benchmarks.training.datasets import prepare_dataset
from benchmarks.training.experiments import EXPERIMENTS, FULL_SIZE_EXPERIMENTS, Setting
from benchmarks.training.job import Job
from benchmarks.training.runner import run_jobs


def limit_steps(job: Job, max_steps: int) -> Job:
    """Return `job` with at most `max_steps` steps, in its prerequisite too."""
    prerequisites = {
        name: limit_steps(value, max_steps)
        for name in ("pretraining", "roi_weights")
        if isinstance(value := getattr(job, name), Job)
    }
    return structs.replace(job, steps=min(job.steps, max_steps), **prerequisites)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("experiments", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; default all")
    parser.add_argument("--full-size", action="store_true", help="train ResNet-50 FPN detectors")
    parser.add_argument("--datasets", nargs="+", help="train on these datasets only")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1, help="number of parallel processes")
    parser.add_argument("--max-steps", type=int, help="shorten every job, for a smoke test")
    arguments = parser.parse_args()
    experiments = FULL_SIZE_EXPERIMENTS if arguments.full_size else EXPERIMENTS
    if unknown := set(arguments.experiments) - set(experiments):
        parser.error(f"unknown experiment {unknown.pop()}; choose from {', '.join(experiments)}")
    network = "full-size" if arguments.full_size else "small"
    jobs_by_label = {}
    for name in arguments.experiments or experiments:
        experiment = experiments[name]
        seeds = range(min(arguments.seeds, experiment.max_seed_count or arguments.seeds))
        for data in experiment.datasets:
            if arguments.datasets and data not in arguments.datasets:
                continue
            setting = Setting(data, prepare_dataset(data, arguments.work), network)
            for variant, job in experiment.generate_variants(setting):
                if arguments.max_steps:
                    job = limit_steps(job, arguments.max_steps)
                label = f"{name:20} {data:8} {variant:44}"
                jobs_by_label[label] = [structs.replace(job, seed=seed) for seed in seeds]
    all_jobs = [job for jobs in jobs_by_label.values() for job in jobs]
    results = run_jobs(all_jobs, arguments.work, arguments.workers)
    for label, jobs in jobs_by_label.items():
        if aps := [results[job].ap for job in jobs if job in results]:
            print(f"{label} {statistics.mean(aps):5.1f}  {aps}")
    if failed_count := len(set(all_jobs) - set(results)):
        raise SystemExit(f"{failed_count} jobs failed")


if __name__ == "__main__":
    main()
