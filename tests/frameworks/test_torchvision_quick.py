"""The torchvision tests that are fast enough for every CI run."""

import copy
import io
import warnings

import pytest
from frameworks import live, pasting

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("torchvision", minversion="0.20")

import torch  # noqa: E402
from frameworks import narrow_torchvision as narrow  # noqa: E402

DATA = live.make_small_dataset(3)


def test_from_model_recipe_matches_the_recording():
    model = narrow.build_faster_rcnn(
        rpn_fg_iou_thresh=0.6, rpn_bg_iou_thresh=0.2, bbox_reg_weights=(8, 7, 4, 3)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        recipe = deltastats.Recipe.from_model(model)
    assert (recipe.stages["rpn"].background_iou, recipe.assumptions) == (0.2, ())
    assert (recipe.loader.num_classes, recipe.loader.masks) == (narrow.CLASS_COUNT, "none")
    pasting.assert_predicted(
        pasting.record_training(model, narrow.generate_losses(model, DATA)), DATA, recipe
    )


@pytest.mark.parametrize(
    ("build", "attribute", "value"),
    [
        (narrow.build_retinanet, "sizes", ((8, 10, 12),) * 5),
        (narrow.build_retinanet, "aspect_ratios", ((0.2, 1, 5),) * 5),
        (narrow.build_ssd300, "scales", [0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5]),
    ],
)
def test_from_model_reads_the_effective_anchors(build, attribute, value):
    model = build()
    setattr(model.anchor_generator, attribute, value)
    with pytest.warns(UserWarning, match="does nothing in torchvision"):
        recipe = deltastats.Recipe.from_model(model)
    assert "anchors that it uses" in recipe.assumptions[0]
    pasting.assert_predicted(
        pasting.record_training(model, narrow.generate_losses(model, DATA)), DATA, recipe
    )


def test_a_pasted_snippet_trains_on_the_predicted_positives():
    model = narrow.build_retinanet()
    settings = pasting.make_anchor_overrides(
        pasting.STRIDES_4_TO_128, scales=(2, 3)
    ) | pasting.make_size_overrides(200, 333)
    settings |= pasting.make_stage_overrides(
        "dense", iou=0.4, background_iou=0.3, weights=(5, 6, 2, 3)
    )
    recipe, snippet = pasting.make_complete_snippet(deltastats.Recipe.from_model(model), settings)
    exec(snippet, {"model": model})
    pasting.assert_predicted(
        pasting.record_training(model, narrow.generate_losses(model, DATA)), DATA, recipe
    )


def test_model_saved_or_copied_during_recording_has_no_hooks():
    model, file = narrow.build_faster_rcnn(), io.BytesIO()
    with torch.no_grad(), deltastats.record(model) as recording:
        torch.save(model, file)
        file.seek(0)
        for other in (torch.load(file, weights_only=False), copy.deepcopy(model)):
            next(narrow.generate_losses(other, DATA))
            assert vars(other.rpn).keys() == vars(narrow.build_faster_rcnn().rpn).keys()
        next(narrow.generate_losses(model, DATA))
    assert b"deltastats" not in file.getvalue()
    assert recording.report().data.images == 1
