"""The experiments: each yields the job variants to compare on a dataset."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import structs

import deltastats
from benchmarks.training.job import STRIDES, Job

PYODI_ANCHORS = {
    ("bccd", 32): ((0.747, 0.909, 1.1), (0.653, 0.854, 1.116)),
    ("neu", 32): ((0.8, 0.991, 1.247), (0.443, 1.373, 4.635)),
    ("cars", 32): ((0.322, 0.441, 0.653), (0.426, 0.977, 2.355)),
    ("cars", 16): ((0.634, 0.853, 1.169), (0.426, 0.977, 2.355)),
    ("pcb", 32): ((0.398, 0.498, 0.725), (0.643, 0.964, 1.502)),
    ("pcb", 16): ((0.779, 0.931, 1.168), (0.643, 0.964, 1.502)),
    ("raccoon", 32): ((0.794, 0.949, 1.282), (0.759, 1.137, 1.704)),
}
"""(dataset, first base size) -> (scales, ratios) from pyodi 0.0.9's `train-config generation`,
given the dataset's input size, these strides, and base sizes that double from the first."""


class Variant(NamedTuple):
    name: str
    job: Job


class Setting(NamedTuple):
    """The dataset and the network that an experiment's variants share."""

    data: str
    directory: Path
    network: Literal["small", "full-size"]


class Experiment(NamedTuple):
    generate_variants: Callable[[Setting], Iterator[Variant]]
    datasets: tuple[str, ...]
    max_seed_count: int | None = None


def _extract_anchor_fields(recipe: deltastats.Recipe) -> dict[str, Any]:
    """Return the Job fields that describe the anchor stage of `recipe`."""
    assert recipe.anchors and recipe.anchor_stage
    stage = recipe.stages[recipe.anchor_stage]
    sizes, ratios = zip(*recipe.anchors.get_level_settings(), strict=True)
    return {
        "sizes": sizes,
        "ratios": ratios,
        "iou": stage.iou,
        "background_iou": stage.background_iou or stage.iou,
    }


def _make_default_job(setting: Setting, detector: Any, **fields: Any) -> Job:
    """Return a job with torchvision's anchors, thresholds and weights, trained with SGD."""
    preset = "retinanet" if detector == "dense" else "faster-rcnn"
    steps = 400 if setting.network == "full-size" else 1200 if detector == "dense" else 600
    defaults = {"data": setting.data, "optimiser": "sgd", "steps": steps}
    defaults |= _extract_anchor_fields(deltastats.Recipe.preset(f"torchvision/{preset}"))
    return Job(network=setting.network, detector=detector, **defaults | fields)


def _apply_pyodi_anchors(job: Job, base: int) -> Job:
    scales, ratios = PYODI_ANCHORS[job.data, base]
    levels = range(len(STRIDES))
    sizes = tuple(tuple(round(base * 2**level * s, 1) for s in scales) for level in levels)
    return structs.replace(job, sizes=sizes, ratios=(ratios,) * len(STRIDES))


def _apply_tuned_anchors(job: Job, setting: Setting) -> Job:
    """Return `job` with the anchors and thresholds of `tune`, and its own weights."""
    result = deltastats.tune(setting.directory / "train.json", **job.make_recipe_keywords())
    return structs.replace(job, **_extract_anchor_fields(result.recipe))


def _measure_anchor_stage(job: Job, setting: Setting) -> Any:
    return deltastats.compute(
        setting.directory / "train.json", **job.make_recipe_keywords()
    ).stages[0]


def _apply_measured_weights(job: Job, setting: Setting) -> Job:
    return structs.replace(
        job, weights=tuple(_measure_anchor_stage(job, setting).suggested_weights)
    )


def _generate_weight_variants(job: Job, setting: Setting) -> Iterator[Variant]:
    measured = _apply_measured_weights(job, setting)
    yield Variant("1,1,1,1", job)
    yield Variant("measured", measured)
    if setting.network == "small":
        loss_weight = round(1 / _measure_anchor_stage(job, setting).loss_scale.l1, 2)
        yield Variant(
            "measured, loss weight divided", structs.replace(measured, loss_weight=loss_weight)
        )


def generate_tune_variants(setting: Setting) -> Iterator[Variant]:
    is_small = setting.network == "small"
    job = _make_default_job(setting, "dense", optimiser="adamw" if is_small else "sgd", steps=400)
    tuned = _apply_tuned_anchors(job, setting)
    yield Variant("default", job)
    yield Variant("tuned anchors", tuned)
    if is_small:
        yield Variant("tuned anchors, measured weights", _apply_measured_weights(tuned, setting))
        for base in (base for name, base in PYODI_ANCHORS if name == setting.data):
            yield Variant(f"pyodi, base {base}", _apply_pyodi_anchors(job, base))


def generate_rpn_tune_variants(setting: Setting) -> Iterator[Variant]:
    job = _make_default_job(setting, "two-stage")
    tuned = _apply_tuned_anchors(job, setting)
    yield Variant("default", job)
    yield Variant("tuned anchors", tuned)
    if setting.network == "small":
        yield Variant("tuned anchors, measured weights", _apply_measured_weights(tuned, setting))
        for iou in (0.5, 0.7):
            measured = _apply_measured_weights(structs.replace(tuned, iou=iou), setting)
            yield Variant(f"tuned anchors, measured weights, IoU {iou}", measured)


def _make_weights_job(setting: Setting, detector: str) -> Job:
    job = _make_default_job(setting, detector)
    if (setting.data, setting.network) != ("cars", "small"):
        return job
    # The default anchors miss nearly every car, which would hide what the weights do.
    if detector == "dense":
        return _apply_pyodi_anchors(job, 32)
    return structs.replace(job, sizes=tuple((size / 2,) for (size,) in job.sizes))


def generate_dense_weight_variants(setting: Setting) -> Iterator[Variant]:
    yield from _generate_weight_variants(_make_weights_job(setting, "dense"), setting)


def generate_rpn_weight_variants(setting: Setting) -> Iterator[Variant]:
    yield from _generate_weight_variants(_make_weights_job(setting, "two-stage"), setting)


def generate_roi_weight_variants(setting: Setting) -> Iterator[Variant]:
    job = _make_weights_job(setting, "two-stage")
    yield Variant("10,10,5,5", job)
    yield Variant("1,1,1,1", structs.replace(job, roi_weights=(1, 1, 1, 1)))
    yield Variant("measured", structs.replace(job, roi_weights=job))


def _generate_fine_tuning_variants(
    setting: Setting, detector: str, optimiser: str = "sgd", tunes_anchors: bool = False
) -> Iterator[Variant]:
    """Yield jobs that start from a detector trained on another dataset with default settings."""
    source = "bccd" if setting.data == "neu" else "neu"
    pretraining = _make_default_job(setting, detector, data=source)
    job = _make_default_job(
        setting,
        detector,
        pretraining=pretraining,
        optimiser=optimiser,
        steps=150,
    )
    if tunes_anchors:
        job = _apply_tuned_anchors(job, setting)
    measured = _apply_measured_weights(job, setting)
    yield Variant(f"{detector}, 1,1,1,1", job)
    yield Variant(f"{detector}, measured", measured)
    yield Variant(f"{detector}, measured, rescaled", structs.replace(measured, rescale=True))


def generate_fine_tuning_variants(setting: Setting) -> Iterator[Variant]:
    for detector in ("dense", "two-stage"):
        yield from _generate_fine_tuning_variants(setting, detector)


def generate_tuned_fine_tuning_variants(setting: Setting) -> Iterator[Variant]:
    for detector in ("dense", "two-stage"):
        yield from _generate_fine_tuning_variants(setting, detector, tunes_anchors=True)


def generate_adamw_fine_tuning_variants(setting: Setting) -> Iterator[Variant]:
    yield from _generate_fine_tuning_variants(setting, "dense", optimiser="adamw")


def generate_cascade_variants(setting: Setting) -> Iterator[Variant]:
    for detector in ("detectron2-cascade", "mmdet-cascade"):
        yield Variant(detector, _make_default_job(setting, detector, steps=800))


_ALL_DATASETS = ("bccd", "cars", "neu", "pcb", "raccoon")
EXPERIMENTS = {
    "fine-tuning": Experiment(generate_fine_tuning_variants, _ALL_DATASETS[:4]),
    "fine-tuning-tuned": Experiment(generate_tuned_fine_tuning_variants, ("cars", "pcb")),
    "fine-tuning-adamw": Experiment(generate_adamw_fine_tuning_variants, _ALL_DATASETS[:4]),
    "cascade": Experiment(generate_cascade_variants, _ALL_DATASETS, max_seed_count=1),
    "roi-weights": Experiment(generate_roi_weight_variants, _ALL_DATASETS[:3]),
    "dense-weights": Experiment(generate_dense_weight_variants, _ALL_DATASETS[:3]),
    "rpn-weights": Experiment(generate_rpn_weight_variants, _ALL_DATASETS[:3]),
    "tune": Experiment(generate_tune_variants, _ALL_DATASETS),
    "tune-rpn": Experiment(generate_rpn_tune_variants, ("cars", "pcb")),
}
FULL_SIZE_EXPERIMENTS = {
    "fine-tuning": Experiment(generate_fine_tuning_variants, _ALL_DATASETS[:3]),
    "cascade": Experiment(generate_cascade_variants, _ALL_DATASETS[:3], max_seed_count=1),
    "dense-weights": Experiment(generate_dense_weight_variants, _ALL_DATASETS[:2]),
    "rpn-weights": Experiment(generate_rpn_weight_variants, _ALL_DATASETS[:2]),
    "roi-weights": Experiment(generate_roi_weight_variants, _ALL_DATASETS[:2]),
    "tune": Experiment(generate_tune_variants, ("cars",)),
    "tune-rpn": Experiment(generate_rpn_tune_variants, ("cars",)),
}
