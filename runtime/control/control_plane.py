"""The control plane between the driver processes of one job.

Ranks agree through collectives on a gloo process group, and learn of faults through a c10d store.
Under the local launcher there is one rank, and nothing is sent.
"""

import operator
import select
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

from piper.errors import LaunchError, PiperError, WorkerError
from piper.runtime.control.collectives import Collectives
from piper.runtime.control.monitor import Ending
from piper.runtime.control.peers import Peers
from piper.runtime.control.processes import LOOPBACK, Processes
from piper.util import printing

T = TypeVar("T")
Shared = TypeVar("Shared")

Merge = Callable[[T, T], T]
"""Joins the values of two neighbouring ranges of ranks, the lower first. It must be associative."""
Readers = Mapping[socket.socket, Callable[[], None]]
"""Sockets, each with the function to call when it has something to read."""
_GRACE_SECONDS = 4.0
"""How much longer the others wait than rank 0, so that all of them give the same table."""
_LEAST_SILENCE = 10.0


class RankLocation(NamedTuple):
    """Where one rank runs, in relation to the others."""

    local_rank: int = 0
    ranks_on_host: int = 1
    interface: str | None = LOOPBACK
    """The network interface by which it reaches the other ranks."""
    store: tuple[str, int] | None = None
    """The address of the c10d store, where its worker finds the others."""
    clocks: Sequence[int] = (0,)
    """For each rank of the job: the first rank that has the same clock."""


class Ranks:
    """This process's end of the control plane: its connection to other ranks, and its workers' processes.

    All ranks call each collective together. Its `label` names the call that is under way.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        peers: Peers | None = None,
        location: RankLocation = RankLocation(),  # noqa: B008
        silence: float = 0.0,
    ) -> None:
        """A link is given up once it has been silent for `silence` seconds.

        A rank may rightly be waited for much longer, as while it traces, but its heartbeat goes on.
        """
        self.rank, self.size, self.location = rank, size, location
        self.processes = Processes()
        self._peers, self._silence = peers, max(silence, _LEAST_SILENCE)
        self._collectives = 0
        """How many this rank has started."""
        if peers:
            weakref.finalize(self, peers.close, Ending.gone(rank))

    @property
    def alive(self) -> bool:
        return self.processes.end.alive

    def require_alive(self) -> None:
        if not self.alive:
            raise LaunchError("This run has been closed.\nLaunch the plan again.")

    @contextmanager
    def limit(self, seconds: float) -> Iterator[float]:
        """Gives a deadline. Whatever interrupts the block leaves ranks out of step, and ends the run."""
        self.require_alive()
        grace = _GRACE_SECONDS if self.rank > 0 else 0.0
        try:
            if self._peers:
                self._peers.monitor.report = self.processes.statuses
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
        finally:
            if self._peers:
                self._peers.monitor.report = None

    def wait(
        self, done: Callable[[], object], deadline: float, readers: Readers | None = None
    ) -> None:
        """Serves the `readers` until `done()`. Raises if another rank has failed, or at the deadline."""
        handlers: dict[int, Callable[[], object]] = {
            connection.fileno(): read for connection, read in (readers or {}).items()
        }
        if peers := self._peers:
            handlers[peers.wakeups.fileno()] = lambda: peers.wakeups.read(256)
        poller, start = select.poll(), time.monotonic()
        for descriptor in handlers:
            poller.register(descriptor, select.POLLIN)
        while not done():
            self._check_peers(start)
            seconds_left = deadline - time.monotonic()
            if ready := poller.poll(min(max(0.0, seconds_left), 1.0) * 1e3):
                handlers[ready[0][0]]()
            elif seconds_left <= 0:
                raise TimeoutError

    def _check_peers(self, waiting_since: float) -> None:
        """Raises if a rank has failed, has closed its run before this collective, or is out of reach."""
        if not self._peers:
            return
        monitor = self._peers.monitor
        if monitor.ending and monitor.ending.collectives < self._collectives:
            raise WorkerError(monitor.ending.message)
        since = time.monotonic() - self._silence
        if waiting_since < since and (peer := monitor.silent_rank(since)) is not None:
            raise WorkerError(
                f"The link to rank {peer} is down: it cannot be reached "
                f"(no answer for {self._silence:g} s)."
            )

    def _run(self, function: Callable[[Collectives], T], deadline: float) -> T:
        assert self._peers
        self._collectives += 1
        future = self._peers.submit(function)
        self.wait(future.done, deadline)
        return future.result()

    # Collectives within a `limit`

    def all_reduce(self, label: str, value: T, merge: Merge[T], deadline: float) -> T:
        """Returns the values of all ranks, merged. Its time grows with the logarithm of their number."""
        if self.size == 1:
            return value

        def merge_alike(lower: _Labelled, upper: _Labelled) -> _Labelled:
            labels = {**upper[0], **lower[0]}
            return labels, merge(lower[1], upper[1]) if len(labels) == 1 else None

        own: _Labelled = {label: self.rank}, value
        labels, merged = self._run(lambda group: group.all_reduce(own, merge_alike), deadline)
        if len(labels) > 1:
            first, other, *_ = sorted(labels, key=labels.__getitem__)
            raise WorkerError(
                f"Rank 0 is in {first}, but rank {labels[other]} is in {other}.\n"
                "All ranks must call the run's methods together, in the same order."
            )
        return cast(T, merged)

    def all_to_all(self, label: str, outgoing: Mapping[int, T], deadline: float) -> list[T]:
        """Sends values straight to the ranks that they are for. Returns this rank's, by sender."""
        if self.size == 1:
            return list(outgoing.values())
        remote = {rank: value for rank, value in outgoing.items() if rank != self.rank}
        receivers = self.all_reduce(label, [sum(1 << r for r in remote)], operator.add, deadline)
        sources = [rank for rank, bits in enumerate(receivers) if bits >> self.rank & 1]
        values = self._run(lambda group: group.exchange(remote, sources), deadline)
        received = dict(zip(sources, values, strict=True))
        if self.rank in outgoing:
            received[self.rank] = outgoing[self.rank]
        return [received[rank] for rank in sorted(received)]

    def clock_offset(self, deadline: float) -> float:
        """Measures how far this clock is ahead of rank 0's, to within half of the fastest round trip."""
        clocks = self.location.clocks
        measured = sorted(set(clocks) - {0})
        if not measured:
            return 0.0
        offset = self._run(lambda group: group.clock_offset(measured), deadline)
        offsets = self.all_reduce("profile", [offset], operator.add, deadline)
        return offsets[clocks[self.rank]]

    # Work on every rank. If `function` raises on one, all raise, and the run can go on.

    def run_and_reduce(
        self,
        label: str,
        function: Callable[[], tuple[T, Shared]],
        merge: Merge[Shared],
        seconds: float,
    ) -> tuple[T, Shared]:
        """Calls `function`, which returns a pair. Returns this rank's first, and all seconds merged."""
        self.require_alive()
        if self.size == 1:
            return function()

        def first_failure_or_merged(lower: Any, upper: Any) -> Any:
            if isinstance(lower, _Failure):
                return lower
            if isinstance(upper, _Failure):
                return upper
            try:
                return merge(lower, upper)
            except Exception as error:
                return _Failure.of(error, self.rank)

        def share(value: Shared | _Failure) -> Shared | _Failure:
            with self.limit(seconds) as deadline:
                return self.all_reduce(label, value, first_failure_or_merged, deadline)

        try:
            local, shared = function()
        except Exception as error:
            share(_Failure.of(error, self.rank))
            raise
        merged = share(shared)
        if isinstance(merged, _Failure):
            raise merged.kind(merged.message)
        return local, merged

    def run_and_gather(
        self, label: str, function: Callable[[], tuple[T, Shared]], seconds: float
    ) -> tuple[T, list[Shared]]:
        """As `run_and_reduce`, with a list of every rank's second result."""

        def listed() -> tuple[T, list[Shared]]:
            local, shared = function()
            return local, [shared]

        return self.run_and_reduce(label, listed, operator.add, seconds)

    def all_gather(self, label: str, function: Callable[[], T], seconds: float) -> list[T]:
        """As `run_and_gather`, for a function whose whole result is sent to all."""
        _, by_rank = self.run_and_gather(label, lambda: (None, function()), seconds)
        return by_rank

    def broadcast(self, label: str, function: Callable[[], T], seconds: float, rank: int = 0) -> T:
        """As `all_gather`, but only `rank` calls `function`. All return its result."""

        def call() -> tuple[None, list[T]]:
            return None, [function()] if self.rank == rank else []

        _, results = self.run_and_reduce(label, call, operator.add, seconds)
        return cast(T, results[0])

    def decide_aside(self, name: str, value: Any, decide: Callable[[Sequence[Any]], T]) -> T:
        """Rank 0 calls `decide` on the values of all ranks, and all return its result.

        It is for a thread in the background, and so is no collective: it goes through the store, as
        JSON, under a `name` that is used once. It waits until the job ends, and then raises.
        """
        if not self._peers:
            return decide([value])
        return cast(T, self._peers.decide_aside(name, value, decide, self.rank, self.size))

    def _status_table(self) -> str:
        """Asks what every worker is doing, for the message of a timeout."""
        by_rank = dict(self._peers.monitor.statuses()) if self._peers else {}
        by_rank[self.rank] = self.processes.statuses()
        statuses = sorted(status for own in by_rank.values() for status in own.items())
        rows = [[f"  device {device}", status] for device, status in statuses]
        silent = [
            [f"  rank {rank}", "is not in this call, or cannot be reached"]
            for rank in range(self.size)
            if rank not in by_rank
        ]
        return printing.table(rows + silent)

    def interrupt(self) -> None:
        """Makes another thread's wait fail. That thread then closes what it was waiting on."""
        if self._peers:
            self._peers.monitor.end(Ending(f"Rank {self.rank} has closed its run."))
        for child in self.processes.children.values():
            child.process.kill()

    def close(self, error: BaseException | None = None) -> None:
        """Tells the other ranks why this one stops, and ends its workers.

        The others are told first, so that they hear of the cause before they see its effects.
        """
        if isinstance(error, WorkerError):
            ending = Ending(str(error))
        elif error and not isinstance(error, PiperError | SystemExit):
            ending = Ending(f"Rank {self.rank} stopped with {type(error).__name__}: {error}")
        elif error:
            ending = Ending(f"Rank {self.rank} has closed its run: {error}", self._collectives)
        else:
            ending = Ending(f"Rank {self.rank} has closed its run.", self._collectives)
        try:
            if self._peers:
                self._peers.close(ending)
        finally:
            self.processes.end()


_Labelled = tuple[Mapping[str, int], Any]
"""The first rank that is in each call, and the merged value if all are in the same."""


class _Failure(NamedTuple):
    """An exception on one rank, as it is sent to the others in place of a result."""

    kind: type[PiperError]
    message: str

    @staticmethod
    def of(error: Exception, rank: int) -> "_Failure":
        if isinstance(error, PiperError):
            return _Failure(type(error), f"On rank {rank}: {error}")
        return _Failure(PiperError, f"On rank {rank}: {type(error).__name__}: {error}")
