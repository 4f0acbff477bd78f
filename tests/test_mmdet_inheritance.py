"""Merging of MMDetection base configs, and the search for missing ones."""

import pytest
from config_support import format_config, load_mmdet_config, make_version_3_config
from support import EXAMPLE_PATH, get_shared_path

from deltastats import InputError
from deltastats.frameworks.config_files import ConfigFiles
from deltastats.frameworks.load import read_config
from deltastats.frameworks.mmdet.inheritance import resolve_config
from deltastats.recipe.tables import diff_recipes

BASE = "a = dict(b=dict(c=1, d=2), e=[dict(f=3)])\nsize = 4\n"
STOCK = format_config(make_version_3_config())
# Each text, over a base.py of BASE, and the `a` that MMEngine makes of it.
INHERITED = {
    "a = dict(b=dict(c=5))": {"b": {"c": 5, "d": 2}, "e": [{"f": 3}]},
    "a = dict(b=dict(_delete_=True, c=5), e=[])": {"b": {"c": 5}, "e": []},
    "a = dict(b=None, e=[{{_base_.size}}, ({{ _base_.a.b.d }},)])": {"b": None, "e": [4, (2,)]},
    "a = dict(e={{_base_.size}})\n_base_.size = 9": {"b": {"c": 1, "d": 2}, "e": 9},
    "_base_.a.e[0].f = _base_['size'] * 2\ndel _base_.a.b": {"e": [{"f": 8}]},
    "_base_.a.update(b=dict(c=5), e=0)": {"b": {"c": 5, "d": 2}, "e": 0},
    "_base_.a.merge(dict(b=dict(_delete_=True, c=5), e=0))": {"b": {"c": 5}, "e": 0},
    "e = [1]\n_base_.a.e = e\ne.append(2)\n_base_.a.pop('b')": {"e": [1]},
    "b = _base_.a.b\nb.c = 5\nb.copy().d = 6\n_base_.a.e = 0": {"b": {"c": 5, "d": 2}, "e": 0},
    "_base_.a.b = dict(c=dict())\n_base_.a.b.c.x = 1\n_base_.a.e = 0": {
        "b": {"c": {"x": 1}},
        "e": 0,
    },
    "_base_.a.setdefault('g', []).append(1)\n_base_.a.pop('b')\n_base_.a.pop('b')": {
        "e": [{"f": 3}],
        "g": [],
    },
    "a = dict(b='{{fileBasenameNoExtension}}{{ fileExtname }}', e={{'$NO_SUCH_NAME:7'}})": {
        "b": "config.py",
        "e": 7,
    },
}
IMPORTED = {
    "a.update(b=dict(c=size))": {"b": {"c": 4, "d": 2}, "e": [{"f": 3}]},
    "a.e[0].f = 6\na.b = 0": {"b": 0, "e": [{"f": 6}]},
    "a = dict(e=a['e'])": {"e": [{"f": 3}]},
}
PURE_PYTHON = "from mmengine.config import read_base\nwith read_base():\n    from .base import *\n"
CASES = {f"_base_ = './base.py'\n{text}": a for text, a in INHERITED.items()} | {
    PURE_PYTHON + text: a for text, a in IMPORTED.items()
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory / name


@pytest.mark.parametrize("text", CASES)
def test_a_config_changes_its_base(text, tmp_path):
    path = write_files(tmp_path, {"base.py": BASE, "config.py": text})
    assert resolve_config(path, ConfigFiles())["a"] == CASES[text]


def test_a_chain_of_bases_is_read_and_listed(tmp_path, cli):
    config = make_version_3_config()
    files = {
        "parts/model.py": format_config({"model": config.pop("model")}),
        "parts/data.py": format_config(config),
        "middle.py": "_base_ = ['parts/model.py', 'parts/data.py']",
        "own/config.py": "_base_ = '../middle.py'\nmodel = dict(bbox_head=dict(num_classes=3))",
    }
    recipe = read_config(path := write_files(tmp_path, files)).recipe
    assert (recipe.loader.num_classes, recipe.assumptions) == (3, ())
    assert {file.resolve() for file in read_config(path).paths} == {
        tmp_path / name for name in files
    }
    result = cli("compute", EXAMPLE_PATH, "--config", path, "--json", "parts/data.py", code=2)
    assert "parts/data.py" in result.stderr
    assert (tmp_path / "parts/data.py").read_text() == files["parts/data.py"]


def test_the_pure_python_style_names_classes_by_import(tmp_path):
    write_files(tmp_path, {"stock/base.py": STOCK})
    text = """
from mmdet.models import ATSSHead as Head
import mmdet.models
with read_base():
    from .stock.base import model, train_dataloader as train_dataloader
model.bbox_head.type = Head
model.type = mmdet.models.ATSS
"""
    assert load_mmdet_config(tmp_path, text).stages["dense"].loss == "boxes"


@pytest.fixture
def installed_mmdet(tmp_path, monkeypatch):
    """An MMDetection that must not be imported."""
    files = {"__init__.py": "raise SystemExit", ".mim/configs/retinanet/r50.py": STOCK}
    write_files(tmp_path / "site/mmdet", files | {"configs/retinanet/r50.py": STOCK})
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.mark.parametrize(
    ("text", "assumed"),
    [
        ("_base_ = 'mmdet::retinanet/r50.py'", False),
        ("with read_base():\n    from mmdet.configs.retinanet.r50 import *", False),
        ("_base_ = '/home/me/mmdetection/configs/retinanet/r50.py'", True),
        ("_base_ = '../retinanet/r50.py'", True),
    ],
)
def test_a_base_is_found_in_an_installed_mmdetection(text, assumed, installed_mmdet, tmp_path):
    assert (
        bool(read_config(write_files(tmp_path, {"own/c.py": text})).recipe.assumptions) == assumed
    )


@pytest.mark.parametrize(
    "reference", ["/data/me/project/configs/mine/r50.py", r"C:\\Users\\me\\configs\\mine\\r50.py"]
)
def test_the_nearby_base_with_the_longest_path_suffix_is_read(reference, tmp_path):
    files = {
        "configs/mine/r50.py": STOCK,
        "work/a/r50.py": "",
        "work/a/c.py": f"_base_ = '{reference}'",
    }
    (sentence,) = read_config(write_files(tmp_path, files)).recipe.assumptions
    assert "does not exist here" in sentence and "configs/mine/r50.py is read instead" in sentence


def test_the_search_stops_at_the_repository_and_skips_the_file_itself(tmp_path):
    files = {"mine/c.py": STOCK, "repo/.git": "", "repo/c.py": "_base_ = '/old/mine/c.py'"}
    with pytest.raises(InputError, match="is not at that path, nearby or in an installed"):
        read_config(write_files(tmp_path, files))


def test_a_missing_runtime_base_is_skipped(tmp_path):
    write_files(tmp_path, {"base.py": STOCK})
    text = "_base_ = ['base.py', 'x/default_runtime.py']\n_base_.hooks.every = {{_base_.epochs}}"
    assert "default_runtime.py does not exist" in load_mmdet_config(tmp_path, text).assumptions[0]


def test_the_environment_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    text = STOCK + "train_dataloader['dataset']['metainfo'] = dict(classes=['{{$TOKEN:cat}}'])"
    recipe = load_mmdet_config(tmp_path, text)
    assert recipe.loader.classes == ("cat",) and "TOKEN" in recipe.assumptions[0]


DIAMOND = {f"{n}.py": f"_base_ = ['{n + 1}.py'] * 2" for n in range(40)} | {"40.py": ""}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.py": "_base_ = 'c.py'", "c.py": "_base_ = 'b.py'"}, "c.py -> b.py -> c.py"),
        (
            {"b.py": "x = (", "c.py": "_base_ = 'b.py'"},
            "its base .*b.py: is not valid Python at line 1",
        ),
        ({"b.py": "x = 1", "c.py": "_base_ = ['b.py', 'b.py']"}, "two of its bases define x"),
        ({"b.py": "x = 1", "c.py": "_base_ = 'b.py'\ny = {{_base_.z}}"}, "do not define z"),
        ({"c.py": "_base_ = 'b.json'"}, "not a .py file; use"),
        ({"c.py": "_base_ = [3]"}, "make it a path"),
        ({"c.py": f"_base_ = '{'x' * 999}.py'"}, "is not at that path"),
        ({"c.py": "model['x'] = 1"}, "line 1 of c.py uses model, which is not defined"),
        ({"c.py": "import x\nmodel = x.y()"}, "line 2 of c.py needs Python.*Config.fromfile"),
        ({"c.py": "from detectron2.config import LazyCall\nmodel = LazyCall()"}, "LazyConfig"),
        ({"c.py": "x = a" + ".a" * 100_000}, "nested too deeply"),
        ({"c.py": "#" * 2_000_002}, "limit of 1,000,000 values"),
        ({"c.py": "a = []\na.append(a)"}, "circular reference"),
        (DIAMOND | {"c.py": "_base_ = '0.py'"}, "limit of 200 files"),
    ],
)
def test_an_invalid_config_error_names_the_cause(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_config(write_files(tmp_path, files))


def test_shared_cases_differ_only_in_the_expected_keys():
    def list_differing_keys(name):
        lines = diff_recipes(
            read_config(get_shared_path("cases/mm_ok.py")).recipe,
            read_config(get_shared_path(name)).recipe,
            ("name",),
        )
        return [line.partition(":")[0] for line in lines]

    assert (
        list_differing_keys("cases/mm_v2.py") == list_differing_keys("cases/mm_v2_early.py") == []
    )
    assert list_differing_keys("cases/mm_with_base.py") == ["anchors.sizes"]
    assert list_differing_keys("cases/mm_indices.py") == ["loader.indices"]
