"""A JAX expert is traced again after the loss has returned, and must then compute the same."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import piper
from piper.errors import CaptureError

BATCH = {"x": np.ones((8, 4), np.float32), "chosen": np.arange(8).reshape(8, 1) % 2}


def capture(loss):
    model = {"first": jnp.ones((2, 4, 4)), "second": jnp.ones((2, 4, 4))}
    return piper.capture(loss, model, BATCH, optimizer=optax.sgd(0.1))


def test_an_expert_that_reads_a_loop_variable_is_refused():
    def loss(model, batch):
        x = batch["x"]
        for name, factor in (("first", 1.0), ("second", 3.0)):

            def expert(w, rows):
                return rows @ w * factor  # noqa: B023

            x = piper.experts(expert, model[name], x, batch["chosen"], x[:, :1])
        return x.mean()

    with pytest.raises(CaptureError, match=r"test_jax_expert_traces.py:\d+ .* has changed since"):
        capture(loss)


def test_every_trace_of_an_expert_has_the_mode_and_the_precision_of_its_call():
    seen = []

    def expert(w, rows):
        seen.append((piper.training(), jax.config.jax_default_matmul_precision))
        return rows @ w

    def loss(model, batch):
        x = batch["x"]
        with jax.default_matmul_precision("highest"):
            return piper.experts(expert, model["first"], x, batch["chosen"], x[:, :1]).mean()

    piper.compile(capture(loss))
    assert len(seen) > 1
    assert set(seen) == {(True, "highest")}
