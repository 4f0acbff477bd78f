import io

import pytest
from frameworks import live, pasting
from frameworks.pasting import (
    STRIDES_4_TO_128,
    make_anchor_overrides,
    make_size_overrides,
    make_stage_overrides,
)

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("torchvision", minversion="0.20")

import torch  # noqa: E402
from frameworks import narrow_torchvision as narrow  # noqa: E402

DATA = live.make_small_dataset(3)
SSD_SIZES = [[0.04, 0.1], [0.1, 0.2], [0.2, 0.35], [0.35, 0.5], [0.5, 0.7], [0.7, 0.9]]
CHANGES = {
    "anchors": (narrow.build_retinanet, make_anchor_overrides(STRIDES_4_TO_128[1:])),
    "finer level": (narrow.build_retinanet, make_anchor_overrides(STRIDES_4_TO_128)),
    "finer, and no coarsest": (
        narrow.build_retinanet,
        make_anchor_overrides(STRIDES_4_TO_128[:-1]),
    ),
    "three levels": (narrow.build_retinanet, make_anchor_overrides(STRIDES_4_TO_128[1:4])),
    "more anchors": (
        narrow.build_retinanet,
        make_anchor_overrides(STRIDES_4_TO_128[1:], ratios=(0.2, 0.5, 1, 2, 5)),
    ),
    "input size": (narrow.build_retinanet, make_size_overrides(330, 421)),
    "thresholds": (
        narrow.build_retinanet,
        make_stage_overrides("dense", iou=0.35, weights=(5, 6, 2, 3)),
    ),
    "more rpn anchors": (narrow.build_faster_rcnn, make_anchor_overrides(STRIDES_4_TO_128[:-1])),
    "coarser rpn": (
        narrow.build_faster_rcnn,
        make_anchor_overrides(STRIDES_4_TO_128[1:], scales=(6,)),
    ),
    "two stages": (
        narrow.build_faster_rcnn,
        make_stage_overrides(
            "rpn", iou=0.5, background_iou=0.2, weights=(4, 4, 2, 2), cap=29, batch=100
        )
        | make_stage_overrides("roi", iou=0.6, weights=(8, 7, 4, 3))
        | {"proposals": 50},
    ),
    "ssd": (
        narrow.build_ssd300,
        {"anchors.sizes": SSD_SIZES, "anchors.ratios": [[1.5, 2.5, 4]]}
        | make_stage_overrides("dense", iou=0.4, weights=(7, 7, 3, 3)),
    ),
    "ssdlite": (narrow.build_ssdlite, {"anchors.sizes": SSD_SIZES, "anchors.ratios": [[1.5]]}),
}


def build_with_snippet(build, settings, times=1):
    model = build()
    recipe, snippet = pasting.make_complete_snippet(deltastats.Recipe.from_model(model), settings)
    for _ in range(times):
        exec(snippet, {"model": model})
    return model, recipe


@pytest.mark.parametrize("name", CHANGES)
def test_a_pasted_snippet_trains_on_the_predicted_positives(name):
    model, recipe = build_with_snippet(*CHANGES[name], times=2)  # The snippet must be idempotent.
    pasting.assert_predicted(
        pasting.record_training(model, narrow.generate_losses(model, DATA)), DATA, recipe
    )
    imported_recipe = deltastats.Recipe.from_model(model)
    assert imported_recipe.anchors.get_level_settings() == recipe.anchors.get_level_settings()
    assert [s.iou for s in imported_recipe.stages.values()] == [
        s.iou for s in recipe.stages.values()
    ]
    with torch.no_grad():
        assert "boxes" in model.eval()(next(narrow.generate_batches(DATA))[0])[0]


@pytest.mark.parametrize(
    ("build", "tune_flags"),
    [
        (narrow.build_retinanet, {}),
        (narrow.build_retinanet, pasting.ALL_TUNE_FLAGS),
        (narrow.build_faster_rcnn, {}),
        (narrow.build_ssd300, {}),
    ],
)
def test_tuned_snippet_trains_on_the_predicted_positives(build, tune_flags):
    model = build()
    recipe, snippet, data = pasting.tune_on_small_boxes(
        deltastats.Recipe.from_model(model), **tune_flags
    )
    exec(snippet, {"model": model})
    pasting.assert_predicted(
        pasting.record_training(model, narrow.generate_losses(model, data)), data, recipe
    )


def test_snippet_reinitializes_only_the_changed_layers():
    model = narrow.build_retinanet()
    before = set(map(id, parameters := list(model.parameters())))
    settings = make_anchor_overrides(STRIDES_4_TO_128, scales=(2, 3))
    exec(
        pasting.make_complete_snippet(deltastats.Recipe.from_model(model), settings)[1],
        {"model": model},
    )
    new_layers = {
        name.rpartition(".")[0] for name, p in model.named_parameters() if id(p) not in before
    }
    assert parameters and new_layers == {
        "backbone.fpn.inner_blocks.0.0",
        "backbone.fpn.layer_blocks.0.0",
        "head.classification_head.cls_logits",
        "head.regression_head.bbox_reg",
    }


@pytest.mark.parametrize(
    ("name", "is_compatible"), [("anchors", True), ("more anchors", False), ("finer level", False)]
)
def test_snippet_states_checkpoint_compatibility(name, is_compatible):
    build, settings = CHANGES[name]
    model, checkpoint = build(), build().state_dict()
    _, snippet = pasting.make_complete_snippet(deltastats.Recipe.from_model(model), settings)
    exec(snippet, {"model": model})
    shapes = [
        {key: value.shape for key, value in s.items()} for s in (checkpoint, model.state_dict())
    ]
    assert (
        (shapes[0] == shapes[1]) == is_compatible == ("not load" not in snippet.replace("\n#", ""))
    )
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    build_with_snippet(build, settings)[0].load_state_dict(torch.load(file))


@pytest.mark.parametrize(
    ("build", "name", "key"),
    [
        (narrow.build_retinanet, "dense", "bbox_regression"),
        (narrow.build_ssd300, "dense", "bbox_regression"),
        (narrow.build_faster_rcnn, "rpn", "loss_rpn_box_reg"),
        (narrow.build_faster_rcnn, "roi", "loss_box_reg"),
    ],
)
def test_loss_weight_scales_only_its_own_loss(build, name, key):
    losses_by_run = []
    for settings in ({}, make_stage_overrides(name, loss_weight=0.25)):
        torch.manual_seed(0)
        model, _ = build_with_snippet(build, settings, times=2)
        losses_by_run.append(
            {k: v.item() for k, v in model(*next(narrow.generate_batches(DATA))).items()}
        )
    assert losses_by_run[0][key] > 0
    assert losses_by_run[1] == pytest.approx(losses_by_run[0] | {key: losses_by_run[0][key] / 4})
    assert deltastats.Recipe.from_model(model).stages[name].loss_weight == 0.25
