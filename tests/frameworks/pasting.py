"""Recipe overrides and assertions shared by the tests that apply snippets to real frameworks."""

import pytest
from shapes import make_scattered_dataset
from support import assert_same_targets, take_first_images

import deltastats
from deltastats.frameworks.export import find_omitted_keys, render_snippet
from deltastats.frameworks.export_plan import ExportPlan
from deltastats.recipe.overrides import apply_overrides

CLASSES = ("car", "person", "bus", "sign", "barrier")
ALL_TUNE_FLAGS = {"finer_level": True, "larger_input": True, "more_anchors": True}
STRIDES_4_TO_128 = [4, 8, 16, 32, 64, 128]


def make_anchor_overrides(strides, scales=(2.5, 3.5, 5), ratios=(0.4, 1, 1.7)):
    sizes = [[scale * stride for scale in scales] for stride in strides]
    return {"anchors.strides": strides, "anchors.sizes": sizes, "anchors.ratios": [ratios]}


def make_stage_overrides(name, **settings):
    return {f"stages.{name}.{key}": value for key, value in settings.items()}


def make_size_overrides(*size):
    return {"resize.size": size, "augment.sizes": [], "augment.size_sampling": "choice"}


OCTAVE_ANCHOR_OVERRIDES = make_anchor_overrides(
    STRIDES_4_TO_128, scales=(3, 3 * 2**0.5), ratios=(0.25, 2)
)
# Keyed by the stem of a file in tests/data/configs/tensorflow.
TENSORFLOW_CHANGES = {
    "ssd-fpnlite320": OCTAVE_ANCHOR_OVERRIDES
    | {"anchors.base_sizes": [3 * stride for stride in STRIDES_4_TO_128], "resize.size": [384, 256]}
    | make_stage_overrides(
        "dense", iou=0.45, background_iou=0.35, weights=(2, 4, 5, 10), loss_weight=0.5
    ),
    "ssd-mobilenet": {
        "anchors.sizes": [[0.1, 0.2], [0.2, 0.3], [0.3, 0.45], [0.45, 0.6], [0.6, 0.8], [0.8, 1]],
        "anchors.ratios": [[1, 0.4, 2.5]],
    },
    "faster-rcnn": {"anchors.sizes": [[24, 60, 130]], "anchors.ratios": [[0.4, 1.6]]}
    | {"resize.size": [300, 400]}
    | make_stage_overrides("rpn", loss_weight=0.5),
}


def make_complete_snippet(base, settings):
    """Return `base` with `settings` applied, and its snippet; assert that it omits nothing."""
    recipe = apply_overrides(base, settings)
    assert find_omitted_keys(recipe, base, base.framework) == []
    return recipe, render_snippet(ExportPlan(recipe, base), base.framework)


def tune_on_small_boxes(base, **tune_flags):
    """Return the recipe and snippet that `tune` gives for small boxes, and three of the images."""
    data = make_scattered_dataset((12, 12), (18, 12), (10, 16), size=(300, 300), names=CLASSES[:3])
    tuning = deltastats.tune(data, config=base, **tune_flags)
    assert tuning.recipe.anchors != base.anchors
    snippet = tuning.export(base.framework)
    assert "NOT WRITTEN" not in snippet
    return tuning.recipe, snippet, take_first_images(data, 3)


def record_training(model, losses):
    """Record one pass over `losses`, with an optimizer step on the first loss."""
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    with deltastats.record(model) as recording:
        loss = next(losses)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            assert all(loss.isfinite() for loss in [loss, *losses])
    return recording


def assert_predicted(recording, data, recipe):
    """Assert that the recorded positives and weights equal those of `compute` with `recipe`."""
    recorded_report = recording.report()
    predicted = deltastats.compute(data, config=recipe, augment=False)
    assert recorded_report.stages[0].positives > 0
    assert_same_targets(predicted.stages[0], recorded_report.stages[0])
    for recorded, expected in zip(recorded_report.stages, recipe.stages.values(), strict=True):
        assert recorded.configured_weights == pytest.approx(expected.weights, rel=1e-5)
        assert recorded.configured_means == pytest.approx(expected.means, abs=1e-6)
