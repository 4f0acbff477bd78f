"""Locate the files that make up one config, and read them within limits."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from deltastats.frameworks.config_eval.values import Budget
from deltastats.recipe.toml_io import read_config_text
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.path_suffixes import list_path_suffixes

# The longest inheritance chain that MMDetection ships has 10 files.
MAX_FILES = 200
# The densest source text, such as 0,0,0, takes two characters for each value.
_CHARACTERS_PER_STEP = 2
# The number of ancestor directories that are searched, unless a repository root comes first.
_MAX_ANCESTOR_COUNT = 6
# The subdirectories of each ancestor in which projects keep their configs.
_CONFIG_SUBDIRECTORIES = ("", "configs", "mmdetection/configs", "detectron2/configs")
# The cost of one search, which makes up to a few hundred system calls.
_STEPS_PER_SEARCH = 1000


def find_package_directories(package: str, *subdirectories: str) -> list[Path]:
    """Return `subdirectories` of an installed `package`, without importing it."""
    # find_spec imports the parent of a dotted name, and raises for __main__.
    spec = find_spec(package) if re.fullmatch(r"[a-z]\w*", package) else None
    roots = spec and spec.submodule_search_locations
    return [Path(root, subdirectory) for root in roots or [] for subdirectory in subdirectories]


def _iterate_nearby_directories(file: Path) -> Iterator[Path]:
    for directory in file.absolute().parents[:_MAX_ANCESTOR_COUNT]:
        yield from (directory / subdirectory for subdirectory in _CONFIG_SUBDIRECTORIES)
        if (directory / ".git").exists():
            return


class ConfigFiles:
    """The state that all files of one config share while it is read."""

    def __init__(self) -> None:
        self.budget = Budget()
        self.paths: list[Path] = []
        """Every file that was read, the config itself first."""
        self._assumptions: dict[str, None] = {}
        self._open_paths: list[Path] = []

    @property
    def assumptions(self) -> list[str]:
        """One sentence for each assumption that the config does not confirm."""
        return list(self._assumptions)

    def add_assumption(self, sentence: str) -> None:
        self._assumptions[sentence] = None

    def read_text(self, path: Path) -> str:
        """Return the text of `path`, and count it against the config's limits."""
        if len(self.paths) == MAX_FILES:
            raise InputError(f"exceeds the limit of {MAX_FILES} files in a config; use fewer bases")
        self.paths.append(path)
        text = read_config_text(path)
        self.budget.charge(len(text) // _CHARACTERS_PER_STEP)
        return text

    @contextmanager
    def open_config(self, path: Path) -> Iterator[str]:
        """Yield the text of `path` while its bases are read. An error in a base names that base."""
        if self._is_open(path):
            chain = " -> ".join(file.name for file in (*self._open_paths, path))
            raise InputError(f"circular inheritance: {chain}; remove one of these bases")
        self._open_paths.append(path)
        try:
            if len(self._open_paths) == 1:
                yield self.read_text(path)
            else:
                with prefix_errors(f"its base {path}"):
                    yield self.read_text(path)
        finally:
            self._open_paths.pop()

    def _is_open(self, path: Path) -> bool:
        return any(path.samefile(other) for other in self._open_paths)

    def find_file(
        self, reference: str, referrer: Path, extra_directories: Sequence[Path] = ()
    ) -> Path | None:
        """Return the file at the path `reference`, which the config file `referrer` contains.

        If it does not exist, return the file with the longest matching path suffix that is near
        `referrer` or in `extra_directories`, and record that as an assumption.
        """
        # os.path.isfile returns False where Path.is_file raises: a long name, or no permission.
        exact = referrer.parent / os.path.expanduser(reference)  # noqa: PTH111
        if os.path.isfile(exact):  # noqa: PTH113
            return exact
        directories = [*_iterate_nearby_directories(referrer), *extra_directories]
        self.budget.charge(_STEPS_PER_SEARCH)
        for suffix in list_path_suffixes(reference):
            # A file name alone is too ambiguous to match in another directory.
            for directory in directories if len(suffix) > 1 else [referrer.parent]:
                candidate = directory.joinpath(*suffix)
                if os.path.isfile(candidate) and not self._is_open(candidate):  # noqa: PTH113
                    short_path = "/".join(candidate.parts[-len(suffix) - 2 :])
                    self.add_assumption(
                        f"{reference} does not exist here, so …/{short_path} is read instead."
                    )
                    return candidate
        return None
