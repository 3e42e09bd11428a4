"""The largest requests that Piper takes on, and what keeps those within it fast."""

import functools
import gc
from collections.abc import Callable, Iterable
from itertools import islice
from typing import ParamSpec, TypeVar

from piper.errors import PiperError, StrategyError

P = ParamSpec("P")
T = TypeVar("T")

MOST_TASKS = 2**18
"""Regions times microbatches."""
MOST_DEVICES = 2**17
MOST_ITEMS = 2**20
"""Of any one list, range or iterator that has to be gone through."""
DEEPEST = 100
"""Levels of nesting. Python's own limit is then still far."""
LARGEST_AMOUNT = 1e100
"""Of seconds, bytes or anything else. The product of a few is still a finite float."""


def listed(items: Iterable[T], error: type[PiperError] = StrategyError) -> list[T]:
    """Returns `list(items)`, but refuses an iterable that is endless or nearly so."""
    taken = list(islice(items, MOST_ITEMS + 1))
    if len(taken) > MOST_ITEMS:
        raise error(f"An argument has more than {MOST_ITEMS:,} items.\nGive only those you mean.")
    return taken


def check_printable(value: object, error: type[PiperError] = StrategyError) -> None:
    """Refuses an argument that is too deep or too large even to be shown in a message."""
    level = [value]
    for _ in range(DEEPEST):
        if any(isinstance(each, int) and abs(each) >= LARGEST_AMOUNT for each in level):
            raise error("An argument has a number of more than 100 digits.\nGive a smaller one.")
        inner = (item for each in level for item in _items(each))
        level = listed(inner, error)
        if not level:
            return
    raise error(f"An argument is nested more than {DEEPEST} deep.\nGive a flat list.")


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def check_tasks(regions: int, microbatches: int) -> None:
    if regions * microbatches > MOST_TASKS:
        raise StrategyError(
            f"{regions:,} regions in {microbatches:,} microbatches are {regions * microbatches:,} "
            f"tasks, and a graph holds at most {MOST_TASKS:,}.\n"
            "Use fewer microbatches, or tag fewer and larger layers."
        )


def check_devices(count: int) -> None:
    if count > MOST_DEVICES:
        raise StrategyError(
            f"That is {count:,} devices, and a plan has at most {MOST_DEVICES:,}.\n"
            "Use fewer replicas."
        )


def bulk(function: Callable[P, T]) -> Callable[P, T]:
    """Pauses the cycle collector while the decorated function runs.

    It would go through millions of lasting objects many times.
    """

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        enabled = gc.isenabled()
        gc.disable()
        try:
            return function(*args, **kwargs)
        finally:
            if enabled:
                gc.enable()

    return paused
