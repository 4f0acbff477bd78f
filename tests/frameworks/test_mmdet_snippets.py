import copy

import pytest
from frameworks import live, pasting
from frameworks.pasting import (
    STRIDES_4_TO_128,
    make_anchor_overrides,
    make_size_overrides,
    make_stage_overrides,
)
from support import save_json

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("mmdet")

import torch  # noqa: E402
from frameworks.test_mmdet import (  # noqa: E402
    ATSS,
    CASCADE,
    FASTER,
    MMDET_CONFIG_DIRECTORY,
    RETINANET,
    generate_losses,
    unwrap_dataset,
)
from mmdet.registry import MODELS  # noqa: E402
from mmengine import Config  # noqa: E402

SSDLITE = "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py"
SMALL = make_size_overrides(256, 400)
SSD_SIZES = [[16, 40], [40, 80], [80, 130], [130, 190], [190, 250], [250, 310]]
CHANGES = {
    "anchors": (RETINANET, SMALL | make_anchor_overrides(STRIDES_4_TO_128[1:])),
    "finer level": (RETINANET, SMALL | make_anchor_overrides(STRIDES_4_TO_128)),
    "two levels": (RETINANET, SMALL | make_anchor_overrides(STRIDES_4_TO_128[1:3])),
    "more anchors": (
        RETINANET,
        SMALL | make_anchor_overrides(STRIDES_4_TO_128[1:], ratios=(0.25, 0.5, 1, 2, 4)),
    ),
    "thresholds": (
        RETINANET,
        SMALL | make_stage_overrides("dense", iou=0.35, weights=(5, 6, 2, 3)),
    ),
    "uneven sizes": (FASTER, SMALL | {"anchors.sizes": [[11], [30], [70], [150], [333]]}),
    "coarser rpn": (FASTER, SMALL | make_anchor_overrides(STRIDES_4_TO_128[1:], scales=(6,))),
    "cascade": (
        CASCADE,
        SMALL
        | make_stage_overrides(
            "rpn", iou=0.5, background_iou=0.2, rescue_floor=0.1, cap=29, batch=100
        )
        | make_stage_overrides(
            "roi2", iou=0.55, weights=(16, 16, 8, 8), means=(0, 0, 0.1, 0.1), loss_weight=0.5
        ),
    ),
    "atss": (
        ATSS,
        SMALL
        | make_anchor_overrides(STRIDES_4_TO_128, scales=(6,), ratios=(1,))
        | make_stage_overrides("dense", top_k=5),
    ),
    "ssd": (SSDLITE, {"anchors.sizes": SSD_SIZES, "anchors.ratios": [[1.5, 2.5, 4]]}),
}


@pytest.fixture
def annotation_path(tmp_path):
    return save_json(tmp_path / "truth.json", live.make_small_dataset(3))


def write_narrow_config(directory, base_config):
    """Write a small model's fully resolved config (no _base_), as training dumps it."""
    config = Config.fromfile(MMDET_CONFIG_DIRECTORY / base_config)
    unwrap_dataset(config.train_dataloader.dataset).metainfo = {"classes": pasting.CLASSES}
    if config.model.backbone.type == "ResNet":
        config.model.backbone.update(base_channels=2, stem_channels=2)
        config.model.neck.in_channels = [8, 16, 32, 64]
    if base_config == RETINANET:
        config.model.neck.out_channels = 8
        config.model.bbox_head.update(in_channels=8, feat_channels=8)
    config.dump(directory / "whole.py")
    return directory / "whole.py"


def load_with_snippet(path, text, snippet):
    path.write_text(text + snippet)
    return Config.fromfile(path)


def assert_trains_as_predicted(config, annotation_path, recipe):
    model = MODELS.build(copy.deepcopy(config.model))
    pasting.assert_predicted(
        pasting.record_training(model, generate_losses(model, config, annotation_path)),
        annotation_path,
        recipe,
    )


@pytest.mark.parametrize("name", CHANGES)
def test_a_pasted_snippet_trains_on_the_predicted_positives(name, annotation_path, tmp_path):
    base_config, settings = CHANGES[name]
    config_path = write_narrow_config(tmp_path, base_config)
    recipe, snippet = pasting.make_complete_snippet(deltastats.Recipe.load(config_path), settings)
    config = load_with_snippet(tmp_path / "mine.py", "_base_ = 'whole.py'\n", snippet)
    assert_trains_as_predicted(config, annotation_path, recipe)
    assert (
        config.to_dict()
        == load_with_snippet(tmp_path / "all.py", config_path.read_text(), snippet).to_dict()
    )


@pytest.mark.parametrize(
    ("base_config", "tune_flags"),
    [(RETINANET, pasting.ALL_TUNE_FLAGS), (FASTER, {}), (SSDLITE, {})],
)
def test_tuned_snippet_trains_on_the_predicted_positives(
    base_config, tune_flags, tmp_path, monkeypatch
):
    # Some builds of torch round sqrt(0.2) and the like incorrectly, which changes IoU ties.
    monkeypatch.setattr(torch, "sqrt", lambda values: values.double().sqrt().to(values))
    config_path = write_narrow_config(tmp_path, base_config)
    if base_config != SSDLITE:
        _, resize_snippet = pasting.make_complete_snippet(
            deltastats.Recipe.load(config_path), SMALL
        )
        config_path.write_text(config_path.read_text() + resize_snippet)
    recipe, snippet, data = pasting.tune_on_small_boxes(
        deltastats.Recipe.load(config_path), **tune_flags
    )
    config = load_with_snippet(tmp_path / "mine.py", "_base_ = 'whole.py'\n", snippet)
    assert_trains_as_predicted(config, save_json(tmp_path / "truth.json", data), recipe)


def test_a_recorded_rpn_is_named_rpn(annotation_path, tmp_path):
    config_path = write_narrow_config(tmp_path, "rpn/rpn_r50_fpn_1x_coco.py")
    recipe, snippet = pasting.make_complete_snippet(deltastats.Recipe.load(config_path), SMALL)
    config = load_with_snippet(config_path, config_path.read_text(), snippet)
    model = MODELS.build(config.model)
    recording = pasting.record_training(model, generate_losses(model, config, annotation_path))
    assert list(recording.stages) == list(recipe.stages) == ["rpn"]
    pasting.assert_predicted(recording, annotation_path, recipe)


REDEFINITIONS = {
    "nothing": "",
    "a key": "model = dict(rpn_head=dict(feat_channels=256))\n",
    "the heads": "model = dict(roi_head=dict(bbox_head=[dict(h) for h in HEADS]))\n",
    "shared heads": "model = dict(roi_head=dict(bbox_head=[dict(HEADS[0])] * 3))\n",
    "a pipeline": "train_dataloader = dict(dataset=dict(pipeline={{_base_.train_pipeline}}))\n",
}


@pytest.mark.parametrize("redefinition", REDEFINITIONS)
def test_snippet_overrides_redefined_keys(redefinition, tmp_path):
    text = f"_base_ = {str(MMDET_CONFIG_DIRECTORY / CASCADE)!r}\n"
    text += REDEFINITIONS[redefinition].replace("HEADS", "_base_.model.roi_head.bbox_head")
    base = deltastats.Recipe.preset("mmdet/cascade-rcnn")
    config = load_with_snippet(
        tmp_path / "mine.py", text, pasting.make_complete_snippet(base, CHANGES["cascade"][1])[1]
    )
    assert_cascade_changed(config)
    config.dump(tmp_path / "dumped.py")


def assert_cascade_changed(config):
    first, second, _ = config.model.roi_head.bbox_head
    assert second.bbox_coder.target_stds == [0.0625, 0.0625, 0.125, 0.125]
    assert first.bbox_coder.target_stds == [0.1, 0.1, 0.2, 0.2]
    assert (first.loss_bbox.loss_weight, second.loss_bbox.loss_weight) == (1, 0.5)
    assert [stage_config.assigner.neg_iou_thr for stage_config in config.model.train_cfg.rcnn] == [
        0.5,
        0.55,
        0.7,
    ]
    assert config.model.train_cfg.rpn.assigner.neg_iou_thr == 0.2
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        assert [step.scale for step in loader.dataset.pipeline if "scale" in step] == [(400, 256)]
    assert not any("deltastats" in key for key in config)


def test_a_snippet_works_in_the_pure_python_style(tmp_path):
    config_path = write_narrow_config(tmp_path, CASCADE)
    with_classes = config_path.read_text().replace("type='Resize'", "type=Resize")
    config_path.write_text(f"from mmdet.datasets.transforms import Resize\n{with_classes}")
    text = "from mmengine.config import read_base\nwith read_base():\n    from .whole import *\n"
    base = deltastats.Recipe.preset("mmdet/cascade-rcnn")
    config = load_with_snippet(
        tmp_path / "mine.py", text, pasting.make_complete_snippet(base, CHANGES["cascade"][1])[1]
    )
    assert_cascade_changed(config)
    config.dump(tmp_path / "dumped.py")
    assert MODELS.build(config.model).roi_head.bbox_head[1].bbox_coder.stds[0] == 0.0625


def test_snippet_raises_if_the_backbone_lacks_the_level(tmp_path):
    text = (
        f"_base_ = {str(MMDET_CONFIG_DIRECTORY / RETINANET)!r}\n"
        "model = dict(backbone=dict(out_indices=(1, 2, 3)),\n"
        "             neck=dict(in_channels=[512, 1024, 2048], start_level=0))\n"
    )
    _, snippet = pasting.make_complete_snippet(
        deltastats.Recipe.preset("mmdet/retinanet"), make_anchor_overrides(STRIDES_4_TO_128)
    )
    with pytest.raises(AssertionError, match="start_level is not 1"):
        load_with_snippet(tmp_path / "mine.py", text, snippet)
