"""Pickled recordings of every release."""

import gzip
import io
import pickle
import subprocess
import sys

import pytest
from support import DATA_DIRECTORY, REPOSITORY_ROOT

import deltastats

PICKLE_PATHS = sorted((DATA_DIRECTORY / "recordings").glob("*.pkl.gz"))
FIRST_RELEASE = DATA_DIRECTORY / "recordings/first-release.pkl.gz"
STATISTIC_KEYS = (
    "name source positives sampled images effective_images mean std mean_error std_error rms "
    "configured_weights configured_means threshold_std forced_share histograms loss_scale"
)


def load_pickle(path):
    return pickle.loads(gzip.decompress(path.read_bytes()))


def extract_statistics(report):
    stages = [{key: stage[key] for key in STATISTIC_KEYS.split()} for stage in report["stages"]]
    errors = [
        (finding["code"], finding["stage"], finding["count"])
        for finding in report["findings"]
        if finding["severity"] == "error"
    ]
    return report["origin"], report["data"]["images"], stages, errors


@pytest.mark.parametrize("path", PICKLE_PATHS, ids=lambda path: path.name)
def test_stored_pickle_loads_without_loss(path):
    stored = load_pickle(path)
    assert type(stored["recording"]) is deltastats.Recording
    assert extract_statistics(stored["recording"].report().to_dict()) == extract_statistics(
        stored["report"]
    )
    assert stored["recording"].report().stage("roi").verdict.reason == "box-loss"
    stored["empty"].add([[0, 0, 20, 20]], [[0, 0, 10, 10]])
    assert stored["empty"].stage().configured_weights == [8, 8, 4, 4]
    assert stored["empty"].stage().positives == 1


def test_an_old_pickle_merges_with_a_new_one():
    old, new = (load_pickle(path)["recording"] for path in (FIRST_RELEASE, PICKLE_PATHS[-1]))
    assert [stage.positives for stage in old.merge(new).report().stages] == [70, 70]


def test_an_old_pickle_opens_before_deltastats_is_imported():
    script = "import gzip, pickle, sys; print(pickle.load(gzip.open(sys.argv[1]))['empty'].images)"
    command = [sys.executable, "-c", script, FIRST_RELEASE]
    assert subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True) == "0\n"


def test_a_new_pickle_names_only_the_public_classes():
    class_paths = set()

    class TracingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            class_paths.add(f"{module}.{name}")
            return super().find_class(module, name)

    recording = load_pickle(FIRST_RELEASE)["recording"]
    restored = TracingUnpickler(io.BytesIO(pickle.dumps(recording))).load()
    assert class_paths == {"deltastats.Recording", "deltastats.Accumulator"}
    assert restored.report().to_json() == recording.report().to_json()


@pytest.mark.parametrize("pickled_class", [deltastats.Accumulator, deltastats.Recording])
def test_newer_state_version_raises_input_error(pickled_class):
    with pytest.raises(deltastats.InputError, match="upgrade deltastats"):
        pickled_class().__setstate__(pickled_class().__getstate__() | {"version": 2})


def test_import_registers_no_module_for_old_pickles():
    script = "import deltastats, sys; deltastats.Recording; print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script], cwd=REPOSITORY_ROOT, text=True
    ).split()
    assert "deltastats.api.recording" in modules
    assert not [name for name in modules if name.startswith(("deltastats.live", "deltastats.ana"))]
