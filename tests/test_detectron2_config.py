"""Conversion of Detectron2 settings to a recipe."""

import re

import pytest
import yaml
from config_support import diff_settings, override_keys

from deltastats import InputError, Recipe
from deltastats.frameworks.config_eval import values
from deltastats.frameworks.load import read_config
from deltastats.recipe.tables import diff_recipes, load_preset

FPN = """
MODEL:
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  FPN: {IN_FEATURES: [res2, res3, res4, res5]}
  ANCHOR_GENERATOR:
    SIZES: !!python/object/apply:eval ["[[x * 2**3] for x in [4, 8, 16, 32, 64]]"]
  RPN: {IN_FEATURES: !!python/tuple [p2, p3, p4, p5, p6], POST_NMS_TOPK_TRAIN: 1000}
  ROI_HEADS: {NAME: StandardROIHeads}
INPUT:
  MIN_SIZE_TRAIN: (640, 672, 704, 736, 768, 800)
"""
OCTAVES = [[size * 2 ** (third / 3) for third in range(3)] for size in (32, 64, 128, 256, 512)]
STOCK = {
    "faster-rcnn": {},
    "cascade-rcnn": {
        "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": None,
    },
    "retinanet": {
        "MODEL.META_ARCHITECTURE": "RetinaNet",
        "MODEL.ANCHOR_GENERATOR.SIZES": OCTAVES,
        "MODEL.RETINANET.SMOOTH_L1_LOSS_BETA": 0,
    },
}


@pytest.fixture
def load_yaml_config(tmp_path):
    """Return a function that loads a YAML text, or dotted keys that override FPN."""
    (tmp_path / "base.yaml").write_text(FPN)

    def load_recipe(keys):
        if not isinstance(keys, str):
            keys = yaml.safe_dump(override_keys({"_BASE_": "base.yaml"}, keys))
        (tmp_path / "config.yaml").write_text(keys)
        return read_config(tmp_path / "config.yaml").recipe

    return load_recipe


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_config_gives_its_preset(name, load_yaml_config):
    recipe = load_yaml_config(STOCK[name])
    assert diff_recipes(recipe, load_preset(f"detectron2/{name}"), ("name", "num_classes")) == []
    assert recipe.loader.num_classes == 80
    assert recipe.stages[recipe.anchor_stage].rescue == "own-best"


def test_an_empty_config_is_detectron2s_default(load_yaml_config):
    assert diff_settings(load_yaml_config({}), load_yaml_config("MODEL: {WEIGHTS: x.pkl}")) == {
        "proposals": 2000,
        "resize.pad_multiple": 1,
        "augment.sizes": [[800, 1333]],
        "anchors.strides": [16],
        "anchors.sizes": [[32, 64, 128, 256, 512]],
    }


RPN, HEADS, BOX, DENSE = "MODEL.RPN", "MODEL.ROI_HEADS", "MODEL.ROI_BOX_HEAD", "MODEL.RETINANET"
CASCADE, CROP = "MODEL.ROI_BOX_CASCADE_HEAD", {"INPUT.CROP.ENABLED": True}


def make_crop_settings(smallest, largest, **keys):
    step = {"step": "crop", "smallest": smallest, "largest": largest, "clip": False}
    return {"augment.steps": [step | keys]}


CHANGES = {
    "faster-rcnn": [
        ({"MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [1, 3]}, {"anchors.ratios": [[1, 3]]}),
        ({"MODEL.ANCHOR_GENERATOR.OFFSET": 0.5}, {"anchors.offset": 0.5}),
        ({"MODEL.FPN.IN_FEATURES": ["res3", "res4"]}, {"resize.pad_multiple": 16}),
        ({"MODEL.FPN.IN_FEATURES": []}, {}),
        ({"MODEL.RESNETS.RES5_DILATION": 2}, {"resize.pad_multiple": 16}),
        ({f"{RPN}.BOUNDARY_THRESH": 0}, {"anchors.border": 0}),
        (
            {f"{RPN}.IOU_THRESHOLDS": [0.2, 0.5]},
            {"stages.rpn.iou": 0.5, "stages.rpn.background_iou": 0.2},
        ),
        ({f"{RPN}.IOU_LABELS": [0, 1, 1]}, {"stages.rpn.iou": 0.3}),
        ({f"{RPN}.IOU_LABELS": [-1, -1, 1]}, {"stages.rpn.background_iou": 0}),
        ({f"{RPN}.BATCH_SIZE_PER_IMAGE": 50}, {"stages.rpn.batch": 50, "stages.rpn.cap": 25}),
        ({f"{RPN}.BBOX_REG_WEIGHTS": "(2, 2, 1, 1)"}, {"stages.rpn.weights": [2, 2, 1, 1]}),
        (
            {f"{RPN}.BBOX_REG_LOSS_WEIGHT": 2, f"{RPN}.LOSS_WEIGHT": 3},
            {"stages.rpn.loss_weight": 2},
        ),
        ({f"{RPN}.SMOOTH_L1_BETA": "1e-1"}, {"stages.rpn.beta": 0.1}),
        ({f"{HEADS}.POSITIVE_FRACTION": 0.5}, {"stages.roi.cap": 256}),
        ({f"{HEADS}.IOU_THRESHOLDS": [0.6]}, {"stages.roi.iou": 0.6}),
        (
            {f"{HEADS}.IOU_THRESHOLDS": [0.4, 0.5], f"{HEADS}.IOU_LABELS": [0, -1, 1]},
            {"stages.roi.background_iou": 0.4},
        ),
        ({f"{HEADS}.PROPOSAL_APPEND_GT": False}, {"stages.roi.append_truth": False}),
        ({f"{HEADS}.NUM_CLASSES": 3}, {"loader.num_classes": 3}),
        ({f"{BOX}.BBOX_REG_LOSS_TYPE": "giou"}, {"stages.roi.loss": "boxes"}),
        ({f"{BOX}.SMOOTH_L1_BETA": 1}, {"stages.roi.beta": 1}),
        ({"MODEL.MASK_ON": True}, {"loader.masks": "polygon"}),
        ({"MODEL.MASK_ON": True, "INPUT.MASK_FORMAT": "bitmask"}, {"loader.masks": "bitmap"}),
        ({"INPUT.RANDOM_FLIP": "none"}, {"augment.flip": 0}),
        ({"INPUT.RANDOM_FLIP": "vertical"}, {"augment.flip": 0, "augment.vertical_flip": 0.5}),
        (
            {"INPUT.MIN_SIZE_TEST": 500, "INPUT.MAX_SIZE_TEST": 10**9},
            {"resize.size": [500, 100_000]},
        ),
        ({"INPUT.MIN_SIZE_TEST": 0, "INPUT.MAX_SIZE_TEST": 9}, {}),
        ({"INPUT.MIN_SIZE_TRAIN": [0]}, {"resize.mode": "none", "augment.sizes": []}),
        (
            {"INPUT.MIN_SIZE_TRAIN": 500, "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range"},
            {"augment.sizes": [[500, 1333]]},
        ),
        (
            {
                "INPUT.MIN_SIZE_TRAIN": [4, 6],
                "INPUT.MAX_SIZE_TRAIN": 9,
                "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range",
            },
            {"augment.sizes": [[4, 9], [6, 9]], "augment.size_sampling": "range"},
        ),
        (CROP, make_crop_settings([0.9, 0.9], [1, 1], relative=True)),
        (
            CROP | {"INPUT.CROP.TYPE": "absolute", "INPUT.CROP.SIZE": [40, 60]},
            make_crop_settings([60, 40], [60, 40]),
        ),
        ({"INPUT.MOSAIC": {"ENABLED": False}, "INPUT.ROTATE": 0}, {}),
        ({"INPUT.MOSAIC": {"SIZE": 4}}, {"augment.unsupported": ["INPUT.MOSAIC"]}),
        ({"MODEL.KEYPOINT_ON": True}, {"augment.unsupported": ["MODEL.KEYPOINT_ON"]}),
        ({"DATALOADER.SAMPLER_TRAIN": "Mine"}, {"augment.unsupported": ["Mine"]}),
    ],
    "retinanet": [
        ({f"{DENSE}.SMOOTH_L1_LOSS_BETA": None}, {"stages.dense.beta": 0.1}),
        ({f"{DENSE}.NUM_CLASSES": 3, f"{HEADS}.NUM_CLASSES": 4}, {"loader.num_classes": 3}),
        (
            {f"{DENSE}.IOU_THRESHOLDS": [0.6], f"{DENSE}.IOU_LABELS": [0, 1]},
            {"stages.dense.iou": 0.6, "stages.dense.background_iou": 0.6},
        ),
    ],
    "cascade-rcnn": [
        (
            {
                f"{CASCADE}.IOUS": [0.5, 0.55, 0.7],
                f"{CASCADE}.BBOX_REG_WEIGHTS": [[10, 10, 5, 5]] * 3,
            },
            {
                "stages.roi2.iou": 0.55,
                "stages.roi2.weights": [10, 10, 5, 5],
                "stages.roi3.weights": [10, 10, 5, 5],
            },
        )
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [(name, *case) for name, cases in CHANGES.items() for case in cases],
)
def test_a_setting_changes_only_its_recipe_keys(name, changes, expected, load_yaml_config):
    assert (
        diff_settings(load_yaml_config(STOCK[name]), load_yaml_config(STOCK[name] | changes))
        == expected
    )


def test_a_detector_may_lack_the_rpn_or_the_roi_heads(load_yaml_config):
    rpn = load_yaml_config({"MODEL.META_ARCHITECTURE": "ProposalNetwork"})
    assert (list(rpn.stages), rpn.loader.num_classes) == (["rpn"], 0)
    precomputed = {"MODEL.PROPOSAL_GENERATOR.NAME": "PrecomputedProposals"}
    fast = load_yaml_config(precomputed)
    assert (list(fast.stages), fast.anchors, fast.proposals) == (["roi"], None, 2000)
    assert (
        load_yaml_config(precomputed | {"DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN": 5}).proposals
        == 5
    )


def test_another_backbone_gets_its_strides_from_the_names(load_yaml_config):
    actual = diff_settings(
        load_yaml_config({}), load_yaml_config({"MODEL.BACKBONE.NAME": "build_swin_fpn_backbone"})
    )
    (sentence,) = actual.pop("assumptions")
    assert not actual and "build_swin_fpn_backbone" in sentence and "4, 8, 16, 32, 64" in sentence
    assert load_yaml_config("MODEL: {BACKBONE: {NAME: build_vgg}}").resize.pad_multiple == 1


def test_a_crop_with_masks_reports_an_assumption(load_yaml_config):
    assert "masks" in load_yaml_config(CROP | {"MODEL.MASK_ON": True}).assumptions[0]


def test_multiple_bases_are_merged_in_order(load_yaml_config, tmp_path):
    (tmp_path / "more.yaml").write_text("MODEL: {RPN: {POST_NMS_TOPK_TRAIN: 7}}")
    recipe = load_yaml_config(
        "_BASE_: [/home/me/base.yaml, more.yaml]\nHOOK: !!python/name:my.hook"
    )
    assert (recipe.proposals, len(recipe.anchors.strides), len(recipe.assumptions)) == (7, 5, 1)
    names = [path.name for path in read_config(tmp_path / "config.yaml").paths]
    assert names == ["config.yaml", "base.yaml", "more.yaml"]


def test_heads_named_after_a_stock_class_are_read_as_that_class(load_yaml_config):
    recipe = load_yaml_config("MODEL: {ROI_HEADS: {NAME: Res5ROIHeadsExtraNorm}}")
    assert recipe.stages == load_yaml_config("MODEL: {ROI_HEADS: {NAME: Res5ROIHeads}}").stages
    assert recipe.assumptions == (
        "Res5ROIHeadsExtraNorm is taken to match and sample as Res5ROIHeads does.",
    )


def test_a_wandb_config_is_read(load_yaml_config):
    text = "_wandb: {value: {}}\nMODEL: {desc: null, value: {ROI_HEADS: {NUM_CLASSES: 3}}}"
    assert load_yaml_config(text).loader.num_classes == 3


MERGES = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MODEL: {META_ARCHITECTURE: FCOS}", "FCOS"),
        ("MODEL: {PROPOSAL_GENERATOR: {NAME: RRPN}}", "RRPN"),
        ("MODEL: {ANCHOR_GENERATOR: {NAME: RotatedAnchorGenerator}}", "Rotated"),
        ("MODEL: {ROI_HEADS: {NAME: TridentRes5ROIHeads}}", "Trident"),
        ("MODEL: {RPN: {IOU_THRESHOLD: 1}}", "did you mean IOU_THRESHOLDS"),
        ("MODEL: {RPN: {IOU_LABELS: [1, 0, 1]}}", "IOU_LABELS"),
        ("MODEL: {RPN: {IOU_LABELS: [0, 1]}}", "IOU_LABELS"),
        ("MODEL: {RPN: {IN_FEATURES: [stem]}}", "stem"),
        ("MODEL: {ROI_HEADS: {NAME: CascadeROIHeads, IOU_THRESHOLDS: [0.4]}}", "IOUS"),
        ("MODEL:\n  RPN:\n    BOUNDARY_THRESH:\xa00", "MODEL.RPN must be a mapping"),
        ("INPUT: {MIN_SIZE_TRAIN: [0, 800]}", "MIN_SIZE_TRAIN"),
        ("_BASE_: config.yaml", "circular inheritance"),
        ("_BASE_: https://example.com/x/gone.yaml", "gone.yaml, is not at that path"),
        ("MODEL: [", "not plain YAML"),
        ("[]", "contains no keys"),
        ("names: [cat]", "YOLO"),
        ("other: 1", "not a Detectron2 config"),
        ("model: {_target_: x.RCNN, norm: !!python/name:torch.Norm ''}", "LazyConfig dump"),
        (
            "\nMODEL: !!python/object/apply:eval [\"open('touched', 'w')\"]",
            "line 2 .* needs Python",
        ),
        ("\nMODEL: !!python/object/apply:open [touched, w]", "line 2 .* needs Python"),
        (MERGES + "MODEL: {META_ARCHITECTURE: FCOS}", "limit|FCOS"),
        ("MODEL: {}\n---\nMODEL: {}", "two YAML documents"),
        (ALIASES + "INPUT: {MIN_SIZE_TRAIN: *a60}", "limit"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_config_error_names_the_cause_and_a_remedy(
    text, message, load_yaml_config, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(values, "MAX_STEPS", 20_000)
    with pytest.raises(InputError, match=message) as error:
        load_yaml_config(text)
    remedies = "check|correct|give|other|put|remove|use|write"
    assert re.search(rf"[;,] ({remedies}) [^;]*$", str(error.value))
    assert not (tmp_path / "touched").exists()


def test_iou_labels_must_end_with_the_positive_ones(tmp_path):
    (tmp_path / "c.yaml").write_text("MODEL: {RPN: {IOU_LABELS: [0, 1, 0]}}")
    with pytest.raises(InputError, match="IOU_LABELS"):
        Recipe.load(tmp_path / "c.yaml")
