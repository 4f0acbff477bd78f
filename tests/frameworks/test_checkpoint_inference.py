"""`compute(checkpoint=…)` agrees with `record` on briefly trained models.

The reference is each framework's own training pass. With flips and samplers, which are random on
both sides, the 95% intervals must overlap. Without them, the statistics must be equal.
"""

import copy
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from inference_support import write_drawn_dataset
from PIL import Image

import deltastats

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")

IMAGE_COUNT, STEP_COUNT = 40, 120
SHORT_SIDE, LONG_SIDE = 144, 192


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_drawn_dataset(tmp_path_factory.mktemp("images"), IMAGE_COUNT)


def list_samples(dataset, scale):
    """Return (RGB pixels (3, H, W), boxes, labels) of each image, as it is and mirrored."""
    (path, data), samples = dataset, []
    for entry in data["images"]:
        image = Image.open(path.parent / entry["file_name"])
        image = image.resize([round(side * scale) for side in image.size], Image.BILINEAR)
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1)
        annotations = [a for a in data["annotations"] if a["image_id"] == entry["id"]]
        boxes = torch.tensor([a["bbox"] for a in annotations]) * scale
        boxes[:, 2:] += boxes[:, :2]
        labels = torch.tensor([a["category_id"] - 1 for a in annotations])
        mirrored = boxes.clone()
        mirrored[:, [0, 2]] = image.width - boxes[:, [2, 0]]
        samples += [(pixels, boxes, labels), (pixels.flip(2), mirrored, labels)]
    return samples


def record_pass(model, compute_loss, samples):
    with torch.no_grad(), deltastats.record(model) as recording:
        for sample in samples:
            compute_loss(*sample)
    return recording.report()


def train_and_record(model, compute_loss, samples, samplers):
    """Train `model` briefly. Return recordings with, and without, flips and RoI sampling.

    `samplers` lists the (object, attribute) of each RoI batch size.
    """
    torch.set_num_threads(1)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, 2e-3)
    for step in range(STEP_COUNT):
        optimizer.zero_grad()
        compute_loss(*samples[step * 7 % len(samples)]).backward()
        optimizer.step()
    randomized = record_pass(model, compute_loss, samples)
    for sampler, attribute in samplers:
        setattr(sampler, attribute, 4096)
    return randomized, record_pass(model, compute_loss, samples[::2])


def assert_agreement(dataset, recordings, **keywords):
    keywords |= {"images": dataset[0].parent, "device": "cpu"}
    compute = partial(deltastats.compute, dataset[0], **keywords)
    report, (randomized, deterministic) = compute(), recordings
    assert report.data.checkpoint.images == IMAGE_COUNT
    assert not [finding.code for finding in report.findings if finding.severity == "error"]
    for actual, expected in zip(report.stages[1:], randomized.stages[1:], strict=True):
        assert actual.source == "proposals"
        assert actual.sampled == pytest.approx(expected.sampled / 2, rel=0.1)
        for name in ("mean_interval", "std_interval"):
            lows, highs = np.stack([getattr(actual, name), getattr(expected, name)], axis=1)
            assert (lows.max(axis=0) <= highs.min(axis=0)).all()
    stages = compute(augment=False, sampling=False).stages
    for actual, expected in zip(stages[1:], deterministic.stages[1:], strict=True):
        assert actual.positives == expected.positives
        assert actual.mean + actual.std == pytest.approx(expected.mean + expected.std, abs=1e-5)
    if torch.cuda.is_available():
        allocation_count = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        cuda_stages = compute(augment=False, sampling=False, device=None).stages
        assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocation_count
        # TF32 convolutions reorder proposals with close scores.
        for actual, expected in zip(cuda_stages, stages, strict=True):
            assert actual.std == pytest.approx(expected.std, rel=0.03)
    return report


def test_torchvision_agrees_with_record(dataset, tmp_path):
    from frameworks.narrow_torchvision import build_faster_rcnn

    torch.manual_seed(0)
    model = build_faster_rcnn(min_size=SHORT_SIDE, max_size=LONG_SIDE, rpn_post_nms_top_n_train=200)
    model.rpn.box_coder.weights = (2, 2, 3, 3)

    def compute_loss(pixels, boxes, labels):
        return sum(model([pixels / 255], [{"boxes": boxes, "labels": labels + 1}]).values())

    recipe = deltastats.Recipe.from_model(model)
    samplers = [(model.roi_heads.fg_bg_sampler, "batch_size_per_image")]
    recorded = train_and_record(model, compute_loss, list_samples(dataset, 1.2), samplers)
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"model": state, "epoch": 1}, tmp_path / "model.pth")
    assert_agreement(dataset, recorded, config=recipe, checkpoint=tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("builder", "preset"),
    [
        ("fasterrcnn_resnet50_fpn", "faster-rcnn"),
        ("fasterrcnn_resnet50_fpn_v2", "faster-rcnn"),
        ("fasterrcnn_mobilenet_v3_large_fpn", "faster-rcnn-mobilenet"),
    ],
)
def test_stock_torchvision_models_give_their_own_proposals(builder, preset, tmp_path):
    from safetensors.torch import save_file
    from torchvision.models import detection

    from deltastats.frameworks.inference.load import load_network

    options = {"min_size": 96, "rpn_pre_nms_top_n_test": 2000, "rpn_post_nms_top_n_test": 2000}
    model = getattr(detection, builder)(weights_backbone=None, num_classes=3, **options).eval()
    pixels = torch.randint(0, 255, (96, 130, 3), dtype=torch.uint8)
    with torch.no_grad():
        batch, _ = model.transform([pixels.permute(2, 0, 1) / 255])
        for module in model.backbone.modules():
            module.momentum = 1  # One batch sets the running statistics of each BatchNorm.
        model.backbone.train()(batch.tensors)
        (expected,), _ = model.rpn(batch, model.backbone.eval()(batch.tensors))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    recipe = deltastats.Recipe.preset(f"torchvision/{preset}")
    network = load_network(tmp_path / "model.safetensors", recipe, None, "cpu")
    actual = network.propose_boxes(pixels.numpy())
    assert len(expected) > 20
    assert np.sort(actual, axis=0) == pytest.approx(np.sort(expected.numpy(), axis=0), abs=0.05)


def test_layer_and_device_errors_name_the_cause(dataset, tmp_path):
    from frameworks.narrow_torchvision import build_faster_rcnn

    state, key = build_faster_rcnn().state_dict(), "rpn.head.bbox_pred.bias"
    for changes, keywords, message in [
        ({key: None}, {}, f"lacks layers .*{key}"),
        ({"rpn.extra": torch.ones(1)}, {}, "has layers .*rpn.extra"),
        ({key: state[key] / 0}, {}, f"{key} has NaN"),
        ({}, {"anchor_ratios": [1, 2]}, r"cls_logits.weight has shape \(3, .*expects \(2, "),
        ({}, {"preset": "torchvision/faster-rcnn-mobilenet"}, "ResNet backbone with the strides"),
        ({}, {"device": "cuda:99"}, "device 'cuda:99' is not available"),
    ]:
        torch.save({k: v for k, v in (state | changes).items() if v is not None}, tmp_path / "m")
        keywords = {"preset": "torchvision/faster-rcnn", "images": dataset[0].parent} | keywords
        with pytest.raises(deltastats.InputError, match=message):
            deltastats.compute(dataset[0], checkpoint=tmp_path / "m", **keywords)


def build_detectron2_config(name):
    config = pytest.importorskip("detectron2.model_zoo").get_config(name)
    config.merge_from_list(
        f"""MODEL.DEVICE cpu MODEL.MASK_ON False MODEL.BACKBONE.FREEZE_AT 0
        MODEL.RESNETS.STEM_OUT_CHANNELS 8 MODEL.RESNETS.RES2_OUT_CHANNELS 8
        MODEL.RESNETS.WIDTH_PER_GROUP 2 MODEL.FPN.OUT_CHANNELS 8 MODEL.ROI_BOX_HEAD.FC_DIM 32
        MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION 4 MODEL.PIXEL_STD [57.,57.,57.]
        MODEL.RPN.POST_NMS_TOPK_TRAIN 200 MODEL.RPN.PRE_NMS_TOPK_TRAIN 300
        MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 64 MODEL.ROI_HEADS.NUM_CLASSES 2
        INPUT.MIN_SIZE_TRAIN ({SHORT_SIDE},) INPUT.MAX_SIZE_TRAIN {LONG_SIDE}
        INPUT.MIN_SIZE_TEST {SHORT_SIDE} INPUT.MAX_SIZE_TEST {LONG_SIDE}""".split()
    )
    return config


@pytest.mark.parametrize(
    "name",
    ["COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml"],
)
def test_detectron2_agrees_with_record(name, dataset, tmp_path):
    config = build_detectron2_config(name)
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.modeling import build_model
    from detectron2.structures import Boxes, Instances
    from detectron2.utils.events import EventStorage

    torch.manual_seed(0)
    model = build_model(config).train()
    for module in model.modules():  # Without this, the residual sums overflow in 50 layers.
        if hasattr(module, "conv3"):
            module.conv3.norm.weight.fill_(0.1)

    def compute_loss(pixels, boxes, labels):
        instances = Instances(pixels.shape[1:], gt_boxes=Boxes(boxes), gt_classes=labels)
        return sum(model([{"image": pixels.flip(0), "instances": instances}]).values())

    samplers = [(model.roi_heads, "batch_size_per_image")]
    with EventStorage():
        recorded = train_and_record(model, compute_loss, list_samples(dataset, 1.2), samplers)
    DetectionCheckpointer(model, str(tmp_path), save_to_disk=True).save("model")
    config.MODEL.ROI_HEADS.NUM_CLASSES = 80  # The checkpoint's class count need not match.
    (config_path := tmp_path / "config.yaml").write_text(config.dump())
    report = assert_agreement(
        dataset, recorded, config=config_path, checkpoint=tmp_path / "model.pth"
    )

    arrays = {key: value.numpy() for key, value in model.state_dict().items()}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "zoo"}))
    keywords = {"config": config_path, "checkpoint": tmp_path / "model.pkl", "device": "cpu"}
    assert deltastats.compute(dataset[0], images=dataset[0].parent, **keywords).stages == (
        report.stages
    )


def load_mmdet_config(name):
    directory = Path(pytest.importorskip("mmdet").__file__).parent / ".mim/configs"
    from mmengine import Config

    config = Config.fromfile(directory / name)
    model = config.model
    model.backbone.update(depth=18, base_channels=4, stem_channels=4, frozen_stages=-1)
    model.neck.update(in_channels=[4, 8, 16, 32], out_channels=8)
    model.rpn_head.update(in_channels=8, feat_channels=8)
    model.roi_head.bbox_roi_extractor.update(out_channels=8)
    model.roi_head.bbox_roi_extractor.roi_layer.output_size = 4
    model.train_cfg.rpn_proposal.update(nms_pre=300, max_per_img=200)
    heads, stages = model.roi_head.bbox_head, model.train_cfg.rcnn
    for head, stage in zip(heads, stages, strict=True) if "cascade" in name else [(heads, stages)]:
        head.update(in_channels=8, fc_out_channels=32, roi_feat_size=4, num_classes=2)
        stage.sampler.num = 64
    config.train_dataloader.dataset.pipeline[2].scale = (LONG_SIDE, SHORT_SIDE)
    config.test_dataloader.dataset.pipeline[1].scale = (LONG_SIDE, SHORT_SIDE)
    config.val_dataloader.dataset.pipeline[1].scale = (LONG_SIDE, SHORT_SIDE)
    config.train_dataloader.dataset.metainfo = {"classes": ("car", "bus")}
    return config


@pytest.mark.parametrize(
    "name",
    ["faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"],
)
def test_mmdet_agrees_with_record(name, dataset, tmp_path):
    config = load_mmdet_config(name)
    from mmdet.registry import MODELS
    from mmdet.structures import DetDataSample
    from mmdet.utils import register_all_modules
    from mmengine.logging import HistoryBuffer
    from mmengine.structures import InstanceData

    register_all_modules()
    torch.manual_seed(0)
    model = MODELS.build(copy.deepcopy(config.model))
    model.train()

    def compute_loss(pixels, boxes, labels):
        sample = DetDataSample(metainfo={"img_shape": tuple(pixels.shape[1:])})
        sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        batch = {"inputs": [pixels.flip(0)], "data_samples": [sample]}
        return model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))[0]

    samplers = [(sampler, "num") for sampler in np.ravel(model.roi_head.bbox_sampler)]
    recorded = train_and_record(model, compute_loss, list_samples(dataset, 1.2), samplers)
    checkpoint = {
        "meta": {"cfg": config.pretty_text},
        "state_dict": model.state_dict(),
        "message_hub": {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}},
    }
    torch.save(checkpoint, tmp_path / "epoch_1.pth")
    config.dump(tmp_path / "config.py")
    keywords = {"config": tmp_path / "config.py", "checkpoint": tmp_path / "epoch_1.pth"}
    assert_agreement(dataset, recorded, **keywords)


@pytest.mark.parametrize(
    "preset",
    [
        "detectron2/faster-rcnn",
        "detectron2/faster-rcnn-c4",
        "detectron2/cascade-rcnn",
        "mmdet/faster-rcnn",
        "mmdet/cascade-rcnn",
    ],
)
def test_each_preset_builds_its_stock_network(preset, dataset, tmp_path):
    pytest.importorskip(preset.partition("/")[0])
    layer = "rpn_head.rpn_reg" if "mmdet" in preset else "proposal_generator.rpn_head.anchor_deltas"
    bias = torch.ones(60 if "c4" in preset else 12)
    weight = torch.ones(len(bias), 1024 if "c4" in preset else 256, 1, 1)
    state = {"backbone.x": bias, f"{layer}.weight": weight, f"{layer}.bias": bias}
    torch.save(state, tmp_path / "m.pth")
    keywords = {"preset": preset, "images": dataset[0].parent, "checkpoint": tmp_path / "m.pth"}
    with pytest.raises(deltastats.InputError, match=f"lacks layers that {preset} has: backbone"):
        deltastats.compute(dataset[0], **keywords)
    with pytest.raises(deltastats.InputError, match=r"set in a config .*anchors\.ratios"):
        deltastats.compute(dataset[0], anchor_ratios=[0.3, 1, 3], **keywords)
