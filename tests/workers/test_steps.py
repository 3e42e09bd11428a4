"""`run.steps`, which prepares the next batch during a step, and large batches in shared memory."""

import itertools

import pytest
import torch
from torch.nn import functional

import piper
from piper import recipe
from piper.errors import BatchError, CaptureError, LaunchError
from piper.runtime.control import rpc, shared_memory
from piper.runtime.driver import preparation
from support.models import Stack, capture_stack, pairs
from support.plain import adam, assert_equal
from support.twins import TWINS, text

PP2_DP2 = recipe(pp=2, dp=2, microbatches=2, over="LAYER")


@pytest.fixture
def all_shared(monkeypatch):
    monkeypatch.setattr(shared_memory, "LEAST_BYTES", 1)


@pytest.fixture(scope="module")
def plan():
    return piper.compile(capture_stack(), recipe(dp=2))


def one_by_one(run, batches):
    return map(run.step, batches)


def test_whatever_the_body_does_the_results_are_those_of_a_loop_over_step(
    pool, tmp_path, all_shared
):
    def loss(m, b):
        return functional.cross_entropy(m(b["x"]), b["labels"], m.classes) * b["scale"]

    def train(loop):
        torch.manual_seed(0)
        model, scale = Stack(), torch.tensor(1.0)
        model.register_buffer("classes", torch.rand(4, dtype=torch.float64))
        batches = [
            {"x": pairs()["x"], "labels": torch.randint(4, (8,)), "scale": scale} for _ in range(8)
        ]
        optimizer = adam(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        graph = capture_stack(loss, model, batches[0], optimizer=optimizer)
        run, losses = pool.launch(piper.compile(graph, PP2_DP2)), []
        bodies = [
            lambda: (losses.append(run.evaluate(batches[0]).loss), run.save(tmp_path)),
            lambda: model.classes[0].add_(1),
            lambda: scale.mul_(2),
            lambda: batches[4].update(x=batches[0]["x"]),
            lambda: run.load(tmp_path),
            lambda: run.switch(piper.compile(graph, recipe(microbatches=2))),
            lambda: run.set_parameters({"classes": torch.ones(4)}),
            lambda: None,
        ]
        for body, result in zip(bodies, loop(run, batches), strict=True):
            losses.append(result.loss)
            scheduler.step()
            body()
        return losses, run.parameters()

    (losses, weights), wanted = train(piper.Run.steps), train(one_by_one)
    assert losses == wanted[0]
    assert_equal(weights, wanted[1], 0, "weights")


@pytest.mark.parametrize("framework", TWINS)
def test_a_loader_may_reuse_its_arrays(pool, x64, framework, all_shared):
    twin = TWINS[framework]
    batches, reused = [twin.batch(text(seed)) for seed in range(3)], twin.batch(text())

    def loader():
        for batch in batches:
            for name in batch:
                reused[name][:] = batch[name]
            yield reused

    run = pool.launch(twin.plan(recipe(dp=2)))
    losses = [result.loss for result in run.steps(loader())]
    assert losses == pytest.approx(twin.plain(twin.loss, batches).losses, rel=1e-9)


def test_each_batch_is_prepared_once_during_the_step_before(pool, plan, monkeypatch):
    run, events, prepare = pool.launch(plan), [], preparation.PreparedBatch.__init__

    def noting(*arguments):
        events.append(("prepared", run.step_count))
        prepare(*arguments)

    monkeypatch.setattr(preparation.PreparedBatch, "__init__", noting)
    events += (("result", run.step_count) for _ in run.steps(pairs() for _ in range(3)))
    assert [name for name, _ in events] == ["prepared"] * 2 + ["result", "prepared"] + [
        "result"
    ] * 2
    assert [count for name, count in events if name == "prepared"] == [0, 1, 2]


def test_an_error_in_the_next_batch_waits_for_its_turn(pool, plan):
    def failing():
        yield pairs()
        raise OSError("the disk is gone")

    def calling():
        yield pairs()
        yield run.parameters()

    run = pool.launch(plan)
    for batches, error, message in [
        (failing(), OSError, "the disk is gone"),
        ([pairs(), pairs(0)], BatchError, "has no rows"),
        (calling(), LaunchError, r"run\.parameters was called from within run\.steps"),
    ]:
        steps, before = run.steps(batches), run.step_count
        assert next(steps).loss > 0
        with pytest.raises(error, match=message):
            next(steps)
        assert run.step_count == before + 1
    with pytest.raises(BatchError, match="iterable of batches, such as a DataLoader, not dict"):
        run.steps(pairs())


def test_a_loop_that_is_left_trains_no_further_and_loses_no_batch(pool, plan):
    batches = [pairs() for _ in range(4)]
    wanted = [result.loss for result in one_by_one(pool.launch(plan), batches)]
    run, loader = pool.launch(plan), iter(batches)
    losses = [result.loss for result in itertools.islice(run.steps(loader), 2)]
    assert run.step_count == 2
    assert losses + [result.loss for result in run.steps(loader)] == wanted


def test_python_values_that_the_body_changes_are_seen(pool):
    settings = {"scale": 1.0, "power": 1}

    def loss(m, b):
        return m(b["x"]).square().mean() * settings["scale"]

    def weight(batch):
        return batch["x"].abs().sum() ** settings["power"]

    batch = pairs()
    run = pool.launch(piper.compile(capture_stack(loss, loss_weight=weight), recipe(dp=2)))
    steps = run.steps([batch] * 3)
    next(steps)
    settings["power"] = 3
    wanted = run.evaluate(batch).loss
    assert next(steps).loss == pytest.approx(wanted, rel=1e-12)
    settings["scale"] = 2.0
    with pytest.raises(CaptureError, match="has changed since capture"):
        next(steps)


def test_a_large_batch_is_not_pickled_and_stays_as_it_was(pool, monkeypatch):
    def loss(m, b):
        return m(b["x"].mul(2).relu()).square().mean()

    model, batch = Stack(), {"x": pairs(2**15)["x"].T.contiguous().T}
    run = pool.launch(piper.compile(capture_stack(loss, model, batch), recipe(dp=2)))
    run.step(batch)
    run.write_back()
    sizes, encode, before = [], rpc.encode, batch["x"].clone()
    monkeypatch.setattr(rpc, "encode", lambda m: sizes.append(len(frame := encode(m))) or frame)
    assert run.step(batch).loss == pytest.approx(loss(model, batch).item(), rel=1e-12)
    assert sizes and max(sizes) < 10_000 and torch.equal(batch["x"], before)
