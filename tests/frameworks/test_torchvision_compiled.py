"""`record` under torch.compile. Its eager backend traces as the others do, with no C++ compiler."""

import pytest
from frameworks import live, pasting

import deltastats

pytestmark = pytest.mark.frameworks
pytest.importorskip("torchvision", minversion="0.20")

import torch  # noqa: E402
from frameworks import narrow_torchvision as narrow  # noqa: E402

DATA = live.make_small_dataset(3)


def compile_as_wrapper(model):
    return torch.compile(model, backend="eager")


def compile_in_place(model):
    model.compile(backend="eager")
    return model


def compile_rpn(model):
    model.rpn = compile_as_wrapper(model.rpn)
    return model


@pytest.mark.parametrize(
    ("build", "compile_model", "warm_up"),
    [
        (narrow.build_ssd300, compile_as_wrapper, False),
        (narrow.build_ssd300, compile_in_place, True),
        (narrow.build_retinanet, compile_as_wrapper, True),
        (narrow.build_faster_rcnn, compile_in_place, True),
        (narrow.build_faster_rcnn, compile_rpn, False),
    ],
)
def test_a_compiled_model_is_recorded(build, compile_model, warm_up):
    torch.compiler.reset()
    model = compile_model(build())
    if warm_up:  # Code that was compiled before the block must not bypass the hooks.
        next(narrow.generate_losses(model, DATA))
    recording = pasting.record_training(model, narrow.generate_losses(model, DATA))
    next(narrow.generate_losses(model, DATA))
    pasting.assert_predicted(recording, DATA, deltastats.Recipe.from_model(model))
