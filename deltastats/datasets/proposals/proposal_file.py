"""A proposal file as runs of consecutive rows, one run for each image, read on demand."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from deltastats.datasets.dataset import Id, IdIndex, Images, normalize_id
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array, counts_to_offsets, sort_keys
from deltastats.utils.text import sanitize_text

RowReader = Callable[[Sequence[int]], Iterator[Array]]
"""Takes a list of row counts and yields an array of each count, starting at the first row."""


def make_array_reader(array: Array) -> RowReader:
    """Return a reader for the rows of the in-memory `array`."""
    return lambda counts: iter(np.split(array, np.cumsum(counts))[:-1])


@dataclass
class ProposalFile:
    """The boxes of a proposal file, matched to the images of a dataset."""

    image_indices: Array
    """(runs,) image index of each run, or -1 if unknown. No image has two runs."""
    row_counts: Array
    """(runs,) number of rows in each run."""
    read_boxes: RowReader
    """Reads (N, 4) boxes in original pixels: x1, y1, x2, y2, or x, y, w, h if `is_xywh`."""
    unknown_image_ids: list[Id | None]
    """The ids or names of the images that the dataset lacks."""
    is_xywh: bool = False
    has_class_labels: bool = False
    """The boxes have more than one class label, as final detections do."""
    read_features: RowReader | None = None
    is_from_checkpoint: bool = False
    """A model was run on a sample of the images, each augmented once. `path` is its checkpoint.
    The coordinates need no validation, and a later stage's rows are already sampled."""
    path: Path = field(default=Path(), init=False)

    @property
    def name(self) -> str:
        return sanitize_text(self.path.name)

    def group_by_image(self) -> "ProposalFile":
        """Return the file with one run for each image, in memory if it had to be sorted."""
        known_indices = self.image_indices[self.image_indices >= 0]
        if np.bincount(known_indices).max(initial=0) <= 1:
            return self
        image, order = sort_keys(self.image_indices.repeat(self.row_counts) + 1)
        counts = np.bincount(image)
        nonempty_bins = np.flatnonzero(counts)

        def reorder_rows(rows: RowReader) -> RowReader:
            return lambda sizes: make_array_reader(next(rows([len(order)])).take(order, axis=0))(
                sizes
            )

        features = self.read_features and reorder_rows(self.read_features)
        boxes = reorder_rows(self.read_boxes)
        return ProposalFile(
            nonempty_bins - 1,
            counts[nonempty_bins],
            boxes,
            self.unknown_image_ids,
            self.is_xywh,
            self.has_class_labels,
            features,
        )


def match_runs_by_id(
    ids: Array | list[Any], counts: Array, boxes: RowReader, images: Images
) -> ProposalFile:
    """Return a file whose runs, of `counts` rows each, belong to the images with `ids`."""
    if isinstance(ids, list):
        distinct_ids, inverse = ids, np.arange(len(ids))
    else:
        unique, inverse = np.unique(ids, return_inverse=True)
        distinct_ids = (unique.astype(str) if unique.dtype.kind == "S" else unique).tolist()
    image_indices = IdIndex(images.ids).find_indices(distinct_ids)
    if images.source_indices.any():
        id_counts = Counter(images.ids)
        if shared_ids := [
            images.ids[i] for i in image_indices.tolist() if i >= 0 and id_counts[images.ids[i]] > 1
        ]:
            raise InputError(
                f"has image id {shared_ids[0]!r}, which several of the ground-truth files use; "
                "measure one file at a time"
            )
    unknown = dict.fromkeys(
        normalize_id(distinct_ids[i]) for i in np.flatnonzero(image_indices < 0).tolist()
    )
    return ProposalFile(image_indices.take(inverse), counts, boxes, list(unknown))


def match_runs_by_name(
    names: list[str], counts: Array, boxes: RowReader, images: Images
) -> ProposalFile:
    """Return a file whose runs are matched to images by `directory/file`, file name or stem."""

    def get_name_keys(name: str) -> tuple[str, str, str]:
        path = PureWindowsPath(name)
        return "/".join(path.parts[-2:]), path.name, path.stem

    lookups: list[dict[str, int]] = [{}, {}, {}]
    for index, name in enumerate(images.names):
        for lookup, key in zip(lookups, get_name_keys(name) if name else (), strict=False):
            lookup[key] = -1 if key in lookup else index
    by_id = IdIndex(images.ids)

    def find_image_index(name: str) -> int:
        keys = get_name_keys(name)
        for lookup, key in zip(lookups, keys, strict=True):
            if key in lookup:
                return lookup[key]
        # Some datasets, LVIS among them, have no file names but name their images by id.
        return -1 if lookups[0] else by_id[keys[2]]

    image_indices = np.array([find_image_index(name) for name in names], np.intp)
    # Two names for one image differ by a directory that the dataset's names lack.
    image_indices[np.bincount(image_indices + 1).take(image_indices + 1) > 1] = -1
    return ProposalFile(
        image_indices, counts, boxes, [names[i] for i in np.flatnonzero(image_indices < 0)]
    )


def stack_box_arrays(arrays: Sequence[Any]) -> tuple[Array, RowReader]:
    """Return the row counts and a reader for one (N, 4) array per image. A score is dropped."""
    box_arrays = []
    for array in map(np.asarray, arrays):
        if array.dtype.kind not in "iuf" or (array.size and array.shape[1:] not in ((4,), (5,))):
            raise InputError(f"has boxes of shape {array.shape} and type {array.dtype}, not N×4")
        box_arrays.append(array[:, :4] if array.size else np.zeros((0, 4), np.float32))

    def read_rows(counts: Sequence[int]) -> Iterator[Array]:
        # Concatenate one batch at a time: a second copy of all rows could take gigabytes.
        bounds = counts_to_offsets(np.array(counts))
        first_indices = np.searchsorted(starts, bounds[:-1], side="right") - 1
        for first, start, stop in zip(first_indices, bounds[:-1], bounds[1:], strict=True):
            parts = box_arrays[first : np.searchsorted(starts, stop)] or [np.zeros((0, 4))]
            yield np.concatenate(parts)[start - starts[first] : stop - starts[first]]

    sizes = np.array([len(array) for array in box_arrays], np.intp)
    starts = counts_to_offsets(sizes)
    return sizes, read_rows


def match_runs_by_order(arrays: Sequence[Any], images: Images) -> ProposalFile:
    """Return a file from one array for each of `images`, in their order."""
    if len(arrays) != len(images.ids):
        raise InputError(
            f"lists boxes for {len(arrays):,} images without naming them, and the ground truth "
            f"has {len(images.ids):,}; they must be the same images in the same order"
        )
    return ProposalFile(np.arange(len(arrays)), *stack_box_arrays(arrays), [])
