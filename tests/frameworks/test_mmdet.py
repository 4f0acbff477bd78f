import copy
import json
from pathlib import Path

import numpy as np
import pytest
from frameworks import live
from support import EXAMPLE_PATH, group_corners_by_image, save_json

import deltastats

pytestmark = pytest.mark.frameworks
mmdet = pytest.importorskip("mmdet")

import torch  # noqa: E402
from mmcv.transforms import Compose  # noqa: E402
from mmdet.registry import DATASETS, MODELS  # noqa: E402
from mmdet.structures.bbox import HorizontalBoxes  # noqa: E402
from mmdet.utils import register_all_modules  # noqa: E402
from mmengine import Config  # noqa: E402

register_all_modules()
MMDET_CONFIG_DIRECTORY = Path(mmdet.__file__).parent / ".mim/configs"
FASTER = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
CASCADE = "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"
RETINANET = "retinanet/retinanet_r50_fpn_1x_coco.py"
ATSS = "atss/atss_r50_fpn_1x_coco.py"
SSD = "ssd/ssd300_coco.py"
ANCHORS, RPN = "model.rpn_head.anchor_generator", "model.train_cfg.rpn"
CONFIGS = {
    "scales": (FASTER, {f"{ANCHORS}.scales": [3, 5.5], f"{ANCHORS}.scale_major": False}),
    "ratios": (FASTER, {f"{ANCHORS}.ratios": [0.15, 0.7, 3.0]}),
    "offset": (FASTER, {f"{ANCHORS}.center_offset": 0.5}),
    "base sizes": (
        FASTER,
        {f"{ANCHORS}.base_sizes": [3, 7, 13, 30, 50], f"{ANCHORS}.center_offset": 0.3},
    ),
    "strides": (FASTER, {f"{ANCHORS}.strides": [8, 16, 32, 64, 128], "model.neck.start_level": 1}),
    "thresholds": (
        FASTER,
        {f"{RPN}.assigner.pos_iou_thr": 0.5, f"{RPN}.assigner.min_pos_iou": 0.05},
    ),
    "first only": (FASTER, {f"{RPN}.assigner.gt_max_assign_all": False}),
    "no low-quality match": (FASTER, {f"{RPN}.assigner.match_low_quality": False}),
    "border": (FASTER, {f"{RPN}.allowed_border": 12, f"{RPN}.sampler.num": 30}),
    "input size": (FASTER, {"scale": (601, 377), "model.data_preprocessor.pad_size_divisor": 1}),
    "warp": (
        RETINANET,
        {"scale": (448, 320), "keep_ratio": False, "classes": ("car", "b", "sign")},
    ),
    "octaves": (
        RETINANET,
        {
            "model.bbox_head.anchor_generator.scales_per_octave": 2,
            "model.bbox_head.bbox_coder.target_stds": [0.2] * 4,
        },
    ),
    "cascade": (CASCADE, {}),
    "border of a padded image": (CASCADE, {"scale": (601, 377), "pad": {"size_divisor": 128}}),
    "padded batch": (
        RETINANET,
        {
            "scale": (300, 200),
            "model.data_preprocessor.batch_augments": [
                {"type": "BatchFixedSizePad", "size": (320, 448)}
            ],
        },
    ),
    "atss": (ATSS, {}),
    "atss top 5": (
        ATSS,
        {"model.train_cfg.assigner.topk": 5, "model.bbox_head.anchor_generator.center_offset": 0.5},
    ),
    "ssd300": (SSD, {}),
    "ssd512": ("ssd/ssd512_coco.py", {}),
    "ssdlite": ("ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py", {}),
}


def unwrap_dataset(dataset):
    return dataset.get("dataset", dataset)


def build_config(name):
    file, changes = CONFIGS[name]
    config, changes = Config.fromfile(MMDET_CONFIG_DIRECTORY / file), dict(changes)
    datasets = [unwrap_dataset(config.train_dataloader.dataset), config.test_dataloader.dataset]
    classes = changes.pop("classes", ("car", "person", "bus", "sign", "barrier"))
    resizing = {key: changes.pop(key) for key in ("scale", "keep_ratio") if key in changes}
    for dataset in datasets:
        dataset.metainfo = {"classes": classes}
        next(step for step in dataset.pipeline if step.type == "Resize").update(resizing)
    if "pad" in changes:
        datasets[0].pipeline.insert(-1, {"type": "Pad", **changes.pop("pad")})
    if config.model.backbone.type == "ResNet":
        config.model.backbone.update(base_channels=2, stem_channels=2)
        config.model.neck.in_channels = [8, 16, 32, 64]
    config.merge_from_dict(changes)
    return config


def generate_losses(model, config, path):
    """Yield the loss of each training image, resized as at test time."""
    resize = next(step for step in config.test_dataloader.dataset.pipeline if step.type == "Resize")
    pads = [
        step
        for step in unwrap_dataset(config.train_dataloader.dataset).pipeline
        if step["type"] == "Pad"
    ]
    pipeline = Compose([{"type": "LoadAnnotations"}, resize, *pads, {"type": "PackDetInputs"}])
    options = {"ann_file": str(path), "data_root": None, "pipeline": []}
    dataset = DATASETS.build({**unwrap_dataset(config.train_dataloader.dataset), **options})
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    for index in range(len(dataset)):
        info = dataset.get_data_info(index)
        info["img"] = np.random.randint(0, 255, (info["height"], info["width"], 3), np.uint8)
        batch = {key: [value] for key, value in pipeline(info).items()}
        yield model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))[0]


@pytest.fixture
def annotation_path(tmp_path):
    return save_json(tmp_path / "truth.json", live.make_small_dataset())


@pytest.mark.parametrize("name", CONFIGS)
def test_compute_with_config_matches_the_recording(name, annotation_path, tmp_path):
    config = build_config(name)
    config.dump(tmp_path / "config.py")
    model = MODELS.build(copy.deepcopy(config.model))
    with torch.no_grad(), deltastats.record(model) as recording:
        list(generate_losses(model, config, annotation_path))
    live.assert_compute_matches_recording(recording, annotation_path, tmp_path / "config.py")


@pytest.mark.parametrize("name", ["cascade", "warp"])
def test_recording_has_no_side_effects(name, annotation_path):
    config = build_config(name)
    model = MODELS.build(config.model)
    live.assert_recording_has_no_side_effects(
        model, lambda: next(generate_losses(model, config, annotation_path))
    )


def test_recorded_cascade_matches_the_coder_outputs(annotation_path):
    model = MODELS.build((config := build_config("cascade")).model)
    coders = [head.bbox_coder for head in model.roi_head.bbox_head]
    live.assert_cascade_encoded(
        model, coders, "encode", generate_losses(model, config, annotation_path)
    )


def test_ssd_augmentation_in_distribution():
    np.random.seed(0)
    steps = unwrap_dataset(
        Config.fromfile(MMDET_CONFIG_DIRECTORY / SSD).train_dataloader.dataset
    ).pipeline
    augment = Compose([s for s in steps if s.type in ("Expand", "MinIoURandomCrop", "RandomFlip")])
    augment.transforms[0].mean = np.zeros(1)
    data, augmented_images = json.loads(EXAMPLE_PATH.read_text()), []
    for image, corners in (
        list(zip(data["images"], group_corners_by_image(data).values(), strict=True)) * 12
    ):
        if len(corners):
            pixels = np.zeros((image["height"], image["width"], 1), np.uint8)
            sample = augment(
                {"img": pixels, "gt_bboxes": HorizontalBoxes(corners, dtype=torch.float32)}
            )
            augmented_images.append(
                (*sample["img"].shape[1::-1], sample["gt_bboxes"].tensor.tolist())
            )
    live.assert_same_distribution("mmdet/ssd300", augmented_images)
