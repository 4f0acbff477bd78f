import pytest
from frameworks import live, pasting
from support import DATA_DIRECTORY, save_json

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("object_detection")

from frameworks.oracle_checks import concatenate_deltas, import_oracle  # noqa: E402


@pytest.mark.parametrize("name", pasting.TENSORFLOW_CHANGES)
def test_a_pasted_snippet_gives_the_predicted_positives(name, tmp_path, monkeypatch):
    api = import_oracle("tensorflow")
    from object_detection.utils import config_util

    base_config, user_config_path = (
        DATA_DIRECTORY / f"configs/tensorflow/{name}.config",
        tmp_path / "pipeline.config",
    )
    base = deltastats.Recipe.load(base_config)
    recipe, snippet = pasting.make_complete_snippet(base, pasting.TENSORFLOW_CHANGES[name])
    user_config_path.write_text(base_config.read_text() + snippet)

    def load_pipeline_config(_):
        parts = config_util.get_configs_from_pipeline_file(str(user_config_path))
        return config_util.create_pipeline_proto_from_configs(parts)

    monkeypatch.setattr(api, "read_config", load_pipeline_config)
    annotation_path = save_json(tmp_path / "truth.json", live.make_small_dataset())
    expected = concatenate_deltas(api.generate_targets(f"pasted {name}", annotation_path))
    actual = deltastats.compute(
        annotation_path, config=recipe, augment=False, sampling=False
    ).stages[0]
    assert actual.positives == len(expected) > 0
    assert actual.mean == pytest.approx(expected.mean(axis=0), abs=1e-5)
    assert actual.std == pytest.approx(expected.std(axis=0), abs=1e-5)
    if name == "ssd-fpnlite320":
        model = api.build_model(f"pasted {name}")
        assert model._box_coder._scale_factors == [4, 2, 10, 5]
        assert model._localization_loss_weight == 0.5
