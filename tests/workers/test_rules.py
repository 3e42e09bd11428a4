"""Meshes, layouts and rules of the user's own train like the plain step."""

import functools

import numpy as np
import pytest
import torch

import piper
from piper import Mesh, Shard, chain, place, recipe, replicate, shard_tensor, split, where
from support import rules, twins, visits
from support.rules import resharded

FLAT = Shard("flat")


@piper.directive
def zero_by_chunks(graph):
    """ZeRO-3 along the outer of two axes, with a gather for every two microbatches."""
    graph = graph.place(where(), Mesh([3, 1, 0, 2], outer=2, inner=2)).split(2, "CHUNK")
    graph = graph.lay_out(where(), "batch", used={("outer", "inner"): Shard(0)})
    graph = graph.lay_out(where(), "optimizer", stored={"outer": FLAT})
    return graph.lay_out(where(), "weights", stored={"outer": FLAT}, per=["CHUNK"])


STRATEGIES = {
    "all-reduce in two levels": chain(
        place(where(), [2, 0, 3, 1]),
        replicate(where()),
        resharded("all_reduce", rules.in_two_levels),
        resharded("all_reduce", rules.doubled_on_the_wire("all_reduce")),
    ),
    "ZeRO-3 in two levels": chain(
        recipe(dp=4, zero=3, microbatches=2),
        resharded("all_gather", rules.gathered_in_two_levels),
        resharded("reduce_scatter", rules.scattered_in_two_levels),
    ),
    "local work under HSDP": chain(
        recipe(dp=4, microbatches=2),
        replicate(where(), zero=2, shard_ways=2),
        *(
            resharded(kind, rules.doubled_on_the_wire(kind))
            for kind in ("all_gather", "reduce_scatter", "all_reduce")
        ),
    ),
    "tensor parallelism outermost": chain(
        place(where(), Mesh(range(4), tp=2, dp=2)),
        shard_tensor(where("LAYER"), 2),
        replicate(where(), zero=1),
        split(2),
        resharded("all_reduce", rules.by_all_reduce_and_back, of_weights=False),
    ),
    "axes of one's own": zero_by_chunks(),
}


QUICK = ("local work under HSDP", "tensor parallelism outermost")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in STRATEGIES]
)
def test_equals_the_plain_step(pool, twin, name):
    run = twin.matches(pool, STRATEGIES[name], clip_norm=0.5)
    batch = twin.batch(twins.text(7))
    calm = twin.named(run.gradients(batch))
    disturbed = twin.named(visits.disturb(run).gradients(batch))
    assert all((calm[name] == disturbed[name]).all() for name in calm)
    evaluated = run.evaluate(batch).loss
    stepped = run.step(batch, profile=True)
    assert evaluated == pytest.approx(stepped.loss, rel=1e-9)
    timeline = stepped.timeline
    assert {event.node for event in timeline.events} == {node.id for node in run.plan.graph.nodes}


@pytest.mark.slow
def test_a_rule_between_stages_of_a_tied_weight(pool, twin):
    strategy = chain(recipe(pp=2, dp=2, over="LAYER"), resharded("all_reduce", rules.in_two_levels))
    twin.matches(pool, strategy, twin.tied)


def test_gradients_reduced_in_bfloat16_are_the_sum_of_the_rounded_terms(pool, twin):
    batch = twins.text(kept=[6] * 8)
    halves = [
        {name: rows[part] for name, rows in batch.items()} for part in (slice(4), slice(4, 8))
    ]
    terms = [twin.plain(twin.loss, [twin.batch(half)]).gradients for half in halves]
    strategy = chain(recipe(dp=2), resharded("all_reduce", rules.in_bfloat16))
    run = pool.launch(twin.plan(strategy, batch=batch))
    for name, gradient in twin.named(run.gradients(twin.batch(batch))).items():
        first, second = ((torch.as_tensor(each[name]) / 2).bfloat16() for each in terms)
        assert torch.equal(torch.as_tensor(gradient), (first + second).double()), name


@pytest.mark.parametrize("zero", [1, 3])
def test_a_gather_that_rounds_leaves_the_stored_weights_as_they_are(pool, twin, zero):
    rounding = functools.partial(rules.in_bfloat16, collective="all_gather")
    run = pool.launch(twin.plan(chain(recipe(dp=2, zero=zero), resharded("all_gather", rounding))))
    batch, weights = twin.batch(twins.text()), twins.arrays()
    rounded = {
        name: torch.tensor(each).bfloat16().double().numpy() for name, each in weights.items()
    }
    gradients = twin.named(run.gradients(batch))
    assert all(
        (np.asarray(each) == weights[n]).all() for n, each in twin.named(run.parameters()).items()
    )
    loss = twin.loss(twin.model(rounded), batch).item()
    assert gradients and run.step(batch).loss == pytest.approx(loss, rel=1e-9)


def test_a_batch_that_a_rule_cannot_divide_is_refused_and_the_run_goes_on(pool, twin):
    rule = resharded("all_reduce", rules.by_all_reduce_and_back, of_weights=False)
    run = pool.launch(
        twin.plan(chain(place(where(), [0, 1]), shard_tensor(where("LAYER"), 2), rule))
    )
    with pytest.raises(piper.errors.BatchError, match="cannot cut the first dimension"):
        run.step(twin.batch(twins.text(rows=7)))
    assert run.step(twin.batch(twins.text(rows=6))).loss > 0
