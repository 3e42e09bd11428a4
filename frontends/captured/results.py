"""Puts what the devices report for each piece together into the results of the whole batch."""

import math
from collections.abc import Mapping, Sequence

import torch

from piper.errors import BatchError
from piper.frontends.batch_axis.reductions import Reduction
from piper.frontends.batch_axis.verdict import Combination
from piper.frontends.captured.batches import Microbatch, Tensors

Reports = Mapping[int, torch.Tensor]
"""What the devices sent back for one piece, by the trace's numbers."""


def _reported(piece: Microbatch, reports: Reports) -> dict[int, torch.Tensor]:
    pairs = zip(piece.variant.reported, piece.variant.trace.reports, strict=True)
    return {value: reports[number] for value, number in pairs}


def next_state(pieces: Sequence[Microbatch], reports: Sequence[Reports], state: Tensors) -> Tensors:
    """The changing weights, after a plain loop over the pieces."""
    for piece, report in zip(pieces, reports, strict=True):
        if piece.share and piece.variant.changes:
            known = _reported(piece, report)
            known.update({value: state[name] for value, name in piece.variant.state.items()})
            for fold, outputs in piece.variant.folds:
                known.update(zip(outputs, fold(known.__getitem__), strict=True))
            state = dict(state) | {name: known[v] for name, v in piece.variant.changes.items()}
    return state


def check_shapes(pieces: Sequence[Microbatch], combinations: Sequence[Combination]) -> None:
    """Before the step, so that it cannot change the weights and then fail."""
    if len(pieces) < 2:
        return
    variants = {piece.variant for piece in pieces if not piece.empty}
    for at, how in enumerate(combinations):
        shapes = sorted({variant.result_shapes[at] for variant in variants})
        rest = {shape[1:] if how == "joined" else shape for shape in shapes}
        if len(rest) > 1 or (how == "joined" and () in shapes):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise BatchError(
                f"The result {pieces[0].variant.label(at)} has the shape {listed} "
                "in the pieces of this batch, which cannot be put together. Nothing was changed.\n"
                "Keep the batch's axis for a single row, as squeeze() does not, and pad to one length."
            )


def results(
    pieces: Sequence[Microbatch],
    reports: Sequence[Reports],
    combinations: Sequence[Combination],
) -> list[float | torch.Tensor]:
    """The leaves of the whole batch's result. Scalars are floats."""
    real = [(p, _reported(p, r)) for p, r in zip(pieces, reports, strict=True) if not p.empty]
    first, shares = real[0][0].variant, [piece.shares for piece, _ in real]

    def combine(position: int, how: Combination) -> float | torch.Tensor:
        parts = [known[piece.variant.result.leaves[position]] for piece, known in real]
        if how == "weighted":
            pairs = zip(shares, parts, strict=True)
            return math.fsum(share.of_loss * part.item() for share, part in pairs if share.of_loss)
        if len(parts) == 1:
            return parts[0]
        if how == "joined":
            return torch.cat(parts)
        if isinstance(how, Reduction):
            whole = how.of(parts, shares)
            return (
                whole.to(parts[0].dtype) if whole.ndim and parts[0].is_floating_point() else whole
            )
        given = {
            value: reduction.of(
                [known[p.variant.metrics[position][at][0]] for p, known in real], shares
            )
            for at, (value, reduction) in enumerate(first.metrics[position])
        }
        return first.compute(first.result.leaves[position], given, real[0][1].__getitem__)

    found = (combine(position, how) for position, how in enumerate(combinations))
    return [x if isinstance(x, torch.Tensor) and x.ndim else float(x) for x in found]
