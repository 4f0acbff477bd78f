"""R-CNN's box regressor: ridge regression from proposals' features to their deltas."""

import numpy as np

from deltastats.datasets.proposals.proposal_file import ProposalFile, RowReader
from deltastats.geometry.boxes import compute_iou
from deltastats.geometry.coder import DECODE_CLAMP, decode_deltas, encode_deltas
from deltastats.matching.matches import APPENDED_GT
from deltastats.matching.run import Run
from deltastats.matching.stream import TargetBatch, get_coder_side_offset
from deltastats.stats.box_groups import BoxGroups
from deltastats.stats.collector import RowCollector, collect_stage
from deltastats.stats.moments import to_json_numbers
from deltastats.stats.results import Regression
from deltastats.utils.errors import InputError
from deltastats.utils.ragged import Array, concatenate_columns

FEATURE_NORM = 20
"""Mean L2 norm that R-CNN scales features to. Its λ = 1000 assumes this scale."""
TEST_IMAGE_INTERVAL = 5
"""One in this many images is held out for testing."""
MAX_FEATURE_VALUES = 1 << 30


def predict_ridge(features: Array, deltas: Array, test_features: Array, ridge: float) -> Array:
    """Fit `deltas` (N, 4) to `features` (N, D); return (M, 4) deltas for `test_features`.

    `ridge` is the L2 penalty λ. As in R-CNN, the targets are centered and the bias is penalized.
    R-CNN's target whitening is omitted: ridge regression is linear in the targets, so it cancels
    exactly.
    """
    design = np.column_stack([features, np.ones(len(features))])
    mean = deltas.mean(axis=0)
    use_dual = design.shape[1] > design.shape[0]
    gram = design @ design.T if use_dual else design.T @ design
    gram[np.diag_indices_from(gram)] += ridge
    if use_dual:
        coefficients = design.T @ np.linalg.solve(gram, deltas - mean)
    else:
        coefficients = np.linalg.solve(gram, design.T @ (deltas - mean))
    return test_features @ coefficients[:-1] + coefficients[-1] + mean


class _PositiveCollector(RowCollector):
    """Collects each positive's file row, box index, GT box and proposal box, in file order."""

    def add(self, batch: TargetBatch) -> None:
        assert batch.proposals is not None
        pairs = batch.matches.pairs
        pair_indices = np.flatnonzero(batch.matches.match_types != APPENDED_GT)
        pair_indices = pair_indices[np.argsort(pairs.reference_keys[pair_indices])]
        row_indices = batch.proposals.row_indices[pairs.reference_keys[pair_indices]]
        box_indices = batch.training_box_indices[pair_indices]
        self.parts.append(
            (
                row_indices,
                box_indices,
                batch.gt_boxes[:, pair_indices],
                pairs.reference_boxes[:, pair_indices],
            )
        )


def _read_features(source: RowReader, row_indices: Array) -> Array:
    """Read the features of ascending `row_indices` in blocks, without keeping the other rows."""
    block_size, parts = 4096, []
    row_count = int(row_indices[-1]) + 1
    block_sizes = [block_size] * (row_count // block_size) + [row_count % block_size]
    for start, block in zip(range(0, row_count + 1, block_size), source(block_sizes), strict=True):
        if len(row_indices) * block.shape[1] > MAX_FEATURE_VALUES:
            raise InputError(
                f"`features` has {len(row_indices):,} positives × {block.shape[1]:,} values, over "
                f"the limit of {MAX_FEATURE_VALUES:,} values; save fewer images"
            )
        first, stop = np.searchsorted(row_indices, [start, start + block_size])
        with np.errstate(over="ignore"):
            parts.append(block[row_indices[first:stop] - start].astype(np.float32))
        if not np.isfinite(parts[-1]).all():
            raise InputError("expected finite values in `features`, got NaN or infinity")
    return np.concatenate(parts)


def fit_regressor(
    run: Run, stage_name: str, file: ProposalFile, box_groups: BoxGroups
) -> Regression | None:
    """Fit a ridge regressor to the positives of `file`, and evaluate it on held-out images.

    Return None if fewer than 2 images have positives.
    """
    assert file.read_features is not None
    stage, ridge = run.get_effective_stage(stage_name), run.options.ridge
    # The features were extracted without augmentation.
    (positives,) = collect_stage(
        run.with_options(augment=False), stage_name, lambda: (_PositiveCollector(),)
    )
    row_indices, box_indices, gt_boxes, proposal_boxes = concatenate_columns(positives.parts)
    unique_images, image_indices = np.unique(
        box_groups.image_indices[box_indices], return_inverse=True
    )
    if len(unique_images) < 2:
        return None
    test_mask = image_indices % TEST_IMAGE_INTERVAL == 0
    features = _read_features(file.read_features, row_indices)
    norms = np.sqrt(np.einsum("ij,ij->i", features, features, dtype=np.float64))
    features *= FEATURE_NORM / (norms[~test_mask].mean() or 1)

    # The coder's corners exclude the extra pixel of the legacy (+1) IoU convention.
    pixel_offset = np.array([[0], [0], [1], [1]]) * get_coder_side_offset(stage)
    deltas = encode_deltas(gt_boxes, proposal_boxes, get_coder_side_offset(stage)).astype(
        np.float64
    )
    per_class = stage.normalise != "weights"
    group_indices = (
        box_groups.groups["category"][0][box_indices] if per_class else np.zeros_like(box_indices)
    )
    predicted = np.zeros_like(deltas)
    for group_index in np.intersect1d(group_indices[test_mask], group_indices[~test_mask]):
        train_mask = (group_indices == group_index) & ~test_mask
        group_test_mask = (group_indices == group_index) & test_mask
        predicted[:, group_test_mask] = predict_ridge(
            features[train_mask], deltas.T[train_mask], features[group_test_mask], ridge
        ).T
    predicted[2:] = predicted[2:].clip(-DECODE_CLAMP, DECODE_CLAMP)
    refined_boxes = (decode_deltas(predicted, proposal_boxes - pixel_offset) + pixel_offset)[
        :, test_mask
    ]
    gt_boxes, proposal_boxes = (
        gt_boxes[:, test_mask].astype(np.float64),
        proposal_boxes[:, test_mask],
    )
    with np.errstate(all="ignore"):
        residual = encode_deltas(gt_boxes, refined_boxes, get_coder_side_offset(stage))
    # Round to 6 digits, because later digits depend on the BLAS thread count.
    return Regression(
        ridge=ridge,
        per_class=per_class,
        train_pairs=int((~test_mask).sum()),
        test_pairs=int(test_mask.sum()),
        std_before=to_json_numbers(deltas[:, test_mask].std(axis=1), 6),
        residual_mean=to_json_numbers(residual.mean(axis=1), 6),
        residual_std=to_json_numbers(residual.std(axis=1), 6),
        iou_before=to_json_numbers(compute_iou(gt_boxes, proposal_boxes).mean(), 6),
        iou_after=to_json_numbers(compute_iou(gt_boxes, refined_boxes).mean(), 6),
    )
