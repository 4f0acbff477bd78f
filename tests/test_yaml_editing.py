"""`export --into`: editing a Detectron2 config changes only the requested keys."""

import re

import pytest
import yaml

from deltastats import InputError
from deltastats.frameworks.detectron2.yaml_editing import set_yaml_keys
from deltastats.recipe.tables import merge_tables

CHANGES = {"MODEL": {"RPN": {"WEIGHTS": [0.00001, 2.5], "NEW": "none"}}, "INPUT": {"SIZE": 3}}
CONFIGS = {
    "aliased list": "MODEL:\n  HEAD: &id001\n  - 1.0  # one\n  RPN:\n    WEIGHTS: *id001\n",
    "anchored list": "MODEL:\n  RPN:\n    WEIGHTS: &id001\n    - 1.0\n  # two\n  HEAD: *id001\n",
    "aliased mapping": "BASE: &base\n  RPN:\n    WEIGHTS: [1]\nMODEL: *base\n",
    "anchored mapping": "MODEL: &model\n  RPN:\n    WEIGHTS: [1]\nCOPY: *model\n",
    "merge key": "BASE: &base\n  WEIGHTS: [1]\n  OTHER: 2\nMODEL:\n  RPN:\n    <<: *base\n",
    "flow style": "MODEL: {RPN: {WEIGHTS: [1]}}  # one\n",
    "YAML 1.1 scalars": "A: [yes, 'no', 010, 1e-4, 1.0e-05, 0.30000000000000004, 1_000, null]\n"
    "B: (640, 800)\nC: True\nD: 2020-01-01\nE: 1:30\nF: 3.0e+8\nG: .5\n",
    "comments": "# one\nMODEL:  # two\n  # three\n  RPN:\n    WEIGHTS:  # four\n    # five\n"
    "    - 1  # six\n    # seven\n    - - 2\n\n    # eight\n    OTHER: 1\n# nine\nINPUT:\n"
    "  SIZE: 1  # ten\n# eleven\n",
}


@pytest.mark.parametrize("name", CONFIGS)
def test_only_the_changed_keys_differ_and_comments_are_kept(name):
    edited = set_yaml_keys(CONFIGS[name], CHANGES)
    assert yaml.safe_load(edited) == merge_tables(yaml.safe_load(CONFIGS[name]), CHANGES)
    # A comment inside an aliased value is written at each alias.
    assert list(dict.fromkeys(re.findall(r"# \w+", edited))) == re.findall(r"# \w+", CONFIGS[name])


def test_a_python_tag_is_kept_and_not_executed(tmp_path):
    line = f"A: !!python/object/apply:open [{tmp_path}/touched, w]\n"
    assert set_yaml_keys(line, CHANGES).startswith(line)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["A: 1\nA: 2", "A: 2020-13-45", "A: !!int x", "[" * 5000])
def test_invalid_yaml_raises_input_error(text):
    with pytest.raises(InputError, match="not valid YAML"):
        set_yaml_keys(text, CHANGES)
