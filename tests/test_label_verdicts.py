"""`check` reports an error for mutated VOC or CSV labels if and only if their data loader fails.

The expected outcomes were recorded by tools/label_outcome.py.
"""

import json
import sys
from functools import cache

import pytest
from support import REPOSITORY_ROOT

from deltastats import InputError, Recipe, load
from deltastats.matching.run import Run
from deltastats.report.build import collect_data_findings

sys.path.append(str(REPOSITORY_ROOT / "tools"))
from label_mutations import LABEL_MAP, generate_label_mutations
from label_outcome import LOADERS, OUTCOMES_PATH, write_tensorflow_config

OUTCOMES = json.loads(OUTCOMES_PATH.read_text())
PRESETS = {"detectron2": "detectron2/retinanet", "mmdet": "mmdet/retinanet", "effdet": "effdet/d0"}

STRICTER = {
    # It trains on blank pixels.
    "voc: image truncated": "mmdet",
    # The boxes are right only because they were drawn at the stated size, which is unknowable.
    "voc: image doubled": "tensorflow",
    # The boxes keep their coordinates, but the pixels under them are not rotated.
    "voc: image upright by EXIF": "tensorflow",
}
"""For each mutation, the frameworks that fail `check` although they load the correct boxes."""


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The Dataset of each mutation, or None if loading it raises InputError."""
    datasets_by_name, root = {}, tmp_path_factory.mktemp("labels")
    for index, (name, mutation) in enumerate(generate_label_mutations().items()):
        try:
            datasets_by_name[name] = load(mutation.write(root / str(index)))
        except InputError:
            datasets_by_name[name] = None
    return datasets_by_name


def test_every_mutation_has_an_outcome_for_each_loader_of_its_format():
    assert list(OUTCOMES) == list(generate_label_mutations())
    for name, outcomes in OUTCOMES.items():
        assert set(outcomes) == {n for n in LOADERS if name.startswith("voc") or n not in PRESETS}


@pytest.mark.parametrize("loader", LOADERS)
def test_errors_match_data_loader_failures(loader, datasets, tmp_path):
    @cache
    def load_recipe(label_map):
        if loader in PRESETS:
            return Recipe.preset(PRESETS[loader])
        (tmp_path / LABEL_MAP).write_text(label_map, "utf-8")
        try:
            return Recipe.load(write_tensorflow_config(loader, tmp_path))
        except InputError:
            return None

    disagreements = {}
    for name, mutation in generate_label_mutations().items():
        if not (outcome := OUTCOMES[name].get(loader)):
            continue
        errors = ["InputError"]
        if datasets[name] and (recipe := load_recipe(mutation.files[LABEL_MAP])):
            run = Run(datasets[name], recipe)
            errors = [f.code for f in collect_data_findings(run) if f.severity == "error"]
        is_harmless = outcome == "same" or (mutation.excludes_boxes and outcome.startswith("fewer"))
        is_stricter = loader.partition("/")[0] in STRICTER.get(name, "")
        if bool(errors) != (is_stricter or not is_harmless):
            disagreements[name] = outcome, errors
        elif not errors and run.selection.kept_mask.any():
            loaded_count = len(mutation.boxes) if outcome == "same" else int(outcome.split()[1])
            assert run.selection.kept_mask.sum() == loaded_count, name
    assert not disagreements, "\n".join(map(str, disagreements.items()))
