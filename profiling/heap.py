"""The bytes that this process has in use, as glibc counts them, whichever framework asked for them."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Info(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


# Called with the interpreter's lock held: to give it up would cost more than the call.
_mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None)
if _mallinfo:
    _mallinfo.restype = _Info


def in_use() -> int | None:
    """Returns the bytes that are allocated now, or None with another C library than glibc."""
    if not _mallinfo:
        return None
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)


@contextmanager
def watching(interval: float = 2e-4) -> Iterator[Callable[[], int]]:
    """Gives a function for the most that was in use within the block. glibc keeps no such mark."""
    most, stopped = in_use() or 0, threading.Event()

    def poll() -> None:
        nonlocal most
        while not stopped.wait(interval):
            most = max(most, in_use() or 0)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield lambda: most
    finally:
        most = max(most, in_use() or 0)
        stopped.set()
        thread.join()
