"""Collectives of Python objects among the drivers of a job, over a gloo process group."""

import pickle
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from piper.runtime.control import rpc

T = TypeVar("T")

_HEAD_BYTES = 4096
"""A receive needs its buffer beforehand. So a longer message goes as a head of this size, and a tail."""
_HEAD, _TAIL, _NEVER_SENT = range(3)
_FOREVER = timedelta(days=3650)
"""When a wait times out, gloo closes all of the group's connections. So `Ranks` keeps the deadlines."""
_CLOCK_SAMPLES = 16


class PeerLost(Exception):
    """The connection to a rank has been closed."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


@contextmanager
def _talking_to(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(peer) from error


class Collectives:
    """One rank's end of the drivers' process group. Calls block until they are done, or `abort`."""

    def __init__(self, group: "dist.ProcessGroupGloo") -> None:
        self._group: Any = group
        self.rank, self.size = group.rank(), group.size()
        self._head = bytearray(_HEAD_BYTES)
        self._head_tensors = [torch.frombuffer(self._head, dtype=torch.uint8)]

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merges the values of all ranks in their order, with the same result on each.

        It goes by recursive doubling, in log2(size) exchanges, where gloo's own ring would take
        2 (size - 1). Ranks beyond a power of two first hand their values to a neighbour.
        """
        rank, width = self.rank, 1 << (self.size.bit_length() - 1)
        surplus = self.size - width
        is_paired = rank < 2 * surplus
        if is_paired and rank % 2:
            merged: T = self._swap(rank - 1, value)
            return merged
        if is_paired:
            value = merge(value, self.exchange({}, [rank + 1])[0])
        place = rank // 2 if is_paired else rank - surplus
        for bit in range(width.bit_length() - 1):
            other = place ^ (1 << bit)
            theirs = self._swap(2 * other if other < surplus else other + surplus, value)
            value = merge(value, theirs) if place < other else merge(theirs, value)
        if is_paired:
            self.exchange({rank + 1: value}, [])
        return value

    def exchange(self, outgoing: Mapping[int, Any], sources: Collection[int]) -> list[Any]:
        """Sends a value straight to each of some ranks, and returns those of the `sources`."""
        sends = {peer: self._send(peer, value) for peer, value in outgoing.items()}
        received = [self._receive(peer) for peer in sources]
        for peer, works in sends.items():
            with _talking_to(peer):
                for work in works:
                    work.wait(_FOREVER)
        return received

    def clock_offset(self, measured: Sequence[int]) -> float:
        """How far this clock is ahead of rank 0's, to within half of the fastest round trip.

        Rank 0 answers the `measured` ranks in turn. All others get 0.
        """
        if self.rank == 0:
            for peer in measured:
                for _ in range(_CLOCK_SAMPLES):
                    self._receive(peer)
                    self.exchange({peer: time.perf_counter()}, [])
        if self.rank not in measured:
            return 0.0
        samples: list[tuple[float, float]] = []
        for _ in range(_CLOCK_SAMPLES):
            before = time.perf_counter()
            remote_time = self._swap(0, None)
            after = time.perf_counter()
            samples.append((after - before, (before + after) / 2 - remote_time))
        _, offset = min(samples)
        return offset

    def wait_for_loss(self, peer: int) -> None:
        """Returns once the connection to `peer` has been closed, from either end."""
        with suppress(RuntimeError):
            self._group.recv([torch.empty(1)], peer, _NEVER_SENT).wait(_FOREVER)

    def abort(self) -> None:
        """Closes all connections, which ends the calls of other threads.

        gloo has no call for that, but does it when a wait times out.
        """
        with suppress(RuntimeError):
            work = self._group.recv_anysource([torch.empty(1)], _NEVER_SENT)
            work.wait(timedelta(milliseconds=1))

    def _swap(self, peer: int, value: Any) -> Any:
        return self.exchange({peer: value}, [peer])[0]

    def _send(self, peer: int, value: Any) -> list[Any]:
        frame = torch.frombuffer(rpc.encode(value), dtype=torch.uint8)
        with _talking_to(peer):
            if frame.numel() <= _HEAD_BYTES:
                return [self._group.send([frame], peer, _HEAD)]
            return [
                self._group.send([frame[:_HEAD_BYTES]], peer, _HEAD),
                self._group.send([frame[_HEAD_BYTES:]], peer, _TAIL),
            ]

    def _receive(self, peer: int) -> Any:
        frame = self._head
        with _talking_to(peer):
            self._group.recv(self._head_tensors, peer, _HEAD).wait(_FOREVER)
            length = 8 + struct.unpack_from("<Q", frame)[0]
            if length > _HEAD_BYTES:
                frame = bytearray(length)
                frame[:_HEAD_BYTES] = self._head
                tail = torch.frombuffer(frame, dtype=torch.uint8, offset=_HEAD_BYTES)
                self._group.recv([tail], peer, _TAIL).wait(_FOREVER)
        return pickle.loads(memoryview(frame)[8:length])
