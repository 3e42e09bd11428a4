"""Calls that overlap: threads on one run, and runs on one folder."""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import piper
from piper.errors import CheckpointError, LaunchError
from piper.runtime.checkpoint import locks, saving
from piper.runtime.checkpoint.manifest import Manifest
from piper.runtime.driver import locking
from piper.runtime.driver.state_transfer import StateTransfer
from support.custom_ops import obey
from support.plain import assert_equal
from support.pool import Pool

X = torch.ones(2, 2)


def plan_of(loss=lambda m, x: m(x).square().mean(), batch=X, rate=0.1):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    return piper.compile(piper.capture(loss, model, batch, optimizer=optimizer))


def step_in(folder):
    return piper.load_checkpoint(folder, torch.nn.Linear(2, 2)).step_count


@pytest.fixture(scope="module")
def second_pool():
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.fixture
def runs(pool, second_pool):
    """At the steps 0 and 1."""
    first, second = pool.launch(plan_of()), second_pool.launch(plan_of())
    second.step(X)
    return first, second


def once_after(patch, owner, name, action, skip=0):
    """Does `action` when the function has returned for the first time, after `skip` others."""
    original, calls = getattr(owner, name), iter(range(skip))

    def delayed(*arguments):
        result = original(*arguments)
        if next(calls, None) is None:
            patch.setattr(owner, name, original)
            action()
        return result

    patch.setattr(owner, name, delayed)


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("exists", [True, False])
def test_a_whole_save_at_any_point_of_another(runs, tmp_path, monkeypatch, exists, has_locks):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    first, second = runs
    for point in range(5):
        folder = tmp_path / str(point) / "saved"
        if exists:
            first.save(folder)
        once_after(monkeypatch, saving.tensors, "flush", lambda f=folder: second.save(f), point)
        try:
            first.save(folder)
        except CheckpointError:
            assert not has_locks
        assert step_in(folder) in (0, 1)
        first.save(folder)
        assert len(os.listdir(folder)) == 2 and os.listdir(folder.parent) == ["saved"]


def test_a_reader_keeps_the_checkpoint_that_it_began_with(runs, tmp_path, monkeypatch):
    first, second = runs
    wanted = first.parameters()

    def launched():
        with piper.launch(plan_of(), "cpu", weights=tmp_path) as run:
            return run.parameters()

    def loaded():
        first.load(tmp_path)
        return first.parameters()

    def plain():
        return piper.load_checkpoint(tmp_path, torch.nn.Linear(2, 2)).model.state_dict()

    for read in (launched, loaded, plain):
        first.save(tmp_path)
        once_after(monkeypatch, Manifest, "verify", lambda: second.save(tmp_path))
        assert_equal(read(), wanted, 0, read.__name__)
    first.save(tmp_path)
    once_after(monkeypatch, saving.manifest, "read", lambda: second.save(tmp_path))
    assert step_in(tmp_path) == 1 and len(os.listdir(tmp_path)) == 2


def test_reading_writes_nothing(runs, tmp_path):
    runs[1].save(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))}
    runs[0].load(tmp_path)
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_the_next_save_removes_what_a_killed_saver_held(runs, tmp_path):
    runs[1].save(tmp_path)
    (left := tmp_path / "step-9-0123456789ab").mkdir()
    script = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'w+'), 1); print(); input()"
    command = [sys.executable, "-uc", script, left / "checkpoint.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as saver:
        saver.stdout.readline()
        runs[0].save(tmp_path)
        assert left.exists()
        saver.kill()
    runs[1].save(tmp_path)
    assert not left.exists() and step_in(tmp_path) == 1


def test_exports_and_launches_from_them_take_turns(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0)

    def intrude():
        with pytest.raises(CheckpointError, match="Another run has been using"):
            runs[1].export(tmp_path)
        with pytest.raises(CheckpointError, match="Another run has been using"):
            piper.launch(plan_of(), "cpu", weights=tmp_path)

    once_after(monkeypatch, saving.tensors, "write", intrude)
    runs[0].export(tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_malformed_manifest_is_refused_even_with_the_right_checksum(runs, tmp_path):
    run, path = runs[0], tmp_path / "checkpoint.json"
    run.save(tmp_path)
    text, nested = path.read_text(), []
    # Too deep for Python's stack, but not for `json`. Before 3.12 a comprehension takes a frame too.
    for _ in range(600 if sys.version_info < (3, 12) else 1200):
        nested = [nested]
    for damage in (
        lambda saved: saved.pop("arrays"),
        lambda saved: saved.update(extra=[nested]),
        lambda saved: saved.update(extra=[{"unknown": 1}]),
        lambda saved: saved.update(optimizers={"dict": [["", 1]]}),
        lambda saved: saved.update(step_count="3"),
        lambda saved: saved["arrays"]["bias"].update(dtype="load"),
        lambda saved: saved["arrays"]["bias"].update(shape=[10**15]),
        lambda saved: saved["arrays"]["bias"]["pieces"][0].update(tensor="weight"),
        lambda saved: saved["arrays"]["bias"]["pieces"][0].update(axis=0, along=[[0, 10**12]]),
    ):
        damage(contents := json.loads(text))
        del contents["crc32"]
        checksum = zlib.crc32(json.dumps(contents, sort_keys=True).encode())
        path.write_text(json.dumps(contents | {"crc32": checksum}))
        with pytest.raises(CheckpointError, match="damaged"):
            run.load(tmp_path)
    path.write_text("[" * 100_000)
    with pytest.raises(CheckpointError, match="nested too deeply"):
        step_in(tmp_path)
    with pytest.raises(CheckpointError, match="nested more than"):
        run.save(tmp_path, nested)


def test_each_thread_gets_its_own_answers(pool, tmp_path):
    run = pool.launch(plan_of(rate=0.0))
    wanted, weights = [run.step(X * scale).loss for scale in range(3)], run.parameters()

    def work(scale):
        for _ in range(5):
            assert run.step(X * scale).loss == run.evaluate(X * scale).loss == wanted[scale]
            run.set_parameters(weights)
            run.save(tmp_path)
            assert_equal(run.parameters(), weights, 0, "weights")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert run.step_count == 18


def test_a_signal_handler_cannot_call_into_a_call(pool, tmp_path, monkeypatch):
    run = pool.launch(plan_of())

    def handle(*_):
        with pytest.raises(LaunchError, match=r"run\.save was called from within run\.parameters"):
            run.save(tmp_path)

    before = signal.signal(signal.SIGUSR1, handle)
    once_after(monkeypatch, StateTransfer, "weights", lambda: signal.raise_signal(signal.SIGUSR1))
    run.parameters()
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.slow
def test_close_ends_a_step_of_another_thread(monkeypatch):
    monkeypatch.setattr(locking, "GRACE_SECONDS", 0.2)
    plan = plan_of(lambda m, b: obey(m(b[0]), b[1]).mean(), (X, torch.tensor(0.0)))
    started = threading.Event()
    with ThreadPoolExecutor(1) as threads, piper.launch(plan, "cpu") as run:
        once_after(monkeypatch, run._runner, "_bind", started.set)
        stalled = threads.submit(run.step, (X, torch.tensor(600.0)))
        started.wait()
        run.close()
        with pytest.raises(LaunchError, match="closed"):
            stalled.result(60)
        assert "closed" in repr(run)
