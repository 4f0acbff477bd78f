"""Atomic file output that never overwrites an input or a user's file."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.output_kinds import OutputKind

PathLike = str | os.PathLike[str]


def parse_output_path(path: PathLike) -> Path:
    """Return `path` as a Path; raise InputError if it is spelled like an option or a directory."""
    text = os.fspath(path)
    if text.startswith("-") and text != "-":
        raise InputError(f"{text} looks like an option, not a file; write ./{text} if it is one")
    if not text or text.endswith(("/", os.sep)):
        raise InputError(f"expected an output file, got the directory path {text!r}")
    return Path(text)


def get_plot_format(path: Path) -> str:
    """Return the image format that the suffix of `path` selects."""
    image_format = path.suffix.lower().removeprefix(".")
    if image_format not in ("png", "svg", "pdf"):
        raise InputError(f"{path}: a plot's name must end in .png, .svg or .pdf")
    return image_format


def _is_stream(path: Path) -> bool:
    """Return True for a pipe, device or open descriptor, which is appended to, not replaced."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/"))
    return is_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


def _resolve_links(path: Path) -> Path:
    """Return the target of `path`; raise OSError for a loop of symbolic links."""
    with suppress(FileNotFoundError):
        path.stat()
    return Path(os.path.realpath(path))


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(f".deltastats-{os.urandom(8).hex()}.tmp")


def _is_input(path: Path, input_paths: Iterable[PathLike]) -> bool:
    """Compare by device and inode, which also detects symbolic and hard links."""
    output_stat = path.stat()
    for input_path in input_paths:
        with suppress(OSError, ValueError):
            if os.path.samestat(output_stat, Path(input_path).stat()):
                return True
    return False


def _require_replaceable(
    path: Path, kind: OutputKind, input_paths: Iterable[PathLike], force: bool
) -> None:
    if not path.is_file():
        return
    if _is_input(path, input_paths):
        raise InputError("is an input of this run, which is never replaced; write to another file")
    if _is_stream(path):
        return
    if not os.access(path, os.W_OK):
        raise InputError("cannot be written: it is read-only")
    if not (force or path.stat().st_size == 0 or kind.matches(path)):
        raise InputError(
            f"exists and is not {kind.description}; write to another file, or replace it with "
            "--force (force=True in Python)"
        )


def write_output(
    path: PathLike,
    content: bytes | Iterable[bytes],
    kind: OutputKind,
    *,
    input_paths: Iterable[PathLike] = (),
    force: bool = False,
) -> None:
    """Write a file atomically: a failure leaves the previous file intact.

    Args:
        path: The destination. An existing file must be empty or of the same `kind`.
        content: The bytes to write, whole or in blocks.
        kind: The kind of output that `content` is.
        input_paths: The files that the run read. They are not replaced, even with `force`.
        force: Replace an existing file of any kind.

    Raises:
        InputError: If `path` may not be replaced or cannot be written.
    """
    path, blocks = parse_output_path(path), [content] if isinstance(content, bytes) else content
    with prefix_errors(path):
        _require_replaceable(path, kind, input_paths, force)
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.writelines(blocks)
            return
        target = _resolve_links(path)
        temporary_path = _make_temporary_path(target)
        try:
            with temporary_path.open("wb") as file:
                file.writelines(blocks)
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def validate_outputs(
    outputs: Iterable[tuple[Path, OutputKind]], input_paths: Sequence[PathLike], force: bool
) -> None:
    """Raise InputError now if `write_output` would fail later, or if two outputs share a file."""
    targets = set()
    for path, kind in outputs:
        with prefix_errors(path):
            _require_replaceable(path, kind, input_paths, force)
            if _is_stream(path):
                continue
            target = _resolve_links(path)
            if target in targets:
                raise InputError("is named for two outputs")
            targets.add(target)
            if target.is_dir():
                raise InputError("is a directory; expected a file")
            if not target.parent.is_dir():
                raise InputError("cannot be written: its directory does not exist")
            temporary_path = _make_temporary_path(target)
            temporary_path.touch()
            temporary_path.unlink()
