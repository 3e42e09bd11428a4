"""Work that all ranks do together, with threads for ranks and no workers."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from piper.errors import BatchError, PiperError
from piper.runtime.control.control_plane import Ranks


@pytest.fixture
def on_two_ranks():
    first, second = socket.socketpair()
    both = Ranks(0, 2, {1: first}), Ranks(1, 2, {0: second})
    with ThreadPoolExecutor(2) as threads:
        yield lambda function: [threads.submit(function, ranks) for ranks in both]
    for ranks in both:
        ranks.close()


def test_a_local_result_is_not_sent(on_two_ranks):
    unpicklable = [threading.Lock(), threading.Lock()]
    futures = on_two_ranks(
        lambda ranks: ranks.run_and_gather("a", lambda: (unpicklable[ranks.rank], ranks.rank), 30)
    )
    assert [future.result() for future in futures] == [(lock, [0, 1]) for lock in unpicklable]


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
    assert [future.result() for future in futures] == [1, 1]
