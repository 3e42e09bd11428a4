"""`save`, `load`, `switch` and `load_checkpoint`."""

import json
import os
import pickle
import random
import shutil
from collections import Counter

import jax
import numpy as np
import optax
import pytest
import torch

import piper
from piper import recipe
from piper.errors import CheckpointError, LaunchError
from piper.runtime.checkpoint import saving
from support import jax_models, models, twins
from support.plain import assert_equal
from support.strategies import STRATEGIES
from support.twins import RATE, TWINS, text

ZERO_3 = STRATEGIES["ZeRO-3"]
OTHERS = {"PP4": STRATEGIES["PP4"], "TP2": recipe(tp=2), "one device": recipe()}


class Loop:
    """A training loop with a cosine schedule, as each framework's users write it."""

    def __init__(self, twin, seed=0):
        self.twin, self.model, self.scheduler = twin, twin.model(twins.arrays(seed)), None
        if twin.name == "torch":
            groups = [
                [p for n, p in self.model.items() if (n == "table") == x] for x in (True, False)
            ]
            decays = [{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}]
            self.optimizer = torch.optim.AdamW(decays, lr=RATE)
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 12)
        else:
            self.optimizer = optax.adamw(optax.cosine_decay_schedule(RATE, 12))
            self.state = self.optimizer.init(self.model)

    def plan(self, strategy):
        return self.twin.plan(strategy, self.twin.tied, None, self.model, self.optimizer)

    def on(self, run, steps):
        for step in steps:
            run.step(self.twin.batch(text(step)))
            if self.scheduler:
                self.scheduler.step()

    def plainly(self, steps):
        for batch in (self.twin.batch(text(step)) for step in steps):
            if self.scheduler:
                self.optimizer.zero_grad()
                self.twin.tied(self.model, batch).backward()
                self.optimizer.step()
                self.scheduler.step()
            else:
                gradients = jax.jit(jax.grad(self.twin.tied))(self.model, batch)
                updates, self.state = self.optimizer.update(gradients, self.state, self.model)
                self.model = optax.apply_updates(self.model, updates)
        return self

    def save(self, run, folder):
        run.save(folder, self.scheduler.state_dict() if self.scheduler else None)

    def resume(self, extra):
        if self.scheduler:
            self.scheduler.load_state_dict(extra)

    def load_plainly(self, folder):
        loaded = piper.load_checkpoint(folder, self.model, self.optimizer)
        self.model, self.state = loaded.model, loaded.optimizer
        self.resume(loaded.extra)
        return self

    def everything(self):
        found = self.twin.named(self.model)
        if not self.scheduler:
            return found | jax_models.by_name(self.state)
        for name, parameter in self.model.items():
            found |= {f"{name} {k}": v for k, v in self.optimizer.state.get(parameter, {}).items()}
        return found | {"lr": torch.tensor(self.scheduler.optimizer.param_groups[1]["lr"])}


def test_five_steps_a_save_and_five_under_another_strategy_are_ten(pool, twin, tmp_path):
    wanted, first = Loop(twin).plainly(range(10)).everything(), Loop(twin)
    run = pool.launch(first.plan(ZERO_3))
    first.on(run, range(5))
    first.save(run, tmp_path / "five")
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".safetensors"}
    assert len(list(tmp_path.rglob("device-*"))) == 4

    for name, strategy in OTHERS.items():
        loop = Loop(twin, seed=1)
        run = pool.launch(loop.plan(strategy))
        loop.resume(run.load(tmp_path / "five"))
        loop.on(run, range(run.step_count, 10))
        loop.save(run, tmp_path / "ten")
        assert_equal(Loop(twin, 2).load_plainly(tmp_path / "ten").everything(), wanted, 1e-9, name)

    plain = Loop(twin, 3).load_plainly(tmp_path / "five").plainly(range(5, 10))
    assert_equal(plain.everything(), wanted, 1e-9, "the plain loop")


def test_switching_at_every_step_keeps_the_workers_and_the_numbers(pool, twin, tmp_path):
    strategies = [ZERO_3, recipe(tp=2, dp=2, zero=1), *OTHERS.values(), ZERO_3]
    loop, processes = Loop(twin), dict(pool.workers.ranks.processes.children)
    graph = loop.plan(None).graph
    run = pool.launch(piper.compile(graph))
    for step, strategy in enumerate(strategies):
        run.switch(plan := piper.compile(graph, strategy))
        loop.on(run, [step])
    assert run.plan is plan and run._workers.ranks.processes.children == processes
    loop.save(run, tmp_path)
    wanted = Loop(twin).plainly(range(len(strategies))).everything()
    assert_equal(Loop(twin, 1).load_plainly(tmp_path).everything(), wanted, 1e-9, "state")


def test_a_switch_to_more_devices_or_to_another_model():
    graph, batch = models.capture_stack(), models.pairs()
    with piper.launch(piper.compile(graph), "cpu") as run:
        run.step(batch)
        before = run.parameters()
        with pytest.raises(
            CheckpointError, match=r"layers.0.weight as float64\[4, 4\], not .*\[2, 2\]"
        ):
            other = models.capture_stack(model=models.Stack(2), batch=models.pairs(width=2))
            run.switch(piper.compile(other))
        with pytest.raises(LaunchError, match="synthetic"):
            run.switch(piper.compile(piper.synthetic(2)))
        run.switch(piper.compile(graph, recipe(dp=2, zero=3)))
        assert_equal(run.parameters(), before, 0, "weights")
        assert run.step(batch).loss > 0 and run.step_count == 2


def test_statistics_dropout_and_an_optimizers_own_counters_go_on(pool, tmp_path):
    class Slowing(torch.optim.SGD):
        def step(self):
            self.calls = getattr(self, "calls", 0) + 1
            for group in self.param_groups:
                group["count"] = group.get("count", 0) + 1
                for p in group["params"]:
                    own = self.state[p].setdefault("own", {"n": 0, "sums": [torch.zeros_like(p)]})
                    own["n"] += 1
                    own["sums"][0] += p.grad
                    p.data -= 0.1 * own["sums"][0] / (own["n"] + group["count"] + self.calls)

    def start(seed):
        torch.manual_seed(seed)
        model = models.Stack()
        model.layers[1] = torch.nn.Sequential(torch.nn.BatchNorm1d(4).double(), torch.nn.Dropout())
        graph = models.capture_stack(model=model, optimizer=Slowing(model.parameters()), seed=seed)
        return pool.launch(piper.compile(graph, STRATEGIES["ZeRO-3"]))

    batch, run = models.pairs(16), start(0)
    run.step(batch)
    run.save(tmp_path)
    wanted = [run.step(batch).loss for _ in range(2)], run.buffers()
    run = start(1)
    run.load(tmp_path)
    assert [run.step(batch).loss for _ in range(2)] == wanted[0]
    assert_equal(run.buffers(), wanted[1], 0, "buffers")


@pytest.mark.usefixtures("x64")
def test_a_stack_is_one_array_however_its_rows_were_divided(pool, tmp_path):
    batches, optimizer = [jax_models.pairs(i) for i in range(3)], optax.adam(0.1)
    model = jax_models.stacked()
    graph = piper.capture(jax_models.scanned, model, batches[0], optimizer=optimizer)
    run = pool.launch(piper.compile(graph, ZERO_3))
    for batch, strategy in zip(batches, (recipe(), STRATEGIES["PP4"], ZERO_3), strict=True):
        run.step(batch)
        run.save(tmp_path)
        run = pool.launch(piper.compile(graph, strategy))
        run.load(tmp_path)
    wanted = jax_models.plain_outcome(jax_models.scanned, model, batches, optimizer).weights
    assert_equal(jax_models.by_name(piper.load_checkpoint(tmp_path, model).model), wanted, 1e-9, "")
    assert json.loads((tmp_path / "checkpoint.json").read_text())["arrays"]["w"]["shape"] == [
        4,
        4,
        4,
    ]


@pytest.fixture
def saved(pool, tmp_path):
    twin = TWINS["torch"]
    run = pool.launch(twin.plan(recipe(dp=2, zero=3)))
    run.step(twin.batch(text()))
    run.save(tmp_path / "saved")
    run.step(twin.batch(text()))
    return run, tmp_path / "saved"


def test_extra_comes_back_as_it_was_and_is_never_pickled(saved, monkeypatch):
    run, folder = saved
    extra = {
        "python": random.getstate(),
        "milestones": Counter({3: 1}),
        "odd": [float("inf"), None, b"\x00", {(1, 2): {True}}, 2**70, {"tuple": 1}],
    }
    arrays = [torch.get_rng_state(), np.random.get_state()[1], np.float32(2), torch.ones(2) * 1j]
    run.save(folder, (extra, arrays))
    with pytest.raises(CheckpointError, match=r"extra\['loader'\] is of type range"):
        run.save(folder, {"loader": range(3)})
    got, got_arrays = run.load(folder)
    assert got == extra and type(got["milestones"]) is Counter
    for ours, theirs in zip(got_arrays, arrays, strict=True):
        assert type(ours) is type(theirs) and ours.dtype == theirs.dtype and (ours == theirs).all()
    monkeypatch.setattr(pickle, "loads", None)
    assert piper.load_checkpoint(folder, TWINS["torch"].model()).extra[0] == extra


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def rewrite(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def test_a_damaged_checkpoint_is_refused_by_name_and_the_run_goes_on(saved):
    run, folder = saved
    before, copy = run.parameters(), folder.with_name("copy")
    for name, damage, message in [
        ("device-1*", flip_a_bit, "device-1.safetensors has changed"),
        ("device-0*", lambda path: os.truncate(path, 100), "device-0.safetensors has 100 bytes"),
        ("driver*", os.remove, "driver.safetensors cannot be read"),
        ("*.json", lambda path: os.truncate(path, 100), "checkpoint.json cannot be read"),
        ("*.json", rewrite('"step_count": 1', '"step_count": 7'), "checkpoint.json has changed"),
        ("*.json", rewrite('"version": 3', '"version": 4'), "format version 4"),
        ("*.json", lambda path: path.write_text("[]"), "not in the format"),
        ("*.json", os.remove, "no checkpoint in"),
    ]:
        shutil.rmtree(copy, ignore_errors=True)
        damage(next(shutil.copytree(folder, copy).rglob(name)))
        with pytest.raises(CheckpointError, match=message):
            run.load(copy)
    assert_equal(run.parameters(), before, 0, "weights")
    assert run.step_count == 2


def test_a_checkpoint_of_something_else_is_refused_by_name(pool, saved, x64):
    folder, twin, values = saved[1], TWINS["torch"], twins.arrays()

    def refused(message, model, optimizer, twin=twin):
        run = pool.launch(twin.plan(None, None, None, model, optimizer))
        before = twin.named(run.parameters())
        with pytest.raises(CheckpointError, match=message):
            run.load(folder)
        assert_equal(twin.named(run.parameters()), before, 0, "weights")

    refused("lacks new", twin.model(values | {"new": np.ones(2)}), None)
    refused("as float64.*not float32", twin.model().float(), None)
    refused("AdamW, not SGD", model := twin.model(), torch.optim.SGD(model.parameters()))
    refused("is in parameter group 0", model, torch.optim.AdamW([model["head"]]))
    refused("AdamW, not of optax", None, None, TWINS["jax"])


@pytest.mark.parametrize("exists", [True, False])
def test_a_save_that_fails_at_any_point_leaves_the_old_or_the_new(saved, monkeypatch, exists):
    run, folder = saved
    folder, seen = folder if exists else folder.with_name("new"), set()
    flush = saving.tensors.flush
    for allowed in range(7):
        calls = iter(range(allowed))

        def failing(path, calls=calls):
            if next(calls, None) is None:
                raise OSError("No space left on device")
            flush(path)

        with monkeypatch.context() as patch:
            patch.setattr(saving.tensors, "flush", failing)
            try:
                run.save(folder)
            except CheckpointError as error:
                assert "No space left" in str(error)
        model = TWINS["torch"].model()
        seen.add(piper.load_checkpoint(folder, model).step_count if folder.exists() else None)
    assert seen == {1 if exists else None, 2}
    assert len(list(folder.iterdir())) == 2 and not list(folder.parent.glob(".*"))


def test_a_worker_that_cannot_write_does_not_end_the_run(saved, monkeypatch):
    run, folder = saved
    monkeypatch.setattr(saving.PendingSave, "file", lambda draft, name: f"missing/{name}")
    with pytest.raises(CheckpointError, match=r"cannot be written(.|\n)*The run goes on"):
        run.save(folder)
    run.load(folder)
    assert run.step_count == 1
