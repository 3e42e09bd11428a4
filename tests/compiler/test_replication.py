"""What `replicate`, `recompute`, `stream` and `wrap` derive."""

from collections import Counter

import pytest

import piper
from piper import chain, place, recipe, recompute, replicate, schedules, split, stream, where
from piper.costs import Fixed
from piper.ir.flat_buffer import FlatBuffer
from support.instructions import kind_of

MIB = 2**20
LAYERS = piper.synthetic(4, weight_bytes=MIB, boundary_bytes=64)


def collectives(*directives, on=(0, 1)):
    graph = piper.compile(LAYERS, chain(place(where(), on), split(3), *directives)).graph
    return Counter(
        (node.kind, node.nbytes / MIB) for node in graph.nodes if node.weights and node.communicates
    )


@pytest.mark.parametrize(
    ("options", "gathers", "scatters"),
    [
        ({"zero": 1}, {4: 1}, {4: 1}),
        ({"zero": 2}, {1: 4}, {1: 4 * 3}),
        ({"zero": 2, "bucket_mb": 2}, {2: 2}, {2: 2 * 3}),
        ({"zero": 2, "keep_gradients": True}, {1: 4}, {1: 4}),
        ({"zero": 3}, {1: 4 * 3 * 2}, {1: 4 * 3}),
        ({"zero": 3, "keep_weights": "pass"}, {1: 4 * 2}, {1: 4 * 3}),
        ({"zero": 3, "keep_weights": True}, {1: 4}, {1: 4 * 3}),
    ],
)
def test_how_often_and_how_much(options, gathers, scatters):
    wanted = {("all_gather", size): count for size, count in gathers.items()}
    wanted |= {("reduce_scatter", size): count for size, count in scatters.items()}
    assert collectives(replicate(where(), **options)) == wanted


def test_nothing_is_gathered_for_bw():
    level = replicate(where(), zero=3)
    assert collectives(level, schedules.zero_bubble()) == collectives(level)


def test_hsdp_shards_among_neighbours_and_sums_the_shards_between_them():
    strategy = chain(place(where(), range(6)), replicate(where(), zero=1, shard_ways=2))
    [program] = piper.compile(LAYERS, strategy)._programs
    groups = {
        kind_of(each).__name__: each.groups
        for each in program.instructions
        if hasattr(each, "groups")
    }
    assert groups["AllGather"] == groups["ReduceScatter"] == ((0, 1), (2, 3), (4, 5))
    assert groups["AllReduce"] == ((0, 2, 4), (1, 3, 5))


def test_the_last_replicate_wins_and_one_replica_has_nothing_to_shard():
    whole, sharded = replicate(where()), replicate(where(LAYER=0), zero=1)
    assert collectives(sharded, whole) == {("all_reduce", 4): 1}
    assert collectives(whole, sharded)["all_gather", 1] == 1
    assert not collectives(replicate(where(), zero=3), on=[0])


def test_every_element_is_in_exactly_one_shard():
    arrays = {str(n): piper.Array((n,), "float32", 4) for n in (1, 100, 0, 17, 16)}
    for ways in (2, 3, 7, 64):
        layout = FlatBuffer(arrays, ways)
        for name, array in arrays.items():
            held = [at for shard in range(ways) for at in layout.elements(name, shard)]
            assert held == list(range(array.size))


def test_recomputation_costs_a_forward_pass():
    def step_time(*directives):
        return piper.simulate(piper.compile(LAYERS, chain(*directives)), Fixed(1, 2, 4)).step_time

    assert step_time() == step_time(recompute(where(), keep="matmuls")) == 28
    assert step_time(recompute(where(LAYER=[0, 1]))) == 30


def test_stream_binds_compute_unless_it_names_a_kind():
    strategy = chain(
        recipe(pp=2, dp=2, zero=3, over="LAYER"),
        stream(where(PP=1, PASS="BW"), "late"),
        stream(where(KIND=["all_gather", "reduce_scatter"]), "dp"),
    )
    graph = piper.compile(LAYERS, strategy).graph
    assert {node.id for node in graph.nodes if node.stream == "late"} == {"BW.r2.m0", "BW.r3.m0"}
    assert {node.stream for node in graph.nodes} == {"compute", "late", "dp", "transfer"}
    assert graph.select(where(KIND="compute", PASS="BW"))[0].stream == "late"


class Halving:
    encode = decode = staticmethod(lambda *given: given[0])

    def describe(self, array):
        return piper.Array((array.size // 2,), array.dtype, array.itemsize)


@pytest.mark.parametrize(
    ("directive", "message"),
    [
        (replicate(where(), zero=3, shard_ways=3), "shard_ways=3 does not divide the 2 replicas"),
        (replicate(where(), zero=2, prefetch=2), "prefetch=2 has no effect with zero=2"),
        (replicate(where(), zero=1, keep_gradients=True), "use zero=2 or more"),
        (replicate(where(), gather_stream="g"), "no effect with zero=0"),
        (replicate(where(), zero=3, keep_weights="yes"), "False, True or 'pass'"),
        (replicate(where(), zero=3, prefetch=-1), "at least 0"),
        (recompute(where(), keep="everything"), "None or 'matmuls'"),
        (recompute(where(PASS="F")), "Leave PASS out"),
        (stream(where(KIND="all_reduce"), "compute"), "kept for compute"),
        (stream(where(), None), "any text"),
        (stream(where(KIND="all_gather"), "g"), "matches nothing"),
        (lambda graph: graph.wrap(where(), Halving()), "matches no transfer"),
        (lambda graph: graph.wrap(where(), Halving), "an object with the methods"),
    ],
)
def test_refused(directive, message):
    with pytest.raises(piper.PiperError, match=rf"(?s)test_replication.py:\d+: .*{message}"):
        piper.compile(LAYERS, chain(recipe(dp=2), directive))


def test_codecs_nest_and_the_graph_knows_their_bytes():
    graph = (
        recipe(pp=2, over="LAYER")(LAYERS).wrap(where(), Halving()).wrap(where(PASS="F"), Halving())
    )
    assert [node.nbytes for node in graph.select(where(KIND="transfer"))] == [16, 32]
