"""The collector protocol, and the loop that feeds a stage's stream of targets to collectors."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from deltastats.matching.run import Run
from deltastats.matching.stream import StreamChunk, TargetBatch, TargetStream
from deltastats.utils.ragged import Array
from deltastats.utils.threads import map_in_threads


class Collector(Protocol):
    """Mergeable state that is accumulated from batches of targets."""

    def add(self, batch: TargetBatch) -> None:
        """Accumulate the targets of one batch of augmented images."""

    def flush(self) -> None:
        """Process buffered batches. Every augmentation of the images added so far must be in."""

    def merge(self, other: Any) -> None:
        """Accumulate `other`, a flushed collector of the same type that received later images."""


class RowCollector:
    """Base class of collectors that store a tuple of columns for each batch, in stream order."""

    def __init__(self) -> None:
        self.parts: list[tuple[Array, ...]] = []

    def flush(self) -> None:
        pass

    def merge(self, other: "RowCollector") -> None:
        self.parts += other.parts


Collectors = TypeVar("Collectors", bound=tuple[Collector, ...])


def collect_stage(
    run: Run,
    stage_name: str,
    create_collectors: Callable[[], Collectors],
    stream: TargetStream | None = None,
) -> Collectors:
    """Feed all targets of a stage to collectors.

    Each part of the stream has its own collectors, which are merged in stream order, so the result
    is bit-identical for any number of threads.

    Args:
        run: The dataset, recipe and options.
        stage_name: Key in `run.recipe.stages`.
        create_collectors: Returns a tuple of empty collectors.
        stream: The stage's stream, if it is already open.

    Returns:
        The merged collectors, in the order of `create_collectors`.
    """

    def process_part(part: StreamChunk) -> tuple[Collectors, float]:
        collectors = create_collectors()
        for batch in part.batches:
            for collector in collectors:
                collector.add(batch)
        for collector in collectors:
            collector.flush()
        return collectors, part.progress

    run.options.progress(stage_name, 0)
    merged_collectors = create_collectors()
    for collectors, progress in map_in_threads(
        process_part, (stream or run.open_stream(stage_name)).iter_chunks(), run.options.jobs
    ):
        for merged, collector in zip(merged_collectors, collectors, strict=True):
            merged.merge(collector)
        run.options.progress(stage_name, progress)
    return merged_collectors
