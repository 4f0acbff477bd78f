"""Reading the Object Detection API's pipeline.config."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA_DIRECTORY, EXAMPLE_PATH

import deltastats
from deltastats.frameworks.tensorflow.text_format import parse_text_proto
from deltastats.recipe.tables import diff_recipes
from deltastats.utils.errors import InputError

CONFIGS = DATA_DIRECTORY / "configs/tensorflow"
SSD, RCNN = "ssd-fpnlite320", "faster-rcnn"


@pytest.fixture
def load_config(tmp_path):
    """A function that loads the stored config `name` with `appended_text` at its end."""

    def read_recipe(name, appended_text=""):
        path = tmp_path / "pipeline.config"
        path.write_text((CONFIGS / f"{name}.config").read_text() + appended_text)
        return deltastats.Recipe.load(path)

    return read_recipe


@pytest.mark.parametrize("name", [SSD, RCNN])
def test_a_presets_config_reads_as_the_preset(name, load_config):
    ignored = ("name", "assumptions", "num_classes", "base_sizes")
    assert (
        diff_recipes(load_config(name), deltastats.Recipe.preset(f"tensorflow/{name}"), ignored)
        == []
    )


def test_the_command_line_takes_a_pipeline_config(cli):
    assert (
        "dense" in cli("compute", EXAMPLE_PATH, "--config", CONFIGS / "ssd-mobilenet.config").stdout
    )


def test_weights_thresholds_and_limits_are_read(load_config):
    assert load_config("ssd-mobilenet").stages["dense"].weights == (9, 8, 4, 3)
    recipe = load_config("ssd-padded", "model { ssd { loss { localization_weight: 2.5 } } }")
    stage = recipe.stages["dense"]
    assert (stage.iou, stage.background_iou, stage.beta, stage.loss_weight) == (
        0.45,
        0.35,
        0.1,
        2.5,
    )
    assert (recipe.loader.max_boxes, recipe.loader.num_classes) == (300, 90)
    no_low_quality_matches = (
        "model { ssd { matcher { argmax_matcher { force_match_for_each_row: false } } } }"
    )
    assert load_config(SSD, no_low_quality_matches).stages["dense"].rescue == "none"


def test_faster_rcnn_samplers_and_stages_are_read(load_config):
    keys = "second_stage_batch_size: 100 first_stage_max_proposals: 150"
    recipe = load_config(RCNN, f"model {{ faster_rcnn {{ {keys} }} }}")
    assert (recipe.stages["roi"].cap, recipe.proposals) == (25, 150)
    assert list(load_config(RCNN, "model { faster_rcnn { number_of_stages: 1 } }").stages) == [
        "rpn"
    ]


def test_a_backbone_that_pads_has_more_cells(load_config):
    keys = """image_resizer { fixed_shape_resizer { height: 300 width: 300 } }
    feature_extractor { pad_to_multiple: 32 }"""
    assert load_config(SSD, f"model {{ ssd {{ {keys} }} }}").anchors.cells[:2] == (
        (40, 40),
        (20, 20),
    )


def test_an_unmodelled_augmentation_needs_no_augment(load_config):
    options = "random_rgb_to_gray {}", "random_jitter_boxes {}"
    appended_text = " ".join(f"data_augmentation_options {{ {option} }}" for option in options)
    recipe = load_config(SSD, f"train_config {{ {appended_text} }}")
    with pytest.raises(InputError, match=r"random_jitter_boxes.*--no-augment"):
        deltastats.compute(EXAMPLE_PATH, config=recipe)
    assert recipe.augment.unsupported == ("random_jitter_boxes",)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (SSD, "center_net {}", "no delta weights"),
        (SSD, "ssd { box_coder { square_box_coder {} } }", "square_box_coder.*preset"),
        (SSD, "ssd { matcher { bipartite_matcher {} } }", "bipartite_matcher"),
        (SSD, "ssd { image_resizer { keep_aspect_ratio_resizer {} } }", "pad_to_max_dimension"),
        (SSD, "ssd { feature_extractor { fpn { min_level: 2 } } }", "different levels"),
        (SSD, "ssd { num_classes: ${CLASSES} }", r"line \d+: expected a value"),
        (SSD, "ssd { num_classes: MANY }", "num_classes"),
        (SSD, "ssd {", "the end of the file"),
        (SSD, "a {" * 200, "levels of brackets"),
        (RCNN, "faster_rcnn { clip_anchors_to_image: true }", "pad_to_max_dimension"),
        (RCNN, "faster_rcnn { feature_extractor { first_stage_features_stride: 8 } }", "stride"),
        ("ssd-mobilenet", "ssd { feature_extractor { type: 'ssd_inception_v3' } }", "unknown size"),
    ],
)
def test_unsupported_config_raises_input_error(name, fields, message, load_config):
    with pytest.raises(InputError, match=message):
        load_config(name, f"model {{ {fields} }}")


def test_parser_accepts_every_text_format_syntax():
    text = """# a comment { "
    a: { b: 1; c: -2.5e-1f, } a < d: 'x#' "y\\"" b: 2 >\r
    list: [1, 2,] list: 3 flag: True kind: SIGMOID each {} each: [{ n: 1 }]
    one { first { n: 1 } } one { second {} } one { first { m: 2 } }"""
    assert parse_text_proto(text, {"list", "each"}, {"one"}) == {
        "a": {"b": 2, "c": -0.25, "d": 'x#y\\"'},
        "list": [1, 2, 3],
        "flag": True,
        "kind": "SIGMOID",
        "each": [{}, {"n": 1}],
        "one": {"first": {"m": 2}},
    }


@settings(max_examples=300)
@given(st.sampled_from(sorted(CONFIGS.iterdir())), st.data())
def test_mutated_config_loads_or_raises_input_error(tmp_path_factory, config, data):
    words = config.read_text().split("\n", 1)[1].split()
    value_indices = [index + 1 for index, word in enumerate(words) if word.endswith(":")]
    index = data.draw(st.sampled_from(value_indices) | st.integers(0, len(words) - 1))
    invalid_tokens = ["", "0", "-1", "1e99", "9" * 400, "nan", "{}", "[]", "'x'", "{", "}", "true"]
    words[index] = data.draw(st.sampled_from(invalid_tokens))
    path = tmp_path_factory.getbasetemp() / "damaged.config"
    path.write_text(" ".join(words))
    with contextlib.suppress(InputError):
        assert deltastats.Recipe.load(path).framework == "tensorflow"


def test_out_of_range_level_raises_input_error(load_config):
    appended_text = (
        "model { ssd { anchor_generator { multiscale_anchor_generator { max_level: 99 } } } }"
    )
    with pytest.raises(InputError, match="levels 3 to 99"):
        load_config(SSD, appended_text)


def test_an_ssd_pads_nothing_by_default(load_config):
    assert load_config("ssd-mobilenet").resize.pad_multiple == 1
