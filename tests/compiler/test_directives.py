import itertools

import pytest

import piper
from piper import chain, order, place, recipe, replicate, split, stages, together, where
from piper.ir.instructions import Compute

COSTS = piper.costs.Fixed(1, 1, 1)


def layers(count=4):
    return piper.synthetic(count, boundary_bytes=1024, weight_bytes=2**20)


def run_order(plan, device):
    events = piper.simulate(plan, COSTS).events
    return [e.name for e in events if e.device == device and e.tags["KIND"] == "compute"]


def test_a_recipe_prints_as_a_chain_that_gives_the_same_plan():
    strategy = recipe(pp=2, dp=3, microbatches=2, over="LAYER", layout=("dp", "pp"))
    names = {
        name: getattr(piper, name) for name in ("chain", "stages", "place", "replicate", "split")
    }
    written = eval(repr(strategy), {**names, **vars(piper.schedules), "where": where})
    plan = piper.compile(layers(), strategy)
    assert str(piper.compile(layers(), written)) == str(plan)
    assert plan.graph.devices(where(PP=1)) == (1, 3, 5)


def test_edits_leave_the_graph_as_it_was():
    graph = layers()
    before = str(graph)
    recipe(pp=2, dp=2, microbatches=2, over="LAYER")(graph)
    assert str(graph) == before
    with pytest.raises(TypeError, match="immutable"):
        graph.nodes[0].tags["PP"] = 1


@pytest.mark.parametrize(("given", "sizes"), [(2, [3, 2]), (5, [1] * 5), ([1, 4], [1, 4])])
def test_stages(given, sizes):
    graph = stages(given)(stages(3)(layers(5)))
    assert [len(graph.values("LAYER", where(PP=stage))) for stage in graph.values("PP")] == sizes


def test_the_last_place_wins_and_unplaced_work_joins_its_neighbour():
    graph = chain(
        split(2),
        place(where(LAYER=1), on=7),
        place(where(LAYER=1), on=2),
        place(where(LAYER=3), on=5),
        place(where(LAYER=3, MB=1), on=2),
    )(layers(5))
    at = [[graph.devices(where(LAYER=i, MB=mb)) for i in range(5)] for mb in range(2)]
    assert at == [[(2,), (2,), (2,), (5,), (5,)], [(2,)] * 5]
    shared = graph.select(where(KIND="all_reduce"))
    assert [(node.weights, node.devices) for node in shared] == [(("layer4", "layer3"), (2, 5))]


def test_directives_that_can_come_in_any_order_give_one_plan():
    directives = [
        place(where(PP=0), on=[0, 1], stream="pipe"),
        place(where(PP=1), on=[2, 3]),
        replicate(where(), bucket_mb=1),
        split(2),
        order(where(PP=1, PASS="BI"), where(PP=1, PASS="BW")),
    ]
    graph = stages(2)(layers())
    plans = {str(piper.compile(graph, chain(*each))) for each in itertools.permutations(directives)}
    assert len(plans) == 1


def test_splitting_twice_nests():
    graph = chain(split(2), split(3, tag="INNER"))(layers(1))
    forward = graph.select(where(PASS="F"))
    assert [(n.tags["MB"], n.tags["INNER"]) for n in forward] == list(
        itertools.product(range(2), range(3))
    )


def test_gradients_are_reduced_once_in_buckets_while_the_backward_goes_on():
    strategy = chain(
        place(where(), [0, 1]), replicate(where(), bucket_mb=2, reduce_stream="dp"), split(3)
    )
    plan = piper.compile(layers(), strategy)
    reductions = plan.graph.select(where(KIND="all_reduce"))
    assert [(n.weights, n.stream, n.nbytes) for n in reductions] == [
        (("layer3", "layer2"), "dp", 2**21),
        (("layer1", "layer0"), "dp", 2**21),
    ]
    starts = {event.node: event.start for event in piper.simulate(plan, COSTS).events}
    assert starts[reductions[0].id] == starts["B.r1.m2"]


def test_nothing_grows_with_the_number_of_replicas():
    small, large = (
        piper.compile(layers(), recipe(2, dp, microbatches=2, over="LAYER")) for dp in (2, 512)
    )
    assert len(small.graph.nodes) == len(large.graph.nodes)
    assert [len(p.instructions) for p in small._programs] == [
        len(p.instructions) for p in large._programs
    ]
    assert len(piper.simulate(large, COSTS).devices) == 1024


def test_naming_a_half_splits_that_backward_only():
    strategy = chain(split(2), order(where(MB=0, PASS="BI"), where(MB=1), where(MB=0, PASS="BW")))
    assert run_order(piper.compile(layers(1), strategy), 0) == ["F 0", "BI 0", "F 1", "B 1", "BW 0"]


def test_members_of_together_take_turns():
    pair = together(where(MB=1, PASS="F"), where(MB=0, PASS="B"))
    plan = piper.compile(
        layers(2), chain(split(2), order(where(MB=0, PASS="F"), pair, where(MB=1, PASS="B")))
    )
    assert run_order(plan, 0) == ["F 0", "F 0", "F 1", "B 0", "F 1", "B 0", "B 1", "B 1"]


def test_layer_major_order():
    steps = [where(LAYER=i, PASS="F") for i in range(2)] + [
        where(LAYER=i, PASS="B") for i in (1, 0)
    ]
    [program] = piper.compile(layers(2), chain(split(2), order(*steps)))._programs
    assert [each.region for each in program.instructions if isinstance(each, Compute)] == [
        0,
        0,
        1,
        1,
        1,
        1,
        0,
        0,
    ]


def test_an_order_between_devices_is_enforced_by_a_signal():
    placed = recipe(pp=2, microbatches=2, over="LAYER", schedule=chain())
    strategy = chain(placed, order(where(PP=1, MB=0), where(PP=0, MB=1, PASS="F")))
    # Other costs than it was compiled with must not break the order.
    plan = piper.compile(layers(2), strategy, piper.costs.Fixed(0, 0, 0))
    events = {event.node: event for event in piper.simulate(plan, COSTS).events}
    assert events["F.r0.m1"].start >= events["B.r1.m0"].end
    assert [n.stream for n in plan.graph.nodes if n.name == "signal"] == ["signal"]


def test_communication_can_be_ordered_and_moved_to_a_stream():
    def delay(graph):
        graph = graph.stream(where(KIND="all_reduce", LAYER=1), "late")
        return graph.order(where(PASS="B"), where(KIND="all_reduce"))

    plan = piper.compile(
        layers(2), chain(place(where(), [0, 1]), replicate(where(), bucket_mb=1), delay)
    )
    reductions = [e for e in piper.simulate(plan, COSTS).events if e.name == "all-reduce"]
    assert {(e.stream, e.start) for e in reductions} == {("late", 6), ("reduce", 6)}


def test_a_directive_of_ones_own_prints_and_is_blamed_like_any_other():
    @piper.directive
    def put(graph, tag, *, on):
        return graph.place(where(tag), on)

    assert repr(put("LAYER", on=iter([3]))) == "put('LAYER', on=[3])"
    assert put("LAYER", on=3)(layers()).devices() == (3,)
    with pytest.raises(
        piper.PiperError, match=r"test_directives.py:\d+: where\('LAYR'\)(.|\n)*mean LAYER"
    ):
        put("LAYR", on=3)(layers())


def test_a_directive_may_be_defined_outside_any_module():
    names = {"piper": piper}
    exec("@piper.directive\ndef halves(graph):\n    return graph.split(2)", names)
    assert names["halves"]()(piper.synthetic(1)).values("MB") == (0, 1)
