"""The diff of two versions of a dataset, as it is stored in a report."""

from typing import Literal

from msgspec import Struct, field

from deltastats.stats.results import ListedBox

ChangeType = Literal["added", "removed", "moved", "relabelled"]
"""`moved` includes resizing. `relabelled` is a change of class, crowd flag or ignore flag."""

MAX_LISTED_CHANGES = 1000
"""Default maximum number of changed boxes that a pairing lists."""
MAX_LISTED_IMAGES = 20
"""Maximum number of added, of removed and of renamed images that a pairing lists."""


class ChangedBox(Struct, kw_only=True):
    """A changed box. Statuses are as in the `boxes` table, or None where the box is absent."""

    change: ChangeType
    before: ListedBox | None
    after: ListedBox | None
    status_before: str | None
    status_after: str | None

    @property
    def latest(self) -> ListedBox:
        """The box after the change, or before it if the box was removed."""
        box = self.after or self.before
        assert box is not None
        return box


class ClassChanges(Struct, kw_only=True):
    """Counts of changed boxes in one class. `relabelled` counts boxes by their old class."""

    name: str
    added: int
    removed: int
    moved: int
    relabelled: int
    relabelled_to: int
    """Number of boxes that changed from another class to this one."""


class StatusChange(Struct, kw_only=True):
    """The number of changed boxes with one pair of match statuses."""

    before: str | None
    after: str | None
    boxes: int


class Pairing(Struct, kw_only=True):
    images_added: int
    images_removed: int
    added_images: list[str]
    """File names of the first added images."""
    removed_images: list[str]
    images_renamed: int = 0
    renamed_images: dict[str, str] = field(default_factory=dict)
    """The new file name of the first renamed images, by their old name."""
    images_rescaled: int = 0
    """Number of images whose size changed together with their boxes."""
    unchanged: int
    added: int
    removed: int
    moved: int
    relabelled: int
    classes: list[ClassChanges]
    """The classes with changes, in descending order of change count."""
    statuses: list[StatusChange]
    """Status transitions, with the most harmful first."""
    boxes: list[ChangedBox]
    """The listed changed boxes, with the most harmful status transition first."""

    @property
    def changed(self) -> int:
        return self.added + self.removed + self.moved + self.relabelled

    def __repr__(self) -> str:
        return f"<Pairing: {self.changed:,} boxes changed, {self.unchanged:,} unchanged>"
