import copy

import pytest
from frameworks import live, pasting
from frameworks.pasting import OCTAVE_ANCHOR_OVERRIDES, STRIDES_4_TO_128, make_stage_overrides
from support import save_json

import deltastats

pytestmark = pytest.mark.frameworks
effdet = pytest.importorskip("effdet")

import torch  # noqa: E402
from effdet.data.transforms import ResizePad  # noqa: E402
from frameworks.oracle_checks import import_oracle  # noqa: E402

SMALL = {"resize.size": [256, 128]}
CHANGES = {
    "finer level": SMALL | OCTAVE_ANCHOR_OVERRIDES,
    "a scale for each level": SMALL
    | {
        "anchors.sizes": [
            [scale * stride] for scale, stride in enumerate(STRIDES_4_TO_128[1:], start=2)
        ]
    }
    | make_stage_overrides("dense", loss_weight=20),
}


@pytest.fixture(autouse=True)
def restore_pretrained_loader(monkeypatch):
    """A snippet replaces this function for the rest of the process."""
    monkeypatch.setattr(effdet.factory, "load_pretrained", effdet.factory.load_pretrained)


@pytest.mark.parametrize("name", CHANGES)
def test_a_pasted_snippet_trains_on_the_predicted_positives(name, tmp_path):
    recipe, snippet = pasting.make_complete_snippet(
        deltastats.Recipe.preset("effdet/d0"), CHANGES[name]
    )
    config = effdet.get_efficientdet_config("tf_efficientdet_d0")
    exec(snippet, {"config": config})
    bench = effdet.DetBenchTrain(effdet.EfficientDet(config, pretrained_backbone=False))
    assert bench.loss_fn.box_loss_weight == recipe.stages["dense"].loss_weight

    annotation_path = save_json(tmp_path / "truth.json", live.make_small_dataset())
    images = import_oracle("effdet").load_transformed_boxes(
        annotation_path, ResizePad(tuple(config.image_size))
    )
    boxes, classes = zip(*images, strict=True)
    pixels = torch.rand(len(boxes), 3, *config.image_size)
    bench(pixels, {"bbox": boxes, "cls": classes})["loss"].backward()
    positives = bench.anchor_labeler.batch_label_anchors(boxes, classes)[2].sum()
    predicted = deltastats.compute(annotation_path, config=recipe, augment=False).stages[0]
    assert predicted.positives == positives > 0


@pytest.mark.parametrize(
    "changes", [OCTAVE_ANCHOR_OVERRIDES, {"anchors.ratios": [[0.25, 1, 2, 4]]}]
)
def test_pretrained_weights_load_into_layers_of_new_shapes(changes, monkeypatch):
    config = effdet.get_efficientdet_config("tf_efficientdet_d0")
    pretrained = effdet.EfficientDet(copy.deepcopy(config), pretrained_backbone=False).state_dict()
    monkeypatch.setattr(effdet.helpers, "load_state_dict_from_url", lambda *_, **__: pretrained)
    stock_loader = effdet.factory.load_pretrained
    _, snippet = pasting.make_complete_snippet(deltastats.Recipe.preset("effdet/d0"), changes)
    exec(snippet, {"config": config})
    model = effdet.create_model_from_config(config, pretrained=True)
    loaded_modules = ("backbone.",) if "anchors.strides" in changes else ("backbone.", "fpn.")
    for key, tensor in model.state_dict().items():
        assert not key.startswith(loaded_modules) or torch.equal(tensor, pretrained[key])
    with pytest.raises(RuntimeError, match="size mismatch"):
        stock_loader(model, config.url)
