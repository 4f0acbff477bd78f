"""Time commands in subprocesses, and print Markdown tables."""

import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple

PROGRAM = [sys.executable, "-m", "deltastats"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    user_seconds: float


def time_process(*command, repeat=1, cap_megabytes=None, exit_codes=(0,)):
    """Return the Cost of the fastest of `repeat` runs. The exit code must be in `exit_codes`."""

    def limit_memory():
        if cap_megabytes:
            resource.setrlimit(resource.RLIMIT_DATA, (int(cap_megabytes * 2**20),) * 2)

    costs = []
    for _ in range(repeat):
        start = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, preexec_fn=limit_memory
        )
        _, status, usage = os.wait4(child.pid, 0)
        costs.append(Cost(time.perf_counter() - start, usage.ru_maxrss / 1024, usage.ru_utime))
        if (exit_code := os.waitstatus_to_exitcode(status)) not in exit_codes:
            raise SystemExit(f"Expected an exit code in {exit_codes}, got {exit_code}: {command}")
    return min(costs)


def time_cli(*arguments, **options):
    # `check` exits with 1 if it completes and finds errors.
    exit_codes = (0, 1) if arguments[0] == "check" else (0,)
    return time_process(*PROGRAM, *arguments, **{"exit_codes": exit_codes} | options)


def run_and_parse_float(*command):
    return float(subprocess.check_output(list(map(str, command))))


def time_api(statement, setup="pass"):
    """Return the run time of `statement` in seconds, excluding the imports and `setup`."""
    script = f"from deltastats import *; import time; {setup}; t = time.perf_counter()"
    return run_and_parse_float(
        sys.executable, "-c", f"{script}; {statement}; print(time.perf_counter() - t)"
    )


def time_anchor_stage(path):
    """Return the seconds spent in the RPN stage: resizing, matching, encoding and statistics."""
    script = (
        "import deltastats, sys, time; times = []; deltastats.compute(sys.argv[1], "
        "preset='torchvision/faster-rcnn', augment=False, progress=lambda stage, _: "
        "stage == 'rpn' and times.append(time.perf_counter())); print(times[-1] - times[0])"
    )
    return min(run_and_parse_float(sys.executable, "-c", script, path) for _ in range(2))


def time_python(script, **options):
    return time_process(sys.executable, "-c", script, **options)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
