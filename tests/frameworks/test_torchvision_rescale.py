import pytest

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("torchvision")

import torch  # noqa: E402
from frameworks import narrow_torchvision as narrow  # noqa: E402
from frameworks import rescaling  # noqa: E402

BUILDERS = {
    "faster-rcnn": narrow.build_faster_rcnn,
    "retinanet": narrow.build_retinanet,
    "ssd300": narrow.build_ssd300,
    "ssdlite320": narrow.build_ssdlite,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_rescale_keeps_the_detections(name, cli):
    model, new_model = rescaling.randomize_parameters(BUILDERS[name]()), BUILDERS[name]()
    recipe = rescaling.make_rescaled_recipe(deltastats.Recipe.preset(f"torchvision/{name}"))
    recipe.save("new.toml")
    exec(cli("export", "new.toml", "--to", "torchvision").stdout, {"model": new_model})

    def load_converted():
        torch.save(model.state_dict(), "old.pth")
        cli("rescale", "old.pth", "new.toml", "--output", "new.pth")
        state_dict = torch.load("new.pth", weights_only=True)
        new_model.load_state_dict(state_dict)
        with pytest.raises(deltastats.InputError, match="already converted"):
            deltastats.rescale(state_dict, recipe)

    def detect(detector):
        return detector([rescaling.make_image()])[0]["boxes"]

    rescaling.assert_rescale_keeps_detections(model, new_model, recipe, detect, load_converted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_resumes_from_a_converted_checkpoint_with_ema(dtype, cli):
    model = rescaling.randomize_parameters(narrow.build_retinanet()).to(dtype)
    ema = torch.optim.swa_utils.AveragedModel(model)
    parameters = list(model.head.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=0.003)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    parts = {"model": model, "model_ema": ema, "optimizer": optimizer}
    torch.save({key: part.state_dict() for key, part in parts.items()} | {"epoch": 3}, "old.pth")
    recipe = rescaling.make_rescaled_recipe(deltastats.Recipe.preset("torchvision/retinanet"))
    recipe.save("new.toml")
    cli("rescale", "old.pth", "new.toml", "--output", "new.pth")
    checkpoint = torch.load("new.pth", weights_only=True)
    for key in ("model", "model_ema"):
        expected = deltastats.rescale(parts[key], recipe).state_dict()
        torch.testing.assert_close(checkpoint[key], expected)
    optimizer.load_state_dict(checkpoint["optimizer"])
    optimizer.step()
    assert (checkpoint["epoch"], optimizer.param_groups[0]["lr"]) == (3, 0.003)
    assert optimizer.state[parameters[0]]["step"] == 1


def test_safetensors_library_reads_the_converted_file(cli):
    safetensors = pytest.importorskip("safetensors.torch")
    state_dict = narrow.build_ssd300().state_dict()
    safetensors.save_file(state_dict, "old.safetensors")
    recipe = rescaling.make_rescaled_recipe(deltastats.Recipe.preset("torchvision/ssd300"))
    recipe.save("new.toml")
    cli("rescale", "old.safetensors", "new.toml", "--output", "new.safetensors")
    expected = deltastats.rescale(state_dict, recipe)
    torch.testing.assert_close(safetensors.load_file("new.safetensors"), expected)
