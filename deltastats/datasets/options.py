"""The options that control how ground truth is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from deltastats.datasets.box_formats import BoxFormat


@dataclass(frozen=True)
class ReadOptions:
    image_size: tuple[int, int] | None = None
    images: Path | None = None
    box_format: BoxFormat | None = None
    """None if not given: the source's own format, or else xywh."""
    label_format: Literal["voc", "yolo"] | None = None
    """Which labels to read from a directory that holds both."""
    split: str | None = None
    columns: Mapping[str, str] | None = None
    """For tables: the column name for each role, such as {"class": "species"}."""
    process_count: int = field(default=1, compare=False)
    """The maximum number of processes that read a large source. It does not affect the result."""
