"""A user's rule in the place of a transfer or a collective is typed, verified and priced."""

import random
from dataclasses import replace

import cloudpickle
import pytest

import piper
from piper import chain, recipe, replicate, where
from piper.costs import Cluster, Fixed, Roofline
from piper.errors import PlanError, StrategyError
from piper.ir.instructions import Collective
from piper.plan import programs_of
from piper.verifier import verify
from support import nccl, rules
from support.mixture import mixture
from support.random_graphs import random_costs, random_dag, random_strategy
from support.rules import resharded

MIB = 2**20
LAYERS = piper.synthetic(2, weight_bytes=8 * MIB, boundary_bytes=64)
TWO_LEVELS = {
    "all_reduce": rules.in_two_levels,
    "reduce_scatter": rules.scattered_in_two_levels,
    "all_gather": rules.gathered_in_two_levels,
}


def test_each_primitive_becomes_a_node_with_its_own_groups_and_bytes():
    plan = piper.compile(LAYERS, chain(recipe(dp=4), resharded("all_reduce", rules.in_two_levels)))
    steps = [each for each in programs_of(plan)[0].instructions if isinstance(each, Collective)][:3]
    assert [(plan.graph[each.node].kind, plan.graph[each.node].nbytes / MIB) for each in steps] == [
        ("reduce_scatter", 8),
        ("all_reduce", 4),
        ("all_gather", 8),
    ]
    near, far = ((0, 1), (2, 3)), ((0, 2), (1, 3))
    assert [each.groups for each in steps] == [near, far, near]
    assert list(map(str, steps)) == [
        "all_reduce.layer1/0 = reduce-scatter gradients of layer1",
        "all_reduce.layer1/1 = all-reduce sum of all_reduce.layer1/0",
        "gradients of layer1 = all-gather all_reduce.layer1/1",
    ]


def test_a_rule_is_priced_and_its_memory_counted():
    def predicted(*directives):
        plan = piper.compile(mixture(1), chain(recipe(dp=4), *directives))
        timeline = piper.simulate(plan, Roofline(Cluster.h100(devices_per_node=1)))
        reduction = next(event for event in timeline.events if event.node == "all_reduce.head")
        return reduction.end - reduction.start, timeline.memory[0].categories["communication"]

    (wide, none), (narrow, staged) = (
        predicted(),
        predicted(resharded("all_reduce", rules.in_bfloat16)),
    )
    assert 0.45 < narrow / wide < 0.7
    assert none.max() == 0 and staged.max() >= 8 * MIB and staged[-1] == 0


def test_a_later_rule_replaces_the_nodes_of_an_earlier_one():
    strategy = chain(
        recipe(dp=4),
        resharded("all_reduce", rules.in_two_levels),
        resharded("all_reduce", rules.by_all_reduce_and_back),
    )
    nodes = piper.compile(LAYERS, strategy).graph.select(where(LAYER=1) - where(KIND="compute"))
    kinds = ["reduce_scatter", "reduce_scatter", "all_gather", "all_gather"]
    assert [node.kind for node in nodes] == kinds and len({node.id for node in nodes}) == 4


@pytest.mark.parametrize("when", ["before the rule", "after it, by the node"])
def test_orders_and_streams_bind_every_step_of_a_rule(when):
    graph = recipe(dp=4)(LAYERS)
    node = graph["all_reduce.layer1"]
    rule = resharded("all_reduce", rules.by_all_reduce_and_back)
    chosen = where(KIND="all_reduce", LAYER=1) if when == "before the rule" else node
    bind = chain(piper.order(where(PASS="B"), chosen), piper.stream(chosen, "late"))
    graph = piper.compile(
        graph, chain(bind, rule) if when == "before the rule" else chain(rule, bind)
    ).graph
    steps = ["all_reduce.layer1/0", "all_reduce.layer1/1"]
    assert [each.id for each in graph.nodes if each.stream == "late"] == steps
    assert ("B.r0.m0", steps[0], "order") in graph.edges


def test_a_plan_with_a_rule_can_be_pickled():
    plan = piper.compile(LAYERS, chain(recipe(dp=4), resharded("all_reduce", rules.in_two_levels)))
    assert str(cloudpickle.loads(cloudpickle.dumps(plan))) == str(plan)


def test_gathers_in_several_steps_keep_their_prefetch_distance():
    def peak(*directives):
        graph = piper.synthetic(16, weight_bytes=MIB)
        plan = piper.compile(graph, chain(recipe(dp=4, zero=3, microbatches=2), *directives))
        return piper.simulate(plan, Fixed(1, 1, 1)).memory[0].peak

    assert peak(resharded("all_gather", rules.gathered_in_two_levels)) <= peak() + 6 * MIB


@pytest.mark.parametrize("kind", TWO_LEVELS)
def test_the_verifier_misses_any_step_of_a_rule(kind):
    strategy = chain(
        recipe(dp=4, zero=0 if kind == "all_reduce" else 3), resharded(kind, TWO_LEVELS[kind])
    )
    [program] = programs_of(piper.compile(LAYERS, strategy))
    for step in (each for each in program.instructions if isinstance(each, Collective)):
        kept = tuple(each for each in program.instructions if each is not step)
        with pytest.raises(PlanError):
            verify([replace(program, instructions=kept)])


def test_random_plans_with_rules_cannot_hang():
    ruled = 0
    for seed in range(400):
        rng = random.Random(seed)
        graph = random_dag(rng)
        strategy, costs = random_strategy(rng, len(graph.values("LAYER"))), random_costs(rng)
        try:
            graph = strategy(graph)
            piper.compile(graph, costs=costs)
        except StrategyError:
            continue
        for node in graph.nodes:
            if node.communicates and (node.weights or node.name.startswith("send")):
                choices = [rules.doubled_on_the_wire(node.kind.replace("transfer", "send"))]
                if node.kind == "all_reduce" and node.nbytes % 48 == 0:
                    choices.append(rules.by_all_reduce_and_back)
                if rng.random() < 0.3:
                    graph = graph.reshard_with(node, rng.choice(choices))
                    ruled += 1
        plan = piper.compile(graph, costs=costs)
        assert nccl.run(programs_of(plan)), seed
    assert ruled > 100


def scattered_in_the_wrong_order(x, comm):
    return comm.across(2).reduce_scatter(comm.within(2).reduce_scatter(x))


def gathered_in_the_wrong_order(x, comm):
    return comm.within(2).all_gather(comm.across(2).all_gather(x))


def narrowed_for_good(x, comm):
    return comm.all_reduce(comm.local(abs, x, describe=lambda array: replace(array, shape=(4,))))


@pytest.mark.parametrize(
    ("zero", "kind", "rule", "message"),
    [
        (0, "all_reduce", lambda x, comm: x, r"returns .*dp: Partial.*gives .*dp: Replicate"),
        (0, "all_reduce", lambda x, c: c.within(2).all_reduce(x), r"dp.across\(2\): Partial"),
        (
            0,
            "all_reduce",
            lambda x, comm: comm.all_reduce(comm.all_reduce(x)),
            r"at test_rules.py:\d+: all_reduce takes a value that is Partial",
        ),
        (0, "all_reduce", lambda x, comm: comm.all_reduce(x, "max"), r"is Partial\('max'\) along"),
        (0, "all_reduce", lambda x, comm: comm.within(3).all_reduce(x), "Groups of 3 neighbours"),
        (0, "all_reduce", lambda x, comm: comm.send(x), "in the place of a transfer"),
        (0, "all_reduce", lambda x, comm: None, "Expected a value of the rule, not None"),
        (0, "all_reduce", narrowed_for_good, r"returns <uint8\[4\]"),
        (0, "all_reduce", lambda x, c: c.local(abs, x, describe=str), "Return a piper.Array"),
        (0, "all_reduce", lambda x, c: c.local(abs, x, describe=str, like=x), "not both"),
        (0, "all_reduce", "fast", "A rule is a function"),
        (0, "all_reduce", lambda x: x, "A rule is a function of"),
        (0, "all_reduce", lambda x, c: c.local(abs, x, describe=x.array), "takes functions"),
        (1, "reduce_scatter", scattered_in_the_wrong_order, "in another order"),
        (1, "all_gather", gathered_in_the_wrong_order, "in another order than they were cut"),
        (0, "compute", rules.in_two_levels, "is no communication"),
        (0, "all_gather", rules.in_two_levels, "matches nothing"),
    ],
)
def test_refused(zero, kind, rule, message):
    with pytest.raises(piper.PiperError, match=rf"(?s)test_rules.py:\d+: .*{message}"):
        piper.compile(recipe(dp=4, zero=zero)(LAYERS).reshard_with(where(KIND=kind), rule))


@pytest.mark.parametrize("id", ["all_to_all.F.r2.m0:in", "all_reduce:statistics.0"])
def test_what_has_no_shape_ahead_of_time_takes_no_rule(id):
    graph = recipe(dp=2, ep=2)(mixture(1))
    with pytest.raises(StrategyError, match="known only at run time"):
        piper.compile(graph.reshard_with(graph[id], rules.in_two_levels))


def test_a_codec_skips_no_collective_that_its_selector_names():
    class Plain:
        describe = encode = decode = staticmethod(lambda *given: given[0])

    graph = chain(recipe(pp=2, dp=2, over="LAYER"), replicate(where()))(LAYERS)
    for kinds in ("all_reduce", ["transfer", "all_reduce"]):
        with pytest.raises(
            StrategyError, match="KIND all_reduce, but a codec is for transfers only"
        ):
            graph.wrap(where(KIND=kinds), Plain())
