"""Content hashes that identify images and boxes across versions of a dataset, ignoring ids.

Reports store these keys, so a change to how they are made needs a new schema version.
"""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array, find_run_offsets, offsets_to_group_indices

_STEPS_PER_PIXEL = 100
"""Boxes are equal to a hundredth of a pixel, which is how most exporters round."""
_MAX_COORDINATE = 1e12
"""In pixels. Coordinates are clipped to this, so that their steps fit an int64."""
_JSON_INTEGER_LIMIT = np.uint64(2**53)
"""Tools that rewrite JSON keep integers under this unchanged."""


def hash_texts(texts: Iterable[str]) -> Array:
    """Return a platform-independent uint64 hash of each text."""
    encoded = (text.encode(errors="backslashreplace") for text in texts)
    return np.frombuffer(b"".join(blake2b(e, digest_size=8).digest() for e in encoded), "<u8")


def get_image_identifiers(dataset: Dataset, image_indices: Iterable[int]) -> list[str]:
    """Return each image's file name, or else its id; an empty string for index -1 (unknown)."""
    names, ids = dataset.images.names, dataset.images.ids
    return ["" if index < 0 else names[index] or f"image {ids[index]}" for index in image_indices]


def hash_boxes(xywh: Array) -> Array:
    """Return a uint64 hash (N,) of pixel coordinates (K, N), which need not be finite."""
    keys = np.zeros(xywh.shape[1], np.uint64)
    for values in xywh:
        finite = np.nan_to_num(
            values.clip(-_MAX_COORDINATE, _MAX_COORDINATE), nan=2 * _MAX_COORDINATE
        )
        keys = mix_hash(keys, np.rint(finite * _STEPS_PER_PIXEL).astype(np.int64))
    return keys


def hash_annotations(dataset: Dataset, annotation_indices: Array) -> Array:
    """Return a uint64 hash of each annotation's image, box and category name."""
    annotations = dataset.annotations
    image_indices, image_inverse = np.unique(
        annotations.image_indices.take(annotation_indices), return_inverse=True
    )
    category_indices, category_inverse = np.unique(
        annotations.category_indices.take(annotation_indices), return_inverse=True
    )
    image_hashes = hash_texts(get_image_identifiers(dataset, image_indices.tolist()))
    category_hashes = hash_texts(
        dataset.categories[index].name for index in category_indices.tolist()
    )
    box_hashes = hash_boxes(annotations.xywh.take(annotation_indices, axis=1))
    return mix_hash(
        mix_hash(box_hashes, image_hashes[image_inverse]), category_hashes[category_inverse]
    )


def truncate_keys(keys: Array) -> Array:
    """Reduce keys to the range that JSON reports store."""
    return keys % _JSON_INTEGER_LIMIT


def _make_keys_unique(keys: Array) -> Array:
    """Mix each key with the number of equal keys before it."""
    order = np.argsort(keys, kind="stable")
    runs = find_run_offsets(keys.take(order))
    occurrence_indices = np.empty(len(keys), np.intp)
    occurrence_indices[order] = np.arange(len(keys)) - runs.take(offsets_to_group_indices(runs))
    return mix_hash(keys, occurrence_indices)


def match_equal_keys(first: Array, second: Array) -> tuple[Array, Array]:
    """Pair equal uint64 keys one to one, earliest first. Return their indices on each side."""
    _, first_indices, second_indices = np.intersect1d(
        _make_keys_unique(first), _make_keys_unique(second), assume_unique=True, return_indices=True
    )
    return first_indices, second_indices
