"""Models that are not a chain of float tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import piper
from piper import annotate, recipe
from piper.frontends.pytorch.optim.optimizers import OptimizerSpec
from support import mixed_precision
from support.custom_ops import reverse_gradient
from support.models import Stack, capture_stack, pairs, squared_error
from support.plain import assert_equal, assert_trains_like_plain, sgd
from support.strategies import STRATEGIES


def skips(m, b):
    first = m.layer(0, b["x"])
    return (m.layer(3, m.layer(2, m.layer(1, first)) + first) * first).mean()


def branches(m, b):
    left, right = m.layer(1, m.layer(0, b["x"])), m.layer(3, m.layer(2, b["y"]))
    return (left * right).mean()


def a_term_from_every_layer(m, b):
    x, total = b["x"], 0
    for i in range(4):
        x = m.layer(i, x)
        total = total + x.square().mean() * (i + 1)
    return total + 0.01 * m.layers[0].weight.square().sum()


def odd_values_cross(m, b):
    with annotate("LAYER"):
        h = m.layers[0](b["x"])
        mask, index, turned, wide = h > 0, h.argmax(1), h.t(), h[:, :1].expand(-1, 4)
        short, nothing = (b["x"] * 3).to(torch.int16), h[:, :0]
    h = m.layer(3, m.layer(2, m.layer(1, turned.t()))) * mask + wide + short
    return torch.cat([h, nothing], 1).gather(1, index[:, None]).mean()


def one_layer_used_twice(m, b):
    return m.layer(0, m.layer(3, m.layer(2, m.layer(1, m.layer(0, b["x"]))))).square().mean()


def unused_and_detached(m, b):
    h = m.layer(1, m.layer(0, b["x"]))
    with annotate("LAYER"):
        h = h @ m.layers[0].weight.detach() + torch.zeros_like(m.layers[2].bias)
        h = h.sin().type_as(m.layers[2].weight)
    return m.layer(3, h).square().mean()


def no_grad_spans_tags(m, b):
    with torch.no_grad():
        target = m.layer(1, m.layer(0, b["y"]))
    return (m.layer(3, m.layer(0, b["x"])) - target).square().mean()


def in_place_across_regions(m, b):
    filled = torch.zeros_like(b["x"])
    h, column = b["x"] * 1, filled[:, 1]
    for i in range(4):
        with annotate("LAYER"):
            h += m.layers[i](h.clone())
            filled[:, i] = h[:, i]
            h = functional.relu(h + 1, inplace=True) * 0.5
    with torch.no_grad():
        h.clamp_(max=0.4)
    return (filled * column[:, None]).mean() + h.unsqueeze_(0).square().mean()


def transposed_base_changes(m, b):
    with annotate("LAYER"):
        base = m.layers[0](b["x"]).t() * 2
        first = base[1:3]
    with annotate("LAYER"):
        base.t().view(-1)[::2].mul_(3)
    return m.layer(3, m.layer(2, base.t())).mean() + first.square().mean()


def constants(m, b):
    scale = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.float64)
    scale[0] = 5
    return m.layer(3, m.layer(2, m.layer(1, m.layer(0, b["x"] * scale))) * scale * m.plain).mean()


def weight_turned_early(m, b):
    turned = m.layers[3].weight.t()
    h = m.layer(2, m.layer(1, m.layer(0, b["x"])))
    with annotate("LAYER"):
        return (h @ turned).square().mean()


def custom_operator(m, b):
    return m.layer(3, m.layer(2, reverse_gradient(m.layer(1, m.layer(0, b["x"]))))).square().mean()


@pytest.mark.parametrize("strategy", ["PP4", "split backward"])
@pytest.mark.parametrize(
    "loss",
    [
        skips,
        branches,
        a_term_from_every_layer,
        odd_values_cross,
        one_layer_used_twice,
        unused_and_detached,
        no_grad_spans_tags,
        in_place_across_regions,
        transposed_base_changes,
        constants,
        weight_turned_early,
        custom_operator,
    ],
)
def test_equals_the_plain_run(pool, loss, strategy):
    if loss is no_grad_spans_tags and strategy == "split backward":
        strategy = "PP2xDP2"  # its first stage has no backward pass to split
    model = Stack()
    model.plain = torch.arange(4.0, dtype=torch.float64) + 1
    batches = [pairs() for _ in range(3)]
    assert_trains_like_plain(pool, loss, model, batches, STRATEGIES[strategy])


def test_a_weight_lives_where_its_view_is_used():
    graph = piper.compile(capture_stack(weight_turned_early), STRATEGIES["PP4"]).graph
    assert {n.devices for n in graph.nodes if "layers.3.weight" in n.weights} == {(3,)}


def test_a_frozen_stage_is_unchanged_and_has_no_backward(pool):
    model = Stack()
    model.layers[:2].requires_grad_(False)
    model.layers[2].bias.requires_grad_(False)
    run = assert_trains_like_plain(pool, squared_error, model, [pairs()] * 3, STRATEGIES["PP2xDP2"])
    assert torch.equal(run.parameters()["layers.0.weight"], model.layers[0].weight)
    assert not run.plan.graph.select(piper.where(PP=0, PASS="B"))


def test_autocast_keeps_its_precision(pool):
    def loss(m, b):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.cross_entropy(m(b["x"]), b["y"].argmax(1))

    model, batch = Stack().float(), {name: each.float() for name, each in pairs().items()}
    plan = piper.compile(capture_stack(loss, model, batch), recipe(pp=2, over="LAYER"))
    loss(model, batch).backward()
    wanted = {name: each.grad for name, each in model.named_parameters()}
    assert_equal(pool.launch(plan).gradients(batch), wanted, 1e-6, "gradients")


@pytest.mark.filterwarnings("ignore:Mismatch dtype")  # of the plain step
@pytest.mark.parametrize("middle", [*mixed_precision.MIDDLES, *mixed_precision.RECURRENT])
def test_the_casts_of_compute_dtype_are_those_of_autocast(pool, middle):
    loss, model, x = mixed_precision.loss_with(middle), mixed_precision.Mixer(), torch.randn(8, 8)
    graph = piper.capture(loss, model, x, optimizer=sgd(model), compute_dtype="bfloat16")
    run, wanted = pool.launch(piper.compile(graph)), mixed_precision.plain_gradients(loss, model, x)
    # The backward pass may round its sums in another order, which shows in bfloat16's last bit.
    assert_equal(run.gradients(x), wanted, torch.finfo(torch.bfloat16).eps, "gradients")
    with torch.autocast("cpu", torch.bfloat16):
        assert run.step(x).loss == pytest.approx(loss(model, x).item(), rel=1e-6)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        block = [
            nn.Conv1d(2, 2, 2, padding=1, bias=False),
            nn.BatchNorm1d(2),
            nn.ReLU(inplace=True),
        ]
        self.blocks = nn.Sequential(*(nn.Sequential(*copy.deepcopy(block)) for _ in range(3)))
        self.blocks.append(nn.InstanceNorm1d(2, affine=True, track_running_stats=True))
        self.register_buffer("average", torch.zeros(2), persistent=False)
        self.register_buffer("latest", torch.zeros(2))

    def forward(self, x):
        x = self.blocks(x.unflatten(1, (2, 2))).sin()
        with torch.no_grad():
            self.average.mul_(0.5).add_(x.mean((0, 2)))
        self.latest = x.detach().amax((0, 2))
        return x.flatten(1)[:, :4]


@pytest.mark.parametrize("strategy", ["PP2xDP2", "both ways"])
def test_buffers_end_as_after_a_plain_loop_over_the_microbatches(pool, strategy):
    model, batch = Normalised().double(), pairs()
    graph = piper.capture(
        squared_error, model, batch, optimizer=sgd(model), tags={"LAYER": "blocks.*"}
    )
    run = pool.launch(piper.compile(graph, STRATEGIES[strategy]))
    run.calibrate(steps=1)
    run.gradients(batch)
    assert_equal(
        run.buffers(), {n: dict(model.named_buffers())[n] for n in run.buffers()}, 0, "before"
    )

    optimizer = sgd(model)
    for _ in range(2):
        run.step(batch)
        optimizer.zero_grad()
        for start in range(0, 8, 2):
            piece = {name: each[start : start + 2] for name, each in batch.items()}
            (squared_error(model, piece) / 4).backward()
        optimizer.step()
    buffers = dict(model.named_buffers())
    assert buffers.pop("blocks.3.num_batches_tracked") == 0  # InstanceNorm never counts
    assert_equal(run.buffers(), buffers, 1e-9, "buffers")
    assert_equal(
        run.parameters(), {n: p.detach() for n, p in model.named_parameters()}, 1e-9, "weights"
    )


def test_state_that_the_loss_reads_trains_unsplit_and_is_refused_split(pool):
    model = Stack()
    model.layers[1] = nn.utils.parametrizations.spectral_norm(model.layers[1])
    model.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def loss(m, b):
        m.count += 1
        return squared_error(m, b) * m.count.clone()

    model.layers[1].eval()
    assert_trains_like_plain(pool, loss, model, [pairs()] * 3, recipe(pp=2, over="LAYER"))
    with pytest.raises(piper.PiperError, match="both changes and uses count"):
        piper.compile(capture_stack(loss, model), piper.split(2))


def test_a_recurrent_model_in_float32(pool):
    model, batch = nn.LSTM(4, 4, batch_first=True), torch.randn(8, 3, 4)
    graph = piper.capture(lambda m, x: m(x)[0].square().mean(), model, batch, optimizer=sgd(model))
    assert pool.check(piper.compile(graph, recipe(microbatches=2)), batch).ok


def test_float32_state_of_16_bit_weights_keeps_its_bits():
    parameter = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer, state = torch.optim.SGD([parameter]), torch.full((2,), 1 + 2**-20)
    optimizer.state[parameter]["master"] = state
    built = OptimizerSpec.of(optimizer, {id(parameter): "w"}, ["w"]).build({"w": parameter})
    assert torch.equal(built.state[parameter]["master"], state)


def test_what_changes_after_capture_or_shares_memory_is_refused(pool):
    model = Stack()
    run = pool.launch(piper.compile(capture_stack(model=model)))
    with pytest.raises(
        piper.errors.BatchError, match=r"cannot take a microbatch of x float64\[8, 5\]"
    ):
        run.step(pairs(width=5))
    model.layers[2].bias.requires_grad_(False)
    with pytest.raises(piper.PiperError, match=r"layers.2.bias has been frozen since capture"):
        run.step(pairs())
    model.layers[1].weight = nn.Parameter(model.layers[0].weight.data.T)
    with pytest.raises(piper.PiperError, match=r"layers.0.weight and layers.1.weight share memory"):
        capture_stack(model=model)
