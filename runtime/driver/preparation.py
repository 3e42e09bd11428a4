"""The work on a batch that needs neither the workers nor other ranks, and so can be done a step ahead."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from piper.frontends.captured import feeds
from piper.frontends.captured.batches import Batch, Tensors
from piper.frontends.captured.checks import check_batch
from piper.frontends.captured.microbatching import BatchSplitter, counted
from piper.frontends.captured.outline import NO_MICROBATCHES, Outline
from piper.frontends.watching.probes import Probes, is_mutable_array
from piper.runtime.control.shared_memory import SharedMemory
from piper.runtime.driver import consistency
from piper.runtime.driver.consistency import RankPlace


@dataclass(frozen=True)
class Feeder:
    """How one driver turns batches into the feeds of its workers, under one plan."""

    splitter: BatchSplitter
    place: RankPlace
    memory: SharedMemory
    shareable: Collection[int]
    """The feeds that only this driver's workers load, by the trace's numbers."""


class _Reads(dict[str, torch.Tensor]):
    """The host's weights, of which it keeps those that have been read."""

    def __init__(self, host: Tensors) -> None:
        self._host = host

    def __missing__(self, name: str) -> torch.Tensor:
        return self.setdefault(name, self._host[name])


class PreparedBatch:
    """A batch that has been split, counted and digested, with its large arrays in shared memory."""

    def __init__(
        self, feeder: Feeder, given: Any, host: Tensors, local: bool, own_data: bool = False
    ) -> None:
        splitter, place = feeder.splitter, feeder.place
        self._feeder, self._given, self._local = feeder, given, local and place.ranks > 1
        self._reads = _Reads(host)
        self._probes: Probes | None = None
        batch = given if isinstance(given, Batch) else splitter.model.read(given)
        replicas = len(place.replicas) if self._local else splitter.replicas
        self.batch = splitter.arranged(batch, replicas)
        drafts = splitter.drafts(self.batch, place.replicas, self._local, own_data)
        check_batch(splitter.model, self.batch, drafts, self._reads)
        self.drafts = counted(drafts, self._reads)
        self.outline = Outline.of(self.drafts) if place.is_first else NO_MICROBATCHES
        """What this rank adds to the outline of the step."""
        self.fingerprints: Mapping[str, Hashable] = {}
        if place.ranks > 1:
            self.fingerprints = consistency.fingerprints(self.batch)
        self.feeds = feeds.data_feeds(self.drafts)
        slots = [(own, n) for own in self.feeds.values() for n in own if n in feeder.shareable]
        shared = feeder.memory.share([own[number] for own, number in slots])
        for (own, number), tensor in zip(slots, shared, strict=True):
            own[number] = tensor

    def watch(self) -> None:
        """Notes the batch as it is now, for `is_current`."""
        tree = self.batch.given
        named = zip(tree.names, tree.leaves, strict=True)
        self._probes = Probes({name: leaf for name, leaf in named if is_mutable_array(leaf)})

    def is_current(self, feeder: Feeder, host: Tensors, local: bool) -> bool:
        """Whether preparing the batch again would give the same."""
        splitter, place = feeder.splitter, feeder.place
        if feeder is not self._feeder or self._local != (local and place.ranks > 1):
            return False
        if self._probes is None or self._probes.written():
            return False
        if any(host[name] is not tensor for name, tensor in self._reads.items()):
            return False
        then, now = self.batch.given, splitter.model.take_apart(self._given)
        if then.structure != now.structure or [*map(id, then.leaves)] != [*map(id, now.leaves)]:
            return False
        loss_weight = splitter.model.options.loss_weight
        if callable(loss_weight) and splitter.replicas * splitter.microbatches > 1:
            cuts = splitter.cuts(self.batch, place.replicas, self._local)
            return self.batch.weights(cuts, loss_weight) == [draft.share for draft in self.drafts]
        return True


class Lookahead:
    """An iterator over a loader, each of whose batches can be fetched and prepared before its turn.

    It gives each batch with its `PreparedBatch`, if there is one. Errors wait for their turn too.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.source = iter(loader)
        self._next: tuple[Any, PreparedBatch | None] | Exception | None = None

    def fetch(self, feeder: Feeder, host: Tensors, local: bool) -> None:
        try:
            batch = next(self.source)
        except Exception as error:  # StopIteration too
            self._next = error
            return
        self._next = batch, None
        with suppress(Exception):  # its step prepares it again, and then raises on all ranks
            prepared = PreparedBatch(feeder, batch, host, local)
            prepared.watch()
            self._next = batch, prepared

    def __iter__(self) -> "Lookahead":
        return self

    def __next__(self) -> tuple[Any, PreparedBatch | None]:
        fetched, self._next = self._next, None
        if isinstance(fetched, Exception):
            raise fetched
        return fetched or (next(self.source), None)
