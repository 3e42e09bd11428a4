"""Experts that are batched matmuls on inputs that the router has scaled, as Llama 4's, are found."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import piper
from piper import chain, recipe, shard, where
from piper.errors import CaptureError, SelectionError
from support.plain import assert_equal, assert_trains_like_plain, plain_outcome, sgd

pytestmark = pytest.mark.slow
EXPERTS = 4


def layers_of(graph):
    return [node for node in graph.select(where("EP", KIND="compute", PASS="F")) if node.experts]


@pytest.mark.parametrize(
    ("choices", "strategy"),
    [(1, recipe(pp=2, dp=2, ep=2, microbatches=2, over="LAYER")), (2, recipe(dp=2, ep=2))],
)
def test_llama_4(pool, choices, strategy):
    from transformers import Llama4ForCausalLM, Llama4TextConfig

    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp"), 16)
    heads = {"head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_local_experts": EXPERTS, "num_experts_per_tok": choices}
    model = Llama4ForCausalLM(
        Llama4TextConfig(
            vocab_size=32, num_hidden_layers=2, initializer_range=0.3, **sizes, **heads, **experts
        )
    )
    ids = torch.randint(3, 32, (4, 6))

    def loss(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    graph = piper.capture(loss, model, ids, optimizer=sgd(model), tags={"LAYER": "model.layers.*"})
    assert len(layers_of(graph)) == 2
    gradients = pool.launch(piper.compile(graph, strategy)).gradients(ids)
    assert_equal(gradients, plain_outcome(loss, model, [ids], sgd).gradients, 1e-5, "gradients")


class Mixture(nn.Module):
    """Another spelling, in one module. `change` spoils one of its steps."""

    def __init__(self, **change):
        super().__init__()
        self.router, self.change = nn.Linear(4, EXPERTS, bias=False), change
        self.up = nn.Parameter(torch.randn(EXPERTS, 12, 4))
        self.down = nn.Parameter(torch.randn(EXPERTS, 6, 4))

    def step(self, name, value):
        return self.change.get(name, lambda value: value)(value)

    def forward(self, x):
        top = self.router(x).softmax(-1).topk(2)
        scores = x.new_zeros(len(x), EXPERTS).scatter(-1, top.indices, top.values)
        rows = self.step("scores", scores).T[..., None] * x
        both = self.step("rows", rows) @ self.up.transpose(1, 2)
        hidden = self.step("hidden", both[..., :6].sigmoid() * F.gelu(both[..., 6:]))
        return self.step("answers", torch.bmm(hidden, self.down)).sum(0)


def squares(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize(
    "strategy",
    [recipe(dp=2, ep=2, tp=2), chain(recipe(tp=2), shard(where("EP"), ways=2))],
    ids=["cut", "folded"],
)
@pytest.mark.filterwarnings("ignore:.*router.weight")
def test_another_spelling(pool, strategy):
    batches = [torch.randn(8, 4, dtype=torch.float64) for _ in range(2)]
    run = assert_trains_like_plain(pool, squares, Mixture().double(), batches, strategy)
    assert layers_of(run.plan.graph)


def test_an_input_may_be_given_by_keyword():
    def scaled_by_the_largest(answers):
        return answers * torch.topk(input=torch.ones(2), k=1).values.numel()

    model = Mixture(answers=scaled_by_the_largest)
    assert layers_of(piper.capture(squares, model, torch.randn(8, 4), optimizer=sgd(model)))


def test_an_error_among_the_experts_leaves_torch_as_it_was():
    model, x = Mixture(hidden=lambda hidden: hidden.view(7)), torch.randn(8, 4)
    with pytest.raises(CaptureError, match="7"):
        piper.capture(squares, model, x, optimizer=sgd(model))
    assert not torch.overrides.has_torch_function([x])
    assert "forward" not in vars(model)
    model.change.clear()
    assert layers_of(piper.capture(squares, model, x, optimizer=sgd(model)))


def add_through_a_view(rows):
    rows.narrow(0, 0, 1).add_(1)
    return rows


@pytest.mark.parametrize(
    "change",
    [
        {"scores": torch.sigmoid},
        {"rows": add_through_a_view},
        {"rows": lambda rows: rows.flip(0)},
        {"hidden": lambda hidden: hidden + 1},
        {"hidden": lambda hidden: torch.add(hidden, other=1)},
        {"answers": torch.sigmoid},
    ],
    ids=[
        "no score is zero",
        "changed in place",
        "reordered",
        "a bias",
        "a bias by keyword",
        "zero gives a half",
    ],
)
def test_experts_that_add_something_for_other_tokens_stay_as_they_are(change):
    model = Mixture(**change)
    graph = piper.capture(squares, model, torch.randn(8, 4), optimizer=sgd(model))
    with pytest.raises(SelectionError, match="no experts that Piper recognises"):
        piper.compile(graph, recipe(dp=2, ep=2))
