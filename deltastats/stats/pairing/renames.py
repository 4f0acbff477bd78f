"""Detection of the images that were renamed between two versions of a dataset."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from deltastats.datasets.dataset import Dataset
from deltastats.datasets.identity import get_image_identifiers, hash_boxes
from deltastats.utils.hashing import mix_hash
from deltastats.utils.ragged import Array

_MAX_PATH_DEPTH = 4
"""Maximum number of trailing path components that are used to distinguish equal file names."""
_MEAN_BOX_TOLERANCE = 0.01
"""Maximum difference, as a fraction of the image, between the mean boxes of one image."""


def get_path_key(name: str, depth: int = 1) -> str:
    """Return the last `depth` components of the path `name`, without its extension."""
    *directories, file_name = name.replace("\\", "/").split("/")[-depth:]
    return "/".join([*directories, file_name.rpartition(".")[0] or file_name])


def pair_unique_keys(
    first_keys: Sequence[Hashable], second_keys: Sequence[Hashable]
) -> list[tuple[int, int]]:
    """Return the index pairs of the keys that occur exactly once in each sequence."""
    first_counts, second_counts = Counter(first_keys), Counter(second_keys)
    second_index_by_key = {key: index for index, key in enumerate(second_keys)}
    return [
        (index, second_index_by_key[key])
        for index, key in enumerate(first_keys)
        if first_counts[key] == second_counts[key] == 1
    ]


def _select_pairs(candidates: list[Array], keys: Sequence[Sequence[Hashable]]) -> Array:
    """Return the (2, K) pairs among the two arrays of `candidates` whose `keys` are unique."""
    positions = np.array(pair_unique_keys(*keys), np.intp).reshape(-1, 2).T
    return np.stack([indices[row] for indices, row in zip(candidates, positions, strict=True)])


def _exclude_pairs(candidates: list[Array], pairs: Array) -> list[Array]:
    return [np.setdiff1d(indices, row) for indices, row in zip(candidates, pairs, strict=True)]


def _pair_by_path(names: list[list[str]], candidates: list[Array]) -> Array:
    """Pair images whose paths differ only in their leading directories or their extension."""
    parts = []
    for depth in range(1, _MAX_PATH_DEPTH + 1):
        keys = [
            [get_path_key(side_names[index], depth) for index in indices.tolist()]
            for side_names, indices in zip(names, candidates, strict=True)
        ]
        parts.append(_select_pairs(candidates, keys))
        if set(keys[0]).isdisjoint(keys[1]):
            break
        candidates = _exclude_pairs(candidates, parts[-1])
    return np.concatenate(parts, axis=1)


def _compute_mean_boxes(dataset: Dataset) -> Array:
    """Return the (4, images) mean normalized xywh of each image's valid boxes; NaN for none."""
    valid_mask, image_count = dataset.valid_mask, len(dataset.images.ids)
    image_indices = dataset.annotations.image_indices[valid_mask]
    boxes = (
        dataset.annotations.xywh[:, valid_mask]
        / np.tile(dataset.annotation_image_sizes, (2, 1))[:, valid_mask]
    )
    sums = np.stack([np.bincount(image_indices, row, image_count) for row in boxes])
    with np.errstate(invalid="ignore"):
        means: Array = sums / np.bincount(image_indices, minlength=image_count)
    return means


def _have_similar_boxes(datasets: Sequence[Dataset], pairs: Array) -> bool:
    """Return True if most annotated images among the (2, K) `pairs` kept their mean box."""
    before, after = (
        _compute_mean_boxes(dataset)[:, indices]
        for dataset, indices in zip(datasets, pairs, strict=True)
    )
    similar_count = (np.abs(before - after).max(axis=0) < _MEAN_BOX_TOLERANCE).sum()
    return bool(2 * similar_count >= np.isfinite(before[0]).sum())


def _hash_image_contents(dataset: Dataset) -> Array:
    """Return a uint64 hash of each image's size and boxes, or 0 for an image without boxes."""
    # The last entry collects the annotations of unknown images.
    digests = np.zeros(len(dataset.images.ids) + 1, np.uint64)
    np.add.at(
        digests,
        dataset.annotations.image_indices,
        mix_hash(hash_boxes(dataset.annotations.xywh), 1),
    )
    return np.where(
        digests[:-1], mix_hash(hash_boxes(dataset.images.sizes), digests[:-1]), digests[:-1]
    )


def find_renamed_images(before: Dataset, after: Dataset) -> dict[str, str]:
    """Return {old name: new name} for the images whose name is in only one of the versions.

    Two images are the same if they have the same file stem, provided that such pairs have similar
    boxes (train/1.jpg is not val/1.jpg), or else if they have identical sizes and boxes.
    """
    datasets = before, after
    names = [get_image_identifiers(dataset, range(len(dataset.images.ids))) for dataset in datasets]
    candidates = [
        np.flatnonzero([name not in other_names for name in side_names])
        for side_names, other_names in zip(names, map(set, names[::-1]), strict=True)
    ]
    if not all(map(len, candidates)):
        return {}
    path_pairs = _pair_by_path(names, candidates)
    if not _have_similar_boxes(datasets, path_pairs):
        path_pairs = path_pairs[:, :0]
    digests = list(map(_hash_image_contents, datasets))
    candidates = [
        indices[hashes[indices] != 0]
        for indices, hashes in zip(_exclude_pairs(candidates, path_pairs), digests, strict=True)
    ]
    keys = [hashes[indices].tolist() for hashes, indices in zip(digests, candidates, strict=True)]
    pairs = np.concatenate([path_pairs, _select_pairs(candidates, keys)], axis=1)
    return {names[0][old]: names[1][new] for old, new in pairs.T.tolist()}
