"""Checks that the ranks of one job have the same plan, and agree on each step."""

import hashlib
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from piper.errors import BatchError, LaunchError
from piper.frontends.captured.batches import Batch
from piper.frontends.captured.model import CapturedModel
from piper.graph import ir_of
from piper.plan import Plan
from piper.runtime.checkpoint.saving import storable
from piper.runtime.checkpoint.tensors import fingerprint
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import START_UP_SECONDS
from piper.util import printing


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _disagreement(values: Mapping[int, object]) -> str | None:
    """Names two ranks whose values differ, as the start of a sentence. None if all agree."""
    first = min(values)
    other = next((rank for rank in values if values[rank] != values[first]), None)
    return None if other is None else f"Ranks {first} and {other}"


def check_plans(plan: Plan, ranks: Ranks) -> None:
    """Refuses plans that differ between the ranks.

    The ranks would wait for each other in vain, or train two models as one.
    """
    if ranks.size == 1:
        return
    model, trace = ir_of(plan.graph).model, ir_of(plan.graph).trace
    assert isinstance(model, CapturedModel)
    options = [value for value in vars(model.options).values() if not callable(value)]
    aspects = {
        "weights": _digest(sorted(model.all_weights.items())),
        "arguments of capture, such as the seed": _digest(options),
        "optimizers": _digest([storable(named.part.keeper.describe()) for named in model.parts]),
        "instructions": _digest(str(plan)),
        "owners": _digest([bucket.flat.owned for bucket in ir_of(plan.graph).dag.buckets]),
        "kernels": _digest([region.kernels.key for region in trace.regions]),
    }
    digests = {**aspects, "shapes": _digest(trace.values)}
    by_rank = dict(enumerate(ranks.all_gather("launch", lambda: digests, START_UP_SECONDS)))
    # Example batches of different shapes give different kernels for the same model.
    same_shapes = [rank for rank in by_rank if by_rank[rank]["shapes"] == by_rank[0]["shapes"]]
    for aspect in aspects:
        compared = same_shapes if aspect == "kernels" else list(by_rank)
        if who := _disagreement({rank: by_rank[rank][aspect] for rank in compared}):
            raise LaunchError(
                f"{who} compiled different plans: their {aspect} differ.\nEvery rank must capture "
                "the same model, on an example of the same shape, and give the same strategy and costs."
            )


@dataclass(frozen=True)
class StepRequest:
    """What one run of a plan is asked to do. It must be the same on all ranks."""

    name: str
    """The method of `Run` that the user called."""
    seed: int
    step: int
    local: bool = False
    """Whether each rank has only its data rank's part of the batch."""
    update: bool = False
    gradients: bool = False
    profile: bool | str = False


class RankPlace(NamedTuple):
    """Which of a step's data one driver feeds, and which others feed the same."""

    rank: int
    ranks: int
    replicas: Sequence[int]
    """All of them under the local launcher, and else those of the rank's `data_rank`."""
    copies: int = 1
    """How many ranks feed those replicas, as the stages of one pipeline do."""
    is_first: bool = True
    """Whether it is the first of those ranks, and so speaks for their microbatches."""

    @property
    def data_rank(self) -> int:
        return self.replicas[0] // len(self.replicas)


class StepSummary(NamedTuple):
    """The step that one rank is about to start, in enough detail to say how another's differs."""

    request: StepRequest
    settings: int
    """A digest of the optimizers' settings."""
    data_rank: int
    arrays: Mapping[str, Hashable]
    """As `fingerprints` gives them."""

    @staticmethod
    def of(
        request: StepRequest, settings: Any, data_rank: int, arrays: Mapping[str, Hashable]
    ) -> "StepSummary":
        return StepSummary(request, _digest(storable(settings)), data_rank, arrays)

    def checksum(self, place: RankPlace) -> int:
        """A number whose sum over all ranks is 0 if `check_step` would find nothing.

        Each rank adds a hash of what it has. The first of the ranks that must have the same also takes
        its own away, once for each of them.
        """
        of_all = self.request, self.settings, None if self.request.local else self.arrays
        of_replica = self.data_rank, self.arrays
        terms = [(of_all, place.rank == 0, place.ranks), (of_replica, place.is_first, place.copies)]
        return sum(_hash(value) * (1 - count if leads else 1) for value, leads, count in terms)


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


def fingerprints(batch: Batch) -> dict[str, Hashable]:
    """Digests of the batch's contents, by name."""
    trees, arrays = batch.trees, dict[str, Hashable]()
    for name in dict.fromkeys(name for tree in trees for name in tree.names):
        own = (tree.leaves[tree.names.index(name)] for tree in trees if name in tree.names)
        arrays[name] = tuple(map(fingerprint, own))
    others = [other for tree in trees for other in tree.others if isinstance(other[1], str)]
    arrays["Python values"] = _digest(others)
    return arrays


def check_step(summaries: Sequence[StepSummary]) -> None:
    """Refuses a step on whose arguments, optimizer settings or data the ranks differ."""
    request, by_rank = summaries[0].request, dict(enumerate(summaries))
    if ranks := _disagreement({rank: summary.request for rank, summary in by_rank.items()}):
        raise BatchError(
            f"{ranks} call {request.name} with different arguments.\nNothing was changed."
        )
    if ranks := _disagreement({rank: summary.settings for rank, summary in by_rank.items()}):
        raise BatchError(
            f"{ranks} have different optimizer settings, such as the learning rate.\n"
            "Step the scheduler on every rank. Nothing was changed."
        )
    if not request.local:
        repair = "Give each the whole batch, or the part for its data_rank with local=True."
        _check_same_data({rank: summary.arrays for rank, summary in by_rank.items()}, repair)
        return
    for data_rank in {summary.data_rank for summary in summaries}:
        repair = f"Both have the data_rank {data_rank}: choose the data by that, not by the rank."
        group = {r: s.arrays for r, s in by_rank.items() if s.data_rank == data_rank}
        _check_same_data(group, repair)


def _check_same_data(by_rank: Mapping[int, Mapping[str, Hashable]], repair: str) -> None:
    ranks = _disagreement(by_rank)
    if not ranks:
        return
    first = by_rank[min(by_rank)]
    names = [
        name or "values"
        for name in dict.fromkeys(name for arrays in by_rank.values() for name in arrays)
        if any(arrays.get(name) != first.get(name) for arrays in by_rank.values())
    ]
    raise BatchError(
        f"{ranks} should hold the same data, but differ in {printing.some(names)}.\n{repair}"
    )
