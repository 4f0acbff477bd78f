"""Build and train the configs that `export --to mmdet --output` writes."""

import pytest
from frameworks import live, pasting
from support import save_json

import deltastats
from deltastats.recipe.overrides import apply_overrides

pytestmark = pytest.mark.frameworks
pytest.importorskip("mmdet")

from frameworks import test_mmdet_snippets as snippets  # noqa: E402
from mmdet.registry import MODELS  # noqa: E402
from mmengine import Config  # noqa: E402

CASCADE, CASCADE_SETTINGS = snippets.CHANGES["cascade"]


@pytest.fixture
def export_config(cli, tmp_path):
    def export(base, settings, *arguments):
        recipe = deltastats.Recipe.from_spec(apply_overrides(base, settings))
        recipe.save("new.toml")
        (tmp_path / "new").mkdir()
        result = cli("export", "new.toml", "--to", "mmdet", "--output", "new/tuned.py", *arguments)
        assert "NOT WRITTEN" not in result.output
        return recipe, Config.fromfile("new/tuned.py")

    return export


@pytest.mark.parametrize("name", snippets.CHANGES)
def test_config_trains_on_the_predicted_positives(name, export_config, tmp_path):
    base_config, settings = snippets.CHANGES[name]
    base = deltastats.Recipe.load(snippets.write_narrow_config(tmp_path, base_config))
    recipe, config = export_config(base, settings)
    annotation_path = save_json(tmp_path / "truth.json", live.make_small_dataset(3))
    snippets.assert_trains_as_predicted(config, annotation_path, recipe)


@pytest.mark.parametrize("redefinition", snippets.REDEFINITIONS)
def test_config_overrides_redefined_keys(redefinition, export_config, tmp_path):
    text = f"_base_ = {str(snippets.MMDET_CONFIG_DIRECTORY / CASCADE)!r}\n"
    text += snippets.REDEFINITIONS[redefinition].replace("HEADS", "_base_.model.roi_head.bbox_head")
    (tmp_path / "mine.py").write_text(text)
    base = deltastats.Recipe.preset("mmdet/cascade-rcnn")
    snippets.assert_cascade_changed(export_config(base, CASCADE_SETTINGS, "--config", "mine.py")[1])


def test_config_imports_a_pure_python_base(export_config, tmp_path):
    path = snippets.write_narrow_config(tmp_path, CASCADE)
    text = path.read_text().replace("type='Resize'", "type=Resize")
    path.write_text(f"from mmdet.datasets.transforms import Resize\n{text}")
    _, config = export_config(deltastats.Recipe.load(path), CASCADE_SETTINGS)
    snippets.assert_cascade_changed(config)
    assert MODELS.build(config.model).roi_head.bbox_head[1].bbox_coder.stds[0] == 0.0625


@pytest.mark.parametrize("name", ["atss", "cascade-rcnn", "faster-rcnn", "retinanet", "ssd300"])
def test_preset_inherits_from_the_stock_config(name, export_config):
    base = deltastats.Recipe.preset(f"mmdet/{name}")
    settings = pasting.make_stage_overrides(list(base.stages)[-1], weights=(2, 4, 5, 8))
    _, config = export_config(base, settings | ({} if name == "ssd300" else snippets.SMALL))
    assert "differs" not in config.text
    heads = [head for head in MODELS.build(config.model).modules() if hasattr(head, "bbox_coder")]
    assert list(heads[-1].bbox_coder.stds) == [0.5, 0.25, 0.2, 0.125]
    assert name == "ssd300" or config.test_dataloader.dataset.pipeline[1].scale == (400, 256)
