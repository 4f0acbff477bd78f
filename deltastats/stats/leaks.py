"""Find the images of one split that another split also contains."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.identity import hash_boxes
from deltastats.utils.hashing import mix_hash

_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.\w+")
"""Matches the stem of a Roboflow export. The group is the name of the uploaded image."""
_MAX_CHANCE_MATCH = 0.05
"""A size identifies an image if a name collision has it by chance with at most this probability."""
_THUMBNAIL_SIZE = (32, 32)
_MAX_THUMBNAIL_DIFFERENCE = 5
"""The RMS difference in 8-bit levels up to which two thumbnails are encodings of one image."""


class Evidence(Enum):
    """Why two images are considered the same. The value completes "both have ..."."""

    CONTENT = "the same content"
    NAME_AND_BOXES = "the same name and boxes"
    NAME_AND_RARE_SIZE = "the same name and a rare size"
    ROBOFLOW_SOURCE = "the same name before .rf."
    NAME_AND_COMMON_SIZE = "the same name and size"
    """Not conclusive: one camera produces many different images with one size."""


class SharedImage(NamedTuple):
    image_index: int
    other_image_index: int
    evidence: Evidence


class SplitImages:
    """The properties by which the images of one split are identified. Lists have one per image."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset.original or dataset
        images = self.dataset.images
        self.names = [(name or "").replace("\\", "/") for name in images.names]
        self.stems = [os.path.splitext(name.rpartition("/")[2])[0] for name in self.names]  # noqa: PTH122
        self.sizes: list[tuple[float, ...]] = list(map(tuple, images.sizes.T.tolist()))
        self._digests: dict[int, bytes | None] = {}

    def get_path(self, image_index: int) -> str:
        return self.dataset.images.paths[image_index] or ""

    @cached_property
    def file_sizes(self) -> list[int]:
        """In bytes; 0 if the image file was not found."""
        sizes = [0] * len(self.names)
        for index, path in enumerate(self.dataset.images.paths):
            with suppress(OSError):
                sizes[index] = Path(path).stat().st_size if path else 0
        return sizes

    def compute_digest(self, image_index: int) -> bytes | None:
        """Return the hash of an image file, or None if it cannot be read. It is cached."""
        if image_index not in self._digests:
            self._digests[image_index] = None
            with suppress(OSError):
                content = Path(self.get_path(image_index)).read_bytes()
                self._digests[image_index] = hashlib.sha256(content).digest()
        return self._digests[image_index]

    @cached_property
    def stem_and_box_keys(self) -> list[Hashable]:
        """The stem with a hash of the valid boxes in any order; None if either is absent."""
        annotations, valid_mask = self.dataset.annotations, self.dataset.valid_mask
        sums = np.zeros(len(self.names), np.uint64)
        hashes = mix_hash(hash_boxes(annotations.xywh[:, valid_mask]), 0)
        np.add.at(sums, annotations.image_indices[valid_mask], hashes)
        pairs = zip(self.stems, sums.tolist(), strict=True)
        return [pair if all(pair) else None for pair in pairs]

    @cached_property
    def unique_names(self) -> list[str]:
        """The stem, or the whole name if the stem repeats, as a frame number does across videos."""
        counts = Counter(self.stems)
        return [s if counts[s] == 1 else n for s, n in zip(self.stems, self.names, strict=True)]

    @cached_property
    def roboflow_sources(self) -> list[str | None]:
        return [(match := _ROBOFLOW_NAME.fullmatch(stem)) and match[1] for stem in self.stems]


def _match_keys(keys: Sequence[Hashable], other_keys: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Pair the index of each truthy key with the first index of an equal one in `other_keys`."""
    other_indices: dict[Hashable, int] = {}
    for index, key in enumerate(other_keys):
        other_indices.setdefault(key, index)
    return [(i, other_indices[key]) for i, key in enumerate(keys) if key and key in other_indices]


def _match_content(split: SplitImages, other: SplitImages) -> list[tuple[int, int]]:
    """Pair byte-identical files. Only files whose size occurs in both splits are read."""
    common_sizes = set(split.file_sizes).intersection(other.file_sizes) - {0}
    digests, other_digests = (
        [
            side.compute_digest(i) if n in common_sizes else None
            for i, n in enumerate(side.file_sizes)
        ]
        for side in (split, other)
    )
    return _match_keys(digests, other_digests)


def _have_different_pixels(*paths: str) -> bool:
    """Return True if the two files can be decoded, and differ by more than re-encoding."""
    from PIL import Image

    thumbnails = []
    try:
        for path in paths:
            # Pillow passes some other formats, such as EPS, to an interpreter.
            with Image.open(path, formats=("JPEG", "PNG", "BMP", "TIFF", "WEBP")) as image:
                thumbnail = image.convert("RGB").resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)
                thumbnails.append(np.asarray(thumbnail, int))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
    return bool(
        np.sqrt(np.square(thumbnails[0] - thumbnails[1]).mean()) > _MAX_THUMBNAIL_DIFFERENCE
    )


def _match_name_and_size(split: SplitImages, other: SplitImages) -> Iterator[SharedImage]:
    """Pair images by name and size, unless both files exist and so were compared by content."""
    collisions = _match_keys(split.unique_names, other.unique_names)
    size_counts = Counter(split.sizes + other.sizes)
    pairs = [pair for pair in collisions if split.sizes[pair[0]] == other.sizes[pair[1]]]
    # If most equal names have different sizes, the splits were numbered separately.
    are_names_reused = 2 * len(pairs) < len(collisions)
    for index, other_index in pairs:
        size = split.sizes[index]
        if not all(size) or (split.file_sizes[index] and other.file_sizes[other_index]):
            continue
        # The frequency of `size` among all other images, with a pseudocount of 0.5.
        frequency = (size_counts[size] - 1.5) / (len(split.sizes) + len(other.sizes))
        if len(collisions) * frequency <= _MAX_CHANCE_MATCH:
            yield SharedImage(index, other_index, Evidence.NAME_AND_RARE_SIZE)
        elif not are_names_reused:
            yield SharedImage(index, other_index, Evidence.NAME_AND_COMMON_SIZE)


def find_shared_images(split: SplitImages, other: SplitImages) -> list[SharedImage]:
    """Return the images of `split` that are in `other`, each once with its strongest evidence."""
    shared: dict[int, SharedImage] = {}
    for index, other_index in _match_content(split, other):
        shared[index] = SharedImage(index, other_index, Evidence.CONTENT)
    for index, other_index in _match_keys(split.stem_and_box_keys, other.stem_and_box_keys):
        paths = split.get_path(index), other.get_path(other_index)
        if index not in shared and not (all(paths) and _have_different_pixels(*paths)):
            shared[index] = SharedImage(index, other_index, Evidence.NAME_AND_BOXES)
    for index, other_index in _match_keys(split.roboflow_sources, other.roboflow_sources):
        shared.setdefault(index, SharedImage(index, other_index, Evidence.ROBOFLOW_SOURCE))
    for image in _match_name_and_size(split, other):
        shared.setdefault(image.image_index, image)
    return [shared[index] for index in sorted(shared)]
