"""The pickles that Detectron2, MMDetection and py-faster-rcnn write."""

from pathlib import Path
from typing import Any

from deltastats.datasets.dataset import Images
from deltastats.datasets.proposals.proposal_file import (
    ProposalFile,
    match_runs_by_id,
    match_runs_by_name,
    match_runs_by_order,
    stack_box_arrays,
)
from deltastats.datasets.proposals.safe_pickle import InertObject, unpickle, unwrap_array
from deltastats.utils.errors import InputError


def _read_detectron2_dump(content: dict[Any, Any], images: Images) -> ProposalFile:
    ids = unwrap_array(content["ids"] if "ids" in content else content["indexes"])
    ids = ids if isinstance(ids, list) else ids.tolist()
    counts, boxes = stack_box_arrays(
        [unwrap_array(boxes) for boxes in unwrap_array(content["boxes"])]
    )
    mode = content.get("bbox_mode", 0)
    if len(ids) != len(counts):
        raise InputError(f"has {len(ids):,} ids but {len(counts):,} arrays of boxes")
    if mode not in (0, 1):
        raise InputError(f"has bbox_mode {mode}; only 0 (xyxy) and 1 (xywh) are supported")
    file = match_runs_by_id(ids, counts, boxes, images)
    file.is_xywh = mode == 1
    return file


def read_pickle(path: Path, images: Images) -> ProposalFile:
    """Read a list of arrays, or a dump by Detectron2 or MMDetection."""
    content = unpickle(path)
    try:
        if isinstance(content, list):
            return match_runs_by_order([unwrap_array(boxes) for boxes in content], images)
        if "boxes" in content:
            return _read_detectron2_dump(content, images)
        entries = [v.state if isinstance(v, InertObject) else v for v in content.values()]
        counts, boxes = stack_box_arrays([unwrap_array(entry["bboxes"]) for entry in entries])
        return match_runs_by_name([str(name) for name in content], counts, boxes, images)
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, AttributeError, ValueError, RecursionError):
        raise InputError(
            "is a pickle, but neither Detectron2's (ids and boxes) nor MMDetection's "
            "DumpProposals (file names to bboxes)"
        ) from None
