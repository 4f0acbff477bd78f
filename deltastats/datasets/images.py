"""Find the image files of a dataset, check them, and read missing sizes from them."""

import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from deltastats.datasets.dataset import Images
from deltastats.datasets.flags import ImageFileFlag, build_flag_masks
from deltastats.datasets.image_header import ImageHeader, read_image_header
from deltastats.datasets.options import ReadOptions
from deltastats.utils.errors import InputError
from deltastats.utils.path_suffixes import list_path_suffixes
from deltastats.utils.processes import map_in_processes
from deltastats.utils.ragged import Array

MAX_IMAGE_SIDE = 1_000_000
MIN_HEADERS_PER_PROCESS = 2000
"""Reading this many headers takes longer than starting a worker process."""
_COMMON_FORMATS = ("JPEG", "MPO", "PNG", "GIF", "BMP")

HeaderCache = dict[str, ImageHeader | None]
"""The header of each image file that has been read, by path; None for an unreadable file."""


def _resolve_image(root: Path, name: str) -> tuple[Path | None, ImageFileFlag | None]:
    """Return the file inside the resolved `root`, and a flag if a data loader would miss it."""
    if "\0" in name:
        return None, ImageFileFlag.MISSING
    stated_path = Path(os.path.realpath(root / name))
    is_inside = stated_path.is_relative_to(root)
    if is_inside and os.path.isfile(stated_path):  # noqa: PTH113 (never raises on a long name)
        return stated_path, None
    # A name may include directories of the machine that exported it.
    for suffix in list_path_suffixes(name):
        path = Path(os.path.realpath(root.joinpath(*suffix)))
        if path.is_relative_to(root) and os.path.isfile(path):  # noqa: PTH113
            # The data loader's directory may be above `root`, as `data` is above `data/train`.
            is_path_suffix = path.as_posix().endswith("/" + name.removeprefix("./"))
            return path, ImageFileFlag.RELOCATED if is_inside and not is_path_suffix else None
    return None, ImageFileFlag.MISSING if is_inside else ImageFileFlag.OUTSIDE_DIRECTORY


def find_image(directory: Path, name: str) -> Path | None:
    """Return the file inside `directory` for the longest suffix of `name` that exists."""
    return _resolve_image(directory.resolve(), name)[0]


def find_relative_image(directory: Path, name: str | None) -> str | None:
    """Return the path of the file `name` in `directory`. A name that leads out is not followed."""
    if not name or os.path.isabs(name) or ".." in name.replace("\\", "/").split("/"):  # noqa: PTH117
        return None
    path = f"{directory}{os.sep}{name}"
    return path if os.path.isfile(path) else None  # noqa: PTH113


def read_headers(paths: list[str], process_count: int) -> HeaderCache:
    """Read the header of each of `paths`, using up to `process_count` processes."""
    process_count = min(process_count, len(paths) // MIN_HEADERS_PER_PROCESS)
    results = map_in_processes(read_image_header, paths, process_count)
    headers = dict(zip(paths, results, strict=True))
    # A worker lacks the plugins and settings that the calling program has given to Pillow.
    for path, header in headers.items() if process_count > 1 else ():
        if not header or header.is_truncated:
            headers[path] = read_image_header(path)
    return headers


def _inspect_files(
    images: Images, paths: list[str | None], header_cache: HeaderCache, process_count: int
) -> None:
    """Set the header sizes and file flags of `images` from `paths`, which has None for no file."""
    unread_paths = [path for path in paths if path is not None and path not in header_cache]
    headers = header_cache | read_headers(unread_paths, process_count)
    flagged = []
    sizes = [(0, 0, 0, 0)] * len(paths)
    for index, path in enumerate(paths):
        if path is None:
            continue
        header = headers[path]
        if header:
            sizes[index] = (header.width, header.height, *header.displayed_size)
        if not header or header.is_truncated:
            flagged.append((index, ImageFileFlag.UNREADABLE))
        elif header.format != "JPEG":
            flagged.append((index, ImageFileFlag.NOT_JPEG))
            if header.format not in _COMMON_FORMATS:
                flagged.append((index, ImageFileFlag.UNCOMMON_FORMAT))
    images.flags |= build_flag_masks(len(paths), flagged)
    images.stored_sizes, images.displayed_sizes = np.array(sizes, np.float64).T.reshape(2, 2, -1)


def inspect_found_files(
    images: Images, process_count: int, header_cache: HeaderCache | None = None
) -> None:
    """Inspect `images.paths`, if the reader found any file. The other images are then missing."""
    if any(images.paths):
        _inspect_files(images, images.paths, header_cache or {}, process_count)
        missing_indices = (index for index, path in enumerate(images.paths) if not path)
        flagged = ((index, ImageFileFlag.MISSING) for index in missing_indices)
        images.flags |= build_flag_masks(len(images.paths), flagged)


def _inspect_directory(
    images: Images, directory: Path, header_cache: HeaderCache, process_count: int
) -> list[str]:
    """Find and inspect each of `images` in `directory`. Return the paths that were opened."""
    root = directory.resolve()

    @cache
    def resolve_directory(name: str) -> str | None:
        path = os.path.realpath(root / name)
        return path if Path(path).is_relative_to(root) else None

    def resolve_name(name: str) -> tuple[str | None, ImageFileFlag | None]:
        # Resolving each directory once, and not each file, saves most of the system calls.
        parent, file_name = os.path.split(name)
        with suppress(OSError, ValueError):
            if resolved_parent := resolve_directory(parent):
                file_path = os.path.join(resolved_parent, file_name)  # noqa: PTH118
                if stat.S_ISREG(os.lstat(file_path).st_mode):
                    return file_path, None
        path, flag = _resolve_image(root, name)
        return str(path) if path else None, flag

    results = [(None, None) if name is None else resolve_name(name) for name in images.names]
    paths = [path for path, _ in results]
    flagged = ((index, flag) for index, (_, flag) in enumerate(results) if flag)
    images.flags |= build_flag_masks(len(paths), flagged)
    _inspect_files(images, paths, header_cache, process_count)
    images.paths = [found or path for found, path in zip(images.paths or paths, paths, strict=True)]
    return list(filter(None, paths))


def _build_missing_size_error(
    images: Images, unsized_indices: Array, directory: Path | None
) -> InputError:
    first = unsized_indices[0]
    problem = (
        f"gives no width and height for {len(unsized_indices):,} of its annotated images (the "
        f"first has id {images.ids[first]!r})"
    )
    if not directory:
        return InputError(f"{problem}; pass --image-size WxH or --images DIR")
    name = images.names[first]
    if images.get_flag_mask(ImageFileFlag.OUTSIDE_DIRECTORY)[first]:
        reason = f"is not in {directory}, and no path or link that leads out of it is followed"
    elif images.get_flag_mask(ImageFileFlag.UNREADABLE)[first]:
        reason = "cannot be read"
    else:
        reason = f"is not in {directory}"
    return InputError(
        f"{problem}, and its image {name} {reason}; check --images, or add --image-size WxH"
    )


def fill_image_sizes(
    images: Images, annotated_mask: Array, options: ReadOptions, header_cache: HeaderCache
) -> list[str]:
    """Give each annotated image that states no size its header's size, or else the default.

    Inspects the files in `options.images`, or else those that the reader found. Modifies `images`
    in place, and returns the paths that were opened in `options.images`.
    """
    default_size, directory = options.image_size, options.images
    opened_paths = []
    if directory:
        opened_paths = _inspect_directory(images, directory, header_cache, options.process_count)
    else:
        inspect_found_files(images, options.process_count, header_cache)
    if images.displayed_sizes is not None:
        unsized_mask = annotated_mask & (images.sizes[0] == 0)
        images.sizes[:, unsized_mask] = images.displayed_sizes[:, unsized_mask]
    unsized_indices = np.flatnonzero(annotated_mask & (images.sizes[0] == 0))
    if default_size:
        images.sizes[:, unsized_indices] = np.array(default_size)[:, None]
    elif len(unsized_indices):
        raise _build_missing_size_error(images, unsized_indices, directory)
    if (largest := images.sizes.max(initial=0)) > MAX_IMAGE_SIDE:
        raise InputError(
            f"has an image side of {largest:g} pixels, over the limit of {MAX_IMAGE_SIDE:,}; "
            "correct the size, or tile the image"
        )
    return opened_paths
