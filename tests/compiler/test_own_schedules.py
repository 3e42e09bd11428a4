"""Schedules that a user writes with the public helpers, and the placements that they ask for."""

import itertools

import pytest

import piper
from piper import chain, recipe, schedules, where
from piper.schedules import (
    BIDIRECTIONAL,
    INTERLEAVED,
    LINEAR,
    ROUND_ROBIN,
    V_SHAPE,
    StagePlacement,
    order_devices,
    order_each_device,
    order_each_stage,
    pipelines,
    placement_of,
    schedule,
)

GRAPH = piper.synthetic(8)


def pipeline(ordering, pp=2, **options):
    return recipe(pp, microbatches=4, over="LAYER", schedule=ordering, **options)


def route(strategy, microbatch=0):
    graph = piper.compile(GRAPH, strategy).graph
    return [graph.devices(where(PP=s, MB=microbatch))[0] for s in graph.values("PP")]


def unordered(placement):
    return schedule(placement)(lambda graph: graph)()


@pytest.mark.parametrize("name", schedules.NAMES)
def test_a_schedule_within_a_chain_gets_its_placement(name):
    nested = chain(lambda graph: graph, chain(getattr(schedules, name)()))
    plans = [str(piper.compile(GRAPH, pipeline(ordering))) for ordering in (name, nested)]
    assert plans[0] == plans[1]


def test_a_name_alone_asks_for_nothing():
    @piper.directive
    def interleaved(graph):
        return graph

    assert placement_of(interleaved()) is ROUND_ROBIN
    assert route(pipeline(interleaved())) == [0, 1]
    assert route(pipeline(interleaved(), chunks=3)) == [0, 1] * 3
    [candidate] = piper.search(GRAPH, costs=piper.costs.Fixed(1, 1, 1), strategies=[interleaved()])
    assert "import" not in str(candidate)


def test_a_users_schedule_asks_for_a_built_in_placement():
    assert route(pipeline(unordered(LINEAR))) == [0, 1]
    assert route(pipeline(unordered(INTERLEAVED))) == [0, 1, 0, 1]
    assert route(pipeline(unordered(V_SHAPE))) == [0, 1, 1, 0]
    assert route(pipeline(unordered(BIDIRECTIONAL)), microbatch=1) == [0, 1]
    assert route(pipeline(unordered(BIDIRECTIONAL)), microbatch=2) == [1, 0]


def test_a_placement_of_ones_own_is_placed_and_ordered():
    loop = StagePlacement("a loop from the last device", lambda p, v: [2, 1, 0, 2], chunks=2)
    chunks_of = {}

    def steps(device, p, v, m):
        chunks_of[device] = v
        forward = [("F", chunk) for chunk in range(v)]
        return (forward + [("B", chunk) for chunk in reversed(range(v))]) * m

    @schedule(loop)
    def looped(graph):
        return order_each_device(graph, loop, steps)

    assert route(pipeline(looped(), pp=3)) == [2, 1, 0, 2] and chunks_of == {0: 1, 1: 1, 2: 2}
    timeline = piper.simulate(
        piper.compile(GRAPH, pipeline(looped(), 3)), piper.costs.Fixed(1, 1, 1)
    )
    assert timeline.step_time == 4 * 8 * 3  # one microbatch at a time
    with pytest.raises(piper.PiperError, match=r"needs a loop from.*are on \[0\], \[1\], \[2\]\."):
        pipeline(lambda graph: looped()(graph), pp=3)(GRAPH)


def test_a_bidirectional_placement_with_several_chunks_mirrors_the_ranks():
    both_ways = StagePlacement("two loops", chunks=2, bidirectional=True)
    assert route(pipeline(unordered(both_ways)), microbatch=3) == [1, 0, 1, 0]


def test_the_helpers_write_a_built_in_schedule_again():
    def steps(stage, p, m):
        return [("F", 0)] * m + [("B", 0)] * m

    def by_hand(graph):
        graph, [only] = pipelines(graph)
        assert only.route == ((0,), (1,)) and only.microbatches == 4
        return order_devices(graph, [([chunk], steps(0, 2, 4)) for chunk in only.stages])

    orderings = "gpipe", by_hand, lambda graph: order_each_stage(graph, steps)
    assert len({str(piper.compile(GRAPH, pipeline(ordering))) for ordering in orderings}) == 1


def with_steps(steps):
    return pipeline(lambda graph: order_each_stage(graph, lambda stage, p, m: steps))(GRAPH)


def with_ranks(ranks):
    return pipeline(unordered(StagePlacement("mine", lambda p, v: ranks)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_steps([("X", 0)]), r"\('X', 0\) is no step"),
        (lambda: with_steps([("F", 1)]), "a chunk, here from 0 to 0"),
        (lambda: with_steps([("F", -1)]), "is no step"),
        (lambda: with_steps(["F"]), "'F' is no step"),
        (lambda: with_steps([("F", 0), ("BW", 0)]), r"Put a \('BI', 0\) before each"),
        (lambda: with_steps(None), "steps are a list or a generator, not None"),
        (lambda: with_steps(itertools.repeat(("F", 0))), "more than 1,048,576 items"),
        (lambda: with_ranks([0, 2]), r"mine> gives the ranks \[0, 2\] for p=2"),
        (lambda: with_ranks([0, 0]), "at least one stage on each"),
        (lambda: with_ranks([0, 1.0]), "gives the ranks"),
        (lambda: with_ranks(None), "gives the ranks None"),
        (lambda: StagePlacement(lambda p, v: [0]), "takes a description, and then a function"),
        (lambda: StagePlacement("mine", [0, 1]), "takes a description, and then a function"),
        (lambda: StagePlacement("mine", chunks=0), "chunks must be a whole number"),
        (lambda: schedule(lambda graph: graph), r"as in @schedule\(V_SHAPE\)"),
        (lambda: order_each_device(GRAPH, "V", None), "Expected a StagePlacement"),
        (lambda: order_each_device(GRAPH, BIDIRECTIONAL, None), "Use pipelines and order_devices"),
        (lambda: pipeline("zero_bubble_v", chunks=3), "zero_bubble_v needs chunks=2"),
        (lambda: pipeline(chain(schedules.dualpipe_v()), chunks=3), "The schedule needs chunks=2"),
        (
            lambda: pipeline(chain(schedules.dualpipe_v(), schedules.interleaved())),
            "dualpipe_v needs two stages.*but interleaved needs equally many",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(piper.PiperError, match=message):
        call()


def test_a_strategy_can_be_read_and_prints_with_its_imports():
    pair = piper.together(where(MB=0, PASS="B"), where(MB=1, PASS="F"))
    assert isinstance(pair, piper.Together)
    strategy = chain(piper.split(2), chain(piper.order(pair)))
    first, inner = strategy.arguments["directives"]
    assert isinstance(first, piper.Configured) and inner.function is chain
    assert (first.function, first.arguments) == (piper.split, {"n": 2})
    assert "test_own_schedules.py" in first.origin
    [candidate] = piper.search(GRAPH, costs=piper.costs.Fixed(1, 1, 1), strategies=[strategy])
    assert str(candidate).startswith("from piper import chain, order, split, together, where\n")
    assert piper.is_synthetic(strategy(GRAPH))


def test_recipe_passes_on_what_to_recompute():
    assert "recompute(where(LAYER=1))" in repr(recipe(recompute=where(LAYER=1)))
    assert "keep='matmuls'" in repr(recipe(recompute="matmuls"))
    nodes = GRAPH.select(where(LAYER=1))
    graph = recipe(microbatches=2, recompute=nodes)(GRAPH)
    assert {(n.tags["LAYER"], n.tags["MB"]) for n in graph.nodes if n.keeps} == {(1, 0), (1, 1)}
