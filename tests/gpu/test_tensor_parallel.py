"""Unusual blocks under tensor parallelism on two devices, with a GPU's own kernels."""

import pytest
import torch

import piper
from support import plain
from support.architectures import ARCHITECTURES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["falcon", "gemma", "olmo2", "deepseek_v3", "bloom", "lfm2"])
def test_tensor_parallelism(four_workers, name):
    loss, model, batch, tags = ARCHITECTURES[name]()
    wanted = plain.plain_outcome(loss, model, [batch], plain.sgd)
    model = model.to(torch.float32)
    graph = piper.capture(loss, model, batch, optimizer=plain.sgd(model), tags=tags)
    run = four_workers["torch"].launch(piper.compile(graph, piper.recipe(tp=2, microbatches=2)))
    plain.piper_outcome(run, [batch]).assert_equals(wanted, 1e-5)
