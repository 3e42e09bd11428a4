import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import piper
from piper import chain, order, recipe, where
from support.custom_ops import obey
from support.models import Stack, capture_stack, pairs
from support.plain import sgd
from support.strategies import STRATEGIES


def sleepy(m, b):
    """Each layer's forward pass takes at least `b["sleep"]` seconds."""
    x = b["x"]
    for layer in m.layers:
        with piper.annotate("LAYER"):
            x = obey(layer(x), b["sleep"])
    return x.square().mean()


BATCH = pairs() | {"sleep": torch.tensor(0.02)}


@pytest.fixture(scope="module")
def graph():
    return capture_stack(sleepy, Stack(), BATCH)


def test_an_actual_timeline_has_the_nodes_of_the_predicted_one_in_their_order(pool, graph):
    plan = piper.compile(graph, STRATEGIES["split backward"])
    run = pool.launch(plan)
    assert run.step(BATCH).timeline is None
    actual = run.step(BATCH, profile=True).timeline
    predicted = piper.simulate(plan, piper.costs.Fixed(1, 1, 1))

    def rows(timeline):
        return sorted((e.device, e.stream, e.node, e.name) for e in timeline.events)

    assert rows(actual) == rows(predicted)
    events = {(event.node, event.device): event for event in actual.events}
    for source, target, _ in plan.graph.edges:
        for device in set(plan.graph[source].devices) & set(plan.graph[target].devices):
            assert events[source, device].end <= events[target, device].start
    assert all(e.duration >= 0.02 for e in actual.events if e.name[0] == "F" and "LAYER" in e.tags)


def test_an_order_between_devices_holds_on_real_workers(pool, graph):
    placed = recipe(pp=2, microbatches=4, over="LAYER", schedule=chain())
    plan = piper.compile(graph, chain(placed, order(where(PP=1, MB=0), where(PP=0, MB=1))))
    events = pool.launch(plan).step(BATCH, profile=True).timeline.events
    computes = [event for event in events if event.tags["KIND"] == "compute"]
    finished = max(e.end for e in computes if (e.device, e.tags["MB"]) == (1, 0))
    assert finished <= min(e.start for e in computes if (e.device, e.tags["MB"]) == (0, 1))


def test_one_calibration_prices_other_plans_of_the_same_model(pool, graph):
    costs = pool.launch(piper.compile(graph, STRATEGIES["DP2"])).calibrate(steps=1)
    for strategy in (STRATEGIES["split backward"], recipe(pp=4, microbatches=8, over="LAYER")):
        events = piper.simulate(piper.compile(graph, strategy, costs), costs).events
        assert all(event.duration > 0 for event in events if event.tags["KIND"] != "transfer")
    events = piper.simulate(piper.compile(graph, STRATEGIES["PP4"]), costs).events
    assert all(e.duration >= 0.02 for e in events if e.name[0] == "F" and "LAYER" in e.tags)
    with pytest.raises(piper.PiperError, match="another model"):
        piper.simulate(piper.compile(piper.synthetic(4)), costs)


def test_costs_from_one_device_refuse_to_guess_a_link(pool, graph):
    costs = pool.launch(piper.compile(graph, STRATEGIES["one device"])).calibrate(steps=1)
    costs = replace(costs, _links={})  # the pool has more
    with pytest.raises(piper.PiperError, match="know nothing of links"):
        piper.simulate(piper.compile(graph, STRATEGIES["DP2"]), costs)


def test_costs_save_and_load_with_their_hardware(pool, graph, tmp_path):
    plan = piper.compile(graph, STRATEGIES["DP2"])
    costs = pool.launch(plan).calibrate(steps=1)
    loaded = piper.costs.Measured.load(path := costs.save(tmp_path / "costs.json"))
    assert loaded == costs and loaded.hardware["backend"] == "gloo"
    crowded = piper.simulate(piper.compile(graph, recipe(dp=8)), loaded)
    alone = piper.simulate(piper.compile(graph, recipe(microbatches=8)), loaded)
    if loaded.hardware["cores"] < 8:  # the work is the same, and so are the cores
        assert crowded.step_time > alone.step_time / loaded.hardware["cores"] * 0.9
    text = path.read_text()
    for damaged, message in [
        (text[:50], "cannot be read"),
        (text.replace('"version": 2', '"version": 3'), "format version 3"),
        (text.replace('"dispatch": ', '"dispatch": -'), "damaged.*dispatch is -"),
        (text.replace('"latency"', '"delay"'), "damaged"),
    ]:
        path.write_text(damaged)
        with pytest.raises(piper.PiperError, match=message):
            piper.costs.Measured.load(path)


def test_sharded_weights_cost_more_only_where_they_change_frameworks(pool, twin, tmp_path):
    plain, sharded = (twin.plan(recipe(dp=2, zero=zero)) for zero in (0, 3))
    costs = pool.launch(plain).calibrate(steps=1)
    assert piper.costs.Measured.load(costs.save(tmp_path / "costs.json")) == costs

    def computing(plan, costs):
        events = piper.simulate(plan, costs).events_on(0)
        return sum(event.duration for event in events if event.tags["KIND"] == "compute")

    steady = replace(costs, _jitter=0.0, _unevenness=0.0)
    more = computing(sharded, steady) / computing(plain, steady)
    assert more > 1.001 if twin.name == "jax" else more == pytest.approx(1)
    jittery = replace(steady, _jitter=0.2)  # which only replicas that meet at every layer feel
    assert computing(plain, jittery) == computing(plain, steady)
    assert computing(sharded, jittery) > computing(sharded, steady)
    uneven, stages = replace(steady, _unevenness=0.2), twin.plan(recipe(pp=2, over="LAYER"))
    assert computing(stages, uneven) > computing(stages, steady) == computing(stages, jittery)


def test_operators_lie_within_their_nodes_and_waiting_is_not_moving(pool, graph):
    run = pool.launch(piper.compile(graph, STRATEGIES["PP2"]))
    assert not run.step(BATCH, profile=True).timeline.kernels
    timeline = run.step(BATCH, profile="kernels").timeline
    events = {(event.node, event.device): event for event in timeline.events}
    products = [kernel for kernel in timeline.kernels if kernel.name == "aten::addmm"]
    assert len(products) == 16 and not timeline.counters
    for kernel in products:
        event = events[kernel.node, kernel.device]
        assert (
            event.name[0] == "F"
            and event.start - 5e-3 < kernel.start < kernel.end < event.end + 5e-3
        )
    first = next(event for event in timeline.events if event.name == "recv F 0")
    assert first.waited > 0.02 and first.start >= 0.04
    with pytest.raises(piper.PiperError, match="profile is"):
        run.step(BATCH, profile="all")


def test_later_recordings_have_the_memory_of_their_own_shape_and_state(pool):
    model, batch = Stack(), pairs()
    graph = capture_stack(model=model, optimizer=sgd(model), skip_nonfinite=True)
    run = pool.launch(piper.compile(graph, recipe()))

    def held(batch, category):
        return run.step(batch, profile=True).timeline.memory[0].categories[category].max()

    spoiled = batch | {"x": batch["x"] * torch.nan}
    assert [held(spoiled, "optimizer") for _ in range(3)] == [0, 0, 0]
    states = [held(batch, "optimizer") for _ in range(4)]
    assert 0 < states[1] == states[2] == states[3]
    half = {name: each[: len(each) // 2] for name, each in batch.items()}
    assert held(half, "activations") < held(batch, "activations")


def test_links_between_hosts_are_timed_and_priced_apart(pool, graph, tmp_path):
    """The workers claim to be on two hosts. The network is then made a thousand times as slow."""
    run = pool.launch(piper.compile(graph, STRATEGIES["PP2xDP2"]))
    pool.workers.visit(lambda w: setattr(w, "host", lambda: f"host {w.device.index // 2}"))
    try:
        costs = run.calibrate(steps=1)
    finally:
        pool.workers.visit(lambda worker: delattr(worker, "host"))
    assert costs._hosts == ((0, 1), (2, 3)) and costs._network.keys() == costs._links.keys()
    assert 1 <= costs._rails <= 2
    assert piper.costs.Measured.load(costs.save(tmp_path / "costs.json")) == costs
    slow = {kind: line._replace(latency=1e3 * line.latency) for kind, line in costs._links.items()}

    def over_the_network(strategy):
        timeline = piper.simulate(piper.compile(graph, strategy), replace(costs, _network=slow))
        reductions = [e for e in timeline.events if e.tags["KIND"] == "all_reduce"]
        return {e.duration > slow["all_reduce"].latency / 2 for e in reductions}

    def replicas_on(*devices):
        return piper.chain(piper.place(piper.where(), devices), piper.replicate(piper.where()))

    assert over_the_network(replicas_on(2, 3)) == over_the_network(replicas_on(6, 7)) == {False}
    assert over_the_network(replicas_on(1, 2)) == over_the_network(replicas_on(5, 6)) == {True}


def test_costs_of_one_host_of_gpus_warn_of_a_plan_that_needs_several(pool, graph):
    costs = pool.launch(piper.compile(graph, STRATEGIES["DP2"])).calibrate(steps=1)
    costs = replace(costs, hardware={**costs.hardware, "gpus": 2})
    with pytest.warns(UserWarning, match="one host with 2 GPUs.*priced as if they lay within one"):
        piper.simulate(piper.compile(graph, STRATEGIES["PP2xDP2"]), costs)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_calibration_warns_of_other_programs_on_its_cores(pool, graph):
    run = pool.launch(piper.compile(graph, STRATEGIES["DP2"]))
    core, cores = min(os.sched_getaffinity(0)), os.sched_getaffinity(0)
    pool.workers.visit(lambda worker: os.sched_setaffinity(0, {core}))
    spinning = (
        f"import os; os.sched_setaffinity(0, {{{core}}}); print(flush=True)\nwhile True: pass"
    )
    with subprocess.Popen([sys.executable, "-c", spinning], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            with pytest.warns(UserWarning, match=r"was busy.*used \d.\d of 1 core") as warned:
                run.calibrate(steps=6)
        finally:
            other.kill()
            pool.workers.visit(lambda worker: os.sched_setaffinity(0, cores))
    assert warned[0].filename == __file__


def test_costs_of_format_version_1_open_whole(pool, graph, tmp_path):
    costs = pool.launch(piper.compile(graph, STRATEGIES["DP2"])).calibrate(steps=1)
    contents = json.loads(costs.save(path := tmp_path / "costs.json").read_text())
    del contents["network"], contents["hosts"]
    path.write_text(json.dumps(contents | {"version": 1}))
    assert piper.costs.Measured.load(path) == replace(costs, _hosts=())


def kernels_by_node(run, batch):
    """The names of each node's kernels in a profiled step, which all lie within their node."""
    run.step(batch)
    timeline = run.step(batch, profile="kernels").timeline
    events = {(event.node, event.device): event for event in timeline.events}
    names = {event: [] for event in timeline.events}
    for kernel in timeline.kernels:
        event = events[kernel.node, kernel.device]
        names[event].append(kernel.name)
        if event.tags["KIND"] in ("compute", "update"):
            assert event.start - 5e-3 < kernel.start <= kernel.end < event.end + 5e-3
    return names


@pytest.mark.slow
def test_xlas_kernels_lie_in_their_nodes_beside_torchs(pool):
    import jax.numpy as jnp
    import optax

    def encode(weights, batch):
        x = batch["x"]
        for w in weights:
            with piper.annotate("LAYER"):
                x = jnp.tanh(x @ w)
        return x

    head, batch = torch.nn.Linear(64, 1), {"x": torch.randn(256, 64)}
    parts = {
        "jax": piper.part(encode, [jnp.eye(64), jnp.eye(64) * 2], optimizer=optax.adam(0.1)),
        "torch": piper.part(lambda m, b, x: m(x).square().mean(), head, optimizer=sgd(head)),
    }
    plan = piper.compile(piper.compose(parts, batch), recipe(dp=2, microbatches=2))
    for _ in range(2):  # the second time, the programs come from caches
        names = kernels_by_node(pool.launch(plan), batch)
        matmuls = {
            (event.device, event.name, event.tags["LAYER"]): sum("dot" in name for name in own)
            for event, own in names.items()
            if event.tags["KIND"] == "compute" and "LAYER" in event.tags
        }
        assert len(matmuls) == 16
        for (_, name, layer), count in matmuls.items():
            assert count == (2 if name[0] == "B" and layer == 1 else 1)
        assert sum(own.count("aten::addmm") for own in names.values()) == 4
        updating = [name for e, own in names.items() if e.tags["KIND"] == "update" for name in own]
        assert any("fusion" in name for name in updating) and "aten::add_" in updating
