"""Sends staged state straight from the ranks that hold it to those that want it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from piper.frontends.state.shard_spec import FlatShard, ShardMetadata, joined
from piper.runtime.checkpoint.state_source import Wanted
from piper.runtime.control.pool import START_UP_SECONDS, WorkerPool
from piper.runtime.control.requests import Request, WorkerInterface
from piper.runtime.messages import RULES

Piece = tuple[ShardMetadata, torch.Tensor]


@dataclass(frozen=True)
class Resharder:
    """One rank's side of the exchange. All ranks call `pieces` together."""

    workers: WorkerPool
    call: str
    replicas: Sequence[int] = ()
    """The devices that have staged the same weights and optimizer state as this rank's, itself included."""

    def pieces(self, wanted: Wanted) -> list[Piece]:
        """Returns pieces of the staged arrays that cover the `wanted` shards."""
        workers = self.workers
        wanted_by_rank = workers.all_gather(self.call, lambda: wanted, START_UP_SECONDS)
        fetch = Request(WorkerInterface.fetch_staged, set().union(*wanted_by_rank))
        answers = workers.ask_local(dict.fromkeys(workers.local_devices, fetch), START_UP_SECONDS)
        held = [piece for fetched in answers.values() for piece in fetched.items()]
        outgoing: dict[int, list[Piece]] = defaultdict(list)
        for rank, theirs in enumerate(wanted_by_rank):
            is_source = self._is_source_for(rank)
            for shard, values in held:
                if shard.key in theirs and (is_source or shard.key.startswith(RULES)):
                    for piece in overlaps(shard, values, theirs[shard.key]):
                        outgoing[rank].append(piece)
        return [piece for pieces in workers.all_to_all(self.call, outgoing) for piece in pieces]

    def _is_source_for(self, rank: int) -> bool:
        """A replica takes its own copy. The other ranks are spread over the replicas."""
        if not self.replicas:
            return True
        device = self.workers.devices[rank]
        source = device if device in self.replicas else self.replicas[rank % len(self.replicas)]
        return source in self.workers.local_devices


def overlaps(
    held: ShardMetadata, values: torch.Tensor, wanted: Sequence[ShardMetadata]
) -> Iterator[Piece]:
    """Yields what a `held` shard has of the `wanted` ones, or more where that is no simple slice."""
    own = held.span
    for shard in wanted:
        span = shard.span
        common = range(max(own.start, span.start), min(own.stop, span.stop))
        if not held.may_overlap(shard) and held.whole.size:
            continue
        if held.has_gaps or (common == own and not shard.has_gaps) or not common:
            yield held, values
            return
        if shard.has_gaps and common == span:
            whole = joined([(held, values)])[held.key]
            yield shard._replace(key=held.key), shard.of(whole)
        else:
            part = values.reshape(-1)[common.start - own.start : common.stop - own.start]
            yield ShardMetadata(held.key, held.whole, piece=FlatShard(0, common)), part
