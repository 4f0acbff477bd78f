"""The settings in each framework's snippet. tests/frameworks runs them in the frameworks."""

import re
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, call, patch

import numpy as np
import pytest
import yaml
from frameworks.pasting import (
    OCTAVE_ANCHOR_OVERRIDES,
    STRIDES_4_TO_128,
    TENSORFLOW_CHANGES,
    make_anchor_overrides,
    make_complete_snippet,
    make_size_overrides,
    make_stage_overrides,
)
from support import DATA_DIRECTORY

from deltastats import Recipe
from deltastats.frameworks.export import EXPORTERS, find_omitted_keys, render_snippet
from deltastats.frameworks.export_plan import ExportPlan
from deltastats.recipe.overrides import apply_overrides
from deltastats.recipe.tables import diff_recipes, flatten_recipe, list_preset_names

DISTINCT_WEIGHTS = (2, 4, 5, 10)  # All differ, so that a permutation is detected.
ALL_CHANGES = (
    make_anchor_overrides(STRIDES_4_TO_128, scales=(2, 3), ratios=(0.25, 1))
    | make_size_overrides(512, 900)
    | make_stage_overrides("dense", iou=0.45, background_iou=0.35, weights=DISTINCT_WEIGHTS)
)


def export_preset_changes(preset, settings, to=None):
    base = Recipe.preset(preset)
    return render_snippet(ExportPlan(apply_overrides(base, settings), base), to or base.framework)


def extract_comments(snippet):
    return " ".join(line[2:] for line in snippet.splitlines() if line.startswith("# "))


def extract_code(snippet):
    lines = (line.partition("#")[0] for line in snippet.splitlines())
    return " ".join(" ".join(lines).split())


def execute_on_mock_model(snippet):
    """Execute `snippet`, and return the mocks of the model and of torchvision's modules."""
    model, torchvision = MagicMock(), MagicMock()
    del model.box_loss_weights
    model.backbone.body.return_layers = {"layer2": "0"}
    modules = re.findall(r"(?:from|import) (torch\S*)", snippet)
    with patch.dict("sys.modules", dict.fromkeys(modules, torchvision)):
        exec(snippet, {"model": model})
    return model, torchvision


def test_torchvision_gets_a_new_generator_with_its_neck_and_head():
    snippet = export_preset_changes(
        "torchvision/retinanet", ALL_CHANGES | make_stage_overrides("dense", loss_weight=0.25)
    )
    model, torchvision = execute_on_mock_model(snippet)
    sizes = tuple((2 * stride, 3 * stride) for stride in STRIDES_4_TO_128)
    assert torchvision.AnchorGenerator.call_args == call(
        sizes=sizes, aspect_ratios=((0.25, 1),) * 6
    )
    assert model.anchor_generator is torchvision.AnchorGenerator.return_value
    assert model.backbone.body.return_layers == {"layer1": "p2", "layer2": "0"}
    assert model.backbone.fpn.inner_blocks.insert.call_args[0][0] == 0
    assert model.head.classification_head.num_anchors == 4
    assert (model.transform.min_size, model.transform.max_size) == ((512,), 900)
    matcher = model.proposal_matcher
    assert (matcher.low_threshold, matcher.high_threshold) == (0.35, 0.45)
    assert (
        model.box_coder.weights == model.head.regression_head.box_coder.weights == DISTINCT_WEIGHTS
    )
    losses = {"classification": 8, "bbox_regression": 8}
    model.register_forward_hook.call_args[0][0](model, (), losses)
    assert losses == {"classification": 8, "bbox_regression": 2}


def test_torchvision_keeps_its_head_and_puts_the_test_size_last():
    settings = {"anchors.ratios": [[0.3, 1, 3]], "resize.size": [600, 1000]}
    settings["augment.sizes"] = [[500, 1000], [600, 1000], [700, 1000]]
    model, torchvision = execute_on_mock_model(
        export_preset_changes("torchvision/faster-rcnn", settings)
    )
    assert model.rpn.anchor_generator is torchvision.AnchorGenerator.return_value
    assert not torchvision.RPNHead.called
    assert model.transform.min_size == (500, 700, 600)


def test_detectron2_snippet_contains_only_changed_keys():
    assert yaml.safe_load(export_preset_changes("detectron2/retinanet", ALL_CHANGES)) == {
        "MODEL": {
            "RESNETS": {"OUT_FEATURES": ["res2", "res3", "res4", "res5"]},
            "FPN": {"IN_FEATURES": ["res2", "res3", "res4", "res5"]},
            "ANCHOR_GENERATOR": {
                "SIZES": [[2 * stride, 3 * stride] for stride in STRIDES_4_TO_128],
                "ASPECT_RATIOS": [[0.25, 1]],
            },
            "RETINANET": {
                "IN_FEATURES": ["p2", "p3", "p4", "p5", "p6", "p7"],
                "IOU_THRESHOLDS": [0.35, 0.45],
                "IOU_LABELS": [0, -1, 1],
                "BBOX_REG_WEIGHTS": list(DISTINCT_WEIGHTS),
            },
        },
        "INPUT": {
            "MIN_SIZE_TRAIN": [512],
            "MIN_SIZE_TRAIN_SAMPLING": "choice",
            "MAX_SIZE_TRAIN": 900,
            "MIN_SIZE_TEST": 512,
            "MAX_SIZE_TEST": 900,
        },
    }


def test_appending_a_detectron2_snippet_raises_yaml_error():
    with pytest.raises(yaml.YAMLError, match="single document"):
        yaml.safe_load(
            "MODEL:\n  WEIGHTS: a.pth\n"
            + export_preset_changes("detectron2/retinanet", ALL_CHANGES)
        )


def assert_reads_as(path, recipe):
    """Assert that the config at `path` loads as `recipe`."""
    ignored = ("name", "assumptions", "base_sizes")
    assert diff_recipes(Recipe.load(path), recipe, ignored) == []


def test_detectron2_cascade_round_trips(tmp_path):
    (tmp_path / "mine.yaml").write_text("MODEL:\n  ROI_HEADS:\n    NAME: CascadeROIHeads\n")
    settings = make_stage_overrides(
        "rpn", iou=0.6, background_iou=0.2, cap=29, batch=100, loss_weight=1e-5
    )
    settings |= (
        make_stage_overrides("roi1", iou=0.45)
        | make_stage_overrides("roi2", weights=DISTINCT_WEIGHTS)
        | {"stages.roi3": False}
    )
    settings |= {"anchors.border": 4, "anchors.offset": 0.5, "augment.flip": 0, "proposals": 77}
    recipe, snippet = make_complete_snippet(Recipe.load(tmp_path / "mine.yaml"), settings)
    (tmp_path / "tuned.yaml").write_text(snippet.replace("\n# _BASE_", "\n_BASE_"))
    assert_reads_as(tmp_path / "tuned.yaml", recipe)


@pytest.mark.parametrize(
    "start",
    [
        "WHOLE",
        "_base_ = 'whole.py'",
        "_base_ = 'whole.py'\n"
        "model = dict(roi_head=dict(bbox_head=_base_.model.roi_head.bbox_head))",
    ],
    ids=["no base", "a base", "restated heads"],
)
def test_mmdet_round_trips_with_inherited_or_redefined_heads(start, tmp_path):
    whole = (DATA_DIRECTORY / "configs/mmdet_cascade.txt").read_text()
    (tmp_path / "whole.py").write_text(whole)
    settings = make_stage_overrides(
        "roi2", iou=0.55, background_iou=0.5, weights=DISTINCT_WEIGHTS, means=(0, 0, 0.1, 0.2)
    )
    settings |= make_stage_overrides("rpn", rescue_floor=0.1, loss_weight=0.5)
    settings |= make_stage_overrides("roi1", cap=29, batch=100, weights=(8, 8, 4, 4))
    settings |= {"anchors.sizes": [[11], [70]], "anchors.ratios": [[0.3, 1]]}
    sizes = [[400, 900], [512, 900]]
    recipe, snippet = make_complete_snippet(
        Recipe.load(tmp_path / "whole.py"),
        settings | {"augment.sizes": sizes, "resize.size": sizes[1]},
    )
    (tmp_path / "mine.py").write_text(start.replace("WHOLE", whole) + "\n" + snippet)
    assert_reads_as(tmp_path / "mine.py", recipe)


def test_mmdet_runs_as_plain_python_and_changes_one_of_three_shared_heads():
    head = {"bbox_coder": {"type": "DeltaXYWHBBoxCoder"}}
    names = {"_base_": {"model": {"roi_head": {"bbox_head": [head] * 3}}}}
    exec(
        export_preset_changes(
            "mmdet/cascade-rcnn", make_stage_overrides("roi2", weights=DISTINCT_WEIGHTS)
        ),
        names,
    )
    coders = [head["bbox_coder"] for head in names["model"]["roi_head"]["bbox_head"]]
    assert [coder.get("target_stds") for coder in coders] == [None, [0.5, 0.25, 0.2, 0.1], None]
    assert set(names) == {"__builtins__", "_base_", "model"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"data": {}, "train_pipeline": [{"type": "Resize"}]}, "needs MMDetection 3"),
        ({"train_dataloader": {"dataset": {"pipeline": []}}}, "has no resize step"),
    ],
)
def test_mmdet_raises_if_the_input_size_would_have_no_effect(names, message):
    with pytest.raises(AssertionError, match=message):
        exec(export_preset_changes("mmdet/retinanet", make_size_overrides(512, 900)), dict(names))


def test_mmdet_gets_the_neck_of_a_finer_level_only_if_the_backbone_has_it():
    snippet = export_preset_changes("mmdet/retinanet", make_anchor_overrides(STRIDES_4_TO_128))
    exec(snippet, names := {"_base_": {"model": {"neck": {"start_level": 1}}}})
    assert names["model"]["neck"] == {"start_level": 0, "num_outs": 6}
    generator = names["model"]["bbox_head"]["anchor_generator"]
    assert (generator["strides"], generator["scales"]) == (STRIDES_4_TO_128, [2.5, 3.5, 5])
    assert generator["octave_base_scale"] is generator["base_sizes"] is None
    with pytest.raises(AssertionError, match="start_level is not 1"):
        exec(snippet, {"model": {"neck": {"in_channels": [512, 1024, 2048]}}})


def test_effdet_snippet_sets_config_attributes(monkeypatch):
    effdet = SimpleNamespace(factory=SimpleNamespace(), helpers=None)
    monkeypatch.setitem(sys.modules, "effdet", effdet)
    settings = (
        OCTAVE_ANCHOR_OVERRIDES
        | {"resize.size": [768, 640]}
        | make_stage_overrides("dense", loss_weight=20)
    )
    exec(export_preset_changes("effdet/d0", settings), {"config": (config := SimpleNamespace())})
    assert vars(config) == {
        "min_level": 2,
        "max_level": 7,
        "num_levels": 6,
        "backbone_indices": [1, 2, 3, 4],
        "anchor_scale": 3,
        "num_scales": 2,
        "aspect_ratios": [(2, 0.5), (0.7, 1.4)],
        "image_size": (640, 768),
        "box_loss_weight": 20,
    }


@pytest.mark.parametrize(
    ("preset", "settings", "expected"),
    [
        (
            "tensorflow/ssd-fpnlite320",
            OCTAVE_ANCHOR_OVERRIDES,
            "model { ssd { anchor_generator { flexible_grid_anchor_generator {} } anchor_generator "
            "{ multiscale_anchor_generator { min_level: 2 max_level: 7 anchor_scale: 3 "
            "scales_per_octave: 2 aspect_ratios: [4, 0.5] normalize_coordinates: True } } "
            "feature_extractor { fpn { min_level: 2 max_level: 7 } } } }",
        ),
        (
            "tensorflow/ssd-fpnlite320",
            make_stage_overrides("dense", weights=DISTINCT_WEIGHTS),
            "y_scale: 4.0 x_scale: 2.0 height_scale: 10.0 width_scale: 5.0",
        ),
        ("tensorflow/faster-rcnn", {"anchors.sizes": [[32, 96]]}, "scales: [0.125, 0.375]"),
        (
            "original/ssd300:caffe-ssd",
            make_stage_overrides("dense", weights=DISTINCT_WEIGHTS),
            "variance: 0.5 variance: 0.25 variance: 0.2 variance: 0.1",
        ),
        (
            "original/ssd300:caffe-ssd",
            {"anchors.ratios": [[1.5, 3]]},
            "{ min_size: 45 max_size: 99 aspect_ratio: 1.5 aspect_ratio: 3 }",
        ),
        (
            "original/ssd300:caffe-ssd",
            make_stage_overrides("dense", iou=0.4),
            "threshold: 0.4 neg_overlap: 0.4",
        ),
        ("mmdet/ssd300", {"resize.size": [400, 300]}, '"train_pipeline"], [(400, 300)])'),
        ("mmdet/retinanet", make_size_overrides(512, 900), '"test_pipeline"], [(900, 512)])'),
        ("mmdet/ssd300", {"anchors.sizes": [[10, 30]]}, f'max_sizes", {[30] * 6})'),
    ],
)
def test_snippet_uses_the_framework_convention(preset, settings, expected):
    preset, _, to = preset.partition(":")
    assert expected in extract_code(export_preset_changes(preset, settings, to))


@pytest.mark.parametrize("name", TENSORFLOW_CHANGES)
def test_tensorflow_round_trips(name, tmp_path):
    config = DATA_DIRECTORY / f"configs/tensorflow/{name}.config"
    recipe, snippet = make_complete_snippet(Recipe.load(config), TENSORFLOW_CHANGES[name])
    (tmp_path / "pipeline.config").write_text(config.read_text() + snippet)
    read, expected = (
        flatten_recipe(item) for item in (Recipe.load(tmp_path / "pipeline.config"), recipe)
    )
    for key in TENSORFLOW_CHANGES[name]:
        np.testing.assert_allclose(read[key], expected[key], rtol=1e-6)


def test_matterport_snippet_sets_config_attributes():
    settings = make_stage_overrides("roi", weights=DISTINCT_WEIGHTS) | {
        "anchors.ratios": [[0.25, 2]]
    }
    exec(
        export_preset_changes("detectron2/faster-rcnn", settings, "matterport"),
        {"np": np},
        namespace := {},
    )
    assert namespace.pop("BBOX_STD_DEV").tolist() == [0.25, 0.5, 0.1, 0.2]
    assert namespace == {
        "RPN_ANCHOR_SCALES": (32, 64, 128, 256, 512),
        "RPN_ANCHOR_RATIOS": [4, 0.5],
    }


@pytest.mark.parametrize(
    ("preset", "key", "value", "reason"),
    [
        ("detectron2/retinanet", "stages.dense.loss_weight", 2, "no such key"),
        ("detectron2/cascade-rcnn", "stages.roi2.loss_weight", 2, "share one value"),
        ("detectron2/faster-rcnn", "anchors.strides", [2, 4, 8, 16, 32], "from 4 to 64"),
        ("detectron2/faster-rcnn", "stages.roi.means", [0, 0, 1, 1], "subtracts no mean"),
        ("torchvision/faster-rcnn", "anchors.sizes", [[8, 9], [16], [32], [64], [99]], "one head"),
        ("torchvision/faster-rcnn", "loader.min_side", 3, "has no torchvision key"),
        ("torchvision/ssd300", "anchors.sizes", [[0.1, 0.2]], "next level's first"),
        ("torchvision/ssd300", "stages.dense.background_iou", 0.2, "one threshold"),
        ("mmdet/retinanet", "anchors.sizes", [[8, 9], [16, 30]] + [[64, 65]] * 3, "list of scales"),
        ("mmdet/retinanet", "anchors.ratios", [[1]] * 4 + [[2]], "one list of ratios"),
        ("mmdet/ssd300", "anchors.strides", [4, 8, 16, 32, 64, 100], "fixed by its layers"),
        ("mmdet/cascade-rcnn", "stages.roi3", False, "removing stages.roi3"),
        ("effdet/d0", "stages.dense.weights", [5, 5, 2, 2], "no weights"),
        ("effdet/d0", "resize.size", [600, 600], "multiples of 128"),
        ("effdet/d0", "anchors.sizes", [[30, 31, 32]], "2^(1/n)"),
        ("tensorflow/faster-rcnn", "stages.rpn.iou", 0.6, "hard-codes its weights and thresholds"),
    ],
)
def test_unsupported_setting_is_listed_with_its_reason(preset, key, value, reason):
    base = Recipe.preset(preset)
    recipe = apply_overrides(base, {key: value})
    assert find_omitted_keys(recipe, base, base.framework) == [key]
    snippet = render_snippet(ExportPlan(recipe, base), base.framework)
    assert re.search(f"NOT WRITTEN: (removing )?{key}", extract_comments(snippet))
    assert reason in extract_comments(snippet)
    assert extract_code(snippet) == extract_code(export_preset_changes(preset, {}))


@pytest.mark.parametrize("to", EXPORTERS)
def test_every_change_is_exported_or_listed_as_omitted(to):
    for base in map(Recipe.preset, list_preset_names()):
        empty_snippet = render_snippet(ExportPlan(base, base), to)
        assert extract_code(empty_snippet) in (
            "",
            "--- MODEL: {}",
        ) and "Nothing differs" in extract_comments(empty_snippet)
        name = list(base.stages)[-1]
        settings = make_stage_overrides(name, iou=0.55, weights=DISTINCT_WEIGHTS, loss_weight=3)
        if base.anchors:
            settings |= {"anchors.ratios": [[1.5]], "resize.size": [640, 768]}
        for key, value in settings.items():
            snippet = render_snippet(ExportPlan(apply_overrides(base, {key: value}), base), to)
            is_omitted = f"NOT WRITTEN: {key}" in extract_comments(snippet)
            assert is_omitted == (extract_code(snippet) == extract_code(empty_snippet)), (
                base.name,
                key,
            )
            assert snippet.isascii()


def test_background_threshold_is_lowered_to_the_positive_threshold():
    snippet = export_preset_changes(
        "torchvision/retinanet", make_stage_overrides("dense", iou=0.35)
    )
    assert "lowered from 0.4 to 0.35" in extract_comments(snippet)
    assert "low_threshold = 0.35" in snippet


@pytest.mark.parametrize(
    ("settings", "expected", "absent"),
    [
        (make_stage_overrides("dense", iou=0.45), "checkpoints still load", "Retrain"),
        (
            make_stage_overrides("dense", weights=DISTINCT_WEIGHTS),
            "trained with the old weights",
            "not load",
        ),
        (make_anchor_overrides(STRIDES_4_TO_128[1:]), "trained with the old anchors", "not load"),
        ({"anchors.ratios": [[1]]}, "anchors per cell change from 9 to 3", "neck"),
        (make_anchor_overrides(STRIDES_4_TO_128), "layers of the neck may not load", "per cell"),
    ],
)
def test_comments_describe_checkpoint_compatibility(settings, expected, absent):
    header = extract_comments(export_preset_changes("mmdet/retinanet", settings))
    assert expected in header and absent not in header
