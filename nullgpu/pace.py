"""How far the null GPU is behind its host.

By default nothing ends until the host waits for it, so that memory is at its peak. But torch and Piper
reuse some memory only once an event has ended, and races on that memory then stay hidden.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from nullgpu import library
from piper.runtime.driver.run import Run, workers_of


@contextmanager
def keeping_up(run: Run) -> Iterator[None]:
    """Inside the block, every event that a worker asks about has ended, and nothing else has."""
    workers = workers_of(run)
    workers.visit(lambda worker: _keep_up(True))
    try:
        yield
    finally:
        if workers.alive:
            workers.visit(lambda worker: _keep_up(False))


def _keep_up(on: bool) -> None:
    library.keep_up(on)
