"""Train and evaluate one job."""

import contextlib
import io
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import structs
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR
from torchvision.ops import box_convert

import deltastats
from benchmarks.training import full_size
from benchmarks.training.datasets import prepare_dataset
from benchmarks.training.features import load_examples
from benchmarks.training.job import STRIDES, Job, Result, Window
from benchmarks.training.networks import MAX_DETECTIONS, DenseDetector, TwoStageDetector
from benchmarks.training.roi_heads import RoiStage

BATCH_SIZE = 4
WINDOW_STARTS = (0, 10, 25, 50, 100, 200, 400, 600, 800, 1200)
"""The first steps of the windows in which RoI targets are summarized."""
_CLASS_SPECIFIC_LAYERS = ("roi_heads.box_predictor.", "head.classification_head.cls_logits.")


class TrainingSetup(NamedTuple):
    model: nn.Module
    compute_loss: Callable[[Any, list[Any]], Tensor]
    detect: Callable[[Any, Any], dict[str, Tensor]]
    schedule: LRScheduler
    max_gradient_norm: float | None


def _set_up_small(job: Job, class_count: int, example: Any) -> TrainingSetup:
    rows, columns = example.maps[0].shape[2:]
    network = DenseDetector if job.detector == "dense" else TwoStageDetector
    model = network(job, class_count, (rows * STRIDES[0], columns * STRIDES[0]))
    model = model.to(memory_format=torch.channels_last)
    if job.optimiser == "sgd":
        learning_rate = 0.02
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-4)
    else:
        learning_rate = 5e-3
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = OneCycleLR(optimizer, learning_rate, job.steps, pct_start=0.1)
    return TrainingSetup(model, network.compute_loss, network.detect, schedule, 10)


def _set_up_full_size(job: Job, class_count: int) -> TrainingSetup:
    """Use SGD with a linear warm-up and two decays; like torchvision, do not clip gradients."""
    model = full_size.build_full_size_model(job, class_count)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    learning_rate = 0.005 if job.detector == "dense" else 0.01
    optimizer = torch.optim.SGD(parameters, learning_rate, momentum=0.9, weight_decay=1e-4)

    def get_rate_factor(step: int) -> float:
        decay_count = (step > 0.75 * job.steps) + (step > 0.92 * job.steps)
        return min(1, (step + 1) / min(100, job.steps / 4)) * 0.1**decay_count

    schedule = LambdaLR(optimizer, get_rate_factor)
    return TrainingSetup(
        model, full_size.compute_full_size_loss, full_size.detect_full_size, schedule, None
    )


def _make_coder_recipe(job: Job) -> deltastats.Recipe:
    """Return the preset of `job` with the job's weights in its anchor stage."""
    recipe = deltastats.Recipe.preset(job.make_recipe_keywords()["preset"])
    stage = structs.replace(recipe.stages[recipe.anchor_stage], weights=job.weights)
    return structs.replace(recipe, stages=recipe.stages | {recipe.anchor_stage: stage})


def _load_pretrained_layers(model: nn.Module, job: Job, work_directory: Path) -> None:
    assert job.pretraining
    state = torch.load(job.pretraining.get_checkpoint_path(work_directory), map_location="cpu")
    if job.rescale:
        state = deltastats.rescale(
            state, _make_coder_recipe(job), trained_with=_make_coder_recipe(job.pretraining)
        )
    shared = {
        key: value for key, value in state.items() if not key.startswith(_CLASS_SPECIFIC_LAYERS)
    }
    model.load_state_dict(model.state_dict() | shared)


def _train_step(setup: TrainingSetup, batch: list[Any]) -> bool:
    """Return False, without an update, if the loss is not finite."""
    loss = setup.compute_loss(setup.model, batch)
    if not loss.isfinite():
        return False
    setup.schedule.optimizer.zero_grad()
    loss.backward()
    if setup.max_gradient_norm:
        nn.utils.clip_grad_norm_(setup.model.parameters(), setup.max_gradient_norm, foreach=True)
    setup.schedule.optimizer.step()
    setup.schedule.step()
    return True


def train_and_evaluate(job: Job, work_directory: Path, checkpoint_path: Path | None) -> Result:
    """Train `job`, whose `roi_weights` are numbers, and save it to `checkpoint_path` if given."""
    start_time = time.perf_counter()
    directory = prepare_dataset(job.data, work_directory)
    load_split = load_examples if job.network == "small" else full_size.load_image_examples
    examples = load_split(directory, "train")
    class_count = len(json.loads((directory / "train.json").read_text())["categories"])
    torch.manual_seed(job.seed)
    # Sample before building the network, so that the batches depend only on the seed.
    batches = torch.randint(len(examples), (job.steps, BATCH_SIZE)).tolist()
    if job.network == "small":
        setup = _set_up_small(job, class_count, examples[0])
    else:
        setup = _set_up_full_size(job, class_count)
    if job.pretraining:
        _load_pretrained_layers(setup.model, job, work_directory)
    roi_stages = [module for module in setup.model.modules() if isinstance(module, RoiStage)]
    windows = []
    boundaries = [step for step in WINDOW_STARTS if step < job.steps] + [job.steps]
    for start, stop in itertools.pairwise(boundaries):
        for batch in batches[start:stop]:
            if not _train_step(setup, [examples[index] for index in batch]):
                return Result(job, 0, round(time.perf_counter() - start_time, 1), diverged=True)
        if roi_stages:
            windows.append(Window(start, stop, [stage.pop_statistics() for stage in roi_stages]))
    if checkpoint_path:
        checkpoint_path.parent.mkdir(exist_ok=True)
        torch.save(setup.model.state_dict(), checkpoint_path)
    ap = _evaluate_detector(setup, load_split(directory, "val"), directory / "val.json")
    return Result(job, ap, round(time.perf_counter() - start_time, 1), windows=windows)


@torch.no_grad()
def _evaluate_detector(setup: TrainingSetup, examples: list[Any], annotation_path: Path) -> float:
    setup.model.eval()
    rows = []
    for example in examples:
        detections = setup.detect(setup.model, example)
        image_ids = torch.full_like(detections["scores"], example.image_id)
        xywh = box_convert(detections["boxes"], "xyxy", "xywh")
        rows.append(
            torch.column_stack([image_ids, xywh, detections["scores"], detections["labels"]])
        )
    if not len(results := torch.cat(rows).cpu().numpy()):
        return 0
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(annotation_path)
        ground_truth.dataset.setdefault("info", {})
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluator.params.areaRng = evaluator.params.areaRng[:1]
        evaluator.params.maxDets = [MAX_DETECTIONS]
        evaluator.evaluate()
        evaluator.accumulate()
    return round(100 * float(np.ma.masked_less(evaluator.eval["precision"], 0).mean()), 2)
