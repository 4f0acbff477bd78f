"""Assertions shared by the tests that rescale real models."""

import pytest
import torch

import deltastats
from deltastats.recipe.overrides import apply_overrides


def make_rescaled_recipe(base, means=(0, 0, 0, 0)):
    """Return `base` with other weights in every stage and coordinate."""
    overrides = {}
    for index, (name, stage) in enumerate(base.stages.items()):
        factors = (0.43 + index, 1.7, 3.1, 0.61)
        weights = [weight * factor for weight, factor in zip(stage.weights, factors, strict=True)]
        overrides |= {f"stages.{name}.weights": weights, f"stages.{name}.means": means}
    return deltastats.Recipe.from_spec(apply_overrides(base, overrides))


def randomize_parameters(model):
    """Initialize `model` so that its deltas are far from 0 and its scores have no ties."""
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                torch.nn.init.normal_(module.bias, std=0.2)
    return model.eval()


def make_image(size=128):
    return torch.rand(3, size, size, generator=torch.Generator().manual_seed(0))


def assert_rescale_keeps_detections(model, new_model, recipe, detect, load_converted):
    """Assert equal boxes after each kind of conversion, and different boxes without one.

    Args:
        model: A model with the old coders.
        new_model: A model that was built from the export of `recipe`.
        recipe: The recipe to convert to.
        detect: Returns a model's boxes (N, 4) for a fixed image.
        load_converted: Saves `model`, runs the command, and loads its output into `new_model`.
    """

    @torch.no_grad()
    def measure_error(other_model):
        boxes = detect(other_model.eval())
        return (expected[:, None] - boxes).abs().amax(2).amin(1).max().item()

    with torch.no_grad():
        expected = detect(model)
    assert len(expected) >= 5
    new_model.load_state_dict(model.state_dict())
    assert measure_error(new_model) > 1
    load_converted()
    assert measure_error(new_model) < 1e-2
    with pytest.raises(deltastats.InputError, match="already have"):
        deltastats.rescale(new_model, recipe)
    randomize_parameters(new_model).load_state_dict(deltastats.rescale(model.state_dict(), recipe))
    assert measure_error(new_model) < 1e-2
    assert measure_error(deltastats.rescale(model, recipe)) < 1e-2
    torch.testing.assert_close(model.state_dict(), new_model.state_dict())
