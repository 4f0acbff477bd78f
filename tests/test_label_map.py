"""TensorFlow's label map, and the config keys that findings name."""

import pytest
from support import DATA_DIRECTORY, make_coco

from deltastats import InputError, Recipe
from deltastats.api.measure import open_run
from deltastats.report.build import collect_data_findings

BOX = [9.0, 9, 50, 50]
DATA = make_coco([BOX, [70.0, 9, 50, 50], [9.0, 70, 50, 50]], names=("nut", "bolt"))


@pytest.fixture
def load_recipe(tmp_path):
    def load(label_map="", extra_text="", reference="labels.pbtxt"):
        (tmp_path / "labels.pbtxt").write_text(label_map)
        text = (DATA_DIRECTORY / "configs/tensorflow/faster-rcnn.config").read_text()
        text += f"train_input_reader {{ label_map_path: '{reference}' }} {extra_text}"
        (tmp_path / "pipeline.config").write_text(text)
        return Recipe.load(tmp_path / "pipeline.config")

    return load


def get_findings(recipe):
    return {f.code: f for f in collect_data_findings(open_run(DATA, config=recipe))}


def test_names_and_display_names_get_their_label(load_recipe):
    text = r"item { name: '/m/1' id: 2 display_name: 'nut' } item { id: 1 name: 'o\'\303\251' }"
    assert load_recipe(text).loader.label_map == {"/m/1": 2, "nut": 2, "o'é": 1}


def test_path_of_another_machine_resolves_beside_the_config(load_recipe):
    recipe = load_recipe("item { id: 1 name: 'nut' }", reference="/content/labels.pbtxt")
    assert recipe.loader.classes == ("nut",)


def test_missing_label_map_is_a_stated_assumption(load_recipe):
    recipe = load_recipe(reference="PATH_TO_BE_CONFIGURED")
    assert not recipe.loader.classes
    assert "The label map was not found" in recipe.assumptions[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [("item { id: 0 name: 'nut' }", "id is 0"), ("", "no item"), ("item { id: 1", "line 1")],
)
def test_invalid_label_map_is_named_in_the_error(text, message, load_recipe):
    with pytest.raises(InputError, match=f"labels.pbtxt.*{message}"):
        load_recipe(text)


def test_misspelled_item_is_an_error_that_suggests_the_class(load_recipe):
    findings = get_findings(load_recipe("item { id: 1 name: 'nut' } item { id: 2 name: 'bolts' }"))
    assert "did you mean bolt?" in findings["absent-class"].message
    assert findings["filtered-box"].severity == "error"
    assert "not in the label map (bolt: 2)" in findings["filtered-box"].message


def test_subset_of_coco_classes_is_a_warning(load_recipe):
    findings = get_findings(load_recipe("item { id: 1 name: '/m/1' display_name: 'nut' }"))
    assert {code: f.severity for code, f in findings.items()} == {"filtered-box": "warning"}


def test_box_limit_names_its_config_key(load_recipe):
    recipe = load_recipe("", "train_input_reader { max_number_of_boxes: 2 }", reference="")
    finding = get_findings(recipe)["filtered-box"]
    assert "train_input_reader.max_number_of_boxes" in finding.cause
    assert finding.fix == "Set max_number_of_boxes to at least 3."


@pytest.mark.parametrize(("stride", "effect"), [(2, "only the top left"), (32, "past the image")])
def test_anchor_stride_must_equal_the_feature_stride(stride, effect, load_recipe):
    generator = f"grid_anchor_generator {{ height_stride: {stride} width_stride: {stride} }}"
    text = f"model {{ faster_rcnn {{ first_stage_anchor_generator {{ {generator} }} }} }}"
    with pytest.raises(InputError, match=effect):
        load_recipe("", text, reference="")
