"""The sparse matcher with the anchor generators of effdet and TensorFlow."""

import dense
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import coco_datasets
from support import DATA_DIRECTORY, make_coco

import deltastats
from deltastats.api.measure import open_run
from deltastats.matching.anchors.grid import AnchorGrid
from deltastats.matching.matchers.anchors import match_anchors
from deltastats.utils.errors import InputError

CONFIGS = DATA_DIRECTORY / "configs/tensorflow"
DETECTORS = [
    {"preset": "effdet/d0"},
    {"preset": "torchvision/ssdlite320"},
    {"preset": "tensorflow/ssd-fpnlite320"},
    {"preset": "tensorflow/faster-rcnn"},
    {"config": CONFIGS / "ssd-mobilenet.config"},
    {"config": CONFIGS / "ssd-padded.config"},
    {"config": CONFIGS / "faster-rcnn-clipped.config"},
    {"config": CONFIGS / "faster-rcnn-fpn.config"},
    {
        "preset": "mmdet/cascade-rcnn",
        "overrides": {"anchors.border_from": "padded", "resize.clip": "never"},
    },
]


@settings(max_examples=200)
@given(coco_datasets(), st.sampled_from(DETECTORS))
def test_sparse_matcher_equals_dense_matcher(data, detector):
    run = open_run(data, input_size=(150, 210), **detector)
    if not len(run.training_set.image_indices):
        return
    images, _ = run.augmented_dataset.augment_images(
        np.arange(len(run.training_set.image_indices)), 1
    )
    grid = AnchorGrid(run.recipe, run.recipe.anchors)
    stage = run.recipe.stages[run.recipe.anchor_stage]
    expected = []
    for image in (images[index : index + 1] for index in range(len(images))):
        anchors, _ = dense.generate_all_anchors(grid, image.image_sizes[:, 0])
        anchors = anchors[dense.is_inside_border(grid, anchors, image.image_sizes[:, 0])]
        gt_indices = dense.match_by_iou(dense.compute_iou_matrix(image.boxes.T, anchors), stage)
        expected += [
            (image.training_box_indices[gt_indices[i]], *anchors[i])
            for i in np.flatnonzero(gt_indices >= 0)
        ]
    actual = [
        (gt_index, *anchor)
        for matches in match_anchors(grid, images, stage)
        for gt_index, anchor in zip(
            matches.images.training_box_indices[matches.pairs.gt_indices],
            matches.pairs.reference_boxes.T,
            strict=True,
        )
    ]
    assert sorted(actual) == sorted(expected)


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("effdet/d0", {"resize.mode": "fit"}, "stretched anchors need one fixed size"),
        ("torchvision/ssd300", {"augment.size_factor": [1, 2]}, "need one fixed size"),
        ("mmdet/retinanet", {"anchors.clip": True}, "clipped anchors need one fixed size"),
        (
            "tensorflow/faster-rcnn",
            {"anchors.clip": True},
            "requires a negative anchors.border, got 0",
        ),
        ("tensorflow/ssd-fpnlite320", {"resize.arithmetic": "float32"}, "require each other"),
        ("tensorflow/ssd-fpnlite320", {"anchors.border": 0}, "not supported"),
    ],
)
def test_incompatible_anchor_settings_raise_input_error(preset, overrides, message):
    with pytest.raises(InputError, match=message):
        deltastats.compute(make_coco([[9, 9, 50, 50]]), preset=preset, overrides=overrides)
