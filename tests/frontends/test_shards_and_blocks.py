"""Shards, and the blocks of an expression, lie where they belong in the whole array."""

import pytest
import torch

from piper.frontends import FlatShard
from piper.frontends.state import expressions


@pytest.mark.parametrize("held", [None, ((3, 2), 0, (0, 2)), ((6,), 0, (1, 2, 4, 5))])
def test_a_shard_is_written_into_an_array_that_is_not_contiguous(held):
    shard, values = FlatShard(0, range(1, 4), held), torch.tensor([1.0, 2.0, 3.0])
    contiguous, transposed = torch.zeros(3, 2), torch.zeros(2, 3).T
    shard.put(contiguous, values)
    shard.put(transposed, values)
    assert torch.equal(shard.of(contiguous), values)
    assert torch.equal(transposed, contiguous)


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize("keyword", ["dim", "axis"])
def test_the_blocks_of_a_join_make_up_the_whole(join, keyword):
    tensors = {"a": torch.ones(2, 2), "b": torch.full((2, 2), 2.0)}
    inputs = {name: expressions.NamedTensor(name, (2, 2)) for name in tensors}
    traced = expressions.trace(lambda x: {"y": join([x["a"], x["b"]], **{keyword: 1})}, inputs)["y"]
    evaluate, whole = expressions.evaluator(tensors.__getitem__), torch.zeros(traced.shape)
    for offsets, block in expressions.blocks_of(traced):
        spans = zip(offsets, block.shape, strict=True)
        whole[tuple(slice(start, start + size) for start, size in spans)] = evaluate(block)
    assert torch.equal(whole, evaluate(traced))
