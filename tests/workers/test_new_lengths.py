"""Lengths on both sides of a branch in the model's Python code train as in the plain loop."""

import math
from unittest import mock

import pytest
import torch

import piper
from piper import recipe
from piper.errors import BatchError
from support.twins import TWINS, text

pytestmark = pytest.mark.slow

LENGTHS = (4, 5, 9, 3, 10, 6, 1, 7, 5)
STRATEGIES = {
    "pipeline": recipe(pp=2, dp=2, zero=3, microbatches=2, over="LAYER"),
    "tensor": recipe(tp=2),
}


def branching(twin):
    """Within its layers, a number changes above 6 tokens, and an operator above 8."""

    def loss(w, batch):
        x = twin.embed(w["table"], batch["tokens"])
        length = x.shape[1]
        for index in range(4):
            x = twin.layer(w, index, x)
            with piper.annotate("MIX"):
                x = x * (0.5 if length > 6 else 1 + 1 / math.ceil(length / 2))
                x = twin.xp.sin(x) if length > 8 and index == 2 else twin.xp.tanh(x)
        return twin.cross_entropy(x @ w["head"].T, batch["labels"])

    return loss


@pytest.mark.parametrize("name", STRATEGIES)
def test_both_sides_of_a_branch(pool, twin, name):
    lengths = LENGTHS if twin.name == "torch" else LENGTHS[1:4]
    batches = [text(seed, length=length) for seed, length in enumerate(lengths)]
    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as exports:
        twin.matches(pool, STRATEGIES[name], branching(twin), batches)
    assert exports.call_count <= 3


def test_a_length_that_takes_other_weights_is_refused(pool):
    twin = TWINS["torch"]

    def loss(w, batch):
        return (twin.tied if batch["tokens"].shape[1] > 6 else twin.loss)(w, batch)

    run = pool.launch(twin.plan(None, loss, text(length=4)))
    run.step(twin.batch(text(length=5)))
    with pytest.raises(BatchError, match="takes another path"):
        run.step(twin.batch(text(length=7)))


def test_a_module_with_two_names_trains_and_is_left_with_its_own_tensors():
    layer = torch.nn.Linear(4, 4, dtype=torch.float64)
    model = torch.nn.Sequential(layer, torch.nn.Tanh(), layer)
    batch, own = torch.randn(4, 3, 4, dtype=torch.float64), list(model.parameters())
    optimizer = torch.optim.SGD(own, lr=0.1)
    graph = piper.capture(lambda m, x: m(x).square().mean(), model, batch, optimizer=optimizer)
    assert piper.check(piper.compile(graph, recipe(microbatches=2)), batch, device="cpu").ok
    assert all(a is b for a, b in zip(model.parameters(), own, strict=True))
