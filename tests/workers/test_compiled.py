"""`compile_kernels=True` changes no number beyond rounding. Inductor needs a C++ compiler."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import piper
from piper import recipe
from piper.frontends.pytorch import transformer
from piper.runtime.control.pool import WorkerPool
from piper.runtime.control.requests import LaunchOptions
from piper.runtime.driver.run import Run
from support import models
from support.plain import adam, piper_outcome, plain_outcome

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
STAGES = {"pp": 2, "microbatches": 2, "over": "LAYER"}


@pytest.fixture(scope="module")
def compiling():
    workers = WorkerPool(range(2), "cpu", timeout=600, options=LaunchOptions(compile_kernels=True))
    yield lambda plan: Run(plan, workers, owns_workers=False)
    workers.close()


def with_experts():
    shape = replace(models.SHAPE, layers=1, experts=4)
    return transformer.loss, transformer.Transformer(shape), models.text_batch, None


CASES = {
    "ZeRO-3": (models.built_in, recipe(dp=2, zero=3, microbatches=2)),
    "split backward": (
        models.built_in,
        recipe(**STAGES, schedule="zero_bubble", recompute="matmuls"),
    ),
    "TP2": (models.built_in, recipe(tp=2)),
    "EP2": (with_experts, recipe(dp=2, ep=2)),
    "gpt2": (models.gpt2, recipe(**STAGES)),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_the_plain_run(compiling, name):
    make, strategy = CASES[name]
    loss, model, make_batch, tags = make()
    model, batches = model.double(), [make_batch() for _ in range(3)]
    graph = piper.capture(loss, model, batches[0], optimizer=adam(model), tags=tags)
    outcome = piper_outcome(compiling(piper.compile(graph, strategy)), batches)
    tolerance = 1e-6 if name == "gpt2" else 1e-9  # which computes its loss in float32
    outcome.assert_equals(plain_outcome(loss, model, batches, adam), tolerance)


def test_dropout_draws_what_it_draws_uncompiled(compiling, pool):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)) for _ in range(2)))
    graph = models.capture_stack(model=model.double(), tags={"LAYER": "*"})
    plan, batches = piper.compile(graph, recipe(**STAGES)), [models.pairs(), models.pairs()]
    wanted = piper_outcome(pool.launch(plan), batches)
    piper_outcome(compiling(plan), batches).assert_equals(wanted, 1e-9)


def test_a_jax_model_runs_as_it_is(compiling, x64):
    from support.twins import TWINS

    TWINS["jax"].matches(SimpleNamespace(launch=compiling), recipe(dp=2))


def test_the_option_is_checked():
    with pytest.raises(piper.errors.LaunchError, match="True or False"):
        piper.launch(piper.compile(models.capture_stack()), compile_kernels=torch.compile)
