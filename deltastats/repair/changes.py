"""The record of every edit that `fix` makes."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from deltastats.datasets.dataset import Id
from deltastats.utils.text import sanitize_text

Action = Literal["mended", "dropped"]
Subject = Literal["annotation", "image", "category"]


class Edit(NamedTuple):
    """One changed value of one entry. `before` and `after` are JSON text, or None if absent."""

    id: Id
    """The entry's id in the input, `#index` if it had none, or `file:line` for a label row."""
    key: str | None
    """The changed key, or None if the whole entry was dropped."""
    before: str | None
    after: str | None


class Change(Struct):
    """All edits that share an action, a subject and a reason."""

    action: Action
    subject: Subject
    reason: str
    edits: list[Edit] = field(default_factory=list)

    @property
    def ids(self) -> list[Id]:
        return [edit.id for edit in self.edits]

    def __repr__(self) -> str:
        return f"<{self.action} {len(self.edits):,} × {self.subject}: {self.reason}>"


class ChangeLog:
    """Collects edits, grouped by reason, and notes about the whole file."""

    def __init__(self) -> None:
        self._changes: dict[tuple[Action, Subject, str], Change] = {}
        self.notes: list[str] = []

    def add_edit(self, action: Action, subject: Subject, reason: str, edit: Edit) -> None:
        key = action, subject, reason
        if key not in self._changes:
            self._changes[key] = Change(*key)
        self._changes[key].edits.append(edit)

    def add_note(self, text: str) -> None:
        """Add a note. Control characters and the undecodable bytes of a path are escaped."""
        self.notes.append(sanitize_text(text))

    @property
    def changes(self) -> list[Change]:
        """Drops before repairs, each in descending order of edit count."""
        return sorted(
            self._changes.values(), key=lambda change: (change.action, -len(change.edits))
        )
