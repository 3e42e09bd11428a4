"""Lanes on a CPU. The host thread computes, while gloo's own threads move the bytes.

Each lane also has a thread of its own in a plan with rules, which compute between their collectives,
and in one whose all-to-alls share a lane with other collectives.
"""

import functools
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from piper.ir.instructions import Lane
from piper.ir.streams import StreamConfig
from piper.profiling import heap
from piper.profiling.recording import Stamp
from piper.runtime.devices.base import (
    OPERATIONS,
    Arrived,
    Backend,
    Membership,
    ProcessGroupKey,
    Spans,
)

Tensors = Mapping[int, torch.Tensor]
"""By device."""


class _Queue:
    """A lane's unfinished operations. gloo loses one that is dropped, and hangs on a second wait."""

    def __init__(self) -> None:
        self.pending: deque[Callable[[], Any]] = deque()
        self.finished = 0

    @property
    def issued(self) -> int:
        return self.finished + len(self.pending)

    def finish(self, count: int) -> None:
        while self.finished < count:
            self.pending.popleft()()
            self.finished += 1


class CpuBackend(Backend):
    """A CPU worker, which communicates through gloo."""

    where = torch.device("cpu")

    def __init__(self, member: Membership) -> None:
        super().__init__(member)
        self._join("gloo")
        self._issuing = threading.local()
        """Its `queue` takes what the present thread issues."""
        self._threads: dict[Lane, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._failure: Future[None] = Future()
        """Gets the first exception of any lane's thread, so that no wait outlasts that."""
        self.begin(profile=False)

    def connect(self, keys: Iterable[ProcessGroupKey]) -> None:
        super().connect(keys)
        calm_gloo_threads()

    def _options(self, key: ProcessGroupKey) -> None:
        return None

    def limit(self, configs: Mapping[str, StreamConfig], computing: Collection[Lane]) -> None:
        """A CPU has neither priorities nor SMs, which `launch` has said."""

    def begin(self, profile: bool) -> None:
        self._profiling = profile
        self._queues: dict[Lane, _Queue] = defaultdict(_Queue)
        self._events: dict[str, tuple[_Queue, int]] = {}
        self._stamps: list[Stamp] = []
        self._watchers: dict[Lane, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    @property
    def _queue(self) -> _Queue:
        queue: _Queue = self._issuing.queue
        return queue

    def finish(self) -> list[Stamp]:
        for queue in self._queues.values():
            queue.finish(queue.issued)
        for watcher in self._watchers.values():
            watcher.shutdown()
        return self._stamps

    @contextmanager
    def on(self, lane: Lane, node: str | None = None) -> Iterator[None]:
        self._lane, self._issuing.queue = lane, self._queues[lane]
        start, issued = time.perf_counter(), self._queues[lane].issued
        yield
        if not self._profiling or node is None:
            return
        # gloo tells the end of a transfer only to a thread that is waiting for it.
        pending = self._queues[lane].pending
        operation = pending.pop() if pending and self._queues[lane].issued > issued else _nothing

        def watch() -> None:
            operation()
            self._stamps.append(Stamp(node, lane, start, time.perf_counter()))

        pending.append(self._watchers[lane].submit(watch).result)

    @contextmanager
    def computing(self, lane: Lane, node: str) -> Iterator[None]:
        self._queues[lane].finish(self._queues[lane].issued)
        start = time.perf_counter()
        yield
        if self._profiling:
            self._stamps.append(Stamp(node, lane, start, time.perf_counter()))

    def in_use(self) -> int | None:
        return heap.in_use()

    def watching_memory(self) -> AbstractContextManager[Callable[[], int]]:
        return heap.watching()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    def load(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def store(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self.mark()()  # a collective on the same lane may still be making the source
        for into, source in pairs:
            into.copy_(source)
        self._queues[self._lane].pending.append(_nothing)

    def fence(self) -> Callable[[], None]:
        return self.mark()

    def send(self, tensor: torch.Tensor, key: ProcessGroupKey) -> None:
        self._queue.pending.append(self._isend(tensor, key.devices[1], key).wait)

    def receive(self, tensor: torch.Tensor, key: ProcessGroupKey) -> None:
        self._queue.pending.append(self._irecv(tensor, key.devices[0], key).wait)

    def all_reduce(self, tensor: torch.Tensor, key: ProcessGroupKey, how: str = "sum") -> None:
        assert tensor.is_contiguous(), "gloo would silently reduce the wrong memory"
        self._queue.pending.append(
            dist.all_reduce(tensor, OPERATIONS[how], group=self._groups[key], async_op=True).wait
        )

    # gloo's own all-gather and reduce-scatter each make a hidden copy of the whole, and the second
    # moves twice the bytes.

    def all_gather(self, whole: torch.Tensor, shard: torch.Tensor, key: ProcessGroupKey) -> None:
        parts = dict(zip(key.devices, whole.view(len(key.devices), -1), strict=True))
        parts.pop(self.index).copy_(shard)
        self._swap(key, (dict.fromkeys(parts, shard), parts))

    def reduce_scatter(
        self, shard: torch.Tensor, whole: torch.Tensor, key: ProcessGroupKey
    ) -> None:
        parts = dict(zip(key.devices, whole.view(len(key.devices), -1), strict=True))
        own = parts.pop(self.index)
        terms = {device: torch.empty_like(shard) for device in parts}
        self._swap(key, (parts, terms))
        self.then(lambda: [shard.add_(term) for term in (own, *terms.values())])

    def gather_from_owners(
        self, whole: torch.Tensor, shard: torch.Tensor, spans: Spans, key: ProcessGroupKey
    ) -> None:
        parts, sent = {owner: whole[span] for owner, span in spans.items()}, {}
        if self.index in parts:
            parts.pop(self.index).copy_(shard)
            sent = {device: shard for device in key.devices if device != self.index}
        self._swap(key, (sent, parts))

    def reduce_to_owners(
        self, shard: torch.Tensor, whole: torch.Tensor, spans: Spans, key: ProcessGroupKey
    ) -> None:
        parts = {owner: whole[span] for owner, span in spans.items()}
        if self.index not in parts:
            return self._swap(key, (parts, {}))
        own = parts.pop(self.index)
        terms = {device: torch.empty_like(shard) for device in key.devices if device != self.index}
        self._swap(key, (parts, terms))
        self.then(lambda: [shard.add_(term) for term in (own, *terms.values())])

    def all_to_all(
        self,
        into: torch.Tensor,
        rows: torch.Tensor,
        received: list[int],
        sent: list[int],
        key: ProcessGroupKey,
    ) -> None:
        ours = dict(zip(key.devices, rows.split(sent), strict=True))
        theirs = dict(zip(key.devices, into.split(received), strict=True))
        own = theirs.pop(self.index), ours.pop(self.index)
        self._swap(key, (ours, theirs))
        own[0].copy_(own[1])

    def dispatch(
        self,
        rows: torch.Tensor,
        counts: torch.Tensor,
        most: int,
        key: ProcessGroupKey,
        arrived: Arrived,
    ) -> None:
        # gloo takes a buffer that is too large, so the rows need not wait for their counts.
        sent, received = counts.sum(1).tolist(), counts.clone()
        ours = dict(zip(key.devices, rows[: sum(sent)].split(sent), strict=True))
        own = ours.pop(self.index)
        theirs = {device: rows.new_empty(most, rows.shape[1]) for device in ours}
        numbers = [
            {device: row for device, row in zip(key.devices, each, strict=True) if device in ours}
            for each in (counts, received)
        ]
        self._swap(key, (numbers[0], numbers[1]), (ours, theirs))

        def join() -> None:
            sizes = zip(key.devices, received.sum(1).tolist(), strict=True)
            parts = [theirs.get(device, own)[:size] for device, size in sizes]
            arrived(torch.cat(parts), counts.numpy(), received.numpy())

        self.then(join)

    def _swap(self, key: ProcessGroupKey, *messages: tuple[Tensors, Tensors]) -> None:
        """One operation of the lane. Each message is what to send to each peer, and where to receive."""
        works = [self._irecv(t, peer, key) for _, into in messages for peer, t in into.items()]
        works += [self._isend(t, peer, key) for sent, _ in messages for peer, t in sent.items()]
        self._queue.pending.append(lambda: [work.wait() for work in works])

    def then(self, function: Callable[[], object]) -> None:
        pending = self._queue.pending
        operation = pending.pop()

        def finish() -> None:
            operation()
            function()

        pending.append(finish)

    def enqueue(self, function: Callable[[], object]) -> None:
        def run() -> None:
            if self._failure.done():
                return
            queue = self._issuing.queue = _Queue()
            try:
                function()
                queue.finish(queue.issued)
            except Exception as error:
                with suppress(InvalidStateError):  # another lane has failed first
                    self._failure.set_exception(error)

        future = self._threads[self._lane].submit(run)

        def finish() -> None:
            wait([future, self._failure], return_when=FIRST_COMPLETED)
            if self._failure.done():
                self._failure.result()

        self._queue.pending.append(finish)

    def use(self, tensors: Iterable[torch.Tensor]) -> None:
        """All lanes share one allocator."""

    def mark(self) -> Callable[[], None]:
        queue = self._queue
        return functools.partial(queue.finish, queue.issued)

    def empty_cache(self) -> None:
        """The system sees to that."""

    def make_room(self, needed: Collection[ProcessGroupKey]) -> None:
        """gloo's groups are small, and so are kept for later plans."""

    def hold(self, value: object) -> None:
        """Kernels have ended when they return, and gloo keeps what it still uses."""

    def record(self, event: str, lane: Lane) -> None:
        self._events[event] = self._queues[lane], self._queues[lane].issued

    def wait(self, event: str, lane: Lane) -> None:
        queue, count = self._events[event]
        queue.finish(count)


def _nothing() -> None:
    """An operation that leaves nothing to wait for."""


def calm_gloo_threads() -> None:
    """Keeps gloo's socket threads from preempting the thread that is about to feed them."""
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if (task / "comm").read_text().startswith("gloo_tcp"):
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))
