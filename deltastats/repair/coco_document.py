"""A COCO file as fragments of JSON text, so that unchanged values are copied byte for byte."""

import re
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from typing import Any

import msgspec
from msgspec import Raw

from deltastats.datasets import json_file
from deltastats.datasets.dataset import Id, normalize_id
from deltastats.repair.changes import ChangeLog, Edit, Subject

# NaN and Infinity literals are not JSON, so they are held as strings that no encoder would write.
_NON_FINITE_PREFIX = rb"\u0020"
_QUOTED_NON_FINITE = re.compile(rb'"\\u0020(NaN|-?Infinity)"')
_ENTRIES_PER_CHUNK = 4096

JsonText = bytes | Raw


def _unquote_non_finite(text: bytes) -> bytes:
    return _QUOTED_NON_FINITE.sub(rb"\1", text) if _NON_FINITE_PREFIX in text else text


def _format_value(text: JsonText | None) -> str | None:
    return None if text is None else _unquote_non_finite(bytes(text)).decode(errors="replace")


class CocoEntry:
    """One image, annotation or category. Every change to it is added to the log."""

    def __init__(self, raw: Raw, subject: Subject, index: int, log: ChangeLog) -> None:
        self._raw, self._subject, self._log = raw, subject, log
        self._is_edited = False
        text = bytes(raw)
        self.is_object = text.startswith(b"{")
        self.values = json_file.decode_json(text, dict[str, Raw]) if self.is_object else {}
        raw_id = self["id"]
        entry_id = normalize_id(raw_id) if isinstance(raw_id, int | float | str) else None
        self.log_id: Id = f"#{index}" if entry_id is None else entry_id

    def __getitem__(self, key: str) -> Any:
        """Return the decoded value of `key`, or None if the key is absent."""
        raw = self.values.get(key)
        return None if raw is None else json_file.decode_untyped(raw)

    def set_value(self, key: str, value: Any, reason: str) -> None:
        before, self.values[key] = self.values.get(key), Raw(msgspec.json.encode(value))
        edit = Edit(self.log_id, key, _format_value(before), _format_value(self.values[key]))
        self._log.add_edit("mended", self._subject, reason, edit)
        self._is_edited = True

    def set_integer(self, key: str, value: int, reason: str) -> None:
        """Set `key` to `value`, unless it is already written as that integer literal."""
        if (raw := self.values.get(key)) is None or bytes(raw) != b"%d" % value:
            self.set_value(key, value, reason)

    def log_drop(self, reason: str) -> None:
        edit = Edit(self.log_id, None, _format_value(self._raw), None)
        self._log.add_edit("dropped", self._subject, reason, edit)

    def to_json(self) -> JsonText:
        return msgspec.json.encode(self.values) if self._is_edited else self._raw


def iter_unique_entries(
    raw_entries: list[Raw],
    subject: Subject,
    ids: Sequence[Id | None],
    identity_key: str,
    log: ChangeLog,
) -> Iterator[tuple[int, CocoEntry]]:
    """Yield (index into `ids`, entry) for the entries of the `images` or `categories` list.

    Entries without an id are dropped. So is a repeated id, unless its value of `identity_key`
    differs from the first entry's, in which case the correct entry is unknown and both stay.
    """
    index_by_id = {entry_id: index for index, entry_id in enumerate(ids)}
    identities: dict[int, object] = {}
    for list_index, raw in enumerate(raw_entries):
        entry = CocoEntry(raw, subject, list_index, log)
        raw_id = entry["id"]
        if not isinstance(raw_id, int | float | str):
            entry.log_drop("no id" if entry.is_object else "not an object")
            continue
        # A NaN literal is decoded as a string with a leading space.
        entry_id = normalize_id(raw_id)
        index = index_by_id[entry_id if entry_id in index_by_id else str(raw_id).strip()]
        if index in identities and str(identities[index]) == str(entry[identity_key]):
            entry.log_drop("a duplicate of an earlier entry")
            continue
        identities.setdefault(index, entry[identity_key])
        yield index, entry


class CocoDocument:
    """The top-level object of a COCO file, given as UTF-8."""

    def __init__(self, content: bytes) -> None:
        quoted_content = json_file.quote_non_finite(content, _NON_FINITE_PREFIX)
        self._has_non_finite = quoted_content is not content
        self.values = json_file.decode_json(quoted_content, dict[str, Raw])
        self._replaced_lists: dict[str, list[JsonText]] = {}

    def get_entries(self, key: str) -> list[Raw]:
        """Return the entries of the list `key`; an absent or null list has none."""
        return msgspec.json.decode(self.values.get(key, b"null"), type=list[Raw] | None) or []

    def set_entries(self, key: str, entries: Iterable[JsonText]) -> None:
        self._replaced_lists[key] = list(entries)

    def _iter_chunks(self) -> Iterator[bytes]:
        for key_index, key in enumerate(self.values | self._replaced_lists):
            yield (b",\n" if key_index else b"{\n") + msgspec.json.encode(key) + b": "
            if key not in self._replaced_lists:
                yield bytes(self.values[key])
                continue
            entries = self._replaced_lists[key]
            yield b"["
            for start in range(0, len(entries), _ENTRIES_PER_CHUNK):
                yield b",\n" if start else b"\n"
                yield b",\n".join(entries[start : start + _ENTRIES_PER_CHUNK])
            yield b"\n]"
        yield b"\n}\n"

    def to_bytes(self) -> bytes:
        """Serialize the document, with one entry per line in the replaced lists."""
        buffer, chunks = BytesIO(), self._iter_chunks()
        buffer.writelines(map(_unquote_non_finite, chunks) if self._has_non_finite else chunks)
        return buffer.getvalue()
