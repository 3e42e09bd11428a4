"""In a rule, a 0-d tensor such as `comm.rank` indexes the dimension that it does in plain torch."""

import pytest
import torch

import piper
from piper.frontends.rules.indexing import TensorIndices

RANK = torch.tensor(1)
MASK = torch.eye(3, dtype=torch.bool)


@pytest.mark.parametrize(
    "index",
    [
        (RANK,),
        (slice(None), None, RANK),
        (..., RANK, slice(None)),
        (RANK, ..., RANK),
        (MASK[0], RANK),
        (MASK, RANK),
        (MASK.numpy(), RANK),
        (MASK.tolist(), RANK),
        (..., RANK, MASK),
        (True, RANK),
        (torch.tensor(True), RANK),
        (torch.tensor([[0, 2]]), RANK),
    ],
)
def test_it_writes_the_elements_that_plain_torch_does(index):
    expected, written = torch.zeros(3, 3, 3, 3), torch.zeros(3, 3, 3, 3)
    expected[index] = 1
    with TensorIndices(lambda tensor, dimension, place: tensor.select(dimension, int(place))):
        written[index] = 1
    assert torch.equal(written, expected)


@pytest.mark.parametrize("mask", [MASK, MASK.tolist()])
def test_a_rule_with_a_mask_before_its_rank_is_traced(mask):
    def rule(x, comm):
        marks = torch.zeros(3, 3, 4, 2)
        marks[mask, comm.rank] = torch.ones(2)
        return comm.all_reduce(x * marks.sum().to(x.dtype))

    graph = piper.recipe(dp=4)(piper.synthetic(1, weight_bytes=64))
    graph = graph.implement(piper.where(KIND="all_reduce"), rule)
    assert [node.nbytes for node in graph.nodes if node.kind == "all_reduce"] == [64]
