"""Keeps Python's garbage collector from walking the whole heap again and again during a trace."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Inside the block, garbage is collected only after many more new objects than usual.

    A trace makes objects by the hundred thousand, and keeps most of them until it ends.
    """
    usual, *older = gc.get_threshold()
    if not 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(usual, *older)
