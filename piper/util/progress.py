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
    """A line on standard error that is rewritten in place. Empty text removes it."""

    def __init__(self) -> None:
        self._live: Any = None

    def show(self, text: str) -> None:
        # Imported only now, as most work ends before anything is shown.
        from rich.console import Console
        from rich.live import Live

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True, markup=False, highlight=False),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(text, refresh=True)
        if not text:
            self._live.stop()


class _Notebook:
    """An output of the running cell that is updated in place. Empty text removes it."""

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
    """Returns where progress is shown, or None if nobody is watching."""
    if os.environ.get("PIPER_PROGRESS") == "0" or not is_first_rank():
        return None
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook()
    return _Terminal() if sys.stderr and sys.stderr.isatty() else None


_under_way: ContextVar[list[str] | None] = ContextVar("piper progress", default=None)


@contextmanager
def working(activity: str) -> Iterator[None]:
    """Names what the block does, for the progress line.

    After a second, the line shows this activity, those within it and the time. It goes at the end.
    """
    activities = _under_way.get()
    if activities is not None:
        activities.append(activity)
        try:
            yield
        finally:
            activities.pop()
        return
    audience = _audience()
    if audience is None:
        yield
        return
    nested, start, done = [activity], time.monotonic(), threading.Event()

    def report() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while not done.is_set():
            line = ": ".join([nested[0].capitalize(), *nested[1:]])
            audience.show(f"{line} ({time.monotonic() - start:.0f} s)")
            done.wait(0.5)
        audience.show("")

    token, reporter = _under_way.set(nested), threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        _under_way.reset(token)
        done.set()
        reporter.join()


def announced(activity: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`working` as a decorator. contextlib's own would be taken for the user's line in errors."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def announcing(*args: P.args, **kwargs: P.kwargs) -> T:
            with working(activity):
                return function(*args, **kwargs)

        return announcing

    return decorate
