"""Totals of the files and rows of one source: each is read, reported, or skipped by a rule."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum


class SkipRule(Enum):
    """Why a file or row is neither read nor reported. The values are stored in JSON reports."""

    # Files and rows.
    OTHER_SPLIT = "other-split"
    # Files.
    HIDDEN = "hidden"
    NO_SPLIT = "in-no-split"
    UNLABELLED_IMAGE = "unlabelled-image"
    EMPTY_WITHOUT_IMAGE = "empty-without-image"
    SUPERSEDED = "superseded"
    NOT_LABELS = "not-labels"
    # Rows.
    BLANK = "blank-or-comment"
    HEADER = "header-or-title"

    @property
    def description(self) -> str:
        """A phrase that follows a count, as in "12 in another split"."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    SkipRule.OTHER_SPLIT: "in another split",
    SkipRule.HIDDEN: "hidden",
    SkipRule.NO_SPLIT: "in no split",
    SkipRule.UNLABELLED_IMAGE: "images that no label file or split refers to",
    SkipRule.EMPTY_WITHOUT_IMAGE: "empty label files without an image",
    SkipRule.SUPERSEDED: "superseded by another image or label file",
    SkipRule.NOT_LABELS: "neither images nor labels of this format",
    SkipRule.BLANK: "blank or comments",
    SkipRule.HEADER: "headers or titles",
}


@dataclass
class InputCounts:
    """What became of the files, or of the rows, of one source.

    Attributes:
        total: Number of items encountered, counted independently of the other fields.
        read: Items that are in the dataset, including rows that only declare a background image.
        reported: Items that could not be read; each is in a finding.
        skipped: Number of items left out under each rule.
    """

    total: int = 0
    read: int = 0
    reported: int = 0
    skipped: Counter[SkipRule] = field(default_factory=Counter)

    @property
    def is_balanced(self) -> bool:
        """True if `read`, `reported` and `skipped` sum to `total`."""
        return self.total == self.read + self.reported + self.skipped.total()


@dataclass
class SourceAccounting:
    """The file and row totals of one source.

    A row is a line of a YOLO, CSV or JSON Lines file, a VOC <object>, or a COCO annotation. Only
    the rows of the label files that were read are counted. `files` defaults to the totals of a
    single-file source.
    """

    files: InputCounts = field(default_factory=lambda: InputCounts(total=1, read=1))
    rows: InputCounts = field(default_factory=InputCounts)
