"""New lengths and saves in the background, on GPUs."""

from unittest import mock

import pytest

import piper
from piper import recipe
from piper.frontends.util import torch_internals
from support.plain import assert_equal
from support.slow_disk import SlowDisk
from support.twins import TWINS, text

pytestmark = pytest.mark.slow


def test_new_lengths_reuse_the_traces_of_a_gpu(one_worker):
    def forbid_whole_traces(worker):
        worker.patch = mock.patch.object(torch_internals, "make_graph", side_effect=AssertionError)
        worker.patch.start()

    twin, batches = TWINS["torch"], [text(length=length) for length in (4, 7, 9)]
    batches = list(map(twin.batch, batches))
    run = one_worker["torch"].launch(twin.plan(None, batch=text(length=4)))
    losses = [run.step(batches[0]).loss]
    run._workers.visit(forbid_whole_traces)
    losses += [run.step(batch).loss for batch in batches[1:]]
    run._workers.visit(lambda worker: worker.patch.stop() and None)
    wanted = twin.plain(twin.loss, batches)
    assert losses == pytest.approx(wanted.losses, rel=1e-9)
    assert_equal(run.parameters(), wanted.weights, 1e-9, "weights")


def test_a_save_in_the_background_holds_the_state_at_the_call(one_worker, tmp_path):
    twin = TWINS["torch"]
    run, batch = one_worker["torch"].launch(twin.plan(recipe(microbatches=2))), twin.batch(text())
    run.step(batch)
    wanted, disk = run.parameters(), SlowDisk(run, tmp_path / "gate", [0])
    run.save(tmp_path / "saved", background=True)
    losses = [run.step(batch).loss for _ in range(2)]
    disk.go_on()
    saved = piper.load_checkpoint(tmp_path / "saved", twin.model()).model
    assert_equal(twin.named(saved), wanted, 0, "weights")
    run.load(tmp_path / "saved")
    assert [run.step(batch).loss for _ in range(2)] == pytest.approx(losses, rel=1e-12)
