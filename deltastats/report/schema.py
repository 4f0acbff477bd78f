"""The Report type and its JSON encoding. Field names are stored keys."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from deltastats._version import __version__
from deltastats.datasets import json_file
from deltastats.diagnostics.finding import Finding
from deltastats.recipe.model import RecipeSpec
from deltastats.recipe.origin import OriginKind
from deltastats.report.check_schema import CheckRecord
from deltastats.report.migrations import derive_origin_kind, downgrade_to_v1
from deltastats.stats.census import Census
from deltastats.stats.results import Stage
from deltastats.utils.errors import InputError, format_suggestion, prefix_errors

SCHEMA_VERSION = 2
"""A key with a default may be added without a new version. See `migrations` for version 1."""

AnyReport = TypeVar("AnyReport", bound="BaseReport")


class ItemTotals(Struct, kw_only=True):
    """Counts of files or of rows: `read`, `reported` and the `skipped` values sum to `total`."""

    total: int
    read: int
    reported: int
    """Items that could not be read; each is listed in a finding."""
    skipped: dict[str, int]
    """Items that were left out, by rule."""


class SourceTotals(Struct, kw_only=True):
    """What became of every file under one source, and of every row in its label files."""

    files: ItemTotals
    rows: ItemTotals


class CheckpointSample(Struct, kw_only=True):
    """The checkpoint whose model gave the RoI stages' boxes, and the number of images it ran on."""

    file: str
    images: int


class DataSummary(Struct, kw_only=True):
    """The input files, and the numbers of images and annotations that were read and used."""

    files: list[str] = field(default_factory=list)
    splits: list[str | None] = field(default_factory=list)
    """The split that was read of each file, for the formats that have splits."""
    proposals: list[str] = field(default_factory=list)
    checkpoint: CheckpointSample | UnsetType = UNSET
    images: int
    annotations: int | None = None
    used_images: int
    used_boxes: int | None = None
    dropped: dict[str, dict[str, int]] = field(default_factory=dict)
    """Counts of the boxes that are excluded from training, by rule and then by class."""
    totals: list[SourceTotals] | UnsetType = UNSET
    """One per entry of `files`. Absent in a recording, and in a report from 0.2.0 or earlier."""
    formats: list[str] = field(default_factory=list)
    """The label format of each file."""
    labels: dict[str, int] = field(default_factory=dict)
    """Each training class's label: the data loader's for COCO, and the class index for YOLO."""


class RunSettings(Struct, kw_only=True):
    """The options of the run that are not part of the recipe."""

    augment: bool = True
    sampling: bool = True
    seed: int = 0
    passes: int = 1
    box_format: str = "xywh"
    project: str | None = None
    """The pyproject.toml that was used, relative to the working directory, and the keys it set."""
    arguments: list[str] = field(default_factory=list)
    """Command-line arguments that select the same data and detector, with file names for paths."""

    @property
    def has_image_directory(self) -> bool:
        """True if the run checked the image files."""
        return "--images" in self.arguments


class _VersionHeader(Struct):
    schema_version: int | None = None


def is_report(content: bytes) -> bool:
    """Return True if `content` is a report. It is parsed only if it contains the report keys."""
    if b'"schema_version"' not in content or b'"stages"' not in content:
        return False
    return json_file.decode_json(content, _VersionHeader).schema_version is not None


def encode_json(content: object) -> str:
    """Encode `content` as strict, indented JSON, with each list of numbers on one line."""
    text = msgspec.json.format(msgspec.json.encode(content), indent=1)
    number_list = re.compile(rb"\[\n[-+\d\s.,enul]+\]")
    return number_list.sub(lambda match: b"".join(match[0].split()), text).decode() + "\n"


class BaseReport(Struct, kw_only=True):
    """The regression targets of one dataset under one recipe."""

    schema_version: int = SCHEMA_VERSION
    deltastats_version: str = __version__
    check: CheckRecord | UnsetType = UNSET
    """Only in the report that `check` writes."""
    origin: str
    """Where the recipe came from, or what was recorded."""
    origin_kind: OriginKind | UnsetType = UNSET
    """The kind of source that `origin` describes. Absent in reports before 0.3."""
    changes: list[str] = field(default_factory=list)
    """The overrides applied to that recipe, as `key: old → new`."""
    data: DataSummary
    census: Census | None = None
    """None in a recording, and in version 1."""
    settings: RunSettings
    stages: Annotated[list[Stage], Meta(min_length=1)]
    findings: list[Finding]
    recipe: RecipeSpec | None
    """None for a recording, whose targets come from a live model."""
    validation: "dict[str, BaseReport] | UnsetType" = UNSET
    """The report of each validation split by name. Only `check --val` writes it."""

    def __repr__(self) -> str:
        return f"<Report of {', '.join(self.data.files) or self.origin}: {len(self.stages)} stages>"

    def stage(self, name: str) -> Stage:
        """Return the stage called `name`, or raise InputError."""
        stages = {stage.name: stage for stage in self.stages}
        if name not in stages:
            raise InputError(f"the report has no stage {name}{format_suggestion(name, stages)}")
        return stages[name]

    def get_origin_kind(self) -> OriginKind:
        """Return `origin_kind`, or derive it for a report that does not store it."""
        if self.origin_kind is not UNSET:
            return self.origin_kind
        return derive_origin_kind(self.origin) if self.recipe else OriginKind.RECORDING

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(self.to_json())

    def to_json(self) -> str:
        if self.schema_version == 1:
            return encode_json(downgrade_to_v1(msgspec.to_builtins(self)))
        return encode_json(self)

    @classmethod
    def load(cls: type[AnyReport], path: str | os.PathLike[str]) -> AnyReport:
        """Read a JSON report of any schema version up to the current one."""
        with prefix_errors(path):
            return cls.from_json(json_file.read_utf8(Path(path)))

    @classmethod
    def from_json(cls: type[AnyReport], content: bytes | str) -> AnyReport:
        content = content.encode() if isinstance(content, str) else content
        version = json_file.decode_json(content, _VersionHeader).schema_version
        if version is None:
            raise InputError("is not a deltastats report; make one with `compute --json`")
        if not 1 <= version <= SCHEMA_VERSION:
            raise InputError(
                f"has schema_version {version}, and deltastats {__version__} reads versions "
                f"1 to {SCHEMA_VERSION}; upgrade deltastats to open a newer report"
            )
        return json_file.decode_json(content, cls)
