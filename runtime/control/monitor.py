"""A thread in each driver that follows the health of the job, through the c10d store on rank 0.

No step depends on it. It carries what must get through when a collective does not: why a rank has
stopped, what each worker is doing, and heartbeats.
"""

import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Statuses = Mapping[int, str]
"""What each of a rank's workers is doing, by device."""

_ANSWER_SECONDS = 2.0
"""How long the other ranks get to read a notice, or to tell their status."""
_HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.05
_POLLS_PER_SECOND = 2000
"""The most that all ranks together ask of the store."""


class Ending(NamedTuple):
    """The notice of the first rank that stops."""

    message: str
    collectives: int = -1
    """How many collectives it took part in, which the others may still finish. -1 after a fault."""

    @staticmethod
    def gone(rank: int) -> "Ending":
        return Ending(f"Rank {rank} has gone: its process ended, or its host.")


class Monitor:
    """Polls the store, and calls `wake` when the job has ended.

    Only its own thread uses the store, as a call blocks while the link to rank 0 is cut.
    """

    def __init__(self, store: Any, rank: int, size: int, wake: Callable[[], None]) -> None:
        self._store, self._rank, self._size, self._wake = store, rank, size, wake
        self.period = max(_POLL_SECONDS, size / _POLLS_PER_SECOND)
        """The seconds between two of one rank's questions to the store."""
        self._answer_seconds = _ANSWER_SECONDS + 4 * self.period
        self.ending: Ending | None = None
        self.report: Callable[[], Statuses] | None = None
        """Gives this rank's statuses, while it is in a call."""
        self._heard = dict.fromkeys(range(1, size) if rank == 0 else [0], time.monotonic())
        """When each rank last gave a sign of life. Rank 0 watches all, and the others watch it."""
        self._heartbeats: dict[int, bytes] = {}
        self._news = 0
        self._wants_statuses = False
        self._statuses: dict[int, Statuses] = {}
        self._has_work, self._has_statuses = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="piper monitor", daemon=True)
        self._thread.start()

    def end(self, ending: Ending) -> None:
        """Tells all ranks that the job has ended, unless that is known already."""
        self.ending = self.ending or ending
        self._has_work.set()
        self._wake()

    def join(self) -> None:
        """After `end`: waits a little for all ranks to have heard of it."""
        if self._thread is not threading.current_thread():
            self._thread.join(self._answer_seconds + 0.5)

    def silent_rank(self, since: float) -> int | None:
        """Returns a rank from which nothing has been heard since then, if there is one."""
        return next((rank for rank, heard in self._heard.items() if heard < since), None)

    def statuses(self) -> dict[int, Statuses]:
        """Asks the other ranks for theirs. Those that are in no call, or out of reach, are left out."""
        self._wants_statuses = True
        self._has_work.set()
        self._has_statuses.wait(self._answer_seconds + 0.5)
        return self._statuses

    def _run(self) -> None:
        next_heartbeat = 0.0
        try:
            while not self.ending:
                if time.monotonic() >= next_heartbeat:
                    self._exchange_heartbeats()
                    next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
                if self._wants_statuses:
                    self._collect_statuses()
                self._read_news()
                self._has_work.wait(self.period)
                self._has_work.clear()
            self._leave(self.ending)
        except RuntimeError:  # the store has gone
            self.end(Ending.gone(0))
        finally:
            self._store = None
            self._has_statuses.set()

    def _exchange_heartbeats(self) -> None:
        self._store.add(f"heartbeat/{self._rank}", 1)
        keys = [f"heartbeat/{rank}" for rank in self._heard]
        if not self._heartbeats:
            for key in keys:
                self._store.add(key, 0)
        for rank, count in zip(self._heard, self._store.multi_get(keys), strict=True):
            if self._rank > 0 or count != self._heartbeats.get(rank):
                self._heard[rank], self._heartbeats[rank] = time.monotonic(), count

    def _read_news(self) -> None:
        """The counter "news" moves when the job ends, and when a rank asks for statuses."""
        news = self._store.add("news", 0)
        if news == self._news:
            return
        self._news = news
        if self._store.check(["ending"]):
            self.end(Ending(*json.loads(self._store.get("ending"))))
        elif report := self.report:
            self._store.set(f"status/{self._rank}", json.dumps(list(report().items())))

    def _collect_statuses(self) -> None:
        self._wants_statuses = False
        self._store.add("news", 1)
        keys = {rank: f"status/{rank}" for rank in range(self._size) if rank != self._rank}
        deadline = time.monotonic() + self._answer_seconds
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            self._read_news()  # another rank may be asking too
            time.sleep(_POLL_SECONDS)
        self._statuses = {
            rank: dict(json.loads(self._store.get(key)))
            for rank, key in keys.items()
            if self._store.check([key])
        }
        self._has_statuses.set()

    def _leave(self, ending: Ending) -> None:
        """Passes the ending on, and stays until all know of it, so that they hear of the cause before
        they see connections close. Rank 0 keeps the store until nobody uses it."""
        self._store.compare_set("ending", "", json.dumps(ending))
        self._store.add("news", 1)
        deadline = time.monotonic() + self._answer_seconds

        def wait_for_all(counter: str) -> None:
            while self._store.add(counter, 0) < self._size and time.monotonic() < deadline:
                time.sleep(max(0.01, self._size / _POLLS_PER_SECOND))

        self._store.add("informed", 1)
        wait_for_all("informed")
        self._store.add("left", 1)
        if self._rank == 0:
            deadline += 0.3
            wait_for_all("left")
