"""Values on one GPU, against the plain step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

import nullgpu
import piper
from piper import chain, recipe, stream, where
from support import exact, jax_models, mixed_precision, models
from support.plain import adam, assert_equal, sgd
from support.visits import disturb

STRATEGIES = {
    "microbatches": recipe(microbatches=4),
    "two streams, recomputed": chain(
        recipe(microbatches=4, recompute="matmuls"), stream(where(PASS="BW"), "weights")
    ),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_equals_the_plain_run(one_worker, framework, strategy):
    case = exact.case(framework)
    plan = piper.compile(case.graph, STRATEGIES[strategy])
    case.assert_trains_like_plain(disturb(one_worker[framework].launch(plan)))


def test_xla_reads_its_own_microbatch_when_the_host_is_far_ahead(one_worker, machine):
    """Tokens and targets have one size, so torch would load the one over the other."""
    width = 4096 if machine.is_real else 32  # a layer then takes more than 10 ms

    def loss(model, batch):
        x = model["table"][batch["tokens"]]
        for matrix in model["layers"]:
            with piper.annotate("LAYER"):
                x = jnp.tanh(jnp.matmul(x, matrix, precision="highest"))
        return jnp.mean((x - model["table"][batch["targets"]]) ** 2)

    random = np.random.default_rng(0)
    table, *layers = random.normal(size=(3, width, width)).astype(np.float32) / width**0.5
    tokens, targets = random.integers(width, size=(2, 16 * width))
    model, batch = {"table": table, "layers": layers}, {"tokens": tokens, "targets": targets}
    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.1))
    pool = one_worker["jax"]
    whole = jax_models.by_name(jax.device_put(pool.launch(piper.compile(graph)).gradients(batch)))
    run = pool.launch(piper.compile(graph, recipe(microbatches=4)))
    for _ in range(3):  # the first time, the host waits for the compiler
        gradients = jax_models.by_name(jax.device_put(run.gradients(batch)))
        assert_equal(gradients, whole, 1e-4, "gradients")


def test_a_budget_of_sms(one_worker):
    case = exact.case("torch")
    strategy = chain(STRATEGIES["microbatches"], stream(where(), "compute", sms=16))
    case.assert_trains_like_plain(one_worker["torch"].launch(piper.compile(case.graph, strategy)))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")  # of the plain step
@pytest.mark.parametrize("middle", mixed_precision.MIDDLES)
def test_bfloat16_is_cast_as_at_capture(one_worker, machine, middle):
    loss, model, x = mixed_precision.loss_with(middle), mixed_precision.Mixer(), torch.randn(8, 8)
    graph = piper.capture(loss, model, x, optimizer=sgd(model), compute_dtype="bfloat16")
    gradients = one_worker["torch"].launch(piper.compile(graph)).gradients(x)
    wanted = mixed_precision.plain_gradients(loss, model, x)
    assert_equal(gradients, wanted, 5e-2, "gradients")


def test_bfloat16_on_a_model_from_meta(one_worker):
    with torch.device("meta"):
        loss, model, _, _ = models.built_in()
    batch = models.text_batch()
    graph = piper.capture(loss, model, batch, optimizer=adam(model), compute_dtype="bfloat16")
    run = one_worker["torch"].launch(piper.compile(graph))
    losses = [run.step(batch).loss for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]


def test_a_model_that_was_captured_on_the_gpu(one_worker, machine):
    loss, model, make_batch, tags = models.gpt2()
    model, batch = model.to(machine.device), make_batch()
    graph = piper.capture(loss, model, batch, optimizer=adam(model), tags=tags)
    report = one_worker["torch"].check(piper.compile(graph, recipe(microbatches=2)), batch)
    assert report.ok, report


@pytest.mark.skipif(nullgpu.is_active(), reason="the null GPU has no values for CUDA's LSTM cell")
def test_a_recurrent_model(one_worker):
    model, batch = nn.LSTM(4, 4, batch_first=True), torch.randn(8, 3, 4)
    graph = piper.capture(lambda m, x: m(x)[0].square().mean(), model, batch, optimizer=adam(model))
    report = one_worker["torch"].check(piper.compile(graph), batch)
    assert report.ok, report


def test_check_turns_tf32_off_for_convolutions(machine):
    model, batch = nn.Conv2d(64, 64, 3), torch.randn(8, 64, 16, 16)
    graph = piper.capture(lambda m, x: m(x).square().mean(), model, batch, optimizer=sgd(model))
    report = piper.check(piper.compile(graph), batch, device=machine.device)
    assert report.ok and report.tolerance == 1e-5, report


def test_check_turns_tf32_off_for_xla(machine):
    model = [{"w": jax_models.normal(i, 256, 256) / 8, "b": jnp.zeros(256)} for i in range(2)]
    batch = {"x": jax_models.normal(2, 256, 256), "y": jax_models.normal(3, 256, 256)}
    graph = piper.capture(jax_models.looped, model, batch, optimizer=optax.sgd(0.1))
    report = piper.check(piper.compile(graph), batch, device=machine.jax_device)
    assert report.ok and report.tolerance == 1e-5, report
