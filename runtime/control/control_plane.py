"""The driver processes of one job. Each talks to rank 0, which passes everything on.

Under the local launcher there is one, and all of this comes to nothing.
"""

import functools
import selectors
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from piper.errors import LaunchError, PiperError, WorkerError
from piper.runtime.control import rpc
from piper.runtime.control.processes import LOOPBACK, Processes
from piper.util import printing

Readers = Mapping[socket.socket, Callable[[], None]]
_GRACE_SECONDS = 4.0
"""How much longer the others wait than rank 0, which can tell what all of them were doing."""
_LEAST_SILENCE = 10.0


class RankLocation(NamedTuple):
    """Where one rank runs."""

    local_rank: int = 0
    neighbours: int = 1
    """The ranks on its host."""
    interface: str | None = LOOPBACK
    store: tuple[str, int] | None = None
    """Where its worker finds the others."""
    has_first_clock: bool = True


class Ranks:
    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        links: Mapping[int, socket.socket] | None = None,
        site: RankLocation = RankLocation(),  # noqa: B008
        store: object = None,
    ) -> None:
        """`store` is the workers', if this process serves it."""
        self.rank, self.size, self.site, self._store = rank, size, site, store
        self.processes = Processes()
        self._links = dict(links or {})
        self._inbox: dict[tuple[str, int], deque[Any]] = defaultdict(deque)
        self._gone: dict[int, str] = {}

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
            for name in filter(functools.partial(hasattr, socket), options):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])

    def require_alive(self) -> None:
        if not self.alive:
            raise LaunchError("This run has been closed.\nLaunch the plan again.")

    @contextmanager
    def limit(self, seconds: float) -> Iterator[float]:
        """Gives a deadline. Whatever interrupts the block leaves ranks out of step, and ends the run."""
        self.require_alive()
        try:
            try:
                yield time.monotonic() + seconds + _GRACE_SECONDS * (self.rank > 0)
            except TimeoutError:
                raise WorkerError(
                    f"The run made no progress for {seconds:g} s.\n{self._table()}\n"
                    "If the work really takes that long, raise launch(..., timeout=)."
                ) from None
        except BaseException as error:
            self.close(error)
            raise

    def wait(
        self, done: Callable[[], object], deadline: float, readers: Readers | None = None
    ) -> None:
        """Hears the other ranks meanwhile, and raises if one of them has failed."""
        while not done():
            with selectors.DefaultSelector() as selector:
                links = {link: functools.partial(self._hear, r) for r, link in self._links.items()}
                for connection, read in {**links, **(readers or {})}.items():
                    selector.register(connection, selectors.EVENT_READ, read)
                if not (ready := selector.select(max(0.0, deadline - time.monotonic()))):
                    raise TimeoutError
                ready[0][0].data()

    def _hear(self, peer: int) -> None:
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
            self._gone[peer] = contents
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
                raise error if error.errno is None else _unreachable(peer, error) from None
            while peer in self._links:  # its last words say why
                self._hear(peer)

    def _next(self, kind: str, peer: int, deadline: float) -> Any:
        self.wait(lambda: self._inbox[kind, peer] or self._gone.get(peer), deadline)
        if not self._inbox[kind, peer]:
            raise WorkerError(self._gone[peer])
        return self._inbox[kind, peer].popleft()

    def gather(self, label: str, value: Any, deadline: float, everywhere: bool = True) -> list[Any]:
        """Each rank's value. Without `everywhere`, all but rank 0 get none."""
        for link in self._links.values():
            link.settimeout(max(1.0, deadline - time.monotonic()))
        if self.rank:
            self._send(0, rpc.encode(("value", (label, value))))
            return self._next("values", 0, deadline)  # type: ignore[no-any-return]
        values = [value]
        for peer in range(1, self.size):
            theirs, value = self._next("value", peer, deadline)
            if theirs != label:
                raise WorkerError(
                    f"Rank 0 is in {label}, but rank {peer} is in {theirs}.\n"
                    "All ranks must call the run's methods together, in the same order."
                )
            values.append(value)
        frame = rpc.encode(("values", values if everywhere else [])) if self._links else None
        for peer in list(self._links) if frame else ():
            self._send(peer, frame)  # type: ignore[arg-type]
        return values

    def together(self, label: str, function: Callable[[], Any], seconds: float) -> list[Any]:
        """Each rank's result. If one raises, all do, and the run can go on."""
        self.require_alive()
        if self.size == 1:
            return [function()]
        result, failure = None, None
        try:
            result = function()
        except Exception as error:
            kind = type(error) if isinstance(error, PiperError) else PiperError
            named = "" if isinstance(error, PiperError) else f"{type(error).__name__}: "
            failure, result = error, _Failure(kind, f"On rank {self.rank}: {named}{error}")
        with self.limit(seconds) as deadline:
            results = self.gather(label, result, deadline)
        if failure:
            raise failure
        for each in results:
            if isinstance(each, _Failure):
                raise each.kind(each.message)
        return results

    def clock_offset(self, deadline: float) -> float:
        """How far this clock is ahead of rank 0's, to within half of the fastest round trip."""
        samples = []
        for _ in range(0 if self.site.has_first_clock else 16):
            before = time.perf_counter()
            self._send(0, rpc.encode(("time?", None)))
            theirs, after = self._next("time", 0, deadline), time.perf_counter()
            samples.append((after - before, (before + after) / 2 - theirs))
        return float(min(samples, default=(0, 0))[1])

    def _table(self) -> str:
        peers = list(self._links)
        for peer in peers:
            rpc.offer(self._links[peer], ("status?", None))
        found = [self.processes.statuses()]
        deadline, silent = time.monotonic() + 2, []
        for peer in peers:
            try:
                found.append(self._next("status", peer, deadline))
            except TimeoutError:
                silent.append([f"  rank {peer}", "is not in this call, or cannot be reached"])
        rows = [[f"  device {d}", text] for each in found for d, text in sorted(each.items())]
        return printing.table(rows + silent)

    def interrupt(self) -> None:
        """Makes another thread's wait fail. That thread then closes what it was waiting on."""
        for link in list(self._links.values()):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        for child in self.processes.children.values():
            child.process.kill()

    def close(self, error: BaseException | None = None) -> None:
        """The others are told first, so that they hear of the cause before they see its effects."""
        if isinstance(error, WorkerError):
            message = "failed", str(error)
        elif error and not isinstance(error, PiperError | SystemExit):
            message = "failed", f"Rank {self.rank} stopped with {type(error).__name__}: {error}"
        else:
            message = (
                "closed",
                f"Rank {self.rank} has closed its run{f': {error}' if error else '.'}",
            )
        for link in self._links.values():
            rpc.offer(link, message)
            link.close()
        self._links, self._store = {}, None
        self.processes.end()


def _unreachable(peer: int, error: OSError) -> WorkerError:
    return WorkerError(f"The link to rank {peer} is down: it cannot be reached ({error.strerror}).")


class _Failure(NamedTuple):
    kind: type[PiperError]
    message: str
