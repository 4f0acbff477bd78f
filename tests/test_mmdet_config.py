"""Conversion of MMDetection settings to a recipe."""

import re
from itertools import pairwise

import msgspec
import pytest
from config_support import (
    FLIP,
    MODELS,
    OLD_FLIP,
    OLD_PAD,
    OLD_RESIZE,
    RESIZE,
    diff_settings,
    format_config,
    load_mmdet_config,
    make_assigner,
    make_component,
    make_version_2_config,
    make_version_3_config,
)
from support import EXAMPLE_PATH

from deltastats import InputError, compute
from deltastats.frameworks.load import read_config
from deltastats.recipe.steps import Steps
from deltastats.recipe.tables import diff_recipes, load_preset

HEAD, GENERATOR = "model.bbox_head", "model.bbox_head.anchor_generator"
TRAINING, DATASET = "model.train_cfg", "train_dataloader.dataset"
ASSIGNER, RCNN = f"{TRAINING}.assigner", f"{TRAINING}.rcnn"
WARP = make_component("Resize", scale=(300, 300))
SSD_STEPS = [make_component("Expand"), make_component("MinIoURandomCrop"), WARP, FLIP]
STOCK = {name: make_version_3_config(name) for name in MODELS}
STOCK["ssd300"] = make_version_3_config("ssd300", SSD_STEPS, [WARP])
# A preset has no class list, and only RoI stages have proposals.
NOT_IN_PRESETS = ("name", "classes", "class_list", "num_classes")


@pytest.mark.parametrize("name", MODELS)
def test_a_stock_config_gives_its_preset(name, tmp_path):
    recipe, stock = load_mmdet_config(tmp_path, STOCK[name]), load_preset(f"mmdet/{name}")
    ignored = NOT_IN_PRESETS if recipe.roi_stages else (*NOT_IN_PRESETS, "proposals")
    assert diff_recipes(recipe, stock, ignored) == []
    loader = recipe.loader
    assert (loader.num_classes, loader.class_list, len(set(loader.classes))) == (80, "default", 80)
    assert loader.classes[9::70] == ("traffic light", "toothbrush")


@pytest.mark.parametrize("name", ["retinanet", "cascade-rcnn"])
def test_both_layouts_of_version_2_give_what_version_3_does(name, tmp_path):
    late = make_version_2_config(name)
    model = dict(late["model"])
    early = late | {"train_cfg": model.pop("train_cfg"), "model": model}
    assert (
        load_mmdet_config(tmp_path, late)
        == load_mmdet_config(tmp_path, early)
        == load_mmdet_config(tmp_path, STOCK[name])
    )


SAMPLER = make_component("RandomSampler", num=100, pos_fraction=0.3, add_gt_as_proposals=False)
CHANGES = {
    "retinanet": [
        (
            {f"{GENERATOR}.strides": [(8, 8)], f"{GENERATOR}.scales_per_octave": 2},
            {"anchors.strides": [8], "anchors.sizes": [[32, 32 * 2**0.5]]},
        ),
        (
            {f"{GENERATOR}.scales": [2, 3], f"{GENERATOR}.base_sizes": [1, 2, 3, 4, 5]},
            {
                "anchors.base_sizes": [1, 2, 3, 4, 5],
                "anchors.sizes": [[2, 3], [4, 6], [6, 9], [8, 12], [10, 15]],
            },
        ),
        ({f"{GENERATOR}.ratios": [3]}, {"anchors.ratios": [[3]]}),
        ({f"{GENERATOR}.center_offset": 0.5}, {"anchors.offset": 0.5}),
        ({f"{GENERATOR}.scale_major": False}, {"anchors.size_major": True}),
        ({f"{TRAINING}.allowed_border": 7}, {"anchors.border": 7}),
        (
            {ASSIGNER: make_assigner(0.6, (0.1, 0.2), min_pos_iou=0.05)},
            {
                "stages.dense.iou": 0.6,
                "stages.dense.background_iou": 0.2,
                "stages.dense.rescue_floor": 0.05,
            },
        ),
        ({f"{ASSIGNER}.match_low_quality": False}, {"stages.dense.rescue": "none"}),
        ({f"{ASSIGNER}.iou_calculator": make_component("mmdet.BboxOverlaps2D")}, {}),
        ({f"{ASSIGNER}.ignore_iof_thr": 0}, {}),
        ({f"{TRAINING}.sampler": make_component("PseudoSampler")}, {}),
        ({f"{TRAINING}.sampler": SAMPLER}, {"stages.dense.cap": 30, "stages.dense.batch": 100}),
        (
            {f"{HEAD}.bbox_coder": make_component("DeltaXYWHBBoxCoder", target_means=[1, 2, 3, 4])},
            {"stages.dense.means": [1, 2, 3, 4]},
        ),
        ({f"{HEAD}.reg_decoded_bbox": True}, {"stages.dense.loss": "boxes"}),
        (
            {f"{HEAD}.loss_bbox": make_component("SmoothL1Loss", beta=0.2, loss_weight=3)},
            {"stages.dense.beta": 0.2, "stages.dense.loss_weight": 3},
        ),
        ({f"{HEAD}.num_classes": 3}, {"loader.num_classes": 3}),
        (
            {f"{DATASET}.metainfo": {"classes": ("b", "a", 7)}},
            {"loader.classes": ["b", "a", "7"], "loader.class_list": "given"},
        ),
        (
            {f"{DATASET}.metainfo": {"classes": "cat"}},
            {"loader.classes": ["cat"], "loader.class_list": "text"},
        ),
        (
            {f"{DATASET}.type": "LVISV1Dataset"},
            {"loader.classes": [], "loader.class_list": "given"},
        ),
        ({f"{DATASET}.indices": 20}, {"loader.indices": 20}),
        ({f"{DATASET}.indices": [3, 1]}, {"loader.indices": [3, 1]}),
        (
            {f"{DATASET}.filter_cfg": {"bbox_min_size": 5}},
            {
                "loader.min_image_side": 0,
                "loader.keep_empty_images": True,
                "loader.voc_min_side": 5,
            },
        ),
        ({"model.data_preprocessor": None}, {"resize.pad_multiple": 1}),
        (
            {
                "model.data_preprocessor.batch_augments": [
                    make_component("BatchFixedSizePad", size=(9, 7))
                ]
            },
            {"resize.pad_size": [7, 9]},
        ),
        (
            {"model.data_preprocessor.batch_augments": [make_component("BatchResize")]},
            {"augment.unsupported": ["BatchResize"]},
        ),
        ({"train_dataloader.sampler": make_component("InfiniteSampler")}, {}),
        (
            {"train_dataloader.sampler": make_component("ClassAwareSampler")},
            {"augment.unsupported": ["ClassAwareSampler"]},
        ),
    ],
    "faster-rcnn": [
        (
            {f"{RCNN}.sampler": SAMPLER},
            {"stages.roi.cap": 30, "stages.roi.batch": 100, "stages.roi.append_truth": False},
        ),
        (
            {f"{RCNN}.sampler": None},
            {"stages.roi.cap": 0, "stages.roi.batch": 0, "stages.roi.append_truth": False},
        ),
        ({f"{TRAINING}.rpn_proposal": {"max_num": 300}}, {"proposals": 300}),
        ({"model.roi_head.bbox_head.num_classes": 2}, {"loader.num_classes": 2}),
        (
            {"model.roi_head.bbox_head.bbox_coder": make_component("DeltaXYWHBBoxCoder")},
            {"stages.roi.weights": [1, 1, 1, 1]},
        ),
    ],
    "atss": [({f"{ASSIGNER}.topk": 5}, {"stages.dense.top_k": 5})],
    "ssd300": [
        ({f"{TRAINING}.smoothl1_beta": 0.5}, {"stages.dense.beta": 0.5}),
        (
            {f"{GENERATOR}.min_sizes": [1, 2, 3, 4, 5, 6], f"{GENERATOR}.max_sizes": [9] * 6},
            {"anchors.sizes": [[size, 9] for size in range(1, 7)]},
        ),
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [(name, *case) for name, cases in CHANGES.items() for case in cases],
)
def test_a_setting_changes_only_its_recipe_keys(name, changes, expected, tmp_path):
    assert (
        diff_settings(
            load_mmdet_config(tmp_path, STOCK[name]),
            load_mmdet_config(tmp_path, STOCK[name], changes),
        )
        == expected
    )


@pytest.mark.parametrize(
    ("size", "min_ratio", "levels", "smallest"),
    [
        (300, 0.2, 6, [30, 60, 111, 162, 213, 264, 315]),
        (512, 0.1, 7, [20, 51, 133, 215, 296, 378, 460, 542]),
        (512, 0.15, 7, [35, 76, 153, 230, 307, 384, 460, 537]),
    ],
)
def test_ssd_sizes_are_those_of_the_paper(size, min_ratio, levels, smallest, tmp_path):
    keys = {"input_size": size, "basesize_ratio_range": (min_ratio, 0.9)}
    keys |= {"strides": [8] * levels, "ratios": [[2]] * levels}
    recipe = load_mmdet_config(
        tmp_path, STOCK["ssd300"], {f"{GENERATOR}.{k}": v for k, v in keys.items()}
    )
    assert recipe.anchors.sizes == tuple(pairwise(smallest))


FAMILIES = {
    ("faster-rcnn", "model.type"): "MaskRCNN HybridTaskCascade MaskScoringRCNN PointRend SCNet "
    "FastRCNN TwoStageDetector",
    ("faster-rcnn", "model.roi_head.type"): "HybridTaskCascadeRoIHead MaskScoringRoIHead "
    "PointRendRoIHead DoubleHeadRoIHead SCNetRoIHead",
    ("faster-rcnn", "model.roi_head.bbox_head.type"): "Shared4Conv1FCBBoxHead ConvFCBBoxHead "
    "BBoxHead DoubleConvFCBBoxHead SCNetBBoxHead",
    ("faster-rcnn", f"{RCNN}.sampler.type"): "IoUBalancedNegSampler",
    ("retinanet", f"{HEAD}.type"): "RetinaSepBNHead AnchorHead",
}


@pytest.mark.parametrize(("name", "key"), FAMILIES)
def test_related_classes_have_the_same_targets(name, key, tmp_path):
    stock = load_mmdet_config(tmp_path, STOCK[name])
    for type_name in FAMILIES[name, key].split():
        assert load_mmdet_config(tmp_path, STOCK[name], {key: type_name}) == stock


def test_a_standalone_rpn_has_no_classes(tmp_path):
    recipe = load_mmdet_config(
        tmp_path, STOCK["faster-rcnn"], {"model.roi_head": None, "model.type": "RPN"}
    )
    assert (list(recipe.stages), recipe.loader.num_classes) == (["rpn"], 0)


CROP = make_component("RandomCrop", crop_size=(600, 400))
CROPPED = {"step": "crop", "smallest": [600, 400], "largest": [600, 400]}
RECIPE_RESIZE = {"step": "resize"}
SMALL = make_component("Resize", scale=500, keep_ratio=True)
RANGE = {"augment.sizes": [[640, 1333], [800, 1333]], "augment.size_sampling": "range"}


def make_fit_step(*sizes):
    return {"step": "resize", "mode": "fit", "sizes": list(sizes)}


def make_resize(type_name, **keys):
    return make_component(type_name, keep_ratio=True, **keys)


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        ([FLIP, RESIZE], {"resize.flip": "before"}),
        ([RESIZE], {"augment.flip": 0}),
        (
            [RESIZE, make_component("RandomFlip", prob=0.6, direction=["vertical", "diagonal"])],
            {"augment.flip": 0, "augment.vertical_flip": 0.3, "augment.diagonal_flip": 0.3},
        ),
        (
            [RESIZE, FLIP, make_component("RandomFlip", prob=[0.2], direction=["vertical"])],
            {"augment.steps": [RECIPE_RESIZE, {"step": "flip", "horizontal": 0, "vertical": 0.2}]},
        ),
        ([SMALL, FLIP], {"augment.sizes": [[500, 500]]}),
        ([make_resize("RandomResize", scale=[(1333, 640), (1333, 800)]), FLIP], RANGE),
        ([make_resize("RandomResize", scale=[(640, 1333), (800, 1333)]), FLIP], RANGE),
        (
            [make_resize("RandomChoiceResize", scales=[(900, 400), 500]), FLIP],
            {"augment.sizes": [[400, 900], [500, 500]]},
        ),
        (
            [make_resize("RandomChoiceResize", scales=[400, 500]), FLIP],
            {"augment.sizes": [[400, 400], [500, 500]]},
        ),
        (
            [make_component("Resize", scale=(640, 480)), FLIP],
            {"resize.mode": "warp", "resize.size": [640, 480]},
        ),
        ([RESIZE | {"clip_object_border": False}, FLIP], {"resize.clip": "never"}),
        ([make_component("Resize", scale_factor=1.0), RESIZE, FLIP], {}),
        ([FLIP], {"resize.mode": "none", "resize.clip": "never", "resize.flip": "before"}),
        ([RESIZE, FLIP, make_component("Pad", size=(1400, 900))], {"resize.pad_size": [1400, 900]}),
        ([RESIZE, FLIP, make_component("Pad", size_divisor=64)], {"resize.pad_multiple": 64}),
        ([RESIZE, FLIP, make_component("Pad", size_divisor=48)], {"augment.unsupported": ["Pad"]}),
        (
            [RESIZE, make_component("Pad", pad_to_square=True), FLIP],
            {
                "augment.flip": 0,
                "augment.steps": [RECIPE_RESIZE, {"step": "pad", "square": True}, {"step": "flip"}],
            },
        ),
        ([RESIZE, make_component("FilterAnnotations"), FLIP], {"resize.min_sides": [1, 1]}),
        (
            [make_component("FilterAnnotations", min_gt_bbox_wh=(2, 3)), RESIZE, FLIP],
            {"augment.steps": [{"step": "filter", "min_sides": [2, 3]}]},
        ),
        ([CROP, RESIZE, FLIP], {"augment.steps": [CROPPED]}),
        (
            [make_resize("RandomResize", scale=(1333, 800), ratio_range=(0.1, 2)), CROP, FLIP],
            {"augment.size_factor": [0.1, 2], "augment.steps": [RECIPE_RESIZE, CROPPED]},
        ),
        (
            [
                make_component(
                    "RandomChoice", transforms=[RESIZE, [SMALL, CROP]], prob=[0.25, 0.75]
                ),
                FLIP,
            ],
            {
                "augment.steps": [
                    {
                        "step": "choice",
                        "options": [
                            [make_fit_step([800, 1333])],
                            [make_fit_step([500, 500]), CROPPED],
                        ],
                        "chances": [0.25, 0.75],
                    }
                ]
            },
        ),
        (
            [
                make_component("AutoAugment", policies=[[CROP], [make_component("Color")]]),
                RESIZE,
                FLIP,
            ],
            {"augment.steps": [{"step": "choice", "options": [[CROPPED], []]}]},
        ),
        (
            [make_component("RandomApply", transforms=CROP, prob=0.25), RESIZE, FLIP],
            {
                "augment.steps": [
                    {"step": "choice", "options": [[CROPPED], []], "chances": [0.25, 0.75]}
                ]
            },
        ),
        ([make_component("RandomApply", transforms=make_component("Color")), RESIZE, FLIP], {}),
        ([make_component("ProposalBroadcaster", transforms=[RESIZE, FLIP])], {}),
        (
            [make_component("Expand", prob=0.3, ratio_range=(1, 2)), RESIZE, FLIP],
            {"augment.zoom_out": 0.3, "augment.zoom_range": [1, 2]},
        ),
        (
            [make_component("MinIoURandomCrop", min_ious=(0.4,), min_crop_size=0.6), RESIZE, FLIP],
            {
                "augment.crop": "every-box",
                "augment.crop_ious": [0, 0.4, 1],
                "augment.crop_min_side": 0.6,
            },
        ),
        (
            [make_component("LoadAnnotations", with_mask=True), RESIZE, FLIP],
            {"loader.masks": "bitmap"},
        ),
        (
            [make_component("LoadAnnotations", with_mask=True, poly2mask=False), RESIZE, FLIP],
            {"loader.masks": "polygon"},
        ),
        (
            [
                make_component("LoadAnnotations"),
                make_component("Albu", transforms=[make_component("Blur")]),
                RESIZE,
                FLIP,
            ],
            {},
        ),
    ],
)
def test_a_pipeline_changes_only_its_recipe_keys(pipeline, expected, tmp_path):
    actual = diff_settings(
        load_mmdet_config(tmp_path, make_version_3_config()),
        load_mmdet_config(tmp_path, make_version_3_config(pipeline=pipeline)),
    )
    if "augment.steps" in expected:  # With their defaults filled in.
        actual, expected = (
            keys | {"augment.steps": msgspec.convert(keys["augment.steps"], Steps)}
            for keys in (actual, expected)
        )
    if "augment.unsupported" in expected:
        actual = {"augment.unsupported": actual["augment.unsupported"]}
    assert actual == expected


@pytest.mark.parametrize(
    ("type_name", "size", "new", "old"),
    [
        ("absolute", (60, 40), [(60, 40), (60, 40)], [(40, 60), (40, 60)]),
        ("absolute_range", (40, 60), [(40, 40), (60, 60)], [(40, 40), (60, 60)]),
        ("relative", (0.6, 0.4), [(0.6, 0.4), (0.6, 0.4)], [(0.4, 0.6), (0.4, 0.6)]),
        ("relative_range", (0.6, 0.4), [(0.4, 0.6), (1, 1)], [(0.4, 0.6), (1, 1)]),
    ],
)
def test_the_versions_order_a_crops_sides_differently(type_name, size, new, old, tmp_path):
    crop = make_component("RandomCrop", crop_type=type_name, crop_size=size, bbox_clip_border=False)
    for config, sides in ((make_version_3_config, new), (make_version_2_config, old)):
        (actual,) = load_mmdet_config(tmp_path, config(pipeline=[crop])).augment.steps
        assert [actual.smallest, actual.largest] == sides
        assert (actual.relative, actual.clip) == (type_name.startswith("relative"), False)


@pytest.mark.parametrize(
    "transform",
    [
        make_component("Mosaic"),
        make_component("AutoAugment"),
        make_component(
            "Albu",
            transforms=[
                make_component(
                    "OneOf", transforms=[make_component("Blur"), make_component("Rotate")]
                )
            ],
        ),
        make_component("Resize", scale_factor=2.0),
        make_component("RandomResize", scale=(9, 9), resize_type="FixScaleResize"),
        make_component("FilterAnnotations", by_mask=True),
        make_component("MinIoURandomCrop", bbox_clip_border=False),
    ],
    ids=lambda transform: transform["type"],
)
def test_an_unsupported_transform_is_reported_and_the_test_size_is_used(transform, tmp_path):
    recipe = load_mmdet_config(tmp_path, make_version_3_config(pipeline=[transform], test=[WARP]))
    assert recipe.augment.unsupported == (transform["type"],)
    assert (recipe.resize.mode, recipe.resize.size, recipe.resize.clip) == (
        "warp",
        (300, 300),
        "after",
    )


def test_the_test_size_comes_from_test_then_val_then_training(tmp_path):
    config = make_version_3_config(
        pipeline=[make_resize("RandomChoiceResize", scales=[600, 700, 400])]
    )
    config["val_dataloader"] = make_version_3_config(test=[SMALL])["test_dataloader"]
    for key, size in (
        ("", (800, 1333)),
        ("test_dataloader", (500, 500)),
        ("val_dataloader", (700, 700)),
    ):
        config[key or "unused"] = None
        assert load_mmdet_config(tmp_path, config).resize.size == size


def make_version_2_pipeline(**keys):
    return [make_component("Resize", **keys), OLD_FLIP, OLD_PAD]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"pipeline": make_version_2_pipeline(img_scale=[(640, 1333), (1333, 800)])}, RANGE),
        (
            {
                "pipeline": make_version_2_pipeline(
                    img_scale=[(9, 4), (9, 5)], multiscale_mode="value"
                )
            },
            {"augment.sizes": [[4, 9], [5, 9]]},
        ),
        (
            {
                "pipeline": make_version_2_pipeline(
                    img_scale=(1333, 800), ratio_range=(0.5, 2), bbox_clip_border=False
                )
            },
            {"augment.size_factor": [0.5, 2], "resize.clip": "never"},
        ),
        (
            {"pipeline": make_version_2_pipeline(img_scale=(400, 300), keep_ratio=False)},
            {"resize.mode": "warp", "resize.size": [400, 300]},
        ),
        (
            {"pipeline": [OLD_RESIZE, make_component("Pad", size=(900, 1400)), OLD_FLIP]},
            {"resize.pad_size": [1400, 900], "resize.pad_multiple": 1},
        ),
        ({"pipeline": [OLD_RESIZE, make_component("RandomFlip"), OLD_PAD]}, {"augment.flip": 0}),
        ({"classes": ("a",)}, {"loader.classes": ["a"], "loader.class_list": "given"}),
        ({"filter_empty_gt": False}, {"loader.keep_empty_images": True}),
        ({"min_size": 4}, {"loader.voc_min_side": 4}),
    ],
)
def test_version_2_data_keys_are_converted(keys, expected, tmp_path):
    assert (
        diff_settings(
            load_mmdet_config(tmp_path, make_version_2_config()),
            load_mmdet_config(tmp_path, make_version_2_config(**keys)),
        )
        == expected
    )


def test_version_2_undoes_a_flip_with_the_next_one(tmp_path):
    recipe = load_mmdet_config(
        tmp_path, make_version_2_config(pipeline=[OLD_RESIZE, OLD_FLIP, OLD_FLIP])
    )
    assert (recipe.augment.flip, recipe.augment.steps) == (0, ())
    assert "undo each other" in recipe.assumptions[0]
    mixed = [OLD_FLIP, make_component("AutoAugment", policies=[[OLD_FLIP], [OLD_RESIZE]])]
    assert load_mmdet_config(
        tmp_path, make_version_2_config(pipeline=mixed)
    ).augment.unsupported == ("RandomFlip",)


@pytest.mark.parametrize(("loss", "cap"), [("FocalLoss", 0), ("CrossEntropyLoss", 30)])
def test_version_2_does_not_sample_under_focal_loss(loss, cap, tmp_path):
    changes = {f"{TRAINING}.sampler": SAMPLER, f"{HEAD}.loss_cls": make_component(loss)}
    assert load_mmdet_config(tmp_path, make_version_2_config(), changes).stages["dense"].cap == cap
    assert load_mmdet_config(tmp_path, make_version_3_config(), changes).stages["dense"].cap == 30


def test_only_version_3_measures_the_border_from_the_padding(tmp_path):
    padded = load_mmdet_config(tmp_path, make_version_3_config("cascade-rcnn", [RESIZE, OLD_PAD]))
    assert padded.anchors.border_from == "padded"
    assert (
        load_mmdet_config(tmp_path, make_version_2_config("cascade-rcnn")).anchors.border_from
        == "image"
    )


def test_dataset_wrappers_are_flattened(tmp_path):
    base_dataset = make_version_3_config(pipeline=[RESIZE])["train_dataloader"]["dataset"]
    stock = load_mmdet_config(tmp_path, make_version_3_config())

    def diff_wrapped_dataset(dataset):
        return diff_settings(
            stock, load_mmdet_config(tmp_path, make_version_3_config(), {DATASET: dataset})
        )

    mixed = make_component("MultiImageMixDataset", dataset=base_dataset, pipeline=[FLIP])
    joined = make_component("ConcatDataset", datasets=[mixed, mixed])
    assert (
        diff_wrapped_dataset(make_component("RepeatDataset", dataset=joined, pipeline=[CROP])) == {}
    )
    balanced = make_component("ClassBalancedDataset", dataset=mixed)
    assert diff_wrapped_dataset(balanced) == {"augment.unsupported": ["ClassBalancedDataset"]}
    with pytest.raises(InputError, match="different pipelines"):
        diff_wrapped_dataset(make_component("ConcatDataset", datasets=[mixed, base_dataset]))
    old = make_version_2_config()
    assert load_mmdet_config(tmp_path, old, {"data.train": [old["data"]["train"]] * 2}) == stock


@pytest.mark.parametrize("config", [make_version_2_config, make_version_3_config])
def test_a_voc_data_set_has_its_twenty_classes(config, tmp_path):
    loader = load_mmdet_config(tmp_path, config(type="VOCDataset")).loader
    assert (len(set(loader.classes)), loader.classes[::19]) == (20, ("aeroplane", "tvmonitor"))
    assert (loader.class_list, loader.voc_shift, loader.difficult) == ("default", "all", "drop")


def test_classes_from_a_file_make_it_an_input(tmp_path):
    (tmp_path / "classes.txt").write_bytes(b"nut\r\nhex bolt\r\n")
    for config in (
        make_version_2_config(classes="/old/classes.txt"),
        make_version_3_config(metainfo={"classes": "classes.txt"}),
    ):
        assert load_mmdet_config(tmp_path, config).loader.classes == ("nut", "hex bolt")
        assert tmp_path / "classes.txt" in read_config(tmp_path / "config.py").paths


MASKED_CROP = [make_component("LoadAnnotations", with_mask=True), CROP | {"recompute_bbox": True}]


@pytest.mark.parametrize(
    ("changes", "assumed"),
    [
        ({f"{DATASET}.type": "BoltDataset"}, "would, of every category"),
        ({f"{RCNN}.sampler.type": "OHEMSampler"}, "than OHEMSampler keeps"),
        ({f"{DATASET}.pipeline": MASKED_CROP}, "left of their masks"),
        ({"data": {"train": {}}}, "is unused"),
    ],
)
def test_assumptions_are_reported(changes, assumed, tmp_path):
    (sentence,) = load_mmdet_config(tmp_path, STOCK["faster-rcnn"], changes).assumptions
    assert assumed in sentence


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("retinanet", f"{HEAD}.type", "FCOSHead", "FCOSHead.*annotations alone"),
        ("retinanet", "model.type", "YOLOX", "YOLOX"),
        ("retinanet", "model.type", None, "model.type is missing"),
        ("retinanet", f"{HEAD}.target_stds", [1] * 4, "MMDetection 1"),
        ("retinanet", f"{HEAD}.bbox_coder", make_component("TBLRBBoxCoder"), "TBLRBBoxCoder"),
        ("retinanet", f"{GENERATOR}.type", "LegacyAnchorGenerator", "LegacyAnchorGenerator"),
        ("retinanet", f"{GENERATOR}.centers", [(1, 1)], "centers"),
        ("retinanet", f"{GENERATOR}.strides", [(8, 4)], "strides"),
        ("retinanet", f"{GENERATOR}.strides", "8", "strides: Expected"),
        ("retinanet", f"{GENERATOR}.scales_per_octave", 10**9, "at most 64"),
        ("retinanet", f"{GENERATOR}.ratios", [-1], "anchors.ratios"),
        ("retinanet", f"{ASSIGNER}.type", "SimOTAAssigner", "SimOTAAssigner"),
        ("retinanet", f"{ASSIGNER}.ignore_iof_thr", 0.5, "ignore_iof_thr.*set it to -1"),
        ("retinanet", f"{ASSIGNER}.iou_calculator", {"dtype": "fp16"}, "dtype"),
        ("retinanet", f"{ASSIGNER}.perm_repeat_gt_cfg", {"iou_thr": 1}, "perm_repeat_gt_cfg"),
        ("retinanet", f"{TRAINING}.sampler", make_component("OHEMSampler"), "OHEMSampler"),
        ("retinanet", f"{TRAINING}.sampler", SAMPLER | {"add_gt_as_proposals": True}, "add_gt"),
        ("retinanet", f"{DATASET}.type", "OpenImagesDataset", "OpenImagesDataset"),
        ("retinanet", f"{DATASET}.metainfo", {"classes": "gone.txt"}, "gone.txt"),
        ("retinanet", f"{DATASET}.pipeline", [FLIP | {"direction": "up"}], "direction"),
        ("retinanet", "train_dataloader", None, "no training dataset"),
        ("atss", f"{ASSIGNER}.alpha", 0.8, "alpha"),
        ("atss", f"{HEAD}.bbox_coder.target_stds", [1, 1, 0, 1], "target_stds"),
        ("ssd300", f"{GENERATOR}.scale_major", True, "scale_major"),
        ("ssd300", f"{GENERATOR}.input_size", 400, "basesize_ratio_range"),
        ("faster-rcnn", "model.roi_head.type", "GridRoIHead", "GridRoIHead"),
        ("faster-rcnn", "model.rpn_head.type", "GARPNHead", "GARPNHead"),
        ("faster-rcnn", "model.roi_head.bbox_head.type", "SABLHead", "SABLHead"),
        ("faster-rcnn", "model.roi_head.bbox_head.with_reg", False, "with_reg"),
        ("faster-rcnn", f"{RCNN}.sampler.type", "ScoreHLRSampler", "ScoreHLRSampler"),
        ("cascade-rcnn", RCNN, [], "0 entries for 3 box heads"),
    ],
)
def test_an_unsupported_setting_error_names_the_cause_and_a_remedy(
    name, key, value, message, tmp_path
):
    with pytest.raises(InputError, match=message) as error:
        load_mmdet_config(tmp_path, STOCK[name], {key: value})
    assert re.search(
        r"; (add|correct|give|it acts|make|other|put|set|use) [^;]*$", str(error.value)
    )


def test_an_exported_snippet_reads_back(tmp_path):
    stock = format_config(STOCK["cascade-rcnn"])
    (tmp_path / "base.py").write_text(stock)
    changes = {"anchor_ratios": [1, 3], "iou": {"roi2": 0.65}, "input_size": 600}
    report = compute(EXAMPLE_PATH, preset="mmdet/cascade-rcnn", augment=False, **changes)
    for start in (stock, "_base_ = 'base.py'\n"):
        recipe = load_mmdet_config(tmp_path, start + report.export("mmdet"))
        assert (recipe.anchors.ratios, recipe.resize.size) == (((1, 3),), (600, 1333))
        assert [stage.iou for stage in recipe.stages.values()] == [0.7, 0.5, 0.65, 0.7]
    with pytest.raises(InputError, match="needs Python"):
        load_mmdet_config(
            tmp_path, f"{stock}import hook\nhook.change(model)\n{report.export('mmdet')}"
        )


@pytest.fixture(scope="module")
def snippet():
    options = {"anchor_ratios": [1, 3], "input_size": 600, "augment": False}
    return compute(EXAMPLE_PATH, preset="mmdet/retinanet", **options).export("mmdet")


def test_a_snippet_is_recognized_after_reformatting_but_not_after_an_edit(snippet, tmp_path):
    stock = format_config(STOCK["retinanet"])
    reformatted = snippet.replace("'_base_'", '"_base_"').replace("Set a dotted", "\n Set a")
    assert load_mmdet_config(tmp_path, stock + reformatted).anchors.ratios == ((1, 3),)
    with pytest.raises(InputError, match="needs Python"):
        load_mmdet_config(tmp_path, stock + snippet.replace("parent[name] = value", "pass"))


def test_a_snippet_tolerates_an_unresolved_value_that_it_does_not_need(snippet, tmp_path):
    unresolved = "import os\ntrain_dataloader['dataset']['data_root'] = os.environ['ROOT']\n"
    recipe = load_mmdet_config(tmp_path, format_config(STOCK["retinanet"]) + unresolved + snippet)
    assert recipe.resize.size == (600, 1333)


def test_a_failing_snippet_assertion_is_reported(snippet, tmp_path):
    with pytest.raises(InputError, match="snippet fails: this needs MMDetection 3"):
        load_mmdet_config(tmp_path, format_config(make_version_2_config()) + snippet)
