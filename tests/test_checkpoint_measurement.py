"""`--checkpoint`, with a stand-in for the framework's network that finds the drawn rectangles."""

import gc
import json
import sys
import types
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import save_checkpoint
from inference_support import write_drawn_dataset
from PIL import Image
from support import DATA_DIRECTORY, get_findings_by_code, get_stage_moments

import deltastats
from deltastats.api.measure import open_run
from deltastats.cli.flags import MeasureFlags
from deltastats.frameworks.inference import proposals
from deltastats.frameworks.inference.configs import read_detectron2_model, read_mmdet_model
from deltastats.frameworks.inference.images import load_network_input
from deltastats.frameworks.rescaling.stored_model import MARKER_KEY

MMDET_CONFIG = (DATA_DIRECTORY / "configs/mmdet_cascade.txt").read_text()
REGRESSION_LAYERS = {
    "torchvision": "rpn.head.bbox_pred",
    "detectron2": "proposal_generator.rpn_head.anchor_deltas",
    "mmdet": "rpn_head.rpn_reg",
}
SPREAD = 0.05


def find_rectangle(pixels):
    rows, columns = np.nonzero(pixels.max(axis=2) > 120)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


class FakeNetwork:
    """Proposes shifted copies of the image's one rectangle. Each stage halves their error."""

    def __init__(self, spec):
        self.rng = np.random.default_rng(0)

    def propose_boxes(self, pixels):
        self.box = find_rectangle(pixels)
        shifts = self.rng.normal(0, SPREAD, (40, 2)) * (self.box[2:] - self.box[:2])
        return (self.box + np.tile(shifts, 2) + self.rng.normal(0, 1, (40, 4))).astype(np.float32)

    def refine_boxes(self, stage_index, boxes):
        return ((boxes + self.box) / 2).astype(np.float32)


@pytest.fixture(scope="module")
def annotation_path(tmp_path_factory):
    return write_drawn_dataset(tmp_path_factory.mktemp("images"), 70, max_box_count=1)[0]


def make_state_dict(framework):
    layer, bias = REGRESSION_LAYERS[framework], np.zeros(12, np.float32)
    return {"backbone.bias": bias, f"{layer}.weight": bias[:, None], f"{layer}.bias": bias}


@pytest.fixture
def get_keywords(annotation_path, tmp_path, monkeypatch):
    """Install FakeNetwork. Return a function that gives `compute`'s keywords for a framework."""
    (tmp_path / "config.py").write_text(MMDET_CONFIG)
    (tmp_path / "config.yaml").write_text("MODEL: {ROI_HEADS: {NAME: CascadeROIHeads}}")
    detectors = {
        "torchvision": {"preset": "torchvision/faster-rcnn"},
        "detectron2": {"config": tmp_path / "config.yaml"},
        "mmdet": {"config": tmp_path / "config.py"},
    }
    for name in detectors:
        module = types.SimpleNamespace(Network=FakeNetwork)
        monkeypatch.setitem(sys.modules, f"deltastats.frameworks.inference.{name}", module)

    def get_keywords(framework, **entries):
        content = {"state_dict": make_state_dict(framework), **entries}
        return detectors[framework] | {
            "checkpoint": save_checkpoint(tmp_path / "model.pth", content),
            "images": annotation_path.parent,
            "input_size": 240,
        }

    return get_keywords


@pytest.mark.parametrize(
    ("framework", "appended_counts"), [("detectron2", [30, 0, 0]), ("mmdet", [30, 30])]
)
def test_each_cascade_stage_is_measured(annotation_path, get_keywords, framework, appended_counts):
    keywords = get_keywords(framework) | {"max_images": 30}
    report = deltastats.compute(annotation_path, **keywords)
    rpn, *stages = report.stages
    assert (rpn.images, report.data.checkpoint.images, report.data.proposals) == (70, 30, [])
    assert [stage.source for stage in stages] == ["proposals"] * len(appended_counts)
    assert [stage.std[0] for stage in stages] == pytest.approx(
        SPREAD / 2 ** np.arange(len(stages)), 0.15
    )
    # Detectron2 passes its appended box on; MMDetection removes it and appends a new one.
    assert {stage.positives for stage in stages} == {30 * 41}
    assert [stage.histograms.appended for stage in stages] == appended_counts
    assert stages[-1].groups["category"]
    assert not [finding.code for finding in report.findings if finding.file == "model.pth"]


def test_a_model_that_finds_nothing_is_an_error_finding(annotation_path, get_keywords, monkeypatch):
    boxes = np.array([[0, 0, 2, 2]], np.float32)
    monkeypatch.setattr(FakeNetwork, "propose_boxes", lambda self, pixels: boxes)
    keywords = get_keywords("torchvision") | {"max_images": 5}
    report = deltastats.compute(annotation_path, **keywords)
    assert "trained checkpoint" in get_findings_by_code(report, "error")["no-usable-proposal"].fix
    boxes = boxes[:0]
    with pytest.raises(deltastats.InputError, match="yields no box for roi in 5 images"):
        deltastats.compute(annotation_path, **keywords)


def test_only_sampled_boxes_reach_the_next_stage(annotation_path, get_keywords):
    keywords = get_keywords("detectron2") | {"overrides": {"stages.roi1.cap": 10}}
    report = deltastats.compute(annotation_path, max_images=50, **keywords)
    assert report.stage("roi1").sampled == pytest.approx(500)
    assert report.stage("roi2").sampled == pytest.approx(500, rel=0.15)
    assert "unsampled-stage" not in get_findings_by_code(report)


def test_the_sample_grows_until_sigma_is_precise(annotation_path, get_keywords, monkeypatch):
    monkeypatch.setattr(proposals, "MIN_IMAGE_COUNT", 10)
    monkeypatch.setattr(proposals, "TARGET_PRECISION", 0.12)
    keywords = get_keywords("torchvision")
    report = deltastats.compute(annotation_path, **keywords)
    low, high = np.array(report.stage("roi").std_interval)
    image_count = report.data.checkpoint.images
    assert 10 < image_count < 70
    assert 0.06 < ((high - low) / (high + low)).max() <= 0.12
    repeated = deltastats.compute(annotation_path, max_images=image_count, **keywords)
    assert get_stage_moments(repeated) == get_stage_moments(report)


@pytest.mark.parametrize("preset", ["detectron2/faster-rcnn", "torchvision/ssd300"])
def test_pixels_are_augmented_like_the_boxes(annotation_path, preset):
    overrides = {"augment.vertical_flip": 0.3}
    run = open_run(
        annotation_path, preset=preset, images=annotation_path.parent, overrides=overrides
    )
    for index in range(12):
        image = load_network_input(run, index)
        assert image.pixels.shape[1::-1] == tuple(image.ground_truth.image_sizes[:, 0])
        assert find_rectangle(image.pixels) == pytest.approx(image.ground_truth.boxes[:, 0], abs=2)


def test_the_commands_write_and_reuse_the_report(annotation_path, get_keywords, cli, tmp_path):
    get_keywords("torchvision")
    flags = [annotation_path, "--preset", "torchvision/faster-rcnn", "--input-size", 240]
    flags += ["--checkpoint", "model.pth", "--images", annotation_path.parent, "--max-images", 30]
    output = cli("compute", *flags, "--json", "report.json").stdout
    assert "Checkpoint: model.pth, run on 30 images" in output
    assert "--checkpoint model.pth --max-images 30" in " ".join(output.replace("\\", "").split())
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["data"]["checkpoint"] == {"file": "model.pth", "images": 30}
    snippet = cli("export", "report.json", "--to", "detectron2").stdout
    assert "ROI_BOX_HEAD" in snippet and "BBOX_REG_WEIGHTS" in snippet
    cli("check", *flags, "--baseline", "report.json", "--tolerance", 100)
    (tmp_path / "old.json").write_text(annotation_path.read_text())
    cli("check", *flags, "--baseline", "old.json", "--tolerance", 100)
    assert "give the checkpoint to `compute`" in cli("tune", *flags, code=2).stderr
    assert "roi" in cli("check", *flags, code=1).stdout
    cli("compute", *flags, "--json", "model.pth", "--force", code=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": None}, "--checkpoint requires --images DIR"),
        ({"checkpoint": None, "device": "cpu"}, "--device requires --checkpoint"),
        ({"checkpoint": {}}, "expected a path, got a value of type dict"),
        ({"max_images": 0}, "max_images: expected an integer from 1"),
        ({"proposals": __file__}, "a checkpoint or proposals, not both"),
        ({"preset": "mmdet/retinanet"}, "has no RoI stage"),
        ({"preset": "tensorflow/faster-rcnn"}, "pass --proposals instead"),
        ({"preset": None}, "is from torchvision, and detectron2/cascade-rcnn is for Detectron2"),
    ],
)
def test_invalid_options_are_named(annotation_path, get_keywords, changes, message):
    with pytest.raises(deltastats.InputError, match=message):
        deltastats.compute(annotation_path, **get_keywords("torchvision") | changes)


@pytest.mark.parametrize("checkpoint", [None, Path(__file__)])
def test_only_a_checkpoint_enables_garbage_collection(checkpoint, tmp_path, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    MeasureFlags(checkpoint=checkpoint, images=tmp_path).to_options()
    assert gc.isenabled() == bool(checkpoint)


def test_a_missing_framework_is_named(annotation_path, get_keywords, monkeypatch):
    keywords = get_keywords("mmdet")
    monkeypatch.delitem(sys.modules, "deltastats.frameworks.inference.mmdet")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(deltastats.InputError, match="requires MMDetection, which cannot be imp"):
        deltastats.compute(annotation_path, **keywords)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), r"the image 2\.png is not in "),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), r"2\.png: .*truncated"),
        (lambda path: Image.new("L", (9, 8)).save(path), r"2\.png: is 9×8, but .* 160×120"),
        (lambda path: Image.new("L", (160, 120)).save(path, "EPS"), r"2\.png: .*cannot identify"),
    ],
)
def test_an_unusable_image_is_named(get_keywords, tmp_path, damage, message):
    path, _ = write_drawn_dataset(tmp_path, 3)
    damage(tmp_path / "2.png")
    with pytest.raises(deltastats.InputError, match=message):
        deltastats.compute(path, **get_keywords("torchvision") | {"images": tmp_path})


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "model['rpn_head']['bbox_coder'] = coder",
            r"rpn\.weights: 20,20,10,10 → 1",
        ),
        ("model['rpn_head']['anchor_generator']['scales'] = [2]", r"anchors\.sizes: 16"),
    ],
)
def test_a_different_stored_config_is_an_error(annotation_path, get_keywords, statement, message):
    keywords = get_keywords("mmdet", meta={"cfg": MMDET_CONFIG})
    assert deltastats.compute(annotation_path, max_images=1, **keywords).data.checkpoint
    keywords = get_keywords("mmdet", meta={"cfg": f"{MMDET_CONFIG}\n{statement}"})
    with pytest.raises(deltastats.InputError, match=f"its stored config differs .*{message}"):
        deltastats.compute(annotation_path, **keywords)


def test_a_rescaled_checkpoint_requires_its_new_weights(annotation_path, get_keywords, tmp_path):
    keywords = get_keywords("torchvision") | {"max_images": 1}
    state = OrderedDict(make_state_dict("torchvision"))
    state._metadata = {MARKER_KEY: {"coders": '{"rpn": [[9, 9, 4, 4], [0, 0, 0, 0]]}'}}
    save_checkpoint(tmp_path / "model.pth", state)
    with pytest.raises(deltastats.InputError, match=r"`rescale` differs .*9,9,4,4 → 1,1,1,1"):
        deltastats.compute(annotation_path, **keywords)
    assert deltastats.compute(annotation_path, weights={"rpn": [9, 9, 4, 4]}, **keywords).stages


def test_anchor_options_cannot_change_a_configured_model(annotation_path, get_keywords):
    with pytest.raises(deltastats.InputError, match=r"set in a config .*anchors\.ratios"):
        deltastats.compute(annotation_path, anchor_ratios=[0.3, 1, 3], **get_keywords("mmdet"))


def test_a_model_config_holds_only_data_and_registry_names(tmp_path):
    (path := tmp_path / "config.py").write_text(
        "from mmdet.models import FasterRCNN\n"
        "model = dict(type=FasterRCNN, neck=[dict(type='FPN', init_cfg=dict(checkpoint='a.pth'))])"
    )
    assert read_mmdet_model(path) == {"type": "FasterRCNN", "neck": [{"type": "FPN"}]}
    path.write_text("model = dict(type='FasterRCNN', neck=dict(type='os.getcwd'))")
    with pytest.raises(deltastats.InputError, match=r"type os\.getcwd is an import"):
        read_mmdet_model(path)
    (path := tmp_path / "config.yaml").write_text("MODEL: {X: !!python/name:os.getcwd }")
    with pytest.raises(deltastats.InputError, match="configs are never run"):
        read_detectron2_model(path)
