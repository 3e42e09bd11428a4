"""Collectives of Python objects among the drivers of a job, over a gloo process group."""

import copyreg
import functools
import io
import pickle
import struct
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from piper.runtime.control import rpc

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_REDUCERS = copyreg.dispatch_table | dict.fromkeys(
    (torch.Tensor, torch.nn.Parameter), rpc.reduce_tensor
)
_RADIX = 4
"""How many ranks merge their values in each stage of a reduction."""
_HEAD_BYTES = 1024
"""A receive needs its buffer beforehand. So a longer message goes as a head of this size, and a tail."""
_HEAD, _TAIL, _NEVER_SENT = range(3)
_FOREVER = timedelta(days=3650)
"""When a wait times out, gloo closes all of the group's connections. So `Ranks` keeps the deadlines."""
_CLOCK_SAMPLES = 16


class PeerLost(Exception):
    """The connection to a rank has been closed."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


class _Buffer(NamedTuple):
    """Some memory, and the same as gloo takes it."""

    memory: Any
    tensors: list[torch.Tensor]

    @staticmethod
    def of(memory: Any) -> "_Buffer":
        return _Buffer(memory, [torch.frombuffer(memory, dtype=torch.uint8)])


class Collectives:
    """One rank's end of the drivers' process group. Calls block until they are done, or `abort`."""

    def __init__(self, group: "dist.ProcessGroupGloo") -> None:
        self._group: Any = group
        self.rank, self.size = group.rank(), group.size()
        self._outgoing = _Buffer.of(bytearray(_HEAD_BYTES))
        self._incoming = [_Buffer.of(bytearray(_HEAD_BYTES)) for _ in range(_RADIX - 1)]
        self._stages = stages(self.rank, self.size)
        self._neighbour = self.rank ^ 1 if self.rank < 2 * _surplus(self.size) else None
        """Of a pair of neighbours, only the first takes part in the stages."""

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merges the values of all ranks in their order, with the same result on each.

        It is a butterfly of log4(size) stages, where gloo's own ring would take 2 (size - 1). Ranks
        beyond a power of two first hand their values to a neighbour.
        """
        neighbour = self._neighbour
        if neighbour is not None and neighbour < self.rank:
            merged: T = self._swap([neighbour], value)[0]
            return merged
        if neighbour is not None:
            value = merge(value, self.exchange({}, [neighbour])[0])
        for peers, position in self._stages:
            values = self._swap(peers, value)
            values.insert(position, value)
            value = functools.reduce(merge, values)
        if neighbour is not None:
            self.exchange({neighbour: value}, [])
        return value

    def exchange(self, outgoing: Mapping[int, Any], sources: Collection[int]) -> list[Any]:
        """Sends a value straight to each of some ranks, and returns those of the `sources`."""
        group, buffer, sends, received = self._group, self._incoming[0], [], []
        try:
            for peer, value in outgoing.items():
                sends += [(peer, group.send(x, peer, tag)) for tag, x in _parts(_encoded(value))]
            for peer in sources:
                group.recv(buffer.tensors, peer, _HEAD).wait(_FOREVER)
                received.append(self._decoded(buffer.memory, peer))
            for peer, work in sends:  # noqa: B007
                work.wait(_FOREVER)
        except RuntimeError as error:
            raise PeerLost(peer) from error
        return received

    def clock_offset(self, measured: Sequence[int]) -> float:
        """How far this clock is ahead of rank 0's, to within half of the fastest round trip.

        Rank 0 answers the `measured` ranks in turn. All others get 0.
        """
        if self.rank == 0:
            for peer in measured:
                for _ in range(_CLOCK_SAMPLES):
                    self.exchange({}, [peer])
                    self.exchange({peer: time.perf_counter()}, [])
        if self.rank not in measured:
            return 0.0
        samples: list[tuple[float, float]] = []
        for _ in range(_CLOCK_SAMPLES):
            before = time.perf_counter()
            remote_time = self._swap([0], None)[0]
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

    def _swap(self, peers: Sequence[int], value: Any) -> list[Any]:
        """As `exchange`, of one value with a few peers. A short one goes through standing buffers."""
        group, frame, works, received = self._group, _encoded(value), [], []
        if len(frame) <= _HEAD_BYTES:
            self._outgoing.memory[: len(frame)] = frame
            parts = [(_HEAD, self._outgoing.tensors)]
        else:
            parts = _parts(frame)
        try:
            for peer, buffer in zip(peers, self._incoming, strict=False):
                works.append((peer, buffer, group.recv(buffer.tensors, peer, _HEAD)))
            sends = []
            for peer in peers:
                for tag, tensors in parts:
                    sends.append((peer, group.send(tensors, peer, tag)))
            for peer, _, work in works:  # noqa: B007
                work.wait(_FOREVER)
            for peer, buffer, _ in works:
                received.append(self._decoded(buffer.memory, peer))
            for peer, work in sends:  # noqa: B007
                work.wait(_FOREVER)
        except RuntimeError as error:
            raise PeerLost(peer) from error
        return received

    def _decoded(self, head: bytearray, peer: int) -> Any:
        """The value that starts with `head`. If it has a tail, that is received first."""
        (length,), frame = _LENGTH.unpack_from(head), head
        if length > _HEAD_BYTES:
            frame = bytearray(length)
            frame[:_HEAD_BYTES] = head
            tail = _Buffer.of(memoryview(frame)[_HEAD_BYTES:])
            self._group.recv(tail.tensors, peer, _TAIL).wait(_FOREVER)
        return pickle.loads(memoryview(frame)[_LENGTH.size : length])


def _surplus(size: int) -> int:
    """How many ranks there are beyond a power of two."""
    return size - (1 << (size.bit_length() - 1))


def stages(rank: int, size: int) -> list[tuple[list[int], int]]:
    """For each stage of the butterfly: the rank's peers, and its own position among them."""
    paired = 2 * _surplus(size)
    members = [*range(0, paired, 2), *range(paired, size)]
    listed, stride = [], 1
    while rank in members and stride < len(members):
        radix, place = min(_RADIX, len(members) // stride), members.index(rank)
        position = place // stride % radix
        peers = [members[place + (other - position) * stride] for other in range(radix)]
        listed.append(([peer for peer in peers if peer != rank], position))
        stride *= radix
    return listed


def _parts(frame: memoryview) -> list[tuple[int, list[torch.Tensor]]]:
    """The head of a frame and any tail, with their tags."""
    parts = {_HEAD: frame[:_HEAD_BYTES], _TAIL: frame[_HEAD_BYTES:]}
    return [(tag, _Buffer.of(part).tensors) for tag, part in parts.items() if part]


def _encoded(value: Any) -> memoryview:
    """Returns a frame: its own length, and then a pickle.

    All ranks run the same script, so classes can go by name, which needs no Python code.
    """
    stream = io.BytesIO()
    stream.write(bytes(_LENGTH.size))
    pickler = pickle.Pickler(stream, protocol=5)
    pickler.dispatch_table = _REDUCERS
    try:
        pickler.dump(value)
        frame = stream.getbuffer()
    except (pickle.PicklingError, AttributeError):  # it has a local class or function
        frame = rpc.encode(value)
    _LENGTH.pack_into(frame, 0, len(frame))
    return frame
