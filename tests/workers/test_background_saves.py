"""`run.save(folder, background=True)`."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import piper
from piper import recipe
from piper.errors import CheckpointError, WorkerError
from piper.runtime.checkpoint import saving
from piper.runtime.driver import background_save
from support.models import Stack, capture_stack, pairs
from support.plain import assert_equal
from support.slow_disk import SlowDisk, until
from support.twins import TWINS, text

pytestmark = pytest.mark.slow

ZERO_3 = recipe(dp=2, zero=3)
TORCH = TWINS["torch"]
FULL = r"save of step 2 to .* has failed in the background(.|\n)*No space left"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.safetensors")}


def step_in(folder):
    return piper.load_checkpoint(folder, TORCH.model()).step_count


def test_it_holds_the_state_at_the_call_and_needs_no_further_call(pool, twin, tmp_path):
    batch, folder = twin.batch(text()), tmp_path / "later"
    run, extra = pool.launch(twin.plan(ZERO_3)), {"seen": [1], "counts": torch.ones(2)}
    run.step(batch)
    run.save(tmp_path / "at once", extra)
    disk = SlowDisk(run, tmp_path / "gate")
    save = run.save(folder, extra, background=True)
    extra["seen"].append(2)
    extra["counts"] += 1
    losses = [run.step(batch).loss for _ in range(3)]
    assert not save.done() and not folder.exists() and "under way" in repr(save)
    disk.go_on()
    until(save.done)
    assert files_of(folder) == files_of(tmp_path / "at once")
    assert run.load(folder)["seen"] == [1] and run.step_count == save.step_count == 1
    assert [run.step(batch).loss for _ in range(3)] == losses


def test_statistics_and_the_optimizers_settings_are_those_at_the_call(pool, tmp_path):
    def made():
        model = torch.nn.Sequential(Stack(), torch.nn.BatchNorm1d(4)).double()
        return model, torch.optim.Adam(model.parameters(), lr=torch.tensor(0.5))

    model, optimizer = made()
    graph = piper.capture(lambda m, b: m(b["x"]).sin().mean(), model, pairs(), optimizer=optimizer)
    run = pool.launch(piper.compile(graph))
    run.step(pairs())
    wanted, disk = run.parameters() | run.buffers(), SlowDisk(run, tmp_path / "gate", [0])
    save = run.save(tmp_path / "saved", background=True)
    optimizer.param_groups[0]["lr"].fill_(0.25)
    run.step(pairs())
    disk.go_on()
    save.wait()
    loaded = piper.load_checkpoint(tmp_path / "saved", *made())
    assert_equal(loaded.model.state_dict(), wanted, 0, "state")
    assert loaded.optimizer.param_groups[0]["lr"] == 0.5


@pytest.fixture
def under_way(pool, tmp_path):
    """A run whose folder has step 1, and whose save of step 2 waits for the disk."""
    run, folder = pool.launch(TORCH.plan(ZERO_3)), tmp_path / "saved"
    run.step(TORCH.batch(text()))
    run.save(folder)
    run.step(TORCH.batch(text()))
    disk = SlowDisk(run, tmp_path / "gate")
    return run, folder, disk, run.save(folder, background=True)


CALLS = {
    "wait": lambda run, save: save.wait(),
    "save": lambda run, save: run.save(save.folder.with_name("other")),
    "save in the background": lambda run, save: run.save(save.folder, background=True).wait(),
    "load": lambda run, save: run.load(save.folder),
    "load_checkpoint": lambda run, save: step_in(save.folder),
    "switch": lambda run, save: run.switch(run.plan),
    "close": lambda run, save: run.close(),
}


@pytest.mark.parametrize("call", CALLS)
def test_calls_that_wait_for_it(under_way, call):
    run, folder, disk, save = under_way
    threading.Timer(0.3, disk.go_on).start()
    CALLS[call](run, save)
    assert save.done() and step_in(folder) == 2 and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("call", [*CALLS, "step"])
def test_a_failure_is_raised_once_and_leaves_the_earlier_checkpoint(under_way, call):
    run, folder, disk, save = under_way
    disk.fill_up()
    until(save.done)
    with pytest.raises(CheckpointError, match=FULL):
        run.step(TORCH.batch(text())) if call == "step" else CALLS[call](run, save)
    assert run.step_count == 2 and step_in(folder) == 1 and len(list(folder.iterdir())) == 2
    run.step(TORCH.batch(text()))
    run.save(folder, background=True).wait()
    assert step_in(folder) == 3
    with pytest.raises(CheckpointError, match=FULL):
        save.wait()


def test_a_failure_does_not_hide_the_error_that_ends_the_block(under_way):
    run, _, disk, _ = under_way
    disk.fill_up()
    with pytest.warns(match=FULL), pytest.raises(ZeroDivisionError), run:
        raise ZeroDivisionError


def test_a_commit_that_fails_is_raised_too(under_way, monkeypatch):
    def failing(path):
        raise OSError("No space left on device")

    _, folder, disk, save = under_way
    monkeypatch.setattr(saving.tensors, "flush", failing)
    disk.go_on()
    with pytest.raises(CheckpointError, match=FULL):
        save.wait()
    assert step_in(folder) == 1


def test_what_cannot_be_saved_is_refused_at_the_call(pool, tmp_path):
    run = pool.launch(piper.compile(capture_stack()))
    with pytest.raises(CheckpointError, match="is of type range"):
        run.save(tmp_path / "saved", range(3), background=True)
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="cannot be written"):
        run.save(tmp_path / "file" / "saved", background=True)
    with pytest.raises(piper.PiperError, match="background is True or False"):
        run.save(tmp_path / "saved", background="no")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_a_worker_that_never_finishes(tmp_path, monkeypatch, fault):
    with piper.launch(TORCH.plan(None), "cpu") as run:
        run.save(tmp_path / "saved")
        run.step(TORCH.batch(text()))
        SlowDisk(run, tmp_path / "gate", [0])
        save = run.save(tmp_path / "saved", background=True)
        if fault == "dies":
            run._workers.ranks.processes.children[0].process.kill()
        else:
            monkeypatch.setattr(background_save, "START_UP_SECONDS", 0.2)
            monkeypatch.setattr(run._workers, "timeout", 0.2)
        with pytest.raises(CheckpointError, match="ended before" if fault == "dies" else "0.2 s"):
            save.wait()
        with pytest.raises(WorkerError, match="SIGKILL"):
            run.step(TORCH.batch(text()))
    assert step_in(tmp_path / "saved") == 0 and len(list((tmp_path / "saved").iterdir())) == 2


SCRIPT = """
import os, pathlib, sys, threading, piper
from support.models import capture_stack, pairs
from support.slow_disk import SlowDisk
folder, run = pathlib.Path(sys.argv[1]), piper.launch(piper.compile(capture_stack()), "cpu")
run.save(folder / "saved")
run.step(pairs())
disk = SlowDisk(run, folder / "gate", [0])
run.save(folder / "saved", background=True)
if sys.argv[2] == "is killed":
    os.kill(os.getpid(), 9)
timer = threading.Timer(0.5, disk.go_on)
timer.daemon = True
timer.start()
"""


@pytest.mark.parametrize(("ending", "step"), [("is killed", 0), ("never closes", 1)])
def test_a_script_that(tmp_path, ending, step):
    tests = Path(__file__).parents[1]
    variables = os.environ | {"PYTHONPATH": f"{tests.parent}:{tests}"}
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, ending], env=variables, timeout=300)
    assert piper.load_checkpoint(tmp_path / "saved", Stack().double()).step_count == step
