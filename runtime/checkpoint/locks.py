"""Locks on files, by which processes tell each other what they are using.

The system lets go of a lock when its holder dies, so none is ever left behind. A shared one needs no
right to write. On a file system without locks, everybody gets every lock.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from piper.errors import CheckpointError

PATIENCE_SECONDS = 240.0
"""Less than the other ranks wait for rank 0, so that the run goes on after a refusal."""


@contextmanager
def attempt(path: Path, exclusive: bool, seconds: float = 0.0) -> Iterator[bool]:
    """Holds a lock on a file or folder, and gives whether it got that within so many seconds.

    What cannot be opened counts as free: whoever goes on to use it will learn what is wrong.
    """
    # NFS gives an exclusive lock only on a file that is open for writing.
    access = os.O_RDWR if exclusive and not os.path.isdir(path) else os.O_RDONLY
    descriptor = None
    with suppress(OSError):
        descriptor = os.open(path, access | os.O_NONBLOCK)
    if descriptor is None:
        yield True
        return
    try:
        yield _acquire(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, seconds)
    finally:
        with suppress(OSError):  # closing would leave the lock to a fork, such as a DataLoader's
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def holding(path: Path, exclusive: bool = False) -> Iterator[None]:
    """Waits for a lock, and holds it."""
    with attempt(path, exclusive, PATIENCE_SECONDS) as granted:
        if not granted:
            raise CheckpointError(
                f"Another run has been using {path} for {PATIENCE_SECONDS:g} s.\n"
                "Try again when it has finished, or use another folder."
            )
        yield


def _acquire(descriptor: int, kind: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.002)
        except OSError:  # the file system has no locks
            return True
        else:
            return True
