"""Reference matchers on a full IoU matrix. Boxes here are (N, 4) rows of x1, y1, x2, y2."""

import numpy as np

from deltastats.transforms.resize import compute_padded_sizes


def compute_iou_matrix(gt_boxes, reference_boxes):
    """Return the (N, R) IoUs of N ground-truth boxes and R reference boxes."""
    low = np.maximum(gt_boxes[:, None, :2], reference_boxes[:, :2])
    high = np.minimum(gt_boxes[:, None, 2:], reference_boxes[:, 2:])
    intersections = (high - low).clip(0).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (gt_boxes, reference_boxes)]
    return intersections / (areas[0][:, None] + areas[1] - intersections)


def match_by_iou(ious, stage):
    """Return the gt_index of each reference box, or -1. An IoU of 0 never makes a match."""
    if not ious.size:
        return np.full(ious.shape[1], -1)
    best_gt_indices, best_ious = ious.argmax(axis=0), ious.max(axis=0)
    positive_mask = best_ious > stage.iou if stage.strict else best_ious >= stage.iou
    gt_indices = np.where(positive_mask, best_gt_indices, -1)
    if stage.rescue == "bipartite":
        remaining_ious = ious.T.copy()
        while remaining_ious.max() > stage.rescue_floor:
            reference_index, gt_index = np.unravel_index(
                remaining_ious.argmax(), remaining_ious.shape
            )
            gt_indices[reference_index] = gt_index
            remaining_ious[reference_index] = remaining_ious[:, gt_index] = 0
        return gt_indices
    # A later assignment overwrites an earlier one, so iterate in reverse if the first box wins.
    rows = list(enumerate(ious))
    for gt_index, row in rows[::-1] if stage.rescue == "claim-first-earliest" else rows:
        if stage.rescue == "none" or row.max() == 0 or not (row >= stage.rescue_floor).any():
            continue
        tied_indices = np.flatnonzero(row == row.max())
        if stage.rescue in ("claim-first", "claim-first-earliest"):
            tied_indices = tied_indices[:1]
        gt_indices[tied_indices] = (
            best_gt_indices[tied_indices] if stage.rescue == "own-best" else gt_index
        )
    return gt_indices


def match_atss(gt_boxes, anchors, levels, top_k):
    """Return the gt_index of each anchor under ATSS, or -1."""
    ious = compute_iou_matrix(gt_boxes, anchors)
    centers = (anchors[:, :2] + anchors[:, 2:]) / 2
    scores = np.full(ious.shape, -1.0)
    for gt_index, box in enumerate(gt_boxes):
        distances = np.sqrt(((centers - (box[:2] + box[2:]) / 2) ** 2).sum(axis=1))
        order = np.argsort(distances, kind="stable")
        indices = np.concatenate(
            [order[levels[order] == level][:top_k] for level in np.unique(levels)]
        )
        values = ious[gt_index, indices].astype(float)
        threshold = np.float32(values.mean()) + np.float32(values.std(ddof=1))
        margins = np.hstack([centers[indices] - box[:2], box[2:] - centers[indices]]).min(axis=1)
        positive_indices = indices[(ious[gt_index, indices] >= threshold) & (margins > 0.01)]
        scores[gt_index, positive_indices] = ious[gt_index, positive_indices]
    return np.where(scores.max(axis=0) >= 0, scores.argmax(axis=0), -1)


def generate_all_anchors(grid, image_size):
    """Return every anchor of an input of `image_size`, in the framework's order, and its level.

    test_parity.py compares these with the frameworks' anchors, bit for bit.
    """
    canvas_size = compute_padded_sizes(image_size[:, None], grid.resize)[:, 0]
    steps = grid.build_lattice(image_size[:, None]).steps[:, :, 0]
    anchors, levels = [], []
    for level, stride in enumerate(grid.settings.strides):
        column_count, row_count = np.ceil(canvas_size / stride).astype(int)
        if grid.settings.cells:
            column_count, row_count = grid.recipe.cells[level]
        level_shapes = np.flatnonzero(grid.shape_levels == level)
        rows, columns, positions = np.indices((row_count, column_count, len(level_shapes))).reshape(
            3, -1
        )
        shape_indices = level_shapes[positions]
        (x1, x2), (y1, y2) = (
            grid.compute_edges(
                axis, shape_indices, cells.astype(np.float32), steps[axis, shape_indices]
            )
            for axis, cells in enumerate((columns, rows))
        )
        anchors.append(np.stack([x1, y1, x2, y2], axis=1))
        levels.append(np.full(len(rows), level))
    return np.concatenate(anchors), np.concatenate(levels)


def is_inside_border(grid, anchors, image_size):
    """Return a mask of the `anchors` that `anchors.border` keeps in an input of `image_size`."""
    settings = grid.settings
    if settings.border < 0:
        return np.ones(len(anchors), bool)
    if settings.border_from == "padded":
        image_size = compute_padded_sizes(image_size[:, None], grid.resize)[:, 0]
    high, limits = anchors[:, 2:] - grid.pixel_offset, image_size + settings.border
    high_mask = high <= limits if settings.keep_touching else high < limits
    return ((anchors[:, :2] >= -settings.border) & high_mask).all(axis=1)
