"""The Python values that a trace has made constants of, and which of them have changed since."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from piper.frontends.watching.probes import Probes, is_mutable_array
from piper.frontends.watching.walk import ATOMS, Walk

TRACING = threading.RLock()
"""Held during a trace, which puts fake tensors into the user's model and patches the framework."""


class Change(NamedTuple):
    """A Python value that differs from the one in an earlier snapshot."""

    path: str
    label: str
    is_named: bool
    """Whether the user's own code names it. If not, it may only lie beside what the loss reads."""
    old: Any
    new: Any


class Snapshot:
    """The values that a `Walk` found, kept to tell later which have changed."""

    def __init__(self, walk: Walk, is_probed: Callable[[Any], bool] = is_mutable_array) -> None:
        self._slots, self._found, self._spoken = walk.slots, walk.found, walk.spoken
        self._probes = Probes({path: x for path, (_, x) in walk.found.items() if is_probed(x)})

    @property
    def paths(self) -> Collection[str]:
        return self._found.keys()

    def is_current(self) -> bool:
        return self._slots.are_unchanged() and not self._probes.written()

    def changes(self, later: "Snapshot") -> list[Change]:
        """The values that differ in a `later` snapshot of the same roots."""
        written, changes = self._probes.written(), []
        for path, (place, new) in later._found.items():
            old = self._found.get(path, (place, new))[1]
            key, label = place.key, place.label
            if isinstance(old, frozenset) and isinstance(new, frozenset):  # an object's attributes
                if named := sorted((old ^ new) & later._spoken):
                    changes.append(Change(path, f"{label}.{named[0]}", True, old, new))
            elif path in written or not _is_equal(old, new):
                if not self._probes.has_only_moved(path, new):
                    is_named = key is None or key in later._spoken
                    changes.append(Change(path, label, is_named, old, new))
        return changes


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(each, int | float) for each in values)


def _is_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, float | complex | np.generic):
        return repr(old) == repr(new)
    return isinstance(old, (*ATOMS, tuple)) and bool(old == new)


class Watch:
    """One part's Python values, as they were when it was first traced."""

    def __init__(self) -> None:
        self.ignored: set[str] = set()
        """The paths that the function writes itself, and others whose changes do not matter."""
        self.harmless = Counter[str]()
        """How often each path has changed with no effect on the trace."""
        self.counters: list[Change] = []
        """The numbers that the function both changes and names, until it is known if they matter."""
        self._snapshot: Snapshot | None = None
        self._is_tracing = False

    @contextmanager
    def tracing(self, part: "Watched", model: Any) -> Iterator[None]:
        """Goes around each trace of `part`, whose model is `model`."""
        with TRACING:
            self._is_tracing = True
            try:
                yield
            finally:
                self._is_tracing = False
            if self._snapshot is None:
                self._walk = functools.partial(part.walk, model)
                self.accept()

    @contextmanager
    def calling(self, part: "Watched", model: Any) -> Iterator[None]:
        """Goes around each call of the function, to learn its logs, counters and caches."""
        if not self._is_tracing or self._snapshot is not None:
            yield
            return

        def snapshot() -> Snapshot:  # to read a tensor here would be traced
            return Snapshot(part.walk(model, ()), lambda each: isinstance(each, np.ndarray))

        before = snapshot()
        yield
        if not before.is_current():
            after = snapshot()
            changes = before.changes(after)
            self.counters = [c for c in changes if c.is_named and _are_numbers(c.old, c.new)]
            self.ignored.update(change.path for change in changes)
            self.ignored.update(path for path in after.paths if path not in before.paths)

    def changes(self) -> list[Change]:
        """What has changed since the first trace, or since `accept`."""
        if self._snapshot is None or self._snapshot.is_current():
            return []
        now = Snapshot(self._walk(self.ignored))
        changes = [each for each in self._snapshot.changes(now) if each.path not in self.ignored]
        if not changes:
            self._snapshot = now
        return changes

    @contextmanager
    def advanced(self) -> Iterator[None]:
        """Inside the block, the model's counters are as the first call left them, which a trace undoes."""
        entries = self._walk(()).entries if self.counters else {}
        held = [(*entries[each.path], each.new) for each in self.counters if each.path in entries]
        before = [holder[key] for holder, key, _ in held]
        try:
            for holder, key, new in held:
                holder[key] = new
            yield
        finally:
            for (holder, key, _), value in zip(held, before, strict=True):
                holder[key] = value

    def accept(self) -> None:
        """Takes the present values for those of the trace."""
        self._snapshot = Snapshot(self._walk(self.ignored))


@runtime_checkable
class Watched(Protocol):
    """A `Part` whose Python values are watched for changes after capture."""

    watch: Watch

    def walk(self, model: Any, ignored: Collection[str]) -> Walk:
        """A finished walk over `model` and the part's function, without the `ignored` paths."""

    def as_it_is_now(self) -> Any:
        """A part whose next trace is its first, and reads all Python values anew."""
