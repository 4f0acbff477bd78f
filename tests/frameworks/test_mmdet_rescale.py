import copy
from pathlib import Path

import pytest

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("mmdet")

import torch  # noqa: E402
from frameworks import rescaling  # noqa: E402
from frameworks.test_mmdet import ATSS, CASCADE, FASTER, RETINANET  # noqa: E402
from frameworks.test_mmdet_snippets import SSDLITE, write_narrow_config  # noqa: E402
from mmdet.registry import MODELS  # noqa: E402
from mmdet.structures import DetDataSample  # noqa: E402
from mmengine import Config, MessageHub  # noqa: E402
from mmengine.runner import load_checkpoint  # noqa: E402

RPN = "rpn/rpn_r50_fpn_1x_coco.py"


def build_detector(config):
    settings = copy.deepcopy(config.model)
    if "rcnn" in settings.test_cfg:
        settings.test_cfg.rcnn.score_thr, settings.test_cfg.rpn.max_per_img = 0, 10
    elif "score_thr" in settings.test_cfg:
        settings.test_cfg.update(score_thr=0, max_per_img=20)
    else:
        settings.test_cfg.rpn.max_per_img = 20
    detector = MODELS.build(settings)
    if "SSD" in settings.get("bbox_head", {}).get("type", ""):
        detector.bbox_head.loss_cls = None  # MMDetection 3.3's predict reads it, but SSD has none.
    return detector


def list_coders(detector):
    coders = [module.bbox_coder for module in detector.modules() if hasattr(module, "bbox_coder")]
    return [(list(coder.means), list(coder.stds)) for coder in coders]


def detect(detector):
    sample = DetDataSample(metainfo={"img_shape": (128, 128), "scale_factor": (1, 1)})
    return detector.predict(rescaling.make_image()[None], [sample])[0].pred_instances.bboxes


@pytest.mark.parametrize("base_config", [FASTER, CASCADE, RETINANET, SSDLITE, ATSS, RPN])
def test_rescale_keeps_the_detections(base_config, cli, tmp_path):
    config_path = write_narrow_config(tmp_path, base_config)
    means = (0, 0, 0, 0) if base_config == ATSS else (0.02, -0.05, 0.1, -0.2)
    recipe = rescaling.make_rescaled_recipe(deltastats.Recipe.load(config_path), means)
    recipe.save("new.toml")
    snippet = cli("export", "new.toml", "--to", "mmdet").stdout
    Path("new.py").write_text(config_path.read_text() + snippet)
    config, new_config = Config.fromfile(config_path), Config.fromfile("new.py")
    model = rescaling.randomize_parameters(build_detector(config))
    new_model = build_detector(new_config)

    def load_converted():
        message_hub = MessageHub(str(tmp_path))
        message_hub.update_info("cfg", config.pretty_text)
        message_hub.update_scalar("train/loss", 0.5)
        checkpoint = {
            "meta": {"cfg": config.pretty_text},
            "state_dict": model.state_dict(),
            "message_hub": message_hub.state_dict(),
        }
        torch.save(checkpoint, "old.pth", _use_new_zipfile_serialization=base_config != FASTER)
        cli("rescale", "old.pth", "new.toml", "--output", "new.pth")
        converted = load_checkpoint(new_model, "new.pth", strict=True)
        assert converted["message_hub"]["log_scalars"]["train/loss"].current() == 0.5
        for entries in (converted["meta"], converted["message_hub"]["runtime_info"]):
            stored_model = build_detector(Config.fromstring(entries["cfg"], ".py"))
            assert list_coders(stored_model) == list_coders(new_model) != list_coders(model)

    rescaling.assert_rescale_keeps_detections(model, new_model, recipe, detect, load_converted)
