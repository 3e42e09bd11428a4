"""A driver's connection to the other ranks of its job, and the threads that keep it."""

import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from piper.errors import WorkerError
from piper.runtime.control.collectives import Collectives, PeerLost
from piper.runtime.control.monitor import Ending, Monitor

T = TypeVar("T")

_RECEIPT_SECONDS = 5.0
"""How long rank 0 waits for the others to read a decision, as its store goes when its run is closed."""


class Peers:
    """Runs collectives on a thread of their own, so that the caller can stop waiting for them: at
    Ctrl-C, at a deadline, or at the news of a fault. `wakeups` is readable after any event.
    """

    def __init__(self, store: Any, link: socket.socket | None, collectives: Collectives) -> None:
        """`link` is the connection of `store`, unless this rank serves that itself."""
        self._owner, self._link = os.getpid(), link
        self._collectives: Collectives | None = collectives
        self._store = store
        """Rank 0 serves it to the workers too, so it outlives the monitor."""
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self.wakeups, self._waker = os.fdopen(reading, "rb", 0), os.fdopen(writing, "wb", 0)
        self.monitor = Monitor(store, collectives.rank, collectives.size, self._wake)
        self._calls: queue.SimpleQueue[Callable[[Collectives], None] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, args=[collectives], name="piper collectives"),
            threading.Thread(target=self._watch, args=[collectives], name="piper lifeline"),
        ]
        for thread in self._threads:
            thread.daemon = True
            thread.start()

    def submit(self, function: Callable[[Collectives], T]) -> Future[T]:
        """Starts `function`. If a rank is lost, the monitor gets an ending, and the future no result."""
        future: Future[T] = Future()

        def call(collectives: Collectives) -> None:
            try:
                future.set_result(function(collectives))
            except PeerLost as lost:
                self._lose(lost.peer)
            except Exception as error:
                future.set_exception(error)
            self._wake()

        self._calls.put(call)
        return future

    def decide_aside(
        self, name: str, value: Any, decide: Callable[[Sequence[Any]], Any], rank: int, size: int
    ) -> Any:
        """As `Ranks.decide_aside`."""
        store = self._store
        if store is None:
            raise WorkerError("The run has been closed.")
        values, decided, receipts = [f"{name}/{each}" for each in range(size)], name, f"{name}/read"

        def wait_for(keys: Sequence[str]) -> list[Any]:
            while True:
                ending = self.monitor.ending  # what was set before it still counts
                if store.check(keys):
                    return list(map(json.loads, store.multi_get(keys)))
                if ending:
                    raise WorkerError(ending.message)
                time.sleep(self.monitor.period)

        store.set(values[rank], json.dumps(value))
        if rank > 0:
            [decision] = wait_for([decided])
            with suppress(RuntimeError):
                store.add(receipts, 1)
            return decision
        decision = decide(wait_for(values))
        with suppress(RuntimeError):
            store.set(decided, json.dumps(decision))
            for key in values:
                store.delete_key(key)
            deadline = time.monotonic() + _RECEIPT_SECONDS
            while store.add(receipts, 0) < size - 1 and time.monotonic() < deadline:
                time.sleep(self.monitor.period)
        return decision

    def close(self, ending: Ending) -> None:
        """Tells the other ranks why this one stops, and then closes its connections."""
        collectives, self._collectives = self._collectives, None
        if not collectives or os.getpid() != self._owner:  # a fork leaves its parent's alone
            return
        try:
            self.monitor.end(ending)
            self.monitor.join()
        finally:
            # No thread may stay in torch's code: it would abort the process if it woke as Python exits.
            if self._link:
                with self._link, suppress(OSError):
                    self._link.shutdown(socket.SHUT_RDWR)
                self.monitor.join()
            self._calls.put(None)
            collectives.abort()
            for thread in self._threads:
                if thread is not threading.current_thread():
                    thread.join(5)
            self._store = None
            self.wakeups.close()
            self._waker.close()

    def _serve(self, collectives: Collectives) -> None:
        while call := self._calls.get():
            call(collectives)
            del call  # and with it the values

    def _watch(self, collectives: Collectives) -> None:
        """Each rank watches the next, so that one that is killed is missed even outside a collective."""
        peer = (collectives.rank + 1) % collectives.size
        collectives.wait_for_loss(peer)
        self.monitor.end(Ending.gone(peer))

    def _lose(self, peer: int) -> None:
        ending = self.monitor.ending or Ending.gone(peer)
        self.monitor.ending = Ending(ending.message)
        self.monitor.end(ending)

    def _wake(self) -> None:
        with suppress(ValueError, OSError):  # it has been closed
            self._waker.write(b"!")
