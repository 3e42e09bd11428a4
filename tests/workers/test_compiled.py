"""`compile_kernels=True` changes no number beyond rounding. Inductor needs a C++ compiler."""

import shutil

import pytest
import torch
from torch import nn

import piper
from piper import recipe
from piper.runtime.run import Run
from piper.runtime.workers import Workers
from support import models
from support.plain import adam, piper_outcome, plain_outcome

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
STAGES = {"pp": 2, "microbatches": 2, "over": "LAYER"}


@pytest.fixture(scope="module")
def compiling():
    workers = Workers(range(2), "cpu", timeout=600, compiles=True)
    yield lambda plan: Run(plan, workers, owns_workers=False)
    workers.close()


@pytest.mark.parametrize(
    "strategy",
    [
        recipe(dp=2, zero=3, microbatches=2),
        recipe(**STAGES, schedule="zero_bubble", recompute="matmuls"),
    ],
    ids=["ZeRO-3", "split backward"],
)
def test_equals_the_plain_run(compiling, strategy):
    loss, model, make_batch, _ = models.built_in()
    model, batches = model.double(), [make_batch() for _ in range(3)]
    graph = piper.capture(loss, model, batches[0], optimizer=adam(model))
    outcome = piper_outcome(compiling(piper.compile(graph, strategy)), batches)
    outcome.assert_equals(plain_outcome(loss, model, batches, adam), 1e-9)


def test_dropout_draws_what_it_draws_uncompiled(compiling, pool):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)) for _ in range(2)))
    graph = models.capture_stack(model=model.double(), tags={"LAYER": "*"})
    plan, batches = piper.compile(graph, recipe(**STAGES)), [models.pairs(), models.pairs()]
    wanted = piper_outcome(pool.launch(plan), batches)
    piper_outcome(compiling(plan), batches).assert_equals(wanted, 1e-9)


def test_a_jax_model_runs_as_it_is(compiling, x64):
    from support.twins import TWINS

    class Pool:
        launch = staticmethod(compiling)

    TWINS["jax"].matches(Pool, recipe(dp=2))


def test_the_option_is_checked():
    with pytest.raises(piper.errors.LaunchError, match="True or False"):
        piper.launch(piper.compile(models.capture_stack()), compile_kernels=torch.compile)
