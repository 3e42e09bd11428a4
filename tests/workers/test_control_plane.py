"""Work that all ranks do together, with threads for ranks and no workers."""

import operator
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import torch
import torch.distributed as dist

from piper.errors import BatchError, LaunchError, PiperError, WorkerError
from piper.frontends.state.shard_spec import FlatShard, ShardMetadata, joined
from piper.frontends.util.arrays import array_of
from piper.runtime.control import collectives, rendezvous
from piper.runtime.driver.resharding import overlaps


@contextmanager
def job(size, store=None):
    """Gives a function that starts a function of `Ranks` on every rank."""
    store = store or dist.HashStore()
    with ThreadPoolExecutor(size) as threads:
        joining = [rendezvous.Job(rank, size) for rank in range(size)]
        everyone = list(threads.map(lambda own: rendezvous.join(own, 30, 30, store), joining))
        try:
            yield lambda function: [threads.submit(function, ranks) for ranks in everyone]
        finally:
            list(threads.map(lambda ranks: ranks.close(), everyone))


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    """Threads share the variable that each rank would set and restore."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", rendezvous.LOOPBACK)


@pytest.fixture
def on_two_ranks():
    with job(2) as start:
        yield start


def results(futures):
    return [future.result(30) for future in futures]


def barrier(ranks, seconds=30):
    return ranks.all_gather("step", lambda: None, seconds)


def test_a_local_result_is_not_sent(on_two_ranks):
    unpicklable = [threading.Lock(), threading.Lock()]
    futures = on_two_ranks(
        lambda ranks: ranks.run_and_gather("a", lambda: (unpicklable[ranks.rank], ranks.rank), 30)
    )
    assert results(futures) == [(lock, [0, 1]) for lock in unpicklable]


@pytest.mark.parametrize(
    ("error", "told", "message"),
    [
        (BatchError("No rows."), BatchError, "On rank 1: No rows."),
        (KeyError("x"), PiperError, "On rank 1: KeyError: 'x'"),
    ],
)
def test_if_one_rank_raises_all_do_and_can_go_on(on_two_ranks, error, told, message):
    def fail():
        raise error

    first, second = on_two_ranks(lambda ranks: ranks.broadcast("a", fail, 30, rank=1))
    assert second.exception() is error
    assert type(first.exception()) is told and str(first.exception()) == message
    futures = on_two_ranks(lambda ranks: ranks.broadcast("b", lambda: ranks.rank, 30, rank=1))
    assert results(futures) == [1, 1]


@pytest.mark.parametrize("size", [3, 7, 9])
def test_values_of_any_length_merge_in_the_order_of_the_ranks(size):
    def reduce(ranks):
        own = str(ranks.rank) * 1000 * ranks.rank
        return ranks.run_and_reduce("a", lambda: (None, own), operator.add, 30)[1]

    with job(size) as start:
        assert set(results(start(reduce))) == {"".join(str(r) * 1000 * r for r in range(size))}


def test_256_ranks_hear_of_each_other_in_four_stages():
    heard = [[rank] for rank in range(256)]
    stages = list(zip(*(collectives.stages(rank, 256) for rank in range(256)), strict=True))
    for stage in stages:
        heard = [
            [
                each
                for source in (*peers[:position], rank, *peers[position:])
                for each in heard[source]
            ]
            for rank, (peers, position) in enumerate(stage)
        ]
    assert len(stages) == 4 and heard == [list(range(256))] * 256


def test_values_go_straight_to_their_ranks():
    def send(ranks):
        outgoing = {to: (ranks.rank, to) for to in range(1, ranks.rank + 1)}
        return ranks.all_to_all("a", outgoing, time.monotonic() + 30)

    with job(3) as start:
        assert results(start(send)) == [[], [(1, 1), (2, 1)], [(2, 2)]]


def test_ranks_in_different_calls_name_both():
    with job(4) as start:
        futures = start(lambda r: r.all_gather("save" if r.rank < 2 else "step", lambda: 1, 30))
        for future in futures:
            assert "Rank 0 is in save, but rank 2 is in step" in str(future.exception(30))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (KeyboardInterrupt(), "Rank 2 stopped with KeyboardInterrupt: "),
        (WorkerError("The worker on device 2 hung up."), "The worker on device 2 hung up."),
        (None, "Rank 2 has closed its run."),
    ],
)
def test_the_others_hear_why_a_rank_has_stopped(error, message):
    with job(4) as start:
        futures = start(lambda ranks: ranks.close(error) if ranks.rank == 2 else barrier(ranks))
        assert [str(futures[rank].exception(30)) for rank in (0, 1, 3)] == [message] * 3


def test_a_lost_rank_is_missed_even_while_the_others_wait_for_their_workers():
    def wait_or_vanish(ranks):
        if ranks.rank == 1:
            return ranks._peers._collectives.abort()
        return ranks.wait(lambda: False, time.monotonic() + 30)

    with job(2) as start:
        waiting, _ = start(wait_or_vanish)
        assert "has gone: its process ended, or its host" in str(waiting.exception(30))


@pytest.mark.slow
def test_a_timeout_tells_who_is_in_the_call(monkeypatch):
    def wait(ranks):
        ranks.processes.statuses = lambda: {ranks.rank: "has done its part"}
        return ranks.rank == 2 or barrier(ranks, 0.3)

    with job(3) as start:
        first, second, _ = start(wait)
        assert str(first.exception(30)) == str(second.exception(30))
        assert str(first.exception()).splitlines()[:4] == [
            "The run made no progress for 0.3 s.",
            "  device 0  has done its part",
            "  device 1  has done its part",
            "  rank 2    is not in this call, or cannot be reached",
        ]


def test_only_loopback_listens_and_nothing_outlives_a_run_or_misleads_the_next():
    def listening():
        connections = psutil.Process().net_connections()
        return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}

    store, before = dist.HashStore(), listening()
    for _ in range(2):
        with job(2, store) as start:
            results(start(barrier))
            assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    assert listening() == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("piper")]


def test_a_rank_that_does_not_launch_is_named():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        first, second = (
            threads.submit(rendezvous.join, rendezvous.Job(rank, 3), seconds, 30, store)
            for rank, seconds in enumerate((0.5, 30))
        )
        with pytest.raises(LaunchError, match="No word came from rank 2"):
            first.result()
        with pytest.raises(LaunchError, match="Rank 0 gave up"):
            second.result()


WHOLE = torch.arange(1.0, 25.0).view(2, 3, 4)
COLUMNS = [((1, 3, 4), 2, indices) for indices in ((0, 1), (2, 3))]
LAYOUTS = {
    "whole": [(None, None)],
    "rows": [(0, None), (1, None)],
    "flat": [(None, FlatShard(0, range(7))), (None, FlatShard(1, range(7, 24)))],
    "flat rows": [(r, FlatShard(0, part)) for r in (0, 1) for part in (range(5), range(5, 12))],
    "columns": [(row, FlatShard(0, range(6), held)) for row in (0, 1) for held in COLUMNS],
}


@pytest.mark.parametrize("old", LAYOUTS)
def test_a_device_is_sent_all_of_its_shard_and_seldom_more(old):
    def shards(layout):
        return [ShardMetadata("w", array_of(WHOLE), *where) for where in LAYOUTS[layout]]

    for new in LAYOUTS:
        for wanted in shards(new):
            pieces = [p for held in shards(old) for p in overlaps(held, held.of(WHOLE), [wanted])]
            assert torch.equal(wanted.of(joined(pieces)["w"]), wanted.of(WHOLE))
            if old != "columns" and (new != "columns" or old in ("whole", "rows")):
                assert sum(values.numel() for _, values in pieces) == wanted.of(WHOLE).numel()
