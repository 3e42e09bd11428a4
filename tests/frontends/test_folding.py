"""The plans for experts that are folded over a group of devices, or cut among them."""

import functools
import itertools
import warnings

import pytest
import torch
from torch import nn

import piper
from piper import Mesh, Shard, chain, place, replicate, shard, shard_tensor, where
from piper.errors import StrategyError
from piper.graph import ir_of
from support.sequences import built_in

ALL, EXPERTS = where(), where("EP")
CUT = shard_tensor(EXPERTS, 2)


def two_matrices(weights, rows):
    return (rows @ weights["up"]).relu() @ weights["down"]


def squashed(weights, rows):
    return two_matrices(weights, rows).tanh()


def side_by_side(weights, rows):
    return (rows @ weights["up"] + rows @ weights["down"].mT).cumsum(1)[:, :6]


class Mixture(nn.Module):
    def __init__(self, expert, hidden, blocks):
        super().__init__()
        self.expert, self.first, self.router = expert, nn.Linear(6, 6), nn.Linear(6, 8)
        if blocks:
            self.first = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6))
        self.up = nn.Parameter(torch.randn(8, 6, hidden))
        self.down = nn.Parameter(torch.randn(8, hidden, 6))

    def forward(self, x):
        x = self.first(x)
        gates, chosen = self.router(x).softmax(-1).topk(2)
        return piper.experts(self.expert, {"up": self.up, "down": self.down}, x, chosen, gates)


def loss(model, x):
    return model(x).square().mean()


@functools.cache
def mixture(expert=two_matrices, hidden=8, blocks=False):
    model = Mixture(expert, hidden, blocks)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return piper.capture(loss, model, torch.randn(16, 4, 6), optimizer=optimizer)


def compiled(devices, *directives, graph=None):
    strategy = chain(place(ALL, devices), replicate(ALL), *directives)
    return piper.compile(graph or mixture(), strategy).graph


def groups_of(graph, kind, weight=None):
    ops = ir_of(graph).dag.ops.values()
    return {
        op.groups
        for op in ops
        if op.node.kind == kind and (not weight or weight in op.node.weights)
    }


def test_experts_are_summed_only_over_the_devices_that_have_the_same():
    """Attention has a grid of 2 x 4 devices, and the experts one of 4 x 2."""
    graph = compiled(range(8), shard_tensor(EXPERTS, 4), shard(EXPERTS, 4))
    assert groups_of(graph, "all_to_all") == {((0, 1, 2, 3), (4, 5, 6, 7))}
    assert groups_of(graph, "all_reduce", "up") == {((0, 4), (1, 5), (2, 6), (3, 7))}
    assert graph.types("weights")["up"].layout["tp"] == Shard(0)
    # Each device routes the 2 choices of a quarter of its replica's 32 tokens, of 6 floats each.
    assert {node.nbytes for node in graph.select(where(KIND="all_to_all"))} == {16 * 6 * 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "options", "leaving"),
    [
        (range(8), {"ways": 8}, 1 - 4 / 8),
        (range(8), {"along": "tp"}, 0),
        (range(8), {"ways": 2}, 0),
        (range(8), {}, 1 - 2 / 4),
        (Mesh(range(8), tp=2, dp=4), {"ways": 2, "along": "tp"}, 1 - 1 / 2),
    ],
)
def test_the_share_of_tokens_that_leaves_a_node_of_four(devices, options, leaving):
    [groups] = groups_of(compiled(devices, CUT, shard(EXPERTS, **options)), "all_to_all")
    pairs = [pair for group in groups for pair in itertools.product(group, repeat=2)]
    assert sum(a // 4 != b // 4 for a, b in pairs) / len(pairs) == leaving


@pytest.mark.slow
def test_the_directives_may_come_in_any_order():
    directives = place(ALL, [0, 1]), CUT, shard(EXPERTS)
    plans = {
        str(piper.compile(mixture(), chain(replicate(ALL), *order)))
        for order in itertools.permutations(directives)
    }
    assert len(plans) == 1 and "all-to-all" in plans.pop()
    unfolded = compiled([0, 1], CUT, shard(EXPERTS), place(ALL, range(4)))
    assert dict(unfolded.types("weights")["up"].layout) == {"dp": Shard(0), "tp": Shard(2)}


@pytest.mark.slow
def test_cut_experts_add_up_tokens_and_not_their_choices():
    graph = compiled(range(4), CUT, shard(EXPERTS))
    assert graph.types("weights")["down"].array.shape == (4, 4, 6)
    sizes = sorted(node.nbytes for node in graph.select(where(KIND="all_reduce", AXIS="tp")))
    assert sizes == [32 * 2 * 4, 32 * 6 * 4, 32 * 6 * 4]  # the gates' gradient, and both passes


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("folds", [False, True])
def test_sequence_parallelism_never_adds_up_whole_activations(framework, folds):
    cut = shard_tensor(ALL, 2, sequence_parallel=True)
    graph = compiled([0, 1], cut, *[shard(EXPERTS)] * folds, graph=built_in(framework, 4).graph)
    sums = graph.select(where("LAYER", KIND="all_reduce", AXIS="tp"))
    assert all(node.nbytes <= 8 * 8 * 2 * 8 for node in sums)  # only the choices and their gates


@pytest.mark.slow
def test_experts_that_cannot_be_cut_stay_whole_unless_they_are_named():
    for graph, problem in [
        (mixture(squashed), "cannot pass through tanh"),
        (mixture(hidden=7), "axis of 7"),
    ]:
        with pytest.raises(StrategyError, match="no matmul that could be cut"):
            CUT(graph)
        with pytest.raises(StrategyError, match=problem):
            shard_tensor(ALL, 2, columns="up", rows="down")(graph)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"expert": squashed}, "cannot pass through tanh"),
        ({"hidden": 7}, "axis of 7"),
        ({"expert": side_by_side}, "no pair of matmuls|The cut of"),
    ],
)
def test_experts_that_stay_whole_are_warned_of_unless_they_are_folded(options, problem):
    graph, cut = mixture(**options, blocks=True), shard_tensor(ALL, 2)
    with pytest.warns(UserWarning, match=f"repeat the work of the experts down.*({problem})"):
        compiled(range(4), cut, graph=graph)
    with warnings.catch_warnings(action="error"):
        compiled(range(4), cut, shard(EXPERTS, along="tp"), graph=graph)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ([shard_tensor(ALL, 2, "up", "down"), shard(EXPERTS, 4)], "cannot also have different"),
        ([CUT, shard(EXPERTS, 3)], "neither the 2 replicas on .* nor their 4 devices"),
        ([CUT, shard(EXPERTS, along="cp")], "has no axis 'cp'"),
        ([CUT, shard(EXPERTS, 4, along="tp")], "ways=4 does not divide"),
        ([shard_tensor(ALL, 2, columns="up")], "up"),
    ],
)
def test_refusals(directives, message):
    with pytest.raises(StrategyError, match=message):
        compiled(range(4), *directives)
