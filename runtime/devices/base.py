"""What the executor needs of a device, and the process groups that both kinds use."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from piper.ir.instructions import COMPUTE, Lane
from piper.ir.streams import StreamConfig
from piper.profiling import kineto
from piper.profiling.recording import Stamp


class ProcessGroupKey(NamedTuple):
    """One process group. NCCL runs a group's operations one at a time, so those that should
    overlap need their own: each named stream, and each direction between two devices."""

    stream: str
    devices: tuple[int, ...]
    """Sender and receiver, or the members of a collective in the order of their parts."""
    directed: bool
    config: StreamConfig = StreamConfig()


class Membership(NamedTuple):
    """A worker's place among the others."""

    device: int
    devices: Sequence[int]
    gpu: int
    """Its number on its own host."""
    store: str | tuple[str, int]
    """Where they find each other: a file, or a host and a port."""
    timeout: float


OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}

Spans = Mapping[int, slice]
"""For each device that owns a part of a flat buffer: where that lies."""

Arrived = Callable[[torch.Tensor, np.ndarray, np.ndarray], None]
"""Takes the rows that came, and the counts that were sent and received, each by device."""


class Backend(ABC):
    """One worker's device, with its lanes, events and process groups.

    Communication is issued inside `on(lane)` and returns at once. `wait` orders what follows.
    """

    where: torch.device
    sms: int | None = None
    uuid: str | None = None
    marks = False
    """Whether torch's profiler is to learn which node launches what."""

    def __init__(self, member: Membership) -> None:
        self.index, self._store = member.device, member.store
        self._ranks = {device: rank for rank, device in enumerate(member.devices)}
        self._timeout = timedelta(seconds=member.timeout)
        self._groups: dict[ProcessGroupKey, Any] = {}
        self._profiling = False

    def _join(self, backend: str, **options: Any) -> None:
        if (size := len(self._ranks)) > 1:
            if isinstance(self._store, str):
                store: Any = dist.FileStore(self._store, size)
            else:
                store = dist.TCPStore(*self._store, timeout=self._timeout)
            dist.init_process_group(
                backend,
                store=store,
                rank=self._ranks[self.index],
                world_size=size,
                timeout=self._timeout,
                **options,
            )

    def connect(self, keys: Iterable[ProcessGroupKey]) -> None:
        """Every worker calls this with the same list, whether it is a member or not.

        Each group is also used once, because its first use blocks the host until all have come.
        """
        for key in keys:
            if key in self._groups:
                continue
            ranks = sorted(self._ranks[device] for device in key.devices)
            self._groups[key] = dist.new_group(
                ranks, timeout=self._timeout, pg_options=self._options(key)
            )
            if self.index in key.devices:
                buffers = {key: torch.empty(2, 1, device=self.where)}
                self.exchange(buffers, "transfer" if key.directed else "all_reduce")

    def disconnect(self, keys: Iterable[ProcessGroupKey]) -> None:
        """Ends their process groups. Every worker calls this with the same list."""
        for key in keys:
            group = self._groups.pop(key)
            if self.index in key.devices:
                dist.destroy_process_group(group)

    @abstractmethod
    def empty_cache(self) -> None:
        """Gives back the memory that the allocator keeps for later, so that others can have it."""

    @abstractmethod
    def make_room(self, needed: Collection[ProcessGroupKey]) -> None:
        """Between two plans: gives back what the last one held, if the next may need the room."""

    def exchange(self, buffers: Mapping[ProcessGroupKey, torch.Tensor], kind: str) -> float:
        """Uses these groups at once, outside any step, and waits for the end.

        Each has two rows of memory for it. Returns the host's seconds for starting them.
        """
        lanes = [Lane(f"setup {number}") for number in range(len(buffers))]
        self.begin(profile=False)
        self.record("buffers made", COMPUTE)
        for lane in lanes:
            self.wait("buffers made", lane)
        start = time.perf_counter()
        for lane, (key, (whole, other)) in zip(lanes, buffers.items(), strict=True):
            shard = other[: len(other) // len(key.devices)]
            with self.on(lane):
                if kind == "transfer":
                    (self.send if key.devices[0] == self.index else self.receive)(whole, key)
                elif kind == "all_to_all":
                    sizes = [len(shard)] * len(key.devices)
                    self.all_to_all(other, whole, sizes, sizes, key)
                elif kind == "all_gather":
                    self.all_gather(whole, shard, key)
                elif kind == "reduce_scatter":
                    self.reduce_scatter(shard, whole.zero_(), key)  # as each starts in a step
                else:
                    self.all_reduce(whole, key)
            self.record(lane.stream, lane)
        launched = time.perf_counter()
        for lane in lanes:
            self.wait(lane.stream, COMPUTE)
        self.finish()
        return launched - start

    def marking(self, node: str) -> AbstractContextManager[Any]:
        return kineto.marking(node) if self.marks else nullcontext()

    @abstractmethod
    def in_use(self) -> int | None:
        """The bytes that the allocator has handed out, if it tells."""

    @abstractmethod
    def watching_memory(self) -> AbstractContextManager[Callable[[], int]]:
        """Gives a function that returns the peak of `in_use` within the block."""

    def unfinished(self) -> list[str]:
        """If the host runs ahead of the device: each lane's first event that has yet to happen."""
        return []

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def _isend(self, tensor: torch.Tensor, peer: int, key: ProcessGroupKey) -> Any:
        return dist.isend(_bytes(tensor), self._ranks[peer], self._groups[key])

    def _irecv(self, tensor: torch.Tensor, peer: int, key: ProcessGroupKey) -> Any:
        return dist.irecv(_bytes(tensor), self._ranks[peer], self._groups[key])

    @abstractmethod
    def _options(self, key: ProcessGroupKey) -> Any:
        """Returns the `pg_options` for a new process group."""

    @abstractmethod
    def limit(self, configs: Mapping[str, StreamConfig], computing: Collection[Lane]) -> None:
        """Sets the priorities and SM budgets of the named streams. `computing` lanes run kernels."""

    @abstractmethod
    def begin(self, profile: bool) -> None:
        """Starts a step."""

    @abstractmethod
    def finish(self) -> list[Stamp]:
        """Waits for the step's end, and gives the times of its nodes if it was profiled."""

    @abstractmethod
    def on(self, lane: Lane, node: str | None = None) -> AbstractContextManager[None]:
        """What is issued inside goes to `lane`, and is timed as `node` when profiling."""

    @abstractmethod
    def computing(self, lane: Lane, node: str) -> AbstractContextManager[None]:
        """As `on`, for kernels."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Memory that the lane can fill at once, for the compute stream to read and free."""

    @abstractmethod
    def load(self, tensor: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def store(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the host, which may be read after `finish`."""

    @abstractmethod
    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Fills the first of each pair from the second. One of the two is from `host_empty`."""

    @abstractmethod
    def fence(self) -> Callable[[], None]:
        """Returns a function that blocks the host until the lane has got this far.

        That also lets go of the memory that the lane has used until then.
        """

    @abstractmethod
    def send(self, tensor: torch.Tensor, key: ProcessGroupKey) -> None: ...

    @abstractmethod
    def receive(self, tensor: torch.Tensor, key: ProcessGroupKey) -> None: ...

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, key: ProcessGroupKey, how: str = "sum") -> None: ...

    @abstractmethod
    def all_gather(self, whole: torch.Tensor, shard: torch.Tensor, key: ProcessGroupKey) -> None:
        """`shard` may be the device's own part of `whole`, which is flat or has a row for each member."""

    @abstractmethod
    def reduce_scatter(
        self, shard: torch.Tensor, whole: torch.Tensor, key: ProcessGroupKey
    ) -> None:
        """Adds to `shard` the device's part of the sum of every `whole`, which is then spent."""

    @abstractmethod
    def gather_from_owners(
        self, whole: torch.Tensor, shard: torch.Tensor, spans: Spans, key: ProcessGroupKey
    ) -> None:
        """As `all_gather`, for parts of any size."""

    @abstractmethod
    def reduce_to_owners(
        self, shard: torch.Tensor, whole: torch.Tensor, spans: Spans, key: ProcessGroupKey
    ) -> None:
        """As `reduce_scatter`, for parts of any size."""

    @abstractmethod
    def all_to_all(
        self,
        into: torch.Tensor,
        rows: torch.Tensor,
        received: list[int],
        sent: list[int],
        key: ProcessGroupKey,
    ) -> None:
        """`received` and `sent` count the rows of each member."""

    @abstractmethod
    def dispatch(
        self,
        rows: torch.Tensor,
        counts: torch.Tensor,
        most: int,
        key: ProcessGroupKey,
        arrived: Arrived,
    ) -> None:
        """An all-to-all whose sizes only the devices know: each member gets a row of `counts`, and
        as many of `rows` as that adds up to, which is at most `most`.

        Compute that is issued next does not wait for the counts. `arrived` has been called by the
        time that anything waits for the lane.
        """

    @abstractmethod
    def then(self, function: Callable[[], object]) -> None:
        """Makes `function` the end of the communication that was just issued."""

    @abstractmethod
    def mark(self) -> Callable[[], None]:
        """Returns a function that makes the lane's next operation wait for all issued so far."""

    @abstractmethod
    def enqueue(self, function: Callable[[], object]) -> None:
        """Makes all that `function` computes and communicates one operation of the lane, which neither
        starts before the earlier ones have ended nor holds up the host. A step uses this for all of its
        communication, or for none."""

    @abstractmethod
    def use(self, tensors: Iterable[torch.Tensor]) -> None:
        """Tells torch's allocator that the lane uses these, which another lane may have made."""

    @abstractmethod
    def hold(self, value: object) -> None:
        """Keeps the memory of `value` from being used again until the lane has got this far."""

    @abstractmethod
    def record(self, event: str, lane: Lane) -> None: ...

    @abstractmethod
    def wait(self, event: str, lane: Lane) -> None: ...


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Any type can travel this way. A transposed tensor would be sent as its raw memory."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
