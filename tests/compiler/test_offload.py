"""`offload`: its nodes, the papers' peaks, its prices, its errors, and what the verifier catches."""

import math
from dataclasses import replace

import pytest

import piper
from piper import chain, costs, offload, order, recipe, stream, where
from piper.errors import CycleError, PiperError, PlanError, StrategyError
from piper.ir.instructions import Copy, ReceiveSaved, Record, SendSaved, Wait
from piper.plan import programs_of
from piper.strategies import bpipe, optimizer_on_host, pipe_offload
from piper.verifier import verify

SAVED, WEIGHT = 2**20, 2**12
FREE = costs.Fixed(1, 1, 1)
MOVES = where(KIND=["offload", "reload"])


def layers(count):
    return piper.synthetic(count, saved_bytes=SAVED, weight_bytes=WEIGHT)


def pipeline(stages, *more, microbatches=None, prices=FREE, **options):
    base = recipe(pp=stages, microbatches=microbatches or 3 * stages, over="LAYER", **options)
    graph = layers(stages * options.get("chunks", 1))
    return piper.compile(graph, chain(base, *more), prices)


def held(timeline):
    """The most microbatches of one layer that each device holds."""
    return [int(each.categories["activations"].max()) // SAVED for each in timeline.memory.values()]


def test_an_offload_and_a_reload_lie_between_the_passes():
    plan = pipeline(2, offload(where(PP=0, MB=1)))
    out, back = plan.graph.select(MOVES)
    assert (out.name, out.stream, out.nbytes, out.devices) == (
        "offload F 1",
        "offload",
        SAVED,
        (0,),
    )
    assert (back.name, back.stream, back.tags["PP"]) == ("reload B 1", "reload", 0)
    chained = [("F.r0.m1", out.id), (out.id, back.id), (back.id, "B.r0.m1")]
    assert set(chained) <= {edge[:2] for edge in plan.graph.edges}


@pytest.mark.parametrize("stages", [4, 8])
@pytest.mark.parametrize(("prefetch", "peak"), [(0, 1), (1, 3)])
def test_pipe_offload_has_a_peak_that_does_not_grow_with_the_stages(stages, prefetch, peak):
    plain = piper.simulate(pipeline(stages), FREE)
    timeline = piper.simulate(pipeline(stages, pipe_offload(1, prefetch)), FREE)
    assert held(plain)[0] == stages and max(held(timeline)) == peak
    assert timeline.step_time == plain.step_time
    assert timeline.memory[0].host.max() == stages * SAVED and timeline.memory[0].host[-1] == 0


@pytest.mark.slow
def test_offloading_the_earlier_half_saves_more_than_half():
    options = {"schedule": "interleaved", "chunks": 4, "microbatches": 16}
    plain, half = (
        held(piper.simulate(pipeline(8, *more, **options), FREE))[0]
        for more in ([], [pipe_offload(0.5)])
    )
    assert half < plain / 2


@pytest.mark.parametrize("k", [0.5, 2, 4])
def test_one_link_for_both_ways_bounds_the_period(k):
    """k = 2A / (wT), and the period is at least max(1, k) T."""
    prices = costs.Fixed(1, 1, 1, host_bandwidth=2 * SAVED / (k * 3))
    more = offload(where(PP=0)), stream(MOVES, "link")
    short, long = (
        piper.simulate(pipeline(8, *more, microbatches=count, prices=prices), prices).step_time
        for count in (16, 32)
    )
    period = (long - short) / 16
    assert period >= max(1, k) * 3 and (k > 1 or period == 3)


@pytest.mark.parametrize(
    "stages", [2, 4, 5, 8, *(pytest.param(count, marks=pytest.mark.slow) for count in (6, 7, 16))]
)
@pytest.mark.parametrize("more", [0, 1, 5])
def test_bpipe_reaches_the_papers_peak_in_the_time_of_1f1b(stages, more):
    count = stages + more
    timeline = piper.simulate(pipeline(stages, bpipe(), microbatches=count), FREE)
    assert max(held(timeline)) == math.ceil((stages + 2) / 2)
    assert timeline.step_time == 3 * (count + stages - 1)
    assert not any(memory.host.any() for memory in timeline.memory.values())


@pytest.mark.parametrize(("replicas", "zero"), [(1, 0), (4, 0), (4, 1), (4, 2), (4, 3)])
def test_the_optimizer_on_the_host_leaves_the_weights_and_a_few_buckets(replicas, zero):
    count, shards = 64, replicas if zero else 1
    strategy = chain(recipe(dp=replicas, zero=zero), optimizer_on_host())
    plan = piper.compile(piper.synthetic(count, weight_bytes=WEIGHT), strategy)
    memory = piper.simulate(plan, FREE).memory[0]
    weights = count / shards if zero == 3 else count
    assert weights * WEIGHT <= memory.peak <= (weights + 7) * WEIGHT
    assert memory.categories["gradients"].max() <= 4 * WEIGHT
    assert memory.host.max() == 2 * count * WEIGHT / shards
    for kind in ("offload", "reload"):
        traffic = sum(node.nbytes for node in plan.graph.select(where(KIND=kind)))
        assert traffic == count * WEIGHT / shards


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_offloaded_weights_are_on_the_device_only_around_their_uses(prefetch):
    graph = layers(16).split(2).offload(where(), "weights", prefetch=prefetch)
    weights = piper.simulate(piper.compile(graph), FREE).memory[0].categories["weights"]
    assert (weights[0], weights.max(), weights[-1]) == (0, (1 + prefetch) * WEIGHT, 0)
    assert repr(graph.types("weights")["layer0"]) == "<uint8[4096] on the host of device 0>"


def test_the_nodes_can_be_ordered():
    reload, early = where(KIND="reload"), where(PP=0, MB=1, PASS="F")
    plan = pipeline(4, offload(where(PP=0, MB=0)), order(reload, early))
    starts = {event.node: event.start for event in piper.simulate(plan, FREE).events}
    assert starts["reload.saved.r0.m0"] <= starts["F.r0.m1"]
    with pytest.raises(CycleError, match="reload"):
        pipeline(4, offload(where(PP=0, MB=0)), order(where(PP=0, MB=0, PASS="B"), reload))


def test_a_cluster_prices_the_link_and_the_update_of_the_host():
    plan = pipeline(2, offload(where(PP=0)), optimizer_on_host())

    def seconds(kind, **changes):
        prices = costs.Roofline(costs.Cluster.h100(**changes), kernel_overhead=0, dispatch=0)
        events = piper.simulate(plan, prices).events
        return max(event.duration for event in events if event.tags["KIND"] == kind)

    assert seconds("offload") == pytest.approx(SAVED / 63e9 / 0.9, rel=0.01)
    assert seconds("reload", host_link=costs.Connection(1e9, 0)) >= SAVED / 1e9
    assert seconds("update", host_memory_bandwidth=61.44e9) == pytest.approx(10 * seconds("update"))


def test_a_timeline_keeps_and_shows_the_hosts_memory(tmp_path):
    prices = costs.Fixed(1, 1, 1, latency=0.1, host_bandwidth=4 * SAVED)
    plan = pipeline(4, bpipe(), offload(where(PP=1)), prices=prices)
    timeline = piper.simulate(plan, prices)
    loaded = piper.Timeline.load(timeline.save(tmp_path / "timeline.json"))
    assert loaded.events == timeline.events and loaded.idle == timeline.idle
    assert repr(loaded.memory[1]).endswith("up to 3 MiB on the host>")
    assert b"host memory" in piper.viz.to_perfetto(loaded, tmp_path / "t.pftrace").read_bytes()
    assert "reload" in piper.viz.chart(loaded)._repr_html_()
    replayed = piper.simulate(plan, costs.Replay(timeline))
    assert replayed.step_time == pytest.approx(timeline.step_time)


def without(plan, node):
    def keeps(each):
        name = each.event if isinstance(each, Record | Wait) else getattr(each, "node", None)
        return name != node

    programs = programs_of(plan)
    return [replace(p, instructions=tuple(filter(keeps, p.instructions))) for p in programs]


@pytest.mark.parametrize(
    ("directive", "zero", "complaint"),
    [
        (offload(where(PP=0)), 0, "no reload brings it back|reads another value"),
        (offload(where(PP=0), to=[2, 3]), 0, "no reload brings it back|reads another value"),
        (optimizer_on_host(), 0, "no reload fills it|no offload takes the gradients"),
        (offload(where(), "weights"), 3, "no reload fills it|no offload takes the gradients"),
    ],
    ids=["host", "devices", "optimizer", "weights"],
)
def test_the_verifier_misses_every_lost_offload_and_reload(directive, zero, complaint):
    plan = pipeline(2, directive, dp=2, zero=zero, microbatches=2)
    nodes = plan.graph.select(MOVES)
    assert {node.kind for node in nodes} == {"offload", "reload"}
    for node in nodes:
        with pytest.raises(PlanError, match=complaint):
            verify(without(plan, node.id))


@pytest.mark.parametrize("to", ["host", [1]])
def test_the_verifier_misses_the_wait_for_an_offload_or_a_reload(to):
    first, second = programs_of(pipeline(2, offload(where(PP=0, MB=1), to=to)))
    moves = [e.node for e in first.instructions if isinstance(e, Copy | SendSaved | ReceiveSaved)]
    assert len(moves) == 2
    for node in moves:
        kept = (e for e in first.instructions if not (isinstance(e, Wait) and e.event == node))
        with pytest.raises(PlanError, match="races for saved"):
            verify([replace(first, instructions=tuple(kept)), second])


@pytest.mark.parametrize(
    ("directive", "message"),
    [
        (offload(where(), "gradients"), "what is 'activations', 'optimizer' or 'weights'"),
        (offload(where(), to="disk"), "to is 'host' or a list of devices"),
        (offload(where(), to=None), "to=None is no list of devices"),
        (offload(where(), prefetch=-1), "prefetch must be a whole number of at least 0"),
        (offload(where(), "weights", to=[1]), "Only activations can wait on other devices"),
        (offload(where(), to=[1]), r"(?s)offload\(.*test_offload.py.*there already"),
        (offload(where(PP=0), to=[5]), r"(?s)No work is placed on to=\[5\].*one of \[1\]"),
        (offload(where(PASS="F")), "Leave PASS out"),
        (offload(where(LAYER=9)), "matches nothing"),
        (pipe_offload(0), "share is above 0"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(directive, message):
    with pytest.raises(PiperError, match=message):
        pipeline(2, directive)


def test_the_strategies_refuse_other_pipelines_than_theirs():
    for strategy in (bpipe(), pipe_offload()):
        with pytest.raises(StrategyError, match="needs a pipeline"):
            strategy(layers(4))
    with pytest.raises(StrategyError, match="each stage on devices of its own"):
        pipeline(2, bpipe(), schedule="interleaved", chunks=2)


def test_a_strategy_file_cannot_say_it(tmp_path):
    with pytest.raises(StrategyError, match="no way to say offload"):
        piper.save_strategy(offload(where()), tmp_path / "strategy.json")
    with pytest.raises(StrategyError, match="beside ordering"):
        piper.save_strategy(optimizer_on_host(), tmp_path / "strategy.json", layers(2))


def test_a_plan_that_does_not_fit_is_told_of_offload_and_then_fits():
    graph = recipe(pp=4, microbatches=8, over="LAYER")(layers(4))
    with pytest.raises(StrategyError, match=r"The largest category is activations.*offload"):
        piper.compile(graph, memory_limit=3.5 * SAVED)
    assert piper.compile(graph, pipe_offload(1), memory_limit=3.5 * SAVED)


def test_a_schedule_can_be_found_for_a_graph_that_offloads():
    plan = pipeline(4, pipe_offload(), schedule=chain())
    found = piper.compile(plan.graph, piper.schedules.auto(FREE), FREE)
    assert piper.simulate(found, FREE).step_time <= piper.simulate(plan, FREE).step_time
