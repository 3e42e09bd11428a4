"""Settings of the user's process, which a worker would not have by itself."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import piper
from piper.frontends.util import torch_settings
from piper.graph import ir_of
from piper.testing import in_full_precision
from support import jax_models
from support.models import capture_stack, pairs, squared_error


@pytest.fixture
def restored():
    with torch_settings.temporarily(torch_settings.current()):
        yield


def seen_by(worker):
    return (
        torch.get_float32_matmul_precision(),
        torch.backends.cudnn.allow_tf32,
        torch.backends.cudnn.benchmark,
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
        jax.config.jax_debug_nans,
    )


def test_they_reach_the_workers_and_a_later_change_is_warned_of(restored):
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    torch.use_deterministic_algorithms(True)
    batch = jax_models.pairs()
    graph = piper.capture(jax_models.looped, jax_models.layers(), batch, optimizer=optax.sgd(0.1))
    with sdpa_kernel(SDPBackend.MATH), jax.debug_nans(True):
        run = piper.launch(piper.compile(graph), "cpu")
    with run:
        assert run._workers.visit(seen_by) == {0: ("high", False, True, True, False, True, True)}
        with pytest.warns(UserWarning, match="_sdp has changed since launch") as warned:
            run.step(batch)
    assert warned[0].filename == __file__


def test_the_newer_interface_for_tf32_is_carried_too(restored):
    defaults = torch_settings.current()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    chosen = torch_settings.current()
    torch_settings.apply(defaults)
    assert torch_settings.current() == defaults
    torch_settings.apply(chosen)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"


def test_a_setting_that_the_model_changes_as_it_runs_is_warned_of(restored):
    def loss(model, batch):
        torch.set_float32_matmul_precision("high")
        value = squared_error(model, batch)
        torch.set_float32_matmul_precision("highest")
        return value

    with pytest.warns(UserWarning, match="changes torch.*precision as it runs"):
        capture_stack(loss)


@pytest.mark.slow
def test_check_runs_without_tf32_and_leaves_the_settings_as_they_were(restored, monkeypatch):
    torch.set_float32_matmul_precision("high")
    before, seen = torch_settings.current(), {}
    monkeypatch.setattr(
        "piper.testing.check_run", lambda run, *_: seen.update(run._workers.visit(seen_by))
    )
    piper.check(piper.compile(capture_stack()), pairs(), device="cpu")
    assert seen[0][:2] == ("highest", False) and torch_settings.current() == before


def precisions(model, pieces):
    """Whether the products in the kernels ask for the highest precision."""
    kernels = (region.kernels.exported.kernels for region in model.divided(pieces).regions)
    text = "".join(each.function.exported.mlir_module() for own in kernels for each in own.values())
    return {"HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line}


def scanned_inside_a_region(model, x):
    return jnp.mean(jax.lax.scan(lambda h, _: (jnp.tanh(h @ model), None), x, length=2)[0])


def test_check_asks_xla_for_full_precision_in_every_product():
    model, x = jax_models.normal(0, 4, 4), jax_models.pairs()["x"]
    plan = piper.compile(piper.capture(scanned_inside_a_region, model, x, optimizer=optax.sgd(0.1)))
    assert precisions(ir_of(plan.graph).model, 1) == {False}
    assert precisions(in_full_precision(plan).graph._ir.model, 1) == {True}


def test_the_precision_of_jax_at_capture_holds_for_later_shapes():
    model, x = jax_models.normal(0, 4, 4), jax_models.pairs()["x"]
    with jax.default_matmul_precision("highest"):
        graph = piper.capture(scanned_inside_a_region, model, x, optimizer=optax.sgd(0.1))
    assert precisions(ir_of(graph).model, 4) == {True}
