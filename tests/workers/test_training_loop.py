"""Batches, losses and optimizers as they come in a real loop."""

import copy
import math
from collections import namedtuple

import pytest
import torch
from torch.nn import functional

import piper
from piper import recipe
from piper.errors import BatchError
from piper.testing import without_dropout
from support import models
from support.models import Stack, capture_stack, pairs, squared_error
from support.plain import adam, assert_equal, assert_trains_like_plain, plain_outcome, sgd
from support.strategies import STRATEGIES

PP2_DP2 = STRATEGIES["PP2xDP2"]


def test_uneven_microbatches_and_changing_shapes(pool):
    loss, model, make_batch, _ = models.built_in()
    batches = [make_batch(7, 8), make_batch(8, 5), make_batch(4, 8), make_batch(7, 8)]
    assert_trains_like_plain(pool, loss, model.double(), batches, PP2_DP2)


@pytest.mark.parametrize("weighted", [False, True])
def test_ignored_labels_give_the_mean_over_the_whole_batch(pool, weighted):
    model = Stack()
    model.register_buffer("classes", torch.rand(4, dtype=torch.float64))

    def loss(m, b):
        weight = m.classes if weighted else None
        return functional.cross_entropy(m(b["x"]), b["labels"], weight, label_smoothing=0.1)

    labels = torch.randint(4, (4, 16))
    for row, kept in enumerate([1, 7, 0, 16]):
        labels[row, kept:] = -100
    batch = {"x": pairs(64)["x"], "labels": labels.flatten()}
    assert_trains_like_plain(pool, loss, model, [batch] * 3, PP2_DP2)


def masked_mean(m, b):
    return ((m(b["x"]) - b["y"]).square() * b["mask"]).sum() / b["mask"].sum()


def summed(m, b):
    return functional.mse_loss(m(b["x"]), b["y"], reduction="sum") / 100


@pytest.mark.parametrize(
    ("loss", "loss_weight"), [(masked_mean, lambda batch: batch["mask"].sum()), (summed, "sum")]
)
def test_loss_weight(pool, loss, loss_weight):
    batch = pairs() | {"mask": torch.rand(8, 4) > 0.4}
    batch["mask"][2:4] = False
    assert_trains_like_plain(pool, loss, Stack(), [batch] * 3, PP2_DP2, loss_weight=loss_weight)


def test_a_sum_made_of_a_mean_cross_entropy(pool):
    def loss(m, b):
        return functional.cross_entropy(m(b["x"]), b["labels"]) * (b["labels"] >= 0).sum()

    batch = {"x": pairs()["x"], "labels": torch.tensor([0, 1, -100, -100, 2, -100, 3, 0])}
    assert_trains_like_plain(pool, loss, Stack(), [batch], PP2_DP2, loss_weight="sum")


def test_unsplit_arrays_and_changing_scalars(pool):
    Batch = namedtuple("Batch", "x shared temperature scale")

    def loss(m, b):
        return (m(b.x) @ b.shared[:4] / b.temperature).square().mean() * b.scale

    batches = [Batch(pairs()["x"], pairs()["x"], torch.tensor(1.0 + i), 2 + i) for i in range(3)]
    assert_trains_like_plain(pool, loss, Stack(), batches, PP2_DP2, unsplit="shared")


def test_aux_is_that_of_the_whole_batch(pool):
    def loss(m, b):
        out = m(b["x"])
        return out.square().mean(), {"out": out, "mean": out.mean(0), "y": b["y"], "note": "hi"}

    model, batch = Stack(), pairs(7)
    result = pool.launch(piper.compile(capture_stack(loss, model, batch), PP2_DP2)).step(batch)
    _, wanted = loss(model, batch)
    assert result.aux.pop("note") == wanted.pop("note")
    assert_equal(result.aux, {name: each.detach() for name, each in wanted.items()}, 1e-9, "aux")


@pytest.mark.parametrize("strategy", ["one device", "PP2xDP2", "both ways"])
def test_clipping_uses_the_global_norm_and_counts_tied_weights_once(pool, strategy):
    model, batches = Stack(), [pairs() for _ in range(3)]
    model.layers[3].weight = model.layers[0].weight
    run = assert_trains_like_plain(
        pool, squared_error, model, batches, STRATEGIES[strategy], sgd, clip_norm=0.01
    )
    norm = math.hypot(*(each.norm() for each in run.gradients(batches[0]).values()))
    assert norm > 0.01
    assert run.step(batches[0]).grad_norm == pytest.approx(norm, rel=1e-9)


class Counting(torch.optim.Optimizer):
    """Keeps state in its groups and in an attribute, and has a constructor of its own."""

    def __init__(self, parameters, gain):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})
        self.gain = gain

    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for p in group["params"]:
                p.data = p.data - group["lr"] * self.gain * group["steps"] * p.grad


def grouped(model):
    groups = [
        {"params": model.layers[0].parameters(), "lr": 0.3},
        {"params": model.layers[1:].parameters()},
    ]
    return torch.optim.Adagrad(groups, lr=0.05, initial_accumulator_value=0.1)


@pytest.mark.parametrize("optimizer", [grouped, lambda model: Counting(model.parameters(), 2.0)])
def test_the_users_own_optimizer(pool, optimizer):
    assert_trains_like_plain(pool, squared_error, Stack(), [pairs()] * 3, PP2_DP2, optimizer)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_and_earlier_optimizer_state_take_effect(pool):
    def start():
        torch.manual_seed(1)
        model = Stack()
        optimizer = adam(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return model, optimizer, scheduler

    def plain_step(model, optimizer):
        optimizer.zero_grad()
        squared_error(model, batch).backward()
        optimizer.step()

    batch, ours, plain = pairs(), start(), start()
    for model, optimizer, _ in (ours, plain):
        plain_step(model, optimizer)
    run = pool.launch(piper.compile(capture_stack(model=ours[0], optimizer=ours[1]), PP2_DP2))
    for _ in range(3):
        run.step(batch)
        plain_step(*plain[:2])
        ours[2].step()
        plain[2].step()
    wanted = {name: each.detach() for name, each in plain[0].named_parameters()}
    assert_equal(run.parameters(), wanted, 1e-9, "weights")
    assert run.step_count == 3


def test_a_bad_batch_is_refused_and_the_run_goes_on(pool):
    model, batch = Stack(), pairs()
    run = pool.launch(piper.compile(capture_stack(model=model), PP2_DP2))
    for bad, message in [
        (pairs(0), "has no rows"),
        ({"x": batch["x"]}, r"captured with \['x', 'y'\]"),
        ({"x": batch["x"], "y": batch["y"][:4]}, "x has 8, y has 4"),
    ]:
        with pytest.raises(BatchError, match=message):
            run.step(bad)
    with pytest.raises(piper.PiperError, match="does not export"):
        run.step(pairs(width=5))
    assert run.step(batch).loss == pytest.approx(squared_error(model, batch).item())


def test_calibration_changes_nothing(pool):
    model, batches = Stack(), [pairs() for _ in range(3)]
    run = pool.launch(piper.compile(capture_stack(model=model, optimizer=adam(model)), PP2_DP2))
    for batch in batches:
        run.calibrate(steps=1)
        run.step(batch)
    wanted = plain_outcome(squared_error, model, batches, adam).weights
    assert_equal(run.parameters(), wanted, 1e-9, "weights")


def test_dropout_differs_by_piece_layer_step_and_seed_but_not_by_schedule(pool):
    def loss(m, b):
        masks = []
        for i in range(4):
            with piper.annotate("LAYER"):
                masks.append(functional.dropout(torch.ones_like(b["x"]), 0.5))
                h = m.layers[i](b["x"] * masks[-1])
        return h.mean(), torch.stack(masks, 1)

    def masks(strategy, seed=0):
        graph = capture_stack(loss, Stack(64), batch, seed=seed)
        run = pool.launch(piper.compile(graph, STRATEGIES[strategy]))
        return torch.stack([run.step(batch).aux for _ in range(2)])

    batch = pairs(4, 64)
    first = masks("PP2")
    assert len(first.flatten(0, 2).unique(dim=0)) == 2 * 4 * 4
    assert torch.equal(first, masks("DP2"))
    assert not torch.equal(first, masks("PP2", seed=1))


def test_check_turns_dropout_off_and_leaves_the_model_alone(pool):
    loss, model, make_batch, tags = models.gpt2(dropout=0.1)
    batch, before = make_batch(), copy.deepcopy(model.state_dict())
    graph = piper.capture(loss, model, batch, optimizer=adam(model), tags=tags, clip_norm=0.1)
    plan = without_dropout(piper.compile(graph, PP2_DP2), batch)
    report = pool.check(plan, batch)
    assert report.ok, report
    assert report.tolerance == 1e-5
    assert report.gradients.keys() == dict(model.named_parameters()).keys()
    assert_equal(model.state_dict(), before, 0, "weights")
    assert all(each.grad is None for each in model.parameters())


def test_check_finds_a_loss_that_was_wrongly_declared_a_mean(pool):
    batch = pairs()
    plan = piper.compile(capture_stack(summed, loss_weight="mean"), recipe(microbatches=2))
    report = pool.check(plan, batch)
    assert not report.ok
    assert max(report.gradients.values()) == pytest.approx(0.5)
    assert "DIFFERS" in repr(report)
