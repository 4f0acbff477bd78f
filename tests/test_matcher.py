"""The sparse matchers return exactly the pairs of the dense reference matchers."""

import dense
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import coco_datasets
from support import make_coco

from deltastats.api.measure import open_run
from deltastats.geometry.spatial_index import BoxIndex
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.matching.matchers.anchors import match_anchors
from deltastats.matching.matchers.proposals import Proposals, match_proposals
from deltastats.matching.matches import APPENDED_GT

PRESETS = [
    "torchvision/faster-rcnn",
    "torchvision/ssd300",
    "detectron2/retinanet",
    "mmdet/cascade-rcnn",
    "mmdet/ssd300",
    "original/faster-rcnn",
    "original/ssd300",
]
LOW_QUALITY_RULES = ["none", "own-best", "claim-all", "claim-first"]


def make_images(data, preset, **changes):
    run = open_run(data, preset=preset, **changes)
    return run.recipe, run.augmented_dataset.augment_images(
        np.arange(len(run.training_set.image_indices)), 1
    )[0]


def list_pairs(matches):
    return [
        (box, *reference)
        for batch in matches
        for box, reference in zip(
            batch.images.training_box_indices[batch.pairs.gt_indices],
            batch.pairs.reference_boxes.T,
            strict=True,
        )
    ]


def list_dense_pairs(grid, images, match):
    pairs = []
    for index in range(len(images)):
        image = images[index : index + 1]
        anchors, levels = dense.generate_all_anchors(grid, image.image_sizes[:, 0])
        inside_mask = dense.is_inside_border(grid, anchors, image.image_sizes[:, 0])
        if grid.settings.border_applies == "before":
            anchors, levels, inside_mask = (
                anchors[inside_mask],
                levels[inside_mask],
                inside_mask[inside_mask],
            )
        if len(image.training_box_indices):
            gt_indices = match(image.boxes.T, anchors, levels)
            positive_indices = np.flatnonzero((gt_indices >= 0) & inside_mask)
            pairs += [
                (image.training_box_indices[gt_indices[i]], *anchors[i]) for i in positive_indices
            ]
    return pairs


@settings(max_examples=400)
@given(
    coco_datasets(),
    st.sampled_from(PRESETS),
    st.sampled_from([None, *LOW_QUALITY_RULES, "bipartite"]),
    st.sampled_from([0.25, 0.5, 0.7, 1.0]),
    st.sampled_from([0, 0.3]),
    st.sampled_from([-1, 0, 7]),
    st.sampled_from([0, 0.3, 0.5]),
)
def test_anchor_matcher_equals_dense(data, preset, rescue, iou, min_iou, border, offset):
    name = "rpn" if preset.endswith("rcnn") else "dense"
    settings = {f"stages.{name}.iou": iou, "anchors.offset": offset}
    settings |= (
        {f"stages.{name}.rescue": rescue, f"stages.{name}.rescue_floor": min_iou} if rescue else {}
    )
    settings |= {} if preset == "original/ssd300" else {"anchors.border": border}
    recipe, images = make_images(data, preset, input_size=(150, 210), overrides=settings)
    grid, stage = AnchorGrid(recipe, recipe.anchors), recipe.stages[name]
    expected = list_dense_pairs(
        grid,
        images,
        lambda gt, anchors, _: dense.match_by_iou(dense.compute_iou_matrix(gt, anchors), stage),
    )
    assert sorted(list_pairs(match_anchors(grid, images, stage))) == sorted(expected)


@given(coco_datasets(), st.sampled_from([3, 9, 14]))
def test_atss_equals_dense(data, top_k):
    changes = {"input_size": (150, 210), "overrides": {"stages.dense.top_k": top_k}}
    recipe, images = make_images(data, "mmdet/atss", **changes)
    grid = AnchorGrid(recipe, recipe.anchors)
    expected = list_dense_pairs(grid, images, lambda *args: dense.match_atss(*args, top_k))
    assert sorted(list_pairs(match_anchors(grid, images, recipe.stages["dense"]))) == sorted(
        expected
    )


@settings(max_examples=200)
@given(
    coco_datasets(),
    st.sampled_from(LOW_QUALITY_RULES),
    st.sampled_from([0.2, 0.5, 0.6]),
    st.booleans(),
)
def test_proposal_matcher_equals_dense(data, rescue, iou, strict):
    settings = {"rescue": rescue, "iou": iou, "strict": strict, "rescue_floor": 0.1}
    changes = {f"stages.roi.{key}": value for key, value in settings.items()}
    recipe, images = make_images(
        data, "torchvision/faster-rcnn", overrides=changes | {"resize.mode": "none"}
    )
    stage, rng = recipe.stages["roi"], np.random.default_rng(0)
    # Integer multiples of a box's sides give IoUs of exactly one half.
    sides = np.tile(images.boxes[2:] - images.boxes[:2], (2, 1)).repeat(8, axis=1)
    shifts = rng.choice([-1, -0.5, -0.1, 0, 0, 0, 0, 0.1, 0.5, 1], sides.shape)
    boxes, image_indices = (
        (images.boxes.repeat(8, axis=1) + shifts * sides).astype(np.float32),
        images.box_image_indices.repeat(8),
    )
    boxes[2:] = np.maximum(boxes[2:], boxes[:2])

    spatial_index = BoxIndex(images.boxes, images.box_image_indices, images.image_extents)
    matches = match_proposals(Proposals(boxes, image_indices), images, spatial_index, stage)
    actual, proposal_mask = np.full(len(image_indices), -1), matches.match_types != APPENDED_GT
    actual[matches.pairs.reference_keys[proposal_mask]] = matches.pairs.gt_indices[proposal_mask]
    assert (~proposal_mask).sum() == len(images.training_box_indices)
    for image_index in range(len(images)):
        gt_boxes = images.boxes[:, images.box_image_indices == image_index].T
        expected = dense.match_by_iou(
            dense.compute_iou_matrix(gt_boxes, boxes[:, image_indices == image_index].T), stage
        )
        expected[expected >= 0] += images.box_offsets[image_index]
        assert actual[image_indices == image_index].tolist() == expected.tolist()


@pytest.mark.parametrize("preset", ["torchvision/faster-rcnn", "original/faster-rcnn"])
@pytest.mark.parametrize("seed", range(3))
def test_crowded_image_equals_dense(preset, seed):
    rng = np.random.default_rng(seed)
    sides = np.exp(rng.uniform(0.5, 6.5, (400, 2))).clip(max=[290, 190])
    origins = rng.uniform(0, 1, sides.shape) * ([300, 200] - sides)
    data = make_coco(np.hstack([origins, sides]).tolist(), size=(300, 200))
    recipe, images = make_images(data, preset, input_size=200)
    grid, stage = AnchorGrid(recipe, recipe.anchors), recipe.stages["rpn"]
    assert sides.prod(axis=1).sum() > 25 * 300 * 200
    expected = list_dense_pairs(
        grid,
        images,
        lambda gt, anchors, _: dense.match_by_iou(dense.compute_iou_matrix(gt, anchors), stage),
    )
    assert sorted(list_pairs(match_anchors(grid, images, stage))) == sorted(expected)
