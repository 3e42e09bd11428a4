"""Weighs the microbatches of islands, each of which trains on a loss of its own, as those of one batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from piper.frontends.batch_axis.counts import FedCount
from piper.frontends.captured.batches import Microbatch, Tensors
from piper.frontends.captured.outline import SplitBatch, Totals
from piper.util.source_info import warn


def as_one_batch(split: SplitBatch, weights: Tensors) -> Sequence[Microbatch]:
    """The microbatches with their shares of the whole batch, in place of those of their islands."""
    microbatches = split.microbatches
    if len(split.outline.islands) == 1:
        return microbatches
    whole = split.outline.whole
    total = 1 if split.is_sum else whole.weight
    recounts = {} if microbatches[0].counts_alone else _recounts(split, whole, weights)
    return [
        replace(
            each,
            share=each.weight / total,
            fraction=each.rows / whole.rows,
            recount=recounts.get(each.island, 1.0),
        )
        for each in microbatches
    ]


def _recounts(split: SplitBatch, whole: Totals, weights: Tensors) -> dict[int, float]:
    """For each island: the factor between its loss with the whole batch's count, and with its own.

    A device reports only the sum of a loss's terms, so all of them go by the first count.
    """
    specialization = split.microbatches[0].specialization
    pooling, fed = specialization.pooling, specialization.counts.values()
    scaling = {number: count for number, count in enumerate(fed) if count.power}
    if not scaling:
        return {}
    of_batch, recounts = split.total_counts(whole, weights), {}
    for island in {each.island for each in split.microbatches}:
        totals = split.outline.islands[island]
        own, part = split.total_counts(totals, weights), totals.rows / whole.rows
        if pooling.by_loss:
            part = totals.weight if split.is_sum else totals.weight / whole.weight
        factors = torch.cat([_factor(c, own[n], of_batch[n], part) for n, c in scaling.items()])
        recounts[island] = factors[0].item()
        needed = [*factors.tolist(), 1.0] if pooling.has_uncounted_terms else factors.tolist()
        if not all(math.isclose(factor, recounts[island], rel_tol=1e-6) for factor in needed):
            warn(
                "The islands have different shares of the count at "
                f"{next(iter(scaling.values())).source_line}, and the loss also has a term that does "
                "not go by it. The loss that the step returns weights each island's by that count, so "
                "it is not quite the whole batch's. Training is not affected.\n"
                "run.evaluate gives the whole batch's loss."
            )
    return recounts


def _factor(
    count: FedCount, of_island: torch.Tensor, of_batch: torch.Tensor, part: float
) -> torch.Tensor:
    """How a term changes if it is fed the batch's count. The island is this `part` of the batch."""
    ratio = of_batch.double() * part ** (count.growth or 0) / of_island.double()
    return ratio.flatten().pow(count.power).nan_to_num(nan=1.0)
