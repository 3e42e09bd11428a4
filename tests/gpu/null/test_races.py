"""The null GPU fails a step in which two streams race. Every other test here relies on that."""

from dataclasses import replace

import pytest
import torch

import piper
from nullgpu.operators import RaceError
from nullgpu.pace import keeping_up
from piper import recipe
from piper.errors import WorkerError
from piper.ir.instructions import Receive, Wait
from piper.ir.primitives import AllGather
from support import exact
from support.instructions import is_a

PIPELINE = recipe(pp=2, microbatches=4, over="LAYER", schedule="gpipe")


@pytest.fixture
def side():
    yield torch.cuda.Stream()
    torch.cuda.synchronize()


def test_a_read_must_wait_for_the_write(side):
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(side):
        with pytest.raises(RaceError, match=r"neg.* reads on stream .* aten\.ones.* on stream 0"):
            x.neg()
        side.wait_stream(torch.cuda.default_stream())
        assert x.neg().tolist() == [-1] * 4


def test_memory_must_not_be_reused_while_another_stream_reads_it(side):
    x = torch.ones(4, device="cuda")
    side.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(side):
        x.neg()
    del x
    with pytest.raises(RaceError, match=r"zeros.* writes on stream 0 .* aten\.neg.* reads"):
        torch.zeros(4, device="cuda")


def test_the_host_must_wait_for_a_copy():
    copy = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    with pytest.raises(RaceError, match="reads on the host"):
        copy.sum()
    torch.cuda.synchronize()
    assert copy.sum() == 4


def drop_a_wait(worker, kind):
    """Takes out the first wait for communication of this kind."""
    program = worker.executor.program
    nodes = {each.node for each in program.instructions if is_a(each, kind)}
    waits = (each for each in program.instructions if isinstance(each, Wait))
    dropped = next(each for each in waits if each.event in nodes)
    kept = tuple(each for each in program.instructions if each is not dropped)
    worker.executor.program = replace(program, instructions=kept)


@pytest.mark.parametrize(
    ("strategy", "kind", "writer"),
    [(PIPELINE, Receive, "ncclRecv"), (recipe(dp=2, zero=3), AllGather, "ncclAllGather")],
    ids=["receive", "gather"],
)
def test_a_step_without_one_of_its_waits_fails(two_workers, strategy, kind, writer):
    case = exact.case("torch")
    run = two_workers.launch(piper.compile(case.graph, strategy))
    run.step(case.batches[0])
    two_workers.workers.visit(drop_a_wait, kind)
    with pytest.raises(
        WorkerError, match=f"A race between streams: .* waiting for {writer} writes"
    ):
        run.step(case.batches[0])


def test_a_step_that_receives_into_memory_that_is_still_read_fails(two_workers):
    def forget_the_readers(worker):
        torch.Tensor.record_stream = lambda tensor, stream: None

    case = exact.case("torch")
    run = two_workers.launch(piper.compile(case.graph, recipe(pp=2, microbatches=8, over="LAYER")))
    two_workers.workers.visit(forget_the_readers)
    with (
        keeping_up(run),
        pytest.raises(
            WorkerError, match=r"ncclRecv writes on stream \d+ without waiting for .* reads"
        ),
    ):
        run.step(case.batches[0])
