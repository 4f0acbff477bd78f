"""Verify the stored loader outcomes, and their assumptions about labels, in the frameworks."""

import json
import sys

import pytest
from support import REPOSITORY_ROOT

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")

sys.path.append(str(REPOSITORY_ROOT / "tools"))
import loader_outcome  # noqa: E402

BOX = [8.0, 8, 56, 56]


@pytest.mark.parametrize("loader", loader_outcome.LOADERS)
def test_stored_outcomes_match_the_loader(loader):
    framework = loader.partition("/")[0]
    pytest.importorskip(framework, minversion="0.20" if framework == "torchvision" else None)
    stored = json.loads(loader_outcome.OUTCOMES_PATH.read_text())
    assert loader_outcome.collect_outcomes(loader) == {
        name: row[loader] for name, row in stored.items()
    }


def compute_torchvision_losses(detector, label):
    """Return the losses of one training step of a tiny three-class model."""
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels, anchors = 4, AnchorGenerator(((40,),), ((1.0,),))
    size = {"min_size": 64, "max_size": 64}
    if detector == "faster-rcnn":
        model = detection.FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, **size)
    elif detector == "retinanet":
        model = detection.RetinaNet(backbone, 3, anchor_generator=anchors, **size)
    else:
        backbone.out_channels = [4]
        model = detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]]), (64, 64), 3)
    target = {"boxes": torch.tensor([BOX]), "labels": torch.tensor([label])}
    return model.train()([torch.rand(3, 64, 64)], [target])


def test_torchvision_labels():
    pytest.importorskip("torchvision", minversion="0.20")
    assert compute_torchvision_losses("faster-rcnn", 0)["loss_box_reg"] == 0
    assert compute_torchvision_losses("faster-rcnn", 2)["loss_box_reg"] > 0
    # SSD mines three negatives for each foreground anchor, so with none it has no class loss.
    assert compute_torchvision_losses("ssd", 0)["classification"] == 0
    assert compute_torchvision_losses("ssd", 2)["classification"] > 0
    # RetinaNet starts at a score of 0.01, so only a foreground label gives much loss.
    assert compute_torchvision_losses("retinanet", 0)["classification"] > 0.5
    for detector in ("faster-rcnn", "retinanet", "ssd"):
        with pytest.raises((IndexError, RuntimeError)):
            compute_torchvision_losses(detector, 3)


def test_detectron2_labels():
    pytest.importorskip("detectron2")
    from detectron2.layers import ShapeSpec
    from detectron2.modeling import FastRCNNOutputLayers
    from detectron2.modeling.box_regression import Box2BoxTransform
    from detectron2.structures import Boxes, Instances
    from detectron2.utils.events import EventStorage

    head = FastRCNNOutputLayers(
        ShapeSpec(channels=4), box2box_transform=Box2BoxTransform((1, 1, 1, 1)), num_classes=3
    )

    def compute_box_loss(label):
        boxes = Boxes(torch.tensor([BOX]))
        sampled = Instances((64, 64), proposal_boxes=boxes, gt_classes=torch.tensor([label]))
        with EventStorage():
            return head.losses(head(torch.ones(1, 4)), [sampled])["loss_box_reg"]

    assert compute_box_loss(2) > 0
    assert compute_box_loss(3) == 0
    with pytest.raises(IndexError):
        compute_box_loss(4)


def test_mmdet_labels():
    pytest.importorskip("mmdet")
    from mmdet.models import BBoxHead
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")
    head = BBoxHead(in_channels=4, roi_feat_size=1, num_classes=3)

    def compute_box_loss(label):
        rois, ones = torch.tensor([[0, *BOX]]), torch.ones(1, 4)
        losses = head.loss(*head(ones), rois, torch.tensor([label]), torch.ones(1), ones, ones)
        return losses["loss_bbox"]

    assert compute_box_loss(2) > 0
    assert compute_box_loss(3) == 0
    with pytest.raises(IndexError):
        compute_box_loss(4)


def test_mmdet_assigns_anchors_to_both_duplicate_boxes():
    pytest.importorskip("mmdet")
    from mmdet.models.task_modules import MaxIoUAssigner
    from mmengine.registry import init_default_scope
    from mmengine.structures import InstanceData

    init_default_scope("mmdet")
    anchors = InstanceData(priors=torch.tensor([BOX, [8.0, 8, 56, 50]]))
    gt_instances = InstanceData(bboxes=torch.tensor([BOX, BOX]), labels=torch.tensor([0, 0]))
    assert MaxIoUAssigner(0.5, 0.4).assign(anchors, gt_instances).gt_inds.tolist() == [2, 1]
