"""Inputs and assertions shared by the tests that run real models."""

import copy
import io
import json

import pytest
from support import DATA_DIRECTORY, EXAMPLE_PATH, assert_same_targets, make_coco, take_first_images

import deltastats


def make_small_dataset(image_count=5):
    """Return the example's first images, with tiny, thin and out-of-bounds boxes added."""
    data = take_first_images(json.loads(EXAMPLE_PATH.read_text()), image_count)
    for image_id, name in enumerate(("tiny", "thin", "past-edge"), start=1):
        for annotation in json.loads((DATA_DIRECTORY / f"parity/{name}.json").read_text())[
            "annotations"
        ][:3]:
            x, y, w, h = annotation["bbox"]
            box = [min(x, 500.5), min(y, 350.5), w + 1, h + 1]
            data["annotations"].append(
                annotation
                | {"id": 10_000 * image_id + annotation["id"], "image_id": image_id, "bbox": box}
            )
    return data


def assert_compute_matches_recording(recording, data, config):
    """Assert that `compute` with `config` reproduces the recorded anchor stage's targets."""
    recorded_report, report = (
        recording.report(),
        deltastats.compute(data, config=config, augment=False),
    )
    assert recorded_report.stages[0].positives > 0
    assert_same_targets(report.stages[0], recorded_report.stages[0])
    assert [s.name for s in report.stages] == [s.name for s in recorded_report.stages]
    for computed, recorded in zip(report.stages, recorded_report.stages, strict=True):
        assert computed.configured_weights == pytest.approx(recorded.configured_weights)
        assert computed.configured_means == pytest.approx(recorded.configured_means)


def assert_encoded(stage, targets):
    """Assert that the recorded `stage` matches the coder's weighted `targets` (N, 4)."""
    deltas = targets.double() / targets.new_tensor(stage.configured_weights).double()
    assert stage.positives == len(deltas)
    assert stage.mean == pytest.approx(deltas.mean(0).tolist(), abs=1e-5)
    assert stage.std == pytest.approx(deltas.std(0, unbiased=False).tolist(), abs=1e-5)


def assert_cascade_encoded(model, coders, method, steps):
    """Assert that each recorded RoI stage matches its coder's `method` output during `steps`."""
    import torch

    targets_by_stage = [[] for _ in coders]
    for coder, stage_targets in zip(coders, targets_by_stage, strict=True):
        encode = getattr(coder, method)

        def spy(*boxes, encode=encode, stage_targets=stage_targets):
            stage_targets.append(encode(*boxes))
            return stage_targets[-1]

        setattr(coder, method, spy)
    with torch.no_grad(), deltastats.record(model) as recording:
        list(steps)
    for stage, targets in zip(recording.report().stages[1:], targets_by_stage, strict=True):
        assert_encoded(stage, torch.cat(targets))


def assert_recording_has_no_side_effects(model, step):
    """Assert that recording changes no loss, gradient, random state or model attribute."""
    import numpy as np
    import torch

    def run_step():
        torch.manual_seed(0)
        np.random.seed(0)
        model.zero_grad()
        loss = step()
        loss.backward()
        gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
        return [loss.detach(), torch.get_rng_state(), torch.tensor(np.random.rand()), *gradients]

    def list_attributes(model):
        parts = [*model.modules(), *(getattr(m, "assigner", m) for m in model.modules())]
        return [sorted(vars(part)) for part in parts]

    torch.set_num_threads(1)
    run_step()  # TorchScript's first call rounds differently from its later ones.
    expected, attributes_before = run_step(), list_attributes(model)
    with deltastats.record(model):
        actual = run_step()
        torch.save(model, saved := io.BytesIO())
        copied = copy.deepcopy(model)
    assert b"deltastats" not in saved.getvalue()
    assert list_attributes(copied) == attributes_before
    assert all(torch.equal(a, b) for a, b in zip(expected, actual, strict=True))
    with pytest.raises(KeyError), deltastats.record(model):
        raise KeyError
    assert list_attributes(model) == attributes_before


def assert_same_distribution(preset, augmented_images, **options):
    """Compare `preset` with 12 passes of the real augmentation over the example.

    `augmented_images` is a list of (width, height, corners).
    """
    data = make_coco(
        *([[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in v[2]] for v in augmented_images)
    )
    for image, (width, height, _) in zip(data["images"], augmented_images, strict=True):
        image |= {"width": width, "height": height}
    unfiltered = {"loader.min_side": 0, "loader.min_image_side": 0} | options
    expected = deltastats.compute(data, preset=preset, augment=False, overrides=unfiltered).stages[
        0
    ]
    actual = deltastats.compute(EXAMPLE_PATH, preset=preset).stages[0]
    assert actual.positives == pytest.approx(expected.positives / 12, rel=0.04)
    assert actual.coverage.boxes == pytest.approx(expected.coverage.boxes / 12, rel=0.02)
    assert actual.coverage.log_size == pytest.approx(expected.coverage.log_size, abs=0.04)
    assert actual.mean == pytest.approx(expected.mean, abs=0.025)
    assert actual.std == pytest.approx(expected.std, rel=0.05)
