"""What the ranks of one job must have in common, and what they are told if they do not."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from piper.errors import BatchError, LaunchError
from piper.frontends.captured.batches import Batch
from piper.frontends.captured.microbatching import Outline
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


def _dissenter(values: Mapping[int, object]) -> str | None:
    """Two ranks whose values differ."""
    first = min(values)
    other = next((rank for rank in values if values[rank] != values[first]), None)
    return None if other is None else f"Ranks {first} and {other}"


def check_plans(plan: Plan, ranks: Ranks) -> None:
    """With different plans, they would wait for each other in vain, or train two models as one."""
    if ranks.size == 1:
        return
    model, trace = ir_of(plan.graph).model, ir_of(plan.graph).trace
    assert isinstance(model, CapturedModel)
    options = [each for each in vars(model.options).values() if not callable(each)]
    ours = {
        "weights": _digest(sorted(model.all_weights.items())),
        "arguments of capture, such as the seed": _digest(options),
        "optimizers": _digest([storable(each.part.keeper.describe()) for each in model.parts]),
        "instructions": _digest(str(plan)),
        "kernels": _digest([region.kernels.key for region in trace.regions]),
    }
    found = ranks.together("launch", lambda: (ours, _digest(trace.values)), START_UP_SECONDS)
    for aspect in ours:
        # Example batches of different shapes give different kernels for the same model.
        alike = (
            r for r, (_, shapes) in enumerate(found) if aspect != "kernels" or shapes == found[0][1]
        )
        if who := _dissenter({rank: found[rank][0][aspect] for rank in alike}):
            raise LaunchError(
                f"{who} compiled different plans: their {aspect} differ.\nEvery rank must capture "
                "the same model, on an example of the same shape, and give the same strategy and costs."
            )


class StepSummary(NamedTuple):
    """One rank's word on the step that it is about to start."""

    turn: Any
    settings: int
    data_rank: int
    arrays: Mapping[str, Hashable]
    outlines: Sequence[Outline]

    @staticmethod
    def of(
        batch: Batch, turn: Any, settings: Any, data_rank: int, outlines: Sequence[Outline]
    ) -> "StepSummary":
        tree = batch.tree
        arrays: dict[str, Hashable] = dict(
            zip(tree.names, map(fingerprint, tree.leaves), strict=True)
        )
        arrays["Python values"] = _digest(
            [each for each in tree.others if isinstance(each[1], str)]
        )
        return StepSummary(turn, _digest(storable(settings)), data_rank, arrays, outlines)


def check_offers(offers: Sequence[StepSummary]) -> dict[int, Sequence[Outline]]:
    """Returns the outlines by data rank."""
    turn, by_rank = offers[0].turn, dict(enumerate(offers))
    if ranks := _dissenter({rank: offer.turn for rank, offer in by_rank.items()}):
        raise BatchError(
            f"{ranks} call {turn.name} with different arguments.\nNothing was changed."
        )
    if ranks := _dissenter({rank: offer.settings for rank, offer in by_rank.items()}):
        raise BatchError(
            f"{ranks} have different optimizer settings, such as the learning rate.\n"
            "Step the scheduler on every rank. Nothing was changed."
        )
    for data_rank in {offer.data_rank for offer in offers} if turn.local else [None]:
        group = {r: o.arrays for r, o in by_rank.items() if data_rank in (None, o.data_rank)}
        if ranks := _dissenter(group):
            first = group[min(group)]
            names = [n or "values" for n in first if any(o[n] != first[n] for o in group.values())]
            repair = (
                f"Both have the data_rank {data_rank}: choose the data by that, not by the rank."
                if turn.local
                else "Give each the whole batch, or the part for its data_rank with local=True."
            )
            raise BatchError(
                f"{ranks} should hold the same data, but differ in {printing.some(names)}.\n{repair}"
            )
    return {offer.data_rank: offer.outlines for offer in offers}
