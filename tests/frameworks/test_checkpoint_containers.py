"""Files that torch and safetensors wrote are read, and those libraries load the rewritten ones."""

import argparse

import pytest

from deltastats.checkpoints.containers import read_checkpoint
from deltastats.checkpoints.state_dicts import find_state_dicts

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")


def create_state_dict():
    layers = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3))
    state = torch.nn.ModuleDict({"backbone": layers}).state_dict(keep_vars=True)
    state["view"] = torch.rand(4, 5).T[1:]
    state["empty"] = torch.zeros(0, 4)
    state["bfloat16"] = torch.rand(50).bfloat16()
    return state


def triple_tensors(source, destination):
    checkpoint = read_checkpoint(source)
    for tensor in find_state_dicts(checkpoint.content)[0].tensors.values():
        tensor.write_values(tensor.read_values() * 3)
    with destination.open("wb") as file:
        checkpoint.write(file)


def assert_tripled(actual, original):
    assert actual.keys() == original.keys()
    assert all(torch.equal(actual[key], original[key] * 3) for key in original)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_loads_a_rewritten_checkpoint(tmp_path, is_zip):
    state, entries = create_state_dict(), {"args": argparse.Namespace(device=torch.device("cpu"))}
    torch.save(entries | {"model": state}, tmp_path / "a", _use_new_zipfile_serialization=is_zip)
    triple_tensors(tmp_path / "a", tmp_path / "b")
    loaded = torch.load(str(tmp_path / "b"), weights_only=False, mmap=is_zip)
    assert loaded["model"]._metadata == state._metadata
    assert not is_zip or loaded["model"]["bfloat16"].data_ptr() % 64 == 0
    assert_tripled(loaded.pop("model"), state)
    assert loaded == entries


def test_safetensors_loads_a_rewritten_checkpoint(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    state = {key: value.detach().contiguous() for key, value in create_state_dict().items()}
    safetensors.save_file(state, tmp_path / "a", {"format": "pt"})
    triple_tensors(tmp_path / "a", tmp_path / "b")
    assert_tripled(safetensors.load_file(tmp_path / "b"), state)
    assert read_checkpoint(tmp_path / "b").metadata == {"format": "pt"}
