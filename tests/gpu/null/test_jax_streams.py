"""JAX beside torch's streams, under the model of XLA's GPU client: no race, and few host waits."""

from contextlib import nullcontext
from unittest.mock import patch

import jax
import jax.numpy as jnp
import pytest

import piper
from nullgpu import figures, xla_client
from nullgpu.operators import RaceError
from piper import chain, recipe, shard, where
from piper.frontends.jax.jaxpr import dlpack
from piper.frontends.util.arrays import as_tensor
from piper.ir.instructions import COMPUTE
from support import exact, jax_models
from support.pool import Pool


@pytest.fixture(scope="module")
def pool():
    pool = Pool(2, "cuda")
    pool.workers.visit(xla_client.install)
    yield pool
    pool.close()


def host_waits(run, batch):
    with figures.of_workers(run) as step:
        run.step(batch)
    return [each.host_waits for each in step.values()]


@pytest.mark.parametrize(
    ("experts", "strategy"),
    [
        pytest.param(0, recipe(dp=2, zero=3, microbatches=2), id="ZeRO-3"),
        pytest.param(
            4, recipe(microbatches=2, schedule="zero_bubble"), id="experts, split backward"
        ),
        pytest.param(4, recipe(dp=2, ep=2, microbatches=2), id="dropless"),
        pytest.param(4, chain(recipe(dp=2), shard(where("EP"), capacity=2)), id="capped"),
    ],
)
def test_jax_trains_with_no_more_host_waits_than_pytorch(pool, experts, strategy):
    waits = {}
    for framework in ("jax", "torch"):
        case = exact.case(framework, experts)
        run = pool.launch(piper.compile(case.graph, strategy))
        case.assert_trains_like_plain(run)
        waits[framework] = host_waits(run, case.batches[0])
    assert waits["jax"] == waits["torch"]


def reuse_after_a_kernel(worker, is_saved, follows):
    """torch reads an array, in the kernel that takes it or in a later one. Then XLA reuses its memory."""
    ones, device = jax.jit(lambda: jnp.ones(2**16)), worker.device
    with nullcontext() if follows else patch.object(dlpack, "follow_torch", lambda device: None):
        with device.computing(COMPUTE, "F"):
            tensor = as_tensor(ones())
            address = tensor.data_ptr()
            if not is_saved:
                tensor = tensor.sum()
        with device.computing(COMPUTE, "B"):
            tensor.sum()
    del tensor
    try:
        return "reused" if as_tensor(ones()).data_ptr() == address else "not reused"
    except RaceError:
        return "race"
    finally:
        device.finish()


@pytest.mark.parametrize("is_saved", [False, True])
def test_xla_reuses_memory_only_once_torch_has_read_it(pool, is_saved):
    for follows, outcome in ((True, "reused"), (False, "race")):
        assert pool.workers.visit(reuse_after_a_kernel, is_saved, follows)[0] == outcome


def test_the_count_for_benchmarks():
    model, batch = jax_models.layers(), jax_models.pairs()
    graph = piper.capture(jax_models.looped, model, batch, optimizer=jax_models.ADAM)
    assert xla_client.host_waits(piper.compile(graph, recipe(dp=2, zero=3)), batch) == 3
