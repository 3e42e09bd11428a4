"""In a rule, a 0-d tensor such as `comm.rank` indexes the dimension that it does in plain torch."""

import pytest
import torch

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
