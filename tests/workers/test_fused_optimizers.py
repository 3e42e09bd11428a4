"""torch's own optimizers step with their fused kernels, unless the user has chosen others."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.overrides import TorchFunctionMode

import piper
from piper.frontends.pytorch.optim import fusing
from support import plain


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Subclass(AdamW):
    pass


FUSED = {
    "AdamW": AdamW,
    "AMSGrad": partial(Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "SGD": partial(SGD, weight_decay=0.1),
    "momentum": partial(SGD, momentum=0.9, dampening=0.2),
    "Nesterov": partial(SGD, momentum=0.9, nesterov=True),
    "asked for": partial(AdamW, fused=True),
}
UNFUSED = {
    "fused=False": partial(AdamW, fused=False),
    "foreach=True": partial(AdamW, foreach=True),
    "foreach=False": partial(AdamW, foreach=False),
    "a subclass": Subclass,
    "no such kernel": torch.optim.RMSprop,
}


def stepped(make, dtype, step):
    torch.manual_seed(0)
    weights = {name: torch.randn(5, 7, dtype=dtype, requires_grad=True) for name in "ab"}
    optimizer = make(weights.values(), lr=0.1)
    settings = copy.deepcopy(optimizer.state_dict()["param_groups"])
    for _ in range(3):
        for weight in weights.values():
            weight.grad = torch.randn_like(weight)
        with Calls() as calls:
            step(optimizer, torch.tensor(0.3, dtype=torch.float64))
    assert optimizer.state_dict()["param_groups"] == settings
    return {name: weight.detach() for name, weight in weights.items()}, calls.names


def plain_step(optimizer, scale):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad *= scale
    optimizer.step()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("name", FUSED)
def test_one_kernel_clips_and_steps(name, dtype, tolerance):
    got, calls = stepped(FUSED[name], dtype, fusing.step)
    plain.assert_equal(got, stepped(FUSED[name], dtype, plain_step)[0], tolerance, name)
    assert sum(call.startswith("_fused") for call in calls) == 1
    assert ("mul_" in calls) == (dtype == torch.float64)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [*((make, torch.float32) for make in UNFUSED.values()), (AdamW, torch.bfloat16)],
    ids=[*UNFUSED, "bfloat16"],
)
def test_other_choices_are_kept(make, dtype):
    got, calls = stepped(make, dtype, fusing.step)
    plain.assert_equal(got, stepped(make, dtype, plain_step)[0], 0, "weights")
    assert not any(call.startswith("_fused") for call in calls)


def test_momentum_that_only_some_weights_have_yet():
    def step_late(step):
        weights = {name: torch.ones(4, requires_grad=True) for name in "ab"}
        optimizer = SGD(weights.values(), lr=0.1, momentum=0.9)
        for names in ("a", "ab", "ab"):
            for name in names:
                weights[name].grad = torch.ones(4)
            step(optimizer)
        return {name: weight.detach() for name, weight in weights.items()}

    plain.assert_equal(step_late(fusing.step), step_late(SGD.step), 1e-6, "weights")


def test_a_checkpoint_has_the_users_own_settings(pool, tmp_path):
    model, x = torch.nn.Linear(4, 4), torch.randn(8, 4)
    optimizer = AdamW(model.parameters())
    graph = piper.capture(lambda m, x: m(x).square().mean(), model, x, optimizer=optimizer)
    run = pool.launch(piper.compile(graph))
    run.step(x)
    run.save(tmp_path / "saved")
    piper.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert optimizer.param_groups[0]["fused"] is None
    assert optimizer.state[model.weight]["step"] == 1
