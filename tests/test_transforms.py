"""Augmentation steps, against their definitions."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXAMPLE_PATH, make_coco

import deltastats
from deltastats.api.measure import open_run
from deltastats.recipe.tables import list_preset_names
from deltastats.utils.errors import InputError

BOX = [100, 40, 200, 120]
NO_TRANSFORMS = {"resize.mode": "none", "augment.flip": 0}
PASS_COUNT = 2000


def augment_single_image(
    *boxes,
    steps=(),
    preset="mmdet/retinanet",
    pass_count=PASS_COUNT,
    base=NO_TRANSFORMS,
    **overrides,
):
    """Return augmented copies of a 640×480 image. In `overrides`, __ represents a dot."""
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    settings = base | {"augment.steps": steps} | dotted
    run = open_run(make_coco(list(boxes) or [BOX]), preset=preset, overrides=settings)
    return run.augmented_dataset.augment_images(np.arange(1), pass_count)


def compute_frequencies(columns):
    """Return the relative frequency of each distinct column."""
    values, counts = np.unique(np.round(columns, 2), axis=1, return_counts=True)
    return dict(zip(map(tuple, values.T.tolist()), counts / counts.sum(), strict=True))


def compute_crop_windows(images, transforms):
    """Return the (4, V) region of the original image that each augmented image shows."""
    full_windows = np.concatenate([np.zeros_like(images.image_extents), images.image_extents])
    return transforms.to_original(full_windows, np.arange(len(images)))


@pytest.mark.parametrize(
    "preset", [name for name in list_preset_names() if name != "original/rcnn"]
)
def test_every_preset_flips_half_of_the_passes(preset):
    flip_only = {"augment.zoom_out": 0, "augment.crop": "none", "augment.size_factor": [1, 1]}
    images, transforms = augment_single_image(preset=preset, pass_count=24, base=flip_only)
    width = images.image_sizes[0].take(images.box_image_indices)
    center = (images.pixel_boxes[0] + images.pixel_boxes[2]) / 2 / width
    assert sorted(center) == pytest.approx([200 / 640] * 12 + [440 / 640] * 12, abs=0.003)
    assert (center > 0.5).tolist() == transforms.flip_mask[0].tolist()


def test_flipping_cancels_a_mean_offset():
    data = make_coco(*[[[0, 100 + n, 100, 120]] for n in range(50)])
    options = {"preset": "torchvision/ssdlite320", "overrides": {"augment.crop": "none"}}
    assert abs(deltastats.compute(data, augment=False, **options).stages[0].mean[0]) > 0.01
    assert abs(deltastats.compute(data, **options).stages[0].mean[0]) < 0.002


def test_flips_are_exclusive_within_a_step_and_independent_between_steps():
    unflipped, horizontal, vertical, diagonal = (
        (100, 40, 300, 160),
        (340, 40, 540, 160),
        (100, 320, 300, 440),
        (340, 320, 540, 440),
    )
    flips = {"augment__flip": 0.3, "augment__vertical_flip": 0.2, "augment__diagonal_flip": 0.1}
    data = make_coco(*[[BOX]] * PASS_COUNT)
    settings = NO_TRANSFORMS | {key.replace("__", "."): value for key, value in flips.items()}
    images, _ = open_run(data, overrides=settings).augmented_dataset.augment_images(
        np.arange(PASS_COUNT), 2
    )
    expected = {unflipped: 0.4, horizontal: 0.3, vertical: 0.2, diagonal: 0.1}
    assert compute_frequencies(images.boxes) == pytest.approx(expected, abs=0.03)

    steps = [{"step": "flip"}, {"step": "flip", "horizontal": 0, "vertical": 0.5}]
    run = open_run(data, overrides=NO_TRANSFORMS | {"augment.steps": steps})
    images, _ = run.augmented_dataset.augment_images(np.arange(PASS_COUNT), 2)
    assert compute_frequencies(images.boxes) == pytest.approx(
        dict.fromkeys(expected, 0.25), abs=0.03
    )


@pytest.mark.parametrize(
    ("crop", "min_size", "max_size"),
    [
        ({"smallest": [300, 200]}, [300, 200], [300, 200]),
        ({"smallest": [300, 900]}, [300, 480], [300, 480]),
        ({"smallest": [470, 470], "largest": [500, 500]}, [470, 470], [500, 480]),
        ({"smallest": [0.5, 0.251], "relative": True}, [320, 120], [320, 120]),
        ({"smallest": [0.9, 0.95], "largest": [1, 1], "relative": True}, [576, 456], [640, 480]),
    ],
)
def test_crop_covers_its_size_and_position_ranges(crop, min_size, max_size):
    images, transforms = augment_single_image(steps=[{"step": "crop"} | crop])
    assert (images.image_sizes.min(axis=1).tolist(), images.image_sizes.max(axis=1).tolist()) == (
        min_size,
        max_size,
    )
    assert images.image_sizes.mean(axis=1) == pytest.approx(
        np.mean([min_size, max_size], axis=0), abs=1.5
    )
    windows = compute_crop_windows(images, transforms)
    assert windows[:2].min(axis=1).tolist() == [0, 0]
    assert windows[2:].max(axis=1).tolist() == [640, 480]


@pytest.mark.parametrize("clip", [True, False])
def test_crop_keeps_intersecting_boxes(clip):
    steps = [{"step": "crop", "smallest": [150, 150], "clip": clip}]
    images, transforms = augment_single_image(steps=steps, resize__clip="never")
    shifted_boxes = np.array([[100], [40], [300], [160]]) - np.tile(
        compute_crop_windows(images, transforms)[:2], (2, 1)
    )
    clipped_boxes = shifted_boxes.clip(0, 150)
    intersecting_mask = (clipped_boxes[2:] > clipped_boxes[:2]).all(axis=0)
    assert images.box_image_indices.tolist() == np.flatnonzero(intersecting_mask).tolist()
    assert (
        images.boxes.tolist()
        == (clipped_boxes if clip else shifted_boxes)[:, intersecting_mask].tolist()
    )


def test_choice_applies_one_option_with_its_probability():
    def make_warp_step(side):
        return {"step": "resize", "mode": "warp", "sizes": [[side, side]]}

    inner = {
        "step": "choice",
        "options": [
            [make_warp_step(160)],
            [make_warp_step(320), {"step": "flip", "horizontal": 1}],
        ],
    }
    outer = {"step": "choice", "options": [[], [inner]], "chances": [0.2, 0.8]}
    run = open_run(
        make_coco(*[[BOX]] * PASS_COUNT), overrides=NO_TRANSFORMS | {"augment.steps": [outer]}
    )
    images, transforms = run.augmented_dataset.augment_images(np.arange(PASS_COUNT), 2)
    actual = compute_frequencies(
        np.concatenate([images.image_sizes[:1], images.boxes[::2], transforms.flip_mask[:1]])
    )
    expected = {(640, 100, 300, 0): 0.2, (160, 25, 75, 0): 0.4, (320, 170, 270, 1): 0.4}
    assert actual == pytest.approx(expected, abs=0.03)


def test_resize_is_last_unless_listed_in_steps():
    crop, fit = {"step": "crop", "smallest": [200, 100]}, {"augment.flip": 0}
    assert set(
        compute_frequencies(augment_single_image(steps=[crop], base=fit)[0].image_sizes)
    ) == {(1333, 667)}
    assert set(
        compute_frequencies(
            augment_single_image(steps=[{"step": "resize"}, crop], base=fit)[0].image_sizes
        )
    ) == {(200, 100)}


def test_padding_stays_right_and_bottom_after_a_flip():
    images, _ = augment_single_image(
        steps=[{"step": "pad", "size": [700, 0], "square": True}], augment__flip=1
    )
    assert set(compute_frequencies(np.concatenate([images.image_sizes, images.boxes]))) == {
        (700, 700, 340, 40, 540, 160)
    }


def test_turn_rotates_counterclockwise():
    images, _ = augment_single_image(steps=[{"step": "turn"}], pass_count=1)
    assert images.image_sizes.ravel().tolist() == [480, 640]
    assert images.boxes.ravel().tolist() == [40, 340, 160, 540]


def test_filter_uses_box_sizes_at_its_position_in_the_pipeline():
    resize_step = {"step": "resize", "mode": "warp", "sizes": [[64, 48]]}
    filter_step = {"step": "filter", "min_sides": [5, 5]}
    assert (
        len(
            augment_single_image(
                BOX, [9, 9, 40, 90], steps=[filter_step, resize_step], pass_count=1
            )[0].box_image_indices
        )
        == 2
    )
    assert (
        len(
            augment_single_image(
                BOX, [9, 9, 40, 90], steps=[resize_step, filter_step], pass_count=1
            )[0].box_image_indices
        )
        == 1
    )


def test_unclipped_box_can_extend_outside_the_image():
    images, _ = augment_single_image([600, -20, 90, 60], pass_count=1, resize__clip="never")
    assert images.boxes.ravel().tolist() == [600, -20, 690, 40]


def test_overlapping_size_ranges_limit_the_short_side_by_the_smaller_draw():
    ranges = {"augment.sizes": [[100, 100], [400, 400]], "augment.size_sampling": "range"}
    images, _ = augment_single_image(base=ranges)
    draws = np.sort(np.random.default_rng(0).integers(100, 401, (2, 100_000)), axis=0)
    assert images.image_sizes[1].mean() == pytest.approx(
        np.minimum(draws[0], draws[1] * 0.75).mean(), 0.02
    )


def test_cover_crop_satisfies_its_constraints():
    crop = {"step": "cover-crop", "cover": 0.9, "aspect_range": [0.5, 1], "area_range": [0.2, 0.5]}
    images, transforms = augment_single_image(
        BOX, [250, 150, 300, 300], steps=[crop | {"keep_from": 0.6}]
    )
    windows, (width, height) = compute_crop_windows(images, transforms), images.image_sizes
    assert (width / height).min() > 0.49 and (width / height).max() <= 1
    assert (width * height).min() >= 0.2 * 640 * 480 and (width * height).max() <= 0.5 * 640 * 480
    boxes = np.array([[100, 40, 300, 160], [250, 150, 550, 450]])[:, :, None]
    overlaps = (np.minimum(boxes[:, 2:], windows[2:]) - np.maximum(boxes[:, :2], windows[:2])).clip(
        0
    )
    covered_fractions = overlaps.prod(axis=1) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    assert covered_fractions.max(axis=0).min() >= 0.9
    assert (
        np.bincount(images.box_image_indices).tolist()
        == (covered_fractions >= 0.6).sum(axis=0).tolist()
    )


def test_unsatisfiable_cover_crop_leaves_the_image_uncropped():
    images, _ = augment_single_image(
        [0, 0, 640, 480], steps=[{"step": "cover-crop", "area_range": [0.1, 0.5]}]
    )
    assert set(compute_frequencies(images.image_sizes)) == {(640, 480)}


def test_ssd_shorthand_keys_and_steps_agree_in_distribution():
    steps = {"augment.zoom_out": 0, "augment.crop": "none"}
    steps["augment.steps"] = [{"step": "zoom-out"}, {"step": "iou-crop"}]
    by_keys, by_steps = (
        deltastats.compute(EXAMPLE_PATH, preset="mmdet/ssd300", overrides=overrides).stages[0]
        for overrides in ({}, steps)
    )
    assert by_steps.positives == pytest.approx(by_keys.positives, rel=0.03)
    assert by_steps.std == pytest.approx(by_keys.std, rel=0.03)


SIMPLE_STEPS = st.sampled_from(
    [
        {"step": "flip", "horizontal": 0.3, "vertical": 0.3, "diagonal": 0.3},
        {"step": "resize"},
        {"step": "resize", "mode": "warp", "sizes": [[300, 500]], "size_factor": [0.5, 2]},
        {"step": "crop", "smallest": [0.5, 0.7], "relative": True},
        {"step": "crop", "smallest": [200, 200], "largest": [500, 500], "clip": False},
        {"step": "turn"},
        {"step": "zoom-out"},
        {"step": "iou-crop", "rule": "any-box"},
        {"step": "cover-crop", "cover": 0.3},
        {"step": "pad", "square": True},
        {"step": "filter", "min_sides": [30, 30]},
    ]
)
STEPS = st.recursive(
    st.lists(SIMPLE_STEPS, max_size=3),
    lambda inner: st.builds(
        lambda before, options: [*before, {"step": "choice", "options": options}],
        inner,
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=5,
)


@settings(max_examples=120)
@given(
    STEPS, st.sampled_from(["mmdet/retinanet", "tensorflow/faster-rcnn", "original/faster-rcnn"])
)
def test_inverse_transform_recovers_the_visible_part_of_each_box(steps, preset):
    boxes = np.array([BOX, [400, 300, 20, 150], [0, 0, 640, 480]])
    images, transforms = augment_single_image(
        *boxes.tolist(), steps=steps, preset=preset, pass_count=12, base={}
    )
    recovered_boxes = transforms.to_original(images.boxes, images.box_image_indices)
    x, y, w, h = boxes.T.take(images.training_box_indices, axis=1)
    # An inclusive corner is the index of the last pixel, which resizing scales.
    tolerance = 0.01 if preset != "original/faster-rcnn" else 1.01
    assert (recovered_boxes[:2] >= np.stack([x, y]) - tolerance).all()
    assert (recovered_boxes[2:] <= np.stack([x + w, y + h]) + tolerance).all()
    if "crop" not in str(steps) and not transforms.recipe.pixel_offset:
        assert recovered_boxes == pytest.approx(np.stack([x, y, x + w, y + h]), abs=0.01)


@settings(max_examples=40)
@given(STEPS)
def test_steps_round_trip_through_toml(tmp_path_factory, steps):
    recipe = open_run(make_coco([BOX]), overrides={"augment.steps": steps}).recipe
    path = tmp_path_factory.mktemp("recipe") / "steps.toml"
    deltastats.Recipe.from_spec(recipe).save(path)
    assert deltastats.Recipe.load(path).augment == recipe.augment


def test_results_do_not_depend_on_the_order_of_images(example):
    reversed_dataset = example | {"images": example["images"][::-1]}
    first, second = (
        deltastats.compute(d, preset="effdet/d0").stages[0] for d in (example, reversed_dataset)
    )
    assert (first.positives, first.std) == (second.positives, second.std)


def test_input_size_rescales_the_last_resize_and_later_crops():
    early = {"step": "resize", "sizes": [[400, 4200]]}
    late = {"step": "resize", "sizes": [[480, 1333], [800, 1333]]}
    crop = {"step": "crop", "smallest": [300, 200]}
    base = open_run(
        make_coco([BOX]),
        overrides={"augment.steps": [{"step": "choice", "options": [[early, crop, late]]}, crop]},
    ).recipe
    changed = open_run(make_coco([BOX]), config=base, input_size=400).recipe
    assert msgspec.json.decode(msgspec.json.encode(changed.augment.steps)) == [
        {"step": "choice", "options": [[early, crop, {"step": "resize"}]]},
        {"step": "crop", "smallest": [150, 100]},
    ]


def test_effdet_crop_size_equals_input_size():
    run = open_run(make_coco([BOX]), preset="effdet/d0", input_size=(768, 384))
    assert run.augmented_dataset.augment_images(np.arange(1), 200)[0].image_sizes.max(
        axis=1
    ).tolist() == [768, 384]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"step": "rotate"}, r"augment.steps\[0\].step.*rotate"),
        ({"step": "crop", "size": [5, 5]}, "size"),
        ({"step": "crop", "smallest": [5]}, r"\[width, height\]"),
        ({"step": "crop", "smallest": [9, 9], "largest": [5, 20]}, "larger than"),
        ({"step": "crop", "smallest": [300, 300], "relative": True}, "fractions of at most 1"),
        ({"step": "choice", "options": [[], []], "chances": [0.2, 0.2]}, "sum to 1"),
        ({"step": "iou-crop", "ious": [0.5]}, "must include 1"),
        ({"step": "resize", "mode": "inside"}, 'does not support mode "inside"'),
    ],
)
def test_invalid_step_raises_input_error(step, message):
    with pytest.raises(InputError, match=message):
        deltastats.compute(make_coco([BOX]), overrides={"augment.steps": [step]})


def test_steps_that_exceed_a_fixed_canvas_raise_input_error():
    with pytest.raises(InputError, match="built for 512×512"):
        deltastats.compute(
            make_coco([BOX]), preset="effdet/d0", overrides={"augment.steps": [{"step": "resize"}]}
        )


def test_size_sampling_choice_and_range():
    sizes = {"augment__sizes": [[400, 999], [409, 999]], "resize__mode": "fit"}
    choice_sizes, range_sizes = (
        set(augment_single_image(augment__size_sampling=sampling, **sizes)[0].image_sizes[1])
        for sampling in ("choice", "range")
    )
    assert (choice_sizes, range_sizes) == ({400, 409}, set(range(400, 410)))


def test_caffe_crop_aspect_ratio_spans_half_to_two():
    crop = {"augment__crop": "any-box", "augment__crop_ious": [0, 1]}
    width, height = augment_single_image([0, 0, 640, 480], **crop)[0].image_sizes / [[640], [480]]
    assert np.quantile(width / height, [0, 1]) == pytest.approx([0.5, 2], abs=0.06)
