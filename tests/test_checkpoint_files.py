import argparse
import collections
import os
import pickle
import zipfile

import numpy as np
import pytest
from checkpoint_support import CONTAINERS, save_checkpoint

from deltastats import InputError
from deltastats.checkpoints.containers import read_checkpoint
from deltastats.checkpoints.state_dicts import find_state_dicts, select_trained_state_dict
from deltastats.checkpoints.tensors import BFLOAT16, StoredTensor

STATE = {
    "backbone.conv.weight": np.arange(6, dtype=np.float32).reshape(2, 3),
    "backbone.norm.num_batches_tracked": np.array(7, np.int64),
    "head.bias": np.array([0.5, 2], np.float16),
}


def add_prefix(prefix):
    return collections.OrderedDict((prefix + key, value) for key, value in STATE.items())


def read_state_dict(path):
    return select_trained_state_dict(find_state_dicts(read_checkpoint(path).content))


def list_values(state_dict):
    return {key: tensor.read_values().tolist() for key, tensor in state_dict.tensors.items()}


def write_copy(checkpoint, path):
    with path.open("wb") as file:
        checkpoint.write(file)
    return path


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_container_is_read_modified_and_written(tmp_path, container):
    checkpoint = read_checkpoint(save_checkpoint(tmp_path / "old", STATE, container))
    (state_dict,) = find_state_dicts(checkpoint.content)
    expected = {key: value.tolist() for key, value in STATE.items()}
    assert list_values(state_dict) == expected
    state_dict.tensors["head.bias"].write_values(np.array([3.0, 4.0]))
    copied = read_state_dict(write_copy(checkpoint, tmp_path / "new"))
    assert list_values(copied) == expected | {"head.bias": [3, 4]}
    assert copied.tensors["head.bias"].read_values().dtype == np.float16


@pytest.mark.parametrize(
    "content",
    [
        {"model": STATE, "iteration": 3},
        {"state_dict": add_prefix("module."), "ema_state_dict": add_prefix("module.")},
        {"model_ema": add_prefix(""), "model_state_dict": add_prefix("module._orig_mod.")},
        {"state_dict": add_prefix("ema.module.") | add_prefix("model.")},
        {"state": {"ema": STATE}},
    ],
)
def test_wrappers_and_prefixes_are_removed(tmp_path, content):
    state_dict = read_state_dict(save_checkpoint(tmp_path / "model.pth", content))
    assert list(state_dict.tensors) == list(STATE)
    assert state_dict.is_ema == ("state" in content)


@pytest.mark.parametrize("container", ["pkl2", "pkl4", "pkl5"])
def test_other_entries_survive_a_rewrite(tmp_path, container):
    entries = {
        "args": argparse.Namespace(rate=0.1, tags={"a"}, raw=b"\xff"),
        "milestones": collections.Counter([8, 11]),
        "window": collections.deque([1, 2], 5),
        "groups": collections.defaultdict(list, a=[np.float64(2)]),
    }
    (state := add_prefix(""))._metadata = {"": {"version": 2}}
    path = save_checkpoint(tmp_path / "old", entries | {"model": state}, container)
    checkpoint = read_checkpoint(path)
    find_state_dicts(checkpoint.content)
    copied = pickle.loads(write_copy(checkpoint, tmp_path / "new").read_bytes())
    assert copied["model"]._metadata == state._metadata
    np.testing.assert_equal(dict(copied.pop("model")), STATE)
    assert copied == entries


@pytest.mark.parametrize("container", ["zip", "legacy", "pkl4"])
def test_pickled_calls_are_not_executed(tmp_path, container):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    path = save_checkpoint(tmp_path / "a", {"model": STATE, "x": CreatesDirectory()}, container)
    assert list(read_state_dict(path).tensors) == list(STATE)
    write_copy(read_checkpoint(path), tmp_path / "b")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_truncated_file_is_an_input_error(tmp_path, container):
    content = save_checkpoint(path := tmp_path / "model.pth", STATE, container).read_bytes()
    for length in range(0, len(content), 13):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"model\.pth: "):
            read_state_dict(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (argparse.Namespace(), r"pickled argparse\.Namespace, which is code"),
        ({"conv1.weight": np.zeros(1, np.float32)}, "has no detector"),
        ({"student": STATE, "teacher": add_prefix("")}, r"2 detectors \(student/, teacher/\)"),
    ],
)
def test_content_without_exactly_one_detector_is_an_input_error(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_state_dict(save_checkpoint(tmp_path / "model.pth", content))


@pytest.mark.parametrize(
    ("name", "size", "message"), [("constants.pkl", 1, "TorchScript"), ("x", 10**6, "expands")]
)
def test_unsupported_archives_are_refused(tmp_path, name, size, message):
    path = save_checkpoint(tmp_path / "model.pth", STATE)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"archive/{name}", bytes(size))
    with pytest.raises(InputError, match=message):
        read_checkpoint(path)


def test_bfloat16_rounds_to_the_nearest_even_value():
    tensor = StoredTensor.from_buffer(bytearray(6), BFLOAT16, (3,))
    tensor.write_values(np.array([1 + 2**-8, 1 + 3 * 2**-8, -3]))
    assert tensor.read_values().tolist() == [1, 1 + 2**-6, -3]
