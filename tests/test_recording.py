"""`record`, Recording and Accumulator, on fake models."""

import copy
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from fake_torch import make_tensor

import deltastats
from deltastats import Accumulator, Recording
from deltastats.recording.hooks import hook_method

GT, ANCHOR = [10, 20, 50, 30], [0, 0, 20, 40]
DELTAS = [(30 - 10) / 20, (25 - 20) / 40, math.log(40 / 20), math.log(10 / 40)]


def test_add_regresses_from_the_boxes_to_the_ground_truth():
    accumulator = Accumulator()
    accumulator.add([GT], [ANCHOR])
    assert accumulator.stage().mean == pytest.approx(DELTAS)


def make_recording(*images):
    recording = Recording({"rpn": Accumulator(source="anchors")})
    for gt, anchors in images:
        recording.add_tensors("rpn", make_tensor(gt), make_tensor(anchors), 0.7)
    return recording


def test_merged_recordings_equal_one_of_all_their_images():
    near, stray = ([GT, GT], [ANCHOR, GT]), ([GT], [[100, 100, 120, 120]])
    first, second = make_recording(near), make_recording(stray, near)
    assert first.merge(second) is first
    report = first.report()
    assert report.to_json() == make_recording(near, stray, near).report().to_json()
    assert (report.data.images, report.stages[0].positives) == (3, 5)
    assert report.stages[0].forced_share == pytest.approx(3 / 5)
    assert (report.findings[0].code, report.findings[0].count) == ("stray-target", 1)
    assert second.report().data.images == 2


def test_recordings_with_other_stages_do_not_merge():
    with pytest.raises(deltastats.InputError, match="same stages"):
        make_recording().merge(Recording({"roi": Accumulator()}))


class Head:
    def __init__(self):
        self.factor = 2

    def assign(self, value):
        return self.factor * value


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda head: pickle.loads(pickle.dumps(head))]
)
def test_copy_of_a_hooked_object_has_no_hook(duplicate):
    head, calls = Head(), []
    with (
        hook_method(head, "assign", lambda arguments, result: calls.append((arguments, result))),
        hook_method(head, "assign", lambda arguments, result: calls.append(result), before=True),
    ):
        head.factor = 3
        other = duplicate(head)
        assert vars(other) == {"factor": 3}
        other.factor = 5
        assert (other.assign(1), head.assign(1)) == (5, 3)
    head.assign(1)
    assert calls == [None, ({"value": 1}, 3)]
    assert vars(head) == {"factor": 3}


def test_instance_method_override_is_restored():
    head = Head()
    head.assign = abs
    with hook_method(head, "assign", lambda *_: None):
        assert head.assign(-1) == 1
        assert copy.deepcopy(head).assign is abs
    assert head.assign is abs


def make_instance(module, *names, **attributes):
    """Return an instance of a chain of subclasses called `names`, base class first."""
    subclass = object
    for name in names:
        subclass = type(name, (subclass,), {"__module__": module})
    instance = subclass()
    vars(instance).update(attributes)
    return instance


def make_mmdet_model(head_class):
    def assign(pred_instances, gt_instances):
        return SimpleNamespace(gt_inds=np.array([0, 1]))

    head = make_instance(
        "mmdet",
        "AnchorHead",
        head_class,
        assigner=make_instance("mmdet", "MaxIoUAssigner", assign=assign, pos_iou_thr=0.7),
        sampler=make_instance("mmdet", "PseudoSampler"),
        bbox_coder=make_instance("mmdet", "DeltaXYWHBBoxCoder", stds=[0.5] * 4, means=[0] * 4),
        reg_decoded_bbox=False,
    )
    return make_instance("mmdet.models", "Detector", bbox_head=head)


def wrap_compiled(model):
    return SimpleNamespace(_orig_mod=model)


def wrap_distributed(model):
    return SimpleNamespace(module=model)


@pytest.mark.parametrize(
    ("head_class", "name", "wrap"),
    [
        ("RPNHead", "rpn", lambda model: model),
        ("RetinaHead", "dense", lambda model: wrap_compiled(wrap_distributed(model))),
        ("RetinaHead", "dense", lambda model: wrap_distributed(wrap_compiled(model))),
    ],
)
def test_a_stage_is_named_for_its_head_inside_any_wrappers(head_class, name, wrap):
    model = make_mmdet_model(head_class)
    with deltastats.record(wrap(model)) as recording:
        model.bbox_head.assigner.assign(
            SimpleNamespace(priors=make_tensor([GT, ANCHOR])),
            SimpleNamespace(bboxes=make_tensor([GT])),
        )
    (stage,) = recording.report().stages
    assert (stage.name, stage.source, stage.configured_weights) == (name, "anchors", [2] * 4)
    assert stage.mean == pytest.approx(DELTAS)
