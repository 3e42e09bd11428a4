"""The control plane between the driver processes of one job.

Each rank talks to rank 0, which passes everything on. Under the local launcher there is one rank,
and nothing is sent.
"""

import functools
import selectors
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar, cast

from piper.errors import LaunchError, PiperError, WorkerError
from piper.runtime.control import rpc
from piper.runtime.control.processes import LOOPBACK, Processes
from piper.util import printing

T = TypeVar("T")
Shared = TypeVar("Shared")

Readers = Mapping[socket.socket, Callable[[], None]]
"""Sockets, each with the function to call when it has something to read."""
_GRACE_SECONDS = 4.0
"""How much longer the others wait than rank 0, which can tell what all of them were doing."""
_LEAST_SILENCE = 10.0


class RankLocation(NamedTuple):
    """Where one rank runs, in relation to the others."""

    local_rank: int = 0
    ranks_on_host: int = 1
    interface: str | None = LOOPBACK
    """The network interface by which it reaches the other ranks."""
    store: tuple[str, int] | None = None
    """The address of the c10d store, where its worker finds the others."""
    shares_clock: bool = True
    """Whether its clock is rank 0's."""


class Ranks:
    """This process's end of the control plane: its links to other ranks, and its workers' processes.

    Rank 0 has a link to every other rank, and each of those has one to rank 0. A message is a pair
    of its kind and its contents.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        links: Mapping[int, socket.socket] | None = None,
        location: RankLocation = RankLocation(),  # noqa: B008
        store: object = None,
    ) -> None:
        """`store` is the workers' c10d store if this process serves it, to be kept alive."""
        self.rank, self.size, self.location, self._store = rank, size, location, store
        self.processes = Processes()
        self._links = dict(links or {})
        self._inbox: dict[tuple[str, int], deque[Any]] = defaultdict(deque)
        self._closed: dict[int, str] = {}
        """The reason that each rank gave, of those that have closed their runs."""

    @property
    def alive(self) -> bool:
        return self.processes.end.alive

    def watch_links(self, seconds: float) -> None:
        """Has the kernel give up a link that is silent for so long.

        A rank may rightly be waited for much longer, as while it traces, but its host still answers.
        """
        seconds = max(seconds, _LEAST_SILENCE)
        options = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": round(seconds * 1000)}
        for link in self._links.values():
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in options.items():
                if hasattr(socket, name):
                    link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def require_alive(self) -> None:
        if not self.alive:
            raise LaunchError("This run has been closed.\nLaunch the plan again.")

    @contextmanager
    def limit(self, seconds: float) -> Iterator[float]:
        """Gives a deadline. Whatever interrupts the block leaves ranks out of step, and ends the run."""
        self.require_alive()
        grace = _GRACE_SECONDS if self.rank > 0 else 0.0
        try:
            try:
                yield time.monotonic() + seconds + grace
            except TimeoutError:
                raise WorkerError(
                    f"The run made no progress for {seconds:g} s.\n{self._status_table()}\n"
                    "If the work really takes that long, raise launch(..., timeout=)."
                ) from None
        except BaseException as error:
            self.close(error)
            raise

    def wait(
        self, done: Callable[[], object], deadline: float, readers: Readers | None = None
    ) -> None:
        """Handles messages until `done()`. Raises if another rank has failed, or at the deadline."""
        while not done():
            with selectors.DefaultSelector() as selector:
                links = {
                    link: functools.partial(self._receive, r) for r, link in self._links.items()
                }
                for connection, read in {**links, **(readers or {})}.items():
                    selector.register(connection, selectors.EVENT_READ, read)
                ready = selector.select(max(0.0, deadline - time.monotonic()))
                if not ready:
                    raise TimeoutError
                key, _ = ready[0]
                key.data()

    def _receive(self, peer: int) -> None:
        """Reads one message, and answers it or puts it in the inbox."""
        try:
            kind, contents = rpc.receive(self._links[peer])
        except EOFError:
            raise WorkerError(f"Rank {peer} has gone: its process ended, or its host.") from None
        except OSError as error:
            if error.errno is None:  # a deadline of this process
                raise
            raise _unreachable(peer, error) from None
        if kind == "failed":
            raise WorkerError(contents)
        if kind == "closed":
            self._links.pop(peer).close()
            self._closed[peer] = contents
        elif kind == "status?":
            self._send(peer, rpc.encode(("status", self.processes.statuses())))
        elif kind == "time?":
            self._send(peer, rpc.encode(("time", time.perf_counter())))
        else:
            self._inbox[kind, peer].append(contents)

    def _send(self, peer: int, frame: memoryview) -> None:
        try:
            if peer in self._links:
                self._links[peer].sendall(frame)
        except OSError as error:
            if not isinstance(error, ConnectionError):
                if error.errno is None:  # a deadline of this process
                    raise
                raise _unreachable(peer, error) from None
            while peer in self._links:  # its last words say why
                self._receive(peer)

    def _next(self, kind: str, peer: int, deadline: float) -> Any:
        """Waits for the next message of this kind from `peer`, and returns its contents."""
        self.wait(lambda: self._inbox[kind, peer] or self._closed.get(peer), deadline)
        if not self._inbox[kind, peer]:
            raise WorkerError(self._closed[peer])
        return self._inbox[kind, peer].popleft()

    def gather(self, label: str, value: T, deadline: float, everywhere: bool = True) -> list[T]:
        """Returns each rank's value. Without `everywhere`, ranks other than 0 get an empty list.

        `label` names the call that is under way, which must be the same on all ranks.
        """
        for link in self._links.values():
            link.settimeout(max(1.0, deadline - time.monotonic()))
        if self.rank > 0:
            self._send(0, rpc.encode(("value", (label, value))))
            return cast(list[T], self._next("values", 0, deadline))
        values = [value]
        for peer in range(1, self.size):
            peer_label, peer_value = self._next("value", peer, deadline)
            if peer_label != label:
                raise WorkerError(
                    f"Rank 0 is in {label}, but rank {peer} is in {peer_label}.\n"
                    "All ranks must call the run's methods together, in the same order."
                )
            values.append(peer_value)
        if self._links:
            frame = rpc.encode(("values", values if everywhere else []))
            for peer in list(self._links):
                self._send(peer, frame)
        return values

    def run_and_gather(
        self, label: str, function: Callable[[], tuple[T, Shared]], seconds: float
    ) -> tuple[T, list[Shared]]:
        """Calls `function` on every rank. If it raises on one, all raise, and the run can go on.

        `function` returns a pair. The first result stays on its rank, and the second is sent to
        all. Returns this rank's first, and every rank's second.
        """
        self.require_alive()
        if self.size == 1:
            local, shared = function()
            return local, [shared]
        try:
            local, shared = function()
        except Exception as error:
            with self.limit(seconds) as deadline:
                self.gather(label, _Failure.of(error, self.rank), deadline)
            raise
        with self.limit(seconds) as deadline:
            by_rank = self.gather(label, shared, deadline)
        for result in by_rank:
            if isinstance(result, _Failure):
                raise result.kind(result.message)
        return local, by_rank

    def all_gather(self, label: str, function: Callable[[], T], seconds: float) -> list[T]:
        """As `run_and_gather`, for a function whose whole result is sent to all."""
        _, by_rank = self.run_and_gather(label, lambda: (None, function()), seconds)
        return by_rank

    def broadcast(self, label: str, function: Callable[[], T], seconds: float, rank: int = 0) -> T:
        """As `all_gather`, but only `rank` calls `function`. All return its result."""
        by_rank = self.all_gather(label, lambda: function() if self.rank == rank else None, seconds)
        return cast(T, by_rank[rank])

    def clock_offset(self, deadline: float) -> float:
        """Measures how far this clock is ahead of rank 0's, to within half of the fastest round trip."""
        if self.location.shares_clock:
            return 0.0
        samples: list[tuple[float, float]] = []
        for _ in range(16):
            before = time.perf_counter()
            self._send(0, rpc.encode(("time?", None)))
            remote_time = self._next("time", 0, deadline)
            after = time.perf_counter()
            samples.append((after - before, (before + after) / 2 - remote_time))
        _, offset = min(samples)
        return offset

    def _status_table(self) -> str:
        """Asks what every worker is doing, for the message of a timeout."""
        peers = list(self._links)
        for peer in peers:
            rpc.try_send(self._links[peer], ("status?", None))
        by_rank, silent = [self.processes.statuses()], []
        deadline = time.monotonic() + 2
        for peer in peers:
            try:
                by_rank.append(self._next("status", peer, deadline))
            except TimeoutError:
                silent.append([f"  rank {peer}", "is not in this call, or cannot be reached"])
        rows = [
            [f"  device {device}", status]
            for statuses in by_rank
            for device, status in sorted(statuses.items())
        ]
        return printing.table(rows + silent)

    def interrupt(self) -> None:
        """Makes another thread's wait fail. That thread then closes what it was waiting on."""
        for link in list(self._links.values()):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        for child in self.processes.children.values():
            child.process.kill()

    def close(self, error: BaseException | None = None) -> None:
        """Tells the other ranks why this one stops, and ends its workers.

        The others are told first, so that they hear of the cause before they see its effects.
        """
        if isinstance(error, WorkerError):
            message = "failed", str(error)
        elif error and not isinstance(error, PiperError | SystemExit):
            message = "failed", f"Rank {self.rank} stopped with {type(error).__name__}: {error}"
        elif error:
            message = "closed", f"Rank {self.rank} has closed its run: {error}"
        else:
            message = "closed", f"Rank {self.rank} has closed its run."
        for link in self._links.values():
            rpc.try_send(link, message)
            link.close()
        self._links, self._store = {}, None
        self.processes.end()


def _unreachable(peer: int, error: OSError) -> WorkerError:
    return WorkerError(f"The link to rank {peer} is down: it cannot be reached ({error.strerror}).")


class _Failure(NamedTuple):
    """An exception on one rank, as it is sent to the others in place of a result."""

    kind: type[PiperError]
    message: str

    @staticmethod
    def of(error: Exception, rank: int) -> "_Failure":
        if isinstance(error, PiperError):
            return _Failure(type(error), f"On rank {rank}: {error}")
        return _Failure(PiperError, f"On rank {rank}: {type(error).__name__}: {error}")
