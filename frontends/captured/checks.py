"""Runs a model's assertions on the host before a step."""

import functools
from collections.abc import Sequence

from piper.errors import BatchError
from piper.frontends.captured.batches import Batch, Microbatch, Tensors
from piper.frontends.captured.model import CapturedModel
from piper.frontends.captured.ready_made import ReadyMadeBatch
from piper.frontends.util.data_checks import DataCheck


def check_batch(
    model: CapturedModel, batch: Batch, microbatches: Sequence[Microbatch], weights: Tensors
) -> None:
    """Raises `BatchError` if the batch fails one of the model's checks.

    They are about the whole batch, as a microbatch may well fail `assert mask.any()`. But a whole batch
    of a new shape would cost a trace of its own, so it is checked only if one of its microbatches fails.
    """
    if not any(each.specialization.traced.meta.early_checks for each in microbatches):
        return
    if isinstance(batch, ReadyMadeBatch):  # each is checked as a plain loop would, as it was given
        given = [piece.tree for piece in batch.pieces if not _is_completed(piece)]
        for microbatch in microbatches:
            if any(microbatch.data is tree for tree in given):
                _check(microbatch, weights)
        return
    if batch.starts and batch.has_spare(slice(0, batch.rows)):
        return
    is_traced = [x.shape for x in batch.tree.leaves] == [x.shape for x in model.example.tree.leaves]
    if not is_traced and not any(_failed(each, weights) for each in microbatches):
        return
    _check(Microbatch(model.specialize_whole(batch), batch.tree, 1.0), weights)


def _is_completed(piece: Batch) -> bool:
    """Whether it has been given spare entries, which a check on their number would not expect."""
    return [tuple(x.shape) for x in piece.given.leaves] != [x.shape for x in piece.tree.leaves]


def _check(microbatch: Microbatch, weights: Tensors) -> None:
    if failed := _failed(microbatch, weights):
        raise BatchError(failed.failure)


def _failed(microbatch: Microbatch, weights: Tensors) -> DataCheck | None:
    specialization = microbatch.specialization
    known = functools.partial(microbatch.known, weights=weights)
    for check in specialization.traced.meta.early_checks:
        assert check.value is not None
        if not specialization.compute(check.value, {}, known).all():
            return check
    return None
