"""No tensor that XLA has yet to read goes back to torch's allocator, by the rule of XLA's GPU client."""

import functools
from dataclasses import replace

import pytest

import piper
from piper import chain, recipe, stream, where
from piper.frontends.jax import transformer
from piper.frontends.jax.jaxpr import dlpack
from piper.frontends.util.arrays import wait_for
from support import jax_models, lent_buffers, models
from support.strategies import STRATEGIES

slow = pytest.mark.slow


def faults_of(pool, graph, strategy, batch):
    pool.workers.visit(lent_buffers.start)
    try:
        run = pool.launch(piper.compile(graph, strategy))
        run.step(batch)
        run.evaluate(batch)
    finally:
        reports = pool.workers.visit(lent_buffers.stop)
    assert all(reports[device].reads for device in run.plan.devices)
    return [fault for report in reports.values() for fault in report.faults]


def layers(**options):
    model, batch = jax_models.layers(), jax_models.pairs()
    return piper.capture(jax_models.looped, model, batch, optimizer=jax_models.ADAM, **options)


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(STRATEGIES["one device"], id="one device"),
        pytest.param(STRATEGIES["ZeRO-3"], id="ZeRO-3"),
        pytest.param(STRATEGIES["PP2xDP2"], id="PP2xDP2", marks=slow),
        pytest.param(recipe(dp=2, zero=1, microbatches=2), id="ZeRO-1", marks=slow),
        pytest.param(recipe(tp=2, microbatches=2), id="TP2", marks=slow),
        pytest.param(
            chain(recipe(microbatches=4, recompute=True), stream(where(PASS="BW"), "weights")),
            id="recomputed, on two streams",
            marks=slow,
        ),
    ],
)
def test_lent_memory_outlives_its_readers(pool, strategy):
    assert not faults_of(pool, layers(clip_norm=1.0), strategy, jax_models.pairs())


@slow
def test_so_do_the_rows_of_experts(pool):
    shape = replace(models.SHAPE, layers=1, experts=4)
    batch = {name: each.numpy() for name, each in models.text_batch().items()}
    loss, model = functools.partial(transformer.loss, shape=shape), transformer.init(shape)
    graph = piper.capture(loss, model, batch, optimizer=jax_models.ADAM)
    assert not faults_of(pool, graph, recipe(dp=2, ep=2, microbatches=2), batch)


def test_the_stand_in_notices_a_missing_wait(pool):
    def replace_wait(worker, function):
        dlpack.wait_for = function

    pool.workers.visit(replace_wait, lambda array: None)
    try:
        assert faults_of(pool, layers(), STRATEGIES["one device"], jax_models.pairs())
    finally:
        pool.workers.visit(replace_wait, wait_for)
