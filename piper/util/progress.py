"""Says what is taking so long, to a person at a terminal or in a notebook. Logs get nothing."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

QUIET_SECONDS = 1.0

P = ParamSpec("P")
T = TypeVar("T")


class _Terminal:
    def show(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


class _Notebook:
    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, text: str) -> None:
        bundle = {"text/plain": text} if text else {}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _audience() -> _Terminal | _Notebook | None:
    if os.environ.get("PIPER_PROGRESS") == "0" or not is_first_rank():
        return None
    if (ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook()
    return _Terminal() if sys.stderr and sys.stderr.isatty() else None


_under_way: ContextVar[list[str] | None] = ContextVar("piper progress", default=None)


@contextmanager
def working(activity: str) -> Iterator[None]:
    """After a second, a line shows the activity, those within it and the time. It goes at the end."""
    if (activities := _under_way.get()) is not None:
        activities.append(activity)
        try:
            yield
        finally:
            activities.pop()
        return
    if (audience := _audience()) is None:
        yield
        return
    own, start, done = [activity], time.monotonic(), threading.Event()

    def tell() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while not done.is_set():
            line = ": ".join([own[0].capitalize(), *own[1:]])
            audience.show(f"{line} ({time.monotonic() - start:.0f} s)")
            done.wait(0.5)
        audience.show("")

    token, teller = _under_way.set(own), threading.Thread(target=tell, daemon=True)
    teller.start()
    try:
        yield
    finally:
        _under_way.reset(token)
        done.set()
        teller.join()


def announced(activity: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`working` as a decorator. contextlib's own would be taken for the user's line in errors."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def announcing(*args: P.args, **kwargs: P.kwargs) -> T:
            with working(activity):
                return function(*args, **kwargs)

        return announcing

    return decorate
