"""The config readers against MMEngine, and configs' augmentations against the real pipelines."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from config_support import make_component
from program_generator import (
    DICTS,
    PRELUDE,
    VARIABLES,
    count_matching_values,
    generate_program,
    run_in_cpython,
)
from support import EXAMPLE_PATH, group_corners_by_image, make_coco
from test_mmdet_inheritance import BASE, CASES, write_files

import deltastats
from deltastats.frameworks.config_eval.statements import (
    EvaluatorHooks,
    evaluate_module,
    parse_source,
)
from deltastats.frameworks.config_eval.values import Budget, copy_tree
from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.config_node import ConfigNode
from deltastats.frameworks.mmdet.config import convert_config
from deltastats.frameworks.mmdet.inheritance import resolve_config

pytestmark = pytest.mark.frameworks
mmdet = pytest.importorskip("mmdet")
pytest.importorskip("detectron2")

import torch  # noqa: E402
from detectron2 import model_zoo  # noqa: E402
from detectron2.data import DatasetMapper, detection_utils, transforms  # noqa: E402
from detectron2.structures import BoxMode  # noqa: E402
from mmcv.transforms import Compose  # noqa: E402
from mmdet.structures.bbox import HorizontalBoxes  # noqa: E402
from mmdet.utils import register_all_modules  # noqa: E402
from mmengine import Config, ConfigDict  # noqa: E402

register_all_modules()
MMDET_CONFIG_DIRECTORY = Path(mmdet.__file__).parent / ".mim/configs"
PASS_COUNT = 12


def remove_markers(value):
    """Return `value` without the `_delete_` and `_scope_` keys that MMEngine leaves in."""
    if isinstance(value, dict):
        return {k: remove_markers(v) for k, v in value.items() if k not in ("_delete_", "_scope_")}
    return type(value)(map(remove_markers, value)) if isinstance(value, list | tuple) else value


def test_every_shipped_config_resolves_as_in_mmengine():
    resolved_count = supported_count = 0
    for path in MMDET_CONFIG_DIRECTORY.rglob("*.py"):
        try:
            expected = Config.fromfile(path, import_custom_modules=False).to_dict()
        except (ImportError, OSError, SyntaxError):
            continue  # MMDetection cannot resolve a few of its own files either.
        actual = resolve_config(path, files := ConfigFiles())
        if "argparse" in expected:  # One of the files is a script.
            continue
        assert remove_markers(actual) == remove_markers(expected), path
        resolved_count += 1
        with suppress(deltastats.InputError):
            supported_count += bool(convert_config(ConfigNode(actual), files))
    assert resolved_count > 850 and supported_count > 390


@pytest.mark.parametrize("text", CASES)
def test_stored_inheritance_results_match_mmengine(text, tmp_path):
    path = write_files(tmp_path, {"base.py": BASE, "config.py": text})
    assert Config.fromfile(path).to_dict()["a"] == CASES[text]


@pytest.mark.parametrize("first_seed", range(0, 2000, 1000))
def test_generated_programs_match_mmengine(first_seed):
    exec(DICTS, base := {})
    base = {"a": base["a"], "b": base["b"]}
    prelude = PRELUDE + "a, b = _base_.a, _base_.b\n"
    hooks = EvaluatorHooks(lambda module, level: None, lambda definition: None)

    def create_globals():
        return {"_base_": ConfigDict(base)}

    for seed in range(first_seed, first_seed + 1000):
        text = generate_program(seed, prelude, create_globals)
        expected = run_in_cpython(text, seed, create_globals)
        variables = {"_base_": copy_tree(base, Budget())}
        actual = evaluate_module(parse_source(text), "c.py", variables, Budget(), hooks)
        for name in () if actual.invalidated else (*VARIABLES, "_base_"):
            try:
                count_matching_values(actual[name], expected[name])
            except (AssertionError, ValueError) as error:
                pytest.fail(f"seed {seed}, {name}: {error!r}\n{text}")


def generate_example_images():
    data = json.loads(EXAMPLE_PATH.read_text())
    for image, corners in zip(data["images"], group_corners_by_image(data).values(), strict=True):
        if len(corners):
            yield from [
                (np.zeros((image["height"], image["width"]), np.uint8), corners)
            ] * PASS_COUNT


def assert_same_distribution(config, augmented_images):
    """Compare `config` with the real pipeline's output, a list of (width, height, corners)."""
    data = make_coco(
        *([[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in image[2]] for image in augmented_images)
    )
    for image, (width, height, _) in zip(data["images"], augmented_images, strict=True):
        image |= {"width": width, "height": height}
    all_classes = {"loader.classes": []}
    no_transforms = all_classes | {
        "loader.min_side": 0,
        "loader.min_image_side": 0,
        "resize.mode": "none",
    }
    no_transforms |= {"augment.steps": []}
    expected = deltastats.compute(
        data, config=config, augment=False, overrides=no_transforms
    ).stages[0]
    actual = deltastats.compute(EXAMPLE_PATH, config=config, overrides=all_classes).stages[0]
    assert actual.coverage.boxes == pytest.approx(expected.coverage.boxes / PASS_COUNT, rel=0.03)
    assert actual.positives == pytest.approx(expected.positives / PASS_COUNT, rel=0.05)
    assert actual.coverage.log_size == pytest.approx(expected.coverage.log_size, abs=0.04)
    assert actual.mean == pytest.approx(expected.mean, abs=0.025)
    # A few thin boxes at crop edges dominate σ, which varies by 8% between seeds.
    assert actual.std == pytest.approx(expected.std, rel=0.15)


def load_training_pipeline(name):
    dataset = Config.fromfile(MMDET_CONFIG_DIRECTORY / name).train_dataloader.dataset
    return dataset.get("dataset", dataset).to_dict()["pipeline"]


def make_crop_step(kind, size):
    return make_component("RandomCrop", crop_type=kind, crop_size=size)


RESIZE_STEP = make_component("Resize", scale=(800, 500), keep_ratio=True)
PIPELINES = {
    "large-scale jitter": "common/lsj-100e_coco-detection.py",
    "a choice of crops": "detr/detr_r50_8xb2-150e_coco.py",
    "absolute": [make_crop_step("absolute", (500, 200)), RESIZE_STEP],
    "relative": [
        make_crop_step("relative", (0.9, 0.4)),
        make_component("Resize", scale=(600, 400)),
    ],
    "relative range": [make_crop_step("relative_range", (0.9, 0.2)), RESIZE_STEP],
    "auto augment": [
        make_component(
            "AutoAugment",
            policies=[[RESIZE_STEP], [make_crop_step("absolute", (200, 300))]],
            prob=[0.25, 0.75],
        ),
        make_component("Pad", pad_to_square=True),
        make_component("RandomFlip", prob=0.5),
    ],
    "overlapping ranges": [
        make_component("RandomResize", scale=[(300, 300), (900, 900)], keep_ratio=True)
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_mmdet_pipeline_in_distribution(name, tmp_path):
    np.random.seed(0)
    steps = PIPELINES[name]
    steps = load_training_pipeline(steps) if isinstance(steps, str) else steps
    (config := tmp_path / "config.py").write_text(
        f"_base_ = {str(MMDET_CONFIG_DIRECTORY / 'retinanet/retinanet_r50_fpn_1x_coco.py')!r}\n"
        f"train_dataloader = dict(dataset=dict(pipeline={steps!r}))"
    )
    pipeline = Compose([step for step in steps if not step["type"].startswith(("Load", "Pack"))])
    augmented_images = []
    for pixels, corners in generate_example_images():
        boxes = HorizontalBoxes(corners, dtype=torch.float32)
        if sample := pipeline({"img": pixels, "gt_bboxes": boxes}):
            augmented_images.append(
                (*sample["img"].shape[1::-1], sample["gt_bboxes"].tensor.tolist())
            )
    assert_same_distribution(config, augmented_images)


@pytest.mark.parametrize(
    ("kind", "size"),
    [("relative_range", [0.3, 0.8]), ("absolute", [200, 500]), ("absolute_range", [200, 400])],
)
def test_detectron2_crop_in_distribution(kind, size, tmp_path):
    np.random.seed(0)
    config = model_zoo.get_config("COCO-Detection/retinanet_R_50_FPN_1x.yaml")
    config.INPUT.CROP.update(ENABLED=True, TYPE=kind, SIZE=size)
    config.INPUT.update(MIN_SIZE_TRAIN=(320, 400), MAX_SIZE_TRAIN=700)
    (tmp_path / "config.yaml").write_text(config.dump())
    augmentations, augmented_images = DatasetMapper(config, is_train=True).augmentations, []
    for pixels, corners in generate_example_images():
        applied_transforms = augmentations(sample := transforms.AugInput(pixels))
        size = sample.image.shape
        annotations = [
            detection_utils.transform_instance_annotations(
                {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0},
                applied_transforms,
                size,
            )
            for box in corners.astype(float).tolist()
        ]
        instances = detection_utils.annotations_to_instances(annotations, size)
        boxes = detection_utils.filter_empty_instances(instances).gt_boxes
        augmented_images.append((*size[::-1], boxes.tensor.tolist()))
    assert_same_distribution(tmp_path / "config.yaml", augmented_images)
