"""Kernels of cuDNN and of Triton, in both frameworks. Without a real GPU, others take their place."""

import jax
import optax
import pytest
import torch

import nullgpu
import piper
from piper.frontends.util import torch_settings
from piper.runtime.worker.kernels import KernelCache
from support import fused_jax, jax_models, models
from support.plain import adam, assert_equal


def llama(padded):
    """With heads of 64, which is a size that every backend of attention takes."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1))
    ids = models.tokens(rows=4, length=64)
    batch = {"input_ids": ids, "labels": ids}
    if padded:
        mask = torch.arange(64) < torch.tensor([[64], [40], [17], [64]])
        batch |= {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    options = {"tags": {"LAYER": "model.layers.*"}, "compute_dtype": "bfloat16"}
    graph = piper.capture(models.hub_loss, model, batch, optimizer=adam(model), **options)
    return piper.compile(graph, piper.recipe(microbatches=2)), batch


@pytest.fixture
def cudnn_only(one_worker, machine):
    """A pool whose worker has no other backend of attention."""
    pool = one_worker["torch"]

    def use(worker, backends):
        torch_settings.apply(backends)
        worker.kernels = KernelCache(
            worker.device.where
        )  # each has the backend that it was traced with

    usual = {name: pool.workers.options.settings[name] for name in torch_settings.ATTENTION}
    del usual[torch_settings.PRIORITY]
    pool.workers.visit(use, {name: "cudnn" in name for name in usual} if machine.is_real else usual)
    yield pool
    pool.workers.visit(use, usual)


@pytest.mark.parametrize("padded", [False, True], ids=["causal", "padded"])
def test_cudnn_attention(cudnn_only, machine, padded):
    plan, batch = llama(padded)
    report = cudnn_only.check(plan, batch)
    assert report.ok, report
    timeline = cudnn_only.launch(plan).step(batch, profile="kernels").timeline
    if machine.is_real:
        assert any("cudnn" in kernel.name for kernel in timeline.kernels)


@pytest.mark.parametrize("padded", [False, True], ids=["causal", "padded"])
def test_the_attention_that_torch_chooses(one_worker, padded):
    report = one_worker["torch"].check(*llama(padded))
    assert report.ok, report


@pytest.mark.parametrize("kernels", fused_jax.LOSSES)
def test_jax(one_worker, machine, kernels):
    fused, plain = fused_jax.LOSSES[kernels]
    model, batch = fused_jax.model_and_batch()
    loss = fused if machine.is_real else plain
    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.1))
    run = one_worker["jax"].launch(piper.compile(graph, piper.recipe(microbatches=2)))
    got, wanted = run.gradients(batch), jax.grad(plain)(model, batch)
    assert_equal(jax_models.by_name(got), jax_models.by_name(wanted), 5e-2, "gradients")


def test_inductor_and_triton(machine):
    plan, batch = llama(padded=True)
    if not nullgpu.is_active():
        report = piper.check(plan, batch, device=machine.device, compile_kernels=True)
        assert report.ok, report
        return
    from nullgpu import figures

    # Triton's kernels are compiled and launched here, but give no values.
    with piper.launch(plan, compile_kernels=True) as run, figures.of_workers(run) as step:
        run.step(batch)
    assert any(call.name.startswith("triton_") for call in step[0].of_kind("kernel"))
