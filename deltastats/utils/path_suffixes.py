"""Candidates for a path that was written on another machine."""

from pathlib import PureWindowsPath

MAX_COMPONENT_COUNT = 32
"""Only this many trailing components are tried, which bounds the search."""


def list_path_suffixes(path: str) -> list[tuple[str, ...]]:
    """Return the trailing parts of `path` as tuples of components, longest first.

    Both slash styles separate components. The drive, the root, "." and ".." are removed, so a
    suffix that is joined to a directory stays inside it: "../a/b" gives [("a", "b"), ("b",)].
    """
    parsed = PureWindowsPath(path)
    components = [part for part in parsed.parts if part not in (parsed.anchor, "..")]
    components = components[-MAX_COMPONENT_COUNT:]
    return [tuple(components[start:]) for start in range(len(components))]
