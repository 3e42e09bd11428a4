"""The lock by which threads that share a run use it one at a time."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from piper.errors import LaunchError, WorkerError

Ticket = tuple[int, str]
"""A call's thread and name."""
GRACE_SECONDS = 3.0
"""How long `close` waits for another thread's step, before it ends the workers under it."""
_AWAITED = ("save", "export")
"""The calls that `close` lets finish, as they keep what it would lose."""


class RunLock:
    """A first-come, first-served lock on a run, which `close` can break.

    With a plain lock, a training loop would take it again before a waiting thread woke up.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[Ticket] = deque()
        """The first is under way."""
        self._deferred_close: Callable[[], None] | None = None
        """Set once `close` has had to interrupt a call."""

    @contextmanager
    def held(self, call: str) -> Iterator[None]:
        """Holds the lock for the run's method `call`. It is not reentrant."""
        ticket = threading.get_ident(), call
        if outer := self._call_of_this_thread():
            raise LaunchError(
                f"run.{call} was called from within run.{outer}, as by a signal handler or the loss.\n"
                f"Set a flag there, and call run.{call} when run.{outer} has returned."
            )
        try:
            with self._changed:
                self._queue.append(ticket)
                self._changed.wait_for(lambda: self._queue[0] == ticket)
            yield
        except (WorkerError, OSError) as error:
            if self._deferred_close:
                raise LaunchError(f"The run was closed during run.{call}.") from error
            raise
        finally:
            try:
                if self._deferred_close and self._queue and self._queue[0] == ticket:
                    self._deferred_close()
            finally:
                self._leave(ticket)

    def close(self, close: Callable[[], None], interrupt: Callable[[], None]) -> None:
        """Calls `close` under the lock.

        If the lock does not come soon, `interrupt` makes the call under way fail, and that call
        does the closing.
        """
        if self._call_of_this_thread():
            self._deferred_close = close
            interrupt()
            return
        ticket = threading.get_ident(), "close"
        try:
            with self._changed:
                self._queue.append(ticket)
                while not self._wait_for_front(ticket) and self._waits_for_save(ticket):
                    pass
                if self._queue[0] != ticket:
                    self._deferred_close = close
                    interrupt()
                    if not self._wait_for_front(ticket):
                        return
            close()
        finally:
            self._leave(ticket)

    def _wait_for_front(self, ticket: Ticket) -> bool:
        return self._changed.wait_for(lambda: self._queue[0] == ticket, GRACE_SECONDS)

    def _waits_for_save(self, ticket: Ticket) -> bool:
        ahead = itertools.islice(self._queue, self._queue.index(ticket))
        return any(call in _AWAITED for _, call in ahead)

    def _leave(self, ticket: Ticket) -> None:
        with self._changed:
            if ticket in self._queue:
                self._queue.remove(ticket)
            self._changed.notify_all()

    def _call_of_this_thread(self) -> str | None:
        with self._changed:
            return next(
                (call for thread, call in self._queue if thread == threading.get_ident()), None
            )
