"""Fast R-CNN's selective-search `.mat` files."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from deltastats.datasets.dataset import Images
from deltastats.datasets.proposals.proposal_file import (
    ProposalFile,
    match_runs_by_name,
    match_runs_by_order,
    stack_box_arrays,
)
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array


def read_mat(path: Path, images: Images) -> ProposalFile:
    """Read a cell array of 1-based y1, x1, y2, x2 per image, or one image's x1, y1, x2, y2."""
    script = Path(__file__).with_name("loadmat.py")
    process = subprocess.run([sys.executable, script, path], capture_output=True)
    if process.returncode:
        cause = (
            process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no reason given"
        )
        raise InputError(f"is a damaged or MATLAB 7.3 .mat file ({cause}); save it again with -v7")
    content = pickle.loads(process.stdout)
    if not isinstance(boxes := content.get("boxes"), np.ndarray):
        raise InputError("has no variable named boxes")

    if boxes.dtype != object:
        # One image's boxes, x first. Some box touches the edge, so the minimum is the index base.
        counts, read_rows = stack_box_arrays([boxes])
        arrays: list[Array] = [
            next(read_rows(counts.tolist())) - float(boxes.size and boxes.min() >= 1)
        ]
        file = match_runs_by_name(
            [path.stem.removesuffix("_boxes")], *stack_box_arrays(arrays), images
        )
        return match_runs_by_order(arrays, images) if len(images.ids) == 1 else file

    counts, read_rows = stack_box_arrays(list(boxes.ravel()))
    arrays = [cell[:, [1, 0, 3, 2]].astype(np.float32) - 1 for cell in read_rows(counts.tolist())]
    if "images" not in content:
        return match_runs_by_order(arrays, images)
    names = ["".join(map(str, np.ravel(name))).strip() for name in content["images"].ravel()]
    if len(names) != len(arrays):
        raise InputError(f"has {len(names):,} images but {len(arrays):,} arrays of boxes")
    return match_runs_by_name(names, *stack_box_arrays(arrays), images)
