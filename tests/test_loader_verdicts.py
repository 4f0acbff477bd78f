"""`check` reports an error for a mutated file if and only if the real data loader fails on it.

The expected outcomes were recorded by tools/loader_outcome.py.
"""

import json
import re
import sys

import pytest
from msgspec import structs
from support import DATA_DIRECTORY, REPOSITORY_ROOT

from deltastats import InputError, load
from deltastats.matching.run import Run
from deltastats.recipe.tables import load_preset
from deltastats.report.build import collect_data_findings

sys.path.append(str(REPOSITORY_ROOT / "tools"))
from mutations import HEIGHT, WIDTH, generate_mutations

OUTCOMES = json.loads((DATA_DIRECTORY / "loader_outcomes.json").read_text())
PRESETS = {
    "detectron2": "detectron2/faster-rcnn",
    "mmdet": "mmdet/faster-rcnn",
    "torchvision": "torchvision/faster-rcnn",
    "effdet": "effdet/d0",
}
BOX_COUNT = 12

STRICTER = {
    # These load only if every value has this form; one among valid values raises.
    "annotations.bbox nested, all": "torchvision",
    "annotations.area list, all": "torchvision",
    # A height of 0 raises, and width and height share one finding.
    "images.width zero, one": "torchvision",
    "images.width zero, all": "torchvision",
    # These train, but on a truncated polygon, a truncated image or an unnamed class.
    "annotations.segmentation odd count, one": "torchvision",
    "annotations.segmentation odd count, all": "torchvision",
    "image file cut off": "mmdet",
    "categories.id null, one": "torchvision effdet",
}
"""Mutations that fail `check` although the data loader yields the correct boxes."""


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The Dataset of each mutation, or None if loading it raises InputError."""
    datasets_by_name, directory = {}, tmp_path_factory.mktemp("mutations")
    for name, mutation in generate_mutations().items():
        images = None if mutation.image_state == "valid" else directory
        try:
            path = mutation.write(directory) if images else mutation.write_annotations(directory)
            datasets_by_name[name] = load(path, image_size=(WIDTH, HEIGHT), images=images)
        except InputError:
            datasets_by_name[name] = None
    return datasets_by_name


def make_recipe(loader, mutation, base_recipe):
    framework, _, masks = loader.partition("/")
    keys = {"masks": masks or "none"}
    if mutation.class_count:
        keys["num_classes"] = mutation.class_count + (framework == "torchvision")
    if framework == "mmdet" and isinstance(mutation.classes, str):
        keys |= {"classes": (mutation.classes,), "class_list": "text"}
    elif framework == "mmdet" and mutation.classes:
        keys["classes"] = mutation.classes
    return structs.replace(base_recipe, loader=structs.replace(base_recipe.loader, **keys))


def test_every_mutation_has_its_outcomes():
    assert list(OUTCOMES) == list(generate_mutations())
    assert {len(row) for row in OUTCOMES.values()} == {9}


@pytest.mark.parametrize("loader", OUTCOMES["healthy"])
def test_errors_match_data_loader_failures(loader, datasets):
    base_recipe, disagreements = load_preset(PRESETS[loader.partition("/")[0]]), {}
    for name, mutation in generate_mutations().items():
        outcome, errors = OUTCOMES[name][loader], None
        if "/" in loader and not re.search("segmentation|crowd|healthy", name):
            continue
        is_harmless = outcome == "same" or (mutation.excludes_boxes and outcome.startswith("fewer"))
        if datasets[name]:
            run = Run(datasets[name], make_recipe(loader, mutation, base_recipe))
            errors = [f for f in collect_data_findings(run) if f.severity == "error"]
        # With no box left, the stage's own finding fails the check.
        if errors == [] and run.selection.kept_mask.any():
            loaded_count = BOX_COUNT if outcome == "same" else int(outcome.partition(" ")[2] or 0)
            agrees = is_harmless and run.selection.kept_mask.sum() == loaded_count
        else:
            is_stricter = loader.partition("/")[0] in STRICTER.get(name, "")
            agrees = not is_harmless or outcome == "fewer 0" or is_stricter
        if not agrees:
            disagreements[name] = outcome, errors and [error.message for error in errors]
    assert not disagreements, "\n".join(map(str, disagreements.items()))
