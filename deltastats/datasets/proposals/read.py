"""Opening a proposal file, whose format is detected from its content."""

import json
import re
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from deltastats.datasets import json_file
from deltastats.datasets.dataset import Images
from deltastats.datasets.formats.coco.schema import Scalar
from deltastats.datasets.proposals.framework_dumps import read_pickle
from deltastats.datasets.proposals.matlab import read_mat
from deltastats.datasets.proposals.npz import read_npz
from deltastats.datasets.proposals.proposal_file import (
    ProposalFile,
    make_array_reader,
    match_runs_by_id,
)
from deltastats.utils.errors import InputError, prefix_errors
from deltastats.utils.ragged import find_run_offsets

MAX_PROPOSALS_PER_IMAGE = 1_000_000


class _CocoResult(msgspec.Struct, gc=False):
    image_id: int | float | str
    bbox: tuple[float, float, float, float]
    category_id: Scalar = None


def _read_results(path: Path, images: Images) -> ProposalFile:
    content = json_file.read_utf8(path)
    if not re.match(rb"\s*\[", content):
        raise InputError("is not a COCO results list of {image_id, bbox}; is it the ground truth?")
    results = json_file.decode_json(content, list[_CocoResult])
    ids = np.array([result.image_id for result in results], object)
    boxes = np.fromiter(chain.from_iterable(result.bbox for result in results), np.float64)
    offsets = find_run_offsets(ids)
    rows = make_array_reader(boxes.reshape(-1, 4))
    file = match_runs_by_id(ids.take(offsets[:-1]).tolist(), np.diff(offsets), rows, images)
    file.is_xywh, file.has_class_labels = True, len({result.category_id for result in results}) > 1
    return file


def open_proposals(path: Path, images: Images) -> ProposalFile:
    """Open the .npz, .mat, COCO results or pickle file at `path`, and match it to `images`."""
    with prefix_errors(path):
        with path.open("rb") as stream:
            head = stream.read(128)
        text = head.decode(json.detect_encoding(head), "replace")
        if head.startswith(b"PK"):
            file = read_npz(path, images)
        elif head.startswith(b"MATLAB"):
            file = read_mat(path, images)
        elif head[:1] != b"\x80" and re.match(r"\s*([\[{]|$)|version http|\x1f", text):
            file = _read_results(path, images)
        else:
            file = read_pickle(path, images)
        if not file.row_counts.sum():
            raise InputError("holds no boxes")
        if (file.image_indices < 0).all():
            raise InputError(
                f"has only unknown images: {file.unknown_image_ids[0]!r} and the rest are not in "
                f"the ground truth, whose first has id {images.ids[0]!r} and name "
                f"{images.names[0]!r}"
            )
        file = file.group_by_image()
        if (max_count := file.row_counts[file.image_indices >= 0].max()) > MAX_PROPOSALS_PER_IMAGE:
            raise InputError(
                f"has {max_count:,} boxes in one image, over the limit of "
                f"{MAX_PROPOSALS_PER_IMAGE:,}"
            )
    file.path = path
    return file
