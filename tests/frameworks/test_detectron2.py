import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from frameworks import live
from support import EXAMPLE_PATH, group_corners_by_image, save_json

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("detectron2")

import torch  # noqa: E402
from detectron2 import model_zoo  # noqa: E402
from detectron2.config import get_cfg  # noqa: E402
from detectron2.data import detection_utils, transforms  # noqa: E402
from detectron2.data.datasets import load_coco_json  # noqa: E402
from detectron2.modeling import build_model  # noqa: E402
from detectron2.utils.events import EventStorage  # noqa: E402

FPN = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
C4 = "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml"
RETINANET = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"
CASCADE = "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml"
NARROW_MODEL_SETTINGS = {
    "MODEL.DEVICE": "cpu",
    "MODEL.MASK_ON": False,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 8,
    "MODEL.PIXEL_MEAN": [0, 0, 0],
}
ANCHORS, RPN = "MODEL.ANCHOR_GENERATOR", "MODEL.RPN"
CONFIGS = {
    "sizes": (FPN, {f"{ANCHORS}.SIZES": [[n, n * 1.4] for n in (11, 30, 70, 150, 333)]}),
    "ratios": (FPN, {f"{ANCHORS}.ASPECT_RATIOS": [[0.15, 0.7, 3.0]]}),
    "half offset": (FPN, {f"{ANCHORS}.OFFSET": 0.5}),
    "odd offset": (FPN, {f"{ANCHORS}.OFFSET": 0.3}),
    "strides": (FPN, {f"{RPN}.IN_FEATURES": ["p3", "p5"], f"{ANCHORS}.SIZES": [[40, 90]]}),
    "thresholds": (
        FPN,
        {f"{RPN}.IOU_THRESHOLDS": [0.2, 0.5], f"{RPN}.BBOX_REG_WEIGHTS": (2, 2, 1, 1)},
    ),
    "border": (FPN, {f"{RPN}.BOUNDARY_THRESH": 0}),
    "wide border": (RETINANET, {"INPUT.MIN_SIZE_TEST": 350, f"{RPN}.BOUNDARY_THRESH": 9}),
    "sampler": (FPN, {f"{RPN}.BATCH_SIZE_PER_IMAGE": 50, f"{RPN}.POSITIVE_FRACTION": 0.25}),
    "input size": (FPN, {"INPUT.MIN_SIZE_TEST": 477, "INPUT.MAX_SIZE_TEST": 601}),
    "no resize": (FPN, {"INPUT.MIN_SIZE_TEST": 0, "INPUT.MIN_SIZE_TRAIN": (0,)}),
    "c4": (C4, {f"{RPN}.BOUNDARY_THRESH": 20}),
    "dilated": ("COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml", {"INPUT.MIN_SIZE_TEST": 500}),
    "retinanet": (RETINANET, {"MODEL.RETINANET.IOU_THRESHOLDS": [0.3, 0.6]}),
    "cascade": (CASCADE, {}),
}


def build_config(name):
    file, changes = CONFIGS[name]
    config = model_zoo.get_config(file)
    config.merge_from_list(
        [item for pair in (NARROW_MODEL_SETTINGS | changes).items() for item in pair]
    )
    return config


def generate_losses(model, config, path):
    (resize,) = detection_utils.build_augmentation(config, is_train=False)
    for record in load_coco_json(str(path), ""):
        pixels = np.zeros((record["height"], record["width"], 3), np.uint8)
        transform = resize.get_transform(pixels)
        size = transform.apply_image(pixels).shape[:2]
        annotations = [
            detection_utils.transform_instance_annotations(a, [transform], size)
            for a in record["annotations"]
        ]
        instances = detection_utils.annotations_to_instances(annotations, size)
        image = {
            "image": torch.rand(3, *size),
            "instances": detection_utils.filter_empty_instances(instances),
        }
        with EventStorage():
            yield sum(model([image]).values())


@pytest.fixture
def annotation_path(tmp_path):
    return save_json(tmp_path / "truth.json", live.make_small_dataset())


@pytest.mark.parametrize("name", CONFIGS)
def test_compute_with_config_matches_the_recording(name, annotation_path, tmp_path):
    config = build_config(name)
    (tmp_path / "config.yaml").write_text(config.dump())
    model = build_model(config)
    with torch.no_grad(), deltastats.record(model) as recording:
        list(generate_losses(model, config, annotation_path))
    live.assert_compute_matches_recording(recording, annotation_path, tmp_path / "config.yaml")


@pytest.mark.parametrize("name", ["cascade", "retinanet"])
def test_recording_has_no_side_effects(name, annotation_path):
    model = build_model(config := build_config(name))

    def step():
        model.loss_normalizer = 100  # RetinaNet's running mean would carry over between runs.
        return next(generate_losses(model, config, annotation_path))

    live.assert_recording_has_no_side_effects(model, step)


def test_recorded_cascade_matches_the_coder_outputs(annotation_path):
    model = build_model(config := build_config("cascade"))
    coders = [predictor.box2box_transform for predictor in model.roi_heads.box_predictor]
    live.assert_cascade_encoded(
        model, coders, "get_deltas", generate_losses(model, config, annotation_path)
    )


def test_shipped_configs_read_as_detectron2_resolves_them(tmp_path):
    loaded_count = 0
    for path in Path(model_zoo.get_config_file(FPN)).parent.parent.rglob("*.yaml"):
        config = get_cfg()
        config.merge_from_file(str(path))
        (tmp_path / path.name).write_text(config.dump())
        with suppress(deltastats.InputError):
            assert deltastats.Recipe.load(path) == deltastats.Recipe.load(tmp_path / path.name)
            loaded_count += 1
    assert loaded_count > 70


def test_multi_scale_and_flip_in_distribution():
    np.random.seed(0)
    steps = transforms.AugmentationList(
        detection_utils.build_augmentation(model_zoo.get_config(FPN), True)
    )
    data, augmented_images = json.loads(EXAMPLE_PATH.read_text()), []
    for image, corners in (
        list(zip(data["images"], group_corners_by_image(data).values(), strict=True)) * 12
    ):
        sample = transforms.AugInput(
            np.zeros((image["height"], image["width"]), np.uint8), boxes=corners
        )
        steps(sample)
        augmented_images.append((*sample.image.shape[::-1], sample.boxes.tolist()))
    live.assert_same_distribution(
        "detectron2/faster-rcnn", augmented_images, **{"resize.mode": "none"}
    )
