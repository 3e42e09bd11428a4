"""Puts what the devices report for each microbatch together into the results of the whole batch."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from piper.errors import BatchError
from piper.frontends.batch_axis.reductions import PartialReduction, Reduction
from piper.frontends.batch_axis.verdict import Combination
from piper.frontends.captured.batches import Microbatch, Shapes, Tensors
from piper.frontends.captured.outline import SplitBatch, merged
from piper.frontends.util.arrays import dtype_of

Reports = Mapping[int, torch.Tensor]
"""What some devices sent back for one microbatch, by the trace's numbers."""
Values = dict[int, torch.Tensor]
"""The same by the tape's values."""


class PartialResults(NamedTuple):
    """What some devices' reports add to a step's results. It merges with that of other devices.

    Only `rows` and `observed` grow with the number of microbatches. Results go by their position.
    """

    sums: Mapping[int, float]
    """Of the results that are weighted as the loss is."""
    reductions: Mapping[tuple[int, int], PartialReduction]
    """Of the other results without rows, and of each source of those that the host computes."""
    rows: Mapping[int, Values]
    """The results that are joined, each by the position of the microbatch."""
    first: Values
    """The reports of the first microbatch that has rows, if the host computes any result."""
    observed: Mapping[tuple[int, Shapes], Values]
    """The reports of each microbatch that changes buffers."""

    def merge(self, other: "PartialResults") -> "PartialResults":
        return PartialResults(
            merged(self.sums, other.sums, operator.add),
            merged(self.reductions, other.reductions, PartialReduction.merge),
            merged(self.rows, other.rows, operator.or_),
            self.first | other.first,
            merged(self.observed, other.observed, operator.or_),
        )


def partial_results(
    split: SplitBatch,
    microbatches: Sequence[Microbatch],
    reports: Mapping[int, Reports],
    combinations: Sequence[Combination],
) -> PartialResults:
    """Reduces the `reports` for some microbatches, which have their shares of the whole batch."""
    real = [
        (microbatch, _reported(microbatch, reports[microbatch.position]))
        for microbatch in microbatches
        if microbatch.position in reports and not microbatch.empty
    ]
    sums, reductions, rows, first = {}, {}, {}, {}

    def reported(position: int, source: int | None) -> list[tuple[Microbatch, torch.Tensor]]:
        parts = []
        for microbatch, known in real:
            traced = microbatch.specialization
            value = (
                traced.result.leaves[position]
                if source is None
                else traced.metrics[position][source][0]
            )
            if value in known:
                parts.append((microbatch, known[value]))
        return parts

    def reduce(reduction: Reduction, position: int, source: int | None) -> None:
        if parts := reported(position, source):
            tensors, shares = [part for _, part in parts], [each.shares for each, _ in parts]
            reductions[position, source or 0] = reduction.partial(tensors, shares)

    for position, how in enumerate(combinations if real else ()):
        if how == "weighted":
            weighted = (
                (each.share * each.recount, part) for each, part in reported(position, None)
            )
            sums[position] = math.fsum(weight * part.item() for weight, part in weighted if weight)
        elif how == "joined" or split.outline.with_rows == 1:
            rows[position] = {each.position: part for each, part in reported(position, None)}
        elif isinstance(how, Reduction):
            reduce(how, position, None)
        else:
            for source, (_, reduction) in enumerate(real[0][0].specialization.metrics[position]):
                reduce(reduction, position, source)
            if real[0][0].position == split.outline.first_with_rows[0]:
                first = real[0][1]
    observed = {
        (microbatch.position, microbatch.shapes): known
        for microbatch, known in real
        if microbatch.specialization.changes and microbatch.share and microbatch.island == 0
    }
    return PartialResults(sums, reductions, rows, first, observed)


def _reported(microbatch: Microbatch, reports: Reports) -> Values:
    pairs = zip(
        microbatch.specialization.reported, microbatch.specialization.trace.reports, strict=True
    )
    return {value: reports[number] for value, number in pairs if number in reports}


def next_state(split: SplitBatch, partial: PartialResults, state: Tensors) -> Tensors:
    """The changing weights, after a plain loop over the first island's microbatches."""
    for position, shapes in sorted(partial.observed):
        specialization = split.samples[shapes].specialization
        known = partial.observed[position, shapes] | {
            value: state[name] for value, name in specialization.state.items()
        }
        for fold, outputs in specialization.folds:
            known.update(zip(outputs, fold(known.__getitem__), strict=True))
        state = dict(state) | {name: known[v] for name, v in specialization.changes.items()}
    return state


def check_shapes(split: SplitBatch, combinations: Sequence[Combination]) -> None:
    """Refuses results that could not be put together, before the step has changed any weight."""
    specializations = [
        split.samples[shapes].specialization
        for shapes, has_rows in split.outline.shapes
        if has_rows
    ]
    for position, how in enumerate(combinations):
        shapes = sorted(
            {specialization.result_shapes[position] for specialization in specializations}
        )
        rest = {shape[1:] if how == "joined" else shape for shape in shapes}
        if len(rest) > 1 or (how == "joined" and () in shapes):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise BatchError(
                f"The result {specializations[0].label(position)} has the shape {listed} "
                "in the pieces of this batch, which cannot be put together. Nothing was changed.\n"
                "Keep the batch's axis for a single row, as squeeze() does not, and pad to one length."
            )


def results(
    split: SplitBatch, partial: PartialResults, combinations: Sequence[Combination]
) -> list[float | torch.Tensor]:
    """The leaves of the whole batch's result, from the reports of all devices. Scalars are floats."""
    first = split.samples[split.outline.first_with_rows[1]].specialization

    def combine(position: int, how: Combination) -> float | torch.Tensor:
        leaf = first.result.leaves[position]
        if how == "weighted":
            return partial.sums[position]
        if position in partial.rows:
            parts = [part for _, part in sorted(partial.rows[position].items())]
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        if isinstance(how, Reduction):
            whole, dtype = how.finish(partial.reductions[position, 0]), dtype_of(first.values[leaf])
            return whole.to(dtype) if whole.ndim and dtype.is_floating_point else whole
        given = {
            value: reduction.finish(partial.reductions[position, source])
            for source, (value, reduction) in enumerate(first.metrics[position])
        }
        return first.compute(leaf, given, partial.first.__getitem__)

    combined = (combine(position, how) for position, how in enumerate(combinations))
    return [x if isinstance(x, torch.Tensor) and x.ndim else float(x) for x in combined]
