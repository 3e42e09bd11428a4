"""What torch.export drops or changes is put back, so these losses train as they do plainly."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import piper
from piper import annotate
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from support.plain import assert_trains_like_plain, piper_outcome, plain_outcome, sgd


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm, self.groups = nn.BatchNorm1d(6, affine=False), nn.GroupNorm(2, 4)
        self.convolution = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.turned = nn.Parameter(torch.randn(6, 6).t())
        self.double()


def through(middle):
    def loss(model, x):
        with annotate("LAYER"):
            hidden = model.first(x).tanh() * 2
        with annotate("LAYER"):
            hidden = middle(model, hidden)
        positions = torch.arange(hidden.numel(), dtype=torch.float64).reshape(hidden.shape)
        return (hidden * positions.cos()).square().mean()

    return loss


def batches():
    return [torch.randn(4, 6, 6, dtype=torch.float64) for _ in range(2)]


def changed(*changes):
    """Each takes the tensor and changes it in place. The result reads it and an earlier view."""

    def middle(model, x):
        own = x * 1.5
        view = own[:, 1:]
        for change in changes:
            change(own)
        return torch.cat([own.flatten(), view.flatten(), own[0].flatten()])

    return middle


def changed_view(model, x):
    own = x * 1.5
    view = own[:, 1:]
    view.transpose_(0, 1)
    own.mul_(x)
    view[0].add_(1)
    return torch.cat([own.flatten(), view.flatten()])


def changed_after_crossing(model, x):
    own = x.transpose(1, 2) * 2
    with annotate("INNER"):
        own.unsqueeze_(1)
        own[:, :, 0].mul_(3)
    return own.squeeze_(1) @ x


def strided_after_crossing(model, x):
    own = x.transpose(1, 2) * 2
    with annotate("INNER"):
        return own.as_strided((4, 5, 3), (36, 6, 2))


def sparsely(table):
    rows = functional.embedding(torch.tensor([0, 2, 2, 5, 1, 0]), table, sparse=True)
    return rows + table  # so that the plain gradient is dense


def images(x):
    return x[None].contiguous(memory_format=torch.channels_last)


def with_generator(model, x):
    generator = torch.Generator().manual_seed(3)
    first, second = (torch.randn(6, dtype=x.dtype, generator=generator) for _ in range(2))
    return x * first + second


def with_seed(draw):
    def middle(model, x):
        torch.manual_seed(5)
        x = draw(x) + torch.rand(6, dtype=x.dtype)
        torch.manual_seed(5)
        return x * torch.rand(6, dtype=x.dtype)

    return middle


def by_default_dtype(model, x):
    steps = torch.arange(6)
    made = (
        steps / 7 + steps.sqrt() + steps * 0.1 + torch.linspace(0, 1, 6) + torch.arange(0, 0.6, 0.1)
    )
    return x @ torch.ones(6, 6).tril() * made + torch.where(steps > 2, 0.1, 0.3) + 1.1**steps


def with_own_default_dtype(model, x):
    narrow = torch.arange(6) / 7
    with default_dtype(torch.float64):
        x = by_default_dtype(model, x)
    return x * narrow + torch.linspace(0, 1, 6)


MIDDLES = {
    "weighted L1": lambda m, x: functional.l1_loss(x, x.detach().cos(), weight=x.detach().abs()),
    "sparse gradients": lambda m, x: x * sparsely(m.turned),
    "unsqueeze_": changed(lambda x: x.unsqueeze_(0)),
    "unsqueeze_ and squeeze_": changed(lambda x: x.unsqueeze_(1).add_(1), lambda x: x.squeeze_()),
    "transpose_": changed(
        lambda x: x.mul_(2), lambda x: x.transpose_(1, 2), lambda x: x[0].add_(1)
    ),
    "swapaxes_": changed(lambda x: x.swapaxes_(0, 2), lambda x: x.mul_(3)),
    "t_": lambda m, x: (x[0] * 2).t_().add_(x[1]).t_(),
    "as_strided_": lambda m, x: (x * 2).as_strided_((4, 6, 3), (36, 1, 12)).mul_(3),
    "detach_": lambda m, x: (x * 2).detach_() * x,
    "a view, transposed in place": changed_view,
    "a view changed in another region": changed_after_crossing,
    "as_strided": strided_after_crossing,
    "as_strided of a slice": lambda m, x: x[1:].as_strided((3, 4), (7, 2), 41),
    "as_strided of a weight": lambda m, x: x @ m.turned.as_strided((6, 6), (6, 1)),
    "unfold": lambda m, x: x.transpose(1, 2).unfold(1, 3, 2),
    "channels_last": lambda m, x: m.groups(m.convolution(images(x))).permute(0, 2, 3, 1).view(-1),
    "a transposed weight": lambda m, x: x @ m.turned.t().view(-1).view(6, 6),
    "BatchNorm between transposes": lambda m, x: m.last(m.norm(x.mT).mT.relu()),
    "a generator with a seed": with_generator,
    "seeded noise": with_seed(lambda x: x + torch.randn_like(x.mT)),
    "seeded dropout": with_seed(lambda x: functional.dropout(x, 0.3)),
    "seeded draws in place": with_seed(lambda x: x * torch.empty_like(x).uniform_()),
    "a seeded permutation": with_seed(lambda x: x[..., torch.randperm(6)]),
    "a default dtype of the loss's own": with_own_default_dtype,
}


@pytest.mark.parametrize("name", MIDDLES)
def test_it_trains_as_it_does_plainly(pool, name):
    assert_trains_like_plain(pool, through(MIDDLES[name]), Model(), batches(), None, sgd)


def test_a_batch_may_have_any_strides(pool):
    def loss(model, x):
        return model.first(x.unsqueeze_(1).transpose_(2, 3).reshape(-1, 6)).square().mean()

    def given():
        x = torch.arange(144.0).double().sin().view(4, 6, 6)
        return [x.mT, x[:1].expand(4, 6, 6), x.view(6, 4, 6).transpose(0, 1), x.clone()]

    model, batch = Model(), given()[0]
    wanted = plain_outcome(loss, model, given(), sgd)
    graph = piper.capture(loss, model, batch, optimizer=sgd(model))
    assert batch.shape == (4, 6, 6)
    run = pool.launch(piper.compile(graph, piper.split(2)))
    piper_outcome(run, given()).assert_equals(wanted, 1e-9)


def test_the_default_dtype_is_that_of_capture(pool):
    loss, model, given = through(by_default_dtype), Model(), batches()
    with default_dtype(torch.float64):
        wanted = plain_outcome(loss, model, given, sgd)
        plan = piper.compile(piper.capture(loss, model, given[0], optimizer=sgd(model)))
    piper_outcome(pool.launch(plan), given).assert_equals(wanted, 1e-9)


def test_a_generator_that_runs_on_gives_new_numbers_and_is_left_as_it_was(pool):
    generator = torch.Generator().manual_seed(1)
    loss = through(lambda m, x: x + torch.randn(6, dtype=x.dtype, generator=generator))
    model, [batch, _], before = Model(), batches(), generator.get_state()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    run = pool.launch(piper.compile(piper.capture(loss, model, batch, optimizer=optimizer)))
    assert len({run.step(batch).loss for _ in range(3)}) == 3
    assert torch.equal(generator.get_state(), before)
