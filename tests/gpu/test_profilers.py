"""CUDA's events, CUPTI and NVML. The null GPU has only the first, and a CPU none."""

import pytest

import piper
from support import exact


@pytest.fixture(params=["torch", "jax"])
def profiled(request, one_worker):
    case = exact.case(request.param)
    run = one_worker[request.param].launch(piper.compile(case.graph, piper.recipe(microbatches=2)))
    for _ in range(3):  # XLA launches a kernel as a CUDA graph only once it has run
        run.step(case.batches[0])
    return request.param, run, case.batches[0]


def test_events_and_nvml(profiled, machine):
    _, run, batch = profiled
    predicted = piper.simulate(run.plan, run.calibrate(1))
    actual = run.step(batch, profile=True).timeline
    assert piper.compare(predicted, actual).by_kind["F"].actual > 0
    assert all(0 <= event.start <= event.end for event in actual.events)
    assert actual.memory[0].at_peak["weights"] > 0
    if machine.is_real:
        assert set(actual.counters[0]) >= {"utilisation (%)", "memory (bytes)"}


def test_cupti_finds_the_kernels_of_every_pass(profiled, machine, keepsakes):
    framework, run, batch = profiled
    timeline = run.step(batch, profile="kernels").timeline
    saved = timeline.save(keepsakes / f"kernels-{framework}.json.gz")
    assert len(piper.Timeline.load(saved).kernels) == len(timeline.kernels)
    on_cpu = (machine.jax_device if framework == "jax" else machine.device) == "cpu"
    if machine.is_real or on_cpu:
        passes = {event.node for event in timeline.events if event.tags["KIND"] == "compute"}
        assert passes <= {kernel.node for kernel in timeline.kernels}
