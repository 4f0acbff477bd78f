import json
import subprocess
import sys

import numpy as np
import pytest
from frameworks import live
from support import EXAMPLE_PATH, REPOSITORY_ROOT, get_shared_path, group_corners_by_image

import deltastats

pytestmark = pytest.mark.frameworks
# The Detectron2 environment's older torchvision resizes differently.
pytest.importorskip("torchvision", minversion="0.20")

import torch  # noqa: E402
from torchvision import ops, tv_tensors  # noqa: E402
from torchvision.models import detection  # noqa: E402
from torchvision.models.detection import _utils, backbone_utils  # noqa: E402
from torchvision.models.detection.anchor_utils import AnchorGenerator  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

UNTRAINED = {"weights": None, "weights_backbone": None}
SMALL = {"min_size": 256, "max_size": 400}


def build_faster_rcnn(**options):
    backbone = backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    return detection.FasterRCNN(backbone, 6, **SMALL | {"box_batch_size_per_image": 64} | options)


def build_single_level_rcnn():
    backbone = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3, 2, 1) for _ in range(4)))
    backbone.out_channels = 3
    anchors = AnchorGenerator(((24, 48, 96),), ((0.4, 1.0),))
    return detection.FasterRCNN(
        backbone, 6, rpn_anchor_generator=anchors, size_divisible=1, **SMALL
    )


def build_resized_ssd():
    model = detection.ssd300_vgg16(**UNTRAINED, iou_thresh=0.4)
    model.transform.fixed_size = (384, 320)
    return model


MODELS = {
    "stock": lambda: detection.fasterrcnn_resnet50_fpn(**UNTRAINED, **SMALL),
    "sizes": lambda: build_faster_rcnn(
        rpn_anchor_generator=AnchorGenerator(
            [(n, n * 1.3) for n in (9, 20, 45, 90, 200)], [(0.5, 2)] * 5
        )
    ),
    "ratios": lambda: build_faster_rcnn(
        rpn_anchor_generator=AnchorGenerator([(16 << n,) for n in range(5)], [(0.2, 1, 3.3)] * 5)
    ),
    "threshold": lambda: build_faster_rcnn(rpn_fg_iou_thresh=0.45, bbox_reg_weights=(8, 7, 4, 3)),
    "sampler": lambda: build_faster_rcnn(rpn_batch_size_per_image=40, rpn_positive_fraction=0.3),
    "input size": lambda: build_faster_rcnn(min_size=333, max_size=421),
    "padding": lambda: build_faster_rcnn(size_divisible=7),
    "fixed size": lambda: build_faster_rcnn(fixed_size=(300, 200)),
    "one level": build_single_level_rcnn,
    "mobilenet": lambda: detection.fasterrcnn_mobilenet_v3_large_320_fpn(**UNTRAINED),
    "retinanet": lambda: detection.retinanet_resnet50_fpn(**UNTRAINED, **SMALL, fg_iou_thresh=0.6),
    "retinanet v2": lambda: detection.retinanet_resnet50_fpn_v2(**UNTRAINED, **SMALL),
    "ssd": lambda: detection.ssd300_vgg16(**UNTRAINED),
    "resized ssd": build_resized_ssd,
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(**UNTRAINED),
}


def generate_losses(model, data):
    model.train().backbone.eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    for image in data["images"]:
        xywh = [a["bbox"] for a in data["annotations"] if a["image_id"] == image["id"]]
        boxes, size = (
            ops.box_convert(torch.tensor(xywh), "xywh", "xyxy"),
            (image["height"], image["width"]),
        )
        target = {
            "boxes": ops.clip_boxes_to_image(boxes, size),
            "labels": torch.ones(len(xywh)).long(),
        }
        yield sum(model([torch.rand(3, *size)], [target]).values())


@pytest.mark.parametrize("name", MODELS)
def test_compute_with_model_recipe_matches_the_recording(name, tmp_path):
    model, data = MODELS[name](), live.make_small_dataset()
    deltastats.Recipe.from_model(model).save(tmp_path / "recipe.toml")
    assert model.backbone.training
    with torch.no_grad(), deltastats.record(model) as recording:
        list(generate_losses(model, data))
    live.assert_compute_matches_recording(recording, data, tmp_path / "recipe.toml")


def test_from_model_reads_the_classes_and_masks():
    backbone = backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    loader = deltastats.Recipe.from_model(detection.MaskRCNN(backbone, 4)).loader
    assert (loader.num_classes, loader.masks) == (4, "bitmap")
    assert deltastats.Recipe.from_model(MODELS["ssdlite"]()).loader.num_classes == 91


def test_anchor_free_model_raises_input_error():
    model = detection.fcos_resnet50_fpn(**UNTRAINED)
    with pytest.raises(deltastats.InputError, match="FCOS"):
        deltastats.Recipe.from_model(model)
    with pytest.raises(deltastats.InputError, match="FCOS"), deltastats.record(model):
        pass


@pytest.mark.parametrize("name", ["threshold", "retinanet", "ssdlite"])
def test_recording_has_no_side_effects(name):
    model = MODELS[name]()
    live.assert_recording_has_no_side_effects(
        model, lambda: next(generate_losses(model, live.make_small_dataset()))
    )


def test_recorded_roi_stage_matches_the_loss_targets(monkeypatch):
    model, loss_targets = MODELS["threshold"](), []
    loss = detection.roi_heads.fastrcnn_loss

    def spy(logits, regression, labels, targets):
        loss_targets.append(torch.cat(targets)[torch.cat(labels) > 0])
        return loss(logits, regression, labels, targets)

    monkeypatch.setattr(detection.roi_heads, "fastrcnn_loss", spy)
    with torch.no_grad(), deltastats.record(model) as recording:
        list(generate_losses(model, live.make_small_dataset()))
    live.assert_encoded(recording.report().stage("roi"), torch.cat(loss_targets))


def test_box_overlapping_no_anchor_makes_every_anchor_positive():
    model = build_faster_rcnn()
    target = {"boxes": torch.tensor([[5000.0, 5000, 5010, 5010]]), "labels": torch.tensor([1])}
    with deltastats.record(model) as recording:
        model([torch.rand(3, 256, 256)], [target])
    report = recording.report()
    assert report.stages[0].positives == 3 * sum((256 // s) ** 2 for s in (4, 8, 16, 32, 64))
    assert report.findings[0].code == "stray-target"


def test_ssd_augmentation_in_distribution():
    torch.manual_seed(0)
    steps = [v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]
    augment, data, augmented_images = v2.Compose(steps), json.loads(EXAMPLE_PATH.read_text()), []
    for image, corners in (
        list(zip(data["images"], group_corners_by_image(data).values(), strict=True)) * 12
    ):
        if len(corners):
            size = image["height"], image["width"]
            boxes = tv_tensors.BoundingBoxes(
                corners, format="XYXY", canvas_size=size, dtype=torch.float32
            )
            pixels, boxes = augment(
                tv_tensors.Image(torch.zeros(1, *size, dtype=torch.uint8)), boxes
            )
            augmented_images.append(
                (pixels.shape[2], pixels.shape[1], boxes[ops.box_area(boxes) > 0].tolist())
            )
    live.assert_same_distribution("torchvision/ssd300", augmented_images)


@pytest.mark.parametrize("run_name", ["coco_early", "coco_late", "bccd_early", "bccd_late"])
def test_cascade_files_agree_with_torchvision(run_name):
    annotation_path = get_shared_path(f"data/cascade/{run_name[:4]}.json")
    files = [get_shared_path(f"data/cascade/{run_name}_stage{n}.npz") for n in (1, 2, 3)]
    options = {"proposals": files, "augment": False, "overrides": {"resize.mode": "none"}}
    report = deltastats.compute(
        annotation_path, preset="mmdet/cascade-rcnn", sampling=False, **options
    )
    boxes = group_corners_by_image(json.loads(annotation_path.read_text()))
    for stage, file, threshold in zip(report.stages[1:], files, (0.5, 0.6, 0.7), strict=True):
        saved, coder, targets = dict(np.load(file)), _utils.BoxCoder(stage.configured_weights), []
        for image in np.unique(saved["image_id"]):
            gt = torch.tensor(boxes[image]).float()
            proposals = torch.cat([torch.tensor(saved["boxes"][saved["image_id"] == image]), gt])
            gt_indices = _utils.Matcher(threshold, threshold)(ops.box_iou(gt, proposals))
            targets.append(
                coder.encode_single(gt[gt_indices[gt_indices >= 0]], proposals[gt_indices >= 0])
            )
        live.assert_encoded(stage, torch.cat(targets))


def test_box_coder_agrees():
    rng, weights = np.random.default_rng(0), (10, 9, 5, 4)
    gt, boxes = (rng.uniform(1, 50, (2, 99, 2, 2)).cumsum(axis=2)).reshape(2, -1, 4)
    coder, reference_coder = deltastats.BoxCoder(weights), _utils.BoxCoder(weights)
    encoded = reference_coder.encode_single(torch.tensor(gt), torch.tensor(boxes))
    np.testing.assert_allclose(coder.encode(gt, boxes), encoded, atol=1e-9)
    decoded = reference_coder.decode_single(encoded * 9, torch.tensor(boxes))
    np.testing.assert_allclose(coder.decode(encoded.numpy() * 9, boxes), decoded, atol=1e-6)


def test_examples_run(tmp_path):
    def run_script(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=REPOSITORY_ROOT / "examples", text=True
        )

    recorded, computed = run_script("record_torchvision.py").splitlines()[-2:]
    assert "positives" in recorded and recorded.replace("recorded", "computed") == computed
    run_script("dump_proposals.py", tmp_path / "p.npz")
    report = deltastats.compute(
        EXAMPLE_PATH, preset="torchvision/faster-rcnn", proposals=tmp_path / "p.npz"
    )
    assert report.stage("roi").source == "proposals"
