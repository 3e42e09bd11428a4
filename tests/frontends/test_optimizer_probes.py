"""What the driver finds out about a torch optimizer, by trying it and by watching it."""

from unittest import mock

import torch

from piper.frontends.pytorch.optim.separability import check_separable, needed_whole
from piper.frontends.pytorch.state.watching import OptimizerWatch


class OwnSGD(torch.optim.SGD):
    """Not one of torch's, so it has to be tried."""


def optimizer_and_names():
    model = torch.nn.Linear(2, 2)
    return OwnSGD(model.parameters(), lr=0.1), {id(p): name for name, p in model.named_parameters()}


def test_trials_leave_the_users_generators_alone():
    optimizer, names = optimizer_and_names()
    before = torch.get_rng_state()
    with mock.patch.object(torch.cuda, "manual_seed_all") as seed_gpus:
        check_separable(optimizer, names)
        assert needed_whole(optimizer, names, names.values()) == []
    seed_gpus.assert_not_called()
    assert torch.equal(torch.get_rng_state(), before)


def test_an_attribute_that_is_set_to_its_own_value_hides_no_write_to_the_state():
    optimizer, names = optimizer_and_names()
    optimizer.decay = 0.5
    written = OptimizerWatch(optimizer, names, "optimizer")
    optimizer.decay *= 1
    assert written() is None
    optimizer.decay *= 1
    optimizer.state.clear()
    assert written() == "optimizer.state"
    optimizer.decay *= 2
    assert (written(), written()) == ("optimizer.decay", None)
