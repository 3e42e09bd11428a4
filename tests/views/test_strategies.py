"""Plans with rules, offloads and islands show in every view, and their timelines can be stored."""

import functools
from graphlib import TopologicalSorter

import pytest

import piper
from piper import chain, recipe, replicate, split, strategies, where
from piper.costs import Cluster, Roofline
from piper.viz import chart, dag, to_pandas, to_perfetto
from piper.viz.graphviz import folding
from support import rules, sequences
from support.mixture import mixture
from support.perfetto import read
from support.rules import implemented

COSTS = Roofline(Cluster.h100())


def send_in_halves(x, comm):
    return comm.send(x / 2) + comm.send(x / 2)


def stages(pp=2, **options):
    return recipe(pp=pp, microbatches=4, over="LAYER", **options)


STRATEGIES = {
    "a transfer's rule": chain(stages(), piper.implement(where(KIND="transfer"), send_in_halves)),
    "PowerSGD": chain(stages(dp=2), strategies.powersgd()),
    "a rule's rule": chain(
        stages(dp=2),
        implemented("all_reduce", rules.in_halves("all_reduce")),
        implemented("all_reduce", rules.round_a_ring),
    ),
    "a rule within a pass": chain(
        stages(tp=2), implemented("all_reduce", rules.in_halves("all_reduce"), of_weights=False)
    ),
    "ZeRO++": chain(
        stages(dp=2, zero=3), strategies.quantised_gathers(), strategies.quantised_gradients()
    ),
    "DiLoCo": chain(stages(dp=2), replicate(where(), islands=2), strategies.diloco(5)),
    "PipeOffload": chain(stages(), strategies.pipe_offload()),
    "BPipe": chain(stages(pp=4), strategies.bpipe()),
    "the optimizer on the host": chain(stages(), strategies.optimizer_on_host()),
}


@functools.cache
def plan_of(name):
    return piper.compile(mixture(4), STRATEGIES[name])


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_stored_timeline_shows_every_node(name, tmp_path):
    timeline = piper.simulate(plan_of(name), COSTS)
    loaded = piper.Timeline.load(timeline.save(tmp_path / "step.json"))
    assert loaded.events == timeline.events
    nodes = {node.id for node in plan_of(name).graph.nodes}
    trace = read(to_perfetto(piper.compare(timeline, loaded), tmp_path / "t.pftrace").read_bytes())
    assert {each.arguments["node"] for each in trace.of("node")} == nodes
    assert set(to_pandas(loaded)["node"]) == nodes
    kinds = {event.tags["KIND"] for event in loaded.events}
    assert all(kind in chart(loaded)._repr_html_() for kind in kinds & {"rule", "offload"})


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_folded_picture_has_no_cycle(name):
    graph = plan_of(name).graph
    order = TopologicalSorter()
    for edge in folding.arrows(graph, folding.boxes(graph.nodes, folding.automatic(graph.nodes))):
        order.add(*edge)
    assert list(order.static_order())


def test_a_picture_names_rules_and_their_periods():
    assert '"outer_step\\n9 times\\nevery 5 steps"' in str(dag(plan_of("DiLoCo").graph))
    assert "all-reduces\\nby halves" in str(dag(plan_of("a rule within a pass").graph))


def test_a_rules_name_is_the_same_at_both_ends_of_a_transfer():
    events = piper.simulate(plan_of("a transfer's rule"), COSTS).events
    names = {event.name.split()[0] for event in events if event.tags["KIND"] == "rule"}
    assert names == {"send_in_halves"}


PIECES = {
    "runs of tokens": (stages(sequence_splits=2), {}, {"F 3.0", "F 3.1", "send B 3.1"}),
    "halves of the layers": (
        chain(stages(tp=2), split(2, "HALF", where("LAYER"))),
        {},
        {"F 3", "F 3.0", "B 3.1", "send F 3.1"},
    ),
    "microbatches that meet": (
        stages(dp=2, zero=3, schedule="gpipe"),
        {"across_rows": "batch"},
        {"F 0", "F 3", "send B 3"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIECES)
def test_every_view_tells_pieces_apart(name, tmp_path):
    strategy, options, names = PIECES[name]
    graph = sequences.built_in("torch", **options).graph
    plan = piper.compile(graph, strategy)
    timeline = piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
    loaded = piper.Timeline.load(timeline.save(tmp_path / "step.json"))
    assert loaded.events == timeline.events
    trace = read(to_perfetto(loaded, tmp_path / "t.pftrace").read_bytes())
    shown = {each.name.replace(" ", "") for each in trace.of("pass") + trace.of("node")}
    assert {each.replace(" ", "") for each in names} <= shown
    assert all(f'label="{each}\\n' in str(dag(plan.graph, overview=False)) for each in names)
    text = chart(loaded, width=4000).save(tmp_path / "chart.txt").read_text()
    assert max(each for each in names if each.startswith("F")).replace(" ", "") in text
    nodes, order = plan.graph.nodes, TopologicalSorter()
    for edge in folding.arrows(plan.graph, folding.boxes(nodes, folding.automatic(nodes))):
        order.add(*edge)
    assert list(order.static_order())
