"""An order-preserving map over worker processes, for work that holds the GIL.

`multiprocessing` either forks, which is unsafe in a process with threads, or imports `__main__`
again, which reruns a script that has no guard. These workers are new interpreters that import only
the module of the mapped function.
"""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_WORKER_SCRIPT = """
import sys
sys.path[:] = sys.argv[1:]
import gc, pickle
gc.disable()
function, tasks = pickle.loads(sys.stdin.buffer.read())
sys.stdout.buffer.write(pickle.dumps([function(task) for task in tasks]))
"""
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc returns each task's buffers to the system, and the next task faults them in.
    "MALLOC_TOP_PAD_": str(16 << 20),
}


def _get_import_paths() -> list[str]:
    """Return `sys.path` without the working directory, which may have changed since the imports."""
    paths = [path for path in map(str, sys.path) if Path(path).is_absolute()]
    package_parent = str(Path(__file__).parents[2])
    return paths if package_parent in paths else [package_parent, *paths]


def _start_worker(request: bytes, stack: ExitStack) -> IO[bytes] | None:
    """Return the output of a new worker, which ends with `stack`, or None if it cannot start."""
    from subprocess import DEVNULL, PIPE, Popen

    # In a frozen application, `sys.executable` is the application itself.
    if not sys.executable or getattr(sys, "frozen", False):
        return None
    with suppress(OSError):
        command = [sys.executable, "-I", "-S", "-B", "-c", _WORKER_SCRIPT, *_get_import_paths()]
        environment = os.environ | _WORKER_ENVIRONMENT
        worker = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)
        stack.enter_context(worker)
        stack.callback(worker.kill)
        assert worker.stdin
        with worker.stdin:
            worker.stdin.write(request)
        return worker.stdout
    return None


def _receive_results(output: IO[bytes] | None) -> list[Result] | None:
    with suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(output) if output else None
    return None


def split_evenly(items: Sequence[Task], max_count: int) -> list[Sequence[Task]]:
    """Split `items` into at most `max_count` contiguous batches, or into one if that is below 1."""
    batch_size = max(1, -(-len(items) // max(1, max_count)))
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


def map_in_processes(
    function: Callable[[Task], Result], tasks: Sequence[Task], process_count: int
) -> list[Result]:
    """Return `function(task)` for each task, using up to `process_count` processes.

    The tasks are divided into contiguous batches, of which this process runs the first. It also
    runs the batch of a worker that fails, so an exception in `function` is raised here.
    `function`, the tasks and the results must be picklable.
    """
    batches = split_evenly(tasks, process_count)
    results: list[Result] = []
    with ExitStack() as stack:
        outputs = [_start_worker(pickle.dumps((function, batch)), stack) for batch in batches[1:]]
        for batch, output in zip(batches, [None, *outputs], strict=False):
            results += _receive_results(output) or map(function, batch)
    return results
