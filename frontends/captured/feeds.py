"""What the host gives each microbatch: its data, its share of the loss, counts, keys and constants."""

from collections.abc import Mapping, Sequence

import torch

from piper.frontends.batch_axis.counts import FedCount
from piper.frontends.captured.batches import Microbatch, Tensors
from piper.frontends.captured.outline import SplitBatch
from piper.frontends.util.arrays import dtype_of

Feeds = dict[int, dict[int, torch.Tensor]]
"""By the position of a microbatch, and then by the trace's numbers."""


def data_feeds(microbatches: Sequence[Microbatch]) -> Feeds:
    """The feeds that are arrays of the batch. They depend on nothing else."""
    fed = {}
    for microbatch in microbatches:
        specialization = microbatch.specialization
        numbers = zip(specialization.trace.feeds[1:], specialization.fed, strict=True)
        fed[microbatch.position] = {
            number: microbatch.known(value, {})
            for number, value in numbers
            if value in specialization.leaves
        }
    return fed


def all_feeds(
    split: SplitBatch, data: Mapping[int, Mapping[int, torch.Tensor]], weights: Tensors
) -> Feeds:
    """Adds the other feeds to the `data_feeds` of the microbatches. `weights` are on the host."""
    totals = {
        island: split.total_counts(split.outline.islands[island], weights)
        for island in {microbatch.island for microbatch in split.microbatches}
    }
    fed = {}
    for microbatch in split.microbatches:
        specialization, trace = microbatch.specialization, microbatch.specialization.trace
        stand_ins = {
            value: _fed_count(microbatch, count, local_counts, total, weights).to(
                dtype_of(specialization.values[value])
            )
            for (value, count), local_counts, total in zip(
                specialization.counts.items(),
                microbatch.counts,
                totals[microbatch.island],
                strict=True,
            )
        }
        own, share = dict(data[microbatch.position]), trace.values[0]
        own[trace.feeds[0]] = torch.full(share.shape, microbatch.share, dtype=dtype_of(share))
        for number, value in zip(trace.feeds[1:], specialization.fed, strict=True):
            if value in stand_ins:
                own[number] = stand_ins[value]
            elif number not in own:
                own[number] = microbatch.known(value, weights)
        fed[microbatch.position] = own
    return fed


def recount(split: SplitBatch, microbatch: Microbatch, weights: Tensors) -> float:
    """The factor between a microbatch's loss with the count that it is fed, and with its own.

    It goes by the first count that scales the loss.
    """
    totals = split.total_counts(split.outline.islands[microbatch.island], weights)
    counts = microbatch.specialization.counts.values()
    for count, local_counts, total in zip(counts, microbatch.counts, totals, strict=True):
        if count.power:
            fed = _fed_count(microbatch, count, local_counts, total, weights)
            own = _own_count(microbatch, count, local_counts, weights)
            return float((fed.double() / own.double()).pow(count.power).mean())
    return 1.0


def _own_count(
    microbatch: Microbatch, count: FedCount, local_counts: Sequence[torch.Tensor], weights: Tensors
) -> torch.Tensor:
    given = {value: each for (value, _), each in zip(count.sources, local_counts, strict=True)}
    return microbatch.specialization.compute(
        count.value, given, lambda value: microbatch.known(value, weights)
    )


def _fed_count(
    microbatch: Microbatch,
    count: FedCount,
    local_counts: Sequence[torch.Tensor],
    total: torch.Tensor,
    weights: Tensors,
) -> torch.Tensor:
    """What a microbatch divides by in place of its own count."""
    if count.growth is None or (microbatch.counts_alone and microbatch.share):
        alone = _own_count(microbatch, count, local_counts, weights)
        # A microbatch with no labels adds 0 to a batch that has some, and not 0 / 0.
        return total if count.growth is None and not alone.any() else alone
    # Its sum is divided by its share of the whole count, and weighted by that share again.
    share = microbatch.share if microbatch.specialization.pooling.by_loss else microbatch.fraction
    return total.double() * (share or 1) ** count.growth if count.growth else total
