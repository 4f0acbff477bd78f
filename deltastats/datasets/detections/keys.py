"""List the conventions under which detections' image and class keys refer to a dataset.

Each function returns {description: index array}, in order of preference. An array has the index of
an image or category for each key, and no two arrays are equal.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from deltastats.datasets.dataset import Dataset, Id, IdIndex, normalize_id
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array
from deltastats.utils.text import format_count, format_truncated_list, sanitize_text

_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
"""The category ids of COCO's 80 classes, which Ultralytics writes for that dataset."""


def _find_indices(keys: Sequence[Id | None], values: Sequence[Id | None]) -> Array:
    """Return the index in `values` of each of `keys`; -1 unless it occurs exactly once."""
    ids = ["" if value is None else value for value in map(normalize_id, values)]
    counts = Counter(ids)
    unique_mask = np.array([*(value != "" and counts[value] == 1 for value in ids), False])
    indices = IdIndex(ids).find_indices(list(keys))
    return np.where(unique_mask.take(indices), indices, -1)


def _select_complete(mappings: dict[str, Array]) -> dict[str, Array]:
    """Return the distinct `mappings` that resolve every key."""
    distinct: dict[bytes, tuple[str, Array]] = {}
    for description, indices in mappings.items():
        if (indices >= 0).all():
            distinct.setdefault(indices.tobytes(), (description, indices))
    return dict(distinct.values())


def _list_unknown_keys(keys: Sequence[Id | None], mappings: dict[str, Array]) -> list[str]:
    """Return the keys that the most complete of `mappings` does not resolve."""
    unknown_mask = min((indices < 0 for indices in mappings.values()), key=np.sum)
    return [repr(keys[index]) for index in np.flatnonzero(unknown_mask).tolist()]


def _get_base_name(path: Id | None) -> str:
    return "" if path is None else str(path).replace("\\", "/").rpartition("/")[2]


def format_split_hint(dataset: Dataset) -> str:
    """Return advice on `--split` if the ground truth has several splits, or else ""."""
    info = dataset.source_infos[0]
    if len(info.split_names) < 2:
        return ""
    splits = format_truncated_list(info.split_names)
    return f" (the split {sanitize_text(info.split, 80)} was read; --split takes {splits})"


def list_image_mappings(keys: Sequence[Id | None], dataset: Dataset) -> dict[str, Array]:
    """Resolve `keys` as image ids, file names and file stems. Raises InputError if none fits."""
    images = dataset.images
    base_names = list(map(_get_base_name, images.names))
    stems = [name.rpartition(".")[0] or name for name in base_names]
    mappings = {"id": _find_indices(keys, images.ids), "file stem": _find_indices(keys, stems)}
    if any(isinstance(key, str) for key in keys):
        key_names = list(map(_get_base_name, keys))
        key_stems = [name.rpartition(".")[0] or name for name in key_names]
        mappings |= {
            "path": _find_indices(keys, images.names),
            "file name": _find_indices(key_names, base_names),
            # A label file that has no image beside it only suggests the image's suffix.
            "file name without suffix": _find_indices(key_stems, stems),
        }
        if not any(base_names):
            mappings["id in the file name"] = _find_indices(key_stems, images.ids)
    if complete_mappings := _select_complete(mappings):
        return complete_mappings
    unknown_keys = _list_unknown_keys(keys, mappings)
    raise InputError(
        f"{len(unknown_keys):,} of its {format_count(len(keys), 'image')} match no unique id, file "
        f"name or file stem in the ground truth: {format_truncated_list(unknown_keys, 3)}. The "
        f"ground truth's first image has id {images.ids[0]!r} and name {images.names[0]!r}; pass "
        f"the labels of the images that the detector ran on{format_split_hint(dataset)}"
    )


def list_class_mappings(keys: Sequence[Id | None], dataset: Dataset) -> dict[str, Array]:
    """Resolve `keys` as category ids, class indices and names. Raises InputError if none fits."""
    ids = [category.id for category in dataset.categories]
    numberings: dict[str, Sequence[Id | None]] = {"category id": ids}
    if integer_ids := sorted(value for value in ids if isinstance(value, int)):
        rank_by_id: dict[Id | None, int] = {value: n for n, value in enumerate(integer_ids)}
        for first in (0, 1):
            numberings[f"index from {first}"] = [
                rank_by_id[value] + first if value in rank_by_id else None for value in ids
            ]
        numberings["category id - 1"] = [v - 1 if isinstance(v, int) else None for v in ids]
        if len(integer_ids) == len(ids) == len(_COCO_IDS):
            numberings["COCO's category id"] = [_COCO_IDS[rank_by_id[value]] for value in ids]
    numberings["name"] = [category.name for category in dataset.categories]
    mappings = {name: _find_indices(keys, values) for name, values in numberings.items()}
    if complete_mappings := _select_complete(mappings):
        return complete_mappings
    categories = [f"{category.id} ({category.name})" for category in dataset.categories]
    unknown_keys = _list_unknown_keys(
        keys, {name: mappings[name] for name in ("category id", "name")}
    )
    raise InputError(
        f"has class ids that the ground truth lacks: {format_truncated_list(unknown_keys)}. Its "
        f"categories are {format_truncated_list(categories)}; convert the detections' class ids to "
        "those, and remove the detections of other classes"
    )
