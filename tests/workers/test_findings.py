"""The findings of real recordings."""

import pytest
import torch

import piper
from support.custom_ops import obey
from support.models import Stack, capture_stack, pairs
from support.twins import text

pytestmark = pytest.mark.slow


def test_a_stage_that_sleeps_comes_first(pool):
    def loss(model, batch):
        x = batch["x"]
        for number, layer in enumerate(model.layers):
            with piper.annotate("LAYER"):
                x = obey(layer(x), batch["sleep"]) if number == 0 else layer(x)
        return x.square().mean()

    batch = pairs() | {"sleep": torch.tensor(0.25)}
    strategy = piper.recipe(pp=2, microbatches=4, over="LAYER")
    run = pool.launch(
        piper.compile(capture_stack(loss, Stack(), batch, across_rows="microbatch"), strategy)
    )
    run.step(batch)
    first = run.step(batch, profile=True).timeline.findings[0]
    assert first.cause == "uneven stages" and "s on device 0 (PP=0), and only" in first.summary


def test_recorded_kernels_divide_the_passes(pool, twin):
    batch = twin.batch(text())
    run = pool.launch(twin.plan(piper.recipe(dp=2)))
    run.step(batch)
    plain, detailed = (run.step(batch, profile=how).timeline for how in (True, "kernels"))
    assert "compute" in plain.findings.breakdown and "bound" not in plain.findings.overview
    assert "bound mostly by" in detailed.findings.overview
    assert "compute" not in detailed.findings.breakdown
    assert sum(detailed.findings.breakdown.values()) == pytest.approx(detailed.step_time)
    assert "host overhead" in piper.compare(plain, detailed).by_cause
