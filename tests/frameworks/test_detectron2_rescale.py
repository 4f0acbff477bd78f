import pickle
from pathlib import Path

import pytest

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("detectron2")

from detectron2.checkpoint import DetectionCheckpointer  # noqa: E402
from detectron2.modeling import build_model  # noqa: E402
from frameworks import rescaling  # noqa: E402
from frameworks.test_detectron2 import C4, CASCADE, FPN, RETINANET  # noqa: E402
from frameworks.test_detectron2_snippets import load_config, write_user_config  # noqa: E402


@pytest.mark.parametrize(
    ("base_config", "suffix"), [(FPN, "pkl"), (C4, "pth"), (RETINANET, "pth"), (CASCADE, "pth")]
)
def test_rescale_keeps_the_detections(base_config, suffix, cli, tmp_path):
    config_path = write_user_config(tmp_path, base_config)
    recipe = rescaling.make_rescaled_recipe(deltastats.Recipe.load(config_path))
    recipe.save("new.toml")
    Path("new.yaml").write_text(cli("export", "new.toml", "--to", "detectron2").stdout)
    configs = load_config(config_path), load_config(config_path, tmp_path / "new.yaml")
    for config in configs:
        config.merge_from_list(["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0])
        config.merge_from_list(["MODEL.RPN.POST_NMS_TOPK_TEST", 10])
    model, new_model = map(build_model, configs)
    rescaling.randomize_parameters(model)

    def load_converted():
        DetectionCheckpointer(model, str(tmp_path)).save("old")
        arrays = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
        Path("old.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "model zoo"}))
        cli("rescale", f"old.{suffix}", "new.toml", "--output", f"new.{suffix}")
        DetectionCheckpointer(new_model).load(f"new.{suffix}")

    def detect(detector):
        return detector([{"image": rescaling.make_image()}])[0]["instances"].pred_boxes.tensor

    rescaling.assert_rescale_keeps_detections(model, new_model, recipe, detect, load_converted)
