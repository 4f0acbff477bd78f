"""Test support: MMDetection's stock configs, reduced to the keys that determine the targets."""

import copy

import msgspec

from deltastats.frameworks.load import read_config
from deltastats.recipe.tables import flatten_recipe

STRIDES = [8, 16, 32, 64, 128]


def make_component(type_name, **keys):
    return {"type": type_name, **keys}


RESIZE = make_component("Resize", scale=(1333, 800), keep_ratio=True)
FLIP = make_component("RandomFlip", prob=0.5)


def make_assigner(positive_iou, negative_iou, **keys):
    return make_component(
        "MaxIoUAssigner", pos_iou_thr=positive_iou, neg_iou_thr=negative_iou, **keys
    )


def make_coder(*stds):
    return make_component("DeltaXYWHBBoxCoder", target_stds=list(stds))


def _make_two_stage_model(type_name, rpn_loss, border, proposals, heads, ious):
    generator = make_component(
        "AnchorGenerator", scales=[8], ratios=[0.5, 1, 2], strides=[4, *STRIDES[:-1]]
    )
    sampler = make_component("RandomSampler", num=512, pos_fraction=0.25)
    rcnn = [
        {"assigner": make_assigner(iou, iou, match_low_quality=False), "sampler": sampler}
        for iou in ious
    ]
    rpn = {
        "assigner": make_assigner(0.7, 0.3, min_pos_iou=0.3),
        "sampler": make_component(
            "RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False
        ),
        "allowed_border": border,
    }
    cascade = len(heads) > 1
    return make_component(
        type_name,
        rpn_head=make_component("RPNHead", anchor_generator=generator, **rpn_loss),
        roi_head=make_component(
            "CascadeRoIHead" if cascade else "StandardRoIHead",
            bbox_head=heads if cascade else heads[0],
        ),
        train_cfg={
            "rpn": rpn,
            "rpn_proposal": proposals,
            "rcnn": rcnn if cascade else rcnn[0],
        },
    )


def _make_dense_model(type_name, head, generator, train_cfg, **keys):
    return make_component(
        type_name,
        bbox_head=make_component(head, anchor_generator=generator, **keys),
        train_cfg=train_cfg,
    )


_L1 = {"loss_bbox": make_component("L1Loss")}
_BOX_HEAD = make_component("Shared2FCBBoxHead")
MODELS = {
    "faster-rcnn": _make_two_stage_model(
        "FasterRCNN", _L1, -1, {"max_per_img": 1000}, [_BOX_HEAD | _L1], [0.5]
    ),
    "cascade-rcnn": _make_two_stage_model(
        "CascadeRCNN",
        {},
        0,
        {},
        [
            _BOX_HEAD,
            _BOX_HEAD | {"bbox_coder": make_coder(0.05, 0.05, 0.1, 0.1)},
            _BOX_HEAD
            | {
                "bbox_coder": make_coder(0.033, 0.033, 0.067, 0.067),
                "loss_bbox": make_component("SmoothL1Loss"),
            },
        ],
        [0.5, 0.6, 0.7],
    ),
    "retinanet": _make_dense_model(
        "RetinaNet",
        "RetinaHead",
        make_component(
            "AnchorGenerator",
            octave_base_scale=4,
            scales_per_octave=3,
            ratios=[0.5, 1, 2],
            strides=STRIDES,
        ),
        {"assigner": make_assigner(0.5, 0.4)},
        **_L1,
    ),
    "atss": _make_dense_model(
        "ATSS",
        "ATSSHead",
        make_component(
            "AnchorGenerator", octave_base_scale=8, scales_per_octave=1, ratios=[1], strides=STRIDES
        ),
        {"assigner": make_component("ATSSAssigner", topk=9)},
        bbox_coder=make_coder(0.1, 0.1, 0.2, 0.2),
        loss_bbox=make_component("GIoULoss", loss_weight=2),
    ),
    "ssd300": _make_dense_model(
        "SingleStageDetector",
        "SSDHead",
        make_component(
            "SSDAnchorGenerator",
            scale_major=False,
            strides=[8, 16, 32, 64, 100, 300],
            ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        ),
        {"assigner": make_assigner(0.5, 0.5, gt_max_assign_all=False)},
        bbox_coder=make_coder(0.1, 0.1, 0.2, 0.2),
    ),
}


def make_version_3_config(name="retinanet", pipeline=(RESIZE, FLIP), test=(RESIZE,), **dataset):
    filters = {"filter_empty_gt": True, "min_size": 32}
    train_cfg = make_component("CocoDataset", filter_cfg=filters, pipeline=list(pipeline)) | dataset
    padding = {"pad_size_divisor": 32} if name != "ssd300" else {}
    return {
        "model": MODELS[name] | {"data_preprocessor": padding},
        "train_dataloader": {"dataset": train_cfg},
        "test_dataloader": {"dataset": make_component("CocoDataset", pipeline=list(test))},
    }


OLD_RESIZE = make_component("Resize", img_scale=(1333, 800))
OLD_FLIP = make_component("RandomFlip", flip_ratio=0.5)
OLD_PAD = make_component("Pad", size_divisor=32)


def make_version_2_config(name="retinanet", pipeline=(OLD_RESIZE, OLD_FLIP, OLD_PAD), **dataset):
    test = make_component(
        "MultiScaleFlipAug", img_scale=(1333, 800), transforms=[make_component("Resize")]
    )
    return {
        "model": MODELS[name],
        "data": {
            "train": make_component("CocoDataset", pipeline=list(pipeline)) | dataset,
            "test": make_component("CocoDataset", pipeline=[test]),
        },
    }


def format_config(config):
    return "".join(f"{name} = {value!r}\n" for name, value in config.items())


def override_keys(config, changes):
    """Return a copy of `config` with `changes` set under their dotted keys."""
    config = copy.deepcopy(config)
    for key, value in changes.items():
        *path, last_name = key.split(".")
        section = config
        for name in path:
            section = section.setdefault(name, {})
        section[last_name] = value
    return config


def load_mmdet_config(directory, config, changes=None):
    """Return the recipe of an MMDetection config, given as text or as a dict."""
    text = (
        config if isinstance(config, str) else format_config(override_keys(config, changes or {}))
    )
    (directory / "config.py").write_text(text)
    return read_config(directory / "config.py").recipe


def diff_settings(before, after):
    """Return the settings of `after` that differ from `before`, with lists for tuples."""
    old, new = (
        msgspec.json.decode(msgspec.json.encode(flatten_recipe(r))) for r in (before, after)
    )
    return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
