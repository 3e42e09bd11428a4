"""Small plans, printed and compared with reviewed files.

A golden shows that nothing has changed. That a plan is right is shown in `workers/`, against the plain
step. After a change that is meant, rerun with PIPER_WRITE_GOLDENS=1 and review the difference.
"""

import os
from pathlib import Path

import pytest

import piper
from piper import chain, place, recipe, replicate, shard, shard_tensor, split, where
from piper.evaluation import beside
from piper.graph import ir_of
from piper.plan import programs_of
from support.mixture import mixture

COSTS = piper.costs.Fixed(1, 1, 1, 0.25)
LAYERS = piper.synthetic(2, boundary_bytes=1024, weight_bytes=2**20)


def replicated(devices, **options):
    return chain(place(where(), list(range(devices))), replicate(where(), **options), split(2))


def experts(**options):
    return chain(place(where(), [0, 1, 2, 3]), replicate(where()), shard(where("EP"), 2, **options))


CASES = {
    "zero1": (LAYERS, replicated(2, zero=1)),
    "zero2": (LAYERS, replicated(2, zero=2)),
    "zero3": (LAYERS, replicated(2, zero=3)),
    "zero3_kept": (LAYERS, replicated(2, zero=3, keep_weights="pass", keep_gradients=True)),
    "zero3_hybrid": (LAYERS, replicated(4, zero=3, shard_ways=2)),
    "experts": (mixture(1), experts()),
    "experts_capacity": (mixture(1), experts(capacity=1.5)),
    "tensor": (
        mixture(1),
        chain(place(where(), [0, 1, 2, 3]), shard_tensor(where(), 2), replicate(where())),
    ),
    "tied": (mixture(2, tied=True), recipe(pp=2, dp=2, zero=1, over="LAYER")),
}


def described(strategy, plan):
    """The graph, the groups of each collective, and the instructions."""
    collectives = {
        each.node: each.groups
        for program in programs_of(plan)
        for each in program.instructions
        if hasattr(each, "groups")
    }
    groups = "\n".join(
        f"{node} among {list(map(list, each))}" for node, each in collectives.items()
    )
    return f"{strategy}\n\n{plan.graph}\n\n{groups}\n\n{plan}\n"


def assert_golden(name, text):
    golden = Path(__file__).with_name("goldens") / f"{name}.txt"
    if os.environ.get("PIPER_WRITE_GOLDENS"):
        golden.write_text(text)
    assert text == golden.read_text()


def test_a_pipeline_of_replicas():
    strategy = recipe(pp=2, dp=2, microbatches=2, over="LAYER")
    plan = piper.compile(LAYERS, strategy)
    assert_golden("pp2_dp2", f"{strategy}\n\n{plan.graph}\n\n{plan}\n")


@pytest.mark.parametrize("name", CASES)
def test_training(name):
    graph, strategy = CASES[name]
    assert_golden(name, described(strategy, piper.compile(graph, strategy, COSTS)))


def test_evaluation():
    strategy = recipe(pp=2, dp=2, ep=2, zero=3, over="LAYER")
    training = strategy(mixture(2))
    plan = piper.compile(beside(training, ir_of(training).model.without_backward()), costs=COSTS)
    assert_golden("evaluation", described(strategy, plan))
