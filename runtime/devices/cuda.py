"""Lanes on a GPU: a CUDA stream each, tied by CUDA events, with NCCL. The host waits only at the end,
for the counts of experts, for some offloads, and where torch computes on the arrays of a framework that
cannot wait for its streams.
"""

import gc
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import cuda

from piper.errors import LaunchError
from piper.frontends.util.arrays import FollowTorch, Imported, keeping_imports
from piper.ir.instructions import COMPUTE, Lane
from piper.ir.streams import StreamConfig
from piper.profiling.recording import Stamp
from piper.runtime.devices.base import (
    OPERATIONS,
    Arrived,
    Backend,
    Membership,
    ProcessGroupKey,
    Spans,
)

MOST_HELD = 64
"""Bounds the memory that a host far ahead of its GPU keeps from being used again."""


class CudaBackend(Backend):
    """A GPU, which communicates through NCCL."""

    def __init__(self, member: Membership) -> None:
        super().__init__(member)
        if len(member.devices) > 1 and (version := cuda.nccl.version()) < (2, 26):
            raise LaunchError(f"NCCL {version} cannot order launches; Piper needs 2.26 or later.")
        self.where = torch.device("cuda", member.gpu)
        self._gpu = member.gpu
        cuda.set_device(member.gpu)
        self._join("nccl", device_id=self.where)
        properties = cuda.get_device_properties(member.gpu)
        self.sms, self.uuid = properties.multi_processor_count, str(properties.uuid)
        self._default = cuda.current_stream()
        self._configs: Mapping[str, StreamConfig] = {}
        self._streams: dict[tuple[Lane, StreamConfig], Any] = {
            (COMPUTE, StreamConfig()): self._default
        }
        self._green: dict[tuple[Lane, StreamConfig], tuple[Any, Any]] = {}
        """Green contexts and their streams. They stay, as torch's allocator remembers the streams."""
        self._events: dict[str, Any] = {}
        self._lanes: dict[str, Lane] = {}
        self._timed: list[tuple[str, Lane, Any, Any]] = []
        self._in_use: deque[tuple[Any, object]] = deque()
        self._borrowed: WeakKeyDictionary[Any, FollowTorch | None] = WeakKeyDictionary()
        """The storages of other frameworks that kernels have taken, for as long as torch has them."""
        self._lane, self._computes = COMPUTE, {COMPUTE}
        self._held: Lane | None = None
        self._node = self._held_node = ""
        self._later: list[Callable[[], object]] = []
        """What remains to be issued to the lane `_held`, once the host has read some counts."""

    def _options(self, key: ProcessGroupKey) -> Any:
        config = key.config.for_transfers() if key.directed else key.config
        if not any(config):
            return None
        # Transfers run on the group's own stream, which has only two priorities.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=config.priority < 0)
        options._timeout = self._timeout  # or torch warns that it overrides this
        if config.sms:
            options.config.min_ctas, options.config.max_ctas = 1, config.sms
        return options

    def connect(self, keys: Iterable[ProcessGroupKey]) -> None:
        if new := [key for key in keys if key not in self._groups]:
            self.empty_cache()  # NCCL allocates outside torch's cache, which holds a step's peak
            super().connect(new)

    def make_room(self, needed: Collection[ProcessGroupKey]) -> None:
        """A communicator takes up to gigabytes. All are ended, and not only those that are not needed:
        lanes and groups take turns through torch's pool of streams, so old and new would share some."""
        if set(needed) != set(self._groups):
            self.disconnect(list(self._groups))
            self._streams = {(COMPUTE, StreamConfig()): self._default}
        self.empty_cache()

    def empty_cache(self) -> None:
        gc.collect()
        cuda.empty_cache()

    def limit(self, configs: Mapping[str, StreamConfig], computing: Collection[Lane]) -> None:
        self._configs, self._computes = configs, {COMPUTE, *computing}

    def _stream(self, lane: Lane) -> Any:
        config = self._configs.get(lane.stream, StreamConfig())
        if (lane, config) not in self._streams:
            if config.sms and lane in self._computes:
                self._streams[lane, config] = self._green_stream(lane, config)
            else:
                self._streams[lane, config] = cuda.Stream(priority=config.priority)
        return self._streams[lane, config]

    def _green_stream(self, lane: Lane, config: StreamConfig) -> Any:
        if (lane, config) not in self._green:
            green = cuda.green_contexts.GreenContext
            context: Any = green.create(num_sms=config.sms, device_id=self._gpu)
            self._green[lane, config] = context, context.Stream()
        return self._green[lane, config][1]

    def _issue(self, lane: Lane, function: Callable[[], object]) -> None:
        """At once, or in its turn if the lane is held."""
        if lane == self._held:
            self._later.append(function)
        else:
            function()

    def _release(self) -> None:
        later, lane, self._later, self._held = self._later, self._held, [], None
        if lane:
            with cuda.stream(self._stream(lane)), self.marking(self._held_node):
                for function in later:
                    function()

    def _now(self, timed: bool = False) -> Any:
        event = cuda.Event(enable_timing=timed)
        event.record(cuda.current_stream())
        return event

    def begin(self, profile: bool) -> None:
        self._profiling = profile
        if (computing := self._stream(COMPUTE)) is not self._default:
            computing.wait_stream(self._default)  # on which the state was made or restored
        if profile:
            # Events give only differences, so one is tied to the host's clock.
            self._anchor = self._now(timed=True)
            self._anchor.synchronize()
            self._anchored_at = time.perf_counter()

    def finish(self) -> list[Stamp]:
        cuda.synchronize()

        def clock(event: Any) -> float:
            return self._anchored_at + float(self._anchor.elapsed_time(event)) / 1e3

        stamps = [
            Stamp(node, lane, clock(start), clock(end)) for node, lane, start, end in self._timed
        ]
        for finished in (self._timed, self._events, self._in_use):
            finished.clear()
        return stamps

    @contextmanager
    def _timing(self, lane: Lane, node: str | None) -> Iterator[None]:
        with cuda.stream(self._stream(lane)):
            self._node = node or ""
            self._lane, start = lane, self._now(timed=True) if self._profiling and node else None
            yield
            if start and node:
                self._issue(
                    lane, lambda: self._timed.append((node, lane, start, self._now(timed=True)))
                )

    @contextmanager
    def on(self, lane: Lane, node: str | None = None) -> Iterator[None]:
        if node or lane == self._held:  # communication is launched in the plan's order
            self._release()
        with self._timing(lane, node), keeping_imports() as imported:
            yield
            if imported:
                self.hold(imported)

    @contextmanager
    def computing(self, lane: Lane, node: str) -> Iterator[None]:
        if lane == self._held:
            self._release()
        with self._timing(lane, node), keeping_imports() as imported:
            yield
            self._hand_back(imported)
        self._release()  # the GPU now has work while the host waits

    def _hand_back(self, imported: Sequence[Imported]) -> None:
        """After a kernel that may have used other frameworks' memory, which they may soon write to.

        That includes what an earlier kernel took, and has saved for this one.
        """
        self._borrowed.update((t.untyped_storage(), follow) for t, follow in imported if t.is_cuda)
        for follow in {*self._borrowed.values(), *(follow for _, follow in imported)}:
            if follow:
                follow(self.where)
            else:
                self._now().synchronize()

    def in_use(self) -> int | None:
        return cuda.memory_allocated()

    @contextmanager
    def watching_memory(self) -> Iterator[Callable[[], int]]:
        cuda.reset_peak_memory_stats()
        yield cuda.max_memory_allocated

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # Memory from the lane's own pool is free at once; that of the compute stream may not be.
        tensor = torch.empty(shape, dtype=dtype, device=self.where)
        tensor.record_stream(self._stream(COMPUTE))
        return tensor

    def load(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(self.where, non_blocking=True)

    def store(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.to("cpu", non_blocking=True, copy=True)
        self.hold(tensor)
        return copy

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for into, source in pairs:
            into.copy_(source, non_blocking=True)

    def fence(self) -> Callable[[], None]:
        reached = self._now()

        def wait() -> None:
            reached.synchronize()
            self._in_use = deque(held for held in self._in_use if not held[0].query())

        return wait

    def send(self, tensor: torch.Tensor, key: ProcessGroupKey) -> None:
        # Transfers run on the group's own stream. `wait` ties the lane to it, not the host.
        self._isend(tensor, key.devices[1], key).wait()
        self.hold(tensor)

    def receive(self, tensor: torch.Tensor, key: ProcessGroupKey) -> None:
        self._irecv(tensor, key.devices[0], key).wait()

    # With async_op=False a collective runs on the current stream, and the host does not wait.

    def all_reduce(self, tensor: torch.Tensor, key: ProcessGroupKey, how: str = "sum") -> None:
        dist.all_reduce(tensor, OPERATIONS[how], group=self._groups[key], async_op=False)

    def all_gather(self, whole: torch.Tensor, shard: torch.Tensor, key: ProcessGroupKey) -> None:
        is_as_nccl_fills_it = _is_ascending(key) and whole.is_contiguous()
        ranked = whole if is_as_nccl_fills_it else whole.new_empty(whole.shape)
        _collective("all_gather")(ranked.view(-1), shard, group=self._groups[key], async_op=False)
        if ranked is not whole:
            parts, arrived = (each.view(len(key.devices), -1).unbind() for each in (whole, ranked))
            for part, source in zip(_by_rank(parts, key), arrived, strict=True):
                part.copy_(source)

    def reduce_scatter(
        self, shard: torch.Tensor, whole: torch.Tensor, key: ProcessGroupKey
    ) -> None:
        if not (_is_ascending(key) and whole.is_contiguous()):
            whole = torch.cat(_by_rank(whole.view(len(key.devices), -1).unbind(), key))
        if whole.is_complex():  # which this collective alone does not see to
            shard, whole = (torch.view_as_real(each).view(-1) for each in (shard, whole))
        own = whole.view(len(key.devices), -1)[sorted(key.devices).index(self.index)]
        _collective("reduce_scatter")(own, whole, group=self._groups[key], async_op=False)
        shard.add_(own)

    def gather_from_owners(
        self, whole: torch.Tensor, shard: torch.Tensor, spans: Spans, key: ProcessGroupKey
    ) -> None:
        if self.index in spans:
            whole[spans[self.index]].copy_(shard)
        for owner, span in spans.items():
            dist.broadcast(whole[span], self._ranks[owner], self._groups[key], async_op=False)

    def reduce_to_owners(
        self, shard: torch.Tensor, whole: torch.Tensor, spans: Spans, key: ProcessGroupKey
    ) -> None:
        for owner, span in spans.items():
            part = torch.view_as_real(whole[span]) if whole.is_complex() else whole[span]
            dist.reduce(part, self._ranks[owner], group=self._groups[key], async_op=False)
        if self.index in spans:
            shard.add_(whole[spans[self.index]])

    def all_to_all(
        self,
        into: torch.Tensor,
        rows: torch.Tensor,
        received: list[int],
        sent: list[int],
        key: ProcessGroupKey,
    ) -> None:
        group = self._groups[key]
        if _is_ascending(key):
            dist.all_to_all_single(into, rows, received, sent, group=group, async_op=False)
        else:
            theirs = _by_rank(into.split(received), key)
            ours = _by_rank(rows.split(sent), key)
            dist.all_to_all(theirs, ours, group=group)
        self.hold(rows)

    def dispatch(
        self,
        rows: torch.Tensor,
        counts: torch.Tensor,
        most: int,
        key: ProcessGroupKey,
        arrived: Arrived,
    ) -> None:
        ones, theirs = [1] * len(counts), torch.empty_like(counts)
        self.all_to_all(theirs, counts, ones, ones, key)
        both, copied = self.store(torch.stack([counts, theirs])), self._now()

        def send_rows() -> None:
            copied.synchronize()
            sent, received = (each.sum(1).tolist() for each in both)
            into = self.empty((sum(received), rows.shape[1]), rows.dtype)
            self.all_to_all(into, rows[: sum(sent)], received, sent, key)
            arrived(into, *both.numpy())

        self._held, self._held_node, self._later = self._lane, self._node, [send_rows]

    def then(self, function: Callable[[], object]) -> None:
        function()

    def enqueue(self, function: Callable[[], object]) -> None:
        function()

    def use(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            tensor.record_stream(cuda.current_stream())

    def mark(self) -> Callable[[], None]:
        return lambda: None  # a stream runs its work in order

    def record(self, event: str, lane: Lane) -> None:
        def record() -> None:
            recorded = cuda.Event()
            recorded.record(self._stream(lane))
            self._lanes[event], self._events[event] = lane, recorded

        self._issue(lane, record)

    def wait(self, event: str, lane: Lane) -> None:
        if event not in self._events or lane == self._held:
            self._release()
        self._stream(lane).wait_event(self._events[event])

    def unfinished(self) -> list[str]:
        first: dict[Lane, str] = {}
        for name, event in list(self._events.items()):
            if self._lanes[name] not in first and not event.query():
                first[self._lanes[name]] = name
        return list(first.values())

    def hold(self, value: object) -> None:
        """torch's allocator knows only the stream that made a tensor, and another framework's knows
        none of torch's. Either would hand its memory out as soon as it is dropped."""
        if len(self._in_use) > MOST_HELD:
            self._in_use[0][0].synchronize()
            self._in_use.popleft()
        while self._in_use and self._in_use[0][0].query():
            self._in_use.popleft()
        self._in_use.append((self._now(), value))


def _is_ascending(key: ProcessGroupKey) -> bool:
    """torch ranks a group's members in ascending order, whatever the order of their parts."""
    return all(first < second for first, second in pairwise(key.devices))


def _by_rank(parts: Sequence[torch.Tensor], key: ProcessGroupKey) -> list[torch.Tensor]:
    """One part for each member, in the order of torch's ranks."""
    by_device = dict(zip(key.devices, parts, strict=True))
    return [by_device[device] for device in sorted(by_device)]


def _collective(name: str) -> Callable[..., Any]:
    """torch 2.13 gave these new names, and warns of the old."""
    old = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}[name]
    function: Callable[..., Any] = getattr(dist, f"{name}_single", None) or getattr(dist, old)
    return function
